"""What a node can say of itself in a moment.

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
import sysconfig
from pathlib import Path
from typing import TypedDict


class Facts(TypedDict):
    packages: dict[str, str]  # versions, by normalised name
    torch_cuda: str | None  # the CUDA that torch was built for, such as 13.0
    driver_cuda: int | None  # the newest that the driver runs, such as 13000. None: libcuda does not load
    driver: str | None  # the kernel module's version
    compiler_lacks: list[str]
    shared_memory: int | None  # bytes


def facts() -> Facts:
    compiler = any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]))
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    torch = _folder_of("torch")
    return {
        "packages": _packages() | {"python": platform.python_version()} | _own_code(),
        "torch_cuda": _search(torch / "version.py", r"(?m)^cuda\b.*= *['\"]([\d.]+)") if torch else None,
        "driver_cuda": _driver_cuda(),
        "driver": _search(Path("/proc/driver/nvidia/version"), r"NVRM.*?\s(\d{3,}\.[\d.]+)"),
        "compiler_lacks": ["a C compiler"] * (not compiler) + ["Python's headers"] * (not headers),
        "shared_memory": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
    }


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for each in importlib.metadata.distributions():  # in the order of sys.path, so the one that is imported is first
        text = each.read_text("METADATA") or each.read_text("PKG-INFO") or ""  # `metadata` parses it all, and is slow
        name, version = (re.search(rf"(?m)^{key}: *(\S+)", text) for key in ("Name", "Version"))
        if name and version:
            found.setdefault(re.sub(r"[-_.]+", "-", name[1]).lower(), version[1])
    found.pop("vitrail", None)
    return found


def _own_code() -> dict[str, str]:
    """Vitrail goes by its source: two checkouts may state one version, and `submit` brings its own."""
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
        found = re.search(pattern, file.read_text())
    except OSError:
        return None
    return found[1] if found else None


def _driver_cuda() -> int | None:
    """The library is asked, since a compatibility package may run a newer CUDA than its kernel module does."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))  # it opens no context
    except (OSError, AttributeError):
        return None
    return None if failed else version.value
