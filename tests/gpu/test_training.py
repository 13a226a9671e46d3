"""The real loop on CUDA and NCCL. What a CPU can run also runs there, so that these tests cannot rot unseen."""

import dataclasses
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.jobs.local import Reporter, alone, run
from tests.pipeline.pictures import saved, scene
from vitrail.jobs.output.journal import history
from vitrail.jobs.stages.evaluate import Evaluation
from vitrail.jobs.stages.fewshot import Probe
from vitrail.jobs.task import Cadence, Paused, Task, Training
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.families import describe
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.pack.writer import write_shards
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment

STEPS, SAMPLES = 12, 101
PLAIN = Execution(precision="fp32", compile=False)
OPTIONS = [
    {"bf16_residual": True},
    {"bf16_gather": True, "parallel": "fsdp"},
    {"cuda_graphs": True},
    {"cuda_graphs": True, "parallel": "fsdp", "micro_batch_size": 6},
]
CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)

only_on_cuda = pytest.mark.parametrize("world", [CUDA], indirect=True)


@pytest.fixture(params=["cpu", CUDA])
def world(request):
    torch.compiler.reset()
    with alone(request.param) as world:
        yield world


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    samples = ((f"{i:03d}", saved(scene(40 + i, 48, seed=i % 4)), "jpg", i % 4) for i in range(SAMPLES))
    return Dataset("scenes", write_shards(samples, str(tmp_path_factory.mktemp("shards"))))


def task_for(dataset, folder, execution, optimizer="adamw", log_every=1):
    architecture = describe("ViT-Ti/8", classes=4, resolution=32, width=64, depth=2, heads=2, stochastic_depth=0.1)
    transforms = Augmentation(flip=True, randaugment=RandAugment(1, 2), mixup=0.2)
    training = Training(
        TrainSampler((dataset,), (1,), 16, 0, one_view(32, Crop("none"), transforms)),
        Optimization(STEPS, optimizer, lr=2e-3 if optimizer == "adamw" else 0.05, ema=0.5),
        Cadence(log_every=log_every),
    )
    scoring = {"scorings": (Evaluation((dataset,)), Probe((dataset,), None, dataset, (5,), 1))}
    return Task(str(folder), Card(architecture), training=training, steps=STEPS, execution=execution, **scoring)


def outcome(task):
    """The loss of each step, and then the loss in evaluation."""
    logged = history(task.folder)
    assert logged["scenes/count"] == {STEPS: SAMPLES}
    assert logged["scenes/5shot"][STEPS] > 0.9
    losses = [*logged["train/loss"].values(), logged["scenes/loss"][STEPS]]
    assert losses[-1] < 0.9 * np.log(4), "it must learn, or any two curves would be close"
    return losses


def trained(task, world):
    run(task, world)
    return outcome(task)


@pytest.fixture(scope="module")
def on_the_cpu(dataset, tmp_path_factory):
    """The reference for each optimiser: fp32, eager, one worker."""
    with alone() as world:
        return {
            optimizer: trained(task_for(dataset, tmp_path_factory.mktemp(optimizer), PLAIN, optimizer), world)
            for optimizer in ("adamw", "sgd")
        }


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 3e-2)])
def test_the_loss_is_close_to_the_cpus_in_fp32(precision, tolerance, on_the_cpu, world, dataset, tmp_path):
    task = task_for(dataset, tmp_path, Execution(precision=precision, compile=False, micro_batch_size=6))
    np.testing.assert_allclose(trained(task, world), on_the_cpu["adamw"], atol=tolerance)


@only_on_cuda
@pytest.mark.parametrize(("parallel", "checkpointing"), [("ddp", False), ("fsdp", True)])
def test_the_compiled_loss_in_bf16_is_close_to_it(parallel, checkpointing, on_the_cpu, world, dataset, tmp_path):
    task = task_for(dataset, tmp_path, Execution("bf16", parallel, True, checkpointing))
    np.testing.assert_allclose(trained(task, world), on_the_cpu["adamw"], atol=3e-2)


@only_on_cuda
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_keeps_the_curve(options, world, dataset, tmp_path):
    plain, changed = tasks_without_and_with(options, dataset, tmp_path)
    np.testing.assert_allclose(long_curve(changed, world), long_curve(plain, world), atol=3e-2)


