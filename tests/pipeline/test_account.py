"""Everything in a source is used, or known clutter, or left out aloud."""

import gzip
import json
import random

import pytest

from tests.pipeline.archives import (
    index_of,
    keys_of,
    labels_of,
    pack,
    plain,
    put,
    surveyed,
    tar_bytes,
    tree,
    write_tar,
    zip_bytes,
)
from vitrail.errors import UserError
from vitrail.pipeline.pack.inputs import images_in
from vitrail.pipeline.sources import series
from vitrail.pipeline.sources.account import Account

CLUTTER = ["README.md", "LICENSE", ".DS_Store", "Thumbs.db", "._#.jpg", "@eaDir/#.jpg", "__MACOSX/#.jpg", "desktop.ini"]
STRAYS = ["#.txt", "#.DCM", "#.dng", "#", "#.jpg.part", "#.mp4", "#.xml", "#.pkl", "#.zip", "license_#.dcm"]


def sprinkled(rng, homes):
    """Clutter and strays in some of the folders, with at most one file in a folder of clutter."""
    return [
        {
            home + name.replace("#", f"{kind}{n}")
            for n, home in enumerate(homes)
            for name in rng.sample(names, rng.randrange(4))
        }
        for kind, names in (("c", CLUTTER), ("x", STRAYS))
    ]


def tally(account):
    reported = sum(group.count for (noun, _), group in account.left_out.items() if noun in ("file", "image"))
    assert all(group.examples for group in account.left_out.values())
    return account.used, account.clutter, reported


@pytest.mark.parametrize("seed", range(60))
def test_every_file_of_a_source_is_accounted_for(tmp_path, seed):
    rng = random.Random(seed)
    homes = [f"{split}{name}/" for split in rng.choice([[""], ["train/", "val/"]]) for name in ("cat", "dog", "eel")]
    images = [
        f"{home}{n}{rng.choice(['', '.v2'])}.{rng.choice(['jpg', 'PNG'])}"
        for home in homes
        for n in range(rng.randint(1, 3))
    ]
    loose = [f"loose{n}.jpg" for n in range(rng.randrange(3))]
    clutter, strays = sprinkled(rng, ["", *homes])
    members = {name: name * 99 if name in images else "x" for name in [*images, *loose, *sorted(clutter | strays)]}
    options, used, unmatched = {}, len(images), 0
    if (mode := seed % 3) == 1:
        options, used = {"label": "none"}, len(images + loose)
    elif mode == 2:
        labels = {name: rng.choice(["-1", "0", "2"]) for name in rng.sample(images[1:], len(images) - 2)}
        unmatched = rng.randrange(3)
        labels |= {images[0]: "0"} | {f"gone{n}.jpg": "0" for n in range(unmatched)}
        options = {"labels": put(tmp_path / "l.csv", "file,label\n" + "\n".join(map(",".join, labels.items())))}
        used = sum(labels.get(name, "-1") != "-1" for name in images)
    source = rng.choice(
        [
            lambda: tree(tmp_path / "src", members),
            lambda: write_tar(tmp_path / "src.tar", members.items()),
            lambda: put(tmp_path / "src.tgz", gzip.compress(tar_bytes((f"./{n}", c) for n, c in members.items()))),
            lambda: put(tmp_path / "src.zip", zip_bytes(members.items())),
        ]
    )()
    options["allow_left_out"] = True
    survey = surveyed(source, **options)
    assert tally(survey.account) == (used, len(clutter), len(members) - used - len(clutter))
    assert sum(group.count for (noun, _), group in survey.account.left_out.items() if noun == "label row") == unmatched
    assert sum(index.samples for index in pack(source, tmp_path / "out", **options).values()) == used == survey.samples


