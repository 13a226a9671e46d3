"""Which folders `pack` takes for splits and classes, and when it says that it may be wrong."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.pipeline.archives import (
    contents,
    index_of,
    named_labels,
    pack,
    picture,
    plain,
    put,
    surveyed,
    tar_bytes,
    tree,
    write_tar,
    zip_bytes,
)
from vitrail.errors import UserError
from vitrail.pipeline.sources.files import expand_braces


def folders(root, patterns):
    return tree(root, [f"{folder}/1.png" for pattern in patterns.split() for folder in expand_braces(pattern)])


def reading(survey):
    """`split:class,class ...`, with the classes that have images."""
    return " ".join(
        f"{name}:" + ",".join(its for its, n in zip(survey.class_names, split.class_counts, strict=True) if n)
        for name, split in survey.splits.items()
    )


@pytest.mark.parametrize(
    ("given", "expected", "warning"),
    [
        ("{cat,dog}", ":cat,dog", None),
        ("{a,b}/images", ":a,b", None),
        ("car train train/old", ":car,train", None),
        ("{bullet_train,freight_train}", ":bullet_train,freight_train", None),
        ("wrap/{train,val}/{cat,dog}", "train:cat,dog val:cat,dog", None),
        ("{train,val}/images/{cat,dog}", "train:cat,dog val:cat,dog", None),
        ("{Training_set,Test_set}/{cat,dog}", "Test_set:cat,dog Training_set:cat,dog", None),
        ("{cat,dog}/{train,test}", "test:cat,dog train:cat,dog", None),
        ("{train,test,clinic}/{cat,dog}", "clinic:cat,dog test:cat,dog train:cat,dog", None),
        ("{train,test}/{cat,unknown}", "test:cat,unknown train:cat,unknown", None),
        ("seg_train/seg_train/{a,b} seg_test/seg_test/a seg_pred/seg_pred", "seg_test:a seg_train:a,b", "seg_pred/"),
        ("train/a test", "train:a", "Left out 1 image (test/1.png): in no class folder"),
        ("{train,test}/{cat,dog} samples", "test:cat,dog train:cat,dog", "(samples/1.png): in none of the splits"),
        ("{train,test}/{cat,dog} paper/figures", "test:cat,dog train:cat,dog", "(paper/figures/1.png)"),
        ("train/{cat,dog} docs", "train:cat,dog", "(docs/1.png)"),
        ("train/{n01,n02}/images val/images", "train:n01,n02", "(val/images/1.png): in no class folder"),
        ("train/{cat,dog} test/unknown", "train:cat,dog", "(test/unknown/1.png)"),
        ("bus/trip1 car/trip2 train/trip3", ":bus,car,train", None),
        ("{bus,car,train}/images", ":bus,car,train", None),
        ("{a,b}/{car,train}", ":a,b", None),
        ("{car,train} {car,train}/more", ":car,train", None),
        ("car/{c1,c2} train/{t1,t2}", ":car,train", None),
        ("x/only", ":only", "only one class"),
        ("{Cat,cat,big_dog,bigdog}", ":Cat,big_dog", "'bigdog' as 'big_dog', 'cat' as 'Cat'"),
        ("train/{Cat,dog} val/{cat,dog}", "train:Cat,dog val:Cat,dog", "'cat' as 'Cat'"),
        ("site{1..4}/{cat,dog}", ":cat,dog", None),
        ("{cat,dog}/patient{1..3}", ":cat,dog", None),
        ("{cat,dog,unlabelled}", ":cat,dog", "(unlabelled/1.png): in a folder of images that have no labels"),
        ("{0..11}", ":" + ",".join(map(str, range(12))), None),
    ],
)
def test_layouts_that_are_found(tmp_path, given, expected, warning):
    survey = surveyed(folders(tmp_path, given))
    assert reading(survey) == expected
    assert warning in " ".join(survey.warnings) if warning else not survey.warnings


@pytest.mark.parametrize(
    ("layout", "expected", "left_out"),
    [
        ("{class}", ":test,train", 0),
        ("*/{class}", ":day_cam,night_cam", 0),
        ("{split}/*/{class}/", "test:cat,dog train:cat,dog", 0),
        ("train/{class}_cam", ":day,night", 4),
        ("*/{split}_*/{class}", "day:cat,dog night:cat,dog", 0),
    ],
)
def test_a_layout_overrules(tmp_path, layout, expected, left_out):
    survey = surveyed(folders(tmp_path, "{train,test}/{day,night}_cam/{cat,dog}/deep"), layout=layout)
    assert (reading(survey), survey.samples, len(survey.warnings)) == (expected, 8 - left_out, bool(left_out))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("{train,test}", {}, "No image in .* has a class"),
        ("images", {}, "--label none"),
        ("train/{steam,diesel} car", {}, r"--layout '\{split\}/\{class\}' or --layout '\{class\}'"),
        ("{bus,car,test,train,tram}", {}, "test may be a split, or a class"),
        ("train/{cat,dog} val/{cat,dgo}", {}, "no training image has: dgo"),
        ("{art,clip,real,shop}/{a,b}", {}, r"or those within them, a, b.*--layout '\*/\{class\}'"),
        ("{cat,dog}/{images,masks}", {}, r"--layout '\{class\}/images'"),
        ("{00000,00001}", {}, "parts of a download"),
        ("{cat,nan}", {}, "nan looks like a missing value"),
        ("{a,b}", {"layout": "{clas}"}, "cannot be read"),
        ("{a,b}", {"layout": "*/{class}"}, "outside the layout"),
        ("{a,b}", {"layout": "{class}", "label": "none"}, "have no use"),
        ("{a,b}", {"label": "json:label"}, "no label beside its images"),
        ("{a,b}", {"key": "id"}, "--labels"),
        ("{a,b}", {"image": "png"}, "loose images"),
        ("{a,b}", {"labels": "/absent.csv"}, "does not exist"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, given, options, message):
    source = folders(tmp_path / "src", given)
    archive = put(
        tmp_path / "src.zip", zip_bytes((path.relative_to(source).as_posix(), "x") for path in source.rglob("*.png"))
    )
    for each in (source, archive)[: 1 if "image" in options else 2]:
        with pytest.raises(UserError, match=message):
            pack(each, tmp_path / "new/out", **options)
        assert set(tmp_path.iterdir()) == {source, archive}


def test_an_archive_for_each_split(tmp_path):
    put(tmp_path / "train.zip", zip_bytes([("train/cat/1.png", "1"), ("train/dog/1.png", "2")]))
    put(tmp_path / "test.zip", zip_bytes([("test/1.png", "3")]))
    survey = surveyed(tmp_path)
    assert reading(survey) == "train:cat,dog"
    assert "Left out 1 image (test/test/1.png)" in survey.warnings[0]


def test_labels_in_a_file_beside_each_image(tmp_path):
    for n in range(4):
        tree(
            tmp_path / f"src/{n // 2:05}", {f"{n}.jpg": "x", f"{n}.json": json.dumps({"label": ["cat", "dog"][n % 2]})}
        )
    put(tmp_path / "src/00000.parquet", "metadata that outweigh the images")
    [index] = pack(tmp_path / "src", tmp_path / "out", label="json:label").values()
    assert named_labels(index) == {
        "00000/0.jpg": "cat",
        "00000/1.jpg": "dog",
        "00001/2.jpg": "cat",
        "00001/3.jpg": "dog",
    }
    with pytest.raises(UserError, match="Say where the labels are"):
        surveyed(tmp_path / "src")


def test_images_in_other_formats_are_named_with_the_remedy(tmp_path, caplog):
    source = tree(tmp_path / "src", ["cat/a.png", "fox/a.png", "cat/b.DCM", "dog/a.dcm", "dog/b.dcm"])
    [index] = pack(source, tmp_path / "out", allow_left_out=True).values()
    assert (index.samples, index.class_names) == (2, ("cat", "fox"))
    assert "Left out 3 files (cat/b.DCM, dog/a.dcm, dog/b.dcm): DICOM images cannot be decoded. Convert" in caplog.text


@pytest.mark.parametrize(("encoding", "names"), [("utf-8", ["café", "猫"]), ("cp437", ["café", "über"])])
def test_zip_names_without_the_flag_for_utf8(tmp_path, encoding, names):
    stand_ins = {(letter * len(name.encode(encoding))): name for letter, name in zip("QZ", names, strict=True)}
    data = zip_bytes((f"{stand_in}/1.png", "x") for stand_in in stand_ins)
    for stand_in, name in stand_ins.items():
        data = data.replace(f"{stand_in}/".encode(), f"{name}/".encode(encoding))
    survey = surveyed(put(tmp_path / "pets.zip", data))
    assert (survey.class_names, len(survey.warnings)) == (names, encoding != "utf-8")


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_configurations_of_a_hub_dataset_are_not_merged(tmp_path):
    for config in ("full", "cropped"):
        parquet(tmp_path / f"{config}/train-00000-of-00001.parquet", image=[picture(0), picture(1)], label=[0, 1])
    with pytest.raises(UserError, match="split train in each of cropped, full"):
        surveyed(tmp_path)
    assert (surveyed(tmp_path / "full").samples, surveyed(tmp_path / "**/*.parquet").samples) == (2, 4)


def test_versions_in_one_folder_are_joined_aloud(tmp_path):
    for name in ("full-train-0", "full-train-1", "small-train-0", "full-test-0"):
        parquet(tmp_path / f"{name}.parquet", image=[picture(0)], label=[0])
    [warning] = surveyed(tmp_path).warnings
    assert "full-train-*.parquet, small-train-*.parquet are packed as one set" in warning
    assert surveyed(tmp_path / "full-*.parquet").warnings == []


def test_parquet_rows_with_no_image_or_no_label_are_left_out_aloud(tmp_path, caplog):
    parquet(tmp_path / "src/train.parquet", jpg=[picture(0), None, picture(1)], label=[0, 1, 1], url=["u"] * 3)
    parquet(tmp_path / "src/test.parquet", jpg=[picture(2)], label=pa.array([None], pa.int64()), url=["u"])
    [index] = pack(tmp_path / "src", tmp_path / "out").values()
    assert index.class_counts.tolist() == [1, 1]
    for line in ("1 row (", "row 1): no image bytes", "1 image (test/", "negative or null", "1 column (url)"):
        assert line in caplog.text
    assert surveyed(tmp_path / "src", label="none").samples == 3


def test_of_two_image_columns_the_names_decide(tmp_path):
    masks, photos = [picture(0), picture(1)], [picture(2), picture(3)]
    parquet(tmp_path / "a/0.parquet", mask=masks, image=photos, label=[0, 1])
    [index] = pack(tmp_path / "a", tmp_path / "out").values()
    assert {data for _, data, _ in contents(index)} == set(photos)
    parquet(tmp_path / "b/0.parquet", left=masks, right=photos, label=[0, 1])
    with pytest.raises(UserError, match=r"columns left, right\. Pick one with --image"):
        surveyed(tmp_path / "b")


def test_a_parquet_files_own_split_column(tmp_path):
    parquet(tmp_path / "0.parquet", image=[*map(picture, range(3))], label=[0, 1, 1], split=["train", "train", "test"])
    assert {name: split.samples for name, split in surveyed(tmp_path).splits.items()} == {"test": 1, "train": 2}


def test_joined_archives_are_refused_with_the_way_to_mend_them(tmp_path):
    joined = put(tmp_path / "0.tar", tar_bytes(plain([0, 1], "a")) + tar_bytes(plain([0, 1], "b")))
    with pytest.raises(UserError, match="tar -i"):
        pack(joined, tmp_path / "out")


@pytest.mark.parametrize("kind", ["folder", "zip", "shard"])
def test_images_with_no_labels(tmp_path, kind, caplog):
    names = ["a.jpg", "x/b.v2.png", "x/y/c.JPEG"]
    source = {
        "folder": lambda: tree(tmp_path / "src", names),
        "zip": lambda: put(tmp_path / "src.zip", zip_bytes((name, name) for name in names)),
        "shard": lambda: write_tar(tmp_path / "0.tar", [(name, name) for name in names]),
    }[kind]()
    [index] = pack(source, tmp_path / "out", label="none").values()
    assert (named_labels(index), index.classes, caplog.text) == (dict.fromkeys(names, ""), 0, "")
    assert index_of(tmp_path / "out") == index_of(tmp_path / "out", label="none") == index


def test_the_digest_of_a_packed_source_never_changes(tmp_path):
    names = [f"{split}/{n % 10}/{n}.v1.jpg" for split in ("train", "val") for n in range(30)]
    archive = put(tmp_path / "a.zip", zip_bytes((f"wrap/{name}", name) for name in names))
    packed = [*pack(tree(tmp_path / "src", names), tmp_path / "a").values(), *pack(archive, tmp_path / "b").values()]
    assert [index.digest[:12] for index in packed] == ["f878f9fe748f", "e6cf202f74c3", "6c229dfe25b8", "41fd38c89900"]
