"""Slices by name, and images that are both trained on and scored."""

import pickle
import random
import zlib

import numpy as np
import pytest

from tests.pipeline.archives import index_of, pack, tree, write_tar
from vitrail.cluster.errors import UserError
from vitrail.pipeline import overlap
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling import slices

NAMES = [f"{'ab'[n % 2]}/patient{n % 41}_{n}.jpg" for n in range(1435)]


def shard(path, names):
    return index_of(write_tar(path, [(name, name) for name in names]), label="none")


def members(index, bounds, by="key", limit=None):
    dataset = pickle.loads(pickle.dumps(Dataset("d", index, bounds, slice_by=by, limit=limit)))
    return {row["file"] or row["key"] for row in index.names(dataset.ids(np.arange(dataset.samples))).to_pylist()}


def test_by_key_no_image_moves_when_others_come_and_go(tmp_path):
    rng = random.Random(0)
    whole = shard(tmp_path / "all.tar", NAMES)
    val = members(whole, (0.8, 1))
    assert (
        240 < len(val) < 335 and len(members(whole, (0, 0.8)) | val) == len(members(whole, (0, 0.8))) + len(val) == 1435
    )
    for count in (1434, 700, 60):
        names = rng.sample(NAMES, count)
        changed = members(shard(tmp_path / f"{count}.tar", [*names, "new/1.jpg", "new/2.jpg"]), (0.8, 1))
        assert changed - {"new/1", "new/2"} == val & {name.removesuffix(".jpg") for name in names}


def test_packed_images_are_sliced_by_their_source_paths(tmp_path):
    names = [f"{'ab'[n % 2]}/{n // 4}.{'png' if n & 2 else 'jpg'}" for n in range(80)]  # pairs with one key
    [before] = pack(tree(tmp_path / "x", names), tmp_path / "before").values()
    [after] = pack(tree(tmp_path / "y", names[1:]), tmp_path / "after", seed=1, shard_samples=30).values()
    assert members(after, (0, 0.5)) == members(before, (0, 0.5)) - {names[0]}


def test_a_pattern_keeps_each_group_whole(tmp_path):
    index = shard(tmp_path / "0.tar", NAMES)
    parts = [members(index, bounds, r"(patient\d+)_") for bounds in ((0, 0.6), (0.6, 0.8), (0.8, 1))]
    groups = [{name[2:].partition("_")[0] for name in part} for part in parts]
    assert (sum(map(len, parts)), sum(map(len, groups))) == (1435, 41)
    with pytest.raises(UserError, match=r"datasets\.d\.slice_by: .* no group in the sample 'b/patient1_1'"):
        members(index, (0, 0.5), r"(a)/")


def test_slices_by_key_never_change_and_a_large_one_lies_in_the_cache(tmp_path, monkeypatch):
    index = shard(tmp_path / "0.tar", [f"{n}.jpg" for n in range(40)])
    expected, fewest = members(index, (0.8, 1)), members(index, (0.8, 1), limit=3)
    assert sorted(map(int, expected)) == [1, 3, 4, 10, 11, 12, 13, 15, 17, 19, 24, 26, 37]
    assert len(fewest) == 3 and fewest < members(index, (0.8, 1), limit=5) < expected
    slices._kept.cache_clear()
    monkeypatch.setattr(slices, "_HELD_IN_MEMORY", 0)
    monkeypatch.setattr(slices, "CHUNK", 7)
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "cache"))
    assert (members(index, (0.8, 1)), members(index, (0.8, 1), limit=3)) == (expected, fewest)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_names_enter_the_identity_only_where_they_decide(tmp_path):
    one, renamed = (
        index_of(write_tar(tmp_path / f"{p}.tar", [(f"{p}{n}.jpg", str(n)) for n in range(30)]), label="none")
        for p in "ab"
    )
    assert Dataset("d", one, slice_by="key").identity() == Dataset("d", renamed).identity()
    assert (
        Dataset("d", one, (0, 0.5), slice_by="key").identity()
        != Dataset("d", renamed, (0, 0.5), slice_by="key").identity()
    )


def test_class_counts_follow_the_slice_and_the_numbering(tmp_path):
    [index] = pack(tree(tmp_path / "src", [*NAMES[:40], "b/x.jpg"]), tmp_path / "out").values()
    assert Dataset("d", index).numbered_as(3, ("b", "c", "a")).class_counts().tolist() == [21, 0, 20]
    firsts = [name[0] for name in members(index, (0, 0.5))]
    assert Dataset("d", index, (0, 0.5), slice_by="key").class_counts().tolist() == [firsts.count(c) for c in "ab"]


@pytest.mark.parametrize("by", [("position", "position"), ("key", "key"), ("position", "key"), ("key", "position")])
@pytest.mark.parametrize("bounds", [(0, 1), (0, 0.8), (0.5, 0.9)])
def test_samples_in_both_slices_are_counted_exactly(tmp_path, by, bounds):
    index = shard(tmp_path / "0.tar", NAMES[:200])
    trained, scored = Dataset("train", index, bounds, slice_by=by[0]), Dataset("val", index, (0.8, 1), slice_by=by[1])
    [found] = overlap.overlaps(trained, [scored])
    both = members(index, bounds, by[0]) & members(index, (0.8, 1), by[1])
    assert (found.same, found.copies, len(found.examples)) == (len(both), 0, min(3, len(both)))
    assert set(found.examples) <= both


def test_copies_are_found_by_their_bytes_and_not_by_a_checksum_alone(tmp_path, caplog, monkeypatch):
    alike = [start + zlib.crc32(start).to_bytes(4, "little") for start in (b"one", b"two")]  # one length, one CRC-32
    sets = {"train": [b"1", b"2", b"3", alike[0]], "val": [b"9", b"3", b"3", alike[1]], "test": [b"8"]}
    train, val, test = (
        Dataset(
            name,
            index_of(
                write_tar(tmp_path / f"{name}.tar", [(f"{name}{n}.jpg", it) for n, it in enumerate(images)]),
                label="none",
            ),
        )
        for name, images in sets.items()
    )
    assert train.index.fingerprints([3]) == val.index.fingerprints([3])
    overlap.warn_of_overlap(train, [val, test])
    [warning] = caplog.messages
    assert (
        "val is scored, and shares 2 of its 4 images with train" in warning
        and "val1 = train2, val2 = train2" in warning
    )
    monkeypatch.setattr(overlap, "TRAINED_COMPARED", 2)
    caplog.set_level("INFO", "vitrail")
    overlap.warn_of_overlap(train, [val])
    assert caplog.messages[1:] == ["Copies of scored images were sought only among the first 2 in the index of train."]
