"""The body of /v1/decisions, and its answer."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation

from dfastllm.api.outputs import Answer, CompletionOutput
from dfastllm.api.questions import MOST_LABELS, MOST_QUESTIONS, bad_question, read_questions
from dfastllm.api.validation import check_depth
from dfastllm.errors import ValidationError
from dfastllm_producer.openai.chat_schemas import NoEffect, RequestBody
from dfastllm_producer.openai.responses import FunctionCall, FunctionOutput, Items, as_chat
from dfastllm_producer.openai.schemas import Body, Only
from dfastllm_producer.openai.tokens import PromptTokens, response_usage

MOST_LEVELS = 10


def as_text(field: str, content: Any) -> str:
    """Return text as it is, and any other JSON as the model will read it."""
    if isinstance(content, str):
        return content
    check_depth(field, [content])
    try:
        return json.dumps(content, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError):
        raise ValidationError(f"{field} holds a value that JSON cannot", field=field) from None


def _joined(field: str, content: Any) -> Any:
    """Return parts as one text, in which each starts a line."""
    if not isinstance(content, list):
        return content
    return "\n".join(_part_text(field, part) for part in content)


def _part_text(field: str, part: Any) -> str:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": dict() | list() as data}:
            return as_text(field, data)
        case {"type": "input_image"}:
            raise ValidationError("images are not supported: give text or JSON", field=field)
    rule = "must be input_text or output_text with text, input_json with data, or a refusal"
    raise ValidationError(f"each part of {field} {rule}", field=field)


def _as_in_a_response(given: Any) -> Any:
    return list(map(_plain_item, given)) if isinstance(given, list) else given


def _plain_item(item: Any) -> Any:
    match item:
        case {"type": "custom_tool_call", "input": str(text)}:
            return item | {"type": "function_call", "arguments": json.dumps({"input": text})}
        case {"type": "custom_tool_call_output" | "function_call_output", "output": output}:
            return item | {"type": "function_call_output", "output": _joined("input", output)}
        case {"content": content}:
            return item | {"content": _joined("input", content)}
    return item


class _Option(BaseModel):
    """Not a `Body`, whose check in Python would hold the gateway up for 100,000 of these."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    description: str | None = None


class Choice(_Option):
    """An answer that a choice can have."""

    value: str | bool


class Level(_Option):
    """A step of a scale."""

    label: str


class _Asked(Body):
    name: str | None = None
    """Repeated in the answer. No two questions may have the same."""
    instructions: Annotated[
        str,
        BeforeValidator(
            lambda given: _joined("instructions", given),
            json_schema_input_type=str | list[dict[str, Any]],
        ),
    ]

    def options(self, name: str) -> dict[str, Any]:
        """Return what our question has besides its type and instructions."""
        return {}


class AskedPredicate(_Asked):
    """Whether something is true of the input."""

    type: Literal["predicate"]


class AskedChoice(_Asked):
    """Which of some choices fits the input."""

    type: Literal["choice"]
    choices: list[Choice] = Field(min_length=2, max_length=MOST_LABELS, fail_fast=True)

    def options(self, name: str) -> dict[str, Any]:
        """Our labels are text. Where both `true` and "true" are choices, quotes tell which."""
        values = [choice.value for choice in self.choices]
        labels = [as_text("questions", value) for value in values]
        if len(set(labels)) < len(set(values)):
            labels = [json.dumps(value, ensure_ascii=False) for value in values]
        return {"choices": described(name, labels, [each.description for each in self.choices])}


class AskedScore(_Asked):
    """Where the input stands on a scale."""

    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MOST_LEVELS, fail_fast=True)
    """From the lowest up."""

    def options(self, name: str) -> dict[str, Any]:
        """See `_Asked`."""
        labels = [level.label for level in self.levels]
        return {"levels": described(name, labels, [each.description for each in self.levels])}


