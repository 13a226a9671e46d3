"""What a pass in fp32 would hold on a GPU at each precision, found by following CUDA's autocast rules call by call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from vitrail.model.cost.footprint import FLOAT, MASK, PRECISIONS, PRODUCT, STREAM, Bytes, Precision, Segment

_ATTENTION = "scaled_dot_product_attention"
_IN_BF16 = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu", _ATTENTION}
_IN_BF16 |= {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "multi_head_attention_forward"}
_NORMS = {"layer_norm", "group_norm"}  # in fp32, but for our own under `bf16_residual`
_IN_FP32 = {"rms_norm", "softmax", "log_softmax", "softplus", "normalize", "interpolate"}
_IN_FP32 |= {"exp", "log", "pow", "__pow__", "rsqrt", "reciprocal", "sum", "cumsum", "norm", "linalg_vector_norm"}
_LIKE_THEIR_INPUT = {"batch_norm", "instance_norm"}  # whatever their weights are
_POWERS = {"pow", "__pow__", "square"}  # whose derivative is made in two more steps
_NOTHING = Segment(Bytes(), Bytes(), Bytes())


@dataclass
class _Storage:
    values: int
    each: Bytes  # for one value
    per_image: bool
    counted: set[Precision] = field(default_factory=set)  # the precisions at which it is kept already

    @property
    def size(self) -> Bytes:
        return self.values * self.each

    @property
    def unkept(self) -> Bytes:
        return Bytes(*(0 if precision in self.counted else self.size[precision] for precision in PRECISIONS))


class Ledger(TorchFunctionMode):
    """Nothing is really kept, so no backward pass can follow. `autocast` says whether its rules apply just now."""

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module], batch: Iterable[Tensor], images: int) -> None:
        super().__init__()
        self.autocast = True
        self.draws: Mapping[Any, Tensor] = {}  # the images' random numbers, which appear as the pass asks for them
        self._blocks, self._images = list(blocks), images
        self._entered: set[nn.Module] = set()
        self._others: Any = WeakIdKeyDictionary()
        self._activations: Any = WeakIdKeyDictionary()
        self._saved: list[Tensor] = []
        self._segments = [_NOTHING]  # for all the images
        self._forward_peaks = defaultdict[int, Bytes](Bytes)  # by segment: what is kept so far, and the rest
        for tensor in (*model.parameters(), *model.buffers()):
            self._storage(tensor).counted.update(PRECISIONS)  # they are there with or without a pass
        for tensor in batch:
            known = self._storage(tensor)
            known.counted.update(PRECISIONS)
            known.per_image = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this block every call of torch is counted."""
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._saved.append(tensor), lambda _: _)
        with ExitStack() as stack, hooks, self:
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(lambda *_: self._segments.append(_NOTHING)))
            yield

    def segments(self, parameters: int) -> tuple[Segment, ...]:
        """Return the pass's segments, for one image. The last has those of the `parameters` that are in no block."""

        def for_one(size: Bytes) -> Bytes:
            return Bytes(*(-(-size[precision] // self._images) for precision in PRECISIONS))

        found = []
        for number, each in enumerate(self._segments):
            forward = self._forward_peaks[number] + -1 * each.kept
            working = (each.working | forward) + (each.inputs or Bytes())  # its output's gradient waits meanwhile
            sizes = for_one(each.kept), for_one(working), for_one(each.passing), each.inputs and for_one(each.inputs)
            found.append(Segment(*sizes, each.kernels, each.parameters))
        rest = parameters - sum(each.parameters for each in found)
        return *found[:-1], replace(found[-1], parameters=max(0, rest))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name == _ATTENTION and result.ndim == 4:  # as the fused kernels lay it out
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
        if outputs := _tensors(result):
            self._count(name, _tensors((args, kwargs)), outputs)
        return result

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for drawn in self.draws.values():
            self._storage(drawn).per_image = True
        # One that no call here made, as when TorchScript or `vmap` did, is judged by its first axis.
        storages = [self._storage(x, FLOAT, x.ndim > 0 and len(x) % self._images == 0) for x in inputs]
        each, per_image = self._result_size(name, inputs, storages), any(known.per_image for known in storages)
        made = [self._storage(tensor, each, per_image) for tensor in outputs]
        saved, self._saved = _tensors(self._saved), []
        if name == _ATTENTION and saved:  # the fused kernels keep no scores
            saved = inputs + outputs
            for mask, known in zip(inputs[3:], storages[3:], strict=True):
                known.per_image |= mask.ndim == inputs[0].ndim and len(mask) == len(inputs[0])
        casts = self.autocast and (name in _IN_BF16 or name in _NORMS or name in _IN_FP32)
        for tensor in saved:
            known = self._storage(tensor, MASK if name == "dropout" else each, per_image)
            self._keep(tensor, known, each if casts and tensor.is_floating_point() else known.each)
        if per_image:
            segment, activations = self._segments[-1], list(self._activations.values())
            copies = (_copy_size(known, each) for known in storages if casts and known.per_image)
            live = sum((known.size for known in activations), sum(copies, Bytes()))
            loose = sum((known.unkept for known in activations), Bytes())
            backward = made[0].size + (segment.inputs or made[0].size)  # the gradients of this result and of the trunk
            self._forward_peaks[len(self._segments) - 1] |= segment.kept + loose
            if name in _POWERS:
                backward += 2 * made[0].size
            working, passing = segment.working | backward, segment.passing | live
            self._segments[-1] = replace(segment, working=working, passing=passing)

    def _result_size(self, name: str, inputs: list[Tensor], storages: list[_Storage]) -> Bytes:
        """Return the bytes of one value of a call's result."""
        if not self.autocast or name in _IN_FP32:
            return FLOAT
        if name in _IN_BF16:
            return PRODUCT
        if name in _NORMS:
            return STREAM
        floats = [(x, known) for x, known in zip(inputs, storages, strict=True) if x.is_floating_point() and x.ndim]
        if name in _LIKE_THEIR_INPUT:
            floats = floats[:1]
        if not any(known.per_image for _, known in floats):
            return FLOAT
        # The widest input decides. Our networks cast what they broadcast, such as a scale, to the stream's type.
        largest, widest = max(x.numel() for x, _ in floats), Bytes()
        for x, known in floats:
            is_broadcast = x.numel() < largest or not known.per_image
            widest |= STREAM if is_broadcast and known.each == FLOAT else known.each
        return widest

    def _keep(self, tensor: Tensor, known: _Storage, used_as: Bytes) -> None:
        """Count a tensor that the backward pass needs: itself, or the copy that autocast makes for this call."""
        sizes = []
        for precision in PRECISIONS:
            if used_as[precision] == known.each[precision]:
                sizes.append(known.unkept[precision])
                known.counted.add(precision)
            else:
                sizes.append(tensor.numel() * used_as[precision])
        segment = self._segments[-1]
        if known.per_image:
            self._segments[-1] = replace(segment, kept=segment.kept + Bytes(*sizes))
        else:
            self._segments[-1] = replace(segment, kernels=segment.kernels + Bytes(*sizes))

    def _enter(self, block: nn.Module, *arguments: Any) -> None:
        storages = [known for tensor in _tensors(arguments) if (known := self._storage(tensor)).per_image]
        parameters = 0 if block in self._entered else sum(map(Tensor.numel, block.parameters()))
        self._entered.add(block)
        self._segments.append(
            replace(_NOTHING, inputs=sum((known.size for known in storages), Bytes()), parameters=parameters)
        )

    def _storage(self, tensor: Tensor, each: Bytes = FLOAT, per_image: bool = False) -> _Storage:
        """Return what is known of a tensor's memory. If it is new, it is of this sort."""
        storage = tensor.untyped_storage()
        known: _Storage | None = self._activations.get(storage) or self._others.get(storage)
        if known is None:
            each = each if tensor.dtype == torch.float32 else tensor.element_size() * MASK
            known = _Storage(storage.nbytes() // tensor.element_size(), each, per_image)
            (self._activations if per_image else self._others)[storage] = known
        return known


def _copy_size(known: _Storage, used_as: Bytes) -> Bytes:
    """Return the size of the copy that autocast makes of a tensor, at each precision where it makes one."""
    return Bytes(*(known.values * used_as[p] if used_as[p] != known.each[p] else 0 for p in PRECISIONS))


def _tensors(nested: Any) -> list[Tensor]:
    """Sparse tensors, and those inside a `vmap`, have no storage to count."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and torch._C._has_storage(leaf)]
