"""The paper's studies: their recipes resolve, and VTAB runs end to end."""

import csv
import io
import random
import tarfile

import pytest
from PIL import Image

from tests.jobs.samples import digits_job, save, summary_of
from vitrail.jobs.commands.recipes import recipes
from vitrail.jobs.report.page import write_report
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve


def write_task(folder, classes, dice):
    """In clip-benchmark's layout. An image's class is its brightness, blurred by noise."""
    folder.mkdir(parents=True)
    (folder / "classnames.txt").write_text("".join(f"shade {number}\n" for number in range(classes)))
    for split, count in {"train": 24, "test": 11}.items():
        (folder / split).mkdir()
        (folder / split / "nshards.txt").write_text("1\n")
        with tarfile.open(folder / split / "0.tar", "w") as shard:
            for number in range(count):
                label, image = number * classes // count, io.BytesIO()
                shade = 255 * (label + dice.uniform(-0.3, 1.3)) / classes
                Image.new("L", (8, 8), min(255, max(0, int(shade)))).save(image, "WEBP", lossless=True)
                for field, content in {"cls": str(label).encode(), "webp": image.getvalue()}.items():
                    member = tarfile.TarInfo(f"s{number:07d}.{field}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def test_vtab_runs_in_one_worker_group_and_its_mean_is_plain(local_run, digits, tmp_path):
    weights = local_run(digits_job(digits, tmp_path / "source"))["stages"]["pre"]["weights"]
    recipes("study-vtab", tmp_path)
    job, dice = tmp_path / "study-vtab.yaml", random.Random(0)
    for name, dataset in load_job(job).datasets.items():
        if name.endswith("-train"):
            write_task(tmp_path / dataset.shards[0].removesuffix("/train"), dice.randint(2, 5), dice)
    small = [f"stages.vtab.{each}" for each in (f"from={weights}", "resolution=8", "steps=5", "batch_size=8")]
    trials = local_run(job, *small, "datasets.pets-train.limit=10")["stages"]["vtab"]["trials"]
    assert len(local_run.grants) == 1

    right = [round(11 * trial["metrics"][f"{trial['settings']['eval']}/top1"]) for trial in trials]
    assert len(right) == 19 and len(set(right)) > 1
    write_report([str(tmp_path / "runs/study-vtab")])
    with (tmp_path / "runs/study-vtab/report.csv").open(encoding="utf-8-sig") as file:
        means = {row["dataset"]: float(row["mean"]) for row in csv.DictReader(file)}
    groups = {
        "VTAB-1k": right,
        "VTAB natural": right[:7],
        "VTAB specialised": right[7:11],
        "VTAB structured": right[11:],
    }
    for name, hits in groups.items():
        assert means[name] == pytest.approx(sum(hits) / (11 * len(hits)), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("study-data-size", {"pretrain": 20}), ("study-compute", {"pretrain": 13, "fewshot": 13, "imagenet": 13})],
)
def test_a_study_resolves_to_its_trials(digits, tmp_path, name, counts):
    recipes(name, tmp_path)
    datasets = load_job(tmp_path / f"{name}.yaml").datasets
    moved = [f"datasets.{each}.{key}" for each in datasets for key in (f"shards={digits}/train", "split=null")]
    job = load_job(tmp_path / f"{name}.yaml", [*moved, "stages.pretrain.optimizer.warmup_steps=1"])
    assert {stage: len(trials) for stage, trials in resolve(job, Assets(job)).items()} == counts


def test_limits_nest_and_a_slice_beside_them_is_disjoint(digits, tmp_path):
    import numpy as np

    job, train = digits_job(digits, tmp_path), str(digits / "train")
    job["datasets"] |= {f"n{n}": {"shards": train, "limit": n} for n in (7, 333, 5000)}
    job["datasets"]["rest"] = {"shards": train, "slice": [0.5, 1], "limit": 100}
    assets = Assets(load_job(job))
    few, more, every, rest = (
        set(dataset.ids(np.arange(dataset.samples))) for dataset in map(assets.dataset, ["n7", "n333", "n5000", "rest"])
    )
    assert [len(each) for each in (few, more, every, rest)] == [7, 333, 1400, 100]
    assert few < more < every and not more & rest


@pytest.mark.ray
@pytest.mark.chaos
def test_trials_run_side_by_side_and_a_killed_sweep_carries_on(cifar, tmp_path):
    from tests import nodes
    from tests.jobs.driver import Driver, saved_step
    from tests.jobs.test_faults import fault_job
    from vitrail.jobs.output import journal

    job = fault_job(cifar, tmp_path, steps=60, sweep={"seed": [0, 1, 2]}, select="test/loss")
    job |= {"workers": 1, "resources": {}}
    output = tmp_path / "out"
    with nodes.cluster(cpus=4) as cluster:
        arguments = save(job, tmp_path / "job.yaml"), "--address", cluster.address
        with Driver(*arguments, VITRAIL_TEST_SLEEP="0.2", **cluster.env) as driver:
            driver.wait_until(lambda: saved_step(output, number=3), "the third trial")
            driver.kill_driver()
        with Driver(*arguments, **cluster.env) as driver:
            driver.finish()
            assert "(seed=2): Resuming" in driver.log
    trials = summary_of(output)["stages"]["pre"]["trials"]
    assert any(trial["reused"] for trial in trials) and all(trial["status"] == "finished" for trial in trials)
    first, second = (
        [record.time for segment in journal.segments(trial["folder"]) for record in journal.read_segment(segment)]
        for trial in trials[:2]
    )
    assert min(second) < max(first) and min(first) < max(second)
