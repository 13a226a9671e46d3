"""`vitrail recipes` and `vitrail schema`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from vitrail.errors import UserError, nearest

FOLDER = Path(__file__).parents[1] / "recipes"
_MODELINE = re.compile(rb"\A# yaml-language-server: .*\n")


def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to copy out. Default: list them all.")] = None,
    dest: Annotated[Path, typer.Argument(help="The file to write, or a folder to put it in.")] = Path(),
) -> None:
    """List the job files for published experiments, or copy one out to edit and run."""
    texts = {file.stem: file.read_text(encoding="utf-8") for file in sorted(FOLDER.glob("*.yaml"))}
    if name is None:
        width = max(map(len, texts))
        for recipe, text in texts.items():
            typer.echo(f"{recipe:{width}}  {text.splitlines()[0].removeprefix('# ')}")
        typer.echo("\nCopy one out with `vitrail recipes NAME`.", err=True)
        return

    from vitrail.jobs.settings.schema import with_schema

    name = name.removesuffix(".yaml")
    if name not in texts:
        raise UserError(f"There is no recipe `{name}`. {nearest(name, texts)} `vitrail recipes` describes them.")
    file = dest / f"{name}.yaml" if dest.is_dir() or not dest.suffix else dest
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_unedited_copy = file.is_file() and _MODELINE.sub(b"", file.read_bytes()) == texts[name].encode()
        if not is_unedited_copy:
            with file.open("x", encoding="utf-8") as copy:
                copy.write(with_schema(texts[name], file.parent))
    except FileExistsError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another name: it is never overwritten.") from None
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    typer.echo(file)


def schema() -> None:
    """Print the job file's JSON Schema, for an editor."""
    import json

    from vitrail.jobs.settings.schema import job_schema

    typer.echo(json.dumps(job_schema(), indent=1))
