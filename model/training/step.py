"""One training step, and one pass of inference. Neither waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from vitrail.model.objectives.classify import Classify
from vitrail.model.training.ema import MovingAverage
from vitrail.model.training.optimizer import Optimizer
from vitrail.model.training.parallel import Replica, whole
from vitrail.model.training.settings import Optimization


class Learner:
    """A replica with its optimiser and, if asked for, its moving average."""

    def __init__(self, replica: Replica, optimization: Optimization, objective: Classify, batch_size: int) -> None:
        self.replica = replica
        self.optimizer = Optimizer(replica.backbone, optimization, replica.root.beside)
        averaged = self.optimizer.parameters | replica.backbone.averaged_statistics()
        self.average = MovingAverage(averaged, optimization.ema) if optimization.ema else None
        self._objective = objective
        # Gradients are averaged over workers, so this makes them the mean over the global batch, however it is cut.
        self._scale = replica.world.size / batch_size

    def step(
        self, step: int, images: Tensor, targets: Tensor, weights: Tensor, noise: Tensor | None = None, passes: int = 1
    ) -> Tensor:
        """Learn from this worker's slice. Returns its summed loss, its summed weight and the global gradient norm."""
        replica = self.replica
        total = torch.zeros((), device=images.device)
        columns = [targets, weights, images] + ([] if noise is None else [noise])
        for i, (target, weight, *inputs) in enumerate(_micro_batches(columns, passes)):
            with replica.accumulating(more_to_come=i < passes - 1, padding=i >= len(images)):
                logits = replica.forward(replica.backbone, *inputs)
                loss = (self._objective.losses(logits, target) * weight).sum()
                replica.backward(loss * self._scale)
            total += loss.detach()
        norm = whole(self.optimizer.update(step))
        if self.average:
            self.average.update(step)
        return torch.stack([total, weights.sum(), norm])

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds. Their names are the same under every strategy."""
        parts = {
            "network": self.replica.network.state_dict(),
            "objective": self.replica.root.beside.state_dict(),
            "optimizer": self.optimizer.state(),
            "average": self.average.tensors if self.average else {},
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def final_weights(self) -> AbstractContextManager[None]:
        """Within this block the network has the weights that are scored and saved."""
        return self.average.applied() if self.average else nullcontext()


@torch.no_grad()
def infer(replica: Replica, images: Tensor, passes: int = 1) -> tuple[Tensor, Tensor]:
    """The features [n, width] and logits [n, classes] of some images, in fp32."""
    replica.module.eval()
    with replica.autocast():
        parts = [replica.root(replica.backbone.outputs, part) for (part,) in _micro_batches([images], passes)]
    features, logits = (torch.cat(column)[: len(images)].float() for column in zip(*parts, strict=True))
    return features, logits


def _micro_batches(columns: Sequence[Tensor], passes: int) -> Iterator[list[Tensor]]:
    """Cut tensors into `passes` parts of nearly one size. An empty part becomes one row of zeros, of no weight."""
    for parts in zip(*(column.tensor_split(passes) for column in columns), strict=True):
        yield [part if len(part) else part.new_zeros((1, *part.shape[1:])) for part in parts]
