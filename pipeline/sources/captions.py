"""A sample's captions, from the bytes of its `.txt` or `.json` member or from a table's cell. Each line is one."""

import re
from collections.abc import Container
from typing import NamedTuple

from vitrail.errors import UserError
from vitrail.pipeline.sources.labels import is_null, json_field

TEXT, JSON = "txt", "json"
CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "title")  # the first choice first
MAX_CAPTION_BYTES = 1 << 20  # of a member; no tokenizer reads more than a few lines


class CaptionField(NamedTuple):
    """Where a sample's captions are: the member with this extension, and a field within it if that is JSON."""

    member: str
    path: str | None = None

    def __str__(self) -> str:
        return self.member if self.path is None else f"{self.member}:{self.path}"

    def parse(self, data: bytes) -> tuple[str, ...]:
        """Return the captions in a member's bytes, or raise ValueError with the reason why there is none."""
        if len(data) > MAX_CAPTION_BYTES:
            raise ValueError(f"its caption is past the limit of {MAX_CAPTION_BYTES >> 20} MiB")
        try:
            value = json_field(data, self.path) if self.path and data else data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("its caption is not UTF-8 text") from None
        except ValueError:
            raise ValueError(f"its .{self.member} has no field {self.path!r}") from None
        if isinstance(value, str) and "\0" in value:  # UTF-16 without its mark
            raise ValueError("its caption is not UTF-8 text")
        if not (captions := captions_in(value)):
            raise ValueError("its caption is empty")
        return captions

    def captions_or_none(self, data: bytes) -> tuple[str, ...]:
        """Return the captions in a member's bytes, which are none where `parse` would raise."""
        try:
            return self.parse(data)
        except ValueError:
            return ()


def caption_fields(setting: str | None) -> tuple[CaptionField, ...]:
    """Return the members to look in for the dataset key `caption`, the first choice first.

    A bare name may be a member, or a column of img2dataset's table, which it repeats as a field of the `.json`.
    """
    if setting in (None, TEXT):
        return (CaptionField(TEXT),)
    assert setting is not None
    member, colon, path = setting.partition(":")
    member = member.lower().lstrip(".")
    if not member or (colon and not path) or member.endswith(JSON) != bool(colon):
        raise UserError(f"`caption` is txt, json:<field> or a column's name, not {setting!r}.")
    return (CaptionField(member, path),) if colon else (CaptionField(member), CaptionField(JSON, setting))


def choose_field(setting: str | None, members: Container[str]) -> CaptionField | None:
    """Return the first of the setting's fields that these members have."""
    return next((field for field in caption_fields(setting) if field.member in members), None)


def caption_columns(setting: str | None) -> tuple[str, ...]:
    """Return the names under which a table may hold the captions."""
    return (setting.removeprefix(f"{JSON}:"),) if setting else CAPTION_COLUMNS


def captions_in(value: object) -> tuple[str, ...]:
    """Return the lines of a text, or of a list of texts, that are not blank. Any run of spaces becomes one."""
    if isinstance(value, list):
        return tuple(caption for item in value for caption in captions_in(item))
    if is_null(value) or isinstance(value, dict | bytes):
        return ()
    text = str(value).encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    return tuple(filter(None, (" ".join(line.replace("\0", " ").split()) for line in re.split(r"[\r\n]", text))))
