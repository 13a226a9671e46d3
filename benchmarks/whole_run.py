"""Speed and memory through the real commands: python -m benchmarks.whole_run [--quick] [ROW...]"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import shards
from benchmarks.bare import NEAR_EMPTY, bare_learner
from benchmarks.compare import Row, alternate, publish
from tests.jobs.driver import COMMAND, Driver
from tests.jobs.samples import save
from vitrail.jobs.output import journal

BATCH_SIZE = 64


def step_times(trial, after=0):
    """When each step ended."""
    records = (record for segment in journal.segments(str(trial)) for record in journal.read_segment(segment))
    return [record.time for record in records if "train/loss" in record.metrics and record.time > after]


class Bench:
    def __init__(self, folder, quick):
        self.folder, self.quick, self.rounds, self.numbers = folder, quick, 1 if quick else 3, itertools.count()
        self.photos = shards.repeated(shards.images_in(shards.PHOTOS), 1000 if quick else 4000, folder / "photos")
        os.sync()

    def job(self, **stage):
        read_run = shards.training_sampler(self.photos, BATCH_SIZE, 224).read_runs[0]
        name = f"run-{next(self.numbers)}"
        stage = {"kind": "pretrain", "train": "photos", "batch_size": BATCH_SIZE, "log_every": 1} | stage
        job = {
            "name": name,
            "datasets": {"photos": {"shards": "photos", "read_run": read_run}},
            "stages": {"pre": stage},
        }
        return save(job, self.folder / f"{name}.yaml"), self.folder / "runs" / name / "stages/pre/1"

    def speed(self, skipped, **stage):
        file, trial = self.job(**stage)
        subprocess.run([*COMMAND, "run", file], check=True, capture_output=True)
        times = step_times(trial)[skipped:]
        return stage.get("batch_size", BATCH_SIZE) * (len(times) - 1) / (times[-1] - times[0])

    def empty_model(self):
        def peer(name):
            command = [sys.executable, "-m", "benchmarks.peer_loaders", name, self.photos.home, "224", str(BATCH_SIZE)]
            return float(subprocess.check_output(command, input="15 3\n", text=True).split()[-1])

        steps = 150 if self.quick else 300
        peers = {"Pillow, uint8": ("webdataset_training", 1.7), "usual transforms": ("webdataset_usual_training", 2.5)}
        contenders = {"ours": lambda: self.speed(steps // 3, model=NEAR_EMPTY, steps=steps)}
        contenders |= {title: functools.partial(peer, name) for title, (name, _) in peers.items()}
        rates = alternate(contenders, self.rounds)
        work = "Full-size photographs through `vitrail run` into a near-empty model"
        return [
            Row(work, f"webdataset + DataLoader, {title}, same model", rates["ours"], rates[title], "images/s", goal)
            for title, (_, goal) in peers.items()
        ]

    def real_model(self):
        import torch

        size, steps = 16, 6 if self.quick else 20

        def bare():
            with bare_learner(size, "ViT-Ti/16", classes=10) as learner:
                images, targets = torch.randn(size, 3, 224, 224), torch.eye(10)[torch.arange(size) % 10]
                batch = {"image": images, "targets": targets, "weights": torch.ones(size)}
                times = [(learner.step(step, batch), time.time())[1] for step in range(1, steps // 2 + 3)][2:]
            return size * (len(times) - 1) / (times[-1] - times[0])

        def ours():
            return self.speed(steps // 2, model="ViT-Ti/16", steps=steps, batch_size=size)

        rates = alternate({"ours": ours, "bare": bare}, self.rounds)
        work = "ViT-Ti/16 at 224 px through `vitrail run`"
        return [Row(work, "our bare step on a fixed batch", *rates.values(), "images/s", 0.9)]

    def commands(self):
        def seconds(*arguments):
            started = time.monotonic()
            subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
            return time.monotonic() - started

        file, _ = self.job(model="ViT-B/16", steps=1)
        short = alternate({"help": lambda: seconds("--help"), "plan": lambda: seconds("plan", file)}, 5)
        return [
            Row("`vitrail --help`", "the target", short["help"], 0.5, "s", 1, False),
            Row("`vitrail plan` on an indexed dataset", "the target", short["plan"], 5, "s", 1, False),
        ]

    def start_and_restart(self, forks):
        """Seconds from the command to the first step, and from a worker's death to the next."""
        file, trial = self.job(model=NEAR_EMPTY, steps=10**5, checkpoint_every=20)

        def first_step(after):
            driver.wait_until(lambda: step_times(trial, after), "a step", pause=0.5)
            return step_times(trial, after)[0] - after

        started = time.time()
        with (
            contextlib.redirect_stdout(None),
            Driver(file, VITRAIL_THREADS="0", VITRAIL_FORK=str(int(forks))) as driver,
        ):
            start = first_step(started)
            driver.wait_until(lambda: len(step_times(trial)) > 50, "checkpoints", pause=0.5)
            (worker,) = driver.workers()
            worker.kill()
            return start, first_step(time.time())

    def start_up(self):
        restarts = {True: [], False: []}

        def measure(forks):
            start, restart = self.start_and_restart(forks)
            restarts[forks].append(restart)
            return start

        contenders = {"forked": functools.partial(measure, True), "not forked": functools.partial(measure, False)}
        starts, again = alternate(contenders, self.rounds).values(), map(statistics.median, restarts.values())
        peer = "workers started as Ray starts them"
        return [
            Row("`vitrail run` to its first step", peer, *starts, "s", None, False),
            Row("A worker's death to the next step", peer, *again, "s", None, False),
        ]

    def memory(self):
        steps = 1000 if self.quick else 5000
        stage = {"model": NEAR_EMPTY | {"name": "ViT-Ti/16"}, "resolution": 32, "batch_size": 8, "log_every": 10}
        file, trial = self.job(
            **stage, steps=steps + 1000, checkpoint_every=200, augment={"randaugment": True, "mixup": 0.2}
        )
        used = {}
        with contextlib.redirect_stdout(None), Driver(file, "resources.buffer_mb=16") as driver:
            driver.wait_until(driver.workers, "a worker", pause=1)
            (worker,) = driver.workers()
            while (step := max(journal.history(str(trial)).get("train/loss", [0]))) < steps:
                memory = worker.memory_info()
                used[step] = (memory.rss - memory.shared) / 2**20
                time.sleep(1)
        early, late = (
            statistics.median(megabytes for step, megabytes in used.items() if low <= step / steps <= low + 0.25)
            for low in (0.1, 0.75)
        )
        return [
            Row(
                f"A worker's own memory at the end of {steps:,} steps",
                "the same near their start",
                late,
                early,
                "MiB",
                1.05,
                False,
            )
        ]


ROWS = ("empty_model", "real_model", "commands", "start_up", "memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="one short round")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VITRAIL_HOME"] = folder
        bench = Bench(Path(folder), arguments.quick)
        publish("whole_run", [row for name in arguments.rows or ROWS for row in getattr(bench, name)()])


if __name__ == "__main__":
    main()
