"""With every transform on, each optimiser gives one curve on any workers, and through a stop."""

import math

import pytest

from tests.jobs import local
from tests.jobs.samples import augmented_job, curve, finetune, task_of
from tests.jobs.test_loop import laid_out, run_all, run_until, weights

AUGMENT = {"crop_area": [0.3, 1], "repeats": 3, "three_augment": True, "randaugment": True, "color_jitter": 0.3}
AUGMENT |= {"erasing": 0.25, "cutmix": 1, "mixup": 0.8}


def go_until(world, tasks, step):
    for task in tasks:
        run_until(world, task, step)


def test_a_run_that_moves_from_fsdp_on_three_to_hsdp_on_four_to_ddp_on_two_is_the_run_on_one(drawn, tmp_path):
    alone = []
    for name in ("lamb", "muon"):
        optimizer = {"name": name, "lr": 1e-2, "schedule": "wsd", "layer_decay": 0.9}
        job = augmented_job(drawn, tmp_path, steps=6, augment=AUGMENT, optimizer=optimizer, ema=0.9, eval=[])
        alone.append(task_of(job, tmp_path / name))
    with local.alone() as world:
        run_all(world, alone)

    for workers, parallel, step in (3, "fsdp", 2), (4, "hsdp", 4), (2, "ddp", None):
        moved = [laid_out(task, f"{task.folder}-moved", parallel=parallel) for task in alone]
        local.together(workers, *((go_until, moved, step) if step else (run_all, moved)))
    for task, other in zip(alone, moved, strict=True):
        assert curve(other.folder) == pytest.approx(curve(task.folder), abs=1e-5)
        for name, tensor in weights(task).items():
            if not name.endswith("qkv.bias"):  # the keys' bias has no gradient, and Adam magnifies its rounding
                assert (weights(other)[name] - tensor).abs().max() < 1e-4, name


def test_the_keys_of_deit_iii_reach_the_network_and_a_later_stage_starts_without_them(local_run, drawn, tmp_path):
    keys = {"patch_dropout": 0.5, "uniform_stochastic_depth": True, "eval_resize": "center", "eval_crop": 1}
    keys |= {"loss": "sigmoid", "head_bias": 0, "mean_over_classes": True, "whole_mixed_labels": True}
    job = augmented_job(drawn, tmp_path, steps=1, **keys)
    job["stages"]["whole"] = finetune(resolution=32, steps=1, head="keep", augment={})
    pre, _ = local_run(job)["stages"].values()
    assert curve(pre["folder"])[1] == pytest.approx(math.log(2))  # every logit starts at 0
    first, second = (task.card for task in local_run.tasks)
    assert (first.architecture.kept_patches, first.architecture.uniform_stochastic_depth) == (8, True)
    assert (second.architecture.kept_patches, second.architecture.uniform_stochastic_depth) == (16, False)
    assert second.cropping[:2] == ("center", 1)
