"""A thought, which some models write before their answer: finding it, and keeping it apart."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dfastllm.api.defaults import labels_as_regex
from dfastllm.api.params import SamplingParams
from dfastllm.engine.decoding.text.detokenizer import Detokenizer
from dfastllm.engine.decoding.text.grammar import Matcher
from dfastllm.engine.models.model import Model
from dfastllm.errors import ValidationError

_BEFORE, _INSIDE, _JUST_AFTER, _AFTER = range(4)
_LAST_TOKENS = 12


class Thought(NamedTuple):
    """How a request's thought is written.

    Attributes:
        open_id: The token that begins it.
        close_id: The token that ends it.
        header: Text behind `open_id` that is not part of it.
        is_open: The prompt has begun it.
        is_special: Its tokens are never text, so a thought may also begin in mid-answer.
    """

    open_id: int
    close_id: int
    header: str
    is_open: bool
    is_special: bool

    @classmethod
    def behind(cls, model: Model, prompt_ids: Sequence[int], *, is_chat: bool) -> "Thought | None":
        """Return it for a prompt. Tags that are plain text mean a thought only in a chat."""
        if model.thought_ids is None:
            return None
        (open_id, close_id), tokenizer = model.thought_ids, model.tokenizer
        is_special, spell = open_id in tokenizer.special_ids, tokenizer.spell
        header, ending = model.family.thought.header, list(prompt_ids[-_LAST_TOKENS:])
        is_open = False
        if open_id in ending:
            since = ending[len(ending) - ending[::-1].index(open_id) :]
            text = b"".join(spell(t) if t < tokenizer.size else b"?" for t in since)
            is_open = text.strip() in (b"", header.strip().encode())
        thought = cls(open_id, close_id, header, is_open, is_special)
        return thought if is_chat or is_special else None


class ThoughtPlan(NamedTuple):
    """What a request does about a thought.

    Attributes:
        thought: None if its answer cannot have one.
        params: Its parameters, in which labels that follow a thought have become a pattern.
        empty_thought: Tokens to add to its prompt, so that the model does not think unasked.
    """

    thought: Thought | None
    params: SamplingParams
    empty_thought: list[int]


def plan_thought(
    model: Model, prompt_ids: list[int], params: SamplingParams, *, is_chat: bool
) -> ThoughtPlan:
    """Decide whether a request thinks. Under a grammar, it does only if it was asked to."""
    if (thought := Thought.behind(model, prompt_ids, is_chat=is_chat)) is None:
        return ThoughtPlan(None, params, [])
    has_switch = model.tokenizer.find(model.family.thought.switch) in prompt_ids
    if has_switch or (params.chat_template_kwargs or {}).get("enable_thinking"):
        return ThoughtPlan(thought, _behind_a_thought(params), [])
    empty_thought = _empty_thought(model, thought, prompt_ids, params)
    return ThoughtPlan(None if params.grammar_field else thought, params, empty_thought)


def _behind_a_thought(params: SamplingParams) -> SamplingParams:
    """A thought has no fixed length, so only a grammar can follow it."""
    for name in ("form", "probabilities", "continue_final_message"):
        if getattr(params, name):
            message = f"{name} cannot be used while the model thinks: set enable_thinking to false"
            raise ValidationError(message, field=name)
    return labels_as_regex(params)


def _empty_thought(
    model: Model, thought: Thought, prompt_ids: list[int], params: SamplingParams
) -> list[int]:
    tokenizer, cue = model.tokenizer, model.family.thought.cue
    if thought.is_open and params.grammar_field:
        return [thought.close_id, *tokenizer.encode("" if cue else "\n\n")]
    ending = tokenizer.encode(cue or "")
    is_due = ending and prompt_ids[-len(ending) :] == ending
    if not is_due or (params.mode == "standard" and not params.grammar_field):
        return []
    return [thought.open_id, *tokenizer.encode(thought.header), thought.close_id]


class ThoughtReader:
    """Takes an answer's tokens in order, and keeps those of its thought.

    Attributes:
        num_tokens: The thought's so far, with its tags.
    """

    def __init__(self, thought: Thought, *, trims_answer: bool) -> None:
        self._thought, self._after = thought, _JUST_AFTER if trims_answer else _AFTER
        self._phase = _INSIDE if thought.is_open else _BEFORE
        self._decoder, self._start = Detokenizer(()), ""
        self._pieces: list[str] = []
        self._num_taken = self.num_tokens = 0

    @property
    def text(self) -> str | None:
        """The thought so far; None if it is empty."""
        return "".join(self._pieces) or None

    @property
    def is_inside(self) -> bool:
        """Whether the next token is the thought's."""
        return self._phase == _INSIDE

    def take_new_text(self) -> str:
        """Return what has been added to `text` since the last call."""
        new, self._num_taken = self._pieces[self._num_taken :], len(self._pieces)
        return "".join(new)

    def split(self, token_id: int, data: bytes) -> bytes:
        """Take the next token, and return those of its bytes that are the answer's."""
        was_inside = self._phase == _INSIDE
        self._phase, answer = self._next(self._phase, token_id, data)
        self.num_tokens += was_inside or self._phase == _INSIDE
        if was_inside and self._phase == _INSIDE:
            self._decoder.add(data)
            self._add(self._decoder.take_new_text())
        return answer

    def preview(self, token_ids: Sequence[int | None], shown: list[bytes | None]) -> None:
        """Hide the thought in what is shown of some tokens that would come next."""
        phase = self._phase
        for number, (token_id, data) in enumerate(zip(token_ids, shown, strict=True)):
            if token_id is not None and data is not None:
                phase, shown[number] = self._next(phase, token_id, data)

    def _next(self, phase: int, token_id: int, data: bytes) -> tuple[int, bytes]:
        thought = self._thought
        if phase == _INSIDE:
            return self._after if token_id == thought.close_id else _INSIDE, b""
        if token_id == thought.open_id and (phase == _BEFORE or thought.is_special):
            return _INSIDE, b""
        data = data.lstrip(b"\n") if phase == _JUST_AFTER else data
        return _AFTER if data.strip() else phase, data

    def _add(self, text: str) -> None:
        if not self._pieces:  # it may yet be only the header and white space
            self._start += text
            header = self._thought.header
            text = (
                "" if header.startswith(self._start) else self._start.removeprefix(header).lstrip()
            )
        self._pieces += [text] if text else []


