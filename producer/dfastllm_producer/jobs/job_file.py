"""An input file with its rules, checked as a whole before any work is done."""

import json
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from dfastllm.api.prompts import is_chat
from dfastllm.broker.jobs import QueuedRow
from dfastllm.broker.stats import WorkerInfo
from dfastllm.errors import ValidationError
from dfastllm_producer.inputs.column_types import is_float32, kind_of, of_kinds
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.inputs.records import InputRecord, column_key
from dfastllm_producer.jobs.results import JobInfo
from dfastllm_producer.jobs.row_settings import PROMPT_COLUMNS, ColumnRules
from dfastllm_producer.jobs.rows import SAMPLE_ROWS, RowRules, check_columns
from dfastllm_producer.jobs.template import Template, find_column
from dfastllm_producer.outputs.columns import AnswerColumns

logger = logging.getLogger(__name__)

_MOST_COLUMNS = 1000
_MOST_SHAPES = 64
_MOST_DIGESTS = 2000
_PLAIN_TEXT_WITHIN_ROWS = 1000
_FIRST_REPEAT = """
SELECT id, line FROM ids WHERE id = (SELECT id FROM ids GROUP BY id HAVING count(*) > 1 LIMIT 1)
ORDER BY line LIMIT 2
"""


class JobFile:
    """Reads through an input, in bounded memory, to count its rows and find what spoils them all.

    Attributes:
        source: The files.
        rules: The caller's, completed by what the file turned out to be.
        limit: The most rows to take.
        total: Rows, after `limit`.
        info: What the output needs to know.
        may_warn: Some rows are plain text, and no worker has been seen yet.
    """

    def __init__(self, source: Inputs, rules: RowRules, limit: int | None) -> None:
        self.source = source
        self.limit = limit
        with closing(source.records()) as records:
            first = [*islice(records, SAMPLE_ROWS)]
        is_openai = any(_is_batch_line(record.fields, rules) for record in first)
        of_first_file = [record for record in first if record.file == first[0].file]
        if len(of_first_file) == 1 and _holds_whole_columns(first[0].fields, rules):
            raise ValidationError(
                f"{first[0].file or source.name} is one object that holds whole columns, not rows: "
                'in pandas, write it with orient="records". If it is a single row, give it an id',
                field="input",
            )
        self._inputs = [record.fields.get("input") for record in first]
        self.rules = replace(rules, is_sheet=source.is_sheet, is_openai=is_openai)
        self.total = self._num_ids = 0
        self.may_warn = False
        self._columns: dict[str, Any] = {}
        self._answers = AnswerColumns(rules.params, expand=rules.expand, cells=rules.span_cells)
        self._kinds: set[tuple[str, str]] = set()
        self._has_schema = rules.params.json_schema is not None
        # An unnamed database lives in a temporary file, so ids take no memory.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id, line)")
            ids.executemany("INSERT INTO ids VALUES (?, ?)", self._scan())
            if 0 < self._num_ids < self.total and not is_openai:
                ids.executemany("INSERT INTO ids VALUES (?, ?)", self._numbers_as_ids())
            repeat = ids.execute(_FIRST_REPEAT).fetchall()

        if not self.total:
            self._columns = dict.fromkeys(source.columns or ())
        place = source.place
        self.rules = self._for_columns(self.rules)
        self._check_columns()
        self._warn_of_stored_rules()
        if repeat:
            (row_id, one), (_, other) = repeat
            self._report_repeat(f"{row_id[:80]} is at {place}s {one} and {other}")
        is_known = len(self._columns) < _MOST_COLUMNS
        kept = [name for name in self.rules.kept(self._columns) if _is_text(name)]
        columns, answers = kept if is_known else None, self._answers.columns
        info = JobInfo(is_openai, columns, place, source.digest(), answers=answers)
        self.info = info if is_openai else self._with_output_hints(info)

    @property
    def columns(self) -> list[str]:
        """Those of any row."""
        return list(self._columns)

    def rules_with(self, template: Template) -> RowRules:
        """Return its rules under another template."""
        rules = self._for_columns(replace(self.rules, template=template))
        check_columns(rules, self._columns, self.source.name, self._inputs, dashes="--")
        return rules

    def has_shifted(self, least_total: int, number: int, line: str) -> bool:
        """Return whether a corrected reader finds other rows in it than a run once did.

        Args:
            least_total: The rows that the run found, perhaps up to a limit.
            number: Of the last row that it finished.
            line: That row's output, by whose id and columns it may be found in another place.
        """
        stored, rules, total, places = json.loads(line), self.rules, 0, set()
        for total, (_, fields, *_) in enumerate(self.source.records(), start=1):
            has_id = rules.row_id(fields) in (None, stored["id"])
            if has_id and rules.kept(fields) == stored.get("input"):
                places.add(total == number)
        return total < least_total or places == {False}

    def records(self) -> Iterator[tuple[int, InputRecord]]:
        """Yield the records, numbered from 1."""
        return enumerate(islice(self.source.records(), self.limit), start=1)

    def rows(self) -> Iterator[QueuedRow]:
        """Yield the rows, ready for Redis."""
        return (self.rules.prepare(number, record) for number, record in self.records())

    def warn_of_plain_text(self, workers: Sequence[WorkerInfo]) -> None:
        """Warn, once, if a chat model is about to continue text that it was meant to answer."""
        self.may_warn = self.may_warn and not warn_of_plain_text(workers, "--chat")

    def _warn_of_stored_rules(self) -> None:
        old, new = self.rules, self._for_columns(replace(self.rules, column_rules=ColumnRules()))
        if old.system_slots != new.system_slots or any(
            old.request_field(name) != new.request_field(name) for name in self._columns
        ):
            logger.warning("this job's columns mean what they meant when it was begun")

    def _for_columns(self, rules: RowRules) -> RowRules:
        float32 = [key for key, kind in self.source.declared_types().items() if is_float32(kind)]
        return rules.for_columns(() if rules.is_openai else self._columns, float32)

    def _with_output_hints(self, info: JobInfo) -> JobInfo:
        declared, kinds = self.source.declared_types(), defaultdict[str, set[str]](set)
        if self.rules.is_sheet and self.rules.column_rules.copies_text:
            declared = {}
        for name, kind in self._kinds:
            kinds[column_key(name)].add(kind)

        def type_of(name: str, *more_kinds: str) -> str:
            return declared.get(key := column_key(name)) or of_kinds({*kinds[key], *more_kinds})

        types = {name: kind for name in info.columns or () if (kind := type_of(name)) != "text"}
        numbers = ["integer"] * (self._num_ids < self.total)  # stand in for the missing ids
        has_ids = self._num_ids if self.total else find_column(self._columns, self.rules.id_column)
        id_type = type_of(self.rules.id_column, *numbers) if has_ids else "integer"
        # They travel with every page of results, so there must not be too many.
        digests = self.source.file_digests if 1 < len(self.source.sources) <= _MOST_DIGESTS else ()
        info = replace(info, has_bom=self.source.has_bom, file_digests=[d[:12] for d in digests])
        if len(self._columns) >= _MOST_COLUMNS:
            return info
        return replace(info, id_type=id_type, input_types=types)

    def _note_columns(self, fields: Mapping[str, Any]) -> bool:
        """Return whether they may give the row answer columns of its own."""
        if len(self._columns) < _MOST_COLUMNS:
            self._columns.update(dict.fromkeys(fields))
            self._kinds.update((name, kind_of(value)) for name, value in fields.items())
        return any(map(self.rules.shapes_answer, fields))

    def _scan(self) -> Iterable[tuple[str, int | str]]:
        shapes: dict[tuple[str, ...], bool] = {}  # most inputs have few, so most rows are quick
        for self.total, record in self.records():  # noqa: B020
            fields = record.fields
            shape = (*fields, *map(kind_of, fields.values()))
            if (has_own_params := shapes.get(shape)) is None:
                has_own_params = self._note_columns(fields)
                if len(shapes) < _MOST_SHAPES:
                    shapes[shape] = has_own_params
            if self.total <= _PLAIN_TEXT_WITHIN_ROWS:
                self.may_warn |= self.rules.is_plain_text(fields)
            if has_own_params and (params := self.rules.own_params(fields)):
                self._has_schema |= params.json_schema is not None
                self._answers.add(params)
            if (row_id := self.rules.row_id(fields)) is not None:
                self._num_ids += 1
                yield self._id_key(row_id), record.place

    def _numbers_as_ids(self) -> Iterable[tuple[str, int | str]]:
        for number, record in self.records():
            if self.rules.row_id(record.fields) is None:
                yield str(number), record.place

    def _id_key(self, row_id: Any) -> str:
        """In a table, 2 and 2.0 and "2" may become the same."""
        if isinstance(row_id, str):
            is_number = row_id.isascii() and row_id.isdigit() and not self.rules.is_openai
            return row_id if is_number else ascii(row_id)
        return json.dumps(int(row_id) if type(row_id) is float and row_id.is_integer() else row_id)

    def _check_columns(self) -> None:
        rules, name = self.rules, self.source.name
        if not self.total and self.source.columns is None:
            raise ValidationError(f"{name} has no rows", field="input")
        if rules.is_openai:
            has_columns = rules.keep_columns is not None or rules.id_column != "id"
            if rules.template or rules.chat or rules.expand or has_columns:
                raise ValidationError(
                    f"{name} holds OpenAI Batch lines, to which --template, --chat, --id-column, "
                    "--keep-columns and --expand do not apply"
                )
            return
        if not self._columns:  # every row is broken, and will say why
            return
        if rules.expand and not self._has_schema:
            raise ValidationError("--expand needs --json-schema, or rows with one", field="expand")
        check_columns(rules, self._columns, name, self._inputs, dashes="--")

    def _report_repeat(self, where: str) -> None:
        if self.rules.is_openai:
            raise ValidationError(f"each custom_id must be unique, and {where}", field="custom_id")
        logger.warning("ids repeat, and all their rows will run: %s", where)


