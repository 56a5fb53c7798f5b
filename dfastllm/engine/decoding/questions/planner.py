"""Preparing typed questions: the prompts that the engine writes, and what it reads behind them.

Heads are fitted to the prompt about a text's topic, so a change to it must raise `HEAD_VERSION`.
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain, product
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dfastllm.api.answers import AnswerReader, ModelIdentity
from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt, Message, Span, as_messages, with_question
from dfastllm.api.questions import Question, SpanQuestion, bad_question, digest, label_words
from dfastllm.api.spans import SpanReader
from dfastllm.engine.decoding.canvas import Canvas
from dfastllm.engine.decoding.config import DecodingConfig
from dfastllm.engine.decoding.questions.form_tokens import room_for
from dfastllm.engine.decoding.questions.parts import (
    Part,
    Parts,
    QuestionChoice,
    QuestionReadout,
    Readout,
    WordScorer,
)
from dfastllm.engine.decoding.questions.spans import SpanPlan, SpanPlanner
from dfastllm.engine.decoding.spec import RequestSpec
from dfastllm.engine.decoding.text.detokenizer import Stops
from dfastllm.engine.decoding.text.thought import plan_thought
from dfastllm.engine.kernels.sampling import seed_for_prompt
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner.heads import num_features
from dfastllm.engine.tokenizing import PromptEncoder, Speller
from dfastllm.errors import INVALID_GRAMMAR, ValidationError

_TOPIC_QUESTION = "What is this message about? Answer in one word."
_TOPIC_BEFORE, _TOPIC_AFTER = "Message: ", "\nThis message is about"
_REMEMBERED_QUESTIONS, _REMEMBERED_PLANS = 512, 32

T = TypeVar("T")


@dataclass(frozen=True)
class Keyed(Generic[T]):
    """A value for a cache, which knows it by its key alone."""

    key: object
    value: T = field(compare=False)


class _Framing(NamedTuple):
    """How a prompt is encoded and fed."""

    params: SamplingParams
    decoding: DecodingConfig


class _Plan(NamedTuple):
    """What all texts with the same questions share.

    Attributes:
        topic: What is read behind the prompt about the topic, if any question needs it.
        lettered: The words and the reading of each question that has a prompt of its own.
        scorers: Those of `topic`.
        spans: The span questions, if there are any.
    """

    topic: Readout | None
    lettered: Sequence[tuple[str, Readout]]
    scorers: Sequence[WordScorer]
    spans: SpanPlan | None


def identity_of(model: Model) -> ModelIdentity:
    """Return what a head must have been taught on. Stored heads hold it, so it must not change."""
    settings = digest([model.config_digest, model.tokenizer.chat_template])[:8]
    quantization = model.weight_format.name if model.weight_format else None
    return ModelIdentity(model.name, f"{model.fingerprint}-{settings}", quantization)


class QuestionPlanner:
    """Turns a text and its questions into parts, for one model.

    All the taught questions are read behind one prompt, which asks for the text's topic. So are
    untaught choices on a model without a chat template. A chat model gets a prompt for each
    untaught question, with the text first, so that they can share its keys and values.
    """

    def __init__(
        self,
        model: Model,
        encoder: PromptEncoder,
        speller: Speller,
        spans: SpanPlanner,
        budget: int,
    ) -> None:
        self._model, self._encoder, self._speller, self._budget = model, encoder, speller, budget
        self._spans, self._width = spans, int(model.module.config.hidden_size)
        self._identity = identity_of(model)
        self._can_chat = model.tokenizer.has_chat_template
        self._plan = lru_cache(_REMEMBERED_PLANS)(self._new_plan)
        self._framing = lru_cache(_REMEMBERED_PLANS)(self._new_framing)
        self._reader = lru_cache(_REMEMBERED_QUESTIONS)(self._new_reader)
        self._scorer = lru_cache(_REMEMBERED_QUESTIONS)(self._new_scorer)

    def parts(
        self, prompt: CleanPrompt, params: SamplingParams, slots: Sequence[Span] | None = None
    ) -> Parts:
        """Return what must run to answer a request's questions. Spans come from its `slots`."""
        questions = params.questions or {}
        plan = self._plan(Keyed(tuple((n, each.key) for n, each in questions.items()), questions))
        search = self._spans.search(plan.spans, prompt, slots) if plan.spans else None
        topic_spec = partial(self.topic_spec, allows_special=params.allow_special_tokens)
        parts: list[Part] = []
        if plan.topic and plan.topic.projection and search:
            parts += self._spans.states(search, prompt, plan.topic, topic_spec, self._topic_offsets)
        elif plan.topic:
            parts.append(Part(topic_spec(prompt), partial(QuestionChoice, plan.topic)))
        for words, readout in plan.lettered:
            framing = self._framing(params.allow_special_tokens, None)
            spec = self._spec(with_question(prompt, words), framing)
            parts.append(Part(spec, partial(QuestionChoice, readout)))
        if search:
            parts += self._spans.quotes(search, prompt, params)
        add_spans = search.complete if search else None
        text = "\n".join(message["content"] for message in as_messages(prompt))
        unfit = [name for name, each in questions.items() if each.head and not each.head.fits(text)]
        return Parts(questions, parts, plan.scorers, self._budget, add_spans, unfit)

    def topic_prompt(self, prompt: CleanPrompt) -> str | list[Message]:
        """Return the prompt from which a text's features are read."""
        if self._can_chat:
            return with_question(prompt, _TOPIC_QUESTION)
        *earlier, last = as_messages(prompt)
        if earlier or last["role"] != "user":
            message = "this model has no chat template: ask questions of one text, or user message"
            raise ValidationError(message, field="messages")
        return f"{_TOPIC_BEFORE}{last['content']}{_TOPIC_AFTER}"

    def topic_spec(self, prompt: CleanPrompt, *, allows_special: bool = False) -> RequestSpec:
        """Return that prompt's pass. It uses no cache, since features need every position."""
        return self._spec(self.topic_prompt(prompt), self._framing(allows_special, "none"))

    def _topic_offsets(self, prompt: CleanPrompt, spec: RequestSpec) -> np.ndarray:
        """Return where each token of a `topic_spec` starts and ends in the text."""
        own, tokenizer = self.topic_prompt(prompt), self._model.tokenizer
        if isinstance(own, str):
            offsets = tokenizer.offsets(own, spec.params, [(0, len(own))])
            offsets -= len(_TOPIC_BEFORE)
            return offsets
        return tokenizer.offsets(own, spec.params)

    def _spec(self, prompt: str | list[Message], framing: _Framing) -> RequestSpec:
        model, (params, decoding) = self._model, framing
        self._encoder.refuse_huge_text(prompt)
        is_plain = isinstance(prompt, str)
        prompt_ids, tail_ids = self._encoder.encode(
            prompt, params, [(0, len(prompt))] if is_plain else ()
        )
        prompt_ids += plan_thought(model, prompt_ids, params, is_chat=not is_plain).empty_thought
        if is_plain and model.family.geometry.sees_whole_canvas:
            tail_ids = [*self._full_stop, *tail_ids]
        least, most = room_for(model, decoding, tail_ids, 1)
        return RequestSpec(
            model=model,
            params=params,
            decoding=decoding,
            canvas=Canvas(model, decoding, prompt_ids, tail_ids, most, min_tokens=least),
            seed=seed_for_prompt(0, prompt_ids) if model.noise.is_random else None,
            stop_ids=model.stop_ids,
            stops=Stops((), {}),
        )

    @cached_property
    def _full_stop(self) -> list[int]:
        return self._model.tokenizer.encode(".")

    def _new_framing(self, allows_special: bool, cache: str | None) -> _Framing:
        """Each prompt is laid out as for a label of one token, whichever that is."""
        params = SamplingParams(
            one_of=["A"],
            probabilities=True,
            temperature=0,
            chat_template_kwargs={"enable_thinking": False} if self._can_chat else None,
            allow_special_tokens=allows_special,
            cache=cache,
        )
        return _Framing(params, self._model.noise.resolve(params, self._model))

    def _new_plan(self, questions: Keyed[Mapping[str, Question]]) -> _Plan:
        asked, lettered, columns = [], [], dict[int, int]()
        spans: dict[str, SpanReader] = {}
        for name, question in questions.value.items():
            if question.type == "span":
                spans[name] = self._span_reader(name, question)
                continue
            reader = self._reader(name, Keyed(question.key, question))
            with self._naming(name):
                if reader.reads_features:
                    asked.append(QuestionReadout(name, reader))
                elif self._can_chat:
                    lettered.append(self._lettered(name, question, reader))
                else:
                    scorer = self._scorer(Keyed(question.wording, question))
                    own = [columns.setdefault(token, len(columns)) for token in scorer.token_ids]
                    asked.append(QuestionReadout(name, reader, own, scorer))
        scorers = dict.fromkeys(each.scorer for each in asked if each.scorer)
        span_plan = SpanPlan.of(spans, questions.value)
        projection = span_plan.projection(self._width) if span_plan else None
        topic = Readout(asked, tuple(columns), projection) if asked or projection else None
        return _Plan(topic, lettered, list(scorers), span_plan)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """Raise what keeps this model from answering a question as that question's error."""
        if self._model.needs_block_length:
            raise ValidationError(
                "questions need the block length that this checkpoint was trained with, which it "
                "does not record: add block_size to its config.json",
                field="questions",
                code=INVALID_GRAMMAR,
            )
        try:
            yield
        except (ValueError, ValidationError) as error:
            reason = error.message if isinstance(error, ValidationError) else str(error)
            raise bad_question(name, reason) from None

    def _span_reader(self, name: str, question: SpanQuestion) -> SpanReader:
        reader = SpanReader(name, question, self._identity, self._width)
        with self._naming(name):
            if reader.weights is None:
                self._require_chat()
                self._spans.check_quotes(question)
        return reader

    def _require_chat(self) -> None:
        if not self._can_chat:
            kind = "an encoder" if self._model.family.encoder else "a model with no chat template"
            raise ValueError(f"{kind} follows no instructions: teach it, or use a chat model")

    def _new_reader(self, name: str, question: Keyed[Question]) -> AnswerReader:
        return AnswerReader(name, question.value, self._identity, num_features(self._model))

    def _new_scorer(self, keyed: Keyed[Question]) -> WordScorer:
        if (question := keyed.value).type != "choice":
            self._require_chat()
        pairs = zip(question.labels, question.label_descriptions, strict=True)
        texts = [f"{label_words(label)} {more or ''}".strip() for label, more in pairs]
        spellings = [tuple(self._speller.natural(f" {text}")) for text in texts]
        label_of: dict[tuple[int, ...], str] = {(): ""}
        for tokens, label in zip(spellings, question.labels, strict=True):
            if (same := label_of.setdefault(tokens, label)) != label:
                both = map(reprlib.repr, (label, same))
                raise ValueError("the model reads {} just as it reads {}".format(*both))
        return WordScorer(spellings, list(map(self.topic_spec, texts)))

    def _lettered(self, name: str, question: Question, reader: AnswerReader) -> tuple[str, Readout]:
        labels, descriptions = question.labels, question.label_descriptions
        order = range(len(labels))
        if question.type == "predicate":
            labels, order = ["no", "yes"], order[::-1]
        letters = self._letters(len(labels))
        lines = [question.instructions.strip() or "Which of these fits the message best?"]
        for letter, number in zip(letters, order, strict=True):
            more = f" - {descriptions[number]}" if descriptions[number] else ""
            lines.append(f"{letter}: {labels[number]}{more}")
        words = "\n".join([*lines, "Answer with the letter alone."])
        self._spec(with_question("", words), self._framing(False, None))  # it must fit the context
        return words, Readout([QuestionReadout(name, reader, list(order))], tuple(letters.values()))

    def _letters(self, count: int) -> dict[str, int]:
        """Return a name of one token for each option: A to Z, or else pairs of letters."""
        singles = {name: self._names[name] for name in ascii_uppercase if name in self._names}
        if len(names := singles if count <= len(singles) else self._names) < count:
            raise ValueError(
                f"this model has tokens to name {len(names)} options, and it has {count}: teach "
                "it, or give it fewer"
            )
        return dict(list(names.items())[:count])

    @cached_property
    def _names(self) -> dict[str, int]:
        start = self._spec(with_question("", "?"), self._framing(False, None)).canvas
        space = " " * self._speller.wants_space(start.prompt_ids)
        pairs = (product(ascii_uppercase, second) for second in (ascii_uppercase, ascii_lowercase))
        name_of: dict[int, str] = {}
        for name in map("".join, chain(*pairs, ascii_uppercase, ascii_lowercase, digits)):
            for text in (space + name, name) if len(name) == 1 else (space + name,):
                ids = self._model.tokenizer.encode(text)
                if len(ids) == 1 and self._speller.bytes_of(ids):
                    name_of.setdefault(ids[0], name)
                    break
        return {name: token for token, name in name_of.items()}
