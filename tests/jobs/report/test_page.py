"""The whole page, from real weights and images, and as a real browser shows it."""

import csv
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests import servers
from tests.browser import chromium
from tests.jobs.report.test_results import CLIP_BENCHMARK, finish, vtab_output
from tests.outputs import EPOCH, Output, log_losses
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output import journal
from vitrail.jobs.report.page import write_report
from vitrail.jobs.tracking.sync import attach_report
from vitrail.model import create
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights

MARKUP = "<script>document.title = 'ran'</script><img src=x> $\\frac{$ & \"模型\""


def study(location, digits, name="study", lr=0.001):
    """A ViT and a user's network, each on two sizes of data; and a trial that diverged."""
    output = Output(location, {"pretrain": "pretrain", "later": "fewshot"}, name=name)
    stage = {"kind": "pretrain", "model": "ViT-Ti/4", "train": "digits", "steps": 1, "optimizer": {"lr": lr}}
    job = {"name": name, "datasets": {"digits": {"shards": [f"{digits}/test"]}}, "stages": {"pretrain": stage}}
    storage.write(f"{location}/job.yaml", yaml.safe_dump(job).encode())
    network = create("ViT-Ti/4", classes=10, resolution=8, width=16, depth=2, heads=2, mlp=16)
    for model, family in (("ViT-Ti/4", "vit"), (MARKUP, "custom")):
        for size in (1000, 10_000):
            folder = f"{location}/" + finish(
                output,
                "pretrain",
                {"digits/top1": size / 20_000},
                {"model": model, "steps": size},
                settings={"lr": lr},
                model={"name": model, "family": family, "parameters": 5000},
                train_samples=size,
                flops=1e9 * size,
            )
            log_losses(folder, range(1, 1000))
            journal.write_segment(folder, [journal.Record(999, EPOCH, {"speed/device_hours": size / 800})])
            save_weights(f"{folder}/weights", Card(network.architecture), network.state_dict())
    output.end(output.start("pretrain", 9, {"lr": 9}), "failed", error=MARKUP, restarts=3, goodput=0.8751)
    return output


def test_the_page_shows_everything_and_users_text_stays_text(tmp_path, digits):
    page, sheet = write_report(
        [study(tmp_path / "a", digits).location, study(tmp_path / "b", digits, "b", 0.5).location]
    )
    with chromium() as browser:
        browser.get(Path(page).as_uri())

        def texts(selector):
            return [element.text for element in browser.find_elements("css selector", selector)]

        assert browser.title == "study, b: Vitrail report"
        assert not texts("script, link, img:not([src^='data:'])")
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
        assert [caption.partition(":")[0] for caption in texts("figcaption")] == [
            *["digits"] * 3,  # against images, FLOPs and device-hours
            *["pretrain"] * 2,  # the loss curves of each model
            *("Position embeddings", "Patch filters", "Attention distance"),
        ]
        assert texts("#differences + div tbody tr") == ["stages.pretrain.optimizer.lr 0.001 0.5"]
        assert texts("#models + div tbody tr")[0].endswith("ViT 5k 1k 6.4k 1e12 1.25")
        assert texts("details th")[-3:-1] == ["Restarts", "Goodput"]
        assert texts("details tbody tr:last-child td")[-3:-1] == ["3", "87.5%"]
        assert texts("td").count(MARKUP) == 2
        assert texts("p")[0].endswith("stopped; not started: later")
    assert {row["mean"] for row in csv.DictReader(Path(sheet).read_text().splitlines())} == {"0.05", "0.5"}


def test_an_output_on_s3_and_one_without_its_data(bucket, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    output = study(f"{bucket}/out", data)
    shutil.rmtree(data)
    page = storage.read(write_report([output.location])[0]).decode()
    assert "Patch filters" in page and "Attention distance is not drawn: datasets.digits" in page


def test_vtab_is_in_the_page_and_the_csv(tmp_path):
    page, sheet = write_report([vtab_output(tmp_path, CLIP_BENCHMARK).location])
    assert re.search('Mean of all 19 tasks</td><td class="number"[^>]*>10.00', Path(page).read_text())
    means = {row["dataset"]: float(row["mean"]) for row in csv.DictReader(Path(sheet).read_text().splitlines())}
    assert (means["VTAB-1k"], means["VTAB natural"], means["dtd-test"]) == pytest.approx((0.1, 0.04, 0.03))


def test_a_job_with_no_results_and_no_mlflow_still_gets_its_page(tmp_path, caplog):
    output = Output(tmp_path, {"pretrain": "pretrain"}, f"http://127.0.0.1:{servers.free_port()}")
    assert "No finished stage" in Path(write_report([output.location])[0]).read_text()
    attach_report(output.location)
    assert "`vitrail sync` will attach the report" in caplog.text


def test_a_folder_that_is_no_output_is_named(tmp_path):
    with pytest.raises(UserError, match=f"{tmp_path} is not a job's output"):
        write_report([str(tmp_path)])


def test_the_report_of_a_real_job_agrees_with_its_summary(local_run, digits, tmp_path):
    model = {"name": "ViT-Ti/4", "width": 16, "depth": 1, "heads": 2, "mlp": 16}
    pretrain = {"kind": "pretrain", "model": model, "resolution": 8, "batch_size": 8, "steps": 2}
    job = {
        "name": "sizes",
        "output": str(tmp_path),
        "datasets": {
            "half": {"shards": f"{digits}/train", "slice": [0, 0.5], "keep_seen": True},
            "all": f"{digits}/train",
        },
        "stages": {
            "pretrain": pretrain | {"sweep": {"train": ["half", "all"], "seed": [0, 1]}},
            "probe": {"kind": "fewshot", "from": "pretrain", "train": "all", "eval": "half", "shots": 5},
        },
    }
    scores = [trial["metrics"]["half/5shot"] for trial in local_run(job)["stages"]["probe"]["trials"]]
    page, sheet = write_report([str(tmp_path)])
    rows = list(csv.DictReader(Path(sheet).read_text().splitlines()))
    assert [(row["settings"], row["seeds"], row["pretraining_images"], row["images_seen"]) for row in rows] == [
        ("train=half", "2", "700", "16"),
        ("train=all", "2", "1400", "16"),
    ]
    assert [float(row["mean"]) for row in rows] == pytest.approx([sum(scores[:2]) / 2, sum(scores[2:]) / 2])
    assert all(float(row["device_hours"]) > 0 for row in rows)
    assert [(row["seen"], row["seen_scored"]) for row in rows] == [("700", "700")] * 2
    assert "on 128 images of all" in Path(page).read_text()
    assert "The scores on half include images that were seen in training" in Path(page).read_text()
