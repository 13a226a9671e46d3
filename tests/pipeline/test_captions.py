"""Captions: where they are found, how they are indexed and packed, and what the readers make of them."""

import io
import json
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.model import pairs
from tests.pipeline.archives import index_of, keys_of, pack, picture, put, surveyed, tree, write_tar, zip_bytes
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.batch import BatchSpec, View
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.fields.tokens import Tokenizer
from vitrail.pipeline.index import scans
from vitrail.pipeline.index.caption_indexing import open_captions
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.ranges import read_captions
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.sources.shards import Source


def dataset_of(folder, **keys):
    source = Source((str(folder),), **keys)
    index = open_index(source, write_under=None)
    return Dataset("web", index, captions=open_captions(source, index, write_under=None))


def captions_by_key(folder, **keys):
    dataset = dataset_of(folder, **keys)
    return dict(zip(keys_of(dataset.index), read_captions(dataset.captions, np.arange(dataset.samples)), strict=True))


def members_of(folder, extension):
    with tarfile.open(next(folder.glob("*.tar"))) as shard:
        return {each.name: shard.extractfile(each).read() for each in shard if each.name.endswith(extension)}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    pairs.save_wordpiece(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer({file.name: file.read_bytes() for file in folder.iterdir()}, pairs.LENGTH)


def sampler_of(dataset, tokenizer, batch_size):
    spec = BatchSpec({"image": View((8, 8), Crop("none"))}, tokenizer=tokenizer)
    return TrainSampler((dataset,), (1,), batch_size, 0, spec)


@pytest.mark.parametrize("setting", [None, "txt", "json:caption", "caption"])
def test_img2datasets_shards_need_no_option(tmp_path, caplog, setting):
    samples = pairs.write_captioned(tmp_path, 130, lines=3, empty=[4])
    assert list(captions_by_key(tmp_path, caption=setting).values()) == [tuple(texts) for _, texts in samples]
    dataset = dataset_of(tmp_path, caption=setting)
    assert (dataset.labelled, dataset.captions.empty, caplog.text) == (False, 1, "")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\xef\xbb\xbfa\xc2\xa0caf\xc3\xa9\r\n\r\n  two \r\n", ("a caf\xe9", "two")),
        (b" \n", ()),
        ("caf\xe9".encode("latin-1"), ()),
        ("a cat".encode("utf-16-le"), ()),
        (None, ()),
    ],
)
def test_a_caption_as_it_is_saved(tmp_path, content, expected):
    others = [(f"{key}.{field}", "text") for key in "bc" for field in ("jpg", "txt")]
    write_tar(tmp_path / "0.tar", [("a.jpg", "x"), *([] if content is None else [("a.txt", content)]), *others])
    assert captions_by_key(tmp_path)["a"] == expected
    assert dataset_of(tmp_path).captions.empty == (0 if expected else 1)


def test_shards_are_read_once_for_images_and_captions_and_an_older_index_stays(tmp_path, monkeypatch):
    members = [(f"s{n}.{field}", data) for n in range(4) for field, data in (("jpg", "x"), ("txt", f"text {n}"))]
    write_tar(tmp_path / "0.tar", members + [(f"s{n}.cls", "-1" if n == 1 else "0") for n in range(4)])
    scanned, scan = [], scans._scan
    monkeypatch.setattr(scans, "_scan", lambda *arguments: scanned.append(1) or scan(*arguments))
    expected = {"s0": ("text 0",), "s2": ("text 2",), "s3": ("text 3",)}
    assert (captions_by_key(tmp_path), len(scanned)) == (expected, 1)
    for folder in [*(tmp_path / "_vitrail").glob("scans-*"), *(tmp_path / "_vitrail").glob("captions-*")]:
        storage.remove(str(folder))
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "_vitrail").glob("index-*/**/*")}
    assert captions_by_key(tmp_path) == expected
    assert before == {file: file.stat().st_mtime_ns for file in before}


def test_an_edited_caption_changes_only_the_identity_that_reads_it(tmp_path):
    identities = []
    for text in ("a cat", "a dog"):
        write_tar(tmp_path / "0.tar", [("a.jpg", "x"), ("a.txt", text)])
        identities.append(dataset_of(tmp_path).identity())
    assert [key for key in identities[0] if identities[0][key] != identities[1][key]] == ["captions"]


def test_a_table_captions_shards_and_its_split_column_holds(tmp_path):
    write_tar(tmp_path / "shards/0.tar", [(f"{key}.jpg", "x") for key in "abc"])
    rows = ["image,caption,split", 'a.jpg,"one, two",train', "a.jpg,three,train", "b.jpg,,train", "c.jpg,four,test"]
    table = str(put(tmp_path / "captions.csv", "\n".join(rows)))
    assert captions_by_key(tmp_path / "shards", labels=table, split="train") == {"a": ("one, two", "three"), "b": ()}
    with pytest.raises(UserError, match="holds the splits test, train"):
        index_of(tmp_path / "shards", labels=table)


def test_what_cannot_be_meant_is_refused(tmp_path):
    pairs.write_captioned(tmp_path, 3)
    with pytest.raises(UserError, match=r"No sample .* has a caption in `json:alt`"):
        dataset_of(tmp_path, caption="json:alt")
    with pytest.raises(UserError, match="`caption` is txt, json:<field>"):
        dataset_of(tmp_path, caption="json")
    write_tar(tmp_path / "00001.tar", [("a.jpg", "x"), ("a.cls", "0")])
    with pytest.raises(UserError, match=r"00001.tar has labels and 00000.tar has only captions"):
        dataset_of(tmp_path)


