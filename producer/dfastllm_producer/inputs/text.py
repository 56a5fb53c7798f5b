"""Text files as people really save them."""

import codecs
import json
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import IO

from dfastllm_producer.inputs.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    UNDECODED,
    InputRecord,
    unreadable,
)

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 2**20
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_MOST_MESS = 0.6  # at its default, the library refuses ordinary text that is rich in accents
# Bytes that cannot be decoded become lone surrogates, so that only their own row fails.
ERRORS = "dfastllm-mark"
codecs.register_error(ERRORS, lambda error: ("\udcff", error.end))


def detect_encoding(stream: IO[bytes]) -> str:
    """Tell UTF-8, UTF-16, UTF-32 and Windows-1252 apart."""
    from charset_normalizer import from_bytes

    sample = _sample(stream)
    unicode = json.detect_encoding(sample)
    # The library's own favourite is often Windows-1252 for UTF-8, so take it only if it is alone.
    matches = from_bytes(
        sample, cp_isolation=[unicode.removesuffix("-sig"), "cp1252"], threshold=_MOST_MESS
    )
    if any(match.encoding != "cp1252" for match in matches):
        return unicode
    if not matches:
        raise unreadable(
            "it is not text in UTF-8, UTF-16 or Windows-1252 throughout: save it as UTF-8, or give "
            "--encoding (with utf-8, only the rows that hold other bytes fail)"
        )
    words = islice((word[:30] for word in str(matches[0]).split() if not word.isascii()), 4)
    logger.warning(
        "the input is not UTF-8, so it is read as Windows-1252: give --encoding if %r looks wrong",
        " ".join(words),
    )
    return "cp1252"


def _sample(stream: IO[bytes]) -> bytes:
    """Return the first block that is more than plain ASCII, cut after a whole character."""
    for block in iter(partial(stream.read, _SAMPLE_BYTES), b""):
        if not block.isascii() or 0 in block:
            ends = range(len(block), 0, -4) if len(block) == _SAMPLE_BYTES else ()
            return block[: next((end for end in ends if block[end - 1] < 0x80), None)]
    return b""


def has_bom(stream: IO[bytes]) -> bool:
    """Return whether a file starts with a byte order mark."""
    return stream.read(4).startswith(_MARKS)


def has_undecoded_bytes(text: str) -> bool:
    """Return whether some of the bytes behind a text were not in the file's encoding."""
    return not text.isascii() and "\udcff" in text


def bounded_lines(stream: IO[str]) -> Iterator[str]:
    """Yield lines; one that is over the limit comes in pieces, of which only the last ends it."""
    while piece := stream.readline(MAX_ROW_CHARACTERS + 1):
        yield piece


def whole_lines(stream: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yield the lines that are not blank, with their numbers; None for one over the limit."""
    pieces = bounded_lines(stream)
    for number, piece in enumerate(pieces, start=1):
        if len(piece) > MAX_ROW_CHARACTERS and not piece.endswith("\n"):
            next((rest for rest in pieces if rest.endswith("\n")), None)
            yield number, None
        # Files that were joined have a mark at each seam; DOS ends a file with Ctrl-Z.
        elif (line := piece.removesuffix("\n").lstrip("\ufeff")).strip().strip("\x1a\x00"):
            yield number, line


def read_prompts(stream: IO[str]) -> Iterator[InputRecord]:
    """Yield a record for each line that is not blank, as its prompt."""
    for number, line in whole_lines(stream):
        if line is None or has_undecoded_bytes(line):
            yield InputRecord(number, {}, TOO_LONG if line is None else UNDECODED)
        else:
            yield InputRecord(number, {"prompt": line})
