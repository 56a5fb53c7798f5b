"""When a worker calls Redis unprompted. The larger the fleet, the less often each worker does."""

import math
import random
import time

# The fleet as a whole looks this often for lapsed leases, and for entries that woke nobody.
_POLL_SECONDS = 0.1
_SHORTEST_BEAT_SECONDS, _LONGEST_BEAT_SECONDS = 1.0, 7.0
_SHORTEST_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.25, 2.0
_EARLY_SHARE = 0.3


class Pace:
    """The times of the next heartbeat and the next poll, by `time.monotonic`."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self.live_workers = 1
        self.poll_at = self._beat_at = -math.inf
        self._jitter = 1.0

    @property
    def gather_seconds(self) -> float:
        """How far apart a worker claims rows, and writes their results, while a backlog lasts."""
        seconds = max(_SHORTEST_GATHER_SECONDS, _POLL_SECONDS / 2 * self.live_workers)
        return min(seconds, _LONGEST_GATHER_SECONDS)

    @property
    def row_save_seconds(self) -> float:
        """The least time between two saves of a row. A crash costs it a whole lease anyway."""
        return min(8 * self.gather_seconds, self._lease_seconds / 2)

    def heartbeat_seconds(self, *, is_idle: bool) -> float:
        """Return the longest time between two heartbeats. An idle worker has no lease to lose."""
        seconds = max(_SHORTEST_BEAT_SECONDS, _POLL_SECONDS * self.live_workers)
        return min(seconds, _LONGEST_BEAT_SECONDS, self._lease_seconds / (2 if is_idle else 4))

    def take_heartbeat(self, *, is_idle: bool) -> bool:
        """Return whether a call that is about to be made should carry one, to save another."""
        due_at = self.heartbeat_at(is_idle=is_idle)
        early = _EARLY_SHARE * self.heartbeat_seconds(is_idle=is_idle)
        if is_due := time.monotonic() >= due_at - early:
            # Or workers that started together would keep calling together.
            self._beat_at, self._jitter = time.monotonic(), random.uniform(0.9, 1)
        return is_due

    def heartbeat_at(self, *, is_idle: bool) -> float:
        """Return when the next heartbeat is due."""
        return self._beat_at + self._jitter * self.heartbeat_seconds(is_idle=is_idle)

    def beat_now(self) -> None:
        """Have the next heartbeat at once."""
        self._beat_at = -math.inf

    def note_poll(self, *, can_be_woken: bool) -> None:
        """Put off the next poll. Every heartbeat is one too."""
        workers = self.live_workers if can_be_woken else min(self.live_workers, 10)
        self.poll_at = time.monotonic() + _POLL_SECONDS * workers

    def poll_within(self, seconds: float) -> None:
        """Bring the next poll forward."""
        self.poll_at = min(self.poll_at, time.monotonic() + seconds)
