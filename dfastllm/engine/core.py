"""The step: admit, run one forward pass, commit, retire."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dfastllm.engine.decoding import denoiser
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.query import Candidates, Query
from dfastllm.engine.intake import Intake
from dfastllm.engine.models.hardware import is_out_of_memory
from dfastllm.engine.models.loader import load_failure, load_model
from dfastllm.engine.models.model import Model
from dfastllm.engine.request import Request, Update
from dfastllm.engine.runner import Runner
from dfastllm.engine.scheduler import Scheduler
from dfastllm.errors import DFastLLMError, GenerationError, describe
from dfastllm.params import SamplingParams
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Totals since the engine loaded, and its load now."""

    requests_completed: int
    requests_aborted: int
    requests_failed: int
    requests_waiting: int
    requests_running: int
    tokens_generated: int
    tokens_fed: int
    tokens_in_use: int
    forward_passes: int


@dataclass(slots=True)
class _Turn:
    update: Update
    queries: list[tuple[Choice, Query]]


class EngineCore:
    """A model and its batch. Except for `intake` and `stats`, only one thread may use it."""

    def __init__(self, model: Model, config: DFastLLMConfig) -> None:
        self.model = model
        self.intake = Intake(model, config.max_tokens_per_batch)
        self.scheduler: Scheduler[Request] = Scheduler(
            config.max_batch_size, config.max_tokens_per_batch, config.starvation_seconds
        )
        self._runner = Runner(model, config.max_tokens_per_batch)
        self._completed = self._aborted = self._failed = self._tokens_generated = 0

    @classmethod
    def load(cls, config: DFastLLMConfig) -> "EngineCore":
        """Load the configured model and warm it up.

        Raises:
            ModelLoadError: For any failure.
        """
        model = load_model(config)
        try:
            core = cls(model, config)
            core._run_trial()
        except Exception as error:
            raise load_failure(config, model.family, error) from error
        return core

    @property
    def has_work(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self.scheduler.running or self.scheduler.num_waiting)

    def step(self) -> list[Update]:
        """Advance every running request by one pass.

        A request that cannot go on fails alone. This raises only if the model itself is broken.
        """
        preempted = [self._set_aside(request) for request in self.scheduler.admit()]
        turns = [self._ask(request) for request in self.scheduler.running]
        self._run([turn for turn in turns if turn.queries])
        for turn in turns:
            self._retire_if_done(turn.update)
        return preempted + [turn.update for turn in turns]

    def abort(self, request: Request) -> Update | None:
        """End a request with what it has so far. Returns None if it had already ended."""
        if not self._remove(request):
            return None
        self._aborted += 1
        return Update(request, outcome=request.output())

    def stats(self) -> EngineStats:
        """Return the counters."""
        return EngineStats(
            requests_completed=self._completed,
            requests_aborted=self._aborted,
            requests_failed=self._failed,
            requests_waiting=self.scheduler.num_waiting,
            requests_running=len(self.scheduler.running),
            tokens_generated=self._tokens_generated,
            tokens_fed=self._runner.tokens_fed,
            tokens_in_use=self.scheduler.tokens_in_use,
            forward_passes=self._runner.forward_passes,
        )

    def _set_aside(self, request: Request) -> Update:
        self._release_cache(request)
        return Update(request, preempted=True)

    def _ask(self, request: Request) -> _Turn:
        request.started_at = request.started_at or time.monotonic()
        turn = _Turn(Update(request), [])
        with _failing_alone(turn.update):
            turn.queries = [(choice, denoiser.ask(choice)) for choice in request.open_choices()]
        return turn

    def _run(self, turns: Sequence[_Turn]) -> None:
        """Run the turns in one pass; in halves if that fails or, after an OOM, is too large."""
        if not turns:
            return
        tokens = sum(turn.update.request.token_count() for turn in turns)
        is_too_large = len(turns) > 1 and tokens > self.scheduler.max_tokens
        failure = "too large" if is_too_large else self._try_pass(turns, tokens)
        if failure is None:
            return
        if len(turns) > 1:
            self._run(turns[: len(turns) // 2])
            self._run(turns[len(turns) // 2 :])
        else:
            self._run_trial()  # a broken device must stop the engine, not fail every request
            turns[0].update.outcome = GenerationError(f"the model failed: {failure}", cause=failure)
            turns[0].update.broke_step = True

    def _try_pass(self, turns: Sequence[_Turn], tokens: int) -> str | None:
        """Return what went wrong, as text: a traceback would keep the pass's tensors alive."""
        try:
            answers = iter(self._runner.run([pair for turn in turns for pair in turn.queries]))
        except Exception as error:
            logger.warning("A pass over %d requests failed: %s", len(turns), describe(error))
            if len(turns) > 1 and is_out_of_memory(error):
                self.scheduler.max_tokens = tokens * 3 // 4
                logger.warning("The token budget is now %d", self.scheduler.max_tokens)
            return describe(error)
        for turn in turns:
            self._commit(turn, [next(answers) for _ in turn.queries])
        return None

    def _commit(self, turn: _Turn, answers: Sequence[Candidates]) -> None:
        update, request = turn.update, turn.update.request
        request.first_commit_at = request.first_commit_at or time.monotonic()
        with _failing_alone(update):
            for (choice, query), candidates in zip(turn.queries, answers, strict=True):
                record = choice.apply(denoiser.decide(choice, query, candidates))
                update.records.append(record)
                self._tokens_generated += len(record.token_ids)
                if request.stream:
                    update.deltas.append(choice.delta(record))

    def _retire_if_done(self, update: Update) -> None:
        request = update.request
        if isinstance(update.outcome, GenerationError):
            update.outcome.request_id, update.outcome.prompt = request.request_id, request.prompt
            self._failed += 1
        elif request.open_choices():
            return
        else:
            update.outcome = request.output()
            self._completed += 1
        self._remove(request)

    def _remove(self, request: Request) -> bool:
        self._release_cache(request)
        return self.scheduler.remove(request)

    def _release_cache(self, request: Request) -> None:
        for choice in request.choices:
            self._runner.release(choice)

    def _run_trial(self) -> None:
        """Run a small pass that is known to be valid, outside the batch and its counters."""
        params = SamplingParams(max_tokens=2, cache="none")
        request = Intake(self.model, self.model.context_length).prepare("trial", [0], params)
        [choice] = request.open_choices()
        Runner(self.model, max_tokens=0).run([(choice, denoiser.ask(choice))])


@contextmanager
def _failing_alone(update: Update) -> Iterator[None]:
    try:
        yield
    except GenerationError as error:
        update.outcome = error
    except Exception as error:
        logger.exception("decoding failed", extra={"request_id": update.request.request_id})
        cause = error.message if isinstance(error, DFastLLMError) else describe(error)
        update.outcome = GenerationError(f"decoding failed: {cause}", cause=cause)
