"""When `images:` is packed again, and what `pack` may touch and show where it writes."""

import os
import stat

import pytest

from tests.pipeline.archives import named_labels, pack, put, tree
from vitrail.errors import UserError
from vitrail.pipeline.pack.on_demand import pack_under
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.sources.files import file_at


def packed(tmp_path, source):
    return pack_under(str(tmp_path / "packed"), str(source), PackOptions(), [], None).split(None)


def test_a_new_class_in_a_sibling_split_is_noticed(tmp_path):
    source = tree(tmp_path / "pets", ["train/cat/1.jpg", "train/eel/2.jpg", "val/cat/3.jpg", "val/eel/4.jpg"])
    assert packed(tmp_path, source / "val").class_names == ("cat", "eel")
    tree(source, ["train/dog/5.jpg"])
    assert packed(tmp_path, source / "val").class_names == ("cat", "dog", "eel")


def test_a_list_of_classes_above_the_split_is_noticed(tmp_path):
    source = tree(tmp_path / "pets", ["val/cat/1.jpg", "val/dog/2.jpg"])
    for names in (("dog", "cat"), ("cat", "dog")):
        put(source / "classnames.txt", "\n".join(names))
        assert packed(tmp_path, source / "val").class_names == names


def test_a_found_label_file_counts_by_its_content(tmp_path):
    source = tree(tmp_path / "pets", ["a.jpg", "b.jpg"])
    for first, second in (("cat", "dog"), ("dog", "cat")):
        os.utime(put(source / "labels.csv", f"file,label\na.jpg,{first}\nb.jpg,{second}"), (0, 0))
        assert named_labels(packed(tmp_path, source)) == {"a.jpg": first, "b.jpg": second}


def test_a_list_of_other_classes_in_the_destination_is_kept(tmp_path):
    source, mine = tree(tmp_path / "src", ["cat/1.jpg", "dog/2.jpg"]), put(tmp_path / "out/classnames.txt", "mine")
    with pytest.raises(UserError, match=r"classnames\.txt is in the way"):
        pack(source, tmp_path / "out")
    assert mine.read_text() == "mine" and os.listdir(tmp_path / "out") == ["classnames.txt"]


def test_other_drafts_in_the_destination_are_kept(tmp_path):
    drafts = [put(tmp_path / "out" / name, "mine") for name in (".thesis.part", f"run/.model.{'0' * 32}.part")]
    pack(tree(tmp_path / "src", ["cat/1.jpg", "dog/2.jpg"]), tmp_path / "out")
    assert [draft.read_text() for draft in drafts] == ["mine", "mine"]


@pytest.mark.parametrize("closed", [".", "cat", "cat/1.jpg"])
def test_shards_of_private_images_are_private(tmp_path, closed):
    source = tree(tmp_path / "src", ["cat/1.jpg", "dog/2.jpg"])
    (source / closed).chmod(0o700)
    pack(source, tmp_path / "out")
    for name in ("shard-000000.tar", "_sources", "_vitrail"):
        assert stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) & 0o077 == 0
    stamp = file_at(f"{tmp_path}/out/shard-000000.tar")
    pack(source, tmp_path / "out")
    assert file_at(f"{tmp_path}/out/shard-000000.tar") == stamp
