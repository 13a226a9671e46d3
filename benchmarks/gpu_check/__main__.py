"""Checks the GPU path in parts: its tests, a kill and resume, the step beside timm's, the real loop and each option.

The options are measured on all of the machine's cards, and the rest on the first. The targets are for an H100.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

from benchmarks.compare import RESULTS, Row, table
from benchmarks.gpu_check.parts import PARTS, run_part
from vitrail.errors import UserError
from vitrail.jobs.worker.devices import check_card

MINUTES = 8.5


def run_in_a_process(name, device, file, minutes):
    """Run one part, and record in its file how it ended. Whatever it has started ends with it."""
    context = multiprocessing.get_context("forkserver")  # torch is imported once, by a process that opens no GPU
    context.set_forkserver_preload([run_part.__module__, "torch._dynamo"])
    file.write_text(json.dumps({"format": 1, "status": "running", "rows": []}))
    process, started = context.Process(target=run_part, args=(name, device, file)), time.monotonic()
    process.start()
    try:
        process.join(60 * minutes)
        status = {None: "out of time", 0: "passed"}.get(process.exitcode, "failed")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    outcome = {"status": status, "seconds": round(time.monotonic() - started)}
    file.write_text(json.dumps(json.loads(file.read_text()) | outcome, indent=1))
    return status == "passed"


def summary(folder, machine):
    """Return Markdown for every part that the folder holds, those of earlier commands too."""
    stored = {name: json.loads(file.read_text()) for name in PARTS if (file := folder / f"{name}.json").exists()}
    rows = [Row(**row) for part in stored.values() for row in part["rows"]]
    verdicts = [f"- {name}: {part['status']} in {part.get('seconds', 0)} s." for name, part in stored.items()]
    for row in (row for row in rows if row.unit == "tensors"):
        verdict = "equal" if row.ours == row.theirs else "NOT equal"
        verdicts.append(f"- {row.work}: the weights are {verdict} to the unbroken run's.")
    return "\n".join([machine, "", table(rows), "", *verdicts, ""])


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="miniatures on the CPU, to show only that the check works")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="by default, under benchmarks/results")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the longest that one part may take")
    asked = parser.parse_args()
    if unknown := [name for name in asked.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if not asked.quick and not torch.cuda.is_available():
        parser.error("this needs a CUDA device. --quick tries the check on the CPU")
    device, card = torch.device("cpu"), "The CPU"
    if not asked.quick:
        device, card = torch.device("cuda", 0), f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        try:
            check_card(device)
        except UserError as error:
            parser.error(str(error))
    folder = (asked.results or RESULTS / ("gpu_check_quick" if asked.quick else "gpu_check")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    passed = []
    for name in asked.parts or PARTS:
        print(f"== {name}", file=sys.stderr, flush=True)
        passed.append(run_in_a_process(name, device, folder / f"{name}.json", asked.minutes))
        (folder / "summary.md").write_text(summary(folder, f"{card}, torch {torch.__version__}"))
    print((folder / "summary.md").read_text() + f"\nThese results are in {folder}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
