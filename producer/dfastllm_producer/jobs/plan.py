"""A job as it is to be run: what its rows share, and the rows."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from dfastllm.api.validation import check_name
from dfastllm.broker.jobs import JobHeader, QueuedRow
from dfastllm.broker.wire import Event
from dfastllm_producer.inputs.column_types import python_type
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.rows import SAMPLE_ROWS, RowRules, check_reads_no_answers, check_table
from dfastllm_producer.jobs.tables import RowList, as_table, has_transform
from dfastllm_producer.jobs.template import find_column
from dfastllm_producer.outputs.columns import AnswerColumns


class JobPlan(NamedTuple):
    """What `run_job` and `upload` take.

    Attributes:
        header: What the rows share.
        rows: In order. They are read once, as they are needed.
        total: How many have no result yet, so that an autoscaler sees all the work that is left.
        leftovers: By row, the results that a killed run of the same requests left in Redis.
    """

    header: JobHeader
    rows: Iterable[QueuedRow]
    total: int = 0
    leftovers: Mapping[int, Event] = {}

    @classmethod
    def of(
        cls,
        rules: RowRules,
        rows: Iterable[QueuedRow],
        total: int = 0,
        info: JobInfo = JobInfo(),  # noqa: B008
        job_id: str | None = None,
    ) -> "JobPlan":
        """Plan some prepared rows, under a new id unless one is given."""
        job_id = f"job-{uuid.uuid4().hex[:16]}" if job_id is None else check_name("job_id", job_id)
        info = replace(
            info, num_choices=rules.params.n, expand=rules.expand, cells=rules.span_cells
        )
        header = JobHeader(job_id, rules.shared.encode(), info.encode(), rules.envelope.encode())
        return cls(header, rows, total)

    @classmethod
    def of_stream(cls, rows: Any, rules: RowRules, job_id: str | None) -> "JobPlan":
        """Plan the rows that a program gives, which may be readable only once."""
        if not has_transform(rows) and (table := as_table(rows)) is not None:
            rules = rules.for_columns(table.columns, table.float32_columns)
            rows = table.rows(table.columns)
            check_table(rules, table)
            first = [*islice(rows := iter(rows), 1)]
        else:  # a stream's columns are those of its first row
            listed = rows if isinstance(rows, Sequence) else None
            first = [*islice(rows := iter(rows), 1)]
            if rules.system and "{" in rules.system:
                rules = rules.for_columns(RowList(listed or first).columns)
            sample = [r for r in islice(listed or first, SAMPLE_ROWS) if isinstance(r, Mapping)]
            inputs = (row.get("input") for row in sample)
            check_reads_no_answers(rules, RowList(sample).columns, "the table", inputs)
        numbered = enumerate(chain(first, rows), start=1)
        prepared = (rules.prepare(n, rules.as_record(n, row)) for n, row in numbered)
        answers = AnswerColumns(rules.params, expand=rules.expand, cells=rules.span_cells).columns
        info = JobInfo(answers=answers, first_id_type=_id_type(rules, *first))
        return cls.of(rules, prepared, info=info, job_id=job_id)


def _id_type(rules: RowRules, row: Any = None) -> str:
    fields = {str(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}
    return python_type(fields.get(find_column(fields, rules.id_column) or ""))
