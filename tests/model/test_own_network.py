import functools
import json
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import vitrail.model
from tests.jobs.conftest import local_run  # noqa: F401
from tests.model.miniatures import images, training_cost
from tests.pins import write_data
from vitrail.errors import UserError
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.submission import send
from vitrail.model.families import describe, sizes
from vitrail.model.families.networks import build, initial_tensors
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution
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
    found = training_cost(own(width=6))
    assert found.parameters == 193 * 6 + 36 + 2 * 6 + 7 * 5
    assert found.macs == 192 * 6 + 2 * 36 + 6 * 5
    assert found.kept_bytes("bf16") >= 2 * 192


class Unusual(nn.Module):
    """Tensors with no storage, a recomputation of its own, and a kernel that is worked out at every pass."""

    def __init__(self, classes, resolution):
        super().__init__()
        self.big, self.head = nn.Parameter(torch.ones(100_000, 3)), nn.Linear(3, classes)

    def forward(self, images):
        colours = torch.vmap(lambda image: image.mean((1, 2)))(images) * self.big.exp().mean(0)
        mixed = torch.sparse.mm(torch.eye(3).to_sparse(), colours.T).T
        return self.head(torch.utils.checkpoint.checkpoint(torch.tanh, mixed, use_reentrant=False))


def test_what_is_made_from_weights_alone_is_not_counted_for_each_image():
    found = training_cost(describe(None, classes=5, resolution=8, factory=f"{__name__}:Unusual"))
    assert 0 < found.kept_bytes("bf16") < 1000 and sum(each.kernels.bf16 for each in found.segments) >= 4 * 300_000


def test_the_seed_decides_its_weights_and_leaves_torchs_generator_alone():
    state = torch.get_rng_state()
    assert torch.equal(create(1).head.weight, create(1).head.weight)
    assert not torch.equal(create(1).head.weight, create(2).head.weight)
    assert torch.equal(state, torch.get_rng_state())
    assert list(build(own(width=6)).layer_depths().values()) == [0, 0, 1, 1, 2, 3, 3]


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
    ],
)
def test_a_break_of_the_protocol_is_named(architecture, message):
    with pytest.raises(UserError, match=message):
        sizes(architecture)


def test_code_that_lies_beside_weights_is_not_imported(tmp_path):
    save_weights(str(tmp_path), Card(own(width=6)), create().state_dict())
    (tmp_path / "bundled_nets.py").write_text("raise AssertionError('must not be imported')")
    card = json.loads((tmp_path / "model.json").read_text())
    card["architecture"]["factory"] = "bundled_nets:build"
    del card["checksum"]
    (tmp_path / "model.json").write_text(json.dumps(card))
    with pytest.raises(UserError, match="Cannot import the factory bundled_nets:build"):
        vitrail.model.load(tmp_path)


class Wrapper(nn.Module):
    """Its blocks are another module's, and have names."""

    def __init__(self, classes, resolution):
        super().__init__()
        blocks = nn.Sequential(OrderedDict(first=nn.Conv2d(4, 4, 1), second=nn.BatchNorm2d(4)))
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), blocks, nn.Conv2d(4, 4, 8), nn.Flatten())
        self.blocks, self.head = blocks, nn.Linear(4, classes)

    def forward(self, images):
        return self.head(self.body(images))


def test_layer_depths_come_from_the_modules():
    assert list(build(own("Wrapper")).layer_depths().values()) == [0, 0, 1, 1, 2, 2, 3, 3, 3, 3]


def test_a_frozen_backbone_keeps_its_statistics():
    world = Distributed(0, 1, 1, torch.device("cpu"), None, None)
    replica = load_replica(own("Wrapper"), initial_tensors(own("Wrapper"), 0), Execution(), world, trainable="head")
    before = replica.whole_tensors()
    replica.module.eval()
    replica.forward(functools.partial(replica.backbone, images(8)))
    torch.testing.assert_close(replica.whole_tensors(), before, atol=0, rtol=0)


NETWORK = """
from torch import nn
from own_layers import activation

class Net(nn.Module):
    def __init__(self, classes, resolution):
        super().__init__()
        self.head = nn.Linear(3, classes)

    def forward(self, images):
        return self.head(activation(images).mean((2, 3)))
"""


@pytest.fixture
def beside_the_job(tmp_path, monkeypatch):
    """Runs stages from a job file that has its network's code beside it, each time as a new process would find it."""
    (tmp_path / "own_nets.py").write_text(NETWORK)
    (tmp_path / "own_layers.py").write_text("def activation(x): return x.relu()")
    data, path = write_data(tmp_path / "data"), sys.path[:]

    def job(**stages):
        monkeypatch.setattr(sys, "path", path[:])
        for name in ("own_nets", "own_layers"):
            sys.modules.pop(name, None)
        (tmp_path / "job.yaml").write_text(json.dumps({"name": "own", "datasets": {"all": data}, "stages": stages}))
        return tmp_path / "job.yaml"

    return job


TRAIN = {"kind": "pretrain", "model": {"factory": "own_nets:Net"}, "train": "all", "resolution": 8, "steps": 1}
TRAIN |= {"batch_size": 2}


def test_edited_code_is_trained_again_unless_the_trial_has_no_record_of_it(local_run, beside_the_job, tmp_path):  # noqa: F811
    def reused_with(code):
        (tmp_path / "own_layers.py").write_text(code)
        return local_run(beside_the_job(first=TRAIN))["stages"]["first"]["reused"]

    assert not reused_with("def activation(x): return x.relu()")
    assert reused_with("def activation(x):\n    return x.relu()  # a comment")
    assert not reused_with("def activation(x): return x.sigmoid()")
    for file in tmp_path.glob("runs/own/stages/first/*/trial.json"):
        file.write_text(json.dumps({key: v for key, v in json.loads(file.read_text()).items() if key != "code"}))
    assert reused_with("def activation(x): return x")


def test_stored_weights_find_their_factory_beside_the_job(local_run, beside_the_job):  # noqa: F811
    weights = local_run(beside_the_job(first=TRAIN))["stages"]["first"]["weights"]
    job = beside_the_job(score={"kind": "evaluate", "from": weights, "eval": ["all"]})
    assert send._stored_factories(load_job(job)) == ["own_nets:Net"]
    summary = local_run(job)
    assert summary["stages"]["score"]["metrics"]["all/count"] == 200
