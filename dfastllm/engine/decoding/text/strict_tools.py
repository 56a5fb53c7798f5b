"""Checking the arguments that a model wrote freely against a strict tool's schema."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from jsonschema import Draft202012Validator, validators
from jsonschema import ValidationError as SchemaViolation
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from dfastllm.api.schemas import plain_schema

_MOST_REFERENCES = 10_000  # followed in one check: unions of references can multiply without end


def fits(function: dict[str, Any], arguments: str) -> bool:
    """Return whether arguments may go to a tool. It runs within a step, so its work is bounded."""
    source, followed = json.dumps(function.get("parameters", {})), count()
    schema = json.loads(source, object_hook=_without_draft)
    with suppress(ValueError):  # what no grammar can enforce is checked by the letter
        schema = plain_schema(schema)

    def follow(*given: Any) -> Iterator[SchemaViolation]:
        if next(followed) > _MOST_REFERENCES:
            raise RecursionError
        yield from Draft202012Validator.VALIDATORS["$ref"](*given)

    keywords = {"$ref": follow, "$dynamicRef": follow, "pattern": _pattern}
    if '"patternProperties"' in source:  # these would run Python's own `re`
        unchecked = ("patternProperties", "additionalProperties", "unevaluatedProperties")
        keywords |= dict.fromkeys(unchecked, lambda *_: iter(()))
    # Its registry is empty, so no reference is ever fetched.
    validator = validators.extend(Draft202012Validator, keywords)(schema, registry=Registry())
    try:
        return bool(validator.is_valid(json.loads(arguments)))
    except Exception:  # a schema that cannot be read vouches for nothing
        return False


def _without_draft(part: dict[str, Any]) -> dict[str, Any]:
    """A named draft would bring in its own validator, whose work is not bounded."""
    return {key: each for key, each in part.items() if key != "$schema" or isinstance(each, dict)}


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[SchemaViolation]:
    """Pydantic's patterns take linear time."""
    matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield SchemaViolation(pattern)
