"""Writing samples into WebDataset shards."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.labels import plain_name
from vitrail.pipeline.sources.shards import Source

SHARD_BYTES = 256 << 20
SHARD_SAMPLES = 10_000

Packed = tuple[str, bytes, str, int | Sequence[int]]  # key, image, its extension, and the label or labels


def shard_name(number: int) -> str:
    return f"shard-{number:06}.tar"


def write_shard(url: str, samples: Iterable[Packed]) -> None:
    """One shard, which appears under its name only when it is whole."""
    with storage.staged(url) as draft, draft.open("wb") as file:
        for key, image, extension, label in samples:
            key = key.replace(".", "_")  # a dot would end the key
            if isinstance(label, Sequence):
                file.write(tar.member(f"{key}.json", json.dumps({"label": list(map(int, label))}).encode()))
            else:
                file.write(tar.member(f"{key}.cls", b"%d" % label))
            file.write(tar.member(f"{key}.{extension.lstrip('.').lower()}", image))
        file.write(tar.END)


def write_class_names(folder: str, names: Sequence[str]) -> None:
    storage.write(f"{folder}/classnames.txt", "".join(plain_name(name) + "\n" for name in names).encode())


def write_shards(
    samples: Iterable[Packed], dest: str, class_names: Sequence[str] | None = None, shard_samples: int = SHARD_SAMPLES
) -> Index:
    """Write samples, in the order given, as shards in the folder `dest`, and index them. All in this process."""
    dest = storage.resolve(str(dest))
    waiting = iter(samples)
    written = []

    def one_shard(first: Packed) -> Iterator[Packed]:
        size = 0
        for sample in itertools.chain([first], itertools.islice(waiting, shard_samples - 1)):
            yield sample
            size += len(sample[1])
            if size >= SHARD_BYTES:
                return

    for number, first in enumerate(waiting):
        written.append(f"{dest}/{shard_name(number)}")
        write_shard(written[-1], one_shard(first))
    if not written:
        raise UserError(f"There are no samples to write to {storage.redact(dest)}.")
    if class_names is not None:
        write_class_names(dest, class_names)
    return open_index(Source(tuple(written)), write_under=None)
