"""What a real job's report shows of its classes, its mistakes and its curves."""

import base64
import csv
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from tests.browser import chromium
from tests.jobs.executor import LocalRun
from tests.jobs.report.test_results import finish
from tests.jobs.samples import digits_job
from tests.outputs import EPOCH, Output
from tests.pipeline.archives import picture
from vitrail.jobs.output import breakdown, journal, trial_file
from vitrail.jobs.report import artifacts, classes
from vitrail.jobs.report.curves import curves
from vitrail.jobs.report.page import write_report
from vitrail.jobs.report.templates import render
from vitrail.jobs.report.trials import read_outputs
from vitrail.jobs.tracking.layout import wanted_runs
from vitrail.pipeline.pack.writer import write_shards

NAMES = ["<script>document.title = 'ran'</script>", '=1+1 $\\frac{$ & "', "猫 " * 99 + "</td><img src=x>"]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """One image a class, so that labels can be learnt. The last class is in the test set alone. The data is gone."""
    data, output = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("output")
    shown = {"train": [(0, 0), (1, 1)] * 16, "test": [(0, 0)] * 5 + [(1, 1)] * 3 + [(1, 0), (0, 2), (0, 2)]}
    for split, pairs in shown.items():
        samples = [(f"<b>é{i}", picture(image), "png", label) for i, (image, label) in enumerate(pairs)]
        write_shards(samples, str(data / split), NAMES)
    job = digits_job(data, output, eval_every=4, predictions=True)
    job["datasets"]["test"] = {"shards": str(data / "test"), "keep_seen": True}
    summary = LocalRun()(job)
    shutil.rmtree(data)
    return summary["stages"]["pre"]


def test_the_page_has_classes_confusions_and_mistakes_and_names_stay_text(stage):
    page, sheet = write_report([stage["folder"].rsplit("/", 3)[0]])
    predictions = pq.read_table(f"{stage['folder']}/predictions/test.parquet").to_pydict()
    with chromium() as browser:
        browser.get(Path(page).as_uri())

        def texts(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
            return browser.execute_script(script, selector)

        assert browser.title == "job: Vitrail report" and not texts("script, b, img:not([src^='data:'])")
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
        assert texts("h2")[:3] == ["Results", "Validation curves", "Classes and mistakes"]
        assert not texts("#images, #compute")
        assert texts(".classes p.failed")[0].startswith("1 of the 3 classes is never predicted:\n猫 猫")
        assert texts(".by-class .label") == [NAMES[2], NAMES[0], NAMES[1]]
        assert texts(".by-class .bar") == ["0.0", "83.3", "100.0"]
        expected = confusion_matrix(np.ravel(predictions["labels"]), predictions["prediction"])
        assert [int(text or 0) for text in texts(".matrix td")] == expected.ravel().tolist()
        captions = sorted(zip(*[iter(texts(".mistakes bdi"))] * 3, strict=True))
        assert captions == [
            (NAMES[0], NAMES[1], "<b>é8"),
            (NAMES[2], NAMES[0], "<b>é10"),
            (NAMES[2], NAMES[0], "<b>é9"),
        ]
    rows = {row["metric"]: float(row["mean"]) for row in csv.DictReader(Path(sheet).read_text().splitlines())}
    assert rows == pytest.approx({"top1": 8 / 11, "balanced_top1": 11 / 18, "macro_f1": (10 / 13 + 6 / 7) / 3})


def test_the_files_for_mlflow(stage):
    stored = breakdown.read(stage["breakdowns"]["test"])
    files = artifacts.files("test", stored)
    rows = list(csv.DictReader(io.StringIO(files["classes.csv"].decode())))
    assert [(row["images"], row["predicted"]) for row in rows] == [("6", "7"), ("3", "4"), ("2", "0")]
    assert rows[1]["name"] == f"'{NAMES[1]}" and rows[2]["precision"] == ""
    assert [row[2] for row in csv.reader(io.StringIO(files["confusions.csv"].decode()))] == ["images", "2", "1"]
    assert Image.open(io.BytesIO(files["mistakes.png"])).width == 2 * 164 + 4
    [thumbnail] = [each.jpeg for each in stored.mistakes if each.key == "<b>é8"]
    pixels = (np.asarray(Image.open(io.BytesIO(data)), float) for data in (base64.b64decode(thumbnail), picture(1)))
    assert np.abs(np.subtract(*pixels)).mean() < 15


def even(count, wrong):
    """Two images of each class; in the first `wrong` classes, one is taken for the next class."""
    top1 = [0.5 if number < wrong else 1 for number in range(count)]
    columns = {"images": [2] * count, "predicted": [2] * count, "top1": top1, "recall": top1}
    return breakdown.Breakdown(False, None, columns, [(number, number + 1, 1) for number in range(wrong)], [])


def test_many_classes_get_their_worst_pairs_and_a_perfect_score_gets_no_empty_part():
    page = render("overview.html", view=classes.view("val", "", even(21_843, 1000)))
    assert "Commonest confusions" in page and "Confusion matrix" not in page and len(page) < 500_000
    assert "The best 19,819 are left out" in page
    files = artifacts.files("val", even(100, 0))
    assert sorted(files) == ["classes.csv", "overview.html"]
    assert re.findall("<h4>(.*?) <", files["overview.html"].decode()) == ["Scores by class"]


def test_validation_curves_mark_the_best_step_and_need_two_points(tmp_path):
    output = Output(tmp_path, {"one": "pretrain", "swept": "pretrain", "unscored": "pretrain"})
    for name, swept, steps in [
        ("one", None, 3),
        ("swept", {"x": "$^$"}, 2),
        ("swept", {"x": 1}, 2),
        ("unscored", None, 1),
    ]:
        folder = f"{tmp_path}/{finish(output, name, swept=swept)}"
        scores = {"train/top1": 0.5, "train/map": 0.4, "train/top5": 1, "train/eval_loss": 2, "train/loss": 1}
        journal.write_segment(folder, [journal.Record(10 * n, EPOCH, scores) for n in range(1, steps + 1)])
    output.end("one", best_step=20)
    pictures = curves(read_outputs([output.location])[0].trials, with_output=False).validation
    assert [each.caption for each in pictures] == [
        *("one: train", "one: train, loss"),
        *("swept: train, top-1", "swept: train, mAP", "swept: train, loss"),
    ]
    drawn = [base64.b64decode(each.source.partition(",")[2]).decode() for each in pictures]
    assert ["the weights kept (step 20)" in svg for svg in drawn] == [True, True, False, False, False]


def test_stages_with_no_head_no_labels_and_no_scores_get_no_empty_sections(local_run, digits, tmp_path):
    objective = {"name": "mae", "decoder": {"width": 16, "depth": 1, "heads": 2}}
    job = digits_job(digits, tmp_path, objective=objective, train="web", eval=[], steps=2)
    job["datasets"]["web"] = {"shards": str(digits / "test"), "label": "none"}
    job["stages"]["near"] = {"kind": "knn", "from": "pre", "train": "test", "eval": ["test"]}
    job["stages"]["vectors"] = {"kind": "predict", "from": "pre", "data": ["web"], "embeddings": True}
    job_run, *stage_runs = wanted_runs(str(tmp_path), local_run(job), trial_file.read)
    assert list(job_run.results) == ["near/test/top1", "test/top1"] and len(stage_runs) == 3
    page = Path(write_report([str(tmp_path)])[0]).read_text()
    assert re.findall('<h2 id="(.*?)"', page) == ["results", "models", "losses", "inside", "trials"]
    assert "predictions for web" in page and "images of web" in page
