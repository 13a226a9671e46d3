"""With dropout on, the loop gives one curve however the work is split."""

import dataclasses

import pytest

from tests.jobs import local
from tests.jobs.samples import TINY, assert_same_curve, augmented_job, curve, task_of
from vitrail.model.training.settings import Execution


def run_all(world, tasks):
    for task in tasks:
        local.run(task, world)


MODELS = {
    "vit": {"model": TINY | {"name": "ViT-Ti/8"}, "dropout": 0.3},
    "hybrid": {"model": TINY | {"name": "R26+ViT-Ti/8", "stages": [1], "stem_width": 16}, "dropout": 0.3},
    "resnet": {"model": {"name": "R26x1", "stages": [1], "stem_width": 16}, "dropout": 0.3},
    "factory": {"model": {"factory": "tests.model.test_dropout:Dropping"}},
}


def test_one_two_and_three_workers_and_any_micro_batch_give_one_curve(drawn, tmp_path):
    short = {"steps": 4, "stochastic_depth": 0, "eval": [], "augment": {}, "optimizer": {"name": "sgd", "lr": 0.5}}
    alone = [task_of(augmented_job(drawn, tmp_path, **short | own), tmp_path / name) for name, own in MODELS.items()]
    without = task_of(augmented_job(drawn, tmp_path, **short), tmp_path / "without")
    with local.alone() as world:
        run_all(world, [*alone, without])
    assert curve(without.folder) != pytest.approx(curve(alone[0].folder), abs=1e-3)
    for workers, execution in {
        2: Execution(parallel="fsdp", micro_batch_size=7),
        3: Execution(micro_batch_size=3, activation_checkpointing=True),
    }.items():
        split = [dataclasses.replace(task, folder=f"{task.folder}-{workers}", execution=execution) for task in alone]
        local.together(workers, run_all, split)
        for one, many in zip(alone, split, strict=True):
            assert_same_curve(many.folder, curve(one.folder))
