"""Reuse, identity, restarts and sweeps: the real runner and loop, with the worker in this process."""

import dataclasses
import json
import math
import shutil
from pathlib import Path
from typing import Annotated

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.jobs.samples import TINY, curve, digits_job, finetune, summary_of
from vitrail.errors import RunError, UserError
from vitrail.job_keys import INCIDENTAL
from vitrail.jobs.driver.identity import differences, identify
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import journal
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.pipeline.pack.writer import write_shards


@pytest.fixture
def job(digits, tmp_path):
    job = digits_job(digits, tmp_path / "out")
    job["stages"]["tune"] = finetune(resolution=12)
    job["stages"]["few"] = {"kind": "fewshot", "from": "pre", "train": "train", "eval": "test", "shots": [1, 5]}
    job["stages"]["score"] = {"kind": "evaluate", "from": "tune", "eval": "test", "predictions": True}
    return job


def reused(summary):
    return [name for name, stage in summary["stages"].items() if stage["reused"]]


def tensors(stage):
    return load_file(f"{stage['weights']}/model.safetensors")


def test_a_chain_runs_and_is_then_reused(local_run, job):
    first = local_run(job)
    stages = first["stages"]
    assert first == summary_of(job["output"]) and first["format"] == 1
    assert [stage["status"] for stage in stages.values()] == ["finished"] * 4 and not reused(first)
    assert stages["pre"]["steps"] == 12 and stages["pre"]["metrics"]["test/count"] == 397
    assert stages["score"]["metrics"] == pytest.approx(stages["tune"]["metrics"])
    assert set(stages["few"]["metrics"]) == {
        "test/1shot",
        "test/5shot",
        "test/1shot_std",
        "test/5shot_std",
        "test/seen",
    }
    rows = pq.read_table(f"{stages['score']['folder']}/predictions/test.parquet").to_pylist()
    assert [row["key"] for row in rows] == [str(number) for number in range(1400, 1797)]
    assert sum(row["correct"] for row in rows) / 397 == stages["score"]["metrics"]["test/top1"]

    again = local_run(job)
    assert local_run.tasks == [] and reused(again) == list(stages)
    assert [stage["metrics"] for stage in again["stages"].values()] == [stage["metrics"] for stage in stages.values()]


def test_layout_cadences_and_locations_are_no_part_of_an_identity(local_run, job, digits, tmp_path):
    local_run(job)
    shutil.copytree(digits, tmp_path / "moved")
    shutil.move(job["output"], tmp_path / "elsewhere")
    changes = [f"stages.pre.{each}" for each in ("parallel=fsdp", "micro_batch_size=4", "log_every=7", "workers=3")]
    summary = local_run(job, *changes, f"datasets.train={tmp_path}/moved/train", f"output={tmp_path}/elsewhere")
    assert local_run.tasks == [] and summary["stages"]["pre"]["weights"].startswith(f"{tmp_path}/elsewhere")


def test_adding_an_evaluation_set_only_evaluates_it(local_run, job):
    local_run(job)
    summary = local_run(job, "stages.pre.eval=[test, train]")
    (task,) = local_run.tasks
    assert task.training is None and [query.name for each in task.scorings for query in each.queries] == ["train"]
    assert summary["stages"]["pre"]["reused"] and summary["stages"]["pre"]["metrics"]["train/count"] == 1400


def test_a_changed_stage_runs_again_with_its_dependants_and_old_results_stay(local_run, job):
    first = local_run(job)
    before = {path: path.read_bytes() for path in Path(first["stages"]["tune"]["weights"]).iterdir()}
    changed = local_run(job, "stages.tune.optimizer.lr=0.1")
    assert reused(changed) == ["pre", "few"]
    assert changed["stages"]["tune"]["weights"] != first["stages"]["tune"]["weights"]
    assert all(path.read_bytes() == content for path, content in before.items())
    assert local_run(job)["stages"]["tune"]["weights"] == first["stages"]["tune"]["weights"] and not local_run.tasks
    assert reused(local_run(job, "seed=1")) == []


