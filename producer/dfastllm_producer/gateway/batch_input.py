"""From a batch's input file to a job. The lines are parsed on a thread, from a copy on disk."""

import asyncio
import hashlib
import io
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

from dfastllm.api.questions import read_questions
from dfastllm.api.validation import check_text, invalid
from dfastllm.broker.gateway_records import RecordStore
from dfastllm.broker.jobs import JobHeader, JobStatus, QueuedRow, add_rows
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.wire import Envelope, Event
from dfastllm.errors import QueueFullError, ValidationError
from dfastllm_producer.gateway.access import KeyLimits
from dfastllm_producer.gateway.records import Batch, read_content
from dfastllm_producer.inputs.json import read_json_lines
from dfastllm_producer.inputs.records import MAX_ROW_CHARACTERS, InputRecord
from dfastllm_producer.inputs.text import ERRORS
from dfastllm_producer.jobs.job import ResultPage
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.rows import JOB_PRIORITY, RowRules
from dfastllm_producer.jobs.upload import Deduplicator, upload_pages
from dfastllm_producer.openai.completion_request import line_answer_size
from dfastllm_producer.openai.errors import batch_fault

JOB_INFO = JobInfo(is_openai=True, place="line", version=None)

_MOST_REQUESTS = 50_000
_MOST_FAULTS = 20
_RESULT_BYTES = 300  # of a result with no text
_BLOCK_CHARACTERS = 2**14

T = TypeVar("T")

_TURN_SECONDS = 0.02


class BatchFailedError(Exception):
    """Ends a batch as a whole, with entries for its `errors`."""

    def __init__(self, *faults: dict[str, Any]) -> None:
        super().__init__()
        self.faults = list(faults)


class RoundRobinParser:
    """Parses on a thread, in short turns by key, so that no key's files hold up another's.

    One turn runs at a time. More threads would parse no faster, but each would hold a line in
    memory, and compete with the event loop for the interpreter.
    """

    def __init__(self) -> None:
        self._thread = asyncio.Lock()
        self._by_owner: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, owner: str, steps: Iterator[T | None]) -> AsyncGenerator[list[T]]:
        """Yield the items of each turn. A step that has no item to give yields None."""
        has_more = True
        while has_more:
            async with self._by_owner[owner]:
                async with self._thread:
                    items, has_more, spent = await asyncio.to_thread(lambda: _one_turn(steps))
                # A line cannot be cut short, so its key pays for a long one with a rest.
                if spent > 2 * _TURN_SECONDS:
                    await asyncio.sleep(spent)
            if items:
                yield items


def _one_turn(steps: Iterator[T | None]) -> tuple[list[T], bool, float]:
    """Return some items, whether more may follow, and the processor time that they took."""
    items, end, start = [], time.monotonic() + _TURN_SECONDS, time.thread_time()
    for item in steps:
        if item is not None:
            items.append(item)
        if time.monotonic() > end:
            return items, True, time.thread_time() - start
    return items, False, time.thread_time() - start


class InputSummary(NamedTuple):
    """What a sound input holds."""

    model: str
    total: int
    has_questions: bool


class SizedRow(NamedTuple):
    """A row, and the most that its result is likely to take."""

    row: QueuedRow
    result_bytes: int


@dataclass(frozen=True)
class BatchInput:
    """A batch's input file, open as text."""

    batch: Batch
    text: IO[str]
    parser: RoundRobinParser

    async def check(self) -> InputSummary:
        """Find what spoils the file as a whole. A fault inside a `body` fails only its request.

        Raises:
            BatchFailedError: With the first faulty lines.
        """
        checker, faults = _LineChecker(self.batch.endpoint), []
        steps = (record and checker.check(record) for record in self._records())
        async with aclosing(self.parser.read(self.batch.owner, steps)) as pages:
            async for found in pages:
                faults += found
                if len(faults) >= _MOST_FAULTS:
                    break
        if faults:
            raise BatchFailedError(*faults[:_MOST_FAULTS])
        if checker.model is None:
            raise BatchFailedError(batch_fault("empty_file", "the file has no requests"))
        return InputSummary(checker.model, checker.total, checker.has_questions)

    async def upload(
        self, connection: Connection, num_queued: int, reserve: Callable[[int], bool]
    ) -> None:
        """Send the requests behind the first `num_queued` to the batch's job, and end its upload.

        Args:
            connection: The job's queue.
            num_queued: The rows that it has.
            reserve: Takes room for a row's result, and returns whether there was any.

        Raises:
            QueueFullError: If Redis or the quota has no room. The rows that were sent stay.
        """
        header = _header(self.batch)

        async def pages(deduplicator: Deduplicator) -> AsyncGenerator[list[QueuedRow]]:
            # A queued row may have duplicates to come, but an older release made other rows.
            async with aclosing(self._rows(0 if self.batch.input_bytes else num_queued)) as sized:
                async for page in sized:
                    sizes = {row.number: size for row, size in page}
                    rows = deduplicator.marked([row for row, _ in page])
                    rows = [row for row in rows if row.number > num_queued]
                    for count, row in enumerate(rows):
                        if not (row.original or reserve(sizes[row.number])):
                            yield rows[:count]
                            raise QueueFullError("the batch waits for room in its key's quota")
                    yield rows

        with closing(Deduplicator(header)) as deduplicator:
            await upload_pages(connection, header, pages(deduplicator), num_queued)

    async def as_aborted(self, job: JobStatus) -> AsyncGenerator[ResultPage]:
        """Yield results for the requests that never reached the batch's job."""
        async with aclosing(self._rows(job.submitted)) as pages:
            async for rows in pages:
                events: list[Event] = [{b"type": b"aborted", b"meta": row.meta} for row, _ in rows]
                yield ResultPage(job, JOB_INFO, rows[0].row.number, events)

    def _rows(self, num_skipped: int) -> AsyncGenerator[list[SizedRow]]:
        rules = _rules(self.batch)

        def steps() -> Iterator[SizedRow | None]:
            number = 0
            for record in self._records():
                number += record is not None
                if record is None or number <= num_skipped:
                    yield None
                else:
                    yield _row_within_limits(self.batch, rules, number, record)

        return self.parser.read(self.batch.owner, steps())

    def _records(self) -> Iterator[InputRecord | None]:
        """Yield the lines that are not blank, and None after each block, where a turn may end."""
        self.text.seek(0)
        lines_before = 0
        while block := self.text.read(_BLOCK_CHARACTERS):
            block += self.text.readline(MAX_ROW_CHARACTERS + 1)
            if not block.isspace() or len(block) > MAX_ROW_CHARACTERS:
                for record in read_json_lines(io.StringIO(block)):
                    yield record._replace(line=lines_before + record.line)
            lines_before += block.count("\n")
            while not block.endswith("\n") and (block := self.text.readline(_BLOCK_CHARACTERS)):
                lines_before += block.endswith("\n")  # the rest of a line that was too long
                yield None
            yield None


