"""The ways to fine-tune: `lora`, `train_blocks`, `train_batch_norm`, a head that gains classes, and two sides."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import vitrail.model
from tests.jobs import local
from tests.jobs.samples import curve, digits_job, finetune, task_of, trial_of
from tests.jobs.test_objectives import STEPS, run_all, run_until_killed
from tests.jobs.test_regression import bars, regression_job  # noqa: F401
from tests.model import libraries
from tests.model.miniatures import miniature, saved
from vitrail.errors import UserError
from vitrail.jobs.planning.plan import plan
from vitrail.jobs.planning.scaling import Hardware
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.model.training import checkpoint_store
from vitrail.model.training.settings import Execution
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights

NAMES = tuple("0123456789")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    saved(folder, miniature("vit", resolution=16, classes=7, depth=3), class_names=NAMES[:7])
    return folder


def tuning_job(digits, output, source, **keys):
    stage = finetune(str(source), resolution=16, optimizer={"name": "adamw", "lr": 3e-3}, log_every=1) | keys
    return digits_job(digits, output) | {"stages": {"pre": stage}}


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def changed(before, after):
    return {name for name in before if before[name].shape != after[name].shape or not before[name].equal(after[name])}


def test_each_gives_one_result_through_a_kill_and_exports_it(digits, bars, start, tmp_path):  # noqa: F811
    common = {"steps": STEPS, "checkpoint_every": 4, "batch_size": 22, "augment": {"crop_area": [0.6, 1]}}
    cases = {
        "lora": {"lora": {"rank": 2, "alpha": 4}, "ema": 0.5, "keep_best": "test/loss", "eval_every": 4},
        "blocks": {"train_blocks": 1, "head": "keep", "calibrate": "test", "resolution": [12, 24]},
    }
    jobs = {name: tuning_job(digits, tmp_path, start, **common | keys) for name, keys in cases.items()}
    jobs["regress"] = regression_job(bars, tmp_path, target=["level"], **common)
    alone = [task_of(job, tmp_path / name) for name, job in jobs.items()]
    split = [dataclasses.replace(t, folder=f"{t.folder}-split", execution=Execution(parallel="fsdp")) for t in alone]
    for task in split:
        with contextlib.suppress(FileNotFoundError):  # of the result, which killed workers do not leave
            local.together(3, run_until_killed, task)
        assert checkpoint_store.latest(f"{task.folder}/checkpoints").step == 4
    local.together(1, run_all, alone)
    local.together(3, run_all, split)
    for one, many in zip(alone, split, strict=True):
        assert len(set(curve(one.folder).values())) == STEPS
        assert curve(many.folder) == pytest.approx(curve(one.folder), abs=1e-5), one.folder
        images = torch.randn(3, 3, *one.card.architecture.size)
        expected = vitrail.model.load(f"{one.folder}/weights")(images).detach()
        for form in ("transformers", "timm", "onnx"):
            export(open_weights(f"{many.folder}/weights"), folder := f"{many.folder}-{form}", form)
            if form == "onnx":
                [outputs] = onnxruntime.InferenceSession(f"{folder}/model.onnx").run(
                    ["logits"], {"images": images.numpy() / 2 + 0.5}
                )
            else:
                outputs = vitrail.model.load(folder)(images).detach()
            np.testing.assert_allclose(outputs, expected, atol=1e-4, err_msg=folder)


def test_frozen_parts_stay_and_cost_no_checkpoint(digits, start, tmp_path, local_run):
    sizes, changes, planned = {}, {}, {}
    for name, keys in {"all": {}, "lora": {"lora": 1}, "blocks": {"train_blocks": 1}}.items():
        job = tuning_job(digits, tmp_path / name, start, checkpoint_every=3, **keys)
        stage = local_run(job)["stages"]["pre"]
        changes[name] = changed(tensors_of(start), tensors_of(stage["weights"]))
        sizes[name] = sum(file.stat().st_size for file in Path(stage["folder"]).glob("checkpoints/*/*.bin"))
        loaded = load_job(job)
        assets = Assets(loaded)
        planned[name] = plan(loaded, assets, resolve(loaded, assets), Hardware())["stages"]["pre"]
        assert tensors_of(stage["weights"]).keys() == tensors_of(start).keys()
    assert {name.split(".")[1] for name in changes["blocks"] if name.startswith("blocks.")} == {"2"}
    assert {name.split(".")[0] for name in changes["blocks"]} == {"blocks", "norm", "head"}
    assert {name.rpartition(".")[2] for name in changes["lora"] if not name.startswith("head.")} == {"weight"}
    assert len(changes["lora"]) == 3 * 4 + 2
    assert sizes["lora"] < 0.1 * sizes["all"] and sizes["blocks"] < 0.4 * sizes["all"]
    assert planned["lora"]["trained_parameters"] == 3 * (4 * 32 + 2 * 32 + 2 * 80) + 10 * 33
    for figure in ("flops", "memory_bytes_per_worker"):
        assert max(planned["lora"][figure], planned["blocks"][figure]) < planned["all"][figure], figure


def test_a_kept_head_gains_classes_and_keeps_its_own(digits, start, tmp_path, local_run):
    job = tuning_job(digits, tmp_path, start, head="keep", steps=1, optimizer={"name": "sgd", "lr": 1e-9})
    weights = local_run(job)["stages"]["pre"]["weights"]
    assert open_weights(weights).card.class_names == NAMES
    torch.testing.assert_close(tensors_of(weights)["head.weight"][:7], tensors_of(start)["head.weight"])


@pytest.mark.parametrize("keys", [{}, {"lora": 2}, {"train_batch_norm": True}])
def test_batch_norms_statistics_move_only_when_asked(digits, tmp_path, local_run, keys):
    libraries.save(libraries.timm_resnet, tmp_path / "start")
    job = tuning_job(digits, tmp_path / "run", tmp_path / "start", resolution=32, steps=3, eval=[], **keys)
    weights = local_run(job)["stages"]["pre"]["weights"]
    moved = changed(dict(open_weights(str(tmp_path / "start")).tensors()), dict(open_weights(weights).tensors()))
    assert any("running_mean" in name for name in moved) == ("train_batch_norm" in keys)
    assert any("conv" in name for name in moved)


def test_more_blocks_than_there_are_is_refused(digits, start, tmp_path):
    with pytest.raises(UserError, match="train_blocks"):
        _ = trial_of(tuning_job(digits, tmp_path, start, train_blocks=4)).task.work
