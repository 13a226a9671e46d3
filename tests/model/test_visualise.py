import itertools
import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from vitrail.model import create
from vitrail.model.evaluation import visualise


def small(**settings):
    torch.manual_seed(0)
    network = create("ViT-Ti/4", classes=3, resolution=12, width=16, depth=2, heads=2, mlp=16, **settings).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return network


@pytest.mark.parametrize("pool", ["token", "mean"])
def test_position_similarity_is_the_cosine_between_patches(pool):
    network = small(pool=pool)
    patches = network.positions[0, pool == "token" :]
    expected = torch.cosine_similarity(patches[1 * 3 + 2], patches[2 * 3 + 0], 0)
    torch.testing.assert_close(visualise.position_similarity(network)[1, 2, 2, 0], expected)


def test_fixed_positions_are_most_like_their_neighbours():
    similarity = visualise.position_similarity(small(positions="sincos"))[0, 0]
    assert similarity[0, 0] > similarity[0, 1] > similarity[0, 2] > similarity[2, 2]


def test_filter_components_match_scikit_learn():
    network = small()
    expected = PCA(5).fit(network.embedding.weight.detach().flatten(1).numpy()).components_
    found = visualise.filter_components(network, 5).permute(0, 3, 1, 2).flatten(1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_even_attention_looks_as_far_as_the_mean_distance_between_patches():
    network = small()
    for block in network.blocks:
        torch.nn.init.zeros_(block.attention.qkv.weight)
    places = list(itertools.product((0, 4, 8), repeat=2))
    mean = np.mean([math.dist(a, b) for a in places for b in places])
    np.testing.assert_allclose(
        visualise.attention_distance(network, torch.randn(3, 3, 12, 12)), np.full((2, 2), mean), 1e-5
    )


@torch.no_grad()
def test_attention_distance_matches_torchs_own_attention_weights():
    network, images = small(), torch.randn(3, 3, 12, 12)
    places = torch.tensor(list(itertools.product((0.0, 4.0, 8.0), repeat=2)))
    z, expected = network.embed(images), []
    for block in network.blocks:
        oracle = torch.nn.MultiheadAttention(16, 2, batch_first=True)
        oracle.in_proj_weight, oracle.in_proj_bias = block.attention.qkv.weight, block.attention.qkv.bias
        weights = oracle(*[block.norm1(z)] * 3, average_attn_weights=False)[1][:, :, 1:, 1:]
        expected.append(((weights * torch.cdist(places, places)).sum(3) / weights.sum(3)).mean((0, 2)))
        z = block(z)
    torch.testing.assert_close(visualise.attention_distance(network, images), torch.stack(expected))


def test_patch_components_match_scikit_learn():
    patches = torch.randn(49, 16, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 17)
    ours, theirs = visualise.patch_components(patches), torch.tensor(PCA(3).fit_transform(patches.numpy()))
    for mine, its in zip(ours.T, theirs.T, strict=True):
        unclipped = (mine > 0) & (mine < 1)
        assert torch.corrcoef(torch.stack([mine, its])[:, unclipped])[0, 1].abs() > 0.9999
