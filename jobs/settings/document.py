"""A job file's text as plain data: YAML as people write it, within limits, and the command line's overrides."""

import itertools
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vitrail.errors import UserError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted after anchors are expanded, as the text is against MAX_BYTES
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"
_TOO_LARGE = f"it expands past the limit of {MAX_VALUES:,} values, {MAX_BYTES // 2**20} MiB or {MAX_DEPTH} levels"

# What a short form stands for, so that `stages.a.model.depth=2` can extend `model: ViT-B/16`.
_SHORT_FORMS = {"model": "name", "objective": "name", "datasets": "shards"}
_RIVALS = {"steps": "epochs", "epochs": "steps"}


class _Loader(yaml.SafeLoader):
    """YAML with 1.2's numbers (`1e-3` is one, `010` is ten, a date is text), text keys and no key twice."""

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if index is not None:  # a key has no index
            self.values += 1
        if self.depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise ValueError(_TOO_DEEP if self.depth > MAX_DEPTH else _TOO_LARGE)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: dict[Hashable, yaml.Node] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key must be text; put quotes around a value that starts with a brace"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.tag.endswith(":merge"):
                continue
            if key.value in seen:
                problem = f"the key `{key.value}` is repeated; it is also on line {seen[key.value].start_mark.line + 1}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            key.tag, seen[key.value] = "tag:yaml.org,2002:str", key
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        # Anchors can make a small file stand for a vast or endless one, so count before building.
        waiting, count, length = [(node, 0)], 0, 0
        while waiting:
            item, depth = waiting.pop()
            if isinstance(item, yaml.CollectionNode):
                count += len(item.value)
                children = itertools.chain(*item.value) if isinstance(item, yaml.MappingNode) else item.value
                waiting += [(child, depth + 1) for child in children]
            else:
                length += len(item.value)
            if count > MAX_VALUES or length > MAX_BYTES or depth > MAX_DEPTH:
                raise ValueError(_TOO_LARGE)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.rpartition(":")[2] in ("binary", "omap", "pairs", "set", "timestamp"):
            self.construct_undefined(node)
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError):  # `!!bool maybe`, or a number of thousands of digits
            problem = f"this is no {node.tag.rpartition(':')[2].lstrip('!')} that can be read"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_DIGITS = r"[0-9]+(_[0-9]+)*"
_Loader.add_implicit_resolver("!integer", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "!real", re.compile(rf"[-+]?({_DIGITS}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"), list("-+.0123456789")
)
_Loader.add_constructor("!integer", lambda _, node: int(node.value))
_Loader.add_constructor("!real", lambda _, node: float(node.value))


def parse(text: str | bytes, origin: str) -> Any:
    """Return YAML text as plain data, or raise a `UserError` that names `origin` and the line."""
    try:
        return unshared(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in (error.problem or "") else ""
        if "flow" in (error.context or ""):
            hint = " Inside {...} or [...], put quotes around a value that has braces, brackets or commas."
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            hint = " The file has no-break spaces, as text from a web page may: replace them with plain ones."
        raise UserError(f"{origin}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{origin} is not UTF-8 text ({error.reason}, at byte {error.position}).") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from None


def unshared(value: Any, depth: int = 0) -> Any:
    """Return a copy in which no two places hold one object, so that changing one use of an anchor leaves the rest."""
    if depth > MAX_DEPTH:  # a mapping from Python has been through no parser
        raise UserError(f"The job cannot be read: {_TOO_DEEP}.")
    if isinstance(value, dict):
        return {key: unshared(item, depth + 1) for key, item in value.items()}
    return [unshared(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def read(path: Path) -> dict[str, Any]:
    """Return a job file's content, not yet checked against the schema."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the job file {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB for a job file.")
    document = parse(text, str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path} is not a job file: it must be YAML with the keys `name`, `datasets` and `stages`.")
    return document


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one mapping by dotted path, such as `optimizer.lr`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def assign(document: dict[str, Any], path: str, value: Any) -> None:
    """Set the key at a dotted path."""
    *parents, last = path.split(".")
    if len(parents) >= MAX_DEPTH:
        raise UserError(f"The key {path[:60]}... cannot be set: {_TOO_DEEP}.")
    for i, key in enumerate(parents):
        child = document.get(key)
        if not isinstance(child, dict):
            long_form = _SHORT_FORMS.get(key) or (_SHORT_FORMS.get(parents[0]) if i == 1 else None)
            child = document[key] = {long_form: child} if long_form and child is not None else {}
        document = child
    if last in _RIVALS and (len(parents) == 0 or (len(parents) == 2 and parents[0] == "stages")):
        document.pop(_RIVALS[last], None)
    document[last] = unshared(value)


def override(document: dict[str, Any], argument: str) -> None:
    """Apply one `full.path=value` from the command line."""
    path, equals, text = argument.partition("=")
    if not equals or not all(path.split(".")):
        raise UserError(f"`{argument}` is not an override. Write a full path and a value: stages.pretrain.steps=5")
    value = parse(text, f"The override of {path}")
    stages = document.get("stages")
    match path.split(".", 2):
        case ["stages", name, key] if isinstance(stages, dict) and isinstance(stages.get(name), dict):
            sweep = stages[name].get("sweep")
            if key.startswith("sweep."):  # a sweep's keys have dots of their own
                stages[name]["sweep"] = {
                    **(sweep if isinstance(sweep, dict) else {}),
                    key.removeprefix("sweep."): value,
                }
                return
            if isinstance(sweep, dict) and key in sweep:  # or the sweep would overrule the override
                sweep[key] = [value]
        case ["stages", name, key] if isinstance(stages, dict) and key != "kind":
            raise UserError(f"{path}: the job has no stage `{name}`. Its stages are {', '.join(stages)}.")
    assign(document, path, value)


def overruling(document: dict[str, Any], argument: str) -> str | None:
    """Return the axis of a sweep that takes the place of what this override set, if any. The job is already checked."""
    path, _, text = argument.partition("=")
    match path.split(".", 2):
        case ["stages", name, key] if name in document["stages"]:
            sweep, value = document["stages"][name].get("sweep") or {}, parse(text, path)
            overridden = [] if sweep.get(key) == [value] else flattened({key: value})
            for axis in sweep:
                for swept, full_key in itertools.product(map(str.strip, axis.split(",")), overridden):
                    if f"{full_key}.".startswith(f"{swept}.") or swept == _RIVALS.get(full_key):
                        return str(axis)
    return None
