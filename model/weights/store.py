"""Stored weights, ours or someone else's. Opening them checks every name and shape: for our networks, with no torch.

Ours are `model.safetensors`, and a `model.json` that holds the card, the tensors' SHA-256 and its own checksum.
"""

from __future__ import annotations

import importlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError, UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights import checksum
from vitrail.model.weights.card import Card
from vitrail.model.weights.checksum import Damaged
from vitrail.model.weights.formats import files, hub, npz, timm, transformers
from vitrail.model.weights.formats.layout import Contents, Layout, lay_out

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

FORMAT = 1
CARD_FILE = "model.json"
TENSOR_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
OBJECTIVE_PREFIX = "objective."  # of the tensors that are an objective's own, and not the network's
_SETTINGS_FILES = (CARD_FILE, CONFIG_FILE, transformers.PREPROCESSOR_FILE, "processor_config.json")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pth.tar")
_NO_PICKLES = "Pickles could run code, so they are never loaded: save the model as safetensors."


@dataclass(frozen=True)
class Weights:
    location: str
    revision: str | None  # the commit, for hf://
    card: Card
    digest: str  # SHA-256 of the file of tensors

    @property
    def has_head(self) -> bool:
        return self.card.architecture.classes > 0

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor, under our name and in our shape: one at a time, unless a library has to load them."""
        yield from _tensors(stored := self._verified(), _inspect(stored)[0])

    def objective_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those of the modules that `card.objective` describes."""
        import torch

        with files.tensor_reader(stored := self._verified()) as read:
            for name, keys in _inspect(stored)[0].objective.items():
                yield name, torch.cat([read(key).float() for key in keys])

    def _verified(self) -> files.Header:
        stored = files.read_header(_find(self.location, self.revision)[0])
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
    """A folder of ours, of transformers' or of timm's; one of the authors' `.npz` files; or hf://org/name."""
    location = storage.resolve(location)
    try:
        file, revision = _find(location, revision)
        contents, digest = _inspect(stored := files.read_header(file), warn=True)
    except PermissionError as error:
        raise UserError(f"{storage.redact(location)} cannot be read: {error}") from None
    if revision and (factory := contents.card.architecture.factory):
        raise UserError(f"{location} asks to run the function {factory}. If you trust it, download it to a folder.")
    if contents.load:
        next(_tensors(stored, contents))  # only the library can tell whether they are whole
    return Weights(location, revision, contents.card, digest or stored.digest())


def _tensors(stored: files.Header, contents: Contents) -> Iterator[tuple[str, Tensor]]:
    with files.tensor_reader(stored) as read:
        if not contents.load:
            yield from contents.tensors(read)
            return
        with _describing(stored):
            loaded = contents.load({key: read(key) for key in stored})
        yield from loaded.items()


def update_card(location: str, card: Card) -> None:
    record = _read_card(file := storage.join(location, CARD_FILE))
    if Card.from_dict(record).cropping != card.cropping:
        _write_card(file, record | card.to_dict())


def _write_card(file: str, record: dict[str, Any]) -> None:
    blank = {"format": FORMAT} | record | dict.fromkeys((checksum.KEY, "size"), "0" * 8)
    checksum.write_json(file, FORMAT, record | {"size": f"{len(json.dumps(blank, indent=1)) + 1:08d}"})


def _read_card(file: str) -> dict[str, Any]:
    """Users may edit a card. Damage that leaves it JSON also leaves its size, which an edit seldom does."""
    record = storage.read_json(file, FORMAT)
    if not checksum.holds(record):
        if record.get("size") == f"{len(storage.read(file)):08d}":
            raise Damaged(f"{file} is damaged or was changed. If you edited it, delete its `{checksum.KEY}` key too.")
        log.warning("%s was edited, and is used as it is. To say that you meant it, delete its `checksum`.", file)
    return record


