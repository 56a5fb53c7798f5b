"""Which of a row's columns are settings, under our names or other tools', and their values."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from dfastllm.api.params import SamplingParams, given_fields
from dfastllm.api.prompts import CleanPrompt, is_chat
from dfastllm.api.validation import check_priority, check_text, invalid, unknown_field
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.chat_schemas import read_format

PROMPT_COLUMNS = ("prompt", "messages")
NESTED_PARAMS = "sampling_params"
# So they are settings only in `NESTED_PARAMS`.
_OFTEN_DATA = {"form", "probabilities", "questions", "tools"}
REQUEST_COLUMNS = frozenset(
    {*PROMPT_COLUMNS, "priority", NESTED_PARAMS, *SamplingParams.model_fields.keys() - _OFTEN_DATA}
)
# These are also copied to the output.
_OTHER_NAMES = {
    **dict.fromkeys(
        ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "gen_length"), "max_tokens"
    ),
    "stop_sequences": "stop",
    "num_return_sequences": "n",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "one_of",
    "response_format": "json_schema",
    "system": "system",
    "system_prompt": "system",
    "conversations": "conversations",
}
FIELDS = _OTHER_NAMES | {name: name for name in REQUEST_COLUMNS}
_WHOLE_NUMBERS = frozenset(
    {"priority"}
    | {n for n, f in SamplingParams.model_fields.items() if f.annotation in (int, int | None)}
)
_DECIMALS = frozenset(
    n for n, f in SamplingParams.model_fields.items() if f.annotation in (float, float | None)
)
_LISTS = frozenset({"messages", "stop", "stop_token_ids", "one_of"})
_WORDS = frozenset(
    {"mode", "cache", "remasking"}
    | {n for n, f in SamplingParams.model_fields.items() if f.annotation in (bool, bool | None)}
)


_ROUNDED_FROM = 10**11  # a spreadsheet saves such a number as it shows it, as in 1.23457E+11


class ColumnRules(NamedTuple):
    """Where a stored job reads its columns otherwise than a new one would.

    Attributes:
        settings: The only columns that set anything, if not all of `FIELDS`.
        has_plain_slots: A slot is its cell's text, even if that is empty, a chat or a float32's
            long form, and a system message has no slots.
        output_names: How its output spells a sheet's columns.
        copies_text: A workbook's cells go to the output as text.
        listing: The fields of its `ListingRules`.
    """

    settings: Sequence[str] | None = None
    has_plain_slots: bool = False
    output_names: Sequence[str] = ()
    copies_text: bool = False
    listing: Sequence[Any] = ()


def take_prompt(settings: dict[str, Any]) -> Any:
    """Remove a row's prompt from its settings, and return it."""
    text, messages = settings.pop("prompt", None), settings.pop("messages", None)
    conversation = settings.pop("conversations", None)
    if (text is None) != (messages is None):
        return messages if text is None else text
    if text is None and is_chat(conversation):
        return conversation
    raise ValidationError("a row needs either prompt or messages", field="prompt")


def nested_params(value: Any) -> dict[str, Any]:
    """Return the settings in a row's `sampling_params`."""
    if isinstance(value, SamplingParams):
        return given_fields(value)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise invalid(NESTED_PARAMS, value, 'must be a JSON object, such as {"max_tokens": 8}')
    settings: dict[str, Any] = {}
    for given_as, each in value.items():
        if (name := _OTHER_NAMES.get(given_as, given_as)) not in SamplingParams.model_fields:
            raise unknown_field(str(given_as), SamplingParams.model_fields)
        add_setting(settings, name, given_as, each)
    return settings


def add_setting(settings: dict[str, Any], name: str, given_as: str, value: Any) -> None:
    """Add a value unless it is empty. Two names of one setting must agree."""
    if given_as == "response_format" and value is not None:
        with suppress(TypeError, ValueError, RecursionError):
            value = json.loads(value)
        value = read_format(value).grammar()
    is_blank = name == "system" and isinstance(value, str) and not value.strip()
    if value is None or is_blank:
        return
    if (first := settings.setdefault(name, value)) is not value and first != value:
        raise ValidationError(
            f"{given_as} and another column both set {name}: give one", field=name
        )


def check_system(system: Any, prompt: CleanPrompt) -> None:
    """Refuse a row's system text if its messages start with another."""
    if not isinstance(system, str):
        raise invalid("system", system, "must be text")
    first = prompt[0] if check_text("system", system) and prompt else None
    if isinstance(first, dict) and first["role"] == "system" and first["content"] != system:
        raise ValidationError("system differs from the system message: give one", field="system")


def read_priority(value: Any) -> int:
    """Take 3.0 and "3" too, as the other whole numbers of a row do."""
    is_lookalike = isinstance(value, float | str) and re.fullmatch(r"\s*[0-9](\.0)?\s*", str(value))
    return check_priority(int(float(value)) if is_lookalike else value)


def _whole_number(name: str, text: str) -> int:
    # 1.000 is one or a thousand, depending on the country.
    if match := re.fullmatch(r"([+-]?[0-9]{1,20})([.,]0{1,2})?", text):
        return int(match[1])
    if re.fullmatch(r"[+-]?[0-9]([.,][0-9]{1,20})?[eE][+-]?[0-9]{1,2}", text):
        number = Decimal(text.replace(",", "."))
        if abs(number) >= _ROUNDED_FROM and int(number.as_tuple().exponent) > 0:
            raise invalid(name, text, "may have been rounded: write all its digits")
        if number == int(number):
            return int(number)
    raise invalid(name, text, "must be a whole number, without separators")


def read_cell(name: str, cell: str) -> Any:
    """Return a setting's value from a sheet, whose cells are all text; or None for an empty one."""
    trimmed = cell.strip()
    if not trimmed:
        return cell if name in ("stop", "suffix") and "\n" in cell else None
    if trimmed in ("NaN", "nan", "null") and name not in PROMPT_COLUMNS:
        return None
    if name in _WHOLE_NUMBERS:
        return _whole_number(name, trimmed)
    if name in _DECIMALS:
        return trimmed.replace(",", ".").replace("\u2212", "-")
    if name == "stop" and not re.match(r"""\[\s*["'\]]""", trimmed):  # such as [END]
        return cell
    if name == "conversations":  # it is data, unless it holds a chat
        with suppress(ValueError, RecursionError):
            return json.loads(trimmed)
    if name in _LISTS and trimmed.startswith("["):
        try:
            return json.loads(trimmed)
        except (ValueError, RecursionError):
            raise invalid(name, cell, 'must be a JSON list, such as ["a", "b"]') from None
    return trimmed.lower() if name in _WORDS else cell
