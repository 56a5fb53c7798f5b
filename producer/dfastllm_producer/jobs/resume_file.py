"""The resume file beside an output: an SQLite database of the finished rows and their answers.

It is the truth, and the output is written from it. So whatever a crash did to the output is
mended, and rows that finish ahead of a slow one wait on disk rather than in memory.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeAlias

from dfastllm.api.params import JSON_FIELDS, SamplingParams
from dfastllm.errors import ValidationError
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.results import RowResult, Summary, is_outdated
from dfastllm_producer.jobs.row_settings import ColumnRules
from dfastllm_producer.jobs.stores import (
    AnswerStore,
    Provenance,
    StoredAnswer,
    connect,
    explaining_errors,
)
from dfastllm_producer.on_disk import OutputFile, StorageError
from dfastllm_producer.outputs.columns import AnswerColumn, TableLayout
from dfastllm_producer.outputs.writers import OutputFormat, is_start_of

# What a run does with the rows that an earlier one finished.
Mode: TypeAlias = Literal["resume", "retry", "update", "overwrite"]

SUFFIX = ".resume"
_LAYOUT_FIELDS = TableLayout._fields[2:]
_PAGE_ROWS = 256
_PAGE_CHARACTERS = 2**22


class ResumeFile(AnswerStore):
    """One output's finished rows.

    Its metadata is in the table `facts`. During an update, `replaces` there is the digest of the
    old output. That stays in its place until the new one, which is written to `draft`, is complete.
    """

    def __init__(self, database: sqlite3.Connection, output: Path) -> None:
        super().__init__(database)
        self._output = output
        self._answer_ids: dict[int, int] = {}  # of the rows that were put, until they are stored
        entries = database.execute("SELECT * FROM facts")
        self._metadata = metadata = {name: json.loads(value) for name, value in entries}
        self.provenance = Provenance(
            metadata.get("fingerprint"),
            {*metadata.get("signatures", ())},
            metadata.get("checkpoint", ""),
        )

    @property
    def job_id(self) -> str | None:
        """The last run's job, which is still in Redis if that run was killed."""
        return self._metadata.get("job_id")

    @property
    def max_tokens(self) -> Any:
        """The setting that it was begun with, if it records one."""
        return self._metadata.get("settings", {}).get("max_tokens")

    @property
    def column_rules(self) -> ColumnRules:
        """Those that its rows were read by."""
        return ColumnRules(**self._metadata.get("column_rules", {}))

    @property
    def is_updating(self) -> bool:
        """Whether the output is still an earlier run's."""
        return bool(self._metadata.get("replaces"))

    @property
    def draft(self) -> Path:
        """Where an update writes."""
        target = self._output.resolve()
        return target.with_name(f"{target.name}{SUFFIX}-draft")

    @property
    def _layout(self) -> TableLayout:
        metadata = self._metadata
        answers = [AnswerColumn(*column) for column in metadata.get("answers", ())]
        rest = {name: metadata[name] for name in _LAYOUT_FIELDS if name in metadata}
        return TableLayout(metadata.get("columns"), answers, **rest)

    def keeps_rows(
        self, mode: Mode, settings: Mapping[str, Any], format: OutputFormat, file: JobFile
    ) -> bool:
        """Return whether a run would go on with the finished rows. It changes nothing.

        Raises:
            ValidationError: If the run would mix answers, or lose something that the output holds.
        """
        if mode == "overwrite":
            return False
        # A file that does not record the system's slots is trusted with them.
        before = {"system slots": settings["system slots"]} | self._metadata.get("settings", {})
        changed, total = _differences(settings, before), file.total
        [last] = self._database.execute("SELECT coalesce(max(number), 0) FROM rows").fetchone()
        answered = self._database.execute("SELECT 1 FROM rows WHERE state != 'failed' LIMIT 1")
        if changed and not answered.fetchone():  # errors are nothing to keep apart, or to keep
            last = 0
        if mode != "update" and (last or self.is_updating):
            may_shift = last and "input" not in changed and is_outdated(self.provenance.signatures)
            if may_shift and file.has_shifted(
                self._metadata["total"], last, *self._page(last, last)
            ):
                changed.append("input")
            if refused := [n for n in changed if n not in SamplingParams.model_fields]:
                raise self.refusal(f"a different {', '.join(dict.fromkeys(refused))}")
            if changed and mode != "retry":
                retry = "; --retry-failed runs the failed and the unfinished rows with it"
                raise self.refusal(f"a different {', '.join(changed)}", retry)
            if last > total and self._output.exists():
                raise self.refusal(f"at least {last:,} rows, more than --limit")
        if mode == "update" and file.limit and last > total and "" in self.provenance.signatures:
            raise ValidationError(
                f"the answers in {self._output} cannot be reused, so an update of only its first "
                "rows would lose the others: leave out --limit, or write to another file",
                field="limit",
            )
        self._check_unedited(format)
        return mode != "update" and (bool(last) or not changed)

    def refusal(self, difference: str, more_advice: str = "") -> ValidationError:
        """Return the error for answers that must not be mixed with new ones."""
        return ValidationError(
            f"{self._output} was begun with {difference}: go back to that to resume, give --update "
            "to keep the answers that still hold and run the rest, or start anew with "
            f"--overwrite{more_advice}",
            field="output",
        )

    def begin(
        self,
        mode: Mode,
        settings: Mapping[str, Any],
        layout: TableLayout,
        total: int,
        keeps_rows: bool,
    ) -> TableLayout:
        """Record a run under a new job id, and return the shape to write its output in."""
        if keeps_rows:  # no column moves or goes, and no mark appears
            layout = self._layout.extended(layout)
        is_update = mode == "update" or (self.is_updating and mode != "overwrite")
        if not (replaces := _digest(self._output) if is_update else None):
            OutputFile(str(self._output)).close()  # first, so no answer outlives its record
        with self._database:
            if mode == "overwrite":
                self._database.execute("DELETE FROM answers")
                self._num_earlier = 0
            if not keeps_rows:
                self._database.execute("DELETE FROM rows")
                self.provenance = Provenance()
                self._set_metadata(fingerprint=None, signatures=[], checkpoint="", column_rules={})
            elif mode == "retry":
                self._database.execute("DELETE FROM rows WHERE state = 'failed'")
            self._set_metadata(settings=settings, total=total, replaces=replaces)
            self._set_metadata(columns=layout.inputs, answers=layout.answers)
            self._set_metadata(**{name: getattr(layout, name) for name in _LAYOUT_FIELDS})
            self._set_metadata(job_id=f"run-{uuid.uuid4().hex[:16]}")
        return layout

    def end_update(self) -> None:
        """Put the complete draft in the old output's place."""
        if _digest(self._output) not in (None, self._metadata["replaces"]):
            raise StorageError(f"{self._output} was edited during the update: move it away")
        with self.draft.open("ab") as file:
            os.fsync(file.fileno())
        self.draft.replace(self._output.resolve())
        with self._database:
            self._set_metadata(replaces=None)

    def start_draft(self) -> Path:
        """Return the draft, which is no more widely readable than the output."""
        self.draft.unlink(missing_ok=True)
        self.draft.touch()
        shutil.copymode(self._output, self.draft)
        return self.draft

    def finished(self, first: int, last: int) -> Collection[int]:
        """See `AnswerStore`."""
        query = "SELECT number FROM rows WHERE number BETWEEN ? AND ?"
        return {number for (number,) in self._database.execute(query, (first, last))}

    def put(self, answers: Mapping[int, tuple[bytes, StoredAnswer]]) -> None:
        """See `AnswerStore`. A row whose answer is its line need not store that again."""
        ids = enumerate(answers.items(), start=self._last_id() + 1)
        self._answer_ids |= {row: n for n, (row, (_, each)) in ids if type(each.content) is str}
        super().put(answers)

    def store(self, results: Sequence[RowResult]) -> None:
        """Add results durably, with their answers."""
        ids = self._answer_ids | {r.number: r.answer_id for r in results if r.answer_id}
        self._answer_ids = {}
        rows = [
            (r.number, *r.tally, "" if r.number in ids else r.line(), ids.get(r.number, 0))
            for r in results
        ]
        signatures = sorted(self.provenance.signatures)
        with self._database:
            if signatures != self._metadata.get("signatures", []):
                self._set_metadata(fingerprint=self.provenance.fingerprint, signatures=signatures)
                self._set_metadata(checkpoint=self.provenance.checkpoint)
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def pages(self, first: int, last: int) -> Iterator[list[str]]:
        """Yield the output's lines from row `first` on, up to the first that is missing."""
        while lines := self._page(first, last):
            yield lines
            first += len(lines)

    def summary(self, last: int) -> Summary:
        """Count the stored rows up to a number."""
        summary = Summary()
        kinds = "state, is_cut_off, is_empty, error"
        query = f"SELECT {kinds}, count(*) FROM rows WHERE number <= ? GROUP BY {kinds}"
        for row in self._database.execute(f"{query} ORDER BY min(number)", (last,)):
            summary.add(*row)
        return summary

    def _page(self, first: int, last: int) -> list[str]:
        query = (
            "SELECT number, coalesce(content, line) FROM rows LEFT JOIN answers ON id = answer "
            "WHERE number BETWEEN ? AND ? ORDER BY number"
        )
        lines: list[str] = []
        size = 0
        for number, line in islice(self._database.execute(query, (first, last)), _PAGE_ROWS):
            if number != first + len(lines) or size > _PAGE_CHARACTERS:
                break
            lines.append(line)
            size += len(line)
        return lines

    def _check_unedited(self, format: OutputFormat) -> None:
        if not self._output.exists():
            return
        if self.is_updating and _digest(self._output) == self._metadata["replaces"]:
            return
        pages = self.pages(1, self._metadata.get("total", 0))
        if not is_start_of(self._output, format, self._layout, pages):
            raise ValidationError(
                f"{self._output} has been edited, and would be written over: move it away, and it "
                "is rebuilt from the stored answers; or start anew with --overwrite",
                field="output",
            )

    def _set_metadata(self, **metadata: Any) -> None:
        self._metadata.update(metadata)
        rows = [(name, json.dumps(value)) for name, value in metadata.items()]
        self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


