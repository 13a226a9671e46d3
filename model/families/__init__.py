"""The table of network families, and all that planning asks of them. Torch is imported only to build a network."""

import dataclasses
from typing import Any

from vitrail.errors import UserError, nearest
from vitrail.model.families import external, resnet, vit
from vitrail.model.families.architecture import Architecture, Shapes, Sizes, count_values
from vitrail.pipeline.decoding.crop import Resolution

FAMILIES = {
    "vit": vit.VIT,
    "resnet": resnet.RESNET,
    "hybrid": vit.HYBRID,
    "custom": external.FACTORY,
    "timm": external.TIMM,
    "transformers": external.TRANSFORMERS,
}
MAX_BLOCKS = 1000


def describe(
    name: str | None, *, classes: int = 1000, resolution: Resolution = 224, pretraining: bool = False, **overrides: Any
) -> Architecture:
    """Return the architecture that a name such as `ViT-B/16`, `R50x1` or `R50+ViT-B/16` stands for, with overrides."""
    if overrides.get("factory") is not None:
        named = Architecture(name or overrides["factory"], "custom")
    elif name is None:
        raise UserError("The model needs a name, such as ViT-B/16, or a factory, such as my_package.nets:build.")
    elif known := _named(name):
        named = known
    else:
        raise UserError(
            f"Unknown model {name!r}. {nearest(name.lower(), vit.PAPERS + resnet.PAPERS)} Names are "
            "ViT-<size>/<patch>, R<depth>x<width factor> or R<depth>+ViT-<size>/<patch>, "
            f"with size {', '.join(vit.SIZES)} and depth {', '.join(map(str, resnet.STAGES))}; or timm/<architecture>."
        )
    pre_logits = pretraining and classes > 0 and FAMILIES[named.family].is_vit
    return _with(dataclasses.replace(named, classes=classes, resolution=resolution, pre_logits=pre_logits), overrides)


def retarget(source: Architecture, *, resolution: Resolution, classes: int | None, **overrides: Any) -> Architecture:
    """Return `source` at another resolution. With `classes`, one linear layer takes the place of its whole head."""
    head: dict[str, Any] = {} if classes is None else {"classes": classes, "pre_logits": False, "head_bias": 0.0}
    target = _with(dataclasses.replace(source, resolution=resolution, **head), overrides)
    if resolution != source.resolution:
        FAMILIES[source.family].check_resolution(source, target)
    return target


def sizes(a: Architecture) -> Sizes:
    """Return a network's sizes. Someone else's is built and tried for that, and refused if it does not work."""
    family = FAMILIES[a.family]
    if family.sizes:
        return family.sizes(a)
    return Sizes(count_values(family.shapes(a)), a.features, a.patch_size if a.family == "vit" else None)


def tensor_shapes(a: Architecture) -> Shapes:
    """Return each tensor's shape by its stored name, or nothing where only building the network can tell."""
    return FAMILIES[a.family].shapes(a)


def checked(a: Architecture) -> Architecture:
    """Return the architecture as it is, or raise UserError if no such network can be built."""
    a.require_choice("family", *FAMILIES)
    sides = a.resolution if isinstance(a.resolution, tuple) else [a.resolution]
    is_whole = all(type(side) is int and side > 0 for side in sides)
    a.require(is_whole, f"`resolution` must be a positive whole number, or two of them, not {a.resolution!r}")
    if a.classes != 0:
        a.require_counts("classes")
    for key in ("dropout", "stochastic_depth", "patch_dropout"):
        a.require(0 <= getattr(a, key) < 1, f"`{key}` must be at least 0 and below 1, not {getattr(a, key)}")
    FAMILIES[a.family].check(a)
    blocks = a.depth + sum(a.stages)
    a.require(blocks <= MAX_BLOCKS, f"`depth` and `stages` make {blocks:,} blocks, and the limit is {MAX_BLOCKS:,}")
    return a


def _named(name: str) -> Architecture | None:
    """Return the architecture of this name in the first family that knows it."""
    for family in FAMILIES.values():
        if architecture := family.named(name.strip().lower()):
            return architecture
    return None


def _with(base: Architecture, overrides: dict[str, Any]) -> Architecture:
    """Return `base` with the overrides that are not None, and refuse any that its family does not take."""
    allowed = FAMILIES[base.family].settings
    changes: dict[str, Any] = {key: tuple(v) if key == "stages" else v for key, v in overrides.items() if v is not None}
    for key, value in changes.items():
        if key in allowed or value == getattr(base, key, None):
            continue
        if key in vit.TRAINING_ONLY:
            raise UserError(f"`{key}` is for plain ViTs and hybrids, and {base.name} is neither. Leave it out.")
        advice = " Pass the network's own settings under `args`." if "args" in allowed else ""
        raise UserError(f"{base.name} has no setting `{key}`. It has: {', '.join(allowed)}.{advice}")
    return checked(dataclasses.replace(base, **{key: changes[key] for key in allowed if key in changes}))