def test_a_batch_has_the_tokenizers_tokens_from_the_reads_of_its_images(tmp_path, tokenizer, monkeypatch):
    samples = pairs.write_captioned(tmp_path, 12, lines=3, empty=[7])
    dataset, reads, read_ranges = dataset_of(tmp_path), [], storage.read_ranges
    monkeypatch.setattr(storage, "read_ranges", lambda ranges: reads.append(ranges) or read_ranges(ranges))
    list(read(sampler_of(dataset, None, 12), range(1, 41), range(12)))
    without, drawn = len(reads), Counter()
    for batch in read(sampler_of(dataset, tokenizer, 12), range(1, 41), range(12)):
        assert batch.weights.tolist() == [0 if number == 7 else 1 for number in batch.ids]
        assert [message.partition(".tar: ")[2] for message in batch.bad] == ["sample 000000007: its caption is empty"]
        for number, tokens, mask in zip(batch.ids, batch["tokens"], batch["token_mask"], strict=True):
            if number != 7:
                theirs = tokenizer.library(samples[number][1], padding="max_length", max_length=pairs.LENGTH)
                place = theirs["input_ids"].index(tokens.tolist())
                assert mask.tolist() == theirs["attention_mask"][place]
                drawn[number, place] += 1
    assert len(reads) == 2 * without
    assert len(drawn) == sum(len(texts) for _, texts in samples)


def test_a_slots_caption_does_not_depend_on_who_reads_it(tmp_path, tokenizer):
    pairs.write_captioned(tmp_path, 30, lines=4)
    sampler = sampler_of(dataset_of(tmp_path), tokenizer, 10)
    whole = list(read(sampler, range(1, 4), range(10)))[-1]
    [part] = read(sampler, range(3, 4), range(4, 10))
    assert np.array_equal(part["tokens"], whole["tokens"][4:])


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def two_shards(folder):
    for key in "ab":
        write_tar(folder / f"part-{key}.tar", [item for item in (IMAGES | BESIDE).items() if item[0][0] == key])
    return folder


IMAGES = {"a.png": picture(0), "b.png": picture(1)}
BESIDE = {"a.txt": "one\r\ntwo", "a.json": '{"score": 1}', "b.txt": "three", "b.json": '{"score": 2}'}
TABLE = {"file_name": ["a.png", "b.png"], "text": [["one", "two"], ["three"]], "score": [1, 2]}
LINES = "\n".join(json.dumps(dict(zip(TABLE, row, strict=True))) for row in zip(*TABLE.values(), strict=True))
SOURCES = {
    "files beside": lambda at: tree(at, IMAGES | BESIDE),
    "img2dataset's folders": lambda at: tree(
        at, {f"0000{int(n[0] == 'b')}/{n}": c for n, c in (IMAGES | BESIDE).items()}
    ),
    "zip": lambda at: put(at / "x.zip", zip_bytes(sorted((IMAGES | BESIDE).items(), reverse=True))),
    "shards": two_shards,
    "CSV": lambda at: tree(
        at, IMAGES | {"metadata.csv": "file,caption,score\na.png,one,1\na.png,two,1\nb.png,three,2"}
    ),
    "JSON Lines": lambda at: tree(at, IMAGES | {"metadata.jsonl": LINES}),
    "a Parquet table": lambda at: tree(at, IMAGES | {"metadata.parquet": parquet(**TABLE)}),
    "Parquet with images": lambda at: put(
        at / "x.parquet", parquet(key=["a", "b"], jpg=list(IMAGES.values()), caption=TABLE["text"], score=[1, 2])
    ),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_pack_keeps_captions_and_fields(tmp_path, caplog, make):
    [index] = pack(make(tmp_path / "src"), tmp_path / "out").values()
    found = {key[-1]: texts for key, texts in captions_by_key(tmp_path / "out").items()}
    assert (found, index.classes, caplog.text) == ({"a": ("one", "two"), "b": ("three",)}, 0, "")
    scores = {name[-6]: int(json.loads(data)["score"]) for name, data in members_of(tmp_path / "out", ".json").items()}
    assert scores == {"a": 1, "b": 2}


def test_pack_keeps_captions_beside_classes_and_sees_an_edit(tmp_path):
    source = tree(tmp_path / "src", {"cat/a.png": "1", "cat/a.txt": "a cat", "dog/b.png": "2", "dog/b.txt": "a dog"})
    [index] = pack(source, tmp_path / "out").values()
    assert (index.class_names, surveyed(source).captions) == (("cat", "dog"), 2)
    assert captions_by_key(tmp_path / "out") == {"cat/a": ("a cat",), "dog/b": ("a dog",)}
    put(source / "cat/a.txt", "a cat")
    pack(source, tmp_path / "out")
    put(source / "cat/a.txt", "a lion")
    with pytest.raises(UserError, match="already holds shards"):
        pack(source, tmp_path / "out")


def test_a_caption_that_swallows_a_row_is_refused(tmp_path):
    source = tree(tmp_path, IMAGES | {"metadata.csv": 'file,caption\na.png,"one\nb.png,two\n'})
    with pytest.raises(UserError, match="Is a quote above left open"):
        surveyed(source)


@pytest.mark.parametrize("save", [pairs.save_sentencepiece, pairs.save_wordpiece])
def test_tokens_are_those_of_the_librarys_own_call(tmp_path, save):
    save(tmp_path)
    tokenizer = Tokenizer({file.name: file.read_bytes() for file in tmp_path.iterdir()}, pairs.LENGTH)
    texts = ["", "A RED disc!", "caf\xe9 <3 </s> \u72d7", "a blue square " * 9]
    theirs = tokenizer.library(texts, padding="max_length", max_length=pairs.LENGTH, truncation=True)
    assert tokenizer.encode(texts)["tokens"].tolist() == theirs["input_ids"]
