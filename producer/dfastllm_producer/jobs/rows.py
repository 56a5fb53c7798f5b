"""From a record of the input to a row that Redis can take."""

import difflib
import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from dfastllm.api.defaults import JOB_DEFAULTS, with_defaults
from dfastllm.api.params import JSON_FIELDS, SamplingParams, clean_params, refuse_joined_labels
from dfastllm.api.prompts import CleanPrompt, Prompt, clean_prompt, is_chat
from dfastllm.api.questions import Question, read_questions
from dfastllm.api.validation import check_priority, check_text
from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.broker.wire import Envelope
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    InputRecord,
    column_key,
    plain_value,
    python_value,
    short_float32,
)
from dfastllm_producer.jobs.row_settings import (
    FIELDS,
    NESTED_PARAMS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    ColumnRules,
    add_setting,
    check_system,
    nested_params,
    read_cell,
    read_priority,
    take_prompt,
)
from dfastllm_producer.jobs.tables import Table
from dfastllm_producer.jobs.template import (
    FixedText,
    Template,
    check_fixed_text,
    fill_slots,
    find_column,
    find_slot,
    opened,
    slot_path,
    slot_value,
    slots_in,
)
from dfastllm_producer.openai.requests import answer_shape, endpoint_of, parse_body, with_heads
from dfastllm_producer.outputs.columns import check_question_names

Row: TypeAlias = Prompt | Mapping[str, Any]

JOB_PRIORITY = 7
SAMPLE_ROWS = 20  # by which the kind of an input is told

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

logger = logging.getLogger(__name__)


class _Roles(NamedTuple):
    """What becomes of a row's columns. Most rows have the same ones, so it is worked out once."""

    id_column: str | None
    kept: list[tuple[str, str]]  # each one's name in the output, and in the row
    settings: list[tuple[str, str]]  # each column, and the field that it sets


