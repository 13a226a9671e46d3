"""The base class of stages: the keys that every kind takes, and the methods that each kind provides."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from vitrail.job_keys import DERIVED, INCIDENTAL, Count, Key, Names, Text, Whole, Within, part, short_for
from vitrail.jobs.task import Task
from vitrail.model.families import FAMILIES, retarget
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.settings import ResolutionSetting
from vitrail.model.training.settings import Execution
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text import TextModel, open_text_model
from vitrail.model.weights.text_side import TextSide
from vitrail.pipeline.dataset import Dataset

From = Annotated[Text, Key("from")]


@dataclass(frozen=True)
class Workers:
    """The least and the most workers that a stage may run on."""

    min: Count
    max: Count

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


WorkerCount = Annotated[Workers | None, short_for("min", "max"), INCIDENTAL]


@dataclass(frozen=True)
class JobParts:
    """The parts of a job that a stage needs to make its task: the datasets, the seed and the starting weights."""

    dataset: Callable[[str], Dataset]
    seed: int
    card: Card | None  # of the weights that `from` names
    source: Weights | None  # those weights, unless an earlier stage has yet to make them
    peek: str  # the command that shows a batch, less its --step
    sources: Mapping[str, Card] = dataclasses.field(default_factory=dict)  # of the objective's other weights
    # These open what only a stage that reads text needs.
    with_captions: Callable[[Dataset], Dataset] = lambda dataset: dataset  # it stays as it is if it has none
    text_side: Callable[[], TextSide | None] = lambda: None  # of the weights that `from` names
    text_model: Callable[[str, bool], TextModel] = open_text_model

    @property
    def has_head(self) -> bool:
        """Whether the weights that `from` names have a classifier."""
        return bool(self.card and self.card.architecture.classes) and not self.regresses

    @property
    def regresses(self) -> bool:
        """Whether the weights that `from` names have a head that predicts numbers."""
        return self.card is not None and self.card.regresses


@dataclass(frozen=True, kw_only=True)
class Stage(Execution):
    """One stage of a job file. Its fields are the stage's keys, apart from `sweep` and `select`."""

    title: ClassVar[str]  # of its results, in a report
    trains: ClassVar[bool] = False  # so it leaves weights
    pretrains: ClassVar[bool] = False
    makes_dataset: ClassVar[bool] = False  # so later stages may use its name as a dataset's
    only_leaves_out: ClassVar[bool] = False  # that dataset is a part of one that it reads, with the same labels

    kind: str
    source: Annotated[str, DERIVED] = ""  # a kind that starts from weights declares it as `From`
    pool: Literal["token", "mean"] | None = None
    seed: Whole | None = None
    workers: WorkerCount = None
    eval: Annotated[Names, INCIDENTAL] = ()
    eval_resize: Annotated[Literal["squash", "center"] | None, INCIDENTAL] = None  # None: the weights' own
    eval_crop: Annotated[Annotated[float, Within(ge=0.1, le=1)] | None, INCIDENTAL] = None
    resolution: ResolutionSetting | None = None
    max_bad_samples: Annotated[Whole | None, INCIDENTAL] = None
    activation_checkpointing: Annotated[bool, DERIVED] = False
    cuda_graphs: Annotated[bool, DERIVED] = False

    def uses(self) -> dict[str, list[str]]:
        """Return the names of the stage's datasets, by the key that lists them. It learns from those under `train`."""
        return {"eval": list(self.eval)}

    def sources(self) -> dict[str, str]:
        """Return the weights that it names, by key: `from`, and `objective.<name>` for each of its objective's."""
        return {"from": self.source} if self.source else {}

    def factories(self) -> list[str]:
        """Return the import paths of the user's own code that the stage calls."""
        return []

    def task(self, job: JobParts) -> Task:
        """Check the stage against its data and weights, and return the task that workers run."""
        raise NotImplementedError

    def identity(self, task: Task) -> dict[str, Any]:
        """Return the settings that decide the result, apart from the network and those that `identify` finds."""
        settings: dict[str, Any] = {"eval_resize": self.eval_resize or "squash"}
        if self.eval_crop:
            settings["eval_crop"] = self.eval_crop
        return settings

    def expected_dataset(self, name: str, task: Task) -> Dataset:
        """Return a stand-in for its dataset, for checks and plans: with the right classes, and all that it may keep."""
        raise NotImplementedError

    def made_dataset(self, name: str, task: Task) -> Dataset:
        """Return the dataset that the finished task has made."""
        raise NotImplementedError

    def resolved(self, task: Task) -> dict[str, Any]:
        """Return the values that were worked out for keys which the job may leave out, for the run's record."""
        return {"seed": task.seed, "resolution": task.card.architecture.resolution, "eval_resize": task.card.resize}

    def _card(self, job: JobParts) -> Card:
        """Return the card of the weights that `from` names, with this stage's resolution and pooling."""
        assert job.card
        original, pooling = job.card.architecture, self._pooling(job.card.architecture)
        resolution = self.resolution or original.resolution
        architecture = retarget(original, resolution=resolution, classes=0 if pooling else None, **pooling)
        names = None if pooling else job.card.class_names
        return dataclasses.replace(job.card, architecture=architecture, class_names=names)

    def _pooling(self, architecture: Architecture) -> dict[str, Any]:
        """Return the change that `pool` makes to the weights' architecture, if any. No head survives one."""
        if not self.pool:
            return {}
        architecture.require(FAMILIES[architecture.family].is_vit, "`pool` is for plain ViTs and hybrids. Leave it out")
        architecture.require(
            self.pool == "mean" or architecture.has_class_token, "`pool: token` needs a class token, and it has none"
        )
        pool = "patches" if self.pool == "mean" and architecture.has_class_token else self.pool
        return {} if pool == architecture.pool else {"pool": pool}

    def _task(self, job: JobParts, card: Card, **rest: Any) -> Task:
        """Return a task with the settings that all kinds of stage share, and `rest` for its other fields."""
        if self.bf16_residual:
            is_ours = not FAMILIES[card.architecture.family].library
            card.architecture.require(is_ours, "`bf16_residual` is for plain ViTs, hybrids and ResNets. Leave it out")
        resize = self.eval_resize or card.resize
        is_reshaped = (
            job.card and isinstance(self.resolution, tuple) and isinstance(job.card.architecture.resolution, int)
        )
        if is_reshaped and not self.eval_resize:  # the weights' crop was for squares
            resize = "squash"
        if resize != card.resize:
            card = dataclasses.replace(card, resize=resize, crop_share=None)
        card = dataclasses.replace(card, crop_share=self.eval_crop or card.crop_share)
        execution, limit = part(Execution, self), self.max_bad_samples
        return Task("", card, job.seed, job.source, execution=execution, max_bad_samples=limit, **rest)
