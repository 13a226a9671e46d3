import json

import pytest
import torch
from torch import nn

import vitrail.model
from tests.model.miniatures import images
from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import describe
from vitrail.model.families.cost import cost
from vitrail.model.families.networks import layer_depths
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights


class Perceptron(nn.Module):
    def __init__(self, classes, resolution, width=8, flaw=None):
        super().__init__()
        self.flaw = flaw
        self.embedding = nn.Linear(3 * resolution**2, width)
        self.blocks = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.blocks[1].weight = self.blocks[0].weight
        self.head = nn.Linear(width, classes + (flaw == "classes"))
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)
        if flaw == "unused":
            self.spare = nn.Parameter(torch.zeros(1))

    def forward(self, images):
        x = self.embedding(images if self.flaw == "crash" else images.flatten(1)) * self.gain
        for block in self.blocks:
            x = block(x).tanh()
        if self.flaw == "twice":
            self.head(x)
        return {"logits": self.head(x)} if self.flaw == "dict" else self.head(x)


def headless(classes, resolution):
    return nn.Flatten()


def nothing(classes, resolution):
    return None


def anything(**settings):
    raise AssertionError("must not be called")


def own(name="Perceptron", **args):
    return describe(None, classes=5, resolution=8, factory=f"{__name__}:{name}", args=args)


def create(seed=0):
    return vitrail.model.create(classes=5, resolution=8, seed=seed, factory=own().factory, args={"width": 6})


def test_its_cost_is_measured():
    found = cost(own(width=6))
    assert found.parameters == 193 * 6 + 36 + 2 * 6 + 7 * 5
    assert found.macs == 192 * 6 + 2 * 36 + 6 * 5
    assert found.activation_bytes(4, checkpointing=False) >= 4 * 192


def test_the_seed_decides_its_weights_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    assert torch.equal(create(1).head.weight, create(1).head.weight)
    assert not torch.equal(create(1).head.weight, create(2).head.weight)
    assert torch.equal(state, torch.get_rng_state())
    assert list(layer_depths(create()).values()) == [0, 0, 1, 1, 2, 3, 3]


def test_it_is_saved_loaded_and_given_a_new_head(tmp_path):
    network = create()
    save_weights(str(tmp_path), Card(own(width=6)), network.state_dict())
    loaded = vitrail.model.load(tmp_path)
    assert torch.equal(loaded(images(8)), network(images(8)))
    assert loaded.blocks[0].weight is loaded.blocks[1].weight
    assert torch.equal(vitrail.model.load(tmp_path, classes=2)(images(8)), torch.zeros(3, 2))
    with pytest.raises(UserError, match=r"holds embedding.weight as \[6, 192\], but .* at 4 px has it as \[6, 48\]"):
        vitrail.model.load(tmp_path, resolution=4)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (describe(None, factory="no_such_package.nets:build"), "Cannot import the factory .* PYTHONPATH"),
        (own("missing"), "Cannot import the factory"),
        (own(depth=3), "must take the keywords classes, resolution, depth"),
        (own("anything"), "must have a parameter named `classes`"),
        (own("nothing"), "must return a torch.nn.Module, not NoneType"),
        (own("headless"), "needs a `head`"),
        (own(flaw="classes"), "has 6 outputs, but `classes` was 5"),
        (own(flaw="crash"), r"fails on images \[2, 3, 8, 8\]"),
        (own(flaw="dict"), "must return logits .* not dict"),
        (own(flaw="twice"), "must call its `head` once"),
        (own(flaw="unused"), "does not use its parameter spare"),
    ],
)
def test_a_break_of_the_protocol_is_named(architecture, message):
    with pytest.raises(UserError, match=message):
        cost(architecture)


def test_code_that_lies_beside_weights_is_not_imported(tmp_path):
    save_weights(str(tmp_path), Card(own(width=6)), create().state_dict())
    (tmp_path / "bundled_nets.py").write_text("raise AssertionError('must not be imported')")
    card = json.loads((tmp_path / "model.json").read_text())
    card["architecture"]["factory"] = "bundled_nets:build"
    (tmp_path / "model.json").write_text(json.dumps(card))
    with pytest.raises(UserError, match="Cannot import the factory bundled_nets:build"):
        vitrail.model.load(tmp_path)
