"""Weights on disk: `model.safetensors`, and a `model.json` that holds the card and the tensors' SHA-256."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.model.architecture import Architecture
from vitrail.model.card import Card

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
CARD_FILE = "model.json"
TENSOR_FILE = "model.safetensors"


@dataclass(frozen=True)
class Weights:
    location: str
    revision: str | None  # the commit, for hf://
    card: Card
    has_head: bool
    digest: str

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under our name for it, one at a time."""
        from safetensors import safe_open

        with safe_open(storage.local_copy(storage.join(self.location, TENSOR_FILE), self.digest), "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def open_weights(location: str, revision: str | None = None) -> Weights:
    location = storage.resolve(location)
    if not storage.exists(storage.join(location, CARD_FILE)):
        raise UserError(f"{storage.redact(location)} holds no weights.")
    stored = storage.read_json(storage.join(location, CARD_FILE), FORMAT)
    return Weights(location, None, Card.from_dict(stored), True, stored["sha256"])


def save_weights(folder: str, card: Card, tensors: Mapping[str, Tensor]) -> None:
    """The card is written last, so a folder that has one is whole."""
    from safetensors.torch import save_file

    with storage.staged(storage.join(folder, TENSOR_FILE)) as draft:
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, draft, {"format": "pt"}
        )
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    storage.write_json(storage.join(folder, CARD_FILE), FORMAT, {"sha256": digest, **card.to_dict()})


def adaptation_notes(weights: Weights, target: Architecture, new_head: bool) -> list[tuple[int, str]]:
    """What `adapted_tensors` resizes or resets, each with a logging level."""
    source, notes = weights.card.architecture, []
    if source.patch_size and source.grid != target.grid:
        how = f"resized ({source.position_resize})" if source.positions == "learned" else "recomputed"
        change = f"Position grid {how} from {source.grid}x{source.grid} to {target.grid}x{target.grid}"
        if 2 * target.grid < source.grid:
            advice = f"Accuracy falls sharply on so few patches; these weights were trained at {source.resolution} px."
            notes.append((logging.WARNING, f"{change} for {target.resolution} px. {advice}"))
        else:
            notes.append((logging.INFO, f"{change} for {target.resolution} px."))
    if source.pre_logits and not target.pre_logits:
        notes.append((logging.INFO, "Pre-logits layer dropped."))
    if new_head:
        notes.append((logging.INFO, f"Head reset to zero, for {target.classes:,} classes."))
    return notes
