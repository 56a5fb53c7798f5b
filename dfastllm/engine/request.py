"""A request inside the engine, and the news that the engine gives of it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from dfastllm.chunks import Delta
from dfastllm.engine.decoding.choice import Choice, Task
from dfastllm.errors import DFastLLMError
from dfastllm.outputs import RequestMetrics, RequestOutput
from dfastllm.progress import StepRecord
from dfastllm.prompts import CleanPrompt


@dataclass(eq=False, kw_only=True, slots=True)
class Request:
    """A checked and tokenized request. Once submitted, only the engine's thread changes it.

    Attributes:
        starved: Its priority has waited too long, so it goes next and is never preempted.
        choices: Empty until it starts, so that a waiting request takes little memory.
    """

    request_id: str
    prompt: CleanPrompt
    task: Task
    priority: int
    stream: bool
    starved: bool = False
    choices: list[Choice] = field(default_factory=list)
    created_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    first_commit_at: float | None = None

    def token_count(self) -> int:
        """Return the room that it takes: prompt plus `max_tokens`, for each choice."""
        return self.task.canvas.total_length * self.task.params.n

    def open_choices(self) -> list[Choice]:
        """Return the unfinished choices."""
        if not self.choices:
            self.choices = [Choice(self.task, index) for index in range(self.task.params.n)]
        return [choice for choice in self.choices if choice.finish_reason is None]

    def restore(self, records: Iterable[StepRecord]) -> None:
        """Go to the state that a log describes. A shorter log rolls the request back."""
        self.choices = []
        self.open_choices()
        for record in records:
            self.choices[record.choice].apply(record.commits)
            self.choices[record.choice].passes += 1

    def output(self) -> RequestOutput:
        """Return the result; any choice that is still open counts as aborted."""
        for choice in self.open_choices():
            choice.finish("abort")
        now, first = time.monotonic(), self.first_commit_at
        metrics = RequestMetrics(
            forward_passes=max(choice.passes for choice in self.choices),
            queue_seconds=(self.started_at or now) - self.created_at,
            first_chunk_seconds=None if first is None else first - self.created_at,
            total_seconds=now - self.created_at,
        )
        return RequestOutput(
            request_id=self.request_id,
            model=self.task.model.name,
            prompt=self.prompt,
            prompt_token_ids=list(self.task.canvas.prompt_ids),
            outputs=[choice.output() for choice in self.choices],
            metrics=metrics,
        )


@dataclass(slots=True)
class Update:
    """What a step did to a request.

    Attributes:
        request: The request.
        records: Additions to its log.
        deltas: Its chunks, if it is streamed.
        outcome: Set once, when it has ended.
        preempted: It gave its place to an urgent request, and waits with its tokens kept.
        broke_step: It failed because the forward pass raised even with no other request in it.
    """

    request: Request
    records: list[StepRecord] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    outcome: RequestOutput | DFastLLMError | None = None
    preempted: bool = False
    broke_step: bool = False
