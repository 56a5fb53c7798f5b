"""The synchronous client: `AsyncClient`, run on a thread of its own. See there for each call."""

import os
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from dfastllm.api.chunks import StreamChunk
from dfastllm.api.params import SamplingParams
from dfastllm.api.prompts import Prompt
from dfastllm.api.questions import DEFAULT_ACCURACY
from dfastllm.api.validation import DEFAULT_PRIORITY
from dfastllm.broker.redis.url import without_passwords
from dfastllm.broker.stats import serving_workers
from dfastllm.settings import QueueSettings, gather
from dfastllm_producer.client.async_client import AsyncClient, InternalClient
from dfastllm_producer.client.handle import DEFAULT_TIMEOUT, AsyncRequestHandle
from dfastllm_producer.client.loop_thread import LoopThread
from dfastllm_producer.client.session import Session
from dfastllm_producer.jobs.job import AsyncJob, follow_results
from dfastllm_producer.jobs.migrate import begun_upload
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.results import RowResult
from dfastllm_producer.jobs.rows import JOB_PRIORITY, Row, RowRules
from dfastllm_producer.jobs.table_job import TableJob
from dfastllm_producer.jobs.upload import naming_the_job, upload
from dfastllm_producer.local import LocalService
from dfastllm_producer.progress import progress_bar

P = ParamSpec("P")
T = TypeVar("T")

# What a forked child got from its parent's event loop. To collect it would take the parent's
# sockets out of the selector that they share.
_INHERITED: list[object] = []


class _ProcessState(NamedTuple):
    loop: LoopThread
    client: InternalClient


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return an asynchronous method as one that waits, for a class that has `_bind`."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        loop, asynchronous = self._bind()
        result: T = loop.call(method(asynchronous, *args, **kwargs))
        return result

    return call