def test_a_changed_unfinished_stage_stops_the_command_until_restart_is_given(local_run, job):
    local_run.pause_after = 5
    with pytest.raises(Stopped):
        local_run(job)
    stopped = summary_of(job["output"])["stages"]["pre"]
    assert (stopped["status"], stopped["stopped"]) == ("pending", True)
    with pytest.raises(UserError, match=r"(?s)optimizer\.lr: 0\.01 -> 0\.02.*--restart pre"):
        local_run(job, "stages.pre.optimizer.lr=0.02")
    assert local_run.tasks == []
    fresh = local_run(job, "stages.pre.optimizer.lr=0.02", restart=["pre"])["stages"]["pre"]
    assert fresh["folder"] != stopped["folder"] and list(curve(stopped["folder"])) == [1, 2, 3, 4, 5]
    assert reused(local_run(job, "stages.pre.optimizer.lr=0.02")) == list(job["stages"])


def test_restart_trains_a_finished_stage_again_in_a_new_folder(local_run, job):
    first, second = local_run(job), local_run(job, restart=["pre"])
    assert second["stages"]["pre"]["folder"] != first["stages"]["pre"]["folder"]
    assert reused(second) == ["tune", "few", "score"]  # the same weights came out
    with pytest.raises(UserError, match="Did you mean `tune`"):
        local_run(job, restart=["tun"])


def test_a_key_that_an_older_release_did_not_store_counts_as_unset(local_run, job):
    record = Path(local_run(job)["stages"]["pre"]["folder"], "trial.json")
    stored = json.loads(record.read_text())
    assert stored["identity"].pop("ema") is None
    record.write_text(json.dumps(stored))
    assert len(reused(local_run(job))) == 4


def test_a_stage_that_diverges_fails_the_job_and_can_be_mended(local_run, job):
    with pytest.raises(RunError, match=r"pre: The loss .* not finite at step"):
        local_run(job, "stages.pre.optimizer={name: sgd, lr: 1e30, clip: off}")
    summary = summary_of(job["output"])
    assert [stage["status"] for stage in summary["stages"].values()] == ["failed", "pending", "pending", "pending"]
    assert local_run(job)["status"] == "finished"


def test_a_frozen_backbone_trains_only_the_head(local_run, job):
    stages = local_run(job, "stages.tune.freeze_backbone=true", "stages.tune.resolution=8")["stages"]
    before, after = tensors(stages["pre"]), tensors(stages["tune"])
    assert after["head.weight"].abs().sum() > 0
    assert all(torch.equal(after[name], before[name]) for name in after if not name.startswith("head."))


def test_multi_label_data_is_learnt_with_the_sigmoid_loss(local_run, digits, tmp_path):
    import webdataset

    shard = str(next((digits / "train").glob("*.tar")))
    samples = [
        (
            each["__key__"],
            each["png"],
            "png",
            [int(each["cls"]), 10 + int(each["cls"]) % 2],
        )  # the digit, and its parity
        for each in webdataset.WebDataset(shard, shardshuffle=False)
    ]
    write_shards(samples[:1200], str(tmp_path / "train"))
    write_shards(samples[1200:], str(tmp_path / "test"))
    job = digits_job(tmp_path, tmp_path / "out", loss="sigmoid")
    stage = local_run(job, "stages.pre.steps=200")["stages"]["pre"]
    # Each of the 12 classes starts as likely as it is, and an image has two.
    assert curve(stage["folder"])[1] == pytest.approx(-2 * math.log(2 / 12) - 10 * math.log(10 / 12), abs=0.01)
    assert stage["metrics"]["test/top1"] > 0.75


def test_a_mix_trains_on_the_union_of_its_classes(local_run, job, cifar):
    job["datasets"]["cifar"] = str(cifar / "train")
    job["stages"] = {"pre": job["stages"]["pre"] | {"train": {"train": 3, "cifar": 1}}}
    stage = local_run(job)["stages"]["pre"]
    assert len(tensors(stage)["head.bias"]) == 20 and stage["metrics"]["test/count"] == 397


