"""What `curate` finds among real images, through `vitrail run`: python -m benchmarks.curate CHECK...

copies: the photographs and 1,000 CIFAR images, with planted copies and leaks, under default settings.
labels: 2,500 CIFAR images with a tenth of their labels changed, and fine-tuning with and without `wrong_labels: drop`.
"""

import argparse
import json
import random
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import shards
from benchmarks.accuracy import vitrail
from benchmarks.compare import RESULTS, Row, publish
from tests.copies import copy_of
from vitrail.pipeline.pack.writer import write_shards

WEIGHTS = {"tiny": "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "dino": "hf://facebook/dinov2-small"}


def cifar(split):
    """The subset's JPEGs with their classes' names, shuffled."""
    with tarfile.open(shards.CIFAR) as tar:
        found = [
            (tar.extractfile(each).read(), each.name.split("/")[-2])
            for each in tar
            if f"{split}/" in each.name and each.isfile()
        ]
    return random.Random(0).sample(found, len(found))


def run(folder, datasets, stages, names=None):
    for name, samples in datasets.items():
        if not (folder / name).exists():
            write_shards([(key, data, "jpg", label) for key, data, label in samples], str(folder / name), names)
    job = {"name": folder.name, "output": "run", "workers": 1, "tracking": {"uri": "sqlite:///mlflow.db"}}
    (folder / "job.yaml").write_text(
        json.dumps(job | {"datasets": {name: name for name in datasets}, "stages": stages})
    )
    vitrail("run", folder / "job.yaml")
    return json.loads((folder / "run/summary.json").read_text())["stages"]


def table(stage):
    return {row["key"]: row for row in pq.read_table(stage["predictions"]["web"]).to_pylist()}


def copies(folder):
    photos, small = shards.images_in(shards.PHOTOS), [data for data, _ in cifar("test")]
    own, held = photos[:68] + small[:900], photos[68:] + small[900:]
    web = [(f"own-{n}", data, 0) for n, data in enumerate(own)]
    for role, originals in (("duplicate", own[:200]), ("leak", held[:100])):
        web += [
            (f"{role}-{n}-{kind}", data, 0) for n, each in enumerate(originals) for kind, data in [copy_of(each, n)]
        ]
    datasets = {
        "web": random.Random(0).sample(web, len(web)),
        "val": [(f"val-{n}", data, 0) for n, data in enumerate(held)],
    }
    stages = {
        name: {"kind": "curate", "from": where, "data": "web", "against": ["val"]} for name, where in WEIGHTS.items()
    }
    for name, stage in run(folder, datasets, stages).items():
        rows, found, others = table(stage), Counter(), 0
        for key, row in rows.items():
            role, number, *_ = key.split("-")
            if not row["keep"]:
                is_planted = row["duplicate_of"].split("-")[1] == number
                found[row["reason"]] += is_planted
                others += not is_planted
        yield Row(f"{name}: copies found", "those planted", found["duplicate"], 200, "images", 0.95)
        yield Row(f"{name}: leaks found", "those planted", found["leak"], 100, "images", 0.95)
        yield Row(f"{name}: other images dropped", "all others", others, len(own), "images", 0.005, False)


def labels(folder):
    train, test, draws = cifar("train")[:2500], cifar("test"), random.Random(1)
    names = sorted({name for _, name in train})
    web = [
        (f"changed-{n}", data, (names.index(name) + draws.randrange(1, 10)) % 10)
        if n % 10 == 0
        else (f"own-{n}", data, names.index(name))
        for n, (data, name) in enumerate(train)
    ]
    datasets = {"web": web, "test": [(f"test-{n}", data, names.index(name)) for n, (data, name) in enumerate(test)]}
    stages = {
        "clean": {"kind": "curate", "from": WEIGHTS["tiny"], "data": "web", "resolution": 128, "wrong_labels": "drop"}
    }
    tune = {"kind": "finetune", "from": WEIGHTS["tiny"], "eval": ["test"], "resolution": 96, "steps": 300}
    stages = run(
        folder, datasets, stages | {"on-all": tune | {"train": "web"}, "on-clean": tune | {"train": "clean"}}, names
    )
    rows = sorted(table(stages["clean"]).values(), key=lambda row: row["label_score"])
    for work, chosen, target in (
        ("the most doubtful tenth", rows[:250], 0.7),
        ("those dropped", [row for row in rows if row["reason"] == "label"], None),
    ):
        changed = sum(row["key"].startswith("changed") for row in chosen)
        yield Row(f"Changed labels among {work}", "all of them", changed, len(chosen), "images", target)
    scores = (100 * stages[name]["metrics"]["test/top1"] for name in ("on-clean", "on-all"))
    yield Row("Top-1 after `wrong_labels: drop`", "training on all", *scores, "%", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=["copies", "labels"])
    for check in parser.parse_args().checks:
        publish(f"curate-{check}", list(globals()[check](Path(RESULTS, f"curate-{check}"))))
