"""The synchronous client: `AsyncClient`, run on a thread of its own. See there for each call."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

from dfastllm.broker.jobs import JobStatus
from dfastllm.broker.stats import serving_workers
from dfastllm.chunks import StreamChunk
from dfastllm.outputs import RequestOutput
from dfastllm.params import SamplingParams
from dfastllm.prompts import Prompt
from dfastllm.scores import DEFAULT_SAMPLES, Continuation, Score
from dfastllm.validation import DEFAULT_PRIORITY
from dfastllm_producer.client.async_client import AsyncClient
from dfastllm_producer.client.handle import DEFAULT_TIMEOUT, AsyncRequestHandle
from dfastllm_producer.client.loop_thread import LoopThread
from dfastllm_producer.jobs.job import AsyncJob
from dfastllm_producer.jobs.rows import JOB_PRIORITY, Row, RowRules
from dfastllm_producer.jobs.table_job import TableJob
from dfastllm_producer.jobs.upload import Upload
from dfastllm_producer.jobs.windowed_job import discard_job
from dfastllm_producer.local.service import LocalService
from dfastllm_producer.progress import progress_bar


class _ProcessState(NamedTuple):
    loop: LoopThread
    client: AsyncClient


class Client:
    """Submits requests and jobs to a queue. Threads can share it, and it survives a fork.

    Args:
        redis_url: By default `DFASTLLM_REDIS_URL`, or else redis://localhost:6379.
        queue: By default `DFASTLLM_QUEUE`, or else "default".
        **settings: Other queue settings, such as `max_pending` and `retention_seconds`.
    """

    def __init__(
        self, redis_url: str | None = None, queue: str | None = None, **settings: Any
    ) -> None:
        self._set_up(partial(AsyncClient, redis_url, queue, **settings), None)

    def _set_up(self, make_client: Callable[[], AsyncClient], service: LocalService | None) -> None:
        make_client()  # so that a bad setting raises here
        self._make_client, self._service = make_client, service
        self._by_process: dict[int, _ProcessState] = {}
        self._lock = threading.Lock()

    @classmethod
    def local(cls, model: str, **settings: Any) -> Self:
        """Start a private server and a worker, and return once the model has loaded.

        Both end with `close`, or with this process.

        Args:
            model: A hub id or a folder.
            **settings: Other fields of `DFastLLMConfig`.
        """
        service, self = LocalService(model, settings), cls.__new__(cls)
        self._set_up(partial(AsyncClient._from_settings, service.queue), service)
        try:
            loop, client = self._process_state()
            service.wait_until(lambda: loop.call(serving_workers(client._session.connection))[0])
        except BaseException:
            self.close()
            raise
        return self

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> RequestOutput:
        """Submit a request and wait for its output. A timeout or Ctrl-C aborts it."""
        loop, client = self._process_state()
        return loop.call(client.generate(prompt, params, priority=priority, timeout=timeout))

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        request_id: str | None = None,
        stream: bool = True,
        expires_in: float | None = None,
    ) -> "RequestHandle":
        """Put a request on the queue."""
        loop, client = self._process_state()
        options: dict[str, Any] = {"priority": priority, "stream": stream, "expires_in": expires_in}
        handle = loop.call(client.submit(prompt, params, request_id=request_id, **options))
        return RequestHandle(self, handle.request_id)

    def submit_batch(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        stream: bool = False,
        expires_in: float | None = None,
    ) -> list["RequestHandle"]:
        """Submit many, with one `SamplingParams` or one each. An error aborts those sent."""
        loop, client = self._process_state()
        options: dict[str, Any] = {"priority": priority, "stream": stream, "expires_in": expires_in}
        handles = loop.call(client.submit_batch(prompts, params, **options))
        return [RequestHandle(self, handle.request_id) for handle in handles]

    def score(
        self,
        prompt: Prompt,
        continuations: Sequence[Continuation],
        *,
        samples: int = DEFAULT_SAMPLES,
        seed: int | None = 0,
        block_length: int | None = None,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[Score]:
        """Return how likely each continuation is. A timeout or Ctrl-C aborts the work."""
        loop, client = self._process_state()
        options: dict[str, Any] = {"samples": samples, "seed": seed, "block_length": block_length}
        return loop.call(
            client.score(prompt, continuations, priority=priority, timeout=timeout, **options)
        )

    def get(self, request_id: str) -> "RequestHandle":
        """Return a handle to a request that any process submitted."""
        loop, client = self._process_state()
        return RequestHandle(self, loop.call(client.get(request_id)).request_id)

    def submit_job(
        self,
        rows: Iterable[Row] | Any,
        params: SamplingParams | None = None,
        job_id: str | None = None,
        *,
        priority: int = JOB_PRIORITY,
        template: str | None = None,
        system: str | None = None,
        expand: bool = False,
        chat: bool = False,
        id_column: str = "id",
    ) -> "Job":
        """Upload a job. A bad row fails alone."""
        rules = RowRules.of_call(
            params,
            template,
            priority=priority,
            system=system,
            chat=chat,
            expand=bool(expand),
            id_column=id_column,
        )
        upload = Upload.of_rows(rows, rules, job_id)
        with upload.naming_its_job():
            return self._upload(upload)

    def run(
        self,
        table: Any,
        params: SamplingParams | None = None,
        *,
        template: str | None = None,
        system: str | None = None,
        chat: bool = False,
        expand: bool = False,
        priority: int = JOB_PRIORITY,
        progress: bool = True,
    ) -> Any:
        """Return the same kind of table, with the answers added. Ctrl-C stops the job."""
        rules = RowRules.of_call(
            params, template, priority=priority, system=system, chat=chat, expand=bool(expand)
        )
        job, (loop, client) = TableJob(table, rules), self._process_state()
        try:
            with progress_bar(job.total, 0) if progress else nullcontext() as advance:
                for step in loop.iterate(job.progress(client._session)):
                    if self._service:
                        self._service.check()
                    if advance:
                        advance(*step)
        finally:
            loop.call(discard_job(client._session, job.header.job_id))
        return job.answered()

    def get_job(self, job_id: str) -> "Job":
        """Return a job that any process submitted."""
        loop, client = self._process_state()
        return Job(self, loop.call(client.get_job(job_id)).job_id)

    def close(self) -> None:
        """Close the connections. Submitted requests go on, unless the client is `local`."""
        loop, client = self._process_state()
        loop.close(client.close())
        if self._service:
            self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _upload(self, upload: Upload) -> "Job":
        # Rows are read on the caller's thread, which their source may insist on, while the
        # previous part is in flight.
        loop, client = self._process_state()
        in_flight = None
        try:
            for part in upload.parts():
                if in_flight:
                    in_flight.result()
                in_flight = loop.start(upload.send(client._session.connection, part))
        finally:
            if in_flight:
                in_flight.result()
        return Job(self, upload.header.job_id)

    def _process_state(self) -> _ProcessState:
        # By process, because a fork copies neither the thread nor the right to the sockets.
        if (process := os.getpid()) not in self._by_process:
            with self._lock:
                if process not in self._by_process:
                    self._by_process[process] = _ProcessState(LoopThread(), self._make_client())
        return self._by_process[process]


class RequestHandle:
    """A submitted request. See `AsyncRequestHandle` for each call."""

    def __init__(self, client: Client, request_id: str) -> None:
        self._client = client
        self.request_id = request_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.request_id}>"

    def result(self, timeout: float | None = DEFAULT_TIMEOUT) -> RequestOutput:
        """Wait for the output. A timeout aborts nothing."""
        loop, handle = self._bind()
        return loop.call(handle.result(timeout))

    def stream(
        self, after: str | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Iterator[StreamChunk]:
        """Yield the chunks, from the start or `after` a chunk's id. Leaving aborts nothing."""
        loop, handle = self._bind()
        return loop.iterate(handle.stream(after, timeout))

    def abort(self) -> None:
        """Stop the request within a step, or at once if it is not running."""
        loop, handle = self._bind()
        loop.call(handle.abort())

    def _bind(self) -> tuple[LoopThread, AsyncRequestHandle]:
        loop, client = self._client._process_state()
        return loop, AsyncRequestHandle(client._session, self.request_id)


class Job:
    """A submitted job. See `AsyncJob` for each call."""

    def __init__(self, client: Client, job_id: str) -> None:
        self._client = client
        self.job_id = job_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.job_id}>"

    def status(self) -> JobStatus:
        """Count its rows by state."""
        loop, job = self._bind()
        return loop.call(job.status())

    def results(
        self, *, partial: bool = False, timeout: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the output rows in input order, waiting for each unless `partial`."""
        loop, job = self._bind()
        for page in loop.iterate(job._pages(partial=partial, timeout=timeout)):
            yield from (result.row for result in page)

    def abort(self) -> None:
        """End all its unfinished rows."""
        loop, job = self._bind()
        loop.call(job.abort())

    def retry(self) -> int:
        """Queue its failed and aborted rows again, and return how many."""
        loop, job = self._bind()
        return loop.call(job.retry())

    def delete(self) -> None:
        """Stop it, and remove it with its results."""
        loop, job = self._bind()
        loop.call(job.delete())

    def _bind(self) -> tuple[LoopThread, AsyncJob]:
        loop, client = self._client._process_state()
        return loop, AsyncJob(client._session, self.job_id)
