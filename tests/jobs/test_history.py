"""`vitrail list`, `vitrail clean`, an output as WEIGHTS, and earlier trials in the report."""

import json
import shutil
from pathlib import Path

import pytest

from tests.browser import chromium
from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job, finetune
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.commands.history import clean, list_
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import lease
from vitrail.jobs.output.history import weights_in
from vitrail.jobs.report.page import write_report

SWEEP = {"sweep": {"optimizer.lr": [0.3, 1e-5]}, "select": "test/loss", "predictions": True}


def job_for(digits, output, **tune):
    job = digits_job(digits, output, steps=30)
    job["stages"]["tune"] = finetune(**SWEEP | tune)
    job["stages"]["near"] = {"kind": "knn", "from": "pre", "train": "train", "eval": ["test"]}
    return job


@pytest.fixture(scope="module")
def two_runs(digits, tmp_path_factory):
    output = tmp_path_factory.mktemp("history") / "run"
    first = LocalRun()(job_for(digits, output, steps=4))
    LocalRun()(job_for(digits, output))
    return output, first


@pytest.fixture
def output(two_runs, tmp_path):
    """It has been moved, too."""
    return Path(shutil.copytree(two_runs[0], tmp_path / "run"))


def listed(output, capsys):
    capsys.readouterr()
    list_(str(output), as_json=True)
    return {"/".join(trial["folder"].split("/")[-2:]): trial for trial in json.loads(capsys.readouterr().out)["trials"]}


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def test_every_trial_is_listed(output, two_runs, capsys):
    trials = listed(output, capsys)
    assert [name for name, trial in trials.items() if not trial["current"]] == ["tune/1", "tune/2"]
    assert len(trials) == 6 and {trial["status"] for trial in trials.values()} == {"finished"}
    assert all(trial["bytes"] == size_of(trial["folder"]) for trial in trials.values())
    assert (
        trials["tune/1"]["metrics"]["test/top1"] == two_runs[1]["stages"]["tune"]["trials"][0]["metrics"]["test/top1"]
    )
    assert "steps=4 (now 6)" in trials["tune/2"]["differences"]
    list_(str(output))
    assert "finished, current, selected" in capsys.readouterr().out


def test_an_output_stands_for_its_last_network(output):
    assert weights_in(str(output)) == weights_in(f"{output}:tune") == f"{output}/stages/tune/3/weights"
    assert weights_in(f"{output}:pre") == f"{output}/stages/pre/1/weights"
    with pytest.raises(UserError, match="no stage `near` that trains"):
        weights_in(f"{output}:near")


def test_clean_frees_what_it_says_and_the_job_is_still_reused(output, digits, local_run, capsys):
    (mine := output / "stages/tune/1/weights/model.onnx").write_text("mine")
    before = size_of(output)
    clean(str(output), dry_run=True)
    promised = capsys.readouterr().out.splitlines()[-1].removeprefix("That would free ")
    assert size_of(output) == before
    clean(str(output))
    assert capsys.readouterr().out.splitlines()[-1] == f"Freed {promised}"
    assert float(promised.split()[0]) == pytest.approx(
        (before - size_of(output)) / {"kB.": 1e3, "MB.": 1e6}[promised.split()[1]], rel=0.05
    )
    assert [file for file in (output / "stages/tune/1").rglob("*") if file.is_file()] == [mine]
    assert not (output / "stages/tune/2").exists() and not (output / "features").exists()
    assert all(trial["current"] for trial in listed(output, capsys).values())
    local_run(job_for(digits, output))
    assert local_run.tasks == []


