"""What a release must keep for stored outputs to be recognised: identities, score file names and checkpoint keys.

`python -m tests.pins FILE` writes them. `test_pins.py` compares them with what each release wrote.
"""

import dataclasses
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml

from tests.jobs.samples import curve
from vitrail.jobs.commands.recipes import FOLDER
from vitrail.jobs.driver.identity import identify
from vitrail.jobs.output import scores
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.model.training import checkpoint_store
from vitrail.model.training.parallel import place
from vitrail.model.training.settings import Execution
from vitrail.model.training.step import Learner
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.pack.writer import write_shards

WEIGHTS = str(Path(__file__).parent / "stored/1/run/stages/pretrain/1/weights")

VIT = {"name": "ViT-Ti/4", "width": 16, "depth": 2, "heads": 2, "mlp": 16}
TRAIN = {"train": "train", "eval": ["test"], "resolution": 8, "steps": 4, "batch_size": 6}
TRAIN |= {"log_every": 1, "checkpoint_every": 4}
NEW, TUNED = TRAIN | {"kind": "pretrain", "model": VIT}, TRAIN | {"kind": "finetune", "from": WEIGHTS}
SHOTS = {"train": "train", "eval": ["test"], "shots": [2, 1], "repeats": 2}
STAGES = {
    "vit": NEW | {"optimizer": {"lr": 0.05}},
    "augmented": NEW
    | {"augment": {"randaugment": {"ops": 1, "magnitude": 5}, "mixup": 0.3}, "stochastic_depth": 0.2, "dropout": 0.1}
    | {"ema": 0.5, "label_smoothing": 0.1, "probes": {"few": SHOTS}, "predictions": True, "optimizer": {"lr": 0.05}},
    "sigmoid": NEW
    | {"model": VIT | {"pool": "mean", "positions": "sincos", "pre_logits": False}, "loss": "sigmoid", "seed": 3}
    | {"augment": {"crop": "none", "flip": False}, "eval_resize": "center", "train": {"train": 3, "test": 1}},
    "resnet": NEW
    | {"model": {"name": "R26x1", "stages": [1, 1], "stem_width": 8}, "resolution": 16}
    | {"optimizer": {"name": "sgd", "lr": 0.1, "clip": "off", "schedule": "constant", "momentum": 0.8}},
    "hybrid": NEW
    | {"model": VIT | {"name": "R26+ViT-Ti/8", "stages": [1], "stem_width": 8}, "resolution": 16}
    | {"optimizer": {"lr": 0.05, "layer_decay": 0.5, "betas": [0.8, 0.9], "warmup_steps": 2, "end_lr": 0.01}},
    "factory": NEW | {"model": {"factory": "tests.jobs.networks:build"}, "optimizer": {"lr": 0.05, "layer_decay": 0.5}},
    "factory-tuned": TUNED | {"from": "factory", "resolution": 16},
    "tuned": TUNED | {"resolution": 12, "optimizer": {"lr": 0.5}},
    "frozen": TUNED | {"freeze_backbone": True, "optimizer": {"name": "adamw"}, "precision": "fp32"},
    "swept": TUNED | {"sweep": {"optimizer.lr": [0.1, 0.3], "seed": [0, 1]}, "select": "test/loss"},
    "few": {"kind": "fewshot", "from": WEIGHTS, **SHOTS},
    "few-centred": {"kind": "fewshot", "from": "swept", "eval_resize": "center", "resolution": 12, **SHOTS},
    "scored": {"kind": "evaluate", "from": WEIGHTS, "eval": ["test"]},
    "predicted": {"kind": "evaluate", "from": "tuned", "eval": ["test"], "loss": "sigmoid", "predictions": True},
}


def write_data(folder):
    """200 images in 3 classes, whose bytes no encoder decides."""
    pixels = (np.arange(200)[:, None] % 3 + 1) * np.arange(3 * 12 * 10) ** 2 + np.arange(200)[:, None]
    samples = [(f"{i:03d}", b"P6 12 10 255\n" + pixels[i].astype(np.uint8).tobytes(), "ppm", i % 3) for i in range(200)]
    write_shards(samples, str(folder))
    return str(folder)


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def plain(identity):
    """As identities are compared: a missing key is null, and 1.0 is 1."""
    numbers = json.loads(json.dumps(identity), parse_int=float)
    return {key: value for key, value in numbers.items() if value is not None}


