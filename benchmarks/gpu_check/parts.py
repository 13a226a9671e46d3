"""The parts of the check. Each is a function of the device that yields rows, and raises if the part fails."""

import dataclasses
import json
import os
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.compare import table
from benchmarks.gpu_check import resume, speed
from tests.jobs.local import alone

_COMPILED = "(compiled or each_option or never_waits)"


def tests(selection, device):
    """On a CPU, the same tests' cases for a CPU run in their place."""
    import pytest

    os.chdir(Path(__file__).parents[2])
    on_gpu = device.type == "cuda"
    files = ["tests/gpu/test_training.py", "tests/gpu/test_augmentation.py"]
    options = ["-q", "-p", "no:cacheprovider", "-m", "gpu" if on_gpu else "not gpu", "-k", selection]
    status = pytest.main([*options, *files])
    if status != pytest.ExitCode.OK and (on_gpu or status != pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(1)
    return []


def step(model, device, world=alone):
    case = speed.case_for(model, device)
    with world(device) as joined:
        for compiled in (False, True) if device.type == "cuda" else (False,):
            yield from speed.step_rows(case, joined, compiled)


def loop(device):
    case = speed.case_for("ViT-B/16", device)
    with alone(device) as world:
        rate = speed.our_rate(case, world)
        yield speed.augmentation_row(case, device, rate)
        yield from speed.loop_rows(case, world, rate)


def option(key, device, world=alone):
    case = speed.case_for("ViT-B/16", device)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        yield from speed.option_rows_on(torch.cuda.device_count(), key, case)
        return
    with world(device) as joined:
        yield from speed.option_rows(key, case, joined)


PARTS = {
    "tests": partial(tests, f"not {_COMPILED} and not two_cards"),
    "tests-compiled": partial(tests, f"{_COMPILED} and not two_cards"),
    "tests-two-cards": partial(tests, "two_cards"),
    "resume": partial(resume.rows, False),
    "resume-deterministic": partial(resume.rows, True),
    "base": partial(step, "ViT-B/16"),
    "large": partial(step, "ViT-L/16"),
    "loop": loop,
    **{key: partial(option, key) for key in speed.OPTIONS},
}


def run_part(name, device, file):
    """Run a part in this process, and add each row to its file as it comes."""
    os.setpgid(0, 0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the summary
    content = json.loads(file.read_text())
    for row in PARTS[name](device):
        content["rows"].append(dataclasses.asdict(row))
        draft = file.with_suffix(".part")
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(file)
        print(table([row]).splitlines()[-1], flush=True)
