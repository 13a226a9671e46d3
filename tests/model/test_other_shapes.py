"""Public weights that are not square, or take one channel, give their library's results and go back to it."""

import runpy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image

from tests.model.miniatures import randomised
from vitrail.jobs.commands.weights import predict
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights


def of_transformers(folder, size, channels):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.ViTConfig(**sizes, image_size=size, patch_size=8, num_channels=channels, num_labels=4)
    model = randomised(transformers.ViTForImageClassification(config))
    statistics = {"image_mean": [0.4] * channels, "image_std": [0.3] * channels}
    processor = transformers.ViTImageProcessor(size={"height": size[0], "width": size[1]}, **statistics)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


def of_timm(folder, size, channels):
    arguments = {"embed_dim": 32, "depth": 2, "num_heads": 4, "patch_size": 8, "img_size": size, "in_chans": channels}
    model = randomised(timm.create_model("vit_tiny_patch16_224", num_classes=4, **arguments))
    stated = {"input_size": (channels, *size), "mean": (0.4,) * channels, "std": (0.3,) * channels}
    timm.models.save_for_hf(model, str(folder), None, arguments, safe_serialization=True, data_config=stated)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | stated)
    return lambda image: model(transform(image)[None])


@pytest.mark.parametrize(("size", "channels"), [((32, 64), 3), ((32, 32), 1), ((48, 24), 1)])
@pytest.mark.parametrize("library", [of_transformers, of_timm])
def test_the_probabilities_are_the_librarys(tmp_path, capsys, library, size, channels):
    logits_of = library(tmp_path / "in", size, channels)
    colours = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    image = Image.fromarray(colours).resize((150, 110), Image.Resampling.BICUBIC)
    image.save(file := tmp_path / "image.png")
    with torch.no_grad():
        expected = logits_of(image.convert("L" if channels == 1 else "RGB")).softmax(1)[0].tolist()

    export(open_weights(str(tmp_path / "in")), str(tmp_path / "again"), library.__name__.removeprefix("of_"))
    for folder in ("in", "again"):
        capsys.readouterr()
        predict(str(tmp_path / folder), [str(file)])
        found = sorted(float(line.split("\t")[1]) for line in capsys.readouterr().out.splitlines())
        assert found == pytest.approx(sorted(expected), abs=5e-3)
    if size == (48, 24):
        export(open_weights(str(tmp_path / "in")), str(tmp_path / "onnx"), "onnx")
        pixels = runpy.run_path(str(tmp_path / "onnx/preprocess.py"))["preprocess"](file)
        [logits] = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(["logits"], {"images": pixels[None]})
        assert torch.tensor(logits[0]).softmax(0).tolist() == pytest.approx(expected, abs=5e-3)
