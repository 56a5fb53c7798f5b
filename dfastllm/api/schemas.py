"""Reading a JSON schema as its writer meant it.

A validator skips what it does not know, and lets any value pass a keyword of another type. Here
either would leave an answer unconstrained, so such a schema is rewritten or refused.
"""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

_KEYWORDS_OF = {
    "object": "properties required patternProperties minProperties maxProperties",
    "array": "items prefixItems additionalItems minItems maxItems",
    "string": "minLength maxLength pattern",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_TYPE_OF = {keyword: kind for kind, names in _KEYWORDS_OF.items() for keyword in names.split()}
_UNIONS = ("anyOf", "oneOf", "allOf")
_SETS_TYPE = {"type", "enum", "const", "$ref"}
_ENFORCED = {*_TYPE_OF, *_UNIONS, *_SETS_TYPE, "additionalProperties", "format"}
_DEFINITIONS = ("$defs", "definitions", "components")
_KEPT = {*_ENFORCED, *_DEFINITIONS, "$id", "$anchor"}
_NOTES = {
    *("id", "$comment", "title", "description", "default", "example", "examples", "deprecated"),
    *("readOnly", "writeOnly", "externalDocs", "xml", "discriminator", "enumNames", "strict"),
}
# Constraints that hold a text, as a note of the writer's own does.
_NOT_NOTES = "regex matches startsWith endsWith contentEncoding contentMediaType $dynamicRef"
_LOOKALIKES = [keyword.lower() for keyword in (*_ENFORCED, *_NOT_NOTES.split(), "nullable")]
_TYPE_NAME = re.compile(r"(?i)str(ing)?|int(eger)?|number|float|bool(ean)?|array|list|object")
_SIZED_INTEGER = re.compile(r"(u?)int(8|16|32)")
_WRAPPED = ("response_format", "format", "json_schema", "function", "schema")
_ARGUMENTS = ("parameters", "input_schema", "inputSchema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")
_MOST_REFERENCES = 16

Schema = dict[str, Any]

_COMPILED_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri"
_HEX = "[0-9a-fA-F]"
# Pydantic's formats, in keywords that the compiler has. Any other format constrains nothing.
_FORMATS: dict[str, Schema] = {
    **{
        f"uuid{n}": {
            "pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        }
        for n in range(1, 9)
    },
    **{
        name: {"pattern": f"^({sign}{{4}})*({sign}{{2}}==|{sign}{{3}}=)?$"}
        for name, sign in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}


def plain_schema(schema: Schema) -> Schema:
    """Return a schema without its wrappers, in only such keywords as are enforced.

    Raises:
        ValueError: With the reason, if some of it would be ignored.
    """
    schema = _unwrapped(schema)
    plain: Schema = _plain(schema, schema, "#")
    if schema and not plain.keys() & _ENFORCED:
        raise ValueError('it constrains nothing: give it a "type", or write {} for any JSON')
    return plain


def arguments_schema(parameters: Schema | None) -> Schema:
    """A function takes only the arguments that it declares, unless its schema allows others."""
    schema = {**(parameters or {"properties": {}}), "type": "object"}
    if "properties" in schema and not schema.keys() & {"$ref", *_UNIONS}:
        required, declared = schema.get("required"), schema["properties"]
        is_plain = isinstance(required, list) and isinstance(declared, dict)
        if not is_plain or all(str(name) in declared for name in required or ()):
            schema.setdefault("additionalProperties", False)
    return schema


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Follow references and unions, as pydantic writes them. A schema may refer to itself."""
    found, left, budget = [], [schema], _MOST_REFERENCES + len(_members(schema))
    while left:
        each = left.pop(0)
        each = each if isinstance(each, Mapping) else {}
        members = _members(each)
        if isinstance(reference := each.get("$ref"), str) and (budget := budget - 1) >= 0:
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            members.append(target)
        left += members
        if not members or "properties" in each:
            found.append(each)
    return found


def _members(schema: Any) -> list[Any]:
    unions = (schema.get(name) for name in _UNIONS) if isinstance(schema, Mapping) else ()
    return [member for union in unions if isinstance(union, list) for member in union]


def _unwrapped(schema: Schema) -> Schema:
    """Take the schema out of a `response_format` or a tool, as the chat APIs write them."""
    own = {key: value for key, value in schema.items() if value is not None}
    if own.pop("type", None) not in _WRAPPER_TYPES:
        return schema
    labels = [key for key in ("name", "description") if isinstance(own.get(key), str)]
    rest = [key for key in own if key not in (*labels, "strict")]
    if not rest and schema.get("type") == "json_object":
        return {"type": "object"}
    if len(rest) == 1 and isinstance(inner := own[rest[0]], dict):
        if rest[0] in _WRAPPED:
            return _unwrapped(inner)
        if rest[0] in _ARGUMENTS and "name" in labels:
            return arguments_schema(inner)
    return schema


def _plain(given: Any, root: Schema, path: str, *, is_typed: bool = False) -> Any:
    """`is_typed` says that a schema around this one gives the type of the same value."""
    if not isinstance(given, dict):
        return given  # true or false; the compiler refuses the rest
    schema = dict(given)
    is_nullable = any([schema.pop(keyword, None) for keyword in ("nullable", "x-nullable")])  # noqa: C419
    _respell(schema)
    _check_keywords(schema, path)
    _settle_type(schema, path, is_typed=is_typed or any(map(_has_type, _members(schema))))
    _settle_union(schema, root, path)
    for keyword, value in schema.items():
        place = f"{path}/{keyword}"
        if keyword in _UNIONS and isinstance(value, list):
            typed = is_typed or _has_type(schema if keyword == "allOf" else schema | {keyword: []})
            schema[keyword] = [
                _plain(each, root, f"{place}/{n}", is_typed=typed) for n, each in enumerate(value)
            ]
        elif keyword in ("items", "prefixItems") and isinstance(value, list):
            schema[keyword] = [_plain(each, root, f"{place}/{n}") for n, each in enumerate(value)]
        elif keyword in ("items", "additionalItems", "additionalProperties"):
            schema[keyword] = _plain(value, root, place)
        elif keyword == "components" and isinstance(value, dict):
            schema[keyword] = {"schemas": _each(value.get("schemas"), root, f"{place}/schemas")}
        elif keyword in ("properties", "patternProperties", *_DEFINITIONS):
            schema[keyword] = _each(value, root, place)
    if (name := str(schema.get("format"))) not in _COMPILED_FORMATS.split():
        schema.pop("format", None)
        if name in _FORMATS and isinstance(members := schema.get("allOf", []), list):
            schema["allOf"] = [*members, _FORMATS[name]]
    # The compiler cannot follow a circular reference that has a note beside it.
    schema = {keyword: value for keyword, value in schema.items() if keyword in _KEPT}
    return _with_null(schema) if is_nullable or _names_null(schema) else schema


def _each(named: Any, root: Schema, path: str) -> Any:
    if not isinstance(named, dict):
        return named
    return {name: _plain(each, root, f"{path}/{name}") for name, each in named.items()}


def _respell(schema: Schema) -> None:
    """Turn the spellings of OpenAPI, Gemini and the older drafts into today's."""
    schema.pop("$schema", None)  # an older draft would switch the newer keywords off
    if str(schema.get("$id")).startswith("#/"):  # only a label, which today's draft refuses
        del schema["$id"]
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = kind.lower()
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(schema.get("required"), bool):  # it is for the object around this one
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        if isinstance(order := schema.pop("propertyOrdering", None), list):
            names = [name for name in map(str, order) if name in properties]
            schema["properties"] = dict.fromkeys(names) | properties
        flagged = [
            n for n, p in properties.items() if isinstance(p, dict) and p.get("required") is True
        ]
        if flagged and isinstance(required := schema.get("required", []), list):
            schema["required"] = [*required, *(name for name in flagged if name not in required)]
    if sized := _SIZED_INTEGER.fullmatch(str(schema.get("format"))):
        lowest = 0 if sized[1] else -(2 ** (int(sized[2]) - 1))
        if "integer" in _listed(schema.get("type")):
            highest = lowest + 2 ** int(sized[2]) - 1
            for bound, limit, tighter in (("minimum", lowest, max), ("maximum", highest, min)):
                if isinstance(given := schema.get(bound, limit), int | float):
                    schema[bound] = tighter(given, limit)


def _check_keywords(schema: Schema, path: str) -> None:
    for keyword, value in schema.items():
        if keyword in _KEPT or keyword in _NOTES:
            continue
        may_be_note = (
            isinstance(value, str)
            and not _TYPE_NAME.fullmatch(value)
            and not get_close_matches(keyword.lower(), _LOOKALIKES, cutoff=0.75)
        )
        if keyword.startswith("x-") or (may_be_note and schema.keys() & _ENFORCED):
            continue
        near = get_close_matches(keyword, _ENFORCED, n=1, cutoff=0.8)
        cure = (
            f"did you mean {near[0]!r}?"
            if near
            else ('a field belongs under "properties", and a note may be named "x-..."')
        )
        raise ValueError(f"{keyword!r} at {path} is not a supported keyword: {cure}")


def _has_type(schema: Any) -> bool:
    has_own = isinstance(schema, dict) and bool(schema.keys() & _SETS_TYPE)
    return has_own or any(map(_has_type, _members(schema)))


def _settle_type(schema: Schema, path: str, *, is_typed: bool) -> None:
    """Give a schema the type that its keywords are for, or check them against its own."""
    needs = {k: _TYPE_OF[k] for k, v in schema.items() if k in _TYPE_OF and v not in ([], {})}
    if "type" in schema:
        kinds = ["number" if kind == "integer" else kind for kind in _listed(schema["type"])]
        for keyword, kind in needs.items():
            if kind not in kinds:
                raise ValueError(
                    f"{keyword!r} at {path} applies only to the type {kind}, not to "
                    f"{schema['type']}: change either, or leave it out"
                )
    elif not (is_typed or schema.keys() & _SETS_TYPE):
        hints = {"additionalProperties": "object", "properties": "object", "format": "string"}
        if meant := {*needs.values()} or {hints[each] for each in schema.keys() & hints}:
            schema["type"] = sorted(meant)


def _settle_union(schema: Schema, root: Schema, path: str) -> None:
    if "properties" in schema or not schema.keys() & {"$ref", *_UNIONS}:
        return
    objects = [each for each in alternatives(schema, root) if "properties" in each]
    # By the letter, it would forbid the members' own properties.
    if objects and schema.get("additionalProperties") is False:
        if any("additionalProperties" not in each for each in objects):
            raise ValueError(
                f"'additionalProperties' at {path} would forbid every property: move it to where "
                "the properties are"
            )
        del schema["additionalProperties"]
    told_by = schema.get("discriminator")
    tag = str(told_by.get("propertyName") if isinstance(told_by, dict) else told_by)
    tags = [each["properties"].get(tag) for each in objects if isinstance(each["properties"], dict)]
    if tags and all(isinstance(each, dict) and each.keys() & {"const", "enum"} for each in tags):
        if "oneOf" in schema and "anyOf" not in schema:  # the tag keeps its members apart
            schema["anyOf"] = schema.pop("oneOf")
        if any(tag not in _listed(each.get("required")) for each in objects):
            schema["required"] = [*schema.get("required", ()), tag]


def _names_null(schema: Schema) -> bool:
    """Writers often name null in only one of `type` and `enum`."""
    if not schema.keys() >= {"type", "enum"}:
        return False
    return "null" in _listed(schema["type"]) or None in _listed(schema["enum"])


def _with_null(schema: Schema) -> Schema:
    if schema.keys() & {"$ref", "const", *_UNIONS}:
        outer = {key: schema.pop(key) for key in (*_DEFINITIONS, "$id") if key in schema}
        return outer | {"anyOf": [schema, {"type": "null"}]}
    for keyword, null in (("type", "null"), ("enum", None)):  # in place, for references into it
        if keyword in schema and null not in _listed(schema[keyword]):
            schema[keyword] = [*_listed(schema[keyword]), null]
    return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
