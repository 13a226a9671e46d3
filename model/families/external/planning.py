"""Answers `plan`'s questions about someone else's network. Each answer takes building it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from vitrail.errors import UserError
from vitrail.model.families.architecture import Architecture, Sizes, Use
from vitrail.model.families.backbone import BATCH_NORMS
from vitrail.model.families.external.dry_run import DryRun
from vitrail.model.families.external.foreign import Foreign
from vitrail.model.families.networks import adapt_tensors, build

T = TypeVar("T")

_warn_once = functools.cache(logging.getLogger(__name__).warning)  # a sweep plans a stage many times


def _remembered(answer: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of an architecture, but not for a user's code, which may be edited between two jobs."""
    cached = functools.cache(answer)

    def remembered(a: Architecture, *more: Any) -> T:
        return answer(a, *more) if a.factory else cached(a, *more)

    return remembered


@torch.inference_mode(False)
def _tried(a: Architecture) -> tuple[Foreign, DryRun]:
    backbone = cast(Foreign, build(a))
    try:
        return backbone, backbone.prepare()
    except UserError:
        raise
    except Exception as error:
        shape = [2, 3, *a.size]
        remedy = "" if a.factory else " It may need another `resolution`, or inputs other than images."
        raise UserError(f"The network {a.name} fails on images {shape}: {error!r}.{remedy}") from None


@dataclass(frozen=True)
class _Facts:
    """The results of building and trying a network. Layers and parameters are given by name."""

    dry_run: DryRun
    new_norms: list[str]  # the layers that would learn running statistics
    other_norms: list[str]  # those among them that are not torch's batch norms
    scalars: list[str]


@_remembered
def _facts(a: Architecture) -> _Facts:
    backbone, dry_run = _tried(a)
    norms = {} if backbone.keeps_statistics else backbone.norm_layers()
    new = {name: module for name, module in norms.items() if "Frozen" not in type(module).__name__}
    others = [name for name, module in new.items() if not isinstance(module, BATCH_NORMS)]
    return _Facts(dry_run, list(new), others, [name for name, p in backbone.network.named_parameters() if not p.ndim])


def sizes(a: Architecture) -> Sizes:
    """Return the network's sizes, or raise UserError if it cannot be used."""
    dry_run: DryRun = _facts(a).dry_run
    if dry_run.always_random and not a.factory:
        raise UserError(f"{a.name} draws random numbers even in evaluation, so no result of it could be repeated.")
    return dry_run.sizes


def has_batch_norm(a: Architecture) -> bool:
    """Return whether training from new weights would take statistics over the batch."""
    return bool(_facts(a).new_norms)


def check_use(a: Architecture, use: Use) -> None:
    """Refuse a use whose result would depend on how the work is split."""
    facts = _facts(a)
    dry_run, norms, others, scalars = facts.dry_run, facts.new_norms, facts.other_norms, facts.scalars
    if use.sharded and scalars:
        raise UserError(f"FSDP cannot split the scalar parameter {scalars[0]} of {a.name}. Use `parallel: ddp`.")
    if not use.trains:
        return
    depends = f"The result of {a.name} would depend on how the work is split"
    if others and not use.is_trained:
        remedy = "Give it `track_running_stats=False`" if a.factory else "Start from trained weights"
        raise UserError(f"{depends}: its layer {others[0]} takes statistics of one worker's images. {remedy}.")
    if norms and use.micro_batches and not use.is_trained:
        raise UserError(
            f"{depends}: batch normalisation that learns its statistics needs the whole batch in one pass. Leave out "
            "`micro_batch_size`, and save memory with `activation_checkpointing` or more workers."
        )
    varies = f"Runs of {a.name} will differ as runs with other seeds do, when the workers change or a run resumes"
    if a.factory and dry_run.random:
        culprit = f"layer {dry_run.random[0]}" if dry_run.random[0] else "own `forward`"
        _warn_once(f"{varies}: its {culprit} draws random numbers by worker, and not by image as `nn.Dropout` does.")
    if dry_run.by_place:
        _warn_once(f"{varies}: its dropout is given rows of several images in turn. Keep images on their own axis.")
    if a.factory and dry_run.unused:
        _warn_once(f"{a.name} does not use its parameters {', '.join(dry_run.unused[:5])}, so they are not trained.")


@_remembered
def check_resolution(source: Architecture, target: Architecture) -> None:
    """Raise UserError unless tensors of `source` can be adapted to `target`. New tensors stand in for trained ones."""
    sizes(target)
    patch = target.args.get("vision_config", target.args).get("patch_size")
    for side in target.size:
        if isinstance(patch, int) and side % patch:
            spare = f"the last {side % patch} of {side} rows and columns"
            _warn_once(f"{target.name} cuts patches of {patch} px, so {spare} fill no whole patch.")
    for _ in adapt_tensors(build(source).network.state_dict().items(), source, target, True, source.name):
        pass


@_remembered
def takes_size(a: Architecture, side: int) -> bool:
    """Return whether the network, built for its own resolution, gives features of images of another."""
    backbone, dry_run = _tried(a)
    try:
        with torch.no_grad():
            features = backbone.eval().forward_features(torch.zeros(2, 3, side, side), patches=False)
    except Exception:  # libraries refuse a size by nearly any type
        return False
    return features.pooled.shape == (2, dry_run.sizes.features)


def preprocessing(a: Architecture) -> dict[str, Any]:
    """Return what a timm model states for itself. Only a factory's may be trained, and so have a crop that suits it."""
    # A factory may return a timm model, or a network that is built around one.
    configs = (getattr(module, "pretrained_cfg", None) for module in build(a).network.modules())
    stated = dict(next(filter(None, configs), {}))
    return stated if a.factory else stated | {"crop_mode": "squash", "crop_pct": 1.0, "interpolation": "bilinear"}
