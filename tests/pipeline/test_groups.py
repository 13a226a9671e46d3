"""Slices that keep copies and subfolders together, and have every class."""

from collections import Counter

import pytest

from tests.pipeline.archives import index_of, pack, tree, write_tar
from tests.pipeline.test_splits import members

TEST, TRAIN, VAL = (0, 0.1), (0.1, 0.9), (0.9, 1)


def sides(folder, files, by, bounds=(TEST, TRAIN, VAL)):
    [index] = pack(tree(folder / "images", files), folder / "shards").values()
    parts = {each: members(index, each, by) for each in bounds}
    assert sum(map(len, parts.values())) == len(files)
    return {file: each for each, part in parts.items() for file in part}


def test_copies_stay_together_and_no_image_moves_when_others_come_or_are_renamed(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.jpg": f"image {n % 200}" for n in range(400)}
    before = sides(tmp_path / "before", files, "content")
    assert len({(files[file], side) for file, side in before.items()}) == 200
    assert 280 < Counter(before.values())[TRAIN] < 360
    renamed = {file.replace("/", "/x"): image for file, image in files.items()}
    after = sides(tmp_path / "after", renamed | {"a/new.jpg": "new"}, "content")
    assert all(after[file.replace("/", "/x")] == side for file, side in before.items())


def test_every_class_is_on_as_many_sides_as_it_has_images(tmp_path):
    files = [f"class{number}/{image}.jpg" for number in range(40) for image in range(1 + number % 4)]
    found = sides(tmp_path, files, "content")
    for number in range(40):
        own = {side for file, side in found.items() if file.startswith(f"class{number}/")}
        assert own == set([TRAIN, VAL, TEST][: 1 + number % 4])


def test_a_subfolder_stays_together_across_classes_and_with_its_copies(tmp_path):
    names = [f"{name}/p{n}/visit{image}/{image}.jpg" for name in "ab" for n in range(30) for image in range(2)]
    loose = [f"c/{n}.jpg" for n in range(10)]
    copies = {f"a/p{n}/copy.jpg": f"b/p{n + 1}/visit0/0.jpg" for n in range(0, 20, 2)}
    found = sides(tmp_path, {name: name for name in names + loose} | copies, "subfolder")
    assert len({(file.split("/")[1], found[file]) for file in [*names, *copies]}) == 30
    assert all(found[copy] == found[original] for copy, original in copies.items())
    assert len({(file[0], side) for file, side in found.items()}) == 9


def test_a_placeholder_in_every_subfolder_does_not_make_them_one(tmp_path):
    names = [f"{'ab'[n % 2]}/p{n}/{image}.jpg" for n in range(30) for image in range(2)]
    blanks = {f"{'ab'[n % 2]}/p{n}/blank.jpg": "blank" for n in range(30)}
    found = sides(tmp_path, {name: name for name in names} | blanks, "subfolder")
    assert len({found[blank] for blank in blanks}) == 1 and len({found[name] for name in names}) == 3
    assert len({(name.split("/")[1], found[name]) for name in names}) == 30


@pytest.mark.parametrize("label", [None, "none"])
def test_without_class_folders_an_images_own_folder_stays_together(tmp_path, label):
    fields = [(f"scans/{n % 20}/{n}", n) for n in range(100)]
    files = [member for key, n in fields for member in ((f"{key}.cls", str(n % 3)), (f"{key}.jpg", key))]
    index = index_of(write_tar(tmp_path / "0.tar", files), label=label)
    train, val = ({key.split("/")[1] for key in members(index, each, "subfolder")} for each in ((0, 0.8), (0.8, 1)))
    assert val and len(train) + len(val) == 20
