"""A batch's description."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dfastllm.broker.gateway.records import StoredRecord
from dfastllm_producer.gateway.stored import Stored
from dfastllm_producer.openai.batches import BatchObject


class BatchFailedError(Exception):
    """Ends a batch as a whole, with entries for its `errors`."""

    def __init__(self, *faults: dict[str, Any]) -> None:
        super().__init__()
        self.faults = list(faults)


@dataclass(frozen=True, kw_only=True)
class Batch(BatchObject, Stored):
    """All that any gateway needs to move a batch on. Its job has the same id.

    Attributes:
        owner: Whose files it reads and writes.
        input_chunks: Kept here, since the input may be deleted before it is read.
        default_fields: Fixed at creation, so that every gateway makes the same rows.
        unset: What its lines leave to the worker, as an encoded `Envelope`; fixed likewise.
        most_urgent_priority: That of its key, fixed for the same reason.
        max_answer_bytes: For each line, and fixed likewise. Release 0.1's batches have none.
        taught: The gateway's taught questions as JSON, fixed likewise. They are dropped once the
            rows are queued, or are known to ask no questions.
        output_seconds: How long its output files are kept.
        queue: Where its job is; None until the input has been checked.
        is_alias: `model` is the operator's name, which stands for whichever model answers.
        result_file_ids: Chosen before the two files are written, so that a second try rewrites
            them.
        request_id: The `x-request-id` of the call that created it.
        first_answer_at: When a row was first seen to have completed.
        quota: Its key's storage quota, fixed at creation. Batches of 0.1 and 0.2 have none.
        input_bytes: What its rows count as, with the heads that they share.
        result_bytes: What its job's results take, up to the entry `measured_to`.
        reserved_bytes: The most that the results of its pending rows are likely to take.
        largest_result: The most that any one of them is.
    """

    owner: str
    input_chunks: int
    default_fields: dict[str, Any]
    output_seconds: int
    unset: bytes = b""
    most_urgent_priority: int = 0
    max_answer_bytes: int | None = None
    taught: str = ""
    queue: str | None = None
    is_alias: bool = False
    result_file_ids: list[str] | None = None
    request_id: str | None = None
    first_answer_at: int | None = None
    quota: int | None = None
    input_bytes: int = 0
    result_bytes: int = 0
    measured_to: str = "0"
    reserved_bytes: int = 0
    largest_result: int = 0

    @classmethod
    def of(cls, record: StoredRecord) -> Self:
        """Read a record. The request to cancel is stored apart, since any gateway may write it."""
        return replace(cls.decode(record.info), cancelling_at=record.cancelling_at)