class ThinkingMatcher(Matcher):
    """A thought of any text, and then a grammar."""

    def __init__(self, grammar: Matcher, thought: Thought, is_text: np.ndarray) -> None:
        super().__init__(grammar._matcher, grammar._vocab_size)
        self._thought, self._is_text = thought, is_text
        self._phase = _INSIDE if thought.is_open else _BEFORE

    @property
    def is_valid(self) -> bool:
        """See `Matcher`."""
        return self._phase == _AFTER and super().is_valid

    def fork(self) -> "ThinkingMatcher":
        """See `Matcher`."""
        fork = ThinkingMatcher(super().fork(), self._thought, self._is_text)
        fork._phase = self._phase
        return fork

    def allowed(self, end_ids: Collection[int]) -> np.ndarray:
        """See `Matcher`."""
        if self._phase == _AFTER:
            return super().allowed(end_ids)
        allowed: np.ndarray = self._is_text & (self._phase == _INSIDE)
        allowed[self._thought.close_id if self._phase == _INSIDE else self._thought.open_id] = True
        return allowed

    def count_valid(self, draft: Sequence[int], end_ids: Collection[int]) -> int:
        """See `Matcher`. A draft goes no further than the end of the thought."""
        if self._phase == _AFTER:
            return super().count_valid(draft, end_ids)
        count = next((n for n, token in enumerate(draft) if not self._is_text[token]), len(draft))
        return count + (self._thought.close_id in draft[count : count + 1])

    def consume(self, token: int) -> None:
        """See `Matcher`."""
        if self._phase == _AFTER:
            super().consume(token)
        else:
            self._phase = _AFTER if token == self._thought.close_id else _INSIDE

    def forced(self) -> list[int]:
        """See `Matcher`."""
        if self._phase == _AFTER:
            return super().forced()
        return [self._thought.open_id] if self._phase == _BEFORE else []
