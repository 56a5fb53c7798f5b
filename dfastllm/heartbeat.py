"""Telling from its heartbeats that a child process has frozen."""

import time

BEAT_SECONDS = 0.5
# A load may take hours, but its process goes on beating. An import or a compiler can delay that.
LOADING_SILENCE_SECONDS = 300.0
_LONGEST_COUNTED_GAP_SECONDS = 0.2


class HeartbeatWatcher:
    """Counts a process's silence, but only while the watcher itself is running.

    Otherwise a parent and child that were suspended together would seem hung when they wake. So
    `overdue` must be asked several times a second. Another thread may call `note_beat`.
    """

    def __init__(self) -> None:
        self._asked_at = time.monotonic()
        self._watched_seconds = self._last_beat_at = 0.0

    def note_beat(self) -> None:
        """Note that the process has been heard."""
        self._last_beat_at = self._watched_seconds

    def overdue(self, limit_seconds: float, *, is_loading: bool) -> float | None:
        """Return how long it has been silent, if that is too long. A load has its own limit."""
        asked_before, self._asked_at = self._asked_at, time.monotonic()
        self._watched_seconds += min(self._asked_at - asked_before, _LONGEST_COUNTED_GAP_SECONDS)
        seconds = self._watched_seconds - self._last_beat_at
        limit_seconds = LOADING_SILENCE_SECONDS if is_loading else limit_seconds
        return seconds if seconds > limit_seconds else None
