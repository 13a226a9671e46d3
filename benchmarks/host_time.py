"""The host's time for a training step with `cuda_graphs`, beside the same without. It needs no GPU.

python -m benchmarks.host_time [--suite fake|narrow] [--parallel ddp|fsdp|hsdp]

`fake` is ViT-B/16 on fake CUDA tensors, where every operation costs the host many times what a real one does.
`narrow` is its twelve blocks at a width of 32 on the CPU, where operations are real and compute next to nothing.
No kernel is launched in either, and no byte is sent. A CUDA graph's replay is an empty call.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import itertools
import time

import torch
import torch._dynamo

from benchmarks.compare import Row, alternate, publish
from tests import fake_cuda
from tests.pipeline.pictures import batch_of
from vitrail.model.families import describe
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.replay import WARM_UP
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment

WORKERS = 256
NARROW = {"width": 32, "heads": 2, "mlp": 32, "resolution": 16, "classes": 8}
_COMPILE = torch.nn.Module.compile


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    parallel: str
    compile: bool

    @property
    def work(self):
        network = "ViT-B/16 on fake tensors" if self.suite == "fake" else "Twelve narrow blocks on the CPU"
        return f"{network}, {self.parallel}, {'compiled' if self.compile else 'eager'}"


CASES = [
    Case("fake", "ddp", True),
    Case("fake", "fsdp", True),
    Case("narrow", "ddp", False),
    Case("narrow", "hsdp", False),
]

_held, _steps = contextlib.ExitStack(), []  # in each contender's process


def prepare(case, cuda_graphs):
    """Inductor needs a card, so compiled blocks run the operations of their forward and backward graphs one by one."""
    _held.close()
    torch.nn.Module.compile = functools.partialmethod(_COMPILE, backend="aot_eager")
    Execution.replays = lambda self, gpu: self.cuda_graphs
    device, sizes, images = ("cuda:0", {}, 16) if case.suite == "fake" else ("cpu", NARROW, 1)
    world = _held.enter_context(fake_cuda.world(WORKERS, device=device))
    precision, a = "bf16" if case.suite == "fake" else "fp32", describe("ViT-B/16", **sizes)
    execution = Execution(precision, case.parallel, case.compile, cuda_graphs=cuda_graphs)
    learner = Learner(
        load_replica(a, [], execution, world), Optimization(10**6), ClassificationLoss(), images * WORKERS
    )
    with torch.no_grad():
        for parameter in learner.optimizer.parameters.values():
            parameter.fill_(0.01)
    shapes = {"image": (3, a.resolution, a.resolution), "targets": (a.classes,), "weights": ()}
    inputs, numbers = {name: torch.ones(images, *shapes[name], device=device) for name in shapes}, itertools.count(1)
    _steps[:] = [lambda: learner.step(next(numbers), inputs)]
    milliseconds(WARM_UP + 2 if cuda_graphs else 2)
    gc.collect()
    gc.freeze()  # a collection of all that torch has imported takes longer than a step


def milliseconds(calls, step=None):
    """Of CPU time, for one call."""
    step, started = step or _steps[0], time.process_time()
    for _ in range(calls):
        step()
    return 1000 * (time.process_time() - started) / calls


def augmentation_milliseconds(images):
    batch, settings = batch_of(images, side=4), Augmentation(flip=True, randaugment=RandAugment(2, 10), mixup=0.2)
    pixels, steps = torch.from_numpy(batch.images), itertools.count(1)
    return milliseconds(200, lambda: augment(dataclasses.replace(batch, step=next(steps)), pixels, settings, 10))


def compare(cases, graphed, plain):
    for case in cases:
        graphed(prepare, case, cuda_graphs=True)
        plain(prepare, case, cuda_graphs=False)
        calls, rounds = (1, 5) if case.suite == "fake" else (2, 25)
        timers = {"graphed": graphed, "plain": plain}
        found = alternate({name: functools.partial(call, milliseconds, calls) for name, call in timers.items()}, rounds)
        yield Row(f"{case.work}, `cuda_graphs`", "without it", *found.values(), "ms", None, higher_is_better=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=["fake", "narrow"])
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "hsdp"])
    asked = parser.parse_args()
    cases = [case for case in CASES if asked.suite in (None, case.suite) and asked.parallel in (None, case.parallel)]
    with fake_cuda.process() as graphed, fake_cuda.process() as plain:
        publish("host_time", list(compare(cases, graphed, plain)))
    for images in (16, 128) if asked.suite != "fake" else ():
        print(f"RandAugment and mixup of {images} images of 4 px: {augmentation_milliseconds(images):.2f} ms")


if __name__ == "__main__":
    main()
