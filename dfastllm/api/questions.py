"""Typed questions about a text, and the heads that teaching leaves in them."""

import hashlib
import json
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr, model_validator

from dfastllm.api.validation import check_text, from_pydantic
from dfastllm.errors import INVALID_GRAMMAR, ValidationError

MOST_QUESTIONS = 400
MOST_LABELS = 255
DEFAULT_ACCURACY = 0.95
_LONGEST_NAME = 256
_IF_TAUGHT = "If you have taught it, give the questions that teach returned or wrote"

Label: TypeAlias = StrictStr | StrictInt
Labels: TypeAlias = list[Label] | dict[StrictStr, StrictStr | None]

# Raise it with any change to a text's features, or to the prompts that give them.
HEAD_VERSION = 1


class Head(BaseModel):
    """Turns what a model makes of a text into calibrated answers. It is plain JSON, never run.

    Arrays are little-endian and in base64. `cutoffs` and `biases` have an entry for each label.
    A span's `cutoffs` are for absent and for present values, and `SpanReader` has its other arrays.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    version: int = HEAD_VERSION
    """Of this format."""
    model: str
    """The name of the model that it was taught on, for messages."""
    fingerprint: str
    """That model's, and then a digest of its config.json and its chat template."""
    quantization: str | None
    """That model's. Under another, the head answers, but cannot say what is sure."""
    template: list[str]
    """The fixed text around the columns that the examples' texts were built from."""
    system: list[str]
    """Likewise for the system message. It is empty if there was none."""
    question: str
    """The digest of the question's wording."""
    cutoffs: list[float | None]
    """The confidence from which that answer is sure, or None if it never is."""
    sharpness: float = Field(1.0, ge=0, le=1e6)
    """Multiplies the untaught reading's logits, in a head that has no weights."""
    weights: str = ""
    """In float16, a row for each label, on the features less `center` and over `scale`."""
    biases: list[float] = []
    """Added to the products."""
    center: str = ""
    """In float32."""
    scale: str = ""
    """In float32."""
    radius: float = 0.0
    """The root mean square of those features beyond which a text is unlike the examples."""
    most_pieces: int = 0
    """For a span, the length beyond which a text is unlike the examples."""
    checksum: str
    """Of all the rest."""

    @classmethod
    def seal(cls, **fields: Any) -> Self:
        """Return a head with its checksum."""
        unchecked = cls.model_construct(checksum="", **fields)
        return cls(checksum=unchecked._digest(), **fields)

    @property
    def reads_features(self) -> bool:
        """Whether it has weights. If not, it calibrates the untaught reading, which won."""
        return bool(self.weights)

    def fits(self, text: str) -> bool:
        """Return whether a prompt has the fixed text that the examples had."""
        return all(piece.strip() in text for piece in (*self.system, *self.template))

    def _digest(self) -> str:
        return digest(self.model_dump(exclude={"checksum"}))

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("version", HEAD_VERSION) != HEAD_VERSION:
            raise ValueError(
                f"has format version {fields['version']!r:.20}, and this dfastllm reads "
                f"{HEAD_VERSION}: upgrade it, or teach the question again"
            )
        return fields

    @model_validator(mode="after")
    def _check_sum(self) -> Self:
        if self.checksum != self._digest():
            raise ValueError("is damaged (its checksum differs): restore it, or teach it again")
        return self


