import os
import subprocess
import sys
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pipeline import numbered
from tests.pipeline.numbered import assert_same, numbers, train_sampler
from tests.proxy import FAULTS, proxy
from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import CROP_DRAWS, decode
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.loading.chunks import Chunking, chunking, requests_per_step
from vitrail.pipeline.loading.local import batches, read, read_chunk
from vitrail.pipeline.pack.writer import write_shard
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import EvalSampler, StreamOptions
from vitrail.pipeline.sources.shards import Source


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return numbered.dataset(tmp_path_factory.mktemp("uneven"), [100, 3, 0, 47], read_run=4)


def on_workers(sampler, steps, workers):
    """For each step, the workers' batches."""
    ranks = [read(sampler, steps, worker_slots(sampler.batch_size, rank, workers)) for rank in range(workers)]
    return list(zip(*ranks, strict=True))


def joined(steps, name):
    return np.concatenate([getattr(batch, name) for step in steps for batch in step])


def test_shards_of_100_3_and_0_samples_give_every_image_with_its_label(uneven):
    steps = on_workers(train_sampler(uneven), range(1, 13), 1)
    ids = joined(steps, "ids")
    assert set(ids) == set(range(150))
    np.testing.assert_array_equal(numbers(joined(steps, "images")), ids)
    np.testing.assert_array_equal(joined(steps, "labels")[:, 0], numbered.label(ids))
    assert joined(steps, "weights").all()


@pytest.mark.parametrize("workers", [2, 3, 11])
def test_one_shard_gives_the_same_pixels_on_any_number_of_workers(tmp_path, workers):
    sampler = train_sampler(numbered.dataset(tmp_path, [40]), batch_size=15)
    alone, shared = on_workers(sampler, range(1, 7), 1), on_workers(sampler, range(3, 7), workers)
    for name in ("images", "labels", "ids"):
        np.testing.assert_array_equal(joined(shared, name), joined(alone[2:], name))


def test_a_photographs_crop_is_keyed_by_seed_step_and_slot(photos, tmp_path):
    with tarfile.open(photos) as archive:
        images = (member for member in archive if not member.name.endswith(".cls"))
        files = {member.name.partition(".")[0]: archive.extractfile(member).read() for member in images}
    dataset = Dataset("photos", open_index(Source((str(photos),)), write_under=str(tmp_path)))
    sampler = train_sampler(dataset, seed=5, resolution=64)
    (batch,) = read(sampler, range(9, 10), range(4, 10))
    expected = np.empty((64, 64, 3), np.uint8)
    for slot, image, labels in zip(batch.slots, batch.images, batch.labels, strict=True):
        shard, key, described = sampler.describe(9)[slot]
        decode(files[key], expected, Crop("inception"), uniform(5, "crop", 9, [slot], CROP_DRAWS)[0])
        np.testing.assert_array_equal(image, expected)
        assert (shard, described) == (str(photos), labels.tolist())


