"""What an export holds beside the tensors, and which files it may replace."""

import ast
import dataclasses
import io
import runpy
import tarfile

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import vitrail.model
from tests.model import libraries
from tests.model.miniatures import assert_same_logits, images, miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.commands.weights import predict
from vitrail.model.weights.card import Card
from vitrail.model.weights.export import export
from vitrail.model.weights.formats.onnx import preprocess_source
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode

COLOURS = np.random.default_rng(0).integers(0, 256, (9, 14, 4), np.uint8)


def preprocess_of(card, folder):
    (file := folder / "preprocess.py").write_text(preprocess_source(card), "utf-8")
    return runpy.run_path(str(file))


def assert_gives_our_pixels(preprocess, card, file):
    side = card.architecture.resolution
    decode(file.read_bytes(), ours := np.empty((side, side, 3), np.uint8), Crop(*card.cropping), None, card.bit_depth)
    found = preprocess(file)
    assert (found.dtype, found.shape) == (np.float32, (3, side, side))
    levels = np.abs(255 * found.transpose(1, 2, 0) - ours)
    assert levels.mean() < 0.1 and levels.max() < 2.5, file.name


def save_turned(picture, file, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    picture.save(file, exif=exif)


@pytest.mark.parametrize(
    "cropping",
    [
        {},
        {"resize": "center", "interpolation": "bicubic"},
        {"crop_share": 0.9, "interpolation": "lanczos", "bit_depth": 16},
    ],
)
def test_preprocess_gives_the_pixels_of_predict(tmp_path, cropping):
    card = Card(miniature("vit"), **cropping)
    (folder := tmp_path / "images").mkdir()
    clear = Image.fromarray(COLOURS).resize((701, 433))
    picture = clear.convert("RGB")
    for orientation in range(1, 9):
        save_turned(picture, folder / f"turned-{orientation}.jpg", orientation)
    for extension in ("png", "webp", "tif"):
        save_turned(picture, folder / f"turned.{extension}", 6)
    clear.save(folder / "clear.png")
    picture.convert("P").save(folder / "palette.gif", transparency=0)
    picture.convert("CMYK").save(folder / "print.jpg")
    picture.resize((9, 14)).save(folder / "tiny.png")
    grey = np.asarray(picture.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(folder / "float.tif")
    preprocess = preprocess_of(card, tmp_path)["preprocess"]
    for file in sorted(folder.iterdir()):
        assert_gives_our_pixels(preprocess, card, file)


def test_preprocess_gives_the_pixels_of_predict_for_photographs_as_a_phone_saves_them(tmp_path, photos):
    card = Card(miniature("vit", resolution=96), resize="center", interpolation="bicubic")
    preprocess = preprocess_of(card, tmp_path)["preprocess"]
    with tarfile.open(photos) as shard:
        for member in (member for member in shard if not member.name.endswith(".cls")):
            (file := tmp_path / "photo.jpg").write_bytes(data := shard.extractfile(member).read())
            assert_gives_our_pixels(preprocess, card, file)
            save_turned(Image.open(io.BytesIO(data)).transpose(Image.Transpose.ROTATE_90), file, 6)
            assert_gives_our_pixels(preprocess, card, file)


def test_deep_images_are_scaled_as_in_training_or_refused(tmp_path, capsys):
    Image.fromarray(COLOURS[..., 0]).save(plain := tmp_path / "plain.png")
    Image.fromarray(COLOURS[..., 0].astype(np.uint16) * 16).save(deep := tmp_path / "deep.png")
    saved(tmp_path / "unknown", miniature("vit"))
    saved(tmp_path / "twelve", miniature("vit"), bit_depth=12)
    with pytest.raises(UserError, match="--bit-depth 12"):
        predict(str(tmp_path / "unknown"), [str(deep)])
    predict(str(tmp_path / "unknown"), [str(plain)], top=1)
    predict(str(tmp_path / "unknown"), [str(deep)], top=1, bit_depth=12)
    predict(str(tmp_path / "twelve"), [str(deep)], top=1)
    first, *others = (line.split("\t")[1:] for line in capsys.readouterr().out.splitlines())
    assert others == [first, first]

    card = open_weights(str(tmp_path / "twelve")).card
    assert_gives_our_pixels(preprocess_of(card, tmp_path)["preprocess"], card, deep)
    with pytest.raises(ValueError, match="Set BIT_DEPTH"):
        preprocess_of(dataclasses.replace(card, bit_depth=None), tmp_path)["preprocess"](deep)


def test_preprocess_has_the_names_as_they_are_and_needs_only_pillow_and_numpy(tmp_path):
    names = ('6" nail', "back\\slash\\1", "two\nlines", "café", "RESIZE = 1")
    card = Card(miniature("vit"), class_names=names)
    assert preprocess_of(card, tmp_path)["CLASS_NAMES"] == list(names)
    assert preprocess_of(Card(miniature("vit")), tmp_path)["CLASS_NAMES"] == ["0", "1", "2", "3", "4"]
    nodes = [
        node for node in ast.walk(ast.parse(preprocess_source(card))) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    imported = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in nodes}
    assert imported == {"os", "numpy", "PIL"}


def test_swin_goes_to_onnx_and_its_preprocess_feeds_it(tmp_path, capsys):
    sizes = {"image_size": 32, "patch_size": 4, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}
    config = transformers.SwinConfig(**sizes, id2label=dict(enumerate(libraries.NAMES)))
    libraries.save(lambda: transformers.SwinForImageClassification(config), tmp_path)
    export(open_weights(str(tmp_path)), str(tmp_path / "out"), "onnx")
    save_turned(Image.fromarray(COLOURS[..., :3]).resize((90, 50)), photo := tmp_path / "photo.jpg", 6)

    exported = runpy.run_path(str(tmp_path / "out/preprocess.py"))
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    [logits] = session.run(["logits"], {"images": np.stack([exported["preprocess"](photo)] * 3)})
    capsys.readouterr()
    predict(str(tmp_path), [str(photo)])
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    found = dict(zip(exported["CLASS_NAMES"], torch.tensor(logits[2]).softmax(0).tolist(), strict=True))
    assert found == pytest.approx({name: float(score) for _, score, name in rows}, abs=1e-3)


@pytest.mark.parametrize("form", [None, "transformers", "timm"])
def test_a_classifier_is_left_out_only_when_that_is_asked_for(tmp_path, form):
    saved(tmp_path / "ours", miniature("vit-pre-logits"))
    weights = open_weights(str(tmp_path / "ours"))
    with pytest.raises(UserError, match=r"pre-logits layer.*--format onnx.*--backbone-only"):
        export(weights, str(tmp_path / "out"), form)
    assert not (tmp_path / "out").exists()
    export(weights, str(tmp_path / "out"), form, backbone_only=True)
    assert not open_weights(str(tmp_path / "out")).card.architecture.classes


@pytest.mark.parametrize("make", [libraries.resnet, libraries.timm_resnet])
def test_a_librarys_backbone_is_exported_alone(tmp_path, make):
    libraries.save(make, tmp_path / "in")
    export(open_weights(str(tmp_path / "in")), str(tmp_path / "out"), backbone_only=True)
    features = vitrail.model.load(tmp_path / "in").features(images())
    assert_same_logits(vitrail.model.load(tmp_path / "out")(images()), features)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_export_replaces_only_what_an_export_wrote(tmp_path):
    saved(tmp_path / "first", miniature("vit"))
    second = saved(tmp_path / "second", miniature("vit", classes=4))
    libraries.save(libraries.resnet, theirs := tmp_path / "theirs")
    before = contents(theirs)
    with pytest.raises(UserError, match=r"would overwrite .*theirs/config\.json"):
        export(open_weights(str(tmp_path / "first")), str(theirs))
    assert contents(theirs) == before

    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    for name in ("first", "second"):
        export(open_weights(str(tmp_path / name)), str(out))
    assert torch.equal(vitrail.model.load(out)(images()), second(images()))
    assert (out / "notes.txt").read_text() == "mine"

    with (out / "preprocessor_config.json").open("a") as file:
        file.write("\n")
    before = contents(out)
    with pytest.raises(UserError, match="changed since"):
        export(open_weights(str(tmp_path / "first")), str(out))
    assert contents(out) == before
