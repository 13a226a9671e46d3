"""Shards on a web server."""

import itertools
import pickle

import pytest

from tests import servers
from tests.pipeline import numbered
from tests.pipeline.numbered import assert_same, train_sampler
from vitrail.cluster.storage import retries, web
from vitrail.errors import Outage, UserError
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.sources.shards import Source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def expected(folder):
    return batches(numbered.dataset(folder / "train", [5, 5]).index)


def batches(index):
    index = pickle.loads(pickle.dumps(index))
    return list(read(train_sampler(Dataset("train", index), batch_size=2), range(1, 4), range(2)))


def indexed(pattern, tmp_path):
    return open_index(Source((pattern,)), write_under=str(tmp_path))


def test_errors_that_pass_do_not_make_a_shard_missing(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    statuses = itertools.cycle([503, None, None, 500, 429, None, None])

    def answer(request):
        return (status, b"") if (status := next(statuses)) else servers.file_in(folder, request)

    with servers.web(answer) as url:
        index = indexed(url + "/train/{0..1}.tar", tmp_path)
        assert index.folder.startswith(url)  # the one beside the shards
        assert_same(batches(index), expected)


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(503, Outage, "503"), (404, UserError, "not found"), (401, UserError, "401"), (403, UserError, "403")],
)
def test_each_refusal_is_called_what_it_is(tmp_path, monkeypatch, status, error, message):
    monkeypatch.setenv("VITRAIL_STORAGE_SECONDS", "0.5")
    with servers.web(lambda request: (status, b"")) as url, pytest.raises(error, match=message):
        indexed(f"{url}/0.tar", tmp_path)


def test_a_server_that_ignores_ranges_serves_small_shards_and_is_named(folder, expected, tmp_path, monkeypatch, caplog):
    with servers.web(lambda request: servers.file_in(folder, request, ranges=False)) as url:
        index = indexed(url + "/train/{0..1}.tar", tmp_path)
        assert_same(batches(index), expected)
        assert caplog.text.count(f"{url} ignores `Range`") == 1
        monkeypatch.setattr(web, "MOST_SKIPPED", 100)
        with pytest.raises(UserError, match=r"\.tar: the server ignores `Range`"):
            batches(index)


def test_signed_urls_are_read_and_not_stored(folder, expected, tmp_path):
    def answer(request):
        is_signed = request.command == "GET" and request.path.endswith("?sig=se/cret" + request.path[7])
        return servers.file_in(folder, request) if is_signed else (403, b"")

    with servers.web(answer) as url:
        for _ in ("built", "found"):
            index = indexed("::".join(f"{url}/train/{n}.tar?sig=se/cret{n}" for n in range(2)), tmp_path)
            assert_same(batches(index), expected)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"cret" in file.read_bytes()]


def test_shards_on_the_hub_are_refused_with_the_way_out(tmp_path):
    with pytest.raises(UserError, match="hf download --repo-type dataset"):
        indexed("hf://datasets/timm/imagenet-1k-wds/train-{0000..1023}.tar", tmp_path)
