"""One try at one request: from its claim to the updates that have yet to be written."""

import logging
from dataclasses import dataclass, field
from functools import lru_cache

from dfastllm.broker import wire
from dfastllm.broker.leases import Claim, Write
from dfastllm.broker.row_wire import RowMessage, SharedMessage
from dfastllm.chunks import Delta
from dfastllm.engine.core import EngineCore
from dfastllm.engine.request import Request, Update
from dfastllm.engine.runner.draws import random_key
from dfastllm.errors import DFastLLMError, GenerationError, describe
from dfastllm.outputs import RequestOutput
from dfastllm.params import SamplingParams, labels_as_regex
from dfastllm.progress import SPELLS_SPECIAL, StepRecord
from dfastllm.scores import ScoreParams
from dfastllm.states import RequestState

logger = logging.getLogger(__name__)

# An unstreamed request is saved once a block, within these bounds.
_MOST_UNSAVED_TOKENS = 32
_UNSAVED_TOKENS_WITHOUT_BLOCKS = 16

_decode_shared = lru_cache(maxsize=16)(SharedMessage.decode)


@dataclass(eq=False, slots=True)
class Attempt:
    """A claimed request. Except for `prepare`, only the event loop's thread touches it.

    Attributes:
        claim: Its lease.
        request: None if it could not be prepared.
        outcome: Set when it has ended, and is to be finished.
        release_cause: Set when it is to be released; empty unless it broke a step.
    """

    claim: Claim
    request: Request | None = None
    outcome: RequestOutput | DFastLLMError | None = None
    release_cause: str | None = None
    _owes_opening: bool = False
    _num_writes: int = 0
    _unsaved_tokens: int = 0
    _records: list[StepRecord] = field(default_factory=list)
    _deltas: dict[int, Delta] = field(default_factory=dict)

    def prepare(self, core: EngineCore) -> None:
        """Decode the claim and replay its saved tokens; or else set `outcome` to the error."""
        try:
            self.request = _build_request(self.claim, core)
            self._owes_opening = self.request.spec.spells_special and not self.claim.progress
        except DFastLLMError as error:
            self.outcome = error
        except Exception as error:  # whatever is on the wire, it fails only its own request
            cause = describe(error)
            self.outcome = GenerationError(f"the request cannot be read: {cause}", cause=cause)

    @property
    def ending(self) -> str:
        """How it left the worker: "completed", "aborted", "failed" or "released"."""
        if isinstance(self.outcome, RequestOutput):
            return RequestState.ABORTED if self.outcome.aborted else RequestState.COMPLETED
        return RequestState.FAILED if self.outcome else "released"

    def log_end(self, *, was_written: bool) -> None:
        """Log how it ended. An error's message may quote the prompt, so only its class is given."""
        extra = {"request_id": self.claim.request_id}
        if not was_written:
            logger.warning("lost its lease, or its job was deleted", extra=extra)
        elif isinstance(self.outcome, DFastLLMError):
            logger.info("failed with %s", type(self.outcome).__name__, extra=extra)
        else:
            level = logging.DEBUG if self.claim.job_id else logging.INFO  # a job has millions
            logger.log(level, "%s (attempt %d)", self.ending, self.claim.attempts, extra=extra)

    @property
    def is_over(self) -> bool:
        """Whether its next write is its last."""
        return self.outcome is not None or self.release_cause is not None

    def absorb(self, update: Update) -> bool:
        """Take in a step's update, and return whether a write is due."""
        if self.is_over:  # handed back in the middle of this step
            return False
        if update.request.spec.is_resumable:
            self._records += update.records
            self._unsaved_tokens += sum(len(record.commits) for record in update.records)
        for delta in update.deltas:
            earlier = self._deltas.get(delta.index)  # its write has not started yet
            self._deltas[delta.index] = earlier.then(delta) if earlier else delta
        if update.evicted:  # another worker may have room for it
            self.release_cause = ""
        elif update.outcome is not None:
            self._end(update)
        block_length = update.request.spec.decoding.block_length
        save_at = block_length if block_length > 1 else _UNSAVED_TOKENS_WITHOUT_BLOCKS
        is_worth_saving = self._unsaved_tokens >= min(save_at, _MOST_UNSAVED_TOKENS)
        return self.is_over or bool(self._deltas) or is_worth_saving

    def take_write(self) -> Write:
        """Return all that is unwritten. A finish needs no log, as it carries the whole output."""
        self._num_writes += 1
        if self._records and self._owes_opening:
            self._records, self._owes_opening = [SPELLS_SPECIAL, *self._records], False
        progress = wire.encode_progress(self._records if self.outcome is None else ())
        chunks = [wire.encode_delta(delta) for delta in self._deltas.values()]
        self._records, self._deltas, self._unsaved_tokens = [], {}, 0
        return Write(self.claim, self.claim.seq + self._num_writes, progress, chunks)

    def _end(self, update: Update) -> None:
        outcome = update.outcome
        if isinstance(outcome, DFastLLMError) and update.broke_step:
            self.release_cause = outcome.message
        elif not isinstance(outcome, RequestOutput):
            self.outcome = outcome
        elif self.claim.job_id and (error := _cut_short(update.request, outcome)):
            self.outcome = error
        else:
            self._count_from_submit(outcome)
            self.outcome = outcome

    def _count_from_submit(self, output: RequestOutput) -> None:
        claim, metrics = self.claim, output.metrics
        metrics.attempts = claim.attempts
        metrics.total_seconds += claim.age_seconds
        ran_before = claim.seq > 0 or claim.attempts > 1
        waited = claim.age_seconds + metrics.queue_seconds
        metrics.queue_seconds = claim.queue_seconds if ran_before else waited
        if claim.first_chunk_seconds is not None:
            metrics.first_chunk_seconds = claim.first_chunk_seconds
        elif metrics.first_chunk_seconds is not None:
            metrics.first_chunk_seconds += claim.age_seconds


