"""The `finetune` stage."""

from dataclasses import dataclass, field

from vitrail.jobs.stages import defaults
from vitrail.jobs.stages.stage import From
from vitrail.jobs.stages.train import TrainStage


@dataclass(frozen=True, kw_only=True)
class Finetune(TrainStage):
    """The `finetune` stage, which adapts trained weights to a dataset, or trains only a head on them."""

    title = "Fine-tuned"
    longest_warmup, largest_batch = 500, 512

    source: From = field()
    freeze_backbone: bool = False

    @property
    def mode(self) -> defaults.Mode:
        if self.freeze_backbone:
            return "head"
        return "lora" if self.lora else "finetune"
