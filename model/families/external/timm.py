"""Any of timm's models. `args` are its `model_args`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import timm
from torch import Tensor, nn

from vitrail.errors import UserError, nearest
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Features, PatchMask
from vitrail.model.families.external.foreign import Foreign, timm_head_parts, timm_outputs
from vitrail.model.families.external.patches import timm_features, timm_patch_size

# These would make timm read a file, which may be a pickle, or build something other than one backbone.
_REFUSED = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir", "features_only"}


class Timm(Foreign):
    """The backbone around a model that `timm.create_model` builds."""

    def make(self) -> nn.Module:
        return create(self.architecture)

    def head_parts(self) -> Iterable[nn.Module]:
        return timm_head_parts(self.wrapped)

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return timm_outputs(self.wrapped, images)

    def features_and_patches(self, images: Tensor, mask: PatchMask | None) -> Features:
        return timm_features(self.wrapped, images, mask)

    @property
    def patch_size(self) -> int | None:
        return timm_patch_size(self.wrapped)

    @property
    def token_width(self) -> int:
        return int(self.wrapped.embed_dim)

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        return super().adapt_state_dict(resized(self, self.architecture, dict(tensors), source).items(), source)


def resized(backbone: Foreign, a: Architecture, tensors: dict[str, Tensor], source: Architecture) -> dict[str, Tensor]:
    """Return `source`'s tensors at the resolution of `backbone`, which timm builds from `a`.

    timm does the work: it resizes position tables as it loads them.
    """
    own, head = backbone.network.state_dict(), backbone.head_names()
    misfit = any(tensors[name].shape != own[name].shape for name in tensors.keys() & own.keys() - head)
    if not misfit or source.resolution == a.resolution:
        return tensors
    try:
        return create(a, tensors, num_classes=source.classes).state_dict()
    except Exception as error:
        raise UserError(
            f"timm cannot fit {source.name} from {source.pixels} to {a.pixels}: "
            f"{' '.join(str(error).split())[:300]} Use `resolution: {source.to_dict()['resolution']}`."
        ) from None


def check_buildable(a: Architecture) -> None:
    """Raise unless timm has this architecture, and can build it without reading a file."""
    name = a.name.removeprefix("timm/")
    if name not in timm.list_models():
        if timm.is_model(name):
            raise UserError(f"{a.name} names trained weights. To start from them, use `from: hf://{a.name}`.")
        raise UserError(f"timm {timm.__version__} has no architecture {name}. {nearest(name, timm.list_models())}")
    if refused := a.args.keys() & _REFUSED:
        raise UserError(f"{a.name}: timm's argument `{min(refused)}` is not taken. Give weights with `from`.")


def create(
    a: Architecture, tensors: Mapping[str, Tensor] | None = None, label_offset: int = 0, **more: Any
) -> nn.Module:
    """Return timm's model for an architecture. No file is read, and nothing is downloaded.

    If `tensors` are given they fill it, and timm brings them up to date as it does a file's.
    """
    name = a.name.removeprefix("timm/")
    check_buildable(a)
    arguments = {**a.args, "num_classes": a.classes, **more}
    if "img_size" in arguments or getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = a.size
    if a.stochastic_depth:
        arguments["drop_path_rate"] = a.stochastic_depth
    if tensors is not None:
        overlay = {"state_dict": dict(tensors), "num_classes": arguments["num_classes"], "label_offset": label_offset}
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": overlay | {"source": None}}
    network: nn.Module = timm.create_model(name, **arguments)
    if tensors is not None:
        del vars(network)["pretrained_cfg"]["state_dict"]
    return network
