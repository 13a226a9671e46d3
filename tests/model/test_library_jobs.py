"""The libraries' models through jobs: one result on any number of workers, and every kind of stage."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.jobs import local
from tests.jobs.conftest import local_run  # noqa: F401
from tests.jobs.samples import curve, digits_job, finetune, task_of, trial_of
from tests.model import libraries
from tests.model.miniatures import images, miniature, random_network
from vitrail.errors import UserError
from vitrail.jobs.task import Paused
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution

NEW = {"model": {"name": "timm/resnet10t", "args": libraries.RESNET}, "resolution": 64}
SHORT = {"steps": 4, "batch_size": 14, "log_every": 1, "eval": [], "ema": 0.5, "dropout": 0.2, "stochastic_depth": 0.3}
SHORT["optimizer"] = {"name": "sgd", "lr": 0.05, "layer_decay": 0.8}


def run_all(world, tasks):
    for task in tasks:
        with pytest.raises(Paused):
            local.run(task, world, pause_after=2)
        local.run(task, world)


def test_one_worker_and_three_give_one_curve_through_a_pause(digits, tmp_path):
    jobs = {"new": digits_job(digits, tmp_path, **NEW, **SHORT)}
    jobs["few"] = digits_job(digits, tmp_path, **NEW, **SHORT | {"batch_size": 4})  # the third worker has no image
    for make in (libraries.dinov2, libraries.timm_resnet):
        libraries.save(make, tmp_path / make.__name__)
        stage = finetune(str(tmp_path / make.__name__), **SHORT, resolution=None)
        jobs[make.__name__] = jobs["new"] | {"stages": {"pre": stage}}
    alone = {name: task_of(job, tmp_path / "alone" / name) for name, job in jobs.items()}
    layouts = [
        ("new", Execution(parallel="fsdp", activation_checkpointing=True)),
        ("few", Execution()),
        ("dinov2", Execution(parallel="fsdp", activation_checkpointing=True, micro_batch_size=3)),
        ("dinov2", Execution(micro_batch_size=3)),
        ("timm_resnet", Execution(parallel="hsdp", micro_batch_size=3)),
    ]
    spread = [
        dataclasses.replace(alone[name], folder=str(tmp_path / str(i)), execution=how)
        for i, (name, how) in enumerate(layouts)
    ]
    with local.alone() as world:
        for task in alone.values():
            local.run(task, world)
    local.together(3, run_all, spread)
    for (name, _), task in zip(layouts, spread, strict=True):
        assert curve(task.folder) == pytest.approx(curve(alone[name].folder), abs=1e-4), name
        saved = (load_file(f"{each.folder}/weights/model.safetensors") for each in (task, alone[name]))
        torch.testing.assert_close(*saved, atol=2e-4, rtol=1e-3)

    def variances(folder):
        return load_file(f"{folder}/model.safetensors")["bn1.running_var"]

    assert torch.equal(variances(f"{alone['timm_resnet'].folder}/weights"), variances(tmp_path / "timm_resnet"))
    assert (variances(f"{alone['new'].folder}/weights") != 1).all()


def test_blocks_compile_with_their_keyed_randomness_and_recomputation(graphs):
    a = describe("timm/test_vit", classes=3, resolution=32, stochastic_depth=0.5, args={"depth": 4})
    world, found = Distributed(0, 1, 1, torch.device("cpu"), None, None), []
    for on in (False, True):
        replica = load_replica(a, initial_tensors(a, 0), Execution(compile=on, activation_checkpointing=on), world)
        noise = torch.linspace(0, 1, 3)[:, None].expand(3, replica.backbone.noise_draws)
        replica.backward(replica.forward(functools.partial(replica.backbone, images(), noise)).square().sum())
        found.append([parameter.grad for parameter in replica.network.parameters()])
    torch.testing.assert_close(*found)
    assert 0 < len(graphs) < 4


def test_every_kind_of_stage(digits, local_run, tmp_path):
    libraries.save(libraries.siglip, tmp_path / "siglip")
    job = digits_job(digits, tmp_path / "out")
    job["stages"] = {
        "few": {"kind": "fewshot", "from": str(tmp_path / "siglip"), "train": "train", "eval": ["test"], "shots": [5]},
        "probe": finetune(str(tmp_path / "siglip"), resolution=None, freeze_backbone=True),
        "tune": finetune("probe", resolution=16),
        "score": {"kind": "evaluate", "from": "tune", "eval": ["test"]},
    }
    stages = local_run(job)["stages"]
    assert stages["few"]["metrics"]["test/5shot"] > 0.2
    assert stages["score"]["metrics"] == stages["tune"]["metrics"]
    assert trial_of(job, "probe").task.card.architecture.resolution == 32
    assert all(stage["reused"] for stage in local_run(job)["stages"].values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch_size": 8}, "learns its statistics needs the whole batch in one pass"),
        ({"model": "timm/resnet18.a1_in1k"}, "use `from: hf://timm/resnet18.a1_in1k`"),
        ({"model": {"name": "timm/resnet18", "args": {"drop_path_rate": 0.1}}}, "give the stage .*`stochastic_depth`"),
        ({"model": {"name": "timm/resnet18", "depth": 2}}, "no setting `depth`"),
    ],
)
def test_what_cannot_be_done_exactly_is_refused_by_plan(digits, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trial_of(digits_job(digits, tmp_path, **NEW | settings))


class Noisy(nn.Module):
    def __init__(self, classes, resolution):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm2d(3), nn.AlphaDropout(0.5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.spare, self.head = nn.Parameter(torch.zeros(1)), nn.Linear(3, classes)

    def forward(self, images):
        return self.head(self.body(images))


def test_a_users_network_keeps_its_own_randomness_but_not_split_statistics(digits, tmp_path, caplog):
    model = {"factory": f"{__name__}:Noisy", "mean": [0.1, 0.2, 0.3]}
    assert trial_of(digits_job(digits, tmp_path, model=model)).task.card.mean == (0.1, 0.2, 0.3)
    for warning in ("body.1 draws random numbers", "does not use its parameters spare"):
        assert warning in caplog.text
    with pytest.raises(UserError, match="needs the whole batch"):
        trial_of(digits_job(digits, tmp_path, model=model, micro_batch_size=8))


@pytest.mark.parametrize("kind", ["vit", "vit-mean-sincos"])
def test_our_vit_gives_its_tokens_and_computes_only_chosen_patches(kind):
    network = random_network(miniature(kind))
    tokens, order = network.tokens(images()), torch.rand(3, 64).argsort(1)
    torch.testing.assert_close(tokens[:, 0] if kind == "vit" else tokens.mean(1), network.features(images()))
    torch.testing.assert_close(
        network.tokens(images(), keep=order)[:, -64:], tokens[:, -64:].take_along_dim(order[..., None], 1)
    )
    top, blanked = torch.arange(32).expand(3, -1), images().index_fill(2, torch.arange(16, 32), 0)
    assert torch.equal(network.features(images(), keep=top), network.features(blanked, keep=top))
