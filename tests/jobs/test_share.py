"""A worker's default readers and buffer."""

import pickle

import pytest
import torch

from tests.jobs.samples import TINY, digits_job, save, task_of
from vitrail.cluster.nodes import Node
from vitrail.jobs.task import WorkerConfig
from vitrail.jobs.worker.share import Seat, network_share, take_share

NODES = [Node({"CPU": 16, "GPU": 8}), *[Node({"CPU": 64}, {"role": "decode"})] * 3]


def share(cores=96, store_mb=100_000, here=8, workers=16, readers=None, decode_nodes=None):
    said, config = [], WorkerConfig(1, torch.get_num_threads(), readers, 512, decode_nodes)
    seat = Seat("gpu-7", cores, store_mb * 2**20, here, workers, gpu=True)
    return take_share(seat, config, lambda: NODES, said.append), said


@pytest.mark.parametrize(
    ("settings", "readers"),
    [
        ({}, 13),
        ({"cores": 16, "decode_nodes": {"role": "decode"}}, 13),
        ({"cores": 192, "here": 1, "workers": 1}, 33),
        ({"readers": 50}, 50),
    ],
)
def test_readers_follow_the_cores_that_decode(settings, readers):
    options, said = share(**settings)
    assert (options.readers, options.buffer_mb, said) == (readers, 512, [])


@pytest.mark.parametrize(
    ("model", "decode_nodes", "threads"),
    [
        ("ViT-Ti/16", None, 4),
        (TINY | {"name": "ViT-Ti/32", "width": 4}, None, 2),
        (TINY | {"name": "ViT-Ti/32", "width": 4}, {"role": "decode"}, 4),
    ],
)
def test_a_light_network_leaves_cores_to_the_readers_beside_it(digits, tmp_path, model, decode_nodes, threads):
    job = save(digits_job(digits, tmp_path, model=model, resolution=224), tmp_path / "job.yaml")
    seat, before = Seat("host", 4, 2**40, 1, 1, gpu=False), torch.get_num_threads()
    config = WorkerConfig(1, None, None, 512, decode_nodes)
    take_share(seat, config, lambda: NODES, print, network_share(task_of(job, tmp_path)))
    found = torch.get_num_threads()
    torch.set_num_threads(before)
    assert found == threads


def test_a_counted_cost_travels_with_its_task(digits, tmp_path, monkeypatch):
    task = task_of(digits_job(digits, tmp_path, model={"factory": "tests.jobs.networks:build"}), tmp_path)
    share, order = network_share(task), pickle.dumps(task)
    monkeypatch.delattr("tests.jobs.networks.build")
    assert network_share(pickle.loads(order)) == share < 1


def test_a_buffer_that_would_spill_is_cut_aloud():
    options, [message] = share(store_mb=200, here=2)
    assert options.buffer_mb == 33
    assert "gpu-7 holds 200 MiB" in message and "buffers 33 MiB and not resources.buffer_mb (512)" in message
