"""Stored weights, ours or someone else's. Opening them checks every name and shape: for our networks, with no torch.

Ours are `model.safetensors`, and a `model.json` that holds the card, the tensors' SHA-256 and its own checksum.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families import FAMILIES
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights import adapters, checksum, outside
from vitrail.model.weights.card import Card
from vitrail.model.weights.checksum import Damaged
from vitrail.model.weights.formats import files, hub, npz
from vitrail.model.weights.formats.layout import Layout, WeightsHeader, describing, lay_out

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

FORMAT = 1
CARD_FILE = "model.json"
TENSOR_FILE = "model.safetensors"
OBJECTIVE_PREFIX = "objective."  # of the tensors that are an objective's own, and not the network's
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pth.tar")
_NO_PICKLES = "Pickles could run code, so they are never loaded. `vitrail import` converts a state dictionary."


@dataclass(frozen=True)
class Weights:
    """A handle on stored weights: their card, and the means to read their tensors later and find them unchanged."""

    location: str
    revision: str | None  # the commit, for hf://
    card: Card
    digest: str  # SHA-256 of the file of tensors

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor under our name and in our shape: one at a time, unless a library has to load them."""
        stored = self.verified_header()
        yield from self._contents(stored).read_tensors(stored)

    def adapted_to(self, target: Architecture, new_head: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield every entry of `target`'s state dict. A new head is zero; without `new_head` it is the weights' own."""
        from vitrail.model.families.networks import adapt_tensors

        return adapt_tensors(self.tensors(), self.card.architecture, target, new_head, self.location)

    def objective_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the modules that `card.objective` describes, such as a decoder."""
        import torch

        stored = self.verified_header()
        with files.tensor_reader(stored) as read:
            for name, keys in self._contents(stored).objective.items():
                yield name, torch.cat([read(key).float() for key in keys])

    def _contents(self, stored: files.TensorShapes) -> WeightsHeader:
        if _is_outside(stored):
            return outside.read(stored, in_library_model=bool(FAMILIES[self.card.architecture.family].library))
        return _inspect(stored)[0]

    def verified_header(self) -> files.TensorShapes:
        """Return the file's header, or raise `Damaged` if the file no longer has the digest that it was opened with."""
        stored = files.read_header(find_tensors(self.location, self.revision)[0])
        if stored.digest(trusting=False) != self.digest:
            stored.drop_copies()  # the damage may be this node's alone
        if stored.digest(trusting=False) == self.digest:
            return stored
        remedy = (
            "Copy it again. If a stage made it, delete its folder and run the job, which resumes from a checkpoint."
        )
        if self.revision:
            remedy = f"Fetch it again: hf download --force-download --revision {self.revision} {self._repository}"
        raise Damaged(f"{stored.file} is damaged or was changed: its SHA-256 is no longer {self.digest}. {remedy}")

    @property
    def _repository(self) -> str:
        return self.location.removeprefix("hf://").partition("@")[0]


def open_weights(location: str, revision: str | None = None) -> Weights:
    """Check the weights at a location, and return a handle on them.

    The location is a folder of ours, of transformers' or of timm's; one of the authors' `.npz` files; or hf://org/name.
    """
    location = storage.resolve(location)
    try:
        file, revision = find_tensors(location, revision)
        stored = files.read_header(file)
        if _is_outside(stored):
            digest = stored.digest()
            contents = outside.read_verified(stored, digest)
        else:
            contents, digest = _inspect(stored)
    except PermissionError as error:
        raise UserError(f"{storage.redact(location)} cannot be read: {error}") from None
    if revision and (factory := contents.card.architecture.factory):
        raise UserError(f"{location} asks to run the function {factory}. If you trust it, download it to a folder.")
    return Weights(location, revision, contents.card, digest)


def update_card(location: str, card: Card) -> None:
    """Give a finished stage's weights the crop and the class names that it has now. Neither decides its training."""
    file = storage.join(location, CARD_FILE)
    record = read_card(file)
    stored = Card.from_dict(record)
    is_edited = "size" in record and not (checksum.KEY in record and checksum.holds(record))
    if is_edited:  # names that the user has typed stay
        card = dataclasses.replace(card, class_names=stored.class_names)
    if (stored.cropping, stored.class_names) != (card.cropping, card.class_names):
        _write_card(file, record | card.to_dict())


def _write_card(file: str, record: dict[str, Any]) -> None:
    """Write a card with a checksum and its own size in bytes, by which `read_card` tells damage from an edit."""
    blank = {"format": FORMAT} | record | dict.fromkeys((checksum.KEY, "size"), "0" * 8)
    checksum.write_json(file, FORMAT, record | {"size": f"{len(json.dumps(blank, indent=1)) + 1:08d}"})


def read_card(file: str) -> dict[str, Any]:
    """Return a stored card's JSON, with a warning if it was edited and an error if it is damaged.

    Users may edit a card. Damage that leaves it JSON also leaves its size, which an edit seldom does.
    """
    record = storage.read_json(file, FORMAT)
    if not checksum.holds(record):
        if record.get("size") == f"{len(storage.read(file)):08d}":
            raise Damaged(f"{file} is damaged or was changed. If you edited it, delete its `{checksum.KEY}` key too.")
        log.warning("%s was edited, and is used as it is. To say that you meant it, delete its `checksum`.", file)
    return record


def find_tensors(location: str, revision: str | None) -> tuple[str, str | None]:
    """Return the file of tensors at a location, and the hub's commit if it is on the hub."""
    if location.startswith("hf://"):
        wanted = TENSOR_FILE, files.INDEX_FILE, CARD_FILE, adapters.SETTINGS_FILE, adapters.TENSOR_FILE
        folder = hub.snapshot(location, revision, (*wanted, *outside.SETTINGS_FILES))
        if (folder / adapters.SETTINGS_FILE).exists():
            return adapters.merged_tensors(str(folder), lambda base: find_tensors(base, None))[0], folder.name
        if (folder / TENSOR_FILE).exists():
            return str(folder / TENSOR_FILE), folder.name
        index = folder / files.INDEX_FILE
        if not index.exists():
            raise UserError(f"{location} has no {TENSOR_FILE}. {_NO_PICKLES}")
        hub.snapshot(location, folder.name, files.shard_names(str(index)))
        return str(index), folder.name

    location = location.removesuffix(f"/{adapters.TENSOR_FILE}")
    shown, names = storage.redact(location), storage.names(location)
    if adapters.SETTINGS_FILE in names:
        return adapters.merged_tensors(location, functools.partial(_base_tensors, location, revision))
    for name in (TENSOR_FILE, files.INDEX_FILE):
        if name in names:
            return storage.join(location, name), None
    if not storage.exists(location):
        hint = "" if storage.is_remote(location) else " A model on the hub is hf://org/name."
        raise UserError(f"{shown}: no such weights.{hint}")
    if not names and location.endswith((".safetensors", ".npz", files.INDEX_FILE)):
        return location, None
    if location.endswith(_PICKLES) or any(name.endswith(_PICKLES) for name in names):
        raise UserError(f"{shown}: only safetensors and .npz weights are read. {_NO_PICKLES}")
    if "summary.json" in names:
        raise UserError(f"{shown} is a job's output. Give the `weights` in one of the folders of `vitrail list`.")
    if inner := [name for name in names if name == "weights" or name.endswith((".safetensors", ".npz"))]:
        raise UserError(f"{shown} has no {TENSOR_FILE}. Did you mean {storage.join(shown, inner[0])}?")
    raise UserError(f"{shown} is not weights: give a folder with {TENSOR_FILE}, an .npz file or hf://org/name.")


def _base_tensors(adapter: str, revision: str | None, base: str) -> tuple[str, str | None]:
    """Return `find_tensors` of an adapter's base, which may lie in the adapter's own folder."""
    if base == adapter:
        return storage.join(base, TENSOR_FILE), None
    return find_tensors(base, revision)


def _is_outside(stored: files.TensorShapes) -> bool:
    """Return whether timm or transformers saved the file."""
    folder = stored.file.rpartition("/")[0]
    if stored.file.endswith(".npz") or storage.exists(storage.join(folder, CARD_FILE)):
        return False
    if not storage.exists(storage.join(folder, outside.CONFIG_FILE)):
        raise UserError(
            f"{stored.file} has no {CARD_FILE} or {outside.CONFIG_FILE} beside it to say what network it is."
        )
    return True


def _inspect(stored: files.TensorShapes) -> tuple[WeightsHeader, str]:
    """Return what an `.npz` file or a file of ours holds, and its digest."""
    with describing(stored):
        if stored.file.endswith(".npz"):
            return npz.read(stored), stored.digest()
        record = read_card(storage.join(stored.file.rpartition("/")[0], CARD_FILE))
        card = Card.from_dict(record)
        objective: Layout = {
            name.removeprefix(OBJECTIVE_PREFIX): (name,)
            for name in stored
            if card.objective and name.startswith(OBJECTIVE_PREFIX)
        }
        not_the_networks = {key for (key,) in objective.values()}
        layout = lay_out(card.architecture, ()) or {name: (name,) for name in stored if name not in not_the_networks}
        return WeightsHeader(card, layout, objective=objective).check(stored), record["sha256"]


def save_weights(folder: str, card: Card, tensors: Mapping[str, Tensor]) -> None:
    """Write weights in our own format. The card is written last, so a folder that has one is whole."""
    digest = files.write_tensors(storage.join(folder, TENSOR_FILE), tensors)
    if card.text:
        card.text.save_tokenizer(folder)
    _write_card(storage.join(folder, CARD_FILE), {"sha256": digest, **card.to_dict()})


def adaptation_notes(weights: Weights, target: Architecture, new_head: bool) -> list[tuple[int, str]]:
    """Return a sentence for each thing that `adapted_to` resizes or resets, with a logging level."""
    source, notes = weights.card.architecture, []
    if source.patch_size and source.grid != target.grid:
        how = f"resized ({source.position_resize})" if source.positions == "learned" else "recomputed"
        change = f"Position grid {how} from {source.grid[0]}x{source.grid[1]} to {target.grid[0]}x{target.grid[1]}"
        level, advice = logging.INFO, ""
        if 4 * target.patches <= source.patches:
            level = logging.WARNING
            advice = f" So sharp a shrink costs accuracy: these weights were trained at {source.pixels}."
        notes.append((level, f"{change} for {target.pixels}.{advice}"))
    if source.pre_logits and not target.pre_logits:
        notes.append((logging.INFO, "Pre-logits layer dropped."))
    if new_head and target.classes:
        notes.append((logging.INFO, f"Head reset to zero, for {target.classes:,} classes."))
    elif target.classes > source.classes:
        notes.append((logging.INFO, f"Head kept, and grown from {source.classes:,} classes to {target.classes:,}."))
    return notes
