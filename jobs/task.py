"""The messages between the driver and the workers. They are plain values, with no pydantic, Ray or torch."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from vitrail.errors import RunError
from vitrail.job_keys import INCIDENTAL, Count, Positive
from vitrail.model import cost
from vitrail.model.cost.footprint import Cost, Work
from vitrail.model.objectives.base import Objective
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.setup import Setup
from vitrail.model.training.tuning import Tuning
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling.sampler import EvalSampler, TrainSampler

MOST_UNDECODABLE = 0.05  # the share of a scored dataset that may fail to decode, unless `max_bad_samples` is given

Reader = Callable[[TrainSampler | EvalSampler, range, range], Generator[Batch, None, None]]  # sampler, steps, slots


@dataclass(frozen=True)
class Scoring:
    """Something that is measured on a network, and stored for each of `queries`."""

    shares_embeddings: ClassVar[bool] = False  # with other trials, through the job's folder of features

    queries: tuple[Dataset, ...]
    every: int | None = None  # steps between runs while training; it always runs at the end
    support: Dataset | None = None  # what it is fitted to, if anything
    # By dataset, the metrics that count its images which were trained on. They are known before it runs.
    seen: Mapping[str, Mapping[str, int]] = field(default_factory=dict, kw_only=True, hash=False)

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        """Every dataset that it reads."""
        return (self.support, *self.queries) if self.support else self.queries

    def cache_key(self, task: "Task") -> list[Any]:
        """Return the settings that identify a stored score, beside the dataset and how its images are resized."""
        raise NotImplementedError

    def identity_of(self, query: Dataset) -> dict[str, Any]:
        """Return what identifies a dataset in a stored score."""
        return query.identity()

    def named_by(self, task: "Task", query: Dataset) -> list[Any]:
        """Return what else its files hold, such as names. When that changes, they are written again in place."""
        return []

    def still_holds(self, task: "Task", query: Dataset, content: Mapping[str, Any]) -> bool:
        """Return whether a stored score, with this content, may be reused."""
        return True

    def metrics(self) -> dict[str, int]:
        """Return the metrics that a stage can be judged by, each with 1 if higher is better and -1 if lower is."""
        raise NotImplementedError

    def gives(self, task: "Task", query: Dataset, metric: str) -> bool:
        """Return whether `metric`, one of `metrics`, is measured on this dataset."""
        return True

    def predictions_of(self, task: "Task", query: Dataset) -> str | None:
        """Return the file or folder of predictions that it writes for this dataset, if any."""
        return None

    def device_bytes(self, features: int, images: int, workers: int) -> int:
        """Return the bytes that it holds on a device beside the network, for this feature width and images a pass."""
        return 0

    def run(self, scorer: Any) -> Iterator[dict[str, float]]:
        """Yield each query's metrics in turn, on rank 0. Every worker runs this to its end, with its own `Scorer`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cadence:
    """How often training logs, evaluates and saves checkpoints, and how many checkpoints it keeps."""

    log_every: Annotated[Count, INCIDENTAL] = 10
    eval_every: Annotated[Count | None, INCIDENTAL] = None
    checkpoint_every: Annotated[Count, INCIDENTAL] = 1000
    checkpoint_minutes: Annotated[Positive, INCIDENTAL] = 30
    keep_checkpoints: Annotated[Count, INCIDENTAL] = 2


@dataclass(frozen=True)
class KeepBest:
    """The metric by which training picks the weights to keep, and when it stops early."""

    metric: str
    sign: int  # 1 if higher is better, -1 if lower is
    patience: int | None = None  # evaluations without a gain before training stops
    last_step: int = 0
    samples: float = 0  # how many independent images the metric is worth, which sets its noise
    held_steps: int = 0  # in which the backbone does not learn, so that they cost no patience


@dataclass(frozen=True)
class Training:
    """The part of a task that trains: its data, its objective, its optimiser and its cadence."""

    sampler: TrainSampler
    optimization: Optimization
    cadence: Cadence = field(default_factory=Cadence)
    peek: str = "vitrail peek JOB --stage STAGE"  # the command that shows a batch, less its --step
    keep_best: KeepBest | None = None
    keep_head: bool = False
    objective: Objective = field(default_factory=Classification)
    source_cards: Mapping[str, Card] = field(default_factory=dict)  # of the objective's sources, as they are run
    needs_whole_batch: bool = False  # in one pass, as batch normalisation does while it learns its statistics
    tuning: Tuning = Tuning()
    calibrate: str | None = None  # the name of one of the evaluated datasets