def _build_request(claim: Claim, core: EngineCore) -> Request:
    message: RowMessage | wire.RequestMessage
    if claim.job_id:
        can_chat = core.model.tokenizer.has_chat_template
        message = _decode_shared(claim.shared).decode_row(claim.payload, can_chat=can_chat)
        row = int(claim.request_id.rpartition(":")[2]) if message.has_job_seed else None
        stream, cells = False, message.cells
    else:
        message = wire.RequestMessage.decode(claim.payload)
        row, stream, cells = None, message.stream, ()
    log = wire.decode_progress(claim.progress)
    request = core.input_processor.prepare(
        claim.request_id,
        message.prompt,
        _as_0_1_began_it(message.params) if claim.progress else message.params,
        priority=claim.priority,
        stream=stream,
        # The entry's id is fixed at submit, so every attempt draws the same numbers.
        default_seed=random_key(claim.request_id, claim.entry_id),
        row=row,
        cells=cells,
        # Without that record, either 0.1 began the log or both readings are the same.
        reads_as_0_1=bool(log) and log[0] != SPELLS_SPECIAL,
    )
    request.starved = claim.starved
    if log:
        request.restore(record for record in log if record != SPELLS_SPECIAL)
    request.open_choices()  # here, and not between two passes
    return request


def _as_0_1_began_it(params: SamplingParams | ScoreParams) -> SamplingParams | ScoreParams:
    """Only 0.1 saved the start of a label: as it was typed, on a canvas of `max_tokens`."""
    return params if isinstance(params, ScoreParams) else labels_as_regex(params)


def _cut_short(request: Request, output: RequestOutput) -> GenerationError | None:
    """In a job, half a JSON object is a failed row: nobody reads each finish reason."""
    params = request.spec.params
    if params.grammar_field and any(c.finish_reason == "length" for c in output.outputs):
        return GenerationError(
            f"the answer ran out of room before it fit its {params.grammar_field}: "
            f"raise max_tokens from {params.max_tokens}"
        )
    return None
