"""The host's time for a training step, beside the first release's. Neither needs a GPU.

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
import importlib
import itertools
import sys
import tempfile
import time

import torch
import torch._dynamo

from benchmarks.compare import Row, alternate, publish, unpack_release
from tests import fake_cuda
from tests.pipeline.pictures import batch_of
from vitrail.model.training.replay import WARM_UP
from vitrail.model.training.settings import Execution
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
    cuda_graphs: bool = False  # ours; the release has none
    target: float | None = None

    @property
    def work(self):
        network = "ViT-B/16 on fake tensors" if self.suite == "fake" else "Twelve narrow blocks on the CPU"
        return f"{network}, {self.parallel}, {'compiled' if self.compile else 'eager'}"


CASES = [
    Case("fake", "ddp", True, target=0.5),
    Case("fake", "ddp", True, cuda_graphs=True, target=0.5),
    Case("fake", "fsdp", True, target=0.5),
    Case("narrow", "ddp", False),
    Case("narrow", "ddp", False, cuda_graphs=True),
    Case("narrow", "hsdp", False),
    Case("narrow", "hsdp", False, cuda_graphs=True),
]

_held, _steps = contextlib.ExitStack(), []  # in each contender's process


def become(folder):
    """From here on, `vitrail` is the one in this folder."""
    for name in [name for name in sys.modules if name.split(".")[0] == "vitrail"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    torch._dynamo.config.optimize_ddp = False  # blocks cut at buckets do not run on fake tensors; whole, they cost less
    assert importlib.import_module("vitrail.model.step").__file__.startswith(folder)


def our_learner(world, sizes, execution, images):
    from vitrail.model.families import describe
    from vitrail.model.objectives.classify import Classify
    from vitrail.model.training.parallel import place
    from vitrail.model.training.settings import Optimization
    from vitrail.model.training.step import Learner

    replica = place(a := describe("ViT-B/16", **sizes), [], Execution(**execution), world)
    return a, Learner(replica, Optimization(10**6), Classify(), images)


def released_learner(world, sizes, execution, images):
    from vitrail.model.architecture import describe
    from vitrail.model.parallel import place
    from vitrail.model.settings import Execution, Objective, Optimization
    from vitrail.model.step import Learner
    from vitrail.model.team import Team

    team = Team(0, world.size, world.node_size, world.device, world.host_group, world.background_group)
    replica = place(a := describe("ViT-B/16", **sizes), [], Execution(**execution), team)
    return a, Learner(replica, Optimization(10**6), Objective(), images)


def prepare(learner_of, case, **options):
    """Inductor needs a card, so compiled blocks run the operations of their forward and backward graphs one by one."""
    _held.close()
    torch.nn.Module.compile = functools.partialmethod(_COMPILE, backend="aot_eager")
    Execution.replays = lambda self, gpu: self.cuda_graphs
    device, sizes, images = ("cuda:0", {}, 16) if case.suite == "fake" else ("cpu", NARROW, 1)
    world = _held.enter_context(fake_cuda.world(WORKERS, device=device))
    execution = {"precision": "bf16" if case.suite == "fake" else "fp32", "parallel": case.parallel}
    a, learner = learner_of(world, sizes, execution | {"compile": case.compile} | options, images * WORKERS)
    with torch.no_grad():
        for parameter in learner.optimizer.parameters.values():
            parameter.fill_(0.01)
    shapes = (3, a.resolution, a.resolution), (a.classes,), ()
    inputs, numbers = [torch.ones(images, *shape, device=device) for shape in shapes], itertools.count(1)
    _steps[:] = [lambda: learner.step(next(numbers), *inputs)]
    milliseconds(WARM_UP + 2 if options else 2)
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


def compare(cases, ours, theirs):
    prepared = None
    for case in cases:
        ours(prepare, our_learner, case, **{"cuda_graphs": True} if case.cuda_graphs else {})
        if prepared != (prepared := case.work):
            theirs(prepare, released_learner, case)
        calls, rounds = (1, 5) if case.suite == "fake" else (2, 25)
        timers = {"ours": ours, "release": theirs}
        found = alternate({name: functools.partial(call, milliseconds, calls) for name, call in timers.items()}, rounds)
        peer = "the release, which has no graphs" if case.cuda_graphs else "the release, likewise"
        work = case.work + ", `cuda_graphs`" * case.cuda_graphs
        yield Row(work, peer, found["ours"], found["release"], "ms", case.target, higher_is_better=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=["fake", "narrow"])
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "hsdp"])
    asked = parser.parse_args()
    cases = [case for case in CASES if asked.suite in (None, case.suite) and asked.parallel in (None, case.parallel)]
    with tempfile.TemporaryDirectory() as folder, fake_cuda.process() as ours, fake_cuda.process() as theirs:
        unpack_release(folder)
        theirs(become, folder)
        publish("host_time", list(compare(cases, ours, theirs)))
    for images in (16, 128) if asked.suite != "fake" else ():
        print(f"RandAugment and mixup of {images} images of 4 px: {augmentation_milliseconds(images):.2f} ms")


if __name__ == "__main__":
    main()
