"""Shards in, augmented batches out.

`loader` is the stream, for a training loop of your own. The other names describe the views that an objective asks for.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitrail.pipeline.batch import BatchSpec, View
    from vitrail.pipeline.decoding.crop import Crop
    from vitrail.pipeline.loading.own_loop import loader
    from vitrail.pipeline.transforms.settings import Augmentation

__all__ = ["Augmentation", "BatchSpec", "Crop", "View", "loader"]

_MODULES = {
    "Augmentation": "transforms.settings",
    "BatchSpec": "batch",
    "Crop": "decoding.crop",
    "View": "batch",
    "loader": "loading.own_loop",
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that the command line starts quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
