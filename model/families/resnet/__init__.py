"""The names, limits and tensors of the paper's ResNets: BiT, and the units that the hybrids' stem shares with it."""

import re

from vitrail.model.families.architecture import TRAINING, Architecture, Family, Shapes, layer

STAGES = {26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
DEPTHS = "|".join(map(str, STAGES))
PAPERS = ("R50x1", "R50x2", "R101x1", "R152x1", "R152x2", "R200x3", "R152x4")


def named(text: str) -> Architecture | None:
    """Return the ResNet that a lower-case name such as `r50x1` stands for, or None."""
    match = re.fullmatch(rf"r({DEPTHS})x([1-9]\d?)", text)
    if not match:
        return None
    return Architecture(f"R{text[1:]}", "resnet", stages=STAGES[int(match[1])], stem_width=64 * int(match[2]))


def check(a: Architecture) -> None:
    """Raise UserError unless the stem's width and the stages make a ResNet."""
    a.require_counts("stem_width")
    a.require(a.stem_width % 8 == 0, f"`stem_width` must be a multiple of 8, not {a.stem_width}")
    a.require(a.stages or a.family == "hybrid", "`stages` must list at least one stage")
    are_counts = all(type(units) is int and units > 0 for units in a.stages)
    a.require(are_counts and len(a.stages) <= 6, f"`stages` must be up to 6 positive unit counts, not {list(a.stages)}")


def unit_shapes(unit: str, inputs: int, middle: int, norms: tuple[int, ...]) -> Shapes:
    """Return the shapes of one residual unit's tensors. `norms` has the width of each of its three norms."""
    kernels = {"conv1": (middle, inputs, 1, 1), "conv2": (middle, middle, 3, 3), "conv3": (4 * middle, middle, 1, 1)}
    if inputs != 4 * middle:
        kernels["shortcut"] = (4 * middle, inputs, 1, 1)
    tensors: Shapes = {f"{unit}.{name}.weight": shape for name, shape in kernels.items()}
    for number, width in enumerate(norms, 1):
        tensors |= layer(f"{unit}.norm{number}", width)
    return tensors


def shapes(a: Architecture) -> Shapes:
    """Return the shape of each of a BiT ResNet's tensors, by name."""
    tensors: Shapes = {"root.weight": (a.stem_width, 3, 7, 7)}
    for i, (inputs, middle, _) in enumerate(a.units()):
        tensors |= unit_shapes(f"blocks.{i}", inputs, middle, (inputs, middle, middle))
    return tensors | layer("norm", a.stem_channels) | a.head_shapes()


_SETTINGS = ("stages", "stem_width", "pre_logits", *TRAINING)
RESNET = Family("ResNet", f"{__name__}.network:BigTransferResNet", _SETTINGS, check, shapes, named=named)