def digest(value: Any) -> str:
    """Return a short hash of some JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class _Question(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    type: str
    instructions: StrictStr = ""
    """The question, in plain words."""
    head: Head | None = Field(None, repr=False)
    """What `teach` fitted."""
    evaluation: dict[str, Any] | None = Field(None, repr=False)
    """What `teach` measured. It is for people, and does not travel with a request."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise _explain(error, type(self)) from None

    @cached_property
    def values(self) -> list[Any]:
        """What an answer's `value` can be, in order."""
        return list(self._options())

    @cached_property
    def labels(self) -> list[str]:
        """The same as text, as the keys of an answer's `probabilities` are."""
        return [each if isinstance(each, str) else json.dumps(each) for each in self.values]

    @cached_property
    def label_descriptions(self) -> list[str | None]:
        """For each label, what it means, if that is given."""
        options = self._options()
        return [*options.values()] if isinstance(options, dict) else [None] * len(options)

    @cached_property
    def wording(self) -> str:
        """A digest of what is asked. A taught question has that of the untaught one."""
        return digest([self.type, self.instructions, self.values, self.label_descriptions])

    @cached_property
    def key(self) -> str:
        """The same for questions that always get the same answer."""
        return self.head.checksum if self.head else self.wording

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain JSON data."""
        fields = self.model_dump(exclude_defaults=True, exclude={"head", "evaluation"})
        head = {"head": self.head.model_dump()} if self.head else {}
        return {"type": self.type, **fields, **head}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a checked copy. Pydantic's own would keep this one's `labels` and `key`."""
        own = super().model_copy(update=update, deep=deep)
        return type(self)(**{name: getattr(own, name) for name in own.model_fields_set})

    def _options(self) -> list[Any] | dict[Any, str | None]:
        return []

    def model_post_init(self, _: Any, /) -> None:
        """Check it here, since a validator would run again for every request that holds it."""
        for text in (self.instructions, *self.labels, *self.label_descriptions):
            check_text("its text", text or "")
        if self.labels and not 2 <= len(self.labels) <= MOST_LABELS:
            raise ValidationError(f"it needs 2 to {MOST_LABELS} labels, not {len(self.labels)}")
        if len({type(value) for value in self.values}) > 1:
            raise ValidationError("its labels must be all text, or all whole numbers")
        for value, count in Counter(self.values).items():
            if count > 1 or not str(value).strip() or (type(value) is int and abs(value) >= 2**63):
                fault = "is given twice" if count > 1 else "is blank, or too large"
                raise ValidationError(f"the label {reprlib.repr(value)} {fault}")
        if self.head and self.head.question != self.wording:
            raise ValidationError(
                "its words or labels have changed since it was taught: restore them, or teach it "
                "again"
            )


class ChoiceQuestion(_Question):
    """Which one of some choices fits the text."""

    type: Literal["choice"] = "choice"
    choices: Labels = []
    """A list, or a mapping from each to its description. `teach` can take them from examples."""

    def _options(self) -> Labels:
        return self.choices


class PredicateQuestion(_Question):
    """Whether something is true of the text."""

    type: Literal["predicate"] = "predicate"
    descriptions: dict[Literal["true", "false"], StrictStr | None] = {}
    """What either answer means."""

    def _options(self) -> dict[Any, str | None]:
        return {False: self.descriptions.get("false"), True: self.descriptions.get("true")}


class ScoreQuestion(_Question):
    """Where the text stands on a scale."""

    type: Literal["score"] = "score"
    levels: Labels
    """From the lowest up: a list, or a mapping from each to its description."""

    def _options(self) -> Labels:
        return self.levels


class SpanQuestion(_Question):
    """Which piece of the text, if any, is the answer."""

    type: Literal["span"] = "span"
    many: StrictBool = False
    """Return every such piece, as a list."""

    @cached_property
    def wording(self) -> str:
        """See `_Question`."""
        return digest([self.type, self.instructions, self.many])


class FeaturesQuestion(_Question):
    """How `teach` asks a worker for what a head would read of the text. It is not public."""

    type: Literal["features"] = "features"
    pieces: StrictBool = False
    """Also return the state of each piece of the text, which is what a span's head reads."""

    @cached_property
    def wording(self) -> str:
        """See `_Question`."""
        return digest([self.type, self.pieces])


Question: TypeAlias = (
    ChoiceQuestion | PredicateQuestion | ScoreQuestion | SpanQuestion | FeaturesQuestion
)
Questions: TypeAlias = dict[str, Annotated[Question, Field(discriminator="type")]]

_BY_TYPE = {kind.model_fields["type"].default: kind for kind in get_args(Question)}


