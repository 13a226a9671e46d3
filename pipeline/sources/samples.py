"""Grouping a shard's members into samples by the WebDataset rule, and picking each one's image and label."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from vitrail.pipeline.sources import kinds
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.captions import JSON, TEXT, caption_fields, choose_field
from vitrail.pipeline.sources.kinds import IMAGE_FIELDS
from vitrail.pipeline.sources.labels import Label, LabelField, LabelSetting, is_none, label_fields
from vitrail.pipeline.sources.tar import BadShard

_MOST_STRAYS = 16  # with more, and no sample, a shard is not an empty one: it is being read the wrong way
_NO_SAMPLE = "no part of a sample with an image"


class WrongFields(BadShard):
    """No sample of a shard has the image or the label asked for, so the settings are the likely fault."""


class _Address(NamedTuple):
    offset: int
    length: int
    checksum: int


class Content(NamedTuple):
    """A small member's bytes, and where they lie."""

    offset: int
    data: bytes


class Sample(NamedTuple):
    """One sample of a shard: where its image's bytes lie, their CRC-32, its label and its captions' members."""

    key: str
    field: str  # the image's
    offset: int
    length: int
    checksum: int
    label: Label | None
    texts: Mapping[str, Content]  # those of `Fields.texts` that it has


class Fields(NamedTuple):
    """The members that may be a sample's image, its label and its captions, the first choice first."""

    images: tuple[str, ...]
    labels: tuple[LabelField, ...]  # none when there are no labels, or a side file holds them
    separator: str | None = None
    caption: str | None = None  # the dataset key

    @classmethod
    def of(
        cls,
        image: str | None,
        label: LabelSetting,
        labelled: bool = True,
        separator: str | None = None,
        caption: str | None = None,
    ) -> "Fields":
        """Return the fields for a dataset's keys of these names. Unless `labelled`, no label member is read."""
        images = tuple(name.strip(". ") for name in image.lower().split(";")) if image else IMAGE_FIELDS
        if labelled and not is_none(label):
            return cls(images, label_fields(label), separator, caption)
        return cls(images, (), caption=caption)

    @property
    def texts(self) -> frozenset[str]:
        """The members that may hold captions and other facts."""
        return frozenset((TEXT, JSON, *(field.member for field in caption_fields(self.caption))))

    def identity(self) -> list[object]:
        """Return the values by which these fields enter the name of an index."""
        images = kinds.FIRST_IMAGE_FIELDS if self.images == IMAGE_FIELDS else self.images
        return [images, self.labels, *filter(None, [self.separator])]


def key_and_field(name: str) -> tuple[str, str] | None:
    """Split a member's name at its file name's first dot, into the key and the field in lower case.

    Returns None for a member that is no part of a sample.
    """
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or (name.startswith("__") and name.partition("/")[0].endswith("__")):
        return None
    if start and kinds.in_system_folder(name):
        return None
    return name[:dot], name[dot + 1 :].lower()


_Group = dict[str, _Address | Content | None]  # by field: an image's address, a label's or text's bytes, or neither


def samples_of(
    members: Iterable[tuple[str, int, bytes]],
    fields: Fields,
    seen: Counter[str],
    account: Account | None = None,
    drops_fields: bool = False,
) -> Iterator[Sample]:
    """Yield a shard's samples in the order of their first members. `seen` counts the members by field.

    A sample's other fields are clutter, unless the reader `drops_fields` for good.
    """
    account = account or Account()
    groups = _grouped(members, fields, account)
    seen.update(field for _, group in groups for field in group)
    if fields.images == IMAGE_FIELDS and any("." in field for field in seen):
        plain = not seen.keys().isdisjoint(IMAGE_FIELDS)
        groups = [regrouped for key, group in groups for regrouped in _dotted_keys(key, group, fields, plain)]
        seen.clear()
        seen.update(field for _, group in groups for field in group)
    present = [field for field in fields.images if field in seen]
    if not present and (len(groups) > _MOST_STRAYS or any(field.endswith((*IMAGE_FIELDS, "cls")) for field in seen)):
        dotted = any(kinds.is_image(field) for field in seen)
        raise WrongFields(
            _lacks("image", fields.images[:4], seen)
            + (". If the dots are part of the images' names, use `vitrail pack`" if dotted else "")
            + "".join(sorted({f". {kinds.UNDECODED[field]}" for field in seen if field in kinds.UNDECODED}))
        )
    label_field = _label_field(groups, fields, seen) if present else None
    needed, text_members = 2 if label_field else 1, fields.texts
    for key, group in groups:
        for field in present:
            if isinstance(address := group.get(field), _Address):
                label = _label(key, group, label_field, fields) if label_field else None
                texts = {name: text for name in text_members if isinstance(text := group.get(name), Content)}
                yield Sample(key, field, *address, label, texts)
                account.used += needed
                if len(group) > needed:
                    label_member = label_field.member if label_field else None
                    others = [other for other in group if other not in (field, label_member)]
                    _other_fields(key, others, fields, account, drops_fields)
                break
        else:
            # A label with no image is a loss; `metadata.json` is a stray.
            text = group.get(label_field.member) if label_field else None
            if label_field and isinstance(text, Content) and label_field.can_parse(text.data, fields.separator):
                raise BadShard(f"has a sample, {key!r}, with a label and no image (its fields: {', '.join(group)})")
            for field in group:
                account.pass_over(f"{key}.{field}", _NO_SAMPLE)


