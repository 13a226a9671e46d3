"""`vitrail init`."""

import itertools
import os
import re
import shlex
import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vitrail.errors import UserError
from vitrail.jobs.commands import data

if TYPE_CHECKING:
    from vitrail.pipeline.pack.options import PackOptions


def init(
    src: data.PackSource,
    labels: data.LabelFile = None,
    weights: Annotated[
        str | None, typer.Option("--from", help="The weights to start from. Default: some that suit this machine.")
    ] = None,
    job: Annotated[Path, typer.Option(help="The file to write. It is never overwritten.")] = Path("job.yaml"),
    image: data.ImageField = None,
    label: data.LabelField = None,
    target: Annotated[
        list[str] | None, typer.Option(help="A column of numbers to predict, or json:<field>. Once or more.")
    ] = None,
    key: data.KeyColumn = None,
    label_separator: data.LabelSeparator = None,
    layout: data.Layout = None,
) -> None:
    """Write a job that fine-tunes on these images, or adapts weights to them if they have no labels."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.facts import print_survey
    from vitrail.jobs.settings.schema import with_schema
    from vitrail.jobs.starter import recipe
    from vitrail.jobs.starter.job import job_text
    from vitrail.jobs.starter.splits import split_for_targets, survey_and_split
    from vitrail.jobs.starter.targets import amounts_in
    from vitrail.model.weights.store import open_weights
    from vitrail.pipeline.pack.options import READING
    from vitrail.pipeline.pack.survey import NoClasses
    from vitrail.pipeline.sources.account import some
    from vitrail.pipeline.sources.labels import NONE
    from vitrail.pipeline.sources.target_files import table_in

    if os.path.lexists(job):
        raise UserError(f"{job} exists, and is never overwritten. Move it away, or name another file with --job.")
    folder, source = job.absolute().parent, storage.resolve(src)
    options, without = data.reading_options(image, label, labels, key, label_separator, layout), [str(folder / "runs")]
    if target and label:
        raise UserError("Give --target to predict numbers, or --label for classes, and not both.")
    target, amounts = target or [], None
    table = options.labels or table_in(source)
    # A table that lies among class folders may only describe the images.
    may_be_amounts = labels or target or not (layout or _has_class_folders(source))
    if table and may_be_amounts and not label and not any(name.startswith("json:") for name in target):
        amounts = amounts_in(table, target, key)
    if amounts or target:
        target = amounts.columns if amounts else target
        options = replace(options, label=NONE, labels=None, key=None)
    try:
        source_survey, splits = survey_and_split(source, options, without)
    except NoClasses:
        options = replace(options, label=NONE)
        source_survey, splits = survey_and_split(source, options, without)
    if amounts:
        source_survey, splits = split_for_targets(source_survey, amounts.rows_by_split)
    if target:
        source_survey = replace(source_survey, labels_from=f"the numbers in {some(target)}")
    print_survey(source_survey)
    source_survey.account.warn(source)

    def from_the_job(typed: str) -> str:
        """A relative path stays one, so that the job can move with its data."""
        location = storage.resolve(typed)
        is_relative = not (storage.is_remote(location) or typed.startswith(("/", "~")))
        return os.path.relpath(location, folder) if is_relative else location

    machine = recipe.LocalMachine.here()
    weights = weights or (recipe.GPU_WEIGHTS if machine.gpus else recipe.CPU_WEIGHTS)
    opened = open_weights(weights)
    weights = re.sub(r"^[\w-]+$", r"./\g<0>", from_the_job(weights))  # a bare word would name a stage
    keys: dict[str, Any] = {"images": from_the_job(src)}
    keys |= {name: value for name in READING if (value := getattr(options, name))}
    if target:
        del keys["label"]
        keys |= {"target": target} | ({"key": key} if key else {})
    if labels:
        keys["labels"] = from_the_job(labels)
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", source.rpartition("/")[2].partition(".")[0]).strip("-")[:100] or "job"
    side = _typical_side(source, options, without)
    text = job_text(name, keys, source_survey, splits, side, weights, opened.card.architecture, machine)
    if storage.redact(text) != text:
        raise UserError("A location holds a password or a token, which a job file must not. Use the environment.")
    storage.create(str(job.absolute()), with_schema(text, folder).encode())
    if not (source_survey.classes or target):
        typer.echo("\nNo labels were found, so the job adapts weights by DINO. If there are labels, see --labels.")
    typer.echo(f"\nWrote {job}. Read it if you like, then:  vitrail run {shlex.quote(str(job))}")


def _has_class_folders(source: str) -> bool:
    """Return whether the source has several folders at its top that are not splits."""
    from vitrail.cluster import storage
    from vitrail.pipeline.sources.splits import is_split_name

    return sum("." not in name and not is_split_name(name) for name in storage.names(source)) > 1


def _typical_side(source: str, options: "PackOptions", without: list[str]) -> int | None:
    """Return the median short side of a few images, or None if they lie in archives or none can be read."""
    from vitrail.cluster import storage
    from vitrail.pipeline.decoding.decode import BadImage, open_image
    from vitrail.pipeline.pack import inputs, survey
    from vitrail.pipeline.sources.account import Account

    if survey.find(source, options, without).containers:
        return None
    files, sides = list(itertools.islice(inputs.images_in(source, Account()), 10_000)), []
    for file in files[:: max(1, len(files) // 32)]:
        with suppress(BadImage):  # `run` names it
            sides.append(min(open_image(storage.read(file.url)).size))
    return statistics.median_low(sides) if sides else None
