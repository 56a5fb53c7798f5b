"""A request inside the engine, and the updates that the engine gives of it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from dfastllm.chunks import Delta
from dfastllm.engine.decoding.choice import Choice
from dfastllm.engine.decoding.masked import MaskedDenoiser
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.table import SequenceTable
from dfastllm.errors import DFastLLMError
from dfastllm.outputs import RequestMetrics, RequestOutput
from dfastllm.progress import StepRecord
from dfastllm.prompts import CleanPrompt


@dataclass(eq=False, kw_only=True, slots=True)
class Request:
    """A checked and tokenized request. Once submitted, only the engine's thread changes it.

    Attributes:
        starved: Its priority has waited too long, so it goes next and gives way last.
        choices: Empty until it is about to start, so that a waiting request takes little memory.
    """

    request_id: str
    prompt: CleanPrompt
    spec: RequestSpec
    priority: int
    stream: bool
    starved: bool = False
    choices: list[Choice] = field(default_factory=list)
    created_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    first_commit_at: float | None = None
    _size: int = field(init=False)

    def __post_init__(self) -> None:
        self._size = self.spec.most_tokens

    def token_count(self) -> int:
        """Return the most room that it can take."""
        return self._size

    def open_choices(self) -> list[Choice]:
        """Return the unfinished choices."""
        if not self.choices:
            self.choices = [Choice(self.spec, index) for index in range(self.spec.params.n)]
        return [choice for choice in self.choices if choice.finish_reason is None]

    def restore(self, records: Iterable[StepRecord]) -> None:
        """Go to the state that a log describes. A shorter log rolls the request back."""
        self.choices = []
        logs: dict[Choice, list[StepRecord]] = {choice: [] for choice in self.open_choices()}
        for record in records:
            logs[self.choices[record.choice]].append(record)
        for choice, log in logs.items():
            if log:
                _replay(choice, log)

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
            model=self.spec.model.name,
            prompt=self.prompt,
            prompt_token_ids=list(self.spec.canvas.prompt_ids),
            outputs=[choice.output() for choice in self.choices],
            metrics=metrics,
        )


def _replay(choice: Choice, log: list[StepRecord]) -> None:
    """Run a new choice's log through a table of its own, which any thread may do."""
    assert choice.saved is not None
    table = SequenceTable()
    row = table.add(choice, choice.saved)
    MaskedDenoiser(choice.spec.model, table).replay(row, log)
    if choice.error:
        raise choice.error
    choice.saved, choice.passes, state = table.save(row), len(log), table.state[row]
    commits = tuple(commit for record in log for commit in record.commits)
    choice.apply(commits, int(state["final_end"] - state["answer_start"]), int(state["ending"]))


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
