import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_check, step
from benchmarks.compare import RESULTS
from vitrail.model.families import describe

WITHOUT_THE_STACK = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pydantic", "hypothesis"]))  # None makes an import fail
import tests.gpu.test_augmentation, tests.gpu.test_training
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_the_gpu_check_runs_on_a_cpu_with_no_ray_mlflow_pydantic_or_real_images(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_STACK, "--quick"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VITRAIL_TEST_DATA": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:]]
    assert [row[4] for row in rows] == ["images/s", "ms", "images/s", "%", "images/s", "images/s"]
    assert "`bf16_residual`" in rows[4][0] and "fsdp, `bf16_gather`" in rows[5][0]
    stored = json.loads((RESULTS / "gpu_check_quick.json").read_text())["rows"]
    for row, figures in zip(rows, stored, strict=True):
        ours, theirs = (float(cell.replace(",", "")) for cell in row[2:4])
        assert (ours, theirs) == pytest.approx((figures["ours"], figures["theirs"]), rel=0.006) and ours > 0
        assert float(row[5]) == pytest.approx(figures["ours"] / figures["theirs"], abs=0.005)
    race, augmentation, loop, wait = stored[:4]
    assert loop["theirs"] == race["ours"] and augmentation["theirs"] == pytest.approx(1000 * 8 / race["ours"])
    assert wait["ours"] <= wait["theirs"] == 100


def test_known_step_times_give_the_right_rates_mfu_and_verdicts(monkeypatch):
    """With a clock that only steps move: ours takes 0.1 s for 256 images and timm's 0.11 s, on an H100's peak."""
    clock = SimpleNamespace(now=0.0)

    def taking(seconds):
        return lambda *_: lambda: setattr(clock, "now", clock.now + seconds)

    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(gpu_check, "our_step", taking(0.1))
    monkeypatch.setattr(gpu_check, "timm_step", taking(0.11))
    monkeypatch.setattr(gpu_check, "peak_flops", lambda _: 989e12)
    case, world = gpu_check.Case(describe("ViT-B/16"), 256, mfu=0.2), SimpleNamespace(device=torch.device("cpu"))
    rate, (peer, mfu) = gpu_check.step_rows(case, world, compiled=True)
    assert rate == pytest.approx(2560) and peer.ratio == pytest.approx(1.1) and peer.met is False
    # Of 17.56 GMACs an image, nearly all the last block's are saved, as the head reads one of its 197 tokens.
    macs = 17.56e9 - (12 * 197 * 768**2 + 2 * 197**2 * 768)
    assert mfu.ratio == pytest.approx(2560 * 6 * macs / 989e12, rel=0.002) and mfu.met
