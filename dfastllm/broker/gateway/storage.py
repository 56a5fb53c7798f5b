"""What each API key makes Redis keep, counted against its storage quota."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from dfastllm.broker.redis.connection import Argument, Connection, milliseconds
from dfastllm.broker.stats import DeadLetter, dead_letters, delete_dead_letter
from dfastllm.errors import QueueFullError

logger = logging.getLogger(__name__)

# Redis's own memory for a key and its indexes, roughly. Without it, tiny records would be free.
RECORD_BYTES = 1024
_CLOCK_SKEW_SECONDS = 600  # between a gateway and Redis


class Charge(NamedTuple):
    """Whether a record was counted, and what the owner's other records take and have reserved."""

    is_made: bool
    others_bytes: int
    others_reserved: int


@dataclass(frozen=True, slots=True)
class Storage:
    """One owner's ledgers. A record counts until its Redis key is gone."""

    connection: Connection
    owner: str

    async def charge(
        self,
        key: str,
        size: int,
        quota: int | None = None,
        *,
        reserved: int = 0,
        may_refuse: bool = True,
    ) -> Charge:
        """Count a record as `size` bytes, in place of what it had, if that fits the quota.

        A reservation is only an upper bound. So it need not fit itself, but while it lasts it
        keeps out other records that want one.
        """
        arguments: list[Argument] = [self.owner, key, size + RECORD_BYTES, reserved]
        arguments += [RECORD_BYTES, "" if quota is None else quota, int(may_refuse)]
        status = b"again"
        while status == b"again":
            status, *details = await self.connection.run("gateway/storage_charge", arguments)
        return Charge(status == b"ok", *details)

    async def charge_dead_letters(
        self, queue: Connection, id_prefix: str, created_at: int, quota: int | None
    ) -> None:
        """Count the dead letters of a call or a batch, and delete those that do not fit."""
        async for letter in dead_letters(queue, milliseconds(created_at - _CLOCK_SKEW_SECONDS)):
            is_own = letter.request_id.startswith(id_prefix)
            if is_own and not await self._charge_letter(queue, letter, quota):
                await delete_dead_letter(queue, letter)
                logger.warning("%s has no dead letter, for lack of storage", letter.request_id)

    async def _charge_letter(
        self, queue: Connection, letter: DeadLetter, quota: int | None
    ) -> bool:
        key = self.connection.keys.letter(queue.settings.queue, letter.entry_id)
        written_at = int(letter.entry_id.partition("-")[0])
        expires_at = written_at + milliseconds(queue.settings.job_retention_seconds)
        try:
            if is_made := (await self.charge(key, len(letter.payload), quota)).is_made:
                await self.connection.run("gateway/letter_mark", [key, self.owner, expires_at])
        except QueueFullError:
            return False
        return is_made


async def measure_results(connection: Connection, job_id: str, after: str) -> tuple[str, int]:
    """Return the entry id of a job's last result, and the bytes of those behind `after`."""
    total, is_all = 0, False
    while not is_all:
        last, size, is_all = await connection.run("gateway/results_measure", [job_id, after])
        after, total = last.decode(), total + size
    return after, total
