"""Networks that other people's code builds. They have to be built, and run, to be measured."""

import dataclasses
import importlib
import re
from collections.abc import Callable
from typing import Any

from vitrail.model.families.architecture import TRAINING, Architecture, Family
from vitrail.model.families.external.user_code import source_digests as source_digests

RANDOMNESS = re.compile(r"drop.*rate")  # in the name of an argument of timm's


def _check_factory(a: Architecture) -> None:
    form = re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", a.factory or "")
    a.require(form, f"`factory` must look like my_package.nets:build, not {a.factory!r}")
    a.require(not a.args.keys() & {"classes", "resolution"}, "the stage sets `classes` and `resolution`, not `args`")


def _check_timm(a: Architecture) -> None:
    a.require(re.fullmatch(r"timm/[\w.]+", a.name), "a name of timm's looks like timm/resnet18")
    a.require("num_classes" not in a.args, "the stage sets `num_classes`, not `args`")
    for key in a.args:
        a.require(
            not RANDOMNESS.search(key), f"give the stage `dropout` or `stochastic_depth`, in place of `{key}` in `args`"
        )


def _named_timm(text: str) -> Architecture | None:
    return Architecture(text, "timm") if text.startswith("timm/") else None


def _planning(name: str) -> Callable[..., Any]:
    """Return a function that calls this one of `planning.py`, which is imported only then, since it needs torch."""

    def call(*arguments: Any) -> Any:
        planning = importlib.import_module(f"{__name__}.planning")
        return getattr(planning, name)(*arguments)

    return call


_BUILT: dict[str, Any] = {
    name: _planning(name) for name in ("sizes", "check_use", "has_batch_norm", "check_resolution", "takes_size")
}
FACTORY = Family(
    "Custom",
    f"{__name__}.factory:Factory",
    ("factory", "args", "head_bias"),
    _check_factory,
    preprocessing=_planning("preprocessing"),
    library="timm",
    **_BUILT,
)
TIMM = dataclasses.replace(
    FACTORY,
    title="timm",
    backbone=f"{__name__}.timm:Timm",
    settings=("args", *TRAINING),
    check=_check_timm,
    named=_named_timm,
)
TRANSFORMERS = Family(
    "transformers", f"{__name__}.transformers:Transformers", TRAINING, lambda _: None, library="transformers", **_BUILT
)
