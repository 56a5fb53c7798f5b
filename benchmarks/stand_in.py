"""Workers whose step is a sleep. Their loop, scheduler, writes and metrics are the real ones.

Importing this module replaces the engine's modules through which a worker would load torch.
"""

import asyncio
import gc
import logging
import sys
import time
import zlib
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

from dfastllm import CompletionOutput, DFastLLMConfig, SamplingParams
from dfastllm.api.chunks import OPEN_MARK, Delta
from dfastllm.api.outputs import FinishReason
from dfastllm.api.progress import Commit, StepRecord
from dfastllm.broker.leases import Leases
from dfastllm.broker.redis.connection import Connection
from dfastllm.engine.scheduler import Scheduler
from dfastllm.settings import QueueSettings, WorkerSettings
from dfastllm_worker.metrics import Metrics

PROMPT_TOKENS, TOKENS_PER_STEP, BLOCK_LENGTH = 100, 4, 32
_TOKEN_ID, _TOKEN_TEXT = 5000, "word"


@cache
def _record(index: int, start: int, stop: int) -> StepRecord:
    commits = tuple(Commit(offset, _TOKEN_ID, -0.1) for offset in range(start, stop))
    return StepRecord(index, commits, _TOKEN_TEXT * len(commits), (_TOKEN_ID,) * len(commits))


class _Choice:
    def __init__(self, spec: Any, index: int, log: object) -> None:
        self._total, self._index = spec.params.max_tokens, index
        self._count = self.passes = 0
        self.finish_reason: FinishReason | None = None

    def advance(self) -> StepRecord:
        start, self._count = self._count, min(self._count + TOKENS_PER_STEP, self._total)
        self.passes += 1
        self.finish_reason = "length" if self._count == self._total else None
        return _record(self._index, start, self._count)

    def delta(self, record: StepRecord) -> Delta:
        preview, is_last = OPEN_MARK * (self._total - self._count), bool(self.finish_reason)
        news = record.new_text, list(record.token_ids), preview
        return Delta(self._index, *news, self._count, self._total, is_last)

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason

    def output(self) -> CompletionOutput:
        text, token_ids = _TOKEN_TEXT * self._count, [_TOKEN_ID] * self._count
        return CompletionOutput(
            self._index, text, token_ids, -1.5, None, self.finish_reason or "abort"
        )


def _replace(module: str, **names: object) -> None:
    sys.modules[f"dfastllm.engine.{module}"] = cast(Any, SimpleNamespace(**names))


_replace("core", EngineCore=object)
_replace("decoding.choice", Choice=_Choice)
_replace("decoding.spec", RequestSpec=None)
_replace("decoding.text.text_choice", TextChoice=_Choice)
_replace("decoding.questions.labels", LabelChoice=None)
_replace("decoding.questions.form_choice", FormChoice=None)
_replace("decoding.questions.parts", Parts=object)
_replace("decoding.questions.scores", ScoreChoice=None)
_replace("decoding.text.detokenizer", Stops=None)
_replace("kernels.sampling", random_key=lambda *parts: zlib.crc32(repr(parts).encode()))

from dfastllm.engine.request import Request, Update  # noqa: E402
from dfastllm_worker.worker import Worker  # noqa: E402

del sys.modules["dfastllm.engine.kernels.sampling"]  # `benchmarks.support` needs the real one


class _Memory:
    """A KV cache that is never short of room."""

    tokens_promised = 0

    def tokens_needed_with(self, request: Request, others: Iterable[Request]) -> int:
        return 0

    def tokens_needed(self, request: Request) -> int:
        return 0

    def allocate(self, requests: Iterable[Request]) -> None:
        pass

    def free(self, request: Request) -> list[Request]:
        return []


