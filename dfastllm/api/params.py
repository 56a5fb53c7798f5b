"""What a request asks of the model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

import pydantic
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema

from dfastllm.api.forms import parse_form
from dfastllm.api.questions import Questions, check_askable, read_questions
from dfastllm.api.validation import check_depth, check_text, from_pydantic, invalid
from dfastllm.errors import ValidationError

Mode: TypeAlias = Literal["standard", "fast", "turbo", "streaming"]
Cache: TypeAlias = Literal["none", "prefix", "dual", "vicinity"]
Remasking: TypeAlias = Literal[
    "low_confidence", "random", "entropy", "maskgit_plus", "topk_margin", "origin"
]

_MAX_COUNT = 2**20
_MOST_BIASES = 1024
_GRAMMAR_FIELDS = ("json_schema", "regex", "one_of", "form")
# Every field on which it can depend whether a request's grammar compiles.
GRAMMAR_SOURCES = frozenset(
    (*_GRAMMAR_FIELDS, "questions", "tools", "tool_choice", "parallel_tool_calls")
)
_PLAIN_JSON = ("json_schema", "chat_template_kwargs", "logit_bias", "tools")
JSON_FIELDS = (*_PLAIN_JSON, "questions")
_SWITCHES = (
    "ignore_eos",
    "probabilities",
    "continue_final_message",
    "add_generation_prompt",
    "allow_special_tokens",
    "parallel_tool_calls",
)
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias")
# A form decides by itself what is fed, and fills each blank from the left.
_NOT_FOR_FORMS = ("steps", "steps_per_block", "remasking", "lookahead")
# Questions generate nothing, and the engine writes their prompts. A job always has a max_tokens.
_FOR_QUESTIONS = frozenset(
    {"questions", "probabilities", "max_tokens", "temperature", "seed"}
    | {"allow_special_tokens", "cache_salt"}
)

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Bias = Annotated[float, Field(ge=-100, le=100, strict=True)]

_MOST_TOOLS = 512
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
_FUNCTION_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool}
_TOOL_SHAPE = '{"type": "function", "function": {"name": ...}}'


class _OnlyDeclaredFields(GenerateJsonSchema):
    """Pydantic's schemas allow any other key, with which a model could go on for ever."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        fields = super().model_schema(schema)
        return fields if schema.get("root_model") else _closed(fields)

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _closed(fields: dict[str, Any]) -> dict[str, Any]:
    fields.setdefault("additionalProperties", False)
    return fields


