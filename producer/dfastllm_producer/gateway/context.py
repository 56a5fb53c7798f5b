"""What the routes share, and the gate that every call under /v1 passes."""

import hashlib
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from dfastllm.broker.gateway.callers import Once
from dfastllm.broker.gateway.records import Records
from dfastllm.settings import GatewaySettings, QueueSettings
from dfastllm_producer.gateway.access import Keyring, count_call
from dfastllm_producer.gateway.batches.tender import Tender
from dfastllm_producer.gateway.deadlines import OpenCalls
from dfastllm_producer.gateway.metrics import Metrics
from dfastllm_producer.gateway.queues import Queues


class Gateway:
    """One process's parts. None holds anything that another gateway would need."""

    def __init__(self, queue: QueueSettings, settings: GatewaySettings) -> None:
        self.settings = settings
        self.started_at = int(time.time())
        self.queues = Queues(queue, settings.gateway_queues)
        self.keyring = Keyring(settings.api_key)
        self.open_calls = OpenCalls()
        self.metrics = Metrics()
        self.tender = Tender(self.queues, self.metrics)


@dataclass(frozen=True, slots=True)
class Call:
    """An HTTP request that has been let in."""

    gateway: Gateway
    request: Request
    owner: str

    @property
    def records(self) -> Records:
        """The caller's files and batches."""
        return Records(self.gateway.queues.home, self.owner)

    @property
    def idempotency_key(self) -> str | None:
        """The header, if it was sent."""
        return self.request.headers.get("idempotency-key") or None

    def once(self, content: bytes) -> Once | None:
        """Return the use of the Idempotency-Key, if there is one, for what the call asks."""
        if self.idempotency_key is None:
            return None
        name = f"{self.request.scope['path']} {self.idempotency_key}".encode()
        return Once(self.owner, *(hashlib.sha256(each).hexdigest() for each in (name, content)))


async def _admit(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Call:
    gateway: Gateway = request.app.state.gateway
    owner = gateway.keyring.owner(bearer.credentials if bearer else None)
    if per_minute := gateway.settings.rate_limit:
        request.state.headers |= await count_call(gateway.queues.home, owner, per_minute)
    return Call(gateway, request, owner)


# Routes read their own bodies: FastAPI would do so before this gate, and without a limit.
Admitted = Annotated[Call, Depends(_admit)]
