"""The events of a stream: a completion's chunks, or a response's typed events."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeAlias

from dfastllm.api.chunks import StreamChunk
from dfastllm.api.forms import spaced, wants_space_after
from dfastllm.api.outputs import CompletionOutput
from dfastllm_producer.openai.answers import AnswerHead, ending_fields, tool_call_body
from dfastllm_producer.openai.responses import text_part
from dfastllm_producer.openai.schemas import CHAT_URL, StreamOptions
from dfastllm_producer.openai.tokens import PromptTokens, Usage, logprobs_body

Event: TypeAlias = dict[str, Any]


class CompletionStream:
    """The chunks of a chat or a text completion. A choice's index counts over all prompts."""

    ending_mark = b"data: [DONE]\n\n"

    def __init__(self, head: AnswerHead, options: StreamOptions, prompt_tokens: int) -> None:
        """`prompt_tokens` is what is known of them before any request has ended."""
        self._url, self._usage, self._prompt_tokens = head.url, Usage(), prompt_tokens
        self._has_running_usage = bool(options.continuous_usage_stats)
        self._wants_usage = options.include_usage or self._has_running_usage
        self._fields = head.fields(is_chunk=True) | ({"usage": None} if self._wants_usage else {})
        self._tokens_by_choice: Counter[int] = Counter()
        self._completion_tokens = 0
        self._owed_a_space: set[int] = set()  # choices, before their first text

    def opening(self, n: int) -> Iterator[Event]:
        """Yield what comes before any text."""
        for index in range(n) if self._url == CHAT_URL else ():
            yield self._chunk(index, "", {"role": "assistant"})

    def echo(self, index: int, prompt: CompletionOutput, *, adds_space: bool) -> Event:
        """Return the chunk that repeats a choice's prompt."""
        if adds_space and wants_space_after(prompt.text):
            self._owed_a_space.add(index)
        return self._chunk(
            index, prompt.text, {}, logprobs=logprobs_body(self._url, prompt.logprobs)
        )

    def update(self, chunk: StreamChunk) -> Iterator[Event]:
        """Yield what a step adds. It may add nothing."""
        self._count(chunk.index, len(chunk.token_ids))
        more: dict[str, Any] = {"reasoning": chunk.new_reasoning} if chunk.new_reasoning else {}
        if calls := chunk.new_tool_calls:
            numbered = enumerate(calls, start=len(chunk.tool_calls) - len(calls))
            more["tool_calls"] = [{"index": n} | tool_call_body(call) for n, call in numbered]
        if (text := chunk.new_text) and chunk.index in self._owed_a_space:
            self._owed_a_space.remove(chunk.index)
            text = spaced(text, wants_space=True)
        if text or more:
            yield self._chunk(chunk.index, text, more)

    def ending(self, index: int, prompt: PromptTokens, choice: CompletionOutput) -> Iterator[Event]:
        """Yield a choice's last chunk. A prompt counts with its first choice."""
        if not choice.index:
            self._usage.add_prompt(prompt)
        self._usage.add_completion(len(choice.token_ids))
        self._count(index, len(choice.token_ids) - self._tokens_by_choice[index])
        yield self._chunk(index, "", {}, **ending_fields(self._url, choice))

    def closing(self) -> Iterator[Event]:
        """Yield what follows the last choice."""
        if self._wants_usage:
            yield self._fields | {"choices": [], "usage": self._usage}

    def failure(self, body: dict[str, Any]) -> Event:
        """Return the last event of a stream that fails with this error."""
        return body

    def _chunk(self, index: int, text: str, more: dict[str, Any], **ending: Any) -> Event:
        is_chat = self._url == CHAT_URL
        said = {"delta": {"content": text} | more} if is_chat else {"text": text} | more
        choice = {"index": index, **said, "logprobs": None, "finish_reason": None, **ending}
        if not self._has_running_usage:
            return self._fields | {"choices": [choice]}
        prompt = max(self._prompt_tokens, self._usage["prompt_tokens"])
        counts = {"prompt_tokens": prompt, "completion_tokens": self._completion_tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        return self._fields | {"choices": [choice], "usage": usage}

    def _count(self, index: int, num_tokens: int) -> None:
        self._tokens_by_choice[index] += num_tokens
        self._completion_tokens += num_tokens


class ResponseStream:
    """The events of /v1/responses, with the methods of `CompletionStream`.

    Each item ends before the next opens, in the whole response's order. So a thought that
    begins in mid-text waits for the text's end, and calls come last.
    """

    ending_mark = b""

    def __init__(self, head: AnswerHead) -> None:
        self._response, self._numbers, self._index = head.response(), count(), -1
        self._item: dict[str, Any] = {}  # the open one, as it opened
        self._early_thought = ""

    def opening(self, n: int) -> Iterator[Event]:
        """See `CompletionStream`."""
        yield self._event("created", response=self._response.opened())
        yield self._event("in_progress", response=self._response.opened())

    def update(self, chunk: StreamChunk) -> Iterator[Event]:
        """See `CompletionStream`."""
        if chunk.new_reasoning and self._item.get("type") != "message":
            self._early_thought = chunk.reasoning
            if not self._item:
                yield from self._open(self._response.thought(None))
            yield self._text_event("delta", delta=chunk.new_reasoning)
        if chunk.new_text:
            if self._item.get("type") == "reasoning":
                yield from self._close(self._response.thought(chunk.reasoning))
            if not self._item:
                yield from self._open(self._response.message("in_progress", []))
            yield self._text_event("delta", delta=chunk.new_text, logprobs=[])

    def ending(self, index: int, prompt: PromptTokens, choice: CompletionOutput) -> Iterator[Event]:
        """See `CompletionStream`."""
        response = self._response.ended(prompt, choice, len(self._early_thought))
        for item in response["output"][self._index + (not self._item) :]:
            if item["type"] == "function_call":
                yield from self._call(item)
                continue
            if not self._item and item["type"] == "message":
                yield from self._open(self._response.message("in_progress", []))
            elif not self._item:
                [part] = item.get("content") or item["summary"]
                yield from self._open(self._response.thought(None) | {"id": item["id"]})
                yield self._text_event("delta", delta=part["text"])
            yield from self._close(item)
        yield self._event(response["status"], response=response)

    def closing(self) -> Iterator[Event]:
        """See `CompletionStream`."""
        return iter(())

    def failure(self, body: dict[str, Any]) -> Event:
        """The documented fields, and `error`, by which OpenAI's client knows to raise."""
        flat = {name: body["error"][name] for name in ("code", "message", "param")}
        return {"type": "error", "sequence_number": next(self._numbers), **flat, **body}

    def _open(self, item: dict[str, Any]) -> Iterator[Event]:
        self._item, self._index = item, self._index + 1
        yield self._event("output_item.added", output_index=self._index, item=item)
        if item["type"] != "function_call":
            is_text = item["type"] == "message"
            part = text_part("", []) if is_text else self._response.thought_part("")
            yield self._part_event("added", part)

    def _close(self, item: dict[str, Any]) -> Iterator[Event]:
        for part in item.get("content") or item.get("summary") or ():
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._text_event("done", **said)
            yield self._part_event("done", part)
        self._item = {}
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _call(self, item: dict[str, Any]) -> Iterator[Event]:
        name, arguments = item["name"], item["arguments"]
        yield from self._open(item | {"arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield from self._close(item)

    @property
    def _is_summary(self) -> bool:
        return self._item["type"] == "reasoning" and self._response.wants_summary

    def _part_event(self, stage: str, part: dict[str, Any]) -> Event:
        if self._is_summary:
            return self._item_event(f"reasoning_summary_part.{stage}", summary_index=0, part=part)
        return self._item_event(f"content_part.{stage}", content_index=0, part=part)

    def _text_event(self, stage: str, **fields: Any) -> Event:
        if self._is_summary:
            return self._item_event(f"reasoning_summary_text.{stage}", summary_index=0, **fields)
        kind = "output_text" if self._item["type"] == "message" else "reasoning_text"
        return self._item_event(f"{kind}.{stage}", content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Event:
        return self._event(name, item_id=self._item["id"], output_index=self._index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
