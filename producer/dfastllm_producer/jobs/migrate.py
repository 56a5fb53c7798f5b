"""Opens the resume files and the uploads of releases 0.1 and 0.2. No other code knows of them.

They recorded `reading`, a version of the rules by which columns were read. It becomes the rules.
"""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dfastllm.api.defaults import STORED_DEFAULTS, with_defaults
from dfastllm.api.params import SamplingParams, clean_params
from dfastllm.api.validation import check_name
from dfastllm.broker import jobs, wire
from dfastllm.broker.jobs import JobHeader
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.row_wire import SharedMessage
from dfastllm.errors import NotFoundError, ValidationError
from dfastllm_producer.inputs.listing import ListingRules
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.row_settings import ColumnRules

FORMAT_VERSION = 2
_TABLES = (
    "facts (name TEXT PRIMARY KEY, value TEXT)",
    "rows (number INTEGER PRIMARY KEY, state TEXT, is_cut_off INTEGER, is_empty INTEGER, "
    "error TEXT, line TEXT)",
    "answers (id INTEGER PRIMARY KEY, key BLOB, signature TEXT, is_cut_off INTEGER, "
    "is_empty INTEGER, content BLOB)",
)
_SETTINGS_OF_0_1 = """prompt messages priority n max_tokens temperature top_p top_k seed stop
    stop_token_ids ignore_eos presence_penalty frequency_penalty repetition_penalty logprobs suffix
    json_schema regex one_of mode steps block_length confidence_threshold remasking cache
    max_parallel_tokens""".split()  # noqa: SIM905
_LISTING_OF_0_2 = ListingRules(r"(^|/)(README|LICENSE)[^/]*$|\.md$", has_whole_partitions=True)


def migrate_resume_file(database: sqlite3.Connection, path: Path | None) -> None:
    """Bring a new or an older file to today's format, in one transaction."""
    with database:
        database.execute("BEGIN EXCLUSIVE")
        [version] = database.execute("PRAGMA user_version").fetchone()
        names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if names and "facts" not in names:
            raise sqlite3.DatabaseError("it is another program's database")
        if version > FORMAT_VERSION:
            raise ValidationError(f"{path} has format version {version}: upgrade dfastllm")
        if version == FORMAT_VERSION:
            return
        for table in _TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        database.execute("ALTER TABLE rows ADD answer INTEGER")  # which holds its line
        if database.execute("SELECT 1 FROM rows LIMIT 1").fetchone():
            facts = {n: json.loads(value) for n, value in database.execute("SELECT * FROM facts")}
            # Their rows have no keys, so they stay in this output, and are never reused.
            added = {"column_rules": _column_rules(facts)._asdict(), "signatures": [""]}
            rows = [(name, json.dumps(value)) for name, value in added.items()]
            database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)
        # What their job left in Redis may answer rows that today's readers would not make.
        database.execute("DELETE FROM facts WHERE name IN ('reading', 'job_id', 'job_terms')")
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


class BegunUpload(NamedTuple):
    """What an older release began under a job's id. With the defaults, it began nothing.

    Attributes:
        header: As it is stored.
        column_rules: Those that the rest of its rows must be read by.
        num_rows: Its first rows, which are all in Redis.
    """

    header: JobHeader | None = None
    column_rules: ColumnRules = ColumnRules()
    num_rows: int = 0

    def params(self, given: SamplingParams | None) -> SamplingParams:
        """Return a program's parameters, with the defaults that the upload was begun with."""
        params = clean_params(given)
        older = with_defaults(params, STORED_DEFAULTS)
        is_same = self.header and SharedMessage.decode(self.header.shared).params == older
        return older if is_same else params

    def continued(self, header: JobHeader) -> JobHeader:
        """Return a header in the bytes that Redis has, if it is of the same job."""
        if self.header and _essentials(header.info) == _essentials(self.header.info):
            return header._replace(info=self.header.info)
        return header


async def begun_upload(connection: Connection, job_id: str | None) -> BegunUpload:
    """Look at the job that an upload would add to."""
    if job_id is None:
        return BegunUpload()
    try:
        status, info, _ = await jobs.read_rows(connection, check_name("job_id", job_id))
    except NotFoundError:
        return BegunUpload()
    if "version" in (fields := wire.unpack(info)):
        return BegunUpload()
    if (shared := await jobs.read_shared(connection, job_id)) is None:
        return BegunUpload()
    num_rows = status.last_row if status.submitted == status.last_row else 0
    return BegunUpload(JobHeader(job_id, shared, info), _column_rules(fields), num_rows)


def _column_rules(stored: Mapping[str, Any]) -> ColumnRules:
    names = stored.get("columns") or ()  # both releases wrote a sheet's in lower case
    if stored.get("reading", 1) == 1:
        return ColumnRules(_SETTINGS_OF_0_1, has_plain_slots=True, output_names=names)
    return ColumnRules(output_names=names, copies_text=True, listing=_LISTING_OF_0_2)


def _essentials(info: bytes) -> JobInfo:
    """Leave out what only shapes an output, which each release records in its own way."""
    hints: dict[str, Any] = {"id_type": None, "input_types": None, "file_digests": ()}
    return replace(JobInfo.decode(info), has_bom=False, answers=(), first_id_type="", **hints)
