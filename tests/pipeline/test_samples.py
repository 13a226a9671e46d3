"""Members into samples, and shards that are damaged."""

import io
import pickle
import random
import tarfile
from collections import Counter

import pytest

from tests.pipeline.archives import contents, index_of, keys_of, labels_of, plain, put, tar_bytes, write_tar
from vitrail.errors import UserError
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.samples import Fields, samples_of

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def walk(data, chunk=700):
    members = tar.members(data[i : i + chunk] for i in range(0, len(data), chunk))
    found = samples_of(members, Fields.of(None, None), Counter())
    return [(sample.key, data[sample.offset : sample.offset + sample.length], sample.label) for sample in found]


def random_members(rng, count):
    members = []
    for i in range(count):
        folder = rng.choice(["", "./", "v1.0/", "é/日本/", "d" * 120 + "/", "with space/"])
        key = folder + rng.choice(["", "_", "ü", "n" * 60]) + str(i)
        image = rng.randbytes(rng.choice([0, 1, 511, 512, 513, rng.randrange(3000)]))
        fields = [(rng.choice(["jpg", "JPEG", "png", "WebP"]), image), ("cls", str(rng.randrange(1000)))]
        fields += rng.sample([("json", "{}"), ("txt", "a"), ("seg.png", "mask")], rng.randrange(3))
        members += [(f"{key}.{field}", content) for field, content in rng.sample(fields, len(fields))]
    return members


@pytest.mark.parametrize("seed", range(30))
def test_samples_equal_those_of_webdataset(tmp_path, seed):
    import webdataset

    rng = random.Random(seed)
    shards = [
        str(write_tar(tmp_path / f"{n}.tar", random_members(rng, rng.randrange(1, 20)), format=rng.choice(FORMATS)))
        for n in range(rng.randrange(1, 4))
    ]
    theirs = webdataset.WebDataset(shards, shardshuffle=False).to_tuple("__key__", "jpg;jpeg;png;webp", "cls")
    assert contents(index_of(tmp_path)) == [(key, image, [int(label)]) for key, image, label in theirs]


@pytest.mark.parametrize("format", FORMATS)
def test_long_and_non_ascii_keys(format):
    keys = ["d" * 119 + "/" + "k" * 80, "猫/café"] + ([] if format == tarfile.USTAR_FORMAT else ["k" * 200])
    data = tar_bytes([(f"{key}.{field}", "7") for key in keys for field in ("cls", "jpg")], format)
    assert walk(data) == [(key, b"7", 7) for key in keys]


def test_our_writer_gives_the_bytes_that_tarfile_gives():
    members = [("k" * 96 + ".jpg", b""), ("k" * 97 + ".jpg", bytes(512)), ("é.cls", b"1"), ("a/b.png", b"x" * 700)]
    ours = b"".join(tar.member(name, data) for name, data in members) + tar.END
    assert ours == tar_bytes(members)[: len(ours)]


def test_members_that_are_not_adjacent_are_paired_by_key():
    members = [("0.jpg", "a"), ("1.jpg", "b"), ("0.cls", "5"), ("1.cls", "6")]
    assert walk(tar_bytes(members)) == [("0", b"a", 5), ("1", b"b", 6)]


def test_a_key_may_come_again_in_another_shard_or_later_in_the_same(tmp_path):
    write_tar(tmp_path / "0.tar", plain([0, 1]) + plain([2]))
    write_tar(tmp_path / "1.tar", plain([3]))
    assert (keys_of(index_of(tmp_path)), labels_of(index_of(tmp_path))) == (["s0", "s1", "s0", "s0"], [0, 1, 2, 3])


