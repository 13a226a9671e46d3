"""Features that are computed once give what computing them each time gives."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.jobs import local
from tests.jobs.executor import LocalRun
from tests.jobs.samples import TINY, curve, digits_job, finetune, task_of
from vitrail.errors import UserError
from vitrail.jobs.output import scores
from vitrail.jobs.task import Paused
from vitrail.jobs.worker import feature_store, features
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.training.settings import Execution
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.ranges import fetch
from vitrail.pipeline.pack.writer import write_shards

TRAIN, TEST = 45, 21  # the eighth of each does not decode
HEAD = {"freeze_backbone": True, "steps": 9, "batch_size": 14, "log_every": 1, "optimizer": {"lr": 0.1}}


@pytest.fixture(scope="module")
def data(digits, tmp_path_factory):
    """train/, test/ and the weights of a tiny ViT."""
    folder = tmp_path_factory.mktemp("features")
    job = digits_job(digits, folder / "pre", steps=3, eval=[], model=TINY | {"depth": 1}, resolution=8)
    shutil.copytree(LocalRun()(job)["stages"]["pre"]["weights"], folder / "vit")
    whole: Dataset = task_of(job, folder).training.sampler.datasets[0]
    for name, ids in {"train": range(TRAIN), "test": range(100, 100 + TEST)}.items():
        images = {place: bytes(image) for place, image in fetch(whole.index, list(ids))} | {
            7: f"no image of {name}".encode()
        }
        write_shards([(str(i), images[i], "png", id % 3) for i, id in enumerate(ids)], str(folder / name))
    return folder


def job_of(data, output, **stages):
    return digits_job(data, output) | {"stages": stages}


def head(data, source="vit", **settings):
    return finetune(str(data / source), **HEAD | settings)


def task(data, folder, stage, kept=None, **execution):
    made = task_of(job_of(data, folder, pre=stage), folder)
    how = dataclasses.replace(made.execution, **execution)
    return dataclasses.replace(made, execution=how, features_folder=kept and str(kept))


def perform(world, task, pause=None):
    """What it said, and how many images all workers read through their streams. `pause` is an activity and a step."""
    said, counts, state = [], [], {"pause": False, "batches": 0}

    class Reporter(local.Reporter):
        def report(self, progress):
            state["pause"] |= (progress.activity, progress.step) == pause

        def say(self, level, message):
            said.append(message)

        def pause_wanted(self):
            assert state["batches"], "the heartbeat hears of every batch"
            state["batches"] = 0
            return state["pause"]

    def counting(*arguments):
        for batch in read(*arguments):
            counts.append(int((batch.ids >= 0).sum()))
            yield batch

    context = WorkerContext(world, counting, Reporter(), 0, lambda: state.update(batches=1))
    if pause:
        with pytest.raises(Paused):
            run_task(task, context)
    else:
        run_task(task, context)
    return "\n".join(said), world.all_reduce([sum(counts)])[0]


def alone(task):
    with local.alone() as world:
        return perform(world, task)


def assert_same(task, expected):
    assert scores.stored(task)[0] == pytest.approx(scores.stored(expected)[0], abs=1e-4)
    assert scores.stored(expected)[0]
    if task.training:
        assert curve(task.folder) == pytest.approx(curve(expected.folder), abs=1e-4)
        saved = (load_file(f"{each.folder}/weights/model.safetensors") for each in (task, expected))
        torch.testing.assert_close(*saved, atol=1e-4, rtol=1e-3)


def through_pauses(world, tasks):
    counts = []
    for each in tasks:
        pauses = ("computing features of train", 1), ("training", 3), None
        counts.append([perform(world, each, pause)[1] for pause in pauses])
    return counts


def test_one_worker_and_three_give_the_uncached_result_through_pauses(data, tmp_path):
    from tests.model import libraries  # here, or each worker would import transformers

    probes = {"near": {"kind": "knn", "train": "train", "eval": ["test"], "k": 3}}
    stages = {"vit": head(data, ema=0.5, eval_every=4, probes=probes), "few": head(data, batch_size=4, steps=12)}
    for make in (libraries.dinov2, libraries.timm_resnet):
        libraries.save(make, data / make.__name__)
        stages[make.__name__] = head(data, make.__name__, resolution=None)
    expected = {name: task(data, tmp_path / name, stage) for name, stage in stages.items()}
    layouts = {
        1: [("vit", "ddp"), ("dinov2", "ddp")],
        3: [("vit", "fsdp"), ("few", "ddp"), ("timm_resnet", "fsdp"), ("timm_resnet", "ddp")],  # few: an empty slice
    }
    with local.alone() as world:
        for each in expected.values():
            local.run(each, world)
    for workers, chosen in layouts.items():
        tasks = []
        for name, parallel in chosen:
            folder, how = tmp_path / f"{name}-{workers}-{parallel}", Execution(parallel=parallel, micro_batch_size=4)
            kept = str(folder / "features")
            tasks.append(dataclasses.replace(expected[name], folder=str(folder), execution=how, features_folder=kept))
        if workers == 1:
            with local.alone() as world:
                counts = through_pauses(world, tasks)
        else:
            counts = local.together(workers, through_pauses, tasks)
        for (name, _), each, count in zip(chosen, tasks, counts, strict=True):
            assert_same(each, expected[name])
            # Each start tries the bad sample again, and a pause drops the batch that was fetched ahead.
            assert TRAIN + TEST <= sum(count) <= TRAIN + TEST + 5 + 4 * workers, (name, count)
            assert Path(each.folder, "batch.png").exists()
    pictures = (Path(tmp_path, name, "batch.png").read_bytes() for name in ("vit", "vit-1-ddp"))
    assert len(set(pictures)) == 1


def test_trials_and_stages_of_a_job_share_one_pass(data, tmp_path, local_run, monkeypatch):
    scored = {"from": str(data / "vit"), "train": "train", "eval": ["test"]}
    stages = {
        "few": scored | {"kind": "fewshot", "shots": [2], "repeats": 1},
        "near": scored | {"kind": "knn", "sweep": {"k": [1, 3]}},
        "head": head(data, sweep={"optimizer.lr": [0.1, 0.2]}, select="test/top1"),
        "again": head(data, steps=2, train={"train": 1, "test": 3}, eval=["train"]),
    }
    images, infer = [], features.infer
    monkeypatch.setattr(features, "infer", lambda *given: images.append(len(given[1])) or infer(*given))
    kept = local_run(job_of(data, tmp_path / "kept", **stages))["stages"]
    # The stages that train drop the layer before the head, so they have features of their own.
    assert sum(images) <= 2 * (TRAIN + TEST) + 6 * 4
    monkeypatch.setenv("VITRAIL_FEATURES_GB", "0")
    plain = local_run(job_of(data, tmp_path / "plain", **stages))["stages"]
    assert sum(images) > 4 * (TRAIN + TEST) and not (tmp_path / "plain/features").exists()
    for name in stages:
        for ours, theirs in zip(*(each[name].get("trials", [each[name]]) for each in (kept, plain)), strict=True):
            assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-4) and ours["metrics"]
    assert curve(kept["again"]["folder"]) == pytest.approx(curve(plain["again"]["folder"]), abs=1e-5)


def test_bad_samples_are_named_and_held_to_the_budget(data, tmp_path):
    said, _ = alone(task(data, tmp_path / "1", head(data), tmp_path / "kept"))
    assert said.count("Bad sample, given no weight") == 2 and "sample 7" in said
    errors = []
    for name, kept in {"2": tmp_path / "kept", "3": None}.items():
        with pytest.raises(UserError, match="max_bad_samples allows 0") as caught:
            alone(task(data, tmp_path / name, head(data, max_bad_samples=0), kept))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_damaged_part_or_another_networks_is_computed_again_aloud(data, tmp_path):
    first, second, third, fourth = (task(data, tmp_path / name, head(data), tmp_path / "kept") for name in "1234")
    alone(first)
    small, large = sorted((tmp_path / "kept").iterdir(), key=lambda file: file.stat().st_size)
    large.write_bytes(large.read_bytes()[:-1] + b"?")
    said, count = alone(second)
    assert f"{large} is damaged or gone" in said and count == TRAIN + 1
    part = feature_store.read(str(small), key := small.name[:32])
    small.unlink()
    feature_store.write(str(small.parent), key, feature_store.FeatureChunk(part.ids, -part.features, -part.specimen))
    said, count = alone(third)
    assert "a network that gives other features" in said and count == TEST + 1
    said, count = alone(fourth)
    assert "computed again" not in said and "Reusing the features of 44 images of train" in said and count == 2
    for each in (second, third, fourth):
        assert_same(each, first)


def test_whatever_changes_features_changes_their_key(data, tmp_path, monkeypatch):
    usual = task(data, tmp_path, head(data))
    train, test = usual.datasets

    def key(task=usual, dataset=train, crop=Crop("none"), device="cpu", **changes):  # noqa: B008
        return feature_store.key_of(dataclasses.replace(task, **changes), dataset, crop, device)

    keys = [key(), key(dataset=test), key(device="cuda"), key(execution=Execution(precision="bf16"))]
    keys += [key(crop=crop) for crop in (Crop("center"), Crop("squash", 0.9), Crop("none", None, "bicubic"))]
    keys += [key(task(data, tmp_path, head(data, **change))) for change in ({"resolution": 12}, {"pool": "mean"})]
    keys += [key(card=dataclasses.replace(usual.card, **{name: (0.1, 0.5, 0.5)})) for name in ("mean", "std")]
    keys += [key(source=dataclasses.replace(usual.source, digest="other"))]
    assert key(crop=Crop("squash"), seed=1, execution=Execution(parallel="fsdp")) == keys[0]
    monkeypatch.setattr(feature_store, "_code", lambda: ["other"])
    assert len({*keys, key()}) == len(keys) + 1


@pytest.mark.parametrize(
    ("gigabytes", "settings", "words"),
    [
        ("1e-6", {}, "VITRAIL_FEATURES_GB (1e-06) leaves"),
        ("", {"augment": {"crop": "none", "flip": True}}, "`augment` is random"),
        ("", {"augment": {"flip": False}}, "`augment` is random"),
        ("", {"dropout": 0.5}, "has dropout"),
    ],
)
def test_what_cannot_be_kept_is_computed_each_time_aloud(data, tmp_path, monkeypatch, gigabytes, settings, words):
    monkeypatch.setenv("VITRAIL_FEATURES_GB", gigabytes)
    said, count = alone(task(data, tmp_path, head(data, **settings), tmp_path / "kept"))
    assert words in said and count == 9 * 14 + TEST


def test_a_folder_that_is_full_or_cannot_be_written_costs_only_later_trials(data, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / f"{'0' * 32}-{'0' * 32}-{20 * 10**9}.safetensors").touch()
    (tmp_path / "broken").symlink_to(tmp_path / "nowhere")
    for name in ("full", "broken"):
        said, count = alone(task(data, tmp_path / f"to-{name}", head(data), tmp_path / name))
        assert said.count("takes no more features") == 1 and count == TRAIN + TEST
    assert len(list((tmp_path / "full").iterdir())) == 1


@pytest.mark.parametrize("setting", ["lots", "-1", "nan", "inf"])
def test_a_limit_that_is_no_size_is_refused(data, tmp_path, monkeypatch, setting):
    monkeypatch.setenv("VITRAIL_FEATURES_GB", setting)
    with pytest.raises(UserError, match="VITRAIL_FEATURES_GB is"):
        alone(task(data, tmp_path, head(data), tmp_path / "kept"))


class Odd(nn.Module):
    def __init__(self, classes, oddity):
        super().__init__()
        self.oddity, self.body, self.head = oddity, nn.Linear(3 * 8 * 8, 6), nn.Linear(6, classes)

    def forward(self, images):
        x = self.body(images.flatten(1))
        x = x * 2 if self.oddity == "mode" and self.training else x
        x = x + self.head.weight[0] if self.oddity == "tied" else x
        return self.head(x) * 2 if self.oddity == "scaled" else self.head(x)


def odd(classes, resolution, oddity):
    return Odd(classes, oddity)


@pytest.mark.parametrize("oddity", ["none", "mode", "tied", "scaled"])
def test_a_users_network_is_split_only_if_that_changes_nothing(data, tmp_path, oddity):
    model = {"name": "odd", "factory": f"{__name__}:odd", "args": {"oddity": oddity}}
    alone(task_of(digits_job(data, tmp_path, model=model, steps=1, batch_size=4, eval=[]), tmp_path / "pre"))
    stage = head(tmp_path, "pre/weights")
    kept, plain = task(data, tmp_path / "1", stage, tmp_path / "kept"), task(data, tmp_path / "2", stage)
    said, count = alone(kept)
    alone(plain)
    assert (count == TRAIN + TEST) == ("each time that they are needed" not in said) == (oddity == "none")
    assert_same(kept, plain)
