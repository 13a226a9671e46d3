"""What exactness costs a coupled loss under micro-batches: python -m benchmarks.two_passes

The objective is the SimCLR of docs/extending.md. A step in four micro-batches, three of which run forward twice, is
timed against a step in one pass, in this process's CPU time.
"""

import functools
import itertools
import time

import torch

from benchmarks.compare import Row, alternate, publish
from benchmarks.objectives import learner_of
from tests.examples import python_example
from tests.jobs.local import alone
from vitrail.model.families import describe

IMAGES, ROUNDS = 16, 5


def main():
    torch.set_num_threads(1)
    exec(python_example("simclr.py"), names := {})
    a, steps = describe("ViT-S/16", classes=0, resolution=112), itertools.count(1)
    batch = {"views": torch.randn(IMAGES, 2, 3, a.resolution, a.resolution), "weights": torch.ones(IMAGES)}
    with alone() as world:
        learner = learner_of(names["SimCLR"](), a, IMAGES, world)

        def seconds(passes):
            started = time.process_time()
            learner.step(next(steps), batch, passes)
            return time.process_time() - started

        seconds(1)
        found = alternate({str(passes): functools.partial(seconds, passes) for passes in (1, 4)}, ROUNDS)
    work = f"SimCLR step of {a.name}, {IMAGES} images of {a.resolution} px, in 4 micro-batches"
    publish("two_passes", [Row(work, "one pass", found["4"], found["1"], "s", 1.4, higher_is_better=False)])


if __name__ == "__main__":
    main()
