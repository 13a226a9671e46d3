import os
import threading
from contextlib import closing
from dataclasses import replace
from itertools import islice

import psutil
import pytest

from tests.nodes import is_alive
from tests.pipeline import numbered
from tests.pipeline.numbered import assert_same, train_sampler
from tests.servers import wait_for
from vitrail.errors import RunError, UserError
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.pack.writer import write_shard
from vitrail.pipeline.sampling.sampler import EvalSampler, StreamOptions

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("minio", "ray_cluster")]

ON_RAY = StreamOptions(buffer_mb=2, readers=2, in_process_seconds=0)  # chunks of 28 images at 64 px
ENDLESS = range(1, 10**9)


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    def image(number):
        return b"junk" if number % 25 == 3 else numbered.image(number)

    dataset = numbered.dataset(tmp_path_factory.mktemp("uneven"), [100, 3, 0, 47], image=image, read_run=4)
    return train_sampler(dataset, batch_size=64, resolution=64)


@pytest.fixture
def delivered(monkeypatch):
    """The chunks that have come back from Ray."""
    from vitrail.pipeline.loading.ray_data import loader

    chunks, from_block = [], loader.from_block
    monkeypatch.setattr(loader, "from_block", lambda *args: chunks.append(args[1]) or from_block(*args))
    return chunks


@pytest.mark.parametrize("slots", [range(64), range(6, 12), range(64, 64)], ids=["split steps", "joined", "empty"])
def test_the_stream_gives_what_reading_gives(sampler, slots, delivered):
    steps = range(1_000_000, 1_000_010)
    assert_same(stream(sampler, steps, slots, ON_RAY), read(sampler, steps, slots))
    assert sum(len(chunk.steps) * len(chunk.slots) for chunk in delivered) == len(steps) * len(slots)


def test_repeats_stream_as_they_are_read(sampler):
    repeated, steps, slots = replace(sampler, crops_per_image=3), range(1, 7), range(4, 50)
    assert_same(stream(repeated, steps, slots, ON_RAY), read(repeated, steps, slots))
    assert_same(stream(repeated, steps, slots[:4], ON_RAY), read(repeated, steps, slots[:4]))


def test_a_tiny_stream_is_read_in_process_and_a_longer_one_only_starts_there(sampler, delivered):
    steps, slots = range(1, 41), range(8)
    assert_same(stream(sampler, steps, slots, StreamOptions()), read(sampler, steps, slots))
    assert not delivered
    assert_same(stream(sampler, steps, slots, StreamOptions(in_process_seconds=0.015)), read(sampler, steps, slots))
    assert [step for chunk in delivered for step in chunk.steps] == list(steps[1:])


def test_segments_join_without_a_seam(sampler, monkeypatch):
    monkeypatch.setattr("vitrail.pipeline.loading.ray_data.loader.SEGMENT_CHUNKS", 5)
    assert_same(stream(sampler, range(1, 8), range(64), ON_RAY), read(sampler, range(1, 8), range(64)))


def test_a_mix_from_s3_and_disk_gives_what_disks_give(sampler, bucket, tmp_path):
    local, remote = (
        train_sampler(*sampler.datasets, numbered.dataset(place, [40, 9], first=500, label=lambda n: [1, n % 4 + 2]))
        for place in (tmp_path, bucket)
    )
    assert_same(stream(remote, range(1, 30), range(16), ON_RAY), read(local, range(1, 30), range(16)))


def test_a_paused_stream_fills_its_buffer_and_lets_an_evaluation_run(sampler, delivered):
    from vitrail.pipeline.loading.ray_data import loader

    evaluation = EvalSampler(sampler.datasets[0], 64, one_view(16, Crop("center")))
    with closing(stream(sampler, ENDLESS, range(8), ON_RAY)) as training:
        first = next(training)
        (segment,) = loader._segments.values()
        wait_for(lambda: len(delivered) > 5, "the buffer to fill")
        assert_same(stream(evaluation, range(1, 4), range(64), ON_RAY), read(evaluation, range(1, 4), range(64)))
        refusals, allows = [], segment._pace.allows
        segment._pace.allows = lambda chunk: allows(chunk) or refusals.append(chunk)
        wait_for(lambda: not segment.running and segment.chunks[segment.submitted] in refusals, "back-pressure")
        started = sum(len(chunk.steps) * len(chunk.slots) for chunk in segment.chunks[: segment.submitted])
        assert 2**20 < started * 3 * 64**2 <= 2 * 2**20
        assert_same([first, *islice(training, 39)], read(sampler, range(1, 41), range(8)))
    assert not loader._segments
    wait_for(lambda: not any("StreamingExecutor" in thread.name for thread in threading.enumerate()), "the end", 10)


