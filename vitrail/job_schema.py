"""Checks a part of a job file against the dataclass that declares its keys. Only this module uses pydantic."""

import dataclasses
import functools
import re
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import pydantic

from vitrail import job_keys
from vitrail.cluster import storage
from vitrail.errors import UserError, nearest

T = TypeVar("T")

_CONFIG = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=())


def known_keys(section: type) -> list[str]:
    return [key for key, _, _ in job_keys.keys(section)]


def validate(section: type[T], given: Any, where: str) -> T:
    try:
        checked: T = _adapter(section).validate_python(given)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        problems: dict[str, None] = {}
        for found in error.errors():
            key = ".".join(str(part) for part in (where, *found["loc"]) if part not in ("", "[key]"))
            key = re.sub(r"(?<=workers)\.(min|max)$", "", key) if found["type"] != "missing" else key
            key = re.sub(r"(?<=resolution)\.[01]$", "", key)
            message = found["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if found["type"] == "missing":
                message = "is missing"
            elif found["type"] == "model_type":
                message = f"should be a mapping of keys to values, not {_shown(found['input'])}"
            elif found["type"] != "value_error":
                message += f", not {_shown(found['input'])}"
            problems[f"{key}: {message}" if key else message] = None
        raise UserError("\n".join(list(problems)[:10])) from None
    return checked


def accepts(annotation: Any, value: Any) -> bool:
    """Return whether a key with this annotation may have this value."""
    try:
        _adapter(annotation).validate_python(value)
    except (ValueError, TypeError, UserError):
        return False
    return True


def _shown(value: Any) -> str:
    """Secrets go first: a URL that is cut before its `@` no longer shows that it has one."""
    return storage.redact(repr(value))[:60]


@functools.cache
def _adapter(section: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_translated(section))


def _translated(annotation: Any, default: Any = None) -> Any:
    """The type that pydantic checks in place of this one."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        validators = [validator for mark in arguments[1:] for validator in _validators(mark)]
        return Annotated[_translated(arguments[0], default), None, *validators]
    if origin in (tuple, dict, Union, UnionType):
        generic: Any = Union if origin is UnionType else origin
        return generic[tuple(_translated(each) for each in arguments)]
    return _section(annotation, default) if dataclasses.is_dataclass(annotation) else annotation


def _validators(mark: Any) -> list[Any]:
    if isinstance(mark, job_keys.Within):
        return [pydantic.Field(**dataclasses.asdict(mark)), pydantic.BeforeValidator(_number)]
    if isinstance(mark, job_keys.ByKind):
        return [pydantic.PlainValidator(functools.partial(_by_kind, mark.key, mark.sections))]
    if isinstance(mark, job_keys.Before):
        return [pydantic.BeforeValidator(mark.convert)]
    return [pydantic.AfterValidator(mark.check)] if isinstance(mark, job_keys.After) else []


def _by_kind(key: str, sections: dict[str, type], given: Any) -> Any:
    if not isinstance(given, dict):
        raise ValueError(f"should be a mapping of keys to values, not {_shown(given)}")
    if (kind := str(given.get(key, ""))) not in sections:
        raise ValueError(f"{key} {f'cannot be `{kind}`' if kind else 'is missing'}. {nearest(kind, sections)}")
    return _adapter(sections[kind]).validate_python(given)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _section(section: Any, default: Any) -> Any:
    """A mapping that becomes a `section`. The keys that it leaves out are `default`'s, or else the class's."""
    declared: dict[str, Any] = {}
    for key, field, _ in job_keys.keys(section):
        required = field.default is field.default_factory is dataclasses.MISSING
        declared[field.name] = (
            _translated(field.type, field.default),
            pydantic.Field(... if required else None, alias=key),
        )

    def refuse_unknown_keys(given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in known_keys(section):
                raise ValueError(f"unknown key `{key}`. {nearest(str(key), known_keys(section))}")
        return given

    def build(checked: pydantic.BaseModel) -> Any:
        given = {name: getattr(checked, name) for name in checked.model_fields_set}
        return dataclasses.replace(default, **given) if isinstance(default, section) else section(**given)

    model = pydantic.create_model(section.__name__, __config__=_CONFIG, **declared)
    return Annotated[model, pydantic.BeforeValidator(refuse_unknown_keys), pydantic.AfterValidator(build)]
