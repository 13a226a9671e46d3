"""Arrays with a value for each image of a collection. They lie in files, so that their size is not bound by memory."""

import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vitrail.cluster import storage
from vitrail.errors import RunError


def array_on_disk(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros that is mapped to a nameless file in the node's cache, which goes with the array."""
    size, folder = length * np.dtype(dtype).itemsize, storage.cache_folder()
    with tempfile.TemporaryFile(dir=folder) as file:
        try:  # the room is taken now, since a full disk would otherwise end the process at a later write
            for start in range(0, size, 2**24):
                file.write(bytes(min(2**24, size - start)))
            file.flush()
        except OSError as error:
            raise RunError(f"Cannot write {size:,} bytes in {folder} (VITRAIL_CACHE): {error.strerror}.") from None
        return np.asarray(np.memmap(file, dtype, "r+", shape=length))
