"""Drive the real loop with no Ray, MLflow or pydantic: in this process, or in several joined by gloo."""

import contextlib
import multiprocessing
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.loading.local import read


class Reporter:
    """Stands where the driver would. It asks for a pause once `pause_after` steps are done."""

    def __init__(self, pause_after=None):
        self.said, self.pause_after, self.step = [], pause_after, 0

    def report(self, progress):
        self.step = max(self.step, progress.step)  # an evaluation counts its batches from 1

    def say(self, level, message):
        self.said.append(message)

    def pause_wanted(self):
        return self.pause_after is not None and self.step + 1 >= self.pause_after


@contextlib.contextmanager
def alone(device="cpu"):
    """A world of one."""
    try:
        yield Distributed.join(dist.HashStore(), 0, 1, torch.device(device))
    finally:
        dist.destroy_process_group()


def run(task, world, pause_after=None, exchange_seconds=None):
    """Perform a task, and return what the worker had to say. A pause is at the very step, so votes are not late."""
    if exchange_seconds is None:
        exchange_seconds = 0 if world.broadcast(pause_after) is not None else WorkerContext.exchange_seconds
    line = Reporter(pause_after if world.is_main else None)
    run_task(task, WorkerContext(world, read, line, exchange_seconds))
    return line.said


def together(workers, function, *arguments):
    """Call `function(world, *arguments)` on each of several processes, and return rank 0's result."""
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once for all the tests
    context.set_forkserver_preload([__name__, "torch.distributed.fsdp", "torch._dynamo", function.__module__])
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_member, args=(folder, rank, workers, function, arguments))
            for rank in range(workers)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("error-*"), key=lambda p: p.stat().st_mtime)]
        assert not errors, errors[0]
        return pickle.loads(Path(folder, "result").read_bytes())


def _member(folder, rank, workers, function, arguments):
    torch.set_num_threads(1)
    try:
        world = Distributed.join(dist.FileStore(f"{folder}/store", workers), rank, workers, torch.device("cpu"))
        result = function(world, *arguments)
        if world.is_main:
            Path(folder, "result").write_bytes(pickle.dumps(result))
        world.all_reduce([0])
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"error-{rank}").write_text(traceback.format_exc())
