"""An answer as a store keeps it: the output line of the row that asked, or else its event.

A line serves another row once its id and input are exchanged. That is quicker than to render one,
and a resume file needs the line anyway.
"""

import json
from typing import NamedTuple

import msgpack

from dfastllm.api.states import RequestState
from dfastllm.broker import wire
from dfastllm.broker.jobs import QueuedRow
from dfastllm_producer.jobs.results import (
    JobInfo,
    Origin,
    RowResult,
    as_json,
    build_result,
    expanded,
    read_json,
)

_START = '{"id": '
_BEFORE_INPUT = '"error": null, "input": '  # inside a string, its quotes would be escaped


class StoredAnswer(NamedTuple):
    """Its `content` is a line as text, or an event in msgpack."""

    content: str | bytes
    signature: str
    is_cut_off: int
    is_empty: int


def pack_answer(info: JobInfo, result: RowResult, event: wire.Event) -> StoredAnswer:
    """Return the answer in a row's result."""
    is_plain = result.state is RequestState.COMPLETED and not (info.is_openai or info.expand)
    content = result.line() if is_plain else msgpack.packb(event)
    return StoredAnswer(content, result.signature or "", int(result.is_cut_off), int(result.is_empty))


def reuse_answer(
    job_id: str, info: JobInfo, row: QueuedRow, answer: StoredAnswer, origin: Origin
) -> RowResult:
    """Return the result that an answer gives another row. It counts no tokens."""
    line, signature, is_cut_off, is_empty = answer
    if isinstance(line, bytes):
        outcome = wire.decode_row_output(msgpack.unpackb(line))
        result = build_result(job_id, info, row.number, row.meta, outcome)
        return result._replace(tokens=0, origin=origin)
    (row_id, _, kept), _ = read_json(row.meta.decode())
    _, id_end = read_json(line, len(_START))
    input_start = line.index(_BEFORE_INPUT, id_end) + len(_BEFORE_INPUT)
    _, input_end = read_json(line, input_start)
    line = f"{_START}{as_json(row_id)}{line[id_end:input_start]}{as_json(kept)}{line[input_end:]}"
    if info.expand:
        fields = json.loads(line)
        line = as_json(fields | expanded(fields["text"]) | fields)
    state = RequestState.COMPLETED
    return RowResult(row.number, line, state, 0, is_cut_off, is_empty, None, (), origin, signature)
