"""The job's text. What comes from the user's files is quoted, or made printable in a comment."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from vitrail.cluster.errors import UserError, counted
from vitrail.jobs.starter.recipe import Machine, recipe
from vitrail.model.families.architecture import Architecture
from vitrail.pipeline.pack.packing import folder_of
from vitrail.pipeline.pack.survey import Survey

FEWEST_IMAGES = 20
_UNBALANCED = 2  # the largest class over the smallest


def job_text(
    name: str,
    source: Mapping[str, Any],
    survey: Survey,
    side: int | None,
    weights: str,
    network: Architecture,
    machine: Machine,
) -> str:
    """`source` has the dataset keys that say how the images are read."""
    split = "train" if "train" in survey.splits else max(survey.splits, key=lambda each: survey.splits[each].samples)
    own = survey.splits[split]
    counts = [count for count in own.class_counts if count]
    _check(own.samples, len(counts), own.multi_label)
    datasets, samples, scored = _datasets(source, survey, split)
    chosen = recipe(network, survey.classes, samples, side, machine)
    where = counted(machine.gpus, "GPU") if machine.gpus else counted(machine.cores, "CPU core")

    stage = [
        ("kind: finetune", ""),
        (f"from: {_yaml(weights)}", "" if machine.gpus else "any timm or transformers backbone; larger is better"),
        ("train: train", ""),
        (f"eval: [{', '.join(scored)}]", ""),
        (f"resolution: {chosen.resolution}", "more pixels usually score higher, and take longer"),
        (f"epochs: {chosen.epochs}", ""),
        (f"batch_size: {chosen.batch_size}", "of all workers together"),
        (f"optimizer: {{name: adamw, lr: {chosen.lr:g}, weight_decay: 0.05, layer_decay: 0.85}}", ""),
        ("augment: {crop_area: [0.6, 1], flip: true}", "no flip if a mirrored image means something else"),
    ]
    if own.multi_label:
        share = min(sum(counts) / own.samples / survey.classes, 0.99)
        stage.append(("loss: sigmoid", "an image may have several classes"))
        stage.append(
            (f"head_bias: {math.log(share / (1 - share)):.1f}", "so each class starts about as likely as it is")
        )
    elif max(counts) >= _UNBALANCED * min(counts):
        stage.append(("class_weights: balanced", f"the classes have from {min(counts):,} to {max(counts):,} images"))
    else:
        stage.append(("label_smoothing: 0.1", ""))
    metric = "map" if own.multi_label else "balanced_top1"
    stage.append((f"keep_best: val/{metric}", "scores it ten times, and keeps the weights that did best"))
    lines = [
        f"# Fine-tunes on {counted(survey.samples, 'image')} of {counted(survey.classes, 'class')}.",
        f"# Sized for {where}: very roughly {counted(chosen.minutes, 'minute')} of training.",
        f"name: {_yaml(name)}",
        "",
        "datasets:",
        *(f"  {line}" for line in datasets),
        "",
        "stages:",
        "  finetune:",
        *(f"    {line:<44}  # {why}" if why else f"    {line}" for line, why in stage),
    ]
    return "\n".join(lines) + "\n"


def _check(samples: int, classes: int, multi_label: bool) -> None:
    if not classes:
        raise UserError(
            "Fine-tuning needs labels. For images with none, `vitrail recipes` has a job that adapts weights."
        )
    if classes == 1 and not multi_label:
        raise UserError("Every image has the same class, so there is nothing to learn. See --labels and --layout.")
    if samples < FEWEST_IMAGES:
        raise UserError(
            f"There are {counted(samples, 'image')} to train on. It takes {FEWEST_IMAGES} to hold some out."
        )


def _datasets(source: Mapping[str, Any], survey: Survey, train: str) -> tuple[list[str], int, list[str]]:
    """Their lines, about how many images train, and the names of those that are scored."""

    def line(name: str, split: str, **rest: Any) -> str:
        folder = folder_of(split, survey.splits)
        return f"{name}: {_yaml({**source, **({'split': folder} if folder else {}), **rest})}"

    samples, others = survey.splits[train].samples, [split for split in survey.splits if split != train]
    if val := next((split for split in others if split.startswith(("val", "dev"))), None):
        lines = [line("train", train), line("val", val)]
    else:  # enough to rank checkpoints by, and never over a fifth
        cut = round(1 - min(0.2, max(0.01, max(500, 20 * survey.classes) / samples)), 2)
        lines = [
            "# An image's name alone decides its side, so adding images moves no other.",
            line("train", train, slice=[0, cut], slice_by="key"),
            line("val", train, slice=[cut, 1], slice_by="key"),
        ]
        samples = round(samples * cut)
    tested = ["test"] if "test" in others else []
    lines += [line(split, split) for split in tested]
    for split in (split for split in others if split not in (val, *tested)):
        lines.append(
            f"# Not used: the split {_yaml(split or 'other')}, of {counted(survey.splits[split].samples, 'image')}."
        )
    return lines, samples, ["val", *tested]


def _yaml(value: Any) -> str:
    """On one line. Text has no quotes only where it can be taken for nothing else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    if not isinstance(value, str):
        return str(value)
    is_plain = re.fullmatch(r"(\.{0,2}/|[a-z0-9]+://)?[A-Za-z][\w./-]*", value, re.ASCII)
    if is_plain and value.lower() not in ("yes", "no", "on", "off", "true", "false", "null"):
        return value
    escaped = (json.dumps(c)[1:-1] if c.isascii() else c if c.isprintable() else f"\\U{ord(c):08x}" for c in value)
    return '"' + "".join(escaped).replace("\x7f", "\\x7f") + '"'
