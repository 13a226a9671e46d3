"""An index of some of another index's samples under new labels, such as a network's guesses. It shares the shards."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitrail.cluster import storage
from vitrail.pipeline.index.layout import RECORD
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.numbering import Names
from vitrail.pipeline.rng import key
from vitrail.pipeline.sources.account import Account


def write(
    folder: str,
    source: Index,
    labelled: Iterable[tuple[NDArray[np.int64], NDArray[np.int32]]],
    classes: int,
    names: Names,
) -> Index | None:
    """Return the index in `folder`, written if need be from rising ids and their labels. None if there are no ids."""
    from vitrail.pipeline.index.writer import IndexWriter, Numbering

    if not storage.exists(storage.join(folder, "manifest.json")):
        counts, salt = np.zeros(source.shard_count, np.int64), int(key(source.manifest["salt"], folder)) >> 1
        with IndexWriter(folder, salt, Numbering(classes, names)) as writer:
            for ids, labels in labelled:
                addresses, records, table = source.locate(ids), np.zeros(len(ids), RECORD), source.names(ids)
                for column in ("offset", "length", "checksum"):
                    records[column] = getattr(addresses, column)
                writer.add(records, labels[:, None], table["key"], table["file"])
                np.add.at(counts, addresses.shard, 1)
            if not counts.any():
                return None
            writer.finish(source.shard_table() | {"samples": counts.tolist()}, {}, 0, Account())
    return Index(folder, source.home, signed=source.signed)


class PresumedIndex(Index):
    """A stand-in for such an index before its labels exist: every sample of the source, and the classes in turn."""

    def __init__(self, source: Index, classes: int, names: Names) -> None:
        super().__init__(source.folder, source.home, source.digest, source.signed)
        self._classes, self._names = classes, names

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self.files.manifest | {"classes": self._classes, "multi_label": False, "string_labels": False}

    @cached_property
    def class_names(self) -> Names:
        return self._names

    @cached_property
    def class_counts(self) -> NDArray[np.int64]:
        return (self.samples + np.arange(self._classes)[::-1]) // self._classes

    def labels(self, ids: ArrayLike) -> NDArray[np.int32]:
        return (np.asarray(ids, np.int64).reshape(-1, 1) % self._classes).astype(np.int32)
