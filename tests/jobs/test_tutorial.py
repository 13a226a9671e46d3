"""The tutorial's commands, as they stand. Only the weights are smaller than the page's, and the run longer."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job
from vitrail.jobs.commands.main import app

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.ray
def test_the_tutorial_leads_from_a_folder_to_an_onnx_file(digits, tmp_path, monkeypatch, capsys):
    weights = LocalRun()(digits_job(digits, tmp_path / "tiny", steps=200))["stages"]["pre"]["weights"]
    more = {"init": ["--from", weights], "run": ["stages.finetune.optimizer.lr=5e-3"]}
    monkeypatch.chdir(tmp_path)
    said = {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            exec(block, {})
        for _, command, *rest in map(shlex.split, block.splitlines() if language == "sh" else ()):
            said[command] = CliRunner().invoke(app, [command, *rest, *more.get(command, ())], catch_exceptions=False)
            assert said[command].exit_code == 0
    assert list(said) == ["init", "peek", "run", "report", "predict", "export"]
    assert "class_weights: balanced" in Path("job.yaml").read_text() and "balanced top-1" in said["run"].stdout
    assert Path("batch.png").exists() and "eight" in Path("runs/photos/report.html").read_text()
    assert re.search(r"0\.png.*zero", said["predict"].stdout) and capsys.readouterr().out.endswith("zero\n")
