"""One training step, and one pass of inference. Neither waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor

from vitrail.model.objectives.classify import Classify, Supervised
from vitrail.model.objectives.objective import Objective, Pass
from vitrail.model.training.ema import MovingAverage
from vitrail.model.training.optimizer import Optimizer
from vitrail.model.training.parallel import Replica
from vitrail.model.training.replay import Inputs, Replay
from vitrail.model.training.settings import Optimization
from vitrail.model.weights.store import OBJECTIVE_PREFIX


class Learner:
    """A replica with its optimiser and, if asked for, its moving average."""

    def __init__(
        self,
        replica: Replica,
        optimization: Optimization,
        labels: Classify,
        batch_size: int,
        objective: Objective | None = None,
        teacher: Replica | None = None,
    ) -> None:
        self.replica, self.objective = replica, objective or Supervised()
        self.optimizer = Optimizer(replica.backbone, optimization, replica.root.beside)
        averaged = self.optimizer.parameters | replica.backbone.averaged_statistics()
        self.average = MovingAverage(averaged, optimization.ema) if optimization.ema else None
        self._labels, self._teacher = labels, partial(infer, teacher) if teacher else None
        # Gradients are averaged over workers, so this makes them the mean over the global batch, however it is cut.
        self._scale = replica.world.size / batch_size
        device = replica.world.device
        replays = replica.execution.replays(device.type == "cuda")
        self._replay = Replay(self.optimizer.parameters.values(), device) if replays else None

    def step(
        self,
        step: int,
        images: Tensor,
        targets: Tensor,
        weights: Tensor,
        noise: Tensor | None = None,
        passes: int = 1,
        draws: Tensor | None = None,
    ) -> Tensor:
        """Learn from this worker's slice. Returns its summed loss, its summed weight and the global gradient norm."""
        inputs, learn = [weights, images, targets, noise, draws], partial(self._learn, passes=passes)
        total = self._replay(learn, inputs) if self._replay else learn(inputs)
        norm = self.optimizer.update(step)
        if self.average:
            self.average.update(step)
        return torch.stack([total, weights.sum(), norm])

    def _learn(self, inputs: Inputs, passes: int) -> Tensor:
        """Leaves the gradients, and returns the summed loss. A graph may replay it, so it does not know the step."""
        replica, losses = self.replica, list[Tensor]()
        count = len(cast(Tensor, inputs[0]))
        for i, (weights, *rest) in enumerate(_micro_batches(inputs, passes)):
            with replica.accumulating(more_to_come=i < passes - 1, padding=i >= count):
                loss = (self.objective.image_losses(self._pass(*rest)) * weights).sum()
                replica.backward(loss * self._scale)
            losses.append(loss.detach())
        return reduce(torch.add, losses)

    @torch.no_grad()
    def picture(self, images: Tensor, targets: Tensor, noise: Tensor | None, draws: Tensor | None, most: int) -> Tensor:
        """The objective's views of the first images. Every worker must call this."""
        [first] = _micro_batches([None if each is None else each[:most] for each in (images, targets, noise, draws)], 1)
        with torch.compiler.set_stance("force_eager"):  # too rare to be worth compiling for
            return self.objective.picture(self._pass(*first))

    def _pass(self, images: Tensor, targets: Tensor, noise: Tensor | None, draws: Tensor | None) -> Pass:
        return Pass(self.replica, self._teacher, images, partial(self._labels.losses, targets=targets), noise, draws)

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that a finished stage saves."""
        kept = self.replica.root.beside.state_dict(prefix=OBJECTIVE_PREFIX) if self.objective.kept() else {}
        return self.replica.network.state_dict() | kept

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
    if replica.module.training or replica.root.training:  # a teacher is asked at every step
        replica.module.eval()
    with replica.autocast():
        parts = [replica.root(replica.backbone.outputs, part) for (part,) in _micro_batches([images], passes)]
    features, logits = (torch.cat(column)[: len(images)].float() for column in zip(*parts, strict=True))
    return features, logits


def _micro_batches(columns: Sequence[Tensor | None], passes: int) -> Iterator[list[Any]]:
    """Cut tensors into `passes` parts of nearly one size. An empty part becomes one row of zeros, of no weight."""
    for parts in zip(
        *([None] * passes if each is None else each.tensor_split(passes) for each in columns), strict=True
    ):
        yield [part if part is None or len(part) else part.new_zeros((1, *part.shape[1:])) for part in parts]
