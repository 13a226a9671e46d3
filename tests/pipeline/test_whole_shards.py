"""No byte of a remote shard is fetched twice, and a node that gains by it fetches the shards whole."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import servers
from tests.pipeline import numbered
from tests.pipeline.numbered import assert_same, train_sampler
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.loading import ranges, shard_cache, whole_shards
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.whole_shards import due_step, fetch_all, fetching, paced_pieces, shards_of, worth_fetching
from vitrail.pipeline.sources.shards import Source

EPOCH, SLOTS = range(1, 33), range(8)


class Store:
    """Four shards of 64 images behind a slow web server, which notes the ranges that it sends."""

    def answer(self, request):
        if request.path.endswith(".tar") and (asked := request.headers.get("Range")):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            self.sent.append((request.path, range(first, last + 1)))
            time.sleep(0.02)
        return servers.file_in(self.root, request)

    @property
    def copies(self):
        return sum(len(span) for _, span in self.sent) / sum(size for _, size in self.shards)

    @property
    def sent_a_byte_twice(self):
        each = [(path, byte) for path, span in self.sent for byte in span]
        return len(each) > len(set(each))

    def read(self, steps=EPOCH, slots=SLOTS, seed=0):
        samplers = (train_sampler(dataset, batch_size=8, seed=seed) for dataset in (self.remote, self.local))
        assert_same(*(read(sampler, steps, slots) for sampler in samplers))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VITRAIL_CACHE_GB", "1")
    monkeypatch.setattr(shard_cache, "FREE_SHARE", 0)  # this disk may be nearly full
    for_fetchers = "from vitrail.pipeline.loading import shard_cache; shard_cache.FREE_SHARE = 0"
    (tmp_path / "sitecustomize.py").write_text(for_fetchers)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ranges, "REMOTE_GAP", 2048)
    monkeypatch.setattr(whole_shards, "PIECE_BYTES", 8 * shard_cache.BLOCK)
    store = Store()
    store.root, store.sent, store.local = tmp_path, [], numbered.dataset(tmp_path / "train", [64] * 4, read_run=2)
    with servers.web(store.answer) as url:
        index = open_index(Source((url + "/train/{0..3}.tar",)), write_under=str(tmp_path / "indexes"))
        store.remote = Dataset("train", index, read_run=2)
        store.shards, store.cache = shards_of([store.remote]), shard_cache.open_cache()
        store.sent.clear()
        yield store


def test_readers_and_fetchers_that_race_fetch_each_byte_once(store):
    with ThreadPoolExecutor(6) as pool:
        work = [pool.submit(store.read, seed=seed) for seed in range(4)]
        work += [pool.submit(fetch_all, store.cache, paced_pieces(store.shards, lambda: 1)) for _ in range(2)]
        for each in work:
            each.result()
    assert store.copies == 1 and not store.sent_a_byte_twice


def test_a_frozen_readers_claim_only_delays_the_others(store, monkeypatch):
    monkeypatch.setattr(ranges, "CLAIM_SECONDS", 0.1)
    url, size = store.shards[0]
    with store.cache.claim(url, range(size)):
        assert store.cache.claim(url, range(5, 6)) is None
        store.read()
    assert any(path == "/train/0.tar" for path, _ in store.sent)


def test_a_node_that_read_a_part_gets_the_rest_in_the_background(store):
    store.read(range(1, 5), range(4))
    children = set(psutil.Process().children())
    with fetching([store.remote]) as allow:
        (fetcher,) = set(psutil.Process().children()) - children
        allow(1)
        servers.wait_for(lambda: fetcher.status() == psutil.STATUS_ZOMBIE, "the shards")
    assert store.copies == 1 and not fetcher.is_running()
    store.sent.clear()
    store.read(range(33, 65))
    assert not store.sent


def test_the_fetcher_keeps_to_the_share_that_is_allowed(store):
    with fetching([store.remote]) as allow:
        for share in (0.2, 0.45):  # a piece is at most a shard, which is a quarter
            allow(share)
            servers.wait_for(lambda share=share: store.copies >= share, "the share")
            time.sleep(0.3)
            assert store.copies < share + 0.25


def test_the_shards_are_due_before_a_reader_begins_the_second_epoch(store):
    sampler = train_sampler(store.remote, batch_size=8)
    assert [due_step(sampler, [store.remote], ahead) for ahead in (2, 12, 40)] == [27, 18, 1]


def test_shards_that_do_not_fit_are_not_fetched_whole(store, monkeypatch):
    monkeypatch.setenv("VITRAIL_CACHE_GB", str(0.9e-9 * sum(size for _, size in store.shards)))
    children = psutil.Process().children()
    with fetching([store.remote]):
        assert psutil.Process().children() == children


def test_the_fetcher_ends_with_a_worker_that_is_killed(store):
    url, size = store.shards[0]
    children = set(psutil.Process().children())
    with store.cache.claim(url, range(size)), fetching([store.remote]) as allow:  # so it can never finish
        allow(1)
        (fetcher,) = set(psutil.Process().children()) - children
        servers.wait_for(lambda: store.copies > 0.7, "the other shards")
        pipe = os.readlink(f"/proc/{fetcher.pid}/fd/0")
        (ours,) = (int(fd.name) for fd in os.scandir("/proc/self/fd") if os.path.islink(fd) and os.readlink(fd) == pipe)
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), ours)  # our end closes, as it does when a process dies
        servers.wait_for(lambda: fetcher.status() == psutil.STATUS_ZOMBIE, "its end")


@pytest.mark.parametrize(
    ("epochs", "node_share", "is_worth"),
    [(1, 1, False), (2, 1, True), (2, 1 / 2, True), (2, 1 / 8, False), (6, 1 / 8, True)],
)
def test_it_is_worth_it_if_the_node_would_read_most_of_the_shards_anyway(store, epochs, node_share, is_worth):
    remote, local = (train_sampler(dataset, batch_size=8) for dataset in (store.remote, store.local))
    assert worth_fetching(remote, 32 * epochs, node_share) == [store.remote] * is_worth
    assert not worth_fetching(local, 32 * epochs, node_share)
