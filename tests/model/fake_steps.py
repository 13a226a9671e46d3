"""A task's steps on fake CUDA tensors, from the uint8 batch to the moving average. Call these by `on_fake_cuda`."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests import fake_cuda
from vitrail.jobs.worker import run
from vitrail.jobs.worker.best import Best
from vitrail.model.families.external.foreign import Foreign
from vitrail.model.objectives.contrastive.objective import Siglip
from vitrail.model.training import parallel, sharding
from vitrail.model.training.step import infer
from vitrail.model.weights.store import Weights
from vitrail.pipeline.batch import Batch, one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.prefetch import augmented
from vitrail.pipeline.sampling.order import worker_slots


def inputs(slots, spec, classes):
    """A step's tensors, and what the loader holds beside them: this batch's pixels and the next one's."""
    count = len(slots)
    batch = Batch(1, slots, np.arange(count), np.ones(count, np.float32), {"labels": (np.zeros((count, 1), np.int32),)})
    pixels = [
        {name: torch.empty(count, *view.shape, dtype=torch.uint8, device="cuda") for name, view in spec.views.items()}
        for _ in range(2)
    ]
    tensors = augmented(batch, pixels[0], spec, classes) | {"weights": torch.ones(count, device="cuda")}
    if "values" in spec.fields:
        tensors["values"] = torch.empty(count, 1, dtype=torch.float64, device="cuda")
    if spec.tokenizer:
        tokens = torch.empty(count, spec.tokenizer.length, dtype=torch.int32, device="cuda")
        tensors |= {"tokens": tokens, "token_mask": tokens > 0}
    return tensors, pixels


def shard_on_device(root, units, execution, world):
    """FSDP moves a real tensor to the device by swapping its insides, which it cannot do to a fake one."""
    root._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(world.device))
    sharding.shard(root, units, execution, world)


@contextlib.contextmanager
def worker(task, workers=1):
    """Networks are given no tensors, and someone else's is still tried out on real ones."""
    prepare = Foreign.prepare

    def with_values(backbone):
        with _disable_current_modes():
            prepare(backbone)
        backbone._apply(lambda real: torch.empty(real.shape, dtype=real.dtype))

    no_tensors = mock.patch.object(run, "initial_tensors", lambda *_: [])
    no_weights = mock.patch.object(Weights, "adapted_to", lambda *_, **__: [])
    no_text = mock.patch.object(Siglip, "initialise", lambda _, modules, *__: modules.to_empty(device="cpu"))
    tried_out = mock.patch.object(Foreign, "prepare", with_values)
    moved_first = mock.patch.object(parallel, "shard", shard_on_device)
    with no_tensors, no_weights, no_text, tried_out, moved_first, fake_cuda.world(workers) as world:
        yield SimpleNamespace(world=world)


def step(task, learner, number):
    """Returns the step's result and its inputs."""
    sampler = task.training.sampler
    slots = worker_slots(sampler.batch_size, 0, learner.replica.world.size)
    given = inputs(slots, sampler.spec, task.label_classes)
    return learner.step(number, given[0], task.execution.passes(len(slots))), given


def observed(task):
    """What two steps and a pass of scoring give, by device and dtype; and the trained parameters with no gradient."""

    def note(what, tensor):
        found.setdefault(what, set()).add(f"{tensor.device.type} {str(tensor.dtype).removeprefix('torch.')}")

    def on_gradient(name, parameter):
        note("gradients", parameter.grad)
        waiting.discard(name)

    with worker(task) as context:
        learner, found = run.new_learner(task, task.training, context), {}
        replica, waiting = learner.replica, set(learner.optimizer.parameters)
        for name, parameter in learner.optimizer.parameters.items():
            parameter.register_post_accumulate_grad_hook(functools.partial(on_gradient, name))
        for unit in (*replica.backbone.units(), *getattr(replica.model.aux_modules, "blocks", ())):
            unit.register_forward_hook(lambda _, __, output: note("stream", tree_leaves(output)[0]))
        for number in (1, 2):
            result, _ = step(task, learner, number)
            note("result", result)
        for tensor in learner.state().values():
            if tensor.is_floating_point():
                note("state", tensor)
        side = task.card.architecture.resolution
        note("features", infer(replica, torch.empty(2, 3, side, side, device="cuda"))[0])
    return found, waiting


def peak(task, workers=1):
    """Bytes on the device at the worst moment of a step, the next batch's augmentation and a pass of scoring."""
    waits = mock.patch("torch.accelerator.current_stream", fake_cuda.Idle)  # FSDP's, for a prefetch that went unused
    with worker(task, workers) as context, waits, Tracker() as tracker:
        side, training = task.card.architecture.resolution, task.training
        if training:
            learner = run.new_learner(task, training, context)
            replica, held = learner.replica, [Best(training.keep_best, learner.weights, None)]
            batch = step(task, learner, 1)[1][0]
            held += inputs(range(len(batch["weights"])), training.sampler.spec, task.label_classes)
            del batch
        else:
            replica = run.load_replica(task.card.architecture, [], task.execution, context.world, "none")
        if task.scorings:
            scored = inputs(range(task.execution.scoring_batch_size), one_view(side, Crop("none")), 0)
            infer(replica, scored[0]["image"])
    return tracker.get_tracker_snapshot("peak")[context.world.device]["Total"]


class Tracker(MemTracker):
    """torch's count of live storages, without its slow breakdown by module, which allows one pass only."""

    def __enter__(self):
        self._mod_tracker = mock.MagicMock(is_bw=False)
        self._register_global_optimizer_hook = self._deregister_param_and_optimizer_hooks = lambda: None
        return super().__enter__()
