"""Cleaning a dataset: a table of which images to keep and why, which later stages take as a dataset."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, INCIDENTAL, Name, Names, Only, part, plain
from vitrail.jobs.output import curated
from vitrail.jobs.stages.predict import with_text
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.image_names import names_digest
from vitrail.pipeline.sampling.masks import SampleMask

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer


@dataclass(frozen=True, kw_only=True)
class Curate(curated.Rules, Stage):
    """The `curate` stage, which leaves out copies, leaks, wrong labels, poor captions and a surplus of any subject."""

    title, makes_dataset, only_leaves_out = "Curated", True, True

    source: From = field()
    data: Annotated[Name, Only, INCIDENTAL]  # the identity has these two by their content
    against: Annotated[Names, INCIDENTAL] = ()
    eval: Annotated[Names, DERIVED] = ()

    def __post_init__(self) -> None:
        if self.data in self.against:
            raise ValueError(f"`against` lists `{self.data}` itself, so every image would be a leak")

    def uses(self) -> dict[str, list[str]]:
        return {"data": [self.data], "against": list(self.against)}

    def task(self, job: JobParts) -> Task:
        card, data = self._card(job), job.dataset(self.data)
        if not self.pool:
            card, (data,) = with_text(card, (data,), job, is_optional=not self.caption_match)
        if self.caption_match and not card.text:
            raise UserError(
                f"`caption_match` needs captions in {self.data}, and image-text weights with no `pool`, such as "
                "hf://google/siglip-base-patch16-224."
            )
        if self.wrong_labels == "drop" and (data.classes < 2 or data.multi_label):
            raise UserError(
                f"`wrong_labels: drop` needs one label on each image of {self.data}, of two classes or more."
            )
        against = tuple(map(job.dataset, self.against))
        return self._task(job, card, scorings=(Curation((data,), against=against, rules=part(curated.Rules, self)),))

    def identity(self, task: Task) -> dict[str, Any]:
        data, *against = (dataset.identity() for dataset in task.datasets)
        return super().identity(task) | {"data": data, "against": against, "seed": task.seed if self.balance else None}

    def expected_dataset(self, name: str, task: Task) -> Dataset:
        return task.scorings[0].queries[0].narrowed(name, None)

    def made_dataset(self, name: str, task: Task) -> Dataset:
        mask = SampleMask.open(curated.mask_beside(task.predictions[self.data]))
        assert mask, "a score without its mask counts as not stored"
        if 2 * mask.notes["leaks"] > mask.notes["count"]:
            raise UserError(
                f"{name} takes {mask.notes['leaks']:,} of the {mask.notes['count']:,} images of {self.data} for copies "
                f"of those in `against`. Its report shows some. If they are only alike, use {self.data} in place of "
                f"{name}. If they are copies, use a dataset with `only: {storage.redact(task.predictions[self.data])}`."
            )
        if not mask.notes["kept"]:
            raise UserError(f"{name} has kept no image of {self.data}. Its table and its report say why.")
        return task.scorings[0].queries[0].narrowed(name, mask)


@dataclass(frozen=True, kw_only=True)
class Curation(Scoring):
    """Writes one dataset's table. Its only results are counts of rows."""

    shares_embeddings = True

    against: tuple[Dataset, ...]
    rules: curated.Rules

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        return (*self.queries, *self.against)

    def cache_key(self, task: Task) -> list[Any]:
        return ["curate", plain(self.rules), task.card.text.to_dict() if task.card.text else None]

    def named_by(self, task: Task, query: Dataset) -> list[Any]:
        return [[names_digest(dataset.index), dataset.index.manifest["salt"]] for dataset in self.datasets]

    def still_holds(self, task: Task, query: Dataset, content: Mapping[str, Any]) -> bool:
        return SampleMask.open(curated.mask_beside(self.predictions_of(task, query))) is not None

    def metrics(self) -> dict[str, int]:
        return {}

    def predictions_of(self, task: Task, query: Dataset) -> str:
        return storage.join(task.folder, "predictions", f"{query.name}.parquet")

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.jobs.worker.curation.run import curate

        [data] = self.queries
        yield curate(scorer, data, self.against, self.rules, self.predictions_of(scorer.task, data))
