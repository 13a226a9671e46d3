"""Packing for a job's `images:`: once for each state of a source, in a folder named after that state."""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass

from vitrail.cluster import storage
from vitrail.errors import counted
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.pack import packing
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.survey import Survey, find
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.splits import NotDivided, choose_split, find_split
from vitrail.pipeline.tasks import StartRay

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedSource:
    """A source's packed shards: the folder that they lie in, and the index of each split."""

    source: str
    folder: str
    splits: dict[str, Index]

    def split(self, name: str | None) -> Index:
        """Return the index of the named split, or of the only one if `name` is None."""
        if name is None and len(self.splits) == 1:
            return next(iter(self.splits.values()))
        if list(self.splits) == [""]:
            raise NotDivided(f"{storage.redact(self.source)} is not divided into splits, so it has no split {name!r}.")
        chosen = find_split(self.splits, name) if name else None
        if not chosen:
            raise choose_split(self.source, sorted(self.splits), name)
        return self.splits[chosen]

    def remove_older(self) -> None:
        """Remove what was packed from this source, with these options, before it changed."""
        home, _, own = self.folder.rpartition("/")
        for name in storage.names(home):
            if re.fullmatch("[0-9a-f]{16}", name) and name != own:
                storage.remove(f"{home}/{name}")


def _name(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def pack_under(
    home: str, source: str, options: PackOptions, without: Collection[str], start_ray: StartRay | None
) -> PackedSource:
    """Pack a source into a folder under `home` that is named after its state and options, or reuse that folder."""
    found = find(source, options, without, home)
    folder = storage.join(home, _name([source, options.identity()]), _name(packing.state_of(found, options)))
    is_new, surveys = not storage.exists(folder), []

    def show(survey: Survey) -> None:
        surveys.append(survey)
        if is_new:
            classes = counted(survey.classes, "class") if survey.classes else "no labels"
            named = f" ({some(survey.class_names)})" if survey.class_names else ""
            log.info("Packing %s: %s, %s%s", storage.redact(source), counted(survey.samples, "image"), classes, named)

    indexes = packing.pack(source, folder, options, start_ray, show=show, found=found)
    splits = surveys[0].splits
    places = {split: packing.folder_of(split, splits) for split in splits}
    return PackedSource(
        source, folder, {place or split: indexes[f"{folder}/{place}".rstrip("/")] for split, place in places.items()}
    )
