import dataclasses

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

import vitrail.model
from tests.model.miniatures import TRANSFORMER, assert_same_logits, images, miniature, randomised, saved
from vitrail.errors import UserError
from vitrail.model.families import describe
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights

SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 4, "img_size": 64}
NAMES = ("a", "b", "c", "d", "e")


def timm_folder(folder, name, config=None, **settings):
    network = randomised(timm.create_model(name, **{"num_classes": 5, **settings}))
    save_for_hf(network, str(folder), model_config=config, safe_serialization=True)
    return network


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vit_tiny_patch16_224", {"img_size": 64}),
        ("deit_small_patch16_224", {"img_size": 64, "depth": 1}),
        ("vit_base_patch16_224", {**SMALL, "global_pool": "avg", "class_token": False, "fc_norm": False}),
        ("vit_base_patch32_224", {**SMALL, "num_classes": 0, "act_layer": "gelu_tanh"}),
        ("vit_base_r50_s16_224", SMALL),
        ("vit_tiny_r_s16_p8_224", SMALL),
        ("resnetv2_50x1_bit", {}),
    ],
)
def test_logits_match_timms(tmp_path, name, settings):
    theirs = timm_folder(tmp_path, name, **settings)
    ours = vitrail.model.load(tmp_path)
    with torch.no_grad():
        assert_same_logits(ours(images(64)), theirs(images(64)))
    assert (ours.card.mean, ours.card.std) == (theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])


def test_gradients_match_timms(tmp_path):
    theirs = timm_folder(tmp_path, "vit_base_patch16_224", **SMALL)
    ours = vitrail.model.load(tmp_path)
    for network in (ours, theirs):
        network.train()(images(64)).square().sum().backward()
    for (name, parameter), twin in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, twin.grad, atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.parametrize("side", [32, 96])
def test_positions_are_resized_as_timm_does(tmp_path, side):
    theirs = timm_folder(tmp_path, "vit_base_patch16_224", **SMALL)
    theirs.set_input_size(side)
    assert_same_logits(vitrail.model.load(tmp_path, resolution=side)(images(side)), theirs(images(side)))


def test_class_names_are_read(tmp_path):
    labels = {"label_names": ["n0", "n1"], "label_descriptions": {"n0": "tench", "n1": "goldfish"}}
    timm_folder(tmp_path, "vit_base_patch16_224", labels, **SMALL, num_classes=2)
    assert open_weights(str(tmp_path)).card.class_names == ("tench", "goldfish")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vit_base_patch16_clip_224", {}),
        ("vit_base_patch16_224", {"init_values": 1e-5}),
        ("vit_base_patch16_224", {"act_layer": "relu"}),
        ("vit_base_patch16_224", {"global_pool": "avg", "fc_norm": False}),
    ],
)
def test_variants_that_our_networks_lack_go_into_timms_own(tmp_path, name, settings):
    theirs, ours = timm_folder(tmp_path, name, **SMALL | settings), vitrail.model.load(tmp_path)
    assert ours.card.architecture.family == "timm"
    assert_same_logits(ours(images(64)), theirs(images(64)))


@pytest.mark.parametrize(
    "architecture",
    [
        miniature("vit"),
        miniature("vit", width=44, mlp=60),
        miniature("resnet", stages=[3, 4, 6, 3], stem_width=32, resolution=64),
        describe("R26+ViT-Ti/32", classes=5, resolution=64, **TRANSFORMER),
    ],
    ids=lambda a: a.name,
)
def test_timm_loads_an_export_and_importing_it_changes_nothing(tmp_path, architecture):
    ours = saved(tmp_path / "ours", architecture, class_names=NAMES, mean=(0.1, 0.2, 0.3), loss="sigmoid")
    export(open_weights(str(tmp_path / "ours")), str(tmp_path / "out"), "timm")
    theirs, pixels = (
        timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).eval(),
        images(ours.architecture.resolution),
    )
    assert_same_logits(ours(pixels), theirs(pixels))
    assert timm.data.resolve_model_data_config(theirs)["crop_mode"] == "squash"
    back = vitrail.model.load(tmp_path / "out")
    assert back.card == open_weights(str(tmp_path / "ours")).card
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), atol=0, rtol=0)


def test_sincos_positions_are_exported_as_a_table(tmp_path):
    ours = saved(tmp_path / "ours", miniature("vit-mean-sincos"))
    export(open_weights(str(tmp_path / "ours")), str(tmp_path / "out"), "timm")
    assert_same_logits(ours(images()), timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).eval()(images()))
    assert torch.equal(ours(images()), vitrail.model.load(tmp_path / "out")(images()))


def test_epsilons_that_timm_lacks_are_exported_unless_they_change_the_logits(tmp_path):
    for name, epsilon in (("near", 1e-12), ("far", 0.1)):
        saved(tmp_path / name, dataclasses.replace(miniature("vit"), layer_norm_eps=epsilon))
    export(open_weights(str(tmp_path / "near")), str(tmp_path / "out"), "timm")
    theirs = timm.create_model(f"local-dir:{tmp_path}/out", pretrained=True).eval()
    assert_same_logits(vitrail.model.load(tmp_path / "near")(images()), theirs(images()))
    with pytest.raises(UserError, match=r"timm would not give this network's logits.*--format onnx"):
        export(open_weights(str(tmp_path / "far")), str(tmp_path / "out"), "timm")


@pytest.mark.parametrize("kind", ["resnet", "hybrid"])
def test_what_timm_cannot_hold_is_refused(tmp_path, kind):
    saved(tmp_path / "ours", miniature(kind))
    with pytest.raises(UserError, match="timm format cannot hold"):
        export(open_weights(str(tmp_path / "ours")), str(tmp_path / "out"), "timm")
    assert not (tmp_path / "out").exists()
