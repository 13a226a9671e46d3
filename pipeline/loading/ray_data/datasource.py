"""Chunks as Ray Data read tasks: what runs in a decoding process, and the blocks that it sends back."""

import functools
import json
import pickle
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from vitrail.errors import Outage, RunError, UserError
from vitrail.pipeline.loading.chunks import Chunk
from vitrail.pipeline.loading.local import Decoded, read_chunk
from vitrail.pipeline.sampling.sampler import Sampler

WARM_SECONDS = 600

_ERRORS = UserError, RunError, Outage


class ChunkSource(Datasource):
    """One read task and one block for each chunk. Reads are deterministic, so Ray may run them again."""

    def __init__(self, sampler: Sampler, chunks: list[Chunk]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sampler, self._chunks = ray.put(pickle.dumps(sampler)), chunks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(functools.partial(_read_block, self._sampler, chunk), metadata) for chunk in self._chunks]


def _read_block(sampler: "ray.ObjectRef[bytes]", chunk: Chunk) -> Iterator[pa.Table]:
    """A table of one row, whose cells are the bytes of the chunk's arrays."""
    _stay_warm()
    try:
        part = read_chunk(_open_sampler(ray.get(sampler)), chunk)
    except _ERRORS as error:  # as data, so that it comes in its turn and Ray does not wrap it
        yield pa.table({"error": [str(error)], "kind": [[isinstance(error, each) for each in _ERRORS].index(True)]})
        return
    arrays: dict[str, Any] = {"ids": part.ids, "weights": part.weights, **part.arrays}
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    cells = {f"array {name}": _cell(array) for name, array in arrays.items()}
    yield pa.table(cells | {"layout": [json.dumps(layout)], "bad": [json.dumps(part.bad)]})


def _cell(array: Any) -> pa.Array:
    ends = np.array([0, array.nbytes], dtype=np.int64)
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(ends), pa.py_buffer(array.reshape(-1))])


def _view(column: pa.ChunkedArray, dtype: str) -> Any:
    """The inverse of `_cell`. Taking the cell as a scalar would copy it."""
    _, ends, data = column.chunk(0).buffers()
    start, end = np.frombuffer(ends, np.int64, 2)
    return np.frombuffer(data.slice(start, end - start), dtype)


def from_block(block: pa.Table, chunk: Chunk) -> Decoded:
    """Return the chunk that a block holds. Its arrays are read-only views of the object store."""
    if "error" in block.column_names:
        raise _ERRORS[block["kind"][0].as_py()](block["error"][0].as_py())
    layout = json.loads(block["layout"][0].as_py())
    arrays = {name: _view(block[f"array {name}"], dtype).reshape(shape) for name, (dtype, shape) in layout.items()}
    bad = [(step, message) for step, message in json.loads(block["bad"][0].as_py())]
    return Decoded(chunk, arrays.pop("ids"), arrays.pop("weights"), arrays, bad)


@functools.lru_cache(maxsize=16)
def _open_sampler(pickled: bytes) -> Sampler:
    """A decoding process serves a sampler many times, and opens its indexes once."""
    sampler: Sampler = pickle.loads(pickled)
    return sampler


_timers: list[threading.Timer] = []


def _stay_warm() -> None:
    """Ray ends an idle process after a second when no CPU is free, and a new one takes seconds to import Ray Data.

    It spares a process that owns an object. So own one, through a timer that lets it go when no task has come for long.
    """
    while _timers:
        _timers.pop().cancel()
    timer = threading.Timer(WARM_SECONDS, lambda _: _timers.clear(), [ray.put(None)])
    timer.daemon = True
    timer.start()
    _timers.append(timer)
