"""A user's own network, made by a function that is named by its import path."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Features, PatchMask
from vitrail.model.families.external import user_code
from vitrail.model.families.external.foreign import Foreign, timm_head_parts, timm_outputs
from vitrail.model.families.external.patches import timm_features, timm_patch_size


class Factory(Foreign):
    """The backbone around a user's network, which has a linear `head` or is one of timm's."""

    is_users = True

    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        # A factory may load trained weights itself.
        self.keeps_statistics = any((norm.running_var != 1).any() for norm in self.norm_layers().values())

    @property
    def public(self) -> nn.Module:
        return self.network

    def make(self) -> nn.Module:
        a = self.architecture
        network = call_factory(a)
        head: Any = getattr(network, "head", None)
        self._is_timms = hasattr(network, "forward_head") and hasattr(network, "pretrained_cfg")
        self._has_own_head = isinstance(head, nn.Linear) and not hasattr(network, "head_dist")
        if self._is_timms and not self._has_own_head:
            outputs = getattr(network, "num_classes", None)
            a.require(outputs == a.classes, f"the network has {outputs} outputs, but `classes` was {a.classes}")
            return network
        if not a.classes and isinstance(head, nn.Identity):
            return network
        a.require(isinstance(head, nn.Linear), "the network needs a `head`: the torch.nn.Linear that makes the logits")
        a.require(
            head.out_features == a.classes, f"`head` has {head.out_features} outputs, but `classes` was {a.classes}"
        )
        is_listed = isinstance(getattr(network, "blocks", nn.ModuleList()), nn.ModuleList | nn.Sequential)
        a.require(is_listed, "`blocks` must be a torch.nn.ModuleList or Sequential, or be left out")
        if not a.classes:
            network.head = nn.Identity()
        return network

    def head_parts(self) -> Iterable[nn.Module]:
        return timm_head_parts(self.wrapped) if self._is_timms else [self.wrapped.head]

    def find_blocks(self) -> list[nn.Module]:
        if self._is_timms and not (self._has_own_head and hasattr(self.wrapped, "blocks")):
            return super().find_blocks()
        return list(getattr(self.wrapped, "blocks", ()))

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self._is_timms and not self._has_own_head:
            return timm_outputs(self.wrapped, images)
        return super().features_and_logits(images)

    def features_and_patches(self, images: Tensor, mask: PatchMask | None) -> Features:
        if self._is_timms:
            return timm_features(self.wrapped, images, mask)
        return super().features_and_patches(images, mask)

    @property
    def patch_size(self) -> int | None:
        return timm_patch_size(self.wrapped) if self._is_timms else None

    @property
    def token_width(self) -> int:
        return int(self.wrapped.embed_dim)

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        if self._is_timms:
            from timm.models import get_model_args

            from vitrail.model.families.external.timm import resized

            name, arguments = self.wrapped.pretrained_cfg.get("architecture"), get_model_args(self.wrapped)
            plain = dataclasses.replace(self.architecture, name=f"timm/{name}", args=arguments)
            tensors = resized(self, plain, dict(tensors), source).items()
        return super().adapt_state_dict(tensors, source)


def call_factory(a: Architecture) -> nn.Module:
    """Import the architecture's factory, and return the module from `factory(classes=, resolution=, **args)`."""
    arguments = {"classes": a.classes, "resolution": a.resolution, **a.args}
    try:
        factory = user_code.resolve(str(a.factory))
    except (ImportError, AttributeError, SyntaxError) as error:
        remedy = "Install its package, or put its folder on PYTHONPATH."
        raise UserError(f"Cannot import the factory {a.factory}: {error}. {remedy}") from None
    try:
        signature = inspect.signature(factory)
        signature.bind(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"The factory {a.factory} must take the keywords {', '.join(arguments)}: {error}.") from None
    # So that a card cannot call just any function that has **kwargs.
    a.require("classes" in signature.parameters, "the factory must have a parameter named `classes`")
    network: nn.Module = factory(**arguments)
    a.require(isinstance(network, nn.Module), f"it must return a torch.nn.Module, not {type(network).__name__}")
    return network
