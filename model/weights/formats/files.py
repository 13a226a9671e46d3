"""Safetensors and `.npz` files, on a disk or on S3. A header is read without the tensors, and nothing is unpickled."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families.architecture import Shapes

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
INDEX_FILE = "model.safetensors.index.json"
Place = tuple[str, int, int]  # a file, and a range of its bytes


class TensorShapes(Shapes):
    """The name and shape of each tensor of a file, or of the shards that an index file lists."""

    def __init__(self, file: str, shapes: Shapes, places: Mapping[str, Place] | None = None) -> None:
        super().__init__(shapes)
        self.file, self.places = file, places or {}
        self.files = sorted({file for file, _, _ in self.places.values()}) or [file]

    def is_zero(self, key: str) -> bool:
        """Return whether every byte of a stored tensor is zero."""
        return not any(storage.read_ranges([self.places[key]])[0])

    def digest(self, trusting: bool = True) -> str:
        """Return the file's SHA-256, or that of its shards' in a row. `trusting` takes the hub's word for it."""
        paths = [local_path(file) for file in self.files]
        digests = []
        for path in paths:
            known = _hub_sha256(path) if trusting else None
            digests.append(known or sha256(path))
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def drop_copies(self) -> None:
        """Delete this node's copies of remote files, so that they are fetched again."""
        for file in filter(storage.is_remote, self.files):
            local_path(file).unlink(missing_ok=True)

    def __missing__(self, key: str) -> tuple[int, ...]:
        raise UserError(f"{self.file} lacks tensor {key}.")

    def layers(self, pattern: str, first: int = 0) -> int:
        """Return the number of layers, from the highest number that `pattern` captures. They count from `first`."""
        matches = (re.match(pattern, key) for key in self)
        return max((int(match[1]) + 1 - first for match in matches if match), default=0)


def read_header(file: str) -> TensorShapes:
    """Return the tensors' names and shapes in a safetensors file, an index of shards or an `.npz` file."""
    try:
        if file.endswith(INDEX_FILE):
            return _joined(file)
        return TensorShapes(file, _npz_shapes(file)) if file.endswith(".npz") else _safetensors_header(file)
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} is damaged or cut short: {error}. Fetch or save it again.") from None


def shard_names(index: str) -> list[str]:
    """Return the names of the safetensors files that an index file lists."""
    listed = read_config(index).get("weight_map")
    names = sorted(map(str, set(listed.values()))) if isinstance(listed, dict) else []
    if not names or not all(re.fullmatch(r"[^/\\*?\[]+\.safetensors", name) for name in names):
        raise UserError(f"{index}: its `weight_map` must name safetensors files that lie beside it.")
    return names


def _joined(index: str) -> TensorShapes:
    shards = [storage.join(index.rpartition("/")[0], name) for name in shard_names(index)]
    for shard in shards:
        if not storage.exists(shard):
            raise UserError(f"{shard} is missing: {INDEX_FILE} lists it. Fetch or save the weights again.")
    headers = [read_header(shard) for shard in shards]
    shapes = {key: header[key] for header in headers for key in header}
    return TensorShapes(index, shapes, {key: header.places[key] for header in headers for key in header})


def _safetensors_header(file: str) -> TensorShapes:
    fs, path = storage.filesystem(file)
    size = storage.retry(file, lambda: fs.size(path))
    if size < 8:
        raise ValueError("it has no header")
    (start,) = storage.read_ranges([(file, 0, 8)])
    if start == b"version ":
        raise UserError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    end = 8 + int.from_bytes(start, "little")
    if end > min(size, MAX_HEADER_BYTES):
        raise ValueError("it has no safetensors header")
    header = json.loads(storage.read_ranges([(file, 8, end)])[0])
    header.pop("__metadata__", None)
    promised = end + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if size != promised:
        raise ValueError(f"it has {size:,} bytes, and its header promises {promised:,}")
    places = {
        name: (file, end + entry["data_offsets"][0], end + entry["data_offsets"][1]) for name, entry in header.items()
    }
    return TensorShapes(file, {name: tuple(entry["shape"]) for name, entry in header.items()}, places)


def _npz_shapes(file: str) -> Shapes:
    shapes = {}
    with zipfile.ZipFile(local_path(file)) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                short = np.lib.format.read_magic(member) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(member)
            key = name.removesuffix(".npy")
            if dtype.hasobject:
                raise UserError(f"{file} holds {key} as a pickle, which could run code, so it is not loaded.")
            if shape and dtype.kind != "f":
                raise UserError(f"{file} holds {key} as {dtype}. Save the weights as float32.")
            if shape:  # a scalar is a step count or the like
                shapes[key] = shape
    return shapes


def local_path(file: str) -> Path:
    """Return the file's path on this node, after fetching it if it is remote."""
    if not storage.is_remote(file):
        return Path(file)
    fs, path = storage.filesystem(file)
    info = storage.retry(file, lambda: fs.info(path))
    return storage.local_copy(file, str(info.get("ETag", info)))


def _hub_sha256(path: Path) -> str | None:
    """Return the SHA-256 by which the hub's cache names a large file, or None for any other file."""
    path = path.resolve()
    return path.name if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name) else None


def sha256(path: Path) -> str:
    """Return a local file's SHA-256, which is remembered until the file changes."""
    status = path.stat()
    return _sha256(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _sha256(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def tensor_reader(stored: TensorShapes) -> Iterator[Callable[[str], Tensor]]:
    """Open the files, and yield a function from a tensor's stored name to the tensor."""
    import torch
    from safetensors import SafetensorError, safe_open

    file = stored.file
    try:
        if file.endswith(".npz"):
            with np.load(local_path(file), allow_pickle=False) as arrays:
                yield lambda key: torch.from_numpy(arrays[key].astype(np.float32, copy=False))
        else:
            with ExitStack() as stack:
                opened = {shard: stack.enter_context(safe_open(local_path(shard), "pt")) for shard in stored.files}
                yield lambda key: opened[stored.places[key][0]].get_tensor(key)
    except (SafetensorError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} is damaged: {error}. Fetch or save it again.") from None


def write_tensors(file: str, tensors: Mapping[str, Tensor]) -> str:
    """Write a safetensors file, and return its SHA-256."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    separate, seen = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory, as tied weights do
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    with storage.staged(file) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors makes files that only their owner can read
        try:
            save_file(separate, draft, {"format": "pt"})
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            if code:
                raise OSError(int(code[1]), str(error), file) from None
            raise error from None
        draft.chmod(mode)
        return sha256(draft)


def read_config(file: str) -> dict[str, Any]:
    """Return the object in a JSON file, or raise UserError if it holds anything else."""
    try:
        return dict(json.loads(storage.read(file)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}.") from None
