"""A request inside the engine, and the updates that the engine gives of it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dfastllm.api.chunks import Delta
from dfastllm.api.outputs import CompletionOutput, RequestMetrics, RequestOutput
from dfastllm.api.progress import StepRecord
from dfastllm.api.prompts import CleanPrompt
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.questions.form_choice import FormChoice
from dfastllm.engine.decoding.questions.labels import LabelChoice
from dfastllm.engine.decoding.questions.parts import Parts
from dfastllm.engine.decoding.questions.scores import ScoreChoice
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.text_choice import TextChoice
from dfastllm.errors import DFastLLMError


@dataclass(eq=False, kw_only=True, slots=True)
class Request:
    """A checked and tokenized request. Once submitted, only the engine's thread changes it.

    Attributes:
        parts: Its prompts, if it has several. Its choices are then those of the current round.
        starved: Its priority has waited too long, so it goes next and gives way last.
        choices: Empty until it is about to start, so that a waiting request takes little memory.
        progress: The commits and readings that it has gained in this engine.
        cached_tokens: How many of its prompt's tokens it never had to compute, once it is admitted.
    """

    request_id: str
    prompt: CleanPrompt
    spec: RequestSpec
    priority: int
    stream: bool
    parts: Parts | None = None
    starved: bool = False
    choices: list[Choice] = field(default_factory=list)
    created_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    first_commit_at: float | None = None
    progress: int = 0
    cached_tokens: int | None = None
    has_streamed: bool = False
    _size: int = field(init=False)

    def __post_init__(self) -> None:
        self._size = (self.parts or self.spec).most_tokens

    def token_count(self) -> int:
        """Return the most room that it can take."""
        return self._size

    def open_choices(self) -> list[Choice]:
        """Return the unfinished choices."""
        if not self.choices:
            self.restore(())
        return [choice for choice in self.choices if choice.finish_reason is None]

    def restore(self, records: Iterable[StepRecord]) -> None:
        """Go to the state that a log describes, before the request has started."""
        logs: dict[int, list[StepRecord]] = {}
        for record in records:
            logs.setdefault(record.choice, []).append(record)
        if self.parts:
            self.parts.restore(logs)
            self.choices = self.parts.choices()
            return
        kind = _kind_of(self.spec)
        self.choices = [
            kind(self.spec, index, logs.get(index) or logs.get(-1 - index, []))
            for index in range(self.spec.params.n)
        ]

    def go_on(self) -> bool:
        """Once its choices have ended, start any next round, and return whether there is one."""
        if not (self.parts and self.parts.go_on(self.choices)):
            return False
        self._size, self.choices = self.parts.most_tokens, self.parts.choices()
        return True

    def output(self) -> RequestOutput:
        """Return the result; any choice that is still open counts as aborted."""
        for choice in (aborted := self.open_choices()):
            choice.finish("abort")
        now, first, canvas = time.monotonic(), self.first_commit_at, self.spec.canvas
        prompt_ids = list(
            canvas.prompt_ids[: len(canvas.prompt_ids) - canvas.thought_prefix_length]
        )
        if self.spec.score and self.spec.echoes:
            prompt_ids += self.spec.score[0]
        passes = max(choice.passes for choice in self.choices)
        if parts := self.parts:
            prompt_ids, passes = parts.prompt_ids, passes + parts.passes
            outputs = [
                CompletionOutput(0, "", [], 0.0, None, "abort") if aborted else parts.output()
            ]
        else:
            outputs = [choice.output() for choice in self.choices]
        metrics = RequestMetrics(
            forward_passes=passes,
            queue_seconds=(self.started_at or now) - self.created_at,
            first_chunk_seconds=None if first is None else first - self.created_at,
            total_seconds=now - self.created_at,
            cached_tokens=min(self.cached_tokens or 0, len(prompt_ids)),
        )
        return RequestOutput(
            request_id=self.request_id,
            model=self.spec.model.name,
            prompt=self.prompt,
            prompt_token_ids=prompt_ids,
            outputs=outputs,
            metrics=metrics,
        )


def _kind_of(spec: RequestSpec) -> Callable[[RequestSpec, int, list[StepRecord]], Choice]:
    if spec.score:
        return ScoreChoice
    if spec.form:
        return LabelChoice if spec.params.one_of else FormChoice
    return TextChoice


@dataclass(slots=True)
class Update:
    """What a step did to a request.

    Attributes:
        request: The request.
        records: Additions to its log.
        deltas: Its chunks, if it is streamed.
        outcome: Set once, when it has ended.
        evicted: It has left the engine unfinished, with its tokens kept. Its owner may submit it
            again, or let another engine go on from its log.
        broke_step: It failed because the forward pass raised even with no other request in it.
    """

    request: Request
    records: list[StepRecord] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    outcome: RequestOutput | DFastLLMError | None = None
    evicted: bool = False
    broke_step: bool = False

    @property
    def is_last(self) -> bool:
        """Whether the engine no longer has the request."""
        return self.evicted or self.outcome is not None
