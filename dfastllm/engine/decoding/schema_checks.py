"""Refusing the JSON schemas that llguidance would accept, and then follow wrongly or slowly."""

import reprlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

# The parser keeps about four items for each optional property, and a step's time grows with them.
_MOST_OPTIONAL_PROPERTIES = 1000
# llguidance reads every number as a float, and then makes a 64-bit integer of it if it needs one.
_MOST_EXACT, _INT64_MAX = 2**53, 2**63 - 1
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")


def check_schema(schema: Any) -> None:
    """Raise a `ValueError` with the reason, if any part of a schema cannot be enforced."""
    for part in _subschemas(schema):
        _check_width(part)
        _check_values([part.get("const"), part.get("enum")])
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            bound = part.get(keyword)
            if isinstance(bound, int | float) and not _is_exact(keyword, bound, part.get("type")):
                raise ValueError(
                    f"the {keyword} {reprlib.repr(bound)} would be rounded: keep it below 2^53 in "
                    "size, or leave it out"
                )


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    parts = [schema]
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, dict):
            yield part
            for keyword, value in part.items():
                if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                    parts += value.values()
                elif keyword not in _DATA:
                    parts.append(value)


def _check_width(schema: dict[str, Any]) -> None:
    names, required = schema.get("properties"), schema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(names, dict) and len(names) - num_required > _MOST_OPTIONAL_PROPERTIES:
        raise ValueError(f"an object has over {_MOST_OPTIONAL_PROPERTIES} optional properties")


def _check_values(values: list[Any]) -> None:
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _MOST_EXACT:
            raise ValueError(f"{reprlib.repr(value)} is beyond 2^53: give it as a string")


def _is_exact(keyword: str, bound: float, kind: Any) -> bool:
    """Large bounds that survive as they are, such as 10^18 or the largest int64, are common."""
    if abs(bound) < _MOST_EXACT:
        return True
    if keyword.startswith("exclusive") or abs(bound) > _INT64_MAX:
        return False  # the first allowed integer is found by adding 1 to a float
    is_integer = kind in ("integer", ["integer", "null"])
    if float(bound) != bound:
        return is_integer and (keyword, bound) == ("maximum", _INT64_MAX)
    return is_integer or Decimal(repr(float(bound))) == bound  # others go by its shortest digits
