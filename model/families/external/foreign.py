"""Someone else's module as a Backbone. It keeps its own forward pass, head and tensor names."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone, Features, PatchMask
from vitrail.model.families.dropout import KEYS
from vitrail.model.families.external.dry_run import DryRun, try_out, trying
from vitrail.model.families.external.randomness import Drop, KeyedDropout, dropout_sites

_HEAD_PARTS = re.compile(r"pooler|head|classifier|fc|last_linear|last_conv")


class Foreign(Backbone):
    """The base class of backbones that wrap a module from timm, transformers or a user's factory."""

    is_users = False  # so its randomness is left as it was written, and its code may change while a process lives

    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        with torch.device("cpu"):
            try:
                self.wrapped: Any = self.make()
            except UserError:
                raise
            except Exception as error:
                if self.is_users:
                    raise
                raise UserError(f"{a.name} cannot be built {self._as_asked()}: {error!r}") from None
        candidates = [_classifiers(part, a.classes) for part in self.head_parts()]
        last_layers = [layers[-1] for layers in candidates if layers]
        self.classifiers = list(dict.fromkeys(last_layers))  # without repeats
        a.require(self.classifiers or not a.classes, "no layer of it was found that makes the logits")
        head = self.classifiers[0] if len(self.classifiers) == 1 else nn.ModuleList(self.classifiers)
        vars(self).update(head=head, blocks=self.find_blocks())  # not registered, since `wrapped` holds them
        self._drops: list[Drop | KeyedDropout] = []
        self._quiet: list[nn.Module] = []  # a library's own random layers, which stay in evaluation mode
        self._noise: Tensor | None = None  # of the current pass

    def make(self) -> nn.Module:
        """Build the wrapped module, on the CPU."""
        raise NotImplementedError

    def head_parts(self) -> Iterable[nn.Module]:
        """Return the modules that each end in a layer that makes logits."""
        raise NotImplementedError

    def logits(self, images: Tensor) -> Tensor:
        """Return the wrapped module's output: logits [n, classes], or features [n, width] if it has no head."""
        logits: Tensor = self.wrapped(images)
        return logits

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's input [n, width] and the logits [n, classes], from one pass."""
        head_inputs: list[Tensor] = []
        with self.classifiers[0].register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            logits = self.logits(images)
        self.architecture.require(len(head_inputs) == 1, "it must call its `head` once, on features [images, width]")
        features = head_inputs[0] if self.is_users else head_inputs[0].flatten(1)
        return features, logits

    def find_blocks(self) -> list[nn.Module]:
        """Return the repeated blocks that share no parameter with the rest, since FSDP gives each to one block."""
        all_parameters = [parameter for _, parameter in self.wrapped.named_parameters(remove_duplicate=False)]
        return [block for block in _repeated(self.wrapped) if _holds_alone(block, all_parameters)]

    @property
    def network(self) -> nn.Module:
        wrapped: nn.Module = self.wrapped
        return wrapped

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        self._deal(images, noise)
        return self.logits(self.own_channels(images))

    def outputs(self, images: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not self.classifiers:
            features = self(images, noise)
            return features, features
        self._deal(images, noise)
        return self.features_and_logits(self.own_channels(images))

    def forward_features(self, images: Tensor, *, patches: bool = True, mask: PatchMask | None = None) -> Features:
        self.architecture.require(mask is None or self.patch_size, "it is no plain ViT, so it has no patches to mask")
        self._deal(images, None)
        return self.features_and_patches(self.own_channels(images), mask)

    def features_and_patches(self, images: Tensor, mask: PatchMask | None) -> Features:
        """Return what `forward_features` does. Only a library says where a network's patches are."""
        return Features(self.features_and_logits(images)[0] if self.classifiers else self.logits(images))

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        """Add or drop the tensors that come and go with a head, which in a library may include a pooler or a norm."""
        stored, own = dict(tensors), self.network.state_dict()
        if bool(source.classes) != bool(self.architecture.classes):
            unshared = stored.keys() ^ own.keys()
            of_head = {name for name in unshared if _HEAD_PARTS.search(".".join(name.split(".")[:2]))}
            stored = {name: stored[name] for name in stored.keys() - of_head}
            stored |= {name: own[name] for name in of_head & own.keys()}
        return iter(stored.items())

    def prepare(self) -> DryRun:
        """Freeze what the forward pass never uses, and leave only the randomness that was asked for, keyed by image."""
        a = self.architecture
        if a.stochastic_depth or self.is_users:
            self._key_drop_paths()
        a.require(self._drops or not a.stochastic_depth, "it has no layers for `stochastic_depth`. Leave that out")
        a.require(self.classifiers or not a.dropout, "`dropout` acts on the head's input, and it has no head")
        if a.dropout:
            for layer in self.classifiers:
                drop = self._drop(a.dropout, layer.weight.shape[1], -1 if isinstance(layer, nn.Linear) else 1)
                layer.register_forward_pre_hook(partial(lambda drop, _, inputs: drop(inputs[0]), drop))
        if self.is_users:
            with trying(self):
                sites = dropout_sites(self, list(self.blocks), a.size)
            self._drops += [KeyedDropout(site, self._draws(KEYS * len(site.axes))) for site in sites]

        dry_run = try_out(self)
        modules = dict(self.wrapped.named_modules())
        self._quiet = [] if self.is_users else [modules[name] for name in dry_run.random]
        vars(self)["blocks"] = [modules[name] for name in dry_run.blocks]
        for name, parameter in self.wrapped.named_parameters():
            if name in dry_run.unused:
                parameter.requires_grad = False
        self.width = dry_run.sizes.features
        return dry_run

    def train(self, mode: bool = True) -> Self:
        super().train()  # some networks cache their attention biases for evaluation, and forget them only here
        if not mode:
            super().train(False)
        for module in self._quiet:
            module.training = False
        return self

    def _key_drop_paths(self) -> None:
        """Replace each of the library's DropPath layers with one that takes its draws from the images' noise."""
        for parent in list(self.wrapped.modules()):
            for name, module in parent.named_children():
                if type(module).__name__.endswith("DropPath") and (rate := getattr(module, "drop_prob", 0)):
                    setattr(parent, name, self._drop(rate, 1, 0))

    def _as_asked(self) -> str:
        a = self.architecture
        return f"at {a.pixels}" + (" with `stochastic_depth`" if a.stochastic_depth else "")

    def _draws(self, count: int) -> slice:
        """Reserve so many more columns of each image's noise, and return them."""
        self.noise_draws += count
        return slice(self.noise_draws - count, self.noise_draws)

    def _drop(self, rate: float, width: int, axis: int) -> Drop:
        drop = Drop(rate, self._draws(width), axis)
        self._drops.append(drop)
        return drop

    def _deal(self, images: Tensor, noise: Tensor | None) -> None:
        """Hand each random layer its columns of the images' noise, before a pass."""
        if not self.training:
            noise = None
        elif noise is None and self._drops and self.draw_noise:
            noise = self.draw_noise(images.shape[0], self.noise_draws)
        elif noise is None and self._drops:
            noise = images.new_ones(images.shape[0], self.noise_draws)  # no branch is skipped without draws
        self._hold(noise)

    def _hold(self, noise: Tensor | None) -> None:
        self._noise = noise
        for drop in self._drops:
            drop.deal(noise)

    def remember_noise(self) -> Callable[[], None] | None:
        noise = self._noise

        def restore() -> None:
            if self._noise is not noise:
                self._hold(noise)

        return restore if self._drops else None


def timm_head_parts(model: Any) -> list[nn.Module]:
    """Return the modules that a timm model names as its classifier, in its config or by `get_classifier`."""
    names = model.pretrained_cfg.get("classifier") or ()
    if isinstance(names, str):
        names = [names]
    modules = dict(model.named_modules())
    parts = [modules[name] for name in names if name in modules]
    classifier = model.get_classifier()
    parts += classifier if isinstance(classifier, tuple | nn.ModuleList) else [classifier]
    return [part for part in parts if isinstance(part, nn.Module)]


def timm_outputs(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return a timm model's pooled features [n, width] and logits [n, classes], from one pass of its body."""
    maps = model.forward_features(images)
    return model.forward_head(maps, pre_logits=True).flatten(1), model.forward_head(maps)


def _classifiers(part: nn.Module, classes: int) -> list[nn.Linear | nn.Conv2d]:
    return [m for m in part.modules() if isinstance(m, nn.Linear | nn.Conv2d) and m.weight.shape[0] == classes > 0]


def _repeated(module: nn.Module) -> list[nn.Module]:
    """Return the innermost members of lists that have several kernels: a ResNet's units, not its stages or layers."""
    blocks = []
    for child in module.children():
        inner = _repeated(child)
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        is_block = is_member and sum(p.ndim > 1 for p in child.parameters()) > 1
        if is_block and 2 * sum(map(_size, inner)) <= _size(child):  # or else it is mostly made of smaller blocks
            blocks.append(child)
        else:
            blocks += inner
    return blocks


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _holds_alone(block: nn.Module, holders: list[nn.Parameter]) -> bool:
    """Return whether no module outside the block holds its parameters. `holders` has each once for each holder."""
    own = [parameter for _, parameter in block.named_parameters(remove_duplicate=False)]
    distinct = set(own)
    return len(own) == len([parameter for parameter in holders if parameter in distinct])
