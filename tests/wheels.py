"""Vitrail as users install it: a wheel, in an environment that cannot see the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("cluster", "jobs", "model", "pipeline")


def copy(scratch):
    """The sources alone, so that no file left by an earlier build can stand in for one that the package lacks."""
    source = scratch / "source"
    for name in (*FOLDERS, "vitrail"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def build(scratch):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", scratch, copy(scratch)]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = scratch.glob("*.whl")
    return wheel


def install(wheel, folder):
    """Returns the `vitrail` command. The dependencies are this environment's, without its editable install."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin/vitrail"
