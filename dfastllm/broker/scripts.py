"""Putting a Lua script together. Redis has no modules, so each carries what it uses."""

import re
from functools import cache
from importlib.resources import files

_INCLUDE = re.compile(r"^--include (\w+)$", re.MULTILINE)


@cache
def script_source(name: str) -> str:
    """Return a script's flags, `common.lua`, what it includes from `lib/`, and its body."""
    folder, included = files("dfastllm.broker") / "lua", set()

    def include(line: re.Match[str]) -> str:
        if line[1] in included:
            return ""
        included.add(line[1])
        return _INCLUDE.sub(include, (folder / "lib" / f"{line[1]}.lua").read_text())

    flags, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    return f"{flags}\n{(folder / 'common.lua').read_text()}\n{_INCLUDE.sub(include, body)}"
