"""One try at one request: from its claim to the updates that have yet to be written."""

import logging
import math
import time
import zlib
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from importlib.metadata import version

from dfastllm.api.chunks import Delta
from dfastllm.api.outputs import RequestOutput
from dfastllm.api.params import SamplingParams
from dfastllm.api.progress import StepRecord
from dfastllm.api.scores import ScoreParams
from dfastllm.api.states import RequestState
from dfastllm.broker import wire
from dfastllm.broker.leases import Claim, Receipt, Write
from dfastllm.broker.row_wire import RowMessage, SharedMessage
from dfastllm.engine import migrate
from dfastllm.engine.core import EngineCore
from dfastllm.engine.kernels.sampling import random_key
from dfastllm.engine.request import Request, Update
from dfastllm.errors import DFastLLMError, GenerationError, ValidationError, describe

logger = logging.getLogger(__name__)

# An unstreamed request is saved at most once a block, within these bounds.
_MOST_UNSAVED_TOKENS = 32
_UNSAVED_TOKENS_WITHOUT_BLOCKS = 16

_decode_shared = lru_cache(maxsize=64)(SharedMessage.decode)
_decode_envelope = lru_cache(maxsize=64)(wire.Envelope.decode)


@cache
def own_release() -> str:
    """Name what this worker can read. The fields count too, as a checkout keeps its version."""
    fields = [*SamplingParams.model_fields, *ScoreParams.model_fields, *wire.Envelope._fields]
    return f"{version('dfastllm')}-{zlib.crc32(' '.join(sorted(fields)).encode()):08x}"


