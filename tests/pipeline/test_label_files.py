"""Folders of images with a label file, as people really save one."""

import json

import pytest

from tests.pipeline.archives import index_of, labels_of, named_labels, pack, put, surveyed, tree, write_tar, zip_bytes
from vitrail.errors import UserError

SHOT = "Screenshot 2024-05-01 at 10.11.22"
IMAGES = ["img/a.jpg", "img/007.png", f"img/{SHOT}.jpg"]


def packed(tmp_path, text, name="l.csv", **options):
    labels = put(tmp_path / name, text)
    [index] = pack(tree(tmp_path / "src", IMAGES), tmp_path / f"out-{name}", labels=labels, **options).values()
    return index


def with_cells(*cells):
    return "file,label\n" + "".join(f'{image},"{cell}"\n' for image, cell in zip(IMAGES, cells, strict=True))


def in_order(index):
    return [named_labels(index).get(image) for image in IMAGES]


SAVED = {
    "bare.csv": f"id,label\na,cat\n7,dog\n{SHOT},cat",
    "excel.csv": f"\ufeffsep=;\r\nPets, 2024;;\r\n;;\r\nFile Name;Class ;\r\n"
    f"a.JPG;cat;\r\n;;\r\n007.png; dog;\r\n{SHOT}.jpg;cat;",
    "pandas.csv": f",image_path,breed\n0,/data/img/a.jpg,cat\n1,./img/007.png,dog\n2,C:\\img\\{SHOT}.jpg,cat\n",
    "headless.txt": f'a.jpg cat\n007.png dog\n"{SHOT}.jpg" cat\n',
    "one-hot.tsv": f"ImageId\tcat\tdog\na\t1.0\t0.00E+00\n007\t0\t1\n{SHOT}\tTRUE\tFALSE\n",
    "rows.jsonl": "\n".join(
        json.dumps({"file_name": n, "label": c}) for n, c in zip(IMAGES, ["cat", "dog", "cat"], strict=True)
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_digest(tmp_path, name):
    clean = packed(tmp_path, with_cells("cat", "dog", "cat"))
    assert in_order(clean) == ["cat", "dog", "cat"]
    assert packed(tmp_path, SAVED[name], name).digest == clean.digest


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["cat bird", "cat", ""], "space", ["bird+cat", "cat", ""]),
        (["cat|sea bird", "cat", "cat"], "|", ["cat+sea bird", "cat", "cat"]),
        (["cat, bird", "bird,", "cat"], ",", ["bird+cat", "bird", "cat"]),
        (["3;17", "2", "-1"], ";", ["3+17", "2", None]),
        (["cat bird", "cat", "bird"], "none", ["cat bird", "cat", "bird"]),
        (["['cat', 'bird']", "['cat' 'dog']", "[]"], None, ["bird+cat", "cat+dog", ""]),
        (["('cat',)", "{'dog', 'cat'}", "[cat, sea bird]"], None, ["cat", "cat+dog", "cat+sea bird"]),
        (["[0. 1. 0.]", "[1 0 1]", "[False, False, True]"], None, ["1", "0+2", "2"]),
        (["[1, 0]", "[0, 1]", "[1, 1]"], None, ["0", "1", "0+1"]),
        (["[1, 0]", "[0, 1]", "[2]"], None, ["0+1", "0+1", "2"]),
        (["red fox", "red panda", "arctic fox"], None, ["red fox", "red panda", "arctic fox"]),
        (["rock", "paper", "none"], None, ["rock", "paper", "none"]),
    ],
)
def test_what_a_cell_may_hold(tmp_path, cells, separator, expected, caplog):
    assert in_order(packed(tmp_path, with_cells(*cells), label_separator=separator)) == expected
    assert bool(caplog.text) == (None in expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["cat bird", "cat", "bird"], "'cat bird', which may be several names.*--label-separator space"),
        (["cat|bird", "dog", "dog"], r"--label-separator '\|'"),
        (["cat,bird", "dog", "dog"], "--label-separator ','"),
        (["cat; bird", "cat", "bird; dog"], "--label-separator ';'"),
        *(([missing, "cat", "dog"], "img/a.*missing value") for missing in ("nan", "None", "NULL", "#N/A", "<NA>")),
        *(([printed, "cat", "dog"], "printed object") for printed in ("tensor(3)", "np.int64(3)", "b'cat'")),
        (["3", "cat", "dog"], "all numbers or all names"),
    ],
)
def test_what_is_no_class_name_is_refused_by_pack_and_by_the_index(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        packed(tmp_path, with_cells(*cells))
    shard = write_tar(tmp_path / "0.tar", [(image, "x") for image in IMAGES])
    with pytest.raises(UserError, match=message):
        index_of(shard, labels=tmp_path / "l.csv")


def test_a_name_that_holds_another_stays_one_class(tmp_path, caplog):
    cells = ["hot dog", "dog", "cat"]
    assert in_order(packed(tmp_path, with_cells(*cells))) == cells
    assert "may be several names" in caplog.text


def test_a_listed_class_may_have_any_name(tmp_path):
    put(tmp_path / "src/classnames.txt", "cat\nNone\n")
    assert packed(tmp_path, with_cells("None", "cat", "cat")).class_names == ("cat", "None")


def test_chosen_columns(tmp_path, caplog):
    text = f"Photo,age,dog,cat,eel\na,3,1,1,0\n007,4,0,0,0\n{SHOT},5,0,1,0\nlost,1,0,1,0\n,1,0,1,0\n"
    with pytest.raises(UserError, match="--key"):
        packed(tmp_path, text)
    with pytest.raises(UserError, match="age holds '3', not 0 or 1"):
        packed(tmp_path, text, key="photo")
    index = packed(tmp_path, text, key="photo", label=("dog", "cat", "eel"))
    assert (in_order(index), index.class_names) == (["dog+cat", "", "cat"], ("dog", "cat", "eel"))
    for line in ("1 column (age)", "1 label row (lost): no image", "1 label row (line 6): no key"):
        assert line in caplog.text
    assert packed(tmp_path, text, "m.csv", key="Photo", label="dog,cat,eel").digest == index.digest


def test_the_key_column_of_a_side_file_for_shards(tmp_path, caplog):
    shard = write_tar(tmp_path / "0.tar", [("a.png", "x"), ("b.png", "x")])
    assert labels_of(index_of(shard, labels=put(tmp_path / "l.csv", "ImageId,Class\na,n02\nb,n01\nc,n01"))) == [1, 0]
    assert "Left out 1 label row (c)" in caplog.text
    assert labels_of(index_of(shard, labels=put(tmp_path / "m.csv", "id,of,label\nb,a,0\na,b,1"), key="of")) == [0, 1]


def test_packed_shards_take_a_side_file_by_their_source_paths(tmp_path):
    pack(tree(tmp_path / "src", IMAGES), tmp_path / "out", label="none")
    index = index_of(tmp_path / "out", labels=put(tmp_path / "l.csv", with_cells("a", "b", "c")))
    assert in_order(index) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("images", "rows", "message"),
    [
        (["train/1.jpg", "test/1.jpg"], "1.jpg,a", "fits two images"),
        (["1.jpg", "1.png"], "1.jpg,a", "fits two images"),
        (["1.jpg"], "x/1.jpg,a\ny/1.jpg,b", "all fit the image"),
        (["1.jpg"], "2.jpg,a", "keys look like '2.jpg'"),
        (["1.jpg", "2.jpg"], '1.jpg,"a\n2.jpg,b\n', "quote above left open"),
    ],
)
def test_rows_that_fit_no_one_image(tmp_path, images, rows, message):
    with pytest.raises(UserError, match=message):
        surveyed(tree(tmp_path / "src", images), labels=put(tmp_path / "l.csv", f"file,label\n{rows}"))


