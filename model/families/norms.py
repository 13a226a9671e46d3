"""Our networks' normalisation layers, which decide the precision of the residual stream.

CUDA's autocast runs a norm in fp32, on a copy of its input that is kept for the backward pass. With `in_bf16` it reads
and writes bf16, and only its sums are in fp32.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, which reads and writes bf16 if `in_bf16` is set."""

    in_bf16 = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_bf16:
            dtype = torch.promote_types(x.dtype, self.weight.dtype)
            return F.layer_norm(x, self.normalized_shape, self.weight.to(dtype), self.bias.to(dtype), self.eps)
        return _in_bf16(F.layer_norm, x, self.normalized_shape, self)

    def stream(self, z: Tensor) -> Tensor:
        """Return `z` in the dtype of the residual stream that this norm reads, even where FSDP gathers in bf16."""
        if self.in_bf16:
            return z.bfloat16()
        return z.float() if z.device.type != "meta" and torch.is_autocast_enabled(z.device.type) else z


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, which reads and writes bf16 if `in_bf16` is set."""

    in_bf16 = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_bf16:
            return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        return _in_bf16(F.group_norm, x, self.num_groups, self)


def _in_bf16(normalise: Callable[..., Tensor], x: Tensor, extent: object, norm: LayerNorm | GroupNorm) -> Tensor:
    """Apply a norm to values rounded to bf16, and return bf16.

    The CPU's kernel would sum the gradients of the scale and bias in bf16, so it gets the same values in fp32.
    """
    dtype = torch.float32 if x.is_cpu else torch.bfloat16
    x, weight, bias = (tensor.bfloat16().to(dtype) for tensor in (x, norm.weight, norm.bias))
    with torch.autocast(x.device.type, enabled=False):
        return normalise(x, extent, weight, bias, norm.eps).bfloat16()


def use_bf16_residual(root: nn.Module) -> None:
    """Make our norms under `root` keep the residual stream in bf16, for autocast. Parameters stay as they are."""
    for module in root.modules():
        if isinstance(module, LayerNorm | GroupNorm):
            module.in_bf16 = True