def label_words(label: str) -> str:
    """Return a label as plain words, so that `card_arrival` and `CardArrival` are alike."""
    gaps = r"(?<=[^\W_])[_-]+(?=[^\W_])|(?<=[a-z])(?=[A-Z][a-z])"
    return " ".join(re.sub(gaps, " ", label).lower().split())


def bad_question(name: str, reason: str) -> ValidationError:
    """Build the error for a question that no text could be asked, which ends a whole job."""
    message = f"question {name!r:.80}: {reason}"
    return ValidationError(message, field="questions", value=name, code=INVALID_GRAMMAR)


def read_questions(given: Any, *, drops_heads: bool = False) -> dict[str, Question]:
    """Return questions given by name, as objects or mappings, or as the JSON of that.

    With `drops_heads`, they are about to be taught again, so a head that is outdated is no fault.
    """
    if isinstance(given, str):
        return dict(_read_json(given, drops_heads))
    if not isinstance(given, Mapping) or not 1 <= len(given) <= MOST_QUESTIONS:
        raise ValidationError(
            f"questions must map 1 to {MOST_QUESTIONS} names to questions, as in "
            '{"urgent": {"type": "predicate", "instructions": "Is it urgent?"}}',
            field="questions",
        )
    questions = {}
    for name, each in given.items():
        try:
            if not isinstance(name, str) or not 1 <= len(name) <= _LONGEST_NAME:
                raise ValidationError(f"its name must be text of 1 to {_LONGEST_NAME} characters")
            questions[check_text("its name", name)] = _read_question(each, drops_heads)
        except ValidationError as error:
            raise bad_question(name, error.message) from None
    return questions


def check_askable(questions: Mapping[str, Question]) -> None:
    """Refuse what only `teach` could complete."""
    for name, question in questions.items():
        if isinstance(question, FeaturesQuestion):
            if question.head or sum(each.type == "features" for each in questions.values()) > 1:
                raise bad_question(name, "features are asked for once, and have no head")
        elif not question.labels and question.type != "span":
            need = "levels" if question.type == "score" else f"choices. {_IF_TAUGHT}"
            raise bad_question(name, f"it needs {need}")
        elif question.type in ("predicate", "span") and not (
            question.head or question.instructions.strip() or any(question.label_descriptions)
        ):
            raise bad_question(
                name, f"it needs instructions, which say what is asked. {_IF_TAUGHT}"
            )


# Single requests each bring their heads, which are then checked only once.
@lru_cache(maxsize=8)
def _read_json(text: str, drops_heads: bool) -> dict[str, Question]:
    try:
        given = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cure = "To name a file in a command, write @FILE, and in Python give what the file holds"
        message = f"questions is not JSON ({error}). {cure}"
        raise ValidationError(message, field="questions") from None
    return read_questions(None if isinstance(given, str) else given, drops_heads=drops_heads)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValidationError(f"questions has the key {name!r:.80} twice", field="questions")
    return fields


def _read_question(given: Any, drops_head: bool) -> Question:
    if isinstance(given, Question):
        if not drops_head:
            return given
        given = given.to_dict()
    if not isinstance(given, Mapping) or str(given.get("type")) not in _BY_TYPE:
        raise ValidationError("it must be a mapping whose type is choice, predicate, score or span")
    fields = {str(name): value for name, value in given.items()}
    if drops_head:
        fields |= {"head": None, "evaluation": None}
    question: Question = _BY_TYPE[given["type"]](**fields)
    return question


def _explain(error: pydantic.ValidationError, kind: type[_Question]) -> ValidationError:
    fault = error.errors()[0]
    field = str(fault["loc"][0]) if fault["loc"] else ""
    if field == "head":
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "value_error":
            where = ".".join(map(str, fault["loc"]))
            reason = f"is damaged ({where:.80}: {reason}): restore it, or teach it again"
        return ValidationError(f"its head {reason}", field=field)
    if field in kind.model_fields.keys() & {"choices", "levels"} and fault["type"] != "missing":
        rule = "must be a list of texts or whole numbers, or map each text to its description"
        return ValidationError(f"{field} {rule}", field=field)
    return from_pydantic(error, kind.model_fields)
