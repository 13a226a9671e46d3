"""The authors' public weights through `vitrail run`, against what timm and transformers reach on the same images.

    python -m benchmarks.accuracy [ROW...] [--quick]

The rows chosen run as the stages of one job. It needs both google/vit-base-patch16-224 models from the hub.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare import Row, publish
from tests.conftest import REAL_DATA

PHOTOS = {"kind": "evaluate", "from": "hf://google/vit-base-patch16-224", "eval": ["photos"]}
CIFAR = {"from": "hf://google/vit-base-patch16-224-in21k", "train": "cifar-train", "eval": ["cifar-test"]}
FEWSHOT = {**CIFAR, "kind": "fewshot", "shots": [1, 5, 10]}
FINETUNE = {
    **CIFAR,
    "kind": "finetune",
    "resolution": 96,
    "batch_size": 32,
    "steps": 100,
    "optimizer": {"name": "sgd", "lr": 0.03, "warmup_steps": 10},
    "augment": {"crop": "none"},
}


@dataclass(frozen=True)
class Check:
    work: str
    stage: dict
    metric: str
    reference: float  # per cent, measured with timm and transformers
    bounds: tuple[float, float] | None


CHECKS = {
    "squash": Check("100 ImageNet photographs, squashed: top-1", PHOTOS, "photos/top1", 85, (83, 87)),
    "center": Check(
        "100 ImageNet photographs, centre-cropped: top-1",
        {**PHOTOS, "eval_resize": "center"},
        "photos/top1",
        89,
        (87, 91),
    ),
    "fewshot-128": Check(
        "CIFAR subset, 128 px: 10-shot", {**FEWSHOT, "resolution": 128}, "cifar-test/10shot", 70, (67, 73)
    ),
    "fewshot-224": Check("CIFAR subset, 224 px: 10-shot", FEWSHOT, "cifar-test/10shot", 82, None),
    "finetune-96": Check("CIFAR subset, fine-tuned at 96 px: top-1", FINETUNE, "cifar-test/top1", 69.4, (65, 100)),
}


def vitrail(*arguments):
    subprocess.run([sys.executable, "-m", "vitrail.jobs", *map(str, arguments)], check=True, stdout=sys.stderr)


def datasets(folder, checks):
    found = {"photos": str(REAL_DATA / "imagenet-photos.tar")}
    if any("train" in check.stage for check in checks.values()):
        if not (folder / "cifar").exists():
            with tarfile.open(REAL_DATA / "cifar10-subset.tar.gz") as archive:
                archive.extractall(folder / "images", filter="data")
            vitrail("pack", next(folder.glob("images/**/train")).parent, folder / "cifar")
        found |= {"cifar-train": "cifar/train", "cifar-test": "cifar/test"}
    return {name: {"shards": shards, "keep_seen": True} for name, shards in found.items()}


def run(folder, checks, precision):
    job = {
        "name": "accuracy",
        "output": "run",
        "workers": 1,
        "tracking": {"uri": "sqlite:///mlflow.db"},
        "datasets": datasets(folder, checks),
        "stages": {
            name: {**check.stage, "micro_batch_size": 32, "precision": precision} for name, check in checks.items()
        },
    }
    (folder / "job.yaml").write_text(json.dumps(job, indent=1))
    vitrail("run", folder / "job.yaml")
    stages = json.loads((folder / "run" / "summary.json").read_text())["stages"]
    return {name: round(100 * stages[name]["metrics"][check.metric], 2) for name, check in checks.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(CHECKS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the first row alone")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"], help="bf16 is slow on most CPUs")
    parser.add_argument("--folder", type=Path, help="work here, so that a run that is stopped can be resumed")
    options = parser.parse_args()
    if unknown := set(options.rows) - CHECKS.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    checks = {name: CHECKS[name] for name in options.rows or (["squash"] if options.quick else CHECKS)}

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        scores = run(folder, checks, options.precision)
    rows, missed = [], []
    for name, check in checks.items():
        target = check.bounds[0] / check.reference if check.bounds else None
        rows.append(Row(check.work, "timm and transformers", scores[name], check.reference, "%", target))
        if check.bounds and not check.bounds[0] <= scores[name] <= check.bounds[1]:
            missed.append(f"{name}: {scores[name]} is outside {check.bounds}")
    publish("accuracy", rows)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
