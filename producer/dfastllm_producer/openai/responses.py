"""The answer of /v1/responses: a choice whose thought, text and calls are a list of items."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dfastllm.api.outputs import CompletionOutput, ToolCall, optional_fields
from dfastllm_producer.openai.logprobs import token_entries
from dfastllm_producer.openai.responses_schemas import THOUGHT_PREFIX
from dfastllm_producer.openai.usage import PromptTokens, response_usage

_UNLESS_GIVEN: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p")),
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
_OUR_FIELDS = ("probabilities", "label_mass", "blanks", "answers")


@dataclass(frozen=True, slots=True)
class ResponseObject:
    """One response, and its items at any stage. `repeated` is what it repeats of the request."""

    id: str
    model: str
    created: int
    repeated: Mapping[str, Any]

    @property
    def wants_summary(self) -> bool:
        """Whether a thought goes where a summary would, which is all that some clients show."""
        return "summary" in self.repeated.get("reasoning", ())

    def opened(self) -> dict[str, Any]:
        """Return the response before it has any output."""
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "output": [],
            "store": False,
            "truncation": "disabled",
            **_UNLESS_GIVEN,
            **self.repeated,
            "text": {"format": {"type": "text"}, **self.repeated.get("text", {})},
        }

    def ended(
        self, prompt: PromptTokens, choice: CompletionOutput, early_length: int | None = None
    ) -> dict[str, Any]:
        """Return the whole response. A stream tells how much of the thought preceded the text."""
        thought = choice.reasoning or ""
        early = thought[:early_length]
        is_whole = choice.finish_reason == "stop"
        status = "completed" if is_whole else "incomplete"
        output = [self.thought(early)] if early else []
        if choice.text or not choice.tool_calls:
            logprobs = token_entries(choice.logprobs or ())
            output.append(self.message(status, [text_part(choice.text, logprobs)]))
        if late := thought[len(early) :]:
            output.append(self.thought(late) | {"id": f"{THOUGHT_PREFIX}{self.id}_late"})
        output += map(call_item, choice.tool_calls or ())
        return self.opened() | {
            "status": status,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": output,
            "usage": response_usage(prompt, choice),
            **{n: value for n, value in optional_fields(choice).items() if n in _OUR_FIELDS},
        }

    def thought(self, text: str | None) -> dict[str, Any]:
        """Return the thought's item; with None, as it opens."""
        parts = [] if text is None else [self.thought_part(text)]
        item = {"id": f"{THOUGHT_PREFIX}{self.id}", "type": "reasoning", "summary": []}
        return item | {"summary" if self.wants_summary else "content": parts}

    def thought_part(self, text: str) -> dict[str, Any]:
        """Return the one part of that item."""
        return {"type": "summary_text" if self.wants_summary else "reasoning_text", "text": text}

    def message(self, status: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the text's item."""
        item = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return item | {"status": status, "content": parts}


def text_part(text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the one part of a message."""
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def call_item(call: ToolCall) -> dict[str, Any]:
    """Return a call's item."""
    item = {"id": f"fc_{call.id.removeprefix('call_')}", "type": "function_call"}
    fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
    return item | fields | {"status": "completed"}