class _Core:
    def __init__(
        self, batch_size: int, step_seconds: float, counts: MutableSequence[int], slot: int
    ) -> None:
        self._step_seconds, self._counts, self._slot = step_seconds, counts, slot
        self.scheduler: Scheduler[Request] = Scheduler(_Memory(), batch_size, batch_size * 4096, 30)
        self.input_processor, self.add = self, self.scheduler.add
        self.model = SimpleNamespace(
            name="stand-in",
            fingerprint="0123456789abcdef",
            config_digest="",
            device="none",
            dtype_name="none",
            weight_format=None,
            context_length=4096,
            block_length=BLOCK_LENGTH,
            stop_ids=(),
            sampling_defaults={},
            noise=SimpleNamespace(),
            tokenizer=SimpleNamespace(
                has_chat_template=False, chat_template=None, quotes_special=lambda *_: False
            ),
        )

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.num_waiting)

    def prepare(
        self,
        request_id: str,
        prompt: str,
        params: SamplingParams,
        *,
        priority: int,
        stream: bool,
        **_: Any,
    ) -> Request:
        length = PROMPT_TOKENS + params.max_tokens
        spec: Any = SimpleNamespace(
            model=self.model,
            params=params,
            stops=SimpleNamespace(marks={}),
            form=None,
            score=None,
            decoding=SimpleNamespace(block_length=BLOCK_LENGTH),
            most_tokens=length,
            canvas=SimpleNamespace(prompt_ids=[_TOKEN_ID] * PROMPT_TOKENS, thought_prefix_length=0),
        )
        return Request(
            request_id=request_id, prompt=prompt, spec=spec, priority=priority, stream=stream
        )

    def check_budget(self, request: Request) -> None:
        pass

    def step(self, _: object) -> list[Update]:
        self.scheduler.admit()
        time.sleep(self._step_seconds)
        self._counts[self._slot] += len(self.scheduler.running)
        return [self._advance(request) for request in list(self.scheduler.running)]

    def abort(self, requests: list[Request]) -> list[Update]:
        return [Update(r, outcome=r.output()) for r in requests if self.scheduler.remove(r)]

    def evict(self, requests: list[Request]) -> list[Update]:
        return [Update(r, evicted=True) for r in requests if self.scheduler.remove(r)]

    def stats(self) -> Any:
        return SimpleNamespace(tokens_in_use=0)

    def _advance(self, request: Request) -> Update:
        [choice] = cast(list[_Choice], request.open_choices())
        record, request.progress = choice.advance(), choice.passes
        update = Update(request, [record], [choice.delta(record)] if request.stream else [])
        if choice.finish_reason:
            self.scheduler.remove(request)
            update.outcome = request.output()
        return update


@dataclass(frozen=True)
class Device:
    """What stands in for a GPU."""

    batch_size: int
    step_seconds: float

    def serve(self, url: str, counts: MutableSequence[int], slots: range) -> None:
        """Be a worker for each slot, and add the size of each step's batch to `counts[slot]`."""
        # A measurement ends with its job being deleted under the workers.
        logging.getLogger("dfastllm_worker.attempt").setLevel(logging.ERROR)
        gc.freeze()
        gc.set_threshold(100_000)
        asyncio.run(self._serve(url, counts, slots))

    async def _serve(self, url: str, counts: MutableSequence[int], slots: range) -> None:
        config, settings = DFastLLMConfig(model="stand-in"), WorkerSettings()
        queue = QueueSettings(redis_url=url)
        async with asyncio.TaskGroup() as group:
            for slot in slots:
                leases = Leases(
                    connection=Connection(queue),
                    worker_id=f"stand-in-{slot}",
                    lease_seconds=settings.lease_seconds,
                    starvation_seconds=config.starvation_seconds,
                    max_attempts=settings.max_attempts,
                )
                core: Any = _Core(self.batch_size, self.step_seconds, counts, slot)
                worker = Worker(core, leases, Metrics(is_served=True), config, settings)
                group.create_task(worker.run())
                await asyncio.sleep(0.02)  # or their first calls would time out behind each other
