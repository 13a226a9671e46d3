"""Where each of our tensors lies in someone else's file. One table serves for reading, checking and writing."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vitrail.errors import RunError, UserError
from vitrail.model.families import checked, tensor_shapes, vit
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats.files import TensorShapes, tensor_reader

if TYPE_CHECKING:
    from torch import Tensor

# A pattern for the start of our name, and what replaces it. Several replacements are stacked parts, as q, k and v are.
Rules = Sequence[tuple[str, str | tuple[str, ...]]]
Layout = dict[str, tuple[str, ...]]  # our name: its parts' stored names

NUMERICS = ("layer_norm_eps", "group_norm_eps", "variance_eps", "deviation_eps")
_KEPT = ("name", "position_resize", *NUMERICS)


@dataclass(frozen=True)
class WeightsHeader:
    """A file of weights as its header and configuration describe it: its card, and where each tensor lies."""

    card: Card
    layout: Layout
    inputs_first: bool = False  # kernels lie as JAX and TensorFlow have them: (in, out) and (height, width, in, out)
    load: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None  # in place of a layout: a library does it
    objective: Layout = field(default_factory=dict)  # of an objective's own modules
    stored_as: Architecture | None = None  # if its table of positions is for another resolution than the card's

    def check(self, stored: TensorShapes, spare: tuple[str, ...] = ()) -> WeightsHeader:
        """Return this header, or raise UserError if the file lacks a tensor or has one in another shape.

        Other tensors are refused too, unless their names start with one of `spare`.
        """
        a = self.stored_as or self.card.architecture
        wanted = {key for keys in (*self.layout.values(), *self.objective.values()) for key in keys}
        differences = (
            ("lacks", wanted - stored.keys()),
            ("has the unexpected", {key for key in stored.keys() - wanted if not key.startswith(spare)}),
        )
        if problems := [f"{verb} {some(keys)}" for verb, keys in differences if keys]:
            raise UserError(f"{stored.file} is not a whole, plain {a.name}: it {', and '.join(problems)}.")
        for name, shape in tensor_shapes(a).items():  # anyone else's network is checked once it is built
            keys = self.layout[name]
            part = (shape[0] // len(keys), *shape[1:])
            for key in keys:
                if not self._fits(name, part, stored[key]):
                    needs = f"{a.name} needs {list(self._stored_order(name, part))}"
                    raise UserError(f"{stored.file} holds {key} as {list(stored[key])}, but {needs}.")
        return self

    def _stored_order(self, name: str, part: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape that a part of one of our tensors has in the file."""
        is_kernel = self.inputs_first and name.endswith(".weight") and len(part) > 1
        return (*part[2:], part[1], part[0]) if is_kernel else part

    def _fits(self, name: str, part: tuple[int, ...], stored: tuple[int, ...]) -> bool:
        """Return whether a stored shape holds this part, leaving axes of length 1 aside."""
        if self.inputs_first and ".attention." in name:  # the heads have an axis of their own
            return math.prod(stored) == math.prod(part)
        return [n for n in stored if n != 1] == [n for n in self._stored_order(name, part) if n != 1]

    def read_tensors(self, stored: TensorShapes) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor under our name and in our shape."""
        with tensor_reader(stored) as read:
            if not self.load:
                yield from self._laid_out(read)
                return
            with describing(stored):
                loaded = self.load({key: read(key) for key in stored})
            yield from loaded.items()

    def _laid_out(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        import torch

        shapes = tensor_shapes(self.stored_as or self.card.architecture)
        yield from ((name, read(name)) for name in self.layout if name not in shapes)
        for name in shapes:
            keys = self.layout[name]
            shape = (shapes[name][0] // len(keys), *shapes[name][1:])
            parts = [read(key).float().reshape(self._stored_order(name, shape)) for key in keys]
            if self.inputs_first and name.endswith(".weight") and len(shape) > 1:
                parts = [part.movedim((-1, -2), (0, 1)) for part in parts]
            # A copy, in standard strides: FSDP takes a permuted kernel for a channels-last one, and refuses it.
            yield name, torch.cat([part.flatten() for part in parts]).view(shapes[name])


@contextmanager
def describing(stored: TensorShapes) -> Iterator[None]:
    """Report a failure to make sense of the file or its settings as the user's error."""
    try:
        yield
    except (UserError, OSError, RunError, MemoryError):
        raise
    except Exception as error:  # libraries refuse a configuration with errors of every kind
        problem = " ".join(repr(error).split())[:400]
        raise UserError(
            f"{stored.file}: its settings or shapes describe no network that Vitrail knows: {problem}"
        ) from None


def some(keys: set[str]) -> str:
    """Return words that name the first few of these tensors, for a message."""
    noun = "tensors" if len(keys) > 1 else "tensor"
    more = f" and {len(keys) - 4} more" if len(keys) > 4 else ""
    return f"{noun} {', '.join(sorted(keys)[:4])}{more}"


def lay_out(a: Architecture, rules: Rules) -> Layout:
    """Return the stored names for each of our tensors: its own name, rewritten by the first rule that matches it."""
    layout: Layout = {}
    for name in tensor_shapes(a):
        pattern, new = next((rule for rule in rules if re.match(rule[0], name)), ("", ""))
        replacements = [new] if isinstance(new, str) else new
        layout[name] = tuple(re.sub(pattern, replacement, name, count=1) for replacement in replacements)
    return layout


def unit_places(a: Architecture) -> Iterator[tuple[int, int, int]]:
    """Yield each residual unit's number with us, then its stage and its place there, by which others name it."""
    places = ((stage, unit) for stage, count in enumerate(a.stages) for unit in range(count))
    return ((number, *place) for number, place in enumerate(places))


def extras(a: Architecture) -> dict[str, Any]:
    """Return the settings that an export keeps under a key of our own, since the format has no place for them."""
    return {key: getattr(a, key) for key in _KEPT}


def named(a: Architecture, kept: Mapping[str, Any]) -> Architecture:
    """Return `a` under the paper's name for it, or the nearest thing, with the `extras` that an export `kept`."""
    resnet_depth = 3 * sum(a.stages) + 2
    sizes = {settings: size for size, settings in vit.SIZES.items()}
    size = sizes.get((a.depth, a.width, a.mlp, a.heads), f"{a.depth}x{a.width}")
    name = f"ViT-{size}/{a.patch_size}"
    if a.stem_width and a.depth:  # a hybrid
        name = f"R{resnet_depth if a.stages else ''}+{name}"
    elif a.stem_width:
        name = f"R{resnet_depth}x{a.stem_width / 64:g}"
    a = dataclasses.replace(a, name=name)
    return checked(dataclasses.replace(a, **{key: kept[key] for key in _KEPT if key in kept}))
