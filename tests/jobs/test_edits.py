"""After any edit to a job, its data or its code, running it again gives what a fresh output gives.

`VITRAIL_TEST_EDIT_SEEDS=20` tries more orders of the edits.
"""

import json
import os
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import vitrail.model
from tests.jobs.samples import save
from tests.pipeline.archives import picture, tar_bytes, tree
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights

NETWORK = """
from torch import nn
from {module}_gain import GAIN

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 4, stride=4), nn.Linear(4, classes)

    def forward(self, images):
        return self.head((GAIN * self.stem(images)).sin().mean((2, 3)))

def build(classes, resolution):
    return Net(classes)
"""
LOSS = "def loss(logits, targets):\n    return {scale} * (logits.softmax(1) - targets).square().sum(1)\n"


class Project:
    """A job's folder, with images in class folders, images with a label file, a shard, weights and code."""

    def __init__(self, folder, seed):
        self.folder, self.dice, self.module = folder, random.Random(seed), f"edited{seed}"
        self.keeps_times, self.made = False, 0
        for split, count in {"train": 12, "val": 6}.items():
            tree(folder / "photos" / split, {f"{'abc'[n % 3]}/{n}.png": self.image() for n in range(count)})
        tree(folder / "listed", {f"{n}.png": self.image() for n in range(6)})
        self.rows = {f"{n}.png": "abc"[n % 3] for n in range(6)}
        self.samples = [[f"s{n}", self.image(), n % 3] for n in range(6)]
        self.shard_classes, self.gain, self.scale = list("abc"), 1, 1
        torch.manual_seed(seed)
        network = vitrail.model.create("ViT-Ti/4", resolution=8, classes=3, width=8, depth=1, heads=1, mlp=8)
        tensors = {name: torch.randn_like(tensor) for name, tensor in network.state_dict().items()}
        save_weights(str(folder / "weights"), Card(network.architecture, class_names=("a", "b", "c")), tensors)
        self.val, self.settings = {}, {"seed": 0, "k": 1, "eval_resize": "squash"}

    def image(self):
        """A new one. Its file's size differs from that of every earlier one."""
        self.made += 1
        return picture(self.made, (8, 8)) + bytes(self.made)

    def write(self, name, content, keeps_time=None):
        path, data = self.folder / name, content.encode() if isinstance(content, str) else content
        before = path.stat() if path.exists() else None
        if before and path.read_bytes() == data:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if before:
            later = 0 if (self.keeps_times if keeps_time is None else keeps_time) else 10**10
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + later))

    def saved(self):
        """Write what the edits have changed, and return the job file."""
        self.write("listed/labels.csv", "file,label\n" + "".join(f"{k},{v}\n" for k, v in self.rows.items()))
        members = [m for key, png, label in self.samples for m in ((f"{key}.cls", str(label)), (f"{key}.png", png))]
        self.write("shards/0.tar", tar_bytes(members), keeps_time=False)  # a shard's size and time vouch for it
        self.write("shards/classnames.txt", "\n".join(self.shard_classes))
        self.write(f"{self.module}.py", NETWORK.format(module=self.module))
        self.write(f"{self.module}_gain.py", f"GAIN = {self.gain}\n")
        self.write(f"{self.module}_loss.py", LOSS.format(scale=self.scale))
        scored = {"eval": ["val", "listed"], "eval_resize": self.settings["eval_resize"]}
        training = {"resolution": 8, "steps": 2, "batch_size": 6, "optimizer": {"name": "sgd", "lr": 0.5}} | scored
        given, loss = {"from": "./weights"}, {"loss": f"{self.module}_loss:loss", "predictions": True}
        stages = {
            "fit": {"kind": "pretrain", "model": {"factory": f"{self.module}:build"}, "train": "train"}
            | training
            | loss,
            "head": {"kind": "finetune", "train": "shards", "head": "keep"} | given | training,
            "score": {"kind": "evaluate"} | given | scored | loss | {"eval": ["val", "listed", "shards"]},
            "near": {"kind": "knn", "from": "fit", "train": "shards", "k": self.settings["k"]} | scored,
            "few": {"kind": "fewshot", "train": "train", "shots": 1} | given | scored,
            "guess": {"kind": "predict", "data": ["val", "listed", "shards"], "embeddings": True} | given,
        }
        datasets = {
            "train": {"images": "photos", "split": "train"},
            "val": {"images": "photos", "split": "val"} | self.val,
        }
        datasets |= {"listed": {"images": "listed"}, "shards": "shards"}
        job = {"name": "job", "output": "out", "seed": self.settings["seed"], "datasets": datasets, "stages": stages}
        return save(job, self.folder / "job.yaml")

    def fresh_copy(self, folder):
        """The same in another folder, with no output and no index, and with modules that Python has never seen."""
        copy = object.__new__(Project)
        vars(copy).update(vars(self), folder=folder, module=f"{self.module}_{folder.name}")
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("out", "_vitrail", "*.py", "__pycache__"))
        return copy

    def photo(self, split):
        """One whose class has others, so that no edit empties a class."""
        files = sorted((self.folder / "photos" / split).glob("[abc]/*"))
        return self.dice.choice([file for file in files if len(list(file.parent.iterdir())) > 1])


