import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from tests.pipeline.pictures import image_files, saved, scene
from vitrail.pipeline.decoding import jpeg, resize
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import CROP_DRAWS, BadImage, decode, open_image
from vitrail.pipeline.rng import uniform

DRAWS = uniform(0, "crop", 1, range(100), CROP_DRAWS)
SCENE = scene(90, 70)

needs_turbo = pytest.mark.skipif(jpeg._TURBO is None, reason="turbojpeg has no wheel for this platform")
needs_simd = pytest.mark.skipif(resize._RESIZER is None, reason="cykooz.resizer has no wheel for this platform")


def decoded(data, side=32, mode="squash", draws=None):
    out = np.zeros((side, side, 3), np.uint8)
    decode(data, out, Crop(mode), draws)
    return out


def by_pillow(image, side=32, box=None):
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR, box))


def distance(ours, theirs):
    return np.abs(np.asarray(ours, int) - np.asarray(theirs))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "a camera", 0x0112: orientation})
    return tags.tobytes()


KINDS = {
    "4:4:4": lambda: saved(SCENE, subsampling=0),
    "4:2:2": lambda: saved(SCENE, subsampling=1),
    "4:2:0": lambda: saved(SCENE, subsampling=2),
    "grey": lambda: saved(SCENE.convert("L")),
    "CMYK": lambda: saved(SCENE.convert("CMYK")),
    "JPEG kept as RGB": lambda: saved(SCENE, keep_rgb=True),
    "progressive": lambda: saved(SCENE, progressive=True),
    "restart markers": lambda: saved(SCENE, restart_marker_blocks=2),
    "bytes after the end": lambda: saved(SCENE) + b"\0\0 a trailer",
    "stray bytes in the header": lambda: saved(SCENE).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "damaged EXIF": lambda: saved(SCENE, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "two pictures": lambda: saved(SCENE, "MPO", save_all=True, append_images=[noise(90, 70)]),
    "PNG": lambda: saved(SCENE, "PNG"),
    "palette": lambda: saved(SCENE.quantize(64), "PNG", transparency=bytes(range(64))),
    "RGBA": lambda: saved(Image.merge("RGBA", (*SCENE.split(), SCENE.convert("L"))), "PNG"),
    "grey with alpha": lambda: saved(SCENE.convert("LA"), "PNG"),
    "one bit": lambda: saved(SCENE.convert("1"), "PNG"),
    "WebP": lambda: saved(SCENE, "WEBP"),
    "lossless WebP": lambda: saved(SCENE, "WEBP", lossless=True),
    "animated GIF": lambda: saved(SCENE, "GIF", save_all=True, append_images=[noise(90, 70)]),
    "BMP": lambda: saved(SCENE, "BMP"),
    "TIFF": lambda: saved(SCENE, "TIFF"),
    "PPM": lambda: saved(SCENE, "PPM"),
    "JPEG 2000": lambda: saved(SCENE, "JPEG2000"),
    "AVIF": lambda: saved(SCENE, "AVIF"),
    "1 x 1 JPEG": lambda: saved(scene(1, 1)),
    "1 x 1 PNG": lambda: saved(scene(1, 1), "PNG"),
    "one row": lambda: saved(scene(700, 1)),
}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_gives_the_rgb_that_pillow_gives_over_white(kind):
    data = KINDS[kind]()
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.array_equal(open_image(data), image)
    for mode, draws in (("squash", None), ("center", None), ("inception", DRAWS[0]), ("inception", DRAWS[1])):
        expected = by_pillow(image, 48, Crop(mode).box(*image.size, (48, 48), draws))
        assert distance(decoded(memoryview(data), 48, mode, draws), expected).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "JPEG2000"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    grey = SCENE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert np.array_equal(decoded(saved(deep, format)), decoded(saved(grey, "PNG")))


@pytest.mark.parametrize(
    ("format", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">"), ("WEBP", "<"), ("TIFF", "<")]
)
def test_exif_orientation_is_applied(format, endian):
    for orientation in range(10):
        data = saved(scene(320, 240), format, exif=exif(orientation, endian))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(open_image(data), upright)
        expected = by_pillow(upright, 32, Crop("inception").box(*upright.size, (32, 32), DRAWS[orientation]))
        assert distance(decoded(data, 32, "inception", DRAWS[orientation]), expected).mean() < 1.5


def test_an_image_of_the_right_size_is_not_changed():
    assert np.array_equal(decoded(saved(noise(32, 32), "PNG"), 32, "none"), noise(32, 32))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_fine_stripes_do_not_alias(format):
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (700, 350)))
    for side in (30, 101, 224):
        assert distance(decoded(saved(stripes, format), side)[:, 1:-1], 128).max() < 16


def test_evaluation_is_timms_preprocessing_on_real_photographs(photos):
    center = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    for data in image_files(photos):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        for mode, expected in (("squash", by_pillow(image, 224)), ("center", center(image))):
            difference = distance(decoded(data, 224, mode), expected)
            assert difference.max() <= 2 and difference.mean() < 0.3  # each of the two passes rounds


@pytest.mark.parametrize(("side", "mean_limit"), [(224, 0.4), (64, 2.0)])
def test_random_crops_of_real_photographs_are_close_to_pillows(photos, side, mean_limit):
    differences = []
    for data, draws in zip(image_files(photos), DRAWS, strict=True):
        image = open_image(data)
        expected = by_pillow(image, side, Crop("inception").box(*image.size, (side, side), draws))
        differences.append(distance(decoded(data, side, "inception", draws), expected).mean())
    assert np.mean(differences) < mean_limit


