"""Turn an image file into the input of `model.onnx`, as `vitrail predict` does. It needs only Pillow and NumPy.

    session = onnxruntime.InferenceSession("model.onnx")
    outputs = session.run(None, {"images": preprocess("photo.jpg")[None]})

`vitrail export --format onnx` writes this file beside the model, with the constants below set for it.
"""

import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

RESOLUTION = 224
RESIZE = "squash"  # squash: both sides are resized to the same length; center: the image keeps its shape
CROP_SHARE = 1.0  # of the resized image's short side, which is kept
INTERPOLATION = "bilinear"
LOSS = "softmax"  # softmax or sigmoid turns the logits into probabilities; with regression they are the result
CLASS_NAMES: list[str] = []

_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF


def preprocess(path: "str | os.PathLike[str]") -> NDArray[np.float32]:
    """Return the image as float32 [3, RESOLUTION, RESOLUTION] in [0, 1]. The model subtracts the mean itself."""
    with Image.open(path) as image:
        is_sideways = image.format != "TIFF" and _orientation(image) >= 5  # Pillow turns a TIFF itself
        width, height = (image.height, image.width) if is_sideways else image.size
        left, top, right, bottom = crop_box(width, height, RESOLUTION, RESIZE, CROP_SHARE)

        # A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as long as that leaves twice the resolution.
        shrink = 1
        if image.format in ("JPEG", "MPO"):
            while shrink < 8 and min(right - left, bottom - top) / (2 * shrink) >= 2 * RESOLUTION:
                shrink *= 2
            image.draft(None, (image.width // shrink, image.height // shrink))
        if _orientation(image) > 1:
            ImageOps.exif_transpose(image, in_place=True)
        rgb = _to_rgb(image)

    box = left / shrink, top / shrink, right / shrink, bottom / shrink
    return to_array(resize(rgb, box, RESOLUTION, INTERPOLATION))


def crop_box(width: int, height: int, resolution: int, mode: str, share: float) -> tuple[float, float, float, float]:
    """Return the (left, top, right, bottom) that is left by resizing the image and keeping its middle."""
    resized_width = resized_height = short_side = int(resolution / share)
    if mode == "center":
        resized_width = int(short_side * width / min(width, height))
        resized_height = int(short_side * height / min(width, height))
    left, top = round((resized_width - resolution) / 2), round((resized_height - resolution) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + resolution) * width / resized_width,
        (top + resolution) * height / resized_height,
    )


def resize(
    image: Image.Image, box: tuple[float, float, float, float], resolution: int, interpolation: str
) -> Image.Image:
    """Return that box of the image as a square."""
    resample = Image.Resampling[interpolation.upper()]
    # Values are rounded between the two passes of a resize, so Vitrail's order is kept: downwards first, unless the
    # image is much smaller than the result.
    if interpolation != "nearest" and image.height + 16 >= resolution:
        left, top, right, bottom = box
        image = image.resize((image.width, resolution), resample, (0, top, image.width, bottom))
        box = left, 0, right, resolution
    return image.resize((resolution, resolution), resample, box)


def to_array(image: Image.Image) -> NDArray[np.float32]:
    """Return an RGB image as [3, height, width] in [0, 1]."""
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), np.float32) / np.float32(255)


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. Damaged metadata count as upright."""
    try:
        value = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # Pillow's parsers raise nearly any type
        return 1
    return int(value) if value in range(1, 9) else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """Return 8-bit RGB on a white background. Pillow's `convert` would clip deep values and drop transparency."""
    if image.mode[0] in "IF":
        values, tags = np.asarray(image), getattr(image, "tag_v2", {})
        bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
        is_float = image.mode == "F"
        if values.min() < 0 or (values.max() > 1 if is_float else bits > 16):
            raise ValueError("The image's values have no known range. Scale it to 8 bits.")
        grey = np.rint(values * 255) if is_float else (values.astype(np.uint32) << 8) >> bits
        if tags.get(_PHOTOMETRIC) == 0:  # zero is white
            grey = 255 - grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