@dataclass(eq=False, slots=True)
class Attempt:
    """A claimed request. Except for `read` and `prepare`, only the event loop's thread touches it.

    Attributes:
        claim: Its lease.
        claimed_at: When that was asked for, by `time.monotonic`.
        request: None if it could not be prepared.
        outcome: Set when it has ended, and is to be finished.
        release_cause: Set when it is to be released; empty unless it broke a step.
        needs_tokens: Set with `outcome` if another worker may do better: the token budget that it
            takes, or 0 if this release cannot read it.
    """

    claim: Claim
    claimed_at: float = field(default_factory=time.monotonic)
    request: Request | None = None
    outcome: RequestOutput | DFastLLMError | None = None
    release_cause: str | None = None
    needs_tokens: int | None = None
    _message: RowMessage | wire.RequestMessage | None = None
    _log: list[StepRecord] = field(default_factory=list)
    _log_header: migrate.Log = ()
    _ends_at: float = math.inf
    _is_out_of_time: bool = False
    _stored_max_tokens: float = math.inf
    _drops_probabilities: bool = False
    _num_writes: int = 0
    _unsaved_tokens: int = 0
    _saved_at: float = field(default_factory=time.monotonic)
    _records: list[StepRecord] = field(default_factory=list)
    _deltas: dict[int, Delta] = field(default_factory=dict)
    _previews: dict[int, str] = field(default_factory=dict)  # as they were last written

    @property
    def grammar(self) -> object:
        """Once it is read: the schema, pattern, form, labels or questions, which may be slow."""
        params = self._message.params if self._message else None
        if not isinstance(params, SamplingParams):
            return None
        return params.questions or (params.grammar_field and getattr(params, params.grammar_field))

    def read(self, *, can_chat: bool) -> None:
        """Decode the claim; or else set `outcome` to the error."""
        claim = self.claim
        try:
            self._log = wire.decode_progress(claim.progress)
            if claim.job_id:
                shared = _decode_shared(claim.shared, claim.unset)
                self._message = shared.decode_row(claim.payload, can_chat=can_chat)
                self._drops_probabilities = not self._message.params.probabilities
            else:
                self._message = wire.RequestMessage.decode(claim.payload, claim.unset)
        except Exception as error:
            self._refuse(error, needs_tokens=0)

    def prepare(self, core: EngineCore) -> None:
        """Tokenize what was read and replay its saved tokens; or else set `outcome`."""
        message, log, self._message, self._log = self._message, self._log, None, []
        if message is None:
            return
        needs_tokens = None
        try:
            request = _build_request(self.claim, message, log, core)
            needs_tokens = request.token_count()
            core.input_processor.check_budget(request)
            needs_tokens = None
            if log:
                request.restore(migrate.without_header(log))
            else:
                cells = message.cells if isinstance(message, RowMessage) else ()
                self._log_header = migrate.log_header(request.spec, request.prompt, cells)
            request.open_choices()  # here, and not between two passes
            if (length := message.open_length) and isinstance(message.params, SamplingParams):
                self._stored_max_tokens = message.params.max_tokens
                if length.seconds and not (request.spec.form or request.parts):
                    self._ends_at = self.claimed_at - self.claim.age_seconds + length.seconds
            self.request = request
        except Exception as error:
            self._refuse(error, needs_tokens)

    def _refuse(self, error: Exception, needs_tokens: int | None) -> None:
        """Whatever is on the wire, it fails only its own request."""
        if isinstance(error, ValidationError):
            self.needs_tokens = needs_tokens
        elif not isinstance(error, DFastLLMError):
            cause = describe(error)
            error = GenerationError(f"the request cannot be read: {cause}", cause=cause)
        self.outcome = error

    @property
    def ending(self) -> str:
        """How it left the worker: "completed", "aborted", "failed" or "released"."""
        if isinstance(self.outcome, RequestOutput):
            return RequestState.ABORTED if self.outcome.aborted else RequestState.COMPLETED
        return RequestState.FAILED if self.outcome else "released"

    def log_end(self, receipt: Receipt) -> None:
        """Log how it ended. An error's message may quote the prompt, so only its class is given."""
        extra = {"request_id": self.claim.request_id}
        level = logging.DEBUG if self.claim.job_id else logging.INFO  # a job has millions
        if receipt is Receipt.LOST:
            logger.warning("lost its lease, or its job was deleted", extra=extra)
        elif receipt is Receipt.PUT_BACK and self.needs_tokens is None:
            logger.warning("put back, since Redis has no room for its result", extra=extra)
        elif receipt is Receipt.PUT_BACK:
            lack = "a larger token budget" if self.needs_tokens else "another release"
            logger.log(level, "left for a worker with %s", lack, extra=extra)
        elif isinstance(self.outcome, DFastLLMError):
            logger.info("failed with %s", type(self.outcome).__name__, extra=extra)
        else:
            logger.log(level, "%s (attempt %d)", self.ending, self.claim.attempts, extra=extra)

    @property
    def is_over(self) -> bool:
        """Whether its next write is its last."""
        return self.outcome is not None or self.release_cause is not None

    def runs_out_of_time(self) -> bool:
        """Return True, once, when a chat with no limit must be stopped. It ends with `length`."""
        if is_due := time.monotonic() >= self._ends_at:
            self._ends_at, self._is_out_of_time = math.inf, True
        return is_due

    def absorb(self, update: Update, save_seconds: float = 0) -> bool:
        """Take in a step's update, and return whether a write is due."""
        if self.is_over:  # handed back in the middle of this step
            return False
        self._records += update.records
        self._unsaved_tokens += sum(record.num_kept for record in update.records)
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
        is_worth_saving = is_worth_saving and time.monotonic() - self._saved_at >= save_seconds
        return self.is_over or bool(self._deltas) or is_worth_saving

    def take_write(self) -> Write:
        """Return all that is unwritten. A finish needs no log, as it carries the whole output."""
        self._num_writes, self._saved_at = self._num_writes + 1, time.monotonic()
        if self._records and self._log_header:
            self._records, self._log_header = [*self._log_header, *self._records], ()
        records = self._records if self.outcome is None else []
        is_long = _num_positions(records) > self._stored_max_tokens
        progress = wire.encode_progress(records, is_long=is_long)
        deltas, previews = self._deltas.items(), self._previews
        chunks = [wire.encode_delta(delta, previews.get(index, "")) for index, delta in deltas]
        previews.update((index, delta.preview) for index, delta in deltas)
        self._records, self._deltas, self._unsaved_tokens = [], {}, 0
        write = Write(self.claim, self.claim.seq + self._num_writes, progress, chunks)
        if isinstance(self.outcome, DFastLLMError) and self.needs_tokens is not None:
            return write.declining(self.outcome, self.needs_tokens, own_release())
        if self.outcome is not None:
            return write.finishing(self.outcome)
        return write if self.release_cause is None else write.releasing(self.release_cause)

    def _end(self, update: Update) -> None:
        outcome = update.outcome
        if isinstance(outcome, DFastLLMError) and update.broke_step:
            self.release_cause = outcome.message
        elif not isinstance(outcome, RequestOutput):
            self.outcome = outcome
        elif self.claim.job_id and (error := _cut_short(update.request, outcome)):
            self.outcome = error
        else:
            for choice in outcome.outputs if self._is_out_of_time else ():
                if choice.finish_reason == "abort":
                    choice.finish_reason = "length"
            if self._drops_probabilities:  # a job's rows would be mostly these
                for answer in (outcome.outputs[0].answers or {}).values():
                    answer.probabilities = None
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


