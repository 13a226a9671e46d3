"""What keeping freed memory is worth to a CPU worker: python -m benchmarks.allocator

Each turn is a new process that times ViT-Ti/16's step on 16 images, in CPU time.
"""

import functools
import subprocess
import sys
import time

from benchmarks.compare import Row, alternate, publish

IMAGES, STEPS = 16, 2


def measure(keeps):
    import torch

    from benchmarks.step import our_step
    from tests.jobs.local import alone
    from vitrail.jobs.worker.share import keep_freed_memory
    from vitrail.model.families import describe

    if keeps:
        keep_freed_memory()
    torch.set_num_threads(1)
    with alone() as world:
        step = our_step(describe("ViT-Ti/16"), IMAGES, world)
        step()
        started = time.process_time()
        for _ in range(STEPS):
            step()
    print(IMAGES * STEPS / (time.process_time() - started))


def in_new_process(keeps):
    code = f"from benchmarks.allocator import measure; measure({keeps})"
    return float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)


def main():
    rates = alternate({str(keeps): functools.partial(in_new_process, keeps) for keeps in (True, False)}, 3)
    publish("allocator", [Row("A step with `mallopt`", "glibc's defaults", *rates.values(), "images/CPU s", 1.03)])


if __name__ == "__main__":
    main()
