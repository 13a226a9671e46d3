"""The examples of docs/extending.md. Those that add to Vitrail are added to a copy of it, and used by one job."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from tests.examples import PAGE, python_examples
from tests.jobs.samples import digits_job

ROOT = Path(__file__).parents[1]
TABLES = {  # each table's file, the text that a new line goes before, and the import that it needs
    "Augmentation": ("pipeline/transforms/settings.py", "    erasing:", ""),
    "OPTIMIZERS": ("model/training/optimizers/__init__.py", '    "sgd":', ""),
    "METRICS": ("model/evaluation/metrics/__init__.py", '    "top5":', "model.evaluation.metrics import top3"),
    "FAMILIES": ("model/families/__init__.py", '    "custom":', "model.families import linear"),
    "KINDS": ("jobs/stages/__init__.py", '    "knn":', "jobs.stages import norms"),
}


def test_the_loop_learns(drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shards").symlink_to(drawn)
    Path("loop.py").write_text(python_examples()["loop.py"])
    names = runpy.run_path("loop.py")
    assert names["batch"].step == 20 and names["losses"].mean() < 2.3


def test_each_addition_is_one_file_and_one_line(digits, tmp_path):
    shutil.copytree(ROOT / "vitrail", copy := tmp_path / "vitrail")
    additions = {name: code for name, code in python_examples().items() if "/" in name}
    assert python_examples().keys() - additions.keys() == {"simclr.py", "loop.py"}  # which have tests of their own
    for name, code in additions.items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(code)
    lines = dict(re.findall(r"Its line, in `(\w+)`, is `(.*?)`", PAGE.read_text()))
    assert lines.keys() == TABLES.keys()
    for table, (file, before, needs) in TABLES.items():
        text = (copy / file).read_text().replace(before, f"    {lines[table]}\n{before}", 1)
        (copy / file).write_text(
            text.replace("\nfrom vitrail", f"\nfrom vitrail.{needs}\nfrom vitrail", 1) if needs else text
        )

    job = digits_job(digits, tmp_path / "out", model="linear", steps=60, optimizer={"name": "lion", "lr": 3e-3})
    job["stages"]["pre"]["augment"]["invert"] = 0.05
    job["stages"]["norms"] = {"kind": "norms", "from": "pre", "eval": ["test"]}
    script = (
        f"import sys; sys.path.insert(1, {str(ROOT)!r}); from tests.jobs.executor import LocalRun; LocalRun()({job})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    pre, norms = (
        stage["metrics"] for stage in json.loads((tmp_path / "out/summary.json").read_text())["stages"].values()
    )
    assert pre["test/top3"] > pre["test/top1"] > 0.4 and norms["test/norm"] > 0
