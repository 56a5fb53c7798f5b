"""Following a grammar, token by token."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from llguidance import LLMatcher

from dfastllm.errors import GenerationError

NO_TOKEN = "the model has no token that fits"

_END = -1
_Branches: TypeAlias = dict[int, "_Branches"]


class Matcher(Protocol):
    """One choice's place in a grammar."""

    @property
    def is_valid(self) -> bool:
        """Whether the text so far would do as the whole answer."""

    @property
    def has_ended(self) -> bool:
        """Whether the text is valid and nothing can follow it."""

    def fork(self) -> "Matcher":
        """Return an independent copy."""

    def allowed(self, end_ids: Collection[int]) -> np.ndarray:
        """Return which tokens may come next, as bool [vocab]."""

    def count_valid(self, draft: Sequence[int], end_ids: Collection[int]) -> int:
        """Return how many leading tokens of a draft may follow. Nothing is changed."""

    def consume(self, token: int) -> None:
        """Move past a token."""


class PatternMatcher:
    """See `Matcher`. It follows a schema or a regular expression, with llguidance."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def is_valid(self) -> bool:
        """See `Matcher`."""
        return self._matcher.is_accepting()

    @property
    def has_ended(self) -> bool:
        """See `Matcher`."""
        return self._matcher.is_stopped() and self.is_valid

    def fork(self) -> "PatternMatcher":
        """See `Matcher`."""
        return PatternMatcher(self._matcher.deep_copy(), self._vocab_size)

    def allowed(self, end_ids: Collection[int]) -> np.ndarray:
        """See `Matcher`."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self.is_valid:
            allowed[list(end_ids)] = True
        self._check(ok=bool(allowed.any()))
        return allowed

    def count_valid(self, draft: Sequence[int], end_ids: Collection[int]) -> int:
        """See `Matcher`."""
        count, ends = 0, False
        for token in draft:
            ends = token in end_ids and self.is_valid
            if ends or token >= self._vocab_size or not self._matcher.try_consume_tokens([token]):
                break
            count += 1
        self._check(ok=self._matcher.rollback(count))
        return count + ends

    def consume(self, token: int) -> None:
        """See `Matcher`."""
        self._check(ok=self._matcher.consume_token(token))

    def _check(self, *, ok: bool) -> None:
        if not ok or self._matcher.is_error():
            cause = one_line(self._matcher.get_error()) or NO_TOKEN
            raise GenerationError(f"the answer cannot follow its grammar: {cause}", cause=cause)


class LabelMatcher:
    """See `Matcher`. It allows each label in one spelling, whose probability is then the label's.

    A grammar over text would spread that probability over every way to cut the label into tokens.
    """

    def __init__(self, branches: _Branches, vocab_size: int) -> None:
        self._branches = branches
        self._vocab_size = vocab_size

    @classmethod
    def of(cls, labels: Iterable[Sequence[int]], vocab_size: int) -> "LabelMatcher":
        """Return a matcher at the start of some token sequences."""
        root: _Branches = {}
        for label in labels:
            branches = root
            for token in (*label, _END):
                branches = branches.setdefault(token, {})
        return cls(root, vocab_size)

    @property
    def is_valid(self) -> bool:
        """See `Matcher`."""
        return _END in self._branches

    @property
    def has_ended(self) -> bool:
        """See `Matcher`."""
        return self.is_valid and len(self._branches) == 1

    def fork(self) -> "LabelMatcher":
        """See `Matcher`."""
        return LabelMatcher(self._branches, self._vocab_size)

    def allowed(self, end_ids: Collection[int]) -> np.ndarray:
        """See `Matcher`."""
        allowed = np.zeros(self._vocab_size, dtype=bool)
        allowed[[*self._branches.keys() - {_END}, *(end_ids if self.is_valid else ())]] = True
        return allowed

    def count_valid(self, draft: Sequence[int], end_ids: Collection[int]) -> int:
        """See `Matcher`."""
        branches = self._branches
        for count, token in enumerate(draft):
            if token in end_ids and _END in branches:
                return count + 1
            if token not in branches:
                return count
            branches = branches[token]
        return len(draft)

    def consume(self, token: int) -> None:
        """See `Matcher`."""
        self._branches = self._branches[token]


def one_line(message: str) -> str:
    """Shorten one of llguidance's errors."""
    message = message.partition("<backtrace>")[0].replace("<non-verbose/>", "")
    return re.sub(r"\s+", " ", message.replace("NoExtensionBias", NO_TOKEN)).strip()[:400]
