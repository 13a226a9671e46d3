"""What a training stage does where its job says nothing, and the keys that it refuses as they would do nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.jobs.samples import TINY, digits_job, trial_of
from tests.model.miniatures import saved
from vitrail.errors import UserError
from vitrail.jobs.demo import prepare
from vitrail.jobs.driver.identity import identify
from vitrail.jobs.stages import defaults
from vitrail.jobs.stages.optimizer import OptimizerSettings
from vitrail.model.families import describe
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.pack.writer import write_shards


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights") / "vit"
    saved(folder, describe(resolution=12, classes=0, **TINY), resize="center", crop_share=0.9, interpolation="bicubic")
    return str(folder)


@pytest.fixture
def bare(digits, weights, tmp_path):
    """Return a job whose stage names only its weights, its data and its epochs, and any keys that are given."""

    def job(**keys):
        stage = {"kind": "finetune", "from": weights, "train": "train", "eval": ["test"], "epochs": 4} | keys
        return digits_job(digits, tmp_path) | {"stages": {"pre": stage}}

    return job


def test_finetune_takes_the_weights_preprocessing_and_a_recipe_for_little_data(bare):
    task = trial_of(bare()).task
    sampler, o = task.training.sampler, task.training.optimization
    view = sampler.spec.first_view
    assert (view.size, view.crop.interpolation, view.crop.area) == ((12, 12), "bicubic", (0.6, 1))
    assert (sampler.batch_size, task.steps, task.card.cropping) == (32, 175, ("center", 0.9, "bicubic"))
    assert (o.name, o.lr, o.weight_decay, o.layer_decay, o.schedule) == ("adamw", 4e-4, 0.05, 0.85, "cosine")


def test_a_default_and_the_same_value_spelled_out_are_one_identity(bare):
    def identity(**keys):
        trial = trial_of(bare(**keys))
        return identify(trial.settings, trial.task)

    optimizer = {"name": "adamw", "lr": 4e-4, "weight_decay": 0.05, "layer_decay": 0.85, "betas": [0.9, 0.999]}
    augment = {"crop_area": [0.6, 1], "interpolation": "bicubic"}
    assert identity() == identity(batch_size=32, resolution=12, optimizer=optimizer, augment=augment)
    assert identity() != identity(augment={"interpolation": "bilinear"}) != identity(augment={"crop_area": [0.05, 1]})


@pytest.mark.parametrize(
    ("samples", "finetune", "pretrain"),
    [(1, 2, 2), (20, 20, 20), (500, 32, 32), (15_999, 32, 32), (60_000, 128, 128), (1_281_167, 512, 4096)],
)
def test_the_batch_grows_with_the_data(samples, finetune, pretrain):
    assert (defaults.batch_size(samples, 512), defaults.batch_size(samples, 4096)) == (finetune, pretrain)


def test_going_on_from_weights_is_gentler_than_starting_anew(bare):
    assert trial_of(bare(kind="pretrain")).task.training.optimization.lr == 1e-4
    large = {mode: OptimizerSettings().resolved(mode, 86_000_000).lr for mode in ("new", "continue", "finetune")}
    assert large == {"new": 1e-3, "continue": 2.5e-5, "finetune": 1e-4}


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    from tests.jobs.executor import LocalRun

    job = digits_job(digits, tmp_path_factory.mktemp("trained"), steps=250, log_every=100)
    return LocalRun()(job)["stages"]["pre"]["weights"]


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "muon"])
def test_each_optimiser_fine_tunes_well_at_its_own_rate(bare, trained, local_run, name):
    job = bare(**{"from": trained}, epochs=1, optimizer={"name": name}, augment={"crop": "none", "flip": False})
    assert local_run(job)["stages"]["pre"]["metrics"]["test/top1"] > 0.8


def test_a_rate_for_sgd_is_not_given_to_adamw_unless_the_job_says_so():
    with pytest.raises(UserError, match=r"optimizer\.name: sgd"):
        OptimizerSettings(lr=0.01).resolved("finetune", 5_000_000)
    assert OptimizerSettings("adamw", 0.01).resolved("finetune", 5_000_000).lr == 0.01


def test_a_sigmoid_head_starts_at_the_classes_frequency_and_learns(digits, tmp_path, local_run):
    stage = local_run(digits_job(digits, tmp_path, loss="sigmoid", steps=200, log_every=100))["stages"]["pre"]
    assert open_weights(stage["weights"]).card.architecture.head_bias == -2.3 and stage["metrics"]["test/top1"] > 0.6


def test_multi_label_data_gets_the_sigmoid_loss(bare, tmp_path):
    rng = np.random.default_rng(0)
    samples = [(f"{i}", b"P6 2 2 255\n" + rng.bytes(12), "ppm", (i % 4, 4 + i % 4)) for i in range(16)]
    write_shards(samples, str(tmp_path / "tags"))
    job = bare(train="tags", eval=[])
    job["datasets"]["tags"] = str(tmp_path / "tags")
    card = trial_of(job).task.card
    assert (card.loss, card.architecture.head_bias) == ("sigmoid", -1.1)  # ln(1/4 : 3/4)


def test_a_network_that_learns_from_whole_images_is_scored_and_saved_for_them(bare, local_run):
    stage = local_run(bare(epochs=0.05, augment={"crop": "none"}))["stages"]["pre"]
    assert open_weights(stage["weights"]).card.cropping == ("squash", None, "bicubic")
    stated = trial_of(bare(augment={"crop": "none"}, eval_resize="center"))
    assert stated.task.card.cropping == ("center", 0.9, "bicubic")


def test_lambs_new_head_follows_the_seed(bare, local_run):
    job = bare(epochs=0.01, eval=[], optimizer={"name": "lamb", "lr": 0, "weight_decay": 0.1}, sweep={"seed": [0, 1]})
    trials = local_run(job)["stages"]["pre"]["trials"]
    first, second = (load_file(f"{trial['weights']}/model.safetensors")["head.weight"] for trial in trials)
    assert first.any() and not torch.equal(first, second)


def test_the_recorded_settings_have_the_values_that_were_worked_out(bare, local_run):
    folder = local_run(bare(epochs=0.01, eval=[]))["stages"]["pre"]["folder"]
    settings = json.loads(Path(folder, "trial.json").read_text())["settings"]
    assert (settings["batch_size"], settings["optimizer"]["lr"], settings["augment"]["crop_area"]) == (
        32,
        4e-4,
        [0.6, 1],
    )
    assert "momentum" not in settings["optimizer"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": {"momentum": 0.9}}, "adamw has no `momentum`. Leave it out, or set `name` to sgd or muon"),
        ({"optimizer": {"name": "lamb", "momentum": 0}}, "lamb has no `momentum`"),
        ({"optimizer": {"name": "sgd", "betas": [0.9, 0.999]}}, "sgd has no `betas`"),
        ({"optimizer": {"warmup_steps": 176}}, "ends at step 175"),
        ({"optimizer": {"schedule": "constant", "end_lr": 1e-5}}, "never falls to `end_lr`"),
        ({"optimizer": {"layer_decay": 0.7}, "freeze_backbone": True}, "layer_decay would do nothing"),
        ({"eval": [], "eval_every": 5}, "`eval_every` would do nothing"),
        ({"eval": [], "predictions": True}, "`predictions` would do nothing"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(bare, keys, message):
    with pytest.raises(UserError, match=message):
        trial_of(bare(**keys))


def test_the_demo_overwrites_no_file(tmp_path):
    (mine := tmp_path / "data/train/shard-000000.tar").parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match="does not hold the demo's digits"):
        prepare(tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine] and mine.read_text() == "mine"