def test_clean_keeps_what_the_job_names_or_has_yet_to_reach(output, digits, local_run, capsys):
    job = job_for(digits, output)
    job["stages"]["near"]["from"] = f"{output}/stages/tune/1/weights"
    local_run(job)
    clean(str(output))
    assert "Keeping tune/1: the job names a file in it." in capsys.readouterr().out
    kept = listed(output, capsys).keys()
    assert "tune/1" in kept and "tune/2" not in kept

    job["stages"] = {"first": job["stages"]["pre"] | {"seed": 1}} | job["stages"]
    local_run.pause_after = 2
    with pytest.raises(Stopped):
        local_run(job)
    clean(str(output))
    assert listed(output, capsys).keys() == kept | {"first/1"}
    with pytest.raises(UserError, match="has not finished"):
        weights_in(str(output))


def test_clean_keeps_a_registered_model(output, capsys):
    record = output / "stages/tune/1/trial.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"register": "digits"}))
    clean(str(output))
    assert (output / "stages/tune/1/weights/model.safetensors").exists() and not (output / "stages/tune/2").exists()


def test_clean_refuses_a_running_job_and_a_folder_that_is_no_output(output, tmp_path):
    with lease.hold(str(output), lambda: None), pytest.raises(UserError, match="is running"):
        clean(str(output))
    with pytest.raises(UserError, match="not a job's output"):
        clean(str(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_they_work_in_a_bucket(output, bucket, capsys):
    for file in filter(Path.is_file, output.rglob("*")):
        storage.write(f"{bucket}/run/{file.relative_to(output)}", file.read_bytes())
    sizes = {name: trial["bytes"] for name, trial in listed(output, capsys).items()}
    assert {name: trial["bytes"] for name, trial in listed(f"{bucket}/run", capsys).items()} == sizes
    clean(f"{bucket}/run")
    assert storage.names(f"{bucket}/run/stages/tune") == ["3", "4"]
    assert weights_in(f"{bucket}/run:pre") == f"{bucket}/run/stages/pre/1/weights"


# For each piece of text, whether it is wholly on the page and within every box that could cut it off.
HIDDEN_TEXT = """
const hidden = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (walker.nextNode()) {
  const node = walker.currentNode, parent = node.parentElement, range = document.createRange();
  if (!node.data.trim() || !parent.checkVisibility() || parent.closest('.matrix, svg')) continue;
  range.selectNode(node);
  const text = range.getBoundingClientRect();
  let cut = text.right > document.documentElement.clientWidth + 1 || parseFloat(getComputedStyle(parent).fontSize) < 11;
  for (let box = parent; box; box = box.parentElement) {
    const edge = box.getBoundingClientRect();
    const clips = getComputedStyle(box).overflowX != 'visible';
    cut ||= clips && (text.right > edge.right + 1 || text.bottom > edge.bottom + 1);
  }
  if (cut) hidden.push(node.data);
}
return hidden;
"""


def test_the_report_is_legible_at_any_width_and_names_the_winner_first(digits, tmp_path, local_run):
    shutil.copytree(digits, data := tmp_path / "data")
    for split in ("train", "test"):
        names = [f"a_handwritten_digit_from_a_form_of_the_post_office_number_{number}" for number in range(10)]
        (data / split / "classnames.txt").write_text("\n".join(names))
    long_name = "weights_" + "with_a_very_long_name_" * 4
    start = local_run(digits_job(data, tmp_path / long_name, steps=40))["stages"]["pre"]["weights"]
    job = digits_job(data, tmp_path / "run")
    for steps in (4, 6):
        job["stages"] = {"a_stage_with_a_long_name_that_tunes_it": finetune(start, steps=steps, head="keep", **SWEEP)}
        [stage] = local_run(job)["stages"].values()
    page, _ = write_report([job["output"]])
    with chromium() as browser:
        for width in (390, 1280):
            size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
            browser.get(f"file://{page}")
            assert browser.execute_script("return document.documentElement.scrollWidth") == width
            assert browser.execute_script(HIDDEN_TEXT) == []
            top = browser.find_element("id", "outcome")
            assert top.rect["y"] < 300 and f"by test/loss is {stage['selected']}" in top.text
            text = browser.find_element("tag name", "body").text
            assert f"{100 * stage['metrics']['test/top1']:.2f}" in text and "steps=4 (now 6)" in text
