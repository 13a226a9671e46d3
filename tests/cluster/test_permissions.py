import json
import math
import os
import stat

import pytest

from vitrail.cluster import storage


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def image(tmp_path):
    file = tmp_path / "home" / "photos" / "a.png"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"pixels")
    return file


@pytest.mark.parametrize(
    ("home", "photos", "file", "expected"),
    [
        (0o755, 0o755, 0o644, 0o644),
        (0o711, 0o755, 0o644, 0o644),
        (0o755, 0o755, 0o600, 0o600),
        (0o755, 0o700, 0o644, 0o600),
        (0o700, 0o755, 0o644, 0o600),
        (0o750, 0o755, 0o644, 0o640),
        (0o750, 0o755, 0o604, 0o600),
    ],
)
def test_a_copy_is_as_readable_as_its_source_and_the_folders_above_it(image, tmp_path, home, photos, file, expected):
    for path, wanted in ((image.parents[1], home), (image.parent, photos), (image, file)):
        path.chmod(wanted)
    copy = str(tmp_path / "out" / "copy.png")
    with storage.staged(copy, storage.readers_of([str(image)], copy)) as draft:
        draft.write_bytes(b"pixels")
        assert mode(draft) == expected
    assert mode(copy) == expected


def test_a_folder_above_both_guards_both(image, tmp_path):
    image.parents[1].chmod(0o700)
    assert storage.readers_of([str(image)], str(image.parents[1] / "out")) == storage.EVERYONE
    assert storage.readers_of([str(image)], str(tmp_path / "out")) == storage.OWNER


def test_links_are_followed(image, tmp_path):
    image.parents[1].chmod(0o700)
    (tmp_path / "file.png").symlink_to(image)
    (tmp_path / "folder").symlink_to(image.parent)
    for source in ("file.png", "folder", "folder/a.png"):
        assert storage.readers_of([str(tmp_path / source)], str(tmp_path / "out")) == storage.OWNER


def test_a_store_or_a_missing_source_is_private(image, tmp_path):
    for other in ("s3://bucket/a.tar", str(tmp_path / "gone")):
        assert storage.readers_of([str(image), other], str(tmp_path / "out")) == storage.OWNER


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_copy_goes_to_the_group_of_its_source(image, tmp_path):
    os.chown(image.parent, -1, 4321)
    image.parent.chmod(0o750)
    copy = str(tmp_path / "copy.png")
    storage.write(copy, b"pixels", storage.readers_of([str(image)], copy))
    assert (mode(copy), os.stat(copy).st_gid) == (0o640, 4321)
    image.chmod(0o640)  # for another group, so now only those who are in both
    assert storage.readers_of([str(image)], copy) == storage.OWNER


def test_no_right_is_added(image, tmp_path):
    os.umask(0o077)
    group = storage.Readers(group=os.getegid())
    storage.write(str(tmp_path / "copy"), b"", group)
    storage.make_folder(str(tmp_path / "folder"), group)
    assert (mode(tmp_path / "copy"), mode(tmp_path / "folder")) == (0o600, 0o700)
    storage.restrict(image.parent, group)
    assert mode(image.parent) == 0o750


def test_stored_json_is_standard_and_older_files_still_open(tmp_path):
    file = tmp_path / "a.json"
    storage.write_json(str(file), 1, {"scores": {"loss": math.nan, "each": (1.5, -math.inf)}})
    assert json.loads(file.read_bytes(), parse_constant=pytest.fail)["scores"] == {"loss": None, "each": [1.5, None]}
    file.write_bytes(b'{"format": 1, "loss": NaN}')
    assert math.isnan(storage.read_json(str(file), 1)["loss"])
