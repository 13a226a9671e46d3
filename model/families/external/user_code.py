"""A user's own functions, named as `module:function`: importing them as they are on disk now, and their digests.

Python keeps a module for the life of a process, and trusts its bytecode while the source's time and size stay the same.
Either would let a job run other code than its digests describe.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import py_compile
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_job_folders: list[str] = []  # what `use_job_folder` has put on `sys.path`
_imported_from: dict[str, dict[str, bytes]] = {}  # for each module, its and its imports' sources when it was imported


def use_job_folder(folder: str, first: bool) -> None:
    """Put this job's folder on `sys.path`, at its start or its end, in place of the last job's."""
    while _job_folders:
        with suppress(ValueError):
            sys.path.remove(_job_folders.pop())
    if first or folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)
        _job_folders.append(folder)


def resolve(function: str) -> Any:
    """Return the object named `module:function`, importing its module again if its code has changed."""
    _import_current(function.partition(":")[0])
    return pkgutil.resolve_name(function)


def source_digests(function: str | None) -> dict[str, str]:
    """Return a digest of the module of `module:function`, and of each other module of the user's that it imports.

    Comments and layout do not count.
    """
    if not function:
        return {}
    root = function.partition(":")[0]
    _import_current(root)
    digests, waiting = {}, [root]
    for name in waiting:
        file = _source_file(name)
        is_counted = file and (_package(name) == _package(root) or not _is_installed(file))
        if file and is_counted and name not in digests:
            digests[name] = hashlib.sha256(ast.unparse(_parse(Path(file).read_bytes())).encode()).hexdigest()[:16]
            waiting += _imports(name, file)
    return digests


def _import_current(root: str) -> None:
    """Import `root`, after dropping each of its modules that has changed or that imports one that has."""
    importlib.invalidate_caches()
    for name in [name for name in _imported_from if _source_file(name) is None]:  # they lay beside another job
        _forget(name)
    for name, sources in _sources_by_module(root).items():
        if name == "__main__" or (name in sys.modules and _is_current(name, sources)):
            continue
        _forget(name)
        _renew_bytecode(next(iter(sources)))
    importlib.import_module(root)
    _imported_from.update(_sources_by_module(root))


def _renew_bytecode(file: str) -> None:
    """Replace a file's bytecode, if it has any, with a kind that every process checks against the source's content."""
    bytecode = importlib.util.cache_from_source(file)
    if not os.path.exists(bytecode):
        return
    try:
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH, quiet=2)
    except OSError:  # forked workers give their drafts one name, and so may collide; or the folder is read-only
        with contextlib.suppress(OSError):
            os.remove(bytecode)


def _is_current(name: str, sources: dict[str, bytes]) -> bool:
    """Return whether the imported module of this name was made from these sources."""
    loaded_file = getattr(sys.modules[name], "__file__", None) or ""
    if os.path.realpath(loaded_file) != os.path.realpath(next(iter(sources))):
        return False
    if name in _imported_from:
        return _imported_from[name] == sources

    import psutil

    # The user's own program has imported it, at some time since it started.
    started = psutil.Process().create_time()
    return all(os.stat(file).st_ctime < started for file in sources)


def _forget(name: str) -> None:
    _imported_from.pop(name, None)
    module = sys.modules.pop(name, None)
    parent, _, last = name.rpartition(".")
    if module and getattr(sys.modules.get(parent), last, None) is module:  # `from parent import last` would find it
        delattr(sys.modules[parent], last)


def _sources_by_module(root: str) -> dict[str, dict[str, bytes]]:
    """For `root` and each of the user's modules that it needs, return {file: text} of it and all that it needs."""
    sources: dict[str, tuple[str, bytes]] = {}
    needs: dict[str, list[str]] = {}
    waiting = [root]
    for name in waiting:
        if name not in sources and (file := _source_file(name)) and not _is_installed(file):
            sources[name] = file, Path(file).read_bytes()
            needs[name] = [name.rpartition(".")[0], *_imports(name, file)]
            waiting += needs[name]

    sources_by_module = {}
    for name in sources:
        reached = [name]
        for module in reached:  # the list grows as it is walked
            reached += {other for other in needs[module] if other in sources}.difference(reached)
        sources_by_module[name] = dict(sources[module] for module in reached)
    return sources_by_module


def _imports(name: str, file: str) -> Iterator[str]:
    """Yield the names that may be modules which this one imports, in any function or branch."""
    is_package = Path(file).name == "__init__.py"
    if not is_package and name in sys.modules:  # these show what `importlib.import_module` was asked for
        used = (inspect.getmodule(value) for value in list(vars(sys.modules[name]).values()))
        yield from (module.__name__ for module in used if module)
    try:
        tree = _parse(Path(file).read_bytes())
    except SyntaxError:  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from (alias.name,) if alias.asname else (_package(alias.name), alias.name)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leads nowhere
                package = name if is_package else name.rpartition(".")[0]
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _source_file(name: str) -> str | None:
    """Return the `.py` file that importing `name` would run, without running any. None for Vitrail's own."""
    package, *parts = name.split(".")
    if package in ("", "vitrail"):
        return None
    if package == "__main__":
        script: str = getattr(sys.modules[package], "__file__", None) or ""
        return script if script.endswith(".py") and not parts else None
    # A library that is in use stays, even if a file beside the job has its name.
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if not (spec and spec.origin and (not spec.has_location or _is_installed(spec.origin))):
        spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    for part in parts:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_installed(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()))


def _package(name: str) -> str:
    return name.partition(".")[0]


@functools.lru_cache(maxsize=256)
def _parse(source: bytes) -> ast.Module:
    return ast.parse(source)
