"""The cache of shard bytes changes no batch, whatever happens to it."""

import errno
import os
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests import servers
from tests.pipeline import numbered
from tests.pipeline.numbered import assert_same, train_sampler
from vitrail.errors import UserError
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.loading import shard_cache
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.ranges import fetch_or_none
from vitrail.pipeline.loading.shard_cache import BLOCK, ShardCache, open_cache
from vitrail.pipeline.sources.shards import Source

MB = 10**6


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VITRAIL_CACHE_GB", "1")
    monkeypatch.setattr(shard_cache, "FREE_SHARE", 0)
    return tmp_path / "cache/shards"


class Served:
    def __init__(self, root, url, requests):
        self.root, self.url, self.requests = root, url, requests
        self.publish(first=0)

    def publish(self, first):
        self.local = numbered.dataset(self.root / "train", [8] * 4, first=first, read_run=2)
        self.index = open_index(Source((self.url + "/train/{0..3}.tar",)), write_under=str(self.root / "indexes"))

    def epoch(self, number, seed=0):
        """How many requests for shards it takes. Its batches must be those of the disk."""
        self.requests.clear()
        remote, steps = Dataset("train", self.index, read_run=2), range(4 * number - 3, 4 * number + 1)
        assert_same(*(read(train_sampler(d, batch_size=8, seed=seed), steps, range(8)) for d in (remote, self.local)))
        return sum(path.endswith(".tar") for path in self.requests)


@pytest.fixture
def served(tmp_path, folder):
    requests = []
    with servers.web(lambda request: requests.append(request.path) or servers.file_in(tmp_path, request)) as url:
        yield Served(tmp_path, url, requests)


def disk_used(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.glob("*.v1"))


def test_later_epochs_and_other_jobs_make_no_request(served):
    assert served.epoch(1) > 0
    assert [served.epoch(2), served.epoch(3), served.epoch(1, seed=7)] == [0, 0, 0]


def test_only_what_is_missing_is_fetched(served):
    def images(positions):
        served.requests.clear()
        found = fetch_or_none(served.index, served.index._ids(positions), cached=True)
        return {positions[i]: bytes(image) for i, image in found}

    everything = list(range(32))
    expected = {i: bytes(image) for i, image in fetch_or_none(served.local.index, served.index._ids(everything))}
    images([*range(8, 20), *range(28, 32)])  # a whole shard, the start of one and the end of another
    assert images(everything) == expected
    assert sorted(served.requests) == ["/train/0.tar", "/train/2.tar", "/train/3.tar"]


def test_the_holes_are_what_was_never_kept(folder):
    cache = ShardCache(folder, 5 * MB)
    cache.keep("a", 100 * BLOCK, b"end")
    cache.keep("a", 4 * BLOCK, bytes(BLOCK))  # zeros are data too
    holes = [range(BLOCK, 4 * BLOCK), range(5 * BLOCK, 100 * BLOCK), range(100 * BLOCK + 3, MB)]
    assert cache.holes("a", range(BLOCK, MB)) == holes and cache.holes("b", range(9)) == [range(9)]
    assert cache.holes("a", range(4 * BLOCK, 5 * BLOCK)) == [] and cache.holes("a", range(9)) == [range(9)]


def test_checks_of_the_data_go_to_the_store(served):
    served.epoch(1)
    (served.root / "train/0.tar").write_bytes(bytes(10**5))
    assert [image for _, image in fetch_or_none(served.index, served.index._ids([0]))] == [None]


@pytest.mark.parametrize("damage", ["overwritten", "cut", "deleted", "all deleted"])
def test_a_damaged_cache_is_mended(served, folder, damage):
    served.epoch(1)
    file = min(folder.glob("*.v1"))
    match damage:
        case "overwritten":
            file.write_bytes(random.Random(0).randbytes(file.stat().st_size))
        case "cut":
            os.truncate(file, file.stat().st_size - 1)
        case "deleted":
            file.unlink()
        case "all deleted":
            shutil.rmtree(folder)
    assert served.epoch(2) > 0 and served.epoch(3) == 0


def test_new_shards_at_the_same_urls_are_not_served_from_the_old(served):
    served.epoch(1)
    shutil.rmtree(served.root / "train")
    served.publish(first=100)
    assert served.epoch(1) > 0 and served.epoch(2) == 0


@pytest.mark.parametrize("fault", ["full", "nearly full", "not a folder"])
def test_a_disk_with_no_room_only_costs_requests(served, folder, monkeypatch, caplog, fault):
    def half_then_full(file, data, start, pwrite=os.pwrite):
        pwrite(file, data[: len(data) // 2], start)
        raise OSError(errno.ENOSPC, "No space left on device")

    caplog.set_level("INFO", "vitrail")
    if fault == "full":
        monkeypatch.setattr(os, "pwrite", half_then_full)
    elif fault == "nearly full":
        monkeypatch.setattr(shard_cache, "FREE_SHARE", 1)
    else:
        folder.parent.mkdir(exist_ok=True)
        folder.touch()
    assert served.epoch(1) > 0 and served.epoch(2) > 0
    assert caplog.text.count("takes no more shards") == 1
    assert fault == "full" or not disk_used(folder)


FILL = """
import sys
from pathlib import Path
from vitrail.pipeline.loading import shard_cache
shard_cache.FREE_SHARE = 0
cache = shard_cache.ShardCache(Path(sys.argv[1]), 10**7)
input()
for n in range(100):
    cache.keep(f"s3://bucket/{sys.argv[2]}-{n % 7}.tar", n * 300_001, b"x" * 100_000)
"""


def test_processes_share_one_limit(folder):
    fillers = [subprocess.Popen([sys.executable, "-c", FILL, folder, str(n)], stdin=subprocess.PIPE) for n in range(3)]
    for filler in fillers:
        filler.stdin.write(b"\n"), filler.stdin.close()
    assert [filler.wait() for filler in fillers] == [0, 0, 0]
    assert 9 * MB < disk_used(folder) < 10.4 * MB  # a write may be under way in each while another counts


def test_a_full_cache_keeps_the_shards_in_use_and_drops_idle_ones(folder):
    def fill(names):
        cache = ShardCache(folder, 5 * MB)
        for name in names:
            cache.keep(name, 0, name.encode() * MB)
        return "".join(name for name in "abcdefgh" if cache._file(name).exists()), cache

    kept, cache = fill("abcdef")
    assert kept == "abcd" and fill("gh")[0] == "abcd"
    for file in folder.glob("*.v1"):
        os.utime(file, (0, 0))
    assert cache.read("a", range(5, 8)) == b"aaa"
    (folder / "ledger").unlink()
    kept, _ = fill("gh")
    assert len(kept) == 4 and set("agh") < set(kept)


def test_it_is_off_at_zero_and_by_default_on_a_network_disk(folder, monkeypatch, tmp_path):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=f"{tmp_path}/n", fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for place, setting, is_on in [("a", "", True), ("a", "0", False), ("n", "", False), ("n", "2.5", True)]:
        monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / place))
        monkeypatch.setenv("VITRAIL_CACHE_GB", setting)
        assert (open_cache() is not None) == is_on
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "not/made/yet"))
    monkeypatch.setenv("VITRAIL_CACHE_GB", "")
    assert open_cache()._limit == shutil.disk_usage(tmp_path).total // 2
    for setting in ("lots", "-1", "inf"):
        monkeypatch.setenv("VITRAIL_CACHE_GB", setting)
        with pytest.raises(UserError, match="VITRAIL_CACHE_GB is"):
            open_cache()
