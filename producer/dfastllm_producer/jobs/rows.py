"""From a record of the input to a row that Redis can take."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.errors import ValidationError
from dfastllm.params import JSON_FIELDS, SamplingParams, clean_params, warn_of_commas
from dfastllm.prompts import CleanPrompt, Prompt, clean_prompt, is_chat
from dfastllm.validation import check_priority, check_text, invalid, unknown_field
from dfastllm_producer.files.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    InputRecord,
    column_key,
    plain_value,
)
from dfastllm_producer.jobs.cells import read_cell
from dfastllm_producer.jobs.template import (
    Template,
    fill_slots,
    find_column,
    find_slot,
    slot_value,
    slots_in,
)
from dfastllm_producer.openai.requests import answer_shape, endpoint_of, parse_body, schema_of

Row: TypeAlias = Prompt | Mapping[str, Any]

JOB_PRIORITY = 7
PROMPT_COLUMNS = ("prompt", "messages")
NESTED_PARAMS = "sampling_params"
_OFTEN_DATA = {"form", "probabilities", "tools"}  # so they are settings only in `NESTED_PARAMS`
REQUEST_COLUMNS = frozenset(
    {*PROMPT_COLUMNS, "priority", NESTED_PARAMS, *SamplingParams.model_fields.keys() - _OFTEN_DATA}
)
# Release 0.1 copied these to the output as data, so they are still copied.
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
_FIELDS = _OTHER_NAMES | {name: name for name in REQUEST_COLUMNS}
_FIELDS_OF_0_1 = {
    name: name
    for name in """prompt messages priority n max_tokens temperature top_p top_k seed stop
    stop_token_ids ignore_eos presence_penalty frequency_penalty repetition_penalty logprobs suffix
    json_schema regex one_of mode steps block_length confidence_threshold remasking cache
    max_parallel_tokens""".split()  # noqa: SIM905
}

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


@dataclass(frozen=True, kw_only=True)
class RowRules:
    """How a job reads its rows.

    Attributes:
        params: For whatever a row does not set.
        priority: For rows that have none.
        template: With one, a row is only data.
        system: A system message for every row that has none.
        system_slots: Those of its `{names}` that name a column.
        chat: A `prompt` that is text is a user's message.
        id_column: The column that names a row.
        keep_columns: What goes into the output's `input`; by default, all that is not used up.
        is_sheet: Cells are text, even the numbers.
        is_openai: Rows are lines of OpenAI's Batch format.
        forced: Parameters that win over a row's own.
        expand: A JSON answer's top-level properties become the output's `fields`.
        is_as_in_0_1: Release 0.1 began the job, so columns mean what they meant there.
    """

    params: SamplingParams
    priority: int = JOB_PRIORITY
    template: Template | None = None
    system: str | None = None
    system_slots: Sequence[str] = ()
    chat: bool = False
    id_column: str = "id"
    keep_columns: Sequence[str] | None = None
    is_sheet: bool = False
    is_openai: bool = False
    forced: Mapping[str, Any] | None = None
    expand: bool = False
    is_as_in_0_1: bool = False

    def __post_init__(self) -> None:
        check_priority(self.priority)
        check_text("system", self.system or "")
        warn_of_commas(self.params)
        if self.chat and self.template:
            raise ValidationError("give chat or a template, not both", field="chat")

    @classmethod
    def of_call(
        cls, params: SamplingParams | None, template: str | None, **more: Any
    ) -> "RowRules":
        """Return the rules that a client's arguments give."""
        parsed = None if template is None else Template(template)
        return cls(params=clean_params(params), template=parsed, **more)

    def for_columns(self, columns: Collection[str], **changes: Any) -> "RowRules":
        """Return the rules for an input that has these columns."""
        slots = () if self.is_as_in_0_1 else slots_in(self.system or "", columns)
        return replace(self, system_slots=slots, **changes)

    @cached_property
    def shared(self) -> SharedMessage:
        """What is stored once for all rows."""
        pieces = self.template.pieces if self.template else None
        return SharedMessage(self.params, pieces, None if self.system_slots else self.system)

    def row_id(self, fields: Mapping[str, Any]) -> Any:
        """Return a row's own id, or None."""
        column = find_column(fields, "custom_id" if self.is_openai else self.id_column)
        return None if column is None or fields[column] == "" else fields[column]

    def kept(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the columns that go on to the output."""
        if self.is_openai:
            return {}
        if self.keep_columns is not None:
            columns = ((name, find_column(fields, name)) for name in self.keep_columns)
            return {name: fields[column] for name, column in columns if column is not None}
        id_column = find_column(fields, self.id_column)
        used_up = () if self.template else _FIELDS_OF_0_1 if self.is_as_in_0_1 else REQUEST_COLUMNS
        return {n: v for n, v in fields.items() if n != id_column and self._key(n) not in used_up}

    def request_field(self, column: str) -> str | None:
        """Return the field of a request that a column sets, if any."""
        field = None if self.template else self._field(column)
        # As a slot of the job's system message, it must not replace that message.
        return None if field == "system" and self.fills_a_slot(column) else field

    @property
    def setting_names(self) -> Collection[str]:
        """The names of the columns that are not just data."""
        return () if self.template else _FIELDS.keys()

    def is_setting(self, column: str) -> bool:
        """Return whether a column would be a setting, if there were no template."""
        return self._field(column) not in (None, "conversations", *PROMPT_COLUMNS)

    def fills_a_slot(self, column: str) -> bool:
        """Return whether the template or the system message reads a column."""
        slots = [*self.system_slots, *(self.template.columns if self.template else ())]
        return any(find_slot([column], slot) for slot in slots)

    def _field(self, column: str) -> str | None:
        fields = _FIELDS_OF_0_1 if self.is_as_in_0_1 else _FIELDS
        return fields.get(column_key(column) if self.is_sheet else column)

    def _key(self, column: str) -> str:
        return column_key(column) if self.is_sheet else column

    def is_plain_text(self, fields: Mapping[str, Any]) -> bool:
        """Return whether a row is text that even a chat model would only continue."""
        if self.is_openai or self.chat or self.system is not None or self.params.suffix is not None:
            return False
        given = {self.request_field(column): value for column, value in fields.items() if value}
        return isinstance(given.get("prompt"), str) and not given.keys() & {"suffix", "system"}

    def own_params(self, fields: Mapping[str, Any]) -> SamplingParams | None:
        """Return a row's parameters if they are valid, and may give it columns of its own."""
        if self.is_openai or not any(map(self.shapes_answer, fields)):
            return None
        with suppress(ValidationError):
            settings = self._settings(fields)
            own = {name: settings[name] for name in settings.keys() & SamplingParams.model_fields}
            return self.params.replace(**own)
        return None

    def shapes_answer(self, column: str) -> bool:
        """Return whether a column may give a row's answer columns of its own."""
        return self.request_field(column) in (NESTED_PARAMS, "one_of", *JSON_FIELDS)

    def as_record(self, number: int, row: Row) -> InputRecord:
        """Return a row that a program gave, as a file would have it."""
        if not isinstance(row, Mapping):
            row = {"prompt": row}
        try:
            fields = {str(name): _python_value(value) for name, value in row.items()}
            for name, value in fields.items():
                if isinstance(value, float) or not self.request_field(name):
                    fields[name] = plain_value(value)
        except RecursionError:
            return InputRecord(number, {}, "the row is nested too deeply, or holds itself")
        return InputRecord(number, fields)

    def prepare(self, number: int, record: InputRecord) -> QueuedRow:
        """Return a row, with a rejection if it is bad. Its `meta` is what its output row needs."""
        fields = record.fields
        row_id = self.row_id(fields)
        meta = [number if row_id is None else row_id, record.place, self.kept(fields)]
        if self.is_openai:
            shape = answer_shape(fields.get("url"), fields.get("body"), self.params)
            meta = [row_id, record.place, {}, *shape]
        try:
            if record.problem:
                raise ValidationError(record.problem)
            payload, priority = self._payload(fields)
            return QueuedRow(number, priority, payload, _encode_meta(meta))
        except ValidationError as error:
            rejection = error.message.encode(errors="backslashreplace").decode()
            return QueuedRow(number, self.priority, b"", _salvage_meta(number, meta), rejection)

    def _payload(self, fields: Mapping[str, Any]) -> tuple[bytes, int]:
        system = (
            fill_slots(self.system or "", self.system_slots, fields) if self.system_slots else ""
        )
        own: dict[str, Any] = {"system": system} if system.strip() else {}
        if self.template is not None:
            if chat := self._as_chat(self.template, fields):
                return self.shared.encode_row(clean_prompt(chat), own), self.priority
            values = self.template.values(fields, may_be_empty=self.is_as_in_0_1)
            return self.shared.encode_values(values, own), self.priority
        if self.is_openai:
            if not isinstance(fields.get("custom_id"), str):
                raise ValidationError("custom_id is required, as text", field="custom_id")
            body = fields.get("body")
            prompt, settings = parse_body(
                endpoint_of(fields.get("url"), body), body, job_has_tools=bool(self.params.tools)
            )
        else:
            settings = self._settings(fields)
            prompts = [settings.pop(name) for name in PROMPT_COLUMNS if name in settings]
            conversation = settings.pop("conversations", None)
            prompts = prompts or [conversation] * is_chat(conversation)
            if len(prompts) != 1:
                raise ValidationError("a row needs either prompt or messages", field="prompt")
            [prompt] = prompts
        has_priority = "priority" in settings
        priority = _read_priority(settings.pop("priority")) if has_priority else self.priority
        settings.update(self.forced or {})
        is_message = self.chat and isinstance(prompt, str) and prompt.strip()
        prompt = clean_prompt([{"role": "user", "content": prompt}] if is_message else prompt)
        _check_system(settings.get("system"), prompt)
        return self.shared.encode_row(prompt, own | settings), priority

    def _as_chat(self, template: Template, fields: Mapping[str, Any]) -> Any:
        """Return the messages that a template of one slot names, if it does."""
        if not template.is_one_slot or self.is_as_in_0_1:
            return None
        value = slot_value(fields, slot := template.columns[0])
        if isinstance(value, str) and column_key(slot) in ("messages", "conversations"):
            value = read_cell("conversations", value)
        return value if is_chat(value) else None

    def _settings(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for column, value in fields.items():
            if name := self.request_field(column):
                if isinstance(value, str) and (
                    self.is_sheet or name in ("messages", "conversations")
                ):
                    value = read_cell(name, value)
                _add_setting(settings, name, self._key(column), value)
        if NESTED_PARAMS in settings:
            settings |= _nested_params(settings.pop(NESTED_PARAMS))
        return settings


def _nested_params(value: Any) -> dict[str, Any]:
    if isinstance(value, SamplingParams):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise invalid(NESTED_PARAMS, value, 'must be a JSON object, such as {"max_tokens": 8}')
    settings: dict[str, Any] = {}
    for given_as, each in value.items():
        if (name := _OTHER_NAMES.get(given_as, given_as)) not in SamplingParams.model_fields:
            raise unknown_field(str(given_as), SamplingParams.model_fields)
        _add_setting(settings, name, given_as, each)
    return settings


def _add_setting(settings: dict[str, Any], name: str, given_as: str, value: Any) -> None:
    if given_as == "response_format" and value is not None:
        with suppress(TypeError, ValueError, RecursionError):
            value = json.loads(value)
        value = schema_of(value)
    is_blank = name == "system" and isinstance(value, str) and not value.strip()
    if value is not None and not is_blank and settings.setdefault(name, value) not in (value,):
        raise ValidationError(
            f"{given_as} and another column both set {name}: give one", field=name
        )


def _check_system(system: Any, prompt: CleanPrompt) -> None:
    if system is None:
        return
    if not isinstance(system, str):
        raise invalid("system", system, "must be text")
    first = prompt[0] if check_text("system", system) and prompt else None
    if isinstance(first, dict) and first["role"] == "system" and first["content"] != system:
        raise ValidationError("system differs from the system message: give one", field="system")


def _python_value(value: Any) -> Any:
    """Return a value of NumPy, pandas or Arrow as Python's own. As text, a null would be <NA>."""
    if value is None or type(value) in (str, int, float):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if not isinstance(value, type):
        if getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m"):
            value = value.astype(str)  # or nanoseconds would become a number
        if convert := getattr(value, "tolist", None) or getattr(value, "as_py", None):
            value = convert()
    if isinstance(value, Mapping):
        return {name: _python_value(item) for name, item in value.items()}
    return [*map(_python_value, value)] if isinstance(value, list | tuple) else value


def _read_priority(value: Any) -> int:
    """Take 3.0 and "3" too, as the other whole numbers of a row do."""
    is_lookalike = isinstance(value, float | str) and re.fullmatch(r"\s*[0-9](\.0)?\s*", str(value))
    return check_priority(int(float(value)) if is_lookalike else value)


def _encode_meta(meta: list[Any]) -> bytes:
    try:
        text = _encode(meta)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValidationError(f"the row holds a value that JSON cannot ({error})") from None
    if len(text) > 2 * MAX_ROW_CHARACTERS:
        raise ValidationError(TOO_LONG)
    return check_text("the row", text).encode()


def _salvage_meta(number: int, meta: list[Any]) -> bytes:
    """Keep as much of a bad row's id and columns as can be written."""
    attempts: list[list[Any]] = [meta, [*meta[:2], {}]]
    for attempt in attempts:
        with suppress(ValidationError):
            return _encode_meta(attempt)
    return _encode_meta([number, meta[1], {}])
