"""Slices by name, and images that are both trained on and scored."""

import pickle
import random
import zlib
from dataclasses import replace

import numpy as np
import pytest

from tests.pipeline.archives import index_of, pack, tree, write_tar
from tests.pipeline.test_dataset import Counted
from vitrail.errors import UserError
from vitrail.pipeline import overlap
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling import slices
from vitrail.pipeline.sampling.left_out import SkippedPositions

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


def shared(scored, trained):
    return np.unpackbits(overlap.shared_bits(scored, trained), count=scored.samples).astype(bool)


def of_bytes(path, images):
    return Dataset(
        path.stem, index_of(write_tar(path, [(f"{n}.jpg", it) for n, it in enumerate(images)]), label="none")
    )


@pytest.mark.parametrize("by", [("position", "position"), ("key", "key"), ("position", "key"), ("key", "position")])
@pytest.mark.parametrize("bounds", [(0, 1), (0, 0.8), (0.5, 0.9)])
def test_samples_in_both_slices_are_found_exactly(tmp_path, by, bounds):
    index = shard(tmp_path / "0.tar", NAMES[:200])
    trained, scored = Dataset("train", index, bounds, slice_by=by[0]), Dataset("val", index, (0.8, 1), slice_by=by[1])
    found = index.keys(scored.ids(np.flatnonzero(shared(scored, trained))))
    assert set(found) == members(index, bounds, by[0]) & members(index, (0.8, 1), by[1])


def test_copies_are_found_by_their_bytes_in_blocks_and_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "SCORED_AT_ONCE", 16)
    monkeypatch.setattr(overlap, "_REMEMBERED_FROM", 0)
    monkeypatch.setattr("vitrail.pipeline.dataset.CHUNK", 32)
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "cache"))
    rng, starts = random.Random(0), [b"%03d" % n for n in range(60)]
    alike = [start + zlib.crc32(start).to_bytes(4, "little") for start in starts]  # one length and one CRC-32
    trained, scored = (rng.choices(starts + alike, k=100) for _ in range(2))
    train, val = of_bytes(tmp_path / "train.tar", trained), of_bytes(tmp_path / "val.tar", scored)
    assert len(set(val.index.fingerprints([n for n, image in enumerate(scored) if image in alike]))) == 1
    expected = [image in trained for image in scored]
    assert shared(val, train).tolist() == expected and 30 < sum(expected) < 70
    monkeypatch.setattr(overlap, "_search", None)
    assert shared(val, train).tolist() == expected


def test_a_dataset_skips_what_is_left_out_and_stays_small_to_send():
    whole = Dataset("d", Counted(3_000_001), (0.1, 0.4))
    skipped = np.random.default_rng(0).random(whole.samples) < 0.001
    skipped[60_000:200_000] = skipped[-1] = True
    rest = pickle.loads(sent := pickle.dumps(replace(whole, left_out=SkippedPositions.from_bits(np.packbits(skipped)))))
    np.testing.assert_array_equal(np.concatenate(list(rest.chunks())), whole.ids(np.flatnonzero(~skipped)))
    assert len(sent) < 10_000 and rest.identity() != whole.identity()
