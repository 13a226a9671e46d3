"""The GPU and all-reduce checks. The kernels run on the CPU, and the GPUs' answers are made up."""

import itertools
import math
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import torch

from tests.jobs.doctor.machines import Here, Spawned, machine, raising
from vitrail.jobs.doctor import gpus, kernels, network

LOG = """\
n1:41:97 [7] NCCL INFO Channel 00/0 : 7[7] -> 6[6] via P2P/CUMEM/read
n1:41:97 [7] NCCL INFO Channel 01/0 : 7[7] -> 8[0] [send] via NET/{}
"""


def test_bf16_alone_is_well_within_the_limit_and_a_wrong_kernel_is_not(monkeypatch):
    assert 0 < kernels.disagreement("cpu") < gpus.MOST_ERROR / 3
    real = torch.nn.functional.scaled_dot_product_attention

    def wrong(query, *rest, **named):
        return real(query.flip(-2) if query.dtype == torch.bfloat16 else query, *rest, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrong)
    assert kernels.disagreement("cpu") > gpus.MOST_ERROR


@pytest.mark.gpu
def test_this_gpu_passes():
    card = gpus.Gpu(torch.cuda.get_device_name(), *kernels.product_rate("cuda"), kernels.disagreement("cuda"))
    assert [check.status for check in gpus.judge([], {"here": card}, {})] == ["ok", "ok"]


def tried(machines, **odd):
    """Both checks, and what each GPU was told is visible. GPU 1 of node b answers as `odd` says."""
    numbers, seen = {each.name: itertools.count() for each in machines}, {}

    def start(where, gpu):
        own = str(next(numbers[where.name]))
        usual = {
            "held_gpu": lambda: own,
            "open_gpu": lambda visible, _: seen.setdefault((where.name, own), visible) and "H100",
            "product_rate": lambda _: (700.0, True),
            "disagreement": lambda _: 0.004,
        }
        return Here(where, **usual | (odd if (where.name, own) == ("b", "1") else {}))

    _, cards, errors = gpus.measure(machines, start)
    return *gpus.judge(machines, cards, errors), seen


def test_healthy_gpus_each_see_their_own_nodes_others():
    rate, agreement, seen = tried([machine("a", gpus=3), machine("b", gpus=2)])
    assert (rate.status, agreement.status, rate.detail) == ("ok", "ok", "5 x H100: 700 TFLOP/s in bf16.")
    assert seen["a", "2"] == ["0", "1", "2"] and seen["b", "0"] == ["0", "1"]


@pytest.mark.parametrize(
    ("odd", "statuses", "words"),
    [
        ({"product_rate": lambda _: (490.0, True)}, ("warning", "ok"), "b GPU 1 is slower: 70% of the others"),
        ({"product_rate": lambda _: (700.0, False)}, ("ok", "failed"), "b GPU 1: one product gave two results"),
        ({"disagreement": lambda _: 0.2}, ("ok", "failed"), "b GPU 1: it differs from the CPU by 20.0%"),
        ({"disagreement": lambda _: math.nan}, ("ok", "failed"), "b GPU 1: it differs"),
        ({"open_gpu": raising(RuntimeError("ECC error"))}, ("failed", "ok"), "b GPU 1: RuntimeError: ECC error"),
        ({"open_gpu": lambda *_: "A10", "product_rate": lambda _: (70.0, True)}, ("warning", "ok"), "accelerator"),
    ],
)
def test_the_odd_gpu_is_named(odd, statuses, words):
    rate, agreement, _ = tried([machine("a", gpus=2), machine("b", gpus=2)], **odd)
    assert (rate.status, agreement.status) == statuses and words in rate.detail + agreement.detail


def test_gpus_in_use_are_left_alone():
    rate, _, seen = tried([machine("a", gpus=8, busy={"GPU": 7})])
    assert len(seen) == 1 and rate.status == "warning" and "7 GPUs in use" in rate.detail


@pytest.mark.parametrize("count", range(3, 9))
def test_each_node_is_paired_with_two_others_and_one_at_a_time(count):
    rounds = network.pairings([f"n{i}" for i in range(count)])
    assert all(max(Counter(itertools.chain(*pairs)).values()) == 1 for pairs in rounds)
    met = Counter(itertools.chain(*{frozenset(pair) for pairs in rounds for pair in pairs}))
    assert len(met) == count and set(met.values()) == {2}


def reduced(links, log):
    """Two GPUs a node. A group goes at its slowest link's rate."""
    groups, places = {}, itertools.count()

    class Rank(Here):
        def call(self, function, *arguments):
            if function is kernels.meeting_place:
                return lambda _: next(places)
            groups.setdefault(arguments[0], []).append(links[self.machine.name])
            return lambda _: (min(groups[arguments[0]]), log)

    return network.check({f"{name}{i}": Rank(machine(name)) for name in links for i in (0, 1)}, "cuda")


@pytest.mark.parametrize("slow", "abcde")
def test_the_node_with_a_slow_link_is_named_and_its_neighbours_are_not(slow):
    check = reduced(dict.fromkeys("abcde", 300) | {slow: 90}, LOG.format("IB/3/GDRDMA"))
    assert check.status == "warning" and check.detail.startswith(f"{slow} is slower: 30%")
    assert check.detail.count("slower") == 1 and "90.00 GB/s among 10 GPUs on 5 nodes" in check.detail


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("IB/3/GDRDMA/Shared", "ok", "by NET/IB/GDRDMA, P2P"),
        ("AWS Libfabric/2", "ok", "by NET/AWS Libfabric, P2P"),
        ("Socket/0", "warning", "over TCP"),
    ],
)
def test_the_transport_is_read_from_nccls_log(line, status, words):
    check = reduced({"a": 5, "b": 5}, LOG.format(line))
    assert check.status == status and words in check.detail


def test_real_processes_reduce_together_and_then_in_pairs(monkeypatch):
    monkeypatch.setattr(network, "SLOW_SHARE", 0)  # they share cores with whatever else runs
    with ExitStack() as stack:
        ranks = {name: stack.enter_context(closing(Spawned(machine(name)))) for name in "abc"}
        for wait in [rank.call(kernels.product_rate, "cpu") for rank in ranks.values()]:
            assert wait(120)[1]
        check = network.check(ranks, "cpu")
    assert check.status == "ok" and "among 3 processes on 3 nodes (gloo, by TCP)" in check.detail
