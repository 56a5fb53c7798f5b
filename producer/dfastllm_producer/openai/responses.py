"""/v1/responses: its body, which becomes a chat, and its answer.

In both, a turn's thought, text and calls are a list of items.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    ValidationInfo,
    field_validator,
)

from dfastllm.api.outputs import CompletionOutput, ToolCall, optional_fields
from dfastllm.api.validation import invalid
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.chat_schemas import (
    Effort,
    GenerationBody,
    NamedSchema,
    NoEffect,
    PlainFormat,
    Verbosity,
    with_allowed_tools,
    with_effort,
)
from dfastllm_producer.openai.schemas import Body, Metadata, Only
from dfastllm_producer.openai.tokens import PromptTokens, response_usage, token_entries

_UNLESS_GIVEN: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p")),
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
_OUR_FIELDS = ("probabilities", "label_mass", "blanks", "answers")

NOTHING_STORED = "responses are not stored here"
THOUGHT_PREFIX = "rs_"
_MOST_ITEMS = 10_000
_SEND_IT_ALL = f"{NOTHING_STORED}, so send the whole conversation as input"


class _Item(Body):
    """A caller sends an answer's items back whole, with their ids, statuses and more."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Item):
    """Part of an item's text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _as_parts(content: Any) -> Any:
    if isinstance(content, list):
        return list(map(_refusal_as_text, content))
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _refusal_as_text(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part


_Parts: TypeAlias = Annotated[
    list[TextPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
]


class Message(_Item):
    """A turn of the conversation."""

    type: Literal["message"] = "message"
    role: str
    content: _Parts | None = Field(None, validate_default=True)

    @field_validator("content")
    @classmethod
    def _require_content(cls, content: Any, info: ValidationInfo) -> Any:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("is required")
        return content

    @property
    def text(self) -> str | None:
        """Its content. `clean_prompt` decides where that may be null."""
        return None if self.content is None else _text(self.content)


class FunctionCall(_Item):
    """A call that the model made."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutput(_Item):
    """What that call returned."""

    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


class Thought(_Item):
    """What the model thought before its next item."""

    type: Literal["reasoning"]
    content: _Parts | None = None
    summary: _Parts | None = None


Item: TypeAlias = Message | FunctionCall | FunctionOutput | Thought


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if not isinstance(given, list) or not given or not all(isinstance(e, dict) for e in given):
        raise invalid("input", given, "must be text, or a list of one or more items")
    if len(given) > _MOST_ITEMS:
        message = f"the prompt is too long: input has over {_MOST_ITEMS:,} items"
        raise ValidationError(message, field="input")
    items = []
    for item in given:
        kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
        if kind != "item_reference":
            items.append(item | {"type": kind})
        elif not str(item.get("id")).startswith(THOUGHT_PREFIX):  # a chat needs no past thought
            message = f"input cannot refer to an item: {_SEND_IT_ALL}"
            advice = "which clients do once they are given store: false"
            raise ValidationError(f"{message}, {advice}", field="input")
    return items


