"""Real workers, engines and scripts on a clock that moves only while all of them wait.

Each stand-in here replaces a thread or a socket, so that a run is quick and can be repeated.
"""

import asyncio
import selectors
import threading
import time
from contextlib import contextmanager
from functools import cache
from unittest import mock

from dfastllm.broker.keys import Keys
from dfastllm.broker.scripts import script_source

STEP_SECONDS = 0.1
# So far ahead that no key expires by Redis's own clock.
_EPOCH_SECONDS = 10**10
_CLOCKED_CALL = """
local function call(name, key, first, ...)
  local ms = tonumber(KEYS[2])
  if name == 'TIME' then return {math.floor(ms / 1000), ms % 1000 * 1000} end
  if name == 'XADD' then return redis.call(name, key, KEYS[2] .. '-*', ...) end
  if name == 'PEXPIRE' then return redis.call('PEXPIREAT', key, ms + first, ...) end
  if name == 'PTTL' or name == 'GET' then
    local expiry = redis.call('PEXPIRETIME', key)
    if name == 'PTTL' then return expiry < 0 and expiry or expiry > ms and expiry - ms or -2 end
    if expiry > 0 and expiry <= ms then return false end
  end
  if first == nil then return redis.call(name, key) end
  return redis.call(name, key, first, ...)
end
"""


class _Selector(selectors.DefaultSelector):
    now = 10.0**6

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and for nothing"
        self.now += timeout + 1e-6
        return []


def run_in_virtual_time(coroutine):
    selector, own_thread, real = _Selector(), threading.get_ident(), time.monotonic

    def monotonic():
        """Other tests' clients keep the real clock, or their timers would be set days ahead."""
        return selector.now if threading.get_ident() == own_thread else real()

    with (
        mock.patch.object(time, "monotonic", monotonic),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(coroutine)


class ClockedConnection:
    """Stands in for `Connection`, and for each `Notifier` on it.

    Args:
        edits: Replacements in the scripts' source.
    """

    is_subscribed = True

    def __init__(self, redis, settings, edits=()):
        self.settings, self.keys = settings, Keys(settings.queue)
        self._redis, self._pubsub, self._listeners = redis, redis.pubsub(), {}
        self._edits = dict(edits)
        self._sha = cache(self._load)

    def _load(self, name):
        source = script_source(name)
        edits = {"local call = redis.call\n": _CLOCKED_CALL} | (
            self._edits if name == "sync" else {}
        )
        for old, new in edits.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        return self._redis.script_load(source)

    async def run(self, script, arguments, count_accepted=None):
        await asyncio.sleep(0.001)
        ms = int(1000 * (_EPOCH_SECONDS + time.monotonic()))
        reply = self._redis.evalsha(self._sha(script), 2, self.keys.prefix, ms, *arguments)
        self._deliver()
        return reply

    def _deliver(self):
        if self._listeners:
            self._pubsub.ping()
            while (message := self._pubsub.get_message(timeout=None))["type"] != "pong":
                if message["type"] == "message":
                    self._listeners[message["channel"]]()

    async def hmget(self, key, *fields):
        await asyncio.sleep(0.001)
        return self._redis.hmget(key, fields)

    async def mget(self, *keys):
        return self._redis.mget(keys)

    @contextmanager
    def calling(self, channel, listener):
        """A dead worker's channel stays subscribed, as when its host has lost power."""
        self._listeners[channel.encode()] = listener
        self._pubsub.subscribe(channel)
        self._deliver()
        yield

    async def close(self):
        pass

    def disconnect(self):
        self._pubsub.close()


class InlinePreparer:
    busy_seconds = 0.0

    def __init__(self, core, on_prepared, on_crash):
        self._core, self._on_prepared = core, on_prepared

    def submit(self, attempts):
        for attempt in attempts:
            attempt.read(can_chat=True)
            if not attempt.is_over:
                attempt.prepare(self._core)
        if attempts:
            self._on_prepared(attempts)

    def close(self):
        pass


class SteppedEngine:
    """Stands in for `EngineLoop`.

    Attributes:
        batch: The requests of the step in progress.
        watcher: Also gets the updates.
    """

    step_age_seconds, last_step_seconds = 0.0, STEP_SECONDS

    def __init__(self, core, max_wait_seconds, on_updates, on_crash):
        self.batch, self.watcher = [], lambda updates: None
        self._core, self._on_updates = core, on_updates
        self._arrivals, self._aborts, self._evictions = [], [], []
        self._has_mail = asyncio.Event()
        core.scheduler._clock = time.monotonic
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda task: task.cancelled() or on_crash(task.exception()))

    def submit(self, requests):
        self._post(self._arrivals, *requests)

    def abort(self, request):
        self._post(self._aborts, request)

    def evict(self, request):
        self._post(self._evictions, request)

    def stop(self, timeout=None):
        self._task.cancel()

    def _post(self, box, *requests):
        box += requests
        self._has_mail.set()

    def _report(self, updates):
        if updates:
            self.watcher(updates)
            self._on_updates(updates)

    async def _run(self):
        core = self._core
        admit, core.scheduler.admit = core.scheduler.admit, lambda: None
        while True:
            self._has_mail.clear()
            for request in self._arrivals:
                core.add(request)
            self._report(core.abort(self._aborts) + core.evict(self._evictions))
            self._arrivals, self._aborts, self._evictions = [], [], []
            if not core.has_work:
                self.batch = []
                await self._has_mail.wait()
                continue
            admit()  # before the step's time passes, and not again in `step`
            self._report(core.evict([]))
            self.batch = list(core.scheduler.running)
            await asyncio.sleep(STEP_SECONDS)
            self._report(core.step())
