"""Kills a run, resumes it, and compares its weights with an unbroken run's."""

import multiprocessing
import os
import signal
import statistics
import tempfile
import time

import torch
from safetensors.torch import load_file

from benchmarks.compare import Row
from benchmarks.gpu_check.speed import AUGMENTATION, jpeg_dataset, read_in_threads
from tests.jobs.local import Reporter, alone
from vitrail.jobs.output.journal import history
from vitrail.jobs.task import Cadence, Task, Training
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.families import describe
from vitrail.model.training import checkpoint_store
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.sampling.sampler import TrainSampler


class Killer(Reporter):
    """Kills its process a few steps after the first checkpoint, once that is stored."""

    def __init__(self, task):
        super().__init__()
        self.task = task

    def report(self, progress):
        if progress.step >= self.task.training.cadence.checkpoint_every + 2:
            while not checkpoint_store.latest(f"{self.task.folder}/checkpoints"):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)


def train(task, device, is_killed):
    with alone(device) as world:
        reporter = Killer(task) if is_killed else Reporter()
        run_task(task, WorkerContext(world, read_in_threads, reporter, exchange_seconds=0 if is_killed else 0.5))


def train_in_a_process(task, device, is_killed=False):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    process = context.Process(target=train, args=(task, device, is_killed))
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if is_killed else 0):
        raise RuntimeError(f"A run ended with the status {process.exitcode}.")


def rows(deterministic, device):
    """Yield how many tensors are equal, and the speed. With `deterministic`, a difference is a failure."""
    if device.type == "cuda":
        sizes, batch_size, steps = {}, 128, 60
    else:
        sizes, batch_size, steps = {"resolution": 32, "depth": 2}, 4, 8
    architecture = describe("ViT-S/16", stochastic_depth=0.1, dropout=0.1, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        _, dataset = jpeg_dataset(folder, 4 * batch_size, architecture.classes)
        sampler = TrainSampler(
            (dataset,), (1,), batch_size, 0, one_view(architecture.resolution, Crop("inception"), AUGMENTATION)
        )
        cadence = Cadence(log_every=1, checkpoint_every=steps // 2)
        training = Training(sampler, Optimization(steps), cadence)
        settings = {"training": training, "steps": steps, "execution": Execution(deterministic=deterministic)}
        unbroken, broken = (Task(f"{folder}/{name}", Card(architecture), **settings) for name in ("unbroken", "broken"))
        train_in_a_process(unbroken, device)
        train_in_a_process(broken, device, is_killed=True)
        train_in_a_process(broken, device)
        expected, found = (load_file(f"{task.folder}/weights/model.safetensors") for task in (unbroken, broken))
        speeds = [
            statistics.median(history(task.folder)["speed/images_per_second"].values()) for task in (broken, unbroken)
        ]
    equal = sum(torch.equal(found[name], tensor) for name, tensor in expected.items())
    work = f"{architecture.name} killed and resumed, {'with' if deterministic else 'without'} `deterministic`"
    yield Row(work, "all the unbroken run's tensors", equal, len(expected), "tensors", 1 if deterministic else None)
    yield Row(f"{work}: speed", "the unbroken run", *speeds, "images/s", None)
    if deterministic and equal < len(expected):
        largest = max((found[name] - tensor).abs().max().item() for name, tensor in expected.items())
        raise RuntimeError(f"With `deterministic`, the weights differ by up to {largest:.3g}.")
