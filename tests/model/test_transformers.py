import io
import json
import tarfile

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from safetensors.torch import load_file, save_file

import vitrail.model
from tests.model.miniatures import assert_same_logits, images, miniature, randomised, saved
from vitrail.errors import UserError
from vitrail.model.weights.export import export
from vitrail.model.weights.prediction import predict
from vitrail.model.weights.store import open_weights

NAMES = ("a", "b", "c", "d", "e")


def small_config(**settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    return transformers.ViTConfig(image_size=32, patch_size=8, **sizes, **settings)


def classifier(folder, **settings):
    network = randomised(transformers.ViTForImageClassification(small_config(**settings)))
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    return network


@pytest.mark.parametrize("side", [32, 48])
def test_logits_match_transformers(tmp_path, side):
    theirs = classifier(tmp_path, id2label=dict(enumerate(NAMES)), hidden_act="gelu_new")
    transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3], image_std=0.25).save_pretrained(tmp_path)
    ours = vitrail.model.load(tmp_path, resolution=side)
    assert_same_logits(ours(images(side)), theirs(images(side), interpolate_pos_encoding=True).logits)
    assert (ours.card.mean, ours.card.std, ours.card.class_names) == ((0.1, 0.2, 0.3), (0.25,) * 3, NAMES)


def test_a_half_precision_state_dict(tmp_path):
    theirs = classifier(tmp_path).half()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    ours = vitrail.model.load(tmp_path)
    assert_same_logits(ours(images()), theirs.float()(images()).logits)
    assert ours.card.class_names is None


@pytest.mark.parametrize("pooler", [True, False])
def test_a_model_with_no_head_gives_features(tmp_path, pooler):
    theirs = randomised(transformers.ViTModel(small_config(), add_pooling_layer=pooler))
    theirs.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    output = theirs(images())
    assert not open_weights(str(tmp_path)).card.architecture.classes
    expected = output.pooler_output if pooler else output.last_hidden_state[:, 0]
    assert_same_logits(vitrail.model.load(tmp_path)(images()), expected)


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        ({}, "classifier.", "lacks tensors classifier.bias, classifier.weight"),
        ({}, "vit.encoder.layer.1.", "lacks tensors vit.layers.1.* and 12 more"),
        ({"num_hidden_layers": 1}, "none", "unexpected tensors vit.layers.1"),
    ],
)
def test_other_networks_are_refused(tmp_path, settings, dropped, message):
    classifier(tmp_path)
    config, file = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({key: tensor for key, tensor in load_file(file).items() if not key.startswith(dropped)}, file)
    with pytest.raises(UserError, match=message):
        open_weights(str(tmp_path))


@pytest.mark.parametrize(("kind", "resize"), [("vit", "squash"), ("vit", "center"), ("resnet", "squash")])
def test_transformers_loads_an_export_and_importing_it_changes_nothing(tmp_path, kind, resize):
    ours = saved(tmp_path / "ours", miniature(kind), class_names=NAMES, mean=(0.1, 0.2, 0.3), resize=resize)
    weights = open_weights(str(tmp_path / "ours"))
    export(weights, str(tmp_path / "out"), "transformers")
    theirs, report = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(ours(images()), theirs(images()).logits)

    plain = np.full((1, 32, 32, 3), (200, 30, 90), np.uint8)
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "out"))
    scores = {entry["label"]: entry["score"] for entry in pipeline(Image.fromarray(plain[0]).resize((90, 50)))}
    np.testing.assert_allclose(predict(ours, weights.card, plain)[0], [scores[name] for name in NAMES], atol=1e-4)

    back = vitrail.model.load(tmp_path / "out")
    assert back.card == weights.card
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), atol=0, rtol=0)


def test_pre_logits_are_exported_as_the_pooler(tmp_path):
    ours = saved(tmp_path / "ours", miniature("vit-pre-logits", positions="sincos"))
    export(open_weights(str(tmp_path / "ours")), str(tmp_path / "out"), "transformers", backbone_only=True)
    theirs, report = transformers.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(ours(images()), ours.head(theirs(images()).pooler_output))


@pytest.mark.parametrize("kind", ["vit-mean-sincos", "hybrid"])
def test_what_transformers_cannot_hold_is_refused(tmp_path, kind):
    saved(tmp_path / "ours", miniature(kind))
    with pytest.raises(UserError, match=r"transformers format cannot hold .* --format timm"):
        export(open_weights(str(tmp_path / "ours")), str(tmp_path / "out"), "transformers")


def test_the_authors_weights_from_the_hub(tmp_path, photos, monkeypatch):
    name = "google/vit-base-patch16-224"
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs {name}: run `hf download {name} --include '*.json' --include '*.safetensors'`")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with tarfile.open(photos) as shard:
        files = [shard.extractfile(member).read() for member in shard if not member.name.endswith(".cls")][:2]
    photographs = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    pixels = transformers.ViTImageProcessor.from_pretrained(name)(photographs, return_tensors="pt").pixel_values
    ours, theirs = vitrail.model.load(f"hf://{name}"), transformers.ViTForImageClassification.from_pretrained(name)
    with torch.no_grad():
        assert_same_logits(ours(pixels), theirs(pixels).logits)
    assert (ours.card.architecture.name, ours.card.class_names[0]) == ("ViT-B/16", "tench, Tinca tinca")

    export(open_weights(f"hf://{name}"), str(tmp_path), "transformers")
    back = vitrail.model.load(tmp_path)
    assert back.card == ours.card
    assert all(map(torch.equal, back.parameters(), ours.parameters()))
    (tmp_path / "model.safetensors").unlink()
