"""Images with more than 8 bits a value, and HEIC files."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.pipeline.archives import pack, tree
from tests.pipeline.pictures import saved, scene
from vitrail.errors import UserError
from vitrail.pipeline import inspection
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import BadImage, decode, open_image
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.sampling.sampler import EvalSampler

COLOURS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
GREY = COLOURS[..., 0]


def widened(values, bits):
    return values.astype(np.uint16) << (bits - 8)


def deep_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    kind = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(values).shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBB3x", 16, 16, 16, kind)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def colour_tiff(values, deflated):
    raw = values.astype("<u2").tobytes()
    raw = zlib.compress(raw) if deflated else raw
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 8, 277: 3, 278: 16, 279: len(raw)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(raw)) + raw + struct.pack("<H", len(tags)) + entries + bytes(4)


def with_alpha(values, alpha):
    return np.dstack([values, np.full((16, 16), alpha, np.uint16)])


STORED = {
    "grey PNG": (GREY, deep_png),
    "grey PNG with alpha": (GREY, lambda values: deep_png(with_alpha(values, 65535))),
    "colour PNG": (COLOURS, deep_png),
    "colour PNG with alpha": (COLOURS, lambda values: deep_png(with_alpha(values, 65535))),
    "grey TIFF": (GREY, lambda values: saved(Image.fromarray(values), "TIFF")),
    "32-bit TIFF": (GREY, lambda values: saved(Image.fromarray(values.astype(np.int32)), "TIFF")),
    "float TIFF": (GREY, lambda values: saved(Image.fromarray(values.astype(np.float32)), "TIFF")),
    "colour TIFF": (COLOURS, lambda values: colour_tiff(values, False)),
    "deflated colour TIFF": (COLOURS, lambda values: colour_tiff(values, True)),
}


@pytest.mark.parametrize("bits", [8, 12, 14])
@pytest.mark.parametrize("kind", STORED)
def test_deep_images_are_refused_until_bit_depth_gives_their_pixels(tmp_path, kind, bits):
    pixels, store = STORED[kind]
    name = "a/1.png" if "PNG" in kind else "a/1.tif"
    [index] = pack(tree(tmp_path / "src", {name: store(widened(pixels, bits))}), tmp_path / "out").values()
    with pytest.raises(UserError, match=f"`bit_depth: {bits}`"):
        inspection.check_depth(index, None)
    inspection.check_depth(index, bits)
    [batch] = read(
        EvalSampler(Dataset("val", index, bit_depth=bits), 2, one_view(16, Crop("squash"))), range(1, 2), range(2)
    )
    assert (batch.arrays["image"][0][0] == np.atleast_3d(pixels)).all()
    assert inspection.verify(index, bit_depth=bits) == []


def test_a_bit_depth_that_is_too_small_clips_nothing(tmp_path):
    data = deep_png(widened(GREY, 14))
    with pytest.raises(BadImage, match="`bit_depth: 12` ends at 4095"):
        open_image(data, 12)
    [index] = pack(tree(tmp_path / "src", {"a/1.png": data}), tmp_path / "out").values()
    with pytest.raises(UserError, match="uses 14 bits"):
        inspection.check_depth(index, 12)


def test_a_dark_frame_among_full_ones_and_images_of_8_bits_need_nothing(tmp_path):
    images = {f"a/{n}.png": deep_png(widened(GREY, 16)) for n in range(7)}
    images |= {"b/dark.png": deep_png(widened(GREY, 9)), "b/night.png": saved(Image.fromarray(GREY // 32), "PNG")}
    [index] = pack(tree(tmp_path / "src", images), tmp_path / "out").values()
    inspection.check_depth(index, None)
    assert (np.asarray(open_image(images["b/night.png"], 12))[..., 0] == GREY // 32).all()


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, **options)
    return file.getvalue()


def test_heic_files_are_packed_and_decoded_upright(tmp_path):
    picture, exif = scene(96, 64), Image.Exif()
    exif[0x0112] = 6
    files = {"cat/a.HEIC": heic(picture), "dog/b.heif": heic(picture, exif=exif.tobytes())}
    [index] = pack(tree(tmp_path / "src", files), tmp_path / "out").values()
    assert (index.class_counts.tolist(), inspection.verify(index)) == ([1, 1], [])
    for name, right in (("cat/a.HEIC", picture), ("dog/b.heif", picture.transpose(Image.Transpose.ROTATE_270))):
        out = np.zeros((32, 32, 3), np.uint8)
        decode(files[name], out, Crop("squash"))
        assert np.abs(out - np.asarray(right.resize((32, 32), Image.Resampling.BILINEAR), int)).mean() < 1
    with pytest.raises(BadImage):
        open_image(files["cat/a.HEIC"][:-200])


def test_ordinary_shards_need_none_of_the_libraries_for_other_files(tmp_path):
    tree(tmp_path, {"src/a/1.png": saved(scene(20, 20), "PNG"), "a.heic": heic(scene(64, 64))})
    script = """
import sys
sys.modules.update(dict.fromkeys(["braceexpand", "pillow_heif", "python_calamine"]))
from vitrail.pipeline import inspection
from vitrail.pipeline.pack import packing
[index] = packing.pack(sys.argv[1] + "/src", sys.argv[1] + "/out", packing.PackOptions()).values()
print(inspection.verify(index))
inspection.open_image(open(sys.argv[1] + "/a.heic", "rb").read())
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[]\n" and "UserError: HEIC images need the package pillow-heif" in done.stderr
