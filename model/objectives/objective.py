"""What every objective gives to planning and to training. Its fields are its keys in a job file.

Planning imports no torch, so the methods that workers call import it themselves.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from vitrail.cluster.fields import DERIVED, plain
from vitrail.model.families import training_cost
from vitrail.model.families.architecture import Architecture, Cost
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vitrail.model.training.parallel import Replica


@dataclass(frozen=True)
class Work:
    """What training costs for one image."""

    trained: Cost  # the network, and the objective's own modules
    teacher: Cost = Cost(0, 0, 0)

    @property
    def flops(self) -> int:
        """Two for each multiply-add forward, and four backward."""
        return 6 * self.trained.macs + 2 * self.teacher.macs

    @property
    def flops_done(self) -> int:
        return 6 * self.trained.macs_done + 2 * self.teacher.macs_done


@dataclass(frozen=True)
class Pass:
    """n images of a step, and the networks that they go through."""

    replica: "Replica"  # the objective's own modules are its `root.beside`
    teacher: "Callable[[Tensor], tuple[Tensor, Tensor]] | None"  # images to features and logits
    images: "Tensor"  # [n, 3, side, side], normalised for the network
    label_losses: "Callable[[Tensor], Tensor]"  # logits to the stage's loss on each image's labels, if it needs them
    noise: "Tensor | None"  # for the network
    draws: "Tensor | None"  # [n, Objective.draws]: uniform numbers that are each image's own


@dataclass(frozen=True, kw_only=True)
class Objective:
    frozen: ClassVar[tuple[str, ...]] = ()  # the network's parameters that it does not train
    views: ClassVar[tuple[str, ...]] = ()  # the captions of what `picture` shows of each image, if anything

    name: str
    teacher: Annotated[str, DERIVED] = ""  # weights that it learns from, named as `from` names them
    teacher_card: Annotated[Card | None, DERIVED] = None  # as it is run, once `given` has said

    def given(self, start: Card | None, teacher: Card | None) -> Self:
        """With the defaults that come from the weights that the stage starts from, and from the teacher."""
        return self

    @property
    def needs_labels(self) -> bool:
        return False

    @property
    def classes_from(self) -> Card | None:
        """The weights whose classes the network takes. Without them it has the labels' classes, or no head."""
        return None

    def for_network(self, card: Card) -> Self:
        """Ready to train this network, if it can."""
        return self

    def side(self, a: Architecture) -> int:
        """The size that crops are decoded at."""
        return a.resolution

    def work(self, a: Architecture) -> Work:
        return Work(training_cost(a))

    def identity(self) -> dict[str, Any]:
        """What decides a stage's result, beside the teacher's tensors."""
        return {key: value for key, value in plain(self).items() if key != "teacher"}

    def kept(self) -> dict[str, Any]:
        """If its own modules are saved with the weights: its settings, for their card."""
        return {}

    def notes(self, start: Card) -> list[str]:
        """What a user should know of how it takes up these weights."""
        return []

    def draws(self, a: Architecture) -> int:
        return 0

    def initial(self, a: Architecture, tensors: "Iterator[tuple[str, Tensor]]") -> "Iterator[tuple[str, Tensor]]":
        """A new network's tensors, as this objective starts them."""
        return tensors

    def modules(self, a: Architecture, seed: int, start: Weights | None) -> "nn.Module | None":
        """Its own modules, on the CPU. They are trained, sharded and checkpointed with the network."""
        return None

    def image_losses(self, each: Pass) -> "Tensor":
        """[n]. No image's loss may depend on another image, or the result would depend on the worker count."""
        raise NotImplementedError

    def picture(self, each: Pass) -> "Tensor":
        """[n, views, 3, side, side], normalised as the images are."""
        raise NotImplementedError
