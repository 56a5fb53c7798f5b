"""From given text to the tokens that one model can take: prompts, labels and forced text."""

import json
import logging
import reprlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dfastllm.api.forms import wants_space_after
from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import CleanPrompt, Span
from dfastllm.api.validation import invalid, prompt_too_long
from dfastllm.engine.models.model import Model
from dfastllm.errors import ValidationError

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**16

NO_TOKEN = "the model has no token that fits"
_CONTEXT_TOKENS = 8


class PromptEncoder:
    """The tokenizer, with the checks that need the model's context, vocabulary and mask."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._hints_given: set[str] = set()

    def encode(
        self,
        prompt: CleanPrompt,
        params: SamplingParams,
        cells: Sequence[Span] = (),
        *,
        may_be_empty: bool = False,
    ) -> tuple[list[int], list[int]]:
        """See `Tokenizer.encode_prompt`."""
        model, tokenizer = self._model, self._model.tokenizer
        prompt_ids, closing_ids = tokenizer.encode_prompt(prompt, params, cells)
        if not prompt_ids and may_be_empty:  # a text by itself follows the start, or another's end
            starts = [tokenizer.named("bos"), tokenizer.named("eos")]
            prompt_ids = [token for token in starts if token is not None][:1]
        if not prompt_ids:
            raise ValidationError("the prompt is empty", field="prompt", value=prompt)
        self.check_ids("prompt", prompt_ids)
        if model.mask_id in prompt_ids:
            self.hint(
                "A prompt holds the mask token, which is not filled in there. To fill gaps, give "
                'a form, as in form="The capital of France is [[city: 1]]."'
            )
        return prompt_ids, closing_ids

    def refuse_huge_text(self, prompt: CleanPrompt, *more: object) -> None:
        """Judge megabytes by their start: rendering and tokenizing them all takes seconds."""
        if isinstance(prompt, str) and len(prompt) <= _SAMPLE_CHARACTERS and not any(more):
            return
        context, parts = self._model.context_length, list(more)
        if isinstance(prompt, str):
            parts.insert(0, prompt)
        elif messages := [each for each in prompt if isinstance(each, dict)]:
            parts[:0] = (value for each in messages for value in each.values())
            if len(messages) > context:
                reason = (
                    f"it has {len(messages)} messages, and the model's context {context} tokens"
                )
                raise prompt_too_long(reason, len(messages))
        text = "".join(
            part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
            for part in parts
            if part
        )
        start = text[: max(_SAMPLE_CHARACTERS, 16 * context)]
        if len(start) < len(text) and len(self._model.tokenizer.encode(start)) > 2 * context:
            raise prompt_too_long(
                f"it has {len(text)} characters, which leaves no room for an answer in "
                f"the model's context of {context} tokens: shorten it",
                len(text),
            )

    def check_ids(self, field: str, token_ids: Sequence[int], end: int = 2**31) -> None:
        """Refuse token ids that the model lacks, or that are not below `end`."""
        if (largest := max(token_ids, default=0)) >= (end := min(end, self._model.vocab_size)):
            raise invalid(field, largest, f"can only hold token ids below {end}")

    def hint(self, text: str) -> None:
        """Warn of a likely mistake, but only once: every row of a job may make it."""
        if text not in self._hints_given:
            self._hints_given.add(text)
            logger.warning(text)


class Speller:
    """Gives the tokens that a model expects for text in an answer. None is ever a special token."""

    def __init__(self, model: Model) -> None:
        self._model, self._tokenizer = model, model.tokenizer

    @cached_property
    def tokens(self) -> list[bytes]:
        """Each token's bytes; none for a token that is never part of a text."""
        model = self._model
        table = self._tokenizer.token_bytes[: model.vocab_size]
        table += [b""] * (model.vocab_size - len(table))
        for token_id in (*model.banned_ids, *model.stop_ids, *(model.thought_ids or ())):
            table[token_id] = b""
        return table

    @cached_property
    def is_text(self) -> np.ndarray:
        """Whether each token can be part of a text, as bool [vocab]."""
        return np.array([bool(data) for data in self.tokens])

    def bytes_of(self, token_ids: Sequence[int]) -> bytes:
        """Return the text of some tokens."""
        table, size = self.tokens, len(self.tokens)
        return b"".join([table[i] for i in token_ids if i < size])

    def find(self, text: str) -> int | None:
        """Return the token that is just this text, if there is one."""
        return self._ids[0].get(text.encode())

    def exact(self, data: bytes) -> list[int]:
        """Return the usual tokens for these very bytes, or for as many as there are tokens for."""
        ids = self._tokenizer.encode(data.decode())
        if self.bytes_of(ids) == data and all(self.bytes_of([i]) for i in ids):
            return ids
        # The tokenizer changed the text (case, spaces, special tokens): match bytes instead.
        ids, (known, longest) = [], self._ids
        while data:
            prefixes = (data[:n] for n in range(min(longest, len(data)), 0, -1))
            if (match := next((prefix for prefix in prefixes if prefix in known), None)) is None:
                break
            ids.append(known[match])
            data = data[len(match) :]
        return ids

    def natural(self, text: str) -> list[int]:
        """Return the tokens that the tokenizer would give, which may fold case or spaces.

        Raises:
            ValueError: If some of the text would be lost.
        """
        data = text.encode()
        usual, behind_a_break = (self._tokenizer.encode(each) for each in (text, f"\n{text}"))
        # Some tokenizers put a space before the start of any text.
        for ids in (usual, behind_a_break[len(self._tokenizer.encode("\n")) :]):
            if self.bytes_of(ids) == data and all(self.bytes_of([i]) for i in ids):
                return ids
        letters = b"".join(self._tokenizer.normalised(text).encode().split())
        if b"".join(self.bytes_of(usual).split()) == letters:
            return usual
        if self.bytes_of(ids := self.exact(data)) != data:
            raise ValueError(f"{NO_TOKEN} {reprlib.repr(text)}")
        return ids

    def without_last_space(self, prompt_ids: list[int]) -> list[int]:
        """Take a lone space off a prompt's end: a model expects it in the next word's token."""
        ends_with_space = self.bytes_of(prompt_ids[-1:]) == b" "
        is_lone = ends_with_space and self.bytes_of(prompt_ids[-2:-1])[-1:].strip()
        return prompt_ids[:-1] if is_lone else prompt_ids

    def wants_space(self, prompt_ids: Sequence[int]) -> bool:
        """Return whether a word would be set off from the end of a prompt by a space."""
        ending = self.bytes_of(prompt_ids[-_CONTEXT_TOKENS:]).decode(errors="ignore")
        return bool(self.bytes_of(prompt_ids[-1:])) and wants_space_after(ending)

    @cached_property
    def _ids(self) -> tuple[dict[bytes, int], int]:
        return {data: i for i, data in enumerate(self.tokens) if data}, max(map(len, self.tokens))
