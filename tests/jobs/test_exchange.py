"""Votes and metrics are reduced late, off the training thread. Real processes, joined by gloo."""

import threading
import time

import pytest
import torch.distributed as dist

from tests.jobs import local
from tests.jobs.samples import assert_same_curve, curve, digits_job, task_of
from vitrail.jobs.output import journal
from vitrail.jobs.task import Paused
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.exchange import LONGEST_WINDOW, Exchange
from vitrail.jobs.worker.run import run_task
from vitrail.model.training import checkpoint_store
from vitrail.pipeline.loading.local import read


def rows_and_when(world):
    taken, blocking, all_reduce = [], [], dist.all_reduce

    def counted(*arguments, **options):
        blocking.append(threading.current_thread() is threading.main_thread())
        return all_reduce(*arguments, **options)

    dist.all_reduce = counted
    exchange = Exchange(world, 0.05, lambda sums, maxima: taken.append((sums, maxima, step)))
    for step in range(300):
        time.sleep(0.001 * world.rank * (step % 3))
        exchange.add([step, world.rank], [world.rank == step % 3])
    exchange.settle()
    dist.all_reduce = all_reduce
    return world.gather(taken), sum(blocking)


def test_every_worker_takes_every_row_in_order_at_the_same_step_and_waits_only_at_the_first_and_the_last():
    (first, *others), blocking = local.together(3, rows_and_when)
    assert [(sums, maxima) for sums, maxima, _ in first] == [([3 * step, 3], [1]) for step in range(300)]
    assert others == [first, first]
    assert 0 < max(at - step for step, (_, _, at) in enumerate(first)) < 2 * LONGEST_WINDOW
    assert blocking <= 4


class Pausing(local.Reporter):
    """The last worker alone wants a pause, from its fifth step on."""

    def __init__(self, world):
        super().__init__()
        self.is_last, self.asked = world.rank == world.size - 1, 0

    def pause_wanted(self):
        self.asked += 1
        return self.is_last and self.asked >= 5


def pause_late_and_go_on_starved(world, unbroken, task):
    def starved(*arguments):
        for batch in read(*arguments):
            time.sleep(0.1 * (world.rank == 2))
            yield batch

    local.run(unbroken, world, exchange_seconds=0)
    with pytest.raises(Paused):
        run_task(task, WorkerContext(world, read, Pausing(world)))
    paused_at = checkpoint_store.latest(f"{task.folder}/checkpoints").step
    run_task(task, WorkerContext(world, starved, local.Reporter()))
    return paused_at


def test_a_late_vote_pauses_all_at_one_step_and_one_starved_worker_shows_whole_in_data_wait(digits, tmp_path):
    tasks = [task_of(digits_job(digits, tmp_path, steps=24), tmp_path / name) for name in ("unbroken", "paused")]
    paused_at = local.together(3, pause_late_and_go_on_starved, *tasks)
    assert 5 <= paused_at < 20
    assert_same_curve(tasks[1].folder, curve(tasks[0].folder))
    waits = journal.history(tasks[1].folder)["speed/data_wait"]
    assert max(waits[step] for step in range(paused_at + 2, 25)) > 0.4  # a mean over the workers is at most a third
