"""A step with dropout keyed by image, against one with torch's dropout and one with none.

python -m benchmarks.dropout [--quick]

On a CPU each is timed in this process's CPU time, on one thread. On a GPU they are compiled, and timed by the clock.
"""

import argparse
import time
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.compare import Row, alternate, publish
from benchmarks.step import our_step
from tests.jobs.local import alone
from vitrail.model.families import describe
from vitrail.model.families.vit import network


def torchs_dropout(x, rate, keys):
    return F.dropout(x, rate, keys is not None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    gpu, quick = torch.cuda.is_available(), parser.parse_args().quick
    count, steps, rounds = (128, 20, 5) if gpu else (2, 1, 1 if quick else 11)
    clock = (lambda: torch.cuda.synchronize() or time.perf_counter()) if gpu else time.process_time
    torch.set_num_threads(1)

    def contender(rate, dropout):
        step = our_step(describe("ViT-B/16", dropout=rate), count, world, compiled=gpu)

        def seconds():
            with mock.patch.object(network, "dropout", dropout):
                started = clock()
                for _ in range(steps):
                    step()
                return (clock() - started) / steps

        return seconds

    with alone("cuda:0" if gpu else "cpu") as world:
        kinds = {"keyed": (0.1, network.dropout), "torch": (0.1, torchs_dropout), "none": (0, network.dropout)}
        contenders = {name: contender(*kind) for name, kind in kinds.items()}
        for warm_up in contenders.values():
            warm_up()
        found = alternate(contenders, rounds)
    work = f"ViT-B/16 step with `dropout: 0.1`, {count} images"
    rows = [
        Row(work, "torch's dropout", found["keyed"], found["torch"], "s", 1.03, higher_is_better=False),
        Row(work, "No dropout", found["keyed"], found["none"], "s", None, higher_is_better=False),
    ]
    publish("dropout", rows)


if __name__ == "__main__":
    main()
