"""Prints a dataset's counts and facts, for `pack` and `inspect`."""

from typing import Any

from rich.filesize import decimal

from vitrail.errors import counted
from vitrail.jobs.commands.tables import print_row, printable
from vitrail.pipeline.pack.survey import Survey


def print_survey(survey: Survey, most: int | None = 50) -> None:
    """Print a table of image counts, with a row for each class, up to `most`, and a column for each split."""
    multi_label = ", multi-label," if survey.multi_label else ""
    classes = f"{counted(survey.classes, 'class')}{multi_label} from {survey.labels_from}"
    print(printable(f"Found {counted(survey.samples, 'image')}, with {classes if survey.classes else 'no labels'}."))
    if survey.captions:
        print(f"{survey.captions:,} of them have captions.")
    names, splits = survey.class_names or range(survey.classes), survey.splits.values()
    rows = [["", *(name or ("other" if len(splits) > 1 else "images") for name in survey.splits)]]
    listed = [n for n in range(survey.classes) if survey.class_names or any(s.class_counts[n] for s in splits)]
    rows += [[str(names[n]), *(f"{split.class_counts[n]:,}" for split in splits)] for n in listed[:most]]
    hidden = len(listed) - len(listed[:most])
    if hidden:
        rows.append([f"({hidden:,} more: see --dry-run)", *[""] * len(splits)])
    rows += [["(all)", *(f"{split.samples:,}" for split in splits)]]
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (min(40, max(map(len, column))) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print("  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip(), flush=name == "(all)")


def print_facts(facts: dict[str, Any]) -> None:
    """Print the facts that `inspection.describe` gives, one a line, and then any bad samples."""

    def spread(name: str) -> str:
        return "{min:,} to {max:,}, median {median:,}".format(**facts[name])

    counts = facts["class_counts"]
    ranked = sorted((count, number) for number, count in enumerate(counts) if count)
    names = facts["class_names"] or range(len(counts))
    sizes = {name: decimal(size) for name, size in facts["image_bytes"].items()}
    mixing = ""
    if counts:
        mixing = f"{facts['mixing']:.2f} (1 is shuffled, 0 is sorted by class)"
        if facts["class_sorted"]:
            mixing += "; training will read these samples one by one"
    rows = {
        "samples": f"{facts['samples']:,}",
        "left out": f"{facts['left_out']:,} with a negative label" if facts["left_out"] else "",
        "shards": f"{facts['shards']:,}, {decimal(facts['bytes'])} in all; samples in each: {spread('shard_samples')}",
        "classes": (f"{facts['classes']:,}" if counts else "none: the samples have no labels")
        + (", multi-label" if facts["multi_label"] else "")
        + (f", of which {counts.count(0):,} have no sample" if 0 in counts else ""),
        "largest": ", ".join(f"{names[number]} ({count:,})" for count, number in ranked[:-6:-1]),
        "smallest": ", ".join(f"{names[number]} ({count:,})" for count, number in ranked[:-5][:5]),
        "captions": _captions(facts),
        "fields": ", ".join(f"{field} ({count:,})" for field, count in facts["fields"].items()),
        "image size": "{min} to {max}, mean {mean}".format(**sizes),
        "pixels": f"width {spread('width')}; height {spread('height')} (from a sample)" if facts["width"] else "",
        "mixing": mixing,
        "digest": facts["digest"],
        "bad images": f"{len(facts['bad_samples']):,}" if "bad_samples" in facts else "",
    }
    for name, text in rows.items():
        if text:
            print(f"{name:<11} {printable(text)}")
    for bad in facts.get("bad_samples", ()):
        print_row(*bad.values())


def _captions(facts: dict[str, Any]) -> str:
    if not facts["captions"]:
        return ""
    without = facts["samples"] - facts["captions"]
    examples = "; ".join(repr(example[:60]) for example in facts["caption_examples"])
    return f"{facts['captions']:,}{f', and {without:,} empty' if without else ''}, such as {examples}"
