"""Putting a Lua script together. Redis cannot load a module, so each carries those that it uses."""

import re
from functools import cache
from importlib.resources import files

_REQUIRE = re.compile(r"\brequire\('(\w+)'\)")


@cache
def script_source(name: str) -> str:
    """Return a script's flags, `common.lua`, the modules of `lib/` that it needs, and its body."""
    folder = files("dfastllm.broker") / "lua"
    flags, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    modules: dict[str, str] = {}
    required = _REQUIRE.findall(body)
    while required:
        if (module := required.pop()) not in modules:
            modules[module] = (folder / "lib" / f"{module}.lua").read_text()
            required += _REQUIRE.findall(modules[module])
    table = "".join(f"{module} = function()\n{text}end,\n" for module, text in modules.items())
    return f"{flags}\n{(folder / 'common.lua').read_text()}modules = {{\n{table}}}\n{body}"