def _find(location: str, revision: str | None) -> tuple[str, str | None]:
    """The file of tensors, and the hub's commit."""
    if location.startswith("hf://"):
        folder = hub.snapshot(location, revision, (TENSOR_FILE, files.INDEX_FILE, *_SETTINGS_FILES))
        if (folder / TENSOR_FILE).exists():
            return str(folder / TENSOR_FILE), folder.name
        if not (index := folder / files.INDEX_FILE).exists():
            raise UserError(f"{location} has no {TENSOR_FILE}. {_NO_PICKLES}")
        hub.snapshot(location, folder.name, files.shard_names(str(index)))
        return str(index), folder.name

    shown, names = storage.redact(location), storage.names(location)
    for name in (name for name in (TENSOR_FILE, files.INDEX_FILE) if name in names):
        return storage.join(location, name), None
    if not storage.exists(location):
        hint = "" if storage.is_remote(location) else " A model on the hub is hf://org/name."
        raise UserError(f"{shown}: no such weights.{hint}")
    if not names and location.endswith((".safetensors", ".npz", files.INDEX_FILE)):
        return location, None
    if location.endswith(_PICKLES) or any(name.endswith(_PICKLES) for name in names):
        raise UserError(f"{shown}: only safetensors and .npz weights are read. {_NO_PICKLES}")
    if "summary.json" in names:
        raise UserError(f"{shown} is a job's output. Its summary.json gives each stage's `weights` folder.")
    if inner := [name for name in names if name == "weights" or name.endswith((".safetensors", ".npz"))]:
        raise UserError(f"{shown} has no {TENSOR_FILE}. Did you mean {storage.join(shown, inner[0])}?")
    raise UserError(f"{shown} is not weights: give a folder with {TENSOR_FILE}, an .npz file or hf://org/name.")


def _inspect(stored: files.Header, warn: bool = False) -> tuple[Contents, str | None]:
    """What the file holds, and its digest if that is on record."""
    file, folder = stored.file, stored.file.rpartition("/")[0]
    card, config, *processors = (storage.join(folder, name) for name in _SETTINGS_FILES)
    with _describing(stored):
        if file.endswith(".npz"):
            return npz.read(stored), None
        if storage.exists(card):
            record = _read_card(card)
            ours = Card.from_dict(record)
            layout = lay_out(ours.architecture, ()) or {name: (name,) for name in stored}
            own: Layout = {
                name.removeprefix(OBJECTIVE_PREFIX): (name,)
                for name in stored
                if ours.objective and name.startswith(OBJECTIVE_PREFIX)
            }
            return Contents(ours, layout, objective=own).check(stored), record["sha256"]
        if not storage.exists(config):
            raise UserError(f"{file} has no {CARD_FILE} or {CONFIG_FILE} beside it to say what network it is.")
        settings = files.read_config(config)
        if "architecture" in settings:
            return _as_ours_or_theirs(timm, stored, settings), None
        found = next((files.read_config(each) for each in processors if storage.exists(each)), {})
        contents = _as_ours_or_theirs(transformers, stored, settings, found.get("image_processor", found))
        if warn and not found:
            log.warning(f"{folder} has no {transformers.PREPROCESSOR_FILE}, so pixels are taken to be in [-1, 1].")
        return contents, None


def _as_ours_or_theirs(form: ModuleType, *arguments: object) -> Contents:
    """Weights that fit one of our networks go into it. Any others go into the library's own model."""
    with suppress(UserError):
        return cast(Contents, form.read(*arguments))
    return cast(Contents, importlib.import_module(f"{form.__name__}_models").read(*arguments))


@contextmanager
def _describing(stored: files.Header) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, RunError):
        raise
    except Exception as error:  # libraries refuse a configuration with errors of every kind
        problem = " ".join(repr(error).split())[:400]
        raise UserError(
            f"{stored.file}: its settings or shapes describe no network that Vitrail knows: {problem}"
        ) from None


def save_weights(folder: str, card: Card, tensors: Mapping[str, Tensor]) -> None:
    """The card is written last, so a folder that has one is whole."""
    digest = files.write_tensors(storage.join(folder, TENSOR_FILE), tensors)
    _write_card(storage.join(folder, CARD_FILE), {"sha256": digest, **card.to_dict()})


def adaptation_notes(weights: Weights, target: Architecture, new_head: bool) -> list[tuple[int, str]]:
    """What `adapted_tensors` resizes or resets, each with a logging level."""
    source, notes = weights.card.architecture, []
    if source.patch_size and source.grid != target.grid:
        how = f"resized ({source.position_resize})" if source.positions == "learned" else "recomputed"
        change = f"Position grid {how} from {source.grid}x{source.grid} to {target.grid}x{target.grid}"
        sharp = 2 * target.grid <= source.grid
        advice = f" So sharp a shrink costs accuracy: these weights were trained at {source.resolution} px." * sharp
        notes.append((logging.WARNING if sharp else logging.INFO, f"{change} for {target.resolution} px.{advice}"))
    if source.pre_logits and not target.pre_logits:
        notes.append((logging.INFO, "Pre-logits layer dropped."))
    if new_head and target.classes:
        notes.append((logging.INFO, f"Head reset to zero, for {target.classes:,} classes."))
    return notes