@pytest.mark.parametrize("seed", range(20))
def test_every_member_of_a_shard_is_accounted_for(tmp_path, seed):
    rng = random.Random(seed)
    keys = ["first", *(f"s{n}{rng.choice(['', '.v2', '.10.30'])}" for n in range(rng.randrange(8)))]
    skipped = rng.sample(keys[1:], (len(keys) - 1) // 3)
    samples = [(f"{key}.{field}", "-1" if key in skipped else "0") for key in keys for field in ("jpg", "cls")]
    second_images = rng.sample(["first.png", "first.mask.png", "first.dcm"], rng.randrange(3))
    captions = ["first.txt"] * rng.randrange(2)
    clutter, strays = sprinkled(rng, ["", "deep/"])
    members = samples + [(name, "x") for name in [*second_images, *captions, *sorted(clutter | strays)]]
    shard = write_tar(tmp_path / "0.tar", rng.sample(members, len(members)))
    index, reported = index_of(shard, allow_left_out=True), len(skipped) + len(second_images) + len(strays)
    assert sorted(keys_of(index)) == sorted(set(keys) - set(skipped))
    assert tally(index.account) == (len(samples) - len(skipped), len(clutter) + len(captions), reported)
    survey = surveyed(shard, allow_left_out=True)
    assert tally(survey.account) == (len(samples) - len(skipped), len(clutter) + len(captions), reported)


def test_keys_with_dots_are_samples(tmp_path):
    keys = ["a", "a.V2", "img.v2", "10.30", "10.31"]
    members = [member for n, key in enumerate(keys) for member in ((f"{key}.cls", str(n)), (f"{key}.png", "x"))]
    index = index_of(write_tar(tmp_path / "0.tar", members))
    assert (keys_of(index), labels_of(index)) == (keys, [0, 1, 2, 3, 4])


def test_what_lies_beside_the_shards_is_named_each_time(tmp_path, caplog):
    for number in (0, 1, 4):
        write_tar(tmp_path / f"{number:03}.tar", [*plain([0]), ("notes", "x")])
    tree(tmp_path, ["005.tar.gz", "006.zip.part", "more/007.tar", "README.md", "000.parquet", "000_stats.json"])
    for _ in range(2):
        caplog.clear()
        index_of(tmp_path)
        assert [record.getMessage().split(": ")[1] for record in caplog.records] == [
            "Left out 3 files (000.tar:notes, 001.tar:notes, 004.tar:notes)",
            "Left out 2 files (005.tar.gz, 006.zip.part)",
            "Left out 1 folder (more)",
            "The numbered files have gaps, with 2 files missing",
        ]


def test_a_folder_beside_the_only_split_is_named(tmp_path, caplog):
    write_tar(tmp_path / "train/0.tar", plain([0]))
    write_tar(tmp_path / "val/0.tar.gz", plain([0]), mode="w:gz")
    assert index_of(tmp_path).samples == 1 and "Left out 1 folder (val)" in caplog.text


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("0.tar 1.tar 2.tar", None),
        ("a-01.tar.bz2 a-03.tar.bz2 b-02.tar.bz2", "a-02.tar.bz2"),
        ("8.tar 9.tar 11.tar", "10.tar"),
        ("train-00001-of-00003-9f.parquet train-00000-of-00003-1c.parquet", "train-00002-of-00003.parquet"),
        ("x-1-of-2.tar x-2-of-2.tar", None),
        ("n01440764.tar n01443537.tar", None),
    ],
)
def test_gaps_in_a_series(names, missing):
    gaps = series.gaps(names.split())
    assert gaps.missing + gaps.perhaps == ([missing] if missing else [])
    assert bool(gaps.missing) == (missing is not None and "-of-" in names)


def test_a_shard_that_is_known_to_be_missing_is_refused(tmp_path):
    write_tar(tmp_path / "src/0.tar", plain([0, 1] * 4))
    pack(tmp_path / "src", tmp_path / "out", shard_samples=2)
    for number in (1, 2, 3):
        (tmp_path / f"out/shard-00000{number}.tar").unlink()
    with pytest.raises(UserError, match=r"(?s)3 of 4 shards .*shard-000003\.tar is missing.*skip_bad_shards"):
        index_of(tmp_path / "out")
    assert index_of(tmp_path / "out", skip_bad_shards=True).samples == 2


