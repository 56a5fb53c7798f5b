"""The code in the manual's pages, to be run as it is printed."""

import io
import re
import shlex
from contextlib import redirect_stdout

from tests.support.tools import ROOT

LOCALHOST = "redis://localhost:6379"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """Return the words of each shell command."""
    shell = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in shell.splitlines()]


def run_examples(page, replacements=None):
    """Run the Python blocks in order, as one program. Return what each printed."""
    sources, names, printed = blocks(page, "python"), {"__name__": "example"}, []
    for old, new in (replacements or {}).items():
        assert any(old in source for source in sources), f"{page} no longer has {old}"
        sources = [source.replace(old, new) for source in sources]
    for source in sources:
        with redirect_stdout(io.StringIO()) as output:
            exec(compile(source, page, "exec"), names)
        printed.append(output.getvalue())
    return printed