@asynccontextmanager
async def open_input(
    records: RecordStore, batch: Batch, parser: RoundRobinParser
) -> AsyncIterator[BatchInput]:
    """Copy the input to disk. The copy has no name, so not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as copy:
        async for data in read_content(records, batch.input_file_id, batch.input_chunks):
            await asyncio.to_thread(copy.write, data)
        copy.seek(0)
        # JSON is Unicode. Guessing at a legacy encoding would garble prompts, with nobody to warn.
        with io.TextIOWrapper(copy, json.detect_encoding(copy.read(4)), ERRORS) as text:
            yield BatchInput(batch, text, parser)


async def end_upload(connection: Connection, batch: Batch, num_queued: int) -> None:
    """Let the batch's job finish with the rows that it has."""
    await add_rows(connection, _header(batch), [], num_queued)


def _rules(batch: Batch) -> RowRules:
    priority = KeyLimits(batch.most_urgent_priority).priority(None, JOB_PRIORITY)
    envelope = Envelope.decode(batch.unset)._replace(tenant=batch.owner)
    params = envelope.read_params(batch.default_fields)
    taught = read_questions(batch.taught) if batch.taught else None
    return RowRules(
        params=params, envelope=envelope, priority=priority, is_openai=True, taught=taught
    )


def _header(batch: Batch) -> JobHeader:
    return JobPlan.of(_rules(batch), (), info=JOB_INFO, job_id=batch.id).header


def _row_within_limits(batch: Batch, rules: RowRules, number: int, line: InputRecord) -> SizedRow:
    row, size = rules.prepare(number, line), 0
    try:
        KeyLimits(batch.most_urgent_priority).priority(row.priority)
        if batch.max_answer_bytes and not row.rejection:
            size = line_answer_size(
                batch.endpoint,
                line.fields["body"],
                rules.params,
                batch.max_answer_bytes,
                rules.shared.heads,
                is_open=bool(rules.envelope.open_length),
            )
    except ValidationError as error:
        row = row._replace(payload=b"", rejection=error.message)
    return SizedRow(row, size + len(row.meta) + len(row.rejection) + _RESULT_BYTES)


class _LineChecker:
    def __init__(self, endpoint: str) -> None:
        self.model: str | None = None
        self.total = 0
        self.has_questions = False
        self._endpoint = endpoint
        self._lines_by_id: dict[bytes, int] = {}  # by digest, since an id may be huge

    def check(self, record: InputRecord) -> dict[str, Any] | None:
        self.total += 1
        if self.total > _MOST_REQUESTS:
            message = f"the file has more than {_MOST_REQUESTS:,} requests: split it"
            raise BatchFailedError(batch_fault("too_many_requests", message, record.line))
        if record.problem:
            advice = "the file must be UTF-8, with one JSON object on each line"
            cause = record.problem.partition(", such as")[0]  # its example is a job's row
            return batch_fault("invalid_json_line", f"{cause}; {advice}", record.line)
        try:
            custom_id, model = self._check_fields(record.fields)
        except ValidationError as error:
            return batch_fault("invalid_request", error.message, record.line, error.field)

        self.model = self.model or model
        self.has_questions |= "questions" in record.fields["body"]
        digest = hashlib.sha256(custom_id.encode()).digest()
        if (first := self._lines_by_id.setdefault(digest, record.line)) != record.line:
            message = f"custom_id must be unique, and line {first} has the same"
            return batch_fault("duplicate_custom_id", message, record.line, "custom_id")
        if model != self.model:
            rule = f"must be {self.model!r}, as on the lines before"
            message = invalid("model", model, rule).message
            return batch_fault("mismatched_model", message, record.line, "body.model")
        return None

    def _check_fields(self, fields: dict[str, Any]) -> tuple[str, str]:
        custom_id, body = fields.get("custom_id"), fields.get("body")
        if not isinstance(custom_id, str) or not custom_id:
            raise invalid("custom_id", custom_id, "must be text, and not empty")
        for name, wanted in (("method", "POST"), ("url", self._endpoint)):
            if fields.get(name) != wanted:
                raise invalid(name, fields.get(name), f"must be {wanted} in this batch")
        if not isinstance(body, dict):
            raise invalid("body", body, "must be an object")
        if not isinstance(model := body.get("model"), str) or not 0 < len(model) <= 4096:
            raise invalid("body.model", model, "must be a model's name")
        return check_text("custom_id", custom_id), check_text("body.model", model)
