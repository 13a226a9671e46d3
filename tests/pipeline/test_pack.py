"""`pack` from every kind of source."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.pipeline.archives import (
    contents,
    index_of,
    keys_of,
    labels_of,
    pack,
    picture,
    plain,
    put,
    tar_bytes,
    tree,
    write_tar,
    zip_bytes,
)
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline import inspection
from vitrail.pipeline.index import indexing
from vitrail.pipeline.pack import packing
from vitrail.pipeline.sources import tar

TREE = {
    "train/cat/a.jpg": "1",
    "train/cat/a.png": "2",
    "train/dog/2020.01.JPEG": "3",
    "train/dog/more/b.webp": "4",
    "train/émeu [x]/c.jpg": "5",
    "test/dog/d.jpg": "6",
    "train/cat/._a.jpg": "litter",
    "__MACOSX/train/cat/a.jpg": "litter",
    "train/cat/Thumbs.db": "litter",
    "README.md": "litter",
}
PACKED = {"train": {b"1": 0, b"2": 0, b"3": 1, b"4": 1, b"5": 2}, "test": {b"6": 1}}


def by_split(packed):
    return {
        folder.rpartition("/")[2]: {image: labels[0] for _, image, labels in contents(index)}
        for folder, index in packed.items()
    }


def shard_bytes(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.tar")}


def test_class_folders_share_one_numbering_across_splits(tmp_path):
    packed = pack(tree(tmp_path / "src", TREE), tmp_path / "out")
    assert by_split(packed) == PACKED
    assert {index.class_names for index in packed.values()} == {("cat", "dog", "émeu [x]")}
    assert {"cat/a", "dog/2020_01", "dog/more/b"} < {
        key.partition("/")[2] for key in keys_of(packed[f"{tmp_path}/out/train"])
    }
    assert index_of(tmp_path / "out", split="test") == packed[f"{tmp_path}/out/test"]
    assert by_split(pack(tmp_path / "src/test", tmp_path / "alone")) == {"alone": PACKED["test"]}


ARCHIVERS = {
    "tar": tar_bytes,
    "tar.gz": lambda members: gzip.compress(tar_bytes(members)),
    "tar.bz2": lambda members: bz2.compress(tar_bytes(members)),
    "tar.xz": lambda members: lzma.compress(tar_bytes(members)),
    "tar.zst": lambda members: pa.compress(tar_bytes(members), "zstd", asbytes=True),
    "zip": zip_bytes,
}


@pytest.mark.parametrize("suffix", ARCHIVERS)
def test_archives_of_class_folders(tmp_path, suffix):
    data = ARCHIVERS[suffix]([(f"./pets-1.0/{name}", content) for name, content in TREE.items()])
    assert by_split(pack(put(tmp_path / f"pets.{suffix}", data), tmp_path / "out")) == PACKED
    assert not (tmp_path / "out" / indexing.FOLDER / "spool").exists()
    with pytest.raises(UserError, match=rf"cut\.{suffix} is (damaged|cut)"):
        pack(put(tmp_path / f"cut.{suffix}", data[: len(data) // 2]), tmp_path / "cut")


def test_imagenet_has_an_archive_a_class(tmp_path):
    classes = {f"n0{n}.tar": tar_bytes([(f"n0{n}_{i}.JPEG", f"{n}{i}") for i in (0, 1)]) for n in (2, 1)}
    expected = {"out": {b"10": 0, b"11": 0, b"20": 1, b"21": 1}}
    assert by_split(pack(write_tar(tmp_path / "all.tar", classes.items()), tmp_path / "a/out")) == expected
    assert by_split(pack(tree(tmp_path / "apart", classes), tmp_path / "b/out")) == expected


def test_compressed_webdataset_shards(tmp_path):
    for name, labels in (("train-0", [0, -1, 2]), ("train-1", [1]), ("val-0", [2])):
        write_tar(tmp_path / f"src/{name}.tar.gz", sorted(plain(labels), key=lambda m: m[0][::-1]), mode="w:gz")
    put(tmp_path / "src/classnames.txt", "z\ny\nx\n")
    train, val = pack(tmp_path / "src", tmp_path / "out").values()
    assert sorted(sample[1:] for sample in contents(train)) == [(b"s0", [0]), (b"s0", [1]), (b"s2", [2])]
    assert (contents(val), val.class_names) == ([("s0", b"s0", [2])], ("z", "y", "x"))
    [only] = pack(tmp_path / "src/train-{0..1}.tar.gz", tmp_path / "pattern").values()
    assert only.digest == train.digest


def test_json_labels_and_several_labels_survive(tmp_path):
    members = [("a.jpg", "a"), ("a.json", '{"tags": ["y", "x"]}'), ("b.jpg", "b"), ("b.json", '{"tags": []}')]
    [index] = pack(write_tar(tmp_path / "0.tgz", members, mode="w:gz"), tmp_path / "out", label="json:tags").values()
    assert (sorted(contents(index)), index.class_names) == ([("a", b"a", [0, 1]), ("b", b"b", [])], ("x", "y"))


def test_hugging_face_parquet(tmp_path):
    features = {"img": {"_type": "Image"}, "label": {"names": ["plane", "car", "bird"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (tmp_path / "repo/data").mkdir(parents=True)
    for name, labels in (("train", [1, 0]), ("validation", [1]), ("test", [-1])):
        images = [{"bytes": picture(label + 1), "path": f"{name}.png" if label else None} for label in labels]
        table = pa.table({"img": images, "label": labels}, metadata=metadata)
        pq.write_table(table, tmp_path / f"repo/data/{name}-00000-of-00001.parquet")
    packed = pack(tmp_path / "repo", tmp_path / "out")
    assert by_split(packed) == {"train": {picture(2): 1, picture(1): 0}, "validation": {picture(2): 1}}
    train = packed[f"{tmp_path}/out/train"]
    assert (train.class_names, train.manifest["fields"]) == (("plane", "car", "bird"), {"cls": 2, "png": 2})
    with pytest.raises(UserError, match=r"has no label column\. Pick one of img, label with --label"):
        pack(tmp_path / "repo", tmp_path / "other", label="coarse")


@pytest.mark.parametrize("archiver", [ARCHIVERS["tar.gz"], zip_bytes])
def test_no_member_is_written_outside_the_destination(tmp_path, archiver):
    members = [("../../a/x.jpg", "1"), (f"{tmp_path}/x.jpg", "2"), ("b/../../../y.jpg", "3"), ("__c__/z.jpg", "4")]
    source = put(tmp_path / "in/in/source", archiver(members))
    [index] = pack(source, tmp_path / "in/in/out").values()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and "out" not in path.parts] == [source]
    assert index.samples == 4
    assert not any(key.startswith("/") or ".." in key for key in keys_of(index))


def test_a_member_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tar, "MAX_MEMBER_BYTES", 1 << 20)
    members = {"a/big.jpg": bytes((1 << 20) + 1)}
    for source in (put(tmp_path / "a.zip", zip_bytes(members.items())), tree(tmp_path / "tree", members)):
        with pytest.raises(UserError, match=r"big\.jpg.* past the limit of 1 MiB"):
            pack(source, tmp_path / "out")


@pytest.fixture
def sorted_tree(tmp_path):
    return write_tar(tmp_path / "src.tgz", [(f"c{i // 100}/{i}.jpg", str(i)) for i in range(400)], mode="w:gz")


def test_the_shuffle_is_global_and_follows_the_seed(sorted_tree, tmp_path):
    [first], [again], [other] = (
        pack(sorted_tree, tmp_path / name, shard_samples=50, seed=seed).values()
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")
    assert first.digest == again.digest != other.digest
    assert all(set(shard) == {0, 1, 2, 3} for shard in np.reshape(labels_of(first), (8, 50)))
    assert not first.class_sorted


def test_packing_resumes_after_a_kill_in_the_middle_of_a_shard(sorted_tree, tmp_path):
    script = f"""