def warn_of_plain_text(workers: Sequence[WorkerInfo], option: str) -> bool:
    """Warn if the workers' model can chat. Return whether there is any worker to tell by."""
    if workers and workers[0].can_chat:
        logger.warning(
            "%s is a chat model, and will continue each prompt as it is: %s makes it a message",
            *(workers[0].model, option),
        )
    return bool(workers)


def _is_batch_line(fields: Mapping[str, Any], rules: RowRules) -> bool:
    """Tell one from a row of data, such as an email, that has a body too."""
    if not {"custom_id", "body"} <= fields.keys():
        return False
    is_data = rules.template or fields.keys() & PROMPT_COLUMNS or "url" not in fields
    return isinstance(fields["body"], Mapping) or not is_data


def _holds_whole_columns(fields: Mapping[str, Any], rules: RowRules) -> bool:
    """Tell what pandas' `to_json` writes by default, of which a slot would take a whole column."""
    cells = [*fields.values()]
    is_table = all(isinstance(cell, dict | list) and len(cell) == len(cells[0]) for cell in cells)
    read = (
        find_column(fields, slot) for slot in (rules.template.columns if rules.template else ())
    )
    return is_table and any(n and len(fields[n]) > 1 and not is_chat(fields[n]) for n in read)


def _is_text(name: str) -> bool:
    return name == name.encode(errors="ignore").decode()
