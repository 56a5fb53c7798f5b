"""The Lua scripts: putting one together, and asking whether a server can run them.

Redis cannot load a module, so each script carries those that it uses.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from redis.asyncio import Redis

_REQUIRE = re.compile(r"\brequire\('(\w+)'\)")

# Like every script, it has flags and reads a key that it has not declared.
_PROBE = """#!lua flags=no-writes
local missing = {}
for _, name in ipairs(ARGV) do
  local found = redis.pcall('COMMAND', 'INFO', name)
  if not found.err and not found[1] then missing[#missing + 1] = name end
end
if #missing == 0 then
  redis.call('TIME')
  redis.call('EXISTS', KEYS[1] .. 'queue')
  redis.sha1hex(cmsgpack.unpack(cmsgpack.pack('')))
end
return missing
"""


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


async def missing_commands(redis: Redis, key: str, *, waits_for_replicas: bool) -> list[str]:
    """Return the commands that a server lacks. One that cannot run such a script refuses it."""
    needed = _script_commands() + ["EVAL", "WAIT"] * waits_for_replicas
    sha = await redis.script_load(_PROBE)
    missing: Any = await redis.execute_command("EVALSHA", sha, 1, key, *needed)
    return [name.decode() for name in missing]


@cache
def _script_commands() -> list[str]:
    """A script can do without what it runs through `pcall`."""
    source = "".join(_sources(files("dfastllm.broker") / "lua"))
    return sorted(set(re.findall(r"\bcall\('([A-Z]+)'", source)))


def _sources(folder: Traversable) -> Iterator[str]:
    for entry in folder.iterdir():
        yield from _sources(entry) if entry.is_dir() else [entry.read_text()]