def _differences(settings: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
    """A model writes a schema's properties in their order, so in JSON the order counts."""
    now = json.loads(json.dumps(settings))
    return [
        name
        for name in {**now, **before}
        if now.get(name) != before.get(name)
        or (name in JSON_FIELDS and json.dumps(now.get(name)) != json.dumps(before.get(name)))
    ]


def _digest(path: Path) -> str | None:
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_not_resumable(output: Path) -> None:
    """Refuse to let anything else write where `run` keeps its answers."""
    for path in (output, output.resolve()):
        if (resume := path.with_name(path.name + SUFFIX)).exists():
            raise ValidationError(
                f"{output} is the output of `dfastllm run`: choose another, or delete {resume} to "
                "give up that run's answers",
                field="output",
            )


@contextmanager
def open_resume_file(output: Path, *, overwrite: bool) -> Iterator[ResumeFile]:
    """Open an output's resume file. If a run fails before its first row, nothing is left behind."""
    path = output.with_name(output.name + SUFFIX)
    had_output = output.exists()
    if had_output and output.stat().st_size and not path.exists() and not overwrite:
        message = (
            f"{output} exists, with no {path.name} to resume from: pass --overwrite to replace it"
        )
        raise ValidationError(message, field="output")
    with explaining_errors(path, "--overwrite starts anew"):
        try:
            database = connect(path)
        except sqlite3.DatabaseError as error:
            if not overwrite or isinstance(error, sqlite3.OperationalError):
                raise
            path.unlink()
            database = connect(path)
        resume_file = ResumeFile(database, output)
        try:
            yield resume_file
        finally:
            resume_file.draft.unlink(missing_ok=True)
            work = (
                "SELECT 1 FROM rows UNION ALL SELECT 1 FROM answers UNION ALL SELECT 1 FROM facts"
            )
            is_unused = not database.execute(
                f"{work} WHERE name = 'total' AND value = '0'"
            ).fetchone()
            has_begun = database.execute("SELECT 1 FROM facts LIMIT 1").fetchone()
            database.close()
            if is_unused and not had_output:
                output.unlink(missing_ok=True)
            if is_unused and not (had_output and has_begun):
                path.unlink(missing_ok=True)
