"""Scores of image-text weights that need no training: classes by their names, and retrieval among captions."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, INCIDENTAL, After, Filled, Listed, Names, Text
from vitrail.jobs.stages.evaluate import Evaluation
from vitrail.jobs.stages.knn import not_finite
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.prompts import DEFAULT_PROMPTS, check_prompt
from vitrail.model.evaluation.sizes import retrieval_bytes
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.weights.text import NO_TEXT_TOWER
from vitrail.pipeline import imagenet
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.loading.ranges import read_captions
from vitrail.pipeline.sources import files, shards
from vitrail.pipeline.sources.captions import captions_in

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.jobs.worker.scoring import Scorer
    from vitrail.pipeline.loading.prefetch import Inputs

TEMPLATES_FILE = "zeroshot_classification_templates.txt"  # clip-benchmark's
RECALL_AT = (1, 5, 10)
MOST_RETRIEVED = 1_000_000  # images; the work grows with their square
_DIRECTIONS = ("image_to_text", "text_to_image")


@dataclass(frozen=True, kw_only=True)
class Prompted:
    """The keys that the `zeroshot` stage and the zero-shot probe share."""

    eval: Annotated[Names, Filled, INCIDENTAL]
    prompts: Annotated[tuple[Annotated[Text, After(check_prompt)], ...], Listed, INCIDENTAL] = ()

    def scorings(self, job: JobParts, every: int | None = None, predictions: bool = False) -> list[Scoring]:
        """Return a classification for each dataset that names its classes, and a retrieval for each with captions."""
        scorings: list[Scoring] = []
        for dataset in map(job.dataset, self.eval):
            names, captioned = imagenet.in_words(dataset.class_names or ()), job.with_captions(dataset)
            templates = _own_prompts(dataset) if names else ()
            if not templates and all(name.isdecimal() for name in names):  # MNIST's templates show that its are meant
                names = ()
            if names:
                prompts = self.prompts or templates or DEFAULT_PROMPTS
                scorings.append(ZeroShot((dataset,), every, predictions=predictions, names=names, prompts=prompts))
            if captioned.captions and dataset.samples > MOST_RETRIEVED:
                raise UserError(
                    f"Retrieval is among at most {MOST_RETRIEVED:,} images, and {dataset.name} has "
                    f"{dataset.samples:,}. Give the dataset a `limit` or a `slice`."
                )
            if captioned.captions:
                scorings.append(Retrieval((captioned,), every, gives_count=not names))
            elif not names:
                has = "has numbers for its classes" if dataset.labelled else "has no labels"
                raise UserError(
                    f"A zero-shot score needs class names or captions, and {dataset.name} {has} and no captions. Put "
                    "the names, in words, in a classnames.txt beside its shards, one a line."
                )
        if self.prompts and not any(isinstance(scoring, ZeroShot) for scoring in scorings):
            raise UserError("`prompts` would do nothing, as no dataset of `eval` has class names. Leave it out.")
        return scorings


@dataclass(frozen=True, kw_only=True)
class Zeroshot(Prompted, Stage):
    """The `zeroshot` stage, which scores image-text weights on labelled or captioned datasets."""

    title = "Zero-shot"

    source: From = field()
    pool: Annotated[None, DERIVED] = None
    predictions: Annotated[bool, INCIDENTAL] = False

    def task(self, job: JobParts) -> Task:
        if not (side := job.text_side()):
            raise UserError(f"{storage.redact(self.source)} {NO_TEXT_TOWER}.")
        card = dataclasses.replace(self._card(job), text=side)
        return self._task(job, card, scorings=tuple(self.scorings(job, predictions=self.predictions)))

    def identity(self, task: Task) -> dict[str, Any]:
        assert task.card.text
        return super().identity(task) | {"text_side": task.card.text.to_dict()}


def _own_prompts(dataset: Dataset) -> tuple[str, ...]:
    """Return the templates that came with a dataset, if any did."""
    if not (location := shards.companion_file(dataset.index.home, TEMPLATES_FILE)):
        return ()
    try:
        return tuple(map(check_prompt, captions_in(files.read_text(location))))
    except ValueError as error:
        raise UserError(f"{storage.redact(location)}: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class ZeroShot(Evaluation):
    """An evaluation of one dataset, whose logits compare each image with the mean of each class's prompts."""

    names: tuple[str, ...]
    prompts: tuple[str, ...]

    def cache_key(self, task: Task) -> list[Any]:
        return ["zeroshot", self.predictions, self.names, self.prompts]

    def loss_fn(self, task: Task, dataset: Dataset) -> ClassificationLoss:
        """Only SigLIP's logits say whether a class is present, whatever the others are."""
        assert task.card.text
        return ClassificationLoss("sigmoid" if dataset.multi_label and task.card.text.loss == "siglip" else "softmax")

    def logits_of(self, dataset: Dataset, scorer: "Scorer") -> Iterator[tuple["Inputs", "Tensor"]]:
        embedder = scorer.embedder()
        classes, (scale, bias) = embedder.classes(self.names, self.prompts), embedder.scale_and_bias()
        for inputs, features, _ in scorer.outputs(dataset):
            yield inputs, scale * embedder.images(features) @ classes.T + bias


