"""Whether a set of images needs `bit_depth`. One dark image proves nothing, so this is judged over several."""

from collections.abc import Iterable

from vitrail.errors import UserError
from vitrail.pipeline.decoding.decode import BadImage, measure_depth
from vitrail.pipeline.decoding.pixels import Depth

IMAGES_TRIED = 64
DEEP_EXTENSIONS = ("png", "apng", "tif", "tiff", "pgm", "pnm", "jp2", "j2k", "jpx", "jpf")
_ENOUGH_DEEP_IMAGES = 16
_SPARE_BITS = 2  # an image that leaves this many unused never gets past a quarter of white
_TOLERATED_SHARE = 0.25


def check_bit_depth(images: Iterable[tuple[str, bytes | memoryview]], bit_depth: int | None) -> None:
    """Raise UserError if deep images would come out nearly black, or do not fit `bit_depth`.

    `images` are names with their files' bytes, from all over a dataset. They are read only until there are enough.
    """
    deep: list[tuple[str, Depth]] = []
    for name, data in images:
        try:
            depth = measure_depth(data)
        except BadImage:
            continue
        if depth and depth.used:  # a black image is black in any range
            deep.append((name, depth))
        if len(deep) == _ENOUGH_DEEP_IMAGES:
            break
    if bit_depth:
        unfit = [(name, depth) for name, depth in deep if depth.used > bit_depth]
    else:
        unfit = [(name, depth) for name, depth in deep if not depth.stored or depth.stored - depth.used >= _SPARE_BITS]
    if len(unfit) <= _TOLERATED_SHARE * len(deep):
        return
    name, depth = max(unfit, key=lambda pair: pair[1].used)
    found = f"{len(unfit)} of {len(deep)} deep images that were tried"
    if bit_depth:
        raise UserError(
            f"`bit_depth` is {bit_depth}, and {found} use more: {name!r} uses {depth.used} bits. "
            "Give the bits that they really use (--bit-depth)."
        )
    most = max(each.used for _, each in deep)
    likely = max(8, most + most % 2)
    if depth.stored:
        problem = f"use at most {depth.used} of their {depth.stored} bits, as {name!r} does, and would be nearly black"
    else:
        problem = f"do not say which value is white. The largest, in {name!r}, takes {depth.used} bits"
    raise UserError(
        f"{found} {problem}. Give the bits that they really use, such as `bit_depth: {likely}` (--bit-depth {likely})."
    )
