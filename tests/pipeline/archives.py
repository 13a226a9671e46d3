"""Shards written by Python's `tarfile`, and reading an index back through its addresses."""

import io
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from vitrail.cluster import storage
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.pack import packing
from vitrail.pipeline.pack.survey import survey
from vitrail.pipeline.sources.shards import Source


def tar_bytes(members, format=tarfile.PAX_FORMAT, mode="w"):
    """`members` are (name, content) pairs; a content of None makes a folder."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content
            info.type, info.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(info, io.BytesIO(data or b""))
    return file.getvalue()


def put(path, content):
    storage.write(str(path), content.encode() if isinstance(content, str) else content)
    return path


def write_tar(path, members, **options):
    return put(path, tar_bytes(members, **options))


def plain(labels, prefix="s"):
    """The members of one sample a label. Each image's bytes are its key."""
    pairs = [((f"{prefix}{i}.cls", str(label)), (f"{prefix}{i}.jpg", f"{prefix}{i}")) for i, label in enumerate(labels)]
    return [member for pair in pairs for member in pair]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def picture(seed, size=(16, 16), format="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(file, format)
    return file.getvalue()


def index_of(*shards, write_under=None, **keys):
    return open_index(Source(tuple(map(str, shards)), **_plain(keys)), write_under=write_under and str(write_under))


def contents(index):
    """(key, image bytes, labels) of every sample."""
    ids = np.arange(index.samples)
    at = index.locate(ids)
    spans = zip(at.shard, at.offset.tolist(), at.length.tolist(), strict=True)
    images = storage.read_ranges([(index.shard_url(shard), start, start + size) for shard, start, size in spans])
    assert [zlib.crc32(image) for image in images] == at.checksum.tolist()
    labels = [[label for label in row if label >= 0] for row in index.labels(ids).tolist()]
    return list(zip(index.keys(ids), images, labels, strict=True))


def labels_of(index):
    return [labels if index.multi_label else labels[0] for _, _, labels in contents(index)]


def keys_of(index):
    return index.keys(range(index.samples))


def tree(root, members):
    """Files from a mapping to their content, or from names, each of which is then its own content."""
    for name in members:
        content = members[name] if isinstance(members, dict) else name
        if storage.is_remote(str(root)):
            put(f"{root}/{name}", content)
        else:  # with no fsync
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def zip_bytes(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file.getvalue()


def pack(source, dest, **options):
    return packing.pack(str(source), str(dest), packing.PackOptions(**_plain(options)))


def surveyed(source, **options):
    return survey(str(source), packing.PackOptions(**_plain(options)))


def _plain(options):
    return {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}


def named_labels(index):
    """By source path, the names of each sample's classes, joined by +."""
    names, paths = index.class_names, index.names(range(index.samples))["file"].to_pylist()
    labels = ("+".join(names[n] if names else str(n) for n in its) for _, _, its in contents(index))
    return dict(zip(paths, labels, strict=True))
