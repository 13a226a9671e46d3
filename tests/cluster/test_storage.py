from concurrent.futures import ThreadPoolExecutor

import pytest

from vitrail.cluster import storage
from vitrail.errors import UserError


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    root = str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")
    return storage.join(root, "my runs [v2]")


def test_files_are_written_listed_read_and_removed(folder):
    for name in ("b/deep", "a"):
        storage.write(storage.join(folder, name), b"0123456789")
    file = storage.join(folder, "a")
    assert storage.names(folder) == ["a", "b"] and storage.names(storage.join(folder, "none")) == []
    assert storage.read_ranges([(file, 7, 9), (file, 0, 2)]) == [b"78", b"01"]
    assert storage.local_copy(file, "v1").read_bytes() == b"0123456789"
    storage.remove(storage.join(folder, "b"))
    assert storage.names(folder) == ["a"]
    storage.remove(file)
    assert not storage.exists(file)


def test_a_staged_file_appears_whole_or_not_at_all(folder):
    file = storage.join(folder, "file")
    with storage.staged(file) as draft:
        draft.write_bytes(b"old")
    with pytest.raises(KeyError), storage.staged(file) as draft:
        draft.write_bytes(b"half")
        raise KeyError
    assert storage.read(file) == b"old" and storage.names(folder) == ["file"]


def test_one_of_several_creators_wins(folder):
    file = storage.join(folder, "claim")
    with ThreadPoolExecutor(6) as threads:
        errors = [f.exception() for f in [threads.submit(storage.create, file, bytes([i])) for i in range(6)]]
    assert sum(isinstance(error, FileExistsError) for error in errors) == 5
    assert storage.read(file) == bytes([errors.index(None)])


def test_a_newer_or_damaged_format_is_named(tmp_path):
    file = str(tmp_path / "thing.json")
    storage.write_json(file, 2, {})
    with pytest.raises(UserError, match=r"thing\.json has format 2"):
        storage.read_json(file, 1)
    storage.write(file, b'{"form')
    with pytest.raises(UserError, match=r"thing\.json is damaged"):
        storage.read_json(file, 1)


def test_secrets_are_taken_out_of_urls():
    text = "see https://me:p@ss@host:5000/x?token=abc and postgresql://me:pw@db/name or s3://bucket/shard-?.tar"
    assert storage.redact(text) == "see https://host:5000/x and postgresql://db/name or s3://bucket/shard-?.tar"


@pytest.mark.parametrize(
    ("variables", "status", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, 2, "check the AWS credentials"),
        ({"AWS_ACCESS_KEY_ID": ""}, 2, "no AWS credentials"),
    ],
)
def test_wrong_or_missing_credentials_give_one_line(bucket, tmp_path, variables, status, cause):
    from tests.jobs.driver import vitrail

    result = vitrail("inspect", f"{bucket}/train", HOME=str(tmp_path), **variables)
    assert result.returncode == status and len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr and bucket in result.stderr
