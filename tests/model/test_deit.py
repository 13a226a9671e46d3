"""What later recipes add to the ViT, against timm's where it has the same."""

import dataclasses

import pytest
import timm.loss
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.model.miniatures import assert_same_logits, images, miniature, random_network, saved, training_cost
from vitrail.errors import UserError
from vitrail.model import create, load
from vitrail.model.cost import inference_cost
from vitrail.model.families import describe, sizes, tensor_shapes
from vitrail.model.families.backbone import branch_scales
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights

DEIT3 = {"layer_scale": 1e-4, "class_position": False}
TIMM_NAMES = {"class_token": "cls_token", "positions": "pos_embed", "embedding": "patch_embed.proj"}
TIMM_NAMES |= {"attention.qkv": "attn.qkv", "attention.out": "attn.proj", "mlp.hidden": "mlp.fc1"}
TIMM_NAMES |= {"mlp.out": "mlp.fc2", "scale1": "ls1.gamma", "scale2": "ls2.gamma"}


def as_timms(network):
    theirs = timm.create_model(
        "deit3_small_patch16_224", img_size=32, patch_size=4, embed_dim=32, depth=2, num_heads=4, mlp_ratio=1.5,
        num_classes=5,
    )  # fmt: skip
    tensors = network.state_dict()
    for ours, other in TIMM_NAMES.items():
        tensors = {name.replace(ours, other): tensor for name, tensor in tensors.items()}
    theirs.load_state_dict(tensors)
    return theirs.eval()


def test_layer_scale_and_no_class_position_make_timms_deit_iii():
    a = miniature("vit", **DEIT3)
    network = random_network(a)
    assert_same_logits(network(images()), as_timms(network)(images()))
    assert sizes(describe("ViT-S/16", **DEIT3)).parameters == 22_059_496
    new = dict(initial_tensors(a, 0))
    assert [(name, tensor.shape) for name, tensor in new.items()] == list(tensor_shapes(a).items())
    assert all((new[f"blocks.{i}.scale{j}"] == 1e-4).all() for i in (0, 1) for j in (1, 2))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_it_is_exported_as_a_plain_vit_and_resized(tmp_path, library):
    network = saved(tmp_path / "ours", miniature("vit", **DEIT3))
    export(open_weights(str(tmp_path / "ours")), str(tmp_path / "theirs"), library)
    assert_same_logits(load(tmp_path / "theirs")(images()), network(images()))
    assert_same_logits(*(load(tmp_path / each, resolution=48)(images(48)) for each in ("ours", "theirs")))


def test_uniform_stochastic_depth_is_the_same_in_every_block():
    noise = torch.rand(20_000, 8, generator=torch.Generator().manual_seed(0))
    scales = torch.stack(branch_scales(noise, 0.4, 4, 2, uniform=True))
    assert (scales == 0).float().mean((1, 2)).tolist() == pytest.approx([0.4] * 4, abs=0.01)
    a, draws = miniature("vit", stochastic_depth=0.4), torch.tensor([[0.1, 0.1, 0.9, 0.9]] * 3)  # low in block 0
    for uniform in (False, True):
        network = random_network(dataclasses.replace(a, uniform_stochastic_depth=uniform)).train()
        assert torch.equal(network(images(), draws), network(images(), draws.clamp(min=0.9))) != uniform


@pytest.mark.parametrize("kind", ["vit", "vit-mean-sincos"])
def test_a_dropped_patch_has_no_effect_and_no_cost(kind):
    a = miniature(kind, patch_dropout=0.75, stochastic_depth=0.1)
    network, pictures = random_network(a).train(), images().requires_grad_()
    noise = torch.rand(3, network.noise_draws, generator=torch.Generator().manual_seed(0))
    noise[:, :4] = 1  # no branch is skipped
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = network(pictures, noise)
    assert counter.get_total_flops() == 2 * 3 * training_cost(a).macs < 0.3 * 2 * 3 * inference_cost(a).macs
    logits.sum().backward()
    seen = F.max_pool2d(pictures.grad.abs().sum(1), 4).flatten(1) > 0
    assert torch.equal(seen, noise[:, 4:] <= noise[:, 4:].kthvalue(16, keepdim=True).values)
    torch.testing.assert_close(network(pictures[1:], noise[1:]), logits[1:])
    assert torch.equal(network.eval()(images()), random_network(miniature(kind))(images()))


def test_kept_patches_keep_their_positions():
    network = random_network(miniature("vit"))
    order = torch.rand(3, 64, generator=torch.Generator().manual_seed(0)).argsort(1)
    torch.testing.assert_close(network.features(images(), keep=order), network.features(images()))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("R50x1", {"patch_dropout": 0.5}, "`patch_dropout` is for plain ViTs and hybrids, and R50x1"),
        ("timm/resnet18", {"patch_dropout": 0.5}, "`patch_dropout` is for plain ViTs"),
        ("ViT-B/32", {"patch_dropout": 0.99}, "leaves none of its 49 patches"),
        ("R50x1", {"layer_scale": 0.1}, "no setting `layer_scale`"),
        ("ViT-B/16", {"class_position": False, "pool": "mean"}, "is for a class token"),
    ],
)
def test_what_a_network_cannot_do_is_refused(name, settings, message):
    with pytest.raises(UserError, match=message):
        create(name, **settings)


def test_the_sigmoid_loss_of_deit_iii():
    logits, mixed = images().flatten(1)[:, :4], torch.tensor([[0.9, 0.1, 0, 0], [0, 1, 0, 0], [0, 0, 0.5, 0.5]])
    theirs = timm.loss.BinaryCrossEntropy(smoothing=0, target_threshold=0.0)(logits, mixed)
    ours = ClassificationLoss("sigmoid", mean_over_classes=True, whole_mixed_labels=True).losses(logits, mixed)
    assert ours.mean().item() == pytest.approx(theirs.item())
