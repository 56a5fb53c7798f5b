"""The step: admit, plan a pass, launch it, commit its tokens, and turn those into updates."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from dfastllm.api.chunks import Delta
from dfastllm.api.params import SamplingParams
from dfastllm.engine.decoding.choice import Choice, as_generation_error
from dfastllm.engine.decoding.denoiser import Commits
from dfastllm.engine.decoding.table import FAILED, RUNNING
from dfastllm.engine.input_processor import InputProcessor
from dfastllm.engine.limits import Limits, resolve_limits
from dfastllm.engine.models.hardware import is_out_of_memory
from dfastllm.engine.models.loader import load_failure
from dfastllm.engine.models.model import Model
from dfastllm.engine.request import Request, Update
from dfastllm.engine.runner.forward_batch import Sampled
from dfastllm.engine.runner.inputs import PassPlan
from dfastllm.engine.runner.runner import Runner
from dfastllm.engine.scheduler import Scheduler
from dfastllm.engine.warmup.checks import WarmUp
from dfastllm.engine.warmup.startup import prepare_executor, start_model
from dfastllm.errors import GenerationError, describe
from dfastllm.settings import DFastLLMConfig

logger = logging.getLogger(__name__)

_STEPS_TO_REGROW = 64

T = TypeVar("T")
Deliver = Callable[[list[Update]], object]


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


@dataclass(frozen=True, slots=True)
class _Failure:
    """Why a pass failed. It is not the error, whose traceback would keep the pass's tensors."""

    cause: str
    is_out_of_memory: bool
    num_tokens: int


class _Launched(NamedTuple):
    plan: PassPlan
    wait: Callable[[], Sampled]


