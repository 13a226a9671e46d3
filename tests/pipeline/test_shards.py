"""Finding shards, and the layouts that other tools write."""

import json
import tarfile

import numpy as np
import pytest

from tests.pipeline.archives import contents, index_of, keys_of, labels_of, npy, picture, plain, put, write_tar
from vitrail.errors import UserError
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.shards import Source, list_shards


def listed(*patterns, **keys):
    return list_shards(Source(tuple(map(str, patterns)), **keys)).names()


@pytest.fixture(params=["data", "my data [v1] (final)", "a {copy}"])
def folder(request, tmp_path):
    for number in (0, 1, 2, 10):
        write_tar(tmp_path / request.param / f"{number}.tar", plain([number], f"n{number}-"))
    put(tmp_path / request.param / "README.md", "words")
    put(tmp_path / request.param / "._0.tar", "macOS")
    return tmp_path / request.param


def test_every_spelling_finds_the_same_shards_in_numeric_order(folder):
    spellings = [[folder], [folder / "*.tar"], [folder / "*"], [folder / "{{0..2},10}.tar"]]
    spellings += [[f"{folder}/{{0..2}}.tar::{folder}/10.tar"], [folder / "[0-2].tar", f"file://{folder}/10.tar"]]
    for spelling in spellings:
        assert listed(*spelling) == ["0.tar", "1.tar", "2.tar", "10.tar"]
    assert len({index_of(*spelling).folder for spelling in spellings}) == 1