@dataclass(frozen=True)
class Task:
    """Train a network, or take it as it is; then score it."""

    folder: str
    card: Card
    seed: int = 0
    source: Weights | None = None  # None: random weights
    training: Training | None = None
    # The loss on labels, wherever they are used.
    loss_fn: ClassificationLoss = field(default_factory=ClassificationLoss)
    scorings: tuple[Scoring, ...] = ()
    steps: int = 0  # the step that final scores are logged at
    wanted: tuple[str, ...] = ()  # metrics that it is judged by: stored scores that lack one are measured again
    max_bad_samples: int | None = None
    execution: Execution = field(default_factory=Execution)
    sources: Mapping[str, Weights] = field(default_factory=dict)  # the objective's, by name
    features_folder: str | None = None  # the job's, for the features of frozen networks; None keeps none

    @property
    def datasets(self) -> list[Dataset]:
        """Every dataset that the task trains on, fits to or scores, with repeats."""
        scored = [dataset for scoring in self.scorings for dataset in scoring.datasets]
        return [*(self.training.sampler.datasets if self.training else ()), *scored]

    @property
    def only_needs_features(self) -> bool:
        """Whether its backbone stays as its source has it, and all that it learns or fits lies on top."""
        if self.training:
            return self.training.optimization.freeze_backbone
        return self.source is not None and all(scoring.support for scoring in self.scorings)

    @property
    def label_classes(self) -> int:
        """The width of training's targets: 0 where labels are not needed."""
        return self.setup.label_classes if self.training else 0

    @property
    def setup(self) -> Setup:
        """The architectures, objective, batch layout and loss that the task trains with."""
        assert self.training
        sources = {name: card.architecture for name, card in self.training.source_cards.items()}
        objective, spec = self.training.objective, self.training.sampler.spec
        return Setup(self.card.architecture, objective, spec, self.loss_fn, sources, self.training.tuning)

    @cached_property
    def work(self) -> Work:
        """The cost of training on one image. Counting it imports torch."""
        return cost.training_work(self.setup)

    @cached_property
    def inference_cost(self) -> Cost:
        """The cost of scoring one image. Counting it imports torch."""
        return cost.inference_cost(self.card.architecture)

    def with_execution(self, **changes: Any) -> "Task":
        """Return a copy with these fields of `execution` changed. Unlike `replace`, it keeps the counted costs."""
        changed = copy(self)
        object.__setattr__(changed, "execution", replace(self.execution, **changes))
        return changed

    @property
    def new_head(self) -> bool:
        """Whether the source's head is replaced."""
        return self.training is not None and not self.training.keep_head

    @property
    def predictions(self) -> dict[str, str]:
        """The locations of the predictions that the task writes, by dataset."""
        pairs = (
            (query.name, scoring.predictions_of(self, query)) for scoring in self.scorings for query in scoring.queries
        )
        return {name: location for name, location in pairs if location}

    @property
    def part_folders(self) -> list[str]:
        """The predictions that are written a part at a time."""
        return [location for location in self.predictions.values() if not location.endswith(".parquet")]

    @property
    def metrics(self) -> list[tuple[str, int]]:
        """The full name and the sign of each metric that the task's scorings give."""
        return [
            pair for scoring in self.scorings for query in scoring.queries for pair in self.metrics_of(scoring, query)
        ]

    def metrics_of(self, scoring: Scoring, query: Dataset) -> list[tuple[str, int]]:
        """Return the full name and the sign of each metric that a scoring gives on a dataset."""
        signs = scoring.metrics()
        return [(f"{query.name}/{name}", signs[name]) for name in signs if scoring.gives(self, query, name)]


@dataclass(frozen=True)
class Progress:
    """A report from the workers to the driver on how far training or scoring has come."""

    activity: str  # "training", or what is being scored
    step: int
    steps: int
    loss: float | None = None  # of this very step, so only where it is logged
    images_per_second: float | None = None
    seconds_left: float | None = None
    data_wait: float | None = None
    epochs: float | None = None  # in all the steps
    lr: float | None = None
    scores: dict[str, float] | None = None  # as an evaluation ends
    step_seconds: float | None = None  # spent on all the steps so far, less any that were taken again
    flops_per_image: int | None = None  # of training, as papers count them


Doing = Literal["own", "data", "storage", "peers"]  # its own work, or what it waits for


@dataclass(frozen=True)
class Beat:
    """A worker's heartbeat."""

    rank: int
    batches: int  # begun so far, in training and scoring
    host: str = ""
    pid: int = 0
    doing: Doing = "own"
    busy: bool = False  # if it began no batch: whether it, its compilers or its readers have been computing
    stopped_readers: Sequence[int] = ()
    own_share: float = 1  # of its time since the last beat, what it did not spend waiting for other workers
    gpu_seconds: float | None = None  # for a matrix product that is the same on every worker


def beat_seconds(workers: int) -> float:
    """Return the seconds between a worker's heartbeats: 1 for up to 64 workers, rising to 5."""
    return min(max(1, workers / 64), 5)


class Diverged(RunError):
    """The loss is not finite. Every worker raises this at the same step, so the group can go on to another task."""


class Paused(Exception):
    """The driver asked for a pause, and the work so far is saved. Every worker raises this at the same step."""


class Reconfigure(Exception):
    """New workers can go on with other `auto` settings. Its arguments: the reason, and the changes to `Execution`."""


@dataclass(frozen=True)
class WorkerConfig:
    """How workers use their nodes during a task. None leaves it to each worker's share of its node's cores."""

    groups: int  # side by side on the cluster
    threads: int | None
    readers: int | None
    buffer_mb: int
    decode_nodes: dict[str, str] | None