def described(name: str, labels: Sequence[str], texts: Sequence[str | None]) -> dict[str, Any]:
    """Map a question's labels to their descriptions, and let none hide another."""
    options: dict[str, Any] = {}
    for label, text in zip(labels, texts, strict=True):
        if label in options:
            raise bad_question(name, f"the label {label!r:.80} is given twice")
        options[label] = text
    return options


Asked: TypeAlias = Annotated[AskedPredicate | AskedChoice | AskedScore, Field(discriminator="type")]


class DecisionBody(RequestBody):
    """An input, and questions about it."""

    model: Any = None  # the gateway reads it as `CompletionOptions`
    input: Annotated[Items, BeforeValidator(_as_in_a_response)]
    """Text, or a conversation. It may also hold input_json, refusals and custom tool calls."""
    questions: list[Asked] = Field(min_length=1, max_length=MOST_QUESTIONS, fail_fast=True)

    priority: SkipValidation[int | None] = None
    """From 0, the most urgent, to 9."""
    cache_salt: SkipValidation[str | None] = None
    """Only calls with the same salt and API key reuse each other's prefixes."""
    safety_identifier: NoEffect = None
    prompt_cache_key: NoEffect = None
    prompt_cache_options: NoEffect = None
    stream: Annotated[Any, Only(False, advice="decisions come whole")] = None

    def as_prompt(self) -> Any:
        """See `RequestBody`."""
        calls = {item.call_id for item in self.input if isinstance(item, FunctionCall)}
        for item in self.input:
            if isinstance(item, FunctionOutput) and item.call_id not in calls:
                message = f"input has an output for the call {item.call_id!r:.80}, but no such call"
                raise ValidationError(message, field="input")
        match messages := as_chat(self.input):
            case [{"role": "user", "content": text}]:  # which needs no chat template
                return text
        return messages

    def settings(self) -> dict[str, Any]:
        """See `RequestBody`."""
        questions: dict[str, Any] = {}
        for name, asked in self._by_name():
            if name in questions:
                raise bad_question(name, "another question has the same name: rename one")
            fields = {"type": asked.type, "instructions": asked.instructions}
            questions[name] = fields | asked.options(name)
        given = {n: getattr(self, n) for n in self.model_fields_set & {"priority", "cache_salt"}}
        return given | {"questions": read_questions(questions), "probabilities": True}

    def repeated(self) -> dict[str, Any]:
        """For each question: our name, the caller's, its type, and values that are no labels."""
        rows = []
        for name, asked in self._by_name():
            values = [each.value for each in getattr(asked, "choices", ())]
            has_booleans = any(isinstance(value, bool) for value in values)
            rows.append([name, asked.name, asked.type, values if has_booleans else None])
        return {"questions": rows}

    def _by_name(self) -> list[tuple[str, Asked]]:
        return [(each.name or f"questions[{n}]", each) for n, each in enumerate(self.questions)]


def decision_body(
    model: str, repeated: Mapping[str, Any], prompt: PromptTokens, choice: CompletionOutput
) -> dict[str, Any]:
    """Return the answers in the order of their questions. `repeated` is a `DecisionBody`'s."""
    assert choice.answers is not None
    answers = [_answer(choice.answers[name], *rest) for name, *rest in repeated["questions"]]
    return {"model": model, "answers": answers, "usage": response_usage(prompt, choice)}


def _answer(
    answer: Answer, name: str | None, kind: str, values: list[Any] | None
) -> dict[str, Any]:
    shares = answer.probabilities
    assert shares is not None
    fields = {"type": kind, "name": name} | ({} if answer.sure is None else {"sure": answer.sure})
    if kind == "predicate":
        return fields | {"probability": shares["true"]}
    if kind == "score":
        levels = enumerate(shares.items())
        listed = [{"value": n, "label": label, "probability": p} for n, (label, p) in levels]
        best: dict[str, Any] = {"score": answer.score}
    else:
        value_of = dict(zip(shares, values or shares, strict=True))
        listed = [{"value": value_of[label], "probability": p} for label, p in shares.items()]
        best = {"choice": value_of[str(answer.value)]}
    return fields | best | {"confidence": answer.confidence, "probabilities": listed}
