"""What a network costs, by arithmetic. Only a user's own network has to be built to find out."""

import math
from dataclasses import dataclass

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.shapes import tensor_shapes


@dataclass(frozen=True)
class Cost:
    """All but `parameters` are for one image."""

    parameters: int
    macs: int  # multiply-adds of the full network's forward pass, as papers count them
    macs_done: int  # those that we do: the last block computes only the class token
    stored: int  # values that the backward pass needs
    stored_with_checkpointing: int  # each block's input, and the inside of the largest block

    def activation_bytes(self, bytes_per_value: int, checkpointing: bool) -> int:
        """An estimate of the memory that one image takes while training."""
        return bytes_per_value * (self.stored_with_checkpointing if checkpointing else self.stored)


def cost(a: Architecture) -> Cost:
    if a.family == "custom":
        from vitrail.model.families.factory import measure

        parameters, macs, stored = measure(a)
        return Cost(parameters, macs, macs, stored, stored)

    parameters = sum(math.prod(shape) for shape in tensor_shapes(a).values())
    macs = a.features * (a.classes + a.features * a.pre_logits)
    outside = 3 * a.resolution**2 + 2 * a.classes  # values stored outside the blocks
    blocks: list[tuple[int, int]] = []  # values of each block's input, and values that it stores
    saved = 0

    if a.family != "vit":
        side = math.ceil(a.resolution / 2)
        macs += side**2 * a.stem_width * 3 * 7 * 7
        outside += 3 * side**2 * a.stem_width
        side = math.ceil(side / 2)
        for inputs, middle, stride in a.units():
            before, side = side**2, math.ceil(side / stride)
            macs += before * inputs * middle + side**2 * (9 + 4) * middle**2
            macs += side**2 * inputs * 4 * middle * (inputs != 4 * middle)
            stored = 2 * (before * (inputs + middle) + side**2 * middle)  # each norm's input and output
            if a.family == "resnet":
                blocks.append((before * inputs, stored))
            else:
                outside += stored

    if a.family != "resnet":
        tokens, width = a.tokens, a.width
        macs += a.grid**2 * a.stem_channels * (a.patch_size // a.stem_stride) ** 2 * width
        dense = 4 * width**2 + 2 * width * a.mlp  # for each token
        block = tokens * (dense + 2 * tokens * width)
        macs += a.depth * block
        blocks += [(tokens * width, tokens * (8 * width + 2 * a.mlp))] * a.depth
        if a.pool == "token":
            saved = block - dense - 2 * tokens * a.heads * width
            blocks[-1] = (tokens * width, 2 * tokens * width)

    inputs_stored, insides = zip(*blocks, strict=True)
    return Cost(parameters, macs, macs - saved, outside + sum(insides), outside + sum(inputs_stored) + max(insides))