def assorted_jpegs():
    sizes = np.random.default_rng(0).integers(1, 400, (100, 2)).tolist()
    images = [noise(*size).convert("L" if place % 12 in (0, 2) else "RGB") for place, size in enumerate(sizes)]
    return [saved(image, subsampling=place % 3) for place, image in enumerate(images)]


@needs_turbo
def test_decoding_a_window_gives_to_the_bit_what_decoding_everything_does(monkeypatch, photos):
    files = [*assorted_jpegs(), *image_files(photos)[:30]]
    cases = [
        (data, side, "center" if place % 5 == 0 else "inception", DRAWS[(place + side) % 100])
        for place, data in enumerate(files)
        for side in (8, 37, 224)
    ]
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")  # so that none of them falls back
        windowed = [decoded(*case) for case in cases]
    monkeypatch.setattr(jpeg, "_TURBO", None)
    assert all(np.array_equal(ours, decoded(*case)) for ours, case in zip(windowed, cases, strict=True))


def outcome(data, side, mode, draws):
    try:
        return decoded(data, side, mode, draws).tobytes()
    except BadImage as error:
        return str(error)


@needs_simd
def test_the_resizer_gives_the_same_bits_without_simd(monkeypatch):
    cases = [(data, 96, "inception", draws) for data, draws in zip(assorted_jpegs()[:30], DRAWS, strict=False)]
    fast = [decoded(*case) for case in cases]
    monkeypatch.setattr(resize, "_RESIZER", resize._Resizer())
    resize._RESIZER.rust.set_cpu_extensions(1)  # none
    assert np.array_equal([decoded(*case) for case in cases], fast)


@needs_simd
@pytest.mark.parametrize("interpolation", resize.RADII)
def test_pillow_resizes_within_two_levels_of_the_resizer(monkeypatch, interpolation):
    """Black and white noise overshoots the most, which shows if the passes are made in another order."""
    images = [noise(*size).point(lambda value: 255 * (value > 127)) for size in [(300, 260), (90, 150), (200, 20)]]

    def resized():
        outs = np.zeros((len(images), 96, 96, 3), np.uint8)
        for image, out in zip(images, outs, strict=True):
            resize.resize(image.tobytes(), *image.size, (2.5, 1.2, image.width - 7.1, image.height), out, interpolation)
        return outs

    fast = resized()
    monkeypatch.setattr(resize, "_RESIZER", None)
    differences = distance(resized(), fast)
    assert differences.max() <= 2 and np.mean(differences > 0) < 0.02


@needs_turbo
@pytest.mark.parametrize("marker", [0x01, 0xC3, 0xD0], ids=["temporary", "lossless-frame", "restart"])
def test_a_jpeg_with_an_unusual_marker_is_left_to_pillow(marker):
    data = saved(SCENE)
    assert jpeg.plain_header(data) and not jpeg.plain_header(data[:2] + bytes([0xFF, marker, 0, 2]) + data[2:])


def test_the_centre_of_any_shape_can_be_taken():
    for width, height, side in np.random.default_rng(0).integers(1, 70, (1500, 3)).tolist():
        assert (decoded(saved(Image.new("L", (width, height), 77)), side, "center") == 77).all()


def test_threads_do_not_disturb_one_another():
    cases = [(data, 40 + place % 3, "inception", DRAWS[place]) for place, data in enumerate(assorted_jpegs())]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: decoded(*case), cases))
    assert all(np.array_equal(result, decoded(*case)) for result, case in zip(results, cases, strict=True))


@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "PNG", "WebP", "BMP"])
def test_a_truncated_image_is_bad_wherever_the_crop_falls(kind):
    data, top_corner = KINDS[kind](), np.zeros(CROP_DRAWS)
    for length in (1, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(BadImage):
            decoded(data[:length], 8, "inception", top_corner)


def claiming(format, width, height):
    data = saved(SCENE, format)
    if format == "JPEG":
        at = data.index(b"\xff\xc0") + 5
        return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def with_many_scans():
    data = KINDS["progressive"]()
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 600 + data[-2:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"<html>404</html>", "not an image", id="text"),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image", id="PostScript"),
        pytest.param(claiming("JPEG", 65_000, 65_000), "limit of 134,217,728 pixels", id="gigapixel JPEG"),
        pytest.param(claiming("PNG", 60_000, 60_000), "limit of 134,217,728 pixels", id="gigapixel PNG"),
        pytest.param(claiming("PNG", 12_000, 12_000), "12000 x 12000 is over", id="just over"),
        pytest.param(claiming("PNG", 1, 10**7), "65,500 a side", id="thread"),
        pytest.param(with_many_scans(), "500 JPEG scans", id="scans"),
    ],
)
def test_a_bad_image_says_why(data, reason):
    with pytest.raises(BadImage, match=reason):
        decoded(data)
    with pytest.raises(BadImage, match=reason):
        open_image(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["4:4:4", "4:2:0", "restart markers", "progressive", "palette", "WebP"])
def test_damaged_bytes_give_the_same_pixels_each_time_or_a_bad_image(kind):
    random, cases = np.random.default_rng(0), []
    for draws in DRAWS:
        data = np.frombuffer(KINDS[kind](), np.uint8).copy()
        data[random.integers(len(data), size=3)] = random.integers(256, size=3)
        cases.append((data.tobytes(), 16, "inception", draws))
    outcomes = [outcome(*case) for case in cases]
    assert any(isinstance(each, str) for each in outcomes)
    assert outcomes[::-1] == [outcome(*case) for case in reversed(cases)]


def test_decoding_does_not_import_torch():
    code = "import sys, vitrail.pipeline.decoding.decode, vitrail.pipeline.preview; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
