"""A dataset's `only`, `except` and `where`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.jobs.samples import digits_job, save, trial_of
from tests.pipeline.archives import picture, plain, put, write_tar
from vitrail.errors import UserError
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.pipeline.subsets.name_hashes import hashes_of

KEYS = [f"s{number}" for number in range(20)]


@pytest.fixture
def dataset(tmp_path):
    """Two shards, each with the keys s0 to s19."""
    for shard in range(2):
        write_tar(tmp_path / f"shards/{shard}.tar", plain([0, 1] * 10))

    def opened(**keys):
        job = digits_job(tmp_path, tmp_path / "out")
        job["datasets"]["train"] = {"shards": "shards"} | keys
        return Assets(load_job(save(job, tmp_path / "job.yaml"))).dataset("train")

    return opened


def ids(dataset):
    return [number for chunk in dataset.chunks() for number in chunk.tolist()]


SAVED = {
    "plain.txt": "s3\ns5\n",
    "windows.txt": "\ufeffs5 \r\n\r\ns3\r\ns5",
    "table.csv": "score,key\n1,s3\n2,s5\n",
    "excel.csv": '\ufeffKept, May;\r\n;\r\nKey ;note\r\n"s3";a, b\r\ns5;\r\n;\r\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_list_as_people_save_it(dataset, tmp_path, name):
    put(tmp_path / name, SAVED[name])
    assert ids(dataset(only=name)) == [3, 5, 23, 25]
    assert ids(dataset(**{"except": name})) == sorted(set(range(40)) - {3, 5, 23, 25})


def test_a_shard_column_tells_repeated_keys_apart(dataset, tmp_path):
    pq.write_table(pa.table({"shard": ["s3://elsewhere/1.tar", "0"], "key": ["s3", "s5"]}), tmp_path / "list.parquet")
    assert ids(dataset(only="list.parquet")) == [5, 23]


def test_lists_compose_with_slices_and_limits(dataset, tmp_path):
    put(tmp_path / "some.txt", "\n".join(KEYS[:10]))
    put(tmp_path / "bad.txt", "s0")
    lists, listed = {"only": "some.txt", "except": "bad.txt"}, {*range(1, 10), *range(21, 30)}
    for by in ("position", "key"):
        half = {"slice": [0, 0.5], "slice_by": by}
        assert ids(dataset(**half, **lists)) == sorted(listed.intersection(ids(dataset(**half))))
    limited = ids(dataset(limit=7, **lists))
    assert len(limited) == 7 and listed.issuperset(limited)


def test_a_list_counts_by_the_samples_that_it_keeps(dataset, tmp_path):
    identities = []
    for text in ("s1\ns2", "s2\ns1\n", "s1\ns3"):
        put(tmp_path / "list.txt", text)
        identities.append(dataset(only="list.txt").identity())
    assert identities[0] == identities[1] != identities[2]


def test_entries_that_match_nothing_are_counted_and_refused_when_they_are_most(dataset, tmp_path, caplog):
    put(tmp_path / "list.txt", "s1\ns2\ngone\ngone")
    assert dataset(only="list.txt").samples == 4 and "1 of the 3 entries" in caplog.text
    put(tmp_path / "list.txt", "img_1\nimg_2\ns1")
    with pytest.raises(UserError, match=r"2 of the 3 entries .* 'img_1', and the dataset's keys like 's0'"):
        dataset(**{"except": "list.txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "leaves no sample"),
        ("a.csv", "url,score\nx,1", "needs a column `key` or `file`"),
        ("a.txt", "s1".encode("utf-16"), "not UTF-8"),
        ("a.parquet", "s1", "cannot be read"),
    ],
)
def test_a_list_that_cannot_be_used_is_named(dataset, tmp_path, name, content, message):
    put(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        dataset(only=name)


def test_training_draws_only_listed_images_by_their_source_paths(tmp_path):
    for name in ("cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"):
        put(tmp_path / "photos" / name, name)
    job = digits_job(tmp_path, tmp_path / "out", eval=[], batch_size=8)
    job["datasets"]["train"] = {
        "images": str(tmp_path / "photos"),
        "only": str(put(tmp_path / "l.txt", "./cat/a.png\ndog\\d.png")),
    }
    assert {key for _, key, _ in trial_of(job).task.training.sampler.describe(1)} == {"cat/a", "dog/d"}


FACTS = [
    {"width": 100, "language": "en", "uid": "a0", "nsfw": False, "scores": {"clip": 0.4}},
    {"width": 300, "language": "no", "uid": "a1", "nsfw": True, "scores": {"clip": 0.3}},
    {"width": "640", "language": "de", "uid": "a2", "nsfw": False, "scores": {"clip": float("nan")}},
    {"width": None, "language": "en", "uid": "a3"},
    "not an object",
]


@pytest.fixture
def web(dataset, tmp_path):
    """A shard as img2dataset writes it, with the keys 000000000 to 000000004."""
    members = [
        (f"{number:09}.{field}", content)
        for number, facts in enumerate(FACTS)
        for field, content in (("jpg", picture(number)), ("json", json.dumps(facts).encode()), ("txt", b"a caption"))
    ]
    write_tar(tmp_path / "web/00000.tar", members)
    return lambda **keys: ids(dataset(shards="web", **keys))


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("{width: {min: 300}}", [1, 2]),
        ("{width: {min: 100, max: 300}, language: en}", [0]),
        ("{language: [en, no]}", [0, 1, 3]),
        ("{nsfw: false}", [0, 2]),
        ("{scores.clip: {min: 3e-1}}", [0, 1]),
        ("{width: [640, 100]}", [0, 2]),
    ],
)
def test_where_keeps_the_samples_whose_json_meets_every_condition(web, where, kept):
    assert web(where=yaml.safe_load(where)) == kept


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"widht": {"min": 1}}, "no sample's .json has a number in `widht`.*width"),
        ({"language": {"min": 1}}, "has a number in `language`"),
        ({"language": "fr"}, "no sample meets the condition on `language`"),
        ({"width": {"above": 1}}, "unknown key `above`"),
        ({"width": {"min": 2, "max": 1}}, "not above `max`"),
    ],
)
def test_a_condition_that_cannot_be_met_is_named(web, where, message):
    with pytest.raises(UserError, match=message):
        web(where=where)


def test_the_tables_of_img2dataset_and_datacomp_work_as_they_are(web, tmp_path, caplog):
    status = ["success"] * 2 + ["failed_to_download"] * 5
    pq.write_table(
        pa.table({"key": [f"{n:09}" for n in (1, 3, 5, 6, 7, 8, 9)], "status": status}), tmp_path / "a.parquet"
    )
    assert web(only="a.parquet") == [1, 3] and not caplog.text
    (tmp_path / "metadata").mkdir()
    for uid in ("a0", "a2"):
        pq.write_table(pa.table({"uid": [uid], "url": ["x"]}), tmp_path / f"metadata/{uid}.parquet")
    assert web(only="metadata") == [0, 2] and web(only="metadata", where={"width": {"min": 200}}) == [2]


def test_a_keep_column_says_which_rows_count(dataset, tmp_path):
    assert ids(dataset(only=put(tmp_path / "a.csv", "key;Keep\ns1;TRUE\ns2;FALSE\ns3;\ns4;1").name)) == [1, 4, 21, 24]
    with pytest.raises(UserError, match="`keep` should be true or false, not 'maybe'"):
        dataset(only=put(tmp_path / "b.csv", "key,keep\ns1,maybe").name)


def test_a_names_hash_depends_on_that_name_alone():
    names = ["", "a", "ab" * 40, "é/日本", *(f"{n:09}" for n in range(5000)), *("x" * n for n in range(2, 30))]
    hashes = hashes_of(pa.array(names))
    assert len(set(hashes.tolist())) == len(names)
    assert all(hashes_of(pa.array(names).slice(at, 1))[0] == hashes[at] for at in (0, 1, 2, 3, 77, len(names) - 9))