class SamplingParams(BaseModel):
    """How to generate one request's choices. Immutable, and checked when it is built.

    Raises:
        ValidationError: For a bad value, or an unknown field.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    n: int = Field(1, ge=1, le=128)
    """Choices to generate."""
    max_tokens: int = Field(16, ge=1, le=_MAX_COUNT)
    """Most tokens in each choice. Labels and forms set their own length."""
    temperature: float = Field(1.0, ge=0, le=100)
    """0 is greedy; higher is more random. Unset, it is 0 for labels, or else the model's own."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this share of the probability."""
    top_k: int = Field(-1, ge=-1, le=2**31)
    """Sample from this many likeliest tokens; -1 or 0 means all."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    """Makes sampling repeatable."""
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    """Text that ends a choice, and is left out of it."""
    stop_token_ids: list[_TokenId] = Field([], max_length=256)
    """Tokens that end a choice, besides the model's own."""
    ignore_eos: bool = False
    """Go on past stop tokens."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from the logit of every token already generated."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Subtracted from a token's logit once for each time it was generated."""
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    """Above 1, discourages the tokens of the prompt and of the answer so far."""
    logit_bias: dict[_TokenId, _Bias] | None = Field(None, max_length=_MOST_BIASES)
    """What to add to the logits of some tokens, by id, as JSON, such as {"42": -100}."""
    logprobs: int | None = Field(None, ge=0, le=20)
    """Return each token's log-probability, with this many alternatives."""
    suffix: str | None = None
    """Text that follows the answer, which then fills the gap."""
    json_schema: dict[str, Any] | None = None
    """The answer is JSON that fits this schema. In Python it may be a pydantic class."""
    regex: str | None = None
    """The whole answer matches this pattern."""
    one_of: list[Annotated[str, Field(min_length=1)]] | None = Field(
        None, min_length=1, fail_fast=True
    )
    """The answer is one of these strings."""
    form: str | None = None
    """The answer is this text, with its blanks filled: [[name]], [[name: N]], [[name: a|b]]."""
    questions: Questions | None = None
    """Typed questions about the prompt, by name, as JSON. Each gets its own answer."""
    probabilities: bool = False
    """Return the probability of every label of one_of, of a form's blanks or of a question."""
    tools: list[dict[str, Any]] | None = None
    """Functions that the model may call, as JSON in the shape of OpenAI's chat API."""
    tool_choice: str | dict[str, Any] | None = None
    """none, auto, required, or a named tool as JSON. With tools, the default is auto."""
    parallel_tool_calls: bool = True
    """Let an answer call more than one tool."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, as JSON, such as {"enable_thinking": true}."""
    continue_final_message: bool = False
    """Go on from the end of a chat's last message, rather than open a new turn."""
    add_generation_prompt: bool | None = None
    """Open the assistant's turn behind a chat. That is done unless the last message goes on."""
    allow_special_tokens: bool = False
    """Read special tokens in messages and cells as tokens. A plain prompt always does."""
    cache_salt: str | None = Field(None, max_length=256)
    """Only requests with the same salt reuse each other's prefixes."""
    mode: Mode = "fast"
    """A preset for the decoding rule and the cache."""
    steps: int | None = Field(None, ge=1, le=_MAX_COUNT)
    """Passes for the whole answer. Without a threshold, selects the fixed schedule."""
    steps_per_block: int | None = Field(None, ge=1, le=_MAX_COUNT)
    """Most passes for each block, which is what the model cards of SDAR and LLaDA2 call steps."""
    block_length: int | None = Field(None, ge=1, le=_MAX_COUNT)
    """Tokens finished at a time, left to right."""
    confidence_threshold: float | None = Field(None, ge=0, le=1)
    """Commit every position that is at least this likely."""
    edit_threshold: float | None = Field(None, ge=0, le=1)
    """LLaDA2.1: a token of the open block gives way to another that is more likely than this."""
    remasking: Remasking | None = None
    """The order in which positions are committed."""
    cache: Cache | None = None
    """What a full-attention model may reuse between passes."""
    max_parallel_tokens: int | None = Field(None, ge=1, le=_MAX_COUNT)
    """Most tokens committed in one pass; 8 in streaming mode."""
    lookahead: int | None = Field(None, ge=0, le=_MAX_COUNT)
    """Open positions past the block that a full-attention model is fed, besides the last."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise from_pydantic(error, type(self).model_fields) from None

    @classmethod
    def from_openai_params(cls, /, **fields: Any) -> Self:
        """Build from an OpenAI-style request, in which None means the default and 0 means 0."""
        return cls(**{name: value for name, value in fields.items() if value is not None})

    def replace(self, /, **fields: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**given_fields(self) | fields)

    @property
    def grammar_field(self) -> str | None:
        """The name of the field that constrains the answer, if one does."""
        if self.tool_choice not in (None, "none", "auto"):
            return "tools"
        return next((name for name in _GRAMMAR_FIELDS if getattr(self, name) is not None), None)

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        """Those of `tools` that `tool_choice` lets an answer call."""
        choice, tools = self.tool_choice, self.tools or []
        if isinstance(choice, dict):
            return [t for t in tools if t["function"]["name"] == choice["function"]["name"]]
        return [] if choice == "none" else tools

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_lookalikes(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name not in _SWITCHES:
            raise ValueError("cannot be true or false")
        if isinstance(value, str):
            check_text(str(info.field_name), value)
        return value

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @field_validator(*_PLAIN_JSON, mode="before")
    @classmethod
    def _as_plain_json(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        try:
            if isinstance(value, type) and issubclass(value, BaseModel):
                value = value.model_json_schema(schema_generator=_OnlyDeclaredFields)
            elif isinstance(value, str):
                value = json.loads(value)
            if info.field_name == "tools":
                value = clean_tools(value)
            text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError, pydantic.PydanticUserError) as error:
            raise ValueError(f"is not JSON ({error})") from None
        value = json.loads(check_text(str(info.field_name), text))
        if (
            info.field_name == "logit_bias"
            and isinstance(value, dict)
            and len(value) > _MOST_BIASES
        ):
            # Pydantic counts them last, after spending a kilobyte on each one that is bad.
            raise ValueError(f"should have at most {_MOST_BIASES} items, not {len(value)}")
        return value

    @field_validator("questions", mode="before")
    @classmethod
    def _as_questions(cls, value: Any) -> Any:
        if value is None or value == "null":  # as text, like the other fields that are JSON
            return None
        check_askable(questions := read_questions(value))
        return questions

    @field_serializer("questions", when_used="unless-none")
    def _as_mappings(self, questions: Questions) -> dict[str, Any]:
        return {name: question.to_dict() for name, question in questions.items()}

    @field_validator("logit_bias")
    @classmethod
    def _in_order(cls, value: dict[int, float] | None) -> dict[int, float] | None:
        return dict(sorted(value.items())) if value else None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_tool_choice(cls, value: Any) -> Any:
        return clean_tool_choice(value)

    @model_validator(mode="after")
    def _check_questions(self) -> Self:
        if self.questions:
            self._refuse(sorted(self.model_fields_set - _FOR_QUESTIONS), "questions")
            if self.temperature and "temperature" in self.model_fields_set:
                raise invalid("temperature", self.temperature, "must be 0 with questions")
        return self

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.grammar_field == "tools" and not self.callable_tools:
            raise invalid("tool_choice", self.tool_choice, "must ask for a tool that is in tools")
        if self.callable_tools:
            self._refuse(["regex", "one_of", "form", "suffix"], "tools")
        if self.grammar_field == "tools":
            self._refuse(["continue_final_message"], "a required or named tool")
        return self

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        given = [name for name in _GRAMMAR_FIELDS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValidationError(f"give only one of {' and '.join(given)}", field=given[1])
        if given and self.stop:
            raise ValidationError(
                f"stop cannot be used with {given[0]}: it could cut a valid answer short",
                field="stop",
                value=self.stop,
            )
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        blanks = () if self.form is None else parse_form(self.form).blanks
        has_labels = self.one_of or self.questions or any(blank.labels for blank in blanks)
        if self.probabilities and not has_labels:
            advice = "give questions, one_of, or a form with [[name: a|b]]"
            raise ValidationError(f"probabilities needs labels: {advice}", field="probabilities")
        if self.form is not None:
            self._refuse(_NOT_FOR_FORMS, "a form")
        elif self.one_of:
            self._refuse(["lookahead"], "one_of")
            self._refuse(_PENALTIES if self.probabilities else (), "probabilities")
        return self

    @model_validator(mode="after")
    def _check_form_penalties(self) -> Self:
        if self.form is not None and self.probabilities:
            self._refuse(_PENALTIES, "probabilities")
        return self

    @model_validator(mode="after")
    def _make_labels_greedy(self) -> Self:
        if (is_form(self) or self.questions) and "temperature" not in self.model_fields_set:
            self.__dict__["temperature"] = 0.0  # it stays unset, so `replace` decides anew
        return self

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        self._refuse(["steps"] if self.steps_per_block else [], "steps_per_block")
        return self

    @model_validator(mode="after")
    def _check_turn(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            self._refuse(["add_generation_prompt"], "continue_final_message")
        return self

    def _refuse(self, names: Sequence[str], other: str) -> None:
        for name in names:
            if (value := getattr(self, name)) != type(self).model_fields[name].default:
                raise ValidationError(
                    f"{name} cannot be used with {other}", field=name, value=value
                )


class _StoredParams(SamplingParams):
    """Release 0.2 stored penalties with a form's probabilities. They steer only its free text."""

    @model_validator(mode="after")
    def _check_form_penalties(self) -> Self:
        return self