@pytest.mark.parametrize("zipped", [False, True])
def test_each_splits_metadata_is_found(tmp_path, zipped, caplog):
    members = {"train/a.png": "1", "train/a.jpg": "2", "test/a.png": "3"}
    members["train/metadata.csv"] = "file_name,label\na.png,cat\na.jpg,dog\n"
    members["test/metadata.jsonl"] = '{"file_name": "a.png", "label": "dog"}'
    source = put(tmp_path / "a.zip", zip_bytes(members.items())) if zipped else tree(tmp_path / "src", members)
    test, train = map(named_labels, pack(source, tmp_path / "out").values())
    assert (train, test, caplog.text) == ({"train/a.png": "cat", "train/a.jpg": "dog"}, {"test/a.png": "dog"}, "")


@pytest.mark.parametrize(
    ("table", "classes", "warning"),
    [
        ("file_name,label\na/1.png,a\na/2.png,a\nb/3.png,b", ["a", "b"], ""),
        ("file_name,label\na/1.png,0\na/2.png,0\nb/3.png,1", ["a", "b"], "labels in use: folders"),
        ("file_name,label\na/1.png,x\na/2.png,y\nb/3.png,x", ["x", "y"], "give different classes"),
        ("file_name,label\na/1.png,b", ["a", "b"], "labels in use: folders"),
        ("file_name,text\na/1.png,a caption", ["a", "b"], ""),
        ("file_name,remark\na/1.png,blurred", ["a", "b"], "label file cannot be used"),
    ],
)
def test_class_folders_beside_a_label_file(tmp_path, table, classes, warning):
    survey = surveyed(tree(tmp_path, {"a/1.png": "1", "a/2.png": "2", "b/3.png": "3", "metadata.csv": table}))
    assert survey.class_names == classes
    assert warning in " ".join(survey.warnings) and bool(warning) == bool(survey.warnings)


