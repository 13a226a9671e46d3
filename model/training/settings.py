"""How a network is trained. Plain values, so that a driver can plan a job without importing torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Optimization:
    steps: int
    name: str = "adamw"  # or sgd
    lr: float = 1e-3
    weight_decay: float = 0.1
    schedule: str = "linear"  # or cosine, constant
    warmup_steps: int = 0
    end_lr: float = 0.0
    clip: float | None = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.9
    layer_decay: float = 1.0
    freeze_backbone: bool = False
    ema: float | None = None

    def learning_rate(self, step: int) -> float:
        """A linear warm-up that ends at `lr`, then a decay that would reach `end_lr` one step past the last."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[self.schedule]
        return self.end_lr + (self.lr - self.end_lr) * left


@dataclass(frozen=True)
class Objective:
    loss: str = "softmax"  # or sigmoid
    label_smoothing: float = 0.0


@dataclass(frozen=True)
class Execution:
    """How the work is laid out on devices. Precision aside, none of it changes the result."""

    precision: str = "auto"  # or fp32, bf16
    parallel: str = "ddp"  # or fsdp, hsdp
    compile: bool | None = None  # None: on a GPU
    activation_checkpointing: bool = False
    micro_batch_size: int | None = None

    @property
    def scoring_batch_size(self) -> int:
        """Most images in one pass of evaluation on one worker."""
        return self.micro_batch_size or 128

    def uses_bf16(self, gpu: bool) -> bool:
        return self.precision == "bf16" or (self.precision == "auto" and gpu)

    def passes(self, largest_slice: int) -> int:
        """Forward passes in a step. Every worker runs as many as the one with the most images."""
        return math.ceil(largest_slice / (self.micro_batch_size or largest_slice))


def shard_count(parallel: str, workers: int, node_size: int) -> int:
    """Among how many workers one copy of the network is split. HSDP splits it in each node, or a lone node's halves."""
    if parallel == "hsdp" and node_size < workers:
        return node_size
    if parallel == "hsdp" and workers % 2 == 0:
        return workers // 2
    return 1 if parallel == "ddp" else workers
