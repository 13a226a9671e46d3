"""How long a checkpoint holds training up, beside a synchronous save: python -m benchmarks.checkpoint [--quick]"""

import argparse
import itertools
import shutil
import tempfile
import time

import torch.distributed.checkpoint as dcp

from benchmarks.compare import Row, alternate, publish
from tests.jobs.local import alone
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classify import Classify
from vitrail.model.training.checkpoint import Saver
from vitrail.model.training.parallel import place
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller network")
    architecture = describe("ViT-Ti/16" if parser.parse_args().quick else "ViT-B/16")
    with alone() as world, tempfile.TemporaryDirectory() as folder:
        replica = place(architecture, initial_tensors(architecture, 0), Execution(), world)
        learner = Learner(replica, Optimization(steps=1), Classify(), batch_size=1)
        saver, steps = Saver(f"{folder}/ours", 1, world), itertools.count(1)

        def ours():
            started = time.perf_counter()
            saver.save(next(steps), learner.state(), {})
            blocked = time.perf_counter() - started
            saver.wait()
            return blocked

        def synchronous():
            shutil.rmtree(f"{folder}/theirs", ignore_errors=True)
            started = time.perf_counter()
            dcp.save(learner.state(), checkpoint_id=f"{folder}/theirs")
            return time.perf_counter() - started

        seconds = alternate({"ours": ours, "synchronous": synchronous}, rounds=5)
        saver.close()
    work = f"Training held up by a checkpoint of {architecture.name} with AdamW, to a local disk"
    publish("checkpoint", [Row(work, "a synchronous `dcp.save`", *seconds.values(), "s", 0.2, higher_is_better=False)])


if __name__ == "__main__":
    main()
