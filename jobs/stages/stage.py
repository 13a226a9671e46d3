"""What every kind of stage takes, beside `sweep` and `select`, and what each kind must provide."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from vitrail.job_keys import DERIVED, INCIDENTAL, Count, Key, Names, Text, Whole, Within, part, short_for
from vitrail.jobs.task import Task
from vitrail.model.families import FAMILIES, retarget
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.settings import Resolution
from vitrail.model.training.settings import Execution
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.pipeline.dataset import Dataset

From = Annotated[Text, Key("from")]


@dataclass(frozen=True)
class Workers:
    min: Count
    max: Count

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


WorkerCount = Annotated[Workers | None, short_for("min", "max"), INCIDENTAL]


@dataclass(frozen=True)
class Given:
    """What the rest of the job gives a stage."""

    dataset: Callable[[str], Dataset]
    seed: int
    card: Card | None  # of the weights that `from` names
    source: Weights | None  # those weights, unless an earlier stage has yet to make them
    peek: str  # the command that shows a batch, less its --step
    sources: Mapping[str, Card] = dataclasses.field(default_factory=dict)  # of the objective's other weights

    @property
    def has_head(self) -> bool:
        return bool(self.card and self.card.architecture.classes) and (self.source is None or self.source.has_head)


@dataclass(frozen=True, kw_only=True)
class Stage(Execution):
    title: ClassVar[str]  # of its results, in a report
    trains: ClassVar[bool] = False  # so it leaves weights
    pretrains: ClassVar[bool] = False

    kind: str
    source: Annotated[str, DERIVED] = ""  # a kind that starts from weights declares it as `From`
    pool: Literal["token", "mean"] | None = None
    seed: Whole | None = None
    workers: WorkerCount = None
    eval: Annotated[Names, INCIDENTAL] = ()
    eval_resize: Annotated[Literal["squash", "center"] | None, INCIDENTAL] = None  # None: the weights' own
    eval_crop: Annotated[Annotated[float, Within(ge=0.1, le=1)] | None, INCIDENTAL] = None
    resolution: Resolution | None = None
    max_bad_samples: Annotated[Whole | None, INCIDENTAL] = None
    activation_checkpointing: Annotated[bool, DERIVED] = False
    cuda_graphs: Annotated[bool, DERIVED] = False

    def uses(self) -> dict[str, list[str]]:
        """The datasets that it names, by key. It learns from those under `train`."""
        return {"eval": list(self.eval)}

    def sources(self) -> dict[str, str]:
        """Return the weights that it names, by key: `from`, and `objective.<name>` for each of its objective's."""
        return {"from": self.source} if self.source else {}

    def factories(self) -> list[str]:
        """The import paths of the user's own code."""
        return []

    def task(self, given: Given) -> Task:
        raise NotImplementedError

    def identity(self, task: Task) -> dict[str, Any]:
        """What decides its result, beside the network and the settings that `identify` finds by itself."""
        return {"eval_resize": self.eval_resize or "squash"} | ({"eval_crop": self.eval_crop} if self.eval_crop else {})

    def resolved(self, task: Task) -> dict[str, Any]:
        """The settings whose value was worked out, for the record."""
        return {"seed": task.seed, "resolution": task.card.architecture.resolution, "eval_resize": task.card.resize}

    def _card(self, given: Given) -> Card:
        """The weights of `from` as they are, at this stage's resolution."""
        assert given.card
        before, pooling = given.card.architecture, self._pooling(given.card.architecture)
        side = self.resolution or before.resolution
        architecture = retarget(before, resolution=side, classes=0 if pooling else None, **pooling)
        names = None if pooling else given.card.class_names
        return dataclasses.replace(given.card, architecture=architecture, class_names=names)

    def _pooling(self, a: Architecture) -> dict[str, Any]:
        """The change that `pool` makes to the weights' network, if any. No head survives one."""
        if not self.pool:
            return {}
        a.require(FAMILIES[a.family].is_vit, "`pool` is for plain ViTs and hybrids. Leave it out")
        a.require(self.pool == "mean" or a.has_class_token, "`pool: token` needs a class token, and it has none")
        pool = "patches" if self.pool == "mean" and a.has_class_token else self.pool
        return {} if pool == a.pool else {"pool": pool}

    def _task(self, given: Given, card: Card, **rest: Any) -> Task:
        if self.bf16_residual:
            is_ours = not FAMILIES[card.architecture.family].library
            card.architecture.require(is_ours, "`bf16_residual` is for plain ViTs, hybrids and ResNets. Leave it out")
        if self.eval_resize not in (None, card.resize):
            card = dataclasses.replace(card, resize=self.eval_resize, crop_share=None)
        card = dataclasses.replace(card, crop_share=self.eval_crop or card.crop_share)
        execution, limit = part(Execution, self), self.max_bad_samples
        return Task("", card, given.seed, given.source, execution=execution, max_bad_samples=limit, **rest)
