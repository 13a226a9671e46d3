"""`vitrail init` writes a job that runs as it is."""

import io
from pathlib import Path

import pytest
from PIL import Image

from vitrail.cluster.errors import UserError
from vitrail.jobs.commands.init import init
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.starter.recipe import Machine, recipe
from vitrail.model.families import describe

WEIGHTS = str(Path(__file__).parents[1] / "stored/1/run/stages/pretrain/1/weights")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(*paths):
    for number, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (number % 256, number // 256, 0)).save(file := io.BytesIO(), "PNG")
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
    assert (list(job.datasets), stage.class_weights, stage.keep_best) == (
        ["train", "val"],
        "balanced",
        "val/balanced_top1",
    )
    assert {(each.images, each.slice_by) for each in job.datasets.values()} == {(str(Path(folder).absolute()), "key")}
    if folder == "photos":
        assert local_run("job.yaml", "stages.finetune.steps=4")["stages"]["finetune"]["best_step"] in range(1, 5)


def test_several_labels_get_the_sigmoid_loss(local_run):
    images(*(f"photos/{i}.png" for i in range(60)))
    Path("tags.csv").write_text("name,tags\n" + "".join(f"{i},{['a|b', 'b', 'c|a'][i % 3]}\n" for i in range(60)))
    init("photos", "tags.csv", WEIGHTS, Path("jobs/tags.yaml"), key="name", label=["tags"], label_separator="|")
    _, stage = written("jobs/tags.yaml")
    assert (stage.loss, stage.keep_best, stage.class_weights) == ("sigmoid", "val/map", None)
    assert 0 < local_run("jobs/tags.yaml", "stages.finetune.steps=2")["stages"]["finetune"]["metrics"]["val/map"] <= 1


@pytest.mark.parametrize(("others", "val"), [(["val", "test"], "val"), (["test"], "train")])
def test_a_sources_own_splits_are_used_and_test_never_picks_the_weights(others, val):
    images(*(f"src/{split}/{name}/{i}.png" for split in ["train", *others] for name in "ab" for i in range(15)))
    init("src", weights=WEIGHTS)
    job, stage = written()
    assert {name: each.split for name, each in job.datasets.items()} == {"train": "train", "val": val, "test": "test"}
    assert (stage.eval, stage.class_weights) == (("val", "test"), None)


def test_a_refusal_writes_nothing_and_a_job_is_never_overwritten():
    images(*(f"src/{name}/{i}.png" for name in "ab" for i in range(5)))
    for options, message in [({}, "It takes 20"), ({"label": ["none"]}, "needs labels")]:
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
        ("ViT-Ti/16", 4500, 32, Machine(2, 0), (128, 32, 3)),
        ("ViT-Ti/16", 4500, 500, Machine(8, 0), (192, 32, 5)),
        ("ViT-Ti/16", 40, 500, Machine(2, 0), (160, 32, 80)),
        ("ViT-S/14", 10**6, 150, Machine(2, 0), (126, 32, 1)),
        ("ViT-S/14", 5000, None, Machine(64, 4), (224, 256, 30)),
    ],
)
def test_the_recipe_follows_the_images_and_the_machine(name, samples, side, machine, expected):
    chosen = recipe(describe(name), 10, samples, side, machine)
    assert (chosen.resolution, chosen.batch_size, chosen.epochs) == expected
