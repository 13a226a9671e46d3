"""`vitrail init` writes a job that runs as it is."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vitrail.errors import UserError
from vitrail.jobs.commands.init import init
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.starter.recipe import LocalMachine, recipe
from vitrail.model.families import describe

WEIGHTS = str(Path(__file__).parents[1] / "stored/1/run/stages/pretrain/1/weights")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(*paths):
    for number, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(9, 9, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        path.write_bytes(file.getvalue())


def written(file="job.yaml"):
    job = load_job(file)
    return job, job.stages["finetune"].variants[0].settings


@pytest.mark.parametrize("folder", ["photos", "my photos: #1 {é}", "1e3", "no"])
def test_a_flat_folder_of_unbalanced_classes(folder, local_run):
    images(*(f"{folder}/{i}.png" for i in range(60)))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{i}.png,{'cat' if i % 5 else 'dog'}\n" for i in range(60)))
    init(folder, "labels.csv", WEIGHTS)
    job, stage = written()
    assert (list(job.datasets), stage.class_weights, stage.keep_best) == (["train", "val"], "balanced", None)
    sources = {(each.images, each.slice_by) for each in job.datasets.values()}
    assert sources == {(str(Path(folder).absolute()), "content")}
    if folder == "photos":
        assert local_run("job.yaml", "stages.finetune.steps=4")["stages"]["finetune"]["metrics"]["val/count"] >= 2


def test_images_that_all_look_alike_are_not_quietly_dropped_as_copies(local_run):
    for number in range(60):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (100 + number, 0, 0)).save(f"photos/{number % 2}/{number}.png")
    init("photos", weights=WEIGHTS)
    with pytest.raises(UserError, match=r"for copies of those in `against`.*use train in place of clean"):
        local_run("job.yaml", "stages.finetune.steps=2")
    assert local_run("job.yaml", "stages.finetune.steps=2", "stages.finetune.train=train")["status"] == "finished"


def test_several_labels_get_the_sigmoid_loss(local_run):
    images(*(f"photos/{i}.png" for i in range(60)))
    Path("tags.csv").write_text("name,tags\n" + "".join(f"{i},{['a|b', 'b', 'c|a'][i % 3]}\n" for i in range(60)))
    init("photos", "tags.csv", WEIGHTS, Path("jobs/tags.yaml"), key="name", label=["tags"], label_separator="|")
    _, stage = written("jobs/tags.yaml")
    assert (stage.loss, stage.class_weights) == ("sigmoid", None)
    assert 0 < local_run("jobs/tags.yaml", "stages.finetune.steps=2")["stages"]["finetune"]["metrics"]["val/map"] <= 1


@pytest.mark.parametrize(("others", "val"), [(["val", "test"], "val"), (["test"], "train")])
def test_a_sources_own_splits_are_used(others, val):
    images(*(f"src/{split}/{name}/{i}.png" for split in ["train", *others] for name in "ab" for i in range(15)))
    init("src", weights=WEIGHTS)
    job, stage = written()
    assert {name: each.split for name, each in job.datasets.items()} == {"train": "train", "val": val, "test": "test"}
    assert (stage.eval, stage.class_weights) == (("val", "test"), None)


@pytest.mark.parametrize(("folder", "label"), [("photos", None), ("photos/all", ["none"]), ("photos/train", None)])
def test_images_with_no_labels_get_a_job_that_adapts_the_weights(local_run, folder, label):
    images(*(f"{folder}/{i}.png" for i in range(30)))
    init("photos", weights=WEIGHTS, label=label)
    stage = local_run("job.yaml", "stages.adapt.steps=2")["stages"]["adapt"]
    assert stage["status"] == "finished" and local_run.tasks[0].training.objective.name == "dino"
    assert local_run.tasks[0].training.sampler.samples == 30


def sides(source="src", **options):
    """Run `init`, and return the source paths of each dataset that its job has."""
    init(source, weights=WEIGHTS, **options)
    assets, found = Assets(job := load_job("job.yaml")), {}
    for name in job.datasets:
        dataset = assets.dataset(name)
        found[name] = set(dataset.index.names(dataset.ids(np.arange(dataset.samples)))["file"].to_pylist())
    return found


def folders(paths, depth):
    return {path.split("/")[depth] for path in paths}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"Train": 15, "Test": 30}, {"train": "Train", "val": "Train", "test": "Test"}),
        ({"TRAINING": 15, "Valid": 20, "Testing": 30}, {"train": "TRAINING", "val": "Valid", "test": "Testing"}),
        ({"val": 15, "test": 30}, {"train": "val", "val": "val", "test": "test"}),
        ({"trainval": 20, "val": 5}, {"train": "trainval", "val": "trainval"}),
    ],
)
def test_a_test_split_is_never_trained_on_however_it_is_spelt(sizes, expected):
    images(*(f"src/{split}/{name}/{i}.png" for split, size in sizes.items() for name in "ab" for i in range(size)))
    assert {name: folders(paths, 0) for name, paths in sides().items()} == {k: {v} for k, v in expected.items()}


@pytest.mark.parametrize(("splits", "message"), [(["test", "eval"], "never trained on"), (["x", "y"], "--layout")])
def test_splits_with_none_to_train_on_are_refused(splits, message):
    images(*(f"src/{split}/{name}/{i}.png" for split in splits for name in "ab" for i in range(15)))
    with pytest.raises(UserError, match=message):
        init("src", weights=WEIGHTS)


def test_copies_stay_on_one_side():
    images(*(originals := [f"src/{name}/{i}.png" for name in "ab" for i in range(40)]))
    for path in originals:
        shutil.copy(path, path.replace(".png", " (copy).png"))
    train, val = ({path.replace(" (copy)", "") for path in paths} for paths in sides().values())
    assert len(train) + len(val) == len(train | val) == 80 and 8 <= len(val) <= 26


def test_every_class_with_two_images_is_on_both_sides():
    images("src/alone/0.png", *(f"src/c{name}/{i}.png" for name in range(40) for i in range(2 + name % 3)))
    train, val = (folders(paths, 0) for paths in sides().values())
    assert len(train) == 41 and train - val == {"alone"}
    assert "# Not in val, with one image each: 1 class, such as [alone]." in Path("job.yaml").read_text()


def test_the_images_of_a_subfolder_stay_on_one_side():
    images(
        *(
            f"src/{name}/patient{p}/{i}.png"
            for name, first in [("ill", 0), ("well", 10)]
            for p in range(first, first + 10)
            for i in range(4)
        )
    )
    train, val = sides().values()
    assert not folders(train, 1) & folders(val, 1) and folders(train, 0) == folders(val, 0) == {"ill", "well"}


@pytest.mark.parametrize(("count", "slice_by"), [(12, "subfolder"), (2, "content")])
def test_with_a_label_file_many_folders_are_subjects_and_a_few_are_not(count, slice_by):
    paths = [f"scan{i % count}/{i}.png" for i in range(48)]
    images(*(f"src/{path}" for path in paths))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{p},{'ab'[i // 24]}\n" for i, p in enumerate(paths)))
    train, val = sides(labels="labels.csv").values()
    assert written()[0].datasets["val"].slice_by == slice_by
    assert folders(train, 0).isdisjoint(folders(val, 0)) == (slice_by == "subfolder")


def test_a_class_with_all_its_images_in_one_subfolder_is_still_divided():
    images(*(f"src/{name}/images/{i}.png" for name in "ab" for i in range(20)))
    assert [folders(paths, 0) for paths in sides().values()] == [{"a", "b"}, {"a", "b"}]


def test_a_refusal_writes_nothing_and_a_job_is_never_overwritten():
    images(*(f"src/{name}/{i}.png" for name in "ab" for i in range(5)))
    for options, message in [({}, "It takes 20"), ({"label": ["none"]}, "It takes 20 to adapt")]:
        with pytest.raises(UserError, match=message):
            init("src", weights=WEIGHTS, **options)
    assert [path.name for path in Path().iterdir()] == ["src"]
    Path("job.yaml").write_text("mine")
    with pytest.raises(UserError, match="never overwritten"):
        init("src", weights=WEIGHTS)
    assert Path("job.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "samples", "side", "machine", "expected"),
    [
        ("ViT-Ti/16", 4500, 32, LocalMachine(2, 0), (128, 32, 3)),
        ("ViT-Ti/16", 4500, 500, LocalMachine(8, 0), (192, 32, 5)),
        ("ViT-Ti/16", 40, 500, LocalMachine(2, 0), (160, 32, 80)),
        ("ViT-S/14", 10**6, 150, LocalMachine(2, 0), (126, 32, 1)),
        ("ViT-S/14", 5000, None, LocalMachine(64, 4), (224, 256, 30)),
    ],
)
def test_the_recipe_follows_the_images_and_the_machine(name, samples, side, machine, expected):
    chosen = recipe(describe(name), 10, samples, side, machine)
    assert (chosen.resolution, chosen.batch_size, chosen.epochs) == expected
