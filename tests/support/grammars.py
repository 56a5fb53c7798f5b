"""Varied schemas and patterns, all bounded so that any model must finish them."""

import json
import re

import jsonschema

WORD = {"type": "string", "maxLength": 5}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    {"type": "boolean"},
    {"type": "null"},
    {"const": {"a": [1, 'quote " and \\']}},
    {"enum": ["red", 7, None, [True]]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": -3},
    {"type": "integer", "minimum": 1, "maximum": 500, "multipleOf": 7},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "format": "uuid"},
    {"type": ["boolean", "null"]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"type": "array", "items": record(k=DIGIT), "minItems": 1, "maxItems": 2},
    record(name=WORD, age=DIGIT),
    record(outer=record(inner=record(flag={"type": "boolean"}))),
    record(**{"a key/with spaces": {"enum": ["x"]}}),
    record(a=DIGIT, b=WORD) | {"required": ["b"]},
    {"anyOf": [DIGIT, record(error=WORD)]},
    {"oneOf": [{"type": "boolean"}, WORD]},
    {"allOf": [DIGIT, {"minimum": 7}]},
    record(first={"$ref": "#/$defs/digit"}) | {"$defs": {"digit": DIGIT}},
]
PATTERNS = [
    r"[0-9]{3}-[0-9]{4}",
    r"(yes|no), because [a-z]{1,6}\.",
    r"#[0-9a-f]{6}",
    r"[A-Z][a-z]{1,4}( [A-Z][a-z]{1,4}){1,2}",
    r"\$[1-9][0-9]{0,2}\.[0-9]{2}",
    r"^(ab){2,4}c?$",
    r"<\|eot\|>x",
    r"a/b\n\t[^a-z]",
    r"(?i)true|false",
]
LABELS = [["billing", "bug", "other"], ["a", "ab", "abc"], ['"(.*)"', "[x]|y\\"]]
GRAMMARS = [
    *({"json_schema": schema} for schema in SCHEMAS),
    *({"regex": pattern} for pattern in PATTERNS),
    *({"one_of": labels} for labels in LABELS),
]


def is_valid(grammar, text):
    if "regex" in grammar:
        return re.fullmatch(grammar["regex"], text) is not None
    if "one_of" in grammar:
        return text in grammar["one_of"]
    validator = jsonschema.Draft202012Validator(
        grammar["json_schema"], format_checker=jsonschema.FormatChecker()
    )
    return validator.is_valid(json.loads(text))
