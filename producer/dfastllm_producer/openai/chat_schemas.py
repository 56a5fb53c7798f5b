"""The bodies of chat and text completions, and what they share with that of a response."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import pydantic
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    TypeAdapter,
    model_validator,
)

from dfastllm.api.params import SamplingParams, clean_tools
from dfastllm.api.questions import FeaturesQuestion, Question, bad_question, read_questions
from dfastllm.api.validation import invalid, unknown_field
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.schemas import CHAT_URL, Body, Only

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NoEffect: TypeAlias = Annotated[Any, Field(description="Accepted, and has no effect.")]
Verbosity: TypeAlias = Annotated[Any, Only("medium", advice="ask for it in the prompt")]

_SETTINGS = frozenset({*SamplingParams.model_fields, "priority"})


class Format(Body):
    """What an answer must be. Its other fields, such as `name` and `strict`, have no effect."""

    model_config = ConfigDict(extra="ignore")


class PlainFormat(Format):
    """Any text, or any JSON object."""

    type: Literal["text", "json_object"]

    def grammar(self) -> Any:
        """Return it as our `json_schema`."""
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Format):
    """JSON that fits a schema."""

    schema_: dict[str, Any] = Field(alias="schema")

    def grammar(self) -> Any:
        """Return it as our `json_schema`."""
        return self.schema_ or "{}"


class SchemaFormat(Format):
    """A schema, as a chat wraps it."""

    type: Literal["json_schema"]
    json_schema: NamedSchema

    def grammar(self) -> Any:
        """Return it as our `json_schema`."""
        return self.json_schema.grammar()


ResponseFormat: TypeAlias = PlainFormat | SchemaFormat
_FORMATS: TypeAdapter[ResponseFormat] = TypeAdapter(
    ResponseFormat, config=ConfigDict(defer_build=True)
)


def read_format(response_format: Any) -> ResponseFormat:
    """Check a `response_format`."""
    try:
        return _FORMATS.validate_python(response_format)
    except pydantic.ValidationError:
        rule = "must have the type text or json_object, or json_schema with a json_schema.schema"
        raise invalid("response_format", response_format, rule) from None


class StructuredOutputs(Body):
    """vLLM's way to constrain an answer."""

    json_: SkipValidation[dict[str, Any] | str | None] = Field(None, alias="json")
    """Our json_schema."""
    regex: SkipValidation[str | None] = None
    choice: SkipValidation[list[str] | None] = None
    """Our one_of."""
    json_object: bool | None = None
    """The answer is any JSON object."""
    grammar: Annotated[Any, Only(advice="give json, regex or choice")] = None
    structural_tag: Annotated[Any, Only()] = None
    whitespace_pattern: Annotated[Any, Only()] = None
    disable_any_whitespace: Annotated[Any, Only(False)] = None
    disable_additional_properties: Annotated[Any, Only(False)] = None
    disable_fallback: NoEffect = None


class RequestBody(Body):
    """A body that becomes a prompt and sampling parameters, in a call or in a batch's line."""

    def as_prompt(self) -> Any:
        """Return the prompt, for `clean_prompt` to check."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Return the sampling parameters and the priority that were given, under our names."""
        raise NotImplementedError

    def repeated(self) -> dict[str, Any]:
        """Return what the answer repeats of the request."""
        return {}


class GenerationBody(RequestBody):
    """A body that asks for generation.

    Any field of `SamplingParams` may stand beside the declared ones. That class checks them, and
    those marked `SkipValidation`, once the defaults of the job or the gateway have been added.
    """

    model_config = ConfigDict(extra="allow")

    # The gateway reads these three as `CompletionOptions`. They mean nothing to a job.
    model: Any = None
    stream: Annotated[Any, Only(False, advice="a batch's answers come whole")] = None
    stream_options: Any = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    """Our json_schema."""
    guided_regex: SkipValidation[str | None] = None
    """Our regex."""
    guided_choice: SkipValidation[list[str] | None] = None
    """Our one_of."""

    user: NoEffect = None
    metadata: NoEffect = None
    store: NoEffect = None
    service_tier: NoEffect = None
    safety_identifier: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_options: NoEffect = None
    prompt_cache_retention: NoEffect = None
    guided_decoding_backend: NoEffect = None

    moderation: Annotated[Any, Only()] = None
    guided_grammar: Annotated[Any, Only(advice="give a schema, a regex or choices")] = None
    min_tokens: Annotated[Any, Only(0)] = None
    skip_special_tokens: Annotated[Any, Only(True)] = None
    include_stop_str_in_output: Annotated[Any, Only(False)] = None
    use_beam_search: Annotated[Any, Only(False)] = None

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unknown(cls, given: dict[str, Any], read: Callable[[Any], Self]) -> Self:
        unknown = {name for name in given.keys() - _SETTINGS if name not in cls.model_fields}
        body = read({name: value for name, value in given.items() if name not in unknown})
        for name in sorted(unknown):  # only now, since a missing prompt is the better hint
            if given[name] is not None:
                raise unknown_field(name, {*_SETTINGS, *cls.model_fields})
        return body

    def settings(self) -> dict[str, Any]:
        """See `RequestBody`."""
        fields = dict(self.model_extra or {})
        for given_as, name, value in self._grammars():
            if value is not None and name in fields:
                raise ValidationError(f"give only one of {given_as} and {name}", field=given_as)
            fields |= {} if value is None else {name: value}
        if fields.get("top_p") == 0:  # callers' way to ask for the likeliest token
            fields |= {"top_p": 1, "top_k": 1}
        if (stop := fields.get("stop")) == "" or (isinstance(stop, list) and "" in stop):
            fields["stop"] = [each for each in stop if each != ""]
        if "questions" in fields:
            fields["questions"] = _public_questions(fields["questions"])
        return with_allowed_tools(fields)

    def _grammars(self) -> list[tuple[str, str, Any]]:
        """Return the other spellings of a grammar: each one's name, ours, and its value."""
        spellings = [
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "one_of", self.guided_choice),
        ]
        if given := self.structured_outputs:
            any_object = {"type": "object"} if given.json_object else None
            names = ("json_schema", "json_schema", "regex", "one_of")
            values = (given.json_, any_object, given.regex, given.choice)
            spellings += [("structured_outputs", *pair) for pair in zip(names, values, strict=True)]
        return spellings


