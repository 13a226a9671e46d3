"""`vitrail recipes`."""

from pathlib import Path
from typing import Annotated

import typer

from vitrail.errors import UserError, nearest

FOLDER = Path(__file__).parents[1] / "recipes"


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

    name = name.removesuffix(".yaml")
    if name not in texts:
        raise UserError(f"There is no recipe `{name}`. {nearest(name, texts)} `vitrail recipes` describes them.")
    file = dest / f"{name}.yaml" if dest.is_dir() or not dest.suffix else dest
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not (file.is_file() and file.read_bytes() == texts[name].encode()):  # else it is a copy that nobody edited
            with file.open("x", encoding="utf-8") as copy:
                copy.write(texts[name])
    except FileExistsError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give another name: it is never overwritten.") from None
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    typer.echo(file)
