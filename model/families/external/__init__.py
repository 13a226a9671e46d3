"""Networks that other people's code builds. They have to be built, and run, to be measured."""

import ast
import hashlib
import importlib
import inspect
import re
import sysconfig
from pathlib import Path

from vitrail.model.families.architecture import Architecture, Cost, Family


def source_digests(function: str | None) -> dict[str, str]:
    """Fingerprints of the module of `module:function`, and of the user's others that it uses, less their comments."""
    waiting, digests = [importlib.import_module(function.partition(":")[0])] if function else [], {}
    installed = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    for module in waiting:
        file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
        is_own = package == waiting[0].__name__.partition(".")[0] or not file.startswith(installed)
        if is_own and file.endswith(".py") and package != "vitrail" and module.__name__ not in digests:
            code = ast.unparse(ast.parse(Path(file).read_bytes()))
            digests[module.__name__] = hashlib.sha256(code.encode()).hexdigest()[:16]
            waiting += filter(None, map(inspect.getmodule, list(vars(module).values())))
    return digests


def _check_factory(a: Architecture) -> None:
    form = re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", a.factory or "")
    a.require(form, f"`factory` must look like my_package.nets:build, not {a.factory!r}")
    a.require(not a.args.keys() & {"classes", "resolution"}, "the stage sets `classes` and `resolution`, not `args`")


def _cost(a: Architecture) -> Cost:
    from vitrail.model.families.external.factory import measure

    return measure(a)


FACTORY = Family("Custom", f"{__name__}.factory:Factory", ("factory", "args", "head_bias"), _check_factory, _cost)
