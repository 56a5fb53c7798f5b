"""The scripts as Lua: their modules, their distance from Lua's limits, and the layout's version."""

import re
from pathlib import Path

import pytest

import dfastllm.broker
from dfastllm import BrokerError
from dfastllm.broker.scripts import script_source
from tests.support.claimers import bench_on

FOLDER = Path(dfastllm.broker.__file__).parent / "lua"
MODULES = {path.stem: path.read_text() for path in FOLDER.glob("lib/*.lua")}
SCRIPTS = [
    path.relative_to(FOLDER).with_suffix("").as_posix()
    for path in FOLDER.rglob("*.lua")
    if path.parent.name != "lib" and path.name != "common.lua"
]


def test_every_script_and_module_has_room_for_120_more_of_luas_200_locals(queue):
    spare = "local " + ", ".join(f"spare_{number}" for number in range(120)) + "\n"
    for name in SCRIPTS:
        source = re.sub(
            r"(?m)^\w+ = function\(\)\n|^modules = \{\n", _after(spare), script_source(name)
        )
        assert spare in source
        queue.redis.script_load(source)


def _after(spare):
    return lambda line: spare + line[0] if line[0].startswith("modules") else line[0] + spare


def test_modules_export_what_is_used_and_nothing_else():
    """Lua finds a misspelt name only when the line runs, and some lines run only in an outage."""
    files = [re.sub(r"--.*", "", path.read_text()) for path in FOLDER.rglob("*.lua")]
    for module, text in MODULES.items():
        required = f"require('{module}')"
        code = "".join(each.replace(required, f" {module}") for each in files if required in each)
        used = set(re.findall(rf"(?<![\w.']){module}\.(\w+)", code))
        exported = set(re.findall(r"(?:^|, |\n  )(\w+) = ", text.rpartition("\nreturn {")[2]))
        assert used == exported, module


@pytest.mark.parametrize("first", ["a worker", "a request", "a job"])
async def test_the_layout_is_stored_and_a_later_one_is_refused_untouched(queue, first):
    def dump():
        return {key: queue.redis.dump(key) for key in queue.redis.scan_iter(f"{queue.prefix}*")}

    async with bench_on(queue) as bench:
        uses = {
            "a worker": lambda: bench.worker("a"),
            "a request": lambda: bench.submit("single"),
            "a job": lambda: bench.job("job", 1),
        }
        await uses[first]()
        assert queue.redis.hget(f"{queue.prefix}queue", "layout") == b"1"
        queue.redis.hset(f"{queue.prefix}queue", "layout", 2)
        before = dump()
        for use in uses.values():
            with pytest.raises(BrokerError, match=r"layout 2.*upgrade dfastllm"):
                await use()
        assert dump() == before
    queue.redis.delete(*before)
