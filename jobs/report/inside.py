"""The pictures of what a ViT has learnt."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError
from vitrail.jobs.report import charts
from vitrail.jobs.report.naming import grouped
from vitrail.jobs.report.results import ComparedModel
from vitrail.jobs.report.trials import Output, StoredTrial
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_datasets
from vitrail.model.cost import inference_cost
from vitrail.model.families import FAMILIES
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.sampling.sampler import EvalSampler

logger = logging.getLogger(__name__)

MOST_NETWORKS = 4
_MULTIPLY_ADDS = 3e11  # for the attention distances of one network: seconds on a CPU


@dataclass(frozen=True)
class Inside:
    """The pictures of one network's weights and attention, with a note on any that could not be drawn."""

    name: str
    settings: str
    pictures: Sequence[charts.Picture]
    note: str = ""


def inside_views(outputs: Sequence[Output], model_of: Mapping[StoredTrial, ComparedModel]) -> list[Inside]:
    """Draw each ViT or hybrid network from the weights that had the most pretraining, the costliest first."""
    trained = [
        trial
        for trial, model in model_of.items()
        if FAMILIES[model.family].is_vit and (trial in model.trials or not model.trials)
    ]
    trained.sort(key=lambda trial: (-(model_of[trial].flops or 0), -(model_of[trial].images or 0), not trial.selected))
    chosen = [same_network[0] for same_network in grouped(trained, lambda trial: model_of[trial].network)][
        :MOST_NETWORKS
    ]
    return [_view(next(o for o in outputs if trial in o.trials), trial, model_of[trial]) for trial in chosen]


def _view(output: Output, trial: StoredTrial, model: ComparedModel) -> Inside:
    from vitrail.model import load
    from vitrail.model.evaluation import visualise
    from vitrail.model.families.vit.network import VisionTransformer
    from vitrail.model.weights.prediction import normalised

    last_trained = next((link for link in reversed(trial.chain) if link.kind.trains), None)
    location = storage.join(last_trained.folder, "weights") if last_trained else trial.facts["source"]
    settings = model.settings + (f", after {last_trained.stage}" if last_trained and not model.trials else "")
    pictures: list[charts.Picture] = []
    try:
        network = load(location)
        card = cast(Card, network.card)
        assert isinstance(network, VisionTransformer)
        pictures.append(charts.position_grid(visualise.position_similarity(network).numpy()))
        if not card.architecture.stem_width:  # a hybrid's filters see features, not colours
            pictures.append(charts.filter_grid(visualise.filter_components(network, 30).numpy()))
        used = [*trial.facts["settings"].get("eval", ()), *trial.training_sets, *trial.facts["data"]]
        dataset = next(name for name in [*used, *output.job["datasets"]] if name in output.job["datasets"])
        images = normalised(card, _some_images(output, dataset, card))
        distances = visualise.attention_distance(network, images).numpy()
        pictures.append(charts.attention_by_depth(distances, dataset, len(images)))
    except (UserError, RunError, OSError) as error:  # the weights or the data may be out of this machine's reach
        note = f"{'Attention distance is not' if pictures else 'Nothing is'} drawn: {storage.redact(str(error))}"
        logger.warning("%s: %s", model.name, note)
        return Inside(model.name, settings, pictures, note)
    return Inside(model.name, settings, pictures)


def _some_images(output: Output, name: str, card: Card) -> NDArray[np.uint8]:
    """Return images [count, side, side, 3] from all over a dataset, cropped as for evaluation."""

    def too_large() -> NoReturn:
        raise UserError(f"{name} has changed since the job ran, and is too large to index for a picture.")

    dataset = Assets(load_datasets(output.job, output.location), too_large).dataset(name)
    count = min(dataset.samples, int(np.clip(_MULTIPLY_ADDS / inference_cost(card.architecture).macs, 4, 128)))
    ids = dataset.ids(np.arange(count) * dataset.samples // count)
    [batch] = read(
        EvalSampler(dataset, count, one_view(card.architecture.resolution, Crop(*card.cropping)), ids),
        range(1, 2),
        range(count),
    )
    if not batch.weights.any():
        raise UserError(batch.bad[0])
    return batch.images[batch.weights > 0]
