"""The loop's own time a step, outside the step itself and its gradients' all-reduce, on 2 and on 8 gloo workers.

The network is tiny, and its loss sleeps as a host does while a GPU computes, so that eight workers fit on few cores.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.compare import Row, publish
from tests.jobs import local
from tests.jobs.samples import digits_job, task_of
from vitrail.jobs.demo import write_digits
from vitrail.jobs.worker.meter import Meter
from vitrail.model.training.step import Learner

SETTLING = 20  # steps


def measure(world, task, exchange_seconds):
    """In ms a step, over all workers: the training thread's CPU time between steps, and its wall time in the meter."""
    between, metered, ended = [], [], [0.0]
    step, record = Learner.step, Meter.record

    def timed_step(*arguments):
        between.append(time.thread_time() - ended[0])
        result = step(*arguments)
        ended[0] = time.thread_time()
        return result

    def timed_record(*arguments):
        started = time.perf_counter()
        record(*arguments)
        metered.append(time.perf_counter() - started)

    Learner.step, Meter.record = timed_step, timed_record
    local.run(task, world, exchange_seconds=exchange_seconds)
    means = [1000 * statistics.fmean(each[SETTLING:]) / world.size for each in (between, metered)]
    return world.all_reduce(means)


def run(folder, steps, workers, exchange_seconds):
    settings = {"steps": steps, "batch_size": 4 * workers, "log_every": 10, "eval": []}
    job = digits_job(folder, folder / "out", loss="tests.jobs.networks:paced_loss", **settings)
    return local.together(workers, measure, task_of(job, tempfile.mkdtemp(dir=folder)), exchange_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_digits(folder := Path(name))
        (folder / "pace").write_text("0.03")
        os.environ["VITRAIL_TEST_PACE"] = str(folder / "pace")
        cases = [(workers, seconds) for seconds in (0.5, 0) for workers in (2, 8)]
        once = functools.partial(run, folder, arguments.steps)
        rounds = [{case: once(*case) for case in cases} for _ in range(arguments.rounds)]
    rows = []
    for seconds, way in ((0.5, "votes reduced late"), (0, "votes reduced at every step")):
        for column, work in enumerate(["CPU time between steps", "Wall time for metrics and votes"]):
            few, many = (statistics.median(each[workers, seconds][column] for each in rounds) for workers in (2, 8))
            rows.append(Row(f"{work} on 8 workers, {way}", "2 workers", many, few, "ms", None, higher_is_better=False))
    publish("loop_overhead", rows)


if __name__ == "__main__":
    main()
