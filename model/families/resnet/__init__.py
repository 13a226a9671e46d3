"""The paper's ResNets in numbers: BiT, and the convolutions that the hybrids' stem shares with it."""

import math
import re

from vitrail.model.families.architecture import TRAINING, Architecture, Cost, Family, Shapes, layer, size, tally
from vitrail.model.families.footprint import COPY, FLOAT, INDEX, PRODUCT, STREAM, Bytes, Part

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


# For each weight: its difference from the filter's mean, and the standardised kernel.
_STANDARDISED = FLOAT + PRODUCT
_NORMED = 2 * STREAM + COPY  # a norm's input, its ReLU's output, and that as a convolution reads it
_PADDED = Bytes(4, 0, 2)  # a hybrid pads before a stride. Under autocast that is the convolution's own copy


def convolution_cost(a: Architecture) -> tuple[int, list[Part], int]:
    """Multiply-adds, the root and the units, and the values in the last map."""
    side, weights = math.ceil(a.resolution / 2), a.stem_width * 3 * 7 * 7
    macs, convolved, side = side**2 * weights, (side + 2) ** 2 * a.stem_width, math.ceil(side / 2)  # with its padding
    each, kept = (STREAM, 2 * STREAM) if a.family == "hybrid" else (PRODUCT, PRODUCT)
    kept = 3 * (a.resolution + 5) ** 2 * PRODUCT + convolved * kept + side**2 * a.stem_width * INDEX
    parts = [Part(kept, 2 * convolved * each, kept + convolved * PRODUCT, None, weights * _STANDARDISED, weights)]
    for inputs, middle, stride in a.units():
        before, side, has_shortcut = side**2, math.ceil(side / stride), inputs != 4 * middle
        macs += before * inputs * middle + side**2 * ((9 + 4) * middle**2 + inputs * 4 * middle * has_shortcut)
        weights = size(unit_shapes("", inputs, middle, ()))
        unit = _post_activation if a.family == "hybrid" else _pre_activation
        maps = before * inputs, (before + side**2) * middle, side**2 * 4 * middle
        kept, working, passing, given = unit(*maps, has_shortcut)
        kept += (a.family == "hybrid" and stride > 1) * (2 * side + 1) ** 2 * middle * _PADDED
        parts.append(Part(kept, working, passing, given, weights * _STANDARDISED, weights))
    return macs, parts, side**2 * a.stem_channels


def _pre_activation(inputs: int, middles: int, outputs: int, has_shortcut: bool) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """A unit's sizes as `Part` has them, from the values in its maps."""
    given, shortcut = inputs * PRODUCT, outputs * has_shortcut * PRODUCT
    kept = (inputs + middles) * _NORMED + inputs * has_shortcut * COPY
    passing = inputs * (STREAM + 2 * COPY) | inputs * STREAM + shortcut + middles * _NORMED
    passing |= 3 * outputs * PRODUCT + middles * STREAM
    return kept, inputs * COPY + 2 * outputs * PRODUCT + shortcut + middles * STREAM, given + passing, given


def _post_activation(inputs: int, middles: int, outputs: int, has_shortcut: bool) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """The last ReLU keeps its output, which is the next part's input, and is counted there."""
    given = inputs * STREAM
    kept = given + inputs * (1 + has_shortcut) * COPY + middles * _NORMED + outputs * (1 + has_shortcut) * STREAM
    passing = outputs * (PRODUCT + (2 + has_shortcut) * STREAM) + middles * STREAM
    return kept, (3 + has_shortcut) * outputs * STREAM, given + passing, given


def cost(a: Architecture) -> Cost:
    return tally(a, shapes(a), *convolution_cost(a))


_SETTINGS = ("stages", "stem_width", "pre_logits", *TRAINING)
RESNET = Family("ResNet", f"{__name__}.network:BigTransferResNet", _SETTINGS, check, cost, shapes=shapes, named=named)
