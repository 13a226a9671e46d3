"""What the driver hands to the workers, and what comes back. Plain values: no pydantic, Ray or torch."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from vitrail.cluster.errors import RunError
from vitrail.model.training.settings import Execution, Objective, Optimization
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling.sampler import EvalSampler, TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation

Reader = Callable[[TrainSampler | EvalSampler, range, range], Generator[Batch, None, None]]  # sampler, steps, slots


@dataclass(frozen=True)
class Evaluation:
    """Accuracy and loss on one dataset."""

    dataset: Dataset
    predictions: bool = False


@dataclass(frozen=True)
class Probe:
    """Few-shot accuracy on some datasets, from support sets drawn from another."""

    support: Dataset
    queries: tuple[Dataset, ...]
    shots: tuple[int, ...]
    repeats: int
    every: int | None = None  # steps between runs while training; it always runs at the end


@dataclass(frozen=True)
class Cadence:
    log_every: int = 10
    eval_every: int | None = None
    checkpoint_every: int = 1000
    checkpoint_minutes: float = 30
    keep_checkpoints: int = 2


@dataclass(frozen=True)
class Training:
    sampler: TrainSampler
    augmentation: Augmentation
    optimization: Optimization
    cadence: Cadence = field(default_factory=Cadence)
    peek: str = "vitrail peek JOB --stage STAGE"  # the command that shows a batch, less its --step


@dataclass(frozen=True)
class Task:
    """Train a network, or take it as it is; then score it."""

    folder: str
    card: Card
    seed: int = 0
    source: Weights | None = None  # None: random weights. Training a source gives it a new head.
    training: Training | None = None
    objective: Objective = field(default_factory=Objective)
    evaluations: tuple[Evaluation, ...] = ()
    probes: tuple[Probe, ...] = ()
    steps: int = 0  # the step that final scores are logged at
    max_bad_samples: int | None = None
    execution: Execution = field(default_factory=Execution)


@dataclass(frozen=True)
class Progress:
    activity: str  # "training", or what is being scored
    step: int
    steps: int
    loss: float | None = None
    images_per_second: float | None = None
    seconds_left: float | None = None
    data_wait: float | None = None


class Diverged(RunError):
    """The loss is not finite. Every worker raises this at the same step, so the group can go on to another task."""


class Paused(Exception):
    """The driver asked for a pause, and the work so far is saved. Every worker raises this at the same step."""


class WorkersLost(Exception):
    """A worker or its node is gone. New workers can carry on from the last checkpoint."""


@dataclass(frozen=True)
class WorkerConfig:
    """How the workers of a group use their nodes. None leaves it to each worker's share of its node's cores."""

    gpu: bool
    groups: int  # side by side on the cluster
    threads: int | None
    readers: int | None
    buffer_mb: int
    decode_nodes: dict[str, str] | None
