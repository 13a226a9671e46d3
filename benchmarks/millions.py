"""Real shards through the real commands, at sizes ten times apart: python -m benchmarks.millions 1400000 14000000

It indexes them, pretrains a tiny ViT for one epoch on two workers with a kill in the middle, scores few-shot, predicts,
curates, writes the report and reads a curve from the MLflow UI. Each size's figures are kept in results/ as they are
taken, so the same command goes on after an interruption. Delete results/millions-<size>/ to measure it again.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import requests

from benchmarks import made_images
from benchmarks.compare import RESULTS, Row, publish
from tests import servers
from tests.jobs.driver import COMMAND
from tests.jobs.samples import trial_of
from vitrail.jobs.output import journal

BATCH_SIZE, FIELDS = 1024, {"label": "json:label", "caption": "json:caption"}
MODEL = {"name": "ViT-Ti/14", "width": 32, "depth": 1, "heads": 2, "mlp": 64}


def job_up_to(last, folder, samples):
    """Return the job as far as one stage. Each command then reuses the stages before its last."""
    pretrain = {"kind": "pretrain", "model": MODEL, "resolution": 28, "train": "train", "eval": ["test"], "epochs": 1}
    pretrain |= {"batch_size": BATCH_SIZE, "augment": {"crop": "none"}, "optimizer": {"lr": 0.003}, "log_every": 1}
    stages = {
        "pretrain": pretrain | {"checkpoint_every": max(1, samples // BATCH_SIZE // 25)},
        "fewshot": {"kind": "fewshot", "from": "pretrain", "train": "train", "eval": ["test"]},
        "predict": {"kind": "predict", "from": "pretrain", "data": ["train"]},
        # Every image has shifted twins, so the rule by pixels would read nearly all of them three times more.
        "curate": {
            "kind": "curate",
            "from": "pretrain",
            "data": "train",
            "duplicates": 0.9995,
            "balance": samples // 100,
        },
    }
    stages = {name: stage | {"micro_batch_size": BATCH_SIZE} for name, stage in stages.items()}
    names = list(stages)[: list(stages).index(last) + 1]
    datasets = {split: {"shards": str(folder / split), **FIELDS} for split in ("train", "test")}
    job = {"name": folder.name, "output": str(folder / "run"), "workers": 2, "datasets": datasets}
    return job | {"stages": {name: stages[name] for name in names}}


def heap_mb(process):
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6
    return 0


def workers_of(driver):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(child.cmdline()).startswith("ray::RayTrainWorker"):
                    found.append(child)
    return found


def measured(folder, *arguments, kill_when=None):
    """Run a command. Return its seconds, its longest silence, and its own and its workers' peak heaps."""
    figures, log = dict.fromkeys(("silence", "driver_mb", "worker_mb"), 0), folder / "commands.log"
    with (
        log.open("a") as output,
        psutil.Popen([*COMMAND, *map(str, arguments)], stdout=output, stderr=output) as driver,
    ):
        start = spoke_at = time.perf_counter()
        size = log.stat().st_size
        while driver.poll() is None:
            workers, now = workers_of(driver), time.perf_counter()
            seen = {
                "silence": now - spoke_at,
                "driver_mb": heap_mb(driver),
                "worker_mb": max([0, *map(heap_mb, workers)]),
            }
            figures = {name: max(figures[name], value) for name, value in seen.items()}
            if log.stat().st_size > size:
                size, spoke_at = log.stat().st_size, now
            if kill_when and workers and kill_when():
                workers[-1].kill()
                kill_when = None
            time.sleep(0.5)
    assert driver.returncode == 0, f"`vitrail {arguments[0]}` failed: see {log}"
    return figures | {"seconds": time.perf_counter() - start}


def stage_of(folder, name):
    return json.loads((folder / "run/summary.json").read_text())["stages"][name]


def index(folder, _):
    shutil.rmtree(folder / "train/_vitrail", ignore_errors=True)
    return measured(folder, "index", folder / "train", *(f"--{key}={value}" for key, value in FIELDS.items()))


def run(name, folder, samples, **options):
    (folder / "job.yaml").write_text(json.dumps(job_up_to(name, folder, samples)))
    return measured(folder, "run", folder / "job.yaml", **options) | {"metrics": stage_of(folder, name)["metrics"]}


