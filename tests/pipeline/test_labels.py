"""Labels in shards and in side files, and class-name files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.pipeline.archives import index_of, keys_of, labels_of, npy, plain, put, write_tar
from vitrail.errors import UserError


def shard_with(folder, field, values):
    members = [member for i, value in enumerate(values) for member in ((f"{i}.jpg", "x"), (f"{i}.{field}", value))]
    return write_tar(folder / "0.tar", members)


def documents(*values):
    return [json.dumps({"meta": {"y": value}}) for value in values]


@pytest.mark.parametrize(
    ("label", "values", "expected", "classes"),
    [
        ("cls", ["3", "-1", "007", "2.0", "1.2E+01"], [3, 7, 2, 12], 13),
        ("cls", ["big\xa0e\u0301meu", "big émeu\n", "ant"], [1, 1, 0], 2),
        ("cls", ["dog", "cat"], [1, 0], 2),
        ("npy", [npy(np.int64(4)), npy(np.array([1], np.uint8))], [4, 1], 5),
        ("npy", [npy(np.array([[False, True, True, False]]))], [[1, 2]], 4),
        ("json:meta.y", documents(2, 1.0, -1, True), [2, 1, 1], 3),
        ("json:meta.y", documents([5, 2], [], 1, -1), [[2, 5], [], [1]], 6),
        ("json:meta.y", documents([0, 0, 1, 0]), [[2]], 4),
        ("json:meta.y", documents(["b", "c"], [], ["a"]), [[1, 2], [], [0]], 3),
    ],
)
def test_label_forms(tmp_path, label, values, expected, classes):
    index = index_of(shard_with(tmp_path, label.partition(":")[0], values), label=label)
    assert (labels_of(index), index.classes) == (expected, classes)


@pytest.mark.parametrize(
    ("label", "values", "message"),
    [
        ("cls", ["1", ""], "'1', whose .cls is no label"),
        ("cls", ["1.5"], "'1.5' is neither"),
        ("cls", ["1", "cat"], "all numbers or all names.*'0'.*'1'.*'cat'"),
        ("cls", ["4000000000"], "limit of 1,000,000 classes"),
        ("cls", ["-1"], "all are negative"),
        ("npy", [npy(np.array([0.3, 0.7]))], "nor a vector of zeros and ones"),
        ("npy", [npy(np.zeros(3)).replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }")], "npy is no label"),
        ("json:meta.y", documents(None), "'None' is neither"),
        ("json:y", ["[" * 100_000], "nested too deeply"),
        ("json", ["{}"], "cls, npy or json:<field>"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_labels_are_named(tmp_path, label, values, message):
    with pytest.raises(UserError, match=message):
        index_of(shard_with(tmp_path, label.partition(":")[0], values), label=label)


@pytest.mark.parametrize(
    "text",
    ["cat\ncafé, au lait", "\ufeffcat\r\ncafé, au lait\r\n\r\n", "cat \rcafé, au lait\t\r", "cat\ncafé, au lait\n"],
)
def test_class_names_as_people_save_them(tmp_path, text):
    write_tar(tmp_path / "0.tar", plain([0]))
    put(tmp_path / "classnames.txt", text)
    assert index_of(tmp_path).class_names == ("cat", "café, au lait")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\n", r"sample 's1' of .*0\.tar has the label 2, but .*classnames\.txt names 2 classes"),
        ("a\n\nb\nc", r"classnames\.txt, line 2"),
        ("\na\nb\nc", r"classnames\.txt, line 1"),
        ("", r"classnames\.txt, line 1"),
        ("a\nb\nc".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_class_names_that_do_not_fit(tmp_path, content, message):
    write_tar(tmp_path / "0.tar", plain([0, 2]))
    put(tmp_path / "classnames.txt", content)
    with pytest.raises(UserError, match=message):
        index_of(tmp_path)


def test_a_class_names_file_numbers_string_labels_and_an_edit_is_noticed(tmp_path):
    shard = shard_with(tmp_path, "cls", ["cat", "dog"])
    put(tmp_path / "classnames.txt", "emu\ndog\ncat")
    assert labels_of(index_of(shard)) == [2, 1]
    put(tmp_path / "classnames.txt", "emu\ndog")
    with pytest.raises(UserError, match=r"'cat', which is not in .*classnames\.txt"):
        index_of(shard)


def test_class_names_above_an_unrelated_folder_are_not_taken(tmp_path):
    put(tmp_path / "classnames.txt", "a\nb")
    assert index_of(write_tar(tmp_path / "pets/0.tar", plain([0]))).class_names is None


@pytest.fixture
def unlabelled(tmp_path):
    return write_tar(tmp_path / "0.tar", [("./in/a.jpg", "x"), ("007.png", "x"), ("c.jpg", "x")])


SIDE_FILES = {
    "plain.csv": "key,label\nin/a,2\n007,0\nc,-1\nunused,1\n",
    "excel.csv": '\ufeffMy labels;;\r\n\r\nNote; Label ;Filename\r\n"x;y";2.0;a.JPG\r\n;;\r\n;0;7\r\n;-1;c.jpg\r\n',
    "tabs.tsv": "id\tclass\nin\\a.jpg\t2\n007\t0\nc\t-1",
    "object.json": '\ufeff{"in/a": 2, "007": 0, "c": -1}',
    "records.json": '[{"key": "a", "label": 2}, {"label": 0, "key": 7}, {"key": "c", "label": -1}]',
    "metadata.jsonl": '{"file_name": "a.jpg", "label": 2}\r\n\r\n{"key": "007", "label": 0}\n{"key": "c", "label": -1}',
}


@pytest.mark.parametrize("name", SIDE_FILES)
def test_side_files(unlabelled, name):
    index = index_of(unlabelled, labels=put(unlabelled.parent / name, SIDE_FILES[name]))
    assert (keys_of(index), labels_of(index), index.classes) == (["./in/a", "007"], [2, 0], 3)


def test_a_parquet_side_file_with_a_chosen_column(unlabelled):
    side = unlabelled.parent / "labels.parquet"
    pq.write_table(pa.table({"key": ["c", "007", "a"], "label": ["x", "y", "x"], "tags": [[4], [], [0, 1]]}), side)
    assert labels_of(index_of(unlabelled, labels=side)) == [0, 1, 0]
    assert labels_of(index_of(unlabelled, labels=side, label="tags")) == [[0, 1], [], [4]]


def test_a_side_file_overrides_the_shards_and_an_edit_is_noticed(tmp_path):
    shard = write_tar(tmp_path / "0.tar", plain([0, 0]))
    first = index_of(shard, labels=put(tmp_path / "l.csv", "key,label\ns0,1\ns1,2"))
    second = index_of(shard, labels=put(tmp_path / "l.csv", 'key,label\ns0,0 3\ns1,"[2, 4]"'))
    assert (labels_of(first), labels_of(second), labels_of(index_of(shard))) == ([1, 2], [[0, 3], [2, 4]], [0, 0])
    assert first.digest != second.digest


def test_real_json_is_matched_by_the_number_in_the_key(tmp_path, unlabelled):
    real = put(tmp_path / "real.json", "[[], [970, 795], [1, 0]]")
    shard = write_tar(tmp_path / "v.tar", [(f"n01/ILSVRC2012_val_0000000{n}.JPEG", "x") for n in (2, 3, 1)])
    assert labels_of(index_of(shard, labels=real)) == [[795, 970], [0, 1], []]
    with pytest.raises(UserError, match="ILSVRC2012_val_<number>"):
        index_of(unlabelled, labels=real)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", "key,label\na,1\nc,1", r"no label for sample '007' of .*0\.tar"),
        ("l.csv", "key,label\na,1\na,2", "line 3: the key 'a' comes twice"),
        ("l.csv", "key,label\na,\n", "line 2: the label of 'a'"),
        ("l.csv", "key,label\na,1,5\n", "line 2: there are more cells"),
        ("l.csv", "a,1\n007,2", "needs a column `key` and a column `label`"),
        ("l.csv", "key,label\ncafé,1".encode("cp1252"), "Save it as UTF-8"),
        ("l.json", '{"a": 1, "a": 2}', "'a' comes twice"),
        ("l.json", '{"a": 1,', "not valid JSON"),
        ("l.parquet", "PAR1", "cannot be read as Parquet"),
        ("l.xlsx", "PK", "cannot be read as a spreadsheet"),
        ("l.docx", "PK", "ends in .parquet"),
        ("l.csv", None, "does not exist"),
    ],
)
def test_bad_side_files_are_named(unlabelled, name, content, message):
    if content:
        put(unlabelled.parent / name, content)
    with pytest.raises(UserError, match=message) as caught:
        index_of(unlabelled, labels=unlabelled.parent / name)
    assert name in str(caught.value)