def stored_params(fields: Mapping[str, Any] | None) -> SamplingParams:
    """Return parameters that any release has stored."""
    try:
        return clean_params(fields)
    except ValidationError as error:
        if fields is None or error.field not in _PENALTIES:
            raise
        return _StoredParams(**fields)


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the fields that were set. Questions stay objects, so no head is checked again."""
    return {name: value for name, value in params if name in params.model_fields_set}


def is_form(params: SamplingParams) -> bool:
    """Return whether the answer is a form. `one_of` is a form of one blank."""
    return params.form is not None or params.one_of is not None


def refuse_joined_labels(params: SamplingParams) -> None:
    """Refuse a job's or a command's labels if they were typed as one.

    A single request is not checked: a program may well be left with one candidate.
    """
    if params.one_of and len(params.one_of) == 1 and "," in params.one_of[0]:
        raise ValidationError(
            "one_of has one label, which holds commas, so it is the only possible answer: give "
            "each label by itself, as in --one-of a --one-of b. If it is meant so, give it twice",
            field="one_of",
        )


def clean_params(params: SamplingParams | Mapping[str, Any] | None) -> SamplingParams:
    """Return parameters given as an object, a mapping of fields, or None for the defaults."""
    if isinstance(params, SamplingParams):
        return params
    if params is None:
        return SamplingParams()
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise invalid("params", params, "must be SamplingParams")
    return SamplingParams(**params)


def params_for_each(
    prompts: Sequence[Any], params: SamplingParams | Sequence[SamplingParams] | None
) -> list[SamplingParams]:
    """Pair each prompt of a batch with its parameters: one for all, or one each."""
    if isinstance(prompts, str) or not isinstance(prompts, Sequence):
        raise invalid("prompts", prompts, "must be a list of prompts")
    if not isinstance(params, Sequence):
        return [clean_params(params)] * len(prompts)
    if len(params) != len(prompts):
        raise ValidationError(
            f"got {len(params)} params for {len(prompts)} prompts: give one, or one each",
            field="params",
        )
    return [clean_params(each) for each in params]


def clean_tools(value: Any) -> list[dict[str, Any]] | None:
    """Check tools in the shape of OpenAI's chat API. A flag gives each, or a list, as text."""
    if not isinstance(value, list | tuple | None):
        raise invalid("tools", value, "must be a list")
    tools: list[Any] = []
    for item in value or ():
        parsed = _parsed_json("tools", item)
        tools += parsed if isinstance(item, str) and isinstance(parsed, list) else [parsed]
    if len(tools) > _MOST_TOOLS:
        message = f"tools has {len(tools)} items, and the limit is {_MOST_TOOLS}"
        raise ValidationError(message, field="tools")
    functions: dict[str, dict[str, Any]] = {}
    for function in map(_clean_function, tools):
        if functions.setdefault(function["name"], function) is not function:
            raise invalid("tools", function["name"], "must each have a name of their own")
    return [{"type": "function", "function": each} for each in functions.values()] or None