class EngineCore:
    """A model and its batch. Other threads may use only `input_processor` and `stats`."""

    def __init__(self, model: Model, config: DFastLLMConfig) -> None:
        self.model = model
        limits = self.limits = resolve_limits(model, config)
        self._runner = Runner(model, limits)
        self._cache = self._runner.cache
        self.input_processor = InputProcessor(model, limits.cache_tokens)
        self.scheduler: Scheduler[Request] = Scheduler(
            self._cache, limits.batch_size, limits.cache_tokens, config.starvation_seconds
        )
        self._outputs = OutputProcessor()
        self._updates: dict[Request, Update] = {}  # not yet reported
        self._ahead: _Launched | None = None  # the next step's pass, if it is already on the device
        self._completed = self._aborted = self._failed = self._clean_steps = 0

    @classmethod
    def load(cls, config: DFastLLMConfig, warm_up: WarmUp | None = None) -> "EngineCore":
        """Load the configured model and warm it up. A `warm_up` learns what was found.

        Raises:
            ModelLoadError: For any failure.
        """
        warm_up = warm_up or WarmUp(config)
        model = start_model(warm_up)
        try:
            with torch.accelerator.device_index(model.device.index):
                core = cls(model, config)
                prepare_executor(model, core._runner.executor, core.limits, warm_up)
            core._run_trial()
        except Exception as error:
            model.close()
            raise load_failure(config, model.family, error) from error
        return core

    @property
    def has_work(self) -> bool:
        """Whether any request is waiting or running, or has yet to be reported as ended."""
        scheduler = self.scheduler
        return bool(scheduler.running or scheduler.num_waiting or self._updates or self._ahead)

    @property
    def tokens_read(self) -> int:
        """How many of the fed tokens went on to the head."""
        return self._runner.tokens_read

    def add(self, request: Request) -> None:
        """Put a request in line for its next round, or end it if it has none."""
        while request.choices and not request.open_choices():  # its log may hold whole rounds
            if not request.go_on():
                self._end(request)
                return
        self.scheduler.add(request)

    def step(self, deliver: Deliver | None = None) -> list[Update]:
        """Run one pass. A request that cannot go on fails alone; a broken model raises.

        Where the device works by itself, a pass's commits become updates while the next one runs.
        If enough rows are left out of a pass, the next is launched before this one has ended.

        Args:
            deliver: Takes the updates that are ready before the pass ends.

        Returns:
            The other updates.
        """
        updates: list[Update] = []
        scheduler, passes = self.scheduler, self._runner.forward_passes
        scheduler.admit()
        self._run_batch(deliver or updates.extend)
        scheduler.publish_room()
        will_overlap = self._runner.executor.is_async and self._runner.forward_passes > passes
        if not (will_overlap and self.has_work) or self._updates or scheduler.has_evicted:
            updates += self._take_updates()
        return updates

    def abort(self, requests: Iterable[Request]) -> list[Update]:
        """End requests with what they have so far, unless they have left the engine."""
        self._process_outputs()
        for request in requests:
            if self.scheduler.remove(request):
                self._aborted += 1
                self._update_of(request).outcome = request.output()
        self.scheduler.publish_room()
        return self._take_updates()

    def evict(self, requests: Iterable[Request]) -> list[Update]:
        """Give requests back unfinished, unless they have left the engine."""
        self._process_outputs()
        for request in requests:
            self.scheduler.evict(request)
        self.scheduler.publish_room()
        return self._take_updates()

    def stats(self) -> EngineStats:
        """Return the counters."""
        return EngineStats(
            requests_completed=self._completed,
            requests_aborted=self._aborted,
            requests_failed=self._failed,
            requests_waiting=self.scheduler.num_waiting,
            requests_running=len(self.scheduler.running),
            tokens_generated=self._outputs.tokens_generated,
            tokens_fed=self._runner.tokens_fed,
            tokens_reused=self._cache.tokens_reused,
            tokens_in_use=self._cache.tokens_in_use,
            forward_passes=self._runner.forward_passes,
        )

    def _run_batch(self, deliver: Deliver) -> None:
        """Run every running request.

        Running out of memory lowers `pass_tokens`, which then grows back slowly. It is restored at
        once if a single request was the cause.
        """
        runner, before = self._runner, self._runner.pass_tokens
        ahead, self._ahead = self._ahead, None
        is_done = ahead and self._finish(ahead, deliver, may_run_ahead=True) is None
        if not (is_done or self._run(list(self.scheduler.running), deliver)):
            runner.pass_tokens = before
        if runner.pass_tokens < before:
            logger.warning("A pass now feeds at most %d tokens", runner.pass_tokens)
            self._clean_steps = 0
        self._clean_steps += 1
        if self._clean_steps % _STEPS_TO_REGROW == 0:
            runner.pass_tokens = min(self.limits.pass_tokens, runner.pass_tokens * 5 // 4 + 1)

    def _run(self, requests: list[Request], deliver: Deliver) -> bool:
        """Run requests in one pass, or in halves if that fails. Return whether none broke it."""
        running = self.scheduler.running
        if not requests or (failure := self._try_pass(requests, deliver)) is None:
            return True
        if len(requests) == 1:
            self._run_trial()  # a broken device must stop the engine, not fail every request
            if requests[0] in running:
                error = GenerationError(f"the model failed: {failure.cause}", cause=failure.cause)
                self._end(requests[0], error).broke_step = True
            return False
        if failure.is_out_of_memory:  # the cache is reserved, so it is the pass that is too large
            smaller = max(1, failure.num_tokens * 3 // 4)
            self._runner.pass_tokens = min(self._runner.pass_tokens, smaller)
        halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
        results = [self._run([r for r in half if r in running], deliver) for half in halves]
        return all(results)

    def _try_pass(self, requests: list[Request], deliver: Deliver) -> _Failure | None:
        is_whole = len(requests) == len(self.scheduler.running)
        runner, plan = self._runner, self._plan(requests, is_whole=is_whole)
        if not len(plan.fed.rows):  # they all wait for another's prefill
            return None
        if not runner.executor.is_async and (updates := self._take_updates()):
            deliver(updates)  # evictions, which need not wait for the pass
        wait = self._attempt(lambda: runner.launch(plan), plan)
        if isinstance(wait, _Failure):
            return wait
        return self._finish(_Launched(plan, wait), deliver, may_run_ahead=is_whole)

    def _finish(
        self, launched: _Launched, deliver: Deliver, *, may_run_ahead: bool
    ) -> _Failure | None:
        """Do what does not depend on a pass while it runs, and then commit it."""
        runner, (plan, wait) = self._runner, launched
        if runner.executor.is_async:
            if updates := self._take_updates():
                deliver(updates)
            if may_run_ahead and not self._ahead:
                self._ahead = self._launch_ahead(plan)
        if isinstance(sampled := self._attempt(wait, plan), _Failure):
            self.model.noise.forget_signals(runner.table, plan.targets.rows)
            return sampled
        self._outputs.add(runner.commit(plan, sampled), runner.table.choices, self._cache.requests)
        self._retire()
        return None

    def _launch_ahead(self, current: PassPlan) -> _Launched | None:
        """If that pass fails, now or later, its rows run in an ordinary one, which finds why."""
        if (plan := self._runner.plan_ahead(current)) is None:
            return None
        wait = self._attempt(lambda: self._runner.launch(plan), plan)
        return None if isinstance(wait, _Failure) else _Launched(plan, wait)

    def _plan(self, requests: list[Request], *, is_whole: bool) -> PassPlan:
        """Plan a pass and reserve its slots, evicting requests until there are enough."""
        table = self._runner.table
        for attempt in count():
            plan = self._runner.plan(table.rows() if is_whole else self._cache.rows_of(requests))
            if self._cache.reserve(plan.fed):
                break
            if attempt == 0:
                self._cache.note_shortage()
            self.scheduler.make_room()
        return plan

    def _attempt(self, work: Callable[[], T], plan: PassPlan) -> T | _Failure:
        try:
            return work()
        except Exception as error:
            self._runner.release(plan)
            cause = describe(error)
            logger.warning("A pass over %d sequences failed: %s", len(plan.fed.rows), cause)
            return _Failure(cause, is_out_of_memory(error), len(plan.fed.values))

    def _retire(self) -> None:
        """Free the room of the sequences that need no more passes. Their text follows later."""
        table, cache = self._runner.table, self._cache
        for row in np.flatnonzero(table.is_live & (table.state["ending"] == FAILED)).tolist():
            if table.is_live[row]:  # or it went with another choice that failed
                self._end(cache.requests[row], table.choices[row].error)
        if not len(rows := np.flatnonzero(table.is_live & (table.state["ending"] != RUNNING))):
            return
        requests = dict.fromkeys(cache.requests[row] for row in rows.tolist())
        cache.finish(rows)
        for request in requests:
            if all(choice.row is None for choice in request.choices):
                self.scheduler.remove(request)

    def _process_outputs(self) -> None:
        """Turn the commits so far into updates, and end what their text has ended."""
        for choice, request in self._outputs.process(self._updates).items():
            if choice.row is not None and not choice.error:  # at a stop string
                self._cache.finish(np.array([choice.row]))
            is_over = choice.error or not request.open_choices()
            if is_over and self._updates[request].outcome is None:
                self.scheduler.remove(request)
                if choice.error:
                    self._end(request, choice.error)
                else:
                    self.add(request)

    def _take_updates(self) -> list[Update]:
        self._process_outputs()
        for request in self.scheduler.take_evicted():
            self._update_of(request).evicted = True
        updates, self._updates = self._updates, {}
        return list(updates.values())

    def _update_of(self, request: Request) -> Update:
        return self._updates.get(request) or self._updates.setdefault(request, Update(request))

    def _end(self, request: Request, error: GenerationError | None = None) -> Update:
        self.scheduler.remove(request)
        if error:
            error.request_id, error.prompt = request.request_id, request.prompt
        self._failed += error is not None
        self._completed += error is None
        update = self._update_of(request)
        update.outcome = error or request.output()
        return update

    def _run_trial(self) -> None:
        """Run a small pass that is known to be valid, outside the batch and its counters."""
        block_length = 2 if self.model.needs_block_length else None
        params = SamplingParams(max_tokens=2, cache="none", block_length=block_length)
        request = InputProcessor(self.model, self.model.context_length).prepare(
            "trial", [0], params
        )
        size = request.token_count()
        runner = Runner(self.model, Limits(batch_size=1, cache_tokens=size, pass_tokens=size))
        runner.cache.allocate([request])
        runner.cache.reserve((plan := runner.plan(runner.table.rows())).fed)
        runner.launch(plan)()


class OutputProcessor:
    """Turns commits into text, stop strings, chunks and logs. No pass waits for any of it.

    Attributes:
        tokens_generated: Tokens whose text has been released.
    """

    def __init__(self) -> None:
        self.tokens_generated = 0
        self._steps: list[tuple[Commits, dict[int, Choice], dict[int, Request], bool]] = []

    def add(
        self, steps: list[Commits], choices: dict[int, Choice], requests: dict[int, Request]
    ) -> None:
        """Queue a pass's steps, with the choice and the request that each row belongs to now."""
        choices, requests = choices.copy(), requests.copy()
        self._steps += [(step, choices, requests, step is steps[0]) for step in steps]

    def process(self, updates: dict[Request, Update]) -> dict[Choice, Request]:
        """Add to the update of each request that has advanced. Return the choices that ended."""
        ended: dict[Choice, Request] = {}
        steps, self._steps, now = self._steps, [], time.monotonic()
        for step, choices, requests, is_new_pass in steps:
            start = step.state["answer_start"]
            columns = step.state["final_end"] - start, step.state["block_end"] - start
            for row, commits, num_final, block_end, ending in zip(
                step.rows.tolist(),
                step.each,
                *(column.tolist() for column in (*columns, step.state["ending"])),
                strict=True,
            ):
                choice, request = choices[row], requests[row]
                if choice.finish_reason or choice.error:  # it went on for a step past its end
                    continue
                update = updates.get(request) or _update_of(request, updates, now)
                choice.passes += is_new_pass
                try:
                    record = choice.apply(commits, num_final, ending)
                    self.tokens_generated += len(record.token_ids)
                    request.progress += record.num_kept
                    if request.parts:
                        update.records += request.parts.records(choice, record)
                    else:
                        update.records.append(record)
                        guesses = step.previews.get(row) if request.stream else None
                        if request.stream and (delta := choice.delta(record, block_end, guesses)):
                            update.deltas.append(_with_prompt_tokens(delta, request))
                except Exception as error:
                    choice.error = as_generation_error(error)
                if choice.finish_reason or choice.error:
                    ended[choice] = request
        return ended


def _with_prompt_tokens(delta: Delta, request: Request) -> Delta:
    if not request.has_streamed:
        canvas, request.has_streamed = request.spec.canvas, True
        delta.prompt_tokens = len(canvas.prompt_ids) - canvas.thought_prefix_length
    return delta


def _update_of(request: Request, updates: dict[Request, Update], now: float) -> Update:
    request.first_commit_at = request.first_commit_at or now
    return updates.setdefault(request, Update(request, [], []))
