"""TypeSafe's format for decisions: the body of /v1/systemone, its answer and its errors."""

from collections.abc import Container, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeAlias

import pydantic
from pydantic import ConfigDict, Field, SkipValidation, TypeAdapter, field_validator

from dfastllm.api.outputs import Answer, CompletionOutput
from dfastllm.api.questions import MOST_LABELS, MOST_QUESTIONS, bad_question, read_questions
from dfastllm.errors import INVALID_GRAMMAR, ValidationError
from dfastllm_producer.openai.answers import AnswerHead
from dfastllm_producer.openai.chat_schemas import RequestBody
from dfastllm_producer.openai.decisions import MOST_LEVELS, as_text, described
from dfastllm_producer.openai.errors import ApiError
from dfastllm_producer.openai.schemas import Body, Only, fault_at
from dfastllm_producer.openai.tokens import PromptTokens

DEFAULT_MODEL = "jev-latest"
NO_IMAGES = "give the state as text or JSON, with no images"

Content: TypeAlias = str | dict[str, Any] | list[Any]

_DEFAULT_INSTRUCTIONS = "Is this true?"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class _Asked(Body):
    instructions: Content = ""


class Noul(_Asked):
    """Whether something is true of the state."""

    type: Literal["noul"]
    criteria: dict[Literal["true", "false"], Content | None] = Field(default_factory=dict)


class Choice(_Asked):
    """Which of some choices fits the state."""

    type: Literal["choice"]
    criteria: dict[str, Content | None] = Field(min_length=2, max_length=MOST_LABELS)
    """Each choice's name, and its description."""


class Score(_Asked):
    """Where the state stands on a scale."""

    type: Literal["score"]
    criteria: list[Content] = Field(min_length=2, max_length=MOST_LEVELS, fail_fast=True)
    """The levels, from the lowest up."""


Asked: TypeAlias = Annotated[Noul | Choice | Score, Field(discriminator="type")]
_ASKED: TypeAdapter[Asked] = TypeAdapter(Asked)


class SystemOneBody(RequestBody):
    """A state, and questions about it. Other fields are ignored."""

    model_config = ConfigDict(extra="ignore")

    state: Content
    questions: dict[str, SkipValidation[Asked]] = Field(min_length=1, max_length=MOST_QUESTIONS)
    """By any names."""
    cache_salt: SkipValidation[str | None] = None
    """Only calls with the same salt and API key reuse each other's prefixes."""
    assets: Annotated[Any, Only(advice=NO_IMAGES)] = None

    def as_prompt(self) -> Any:
        """See `RequestBody`."""
        return as_text("state", self.state)

    def settings(self) -> dict[str, Any]:
        """See `RequestBody`."""
        questions = {name: _question(name, asked) for name, asked in self.questions.items()}
        return {"questions": read_questions(questions), "cache_salt": self.cache_salt}

    def repeated(self) -> dict[str, Any]:
        """For each question, its type and any legend."""
        return {
            name: [asked.type, asked.criteria if isinstance(asked, Score) else None]
            for name, asked in self.questions.items()
        }

    def fill_instructions(self, taught: Container[str]) -> None:
        """Ask whether the state itself is true, for a noul that has neither words nor a head."""
        for name, asked in self.questions.items():
            is_blank = isinstance(asked, Noul) and not any(asked.criteria.values())
            if is_blank and not asked.instructions and name not in taught:
                asked.instructions = _DEFAULT_INSTRUCTIONS

    @field_validator("questions")
    @classmethod
    def _read_each(cls, questions: dict[str, Any]) -> dict[str, Asked]:
        """One at a time, since pydantic would spend a kilobyte on each fault of them all."""
        return {name: _read(name, given) for name, given in questions.items()}


def _read(name: str, given: Any) -> Asked:
    match given:
        case {"type": "box"}:
            raise bad_question(name, "a box needs an image, and images are not supported")
        case {"criteria": dict(criteria)} if len(criteria) > MOST_LABELS:
            raise bad_question(name, f"it has over {MOST_LABELS} criteria")
    try:
        return _ASKED.validate_python(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        path = fault["loc"][1:2] or ["type"]
        raise bad_question(name, fault_at(path, fault["msg"][:300]).message) from None


def _question(name: str, asked: Asked) -> dict[str, Any]:
    fields = {"instructions": as_text("questions", asked.instructions)}
    if isinstance(asked, Score):
        labels, texts = zip(*map(_level, asked.criteria), strict=True)
        return {"type": "score", **fields, "levels": described(name, labels, texts)}
    options = {
        label: None if each is None else as_text("questions", each)
        for label, each in asked.criteria.items()
    }
    if isinstance(asked, Choice):
        return {"type": "choice", **fields, "choices": options}
    return {"type": "predicate", **fields, "descriptions": options}


def _level(level: Content) -> tuple[str, str | None]:
    """The format has no labels, so this is the way to spell a taught level that is described."""
    match level:
        case {"label": str(label), "description": str(text), **rest} if not rest:
            return label, text
    return as_text("questions", level), None


def answer_body(head: AnswerHead, prompt: PromptTokens, choice: CompletionOutput) -> dict[str, Any]:
    """Return the answer to a call."""
    assert choice.answers is not None
    answers = {name: _answer(choice.answers[name], *rest) for name, rest in head.repeated.items()}
    usage = {"input_tokens": prompt.total, "output_tokens": len(choice.token_ids)}
    return {"model": head.model, "answers": answers, "usage": usage}


def _answer(answer: Answer, kind: str, legend: Sequence[Content]) -> dict[str, Any]:
    """Its confidence is 0 for an even spread, where ours is a probability."""
    shares = answer.probabilities
    assert shares is not None
    fields = {"type": kind} | ({} if answer.sure is None else {"x_sure": answer.sure})
    if kind == "noul":
        return fields | {"noul": shares["true"]}
    count = len(shares)
    if kind == "choice":
        confidence = max(0.0, (count * answer.confidence - 1) / (count - 1))
        best = {"choice": str(answer.value), "confidence": confidence}
        return fields | best | {"probabilities": shares}
    by_index, mode = dict(enumerate(shares.values())), list(shares).index(str(answer.value))
    spread = sum(share * abs(index - mode) for index, share in by_index.items())
    even_spread = sum(abs(index - (count - 1) / 2) for index in by_index) / count
    return fields | {
        "score": answer.score,
        "confidence": max(0.0, 1 - spread / even_spread),
        "legend": {str(index): level for index, level in enumerate(legend)},
        "probabilities": {str(index): share for index, share in by_index.items()},
    }


def model_body(name: str, created: int) -> dict[str, str]:
    """Return a model as this format lists it."""
    day = datetime.fromtimestamp(created, UTC).date().isoformat()
    return {"name": name, "description": "Served by dfastllm", "release_date": day}


def error_answer(error: Exception, public: ApiError) -> tuple[dict[str, Any], int]:
    """Return the body and the status for an error, of which callers may know `public`."""
    if public.status != 400:
        kind = _ERROR_TYPES.get(public.status, public.code)
        return {"detail": {"error_type": kind, "message": public.message}}, public.status
    field = (public.param or "").partition(".")[0]
    path = ["state" if field == "prompt" else field] if field else []
    if isinstance(error, ValidationError) and error.code == INVALID_GRAMMAR and error.value:
        path.append(str(error.value)[:256])  # the question's name
    return {"detail": [{"loc": ["body", *path], "msg": public.message, "type": "value_error"}]}, 422
