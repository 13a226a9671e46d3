"""A job's datasets: `images`, no labels, and the numbering of classes."""

import numpy as np
import pytest

from tests.pipeline.archives import pack, picture, put, tree, write_tar
from vitrail.errors import UserError
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import dump_job, load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.prefetch import to_device
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation

FIT = {"kind": "pretrain", "model": "ViT-Ti/8", "resolution": 16, "train": "train", "steps": 1, "batch_size": 4}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "photos", {f"{n}.png": picture(n) for n in range(20)})
    put(tmp_path / "labels.csv", "Photo,Tags\n" + "".join(f"{n},{['cat', 'dog|cat'][n % 2]}\n" for n in range(20)))


def job_of(datasets, **stages):
    return load_job({"name": "job", "datasets": datasets, "stages": stages or {"fit": FIT}})


def planned(datasets, **stages):
    job = job_of(datasets, **stages)
    return resolve(job, Assets(job))


def sliced(start, end, **keys):
    return {
        "images": "photos",
        "labels": "labels.csv",
        "key": "Photo",
        "label_separator": "|",
        "slice": [start, end],
    } | keys


def test_images_are_packed_once_shared_and_packed_again_when_they_change(tmp_path):
    job = job_of({"train": sliced(0, 0.7, slice_by="key"), "val": sliced(0.7, 1, slice_by="key")})
    assert "slice_by: key" in dump_job(job)

    def opened():
        assets = Assets(job)
        train, val = assets.dataset("train"), assets.dataset("val")
        assets.pin()
        [shard] = tmp_path.glob("runs/job/packed/**/*.tar")
        assert train.index == val.index and train.multi_label and train.class_names == ("cat", "dog")
        return train.samples + val.samples, int(train.index.class_counts[1]), shard.stat().st_mtime_ns

    assert opened() == opened() and opened()[:2] == (20, 10)
    (tmp_path / "photos/0.png").unlink()
    assert opened()[:2] == (19, 10)
    put(tmp_path / "labels.csv", (tmp_path / "labels.csv").read_text().replace("\n2,cat", "\n2,dog"))
    assert opened()[:2] == (19, 11)


def test_a_split_of_images_with_the_output_inside_them(tmp_path):
    tree(tmp_path, ["sets/train/x/cat/1.jpg", "sets/train/x/dog/1.jpg", "sets/val/y/dog/2.jpg", "runs/old/plot.png"])
    given = {"images": ".", "layout": "sets/{split}/*/{class}"}
    for _ in range(2):
        assets = Assets(job_of({"train": given | {"split": "train"}, "val": given | {"split": "val"}, "all": given}))
        assert (assets.dataset("train").samples, assets.dataset("val").class_counts().tolist()) == (2, [0, 1])
    assert len(list(tmp_path.glob("runs/job/packed/*/*"))) == 1
    with pytest.raises(UserError, match=r"datasets\.all: .* holds the splits train, val"):
        assets.dataset("all")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"label": "none"}, "either `shards`, or `images`"),
        ({"shards": "a", "images": "b"}, "either `shards`, or `images`"),
        ({"shards": "a", "layout": "{class}"}, "`layout` is for"),
        ({"shards": "a", "key": "id"}, "picks a column of a label file"),
        (sliced(0, 1, slice_by="keys"), "slice_by: 'keys' has no group"),
        (sliced(0, 1, slice_by="(a"), "no regular expression"),
        (sliced(0, 1, label="none"), "cannot go with `labels`"),
        (sliced(0, 1, split="val"), "not divided into splits"),
    ],
)
def test_keys_that_do_not_fit_together(dataset, message):
    with pytest.raises(UserError, match=message):
        planned({"train": dataset})


def test_images_with_no_labels_flow_through_the_loaders_and_are_refused_where_labels_are_needed():
    datasets = {"train": sliced(0, 1), "web": {"images": "photos", "label": "none"}}
    web = Assets(job_of(datasets)).dataset("web")
    assert (web.labelled, web.multi_label, web.classes, web.class_counts().tolist()) == (False, False, 0, [])
    sampler = TrainSampler((web,), (1,), 4, 0, one_view(16, Crop("inception"), Augmentation(flip=True, mixup=0.5)))
    [inputs] = to_device(read(sampler, range(1, 2), range(4)), sampler.spec, 0, "cpu")
    assert (inputs.images.shape, inputs.targets.shape, inputs.weights.sum()) == ((4, 3, 16, 16), (4, 0), 4)
    assert [labels for _, _, labels in sampler.describe(1)] == [[]] * 4
    few = {"kind": "fewshot", "from": "fit", "train": "web", "eval": "train"}
    later = [{"fit": FIT, "next": few | {"kind": kind}} for kind in ("fewshot", "knn")]
    for stages in ({"fit": FIT | {"train": "web"}}, {"fit": FIT | {"eval": "web"}}, *later):
        with pytest.raises(UserError, match="Dataset web has no labels"):
            planned(datasets, **stages)


def test_folders_named_by_number_are_the_models_numbers_and_a_subset_in_other_words_is_refused(tmp_path):
    write_tar(tmp_path / "train/0.tar", [(f"{n}.{field}", str(n)) for n in range(12) for field in ("cls", "png")])
    put(tmp_path / "train/classnames.txt", "\n".join(f"colour {n}" for n in range(12)))
    for name, numbers in {"all": range(12), "some": (4, 7, 10)}.items():
        pack(tree(tmp_path / name, [f"{n}/a.png" for n in numbers]), tmp_path / f"{name}-out")
        [trial] = planned({"train": "train", "other": f"{name}-out"}, fit=FIT | {"eval": "other"})["fit"]
        [other] = trial.task.scorings[0].queries
        ids = np.arange(other.samples)
        assert [f"{n}/a" for [n] in other.labels(ids)] == other.index.keys(ids)
    tree(tmp_path / "ids", [f"n{n:04}/a.png" for n in (4, 7, 9)])
    with pytest.raises(UserError, match="'n0004', which is not among the model's 12 classes"):
        planned({"train": "train", "other": {"images": "ids"}}, fit=FIT | {"eval": "other"})


def test_numbered_folders_and_a_label_file_of_numbers_are_the_same_classes(tmp_path):
    tree(tmp_path / "numbered", {f"{1 + n % 5}/{n}.png": picture(n) for n in range(10)})
    rows = "".join(f"{n}.png,{n}\n" for n in range(1, 5))
    tree(tmp_path / "listed", {f"{n}.png": picture(20 + n) for n in range(1, 5)})
    put(tmp_path / "listed/labels.csv", f"file,label\n{rows}")
    [trial] = planned({"train": {"images": "numbered"}, "val": {"images": "listed"}}, fit=FIT | {"eval": "val"})["fit"]
    [val] = trial.task.scorings[0].queries
    names = [f"{trial.task.card.class_names[label]}.png" for [label] in val.labels(np.arange(4))]
    assert names == val.index.names(range(4))["file"].to_pylist()