def test_a_worker_that_holds_every_cpu_is_fed_by_processes_that_stay(sampler):
    import ray

    @ray.remote(num_cpus=ray.cluster_resources()["CPU"])
    class Worker:
        def train(self):
            return list(stream(sampler, range(1, 7), range(32), ON_RAY))

    def decoders():
        processes = psutil.Process().children(recursive=True)
        return [each for each in processes if each.status() != "zombie" and each.name().startswith("ray::IDLE")]

    worker = Worker.remote()
    assert_same(ray.get(worker.train.remote(), timeout=300), read(sampler, range(1, 7), range(32)))
    # Ray has no patience left for the decoders once it ends a process that became idle after them.
    elsewhere = ray.remote(num_cpus=0, runtime_env={"env_vars": {"ANOTHER_PROCESS": "1"}})
    later = psutil.Process(ray.get(elsewhere(lambda: os.getpid()).remote()))
    wait_for(lambda: not is_alive(later), "Ray to end an idle process", 60)
    assert decoders()
    assert not any("libtorch" in region.path for each in decoders() for region in each.memory_maps())
    ray.kill(worker)


def test_a_killed_decoding_process_costs_no_batch(sampler):
    with closing(stream(sampler, range(1, 13), range(64), ON_RAY)) as batches:
        before = list(islice(batches, 2))
        children = psutil.Process().children(recursive=True)
        doomed = [each for each in children if each.name().startswith(("ray::IDLE", "ray::Read"))]
        assert doomed
        for process in doomed:
            process.kill()
        assert_same([*before, *batches], read(sampler, range(1, 13), range(64)))


def test_reads_go_to_the_nodes_that_are_named(sampler):
    import ray

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = replace(ON_RAY, decode_nodes=here)
    assert_same(stream(sampler, range(1, 3), range(8), options), read(sampler, range(1, 3), range(8)))


def test_failures_leave_the_stream_as_plain_errors_that_name_the_shard(tmp_path, capfd):
    sampler = EvalSampler(numbered.dataset(tmp_path, [8, 8]), 8, one_view(128, Crop("squash")))
    write_shard(f"{tmp_path}/1.tar", [(f"s{n}", numbered.image(n + 1), "png", 0) for n in range(8, 16)])
    batches = stream(sampler, range(1, 3), range(8), ON_RAY)
    assert next(batches).ids.tolist() == list(range(8))
    with pytest.raises(UserError, match=rf"^{tmp_path}/1\.tar has changed") as changed:
        next(batches)
    os.remove(tmp_path / "0.tar")
    os.mkdir(tmp_path / "0.tar")
    with pytest.raises(RunError, match=rf"^Cannot read {tmp_path}/0\.tar") as failed:
        next(stream(sampler, range(1, 3), range(8), ON_RAY))
    assert (changed.type, failed.type) == (UserError, RunError)
    assert capfd.readouterr() == ("", "")


def test_a_batchs_images_are_never_copied_on_their_way_from_the_object_store(sampler, monkeypatch):
    from vitrail.pipeline.loading.ray_data import loader

    blocks, from_block = [], loader.from_block
    monkeypatch.setattr(loader, "from_block", lambda block, *rest: blocks.append(block) or from_block(block, *rest))
    (batch,) = stream(sampler, range(1, 2), range(64), ON_RAY)
    assert len(batch.arrays["image"]) == len(blocks) > 1
    for piece, block in zip(batch.arrays["image"], blocks, strict=True):
        assert piece.ctypes.data == block["array image"].chunk(0).buffers()[2].address
