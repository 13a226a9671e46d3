"""What holds for every objective: one result on any workers and through a kill, and the cost that `plan` gives."""

import contextlib
import dataclasses
import itertools
import os
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.jobs import local
from tests.jobs.samples import MAE, TINY, augmented_job, curve, task_of, trial_of
from tests.model.miniatures import miniature, saved
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner, run_task
from vitrail.model.cost import published_flops
from vitrail.model.training import checkpoint_store
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import Execution
from vitrail.pipeline.loading.local import read

AUGMENT = {"crop_area": [0.2, 1], "three_augment": True, "randaugment": True, "color_jitter": 0.3, "erasing": 0.25}
AUGMENT |= {"cutmix": 1.0, "mixup": 0.8, "repeats": 3}
EVERYTHING = {"augment": AUGMENT, "patch_dropout": 0.25, "uniform_stochastic_depth": True, "ema": 0.9, "eval": []}
EVERYTHING |= {"model": TINY | {"name": "ViT-Ti/8", "layer_scale": 0.1, "class_position": False}, "dropout": 0.1}
KINDS = ("classify", "mae", "logits", "features")
STEPS, KILLED_AT = 8, 6


@pytest.fixture(scope="module")
def objectives(tmp_path_factory, cifar):
    folder = tmp_path_factory.mktemp("teacher")
    names = tuple((cifar / "train/classnames.txt").read_text().split())
    saved(folder, miniature("vit", resolution=40, classes=10), mean=(0.4, 0.5, 0.6), class_names=names)
    distill = {"name": "distill", "teacher": str(folder)}
    return {
        "classify": {"loss": "sigmoid", "head_bias": 0, "mean_over_classes": True, "whole_mixed_labels": True},
        "mae": {"objective": MAE},
        "logits": {"objective": distill | {"temperature": 2, "label_weight": 0.3}},
        "features": {"objective": distill | {"match": "features", "teacher_resolution": 24}},
    }


def run_all(world, tasks):
    for task in tasks:
        local.run(task, world)


class Killer(local.Reporter):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps = folder, itertools.count(1)

    def pause_wanted(self):  # every worker asks once a step
        if next(self.steps) == KILLED_AT:
            while not checkpoint_store.latest(f"{self.folder}/checkpoints"):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        return False


def run_until_killed(world, task):
    run_task(task, WorkerContext(world, read, Killer(task.folder)))


QUICK = [("mae", "muon"), ("features", "lamb")]


@pytest.mark.parametrize(
    ("cases", "workers", "execution"),
    [
        (QUICK, 3, Execution(parallel="fsdp")),
        *(
            pytest.param(list(itertools.product([kind], OPTIMIZERS)), *layout, marks=pytest.mark.chaos)
            for kind in KINDS
            for layout in [(3, Execution(parallel="fsdp"))]
        ),
        *(
            pytest.param(list(zip(KINDS, itertools.cycle(["lamb", "muon"]))), *layout, marks=pytest.mark.chaos)
            for layout in [
                (2, Execution(parallel="ddp", micro_batch_size=5)),
                (4, Execution(parallel="hsdp", micro_batch_size=5, activation_checkpointing=True)),
            ]
        ),
    ],
)
def test_everything_at_once_gives_one_result_through_a_kill(objectives, cifar, tmp_path, cases, workers, execution):
    alone, split = [], []
    for kind, name in cases:
        optimizer = {"name": name, "lr": 3e-3, "layer_decay": 0.9, "schedule": "wsd", "cooldown_steps": 1}
        settings = EVERYTHING | objectives[kind] | {"optimizer": optimizer, "steps": STEPS, "checkpoint_every": 4}
        alone.append(task_of(augmented_job(cifar, tmp_path, **settings), tmp_path / f"{kind}-{name}"))
        split.append(dataclasses.replace(alone[-1], folder=f"{alone[-1].folder}-split", execution=execution))
        with contextlib.suppress(FileNotFoundError):  # of the result, which killed workers do not leave
            local.together(workers, run_until_killed, split[-1])
        assert checkpoint_store.latest(f"{split[-1].folder}/checkpoints").step == 4
    local.together(1, run_all, alone)
    local.together(workers, run_all, split)
    for one, many in zip(alone, split, strict=True):
        assert len(set(curve(one.folder).values())) == STEPS
        assert curve(many.folder) == pytest.approx(curve(one.folder), abs=1e-5), one.folder
        ours, expected = (load_file(f"{task.folder}/weights/model.safetensors") for task in (many, one))
        # The keys' bias has no true gradient, so Adam scales up its rounding errors, which change no output.
        names = [name for name in expected if not name.endswith("qkv.bias")]
        torch.testing.assert_close(
            [ours[name] for name in names], [expected[name] for name in names], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("kind", KINDS)
def test_the_planned_cost_is_what_a_step_does(objectives, cifar, tmp_path, kind):
    trial = trial_of(augmented_job(cifar, tmp_path, **EVERYTHING | objectives[kind] | {"stochastic_depth": 0.1}))
    task, count, stored = trial.task, 16, {}
    a, training, work = task.card.architecture, task.training, task.work
    with local.alone() as world:
        learner = new_learner(task, training, WorkerContext(world, read, local.Reporter()))
        batch = {"image": torch.randn(count, 3, *training.sampler.spec.first_view.size), "weights": torch.ones(count)}
        batch["targets"] = torch.rand(count, task.label_classes)

        def keep(tensor):
            stored[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            learner.step(1, batch)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            learner.step(2, batch)
    parameters = list(learner.replica.model.parameters())
    assert sum(parameter.numel() for parameter in parameters) == work.trained.parameters + work.frozen.parameters
    patches = int(a.kept_patches * (0.25 if kind == "mae" else 1))
    to_pixels = 2 * patches * 3 * a.patch_size**2 * a.width  # a gradient that is counted, and that nothing needs
    assert counter.get_total_flops() / count == work.flops - to_pixels
    assert trial.flops == published_flops(task.setup) * 40 * 22 >= work.flops * 40 * 22
    held = sum(stored.values()) - sum(stored.get(parameter.untyped_storage().data_ptr(), 0) for parameter in parameters)
    assert held / count == pytest.approx(work.trained.kept_bytes("fp32"), rel=0.3)
