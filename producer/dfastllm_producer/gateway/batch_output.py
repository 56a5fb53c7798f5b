"""From a finished job's results to a batch's output file and error file."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace

from dfastllm.api.states import RequestState
from dfastllm.broker import wire
from dfastllm.broker.gateway_records import RecordStore
from dfastllm.broker.redis.connection import Connection
from dfastllm.errors import DFastLLMError, GenerationError, NotFoundError, ValidationError
from dfastllm_producer.gateway.records import Batch, BatchEnding, FileWriter
from dfastllm_producer.jobs.job import ResultPage, read_page
from dfastllm_producer.jobs.results import build_result
from dfastllm_producer.openai.errors import BATCH_EXPIRED, BATCH_OVER_QUOTA, INTERNAL_MESSAGE


async def write_results(
    records: RecordStore,
    connection: Connection,
    batch: Batch,
    ending: BatchEnding,
    unqueued: AsyncIterable[ResultPage],
    room: float,
) -> Batch:
    """Publish the files that are not empty, and return the batch with them and its usage.

    `unqueued` has the rows behind the job's own, for which Redis never had room. The job holds a
    duplicate's answer only once, so duplicates fail once the files take more than `room` bytes.
    """
    assert batch.result_file_ids is not None
    # They need no room or quota of their own: compressed, they take the place of the job.
    writers = [FileWriter(records, each, needs_room=False) for each in batch.result_file_ids]
    lines = _LineRenderer(batch, {"expired": BATCH_EXPIRED, "failed": BATCH_OVER_QUOTA}.get(ending))
    for pages in (_job_pages(connection, batch.id), unqueued):
        async for page in pages:
            is_full = sum(writer.stored_bytes for writer in writers) > room
            texts = await asyncio.to_thread(lines.render, page, is_full)
            for writer, text in zip(writers, texts, strict=True):
                await writer.write(text)
    output_id, error_id = [
        await _publish(writer, f"{batch.id}_{name}.jsonl", batch.output_seconds)
        for writer, name in zip(writers, ("output", "error"), strict=True)
    ]
    return replace(
        batch,
        completed=lines.completed,
        failed=batch.total - lines.completed,
        output_file_id=output_id,
        error_file_id=error_id,
        input_tokens=lines.input_tokens,
        cached_tokens=lines.cached_tokens,
        output_tokens=lines.output_tokens,
        reasoning_tokens=lines.reasoning_tokens,
    )


async def _job_pages(connection: Connection, job_id: str) -> AsyncIterator[ResultPage]:
    number = 1
    while True:
        page = await read_page(connection, job_id, number)
        del page.events[max(0, page.status.submitted - number + 1) :]
        if not (page.status.finished and all(page.events)):
            raise NotFoundError(f"job {job_id} no longer has all its results")
        if not page.events:
            return
        yield page
        number += len(page.events)


async def _publish(writer: FileWriter, filename: str, seconds: int) -> str | None:
    return (await writer.publish(filename, "batch_output", seconds)).id if writer.size else None


@dataclass
class _LineRenderer:
    batch: Batch
    cause: dict[str, str] | None  # why its unfinished rows were stopped, if not by a cancel
    completed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def render(self, page: ResultPage, is_full: bool) -> tuple[bytes, bytes]:
        """Return the lines for the output file, and those for the error file."""
        output, errors = [], []
        for number, event in page.ended():
            cause, is_duplicate = self.cause, b"original" in event
            if is_duplicate and is_full:
                cause, event = BATCH_OVER_QUOTA, {b"type": b"aborted", b"meta": event[b"meta"]}
            outcome = self._public_outcome(event)
            result = build_result(self.batch.id, page.info, number, event[b"meta"], outcome)
            if not is_duplicate:
                self._count_usage(outcome, result.tokens)
            if result.state is RequestState.COMPLETED:
                self.completed += 1
                output.append(result.line() + "\n")
                continue
            if result.state is RequestState.ABORTED and cause:
                result.row["error"] = cause
            errors.append(result.line() + "\n")
        return "".join(output).encode(), "".join(errors).encode(errors="backslashreplace")

    def _count_usage(self, outcome: wire.RowOutput | DFastLLMError, output_tokens: int) -> None:
        """As with a call, what has run counts even if it was cancelled or cut short."""
        if isinstance(outcome, GenerationError):
            self.input_tokens += outcome.tokens[0]
            self.output_tokens += outcome.tokens[1]
        if isinstance(outcome, DFastLLMError):
            return
        self.input_tokens += outcome.prompt_tokens
        self.cached_tokens += outcome.cached_tokens
        self.output_tokens += output_tokens
        self.reasoning_tokens += sum(each.num_reasoning_tokens or 0 for each in outcome.outputs)

    def _public_outcome(self, event: wire.Event) -> wire.RowOutput | DFastLLMError:
        outcome = wire.decode_row_output(event)
        if isinstance(outcome, wire.RowOutput):
            alias = self.batch.is_alias and self.batch.model
            return replace(outcome, model=alias or outcome.model)
        # With no cause, it is the worker's own words about the request: JSON ran out of room, say.
        is_public = isinstance(outcome, GenerationError) and b"data" in event and not outcome.cause
        if is_public or isinstance(outcome, ValidationError):
            return outcome
        return GenerationError(INTERNAL_MESSAGE)
