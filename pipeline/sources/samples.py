"""Grouping a shard's members into samples by the WebDataset rule, and picking each one's image and label."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vitrail.pipeline.sources.labels import Label, LabelField, label_fields
from vitrail.pipeline.sources.tar import BadShard

IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif", "jfif")
_MOST_STRAYS = 16  # with more, and no sample, a shard is not an empty one: it is being read the wrong way


class WrongFields(BadShard):
    """No sample of a shard has the image or the label asked for, so the settings are the likely fault."""


class Sample(NamedTuple):
    key: str
    field: str  # the image's
    offset: int
    length: int
    checksum: int
    label: Label


class Fields(NamedTuple):
    """The members that may be a sample's image and its label, the first choice first."""

    images: tuple[str, ...]
    labels: tuple[LabelField, ...]  # none when a side file holds the labels

    @classmethod
    def of(cls, image: str | None, label: str | None, labelled: bool = True) -> "Fields":
        images = tuple(name.strip(". ") for name in image.lower().split(";")) if image else IMAGE_FIELDS
        return cls(images, label_fields(label) if labelled else ())


def key_and_field(name: str) -> tuple[str, str] | None:
    """The path up to the file name's first dot, and the rest in lower case. None for what is no part of a sample."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or (name.startswith("__") and name.partition("/")[0].endswith("__")):
        return None
    if start and "__MACOSX/" in name:
        return None
    return name[:dot], name[dot + 1 :].lower()


_Group = dict[str, tuple[int, int, int] | bytes | None]  # by field: an image's address, a label's bytes, or neither


def samples_of(members: Iterable[tuple[str, int, bytes]], fields: Fields, seen: Counter[str]) -> Iterator[Sample]:
    """The samples in the order of their first members. `seen` counts the members by field."""
    images, labels = frozenset(fields.images), frozenset(field.member for field in fields.labels)
    groups: list[tuple[str, _Group]] = []
    latest: dict[str, _Group] = {}
    previous = None
    for name, offset, data in members:
        if (parts := key_and_field(name)) is None:
            continue
        key, field = parts
        group = latest.get(key)
        if group is None or field in group:
            if key == previous:
                raise BadShard(f"has the member {name!r} twice")
            group = latest[key] = {}
            groups.append((key, group))
        group[field] = (offset, len(data), zlib.crc32(data)) if field in images else data if field in labels else None
        previous = key
    seen.update(field for _, group in groups for field in group)
    if not images & seen.keys():
        if len(groups) > _MOST_STRAYS or any(field.endswith((*IMAGE_FIELDS, "cls")) for field in seen):
            raise WrongFields(_lacks("image", fields.images[:4], seen))
        return
    if labels and not labels & seen.keys():
        raise WrongFields(_lacks("label", fields.labels, seen) + ", or name a side file with `labels:`")
    label_field = next((field for field in fields.labels if field.member in seen), None)
    present = [field for field in fields.images if field in seen]
    for key, group in groups:
        for field in present:
            if isinstance(address := group.get(field), tuple):
                yield Sample(key, field, *address, _label(key, group, label_field) if label_field else 0)
                break
        else:
            # A label with no image is a loss; `metadata.json` is a stray.
            if label_field and isinstance(text := group.get(label_field.member), bytes) and label_field.can_parse(text):
                raise BadShard(f"has a sample, {key!r}, with a label and no image (its fields: {', '.join(group)})")


def _label(key: str, group: _Group, field: LabelField) -> Label:
    data = group.get(field.member)
    if not isinstance(data, bytes):
        raise BadShard(f"has a sample, {key!r}, with no .{field.member} label (its fields: {', '.join(group)})")
    try:
        return field.parse(data)
    except ValueError as error:
        raise BadShard(f"has a sample, {key!r}, whose .{field.member} is no label: {error}") from None


def _lacks(what: str, wanted: Iterable[object], seen: Counter[str]) -> str:
    return (
        f"has no {what} field (looked for {', '.join(map(str, wanted))}). "
        f"Fields seen: {', '.join(field for field, _ in seen.most_common(20))}. "
        f"Pick one with the dataset key `{what}:` (--{what})"
    )