def _label_field(groups: list[tuple[str, _Group]], fields: Fields, seen: Counter[str]) -> LabelField | None:
    """Return the member that holds the labels. Captioned samples need none, unless the dataset names one."""
    field = next((field for field in fields.labels if field.member in seen), None)
    caption = choose_field(fields.caption, seen)
    if caption and 2 * seen[caption.member] > len(groups) and fields.labels == label_fields(None):
        if field is None:
            return None
        contents = (group.get(field.member) for _, group in groups)
        parses = (field.can_parse(each.data, fields.separator) for each in contents if isinstance(each, Content))
        if field.member != "cls" and not any(parses):  # a .json or an .npy holds other things too
            return None
    if fields.labels and not field:
        raise WrongFields(
            _lacks("label", fields.labels, seen) + ", name a side file with `labels:`, or give `label: none`"
        )
    return field


def _grouped(members: Iterable[tuple[str, int, bytes]], fields: Fields, account: Account) -> list[tuple[str, _Group]]:
    """Return each key with its members, in the order in which the keys first appear."""
    images, labels = frozenset(fields.images), frozenset(field.member for field in fields.labels)
    wanted = labels | fields.texts
    groups: list[tuple[str, _Group]] = []
    latest: dict[str, _Group] = {}
    previous = None
    for name, offset, data in members:
        if (parts := key_and_field(name)) is None:
            account.pass_over(name, _NO_SAMPLE)
            continue
        key, field = parts
        if "." in field:  # its front may turn out to belong to the key, which keeps its letter case
            front, _, end = name[len(key) + 1 :].rpartition(".")
            kind = field if field in images or field in wanted else end.lower()
            field = field if kind == field else f"{front}.{kind}"
        else:
            kind = field
        group = latest.get(key)
        if group is None or field in group:
            if key == previous:
                raise BadShard(f"has the member {name!r} twice")
            group = latest[key] = {}
            groups.append((key, group))
        if kind in images:
            group[field] = _Address(offset, len(data), zlib.crc32(data))
        elif kind in wanted:
            group[field] = Content(offset, data)
        else:
            group[field] = None
        previous = key
    return groups


def _dotted_keys(key: str, group: _Group, fields: Fields, others_are_plain: bool) -> Iterator[tuple[str, _Group]]:
    """Yield the samples within a group whose names have further dots.

    `a.v2.png` is a sample of its own if it has its own label, or is the only kind of image that `a` has.
    """
    by_front: dict[str, _Group] = {}
    for field, content in group.items():
        front, _, end = field.rpartition(".")
        by_front.setdefault(front, {})[end] = content
    lone = others_are_plain and by_front.get("", {}).keys().isdisjoint(IMAGE_FIELDS)
    own = []
    for front, members in by_front.items():
        has_image = not members.keys().isdisjoint(IMAGE_FIELDS)
        stands_alone = any(label.member in members for label in fields.labels) if fields.labels else lone
        if front and has_image and stands_alone:
            own.append(front)
    rest = {field.lower(): content for field, content in group.items() if field.rpartition(".")[0] not in own}
    if rest:
        yield key, rest
    yield from ((f"{key}.{front}", by_front[front]) for front in own)


def _other_fields(key: str, others: list[str], fields: Fields, account: Account, dropped: bool) -> None:
    for field in others:
        name = f"{key}.{field}"
        if fields.images == IMAGE_FIELDS and (kinds.is_image(name) or kinds.extension(name) in kinds.UNDECODED):
            account.pass_over(name, "a sample has one image. `image:` (--image) picks its field", needed=False)
        elif dropped and field not in fields.texts:
            account.pass_over(name, "only a sample's image, label, .txt and .json are kept", needed=False)
        else:
            account.clutter += 1


def _label(key: str, group: _Group, field: LabelField, fields: Fields) -> Label:
    content = group.get(field.member)
    if not isinstance(content, Content):
        raise BadShard(f"has a sample, {key!r}, with no .{field.member} label (its fields: {', '.join(group)})")
    try:
        return field.parse(content.data, fields.separator)
    except ValueError as error:
        raise BadShard(f"has a sample, {key!r}, whose .{field.member} is no label: {error}") from None


def _lacks(what: str, wanted: Iterable[object], seen: Counter[str]) -> str:
    return (
        f"has no {what} field (looked for {', '.join(map(str, wanted))}). "
        f"Fields seen: {', '.join(field for field, _ in seen.most_common(20))}. "
        f"Pick one with the dataset key `{what}:` (--{what})"
    )
