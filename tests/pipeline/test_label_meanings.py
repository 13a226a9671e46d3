"""What a label file's values stand for: classes, splits or neither. `pack` and the index must agree."""

import io
from urllib.parse import quote

import openpyxl
import pytest

from tests.pipeline.archives import index_of, named_labels, pack, put, tree, write_tar
from vitrail.errors import UserError


def table(tmp_path, header, cells, names=None, keys=None):
    """Write an image and a row for each cell, both as a folder and as a shard. Return the label file."""
    names = names or [f"p{number}.png" for number in range(len(cells))]
    tree(tmp_path / "src", names)
    write_tar(tmp_path / "0.tar", [(name, name) for name in names])
    rows = [f"{key},{cell}" for key, cell in zip(keys or names, cells, strict=True)]
    return put(tmp_path / "l.csv", "\n".join([header, *rows]))


def counts(index):
    return dict(zip(index.class_names or range(index.classes), index.class_counts.tolist(), strict=True))


@pytest.fixture(params=["pack", "index"])
def read(request, tmp_path):
    def packed(**options):
        [index] = pack(tmp_path / "src", tmp_path / "out", **options).values()
        return index

    return packed if request.param == "pack" else lambda **options: index_of(tmp_path / "0.tar", **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([0, 1, 2, 2], {0: 1, 1: 1, 2: 2}),
        ([1, 2, 3, 3], {"1": 1, "2": 1, "3": 2}),
        ([1, -1] * 3, {"-1": 3, "1": 3}),
        ([1001, 2005, 1001], {"1001": 2, "2005": 1}),
        (["0", "7", "A", "B", "7", "A"], {"0": 1, "7": 2, "A": 2, "B": 1}),
        (["cat", "Cat", "cat", "dog"], {"cat": 3, "dog": 1}),
        (["a", "A", "a"], {"A": 1, "a": 2}),
    ],
)
def test_the_evident_classes(tmp_path, read, cells, expected):
    assert counts(read(labels=table(tmp_path, "image,label", cells))) == expected


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("file,remark", [f"a photo of thing number {n}" for n in range(17)], "captions or identifiers"),
        ("file,age", list(range(18, 81)), "amounts and not like classes"),
        ("file,label", [-1, 0, 1] * 3, "If all three are classes"),
        ("file,Edema,Fracture", ["1,0", "-1,1"], "may mean uncertain"),
    ],
)
def test_what_may_be_no_classes_is_refused(tmp_path, read, header, cells, message):
    with pytest.raises(UserError, match=message):
        read(labels=table(tmp_path, header, cells))


def test_blank_one_hot_cells_are_zeros(tmp_path, read):
    labels = table(tmp_path, "Path,Age,Edema,Fracture", ["60,1.0,", "50,,1.0", "40,0.0,1.0", "30,1.0,1.0"])
    assert counts(read(labels=labels, label="Edema,Fracture")) == {"Edema": 2, "Fracture": 3}


NAMES = ["a.png", "b.png", "my cat.png", "café.png"]


@pytest.mark.parametrize(
    "keys",
    [
        [f"/data/local-files/?d=photos/{quote(name)}" for name in NAMES],
        [f"/data/upload/3/5e0c7a1{number}-{name.replace(' ', '_')}" for number, name in enumerate(NAMES)],
        [f"https://example.com/photos/{quote(name)}?width=3" for name in NAMES],
    ],
)
def test_keys_that_are_urls(tmp_path, read, keys):
    labels = table(tmp_path, "image,choice", ["cat", "dog"] * 2, NAMES, keys)
    assert counts(read(labels=labels, label="choice")) == {"cat": 2, "dog": 2}


@pytest.mark.parametrize(
    ("column", "trained", "held_out"), [("split", "train", "val"), ("Usage", "Training", "val"), ("is_valid", 0, 1)]
)
def test_a_split_column_is_honoured(tmp_path, column, trained, held_out):
    cells = [f"{name},{split}" for split in (trained, trained, held_out) for name in ("cat", "dog")]
    labels = table(tmp_path, f"file,label,{column}", cells)
    train, val = pack(tmp_path / "src", tmp_path / "out", labels=labels).values()
    assert (counts(train), named_labels(val)) == ({"cat": 2, "dog": 2}, {"p4.png": "cat", "p5.png": "dog"})
    with pytest.raises(UserError, match="holds the splits"):
        index_of(tmp_path / "0.tar", labels=labels)
    assert index_of(tmp_path / "0.tar", labels=labels, split="val").keys(range(2)) == ["p4", "p5"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_spreadsheet_gives_what_its_csv_does(tmp_path, read):
    table(tmp_path, "", range(3), ["001.png", "002.png", "003.png"])
    rows = [["Survey of pets"], [], ["Image ID", "Label"], [1, 0], [2, 1.0], [None, None], [3, 1]]
    labels = put(tmp_path / "l.xlsx", workbook(Notes=[["Made in May"]], Labels=rows))
    assert counts(read(labels=labels)) == {0: 1, 1: 2}


def test_a_sheet_for_each_split(tmp_path):
    table(tmp_path, "", range(3))
    header = ["file", "label"]
    sheets = workbook(train=[header, ["p0.png", "cat"], ["p1.png", "dog"]], test=[header, ["p2.png", "dog"]])
    test, train = pack(tmp_path / "src", tmp_path / "out", labels=put(tmp_path / "l.xlsx", sheets)).values()
    assert (train.samples, named_labels(test)) == (2, {"p2.png": "dog"})
