"""Writes the starter job as YAML. Text from the user's files is quoted, or made printable in a comment."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from vitrail.errors import UserError, counted
from vitrail.jobs.stages import defaults
from vitrail.jobs.starter.adaptation import adaptation
from vitrail.jobs.starter.recipe import LocalMachine, recipe
from vitrail.jobs.starter.splits import Splits
from vitrail.model.families.architecture import Architecture
from vitrail.pipeline.pack.packing import folder_of
from vitrail.pipeline.pack.survey import Survey
from vitrail.pipeline.sampling.groups import CONTENT, SUBFOLDER
from vitrail.pipeline.sampling.slices import KEY

FEWEST_IMAGES = 20
_UNBALANCED = 2  # the largest class over the smallest
_EVALUATIONS = 5  # while training, for the curve
_SLICE_NOTES = {
    CONTENT: "Copies of an image stay on one side, and each class is on both.",
    SUBFOLDER: "Each subfolder stays on one side. If its images are unrelated, use `slice_by: content`.",
    KEY: "An image's name decides its side.",
}


def job_text(
    name: str,
    source: Mapping[str, Any],
    survey: Survey,
    splits: Splits,
    side: int | None,
    weights: str,
    network: Architecture,
    machine: LocalMachine,
) -> str:
    """Return the job file. `source` has the dataset keys that say how the images are read."""
    train_split = survey.splits[splits.train]
    counts = [count for count in train_split.class_counts if count]
    targets = source.get("target")
    if not (counts or targets):
        return _unlabelled_job_text(name, source, survey, splits, side, weights, network, machine)
    _check(train_split.samples, len(counts), train_split.multi_label)
    datasets, samples = _datasets(source, survey, splits)
    chosen = recipe(network, len(targets) if targets else survey.classes, samples, side, machine)
    optimizer = {key: getattr(chosen.optimization, key) for key in ("name", "lr", "weight_decay", "layer_decay")}
    augment = {"crop_area": defaults.TRAINED_CROP_AREA, "flip": True}
    augment_note = "no flip if a mirrored image means something else"
    if targets:
        augment, augment_note = {"crop": "none", "flip": False}, "a crop or a mirror may change a count or an angle"
    held_out = "[val]" if splits.test is None else "[val, test]"
    clean = [
        ("kind: curate", "leaves out training images that are near-copies of held-out ones"),
        (f"from: {_yaml(weights)}", ""),
        ("data: train", ""),
        (f"against: {held_out}", ""),
        ("duplicates: false", "true also leaves out copies within the training images"),
        (f"resolution: {_yaml(chosen.resolution)}", ""),
    ]
    stage = [
        ("kind: finetune", ""),
        (f"from: {_yaml(weights)}", "" if machine.gpus else "any timm or transformers backbone; larger is better"),
        ("train: clean", ""),
        (
            f"eval: {held_out}",
            "held-out images choose nothing, so their score is fair",
        ),
        (f"eval_every: {math.ceil(chosen.epochs * samples / chosen.batch_size / _EVALUATIONS)}", "in steps"),
        (f"resolution: {_yaml(chosen.resolution)}", "more pixels usually score higher, and take longer"),
        (f"epochs: {chosen.epochs}", ""),
        (f"batch_size: {chosen.batch_size}", "of all workers together"),
        (f"optimizer: {_yaml(optimizer)}", ""),
        (f"augment: {_yaml(augment)}", augment_note),
    ]
    subject = f"of {counted(survey.classes, 'class')}"
    if targets:
        stage.insert(2, ("objective: regress", "predicts each dataset's `target`, in its own units"))
        subject = f"to predict {_yaml(targets)}"
    elif train_split.multi_label:
        stage.append(("loss: sigmoid", "an image may have several classes"))
    elif max(counts) >= _UNBALANCED * min(counts):
        stage.append(("class_weights: balanced", f"the classes have from {min(counts):,} to {max(counts):,} images"))
    else:
        stage.append(("label_smoothing: 0.1", ""))
    purpose = f"Fine-tunes on {counted(survey.samples, 'image')} {subject}."
    return _file_text(
        name, [purpose, _sized_for(machine, chosen.minutes)], datasets, {"clean": clean, "finetune": stage}
    )


def _unlabelled_job_text(
    name: str,
    source: Mapping[str, Any],
    survey: Survey,
    splits: Splits,
    side: int | None,
    weights: str,
    network: Architecture,
    machine: LocalMachine,
) -> str:
    """Return a job that adapts the weights to images with no labels. It holds none out, as none can be scored."""
    samples = survey.splits[splits.train].samples
    if samples < FEWEST_IMAGES:
        raise UserError(f"There are {counted(samples, 'image')}, with no labels. It takes {FEWEST_IMAGES} to adapt.")
    chosen = adaptation(network, samples, side, machine)
    datasets = [f"train: {_yaml(_split_keys(source, survey, splits.train) | {'label': 'none'})}"]
    datasets += _unused_splits(survey, [splits.train])
    stage = [
        ("kind: pretrain", ""),
        (f"from: {_yaml(weights)}", "" if machine.gpus else "on a GPU, try hf://facebook/dinov2-small"),
        (f"objective: {_yaml(chosen.objective)}", ""),
        ("train: train", ""),
        (f"resolution: {_yaml(chosen.resolution)}", ""),
        (f"steps: {chosen.steps}", "longer is usually better"),
        (f"batch_size: {chosen.batch_size}", "of all workers together"),
        ("# Only labels can show whether the features improve. With a few, as the datasets `bank` and `val`:", ""),
        ("# probes: {near: {kind: knn, train: bank, eval: [val]}}", ""),
        ("# keep_best: val/knn_top1", ""),
    ]
    purpose = f"Adapts weights by DINO to {counted(samples, 'image')} with no labels."
    header = [purpose, "If they do have labels, see --labels and --layout in `vitrail init --help`."]
    return _file_text(name, [*header, _sized_for(machine, chosen.minutes)], datasets, {"adapt": stage})


def _sized_for(machine: LocalMachine, minutes: int) -> str:
    hardware = counted(machine.gpus, "GPU") if machine.gpus else counted(machine.cores, "CPU core")
    return f"Sized for {hardware}: very roughly {counted(minutes, 'minute')} of training."


def _file_text(name: str, header: list[str], datasets: list[str], stages: dict[str, list[tuple[str, str]]]) -> str:
    """Return a job. `stages` has each line of each stage, with a comment for that line or none."""
    lines = [
        *(f"# {line}" for line in header),
        f"name: {_yaml(name)}",
        "",
        "datasets:",
        *(f"  {line}" for line in datasets),
        "",
        "stages:",
    ]
    for stage, keys in stages.items():
        lines += [f"  {stage}:", *(f"    {line:<44}  # {why}" if why else f"    {line}" for line, why in keys)]
    return "\n".join(lines) + "\n"


def _check(samples: int, classes: int, multi_label: bool) -> None:
    """Refuse a training split that has one class, or too few images."""
    if classes == 1 and not multi_label:
        raise UserError(
            "Every image has the same class, so there is nothing to learn. See --labels and --layout, or give "
            "`--label none` to learn without labels."
        )
    if samples < FEWEST_IMAGES:
        raise UserError(
            f"There are {counted(samples, 'image')} to train on. It takes {FEWEST_IMAGES} to hold some out."
        )


def _datasets(source: Mapping[str, Any], survey: Survey, splits: Splits) -> tuple[list[str], int]:
    """Return the lines under `datasets`, and about how many images train."""

    def line(name: str, split: str, **rest: Any) -> str:
        return f"{name}: {_yaml(_split_keys(source, survey, split) | rest)}"

    samples = survey.splits[splits.train].samples
    if splits.val is not None:
        lines = [line("train", splits.train), line("val", splits.val)]
    else:  # enough for a steady score, and never over a fifth
        val_images = max(500, 20 * survey.classes)
        val_share = min(0.2, max(0.01, val_images / samples))
        cut = round(1 - val_share, 2)
        lines = [f"# {_SLICE_NOTES[splits.slice_by]}"]
        if lone := splits.lone_classes:
            names = [survey.class_names[number] if survey.class_names else str(number) for number in lone[:5]]
            unit = "subfolder" if splits.slice_by == SUBFOLDER else "image"
            lines.append(f"# Not in val, with one {unit} each: {counted(len(lone), 'class')}, such as {_yaml(names)}.")
        lines.append(line("train", splits.train, slice=[0, cut], slice_by=splits.slice_by))
        lines.append(line("val", splits.train, slice=[cut, 1], slice_by=splits.slice_by))
        samples = round(samples * cut)
    if splits.test is not None:
        lines.append(line("test", splits.test))
    return lines + _unused_splits(survey, [splits.train, splits.val, splits.test]), samples


def _split_keys(source: Mapping[str, Any], survey: Survey, split: str) -> dict[str, Any]:
    """Return the dataset keys that read one split of the source."""
    folder = folder_of(split, survey.splits)
    return {**source, "split": folder} if folder else dict(source)


def _unused_splits(survey: Survey, used: list[str | None]) -> list[str]:
    return [
        f"# Not used: the split {_yaml(name or 'other')}, of {counted(split.samples, 'image')}."
        for name, split in survey.splits.items()
        if name not in used
    ]


def _yaml(value: Any) -> str:
    """Return a value as one line of YAML. Text has no quotes only where it can be taken for nothing else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = re.fullmatch(r"(\.{0,2}/|[a-z0-9]+://)?[A-Za-z][\w./-]*", value, re.ASCII)
    if is_plain and value.lower() not in ("yes", "no", "on", "off", "true", "false", "null"):
        return value
    return '"' + "".join(map(_escaped, value)) + '"'


def _escaped(character: str) -> str:
    """Return a character as it is written between YAML's double quotes."""
    if character.isascii():
        return json.dumps(character)[1:-1]
    return character if character.isprintable() else f"\\U{ord(character):08x}"