def tasks_without_and_with(options, dataset, folder):
    """Long enough for a graph to be replayed, with an evaluation and a checkpoint between two replays."""
    for name, execution in {"plain": Execution("bf16"), "changed": Execution("bf16", **options)}.items():
        task = task_for(dataset, folder / name, execution)
        optimization = dataclasses.replace(task.training.optimization, steps=2 * STEPS)
        cadence = Cadence(log_every=1, checkpoint_every=STEPS + 4, eval_every=STEPS + 4)
        training = dataclasses.replace(task.training, optimization=optimization, cadence=cadence)
        yield dataclasses.replace(task, training=training, steps=2 * STEPS)


def long_curve(task, world=None):
    if world:
        run(task, world)
    losses = list(history(task.folder)["train/loss"].values())
    assert len(losses) == 2 * STEPS
    return losses


def run_each(rank, kind, store, tasks):
    world = Distributed.join(dist.FileStore(store, 2), rank, 2, torch.device(kind, rank if kind == "cuda" else None))
    for task in tasks:
        run(task, world)
    gc.collect()  # NCCL is not destroyed while a graph holds its operations
    world.all_reduce([0])
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_keeps_the_curve_on_two_cards(options, dataset, tmp_path, kind="cuda"):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    plain, changed = tasks = list(tasks_without_and_with(options, dataset, tmp_path))
    torch.multiprocessing.spawn(run_each, (kind, str(tmp_path / "store"), tasks), nprocs=2)
    np.testing.assert_allclose(long_curve(changed), long_curve(plain), atol=3e-2)


@pytest.mark.parametrize(("optimizer", "before", "after"), [("adamw", "fsdp", "ddp"), ("sgd", "ddp", "fsdp")])
def test_a_checkpoint_resumes_under_the_other_strategy(optimizer, before, after, on_the_cpu, world, dataset, tmp_path):
    first, second = (
        task_for(dataset, tmp_path, dataclasses.replace(PLAIN, parallel=parallel), optimizer)
        for parallel in (before, after)
    )
    with pytest.raises(Paused):
        run(first, world, pause_after=5)
    assert "Resuming after step 5." in run(second, world)
    np.testing.assert_allclose(outcome(second), on_the_cpu[optimizer], atol=1e-3)


def pause_and_resume(rank, kind, store, first, second):
    world = Distributed.join(dist.FileStore(store, 2), rank, 2, torch.device(kind, rank if kind == "cuda" else None))
    with pytest.raises(Paused):
        run(first, world, pause_after=5)
    run(second, world)
    world.all_reduce([0])
    dist.destroy_process_group()


@pytest.mark.gpu
def test_two_cards_give_the_same_curve_under_fsdp_and_then_ddp(on_the_cpu, dataset, tmp_path, kind="cuda"):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    tasks = [task_for(dataset, tmp_path / "run", dataclasses.replace(PLAIN, parallel=name)) for name in ("fsdp", "ddp")]
    torch.multiprocessing.spawn(pause_and_resume, (kind, str(tmp_path / "store"), *tasks), nprocs=2)
    np.testing.assert_allclose(outcome(tasks[1]), on_the_cpu["adamw"], atol=1e-3)


class Strict(Reporter):
    """Makes any wait for the device an error, from the end of step 3 to the end of the last step but one."""

    def __init__(self):
        super().__init__()
        self.watched = 0

    def report(self, progress):
        strict = progress.activity == "training" and 3 <= progress.step < STEPS - 1
        self.watched += strict
        torch.cuda.set_sync_debug_mode("error" if strict else "default")


@only_on_cuda
@pytest.mark.parametrize(
    ("optimizer", "execution"), [("adamw", Execution()), ("sgd", Execution("bf16", "fsdp", False))]
)
def test_between_two_logs_the_loop_never_waits_for_the_device(optimizer, execution, world, dataset, tmp_path):
    line = Strict()
    try:
        run_task(task_for(dataset, tmp_path, execution, optimizer, log_every=STEPS), WorkerContext(world, read, line))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert line.watched == STEPS - 4
