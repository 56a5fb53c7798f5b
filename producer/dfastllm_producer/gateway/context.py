"""What the routes share, and the checks that every call under /v1 passes."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from dfastllm.api.questions import Question, bad_question, read_questions
from dfastllm.broker.gateway_calls import IdempotencyKey
from dfastllm.broker.gateway_records import RecordStore
from dfastllm.errors import ValidationError
from dfastllm.settings import GatewaySettings, QueueSettings
from dfastllm_producer.gateway.access import KeyLimits, Keyring, OpenBytes, count_call
from dfastllm_producer.gateway.accounting import Accounts, Metrics
from dfastllm_producer.gateway.cancellation import OpenRequests
from dfastllm_producer.gateway.queues import Queues
from dfastllm_producer.gateway.reconciler import BatchReconciler
from dfastllm_producer.jobs.template import FixedText


class Gateway:
    """One process's parts. None holds anything that another gateway would need."""

    def __init__(self, queue: QueueSettings, settings: GatewaySettings) -> None:
        self.settings = settings
        self.taught = _read_taught(settings.questions) if settings.questions else {}
        self.started_at = int(time.time())
        self.queues = Queues(queue, settings.gateway_queues)
        self.keyring = Keyring(settings.api_key)
        self.open_requests = OpenRequests()
        self.metrics = Metrics()
        self.open_bytes = OpenBytes()
        self.accounts = Accounts(self.queues.home, self.keyring.owners, self.metrics)
        self.reconciler = BatchReconciler(self.queues, self.metrics, self.accounts)


def _read_taught(file: str) -> dict[str, Question]:
    path = Path(file.removeprefix("@"))  # as the other commands' --questions names a file
    try:
        questions = read_questions(path.read_text(encoding="utf-8-sig"))
        for name, question in questions.items():
            if not (head := question.head):
                raise bad_question(name, "it has no head: give the file that teach wrote")
            if FixedText(head.template, head.system) != FixedText.of(None, None):
                reason = "it was taught with a template or a system message, which callers' texts"
                raise bad_question(name, f"{reason} lack: teach it on one column by itself")
    except (OSError, UnicodeError, ValidationError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition(". To name a file")[0]
        raise ValidationError(f"cannot use {path}: {reason}", field="questions") from None
    return questions


@dataclass(frozen=True, slots=True)
class RequestContext:
    """An HTTP request whose API key and rate limit have been checked."""

    gateway: Gateway
    request: Request
    owner: str

    @property
    def limits(self) -> KeyLimits:
        """What the caller's key may use."""
        return self.gateway.keyring.limits(self.owner, self.gateway.settings)

    @property
    def records(self) -> RecordStore:
        """The caller's files and batches."""
        return RecordStore(self.gateway.queues.home, self.owner)

    @property
    def idempotency_header(self) -> str | None:
        """The header, if it was sent."""
        return self.request.headers.get("idempotency-key") or None

    def idempotency_key(self, content: bytes) -> IdempotencyKey | None:
        """Return the use of the Idempotency-Key, if there is one, for what the call asks."""
        if self.idempotency_header is None:
            return None
        name = f"{self.request.scope['path']} {self.idempotency_header}".encode()
        return IdempotencyKey(
            self.owner, *(hashlib.sha256(each).hexdigest() for each in (name, content))
        )


async def _authorize(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> RequestContext:
    gateway: Gateway = request.app.state.gateway
    owner = gateway.keyring.owner(bearer.credentials if bearer else None)
    request.state.owner = owner
    if per_minute := gateway.settings.rate_limit:
        request.state.headers |= await count_call(gateway.queues.home, owner, per_minute)
    return RequestContext(gateway, request, owner)


# Routes read their own bodies: FastAPI would do so before these checks, and without a limit.
Authorized = Annotated[RequestContext, Depends(_authorize)]