import itertools, os, signal
from vitrail.pipeline.pack import packing
count, read = itertools.count(), packing._with_bytes
def dying(entries):
    for item in read(entries):
        yield os.kill(os.getpid(), signal.SIGKILL) if next(count) == 175 else item
packing._with_bytes = dying
packing.pack({str(sorted_tree)!r}, {str(tmp_path / "out")!r}, packing.PackOptions(shard_samples=50))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    pack(sorted_tree, tmp_path / "unbroken", shard_samples=50)
    left = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*.tar")}
    assert len(left) == 3
    assert shard_bytes(tmp_path / "out").items() < shard_bytes(tmp_path / "unbroken").items()
    with pytest.raises(UserError, match="only partly packed"):
        index_of(tmp_path / "out")
    pack(sorted_tree, tmp_path / "out", shard_samples=50)
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "unbroken")
    assert all(path.stat().st_mtime_ns == time for path, time in left.items())
    assert not list((tmp_path / "out").rglob("*.part"))


def test_a_second_pack_mends_its_own_shards_and_never_mixes_with_others(tmp_path):
    source = tree(tmp_path / "src", TREE)
    dest = source / "shards"
    first = pack(source, dest)
    assert pack(source, dest) == first
    (dest / "train/shard-000000.tar").unlink()
    assert pack(source, dest) == first
    with pytest.raises(UserError, match="already holds shards"):
        pack(source, dest, seed=1)
    put(source / "train/cat/new.jpg", "7")
    with pytest.raises(UserError, match="already holds shards"):
        pack(source, dest)


