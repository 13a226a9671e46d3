"""The paper's ResNets in numbers: BiT, and the convolutions that the hybrids' stem shares with it."""

import math
import re

from vitrail.model.families.architecture import TRAINING, Architecture, Cost, Family, Shapes, layer, tally

STAGES = {26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
DEPTHS = "|".join(map(str, STAGES))
PAPERS = ("R50x1", "R50x2", "R101x1", "R152x1", "R152x2", "R200x3", "R152x4")


def named(text: str) -> Architecture | None:
    match = re.fullmatch(rf"r({DEPTHS})x([1-9]\d?)", text)
    return match and Architecture(f"R{text[1:]}", "resnet", stages=STAGES[int(match[1])], stem_width=64 * int(match[2]))


def check(a: Architecture) -> None:
    a.require_counts("stem_width")
    a.require(a.stem_width % 8 == 0, f"`stem_width` must be a multiple of 8, not {a.stem_width}")
    a.require(a.stages or a.family == "hybrid", "`stages` must list at least one stage")
    counts = all(type(units) is int and units > 0 for units in a.stages)
    a.require(counts and len(a.stages) <= 6, f"`stages` must be up to 6 positive unit counts, not {list(a.stages)}")


def unit_shapes(unit: str, inputs: int, middle: int, norms: tuple[int, ...]) -> Shapes:
    kernels = {"conv1": (middle, inputs, 1, 1), "conv2": (middle, middle, 3, 3), "conv3": (4 * middle, middle, 1, 1)}
    kernels |= {"shortcut": (4 * middle, inputs, 1, 1)} if inputs != 4 * middle else {}
    found: Shapes = {f"{unit}.{name}.weight": shape for name, shape in kernels.items()}
    for number, width in enumerate(norms, 1):
        found |= layer(f"{unit}.norm{number}", width)
    return found


def shapes(a: Architecture) -> Shapes:
    found: Shapes = {"root.weight": (a.stem_width, 3, 7, 7)}
    for i, (inputs, middle, _) in enumerate(a.units()):
        found |= unit_shapes(f"blocks.{i}", inputs, middle, (inputs, middle, middle))
    return found | layer("norm", a.stem_channels) | a.head_shapes()


def convolution_cost(a: Architecture) -> tuple[int, int, list[tuple[int, int]]]:
    """Multiply-adds; the values that the root stores; and each unit's input and stored values."""
    side, units = math.ceil(a.resolution / 2), []
    macs, root = side**2 * a.stem_width * 3 * 7 * 7, 3 * side**2 * a.stem_width
    side = math.ceil(side / 2)
    for inputs, middle, stride in a.units():
        before, side = side**2, math.ceil(side / stride)
        macs += before * inputs * middle + side**2 * (9 + 4) * middle**2
        macs += side**2 * inputs * 4 * middle * (inputs != 4 * middle)
        units.append((before * inputs, 2 * (before * (inputs + middle) + side**2 * middle)))  # each norm's in and out
    return macs, root, units


def cost(a: Architecture) -> Cost:
    return tally(a, shapes(a), *convolution_cost(a), saved=0)


_SETTINGS = ("stages", "stem_width", "pre_logits", *TRAINING)
RESNET = Family("ResNet", f"{__name__}.network:BigTransferResNet", _SETTINGS, check, cost, shapes=shapes, named=named)
