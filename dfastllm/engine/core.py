"""The step: admit, run one forward pass, commit, retire."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dfastllm.engine.decoding import denoiser
from dfastllm.engine.input_processor import InputProcessor
from dfastllm.engine.models.hardware import is_out_of_memory, tokens_that_fit
from dfastllm.engine.models.loader import load_failure, load_model
from dfastllm.engine.models.model import Model, kv_shape
from dfastllm.engine.request import Request, Update
from dfastllm.engine.runner.feeds import Turn
from dfastllm.engine.runner.runner import Answers, Limits, Runner
from dfastllm.engine.runner.warm_up import tuned
from dfastllm.engine.scheduler import Scheduler
from dfastllm.errors import DFastLLMError, GenerationError, describe
from dfastllm.params import SamplingParams
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_CPU_PASS_TOKENS, _ACCELERATOR_PASS_TOKENS = 2048, 8192
_STEPS_TO_REGROW = 64
_FULL_BATCH_AT_LEAST = 8192  # so that one request can have many choices


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Totals since the engine loaded, and its load now."""

    requests_completed: int = 0
    requests_aborted: int = 0
    requests_failed: int = 0
    requests_waiting: int = 0
    requests_running: int = 0
    tokens_generated: int = 0
    tokens_fed: int = 0
    tokens_reused: int = 0
    tokens_in_use: int = 0
    forward_passes: int = 0


@dataclass(slots=True)
class _Member:
    """A request in a step."""

    update: Update
    turns: list[Turn]