def test_a_label_file_fills_in_for_a_split_with_no_class_folders(tmp_path, caplog):
    members = dict.fromkeys(["train/n01/images/a.png", "train/n02/images/b.png", "val/images/c.png"], "x")
    members["val/val_annotations.txt"] = "c.png\tn02\t0\t32\t44\t62\n"
    _, val = pack(tree(tmp_path / "src", members), tmp_path / "out").values()
    assert (named_labels(val), val.class_names) == ({"val/images/c.png": "n02"}, ("n01", "n02"))
    assert "Left out 4 columns (column 3" in caplog.text


def test_keys_that_start_again_in_each_shard_are_refused(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", [("0.jpg", str(number))])
    with pytest.raises(UserError, match=r"in both 0\.tar and 1\.tar"):
        index_of(tmp_path, labels=put(tmp_path / "l.csv", "key,label\n0,1"))


def test_one_hot_vectors_of_two_classes_in_shards(tmp_path):
    for shard, labels in enumerate([[[1.0, 0.0]] * 3, [[0, 1]]]):
        texts = [json.dumps({"label": label}) for label in labels]
        write_tar(
            tmp_path / f"src/{shard}.tar", [(f"{n}.{f}", t) for n, t in enumerate(texts) for f in ("png", "json")]
        )
    [index] = pack(tmp_path / "src", tmp_path / "out").values()
    assert index_of(tmp_path / "src").class_counts.tolist() == index.class_counts.tolist() == [3, 1]


@pytest.mark.parametrize("nulls", [2, 30])
def test_null_labels_count_as_lost_images(tmp_path, nulls):
    names = [f"{number:02d}.jpg" for number in range(60)]
    rows = [{"file": name, "label": None if i < nulls else "ab"[i % 2]} for i, name in enumerate(names)]
    labels = put(tmp_path / "l.jsonl", "\n".join(map(json.dumps, rows)))
    source = tree(tmp_path / "src", names)
    shard = write_tar(tmp_path / "shards/0.tar", [(name, (tmp_path / "src" / name).read_bytes()) for name in names])

    def packed_index():
        [index] = pack(source, tmp_path / "out", labels=labels).values()
        return index

    for read in (packed_index, lambda: index_of(shard, labels=labels)):
        if nulls == 2:
            assert read().samples == 58
        else:
            with pytest.raises(UserError, match=r"(?s)30 of 60.*allow_left_out"):
                read()
