"""Sending a whole job to Redis, in parts of bounded size."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from dfastllm.broker import jobs
from dfastllm.broker.connection import Connection
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.requests import in_calls
from dfastllm.errors import DFastLLMError
from dfastllm.validation import check_name
from dfastllm_producer.files.columns import AnswerColumn, merge_columns
from dfastllm_producer.jobs.answer_columns import answer_columns
from dfastllm_producer.jobs.column_checks import check_columns
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.tables import RowList, as_table


class UploadPart(NamedTuple):
    """Some rows. The last part has none, and gives the total."""

    rows: list[QueuedRow]
    total: int | None = None


def job_header(job_id: str | None, rules: RowRules, info: JobInfo) -> JobHeader:
    """Return a job's constant part, under a new id unless one is given."""
    job_id = f"job-{uuid.uuid4().hex[:16]}" if job_id is None else check_name("job_id", job_id)
    info = replace(info, num_choices=rules.params.n, expand=rules.expand)
    return JobHeader(job_id, rules.shared.encode(), info.encode())


@dataclass(frozen=True)
class Upload:
    """A job on its way. Sending it again adds only the rows that are missing."""

    header: JobHeader
    rows: Iterable[QueuedRow]

    @classmethod
    def of_rows(cls, rows: Any, rules: RowRules, job_id: str | None) -> "Upload":
        """Plan the upload of rows that a program gives."""
        if (table := as_table(rows)) is not None:
            rules, rows = rules.for_columns(table.columns), table.rows(table.columns)
            check_columns(rules, table.columns, "the table", dashes="")
        elif rules.system and "{" in rules.system:  # a stream's columns are those of its first row
            seen = rows if isinstance(rows, Sequence) else [*islice(rows := iter(rows), 1)]
            rules = rules.for_columns(RowList(seen).columns)
            rows = rows if seen is rows else chain(seen, rows)
        prepared = (rules.prepare(n, rules.as_record(n, row)) for n, row in enumerate(rows, 1))
        columns: dict[tuple[str, ...], AnswerColumn] = {}
        merge_columns(columns, answer_columns(rules.params, expand=rules.expand))
        return cls(job_header(job_id, rules, JobInfo(answers=[*columns.values()])), prepared)

    def parts(self) -> Iterator[UploadPart]:
        """Read the rows, and yield what to send."""
        total = 0
        for rows in in_calls(self.rows):
            total += len(rows)
            yield UploadPart(rows)
        yield UploadPart([], total)

    @contextmanager
    def naming_its_job(self) -> Iterator[None]:
        """Tell whoever gets an error which job is left half sent, since its id may be our own."""
        job_id = self.header.job_id
        try:
            yield
        except BaseException as error:
            if isinstance(error, DFastLLMError):
                error.request_id = job_id
            error.add_note(f"Submit again with job_id={job_id!r} to go on, or delete that job.")
            raise

    async def send(self, connection: Connection, part: UploadPart) -> None:
        """Send one part."""
        await jobs.add_rows(connection, self.header, *part)