class Client:
    """Submits requests and jobs to a queue. Threads can share it, and it survives a fork.

    One that is not closed is closed when it is collected. It can be pickled, without its password.
    Ctrl-C does to a call what a cancellation does in `AsyncClient`.

    Args:
        redis_url: By default `DFASTLLM_REDIS_URL`, or else redis://localhost:6379.
        queue: By default `DFASTLLM_QUEUE`, or else "default".
        **settings: Other queue settings, such as `max_pending` and `retention_seconds`.
    """

    def __init__(
        self, redis_url: str | None = None, queue: str | None = None, **settings: Any
    ) -> None:
        self._set_up(QueueSettings.load(None, redis_url=redis_url, queue=queue, **settings), None)

    def _set_up(self, settings: QueueSettings, service: LocalService | None) -> None:
        InternalClient(settings)  # so that a bad URL raises here
        self._settings, self._service = settings, service
        self._by_process: dict[int, _ProcessState] = {}
        weakref.finalize(self, _close_forgotten, self._by_process).atexit = False

    @classmethod
    def local(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """Start a private server and a worker, and return once the model has loaded.

        Both end with `close`, with the last reference to the client, or with this process.

        Args:
            model: A hub id or a folder.
            **settings: Other fields of `DFastLLMConfig`.
        """
        service, self = LocalService(os.fspath(model), settings), cls.__new__(cls)
        self._set_up(service.queue, service)
        try:
            loop, client = self._bind()
            service.wait_until(lambda: loop.call(serving_workers(client.session.connection))[0])
        except BaseException:
            self.close()
            raise
        return self

    generate = _blocking(AsyncClient.generate)
    score = _blocking(AsyncClient.score)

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
        loop, client = self._bind()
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
        loop, client = self._bind()
        options: dict[str, Any] = {"priority": priority, "stream": stream, "expires_in": expires_in}
        handles = loop.call(client.submit_batch(prompts, params, **options))
        return [RequestHandle(self, handle.request_id) for handle in handles]

    def get(self, request_id: str) -> "RequestHandle":
        """Return a handle to a request that any process submitted."""
        loop, client = self._bind()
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
        loop, client = self._bind()
        begun = loop.call(begun_upload(client.session.connection, job_id))
        how = priority, template, system, expand, chat, id_column, begun.column_rules
        plan = JobPlan.of_stream(rows, RowRules.of_call(begun.params(params), *how), job_id)
        plan = plan._replace(header=begun.continued(plan.header))
        with naming_the_job(plan.header.job_id):
            # The rows are read on the caller's thread, which their source may insist on.
            loop.call_with_invoke(partial(upload, client.session.connection, plan))
        return Job(self, plan.header.job_id)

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
        resume: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Return the same kind of table, with the answers added. After Ctrl-C, call it again."""
        rules = RowRules.of_call(params, priority, template, system, expand, chat)
        job = TableJob(table, rules)
        with job.storing(self._bind().client.session, resume, reports=progress):
            self._run_with_progress(job.run, job.total, progress)
            return job.answered()

    def teach(
        self,
        examples: Any,
        questions: Mapping[str, Any],
        *,
        template: str | None = None,
        system: str | None = None,
        accuracy: float = DEFAULT_ACCURACY,
        priority: int = JOB_PRIORITY,
        progress: bool = True,
    ) -> dict[str, dict[str, Any]]:
        """Teach questions from examples, and return each with a `head` and an `evaluation`."""
        from dfastllm_producer.teaching.teacher import Teacher

        rules = RowRules.of_call(None, priority, template, system)
        teacher = Teacher.of_table(examples, questions, rules, accuracy)
        self._run_with_progress(teacher.run, teacher.total, progress)
        return teacher.taught()

    def get_job(self, job_id: str) -> "Job":
        """Return a job that any process submitted."""
        loop, client = self._bind()
        return Job(self, loop.call(client.get_job(job_id)).job_id)

    def close(self) -> None:
        """Close the connections. Submitted requests go on, unless the client is `local`."""
        loop, client = self._bind()
        loop.close(client.close)
        if self._service:
            self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_with_progress(
        self, run: Callable[..., Coroutine[Any, Any, None]], total: int, is_shown: bool
    ) -> None:
        loop, client = self._bind()
        with progress_bar(total, 0, is_quiet=not is_shown) as advance:
            # A notebook shows what another thread prints under the cell that started the thread.
            loop.call_with_invoke(partial(run, client.session, advance))

    def __getstate__(self) -> dict[str, Any]:
        """Engines log and store their tasks, so a pickle never holds a password."""
        url = without_passwords(self._settings.redis_url)
        return self._settings.model_dump(exclude={"redis_password"}) | {"redis_url": url}

    def __setstate__(self, values: dict[str, Any]) -> None:
        """Take the passwords that this process's environment has."""
        own_url = gather(QueueSettings, None, {}).get("redis_url")
        if own_url and without_passwords(own_url) == values["redis_url"]:
            values = values | {"redis_url": own_url}
        self._set_up(QueueSettings.load(None, **values), None)

    def _bind(self) -> _ProcessState:
        """Return this process's loop, and the asynchronous client that runs on it."""
        # By process, because a fork copies neither the thread nor the right to the sockets.
        # It takes no lock, which a fork could copy while it is held.
        if (state := self._by_process.get(os.getpid())) is None:
            session = self._service.session() if self._service else None
            ours = _ProcessState(LoopThread(), InternalClient(self._settings, session))
            if (state := self._by_process.setdefault(os.getpid(), ours)) is not ours:
                ours.loop.close(ours.client.close)
        return state

    def _iterate(self, begin: Callable[[Session, T | None], AsyncGenerator[T]]) -> Iterator[T]:
        """Yield a generator's items. A forked child begins another, behind the last item."""
        last = None
        while True:
            loop, client = self._bind()
            items = begin(client.session, last)
            try:
                for last in loop.iterate(items):
                    yield last
            finally:
                if loop.is_inherited:
                    _INHERITED.append(items)
            if not loop.is_inherited:
                return


def _close_forgotten(states: dict[int, _ProcessState]) -> None:
    for state in states.values():
        if state.loop.is_inherited:
            _INHERITED.append(state)
        else:
            state.loop.close(state.client.close, wait=False)


class RequestHandle:
    """A submitted request. See `AsyncRequestHandle` for each call."""

    def __init__(self, client: Client, request_id: str) -> None:
        self._client = client
        self.request_id = request_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.request_id}>"

    result = _blocking(AsyncRequestHandle.result)
    abort = _blocking(AsyncRequestHandle.abort)

    def stream(
        self, after: str | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Iterator[StreamChunk]:
        """Yield the chunks, from the start or `after` a chunk's id. Leaving aborts nothing."""

        def begin(session: Session, last: StreamChunk | None) -> AsyncGenerator[StreamChunk]:
            handle = AsyncRequestHandle(session, self.request_id)
            return handle.stream(last.id if last else after, timeout)

        return self._client._iterate(begin)

    def _bind(self) -> tuple[LoopThread, AsyncRequestHandle]:
        loop, client = self._client._bind()
        return loop, AsyncRequestHandle(client.session, self.request_id)


class Job:
    """A submitted job. See `AsyncJob` for each call."""

    def __init__(self, client: Client, job_id: str) -> None:
        self._client = client
        self.job_id = job_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.job_id}>"

    status = _blocking(AsyncJob.status)
    abort = _blocking(AsyncJob.abort)
    retry = _blocking(AsyncJob.retry)
    delete = _blocking(AsyncJob.delete)

    def results(
        self, *, partial: bool = False, timeout: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the output rows in input order, waiting for each unless `partial`."""

        async def begin(
            session: Session, last: list[RowResult] | None
        ) -> AsyncGenerator[list[RowResult]]:
            first = last[-1].number + 1 if last else 1
            pages = follow_results(
                session, self.job_id, partial=partial, timeout=timeout, first=first
            )
            async with aclosing(pages):
                async for page in pages:
                    if page:
                        yield page

        for page in self._client._iterate(begin):
            yield from (result.row for result in page)

    def _bind(self) -> tuple[LoopThread, AsyncJob]:
        loop, client = self._client._bind()
        return loop, AsyncJob(client.session, self.job_id)