Items: TypeAlias = Annotated[
    list[Annotated[Item, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(_as_items),
]


class FunctionTool(_Item):
    """A function that the model may call. No other kind of tool is supported."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Body):
    """The function that the model must call."""

    type: Literal["function"]
    name: str


class AllowedTools(Body):
    """The only functions that the model may call."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Any]


def _check_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return NamedFunction(type="function", name=name)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return AllowedTools(type="allowed_tools", mode=mode, tools=tools)
    rule = "must be none, auto, required, a function by its name, or allowed_tools with a mode"
    raise invalid("tool_choice", choice, rule)


class FlatSchemaFormat(NamedSchema):
    """A schema, as a response has it."""

    type: Literal["json_schema"]
    name: str = "response"


class TextOptions(Body):
    """What the answer's text must be."""

    format: Annotated[PlainFormat | FlatSchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Verbosity = None


class ReasoningOptions(Body):
    """Whether the model thinks."""

    effort: Effort | None = None
    """`none` switches thinking off, and any other switches it on."""
    summary: Literal["auto", "concise", "detailed"] | None = None
    """With any value, the whole thought is given as its summary."""
    context: Annotated[Any, Only("auto")] = None
    mode: Annotated[Any, Only("standard")] = None


class ResponsesBody(GenerationBody):
    """A conversation to answer, all of which is in the request."""

    input: Items
    instructions: str | None = None
    """A system message."""
    max_output_tokens: SkipValidation[int | None] = None
    """Our max_tokens."""
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedFunction | AllowedTools | None,
        BeforeValidator(_check_choice),
    ] = None
    include: list[str] = Field([], fail_fast=True)
    """Only message.output_text.logprobs adds anything."""
    top_logprobs: SkipValidation[int] = 0
    """Alternatives for each token, up to 20."""
    metadata: Metadata | None = None
    """Repeated in the answer."""
    truncation: Literal["auto", "disabled"] | None = None
    """A prompt that is too long is refused either way."""
    max_tool_calls: NoEffect = None  # it counts only OpenAI's built-in tools

    n: Annotated[Any, Only(1, advice="a response has one choice")] = None
    previous_response_id: Annotated[Any, Only(advice=_SEND_IT_ALL)] = None
    conversation: Annotated[Any, Only(advice=_SEND_IT_ALL)] = None
    prompt: Annotated[Any, Only(advice="prompts are not stored here, so send it as input")] = None
    background: Annotated[Any, Only(False, advice=f"{NOTHING_STORED}, so use a batch")] = None
    context_management: Annotated[Any, Only([], advice=_SEND_IT_ALL)] = None

    def as_prompt(self) -> Any:
        """See `RequestBody`."""
        return as_chat(self.input, self.instructions)

    def settings(self) -> dict[str, Any]:
        """See `RequestBody`."""
        fields, choice = super().settings(), self.tool_choice
        if self.max_output_tokens is not None:
            fields["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            fields["logprobs"] = self.top_logprobs
        if self.tools is not None:
            fields["tools"] = list(map(_nested, self.tools))
        if isinstance(choice, AllowedTools):
            fields["tool_choice"] = {"type": choice.type, "allowed_tools": dict(choice)}
        elif choice is not None:
            fields["tool_choice"] = choice if isinstance(choice, str) else _nested(choice)
        return with_effort(with_allowed_tools(fields), self.reasoning.effort)

    def repeated(self) -> dict[str, Any]:
        """See `RequestBody`."""
        names = {"instructions", "max_output_tokens", "metadata", "reasoning", "text", "tools"}
        fields = self.model_dump(
            include={*names, "tool_choice"}, by_alias=True, exclude_none=True, warnings=False
        )
        extra = self.model_extra or {}
        return fields | {
            name: extra[name]
            for name in ("parallel_tool_calls", "temperature", "top_p")
            if name in extra
        }

    def _grammars(self) -> list[tuple[str, str, Any]]:
        schema = self.text.format.grammar() if self.text.format else None
        return [*super()._grammars(), ("text.format", "json_schema", schema)]


def as_chat(items: list[Item], instructions: str | None = None) -> list[dict[str, Any]]:
    """Return the messages that some items stand for."""
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    for item, following in pairwise([*items, None]):
        match item:
            case Message(role="assistant"):
                _turn(messages, before=("content",))["content"] = item.text
            case Message():
                messages.append({"role": item.role, "content": item.text})
            case FunctionCall():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                _turn(messages, before=()).setdefault("tool_calls", []).append(call)
            case FunctionOutput():
                result = {"tool_call_id": item.call_id, "content": _text(item.output)}
                messages.append({"role": "tool", **result})
            case Thought() if thought := _text(item.content or item.summary or []):
                is_early = isinstance(following, Message) and following.role == "assistant"
                # A late one follows the text of its turn.
                turn = _turn(messages, before=("tool_calls", *["content"] * is_early))
                turn["reasoning"] = turn.get("reasoning", "") + thought
    if not messages:
        raise ValidationError("input must hold a message", field="input")
    return messages


def _text(parts: list[TextPart]) -> str:
    return "".join(part.text for part in parts)


def _nested(flat: FunctionTool | NamedFunction) -> dict[str, Any]:
    return {"type": "function", "function": flat.model_dump(exclude={"type"}, exclude_none=True)}


def _turn(messages: list[dict[str, Any]], before: tuple[str, ...]) -> dict[str, Any]:
    """Return the assistant's message that an item belongs to.

    That is the last one, unless it already has one of the parts that the item comes `before`.
    """
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(last.get(name) for name in before):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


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
