"""Prompt templates. A row's text goes between the fixed pieces, and is never expanded itself."""

import json
import re
from collections.abc import Mapping
from typing import Any

from dfastllm.errors import ValidationError
from dfastllm.validation import check_text
from dfastllm_producer.files.records import column_key

_PART = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}|[{}]")


class Template:
    """Text with `{column}` slots; `{{` and `}}` are plain braces.

    Attributes:
        pieces: The fixed text before, between and after the slots.
        columns: The name in each slot.
    """

    def __init__(self, text: str) -> None:
        self.pieces = [""]
        self.columns: list[str] = []
        end = 0
        for match in _PART.finditer(check_text("template", text)):
            self.pieces[-1] += text[end : match.start()]
            end = match.end()
            if match[1]:
                self.columns.append(match[1].strip())
                self.pieces.append("")
            elif len(match[0]) == 2:
                self.pieces[-1] += match[0][0]
            else:
                raise ValidationError(
                    f"the template has a stray {match[0]} at character {end}: write a column as "
                    "{name}, and a plain brace as {{ or }}",
                    field="template",
                )
        self.pieces[-1] += text[end:]
        if not self.columns:
            raise ValidationError("the template names no {column}", field="template")

    def values(self, fields: Mapping[str, Any]) -> list[str]:
        """Return a row's text for each slot."""
        values = []
        for column in self.columns:
            if (own_name := find_column(fields, column)) is None:
                raise ValidationError(f"the row has no column {column!r}", field=column)
            if not isinstance(value := fields[own_name], str):
                value = "" if value is None else json.dumps(value, ensure_ascii=False)
            values.append(check_text(column, value))
        return values


def find_column(fields: Mapping[str, Any], name: str) -> str | None:
    """Return a row's own spelling of a column's name, whatever its case or padding."""
    if name in fields:
        return name
    key = column_key(name)
    return next((column for column in fields if column_key(column) == key), None)
