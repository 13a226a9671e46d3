"""Which checkpoints in a folder can be used. A checkpoint is committed by a marker, written last. No torch."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.model.weights import checksum
from vitrail.model.weights.checksum import Damaged

FORMAT = 2
MARKER = "committed.json"
DAMAGE_NOTE = "damaged.txt"
DCP_METADATA = ".metadata"  # of format 1, which is torch's


class Stored(NamedTuple):
    """A stored tensor's type and shape. Its shards are cut along `axis`, as `torch.chunk` cuts them."""

    dtype: str
    shape: tuple[int, ...]
    axis: int = 0
    shards: int = 1


class CheckpointFile(NamedTuple):
    """A file that holds one shard of each of the tensors numbered `start` to `stop`, which is excluded."""

    shard: int
    start: int
    stop: int
    size: int = 0
    crc32: str = ""

    @property
    def name(self) -> str:
        return f"{self.start:05d}-{self.shard:05d}.bin"


@dataclass(frozen=True)
class Commit:
    """A complete checkpoint, as its marker describes it."""

    location: str
    step: int
    counters: dict[str, float]  # running totals of the loop, such as bad samples
    format: int = FORMAT
    tensors: Mapping[str, Stored] = field(default_factory=dict, repr=False)
    parts: Sequence[CheckpointFile] = field(default=(), repr=False)


class Unfinished(Damaged):
    """A checkpoint has no marker."""


def new_location(folder: str, step: int, token: str | None = None) -> str:
    """Return the folder for a new checkpoint of this step.

    Each write has a name of its own, so that workers that outlive their driver share no files with the new ones.
    """
    return storage.join(folder, f"step-{step:09d}-{token or new_token()}")


def new_token() -> str:
    """Return a random suffix for the names of checkpoints."""
    return uuid.uuid4().hex[:8]


def commit(written: Commit) -> None:
    """Write a checkpoint's marker, which makes it usable. Its files must all be stored by now."""
    content = {"step": written.step, "counters": written.counters, "tensors": written.tensors, "parts": written.parts}
    checksum.write_json(storage.join(written.location, MARKER), FORMAT, content)


def commits(folder: str, upto: int | None = None, warn: Callable[[str], None] | None = None) -> Iterator[Commit]:
    """Yield the checkpoints up to step `upto` that have a sound marker and all their files, newest first.

    `warn` is told of the others.
    """
    for step, location in _newest_first(folder):
        if upto is None or step <= upto:
            try:
                yield _open(location, step)
            except Damaged as damage:
                if warn:
                    warn(passing_over(location, damage))


def latest(folder: str, upto: int | None = None, warn: Callable[[str], None] | None = None) -> Commit | None:
    """Return the first of `commits`, or None."""
    return next(commits(folder, upto, warn), None)


def passing_over(location: str, damage: Damaged) -> str:
    """Return the warning for a checkpoint that cannot be used."""
    kind = "unfinished" if isinstance(damage, Unfinished) else "damaged"
    return f"The checkpoint {location} is {kind}, and is not used: {str(damage).removeprefix(f'{location}/')}."


def read_part(location: str, part: CheckpointFile) -> bytes:
    """Return the bytes of one of a checkpoint's files, or raise `Damaged` if they are missing or changed."""
    try:
        data = storage.read(storage.join(location, part.name))
    except FileNotFoundError:
        raise Damaged(f"{part.name} is missing") from None
    if len(data) != part.size or checksum.crc32(data) != part.crc32:
        raise Damaged(f"{part.name} does not match its checksum")
    return data


def note_damage(location: str, damage: Damaged) -> None:
    """Mark a checkpoint as damaged for later readers, since only reading all of it shows that bits have changed."""
    storage.write(storage.join(location, DAMAGE_NOTE), f"{damage}\n".encode())


def verify(commit: Commit) -> None:
    """Read every file of a checkpoint, and raise `Damaged` unless all match their checksums."""
    for part in commit.parts:
        read_part(commit.location, part)


def copy(source: Commit, folder: str) -> None:
    """Copy a checkpoint into another folder of checkpoints, with its marker last."""
    location = new_location(folder, source.step)
    for name in sorted(file_sizes(source.location), key=lambda name: name == MARKER):
        storage.copy(storage.join(source.location, name), storage.join(location, name))


def prune(folder: str, keep: int, newest: Commit, spared: int | None = None) -> None:
    """Remove old checkpoints, so that `keep` sound ones are left up to the step of `newest`.

    Damaged ones between those stay, and so does the checkpoint of step `spared`.
    """
    keep -= 1  # `newest` is not looked at: a network file system may be late to show other nodes' files
    for step, location in _newest_first(folder):
        if step > newest.step or location == newest.location:
            continue
        if keep or step == spared:
            try:
                _open(location, step)
                if step != spared:
                    keep -= 1
                continue
            except Damaged as damage:
                if not isinstance(damage, Unfinished):
                    continue
        remove(location)


def remove(location: str) -> None:
    """Remove a checkpoint's folder."""
    storage.remove(storage.join(location, MARKER))  # first, so that a kill leaves nothing that looks complete
    storage.remove(location)


def _open(location: str, step: int) -> Commit:
    """Return a checkpoint from its marker, or raise `Damaged`. The files' sizes are checked, but not their bytes."""
    try:
        content = checksum.read_json(storage.join(location, MARKER), FORMAT)
    except FileNotFoundError:
        raise Unfinished(f"it has no {MARKER}") from None
    sizes = file_sizes(location)  # after the marker, so that all which it lists has been written
    if DAMAGE_NOTE in sizes:
        raise Damaged(f"see its {DAMAGE_NOTE}")
    is_dcp = content["format"] == 1 and content.get("step") == step and isinstance(content.get("counters"), dict)
    if is_dcp and DCP_METADATA not in sizes:
        raise Damaged(f"{DCP_METADATA} is missing")
    if is_dcp:
        return Commit(location, step, content["counters"], format=1)
    if checksum.KEY not in content:
        raise Damaged(f"{MARKER} is not as it was written")
    parts = [CheckpointFile(*part) for part in content["parts"]]
    for part in parts:
        if part.name not in sizes:
            raise Damaged(f"{part.name} is missing")
        if sizes[part.name] != part.size:
            raise Damaged(f"{part.name} has {sizes[part.name]:,} of its {part.size:,} bytes")
    tensors = {name: Stored(dtype, tuple(shape), *cut) for name, (dtype, shape, *cut) in content["tensors"].items()}
    return Commit(location, content["step"], content["counters"], FORMAT, tensors, parts)


def file_sizes(location: str) -> dict[str, int]:
    """Return the size of each file in a checkpoint's folder, by name."""
    fs, path = storage.filesystem(location)
    try:
        entries = storage.retry(location, lambda: fs.ls(path, detail=True))
    except FileNotFoundError:  # it was pruned just now
        return {}
    return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries if entry["type"] == "file"}


def _newest_first(folder: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(r"step-(\d+)-\w+", name) for name in storage.names(folder))
    return sorted(((int(match[1]), storage.join(folder, match[0])) for match in matches if match), reverse=True)