def pretrain(folder, samples):
    """A reader checks each image against its id's checksum, so the steps that were taken say what was trained on."""

    def is_half_done():
        saved = (int(each.name.split("-")[1]) for each in folder.glob("run/stages/pretrain/1/checkpoints/step-*"))
        return max(saved, default=0) * BATCH_SIZE >= samples / 2

    shutil.rmtree(folder / "run", ignore_errors=True)
    figures, stage = run("pretrain", folder, samples, kill_when=is_half_done), stage_of(folder, "pretrain")
    steps = list(journal.history(stage["folder"])["train/loss"])
    assert steps == list(range(1, stage["steps"] + 1)) and stage["restarts"] == 1
    sampler, is_seen = (
        trial_of(job_up_to("pretrain", folder, samples), "pretrain").task.training.sampler,
        np.zeros(samples, bool),
    )
    for start in steps[::100]:
        is_seen[sampler.picks(range(start, min(start + 100, steps[-1] + 1)), range(BATCH_SIZE))[1]] = True
    return figures | {"untrained": int(samples - is_seen.sum()), "group": sampler.read_runs[0] * BATCH_SIZE}


def predict(folder, samples):
    figures, times = run("predict", folder, samples), np.zeros(samples, np.uint8)
    for part in sorted(os.scandir(stage_of(folder, "predict")["predictions"]["train"]), key=lambda entry: entry.name):
        rows = pq.read_table(part.path, columns=["key", "prediction"])
        assert not rows["prediction"].null_count
        np.add.at(times, pc.cast(rows["key"], "int64").to_numpy(), 1)
    return figures | {"predicted_once": int((times == 1).sum())}


def ui(folder, _):
    """From the command to the pretraining's chart, as the browser asks for it."""
    start, run_id = time.perf_counter(), stage_of(folder, "pretrain")["mlflow_run_id"]
    with psutil.Popen(
        [*COMMAND, "ui", "--port", str(servers.free_port())], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            link, browser = server.stdout.readline().strip(), requests.Session()
            browser.get(link, timeout=120).raise_for_status()
            chart = re.sub(r"\?.*", "ajax-api/2.0/mlflow/metrics/get-history-bulk-interval", link)
            assert browser.get(chart, params={"run_ids": run_id, "metric_key": "train/loss"}, timeout=120).json()[
                "metrics"
            ]
            seconds = time.perf_counter() - start
            return {"seconds": seconds, "silence": seconds, "driver_mb": heap_mb(server), "worker_mb": 0}
        finally:
            server.terminate()


COMMANDS = {
    "index": index,
    "pretrain": pretrain,
    "fewshot": lambda folder, samples: run("fewshot", folder, samples),
    "predict": predict,
    "curate": lambda folder, samples: run("curate", folder, samples),
    "report": lambda folder, _: measured(folder, "report", folder / "run"),
    "ui": ui,
}


def figures_at(samples):
    folder = RESULTS / f"millions-{samples}"
    os.environ.update(VITRAIL_HOME=str(folder / "home"), VITRAIL_CACHE=str(folder / "cache"))
    kept = folder / "figures.json"
    figures = json.loads(kept.read_text()) if kept.exists() else {}
    for name in (name for name in COMMANDS if name not in figures):
        made_images.write(folder / "train", samples)
        made_images.write(folder / "test", 10_000, "test")
        figures[name] = COMMANDS[name](folder, samples)
        kept.write_text(json.dumps(figures, indent=1))
        print(f"{samples:,}, {name}: {figures[name]}", file=sys.stderr, flush=True)
    return figures


def rows(sizes):
    figures = {samples: figures_at(samples) for samples in sizes}
    for (few, small), (many, large) in itertools.pairwise(figures.items()):
        for name in COMMANDS:
            times = 1e6 * large[name]["seconds"] / many, 1e6 * small[name]["seconds"] / few
            yield Row(f"{name}, {many:,}", f"{few:,}", *times, "µs an image", 1.5 if name == "curate" else 1.3, False)
    samples, largest = sizes[-1], figures[sizes[-1]]
    for work, key, limit, unit in (
        ("The driver's heap", "driver_mb", 1000, "MB"),
        ("A worker's heap", "worker_mb", 1000, "MB"),
        ("The longest silence", "silence", 60, "s"),
    ):
        yield Row(work, "the limit", max(each[key] for each in largest.values()), limit, unit, 1, False)
    yield Row(
        "Not trained on", "a group", largest["pretrain"]["untrained"], largest["pretrain"]["group"], "images", 1, False
    )
    yield Row("Predicted exactly once", "all", largest["predict"]["predicted_once"], samples, "images", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="+", type=int, metavar="IMAGES")
    publish("millions", list(rows(sorted(parser.parse_args().sizes))))
