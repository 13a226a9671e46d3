import numpy as np
import pytest
import torch
from PIL import Image

from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.commands.weights import export, predict

NAMES = ("ant", "bee", "cat\tor\nkitten", "dog", "eel")


def rows(capsys):
    return [line.split("\t") for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_predict_ranks_the_classes_by_name(tmp_path, capsys, loss):
    network = saved(tmp_path, miniature("vit"), class_names=NAMES, mean=(0.1, 0.2, 0.3), loss=loss)
    pixels = np.random.default_rng(0).integers(0, 256, (18, 32, 32, 3), np.uint8)
    files = [str(tmp_path / f"{i}.png") for i in range(len(pixels))]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    predict(str(tmp_path), files, top=9)

    inputs = (torch.tensor(pixels) / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5
    logits = network(inputs.permute(0, 3, 1, 2)).detach()
    expected, order = (logits.softmax(1) if loss == "softmax" else logits.sigmoid()).sort(descending=True)
    images, probabilities, names = zip(*rows(capsys), strict=True)
    assert list(images) == [file for file in files for _ in NAMES]
    assert list(names) == [["ant", "bee", "cat or kitten", "dog", "eel"][label] for label in order.flatten()]
    np.testing.assert_allclose(np.array(probabilities, float), expected.flatten(), atol=1e-4)


@pytest.mark.parametrize(("image", "message"), [("model.json", "not an image"), ("absent.jpg", "No such file")])
def test_predict_names_an_unreadable_image(tmp_path, image, message):
    saved(tmp_path, miniature("vit"))
    with pytest.raises(UserError, match=f"{image}: {message}"):
        predict(str(tmp_path), [str(tmp_path / image)])


def test_an_exported_backbone_cannot_predict(tmp_path, capsys):
    saved(tmp_path / "ours", miniature("vit-pre-logits"))
    export(str(tmp_path / "ours"), str(tmp_path / "out"), backbone_only=True)
    assert rows(capsys) == [[str(tmp_path / "out")]]
    with pytest.raises(UserError, match="no classification head"):
        predict(str(tmp_path / "out"), ["any.jpg"])


@pytest.mark.parametrize(("dest", "message"), [("", "would overwrite"), ("model.json", "Cannot write the folder")])
def test_export_leaves_its_source_alone(tmp_path, dest, message):
    saved(tmp_path, miniature("vit"))
    with pytest.raises(UserError, match=message):
        export(str(tmp_path), str(tmp_path / dest))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.json", "model.safetensors"]


def test_predict_takes_folders_and_accounts_for_every_file(tmp_path, capsys, caplog, monkeypatch):
    saved(tmp_path / "weights", miniature("vit"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos" / "deep [1]").mkdir(parents=True)
    for name in ("b.JPG", "deep [1]/é.png"):
        Image.new("RGB", (9, 9)).save(f"photos/{name}")
    (tmp_path / "photos" / "a.jpg").write_text("cut short")
    (tmp_path / "photos" / "slides.pdf").write_text("slides")
    with pytest.raises(UserError, match="1 image could not be read"):
        predict("weights", ["photos/", "photos/b.JPG"], top=1)
    assert [row[0] for row in rows(capsys)] == ["photos/b.JPG", "photos/deep [1]/é.png", "photos/b.JPG"]
    assert "photos/a.jpg" in caplog.text and "slides.pdf" in caplog.text
    with pytest.raises(UserError, match="weights holds no images"):
        predict("weights", ["weights"])
