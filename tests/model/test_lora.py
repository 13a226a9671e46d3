"""LoRA against peft, and peft's own folders as weights."""

import copy

import peft
import pytest
import timm
import torch
import transformers
from torch import nn

import vitrail.model
from tests.model.miniatures import assert_same_logits, images, randomised
from vitrail.model.training import lora
from vitrail.model.training.tuning import Lora


def vit():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_labels=5)
    return randomised(transformers.ViTForImageClassification(config))


def timm_vit():
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 4, "img_size": 32, "patch_size": 8, "num_classes": 5}
    network = randomised(timm.create_model("vit_tiny_patch16_224", **sizes))
    return network, network.blocks


def timm_convnext():
    network = randomised(timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=5))
    return network, network.stages


@pytest.mark.parametrize("make", [timm_vit, timm_convnext])
def test_the_forward_pass_the_gradients_and_the_merged_weights_are_pefts(make):
    ours, blocks = make()
    settings, layers = Lora(rank=4, alpha=6), lora.layers_in(blocks)
    by_name = {name: module for name, module in ours.named_modules() if module in layers}
    theirs = peft.get_peft_model(copy.deepcopy(ours), peft.LoraConfig(r=4, lora_alpha=6, target_modules=list(by_name)))
    torch.manual_seed(0)
    twins = {name: theirs.base_model.model.get_submodule(name) for name in by_name}
    for name, layer in by_name.items():
        lora.attach(layer, settings)
        nn.init.normal_(twins[name].lora_B.default.weight, std=0.1)
        layer.lora_down_weight.data.copy_(twins[name].lora_A.default.weight.flatten(1))
        layer.lora_up_weight.data.copy_(twins[name].lora_B.default.weight.flatten(1))

    logits, expected = ours(images()), theirs(images())
    assert_same_logits(logits, expected, 1e-5)
    logits.square().mean().backward()
    expected.square().mean().backward()
    for name, layer in by_name.items():
        gradient = twins[name].lora_A.default.weight.grad.flatten(1)
        torch.testing.assert_close(layer.lora_down_weight.grad, gradient, atol=1e-5, rtol=0)
    merged = lora.merged(dict(ours.state_dict()), settings)
    torch.testing.assert_close(merged, dict(theirs.merge_and_unload().state_dict()), atol=1e-5, rtol=0)


def test_a_peft_folder_gives_pefts_logits(tmp_path):
    vit().save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "base")
    base = transformers.ViTForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    before = base(images()).logits
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(images()).logits
    assert (expected - before).abs().max() > 1e-3
    assert_same_logits(vitrail.model.load(str(tmp_path / "adapter"))(images()), expected, 1e-5)