@pytest.fixture
def swept(digits, tmp_path):
    job = digits_job(digits, tmp_path / "out", steps=60)
    job["datasets"]["fit"] = {"shards": str(digits / "train"), "slice": [0, 0.8]}
    job["datasets"]["holdout"] = {"shards": str(digits / "train"), "slice": [0.8, 1], "keep_seen": True}  # `pre` saw it
    sweep = {"optimizer.lr": [1e-30, 0.1, 100]}
    job["stages"]["tune"] = finetune(
        train="fit", eval=["holdout", "test"], steps=20, sweep=sweep, select="holdout/top1"
    )
    job["stages"]["score"] = {"kind": "evaluate", "from": "tune", "eval": "test"}
    return job


def test_a_sweep_picks_the_best_trial_on_its_holdout_and_the_next_stage_takes_it(local_run, swept):
    stages = local_run(swept, "stages.tune.sweep.optimizer.lr=[0, 0.1, 100]")["stages"]
    trials = stages["tune"]["trials"]
    assert [trial["settings"] for trial in trials] == [{"optimizer.lr": lr} for lr in (0, 0.1, 100)]
    scores = [trial["metrics"]["holdout/top1"] for trial in trials]
    assert scores[1] > max(scores[0], scores[2]) and trials[1]["metrics"]["holdout/count"] == 280
    assert (stages["tune"]["weights"], stages["tune"]["metrics"]) == (trials[1]["weights"], trials[1]["metrics"])
    assert stages["score"]["metrics"]["test/loss"] == pytest.approx(trials[1]["metrics"]["test/loss"])
    by_loss = local_run(swept, "stages.tune.sweep.optimizer.lr=[0, 0.1, 100]", "stages.tune.select=holdout/loss")
    assert by_loss["stages"]["tune"]["selected"] == min(trials, key=lambda t: t["metrics"]["holdout/loss"])["label"]


def test_widening_a_sweep_runs_only_the_new_trials_and_one_may_diverge(local_run, swept):
    local_run(swept, "stages.tune.sweep.optimizer.lr=[0.1]")
    wider = "stages.tune.sweep.optimizer.lr=[1e38, 0.1, 0]"
    trials = local_run(swept, wider)["stages"]["tune"]["trials"]
    assert [task.training.optimization.lr for task in local_run.tasks] == [1e38, 0]
    assert [(t["status"], t["reused"]) for t in trials] == [("failed", False), ("finished", True), ("finished", False)]
    assert local_run(swept, wider)["status"] == "finished" and local_run.tasks == []
    with pytest.raises(RunError, match="every trial diverged"):
        local_run(swept, "stages.tune.sweep.optimizer.lr=[1e38]")


def test_a_sweep_stopped_midway_carries_on_where_it_was(local_run, swept, tmp_path):
    whole = local_run(swept, f"output={tmp_path}/whole")["stages"]["tune"]
    local_run.pause_after, local_run.pause_in_task = 9, 3
    with pytest.raises(Stopped):
        local_run(swept)
    resumed = local_run(swept)["stages"]["tune"]
    assert [trial["reused"] for trial in resumed["trials"]] == [True, False, False]
    assert [trial["metrics"] for trial in resumed["trials"]] == [trial["metrics"] for trial in whole["trials"]]


def test_with_no_select_the_next_stage_runs_once_for_each_trial(local_run, job):
    resnet = {"name": "R26x1", "stages": [1], "stem_width": 8}
    del job["stages"]["pre"]["model"], job["stages"]["score"]
    job["stages"]["pre"]["sweep"] = {"model, optimizer.lr": [[TINY, 0.01], [resnet, 0.003]], "seed": [0, 1]}
    stages = local_run(job)["stages"]
    assert len({trial["weights"] for trial in stages["pre"]["trials"]}) == 4 and "weights" not in stages["pre"]
    for name in ("tune", "few"):
        inherited = [(t["settings"]["pre.optimizer.lr"], t["settings"]["pre.seed"]) for t in stages[name]["trials"]]
        assert inherited == [(0.01, 0), (0.01, 1), (0.003, 0), (0.003, 1)]
    assert len({trial["metrics"]["test/loss"] for trial in stages["tune"]["trials"]}) == 4


