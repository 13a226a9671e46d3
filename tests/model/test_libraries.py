"""The libraries' own models, in and out, with the libraries as the oracle."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image

import vitrail.model
from tests.model import libraries
from tests.model.miniatures import assert_same_logits, images, miniature, saved, training_cost
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families import describe, retarget
from vitrail.model.families.networks import build
from vitrail.model.weights.card import new_card
from vitrail.model.weights.export import export
from vitrail.model.weights.prediction import normalised
from vitrail.model.weights.store import open_weights, save_weights
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode


def timm_features(model, x):
    return model.forward_head(model.forward_features(x), pre_logits=True)


FEATURES = {
    libraries.dinov2: lambda model, x: model(x).pooler_output,
    libraries.mae: lambda model, x: model.vit(x).last_hidden_state[:, 0],
    libraries.siglip: lambda model, x: model.vision_model(x).pooler_output,
    libraries.resnet: lambda model, x: model.resnet(x).pooler_output.flatten(1),
    libraries.timm_resnet: timm_features,
    libraries.timm_swin: timm_features,
    libraries.timm_distilled: timm_features,
}


def in_its_library(folder):
    if (folder / "preprocessor_config.json").exists():
        model, report = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        return lambda x: model(x).logits
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize("make", FEATURES)
def test_a_model_is_read_resized_given_a_head_and_given_back(tmp_path, make):
    theirs, ours = libraries.save(make, tmp_path / "in"), vitrail.model.load(tmp_path / "in")
    card = ours.card
    assert_same_logits(ours.features(images()), FEATURES[make](theirs, images()))
    if card.architecture.classes:
        assert card.class_names == libraries.NAMES
        assert_same_logits(ours(images()), in_its_library(tmp_path / "in")(images()))
    assert (card.mean, card.std, card.cropping) == ((0.1, 0.2, 0.3), (0.25,) * 3, ("center", 0.8, "bicubic"))

    tuned = vitrail.model.load(tmp_path / "in", resolution=64, classes=5)
    assert torch.equal(tuned(images(64)), torch.zeros(3, 5))
    for parameter in tuned.head.parameters():
        parameter.data.normal_(generator=torch.Generator().manual_seed(0))
    save_weights(str(tmp_path / "tuned"), tuned.card, tuned.network.state_dict())
    export(open_weights(str(tmp_path / "tuned")), str(tmp_path / "out"))
    assert_same_logits(tuned(images(64)), in_its_library(tmp_path / "out")(images(64)))
    back = open_weights(str(tmp_path / "out")).card
    assert (back.mean, back.cropping, back.architecture.resolution) == (card.mean, card.cropping, 64)


@pytest.mark.parametrize("make", [libraries.resnet, libraries.timm_resnet])
def test_a_head_is_taken_off(tmp_path, make):
    libraries.save(make, tmp_path)
    assert_same_logits(
        vitrail.model.load(tmp_path, classes=0)(images()), vitrail.model.load(tmp_path).features(images())
    )


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}, crop_pct=0.8),
        lambda: transformers.DeiTImageProcessor(size=80, crop_size=64),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64),
        lambda: transformers.SiglipImageProcessor(size={"height": 64, "width": 64}),
    ],
    ids=["share", "squashed-then-cropped", "blue-first", "squashed"],
)
def test_our_pixels_are_the_processors(tmp_path, processor):
    theirs, processor = libraries.save(libraries.resnet, tmp_path), processor()
    processor.save_pretrained(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).resize((300, 200))
    picture.save(tmp_path / "picture.png")
    ours, pixels = vitrail.model.load(tmp_path), np.empty((1, 64, 64, 3), np.uint8)
    decode((tmp_path / "picture.png").read_bytes(), pixels[0], Crop(*ours.card.cropping))
    x, expected = normalised(ours.card, pixels), processor(picture, return_tensors="pt").pixel_values
    x_theirs = x.flip(1) if ours.card.architecture.blue_first else x
    assert (x_theirs - expected).abs().mean() < 0.04 * expected.std()
    torch.testing.assert_close(ours(x), theirs(x_theirs).logits)


def test_timms_crop_and_imagenet_names_come_with_weights_that_fit_our_vit(tmp_path):
    model = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", depth=1, embed_dim=12)
    timm.models.save_for_hf(model, str(tmp_path / "in"), safe_serialization=True)
    card = open_weights(str(tmp_path / "in")).card
    assert (card.architecture.family, card.cropping) == ("vit", ("center", 0.9, "bicubic"))
    assert card.class_names[0] == "tench, Tinca tinca"
    export(open_weights(str(tmp_path / "in")), str(tmp_path / "out"), "timm")
    assert open_weights(str(tmp_path / "out")).card == card


@pytest.mark.parametrize("kind", ["ViT", "DeiT"])
def test_the_pooler_that_automodel_makes_up_is_left_out(tmp_path, kind):
    config = getattr(transformers, f"{kind}Config")(**libraries.TOWER)
    libraries.save(lambda: getattr(transformers, f"{kind}ForImageClassification")(config), tmp_path)
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert_same_logits(vitrail.model.load(tmp_path)(images()), theirs(images()).last_hidden_state[:, 0])


@pytest.mark.parametrize("make", [libraries.dinov2, libraries.mae])
def test_shards_are_read(tmp_path, make):
    libraries.save(make, tmp_path / "whole")
    libraries.save(make, tmp_path / "split", max_shard_size="8KB")
    assert torch.equal(*(vitrail.model.load(tmp_path / name)(images()) for name in ("whole", "split")))
    min((tmp_path / "split").glob("model-*")).unlink()
    with pytest.raises(UserError, match=r"model-00001.* is missing"):
        open_weights(str(tmp_path / "split"))


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (libraries.dinov2, {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never run.*factory"),
        (libraries.dinov2, {"model_type": "of_next_year"}, "has no `of_next_year` model"),
        (libraries.dinov2, {"model_type": "bert", "architectures": ["BertModel"]}, "has no image backbone"),
        (libraries.dinov2, {"quantization_config": {"bits": 4}}, "quantised"),
        (libraries.dinov2, {"num_hidden_layers": 3}, "lacks tensors encoder.layer.2"),
        (
            libraries.dinov2,
            {"num_hidden_layers": 1, "out_features": None, "out_indices": None},
            "unexpected tensors encoder.layer.1",
        ),
        (libraries.dinov2, {"mlp_ratio": 2}, "wrong shape"),
        (libraries.timm_resnet, {"architecture": "resnet19"}, "no architecture resnet19. Did you mean"),
        (libraries.timm_resnet, {"model_args": {"checkpoint_path": "a.pth"}}, "`checkpoint_path` is not taken"),
        (libraries.timm_resnet, {"model_args": {}}, "not a whole timm/resnet10t"),
    ],
)
def test_what_cannot_be_read_is_refused_on_opening(tmp_path, make, changes, message):
    libraries.save(make, tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(UserError, match=message):
        open_weights(str(tmp_path))


def test_a_resolution_that_the_library_cannot_do_is_refused():
    with pytest.raises(UserError, match=r"timm/test_convnext fails on images \[2, 3, 8, 8\].* another `resolution`"):
        retarget(describe("timm/test_convnext", resolution=32), resolution=8, classes=None)


def test_a_new_timm_model_is_seeded_measured_and_cut_into_blocks():
    first, again, other = (
        vitrail.model.create("timm/resnet10t", args=libraries.RESNET, seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first.head.weight, again.head.weight) and not torch.equal(first.head.weight, other.head.weight)
    a = describe("timm/resnet18", resolution=64)
    depths = build(a).layer_depths()
    assert [depths[f"{name}.weight"] for name in ("conv1", "layer1.0.bn1", "layer4.1.conv2", "fc")] == [0, 1, 8, 9]
    found = training_cost(a)
    assert (found.parameters, found.macs / 1e9) == (11_689_512, pytest.approx(1.814 * (64 / 224) ** 2, rel=0.01))
    assert found.blocks == 8 and found.kept_bytes("fp32", checkpointing=True) < found.kept_bytes("fp32")
    card = new_card(first.architecture)
    assert (card.mean, card.cropping) == ((0.485, 0.456, 0.406), ("squash", None, "bilinear"))


def plain_timm(classes, resolution, altered=False):
    model = timm.create_model("resnet10t", num_classes=classes, **libraries.RESNET)
    model.act1 = torch.nn.Tanh() if altered else model.act1
    return model


def test_a_factory_may_return_a_plain_timm_model_which_timm_gets_back_unless_it_was_altered(tmp_path):
    for altered in (False, True):
        a = describe(None, classes=3, resolution=32, factory=f"{__name__}:plain_timm", args={"altered": altered})
        network = build(a).eval()
        save_weights(str(tmp_path / str(altered)), new_card(a), network.network.state_dict())
        if altered:
            with pytest.raises(UserError, match="timm would not give this network's logits"):
                export(open_weights(str(tmp_path / "True")), str(tmp_path / "refused"))
        else:
            export(open_weights(str(tmp_path / "False")), str(tmp_path / "out"))
            torch.testing.assert_close(in_its_library(tmp_path / "out")(images()), network(images()))
    assert (new_card(a).std, len(network.blocks)) == ((0.229, 0.224, 0.225), 4)
    assert not (tmp_path / "refused").exists()


def timm_vit(classes, resolution):
    return timm.create_model("test_vit", num_classes=classes, img_size=resolution, depth=1)


def test_timm_resizes_a_factorys_positions(tmp_path):
    a = describe(None, classes=3, resolution=32, factory=f"{__name__}:timm_vit")
    theirs = build(a).network.eval()
    save_weights(str(tmp_path), new_card(a), theirs.state_dict())
    theirs.set_input_size(64)
    with torch.inference_mode():
        torch.testing.assert_close(vitrail.model.load(tmp_path, resolution=64)(images(64)), theirs(images(64)))


@pytest.mark.parametrize(
    "kind", ["vit", "dinov2", *(pytest.param(kind, marks=pytest.mark.chaos) for kind in ("resnet", "timm_resnet"))]
)
def test_onnxruntime_gives_our_outputs(tmp_path, kind):
    if hasattr(libraries, kind) and kind != "resnet":
        libraries.save(getattr(libraries, kind), tmp_path)
    else:
        saved(tmp_path, miniature(kind), mean=(0.1, 0.2, 0.3))
    export(open_weights(str(tmp_path)), str(tmp_path / "out"), "onnx")
    assert storage.names(str(tmp_path / "out")) == ["model.onnx", "preprocess.py"]
    session, ours = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx"), vitrail.model.load(tmp_path)
    names = [output.name for output in session.get_outputs()]
    assert names == (["features"] if kind == "dinov2" else ["logits", "features"])
    for count in (1, 5):
        pixels = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
        expected = dict(zip(("features", "logits"), ours.outputs(normalised(ours.card, pixels)), strict=True))
        found = session.run(None, {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255})
        for name, values in zip(names, found, strict=True):
            assert_same_logits(expected[name], torch.from_numpy(values))
