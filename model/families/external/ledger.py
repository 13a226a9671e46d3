"""What a pass in fp32 on the CPU would hold on a GPU, found by following CUDA's autocast rules through its calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from vitrail.model.families.footprint import FLOAT, MASK, PRODUCT, Bytes, Part

_ATTENTION = "scaled_dot_product_attention"
_IN_BF16 = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu", _ATTENTION}
_IN_BF16 |= {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "multi_head_attention_forward"}
_IN_FP32 = {"layer_norm", "group_norm", "rms_norm", "softmax", "log_softmax", "softplus", "normalize", "interpolate"}
_IN_FP32 |= {"exp", "log", "pow", "__pow__", "rsqrt", "reciprocal", "sum", "cumsum", "norm", "linalg_vector_norm"}
_LIKE_THEIR_INPUT = {"batch_norm", "instance_norm"}  # whatever their weights are
_NOTHING = Part(Bytes(), Bytes(), Bytes())


@dataclass
class _Storage:
    values: int
    each: Bytes
    per_image: bool
    counted: set[str] = field(default_factory=set)  # the precisions in which it is kept already

    @property
    def size(self) -> Bytes:
        return self.values * self.each

    @property
    def unkept(self) -> Bytes:
        bf16 = self.size.bf16 * ("bf16" not in self.counted)
        return Bytes(self.size.fp32 * ("fp32" not in self.counted), bf16, bf16)


class Ledger(TorchFunctionMode):
    """Nothing is really kept, so no backward pass can follow."""

    def __init__(self, network: nn.Module, blocks: Iterable[nn.Module], images: Tensor) -> None:
        super().__init__()
        self._network, self._blocks, self._images = network, list(blocks), len(images)
        self._others: Any = WeakIdKeyDictionary()
        self._activations: Any = WeakIdKeyDictionary()
        self._saved: list[Tensor] = []
        self._parts = [_NOTHING]  # for all the images
        for tensor in (images, *network.parameters(), *network.buffers()):
            self._storage(tensor).counted |= {"fp32", "bf16"}  # they are there with or without a pass
        self._storage(images).per_image = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._saved.append(tensor), lambda _: _)
        with ExitStack() as stack, hooks, self:
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(lambda *_: self._parts.append(_NOTHING)))
            yield

    def parts(self) -> tuple[Part, ...]:
        """The last has the parameters that are in no block."""

        def one(size: Bytes) -> Bytes:
            return Bytes(*(-(-each // self._images) for each in vars(size).values()))

        found = []
        for part in self._parts:
            working = part.working + (part.given or Bytes())  # its output's gradient waits while it is recomputed
            sizes = one(part.kept), one(working), one(part.passing), part.given and one(part.given)
            found.append(Part(*sizes, part.kernels, part.parameters))
        rest = sum(map(Tensor.numel, self._network.parameters())) - sum(part.parameters for part in found)
        return *found[:-1], replace(found[-1], parameters=max(0, rest))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name == _ATTENTION and result.ndim == 4:  # as the fused kernels lay it out
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
        if outputs := _tensors(result):
            self._count(name, _tensors((args, kwargs)), outputs)
        return result

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        # One that no call here made, as when TorchScript or `vmap` did, is judged by its first axis.
        given = [self._storage(x, FLOAT, x.ndim > 0 and len(x) % self._images == 0) for x in inputs]
        floats = [known.each for x, known in zip(inputs, given, strict=True) if x.is_floating_point() and x.ndim]
        follows = set(floats[:1] if name in _LIKE_THEIR_INPUT else floats) == {PRODUCT}
        each = PRODUCT if name in _IN_BF16 or (follows and name not in _IN_FP32) else FLOAT
        per_image = any(known.per_image for known in given)
        made = [self._storage(tensor, each, per_image) for tensor in outputs]
        saved, self._saved = _tensors(self._saved), []
        if name == _ATTENTION and saved:  # the fused kernels keep no scores
            saved = inputs + outputs
            for mask, known in zip(inputs[3:], given[3:], strict=True):
                known.per_image |= mask.ndim == inputs[0].ndim and len(mask) == len(inputs[0])

        part, casts = self._parts[-1], name in _IN_BF16 or name in _IN_FP32
        for tensor in saved:
            known = self._storage(tensor, MASK if name == "dropout" else each, per_image)
            is_copied = casts and tensor.is_floating_point() and known.each != each
            size = replace(tensor.numel() * each, fp32=known.unkept.fp32) if is_copied else known.unkept
            known.counted |= {"fp32"} if is_copied else {"fp32", "bf16"}
            part = (
                replace(part, kept=part.kept + size) if known.per_image else replace(part, kernels=part.kernels + size)
            )
        if per_image:
            copies = (known.values * each for known in given if casts and known.per_image and known.each != each)
            live = sum((known.size for known in self._activations.values()), sum(copies, Bytes()))
            loose = sum((known.unkept for known in self._activations.values()), Bytes())
            backward = made[0].size + (part.given or made[0].size)  # the gradients of this result and of the trunk
            part = replace(part, working=part.working | loose | backward, passing=part.passing | live)
        self._parts[-1] = part

    def _enter(self, block: nn.Module, *arguments: Any) -> None:
        given = [known for tensor in _tensors(arguments) if (known := self._storage(tensor)).per_image]
        size, parameters = sum((known.size for known in given), Bytes()), sum(map(Tensor.numel, block.parameters()))
        self._parts.append(replace(_NOTHING, given=size, parameters=parameters))

    def _storage(self, tensor: Tensor, each: Bytes = FLOAT, per_image: bool = False) -> _Storage:
        """What is known of a tensor's memory. If it is new, it is of this sort."""
        storage = tensor.untyped_storage()
        known: _Storage | None = self._activations.get(storage) or self._others.get(storage)
        if known is None:
            each = each if tensor.dtype == torch.float32 else tensor.element_size() * MASK
            known = _Storage(storage.nbytes() // tensor.element_size(), each, per_image)
            (self._activations if per_image else self._others)[storage] = known
        return known


def _tensors(nested: Any) -> list[Tensor]:
    """Sparse tensors, and those inside a `vmap`, have no storage to count."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and torch._C._has_storage(leaf)]
