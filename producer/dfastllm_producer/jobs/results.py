"""From a row's terminal event to its row of the output."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from dfastllm.api.outputs import CompletionOutput, optional_fields
from dfastllm.api.states import RequestState
from dfastllm.broker import wire
from dfastllm.broker.row_wire import ANSWERS_REVISION, Signature
from dfastllm.errors import DFastLLMError
from dfastllm_producer.openai.answers import batch_line, response_body
from dfastllm_producer.openai.tokens import PromptTokens
from dfastllm_producer.outputs.columns import AnswerColumn

logger = logging.getLogger(__name__)

# Where a row's answer came from: its own request, another row's in this run, or an earlier run.
Origin: TypeAlias = Literal["own", "duplicate", "stored"]

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
read_json = json.JSONDecoder().raw_decode  # a value and its end, in half the time of `loads`
# JSON lets these through, but they steer a terminal, or some readers of JSONL split lines at them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class JobInfo:
    """What a reader of results needs to know of the input.

    Attributes:
        is_openai: Answer in OpenAI's Batch format.
        columns: The names that `input` can hold, if they are known.
        place: What errors call a row's place: "line" or "row".
        input_digest: Tells the input file, under any name, from others.
        num_choices: `n`, for rows that set none.
        answers: The columns that a table has for parts of the answers.
        expand: A JSON answer's top-level properties become the row's `fields`.
        has_bom: The input starts with a byte order mark.
        id_type: The `InputType` of the rows' ids, if it is known.
        first_id_type: If it is not, the `python_type` of the first.
        input_types: Those of `columns`, where they are not text.
        file_digests: If the input is several files, the start of each one's digest.
        cells: The template's columns, if there are several and a span's offsets must name one.
        version: Of the rules by which rows were read. A gateway's batch records none.
    """

    is_openai: bool = False
    columns: list[str] | None = None
    place: str = "row"
    input_digest: str | None = None
    num_choices: int = 1
    answers: Sequence[AnswerColumn] = ()
    expand: bool = False
    has_bom: bool = False
    id_type: str | None = None
    input_types: dict[str, str] | None = None
    file_digests: Sequence[str] = ()
    version: int | None = 3
    cells: Sequence[str] = ()
    first_id_type: str = ""

    def encode(self) -> bytes:
        """Return it as it is stored."""
        # Some are left out where they are unused: an upload goes on only with the same bytes.
        always = ("is_openai", "columns", "place", "input_digest", "num_choices")
        return wire.pack({n: value for n, value in vars(self).items() if value or n in always})

    @classmethod
    def decode(cls, data: bytes) -> "JobInfo":
        """Read it as it is stored."""
        fields = wire.unpack(data)
        fields["answers"] = [AnswerColumn(*column) for column in fields.get("answers", ())]
        return cls(**{name: fields[name] for name in cls.__match_args__ if name in fields})


class RowResult(NamedTuple):
    """An output row, and what a summary counts of it. `error` has no line number.

    Only a completed row has a `signature`, which is empty if its worker signed nothing.
    `answer_id` names a stored answer that is the row's very line, if one is known.
    """

    number: int
    content: dict[str, Any] | str  # the row, or its line
    state: RequestState
    tokens: int = 0
    is_cut_off: int = False
    is_empty: int = False
    error: str | None = None
    texts: Sequence[str] = ()
    origin: Origin = "own"
    signature: str | None = None
    answer_id: int = 0

    @property
    def row(self) -> dict[str, Any]:
        """The output row."""
        return json.loads(self.content) if isinstance(self.content, str) else self.content

    @property
    def tally(self) -> tuple[str, int, int, str]:
        """What `Summary.add` takes. Python's SQLite is three times as slow with None or a bool."""
        return str(self.state), int(self.is_cut_off), int(self.is_empty), self.error or ""

    def line(self) -> str:
        """Return the row as one line of JSON."""
        return self.content if isinstance(self.content, str) else as_json(self.content)


def as_json(value: Any) -> str:
    """Return a value as an output's line has it."""
    text = "{}" if value == {} else _encode(value)
    if text.isascii() and "\x7f" not in text:
        return text
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


@dataclass
class SureCounts:
    """For each taught question: its answers, the sure ones, and those of them that are empty."""

    answers: Counter[str] = field(default_factory=Counter)
    sure: Counter[str] = field(default_factory=Counter)
    sure_and_empty: Counter[str] = field(default_factory=Counter)

    def add(self, lines: Iterable[str]) -> None:
        """Count some lines of an output."""
        for row in (json.loads(line) for line in lines if '"sure": ' in line):
            for name, answer in row.get("answers", {}).items():
                if (is_sure := answer.get("sure")) is not None:
                    self.answers[name] += 1
                    self.sure[name] += is_sure
                    self.sure_and_empty[name] += is_sure and row["fields"][name] in (None, [])

    def describe(self) -> Iterator[str]:
        """Yield a line for each question."""
        for name, total in self.answers.items():
            empty = self.sure_and_empty[name]
            of_them = f", of which {empty:,} empty" if empty else ""
            yield f"{name}: {self.sure[name]:,} sure{of_them}, {total - self.sure[name]:,} unsure"


