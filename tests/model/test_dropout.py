"""Dropout's masks are as good as independent draws, and depend on an image's keys alone."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.model.miniatures import images
from vitrail.model.families import FAMILIES, describe
from vitrail.model.families.architecture import Use
from vitrail.model.families.dropout import KEYS, dropout, keys_of
from vitrail.model.families.networks import build, initial_tensors
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution
from vitrail.pipeline import rng


def masks(rate, shape, step=1, slots=range(8), layers=1):
    """[images, layers, ...], of mean 0 and deviation 1, from keys as the loop draws them."""
    keys = keys_of(torch.from_numpy(rng.uniform(0, "depth", step, slots, layers * KEYS)).float())
    kept = dropout(torch.ones(len(slots) * layers, *shape), rate, keys.flatten(0, 1)) > 0
    return ((kept.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5).unflatten(0, (len(slots), layers))


def assert_like_noise(sums, terms):
    """Each is a sum of so many terms of mean 0 and deviation 1. If those are independent, it is nearly normal."""
    z = sums.flatten() / terms**0.5
    assert abs(z.mean()) < 4 / len(z) ** 0.5 and abs(z.std() - 1) < 4 / len(z) ** 0.5 and z.abs().max() < 6.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_independent_between_elements_layers_images_and_steps(rate):
    every = torch.stack([masks(rate, (197, 192), step, layers=4) for step in (1, 2, 3)])
    whole = every.flatten(0, 2)
    assert_like_noise(whole.sum((1, 2)), 197 * 192)
    for vectors in (whole.flatten(1), whole[0], whole[0].T):  # whole masks; one mask's tokens; its channels
        assert_like_noise(vectors.sum(1), vectors.shape[1])
        assert_like_noise((vectors @ vectors.T)[torch.ones(2 * [len(vectors)]).triu(1) > 0], vectors.shape[1])
    assert_like_noise(whole.sum(0)[:50], len(whole))  # no place is dropped more than another
    # The four corners of a rectangle, which a mask that is a row's bit XOR a column's would fail.
    corners = whole[:, :-1:2, ::2] * whole[:, 1::2, ::2] * whole[:, :-1:2, 1::2] * whole[:, 1::2, 1::2]
    assert_like_noise(corners.sum((1, 2)), 98 * 96)


def test_keys_that_differ_by_one_bit_give_unrelated_masks():
    keys = torch.cat([torch.eye(2, dtype=torch.int32) << bit for bit in range(30)] + [torch.zeros(1, 2).int()])
    vectors = dropout(torch.ones(len(keys), 64, 64), 0.5, keys).flatten(1) - 1
    assert_like_noise((vectors @ vectors.T)[torch.ones(2 * [len(keys)]).triu(1) > 0], 64 * 64)


def test_what_is_kept_is_scaled_up_and_so_is_its_gradient():
    x, keys = torch.randn(4, 5, 6, 7, requires_grad=True), keys_of(torch.rand(4, KEYS))[:, 0]
    for shared in (0, 2):
        scales = torch.autograd.grad((y := dropout(x, 0.75, keys, shared)).sum(), x)[0]
        assert set(scales.unique().tolist()) == {0, 4} and torch.equal(y, x * scales)
        assert torch.equal(scales, scales[..., :1, :1].expand_as(scales)) == bool(shared)


class Mixing(nn.Module):
    """Tokens come first, as torch's transformers have them, and one dropout layer serves both branches."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Linear(16, 16), nn.Linear(16, 16), nn.Dropout(0.3)

    def forward(self, z):
        z = z + self.drop(self.first(z).tanh())
        return z + self.drop(self.second(z)).tanh()


class Dropping(nn.Module):
    def __init__(self, classes, resolution, flaw=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.Dropout2d(0.2))
        self.blocks = nn.ModuleList([Mixing(), Mixing()])
        self.drop, self.head, self.flaw = nn.Dropout(0.1, inplace=True), nn.Linear(16, classes), flaw
        if flaw == "shared":
            self.blocks[1].drop = self.blocks[0].drop

    def forward(self, images):
        z = self.stem(images).flatten(2).permute(2, 0, 1)
        for block in [*self.blocks] * (1 + (self.flaw == "looped")):
            z = block(z.flatten(0, 1)).view_as(z) if self.flaw == "interleaved" else block(z)
        features = F.dropout(z.mean(0), 0.5 * (self.flaw == "functional"), self.training) * 1
        self.drop(features)
        return self.head(features)


def dropping(flaw=None):
    return describe(None, classes=5, resolution=32, factory=f"{__name__}:Dropping", args={"flaw": flaw})


def test_each_call_of_a_users_layer_has_a_mask_of_its_own(caplog):
    FAMILIES["custom"].check_use(dropping(), Use(True, False, True, False))
    assert not caplog.text
    network, seen = build(dropping()), []
    network.prepare()
    for layer in (network.network.stem[1], *(block.drop for block in network.blocks), network.network.drop):
        layer.register_forward_hook(lambda _, inputs, output: seen.append(output == 0))
    features, _ = network.train().outputs(images(count=64), torch.rand(64, network.noise_draws))
    channels, *tokens, _ = seen
    assert torch.equal(channels.any((2, 3)), channels.all((2, 3)))
    shares = [mask.float().mean().item() for mask in (channels, *tokens, features == 0)]
    assert shares == pytest.approx([0.2, 0.3, 0.3, 0.3, 0.3, 0.1], abs=0.06)
    assert len({mask.numpy().tobytes() for mask in tokens}) == 4
    assert network.eval().features(images()).all()


@pytest.mark.parametrize(
    ("flaw", "warning"),
    [
        ("shared", "blocks.0.drop draws random numbers by worker"),
        ("looped", "blocks.0.drop draws random numbers by worker"),
        ("functional", "its own `forward` draws random numbers by worker"),
        ("interleaved", "rows of several images in turn"),
    ],
)
def test_dropout_that_cannot_be_keyed_is_warned_of(caplog, flaw, warning):
    a = dataclasses.replace(dropping(flaw), name=flaw)
    FAMILIES["custom"].check_use(a, Use(True, False, True, False))
    assert warning in caplog.text


def test_a_users_dropout_compiles_whole_and_is_recomputed_alike(graphs):
    a, world, found = dropping(), Distributed(0, 1, 1, torch.device("cpu"), None, None), []
    for on in (False, True):
        replica = load_replica(a, initial_tensors(a, 0), Execution(compile=on, activation_checkpointing=on), world)
        for step in (1, 2):
            noise = torch.from_numpy(rng.uniform(0, "depth", step, range(3), replica.backbone.noise_draws)).float()
            replica.backward(replica.forward(functools.partial(replica.backbone, images(), noise)).square().sum())
        found.append([parameter.grad for parameter in replica.network.parameters()])
    torch.testing.assert_close(*found)
    assert len(graphs) == 1


@pytest.mark.chaos  # it builds C++
def test_the_compilers_own_kernels_make_the_same_masks():
    """The hash overflows int32 on purpose."""
    x, keys = torch.randn(3, 17, 35), keys_of(torch.rand(3, KEYS))[:, 0]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(dropout, fullgraph=True)(x, 0.3, keys), dropout(x, 0.3, keys))