def clean_tool_choice(value: Any) -> str | dict[str, Any] | None:
    """Check a word, or a named tool, which a flag gives as text."""
    if value is None or (isinstance(value, str) and value in ("none", "auto", "required")):
        return value
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _parsed_json("tool_choice", value)
    function = _function_of(value)
    if function is None or not isinstance(function.get("name"), str):
        raise invalid("tool_choice", value, f"must be none, auto, required or {_TOOL_SHAPE}")
    return {"type": "function", "function": {"name": function["name"]}}


def _parsed_json(field: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise invalid(field, value, "must be JSON") from None


def _function_of(value: Any) -> Mapping[str, Any] | None:
    is_function = isinstance(value, Mapping) and value.get("type", "function") == "function"
    function = value.get("function") if is_function else None
    return function if isinstance(function, Mapping) else None


def _clean_function(tool: Any) -> dict[str, Any]:
    if (given := _function_of(tool)) is None:
        raise invalid("tools", tool, f"must each be {_TOOL_SHAPE}")
    function = {key: value for key, value in given.items() if value is not None}
    for key, value in function.items():
        if not isinstance(value, _FUNCTION_FIELDS.get(key, ())):
            rule = "can only have a name, a description, a schema as parameters, and strict"
            raise invalid("tools", {key: value}, rule)
    check_depth("tools", function)
    if not re.fullmatch(TOOL_NAME, name := function.get("name", "")):
        raise invalid("tools", name, "must have names of 1 to 128 letters, digits, '_', '.' or '-'")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise invalid("tools", name, "must have parameters of the type object")
    return function
