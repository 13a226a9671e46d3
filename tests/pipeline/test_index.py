"""Building, finding, moving and damaging indexes."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.pipeline.archives import contents, index_of, labels_of, plain, put, tar_bytes, write_tar
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index import freshness, indexing, scans, writer
from vitrail.pipeline.index.layout import KEYS_A_GROUP, RECORD
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.pack.writer import write_shards


@pytest.fixture
def folder(tmp_path):
    for n, labels in enumerate([[0, 1, 2], [], [3], [4, 5]]):
        write_tar(tmp_path / "data" / f"{n}.tar", plain(labels, f"shard{n}-"))
    return tmp_path / "data"


@pytest.fixture
def reads(monkeypatch):
    """The names of the shards that were scanned."""
    names, scan = [], scans._scan
    monkeypatch.setattr(scans, "_scan", lambda name, *rest: names.append(name) or scan(name, *rest))
    return names


def test_addresses_skip_an_empty_shard(folder):
    index = index_of(folder)
    assert index.locate([5, 0, 3]).shard.tolist() == [3, 0, 2]
    assert (index.samples, index.shard_count, index.classes, index.mean_bytes) == (6, 4, 6, 8)
    assert (index.keys([]), index.labels([]).shape, index.locate([]).offset.shape) == ([], (0, 1), (0,))
    for outside in (-1, 6):
        with pytest.raises(IndexError):
            index.locate([outside])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_reads_ahead_for_a_scan_but_not_for_scattered_ids(tmp_path):
    index = write_shards([(f"k{i}", b"x", "jpg", i % 9) for i in range(2000)], tmp_path, shard_samples=2000)
    for ids, scattered in (([3, 1999, 900], True), (range(2000), False), ([0, 1999], True)):
        index.locate(ids)
        regions = Path("/proc/self/smaps").read_text().rpartition(index.files.folder)[2]
        flags = next(line for line in regions.splitlines() if line.startswith("VmFlags")).split()
        assert ("rr" in flags) == scattered


@pytest.mark.parametrize("multi_label", [False, True])
def test_parts_and_key_groups_do_not_show(tmp_path, monkeypatch, multi_label):
    count = KEYS_A_GROUP + 900
    samples = [(f"k{i}", b"%d" % i, "jpg", list(range(i % 4)) if multi_label else i % 9) for i in range(count)]
    whole = write_shards(samples, tmp_path, shard_samples=2500)
    expected = [(key, image, label if multi_label else [label]) for key, image, _, label in samples]
    assert contents(whole) == expected
    shutil.rmtree(whole.folder)
    monkeypatch.setattr(writer, "PART_SAMPLES", 1000)
    parted = index_of(tmp_path)
    assert (contents(parted), parted.digest) == (expected, whole.digest)
    ids = np.random.default_rng(0).permutation(count)[:500]
    assert parted.keys(ids) == [f"k{i}" for i in ids]
    assert sum(map(os.path.getsize, Path(parted.folder).glob("*/records-*"))) == 24 * count


def test_the_stored_format_is_pinned(folder):
    """If this fails, stored indexes or finished stages would no longer be recognised."""
    index = index_of(folder)
    records = np.fromfile(f"{index.files.folder}/records-00000.bin", RECORD)
    assert Path(index.folder).name == "index-1b96ba73378cc96bbff2"
    assert index.digest == "a61d607132e88f6f8843d051fb5c4a853bdda5b6dd88cf02841bb371d3027840"
    assert records[3].tolist() == (1536, 8, 709238561, 3, 825337940)


def test_an_index_pickles_small_and_is_read_without_pyarrow(folder):
    index = index_of(folder)
    assert len(pickle.dumps(index)) < 600
    script = (
        "import pickle, sys; sys.modules['pyarrow'] = None; index = pickle.load(sys.stdin.buffer);"
        "from vitrail.pipeline.index.indexing import Source, open_index;"
        "assert open_index(Source((index.home,)), write_under=None) == index; print(index.labels([4]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(index)).strip() == b"[[4]]"


@pytest.mark.parametrize("labels", [np.arange(600) // 60, np.arange(600) // 2])
def test_class_sorted_shards_are_told_from_shuffled_ones(tmp_path, labels):
    assert index_of(write_tar(tmp_path / "a.tar", plain(labels))).class_sorted
    shuffled = np.random.default_rng(0).permutation(labels)
    assert not index_of(write_tar(tmp_path / "b.tar", plain(shuffled))).class_sorted


def test_a_fresh_index_beside_the_shards_is_used_and_else_nothing_is_written_there(folder, tmp_path, reads):
    elsewhere = index_of(folder, write_under=tmp_path / "output")
    assert elsewhere.folder.startswith(str(tmp_path / "output"))
    assert not (folder / indexing.FOLDER).exists()
    assert index_of(folder, write_under=tmp_path / "output") == elsewhere
    beside = index_of(folder)
    assert index_of(folder, write_under=tmp_path / "other") == beside
    assert (beside.digest, len(reads)) == (elsewhere.digest, 8)


def test_a_copied_folder_keeps_its_index(folder, tmp_path, reads):
    before = contents(index_of(folder))
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(folder)
    index = index_of(tmp_path / "copy", write_under=tmp_path / "output")
    assert (contents(index), len(reads)) == (before, 4)
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("labels", [[9], list(range(20))], ids=["same size", "longer"])
def test_a_replaced_shard_is_noticed_and_alone_read_again(folder, reads, caplog, labels):
    before = index_of(folder)
    in_flight = pickle.dumps(before)
    write_tar(folder / "2.tar", plain(labels, "shard2-"))
    after = index_of(folder)
    assert (labels_of(after), reads[4:]) == ([0, 1, 2, *labels, 4, 5], ["2.tar"])
    assert after.digest != before.digest
    assert "2.tar changed after it was indexed" in caplog.text
    with pytest.raises(UserError, match="changed, and were indexed again"):
        pickle.loads(in_flight).locate([0])


def test_a_label_that_is_corrected_in_place_is_noticed_though_size_and_time_are_kept(tmp_path, reads):
    labels = [0, 1] * 200
    shard = write_tar(tmp_path / "0.tar", plain(labels))
    index_of(shard)
    before, labels[100] = shard.stat(), 1  # far from the pieces that are probed
    shard.write_bytes(tar_bytes(plain(labels)))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert labels_of(index_of(shard)) == labels and len(reads) == 2


def test_a_shard_with_a_new_time_is_compared_only_once(folder, monkeypatch):
    index_of(folder)
    os.utime(folder / "2.tar", (0, 0))
    compared, content = [], freshness._content
    monkeypatch.setattr(freshness, "_content", lambda shard: compared.append(shard.url) or content(shard))
    assert index_of(folder) == index_of(folder) and compared == [f"{folder}/2.tar"]


def test_only_added_shards_are_read(folder, tmp_path, reads):
    index_of(folder)
    write_tar(folder / "4.tar", plain([6]))
    assert labels_of(index_of(folder, write_under=tmp_path / "output")) == list(range(7))
    assert labels_of(index_of(folder / "{2..3}.tar")) == [3, 4, 5]
    assert reads[4:] == ["4.tar"]


def test_indexing_resumes_after_a_kill(folder, reads):
    script = f"""