def test_shards_may_lie_in_several_folders(tmp_path):
    for part in ("a", "b/deep"):
        write_tar(tmp_path / part / "0.tar", plain([len(part)]))
    assert listed(tmp_path / "**/*.tar") == ["0.tar", "../b/deep/0.tar"]
    assert labels_of(index_of(tmp_path / "b/deep", tmp_path / "a")) == [6, 1]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("nowhere", "nowhere not found"),
        ("x-*.tar", r"x-\*.tar not found"),
        ("{0..1.tar", "braces do not match"),
        ("{0,0}.tar", "0.tar is listed twice"),
        ("{0..99999999999}.tar", "2,000,000 shards at most"),
        ("{0..%s}.tar" % ("9" * 5000), "2,000,000 shards at most"),
        ("{0..999}{0..999}{a..z}.tar", "2,000,000 shards at most"),
        ("{a,b,c,d,e,f,g,h}" * 8, "2,000,000 shards at most"),
        ("{" * 5000 + "a,b" + "}" * 5000, "16 pairs of braces"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_patterns_are_refused(tmp_path, pattern, message):
    write_tar(tmp_path / "0.tar", plain([0]))
    with pytest.raises(UserError, match=message):
        listed(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("pattern", ["a{1,2}{03..11}", "{a,{1..9..2},b{x,y}}-{c..f}", "{5..1}", "a,b{,c}"])
def test_expansions_are_counted_exactly(pattern):
    assert files._expansions(pattern) == len(files.expand_braces(pattern))


def test_a_pipe_url_is_never_run(tmp_path):
    write_tar(tmp_path / "0.tar", plain([0]))
    for pattern in (f"pipe:touch {tmp_path}/ran", f"{tmp_path}/0.tar::pipe:touch {tmp_path}/ran"):
        with pytest.raises(UserError, match="pipe: URLs"):
            listed(pattern)
    assert not (tmp_path / "ran").exists()


def test_the_webdataset_writer(tmp_path):
    import webdataset

    with webdataset.ShardWriter(f"{tmp_path}/w-%03d.tar", maxcount=2, verbose=0) as writer:
        for i in range(5):
            writer.write({"__key__": f"dir/{i}", "png": picture(i), "cls": i, "json": {"label": "other"}})
    index = index_of(f"{tmp_path}/w-{{000..001}}.tar::{tmp_path}/w-002.tar")
    assert contents(index) == [(f"dir/{i}", picture(i), [i]) for i in range(5)]


@pytest.fixture
def timm(tmp_path):
    def shard(name, labels):
        extra = [(f"s{i}.json", json.dumps({"label": n, "label_12k": n - 5})) for i, n in enumerate(labels)]
        return write_tar(tmp_path / name, sorted(plain(labels) + extra)).name

    train = [shard("imagenet-train-0000.tar", [7, -1, 0]), shard("imagenet-train-0001.tar", [21840])]
    splits = {
        "train": {"filenames": train, "shard_lengths": [999, 999], "num_samples": 1998},
        "validation": {"filenames": [shard("imagenet-validation-00.tar", [3, 6])], "num_samples": 2},
        "train_12k": {"filenames": train, "alt_label": "label_12k"},
        "test": {"filenames": ["imagenet-test-00.tar"]},
    }
    put(tmp_path / "_info.json", json.dumps({"name": "imagenet", "splits": splits}))
    return tmp_path


def test_timm_layout(timm):
    train = index_of(timm, split="train")
    assert (labels_of(train), keys_of(train), train.classes) == ([7, 0, 21840], ["s0", "s2", "s0"], 21841)
    assert index_of(timm / "imagenet-train-{0000..0001}.tar") == train
    assert labels_of(index_of(timm, split="validation")) == labels_of(index_of(timm / "*-validation-*.tar")) == [3, 6]
    assert labels_of(index_of(timm, split="train_12k")) == [2, 21835]


def test_a_folder_of_splits_is_never_read_as_one_in_silence(timm):
    with pytest.raises(UserError, match=r"train, train_12k, validation.*`split: train`"):
        index_of(timm)
    with pytest.raises(UserError, match="has no split 'test'"):
        index_of(timm, split="test")
    assert listed(timm, split="Val") == ["imagenet-validation-00.tar"]
    (timm / "_info.json").unlink()
    with pytest.raises(UserError, match="holds the splits train, validation"):
        index_of(timm)
    assert listed(timm / "*.tar", split="validation") == ["imagenet-validation-00.tar"]
    with pytest.raises(UserError, match=r"holds the splits train, validation.*list a pattern for each"):
        listed(timm / "*.tar")


def test_a_shard_that_the_info_file_lists_is_missed(timm):
    (timm / "imagenet-train-0001.tar").unlink()
    with pytest.raises(UserError, match=r"imagenet-train-0001\.tar is missing"):
        index_of(timm, split="train")


@pytest.fixture
def clip_benchmark(tmp_path):
    for split, count in (("train", 11), ("test", 1)):
        for n in range(count):
            kind = ("webp", "png", "jpg")[n % 3]
            members = [(f"s{n}.cls", str(n // 4)), (f"s{n}.{kind}", f"{split}{n}")]
            write_tar(tmp_path / split / f"{n}.tar", members)
        put(tmp_path / split / "nshards.txt", f"{count}\n")
    put(tmp_path / "classnames.txt", "cat\ndog\ngreat dane\nunused\n")
    return tmp_path


def test_clip_benchmark_layout(clip_benchmark):
    train, test = index_of(clip_benchmark / "train"), index_of(clip_benchmark, split="test")
    assert contents(train) == [(f"s{n}", b"train%d" % n, [n // 4]) for n in range(11)]
    assert contents(test) == [("s0", b"test0", [0])]
    assert train.class_names == test.class_names == ("cat", "dog", "great dane", "unused")
    assert (test.classes, train.class_sorted) == (4, True)
    with pytest.raises(UserError, match="holds the splits test, train"):
        index_of(clip_benchmark)
    (clip_benchmark / "train/10.tar").unlink()
    with pytest.raises(UserError, match=r"train/10\.tar is missing"):
        index_of(clip_benchmark / "train")


def test_equal_shard_names_in_two_folders_get_separate_indexes(clip_benchmark, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    train, test = (index_of(clip_benchmark / split / "0.tar", write_under=output) for split in ("train", "test"))
    assert (contents(train)[0][1], contents(test)[0][1]) == (b"train0", b"test0")


def test_clip_benchmark_multi_label(tmp_path):
    rows = np.array([[0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]], np.float32)
    write_tar(
        tmp_path / "0.tar", [m for i, row in enumerate(rows) for m in ((f"{i}.npy", npy(row)), (f"{i}.webp", "x"))]
    )
    index = index_of(tmp_path)
    assert (index.multi_label, index.classes) == (True, 5)
    assert index.labels([2, 1, 0]).tolist() == [[0, -1], [-1, -1], [1, 3]]


def test_img2dataset_layout(tmp_path):
    for name, animals in (("00000", ["zebra", "ant"]), ("00001", []), ("00003", ["moth"])):
        members = [
            (f"{name}{i}.{field}", content)
            for i, animal in enumerate(animals)
            for field, content in (("jpg", animal), ("json", json.dumps({"animal": animal, "url": "u"})), ("txt", "t"))
        ]
        write_tar(tmp_path / f"{name}.tar", members)
        put(tmp_path / f"{name}.parquet", "PAR1")
        put(tmp_path / f"{name}_stats.json", "{}")
    assert (index_of(tmp_path).samples, index_of(tmp_path).classes) == (3, 0)
    with pytest.raises(UserError, match=r"its fields: animal, url.*json:<field>"):
        index_of(tmp_path, label="json:kind")
    index = index_of(tmp_path, label="json:animal")
    assert (labels_of(index), index.class_names, index.string_labels) == ([2, 0, 1], ("ant", "moth", "zebra"), True)
    with pytest.raises(UserError, match=r"00002\.tar is missing"):
        index_of(tmp_path / "{00000..00003}.tar", label="json:animal")
    assert index_of(tmp_path / "{00000..00003}.tar", label="json:animal", skip_bad_shards=True) == index


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_tar_by_hand(tmp_path, format):
    members = [(".", None), ("./v1.0", None), ("./v1.0/b.JPEG", "b"), ("./v1.0/._b.JPEG", "fork"), ("./README", "hi")]
    members += [("./a.jpg", "a"), ("./.DS_Store", "x"), ("./__MACOSX/c.jpg", "x"), ("./README.md", "hi")]
    members += [("./a.cls", "1\r\n"), ("./metadata.json", "{}"), ("./v1.0/b.CLS", "\ufeff 0\n")]
    shard = write_tar(tmp_path / "0.tar", members, format=format)
    assert contents(index_of(shard)) == [("./v1.0/b", b"b", [0]), ("./a", b"a", [1])]


def test_what_cannot_be_read_by_offset_points_to_pack(tmp_path):
    shard = write_tar(tmp_path / "zipped/0.tar.gz", plain([0]), mode="w:gz")
    put(tmp_path / "folders/cat/0.jpg", "x")
    for given in (shard, shard.parent, tmp_path / "folders"):
        with pytest.raises(UserError, match="vitrail pack"):
            index_of(given)


def test_timms_info_file_may_lack_its_underscore_and_another_tools_is_passed_over(timm):
    (timm / "_info.json").rename(timm / "info.json")
    assert labels_of(index_of(timm, split="train_12k")) == [2, 21835]
    put(timm / "info.json", '{"splits": ["train"]}')
    assert labels_of(index_of(timm, split="validation")) == [3, 6]


def test_patterns_expand_as_webdatasets_do(monkeypatch):
    from webdataset.shardlists import expand_urls

    monkeypatch.setenv("WDS_ROOT", "/data")
    pattern = "${ROOT}/{a,b}-{08..11}.tar::s3://bucket/{0..10..5}.tar"
    assert [url for each in files.resolve_patterns([pattern]) for url in files.expand_braces(each)] == expand_urls(
        pattern
    )
    with pytest.raises(UserError, match="WDS_UNSET, which is not set"):
        files.resolve_patterns(["${UNSET}/0.tar"])
