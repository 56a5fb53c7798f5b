"""Text that is safe to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Keep users' and models' text from steering the terminal."""
    return _CONTROL.sub("\ufffd", text)
