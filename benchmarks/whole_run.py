"""Speed and memory through the real commands: python -m benchmarks.whole_run [--quick] [ROW...]"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from tests.jobs.driver import COMMAND, Driver
from tests.jobs.samples import save
from vitrail.jobs.output import journal

BATCH_SIZE = 64
NEAR_EMPTY = {"name": "ViT-Ti/32", "width": 8, "depth": 1, "heads": 1, "mlp": 8}

BARE_TRAINER = """
import sys, tempfile, time
from pathlib import Path
from vitrail.cluster.ray.connect import connect

with tempfile.TemporaryDirectory() as folder, connect(None, log_file=Path(folder, "ray.log")):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def loop():
        import torch
        network = torch.nn.Linear(8, 2)
        optimizer = torch.optim.AdamW(network.parameters())
        network(torch.ones(1, 8)).sum().backward()
        optimizer.step()
        Path(folder, "first-step").write_text(str(time.time()))

    TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=1), run_config=RunConfig(storage_path=folder)).fit()
    print(Path(folder, "first-step").read_text())
"""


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

    def step_times(self, **stage):
        """When each step of a whole `vitrail run` ended."""
        file, trial = self.job(**stage)
        subprocess.run([*COMMAND, "run", file], check=True, capture_output=True)
        records = (record for segment in journal.segments(str(trial)) for record in journal.read_segment(segment))
        return [record.time for record in records if "train/loss" in record.metrics]

    def speed(self, skipped, **stage):
        times = self.step_times(**stage)[skipped:]
        return stage.get("batch_size", BATCH_SIZE) * (len(times) - 1) / (times[-1] - times[0])

    def empty_model(self):
        def peer(name):
            command = [sys.executable, "-m", "benchmarks.peer_loaders", name, self.photos.home, "224", str(BATCH_SIZE)]
            return float(subprocess.run(command, input="8 2.5\n", capture_output=True, text=True).stdout.split()[-1])

        def ours():
            # A worker with a GPU has one thread. More would only spin, on the cores that decode.
            with mock.patch.dict(os.environ, VITRAIL_THREADS="1"):
                return self.speed(steps // 3, model=NEAR_EMPTY, steps=steps)

        steps = 150 if self.quick else 400
        peers = {"usual transforms": lambda: peer("webdataset_usual"), "Pillow, uint8": lambda: peer("webdataset")}
        rates = alternate({"ours": ours, **peers}, self.rounds)
        work = "Full-size photographs through `vitrail run` into a near-empty model"
        return [
            Row(work, f"webdataset + DataLoader, {name}, no model", rates["ours"], rates[name], "images/s", 1.7)
            for name in peers
        ]

    def real_model(self):
        import torch

        from tests.jobs.local import alone
        from vitrail.model.families import describe
        from vitrail.model.families.networks import initial_tensors
        from vitrail.model.objectives.classify import Classify
        from vitrail.model.training.parallel import place
        from vitrail.model.training.settings import Execution, Optimization
        from vitrail.model.training.step import Learner

        size, steps = 16, 6 if self.quick else 20

        def bare():
            architecture = describe("ViT-Ti/16", classes=10, pre_logits=True)
            with alone() as world:
                replica = place(architecture, initial_tensors(architecture, 0), Execution(), world)
                learner = Learner(replica, Optimization(steps), Classify(), size)
                batch = torch.randn(size, 3, 224, 224), torch.eye(10)[torch.arange(size) % 10], torch.ones(size)
                times = [(learner.step(step, *batch), time.time())[1] for step in range(1, steps // 2 + 3)][2:]
            return size * (len(times) - 1) / (times[-1] - times[0])

        def ours():
            return self.speed(steps // 2, model="ViT-Ti/16", steps=steps, batch_size=size)

        rates = alternate({"ours": ours, "bare": bare}, self.rounds)
        work = "ViT-Ti/16 at 224 px through `vitrail run`"
        return [Row(work, "our bare step on a fixed batch", *rates.values(), "images/s", 0.9)]

    def start_up(self):
        def seconds(*arguments):
            started = time.monotonic()
            subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
            return time.monotonic() - started

        def ours():
            started = time.time()
            return self.step_times(model=NEAR_EMPTY, steps=40)[0] - started

        def bare():
            started = time.time()
            return float(subprocess.check_output([sys.executable, "-c", BARE_TRAINER]).split()[-1]) - started

        file, _ = self.job(model="ViT-B/16", steps=1)
        short = alternate({"help": lambda: seconds("--help"), "plan": lambda: seconds("plan", file)}, 5)
        first = alternate({"ours": ours, "bare": bare}, self.rounds)
        return [
            Row("`vitrail --help`", "the target", short["help"], 0.5, "s", 1, False),
            Row("`vitrail plan` on an indexed dataset", "the target", short["plan"], 5, "s", 1, False),
            Row(
                "`vitrail run` to its first step",
                "a bare `TorchTrainer`, plus 3 s",
                first["ours"],
                first["bare"] + 3,
                "s",
                1,
                False,
            ),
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


ROWS = ("empty_model", "real_model", "start_up", "memory")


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
