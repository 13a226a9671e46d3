"""The device memory of the probes, for planning, which imports no torch."""

BLOCK = 8192  # rows of a kNN bank that queries are compared with at once
RETRIEVAL_BLOCK = 4096  # captions, and images, that are compared at once


def bank_bytes(samples: int, width: int, most_labels: int, queries: int) -> int:
    """Return the bytes of one worker's `knn.Bank`, while it is searched for so many queries at a time."""
    row = 4 * width + 8 * (2 + most_labels)  # the features in int32; an image's number, an id and the labels
    block = min(samples, BLOCK + queries)
    # A block and the queries in float64; their cosines, and for ties a copy, sorted values and their places.
    return samples * row + 8 * (block + 2 * queries) * width + 4 * 8 * queries * block


def ridge_bytes(samples: int, width: int, classes: int) -> int:
    """Return the bytes of `fewshot.fit`: in float64, the features thrice, the factored Gram matrix and the kernel."""
    return 8 * (3 * samples * (width + 1) + 3 * min(samples, width + 1) ** 2 + 4 * (width + 1) * classes)


def retrieval_bytes(images: int, width: int) -> int:
    """Return what a worker holds for retrieval among so many images of its own, taking five captions for each."""
    block = min(RETRIEVAL_BLOCK, 5 * images)
    return 4 * width * 16 * images + 12 * block * min(RETRIEVAL_BLOCK, images)
