"""The forward and backward passes of one step, cut into micro-batches. The gradients do not depend on the cut."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from vitrail.model.objectives.base import Objective, Tensors
from vitrail.model.objectives.context import Peers, StepContext
from vitrail.model.training.parallel import Replica

LOSS = "loss"


@dataclass(frozen=True)
class Passes:
    """Runs a step's forward and backward passes on this worker's images, one micro-batch at a time."""

    replica: Replica
    objective: Objective
    peers: Peers

    def run(self, batch: Tensors, context: StepContext, passes: int) -> Tensors:
        """Leave the gradients of the global batch's mean loss on the parameters.

        Return the weighted sums, over this worker's images, of the loss and of each of its parts.
        """
        micro_batches = cut(len(batch["weights"]), passes)
        if self.objective.coupled:
            return self._coupled(batch, context, micro_batches)
        sums = []
        for number, rows in enumerate(micro_batches, 1):
            with self.replica.accumulating(more_to_come=number < passes, padding=not rows):
                compute_loss = partial(self._micro_loss, take(batch, rows), context.for_rows(rows))
                loss, pass_sums = self.replica.forward(compute_loss)
                self._backward(loss, context)
            sums.append(pass_sums)
        return {name: reduce(torch.add, (one_pass[name] for one_pass in sums)) for name in sums[0]}

    def outputs(self, micro_batch: Tensors, context: StepContext) -> Tensors:
        """Return what the teacher and the student give for a micro-batch. Call it within `Replica.forward`."""
        teacher_outputs, student_outputs = self._teacher_and_student(micro_batch, context)
        return teacher_outputs | student_outputs

    def _teacher_and_student(self, micro_batch: Tensors, context: StepContext) -> tuple[Tensors, Tensors]:
        """Return the teacher's outputs, which have no gradients, and the student's."""
        with torch.no_grad(), self.replica.autocast():
            teacher_outputs = in_fp32(self.objective.forward_teacher(self.replica.model, micro_batch, context))
        return teacher_outputs, self._student(micro_batch | teacher_outputs, context)

    def _student(self, micro_batch: Tensors, context: StepContext) -> Tensors:
        with self.replica.autocast(), self.replica.model.keyed_noise(context):
            return in_fp32(self.objective.forward(self.replica.model, micro_batch, context))

    def _micro_loss(self, micro_batch: Tensors, context: StepContext) -> tuple[Tensor, Tensors]:
        return self._loss(micro_batch | self.outputs(micro_batch, context), context)

    def _loss(self, batch: Tensors, context: StepContext) -> tuple[Tensor, Tensors]:
        """Return the weighted sum of the images' losses, and the detached sums of the loss and its parts by name."""
        losses, parts = self.objective.loss(self.replica.model, batch, context)
        loss = (losses * batch["weights"]).sum()
        sums = {name: (part.detach() * batch["weights"]).sum() for name, part in parts.items()}
        return loss, {LOSS: loss.detach()} | sums

    def _backward(self, loss: Tensor, context: StepContext) -> None:
        # Gradients are averaged over workers, so this makes them the mean over the global batch, however it is cut.
        self.replica.backward(loss * (self.replica.world.size / context.batch_size))

    def _coupled(self, batch: Tensors, context: StepContext, micro_batches: list[range]) -> Tensors:
        """Run the passes for a loss that needs every image's outputs at once, as a contrastive one does.

        There is room for only one micro-batch's activations. So all but the last micro-batch first run without
        gradients. The loss then gives the gradient of each of their outputs, and each runs again, with the same random
        numbers, to take that gradient back to the weights.
        """
        replica = self.replica
        *earlier, last = micro_batches
        first_runs = []
        for rows in earlier:
            random_state = _RandomState.now(context.device)
            with torch.no_grad():
                teacher_outputs, student_outputs = replica.forward(
                    partial(self._teacher_and_student, take(batch, rows), context.for_rows(rows))
                )
            first_runs.append(_FirstRun(rows, random_state, teacher_outputs, student_outputs))
        with replica.accumulating(more_to_come=bool(earlier), padding=not last):
            loss, sums = replica.forward(partial(self._whole_loss, batch, context, first_runs, last))
            self._backward(loss, context)
        for run in first_runs:
            run.random_state.restore()
            with replica.accumulating(more_to_come=run is not first_runs[-1], padding=not run.rows):
                replica.backward(replica.forward(partial(self._surrogate, batch, context, run)))
        return sums

    def _whole_loss(
        self, batch: Tensors, context: StepContext, first_runs: list["_FirstRun"], last: range
    ) -> tuple[Tensor, Tensors]:
        """Run the last micro-batch with gradients, and return the loss on its outputs and those of the first runs."""
        teacher_outputs, student_outputs = self._teacher_and_student(take(batch, last), context.for_rows(last))
        outputs, every_row = teacher_outputs | student_outputs, range(len(batch["weights"]))
        if first_runs:
            for run in first_runs:
                run.student_outputs = {
                    name: run.student_outputs[name].detach().requires_grad_(student_outputs[name].requires_grad)
                    for name in student_outputs
                }
            pieces = [run.teacher_outputs | run.student_outputs for run in first_runs] + [outputs]
            # Fillers come last, and are cut off unless the worker has nothing else.
            row_count = max(1, len(every_row))
            outputs = {name: torch.cat([piece[name] for piece in pieces])[:row_count] for name in outputs}
        return self._loss(take(batch, every_row) | outputs, context.for_rows(every_row, self.peers))

    def _surrogate(self, batch: Tensors, context: StepContext, run: "_FirstRun") -> Tensor:
        """Return a number whose gradient, at each output, is the one that the loss has left on the first run's."""
        outputs = self._student(take(batch, run.rows) | run.teacher_outputs, context.for_rows(run.rows))
        gradients = {name: first.grad for name, first in run.student_outputs.items()}
        terms = [(outputs[name] * gradient).sum() for name, gradient in gradients.items() if gradient is not None]
        return reduce(torch.add, terms)


@dataclass
class _FirstRun:
    """The outputs of a micro-batch's pass without gradients, and the random state that it started from."""

    rows: range
    random_state: "_RandomState"
    teacher_outputs: Tensors
    student_outputs: Tensors


def cut(images: int, passes: int) -> list[range]:
    """Return the rows of each micro-batch. Their sizes differ by at most one, and the last ones may be empty."""
    size, larger = divmod(images, passes)
    sizes = [size + 1] * larger + [size] * (passes - larger)
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def take(batch: Tensors, rows: range) -> Tensors:
    """Return some rows of a batch. Every worker runs every pass, so no rows give one filler: zeros, of no weight."""
    if not rows:
        return {name: tensor.new_zeros((1, *tensor.shape[1:])) for name, tensor in batch.items()}
    return {name: tensor[rows.start : rows.stop] for name, tensor in batch.items()}


def in_fp32(outputs: Tensors) -> Tensors:
    """Return an objective's outputs as its `loss` gets them."""
    return {name: output.float() if output.is_floating_point() else output for name, output in outputs.items()}


@dataclass(frozen=True)
class _RandomState:
    """The state of torch's own generator, for the layers of a user's network whose randomness cannot be keyed."""

    generator: torch.Generator
    state: Tensor

    @classmethod
    def now(cls, device: torch.device) -> "_RandomState":
        generator = default_generator(device)
        return cls(generator, generator.get_state())

    def restore(self) -> None:
        self.generator.set_state(self.state)


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that torch draws from on a device."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
