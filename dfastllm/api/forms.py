"""The syntax of a form, which is pinned text with blanks, and the space before it or a label."""

import re
from dataclasses import dataclass
from functools import lru_cache

from dfastllm.errors import ValidationError

DEFAULT_BLANK_TOKENS = 8
_MOST_BLANKS, _MOST_BLANK_TOKENS, _MOST_CHARACTERS = 256, 4096, 256 * 1024
_PIECE = re.compile(r"\\[\[\]|\\]|\[\[(?!\[)|\]\]|.", re.DOTALL)
_NAME = re.compile(r"\w[\w.-]{0,63}")
_SPELLINGS = "write [[name]], [[name: N]] or [[name: a|b|c]]"

# Scripts that are written without spaces, and their punctuation.
UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
# White space; an opening bracket, quotation mark or tag; or a sign that binds to what follows.
_NO_SPACE_AFTER = re.compile(
    rf"""(^|[\s(\[{{<$#@/_“„«{UNSPACED}]|(^|[\s(\[{{:=,])["'`*]+|\w[=-]|<\|?\w+\|?>)\Z"""
)
_NO_SPACE_BEFORE = re.compile(r"\s|[,;:!?)\]}%]|\.(?!\w)")
_ENDING_CHARACTERS = 256


@dataclass(frozen=True, slots=True)
class BlankSpec:
    """A blank: one of `labels`, or if there are none, free text of at most `max_tokens`."""

    name: str
    labels: tuple[str, ...] = ()
    max_tokens: int = DEFAULT_BLANK_TOKENS


@dataclass(frozen=True, slots=True)
class Form:
    """Each blank stands between two pieces of pinned text, which may be empty."""

    pinned: tuple[str, ...]
    blanks: tuple[BlankSpec, ...]


@lru_cache(maxsize=64)
def parse_form(text: str) -> Form:
    """Read a form.

    Raises:
        ValidationError: It points at the first fault.
    """
    if len(text) > _MOST_CHARACTERS:
        message = f"form has {len(text)} characters, and the limit is {_MOST_CHARACTERS}"
        raise ValidationError(message, field="form")
    pinned: list[str] = []
    blanks: dict[str, BlankSpec] = {}
    parts: list[list[str]] = [[]]  # of the pinned text, or of a blank between its bars
    opened_at: int | None = None
    for match in _PIECE.finditer(text):
        piece = match[0]
        if piece == "[[":
            if opened_at is not None:
                raise _fault(text, opened_at, "this blank is not closed before the next begins")
            pinned.append("".join(parts[0]))
            parts, opened_at = [[]], match.start()
        elif piece == "]]" and opened_at is not None:
            blank = _blank(["".join(part) for part in parts], text, opened_at)
            if blanks.setdefault(blank.name, blank) is not blank:
                raise _fault(text, opened_at, f"a second blank is named {blank.name!r}")
            if len(blanks) > _MOST_BLANKS:
                raise _fault(text, opened_at, f"a form has at most {_MOST_BLANKS} blanks")
            parts, opened_at = [[]], None
        elif piece == "]]":
            raise _fault(
                text, match.start(), r"this ]] closes no blank; for plain text, write \]\]"
            )
        elif piece == "|" and opened_at is not None:
            parts.append([])
        else:
            parts[-1].append(piece[-1])
    if opened_at is not None:
        raise _fault(text, opened_at, r"this blank is not closed; for plain text, write \[\[")
    if not blanks:
        raise ValidationError(f"form has no blank: {_SPELLINGS}", field="form", value=text)
    return Form((*pinned, "".join(parts[0])), tuple(blanks.values()))


def _blank(parts: list[str], text: str, place: int) -> BlankSpec:
    name, colon, first = parts[0].partition(":")
    name, labels = name.strip(), tuple(label.strip() for label in (first, *parts[1:]))
    if not _NAME.fullmatch(name) or (len(parts) > 1 and not colon):
        raise _fault(text, place, f"a blank needs a name of letters, digits and _: {_SPELLINGS}")
    if not colon:
        return BlankSpec(name)
    if len(labels) == 1:
        is_count = re.fullmatch("[0-9]{1,9}", labels[0])
        if not (is_count and 1 <= int(labels[0]) <= _MOST_BLANK_TOKENS):
            rule = f"a count from 1 to {_MOST_BLANK_TOKENS}, or two or more labels between bars"
            raise _fault(text, place, f"after its colon, {name!r} needs {rule}")
        return BlankSpec(name, max_tokens=int(labels[0]))
    if not all(labels) or len(set(labels)) < len(labels):
        raise _fault(text, place, f"{name!r} has an empty label, or the same one twice")
    return BlankSpec(name, labels)


def _fault(text: str, place: int, problem: str) -> ValidationError:
    where = f"character {place + 1} ({text[place : place + 24]!r})"
    return ValidationError(f"form, at {where}: {problem}", field="form", value=text)


def wants_space_after(text: str) -> bool:
    """Return whether a word would be set off from the end of a text by a space."""
    return not _NO_SPACE_AFTER.search(text[-_ENDING_CHARACTERS:])


def spaced(text: str, wants_space: bool) -> str:
    """Return text with a space before it, where the place wants one and the text can take it."""
    return f" {text}" if wants_space and text and not _NO_SPACE_BEFORE.match(text) else text
