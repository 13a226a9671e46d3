"""What a release must keep for stored outputs to be recognised: identities, score file names and checkpoint keys.

`test_pins.py` compares them with what the first release wrote for the same settings.
"""

import json
from pathlib import Path

import numpy as np

from tests.jobs.samples import curve
from vitrail.model.training import checkpoint_store
from vitrail.pipeline.pack.writer import write_shards

WEIGHTS = str(Path(__file__).parent / "stored/1/run/stages/pretrain/1/weights")

VIT = {"name": "ViT-Ti/4", "width": 16, "depth": 2, "heads": 2, "mlp": 16}
TRAIN = {"train": "train", "eval": ["test"], "resolution": 8, "steps": 4, "batch_size": 6}
TRAIN |= {"log_every": 1, "checkpoint_every": 4}
NEW = TRAIN | {"kind": "pretrain", "model": VIT}
TUNED = TRAIN | {"kind": "finetune", "from": WEIGHTS, "optimizer": {"name": "sgd"}, "augment": {"crop_area": [0.05, 1]}}
SHOTS = {"train": "train", "eval": ["test"], "shots": [2, 1], "repeats": 2}
STAGES = {
    "vit": NEW | {"optimizer": {"lr": 0.05}},
    "augmented": NEW
    | {"augment": {"randaugment": {"ops": 1, "magnitude": 5}, "mixup": 0.3}, "stochastic_depth": 0.2, "dropout": 0.1}
    | {"ema": 0.5, "label_smoothing": 0.1, "probes": {"few": SHOTS}, "predictions": True, "optimizer": {"lr": 0.05}},
    "sigmoid": NEW
    | {"model": VIT | {"pool": "mean", "positions": "sincos", "pre_logits": False}, "loss": "sigmoid", "seed": 3}
    | {"head_bias": -10}
    | {"augment": {"crop": "none", "flip": False}, "eval_resize": "center", "train": {"train": 3, "test": 1}},
    "resnet": NEW
    | {"model": {"name": "R26x1", "stages": [1, 1], "stem_width": 8}, "resolution": 16}
    | {
        "optimizer": {
            "name": "sgd",
            "lr": 0.1,
            "weight_decay": 0.1,
            "clip": "off",
            "schedule": "constant",
            "momentum": 0.8,
        }
    },
    "hybrid": NEW
    | {"model": VIT | {"name": "R26+ViT-Ti/8", "stages": [1], "stem_width": 8}, "resolution": 16}
    | {"optimizer": {"lr": 0.05, "layer_decay": 0.5, "betas": [0.8, 0.9], "warmup_steps": 2, "end_lr": 0.01}},
    "factory": NEW | {"model": {"factory": "tests.jobs.networks:build"}, "optimizer": {"lr": 0.05, "layer_decay": 0.5}},
    "factory-tuned": TUNED | {"from": "factory", "resolution": 16},
    "tuned": TUNED | {"resolution": 12, "optimizer": {"name": "sgd", "lr": 0.5}},
    "frozen": TUNED | {"freeze_backbone": True, "optimizer": {"lr": 0.01, "weight_decay": 0}, "precision": "fp32"},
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


def plain(identity):
    """As identities are compared: a missing key is null, and 1.0 is 1."""
    numbers = json.loads(json.dumps(identity), parse_int=float)
    return {key: value for key, value in numbers.items() if value is not None}


def of_small_job(run, data, output):
    """Every stage kind, family and optimiser, really trained. Returns what must be equal, and what must be close."""
    datasets = {"train": {"shards": data, "slice": [0, 0.8]}, "test": {"shards": data, "slice": [0.8, 1]}}
    datasets["test"]["keep_seen"] = True  # one stage trains on it too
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
