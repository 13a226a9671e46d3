"""Writing samples into WebDataset shards."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.pack.options import SHARD_BYTES, SHARD_SAMPLES
from vitrail.pipeline.pack.texts import with_labels
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.labels import plain_name
from vitrail.pipeline.sources.shards import Source

Packed = tuple[str, bytes, str, int | Sequence[int] | None]  # key, image, its extension, and its labels if any


def shard_name(number: int) -> str:
    """Return the file name of a shard, such as `shard-000007.tar`."""
    return f"shard-{number:06}.tar"


def write_shard(
    url: str,
    samples: Iterable[Packed],
    readers: storage.Readers = storage.EVERYONE,
    texts: Sequence[Mapping[str, bytes]] = (),
) -> None:
    """Write one shard, which appears under its name only when it is whole. `texts` are each sample's other members."""
    with storage.staged(url, readers) as draft, draft.open("wb") as file:
        for number, (key, image, extension, label) in enumerate(samples):
            members = {extension.lstrip(".").lower(): image, **(texts[number] if texts else {})}
            if not isinstance(label, int) and isinstance(label, Sequence):
                members["json"] = with_labels(members.get("json"), list(map(int, label)))
            elif label is not None:
                members["cls"] = b"%d" % label
            stem = key.replace(".", "_")  # a dot would end the key
            for suffix, content in sorted(members.items()):
                file.write(tar.member(f"{stem}.{suffix}", content))
        file.write(tar.END)


def write_class_names(folder: str, names: Sequence[str]) -> None:
    """Write `classnames.txt` in a folder, with one name a line in class order."""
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
