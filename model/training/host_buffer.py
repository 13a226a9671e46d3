"""Host memory for a checkpoint's file, which a GPU can copy into without waiting."""

import torch
from torch import Tensor

SMALLEST_BLOCK = 2**20


class HostBuffer:
    """`size` zeroed bytes, in blocks that are powers of two.

    torch rounds each pinned allocation up to a power of two, so 65 MiB in one piece would take 128.
    """

    def __init__(self, size: int, pinned: bool) -> None:
        self.blocks: list[Tensor] = []
        while size:
            length = size if size <= SMALLEST_BLOCK else 1 << (size.bit_length() - 1)
            self.blocks.append(torch.zeros(length, dtype=torch.uint8, device="cpu", pin_memory=pinned))
            size -= length

    def put(self, offset: int, tensor: Tensor) -> None:
        """Start copying a tensor's values, in row-major order, to the bytes from `offset` on."""
        data = tensor.contiguous().view(-1).view(torch.uint8)
        for block in self.blocks:
            if offset >= len(block):
                offset -= len(block)
                continue
            length = min(len(data), len(block) - offset)
            block[offset : offset + length].copy_(data[:length], non_blocking=True)
            if length == len(data):
                return
            data, offset = data[length:], 0