def of_small_job(run, data, output):
    """Every stage kind, family and optimiser, really trained. Returns what must be equal, and what must be close."""
    datasets = {"train": {"shards": data, "slice": [0, 0.8]}, "test": {"shards": data, "slice": [0.8, 1]}}
    summary = run({"name": "pins", "output": str(output), "datasets": datasets, "stages": STAGES})
    exact, close = {}, {}
    for name, stage in summary["stages"].items():
        for trial in stage.get("trials", [stage]):
            folder, title = Path(trial["folder"]), f"{name} {trial.get('label', '')}".strip()
            record = json.loads((folder / "trial.json").read_text())
            if STAGES[name].get("from") in STAGES:
                del record["identity"]["from"]  # the digest of trained weights follows the machine's rounding
            saved = list(checkpoint_store.commits(str(folder / "checkpoints")))
            exact[title] = {
                "identity": plain(record["identity"]),
                "scores": sorted(file.name for file in folder.glob("scores/*.json")),
                "checkpoint": " ".join(sorted(key for each in saved for key in each.tensors)),
            }
            close[title] = trial["metrics"] | {
                f"step {n}": loss for n, loss in (curve(folder) if saved else {}).items()
            }
    return exact, close


def of_recipe(name, data, folder):
    """A recipe is too large to train, so it is resolved on stand-in data and its networks built on no device."""
    content = yaml.safe_load((FOLDER / f"{name}.yaml").read_text())
    overrides = [
        f"stages.{key}.from={WEIGHTS}" for key, each in content["stages"].items() if "//" in each.get("from", "")
    ]
    for key, each in content["datasets"].items():
        kept = {key: each[key] for key in ("slice", "limit") if isinstance(each, dict) and key in each}
        overrides.append(f"datasets.{key}={json.dumps({'shards': data, **kept})}")
    job = load_job(FOLDER / f"{name}.yaml", [*overrides, f"output={folder}"])
    pins, source, keys = {}, open_weights(WEIGHTS), {}
    for stage, trials in resolve(job, Assets(job)).items():
        tasks = [dataclasses.replace(each.task, source=source) if each.parent else each.task for each in trials]
        identities = [plain(identify(each.settings, task)) for each, task in zip(trials, tasks, strict=True)]
        pins[stage] = {
            "trials": len(tasks),
            "first": identities[0],
            "identities": digest(identities),
            "scores": digest([score_names(task) for task in tasks]),
            "checkpoints": digest([checkpoint_keys(task, keys) for task in tasks if task.training]),
        }
    return pins


def score_names(task):
    return [scores.location_of(task, each, query) for each in task.scorings for query in each.queries]


def checkpoint_keys(task, known):
    optimization = task.training.optimization
    same = task.card.architecture, optimization.name, optimization.ema, optimization.freeze_backbone
    if same not in known:
        nowhere = SimpleNamespace(device=torch.device("meta"), size=1)
        replica = place(task.card.architecture, [], Execution(), nowhere)
        state = Learner(replica, optimization, task.objective, 1).state()
        known[same] = digest({name: list(tensor.shape) for name, tensor in state.items()})
    return known[same]


def main(file):
    import pytest

    from tests.jobs.conftest import local_run

    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        data = write_data(Path(scratch, "data"))
        exact, close = of_small_job(local_run.__wrapped__(patch), data, Path(scratch, "out"))
        recipes = {each.stem: of_recipe(each.stem, data, scratch) for each in sorted(FOLDER.glob("*.yaml"))}
    parts = {"stages": exact, "results": close, "recipes": recipes}
    lines = (
        ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items()) for part in parts.values()
    )
    Path(file).write_text(
        "{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in zip(parts, lines, strict=True)) + "}\n"
    )


if __name__ == "__main__":
    main(sys.argv[1])