def _build_request(
    claim: Claim, message: RowMessage | wire.RequestMessage, log: list[StepRecord], core: EngineCore
) -> Request:
    if isinstance(message, RowMessage):
        row = int(claim.request_id.rpartition(":")[2]) if message.has_job_seed else None
        stream, cells = False, message.cells
    else:
        row, stream, cells = None, message.stream, ()
    request = core.input_processor.prepare(
        claim.request_id,
        message.prompt,
        migrate.resumed_params(message.params, log),
        priority=claim.priority,
        stream=stream,
        # The entry's id is fixed at submit, so every attempt draws the same numbers.
        default_seed=random_key(claim.request_id, claim.entry_id),
        row=row,
        cells=cells,
        slots=message.slots if isinstance(message, RowMessage) else None,
        checks_budget=False,
        open_length=message.open_length,
        saved_tokens=_num_positions(log),
    )
    request.spec = migrate.resumed_spec(request.spec, log)
    request.starved = claim.starved
    if tenant := _decode_envelope(claim.unset).tenant:
        request.spec = replace(request.spec, tenant=tenant)
    if claim.seq > 0 or claim.attempts > 1:  # what it finds in the cache may be its own work
        request.cached_tokens = 0
    return request


def _num_positions(log: list[StepRecord]) -> int:
    """Return the room that an answer needs for some saved tokens."""
    return 1 + max((commit.offset for record in log for commit in record.commits), default=-1)


def _cut_short(request: Request, output: RequestOutput) -> GenerationError | None:
    """In a job, half a JSON object is a failed row: nobody reads each finish reason."""
    params = request.spec.params
    tokens = len(output.prompt_token_ids), sum(len(each.token_ids) for each in output.outputs)
    for choice in output.outputs:
        blanks = choice.blanks if choice.finish_reason == "length" else None
        if cut := [name for name, each in (blanks or {}).items() if each.finish_reason == "length"]:
            return GenerationError(
                f"the answer ran out of room in the blank {' and '.join(map(repr, cut))} of its "
                f"form: give it more tokens, as in [[{cut[0]}: N]]",
                tokens=tokens,
            )
    if params.grammar_field and any(c.finish_reason == "length" for c in output.outputs):
        return GenerationError(
            f"the answer ran out of room before it fit its {params.grammar_field}: "
            f"raise max_tokens from {params.max_tokens}",
            tokens=tokens,
        )
    return None
