"""The check that a trained network still computes numbers. The last update is followed by no loss that would tell."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vitrail.jobs.task import Diverged, Task
from vitrail.model.training.parallel import Replica
from vitrail.model.training.step import infer


def check_finite(task: Task, replica: Replica, tensors: Mapping[str, Tensor], step: int) -> None:
    """Raise `Diverged` on every worker unless `tensors`, which rank 0 holds, and the network's outputs are finite."""
    # Minus infinity is let through, since attention masks hold it. In a weight, it shows in the outputs.
    floats = (tensor for tensor in tensors.values() if tensor.is_floating_point())
    is_broken = any(tensor.isnan().any() or tensor.isposinf().any() for tensor in floats)
    if not task.only_needs_features:  # a frozen backbone is as it was
        is_broken |= not _gives_finite_outputs(replica, task.card.architecture.size)
    if replica.world.all_reduce([is_broken])[0]:
        raise Diverged(
            f"After step {step} the weights, or what they compute, are not finite, so they were not saved. "
            "A lower optimizer.lr or more optimizer.warmup_steps often helps."
        )


def _gives_finite_outputs(replica: Replica, size: tuple[int, int]) -> bool:
    """Return whether a fixed image has finite outputs. Weights of 1e30 are finite, but overflow on any image."""
    image = torch.linspace(0, 1, 3 * size[0] * size[1], device=replica.world.device).view(1, 3, *size)
    with torch.compiler.set_stance("force_eager"):  # one pass is not worth compiling for
        return all(output.isfinite().all() for output in infer(replica, image))
