"""The code that travels with a submitted job: Vitrail's own, and the user's that the job names."""

import ast
import importlib.util
import io
import os
import site
import sys
import sysconfig
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import vitrail
from vitrail.cluster.patching import replaced
from vitrail.errors import UserError

MOST_BYTES = 50 * 2**20  # Ray takes 100 MiB


def own_code() -> dict[str, Path]:
    """Return Vitrail's modules and templates by their place in the upload, following an editable install's links."""
    return dict(_sources(Path(vitrail.__file__).parent, "vitrail", (".py", ".html")))


def named_code(factories: Sequence[str], folder: Path) -> dict[str, Path]:
    """Return the files of the factories' modules, and of those that they import, by their place in the upload.

    Whatever is installed in site-packages is a dependency, and the cluster's to have. Nothing here is run.
    """
    files: dict[str, Path] = {}
    roots = {factory.partition(":")[0].partition(".")[0]: factory for factory in factories}
    waiting = dict(roots)
    seen = {"vitrail", "__main__", ""}
    with replaced(sys, path=[str(folder), *sys.path]):
        while waiting:
            name, factory = waiting.popitem()
            if name in seen:
                continue
            seen.add(name)
            spec = importlib.util.find_spec(name)
            if spec is None:
                if name in roots:
                    raise UserError(
                        f"factory {roots[name]}: there is no module `{name}` in {folder} or on PYTHONPATH, to upload."
                    )
                continue  # an optional import
            places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
            for place in (Path(place) for place in places if not _is_installed(place)):
                sources = dict(_sources(place, name)) if place.is_dir() else {place.name: place}
                files |= sources
                _check_size(files, factory)
                waiting = {imported: factory for file in sources.values() for imported in _imports(file)} | waiting
    return files


def _is_installed(place: str) -> bool:
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(place).resolve().is_relative_to(Path(home).resolve()) for home in homes)


def _sources(package: Path, name: str, endings: tuple[str, ...] = (".py",)) -> Iterator[tuple[str, Path]]:
    visited = set()
    for parent, folders, names in os.walk(package, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            folder
            for folder in folders
            if folder.isidentifier()
            and os.path.realpath(Path(parent, folder)) not in visited
            and not Path(parent, folder, "pyvenv.cfg").exists()
        ]
        for file in (Path(parent, file) for file in names if file.endswith(endings) and not file.startswith(".")):
            if file.is_file():
                yield f"{name}/{file.relative_to(package).as_posix()}", file


def _check_size(files: Mapping[str, Path], factory: str) -> None:
    if (size := sum(file.stat().st_size for file in files.values())) > MOST_BYTES:
        raise UserError(
            f"factory {factory}: its code is {size / 2**20:.0f} MiB, and up to {MOST_BYTES // 2**20} MiB is uploaded. "
            "Install it as a package, here and on the cluster."
        )


def _imports(file: Path) -> Iterator[str]:
    """The top-level names that a file imports, in any branch or function."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # perhaps never imported; if it is, the cluster reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def archive(files: Mapping[str, Path | str]) -> bytes:
    """Return a zip file of paths and texts. Equal content gives equal bytes, so that a cluster stores it once."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for name, source in sorted(files.items()):
            data = source.read_bytes() if isinstance(source, Path) else source.encode()
            packed.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
