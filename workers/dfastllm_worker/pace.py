"""When a worker calls Redis unprompted. The larger the fleet, the less often each worker does."""

import random
import time

# The fleet as a whole looks this often for lapsed leases, and for entries that woke nobody.
_POLL_SECONDS = 0.1
_SHORTEST_BEAT_SECONDS, _LONGEST_BEAT_SECONDS = 1.0, 3.75
_EARLY_SHARE = 0.3


class Pace:
    """The times of the next heartbeat and the next poll, by `time.monotonic`. 0 means at once."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self.live_workers = 1
        self.heartbeat_at = self.poll_at = 0.0

    @property
    def heartbeat_seconds(self) -> float:
        """The longest time between two heartbeats."""
        seconds = max(_SHORTEST_BEAT_SECONDS, _POLL_SECONDS * self.live_workers)
        return min(seconds, _LONGEST_BEAT_SECONDS, self._lease_seconds / 4)

    def take_heartbeat(self) -> bool:
        """Return whether a call that is about to be made should carry one, to save another."""
        now, seconds = time.monotonic(), self.heartbeat_seconds
        if is_due := now >= self.heartbeat_at - _EARLY_SHARE * seconds:
            # Or workers that started together would keep calling together.
            self.heartbeat_at = now + seconds * random.uniform(0.9, 1)
        return is_due

    def note_poll(self, *, can_be_woken: bool) -> None:
        """Put off the next poll. Every heartbeat is one too."""
        workers = self.live_workers if can_be_woken else min(self.live_workers, 10)
        self.poll_at = time.monotonic() + _POLL_SECONDS * workers

    def poll_within(self, seconds: float) -> None:
        """Bring the next poll forward."""
        self.poll_at = min(self.poll_at, time.monotonic() + seconds)
