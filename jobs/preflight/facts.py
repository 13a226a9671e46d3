"""The facts about its software and GPUs that a node can report in a moment.

This module is sent to the nodes whole and uses only the standard library, so that one with a broken install answers.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import TypedDict

ANSWER_SECONDS = 15  # for a program that is asked


class Facts(TypedDict):
    """A node's package versions, GPU driver and cards, compiler and shared memory."""

    packages: dict[str, str]  # versions, by normalised name
    torch_cuda: str | None  # the CUDA that torch was built for, such as 13.0
    driver_cuda: int | None  # the newest that the driver runs, such as 13000. None: libcuda does not load
    driver: str | None  # the kernel module's version
    compiler_lacks: list[str]
    cards: list[tuple[str, tuple[int, int]]]  # each GPU's name and compute capability, whether or not Ray has it
    torch_architectures: list[str]  # those that torch has kernels for, such as sm_90. Empty if not known
    shared_memory: int | None  # bytes


def facts() -> Facts:
    """Return this node's facts."""
    torch, cards = _folder_of("torch"), _cards()
    # Every CUDA build has kernels for Ampere, Ada and Hopper, and importing torch to ask takes seconds.
    is_in_doubt = any(major not in (8, 9) for _, (major, _) in cards)
    return {
        "packages": _packages() | {"python": platform.python_version()} | _own_code(),
        "torch_cuda": _search(torch / "version.py", r"(?m)^cuda\b.*= *['\"]([\d.]+)") if torch else None,
        "driver_cuda": _driver_cuda(),
        "driver": _search(Path("/proc/driver/nvidia/version"), r"NVRM.*?\s(\d{3,}\.[\d.]+)"),
        "compiler_lacks": compiler_lacks(),
        "cards": cards,
        "torch_architectures": torch_architectures() if is_in_doubt else [],
        "shared_memory": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
    }


def compiler_lacks() -> list[str]:
    """Return what this node lacks of the tools that Triton builds its launchers with."""
    lacks = []
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        lacks.append("a C compiler")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacks.append("Python's headers")
    return lacks


def torch_architectures() -> list[str]:
    """Return the GPU architectures that torch has kernels for. `get_arch_list` would want a visible card."""
    return _output_of(sys.executable, "-c", "import torch; print(torch._C._cuda_getArchFlags())").split()


def _cards() -> list[tuple[str, tuple[int, int]]]:
    listing = _output_of("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"(?m)^(.+), *(\d+)\.(\d+)\s*$", listing)
    return [(name, (int(major), int(minor))) for name, major, minor in rows]


def _output_of(*command: str) -> str:
    """Return what a command prints, or nothing if it is missing, fails or hangs. A worker checks its card again."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _packages() -> dict[str, str]:
    versions: dict[str, str] = {}
    for (
        distribution
    ) in importlib.metadata.distributions():  # in the order of sys.path, so the one that is imported is first
        text = (
            distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        )  # `metadata` parses it all, and is slow
        name, version = (re.search(rf"(?m)^{key}: *(\S+)", text) for key in ("Name", "Version"))
        if name and version:
            versions.setdefault(re.sub(r"[-_.]+", "-", name[1]).lower(), version[1])
    versions.pop("vitrail", None)
    return versions


def _own_code() -> dict[str, str]:
    """Return a digest of Vitrail's source as its version: checkouts may state the same, and `submit` brings its own."""
    if not (package := _folder_of("vitrail")):
        return {}
    digest = hashlib.sha256()
    for part in ("cluster", "jobs", "model", "pipeline"):
        for file in sorted((package / part).rglob("[!.]*.py")):
            digest.update(file.read_bytes())
    return {"vitrail": f"with source {digest.hexdigest()[:8]}"}


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _search(file: Path, pattern: str) -> str | None:
    try:
        match = re.search(pattern, file.read_text())
    except OSError:
        return None
    return match[1] if match else None


def _driver_cuda() -> int | None:
    """Return the newest CUDA that libcuda runs. A compatibility package may run a newer one than the kernel module."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))  # it opens no context
    except (OSError, AttributeError):
        return None
    return None if failed else version.value