def test_trials_that_differ_only_in_layout_get_a_folder_each(local_run, job):
    job["stages"] = {"pre": job["stages"]["pre"] | {"sweep": {"micro_batch_size": [8, 32]}}}
    first, again = (local_run(job)["stages"]["pre"]["trials"] for _ in range(2))
    assert first[0]["folder"] != first[1]["folder"]
    assert [trial["folder"] for trial in again] == [trial["folder"] for trial in first]


def test_a_swept_model_goes_by_its_name_unless_another_has_it(local_run, digits, tmp_path):
    models = [TINY, TINY | {"name": "ViT-Ti/2"}, TINY | {"name": "ViT-Ti/2", "depth": 1}]
    job = digits_job(digits, tmp_path, steps=1, eval=[], sweep={"model": models})
    trials = local_run(job)["stages"]["pre"]["trials"]
    assert [trial["settings"]["model"] for trial in trials] == models
    assert trials[0]["label"] == "model=ViT-Ti/4" and '"depth": 1' in trials[2]["label"]


def test_weights_are_scored_with_their_own_resize_and_their_card_follows_the_setting(local_run, job):
    job["stages"]["tune"]["eval_resize"] = "center"
    stages = local_run(job)["stages"]
    predicted = Path(stages["score"]["folder"], "predictions/test.parquet")
    centred, centred_rows = stages["tune"]["metrics"], pq.read_table(predicted)
    assert stages["score"]["metrics"] == pytest.approx(centred)

    job["stages"]["tune"]["eval_resize"] = "squash"
    stages = local_run(job)["stages"]
    card = json.loads(Path(stages["tune"]["weights"], "model.json").read_text())
    assert stages["tune"]["reused"] and card["preprocessing"]["resize"] == "squash"
    assert (
        stages["score"]["metrics"] == pytest.approx(stages["tune"]["metrics"]) and stages["tune"]["metrics"] != centred
    )

    job["stages"]["tune"]["eval_resize"] = "center"
    local_run(job)
    assert pq.read_table(predicted).equals(centred_rows)


def test_scoring_a_dataset_named_train_leaves_the_training_curve_alone(local_run, digits, tmp_path):
    stage = local_run(digits_job(digits, tmp_path, eval="train", eval_every=5, log_every=4))["stages"]["pre"]
    history = journal.history(stage["folder"])
    assert (list(history["train/loss"]), list(history["train/eval_loss"])) == ([4, 8, 12], [5, 10, 12])
    assert history["train/eval_loss"][12] == stage["metrics"]["train/loss"] != history["train/loss"][12]


def test_a_later_setting_is_in_an_identity_only_when_it_is_off_its_default(digits, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Blur:
        radius: float = 2

    job = load_job(digits_job(digits, tmp_path))
    [trial] = resolve(job, Assets(job))["pre"]
    later = [("blur", Blur | None, None), ("colour", Annotated[str, INCIDENTAL], "red")]
    newer = dataclasses.make_dataclass("Newer", later, bases=(type(trial.settings),), frozen=True, kw_only=True)

    def changes(**settings):
        identity = identify(newer(**vars(trial.settings), **settings), trial.task)
        return {key: new for key, (_, new) in differences(identify(trial.settings, trial.task), identity).items()}

    assert changes() == changes(colour="blue") == {}
    assert (changes(blur=Blur()), changes(blur=Blur(3))) == ({"blur": True}, {"blur": True, "blur.radius": 3})


def test_a_new_network_has_224_pixels_and_fine_tuning_keeps_them(digits, tmp_path):
    job = digits_job(digits, tmp_path)
    job["stages"]["tune"] = finetune()
    for stage in job["stages"].values():
        del stage["resolution"]
    loaded = load_job(job)
    assert [each.task.card.architecture.resolution for [each] in resolve(loaded, Assets(loaded)).values()] == [224, 224]
