"""Turn an image file into the input of `model.onnx`, as `vitrail predict` does. It needs only Pillow and NumPy.

    session = onnxruntime.InferenceSession("model.onnx")
    outputs = session.run(None, {"images": preprocess("photo.jpg")[None]})

For HEIC files, first call `pillow_heif.register_heif_opener()`.

`vitrail export --format onnx` writes this file beside the model, with the constants below set for it.
"""

import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

HEIGHT = 224
WIDTH = 224
RESIZE = "squash"  # squash: the image is stretched to fit; center: the image keeps its shape
CROP_SHARE = 1.0  # of the resized image, which is kept
INTERPOLATION = "bilinear"
BIT_DEPTH: int | None = None  # the bits that images of more than 8 really use, such as 12 in a 16-bit PNG
LOSS = "softmax"  # softmax or sigmoid turns the logits into probabilities; with regression they are the result
CLASS_NAMES: list[str] = []
THRESHOLDS: list[float] = []  # if fitted: for each class, the sigmoid above which it is predicted

_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF


def preprocess(path: "str | os.PathLike[str]") -> NDArray[np.float32]:
    """Return the image as float32 [3, HEIGHT, WIDTH] in [0, 1]. The model subtracts the mean itself."""
    with Image.open(path) as image:
        is_deep_colour = image.mode[0] not in "IF" and ";16" in str(image.tile)
        if is_deep_colour and BIT_DEPTH and BIT_DEPTH < 16:
            raise ValueError(f"Pillow cannot read {BIT_DEPTH} bits of a 16-bit colour image. Scale it to 8 bits.")
        is_sideways = image.format != "TIFF" and _orientation(image) >= 5  # Pillow turns a TIFF itself
        width, height = (image.height, image.width) if is_sideways else image.size
        left, top, right, bottom = crop_box(width, height, (HEIGHT, WIDTH), RESIZE, CROP_SHARE)

        # A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as long as that leaves twice the resolution.
        shrink = 1
        if image.format in ("JPEG", "MPO"):
            while shrink < 8 and min((right - left) / WIDTH, (bottom - top) / HEIGHT) >= 4 * shrink:
                shrink *= 2
            image.draft(None, (image.width // shrink, image.height // shrink))
        if _orientation(image) > 1:
            ImageOps.exif_transpose(image, in_place=True)
        rgb = _to_rgb(image)

    box = left / shrink, top / shrink, right / shrink, bottom / shrink
    return to_array(resize(rgb, box, (HEIGHT, WIDTH), INTERPOLATION))


def crop_box(
    width: int, height: int, size: tuple[int, int], mode: str, share: float
) -> tuple[float, float, float, float]:
    """Return the (left, top, right, bottom) that is left by resizing the image and keeping its middle."""
    resized_height, resized_width = (int(side / share) for side in size)
    whole = int if size[0] == size[1] else round  # as timm does
    if mode == "center" and width * resized_height >= height * resized_width:
        resized_width = whole(resized_height * width / height)
    elif mode == "center":
        resized_height = whole(resized_width * height / width)
    left, top = round((resized_width - size[1]) / 2), round((resized_height - size[0]) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + size[1]) * width / resized_width,
        (top + size[0]) * height / resized_height,
    )


def resize(
    image: Image.Image, box: tuple[float, float, float, float], size: tuple[int, int], interpolation: str
) -> Image.Image:
    """Return that box of the image at this height and width."""
    height, width = size
    resample = Image.Resampling[interpolation.upper()]
    # Values are rounded between the two passes of a resize, so Vitrail's order is kept: downwards first, unless the
    # image is much smaller than the result.
    if interpolation != "nearest" and image.height + 16 >= height:
        left, top, right, bottom = box
        image = image.resize((image.width, height), resample, (0, top, image.width, bottom))
        box = left, 0, right, height
    return image.resize((width, height), resample, box)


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
        image = _deep_grey_to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _deep_grey_to_eight_bits(image: Image.Image) -> Image.Image:
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        grey = np.rint(values * 255)
    else:
        stored_bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
        bits = min(BIT_DEPTH or stored_bits, stored_bits)
        is_unclear = not BIT_DEPTH and (bits > 16 or 0 < values.max() < 2 ** (bits - 2))
        if is_unclear or not 0 <= values.min() <= values.max() < 2**bits:
            raise ValueError(
                f"The image's values run from {values.min()} to {values.max()}. Set BIT_DEPTH in {__file__} to the "
                "bits that they use, or scale the image to 8 bits."
            )
        whole = values.astype(np.uint64)
        grey = whole * 255 // (2**bits - 1) if bits < 7 else (whole << 8) >> bits
    if tags.get(_PHOTOMETRIC) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.astype(np.uint8))
