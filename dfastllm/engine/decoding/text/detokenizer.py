"""Final tokens to text, in linear time, without ever giving out part of a stop string."""

import codecs
import re
import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dfastllm.api.chunks import OPEN_MARK
from dfastllm.api.forms import UNSPACED
from dfastllm.engine.models.tokenizer import SpecialTokens

_Decoder = codecs.getincrementaldecoder("utf-8")

_CONTEXT_CHARACTERS = 256
_IDEOGRAPH = re.compile(f"[{UNSPACED}]")
# No space stands between a text that ends with the first and a token that starts with the second.
_JOINS = [
    (re.compile(rf"(?:{left})\Z", re.IGNORECASE), re.compile(right))
    for left, right in (
        (r"\S", r"[)\]}%:;@/_\-'’”»°]"),  # noqa: RUF001
        (r"[(\[{$£€¥#¿¡“‘«@/_\-]", r"\S"),  # noqa: RUF001
        (r"\w['’]", r"(s|t|m|d|ll|re|ve)\Z"),  # noqa: RUF001
        (r"\b[dlo]['’]|\bwww\.", r"\w"),  # noqa: RUF001
        (r"\w\.", r"(com|org|net|edu|gov)\Z"),
        (r"(?<!\d)\d{1,3}\.|\d:", r"\d"),  # but a year ends a sentence
        (r"(?<!\d)\d{1,3},", r"\d{3}\Z"),
        (f"[{UNSPACED}]", rf"[\d{UNSPACED}]"),
        (r"\d", f"[{UNSPACED}]"),
    )
]


class Stops(NamedTuple):
    """A request's stop strings.

    A special token adds no text. So one that a stop string spells is given a mark: a character
    from the far end of Unicode's private use, which is matched and never shown.

    Attributes:
        strings: Each as it was given, and also with marks if it spells special tokens.
        marks: By token id.
    """

    strings: Sequence[str]
    marks: dict[int, str]

    @classmethod
    def of(
        cls, strings: Sequence[str], specials: SpecialTokens, stop_ids: Collection[int]
    ) -> "Stops":
        """Return them with their marks."""
        marks: dict[int, str] = {}

        def mark(token_id: int) -> str:
            return marks.setdefault(token_id, chr(sys.maxunicode - len(marks)))

        # A stop token by itself ends a choice anyway.
        needed = [text for text in strings if specials.id_of.get(text) not in stop_ids]
        marked = [specials.replace(text, mark) for text in needed]
        return cls(list(dict.fromkeys([*strings, *marked])), marks)


