"""One training step, and one pass of inference. Neither waits for the device."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from vitrail.model.objectives.base import Objective, Tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.objectives.context import StepContext
from vitrail.model.training import lora
from vitrail.model.training.ema import MovingAverage, local_state, swapped
from vitrail.model.training.optimizer import Optimizer
from vitrail.model.training.parallel import Replica
from vitrail.model.training.passes import Passes, cut, take
from vitrail.model.training.peers import WorkerPeers
from vitrail.model.training.replay import Replay
from vitrail.model.training.settings import Optimization
from vitrail.model.training.tuning import Tuning
from vitrail.model.weights.store import OBJECTIVE_PREFIX
from vitrail.pipeline.sampling.order import worker_slots


class Learner:
    """A replica with its objective, its optimiser and, if asked for, its moving average."""

    def __init__(
        self,
        replica: Replica,
        optimization: Optimization,
        loss_fn: ClassificationLoss,
        batch_size: int,
        objective: Objective | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        world, self._tuning = replica.world, tuning or Tuning()
        self.replica, self.objective = replica, objective or Classification()
        self.optimizer = Optimizer(
            replica.backbone, optimization, replica.model.aux_modules, self.objective.parameter_rate
        )
        if name := self.objective.averaged_backbone:
            torch._foreach_copy_(local_state(replica.model[name].network), local_state(replica.network))
        averaged = self.optimizer.parameters | replica.backbone.averaged_statistics()
        self.average = MovingAverage(averaged, optimization.ema) if optimization.ema else None
        self.part_names: list[str] = []  # of the loss, once a step has been taken
        self._peers = WorkerPeers(world, batch_size)
        slots = worker_slots(batch_size, world.rank, world.size)
        self._context = StepContext(
            optimization.seed, None, optimization.steps, batch_size, slots, range(0), world.device, loss_fn.losses
        )
        replays = replica.execution.replays(world.device.type == "cuda")
        self._replay = Replay(self.optimizer.parameters.values(), world.device) if replays else None
        self._last_draws: list[tuple[str, int]] = []  # what the last step asked of `uniform`

    def step(self, step: int, batch: Tensors, passes: int = 1) -> Tensor:
        """Learn from this worker's share of a batch: its views, its `targets` and its `weights`.

        Returns its summed loss, its summed weight, the global gradient norm, and the sum of each of `part_names`.
        """
        context = self._context_at(step, len(batch["weights"]))
        if self._replay:
            loss, *parts = self._replayed(batch, context, passes)
        else:
            loss, *parts = self._learn(batch, context, passes)
        norm = self.optimizer.update(step)
        with torch.no_grad():
            self.objective.after_step(self.replica.model, context.for_rows(context.rows, self._peers))
        if self.average:
            self.average.update(step)
        return torch.stack([loss, batch["weights"].sum(), norm, *parts])

    def _learn(self, batch: Tensors, context: StepContext, passes: int) -> list[Tensor]:
        """Run the forward and backward passes, and return the summed loss and then its summed parts."""
        sums = Passes(self.replica, self.objective, self._peers).run(batch, context, passes)
        self.part_names, self._last_draws = list(sums)[1:], list(context.draws)
        return list(sums.values())

    def _replayed(self, batch: Tensors, context: StepContext, passes: int) -> list[Tensor]:
        """Do what `_learn` does, through a CUDA graph.

        A graph does not know the step, so the kinds of random number that the last step used are drawn as its inputs.
        """
        assert self._replay
        for purpose, count in self._last_draws:
            context.uniform(purpose, count)
        keys = list(context.draws)
        number = None if self._replay.calls else context.number  # the first step finds out what is drawn

        def learn(inputs: list[Tensor]) -> list[Tensor]:
            draws = dict(zip(keys, inputs[len(batch) :], strict=True))
            graph_batch = dict(zip(batch, inputs, strict=False))
            return self._learn(graph_batch, replace(context, number=number, draws=draws), passes)

        return self._replay(learn, [*batch.values(), *context.draws.values()])

    @torch.no_grad()
    def picture(self, step: int, batch: Tensors, most: int) -> Tensor:
        """Return the objective's picture of the first images. Every worker must call this."""
        rows = range(min(most, len(batch["weights"])))
        shown, context = take(batch, rows), self._context_at(step, len(batch["weights"])).for_rows(rows)
        passes = Passes(self.replica, self.objective, self._peers)

        def draw() -> Tensor:
            return self.objective.picture(self.replica.model, shown | passes.outputs(shown, context), context)

        with torch.compiler.set_stance("force_eager"):  # too rare to be worth compiling for
            return self.replica.forward(draw)

    def _context_at(self, step: int, images: int) -> StepContext:
        first = self._context.worker_slots.start
        return replace(
            self._context, number=step, worker_slots=range(first, first + images), rows=range(images), draws={}
        )

    def weights(self) -> dict[str, Tensor]:
        """Return the live tensors that a finished stage saves, without those that are still as they were loaded."""
        tensors = self._changing_tensors()
        if self.objective.saved_config():
            tensors |= self.replica.model.aux_modules.state_dict(prefix=OBJECTIVE_PREFIX)
        return tensors

    def as_saved(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return on rank 0 the whole tensors to store, given `weights` or a copy of them. All workers must call it."""
        tensors = self.replica.whole_tensors(self.replica.network.state_dict() | weights)
        if self._tuning.lora:
            tensors = lora.merged(tensors, self._tuning.lora)
        return self.objective.saved_tensors(self.replica.backbone, tensors) if tensors else {}

    def _changing_tensors(self) -> dict[str, Tensor]:
        network = self.replica.network
        parameters = network.named_parameters(remove_duplicate=False) if self._tuning.freezes else ()
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        return {name: tensor for name, tensor in network.state_dict().items() if name not in frozen}

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds. Their names are the same under every strategy."""
        parts = {
            "network": self._changing_tensors(),
            "objective": self.replica.model.aux_modules.state_dict(),
            "optimizer": self.optimizer.state(),
            "average": self.average.tensors if self.average else {},
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def final_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the network has the weights to score and save: their average, if it has one."""
        if name := self.objective.averaged_backbone:
            return swapped(local_state(self.replica.network), local_state(self.replica.model[name].network))
        return self.average.applied() if self.average else nullcontext()


@torch.no_grad()
def infer(replica: Replica, images: Tensor, passes: int = 1) -> tuple[Tensor, Tensor]:
    """Return the features [n, width] and logits [n, classes] of some images, in fp32."""
    if replica.module.training or replica.model.training:
        replica.module.eval()
    with replica.autocast():
        micro_batches = (take({"image": images}, rows)["image"] for rows in cut(len(images), passes))
        parts = [replica.model(replica.backbone.outputs, micro_batch) for micro_batch in micro_batches]
    features, logits = (torch.cat(column)[: len(images)].float() for column in zip(*parts, strict=True))
    return features, logits
