"""What a block of code sends to other workers, and where it would make the host wait for the device."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# By a part of the operator's name: how often a worker sends all but its own share of the tensor.
_ROUNDS = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "broadcast": 1, "": 1}


class Collective(NamedTuple):
    kind: str
    workers: int
    device: str
    dtype: torch.dtype
    values: int  # of the whole tensor
    group: str

    @property
    def bytes_sent(self):
        """By each worker, which no algorithm can better."""
        return _ROUNDS.get(self.kind, 1) * self.values * self.dtype.itemsize * (self.workers - 1) / self.workers


class Traffic(TorchDispatchMode):
    """It sees the thread that entered it, and that thread's backward passes."""

    def __init__(self):
        super().__init__()
        self.collectives, self.waits = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        if any(hasattr(each, "full_tensor") for each in types):
            return NotImplemented  # a DTensor first turns it into local operations and collectives
        given = [each for each in tree_leaves((arguments, named)) if isinstance(each, torch.Tensor)]
        result = operator(*arguments, **named)
        tensors = given + [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if "c10d" in operator.namespace:
            self._note(operator, arguments, max(tensors, key=torch.numel))
        elif operator.namespace == "aten" and _waits(operator, arguments, named, tensors):
            self.waits.append(str(operator))
        return result

    def _note(self, operator, arguments, tensor):
        name = operator.__name__.replace("_", "")
        if name.startswith(("wait", "wrap")):
            return
        boxed = [each for each in arguments if isinstance(each, torch.ScriptObject)]
        group = (
            dist.ProcessGroup.unbox(boxed[0]) if boxed else dist.distributed_c10d._resolve_process_group(arguments[-1])
        )
        kind = next(kind for kind in _ROUNDS if kind in name) or name
        self.collectives.append(
            Collective(kind, group.size(), tensor.device.type, tensor.dtype, tensor.numel(), group.group_name)
        )


def _waits(operator, arguments, named, tensors):
    devices = {each.device.type for each in tensors}
    if operator in (aten._to_copy.default, aten.copy_.default):
        return devices >= {"cpu", "cuda"} and not (named.get("non_blocking") or arguments[2:] == (True,))
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    if operator is aten.index.Tensor:  # with integers its shape is known
        needs_values = any(each.dtype == torch.bool for each in tensors[1:-1])
    return "cuda" in devices and bool(needs_values or operator is aten.lift_fresh.default)