class Detokenizer:
    """Decodes tokens one by one, and releases text and tokens once they are safe to send.

    It holds back the bytes of an unfinished character, and text that may begin a stop string.
    """

    def __init__(self, stop_strings: Sequence[str], marks: Iterable[str] = ()) -> None:
        self._unmark = dict.fromkeys(map(ord, marks))
        self._stop_strings = sorted(stop_strings)
        self._longest_stop = max(map(len, stop_strings), default=0)
        self._decoder = _Decoder(errors="replace")
        self._pieces: list[str] = []
        self._pieces_taken = 0
        self._released_length = 0
        self._held_text = ""
        self._held_token_starts: deque[int] = deque()
        self.num_tokens = 0  # released

    @property
    def text(self) -> str:
        """All text released so far."""
        return "".join(self._pieces)

    def add(self, data: bytes) -> bool:
        """Take the next token's bytes, and return whether they complete a stop string."""
        may_hold = self._stop_strings or self._held_token_starts or self._decoder.getstate()[0]
        if not may_hold and data.isascii():
            self._pieces.append(data.decode())  # the common case, in which nothing is held back
            self._released_length += len(data)
            self.num_tokens += 1
            return False
        self._held_token_starts.append(self._released_length + len(self._held_text))
        return self.extend(data)

    def extend(self, data: bytes) -> bool:
        """Like `add`, for bytes whose tokens have been added without them."""
        self._held_text += self._decoder.decode(data)
        cut = self._find_stop(self._held_text)
        self._release(self._start_of_possible_stop(self._held_text) if cut is None else cut)
        if cut is not None:
            self._held_text = ""
            self._held_token_starts.clear()
        elif not self._held_text and not self._decoder.getstate()[0]:
            self.flush()
        return cut is not None

    def would_stop(self, data: bytes) -> bool:
        """Return whether `add` would find a stop string."""
        return self._find_stop(self._held_text + self._peek(data)) is not None

    def flush(self) -> None:
        """Release all that is held, except an unfinished character."""
        self._release(len(self._held_text))
        self.num_tokens += len(self._held_token_starts)
        self._held_token_starts.clear()

    def take_new_text(self) -> str:
        """Return the text released since the last call."""
        new, self._pieces_taken = self._pieces[self._pieces_taken :], len(self._pieces)
        return "".join(new)

    def preview(self, tokens: Sequence[bytes | None]) -> str:
        """Show the tokens that follow the released text, None being an open position."""
        runs: list[list[bytes]] = [[]]
        for data in tokens:
            if data is None:
                runs.append([])
            else:
                runs[-1].append(data)
        texts = [self._held_text + self._peek(b"".join(runs[0]))]
        texts += [b"".join(run).decode(errors="ignore") for run in runs[1:]]
        if self._stop_strings:
            texts = [self._hide_stops(text, after_gap=i > 0) for i, text in enumerate(texts)]
        return self._shown(OPEN_MARK.join(texts))

    def _shown(self, text: str) -> str:
        return text.translate(self._unmark) if self._unmark else text

    def _peek(self, data: bytes) -> str:
        return (self._decoder.getstate()[0] + data).decode(errors="ignore")

    def _release(self, length: int) -> None:
        if length:
            self._pieces.append(self._shown(self._held_text[:length]))
            self._held_text = self._held_text[length:]
            self._released_length += length
        while self._held_token_starts and self._held_token_starts[0] < self._released_length:
            self._held_token_starts.popleft()
            self.num_tokens += 1

    def _find_stop(self, text: str) -> int | None:
        return min((i for stop in self._stop_strings if (i := text.find(stop)) >= 0), default=None)

    def _start_of_possible_stop(self, text: str) -> int:
        """Each start that fails here is released, so the work is linear in the text."""
        stops = self._stop_strings
        for start in range(max(0, len(text) - self._longest_stop), len(text)):
            nearest = bisect_left(stops, ending := text[start:])
            if nearest < len(stops) and stops[nearest].startswith(ending):
                return start
        return len(text)

    def _hide_stops(self, text: str, *, after_gap: bool) -> str:
        """Drop whatever of a run could turn out to be part of a stop string."""
        start = 0
        if text and after_gap:
            for stop in self._stop_strings:
                if text in stop:
                    return ""
                overlaps = range(min(len(stop), len(text)), start, -1)
                start = next((n for n in overlaps if stop.endswith(text[:n])), start)
        cut = self._find_stop(text)
        return text[start : self._start_of_possible_stop(text) if cut is None else cut]


class Respacer:
    """Puts back the spacing that WordPiece loses: its tokens for `3.50` and `3. 50` are the same.

    It sets a sign as the prompt does, or else as is usual, and goes only by the text before.
    """

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self._folded = prompt.lower()

    def joins(self, before: str, data: bytes) -> bool:
        """Return whether a token that starts with a space should follow a text without it."""
        before, piece = before[-_CONTEXT_CHARACTERS:], data[1:].decode(errors="ignore")
        if not (data.startswith(b" ") and piece and before[-1:].strip()):
            return False
        if (pair := before[-1] + piece[0]).isalnum() and not _IDEOGRAPH.search(pair):
            return False
        if (as_in_prompt := self._joins_in_prompt(before, piece)) is not None:
            return as_in_prompt
        if '"' in pair and before.count('"') % 2:  # it is just inside a quotation
            return True
        return any(right.match(piece) and left.search(before) for left, right in _JOINS)

    def spell(self, before: str, data: bytes) -> bytes:
        """Return what a token adds to a text."""
        return data[1:] if self.joins(before, data) else data

    def spell_all(self, before: str, tokens: Iterable[bytes | None]) -> list[bytes | None]:
        """Return what each of some tokens adds, None being an open position."""
        spelt: list[bytes | None] = []
        for data in tokens:
            spelt.append(piece := data and self.spell(before, data))
            before = "" if piece is None else before + piece.decode()
        return spelt

    def _joins_in_prompt(self, before: str, piece: str) -> bool | None:
        last = re.split(rf"\s|(?<=\W)(?=\w)|(?=[{UNSPACED}])", before.lower())[-1]
        start = "" if _IDEOGRAPH.match(last) or not last[0].isalnum() else r"(?<![a-z\d])"
        gaps = re.findall(rf"{start}{re.escape(last)}(\s*){re.escape(piece.lower())}", self._folded)
        ways = {not gap for gap in gaps}
        return ways.pop() if len(ways) == 1 else None