def rename_photos(project):
    for file in sorted((project.folder / "photos/val").glob("*/*")):
        file.rename(file.with_stem(f"x{file.stem}"))


def change_an_extension(project):
    file = project.photo("val")
    file.rename(file.with_suffix(file.suffix.swapcase()))


def move_a_photo_to_another_class(project):
    file = project.photo(project.dice.choice(["train", "val"]))
    other = project.dice.choice(sorted(set("abc") - {file.parent.name}))
    file.rename(file.parent.with_name(other) / f"moved-{file.name}")


def replace_a_photo(project):
    project.write(project.photo(project.dice.choice(["train", "val"])), project.image())


def add_a_class_to_the_sibling(project):
    project.write("photos/train/aa/0.png", project.image())


def copy_a_scored_photo_into_train(project):
    file = project.photo("val")
    project.write(f"photos/train/{file.parent.name}/copy.png", file.read_bytes())


def swap_labels_in_the_label_file(project):
    project.rows = dict(zip(project.rows, [*project.rows.values()][::-1], strict=True))


def swap_labels_in_the_shard(project):
    one, other = project.dice.choice(list(zip(project.samples, project.samples[1:], strict=False)))
    one[2], other[2] = other[2], one[2]


def rename_the_shards_samples(project):
    for sample in project.samples:
        sample[0] = sample[0].swapcase()


def reorder_the_shards_classes(project):
    project.shard_classes = project.shard_classes[1:] + project.shard_classes[:1]


def _edit_card(project, change):
    card = json.loads((project.folder / "weights/model.json").read_text())
    card.pop("checksum", None)
    change(card)
    project.write("weights/model.json", json.dumps(card))


def reorder_the_weights_classes(project):
    _edit_card(project, lambda card: card["class_names"].reverse())


def respell_the_weights_classes(project):
    _edit_card(project, lambda card: card.update(class_names=[name.swapcase() for name in card["class_names"]]))


def change_the_weights_pixels(project):
    _edit_card(project, lambda card: card["preprocessing"].update(mean=[project.dice.random()] * 3))


def edit_the_network(project):
    project.gain += 1


def edit_the_loss(project):
    project.scale += 1


def toggle_keep_seen(project):
    project.val["keep_seen"] = not project.val.get("keep_seen")


def change_a_setting(project):
    project.settings |= project.dice.choice([{"seed": 1}, {"k": 3}, {"eval_resize": "center"}])


EDITS = [
    *(rename_photos, change_an_extension, move_a_photo_to_another_class, replace_a_photo, add_a_class_to_the_sibling),
    *(copy_a_scored_photo_into_train, swap_labels_in_the_label_file, swap_labels_in_the_shard),
    *(rename_the_shards_samples, reorder_the_shards_classes, reorder_the_weights_classes, respell_the_weights_classes),
    *(change_the_weights_pixels, edit_the_network, edit_the_loss, toggle_keep_seen, change_a_setting),
]


def results(summary):
    """All that a user reads in an output, less where the shards lie."""
    found = {}
    for name, stage in summary["stages"].items():
        found[name, "metrics"] = stage["metrics"]
        if weights := stage.get("weights"):
            card = json.loads(Path(weights, "model.json").read_text())
            found[name, "card"] = card["class_names"], card["preprocessing"]
            found[name, "weights"] = {k: v.tolist() for k, v in load_file(f"{weights}/model.safetensors").items()}
        for dataset, location in stage.get("predictions", {}).items():
            found[name, "predictions", dataset] = pq.read_table(location).drop_columns("shard").to_pylist()
        for dataset, location in stage.get("breakdowns", {}).items():
            details = json.loads(Path(location).read_text())
            details["mistakes"] = [mistake | {"shard": None} for mistake in details["mistakes"]]
            found[name, "breakdown", dataset] = details
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("VITRAIL_TEST_EDIT_SEEDS", 1))))
def test_an_old_output_equals_a_fresh_one_after_every_edit(local_run, tmp_path, seed):
    project = Project(tmp_path / "project", seed)
    before = results(local_run(project.saved()))
    assert results(local_run(project.saved())) == before and not local_run.tasks
    edits = project.dice.sample(EDITS, len(EDITS))
    for start in range(0, len(edits), 2):  # two at a time, which halves the runs
        project.keeps_times = project.dice.random() < 0.7
        for edit in (pair := edits[start : start + 2]):
            edit(project)
        old = results(local_run(project.saved()))
        fresh = results(local_run(project.fresh_copy(tmp_path / f"fresh{start}").saved()))
        stale = [part for part in old | fresh if old.get(part) != fresh.get(part)]
        assert not stale, f"after {[edit.__name__ for edit in pair]}, with keeps_times={project.keeps_times}"
        assert fresh != before or len(pair) == 1, "the edits change nothing, so they test nothing"
        before = fresh
