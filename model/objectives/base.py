"""What every objective gives to planning and to training.

Planning imports no torch, so a built-in objective imports it within the methods that workers call.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from vitrail import job_keys
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text import TextModel
from vitrail.model.weights.text_side import TextSide
from vitrail.pipeline.batch import IMAGE, BatchSpec, View
from vitrail.pipeline.dataset import Dataset

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model

WEIGHTS = "weights"  # marks a key that names weights, as `from` does
LOCATION = "location"  # marks a key that names a folder or a hub's model, which the objective opens itself

Tensors = dict[str, "Tensor"]  # by name; the first axis of each runs over the same images


class ParameterRate(NamedTuple):
    """How a parameter's learning rate differs from the stage's."""

    scale: float = 1.0
    held_steps: int = 0  # it is 0 for so many steps, and then warms up


class Head(NamedTuple):
    """The outputs that an objective gives the backbone."""

    outputs: int
    names: tuple[str, ...] | None
    loss: str  # as in a card


class Objective:
    """What a network is trained to do.

    On each worker a step calls `forward_teacher`, `forward` and `loss`, updates the weights, and calls `after_step`.
    Their `batch` holds each view of `batch_spec`, the images' `weights` (0 for one that did not decode), their
    `targets` if labels are needed, and whatever the earlier of these methods returned.
    """

    # Whether an image's loss depends on the other images. `loss` then gets the worker's whole share of the batch.
    coupled: ClassVar[bool] = False
    uses_every_parameter: ClassVar[bool] = False  # in each pass, which spares DDP a search
    frozen_parameters: ClassVar[tuple[str, ...]] = ()  # those of the backbone that it does not train
    picture_captions: ClassVar[tuple[str, ...]] = ()  # of what `picture` shows of each image, if anything
    refused_keys: ClassVar[Mapping[str, str]] = MappingProxyType({})  # stage keys that do not go with it, and why
    reads_length: ClassVar[bool] = True  # whether a step may depend on `context.steps`, so that no run is extended
    # The name of a frozen copy of the backbone, which `build` gets among its sources and keeps under that name. It
    # starts as the backbone, and is what is scored and saved.
    averaged_backbone: ClassVar[str | None] = None
    # Whether features can collapse. Its loss then has the parts `effective_rank` and `spread`, which are watched.
    # The patches are also drawn.
    watches_features: ClassVar[bool] = False
    needs_captions: ClassVar[bool] = False  # so planning calls `with_text`, and `eval` is scored zero-shot
    needs_targets: ClassVar[bool] = False  # so `eval` is scored on the datasets' numbers
    augment_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})  # for `flip` and `crop_area`

    name: str = "custom"
    job_settings: Mapping[str, Any] | None = None  # of a user's own, which is no dataclass of keys

    # What a worker calls.

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> "nn.Module | None":
        """Return its own modules, such as heads. They are trained, sharded and checkpointed with the backbone.

        `sources` are the frozen networks that the job names. Only their shapes and settings may be read here.
        """
        return None

    def initialise(self, modules: "nn.Module", seed: int, start: Weights | None) -> None:
        """Give `modules` their first values, if `build` has not. `start` is the stage's `from`."""

    def initial_tensors(
        self, a: Architecture, tensors: Iterator[tuple[str, "Tensor"]]
    ) -> Iterator[tuple[str, "Tensor"]]:
        """Return the tensors of a new backbone, as this objective starts them."""
        return tensors

    def forward_teacher(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Return what takes no gradient, such as a teacher's outputs. It runs once for each micro-batch."""
        return {}

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        """Run the networks on a micro-batch, under autocast, and return what `loss` needs of them.

        An image's outputs must not depend on the other images, and random numbers must come from `context.uniform`.
        """
        raise NotImplementedError

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        """Return each image's loss [n], and any parts of it to log, by name. It runs in fp32."""
        raise NotImplementedError

    def after_step(self, model: "Model", context: "StepContext") -> None:
        """Do what follows the optimiser's update, such as moving a teacher's average."""

    def parameter_rate(self, name: str) -> ParameterRate:
        """Return how a parameter learns. The names of the objective's own start with `objective.`."""
        return ParameterRate()

    def saved_tensors(self, backbone: "Backbone", tensors: Tensors) -> Tensors:
        """Return the whole tensors, by their stored names, as they are to be saved."""
        return tensors

    def picture(self, model: "Model", batch: Tensors, context: "StepContext") -> "Tensor":
        """Return [n, len(picture_captions), 3, H, W], normalised as the images are. It gets what `loss` gets."""
        raise NotImplementedError

    # What planning calls, in this order.

    def sources(self) -> dict[str, str]:
        """Return the other weights that it needs, such as a teacher's, by their keys."""
        if not dataclasses.is_dataclass(self):
            return {}
        marked = (key for key, _, marks in job_keys.keys(self) if WEIGHTS in marks)
        return {key: getattr(self, key) for key in marked if getattr(self, key)}

    def factories(self) -> list[str]:
        """Return the import paths of the user's code that it runs."""
        return []

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> "Objective":
        """Return it with the defaults that follow from the stage's first weights, and from its sources."""
        return self

    def for_data(self, datasets: Sequence[Dataset]) -> tuple[Self, tuple[Dataset, ...]]:
        """Return it with whatever follows from the training sets, and those as it needs to read them."""
        return self, tuple(datasets)

    def source_card(self, name: str, card: Card) -> Card:
        """Return a source's card as that network is run, which may be at another resolution."""
        return card

    @property
    def needs_labels(self) -> bool:
        """Whether the batch must have `targets`. The backbone then has a head for the labels' classes."""
        return False

    @property
    def backbone_head(self) -> Head | None:
        """The head that it asks for. Without one the backbone has the labels' classes, or no head."""
        return None

    @property
    def trains_backbone(self) -> bool:
        """Whether the backbone learns. If not it stays in evaluation mode, and only the objective's modules do."""
        return True

    @property
    def scores_first_weights(self) -> bool:
        """Whether the stage's scores are also taken before its first step."""
        return self.watches_features

    def with_text(
        self, card: Card, stored: Callable[[], TextSide | None], open_model: Callable[[str, bool], TextModel]
    ) -> Self:
        """Return it with a text side: the one that `from` has `stored`, or that of a text model."""
        raise NotImplementedError

    @property
    def text_side(self) -> TextSide | None:
        """The text tower and tokenizer that are saved with the weights."""
        return None

    def for_network(self, card: Card) -> Self:
        """Return it ready to train this network, or raise UserError if it cannot."""
        return self

    def batch_spec(self, image: View) -> BatchSpec:
        """Return the views that it needs. `image` is the one that the stage's `resolution` and `augment` describe."""
        return BatchSpec({IMAGE: image})

    def for_length(self, steps: int) -> Self:
        """Return it with the defaults that follow from the stage's length."""
        return self

    def finish_planning(self, planned: "Objective") -> "Objective":
        """Return what the calls above made of this objective, as the workers are to get it."""
        return planned

    def optimizer_defaults(self, batch_size: int) -> dict[str, Any]:
        """Return its own defaults for keys of `optimizer`. They are for AdamW and Muon, which share their rates."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Return its keys as a job file would give them in full."""
        return dict(self.job_settings or job_keys.plain(self))

    def identity(self) -> dict[str, Any]:
        """Return what decides a stage's result, beside the tensors of its sources."""
        return {key: value for key, value in self.settings().items() if key not in (*self.sources(), "sources")}

    def saved_config(self) -> dict[str, Any]:
        """Return its settings for the weights' card, if its own modules are to be saved with the weights."""
        return {}

    def notes(self, start: Card) -> list[str]:
        """Return what a user should know of how it takes up these weights."""
        return []
