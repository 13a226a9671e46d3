"""A final evaluation in detail: its scores by class, its confusions and its most confident mistakes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vitrail.cluster import storage

FORMAT = 1
FOLDER = "breakdowns"


@dataclass(frozen=True)
class Example:
    """An image that the network got wrong."""

    shard: str
    key: str
    file: str | None  # what it was packed from, where that is known
    labels: Sequence[int]
    guess: int
    probability: float
    jpeg: str  # a small copy in base64, so that a report needs no access to the data

    @property
    def name(self) -> str:
        """The image's original file name, or else its key in the shard."""
        return self.file or self.key


@dataclass(frozen=True)
class Breakdown:
    """One dataset's scores by class, its confusions, and the mistakes that the network was surest of."""

    multi_label: bool
    class_names: Sequence[str] | None
    by_class: Mapping[str, Sequence[Any]]  # columns, with a value for each class; None where it is undefined
    confusions: Sequence[Sequence[int]]  # label, best guess and images; the commonest first
    mistakes: Sequence[Example]
    reliability: Sequence[Sequence[float]] = ()  # by bin of confidence: images, mean confidence and accuracy

    def name(self, number: int) -> str:
        """Return a class's name, or its number as text if the classes have no names."""
        return self.class_names[number] if self.class_names else str(number)

    def names(self, numbers: Iterable[int]) -> str:
        """Return the names of several classes, joined by commas."""
        return ", ".join(map(self.name, numbers))

    @property
    def present(self) -> list[int]:
        """The classes that have at least one image."""
        return [number for number, images in enumerate(self.by_class["images"]) if images]

    @property
    def never_predicted(self) -> list[int]:
        """The classes that have images but were never predicted, the largest first."""
        missed = (number for number in self.present if not self.by_class["predicted"][number])
        return sorted(missed, key=lambda number: -self.by_class["images"][number])


def write(location: str, breakdown: Breakdown, readers: storage.Readers = storage.OWNER) -> None:
    """Store a breakdown. It holds copies of images, so `readers` are those of its dataset."""
    mistakes = [dataclasses.asdict(mistake) for mistake in breakdown.mistakes]
    storage.write_json(location, FORMAT, vars(breakdown) | {"mistakes": mistakes}, readers)


def read(location: str) -> Breakdown:
    """Load the breakdown stored at `location`."""
    content = storage.read_json(location, FORMAT)
    content["mistakes"] = [Example(**mistake) for mistake in content["mistakes"]]
    return Breakdown(*(content[field.name] for field in dataclasses.fields(Breakdown) if field.name in content))


def locations(folder: str, entry: Mapping[str, Any]) -> dict[str, str]:
    """Return, by dataset, the breakdowns that a trial's summary entry names. `folder` is where the trial lies now."""
    named = entry.get("breakdowns") or {}
    return {name: storage.join(folder, FOLDER, location.rpartition("/")[2]) for name, location in named.items()}
