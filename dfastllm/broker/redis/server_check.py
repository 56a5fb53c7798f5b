"""Refusing, at the start, a server that cannot run the scripts or could lose requests."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from redis.asyncio import Redis

from dfastllm.errors import BrokerError
from dfastllm.settings import QueueSettings

ADVICE = "use Redis 7.0 or later, or Valkey"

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


def check_info(info: dict[str, Any], address: str) -> None:
    """Judge a server by its `INFO`, which is empty if it is hidden."""
    version = str(info.get("redis_version", "7"))
    if "dragonfly_version" in info:
        raise BrokerError(f"{address} is Dragonfly, which cannot run the queue's scripts: {ADVICE}")
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise BrokerError(f"{address} is a sentinel: use redis+sentinel://HOSTS/SERVICE")
    if int(version.partition(".")[0]) < 7:
        raise BrokerError(f"Redis at {address} is {version}; 7.0 or later is needed")


def check_policy(policy: str | None, address: str) -> None:
    """Refuse a server that may evict keys. Hosted ones that hide the policy often do by default."""
    if policy is None:
        raise BrokerError(
            f"Redis at {address} hides its maxmemory-policy, so it may drop requests unseen: "
            "allow INFO, or make sure that it is noeviction and pass --allow-eviction "
            "(allow_eviction in Python)"
        )
    if policy != "noeviction":
        raise BrokerError(
            f"Redis at {address} has maxmemory-policy {policy}, which can drop "
            "requests unseen: set it to noeviction, or pass --allow-eviction"
        )


async def missing_commands(redis: Redis, key: str, settings: QueueSettings) -> list[str]:
    """Return the commands that a server lacks. One that cannot run such a script refuses it."""
    needed = _script_commands() + ["EVAL", "WAIT"] * bool(settings.wait_for_replicas)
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