@dataclass(frozen=True, kw_only=True)
class RowRules:
    """How a job reads its rows.

    Attributes:
        params: For whatever a row does not set.
        envelope: A job leaves nothing to the worker, unless it is of OpenAI's lines.
        priority: For rows that have none.
        template: With one, a row is only data.
        system: A system message for every row that has none.
        system_slots: Those of its `{names}` that name a column.
        float32_columns: Their `column_key`s. In a slot, they show only the digits that they have.
        chat: A `prompt` that is text is a user's message.
        id_column: The column that names a row.
        keep_columns: What goes into the output's `input`; by default, all that is not used up.
        is_sheet: Cells are text, even the numbers.
        is_openai: Rows are lines of OpenAI's Batch format.
        taught: What such a line gets by asking for it by name, if not the questions of `params`.
        forced: Parameters that win over a row's own.
        expand: A JSON answer's top-level properties become the output's `fields`.
        column_rules: Those that a stored job was begun with.
    """

    params: SamplingParams
    envelope: Envelope = Envelope()  # noqa: RUF009
    priority: int = JOB_PRIORITY
    template: Template | None = None
    system: str | None = None
    system_slots: Sequence[str] = ()
    float32_columns: Collection[str] = ()
    chat: bool = False
    id_column: str = "id"
    keep_columns: Sequence[str] | None = None
    is_sheet: bool = False
    is_openai: bool = False
    taught: Mapping[str, Question] | None = None
    forced: Mapping[str, Any] | None = None
    expand: bool = False
    column_rules: ColumnRules = ColumnRules()  # noqa: RUF009

    def __post_init__(self) -> None:
        check_priority(self.priority)
        check_text("system", self.system or "")
        refuse_joined_labels(self.params)
        if self.chat and self.template:
            raise ValidationError("give chat or a template, not both", field="chat")
        check_question_names(self.params.questions or {})
        check_fixed_text(self.params.questions or {}, FixedText.of(self.template, self.system))

    @classmethod
    def of_call(
        cls,
        params: SamplingParams | None,
        priority: int,
        template: str | None,
        system: str | None,
        expand: bool = False,
        chat: bool = False,
        id_column: str = "id",
        column_rules: ColumnRules = ColumnRules(),  # noqa: B008
    ) -> "RowRules":
        """Return the rules that a client's arguments give."""
        return cls(
            params=with_defaults(clean_params(params), JOB_DEFAULTS),
            priority=priority,
            template=None if template is None else Template(template),
            system=system,
            expand=bool(expand),
            chat=chat,
            id_column=id_column,
            column_rules=column_rules,
        )

    def for_columns(
        self, columns: Collection[str], float32_columns: Collection[str] = (), **changes: Any
    ) -> "RowRules":
        """Return the rules for an input that has these columns."""
        if self.column_rules.has_plain_slots:
            return replace(self, system_slots=(), float32_columns=(), **changes)
        rules = replace(self, system_slots=slots_in(self.system or "", columns), **changes)
        float32 = {column_key(name) for name in float32_columns if rules.fills_a_slot(name)}
        return replace(rules, float32_columns=float32)

    @property
    def span_cells(self) -> Sequence[str]:
        """See `JobInfo.cells`."""
        slots = self.template.columns if self.template else ()
        has_span = any(each.type == "span" for each in (self.params.questions or {}).values())
        return slots if has_span and len(slots) > 1 else ()

    @cached_property
    def shared(self) -> SharedMessage:
        """What is stored once for all rows."""
        pieces = self.template.pieces if self.template else None
        system = None if self.system_slots else self.system
        return SharedMessage(self.params, pieces, system, taught=self.taught)

    @cached_property
    def _roles_of(self) -> Callable[[tuple[str, ...]], _Roles]:
        return lru_cache(maxsize=64)(self._find_roles)

    def _find_roles(self, columns: tuple[str, ...]) -> _Roles:
        if self.is_openai:
            return _Roles(find_column(columns, "custom_id"), [], [])
        id_column = find_column(columns, self.id_column)
        if self.keep_columns is not None:
            found = ((name, find_column(columns, name)) for name in self.keep_columns)
            kept = [(name, column) for name, column in found if column is not None]
        else:
            used_up = self.column_rules.settings or REQUEST_COLUMNS
            data = columns if self.template else [c for c in columns if self._key(c) not in used_up]
            names = self.column_rules.output_names if self.is_sheet else ()
            kept = [(find_column(names, c) or c, c) for c in data if c != id_column]
        settings = [(column, name) for column in columns if (name := self.request_field(column))]
        return _Roles(id_column, kept, settings)

    def row_id(self, fields: Mapping[str, Any]) -> Any:
        """Return a row's own id, or None."""
        column = self._roles_of(tuple(fields)).id_column
        return None if column is None or fields[column] == "" else fields[column]

    def kept(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the columns that go on to the output."""
        kept = self._roles_of(tuple(fields)).kept
        return {name: fields[column] for name, column in kept} if kept else {}

    def request_field(self, column: str) -> str | None:
        """Return the field of a request that a column sets, if any."""
        field = None if self.template else self._field(column)
        # As a slot of the job's system message, it must not replace that message.
        return None if field == "system" and self.fills_a_slot(column) else field

    @property
    def setting_names(self) -> Collection[str]:
        """The names of the columns that are not just data."""
        return () if self.template else FIELDS.keys()

    def is_setting(self, column: str) -> bool:
        """Return whether a column would be a setting, if there were no template."""
        return self._field(column) not in (None, "conversations", *PROMPT_COLUMNS)

    def fills_a_slot(self, column: str) -> bool:
        """Return whether the template or the system message reads a column."""
        slots = [*self.system_slots, *(self.template.columns if self.template else ())]
        return any(find_slot([column], slot) for slot in slots)

    def gives_text(self, column: str) -> bool:
        """Return whether the model reads a column."""
        prompts = (*PROMPT_COLUMNS, "conversations")
        return self.fills_a_slot(column) or self.request_field(column) in prompts

    def _field(self, column: str) -> str | None:
        key = self._key(column)
        return FIELDS.get(key) if key in (self.column_rules.settings or FIELDS) else None

    def _key(self, column: str) -> str:
        return column_key(column) if self.is_sheet else column

    def is_plain_text(self, fields: Mapping[str, Any]) -> bool:
        """Return whether a row is text that even a chat model would only continue."""
        if self.is_openai or self.chat or self.system is not None or self.params.suffix is not None:
            return False
        if self.params.questions:  # the engine writes their prompts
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

    def as_record(self, number: int, row: Row | InputRecord) -> InputRecord:
        """Return a row that a program gave, as a file would have it."""
        if isinstance(row, InputRecord):
            return self.as_record(number, row.fields)._replace(problem=row.problem)
        if not isinstance(row, Mapping):
            row = {"prompt": row}
        try:
            fields = {str(name): python_value(value) for name, value in row.items()}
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
        copied = fields
        if record.typed and not self.column_rules.copies_text:
            copied = {**fields, **record.typed}
            row_id = None if row_id is None else self.row_id(copied)
        meta = [number if row_id is None else row_id, record.place, self.kept(copied)]
        if self.is_openai:
            shape = answer_shape(fields.get("url"), fields.get("body"), self.params)
            meta = [row_id, record.place, {}, *shape]
        try:
            if record.problem:
                raise ValidationError(record.problem)
            for name in record.error_cells:
                if name in fields and (self.request_field(name) or self.fills_a_slot(name)):
                    raise ValidationError(f"its {name!r} is the spreadsheet's error {fields[name]}")
            payload, priority = self._payload(fields)
            return QueuedRow(number, priority, payload, _encode_meta(meta), "", 0, row_id)
        except ValidationError as error:
            rejection = error.message.encode(errors="backslashreplace").decode()
            return QueuedRow(number, self.priority, b"", _salvage_meta(number, meta), rejection)

    def _payload(self, fields: Mapping[str, Any]) -> tuple[bytes, int]:
        own: dict[str, Any] = {}
        slots = self._with_short_floats(fields) if self.float32_columns else fields
        if self.system_slots:
            system = fill_slots(self.system or "", self.system_slots, slots)
            own = {"system": system} if system.strip() else {}
        if self.template is not None:
            if chat := self._as_chat(self.template, fields):
                return self.shared.encode_row(clean_prompt(chat), own), self.priority
            values = self.template.values(slots, may_be_empty=self.column_rules.has_plain_slots)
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
            prompt = take_prompt(settings)
        has_priority = "priority" in settings
        priority = read_priority(settings.pop("priority")) if has_priority else self.priority
        if self.forced:
            settings.update(self.forced)
        if isinstance(prompt, str) and not prompt.strip() and self._frames_text(own | settings):
            raise ValidationError("the prompt is empty", field="prompt")
        if self.chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        prompt = clean_prompt(prompt)
        if "system" in settings:
            check_system(settings["system"], prompt)
        if "questions" in settings or "system" in settings:
            self._check_questions(settings, prompt)
        return self.shared.encode_row(prompt, own | settings), priority

    def _frames_text(self, settings: Mapping[str, Any]) -> bool:
        """Return whether words go around a prompt, so that even a blank one would be answered."""
        questions = settings.get("questions", self.params.questions)
        return bool(self.chat or self.system or settings.get("system") or questions)

    def _check_questions(self, settings: dict[str, Any], prompt: CleanPrompt) -> None:
        """Check a row's own questions, or the job's under the row's own system message."""
        if settings.get("questions") is not None:
            own = settings["questions"] = read_questions(settings["questions"])
            if self.is_openai:
                settings["questions"] = with_heads(own, self.shared.heads, prompt)
            else:
                check_question_names(own)
        questions = settings.get("questions", self.params.questions) or {}
        check_fixed_text(questions, FixedText.of(None, settings.get("system", self.system)))

    def _with_short_floats(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        keys = self.float32_columns
        return {n: short_float32(v) if column_key(n) in keys else v for n, v in fields.items()}

    def _as_chat(self, template: Template, fields: Mapping[str, Any]) -> Any:
        """Return the messages that a template of one slot names, if it does."""
        if not template.is_one_slot or self.column_rules.has_plain_slots:
            return None
        value = slot_value(fields, slot := template.columns[0])
        if isinstance(value, str) and column_key(slot) in ("messages", "conversations"):
            value = read_cell("conversations", value)
        return value if is_chat(value) else None

    def _settings(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for column, name in self._roles_of(tuple(fields)).settings:
            value = fields[column]
            if (self.is_sheet or name in ("messages", "conversations")) and isinstance(value, str):
                value = read_cell(name, value)
            add_setting(settings, name, self._key(column), value)
        if NESTED_PARAMS in settings:
            settings |= nested_params(settings.pop(NESTED_PARAMS))
        return settings


def _answers_and_text(
    columns: Collection[str], inputs: Iterable[Any]
) -> tuple[list[list[str]], list[str]]:
    """Return the paths of an earlier output's answers, and of the text that they are about."""
    names, answers, prefix = {*columns}, [], ""
    has_answers = {"fields", "answers"} <= names or any(f"{n}_confidence" in names for n in names)
    while has_answers and {f"{prefix}text", f"{prefix}finish_reason"} <= names:
        answers.append([f"{prefix}text"])
        prefix += "input_"  # in a sheet, each run adds a prefix
    others = (each for each in columns if column_key(each) == "text" and [each] not in answers)
    if text := next((each for each in (f"{prefix}text", *others) if each in names), None):
        return answers, [text]
    inner = [each for each in map(opened, inputs) if isinstance(each, Mapping)] if answers else []
    if not inner:
        return answers, []
    inner_columns = {str(name) for each in inner for name in each}
    more, path = _answers_and_text(inner_columns, (each.get("input") for each in inner))
    return answers + [["input", *each] for each in more], path and ["input", *path]


def check_reads_no_answers(
    rules: RowRules, columns: Collection[str], name: str, inputs: Iterable[Any]
) -> None:
    """Refuse to take an earlier output's answers for the texts that they are about."""
    answers, text = _answers_and_text(columns, inputs)
    slots = [*rules.system_slots, *(rules.template.columns if rules.template else ())]
    read = [slot_path(columns, slot) for slot in slots]
    misread = [path for path in answers if path in read]
    if text:
        reads_text = any(path and path == text[: len(path)] for path in read)
    else:
        reads_text = any(path not in answers for path in read)
    if misread and not reads_text:
        cure = f"write {{{'.'.join(text)}}} for" if text else "name the column of"
        raise ValidationError(
            f"{name} is an earlier output, whose {'.'.join(misread[0])!r} holds answers: {cure} "
            "the text that was asked about. If the answers are meant, rename their column",
            field="template",
        )


def check_table(rules: RowRules, table: Table) -> None:
    """See `check_columns`."""
    first = islice(table.rows(["input"]), SAMPLE_ROWS) if "input" in table.columns else ()
    inputs = (row.get("input") for row in first if isinstance(row, Mapping))
    check_columns(rules, table.columns, "the table", inputs, dashes="")


def check_columns(
    rules: RowRules, columns: Collection[str], name: str, inputs: Iterable[Any], *, dashes: str
) -> None:
    """Raise if every row would fail, and warn of what would be misread.

    Args:
        rules: The job's.
        columns: Those of any row.
        name: What to call the input.
        inputs: The first rows' cells in a column `input`, which an earlier output has.
        dashes: What comes before an option's name.
    """
    slots = rules.template.columns if rules.template else []
    named = [*(rules.keep_columns or ()), *[rules.id_column] * (rules.id_column != "id")]
    advice = ". If it has no header, give --columns" * rules.is_sheet
    for column in [slot for slot in slots if not find_slot(columns, slot)] + named:
        require_column(columns, column, name, advice)
    check_reads_no_answers(rules, columns, name, inputs)
    if rules.template:
        for slot in slots_in("\n".join(rules.template.pieces), columns):
            if not rules.fills_a_slot(slot):  # or the braces are meant, as in "{{name}}: {name}"
                raise ValidationError(
                    f"{{{{{slot}}}}} would be sent as the text {{{slot}}}, and that column not at "
                    f"all: write {{{slot}}}. If the text is meant, rename the column",
                    field="template",
                )
        if unused := [c for c in columns if rules.is_setting(c) and not rules.fills_a_slot(c)]:
            logger.warning(
                "with a template a row is only data, so it does not set %s. To keep a row's "
                "settings, give it a prompt, and %schat in place of the template",
                *(_listing(unused), dashes),
            )
        return
    if not any(
        rules.request_field(column) in (*PROMPT_COLUMNS, "conversations") for column in columns
    ):
        raise ValidationError(
            f"{name} has no prompt or messages column, only {_listing(columns)}: build a "
            f'prompt from them with {dashes}template "... {{column}} ..."{advice}',
            field="prompt",
        )
    for column in columns:
        near = difflib.get_close_matches(column_key(column), REQUEST_COLUMNS, 1, 0.88)
        if near and not rules.request_field(column) and rules.column_rules.settings is None:
            logger.warning("%r is not a setting, but %r is", column, near[0])


def require_column(columns: Collection[str], column: str, name: str, advice: str = "") -> None:
    """Raise unless an input has a column."""
    if find_column(columns, column) is None:
        message = f"{name} has no column {column!r}, only {_listing(columns)}{advice}"
        raise ValidationError(message, field=column)


def _listing(columns: Collection[str]) -> str:
    return ", ".join(repr(column) for column in islice(columns, 30))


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
