"""A tool's schema with its references and unions worked out, for code that reads only `type`.

Grammars and checks use the schema as it was given.
"""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from dfastllm.api.schemas import Schema

ANY = "any"
_TYPE_OF_VALUE: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_TYPE_OF_KEYWORD = {
    **dict.fromkeys(("properties", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
    **dict.fromkeys(("pattern", "minLength", "maxLength", "format"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number"),
}
_LEFT_OUT = ("title", "definitions", "components", "discriminator")  # and all that start with "$"
# References to references can multiply without end.
_MOST_PARTS, _MOST_DEPTH = 2000, 64


def type_of(value: Any) -> str:
    """Return the type that a schema would give some JSON."""
    return _TYPE_OF_VALUE[type(value)]


def resolved(parameters: Schema) -> Schema:
    """Return a schema in which each part has one `type`, and perhaps `nullable` and `anyOf`.

    A part that would repeat an enclosing one, or make it too large, has only its type and
    `sameAs`, the path of the argument where it was written out.
    """
    return _Resolver(parameters).resolve({"$ref": "#"}, "arguments", ())


def for_display(function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool in the few keywords that Gemma's template shows, with the rest in words."""
    if not (parameters := function.get("parameters")):
        return function
    root = _shown(resolved(parameters) | {"type": "object"})
    description = _joined(function.get("description"), root.pop("description", None))
    return function | {"description": description, "parameters": root}


def _shown(schema: Schema) -> Schema:
    rest = dict(schema)
    kind, description = rest.pop("type"), rest.pop("description", None)
    shown = {"type": kind} | ({"nullable": True} if rest.pop("nullable", None) else {})
    if kind == "string" and "enum" in rest:
        shown["enum"] = rest.pop("enum")
    if kind == "array" and isinstance(rest.get("items"), dict):
        shown["items"] = _shown(rest.pop("items"))
    if kind == "object":
        shown["properties"] = {k: _shown(each) for k, each in rest.pop("properties", {}).items()}
        if required := rest.pop("required", None):
            shown["required"] = required
        if rest.get("additionalProperties") is False:
            del rest["additionalProperties"]
    words = (f"{key}: {json.dumps(each, ensure_ascii=False)}" for key, each in rest.items())
    description = _joined(description, f"({'; '.join(words)})" if rest else None)
    return shown | ({"description": description} if description else {})


def _joined(*texts: Any) -> str:
    return " ".join(str(text) for text in texts if text)


class _Resolver:
    def __init__(self, root: Schema) -> None:
        self._root, self._parts_left = root, _MOST_PARTS
        self._paths: dict[str, str] = {}  # by reference
        self._results: dict[str, Schema] = {}

    def resolve(self, given: Any, path: str, within: tuple[Any, ...]) -> Schema:
        """`within` has an item for each enclosing part: its reference, or None."""
        self._parts_left -= 1
        if not isinstance(given, dict) or len(within) > _MOST_DEPTH:
            return {"type": ANY}
        schema = {k: v for k, v in given.items() if not k.startswith("$") and k not in _LEFT_OUT}
        inner = (*within, None)
        bases = [self.resolve(each, path, inner) for each in _list(schema.pop("allOf", None))]
        if isinstance(reference := given.get("$ref"), str):
            bases.append(self._follow(reference, path, within))
        if members := _list(schema.pop("anyOf", None)) + _list(schema.pop("oneOf", None)):
            bases.append(_union([self.resolve(each, path, inner) for each in members]))
        if "properties" in schema:
            named = schema["properties"] if isinstance(schema["properties"], dict) else {}
            schema["properties"] = {
                name: self.resolve(each, f"{path}.{name}", inner) for name, each in named.items()
            }
        for keyword in ("items", "prefixItems", "additionalProperties"):
            if isinstance(value := schema.get(keyword), dict):
                schema[keyword] = self.resolve(value, f"{path}[]", inner)
            elif isinstance(value, list):
                schema[keyword] = [self.resolve(each, f"{path}[]", inner) for each in value]
        return _merged([*bases, _typed(schema)])

    def _follow(self, reference: str, path: str, within: tuple[Any, ...]) -> Schema:
        target: Any = None
        with suppress(LookupError, TypeError, ValueError):
            target = self._target(reference)
        if reference in within or (self._parts_left < 0 and reference in self._paths):
            known = self._results.get(reference) or _typed(target or {})
            kept = {key: known[key] for key in ("type", "nullable") if key in known}
            return kept | {"sameAs": self._paths[reference]}
        self._paths.setdefault(reference, path)
        self._results[reference] = self.resolve(target, path, (*within, reference))
        return self._results[reference]

    def _target(self, reference: str) -> Schema | None:
        start, *steps = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return target if isinstance(target, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _typed(given: Schema) -> Schema:
    """Give one type to a part, from its values or its keywords if it names none."""
    schema = dict(given)
    named = schema.pop("type", None)
    kinds = [str(each).lower() for each in _list(named) or [named] if each]
    values = [schema.pop("const")] if "const" in schema else _list(schema.pop("enum", None))
    schema["required"] = [name for name in _list(schema.get("required")) if isinstance(name, str)]
    if values:
        options = [{"type": type_of(value), "enum": [value]} for value in values]
        options += [{"type": "null"}] * ("null" in kinds)
    else:
        kinds = kinds or [kind for key, kind in _TYPE_OF_KEYWORD.items() if key in schema][:1]
        options = [{"type": kind} for kind in kinds or [ANY]]
    return schema | _union(options)


def _union(members: list[Schema]) -> Schema:
    """Null becomes `nullable`, and the listed values of one type become one `enum`."""
    options: list[Schema] = []
    values_of: dict[str, list[Any]] = {}
    is_nullable = any(each["type"] == "null" or each.get("nullable") for each in members)
    for member in (each for each in members if each["type"] != "null"):
        if member.keys() != {"type", "enum"}:
            options += member["anyOf"] if member.keys() == {"type", "anyOf"} else [member]
            continue
        if member["type"] not in values_of:
            options.append(member | {"enum": values_of.setdefault(member["type"], [])})
        values_of[member["type"]] += member["enum"]
    if not options:
        return {"type": "null"}
    kinds = {each["type"] for each in options}
    several = {"type": kinds.pop() if len(kinds) == 1 else ANY, "anyOf": options}
    return (several if options[1:] else options[0]) | ({"nullable": True} if is_nullable else {})


def _merged(parts: list[Schema]) -> Schema:
    """Join parts that all apply to a value. The first to know its type gives that."""
    schema = {key: value for part in parts for key, value in part.items()}
    schema["type"] = next((part["type"] for part in parts if part["type"] != ANY), ANY)
    schema["properties"] = {k: v for part in parts for k, v in part.get("properties", {}).items()}
    schema["required"] = [*dict.fromkeys(n for part in parts for n in part.get("required", ()))]
    return {k: v for k, v in schema.items() if v or k not in ("properties", "required")}
