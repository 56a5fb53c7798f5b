"""Answers by the key of their request, in SQLite: in a file that lasts, or in one with no name."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgpack

from dfastllm.api.states import RequestState
from dfastllm.broker import wire
from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.requests import MAX_CALL_ITEMS, in_calls
from dfastllm.broker.row_wire import Signature
from dfastllm.broker.stats import WorkerInfo
from dfastllm.errors import DFastLLMError, ModelNotFoundError, ValidationError
from dfastllm_producer.jobs.migrate import migrate_resume_file
from dfastllm_producer.jobs.results import (
    JobInfo,
    Origin,
    RowResult,
    as_json,
    build_result,
    expanded,
    read_json,
)
from dfastllm_producer.on_disk import disk_full

_START = '{"id": '
_BEFORE_INPUT = '"error": null, "input": '  # inside a string, its quotes would be escaped
KEY_BYTES = 12  # among a billion requests, two share a key with a chance below 1e-11
# A page of rows costs an fsync and a call to Redis even if all are reused, so it fills a few calls.
PAGE_CALLS, _PAGE_BYTES = 4, 16 * 2**20
# Answers are only appended. Their index is made anew for each run and never synced, because random
# keys would dirty a page of the file for each row. Beyond its cache, it spills to an unnamed file.
_SCRATCH = """
PRAGMA temp_store = FILE; PRAGMA temp.journal_mode = MEMORY; PRAGMA temp.cache_size = -30000;
DROP TABLE IF EXISTS temp.usable; DROP TABLE IF EXISTS temp.counts;
DROP TABLE IF EXISTS temp.waiters;
CREATE TEMP TABLE usable (key BLOB PRIMARY KEY, answer INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE counts (key BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE waiters (key BLOB, number INTEGER, meta BLOB, PRIMARY KEY (key, number));
"""


class StoredAnswer(NamedTuple):
    """Its `content` is the output line of the row that asked, or else its event in msgpack.

    A line serves another row once its id and input are exchanged. That is quicker than to render
    one, and a resume file needs the line anyway.
    """

    content: str | bytes
    signature: str
    is_cut_off: int
    is_empty: int


_ANSWER = ", ".join(StoredAnswer._fields)
# An answer's id, and then its fields. A named tuple for each row would slow an update.
FoundAnswer: TypeAlias = tuple[int, str | bytes, str, int, int]


def pack_answer(info: JobInfo, result: RowResult, event: wire.Event) -> StoredAnswer:
    """Return the answer in a row's result."""
    is_plain = result.state is RequestState.COMPLETED and not (info.is_openai or info.expand)
    content = result.line() if is_plain else msgpack.packb(event)
    return StoredAnswer(
        content, result.signature or "", int(result.is_cut_off), int(result.is_empty)
    )


def reuse_answer(
    job_id: str, info: JobInfo, row: QueuedRow, found: FoundAnswer, origin: Origin
) -> RowResult:
    """Return the result that an answer gives another row. It counts no tokens."""
    answer_id, line, signature, is_cut_off, is_empty = found
    if isinstance(line, bytes):
        outcome = wire.decode_row_output(msgpack.unpackb(line))
        result = build_result(job_id, info, row.number, row.meta, outcome)
        return result._replace(tokens=0, origin=origin)
    (row_id, _, kept), _ = read_json(row.meta.decode())
    _, id_end = read_json(line, len(_START))
    input_start = line.index(_BEFORE_INPUT, id_end) + len(_BEFORE_INPUT)
    _, input_end = read_json(line, input_start)
    own = f"{_START}{as_json(row_id)}{line[id_end:input_start]}{as_json(kept)}{line[input_end:]}"
    if info.expand:
        fields = json.loads(own)
        own = as_json(fields | expanded(fields["text"]) | fields)
    counts = RequestState.COMPLETED, 0, is_cut_off, is_empty
    same_id = answer_id if own == line else 0
    return RowResult(row.number, own, *counts, None, (), origin, signature, same_id)


@dataclass
class Provenance:
    """Who gave a job's answers, which must all come from one model, config and chat template."""

    fingerprint: str | None = None
    signatures: set[str] = field(default_factory=set)
    checkpoint: str = ""

    def add(self, fingerprint: str, signature: str) -> None:
        """Note an answer."""
        if fingerprint != self.fingerprint or signature not in self.signatures:
            self.check(fingerprint, signature)
            self.fingerprint = fingerprint
            self.signatures.add(signature)

    def check(self, fingerprint: str, signature: str) -> None:
        """Raise if such a worker's answers must not be added."""
        templates = {Signature.decode(each).chat_template for each in (*self.signatures, signature)}
        if self.fingerprint not in (None, fingerprint):
            raise _changed(f"model has changed from {self.fingerprint} to {fingerprint}")
        if len(templates - {""}) > 1:
            raise _changed("chat template has changed")

    def check_worker(self, worker: WorkerInfo) -> None:
        """Raise if it must not go on with the job. Its precision may differ, as within a fleet."""
        self.check(worker.fingerprint, worker.signature)
        if len({self.checkpoint, worker.checkpoint} - {""}) > 1:
            raise _changed("model has another config.json or generation config")

    def note_signers(self, workers: Iterable[WorkerInfo]) -> None:
        """Check those that have given answers. A signature does not tell config from precision."""
        for worker in workers:
            if worker.signature in self.signatures:
                self.check_worker(worker)
                self.checkpoint = worker.checkpoint or self.checkpoint


def _changed(change: str) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"the queue's {change}, and answers are never mixed: bring the first back, or answer "
        "every row anew (for `dfastllm run`, with --update)"
    )


class AnswerStore:
    """One run's view of a database. It finds this run's answers, and those that `reuse` allows.

    A failure is kept like an answer, for the row's duplicates. It has no signature, so no later run
    finds it.

    Attributes:
        provenance: Of the job's answers.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_SCRATCH)
        self.provenance = Provenance()
        self._num_earlier = self._last_id()
        self._largest = 1

    @property
    def has_answers(self) -> bool:
        """Whether an earlier run left any."""
        return self._num_earlier > 0

    @property
    def page_rows(self) -> int:
        """How many answers to get at a time, so that they take little memory."""
        return max(1, min(PAGE_CALLS * MAX_CALL_ITEMS, _PAGE_BYTES // self._largest))

    def reuse(self, signatures: Collection[str]) -> None:
        """Let `get` find the earlier answers that have one of these signatures."""
        signed = [signature for signature in signatures if signature]
        rows = f"FROM answers WHERE signature IN ({placeholders(signed)})"
        self._database.execute(f"REPLACE INTO usable SELECT key, id {rows}", signed)
        query = f"SELECT max(length(CAST(content AS BLOB))) {rows}"
        self._largest = self._database.execute(query, signed).fetchone()[0] or 1

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[FoundAnswer, Origin]]:
        """Return the answers that are known for some keys."""
        query = (
            f"SELECT usable.key, id, {_ANSWER} FROM usable JOIN answers ON id = answer "
            "WHERE usable.key"
        )
        return {
            row[0]: (row[1:], "stored" if row[1] <= self._num_earlier else "duplicate")
            for row in self._select_in(query, keys)
        }

    def put(self, answers: Mapping[int, tuple[bytes, StoredAnswer]]) -> None:
        """Add the keys and the answers of some rows. They last from the next commit."""
        self._largest = max([self._largest, *(len(each.content) for _, each in answers.values())])
        last, rows = self._last_id(), [(key, *answer) for key, answer in answers.values()]
        query = f"INSERT INTO answers (key, {_ANSWER}) VALUES (?, ?, ?, ?, ?)"
        self._database.executemany(query, rows)
        query = "REPLACE INTO usable SELECT key, id FROM answers WHERE id > ?"
        self._database.execute(query, (last,))

    def commit(self) -> None:
        """Make what was added durable."""
        self._database.commit()

    def count(self, keys: Sequence[bytes]) -> list[int]:
        """Return how often each key has been given in this run, up to and with that time."""
        totals, counts = dict(self._select_in("SELECT key, count FROM counts WHERE key", keys)), []
        for key in keys:
            totals[key] = totals.get(key, 0) + 1
            counts.append(totals[key])
        self._database.executemany("REPLACE INTO counts VALUES (?, ?)", totals.items())
        return counts

    def add_waiters(self, rows: Sequence[tuple[bytes, QueuedRow]]) -> None:
        """Set rows aside until their keys are answered. Any number may wait for one."""
        values = [(key, row.number, row.meta) for key, row in rows]
        self._database.executemany("INSERT INTO waiters VALUES (?, ?, ?)", values)

    def take_waiters(self, key: bytes, count: int) -> list[QueuedRow]:
        """Remove and return some of the rows that wait for a key, without their payloads."""
        query = "SELECT number, meta FROM waiters WHERE key = ? ORDER BY number LIMIT ?"
        with closing(self._database.execute(query, (key, count))) as cursor:
            rows = [QueuedRow(number, 0, b"", meta) for number, meta in next(in_calls(cursor), [])]
        if rows:
            query = "DELETE FROM waiters WHERE key = ? AND number <= ?"
            self._database.execute(query, (key, rows[-1].number))
        return rows

    def finished(self, first: int, last: int) -> Collection[int]:
        """Return the numbers, in a range, of the rows that need no result."""
        return ()

    def _select_in(self, query: str, keys: Sequence[bytes]) -> Iterator[Any]:
        """Before version 3.32, SQLite takes only 999 values in a query."""
        for start in range(0, len(keys), MAX_CALL_ITEMS):
            some = keys[start : start + MAX_CALL_ITEMS]
            yield from self._database.execute(f"{query} IN ({placeholders(some)})", some)

    def _last_id(self) -> int:
        return int(self._database.execute("SELECT max(id) FROM answers").fetchone()[0] or 0)


def connect(path: Path | None) -> sqlite3.Connection:
    """Open a resume file, which only one process can; or else a temporary database."""
    database = sqlite3.connect(path or "", timeout=1, check_same_thread=False)
    try:
        # Exclusive locking keeps a second run out, and lets WAL work on a network drive.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        migrate_resume_file(database, path)
        database.executescript("PRAGMA main.journal_mode = WAL; PRAGMA synchronous = FULL;")
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def explaining_errors(path: Path | None, cure: str) -> Iterator[None]:
    """Raise SQLite's errors as ours. `cure` is for a file that is damaged, or of another kind."""
    name = path or "the job's temporary file"
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", None)
        # SQLite reports a quota, or a limit on a file's size, as a failed write.
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
            raise disk_full(name, error) from None
        if code == sqlite3.SQLITE_BUSY:
            raise ValidationError(f"another run is writing {name}", field="output") from None
        advice = "" if isinstance(error, sqlite3.OperationalError) else f"; {cure}"
        raise DFastLLMError(f"cannot use {name}: {error}{advice}") from None


def placeholders(values: Collection[object]) -> str:
    """Return a query's placeholders for some values."""
    return ",".join("?" * len(values))
