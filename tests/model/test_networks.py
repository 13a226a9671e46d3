import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vitrail.model
from tests.model.miniatures import MINIATURES, images, miniature, random_network
from vitrail.model.cost import inference_cost
from vitrail.model.families import describe, tensor_shapes
from vitrail.model.families.backbone import branch_scales
from vitrail.model.families.networks import assemble, build, initial_tensors
from vitrail.model.families.vit.network import sincos_positions


@pytest.mark.parametrize("name", ["ViT-H/14", "R152x2", "R50+ViT-B/16"])
def test_the_arithmetic_describes_the_real_network(name):
    architecture = describe(name, pre_logits=True)
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        network = build(architecture).requires_grad_(False)
        with sdpa_kernel(SDPBackend.MATH):
            network(torch.empty(1, 3, 224, 224))
    assert {name: tensor.shape for name, tensor in network.state_dict().items()} == tensor_shapes(architecture)
    assert counter.get_total_flops() == 2 * inference_cost(architecture).macs


@pytest.mark.parametrize("kind", MINIATURES)
def test_every_parameter_gets_a_gradient_even_when_its_branch_is_skipped(kind):
    network = random_network(miniature(kind, dropout=0.1, stochastic_depth=0.5)).train()
    with torch.autocast("cpu", torch.bfloat16):
        network(images(), torch.zeros(3, network.noise_draws)).sum().backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_stochastic_depth_follows_the_noise_of_each_image(kind):
    network = random_network(miniature(kind, stochastic_depth=0.5)).train()
    noise = torch.tensor([0.0, 0.9, 0.6])[:, None].expand(3, network.noise_draws)
    together = network(images(), noise)
    torch.testing.assert_close(together[1:], network(images()[1:], noise[1:]))
    assert not torch.allclose(together, network(images(), noise.flip(0)), atol=1e-2)
    torch.testing.assert_close(network.eval()(images(), noise), random_network(miniature(kind))(images()))


def test_stochastic_depth_rises_with_depth_and_keeps_the_mean():
    noise = ((torch.arange(1000) + 0.5) / 1000)[:, None].expand(-1, 3)
    scales = torch.cat(branch_scales(noise, 0.4, blocks=3, branches=1), 1)
    torch.testing.assert_close((scales == 0).float().mean(0), torch.tensor([0, 0.2, 0.4]))
    torch.testing.assert_close(scales.mean(0), torch.ones(3))


def test_dropout_acts_only_in_training():
    network = random_network(miniature("vit", dropout=0.3))
    assert torch.equal(network(images()), network(images()))
    assert not torch.equal(network.train()(images()), network(images()))


@pytest.mark.parametrize("kind", ["vit-pre-logits", "vit-mean-sincos", "resnet", "hybrid"])
def test_a_network_compiles_as_one_graph(kind):
    network = random_network(miniature(kind, stochastic_depth=0.1, dropout=0.1)).train()
    noise = torch.rand(3, network.noise_draws)
    torch.compiler.reset()
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(images(), noise), network(images(), noise))


def test_sincos_positions_follow_the_formula():
    table = sincos_positions(miniature("vit-mean-sincos"))
    row, column, frequencies = 2, 5, [10_000 ** (-i / 7) for i in range(8)]
    expected = [wave(at * f) for at in (column, row) for wave in (math.sin, math.cos) for f in frequencies]
    torch.testing.assert_close(table[8 * row + column], torch.tensor(expected))


def test_initial_tensors_have_the_authors_distributions():
    architecture = describe("R26+ViT-Ti/16", depth=1, pre_logits=True, head_bias=-10)
    tensors = dict(initial_tensors(architecture, 0))
    deviations = {
        "positions": 0.02,
        "blocks.0.attention.qkv.weight": math.sqrt(2 / (192 + 192)),
        "blocks.0.mlp.out.weight": math.sqrt(2 / (768 + 192)),
        "embedding.weight": 1024**-0.5,
        "pre_logits.weight": 192**-0.5,
        "stem.units.0.conv2.weight": (9 * 64) ** -0.5,
    }
    assert {name: tensors[name].std().item() for name in deviations} == pytest.approx(deviations, rel=0.02)
    constants = {"class_token": 0, "head.weight": 0, "head.bias": -10, "norm.weight": 1, "stem.units.0.norm3.weight": 0}
    assert {name: tensors[name].unique().item() for name in constants} == constants


def test_a_tensor_depends_only_on_the_seed_and_its_name():
    first, deeper = dict(initial_tensors(miniature("vit"), 1)), dict(initial_tensors(miniature("vit", depth=3), 1))
    assert all(torch.equal(tensor, deeper[name]) for name, tensor in first.items())
    assert not torch.equal(first["positions"], dict(initial_tensors(miniature("vit"), 2))["positions"])
    assert not torch.equal(first["blocks.0.mlp.out.weight"], first["blocks.1.mlp.out.weight"])


@pytest.mark.parametrize("kind", MINIATURES)
def test_a_new_network_learns_a_batch(kind):
    architecture = miniature(kind)
    network = assemble(architecture, initial_tensors(architecture, 0))
    optimizer, losses = torch.optim.Adam(network.parameters(), 5e-3), []
    for _ in range(25):
        losses.append(torch.nn.functional.cross_entropy(network(images(count=5)), torch.arange(5)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[0].item() == pytest.approx(math.log(5))
    assert losses[-1] < 0.7 * losses[0]


def test_layer_depths_run_from_stem_to_head():
    depths = random_network(miniature("hybrid", pre_logits=True)).layer_depths()
    expected = {"positions": 0, "stem.norm.bias": 0, "embedding.bias": 0, "blocks.0.norm1.bias": 1}
    expected |= {"blocks.1.mlp.out.weight": 2, "norm.bias": 3, "pre_logits.bias": 3, "head.weight": 3}
    assert {name: depths[name] for name in expected} == expected


def test_create_makes_a_network_for_one_resolution():
    network = vitrail.model.create("ViT-Ti/4", classes=7, resolution=28, depth=1)
    assert network(images(28)).shape == (3, 7)
    with pytest.raises(ValueError, match=r"takes images \[n, 3, 28, 28\]"):
        network(images(32))