def test_shards_that_each_hold_one_class_give_mixed_batches(tmp_path):
    sampler = train_sampler(numbered.dataset(tmp_path, [150] * 8, label=lambda n: n // 150), batch_size=32)
    assert sampler.read_runs == (1,)
    labels = [batch.labels[:, 0] for batch in read(sampler, range(1, 11), range(32))]
    assert min(len(set(each)) for each in labels) >= 6
    assert np.mean(np.diff(labels, axis=0) == 0) < 0.25  # nor does a slot keep its class from step to step


@pytest.mark.parametrize(("samples", "workers"), [(101, 1), (101, 2), (101, 3), (5, 8)])
def test_evaluation_counts_each_sample_once(tmp_path, samples, workers):
    sampler = EvalSampler(numbered.dataset(tmp_path, [samples]), 12, one_view(8, Crop("squash")))
    steps = on_workers(sampler, range(1, sampler.steps + 1), workers)
    ids, weights, images = (joined(steps, name) for name in ("ids", "weights", "images"))
    assert ids.tolist() == [*range(samples), *[-1] * (sampler.steps * 12 - samples)]
    assert weights.sum() == samples
    assert numbers(images[:samples]).tolist() == list(range(samples))
    assert not images[samples:].any()
    assert (joined(steps, "labels")[samples:] == -1).all()


def test_evaluation_of_chosen_ids_keeps_their_order(uneven):
    (batch,) = read(EvalSampler(uneven, 4, one_view(8, Crop("center")), np.array([149, 7, 101])), range(1, 2), range(4))
    assert numbers(batch.images[:3]).tolist() == [149, 7, 101]
    assert batch.weights.tolist() == [1, 1, 1, 0]


def test_training_never_sees_its_holdout(uneven):
    train, holdout = replace(uneven, slice=(0, 0.8)), replace(uneven, slice=(0.8, 1))
    seen = numbers(joined(on_workers(train_sampler(train), range(1, 25), 1), "images"))
    held = numbers(next(read(EvalSampler(holdout, 30, one_view(8, Crop("squash"))), range(1, 2), range(30))).images)
    assert sorted([*set(seen), *held]) == list(range(150))


def test_a_mix_gives_each_datasets_images_and_labels(uneven, tmp_path):
    tagged = numbered.dataset(tmp_path, [30], first=1000, label=lambda n: [n % 3, 5], slice=(0, 0.5))
    sampler = train_sampler(uneven, tagged, weights=(3, 1))
    steps = on_workers(sampler, range(1, 9), 3)
    found = numbers(joined(steps, "images"))
    assert (found >= 1000).mean() == 0.25
    assert len(set(found[found >= 1000])) == 15
    assert joined(steps, "labels").tolist() == [[n % 3, 5] if n >= 1000 else [numbered.label(n), -1] for n in found]
    assert [key for _, key, _ in sampler.describe(1)] == [f"s{n}" for n in found[:16]]
    assert sampler.identity() == train_sampler(uneven, tagged, weights=(0.75, 0.25)).identity()
    assert requests_per_step(sampler, range(16), StreamOptions()) == 12 / 4 + 4 / 1
    with pytest.raises(UserError, match="must be above 0"):
        train_sampler(uneven, tagged, weights=(1, 0))


def test_bad_images_keep_their_slots_with_weight_zero_and_are_named(tmp_path):
    broken = {2: b"", 5: numbered.image(5)[:50], 6: b"<html>404</html>"}
    dataset = numbered.dataset(tmp_path, [8], image=lambda n: broken.get(n, numbered.image(n)))
    first, second = read(EvalSampler(dataset, 4, one_view(8, Crop("squash"))), range(1, 3), range(4))
    assert (first.weights.tolist(), second.weights.tolist()) == ([1, 1, 0, 1], [1, 0, 0, 1])
    assert numbers(second.images).tolist() == [4, 0, 0, 7]
    names = [[message.split(": ")[:2] for message in batch.bad] for batch in (first, second)]
    shard = f"{tmp_path}/0.tar"
    assert names == [[[shard, "sample s2"]], [[shard, "sample s5"], [shard, "sample s6"]]]


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.mark.parametrize("change", ["replaced", "cut", "emptied", "removed"])
def test_a_shard_that_changed_after_indexing_is_named(folder, change):
    sampler, shard = EvalSampler(numbered.dataset(folder, [6, 6]), 6, one_view(8, Crop("squash"))), f"{folder}/1.tar"
    if change == "replaced":  # with sound images at the very same offsets
        write_shard(shard, [(f"s{n}", numbered.image(n + 1), "png", 0) for n in range(6, 12)])
    elif change == "removed":
        storage.remove(shard)
    else:
        storage.write(shard, storage.read(shard)[: 5000 if change == "cut" else 100])
    assert numbers(next(read(sampler, range(1, 2), range(6))).images).tolist() == list(range(6))
    with pytest.raises(UserError, match=rf"{shard} has changed since it was indexed"):
        list(read(sampler, range(2, 3), range(6)))


def test_an_unreadable_shard_is_a_failure_that_names_it(tmp_path):
    sampler = train_sampler(numbered.dataset(tmp_path, [6]))
    os.remove(tmp_path / "0.tar")
    os.mkdir(tmp_path / "0.tar")
    with pytest.raises(RunError, match=rf"Cannot read {tmp_path}/0\.tar"):
        next(read(sampler, range(1, 2), range(16)))


@pytest.fixture
def network(minio, monkeypatch):
    """A proxy that S3 is reached through."""
    with proxy(minio) as between:
        monkeypatch.setenv("AWS_ENDPOINT_URL", between.url)
        yield between


def test_s3_on_a_slow_and_failing_network_gives_the_batches_of_a_disk(network, bucket, tmp_path):
    local, remote = (train_sampler(numbered.dataset(place, [2] * 60, read_run=2)) for place in (tmp_path, bucket))
    assert local.identity() == remote.identity()
    network.delay, network.failures = 0.03, 0.15
    assert_same(read(remote, range(1, 21), range(16)), read(local, range(1, 21), range(16)))
    assert all(network.counts[fault] for fault in FAULTS)


def test_an_outage_that_outlasts_the_retries_names_the_shard(network, bucket, monkeypatch):
    sampler = train_sampler(numbered.dataset(bucket, [6]))
    next(read(sampler, range(1, 2), range(16)))
    monkeypatch.setenv("VITRAIL_STORAGE_SECONDS", "0.3")
    network.failures = 1
    with pytest.raises(Outage, match=rf"{bucket}/0\.tar: storage failed for"):
        next(read(sampler, range(1, 2), range(16)))


@pytest.mark.parametrize(("buffer_mb", "requests_a_run"), [(11, 1), (6, 2), (5, 3)])
def test_a_run_on_s3_costs_one_request_if_the_buffer_holds_two_groups(network, bucket, buffer_mb, requests_a_run):
    sampler = train_sampler(numbered.dataset(bucket, [8] * 40, read_run=8), batch_size=4, resolution=224, crop="none")
    options = StreamOptions(buffer_mb, readers=3)  # chunks are far smaller than a group's worth of steps
    chunks = [chunk for chunk in chunking(sampler, range(4), options).chunks(range(1, 41)) if chunk.steps.start > 8]
    read_chunk(sampler, chunks[0])
    network.counts.clear()
    assert len(list(batches((read_chunk(sampler, chunk) for chunk in chunks), range(4)))) == 32
    assert network.counts["requests"] == 32 * requests_per_step(sampler, range(4), options) == 16 * requests_a_run


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 7), st.integers(1, 9))
def test_any_cut_into_chunks_gives_the_same_batches(uneven, samples, window, group, start):
    sampler, steps, slots = train_sampler(uneven), range(start, 16), range(4, 10)
    chunks = list(Chunking(slots, samples, window, 2 * window, group).chunks(steps))
    assert max(len(chunk.steps) for chunk in chunks) <= window
    assert_same(batches((read_chunk(sampler, chunk) for chunk in chunks), slots), read(sampler, steps, slots))


@given(st.integers(1, 2048), st.integers(1, 32), st.sampled_from([8, 32, 224, 512]), st.integers(1, 4096))
def test_the_steps_ahead_fit_the_buffer_unless_two_steps_do_not(uneven, buffer_mb, readers, resolution, width):
    cut = chunking(train_sampler(uneven, resolution=resolution), range(width), StreamOptions(buffer_mb, readers))
    assert cut.ahead >= 2 * cut.window
    assert cut.ahead == 2 or (cut.ahead * width + cut.samples) * 3 * resolution**2 <= buffer_mb * 2**20


def test_reading_needs_neither_ray_nor_torch():
    code = (
        "import sys, vitrail.pipeline.loading.stream; sys.exit(any(name in sys.modules for name in ('ray', 'torch')))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
