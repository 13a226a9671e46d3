"""`cuda_graphs`, `bf16_gather` and `bf16_residual`, as far as a CPU can show what they compute."""

import contextlib
import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import fake_cuda
from tests.gpu.test_scale import NODE, SMALL, WORKERS, stepper
from tests.jobs import local
from tests.traffic import Traffic
from vitrail.errors import UserError
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training import replay
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner

TINY = describe(
    "ViT-Ti/4", classes=5, resolution=8, width=16, depth=2, heads=2, mlp=32, stochastic_depth=0.2, dropout=0.1
)


def trained(world, execution, steps, a=TINY):
    """Each step's results, and the last weights. Every step has other images and another rate."""
    replica = load_replica(a, initial_tensors(a, 0), execution, world)
    learner = Learner(replica, Optimization(steps, lr=0.01, ema=0.5), ClassificationLoss(), 6 * world.size)
    generator, results = torch.Generator().manual_seed(world.rank), []
    for step in range(1, steps + 1):
        shapes = {"image": (3, 8, 8), "targets": (5,), "weights": ()}
        batch = {name: torch.rand(6, *shape, generator=generator) for name, shape in shapes.items()}
        results.append(learner.step(step, batch, execution.passes(6)))
    return torch.stack(results), replica.whole_tensors()


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the memory and with the numbers that they first had."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **named or {})
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.operations.append((operator, arguments, named or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, arguments, named, result in self.operations:
            for held, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **named)), strict=True):
                if isinstance(held, torch.Tensor):
                    held.copy_(new)


@pytest.fixture
def graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Execution, "replays", lambda self, gpu: self.cuda_graphs)
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(replay, "WARM_UP", 1)
    monkeypatch.setattr(replay, "_stream", fake_cuda.Idle)
    monkeypatch.setattr(torch.cuda, "current_stream", fake_cuda.Idle)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_replaying_one_steps_operations_gives_every_later_step(graphs_on_the_cpu, micro_batch_size):
    plain = Execution(micro_batch_size=micro_batch_size)
    with local.alone() as world:
        expected, replayed = (trained(world, dataclasses.replace(plain, cuda_graphs=on), 6) for on in (False, True))
    assert Graph.replays == 5
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)


def test_a_network_that_cannot_be_recorded_is_explained(graphs_on_the_cpu):
    def passes(_):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for it")

    recorder = replay.Replay([], torch.device("cpu"))
    recorder(lambda _: None, [])
    with pytest.raises(UserError, match=r"Turn it off\. CUDA said: .* capturing$"):
        recorder(passes, [])


def collectives_around_a_replay(parallel):
    with fake_cuda.world(WORKERS, NODE) as world, pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "WARM_UP", 1)
        step = stepper(world, SMALL, Execution(parallel=parallel, compile=False, cuda_graphs=True))
        step(1)
        with Traffic() as recording:
            step(2)
        with Traffic() as replaying:
            step(3)
    return recording.waits + replaying.waits, len(recording.collectives), [e.values for e in replaying.collectives]


@pytest.mark.parametrize(("parallel", "outside"), [("ddp", []), ("fsdp", [1])])
def test_a_graph_holds_the_gradients_exchange_and_only_their_norm_is_outside(on_fake_cuda, parallel, outside):
    waits, recorded, left = on_fake_cuda(collectives_around_a_replay, parallel)
    assert not waits and left == outside and recorded > len(outside)


def in_bf16_each_way(world):
    options = [{}, {"parallel": "fsdp", "bf16_gather": True}, {"bf16_residual": True}]
    return [trained(world, Execution("bf16", micro_batch_size=4, **each), 3) for each in options]


def test_a_bf16_gather_rounds_what_autocast_would_and_a_bf16_residual_rounds_more():
    (plain, weights), (gathered, gathered_weights), (residual, _) = local.together(2, in_bf16_each_way)
    torch.testing.assert_close(gathered, plain, rtol=1e-5, atol=0)
    assert {tensor.dtype for tensor in gathered_weights.values()} == {torch.float32}
    torch.testing.assert_close(gathered_weights["head.weight"], weights["head.weight"])
    torch.testing.assert_close(residual, plain, rtol=0.02, atol=0)
    assert not torch.equal(residual, plain)