import os, signal
from tests.pipeline.archives import index_of
from vitrail.pipeline.index import indexing
from vitrail.pipeline.index import scans
indexing.TASK_SHARDS, scan = 1, scans._scan
scans._scan = lambda name, *rest: os.kill(os.getpid(), signal.SIGKILL) if name == "2.tar" else scan(name, *rest)
index_of({str(folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert (labels_of(index_of(folder)), reads) == (list(range(6)), ["2.tar", "3.tar"])


def test_missing_cut_and_changed_shards_are_listed_at_once(folder, caplog):
    pattern = folder / "{0..5}.tar"
    index_of(folder)
    write_tar(folder / "0.tar", plain([7]))
    put(folder / "3.tar", tar_bytes(plain([4, 5]))[:2048])
    put(folder / "5.tar", "<html>Not found</html>" * 100)
    with pytest.raises(UserError) as caught:
        index_of(pattern)
    for line in ("3 of 6 shards", "4.tar is missing", "3.tar is cut", "5.tar is not a tar", "0.tar changed"):
        assert line in str(caught.value)
    assert labels_of(index_of(pattern, skip_bad_shards=True)) == [7, 3]
    assert "Going on without 3 of 6 shards" in caplog.text
    with pytest.raises(UserError, match=r"3\.tar is cut"):
        index_of(pattern)
    write_tar(folder / "3.tar", plain([4, 5]))
    assert labels_of(index_of(pattern, skip_bad_shards=True)) == [7, 3, 4, 5]


def test_a_wrong_field_stops_a_large_build_after_its_first_shards(folder, reads, monkeypatch):
    monkeypatch.setattr(indexing, "IN_PROCESS_BYTES", 0)
    monkeypatch.setattr(indexing, "TASK_SHARDS", 1)
    with pytest.raises(UserError, match="Fields seen: cls, jpg"):
        index_of(folder, image="png")
    assert reads == ["0.tar"]


def test_a_newer_format_asks_for_an_upgrade(folder):
    manifest = Path(index_of(folder).folder, "manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        index_of(folder)


@pytest.mark.parametrize("multi_label", [False, True])
def test_random_damage_to_an_index_gives_an_error_or_the_right_samples(tmp_path, multi_label):
    samples = [(f"k{i}", b"%d" % i, "jpg", list(range(i % 4)) if multi_label else i % 3) for i in range(40)]
    sound = write_shards(samples, tmp_path, ["a", "b", "c"], shard_samples=15)
    expected = contents(sound), sound.class_names, sound.digest
    originals = {path: path.read_bytes() for path in sorted((tmp_path / indexing.FOLDER).rglob("*.*"))}
    outcomes = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        path = rng.choice(list(originals))
        data = bytearray(originals[path])
        at = rng.randrange(len(data))
        if seed % 5 == 0:
            del data[at:]
        elif seed % 5 == 1:
            data[at : at + 48] = bytes(len(data[at : at + 48]))
        else:
            data[at] ^= 1 << rng.randrange(8)
        path.unlink()
        if seed % 11:
            path.write_bytes(data)
        for opened in (lambda: Index(sound.folder, sound.home), lambda: index_of(tmp_path)):
            try:
                index = opened()
                assert (contents(index), index.class_names, index.digest) == expected, seed
                outcomes["right"] += 1
            except UserError as error:
                assert sound.folder in str(error), seed
                outcomes["error"] += 1
        for path, data in originals.items():
            path.unlink(missing_ok=True)
            path.write_bytes(data)
    assert min(outcomes["right"], outcomes["error"]) > 30


def test_a_damaged_manifest_or_a_lost_part_is_built_again(folder, caplog):
    index = index_of(folder)
    Path(index.folder, "manifest.json").write_text("{")
    assert labels_of(index_of(folder)) == list(range(6))
    Path(index.files.folder, "records-00000.bin").unlink()
    assert labels_of(index_of(folder)) == list(range(6))
    assert caplog.text.count("is damaged") == 2


def test_on_s3(bucket, folder, reads):
    local = index_of(folder)
    for path in folder.rglob("*.*"):
        storage.write(f"{bucket}/my data/{path.relative_to(folder)}", path.read_bytes())
    for pattern in ("", "/*.tar", "/{0..3}.tar"):
        remote = index_of(f"{bucket}/my data{pattern}")
        assert (contents(remote), remote.digest, len(reads)) == (contents(local), local.digest, 4)
    write_tar(f"{bucket}/my data/2.tar", plain([9], "shard2-"))
    assert labels_of(index_of(f"{bucket}/my data")) == [0, 1, 2, 9, 4, 5]
    with pytest.raises(UserError, match=r"(?s)8 of 12 shards.*11\.tar is missing"):
        index_of(f"{bucket}/my data/{{0..11}}.tar")
    with pytest.raises(UserError, match="No shards at"):
        index_of(f"{bucket}-absent/data")