def _public_questions(given: Any) -> dict[str, Question]:
    questions = read_questions(given)
    for name, question in questions.items():
        if isinstance(question, FeaturesQuestion):  # it returns the model's hidden states
            raise bad_question(name, "the type features is only for teach")
    return questions


def with_allowed_tools(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn a choice of `allowed_tools` into its mode. The model is shown only those tools."""
    match choice := fields.get("tool_choice"):
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)},
        }:
            tools = {
                each["function"]["name"]: each for each in clean_tools(fields.get("tools")) or ()
            }
            names = {_tool_name(each) for each in allowed}
            if not names <= tools.keys():
                raise invalid("tool_choice", allowed, "must allow only functions that are in tools")
            subset = [tool for name, tool in tools.items() if name in names]
            return fields | {"tools": subset, "tool_choice": mode}
        case {"type": "allowed_tools"}:
            rule = "must give allowed_tools a list of tools, and the mode auto or required"
            raise invalid("tool_choice", choice, rule)
    return fields


def _tool_name(tool: Any) -> str | None:
    """A chat nests it, and a response does not."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return name
    return None


def with_effort(fields: dict[str, Any], effort: Effort | None) -> dict[str, Any]:
    """Switch thinking on or off, as vLLM does. The template's own variable wins."""
    options = fields.get("chat_template_kwargs", {})
    if effort is None or not isinstance(options, dict):
        return fields
    return fields | {"chat_template_kwargs": {"enable_thinking": effort != "none", **options}}


class _CompletionBody(GenerationBody):
    max_completion_tokens: SkipValidation[int | None] = None
    """Overrides max_tokens."""
    response_format: Annotated[ResponseFormat | None, BeforeValidator(read_format)] = None
    best_of: Any = None
    """Only 1, or the same as n."""

    functions: Annotated[Any, Only([], advice="give tools")] = None
    function_call: Annotated[Any, Only("none", "auto", advice="give tool_choice")] = None
    modalities: Annotated[Any, Only(["text"])] = None
    audio: Annotated[Any, Only()] = None
    prediction: Annotated[Any, Only()] = None
    verbosity: Verbosity = None
    web_search_options: Annotated[Any, Only()] = None

    def settings(self) -> dict[str, Any]:
        fields = super().settings()
        if self.best_of not in (None, 1, fields.get("n")):  # or choices would be left out
            raise ValidationError("best_of is not supported", field="best_of")
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields

    def _grammars(self) -> list[tuple[str, str, Any]]:
        schema = self.response_format.grammar() if self.response_format else None
        return [*super()._grammars(), ("response_format", "json_schema", schema)]


class ChatBody(_CompletionBody):
    """A conversation to answer."""

    messages: SkipValidation[list[dict[str, Any]]]
    """Their content is text only."""
    logprobs: SkipValidation[bool] = False
    """Return each token's log-probability."""
    top_logprobs: SkipValidation[int] = 0
    """Alternatives for each token, up to 20."""
    reasoning_effort: Effort | None = None
    """`none` switches thinking off, and any other switches it on."""
    echo: Annotated[Any, Only(False, advice="it is for text completions")] = None

    def as_prompt(self) -> Any:
        """See `RequestBody`."""
        messages = self.messages
        if not _holds_messages(messages) or not all(isinstance(m, Mapping) for m in messages):
            raise invalid("messages", messages, "must be a list of one or more messages")
        return messages

    def settings(self) -> dict[str, Any]:
        """See `RequestBody`."""
        fields = super().settings()
        if self.logprobs not in (True, False):
            rule = "must be true or false; top_logprobs is the count"
            raise invalid("logprobs", self.logprobs, rule)
        if self.logprobs or self.top_logprobs:
            fields["logprobs"] = self.top_logprobs
        return with_effort(fields, self.reasoning_effort)


class TextBody(_CompletionBody):
    """One or more texts to continue."""

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    """Text, token ids, or a list of either."""
    echo: bool = False
    """Put the prompt before the answer. With logprobs, max_tokens may be 0."""
    reasoning_effort: Annotated[Any, Only("none", advice="it is for chats")] = None

    def as_prompt(self) -> Any:
        """See `RequestBody`."""
        prompt = self.prompt
        if _holds_messages(prompt) or (
            isinstance(prompt, list) and any(map(_holds_messages, prompt))
        ):
            raise invalid("prompt", prompt, f"must be text or token ids; messages go to {CHAT_URL}")
        return prompt


def _holds_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(isinstance(each, Mapping) for each in prompt)
