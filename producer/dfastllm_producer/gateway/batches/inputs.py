"""From a batch's input file to a job. The lines are parsed on a thread, from a copy on disk."""

import asyncio
import hashlib
import io
import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import IO, Any, NamedTuple

from dfastllm.broker.connection import Connection
from dfastllm.broker.gateway.records import RecordStore
from dfastllm.errors import ValidationError
from dfastllm.params import SamplingParams
from dfastllm.validation import check_text, invalid
from dfastllm_producer.files import encoding
from dfastllm_producer.files.json_files import read_json_lines
from dfastllm_producer.files.records import InputRecord
from dfastllm_producer.gateway.batches.batch import Batch, BatchFailedError
from dfastllm_producer.gateway.files import read_content
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.upload import Upload, job_header
from dfastllm_producer.openai.errors import batch_fault

JOB_INFO = JobInfo(is_openai=True, place="line")

_MOST_REQUESTS = 50_000
_MOST_FAULTS = 20


class InputSummary(NamedTuple):
    """What a sound input holds."""

    model: str
    total: int


@asynccontextmanager
async def open_input(records: RecordStore, batch: Batch) -> AsyncIterator[IO[str]]:
    """Yield the input as text. The copy has no name, so not even SIGKILL leaves it behind."""
    with tempfile.TemporaryFile() as copy:
        async for data in read_content(records, batch.input_file_id, batch.input_chunks):
            await asyncio.to_thread(copy.write, data)
        copy.seek(0)
        # JSON is Unicode. Guessing at a legacy encoding would garble prompts, with nobody to warn.
        with io.TextIOWrapper(copy, json.detect_encoding(copy.read(4)), encoding.ERRORS) as text:
            yield text


def check_input(text: IO[str], endpoint: str) -> InputSummary:
    """Find what spoils the file as a whole. A fault inside a `body` fails only its request.

    Raises:
        BatchFailedError: With the first faulty lines.
    """
    checker, faults, total = _LineChecker(endpoint), [], 0
    for total, record in enumerate(_records(text), start=1):
        if total > _MOST_REQUESTS:
            message = f"the file has more than {_MOST_REQUESTS:,} requests: split it"
            raise BatchFailedError(batch_fault("too_many_requests", message, record.line))
        if found := checker.check(record):
            faults.append(found)
            if len(faults) == _MOST_FAULTS:
                break
    if faults:
        raise BatchFailedError(*faults)
    if checker.model is None:
        raise BatchFailedError(batch_fault("empty_file", "the file has no requests"))
    return InputSummary(checker.model, total)


async def upload_job(connection: Connection, batch: Batch, text: IO[str]) -> None:
    """Send the requests as a job. Rows that an earlier try sent are left as they are."""
    rules = RowRules(params=SamplingParams(**batch.default_fields), is_openai=True)
    rows = (rules.prepare(number, record) for number, record in enumerate(_records(text), start=1))
    upload = Upload(job_header(batch.id, rules, JOB_INFO), rows)
    parts = upload.parts()
    while part := await asyncio.to_thread(next, parts, None):
        await upload.send(connection, part)


def _records(text: IO[str]) -> Iterator[InputRecord]:
    text.seek(0)
    return read_json_lines(text)


class _LineChecker:
    def __init__(self, endpoint: str) -> None:
        self.model: str | None = None
        self._endpoint = endpoint
        self._lines_by_id: dict[bytes, int] = {}  # by digest, since an id may be huge

    def check(self, record: InputRecord) -> dict[str, Any] | None:
        if record.problem:
            advice = "the file must be UTF-8, with one JSON object on each line"
            cause = record.problem.partition(", such as")[0]  # its example is a job's row
            return batch_fault("invalid_json_line", f"{cause}; {advice}", record.line)
        try:
            custom_id, model = self._check_fields(record.fields)
        except ValidationError as error:
            return batch_fault("invalid_request", error.message, record.line, error.field)

        self.model = self.model or model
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