@dataclass
class Summary:
    """Counts over a job's rows."""

    completed: int = 0
    failed: int = 0
    aborted: int = 0
    cut_off: int = 0
    empty: int = 0
    origins: Counter[Origin] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    sure: SureCounts = field(default_factory=SureCounts)
    _examples: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def rows(self) -> int:
        """Rows that have ended."""
        return self.completed + self.failed + self.aborted

    def add(self, state: str, cut_off: int, empty: int, error: str | None, count: int = 1) -> None:
        """Count a row, or several that are alike."""
        setattr(self, state, getattr(self, state) + count)
        self.cut_off += cut_off * count
        self.empty += empty * count
        if error:
            # Errors that differ only in their figures are one kind; the first stands for all.
            kind = re.sub(r", got .*|[0-9]+", "", error)
            if kind in self._examples or len(self._examples) < 1000:
                self.errors[self._examples.setdefault(kind, error)] += count


def describe_reuse(origins: Counter[Origin]) -> str:
    """Say how many rows needed no request of their own, if any did."""
    ways: dict[Origin, str] = {
        "duplicate": "shared a duplicate's answer",
        "stored": "reused a stored answer",
    }
    return ", ".join(f"{origins[way]:,} {words}" for way, words in ways.items() if origins[way])


def is_outdated(signatures: Iterable[str | None]) -> bool:
    """Return whether any of these signed an answer that would differ today."""
    revisions = (Signature.decode(each).revision for each in set(signatures) if each is not None)
    return min(revisions, default=ANSWERS_REVISION) < ANSWERS_REVISION


def warn_of_corrections(signatures: Iterable[str | None], cure: str) -> bool:
    """Warn if they are outdated, and return whether they are."""
    if has_warned := is_outdated(signatures):
        logger.warning(
            "an earlier release answered some of these rows, and results have since been "
            "corrected: %s",
            cure,
        )
    return has_warned


def build_result(
    job_id: str, info: JobInfo, number: int, meta: bytes, outcome: wire.RowOutput | DFastLLMError
) -> RowResult:
    """Return a row's result."""
    (row_id, line, kept, *url), _ = read_json(meta.decode())
    line_id = f"{job_id}_{number}"
    if isinstance(outcome, DFastLLMError):
        cause, outcome.message = outcome.message, f"{info.place} {line}: {outcome.message}"
        error = {"type": type(outcome).__name__, "message": outcome.message}
        if info.is_openai:
            row = batch_line(row_id, line_id, outcome)
        else:
            row = _output_row(row_id, kept, wire.RowOutput(), 0, error)
        return RowResult(number, row, RequestState.FAILED, error=cause)

    choices, tokens, texts, reasons, is_empty = outcome.outputs, 0, [], [], False
    for choice in choices:
        tokens += len(choice.token_ids)
        texts.append(choice.text)
        reasons.append(choice.finish_reason)
        is_empty |= not (choice.text.strip() or choice.tool_calls)
    is_aborted, is_cut_off = "abort" in reasons, "length" in reasons
    if not info.is_openai:
        row = _output_row(row_id, kept, outcome, tokens, None)
        row |= _answer_fields(choices[0], info)
    elif is_aborted:
        row = batch_line(row_id, line_id, None)
    else:
        prompt = PromptTokens(outcome.prompt_tokens, outcome.cached_tokens)
        body = response_body(url[0], line_id, outcome.model, prompt, choices, *url[1:])
        row = batch_line(row_id, line_id, body)
    if is_aborted:
        return RowResult(number, row, RequestState.ABORTED, tokens, is_cut_off, texts=texts)
    counts = RequestState.COMPLETED, tokens, is_cut_off, is_empty
    return RowResult(number, row, *counts, None, texts, "own", outcome.signature)


def _output_row(
    row_id: Any, kept: dict[str, Any], output: wire.RowOutput, tokens: int, error: Any
) -> dict[str, Any]:
    choices = output.outputs
    row = {
        "id": row_id,
        "text": choices[0].text if choices else None,
        "finish_reason": choices[0].finish_reason if choices else None,
        "usage": {
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": tokens,
            "forward_passes": output.forward_passes,
        },
        "error": error,
        "input": kept,
    }
    if len(choices) > 1 or (choices and choices[0].logprobs is not None):
        row["choices"] = [_choice_fields(choice) for choice in choices]
    return row


def _choice_fields(choice: CompletionOutput) -> dict[str, Any]:
    return {n: value for n, value in asdict(choice).items() if value is not None or n == "logprobs"}


def _answer_fields(choice: CompletionOutput, info: JobInfo) -> dict[str, Any]:
    """Return what a row has only if it was asked for. A form's probabilities are by blank."""
    fields = optional_fields(choice)
    if answers := fields.pop("answers", None):
        fields["fields"] = {name: answer.pop("value") for name, answer in answers.items()}
        fields["answers"] = answers
        for answer in answers.values():
            if answer.get("offsets"):
                answer["offsets"] = [_offsets(info, *each) for each in answer["offsets"]]
    elif blanks := fields.pop("blanks", None):
        fields["fields"] = {name: blank["text"] for name, blank in blanks.items()}
        for key in ("probabilities", "label_mass"):
            if values := {n: blank[key] for n, blank in blanks.items() if blank[key] is not None}:
                fields[key] = values
    elif info.expand:
        fields |= expanded(choice.text)
    return fields


def expanded(text: str) -> dict[str, Any]:
    """Return what `expand` adds to a row that has this answer."""
    with suppress(ValueError, RecursionError):  # aborted, or a row without a schema
        value = json.loads(text, parse_float=_finite, parse_constant=str)
        _encode(value).encode()  # an escape can spell half a character
        return {"fields": value} if isinstance(value, dict) else {}
    return {}


def _offsets(info: JobInfo, start: int, end: int, cell: int | None = None) -> Any:
    return [start, end] if cell is None else {"start": start, "end": end, "cell": info.cells[cell]}


def _finite(number: str) -> float | str:
    return float(number) if math.isfinite(float(number)) else number
