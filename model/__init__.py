"""Networks, weights and the training step. `create`, `load` and `Objective` are the public interface."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from vitrail.model.objectives.base import Objective

__all__ = ["Objective", "create", "load"]


def __getattr__(name: str) -> Any:
    """`Objective` is imported on first use, so that the command line starts quickly."""
    if name != "Objective":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vitrail.model.objectives.base import Objective

    return Objective


def create(
    name: str | None = None,
    *,
    classes: int = 1000,
    resolution: int | tuple[int, int] = 224,
    seed: int = 0,
    **settings: Any,
) -> nn.Module:
    """A newly initialised network, such as `create("ViT-B/16")`.

    `settings` are the keys of a job's `model`, but for `mean` and `std`: the caller normalises the images.
    """
    from vitrail.model.families import describe
    from vitrail.model.families.networks import assemble, initial_tensors
    from vitrail.pipeline.decoding.crop import as_resolution

    architecture = describe(name, classes=classes, resolution=as_resolution(resolution), **settings)
    return assemble(architecture, initial_tensors(architecture, seed)).public


def load(
    weights: str | os.PathLike[str], *, resolution: int | tuple[int, int] | None = None, classes: int | None = None
) -> nn.Module:
    """A trained network, on the CPU and in evaluation mode. Its `card` has the preprocessing and the class names.

    `classes` puts a new, zero head on it. Without that, weights that have no head give features in place of logits.
    """
    from vitrail.model.families import retarget
    from vitrail.model.families.networks import assemble
    from vitrail.model.weights.store import adaptation_notes, open_weights
    from vitrail.pipeline.decoding.crop import as_resolution

    source, new_head = open_weights(os.fspath(weights)), classes is not None
    stored = source.card.architecture
    target = retarget(
        stored, resolution=stored.resolution if resolution is None else as_resolution(resolution), classes=classes
    )
    for level, note in adaptation_notes(source, target, new_head):
        logging.getLogger(__name__).log(level, note)
    network: Any = assemble(target, source.adapted_to(target, new_head)).public
    names = None if new_head else source.card.class_names
    network.card = dataclasses.replace(source.card, architecture=target, class_names=names)
    loaded: nn.Module = network.eval()
    return loaded
