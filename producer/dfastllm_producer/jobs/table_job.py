"""A job whose rows come from a table, and whose answers are added to it."""

import hashlib
import os
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dfastllm.api.states import RequestState
from dfastllm.api.validation import invalid
from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.stats import serving_workers
from dfastllm.errors import GenerationError
from dfastllm_producer.client.loop_thread import Invoke, invoke_here
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.job_file import warn_of_plain_text
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import Origin, describe_reuse
from dfastllm_producer.jobs.rows import RowRules, check_table
from dfastllm_producer.jobs.runner import run_job
from dfastllm_producer.jobs.stores import AnswerStore, connect, explaining_errors
from dfastllm_producer.jobs.tables import RowList, as_table
from dfastllm_producer.jobs.template import find_column
from dfastllm_producer.outputs.columns import AnswerColumns, TableLayout, free_name, typed_cell
from dfastllm_producer.progress import Advance

_FIRST_COLUMNS = ("text", "finish_reason", "error", "choices")


class TableJob:
    """Checks its columns at once. The columns that no request needs never leave the process."""

    def __init__(self, rows: Any, rules: RowRules) -> None:
        table = as_table(rows)
        self._table = table = RowList(rows) if table is None else table
        self._rules = rules = rules.for_columns(
            table.columns, table.float32_columns, keep_columns=[]
        )
        self.total = len(table)
        if self.total:
            check_table(rules, table)
        used = [c for c in table.columns if rules.request_field(c) or rules.fills_a_slot(c)]
        used += {find_column(table.columns, "id") or ""} - {"", *used}  # a sample stays with its id
        self._plan = JobPlan.of(rules, self._prepared(used), self.total)
        self._answers = AnswerColumns(rules.params, expand=rules.expand, cells=rules.span_cells)
        self._may_warn = False
        self._results: dict[int, dict[str, Any]] = {}
        self._origins = Counter[Origin]()

    @contextmanager
    def storing(
        self, session: Session, resume: str | os.PathLike[str] | None, *, reports: bool
    ) -> Iterator[None]:
        """Keep the answers of the block's `run`, so that if it raises, the same call goes on."""
        if not isinstance(resume, str | os.PathLike | None) or resume == "":
            raise invalid("resume", resume, "must be the path of a file")
        path = None if resume is None else Path(resume).expanduser().absolute()
        with (
            explaining_errors(path, "give resume another path"),
            closing(connect(path)) if path else self._remembered(session) as database,
        ):
            self._store = AnswerStore(database)
            yield
        if reports and (reuse := describe_reuse(self._origins)):
            print(f"{self.total:,} rows: {reuse}".ljust(60), file=sys.stderr)

    async def run(self, session: Session, advance: Advance, invoke: Invoke = invoke_here) -> None:
        """Run it. `invoke` calls `advance` with what is newly done, which may be nothing."""
        if not self.total:
            return
        has_warned = False
        async with aclosing(run_job(session, self._plan, self._store)) as batches:
            async for batch in batches:
                self._store.commit()
                if any(result.state == RequestState.ABORTED for result in batch):
                    raise GenerationError(f"job {self._plan.header.job_id} was aborted")
                self._results |= {result.number: result.row for result in batch}
                self._origins.update(result.origin for result in batch)
                if self._may_warn and not has_warned:
                    workers, _ = await serving_workers(session.connection)
                    has_warned = warn_of_plain_text(workers, "chat=True")
                await invoke(partial(advance, len(batch), sum(result.tokens for result in batch)))

    def answered(self) -> Any:
        """Return the table with its answers."""
        rows = [self._results[number] for number in range(1, self.total + 1)]
        columns = {
            column.name: (column.type, [typed_cell(column.value(row), column.type) for row in rows])
            for column in TableLayout(None, self._answers.columns).columns(_FIRST_COLUMNS)
        }
        if not any(columns["choices"][1]):
            del columns["choices"]
        renames: dict[str, str] = {}
        for name in filter(columns.__contains__, self._table.columns):
            taken = {*columns, *self._table.columns, *renames.values()}
            renames[name] = free_name(name, taken, "input_")
        return self._table.extended(renames, columns)

    @contextmanager
    def _remembered(self, session: Session) -> Iterator[sqlite3.Connection]:
        """A call that returns forgets its answers, so the next one draws its samples anew."""
        call = hashlib.sha256(self._plan.header.shared + b"%d" % self.total).digest()
        database = session.interrupted_runs.pop(call, None) or connect(None)
        try:
            yield database
        except BaseException:
            if session.interrupted_runs.setdefault(call, database) is not database:
                database.close()
            raise
        database.close()

    def _prepared(self, columns: list[str]) -> Iterator[QueuedRow]:
        rules = self._rules
        for number, row in enumerate(self._table.rows(columns), start=1):
            record = rules.as_record(number, row)
            self._may_warn |= rules.is_plain_text(record.fields)
            if not self._answers.is_full and (params := rules.own_params(record.fields)):
                self._answers.add(params)
            yield rules.prepare(number, record)