def test_an_unusual_image_field_is_listed_and_can_be_picked(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("x.input.JPG", "in"), ("x.1.jpg", "one"), ("x.cls", "0")])
    with pytest.raises(UserError, match=r"Fields seen: input\.jpg, 1\.jpg, cls.*`image:`"):
        index_of(shard)
    assert contents(index_of(shard, image="Input.jpg")) == [("x", b"in", [0])]
    assert contents(index_of(shard, image="png;1.jpg")) == [("x", b"one", [0])]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([*plain([0]), ("b.jpg", "x")], r"'b', with no \.cls label"),
        ([*plain([0]), ("b.cls", "1")], "'b', with a label and no image"),
        ([*plain([0]), ("s0.JPG", "x")], r"'s0\.JPG' twice"),
        ([("a.jpg", "x"), ("a.xml", "boxes")], "Fields seen: jpg, xml.*`label:`"),
        ([("README.md", "x")], "holds no samples. Fields seen: md"),
    ],
)
def test_incomplete_samples_are_named(tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        index_of(write_tar(tmp_path / "0.tar", members))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    import numpy as np

    array = io.BytesIO()
    np.save(array, np.array([Trap(tmp_path / "ran")], object), allow_pickle=True)
    extra = [("s0.pkl", pickle.dumps(Trap(tmp_path / "ran"))), ("s0.npy", array.getvalue())]
    shard = write_tar(tmp_path / "0.tar", plain([3]) + extra)
    assert labels_of(index_of(shard)) == [3]
    for label in ("pkl", "npy"):
        with pytest.raises(UserError, match=f"{label} is no label"):
            index_of(shard, label=label)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("length", "message"),
    [
        (2560 + 1, r"cut inside 's1\.cls'"),
        (2048 + 100, "cut in a header"),
        (2048, "cut between"),
        (0, "cut to nothing"),
    ],
)
def test_a_cut_shard_is_named_with_a_way_on(tmp_path, length, message):
    write_tar(tmp_path / "0.tar", plain([1]))
    put(tmp_path / "1.tar", tar_bytes(plain([2, 3]))[:length])
    with pytest.raises(UserError, match=rf"(?s)1\.tar is {message}.*skip_bad_shards: true"):
        index_of(tmp_path)
    assert labels_of(index_of(tmp_path, skip_bad_shards=True)) == [1]


def test_links_are_passed_over_with_a_warning(tmp_path, caplog):
    link = tarfile.TarInfo("other.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "s0.jpg"
    assert keys_of(index_of(put(tmp_path / "0.tar", link.tobuf() + tar_bytes(plain([1]))))) == ["s0"]
    assert "Left out 1 file (other.jpg): links in an archive are not followed" in caplog.text


def test_a_hole_of_zeros_is_not_taken_for_the_end():
    data = tar_bytes(plain([1, 2, 3]))
    with pytest.raises(tar.BadShard, match="data after the end-of-archive mark"):
        walk(data[:2048] + bytes(2048) + data[4096:])


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("size", [tar.MAX_MEMBER_BYTES + 1, 1 << 50])
def test_a_huge_member_is_refused_from_its_header(format, size):
    info = tarfile.TarInfo("big.jpg")
    info.size = size
    with pytest.raises(tar.BadShard, match=r"'big\.jpg', past the limit of 256 MiB"):
        list(tar.members([info.tobuf(format)]))


def test_random_damage_gives_an_error_or_the_right_samples():
    """Tar has no checksum over a member's content, so the bytes hit here are those of headers, padding and the end."""
    outcomes = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        whole = tar_bytes(random_members(rng, 5), rng.choice(FORMATS))
        with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
            content = {at for member in archive for at in range(member.offset_data, member.offset_data + member.size)}
        data, end = bytearray(whole), max(content) + 1500
        at = rng.choice([at for at in range(min(end, len(whole))) if at not in content])
        match seed % 4:
            case 0:
                del data[rng.randrange(end) :]
            case 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                del data[at : at + rng.randrange(1, 400)]
            case 3:
                data[at:at] = rng.randbytes(rng.randrange(1, 400))
        try:
            found = walk(bytes(data), chunk=rng.randrange(1, 5000))
        except tar.BadShard:
            outcomes["error"] += 1
        else:
            assert found == walk(whole), seed
            outcomes["right"] += 1
    assert min(outcomes["error"], outcomes["right"]) > 50
