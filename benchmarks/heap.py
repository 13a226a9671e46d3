"""Run Python in a new process, and watch its heap: resident memory that is not a mapped file."""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Watched:
    seconds: float
    heap_mb: float
    output: str


def watched(*arguments: object) -> Watched:
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=output) as process:
            while process.poll() is None:
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
                time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Watched(seconds, peak / 1e6, output.read())