@dataclass(frozen=True, kw_only=True)
class Retrieval(Scoring):
    """Finds each image's captions among all, and each caption's image. An image with no caption takes no part."""

    gives_count: bool  # unless the dataset's classification does

    def cache_key(self, task: Task) -> list[Any]:
        return ["retrieval", self.gives_count]

    def metrics(self) -> dict[str, int]:
        return {f"{direction}_r{k}": 1 for direction in _DIRECTIONS for k in RECALL_AT}

    def device_bytes(self, features: int, images: int, workers: int) -> int:
        return retrieval_bytes(math.ceil(max(query.samples for query in self.queries) / workers), features)

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        return (self._retrieve(dataset, scorer) for dataset in self.queries)

    def _retrieve(self, dataset: Dataset, scorer: "Scorer") -> dict[str, float]:
        import torch

        from vitrail.model.evaluation import retrieval

        assert dataset.captions
        embedder, world = scorer.embedder(), scorer.context.world
        image_parts, text_parts, ids, caption_counts = [], [], [], []
        for inputs, features, _ in scorer.outputs(dataset):
            decoded = np.flatnonzero(inputs.batch.weights > 0)
            captions = read_captions(dataset.captions, inputs.batch.ids[decoded])
            rows = [int(row) for row, texts in zip(decoded, captions, strict=True) if texts]
            image_parts.append(embedder.images(features)[rows])
            text_parts.append(embedder.texts([text for texts in captions for text in texts]))
            ids += inputs.batch.ids[rows].tolist()
            caption_counts += [len(texts) for texts in captions if texts]
        images, texts = torch.cat(image_parts), torch.cat(text_parts)
        del image_parts, text_parts
        if broken := world.all_reduce([sum(int((~each.isfinite().all(1)).sum()) for each in (images, texts))])[0]:
            raise not_finite(dataset, broken)
        owners = torch.from_numpy(np.repeat(np.arange(len(ids)), caption_counts)).to(world.device)
        numbers = torch.tensor(ids, dtype=torch.int64, device=world.device)
        both_ranks = retrieval.ranks(images, numbers, texts, owners, world, scorer.context.on_batch)
        results: dict[str, float] = {}
        for direction, ranks, noun in zip(_DIRECTIONS, both_ranks, ("count", "captions"), strict=True):
            shares, results[noun] = retrieval.recalls(ranks, RECALL_AT, world)
            results |= {f"{direction}_r{k}": share for k, share in zip(RECALL_AT, shares, strict=True)}
        if not results["count"]:
            raise UserError(f"The dataset {dataset.name} has no sample with a caption and an image that decodes.")
        counts = ("count", "captions") if self.gives_count else ("captions",)
        return {name: results[name] for name in (*self.metrics(), *counts)}
