"""Streaming: what a step changed, and the chunks that a reader sees."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from dfastllm.api.outputs import RequestOutput, ToolCall

OPEN_MARK = "░"


@dataclass(slots=True)
class StreamChunk:
    """What a step changed in one choice.

    Attributes:
        id: Pass it as `after` to resume a queued request's stream behind this chunk.
        index: Which choice.
        new_text: Text that became final. The pieces join to exactly the final text.
        text: All final text so far.
        token_ids: The tokens that became final.
        preview: What follows `text` for now, with `░` for each open position.
        unmasked_count: Positions that are no longer open.
        total_tokens: Positions in all.
        finished: Whether this is the choice's last chunk.
        new_reasoning: Like `new_text`, for a thought.
        reasoning: All of the thought so far.
        new_tool_calls: The calls that were completed. Each comes whole, and once.
        tool_calls: All calls so far.
    """

    id: str
    index: int
    new_text: str
    text: str
    token_ids: list[int]
    preview: str
    unmasked_count: int
    total_tokens: int
    finished: bool
    new_reasoning: str = ""
    reasoning: str = ""
    new_tool_calls: list[ToolCall] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        return 1.0 if self.finished else self.unmasked_count / self.total_tokens


@dataclass(slots=True)
class Delta:
    """A chunk without the parts that a reader can work out.

    Once it is decoded, its preview goes on with the last `kept_tail` characters of the one before.
    Only the first that a worker sends for a request has `prompt_tokens`.
    """

    index: int
    new_text: str
    token_ids: list[int]
    preview: str
    unmasked_count: int
    total_tokens: int
    finished: bool = False
    new_reasoning: str = ""
    new_tool_calls: list[ToolCall] = field(default_factory=list)
    kept_tail: int = 0
    prompt_tokens: int = 0

    def then(self, later: "Delta") -> "Delta":
        """Merge with the same choice's next delta."""
        return Delta(
            self.index,
            self.new_text + later.new_text,
            self.token_ids + later.token_ids,
            later.preview,
            later.unmasked_count,
            later.total_tokens,
            later.finished,
            self.new_reasoning + later.new_reasoning,
            self.new_tool_calls + later.new_tool_calls,
            prompt_tokens=self.prompt_tokens,
        )


@dataclass(slots=True)
class _Seen:
    text: str = ""
    preview: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_tokens: int = 0
    total_tokens: int = 0
    finished: bool = False


class ChunkAssembler:
    """Turns one request's deltas, and then its output, into chunks."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, _Seen] = defaultdict(_Seen)

    def add(self, chunk_id: str, delta: Delta) -> StreamChunk:
        """Return the chunk for the next delta."""
        seen = self._choices[delta.index]
        seen.text += delta.new_text
        seen.preview = delta.preview + seen.preview[len(seen.preview) - delta.kept_tail :]
        seen.reasoning += delta.new_reasoning
        seen.tool_calls += delta.new_tool_calls
        seen.num_tokens += len(delta.token_ids)
        seen.total_tokens = delta.total_tokens
        seen.finished = delta.finished
        return StreamChunk(
            id=chunk_id,
            index=delta.index,
            new_text=delta.new_text,
            text=seen.text,
            token_ids=delta.token_ids,
            preview=seen.preview,
            unmasked_count=delta.unmasked_count,
            total_tokens=delta.total_tokens,
            finished=delta.finished,
            new_reasoning=delta.new_reasoning,
            reasoning=seen.reasoning,
            new_tool_calls=delta.new_tool_calls,
            tool_calls=seen.tool_calls.copy(),
        )

    def close(self, event_id: str, output: RequestOutput) -> Iterator[StreamChunk]:
        """Yield a last chunk for each choice that has had none: unstreamed, or aborted."""
        for choice in output.outputs:
            seen = self._choices[choice.index]
            if not seen.finished:
                total = seen.total_tokens or len(choice.token_ids)
                text, token_ids = choice.text[len(seen.text) :], choice.token_ids[seen.num_tokens :]
                thought = (choice.reasoning or "")[len(seen.reasoning) :]
                calls = (choice.tool_calls or [])[len(seen.tool_calls) :]
                rest = Delta(choice.index, text, token_ids, "", total, total, True, thought, calls)
                yield self.add(f"{event_id}-{choice.index}", rest)
