"""`make gpu-check`, as far as a machine with no card can run it."""

import contextlib
import functools
import json
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import step
from benchmarks.gpu_check import parts, speed
from tests import environments, fake_cuda
from vitrail.model.families import describe

ON_A_GPU_MACHINE = "torch", "timm", "transformers", "numpy", "pillow", "pyarrow", "fsspec", "pytest"


@pytest.fixture(scope="module")
def gpu_check(tmp_path_factory):
    python = environments.python_with_only(
        tmp_path_factory.mktemp("bare"), *ON_A_GPU_MACHINE, but=["kernels", "pydantic"]
    )
    absent = [
        "ray",
        "mlflow",
        "pydantic",
        "botocore",
        "s3fs",
        "turbojpeg",
        "cykooz_resizer",
        "webdataset",
        "braceexpand",
        "psutil",
    ]
    found = f"import importlib.util; print([name for name in {absent} if importlib.util.find_spec(name)])"
    assert subprocess.check_output([python, "-c", found], text=True) == "[]\n"

    def run(folder, *arguments):
        command = [python, "-m", "benchmarks.gpu_check", "--quick", "--results", folder, *arguments]
        variables = os.environ | {"VITRAIL_TEST_DATA": str(folder)}
        return subprocess.run(command, cwd=environments.ROOT, env=variables, capture_output=True, text=True)

    return run


def test_every_part_passes_on_a_cpu_with_only_a_gpu_machines_packages(gpu_check, tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 0, done.stderr
    stored = {name: json.loads((tmp_path / f"{name}.json").read_text()) for name in parts.PARTS}
    assert {part["status"] for part in stored.values()} == {"passed"} and " passed" in done.stderr
    assert done.stdout.startswith((tmp_path / "summary.md").read_text())
    for setting in ("with", "without"):
        assert f"{setting} `deterministic`: the weights are equal to the unbroken run's." in done.stdout
    figures = [row for part in stored.values() for row in part["rows"]]
    printed = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    assert len(figures) == 12
    for cells, row in zip(printed, figures, strict=True):
        ours, theirs = (float(cell.replace(",", "")) for cell in cells[2:4])
        assert (ours, theirs) == pytest.approx((row["ours"], row["theirs"]), rel=0.006) and ours > 0
    augmentation, loop, wait = stored["loop"]["rows"]
    assert augmentation["theirs"] == pytest.approx(1000 * 8 / loop["theirs"]) and wait["ours"] <= wait["theirs"] == 100


def test_a_part_that_runs_out_of_time_is_ended_and_the_next_one_is_tried(gpu_check, tmp_path):
    done = gpu_check(tmp_path, "--minutes", "0", "loop", "base")
    assert done.returncode == 1 and "- loop: out of time" in done.stdout and "- base: out of time" in done.stdout


def once_each(steps, count, calls, rounds, device):
    return step.race(steps, count, 1, 1, device)


def rows_on_a_made_up_card(name):
    """Return a part's rows from its CUDA branch, with a network of one block, and one step for each timing."""
    card = SimpleNamespace(total_memory=80 * 2**30)
    stand_ins = {"get_device_properties": card, "get_device_name": "H100", "device_count": 1, "synchronize": None}
    stand_ins |= {"reset_peak_memory_stats": None, "memory_allocated": 0, "max_memory_allocated": 2**30}
    with contextlib.ExitStack() as stack:
        for function, value in stand_ins.items():
            stack.enter_context(mock.patch.object(torch.cuda, function, return_value=value))
        eager = functools.partialmethod(torch.nn.Module.compile, backend="eager")  # Inductor needs a card
        stack.enter_context(mock.patch.object(torch.nn.Module, "compile", eager))
        stack.enter_context(mock.patch.object(step, "initial_tensors", return_value=[]))
        stack.enter_context(mock.patch.multiple(speed, WARM_UP=0, describe=functools.partial(describe, depth=1)))
        stack.enter_context(mock.patch.multiple(speed, Case=functools.partial(speed.Case, calls=1), FEW=256))
        stack.enter_context(mock.patch("timm.models.vision_transformer.calculate_drop_path_rates", return_value=[0]))
        stack.enter_context(mock.patch.object(speed, "race", once_each))
        stack.enter_context(mock.patch("vitrail.model.training.replay.WARM_UP", 1))
        device = torch.device("cuda", 0)
        if name == "augmentation":
            with fake_cuda.world():
                return [speed.augmentation_row(speed.case_for("ViT-B/16", device), device, 1000)]
        return list(parts.PARTS[name](device, world=lambda _: fake_cuda.world()))


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("base", ["images/s", "images/s", "GiB"] * 2),
        ("augmentation", ["ms"]),
        *((key, ["images/s", "GiB"]) for key in speed.OPTIONS),
    ],
)
def test_the_cuda_branch_runs_on_fake_tensors(on_fake_cuda, name, units):
    rows = on_fake_cuda(rows_on_a_made_up_card, name)
    assert [row.unit for row in rows] == units and all(row.ours > 0 for row in rows)


def test_known_step_times_give_the_right_rates_mfu_and_verdicts(monkeypatch):
    """With a clock that only steps move: ours takes 0.1 s for 256 images and timm's 0.11 s, on an H100's peak."""
    clock = SimpleNamespace(now=0.0)

    def taking(seconds):
        return lambda *_: lambda: setattr(clock, "now", clock.now + seconds)

    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(speed, "our_step", taking(0.1))
    monkeypatch.setattr(speed, "timm_step", taking(0.11))
    monkeypatch.setattr(speed, "peak_flops", lambda _: 989e12)
    case, world = speed.Case(describe("ViT-B/16"), 256, mfu=0.2), SimpleNamespace(device=torch.device("cpu"))
    peer, mfu = speed.step_rows(case, world, compiled=True)
    assert peer.ours == pytest.approx(2560) and peer.ratio == pytest.approx(1.1) and peer.met is False
    # Of 17.56 GMACs an image, nearly all the last block's are saved, as the head reads one of its 197 tokens.
    macs = 17.56e9 - (12 * 197 * 768**2 + 2 * 197**2 * 768)
    assert mfu.ratio == pytest.approx(2560 * 6 * macs / 989e12, rel=0.002) and mfu.met
