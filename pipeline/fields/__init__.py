"""The table of fields: what a batch can hold of a sample, beside its pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.fields import labels, targets

# From a mix's datasets, and for each of n samples its dataset's place among them and its id, to an array [n, ...].
# Both numbers are -1 for padding. The dtype and the later axes must not depend on which samples are asked for.
Field = Callable[[Sequence[Dataset], NDArray[np.int64], NDArray[np.int64]], NDArray[Any]]

FIELDS: dict[str, Field] = {"labels": labels.read, "values": targets.read}
