"""Images that are not plain 8-bit RGB, and metadata that must not get in the way."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.pipeline.archives import pack, tree
from tests.pipeline.pictures import saved, scene
from vitrail.pipeline import inspection
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import DOUBT, BadImage, decode, open_image
from vitrail.pipeline.sources.account import Account

RAMP = np.tile(np.arange(64) * 255 // 63, (48, 1)).astype(np.uint8)
WIDE = RAMP.astype(np.uint16)


def tiff(values, bits, signed=False, white_is_zero=False):
    raw = values.tobytes()
    tags = {256: 64, 257: 48, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 277: 1, 278: 48, 279: len(raw)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {339: 1 + signed}).items())
    return b"II*\0" + struct.pack("<I", 8 + len(raw)) + raw + struct.pack("<H", 10) + entries + bytes(4)


def twelve_bits(values):
    return np.packbits(np.unpackbits(values.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:])


def of(values, format="PNG", **options):
    return saved(Image.fromarray(values), format, **options)


def with_chunk(png, kind, body, last=False, checksum=None):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum or zlib.crc32(kind + body))
    at = -12 if last else 33
    return png[:at] + chunk + png[at:]


def with_segment(jpeg, marker, body):
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


RAMPS = {
    "floats": of(RAMP.astype(np.float32) / 255, "TIFF"),
    "signed 16": tiff(WIDE * 128, 16, signed=True),
    "signed 8": tiff(RAMP // 2, 8, signed=True),
    "12 bits": tiff(twelve_bits(WIDE * 16), 12),
    "white is zero, 8": tiff(255 - RAMP, 8, white_is_zero=True),
    "white is zero, 16": tiff(65535 - WIDE * 257, 16, white_is_zero=True),
    "10-bit PGM": b"P5 64 48 1023\n" + (WIDE * 4).astype(">u2").tobytes(),
    "ink": of(np.dstack([np.zeros((48, 64, 3), np.uint8), 255 - RAMP])),
    "grey ink": of(np.dstack([0 * RAMP, 255 - RAMP])),
    "ink in WebP": of(np.dstack([np.zeros((48, 64, 3), np.uint8), 255 - RAMP]), "WEBP", lossless=True),
    "a clear colour": of(np.where(RAMP == 255, 1, RAMP), transparency=1),
    "a clear colour, 16": of(np.where(RAMP == 255, 1, WIDE * 257), transparency=1),
    "text named exif": with_chunk(of(RAMP), b"zTXt", b"exif\0\0" + zlib.compress(b'{"Make": "camera"}')),
    "text named interlace": with_chunk(of(RAMP), b"tEXt", b"interlace\0no"),
    "text named transparency": with_chunk(of(RAMP), b"tEXt", b"transparency\0none"),
    "huge text": with_chunk(of(RAMP), b"zTXt", b"workflow\0\0" + zlib.compress(bytes(3 << 20)), last=True),
    "damaged profile": with_chunk(of(RAMP), b"iCCP", b"icc\0\7junk"),
    "wrong checksum": with_chunk(of(RAMP), b"tIME", bytes(7), checksum=1),
    "short pHYs": with_chunk(of(RAMP), b"pHYs", b"\0"),
    "damaged raw profile": with_chunk(of(RAMP), b"tEXt", b"Raw profile type exif\0\nexif\n8\nnot hex"),
    "XMP as text in a TIFF": of(RAMP, "TIFF", description="x").replace(b"\x0e\x01\x02\0", b"\xbc\x02\x02\0", 1),
    "short JFIF": with_segment(of(RAMP, "JPEG", quality=100), 0xE0, b"JFIF"),
    "short Adobe": with_segment(of(RAMP, "JPEG", quality=100, progressive=True), 0xEE, b"Adobe"),
    "short profile": with_segment(of(RAMP, "JPEG", quality=100), 0xE2, b"ICC_PROFILE\0"),
}


@pytest.mark.parametrize("kind", RAMPS)
def test_each_way_to_store_a_ramp_gives_the_ramp(kind):
    image = open_image(RAMPS[kind])
    assert np.abs(np.asarray(image, int) - RAMP[..., None]).max() <= 1 and DOUBT not in image.info
    out = np.zeros((16, 16, 3), np.uint8)
    decode(RAMPS[kind], out, Crop("squash"))
    assert np.abs(out - np.asarray(Image.fromarray(RAMP).resize((16, 16), 2), int)[..., None]).max() <= 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (of(RAMP.astype(np.int32) * 257, "TIFF"), "32-bit integers"),
        (of(RAMP.astype(np.float32), "TIFF"), "from 0 to 255, not within 0 to 1"),
        (of(np.full((4, 4), np.nan, np.float32), "TIFF"), "nan"),
        (tiff(WIDE.astype("<i2") - 100, 16, signed=True), "negative values, down to -100"),
        (b"\0\0\0\x0cJXL \r\n", "JPEG XL images cannot be decoded. Convert"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_scaled_is_a_bad_sample(data, reason):
    with pytest.raises(BadImage, match=reason):
        open_image(data)


def test_verify_names_a_nearly_black_image_among_others(tmp_path):
    source = tree(
        tmp_path / "src", {"a/dim.png": of(WIDE * 16), "a/full.png": of(WIDE * 257), "b/night.png": of(RAMP // 32)}
    )
    [index] = pack(source, tmp_path / "out").values()
    account = Account()
    assert inspection.verify(index, account=account) == []
    assert [doubt[:30] for doubt in account.doubts] == ["Each of 1 image (a/dim) uses a"]


def turned():
    exif, sideways = Image.Exif(), scene(40, 24)
    exif[274] = 6
    raw, xmp = exif.tobytes(), b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    profile = f"\nexif\n{len(raw):8}\n{raw.hex()}\n".encode()
    png = saved(sideways, "PNG")
    return {
        "raw profile": with_chunk(png, b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        "after the pixels": with_chunk(png, b"eXIf", raw[6:], last=True),
        "XMP in PNG": with_chunk(png, b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
        "XMP in JPEG": saved(sideways, xmp=xmp),
        "XMP in WebP": saved(sideways, "WEBP", xmp=xmp),
        "a long integer": saved(sideways, exif=b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 274, 4, 1, 6, 0)),
        "AVIF": saved(sideways, "AVIF", exif=raw),
    }


def test_orientation_is_read_wherever_pillow_finds_it():
    for kind, data in turned().items():
        upright, out = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), np.zeros((12, 12, 3), np.uint8)
        assert upright.size == (24, 40) and np.array_equal(open_image(data), upright), kind
        decode(data, out, Crop("squash"))
        assert np.abs(out - np.asarray(upright.resize((12, 12), 2), int)).max() <= 2, kind
