"""Interpreters that really lack packages: new environments that hold links to only some of this one's."""

import importlib.metadata
import os
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def installed():
    return {canonicalize_name(each.name): each for each in reversed(list(importlib.metadata.distributions()))}


def python_without(folder, *packages):
    """Return an interpreter with all that is installed here but these distributions."""
    left_out = set(map(canonicalize_name, packages))
    return _python_with(folder, [each for name, each in installed().items() if name not in left_out])


def python_with_only(folder, *packages, but=()):
    """Return an interpreter with what `pip install` would bring for these distributions, but for those named."""
    everything, chosen, waiting = installed(), {}, [Requirement(name) for name in packages]
    for wanted in waiting:
        name = canonicalize_name(wanted.name)
        if name in everything and name not in but and (name, frozenset(wanted.extras)) not in chosen:
            chosen[name, frozenset(wanted.extras)] = everything[name]
            for needed in map(Requirement, everything[name].requires or ()):
                if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *wanted.extras)):
                    waiting.append(needed)
    return _python_with(folder, chosen.values())


def _python_with(folder, distributions):
    venv.create(folder, symlinks=os.name == "posix")
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for each in distributions:
        for entry in {file.parts[0] for file in each.files or ()} - {"..", "__pycache__"}:
            is_ours = "vitrail" in entry
            if not is_ours and not (packages / entry).is_symlink():
                (packages / entry).symlink_to(each.locate_file(entry))
    (packages / "checkout.pth").write_text(str(ROOT))
    return Path(folder, "bin", Path(sys.executable).name)
