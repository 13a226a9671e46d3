"""`forward_features`: pooled features and patches, at any size, with the libraries' own models as the oracles."""

import dataclasses

import pytest
import timm
import torch
import transformers

from tests.model.miniatures import MINIATURES, images, miniature, random_network, randomised
from vitrail.errors import UserError
from vitrail.model.families import describe
from vitrail.model.families.backbone import PatchMask
from vitrail.model.families.networks import adapt_tensors, assemble, build
from vitrail.model.weights.store import open_weights

WIDE = torch.randn(3, 3, 16, 48, generator=torch.Generator().manual_seed(0))


def half_masked(patches, width):
    return PatchMask((torch.arange(patches) < patches // 2).expand(3, -1), torch.zeros(width))


@pytest.mark.parametrize("kind", MINIATURES)
def test_our_networks_at_their_own_size_and_at_others(kind):
    a = miniature(kind)
    network = random_network(a)
    torch.testing.assert_close(network.forward_features(images()).pooled, network.features(images()))
    smaller = dataclasses.replace(a, resolution=16)
    resized = assemble(smaller, adapt_tensors(network.state_dict().items(), a, smaller, False, "")).eval()
    torch.testing.assert_close(network.forward_features(images(16), patches=False).pooled, resized.features(images(16)))
    _, patches, (rows, columns) = network.forward_features(WIDE)
    assert columns == 3 * rows and patches.shape[:2] == (3, rows * columns)


def test_a_masked_patch_has_no_effect():
    network, mask = random_network(miniature("vit")), half_masked(64, 32)
    blanked = images().index_fill(2, torch.arange(16), 0)
    torch.testing.assert_close(*(network.forward_features(each, mask=mask).patches for each in (images(), blanked)))
    with pytest.raises(UserError, match="no patches to mask"):
        random_network(miniature("resnet")).forward_features(images(), mask=mask)


def test_timms_vit_with_registers_takes_any_size():
    arguments = {"embed_dim": 32, "depth": 1, "num_heads": 2, "patch_size": 8}
    ours = build(describe("timm/vit_small_patch14_reg4_dinov2", classes=0, resolution=32, args=arguments)).eval()
    theirs = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=32, dynamic_img_size=True, **arguments).eval()
    theirs.load_state_dict(randomised(ours.network).state_dict())
    pooled, patches, grid = ours.forward_features(WIDE)
    assert grid == (2, 6) and torch.equal(pooled, theirs(WIDE))
    assert torch.equal(patches, theirs.forward_features(WIDE)[:, 5:])
    blanked, mask = WIDE.index_fill(2, torch.arange(8), 0), half_masked(12, 32)
    assert torch.equal(*(ours.forward_features(each, mask=mask).patches for each in (WIDE, blanked)))
    assert torch.equal(ours(images()), theirs(images()))


def test_timms_maps_are_patches():
    for name, channels in {"resnet10t": 512, "swin_tiny_patch4_window7_224": 768}.items():
        _, patches, grid = build(describe(f"timm/{name}", resolution=64)).eval().forward_features(images(64))
        assert (patches.shape, grid) == ((3, 4, channels), (2, 2))


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters", "DINOv3ViT"])
def test_transformers_vits_are_masked_as_the_library_masks_them(tmp_path, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    theirs = randomised(getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)))
    theirs.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    weights = open_weights(str(tmp_path))
    ours, mask = assemble(weights.card.architecture, weights.tensors()).eval(), half_masked(12, 32)
    expected = theirs(WIDE, bool_masked_pos=mask.hidden)
    pooled, patches, grid = ours.forward_features(WIDE, mask=mask)
    torch.testing.assert_close((pooled, patches), (expected.pooler_output, expected.last_hidden_state[:, -12:]))
    assert grid == (2, 6) and ours.patch_size == 8
