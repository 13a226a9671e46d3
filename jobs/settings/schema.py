"""The job file's JSON Schema, for editors. It is made from the same declarations that check a job."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from vitrail import job_keys
from vitrail.cluster import storage
from vitrail.job_schema import accepts
from vitrail.jobs.settings.job import JobSettings
from vitrail.jobs.stages import KINDS

Schema = dict[str, Any]

FILE = ".vitrail-schema.json"  # hidden, so that it is no stray file where the job lies among its images
_TITLE = "Vitrail job"
_NUMBER_AS_TEXT = r"^[-+]?[0-9._]+([eE][-+]?[0-9]+)?$"  # YAML 1.1 reads 1e-3 as text
_SCALARS: dict[Any, Schema] = {
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": ["integer", "string"], "pattern": _NUMBER_AS_TEXT},
    float: {"type": ["number", "string"], "pattern": _NUMBER_AS_TEXT},
    str: {"type": ["string", "number"]},
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def job_schema() -> Schema:
    """Return the schema. It checks keys, types and ranges; `vitrail plan` checks how they go together."""
    schema = _section(JobSettings)
    stage = {
        "type": "object",
        "properties": {"kind": {"enum": list(KINDS)}},
        "required": ["kind"],
        "allOf": [
            {"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": _stage(section)}
            for kind, section in KINDS.items()
        ],
    }
    schema["properties"]["stages"] = {"type": "object", "minProperties": 1, "additionalProperties": stage}
    top = {"$schema": "http://json-schema.org/draft-07/schema#", "title": _TITLE}
    return top | schema | {"required": _required(JobSettings), "patternProperties": {"^x-": {}}}


def with_schema(job_text: str, folder: Path) -> str:
    """Put the schema in `folder`, and return a job's text with the line that points editors to it."""
    file = folder / FILE
    with suppress(OSError):  # the job is of use without it
        if not file.exists() or f'"title": "{_TITLE}"'.encode() in file.read_bytes()[:200]:
            storage.write(str(file.absolute()), json.dumps(job_schema(), indent=1).encode())
    return f"# yaml-language-server: $schema=./{FILE}\n{job_text}"


def _stage(section: type) -> Schema:
    schema = _section(section)
    schema["properties"]["sweep"] = {"type": ["object", "null"], "additionalProperties": {"type": "array"}}
    schema["properties"]["select"] = {"type": ["string", "null"]}
    return schema | {"if": {"required": ["sweep"]}, "else": {"required": _required(section)}}  # it may supply them


def _required(section: type) -> list[str]:
    missing = dataclasses.MISSING
    return [key for key, field, _ in job_keys.keys(section) if field.default is field.default_factory is missing]


def _section(section: Any) -> Schema:
    properties = {}
    for key, field, _ in job_keys.keys(section):
        has_plain_default = isinstance(field.default, bool | int | float | str) and field.default != ""
        properties[key] = _of(field.type) | ({"default": field.default} if has_plain_default else {})
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _of(annotation: Any) -> Schema:
    """Return the schema of the values that a key with this annotation takes."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _marked(annotation)
    if origin in (Union, UnionType):
        return {"anyOf": [_of(each) for each in arguments]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of(arguments[1])}
    if origin is tuple:
        length = {} if ... in arguments else {"minItems": len(arguments), "maxItems": len(arguments)}
        return {"type": "array", "items": _of(arguments[0])} | length
    return _section(annotation) if dataclasses.is_dataclass(annotation) else dict(_SCALARS.get(annotation, {}))


def _marked(annotation: Any) -> Schema:
    """Return the schema of an annotation with its ranges, its kinds and its short forms."""
    inner, *marks = get_args(annotation)
    schema, short_forms = _of(inner), []
    for mark in marks:
        if isinstance(mark, job_keys.Within):
            schema |= {_BOUNDS[name]: bound for name, bound in dataclasses.asdict(mark).items() if bound is not None}
        elif isinstance(mark, job_keys.ByKind):
            sections = {kind: _section(section) for kind, section in mark.sections.items()}
            for kind, section in sections.items():
                section["properties"][mark.key] = {"const": kind}
                if "factory" in section["properties"]:  # the user's own code takes any further keys
                    section |= {"additionalProperties": True, "required": ["factory"]}
            schema = {"anyOf": list(sections.values())}
        elif isinstance(mark, job_keys.Before) and mark.short_for:
            sections_in = [
                each for each in schema.get("anyOf", [schema]) if mark.short_for in each.get("properties", ())
            ]
            short_forms += [each["properties"][mark.short_for] for each in sections_in]
    if any(isinstance(mark, job_keys.Before) for mark in marks):
        short_forms += _other_forms(annotation, inner)
    return {"anyOf": [schema, *short_forms]} if short_forms else schema


def _other_forms(annotation: Any, inner: Any) -> list[Schema]:
    """Return the kinds of value that a key's conversions take, and that its plain type does not. They are tried."""
    forms: list[Schema] = []
    words = [word for word in (None, True, False, 0, "off", "none", "auto") if accepts(annotation, word)]
    if words:
        forms.append({"enum": words})
    examples = {"number": (0.5, 8), "string": ("word", "module:Class"), "array": (["word"], [1, 2])}
    for kind, values in examples.items():
        if any(accepts(annotation, value) and not accepts(inner, value) for value in values):
            forms.append({"type": kind})
    return forms
