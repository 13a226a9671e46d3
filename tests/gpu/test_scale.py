"""A step as worker 0 of 256 takes it, on fake CUDA tensors: what it sends, what it waits for and what it compiles."""

import dataclasses
import itertools
from collections import Counter
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import fake_cuda
from tests.jobs.local import Reporter
from tests.pipeline.pictures import EVERYTHING, batch_of, saved, scene
from tests.traffic import Traffic
from vitrail.jobs.output.journal import history
from vitrail.jobs.task import Cadence, Task, Training
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.families import describe, sizes
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.pack.writer import write_shards
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation

WORKERS, NODE = 256, 8
BASE = describe("ViT-B/16")
SMALL = describe("ViT-Ti/8", classes=10, resolution=16, width=256, depth=2, heads=4, stochastic_depth=0.1, pool="mean")
HYBRID = describe("R26+ViT-Ti/8", classes=10, resolution=32, width=256, depth=1, heads=4, stages=[3], stem_width=32)


def stepper(world, a, execution, optimizer="adamw", images=5):
    """A function that takes a step of a new network."""
    replica = load_replica(a, [], execution, world)
    learner = Learner(replica, Optimization(100, optimizer, ema=0.9), ClassificationLoss(), images * world.size)
    shapes = {"image": (3, a.resolution, a.resolution), "targets": (a.classes,), "weights": ()}
    batch = {name: torch.empty(images, *shape, device=world.device) for name, shape in shapes.items()}
    return lambda step: learner.step(step, batch, execution.passes(images))


def traffic_of(a, execution, optimizer="adamw"):
    with fake_cuda.world(WORKERS, NODE) as world:
        step = stepper(world, a, execution, optimizer)
        with Traffic() as seen:
            step(1)
    return seen.collectives, seen.waits