class EngineCore:
    """A model and its batch. Other threads may use only `input_processor` and `stats`."""

    def __init__(self, model: Model, config: DFastLLMConfig) -> None:
        self.model = model
        limits = _limits(model, config)
        self.input_processor = InputProcessor(model, limits.pool_tokens)
        self.scheduler: Scheduler[Request] = Scheduler(
            config.max_batch_size, limits.pool_tokens, config.starvation_seconds
        )
        self._runner = Runner(model, limits)
        self._completed = self._aborted = self._failed = self._tokens_generated = 0
        self._clean_steps = 0

    @classmethod
    def load(cls, config: DFastLLMConfig) -> "EngineCore":
        """Load the configured model and warm it up.

        Raises:
            ModelLoadError: For any failure.
        """
        model = load_model(config)
        try:
            with torch.accelerator.device_index(model.device.index):
                core = cls(tuned(model, config), config)
            core._run_trial()
        except Exception as error:
            raise load_failure(config, model.family, error) from error
        return core

    @property
    def has_work(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self.scheduler.running or self.scheduler.num_waiting)

    def step(self) -> list[Update]:
        """Run one pass, and return the news of each request that it advanced.

        A request that cannot go on fails alone. This raises only if the model itself is broken.
        """
        preempted = [self._set_aside(request) for request in self.scheduler.admit()]
        members = [self._ask(request) for request in self.scheduler.running]
        budget = self.scheduler.max_tokens
        self._run([member for member in members if member.turns])
        self._review_budget(budget, members)
        updates = [self._retire_if_done(member.update) for member in members]
        return preempted + [update for update in updates if update.records or update.outcome]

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
            tokens_reused=self._runner.caches.tokens_reused,
            tokens_in_use=self.scheduler.tokens_in_use,
            forward_passes=self._runner.forward_passes,
        )

    def _set_aside(self, request: Request) -> Update:
        self._release_cache(request)
        return Update(request, preempted=True)

    def _ask(self, request: Request) -> _Member:
        request.started_at = request.started_at or time.monotonic()
        member = _Member(Update(request), [])
        with _failing_alone(member.update):
            choices = request.open_choices()
            member.turns = [Turn(each, denoiser.ask(each), request.priority) for each in choices]
        return member

    def _run(self, members: Sequence[_Member]) -> None:
        """Run the requests in one pass; in halves if that fails or, after an OOM, is too large."""
        if not members:
            return
        tokens = sum(member.update.request.token_count() for member in members)
        is_too_large = len(members) > 1 and tokens > self.scheduler.max_tokens
        failure = "too large" if is_too_large else self._try_pass(members, tokens)
        if failure is None:
            return
        if len(members) > 1:
            self._run(members[: len(members) // 2])
            self._run(members[len(members) // 2 :])
        else:
            self._run_trial()  # a broken device must stop the engine, not fail every request
            update = members[0].update
            update.outcome = GenerationError(f"the model failed: {failure}", cause=failure)
            update.broke_step = True

    def _try_pass(self, members: Sequence[_Member], tokens: int) -> str | None:
        """Return what went wrong, as text: a traceback would keep the pass's tensors alive."""
        try:
            answers = self._runner.run([turn for member in members for turn in member.turns])
        except Exception as error:
            logger.warning("A pass over %d requests failed: %s", len(members), describe(error))
            if len(members) > 1 and is_out_of_memory(error):
                self.scheduler.max_tokens = tokens * 3 // 4
            return describe(error)
        for member in members:
            with _failing_alone(member.update):
                self._commit(member, answers)
        return None

    def _review_budget(self, before: int, members: Sequence[_Member]) -> None:
        """Undo a cut that one request alone explains, and let any other cut heal slowly."""
        scheduler = self.scheduler
        if any(member.update.broke_step for member in members):
            scheduler.max_tokens = before
        if scheduler.max_tokens < before:
            logger.warning("The token budget is now %d", scheduler.max_tokens)
            self._clean_steps = 0
        self._clean_steps += 1
        if self._clean_steps % _STEPS_TO_REGROW == 0:
            full = self._runner.caches.pool.capacity
            scheduler.max_tokens = min(full, scheduler.max_tokens * 5 // 4 + 1)

    def _commit(self, member: _Member, answers: Answers) -> None:
        update, request = member.update, member.update.request
        for choice in (turn.choice for turn in member.turns if turn.choice in answers):
            request.first_commit_at = request.first_commit_at or time.monotonic()
            choice.passes += 1
            for answer in answers[choice]:
                record = choice.apply(denoiser.decide(choice, *answer))
                update.records.append(record)
                self._tokens_generated += len(record.token_ids)
                if request.stream:
                    update.deltas.append(choice.delta(record))

    def _retire_if_done(self, update: Update) -> Update:
        request = update.request
        if isinstance(update.outcome, GenerationError):
            update.outcome.request_id, update.outcome.prompt = request.request_id, request.prompt
            self._failed += 1
        elif request.open_choices():
            return update
        else:
            update.outcome = request.output()
            self._completed += 1
        self._remove(request)
        return update

    def _remove(self, request: Request) -> bool:
        self._release_cache(request)
        return self.scheduler.remove(request)

    def _release_cache(self, request: Request) -> None:
        for choice in request.choices:
            self._runner.caches.release(choice)

    def _run_trial(self) -> None:
        """Run a small pass that is known to be valid, outside the batch and its counters."""
        params = SamplingParams(max_tokens=2, cache="none")
        request = InputProcessor(self.model, self.model.context_length).prepare(
            "trial", [0], params
        )
        [choice], size = request.open_choices(), request.token_count()
        runner = Runner(self.model, Limits(pool_tokens=size, pass_tokens=size))
        runner.run([Turn(choice, denoiser.ask(choice))])


def _limits(model: Model, config: DFastLLMConfig) -> Limits:
    is_cpu = model.device.type == "cpu"
    pass_tokens = config.max_tokens_per_pass or (
        _CPU_PASS_TOKENS if is_cpu else _ACCELERATOR_PASS_TOKENS
    )
    budget = config.max_tokens_per_batch
    if budget is None:
        bytes_per_token = kv_shape(model.module.config).bytes_per_token(model.dtype)
        full_batch = max(config.max_batch_size * model.context_length, _FULL_BATCH_AT_LEAST)
        budget = min(full_batch, tokens_that_fit(bytes_per_token, model.device))
        logger.info("A batch holds %d tokens", budget)
    return Limits(
        pool_tokens=budget,
        pass_tokens=pass_tokens,
        idle_prompts=config.max_batch_size if config.prefix_reuse else 0,
        drafts=config.speculative_depth,
    )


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
