"""What the `auto` settings become on cards that this machine lacks, and which cards are refused."""

import dataclasses
import os
from types import SimpleNamespace

import pytest
import torch

from tests.jobs.local import Reporter, together
from tests.jobs.local import run as run_task
from tests.pipeline.pictures import saved, scene
from vitrail.errors import UserError
from vitrail.jobs.task import Paused, Reconfigure, Task, Training
from vitrail.jobs.worker import devices, memory
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.fallbacks import Fallbacks
from vitrail.model.families import describe
from vitrail.model.training.cards import has_kernels_for
from vitrail.model.training.host_buffer import HostBuffer
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.pack.writer import write_shards
from vitrail.pipeline.sampling.sampler import TrainSampler

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
H100 = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 * 2**30)
T4 = SimpleNamespace(name="T4", major=7, minor=5, total_memory=15 * 2**30)
P100 = SimpleNamespace(name="P100", major=6, minor=0, total_memory=16 * 2**30)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    samples = ((f"{i}", saved(scene(32, 32, seed=i)), "jpg", i % 4) for i in range(32))
    dataset = Dataset("scenes", write_shards(samples, str(tmp_path_factory.mktemp("shards"))))
    training = Training(TrainSampler((dataset,), (1,), 1024, 0, one_view(224, Crop("none"))), Optimization(6))
    task = Task("", Card(describe("ViT-B/16", classes=4)), training=training, steps=6)
    assert task.work.flops  # counted now, since it imports modules and some tests pretend that there are none
    return task


@pytest.fixture
def fitted(task, monkeypatch):
    """Return the task as workers with these cards settle it, and what they say."""

    def fit(*cards, **execution):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
        found = [devices.describe_device(context_of(rank, cards, [])) for rank in range(len(cards))]
        context = context_of(0, cards, found)
        return devices.fit_to_devices(task.with_execution(**execution), context)[0], " ".join(context.reporter.said)

    monkeypatch.setattr(devices, "compiler_lacks", list)
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: True)
    return fit


def context_of(rank, cards, found):
    world = {"rank": rank, "size": len(cards), "node_size": len(cards), "is_main": rank == 0}
    world = SimpleNamespace(**world, device=torch.device("cuda", rank), all_gather=lambda _: found)
    return WorkerContext(world, None, Reporter())


def test_a_new_card_gets_bf16_compilation_and_a_logged_size(fitted):
    task, said = fitted(H100)
    assert task.execution.uses_bf16(gpu=True) and task.execution.compile is None
    assert said == "micro_batch_size is 1024: 1 pass a step on each worker."


def test_all_workers_follow_the_least_able_card(fitted):
    task, said = fitted(H100, T4, bf16_residual=True)
    assert not task.execution.uses_bf16(gpu=True) and "fp32, since the T4 has no bf16" in said
    assert 8 * 2**30 < memory.worker_bytes(task, 2, 2) < 13 * 2**30
    assert fitted(T4, precision="bf16")[0].execution.uses_bf16(gpu=True)


def test_a_machine_that_cannot_compile_does_not_try(fitted, monkeypatch, tmp_path):
    assert fitted(H100, P100)[0].execution.compile is False
    monkeypatch.undo()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: True)
    task, said = fitted(H100)
    assert task.execution.compile is False and "lacks a C compiler" in said
    with pytest.raises(UserError, match=r"`compile: true` cannot be honoured: .* gcc"):
        fitted(H100, compile=True)


def test_any_other_failure_of_the_compiler_turns_it_off_unless_it_was_asked_for(task):
    def broken(graph, inputs):
        raise RuntimeError("cannot find -lcuda")

    def compile_with(**execution):
        world = SimpleNamespace(device=torch.device("cuda", 0))
        with Fallbacks(task.with_execution(**execution), world, 0).running(training=True):
            torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))

    with pytest.raises(Reconfigure, match="cannot find -lcuda") as raised:
        compile_with()
    assert raised.value.args[1] == {"compile": False}
    with pytest.raises(UserError, match=r"cannot find -lcuda.* Set `compile: false`"):
        compile_with(compile=True)


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((7, 0), CUDA_13, False),  # V100
        ((7, 5), CUDA_13, True),
        ((8, 9), CUDA_13, True),  # L4, by Ampere's binaries
        ((10, 3), CUDA_13, True),
        ((12, 0), ["sm_70", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100a", "compute_100a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_which_cards_a_build_of_torch_can_drive(capability, built_for, runs):
    assert has_kernels_for(capability, built_for) == runs


def test_a_worker_refuses_its_own_card_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
    with pytest.raises(UserError, match=r"no kernels for the V100 \(compute capability 7.0\).* CUDA 12.6"):
        devices.check_card(torch.device("cuda", 0))


def test_a_checkpoints_buffer_takes_its_own_size_and_holds_tensors_across_its_blocks():
    size = 5 * 2**20 + 48
    buffer = HostBuffer(size, pinned=False)
    assert [len(block) for block in buffer.blocks] == [4 * 2**20, 2**20, 48]
    matrix, count = torch.rand(2**10, 2**8 + 2**10).T, torch.tensor(7)
    buffer.put(16, matrix)
    buffer.put(size - 16, count)
    expected = bytes(16) + matrix.numpy().tobytes() + bytes(16) + count.numpy().tobytes() + bytes(8)
    assert torch.cat(buffer.blocks).numpy().tobytes() == expected


def test_a_workers_threads_use_its_own_gpu(monkeypatch):
    from vitrail.model.training.distributed import Distributed

    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with Distributed(3, 4, 4, torch.device("cuda", 3), None, None).new_thread("test") as thread:
        assert thread.submit(chosen.copy).result() == [torch.device("cuda", 3)]


def unbroken_and_resumed(world, whole, broken):
    run_task(whole, world)
    with pytest.raises(Paused):
        run_task(broken, world, pause_after=3)
    run_task(broken, world)
    return torch.are_deterministic_algorithms_enabled()


def test_with_deterministic_three_workers_resume_bit_for_bit(task, tmp_path):
    sampler = dataclasses.replace(task.training.sampler, batch_size=12, spec=one_view(32, Crop("none")))
    card = Card(describe("ViT-Ti/8", classes=4, resolution=32, depth=2))
    training, execution = dataclasses.replace(task.training, sampler=sampler), Execution(deterministic=True)
    small = dataclasses.replace(task, card=card, training=training, execution=execution)
    tasks = [dataclasses.replace(small, folder=os.fspath(tmp_path / name)) for name in ("whole", "broken")]
    is_still_on = together(3, unbroken_and_resumed, *tasks)
    whole, broken = ((tmp_path / name / "weights/model.safetensors").read_bytes() for name in ("whole", "broken"))
    assert whole == broken and not is_still_on