@pytest.mark.parametrize(
    ("parallel", "bf16_gather"), [("ddp", False), ("fsdp", False), ("hsdp", False), ("fsdp", True)]
)
def test_a_step_sends_the_least_that_its_strategy_needs_and_waits_for_nothing(on_fake_cuda, parallel, bf16_gather):
    execution = Execution(parallel=parallel, compile=False, bf16_gather=bf16_gather)
    collectives, waits = on_fake_cuda(traffic_of, BASE, execution)
    assert not waits and {each.device for each in collectives} == {"cuda"}

    # Shards are gathered for the forward pass and again for the backward pass; replicas then average their shard.
    values, shards = sizes(BASE).parameters, {"ddp": 1, "hsdp": NODE, "fsdp": WORKERS}[parallel]
    among_shards = (2 * (2 if bf16_gather else 4) + 4) * values * (1 - 1 / shards)
    among_replicas = 2 * 4 * values / shards * (1 - shards / WORKERS)
    assert sum(each.bytes_sent for each in collectives) == pytest.approx(among_shards + among_replicas, rel=0.02)
    if parallel != "fsdp":  # what crosses the network, which under HSDP is a small part
        between_nodes = sum(each.bytes_sent for each in collectives if each.workers != NODE)
        assert between_nodes == pytest.approx(among_replicas, rel=0.03)

    units, gathered = BASE.depth + 1, torch.bfloat16 if bf16_gather else torch.float32
    expected = Counter({("allreduce", WORKERS, torch.float32): 1})  # DDP's gradients, or those that FSDP leaves whole
    if parallel != "ddp":
        expected.update({("allgather", shards, gathered): 2 * units, ("reducescatter", shards, torch.float32): units})
        expected.update({("allreduce", shards, torch.float32): 1})  # the gradients' norm
    if parallel == "hsdp":
        expected.update({("allreduce", WORKERS // NODE, torch.float32): units})
    assert Counter((each.kind, each.workers, each.dtype) for each in collectives) == expected


@pytest.mark.parametrize("parallel", ["ddp", "hsdp"])
def test_micro_batches_send_no_more_between_nodes(on_fake_cuda, parallel):
    def between_nodes(micro_batch_size):
        execution = Execution(parallel=parallel, compile=False, micro_batch_size=micro_batch_size)
        return sorted(each.values for each in on_fake_cuda(traffic_of, SMALL, execution)[0] if each.workers != NODE)

    assert between_nodes(3) == between_nodes(None) != []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimiser_waits_for_the_device_or_speaks_through_the_host(on_fake_cuda, name):
    collectives, waits = on_fake_cuda(traffic_of, SMALL, Execution(parallel="hsdp", compile=False), name)
    assert not waits and {each.device for each in collectives} == {"cuda"}


def traffic_of_the_loop(task):
    """The groups that the training thread used in each turn of the loop, the host's groups, and the logged steps."""
    marks = []
    with fake_cuda.world(WORKERS, NODE, "cpu") as world, Traffic() as seen:
        run_task(task, WorkerContext(world, read, Reporter(), on_batch=lambda: marks.append(len(seen.collectives))))
        hosts = {each.group_name for each in (world.host_group, world.background_group, world.exchange_group)}
    turns = [{each.group for each in seen.collectives[start:stop]} for start, stop in itertools.pairwise(marks)]
    return turns, hosts, list(history(task.folder)["train/loss"])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "hsdp"])
def test_after_its_first_step_the_real_loop_waits_for_no_exchange_between_hosts(on_fake_cuda, parallel, tmp_path):
    """With tensors on the CPU, since the loop logs their values."""
    samples = ((f"{i}", saved(scene(16, 16, seed=i)), "jpg", i) for i in range(4))
    dataset = Dataset("scenes", write_shards(samples, str(tmp_path / "shards")))
    sampler = TrainSampler((dataset,), (1,), 2 * WORKERS, 0, one_view(16, Crop("none"), Augmentation(flip=True)))
    training = Training(sampler, Optimization(8, "sgd", lr=0), Cadence(log_every=1))
    card, execution = Card(dataclasses.replace(SMALL, depth=1)), Execution(parallel=parallel)
    task = Task(str(tmp_path / "run"), card, training=training, steps=8, execution=execution)
    (first, *later), hosts, logged = on_fake_cuda(traffic_of_the_loop, task)
    assert first & hosts and logged == [*range(1, 9)]
    assert len(later) == 6 and all(groups and not groups & hosts for groups in later)


def waits_of_augmentation():
    settings = dataclasses.replace(EVERYTHING, three_augment=True, color_jitter=0.3, erasing=0.5, cutmix=1)
    batch = batch_of(128, side=8)
    with fake_cuda.world() as world, Traffic() as seen:
        images, _ = augment(batch, send(batch.images, world.device), settings, 10)
        found = list(seen.waits)
        images.cpu()
        torch.ones(1).to(world.device)
    return found, seen.waits


def test_no_transform_waits_for_the_device(on_fake_cuda):
    found, with_two_copies = on_fake_cuda(waits_of_augmentation)
    assert not found and len(with_two_copies) == 2


def groups_after_each_stage():
    with fake_cuda.world(WORKERS, NODE) as world:
        counts = []
        for _ in range(3):
            load_replica(SMALL, [], Execution(parallel="hsdp", compile=False), world)
            counts.append(dist.get_pg_count())
    return counts


def test_later_stages_make_no_more_process_groups(on_fake_cuda):
    assert len(set(on_fake_cuda(groups_after_each_stage))) == 1


def compiled(a, execution, steps):
    """For each graph: the step that compiled it, its operators, and whether its shapes are fixed."""
    graphs, number = [], 0

    def backend(graph, inputs):
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        operators = {getattr(node.target, "__name__", "") for part in parts for node in part.graph.nodes}
        graphs.append((number, operators, not any(isinstance(each, torch.SymInt) for each in inputs)))
        return graph.forward

    counting = partialmethod(torch.nn.Module.compile, backend=backend)
    with fake_cuda.world(WORKERS, NODE) as world, mock.patch.object(torch.nn.Module, "compile", counting):
        step = stepper(world, a, execution)
        for number in range(1, steps + 1):
            step(number)
    return graphs


@pytest.mark.parametrize(("parallel", "checkpointing"), [("ddp", False), ("fsdp", True), ("hsdp", False)])
def test_blocks_compile_whole_in_the_first_step_and_never_again(on_fake_cuda, parallel, checkpointing):
    graphs = on_fake_cuda(compiled, SMALL, Execution(parallel=parallel, activation_checkpointing=checkpointing), 20)
    assert [(step, fixed) for step, _, fixed in graphs] == [(1, True)]  # which both blocks share
    [(_, operators, _)] = graphs
    assert {"layer_norm", "gelu"} <= operators and ("tag_activation_checkpoint" in operators) == checkpointing


def test_uneven_micro_batches_compile_once_for_each_size(on_fake_cuda):
    wide = dataclasses.replace(SMALL, depth=1, mlp=2**15, dropout=0.1)  # past one of DDP's buckets
    graphs = on_fake_cuda(compiled, wide, Execution(micro_batch_size=3), 2)
    assert [(step, fixed) for step, _, fixed in graphs] == [(1, True)] * 2


def test_a_hybrids_stem_is_compiled_and_recomputed(on_fake_cuda):
    graphs = on_fake_cuda(compiled, HYBRID, Execution(activation_checkpointing=True), 1)
    assert sum({"conv2d", "tag_activation_checkpoint"} <= operators for _, operators, _ in graphs) == 2
