"""The captions and `.json` fields that `pack` keeps with an image."""

import json
from collections.abc import Container, Iterable, Mapping

from vitrail.pipeline.pack.inputs import Entry
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.sources.captions import JSON, TEXT, caption_fields, choose_field
from vitrail.pipeline.sources.labels import is_null


def text_members(options: PackOptions) -> tuple[str, ...]:
    """Return the extensions of the files beside an image that are kept with it. A .txt may be its label instead."""
    members = (*(field.member for field in caption_fields(options.caption)), JSON)
    return tuple(member for member in dict.fromkeys(members) if member != options.label or member == options.caption)


def paths_beside(entry: Entry, paths: Container[str], options: PackOptions) -> dict[str, str]:
    """Return, by extension, those of `paths` that hold the entry's captions or fields: `a.txt`, or `a.jpg.txt`."""
    found = {}
    for member in text_members(options):
        for path in (f"{entry.file}.{member}", f"{entry.path}.{member.upper()}", f"{entry.path}.{member}"):
            if path in paths:
                found[member] = path
    return found


def with_members(entry: Entry, members: Mapping[str, bytes], options: PackOptions) -> Entry:
    """Return the entry with the captions and fields of these members, which are given by extension."""
    members = {name: members[name] for name in text_members(options) if name in members}
    if field := choose_field(options.caption, members):
        entry = entry._replace(caption="\n".join(field.captions_or_none(members[field.member])))
    if JSON in members:
        entry = entry._replace(fields=members[JSON].decode("utf-8-sig", "replace"))
    return entry


def with_cells(entry: Entry, captions: Iterable[str], cells: Mapping[str, object]) -> Entry:
    """Return the entry with the captions and the other cells of its row in a table."""
    fields = _object_in(entry.fields) | {name: None if is_null(cell) else cell for name, cell in cells.items()}
    return entry._replace(caption="\n".join(captions), fields=json.dumps(fields, default=str) if fields else None)


def members_of(entry: Entry) -> dict[str, bytes]:
    """Return the members that a shard holds for the entry's captions and fields."""
    texts = {TEXT: entry.caption, JSON: entry.fields}
    return {name: text.encode() for name, text in texts.items() if text is not None}


def with_labels(fields: bytes | None, labels: list[int]) -> bytes:
    """Return a `.json` member with several labels under `label`."""
    return json.dumps(_object_in(fields) | {"label": labels}).encode()


def _object_in(text: str | bytes | None) -> dict[str, object]:
    try:
        content = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