@pytest.mark.parametrize(
    ("members", "message"),
    [({}, "does not exist"), ({"a.txt": ""}, "holds no images"), ({"a.jpg": "x"}, "No image in .* has a class")],
)
def test_a_source_with_nothing_to_pack(tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        pack(tree(tmp_path / "src", members), tmp_path / "out")


def test_max_side_shrinks_only_larger_images(tmp_path, caplog):
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("CMYK", (200, 100), (0, 255, 255, 0)).save(turned, "JPEG", exif=exif)
    members = {"a/small.png": picture(0, (64, 20)), "a/turned.JPEG": turned.getvalue(), "a/bad.jpg": b""}
    [index] = pack(tree(tmp_path / "src", members), tmp_path / "out", max_side=64).values()
    packed = {key: image for key, image, _ in contents(index)}
    assert (packed["a/small"], packed["a/bad"]) == (members["a/small.png"], b"")
    image = Image.open(io.BytesIO(packed["a/turned"]))
    assert (image.size, image.getexif().get(0x0112)) == ((32, 64), None)
    assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert "a/bad.jpg cannot be decoded" in caplog.text


def test_real_photographs_keep_their_bytes_or_shrink_faithfully(photos, tmp_path):
    originals = {key: (image, labels) for key, image, labels in contents(index_of(photos, write_under=tmp_path / "i"))}
    [kept], [small] = pack(photos, tmp_path / "a").values(), pack(photos, tmp_path / "b", max_side=256).values()
    assert {key: (image, labels) for key, image, labels in contents(kept)} == originals
    assert small.mean_bytes < kept.mean_bytes / 3
    for key, data, _ in contents(small)[:10]:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        reference = Image.open(io.BytesIO(originals[key][0])).convert("RGB").resize(image.size)
        assert max(image.size) <= 256
        assert np.abs(np.asarray(image, int) - np.asarray(reference, int)).mean() < 7


def test_from_s3_to_s3(bucket, tmp_path):
    tree(f"{bucket}/src", {**TREE, "test/dog/empty.jpg": ""})
    assert pack(f"{bucket}/src", f"{bucket}/a")[f"{bucket}/a/test"].samples == 2
    assert by_split({"train": index_of(f"{bucket}/a/train")}) == {"train": PACKED["train"]}
    assert by_split(pack(put(f"{bucket}/pets.zip", zip_bytes(TREE.items())), f"{bucket}/b")) == PACKED
    assert storage.names(f"{bucket}/b/{indexing.FOLDER}") == ["pack.json"]


@pytest.mark.ray
def test_ray_gives_what_one_process_gives(minio, ray_cluster, bucket, sorted_tree, tmp_path, monkeypatch):
    [here] = pack(sorted_tree, tmp_path / "here", shard_samples=50).values()
    monkeypatch.setattr(indexing, "IN_PROCESS_BYTES", 0)
    monkeypatch.setattr(indexing, "TASK_SHARDS", 2)
    starts, options = [], packing.PackOptions(shard_samples=50)
    [there] = packing.pack(str(sorted_tree), f"{bucket}/out", options, lambda: starts.append(1), True).values()
    assert (there.digest, len(starts)) == (here.digest, 3)
    assert storage.read(there.shard_url(7)) == Path(here.shard_url(7)).read_bytes()
    assert len(inspection.verify(there, lambda: None, always_ray=True)) == 400