@pytest.mark.parametrize("trace", ["1.tar.part", "1_stats.json"])
def test_a_source_that_has_lost_an_archive_is_refused(tmp_path, trace):
    write_tar(tmp_path / "src/0.tar", plain([0, 1]))
    put(tmp_path / "src" / trace, "")
    with pytest.raises(UserError, match=r"missing: 1\.tar.*--allow-left-out"):
        surveyed(tmp_path / "src")


@pytest.mark.parametrize(
    ("lost", "refusal"),
    [
        ([f"cat/x{n}.dcm" for n in range(3)], None),
        ([f"cat/x{n}.dcm" for n in range(4)], r"6% of the images \(4 of 64\)"),
        (["eel/x.dcm"], "Every image of 1 class would be left out: eel"),
        ([f"cat/{n}.dng" for n in range(30)], None),  # a camera's raw files beside its JPEGs
    ],
)
def test_the_loss_of_a_class_or_of_over_five_per_cent_is_refused(tmp_path, lost, refusal):
    source = tree(tmp_path, [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(30)] + lost)
    if refusal:
        with pytest.raises(UserError, match=f"(?s){refusal}.*--allow-left-out"):
            surveyed(source)
    assert surveyed(source, allow_left_out=bool(refusal)).samples == 60


@pytest.mark.parametrize(("images", "rows"), [(300, 30), (30, 300)])
def test_a_label_file_that_fits_few_of_the_images_is_refused(tmp_path, images, rows):
    source = tree(tmp_path / "src", [f"p{n}.jpg" for n in range(images)])
    labels = put(tmp_path / "l.csv", "file,label\n" + "".join(f"p{n}.jpg,{n % 2}\n" for n in range(rows)))
    with pytest.raises(UserError, match=r"90% of the images \(270 of 300\)"):
        surveyed(source, labels=labels)


def test_a_folders_images_are_listed_with_the_rest_accounted_for(tmp_path):
    tree(tmp_path, ["b/2.png", "a.JPG", ".DS_Store", "b/clip.mp4"])
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    account = Account()
    assert [file.url for file in images_in(str(tmp_path), account)] == [f"{tmp_path}/a.JPG", f"{tmp_path}/b/2.png"]
    assert tally(account) == (2, 1, 2)


def test_a_second_pack_repeats_its_warnings_and_notices_new_strays_and_labels(tmp_path, caplog):
    source = tree(tmp_path / "src", {"a.jpg": "a", "b.jpg": "b", "labels.csv": "file,label\na,x\nb,y", "c.mp4": ""})
    first = pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "out") == first and caplog.text.count("(c.mp4)") == 2
    put(source / "d.mp4", "")
    assert pack(source, tmp_path / "out") == first and "(c.mp4, d.mp4)" in caplog.text
    put(source / "labels.csv", "file,label\na,y\nb,x\n")
    with pytest.raises(UserError, match="already holds shards"):
        pack(source, tmp_path / "out")


def test_shards_of_an_earlier_release_are_kept_only_if_it_read_the_source_alike(tmp_path):
    source = tree(tmp_path / "src", ["cat/a.jpg", "dog/b.jpg"])
    first, record = pack(source, tmp_path / "out"), tmp_path / "out/_vitrail/pack.json"
    kept = ("format", "source", "max_side", "shard_samples", "seed", "image", "label", "shards")
    older = json.dumps({key: value for key, value in json.loads(record.read_text()).items() if key in kept})
    put(record, older)
    assert pack(source, tmp_path / "out") == first
    put(record, older)
    put(tmp_path / "out/classnames.txt", "test\ntrain\n")
    with pytest.raises(UserError, match="already holds shards"):
        pack(source, tmp_path / "out")
