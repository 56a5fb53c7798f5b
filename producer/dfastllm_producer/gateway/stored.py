"""What files and batches have in common: their ids, and how they are stored."""

import secrets
import time
from dataclasses import asdict, dataclass, fields
from typing import Self

from dfastllm.broker import wire


def new_id(prefix: str) -> str:
    """Return an id. Ids sort by age, so a list can go on behind one that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Stored:
    """A description in Redis. Later releases must open it: a new field needs a default."""

    def encode(self) -> bytes:
        """Return it as it is stored."""
        return wire.pack(asdict(self))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Read it as it is stored. A newer release's extra fields are skipped."""
        stored = wire.unpack(data)
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
