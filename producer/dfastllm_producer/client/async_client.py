"""The client. `Client` is this one, run on a thread."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Self

from dfastllm.api.outputs import RequestOutput
from dfastllm.api.params import SamplingParams, clean_params, params_for_each
from dfastllm.api.prompts import Prompt, clean_prompt
from dfastllm.api.questions import DEFAULT_ACCURACY
from dfastllm.api.scores import DEFAULT_SAMPLES, Continuation, Score, read_score, score_params
from dfastllm.api.validation import DEFAULT_PRIORITY, check_name, check_priority, check_seconds
from dfastllm.broker import requests
from dfastllm.broker.wire import Event, RequestMessage
from dfastllm.errors import DFastLLMError, TimeoutError
from dfastllm.settings import QueueSettings
from dfastllm_producer.client.handle import DEFAULT_TIMEOUT, AsyncRequestHandle, follow_reply
from dfastllm_producer.client.session import Deadline, Session
from dfastllm_producer.jobs.job import AsyncJob
from dfastllm_producer.jobs.migrate import begun_upload
from dfastllm_producer.jobs.plan import JobPlan
from dfastllm_producer.jobs.rows import JOB_PRIORITY, Row, RowRules
from dfastllm_producer.jobs.table_job import TableJob
from dfastllm_producer.jobs.upload import naming_the_job, upload
from dfastllm_producer.progress import progress_bar


class AsyncClient:
    """Submits requests and jobs to a queue. All its waiters share five connections.

    Args:
        redis_url: By default `DFASTLLM_REDIS_URL`, or else redis://localhost:6379.
        queue: By default `DFASTLLM_QUEUE`, or else "default".
        **settings: Other queue settings, such as `max_pending` and `retention_seconds`.
    """

    def __init__(
        self, redis_url: str | None = None, queue: str | None = None, **settings: Any
    ) -> None:
        self._session = Session(
            QueueSettings.load(None, redis_url=redis_url, queue=queue, **settings)
        )

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> RequestOutput:
        """Submit a request and wait for its output. A timeout or a cancellation aborts it."""
        request_id = uuid.uuid4().hex
        deadline = Deadline(self._session, timeout, request_id)
        try:
            # It subscribes while the submit travels, which saves a read.
            with self._session.watch(self._session.connection.keys.reply(request_id)):
                options: dict[str, Any] = {"priority": priority, "stream": False}
                submit = self.submit(prompt, params, request_id=request_id, **options)
                return await (await deadline.bound(submit))._result(deadline)
        except (TimeoutError, asyncio.CancelledError):
            await self._session.abandon([request_id])
            raise

    async def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        request_id: str | None = None,
        stream: bool = True,
        expires_in: float | None = None,
    ) -> AsyncRequestHandle:
        """Put a request on the queue.

        Args:
            prompt: Text, chat messages or token ids.
            params: How to generate.
            priority: From 0, the most urgent, to 9.
            request_id: Submitting the same request under the same id again does nothing.
            stream: Publish a chunk for each step. Without it there is one for each choice.
            expires_in: Fail with `TimeoutError` unless it has started within so many seconds.

        Raises:
            ValidationError: For bad input, or an id that was used with other content.
            QueueFullError: If too many wait at this priority, or Redis is short of memory.
            BrokerError: If Redis cannot be reached.
        """
        request_id = (
            uuid.uuid4().hex if request_id is None else check_name("request_id", request_id)
        )
        message = RequestMessage(clean_prompt(prompt), clean_params(params), bool(stream))
        priority, expires_in = check_priority(priority), check_seconds("expires_in", expires_in)
        return await self._submit(message, request_id, priority, expires_in)

    async def submit_batch(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        priority: int = DEFAULT_PRIORITY,
        stream: bool = False,
        expires_in: float | None = None,
    ) -> list[AsyncRequestHandle]:
        """Submit many, with one `SamplingParams` or one each. An error aborts those sent."""
        priority, expires_in = check_priority(priority), check_seconds("expires_in", expires_in)
        each_params = params_for_each(prompts, params)
        messages = [
            RequestMessage(clean_prompt(prompt), own, bool(stream))
            for prompt, own in zip(prompts, each_params, strict=True)
        ]
        return await self._submit_all(messages, priority, expires_in)

    async def score(
        self,
        prompt: Prompt,
        continuations: Sequence[Continuation],
        *,
        samples: int = DEFAULT_SAMPLES,
        seed: int | None = 0,
        block_length: int | None = None,
        priority: int = DEFAULT_PRIORITY,
        timeout: float | None = DEFAULT_TIMEOUT,
        cache_salt: str | None = None,
    ) -> list[Score]:
        """Return how likely each continuation is. See `DFastLLMEngine.score`.

        Each is a request of its own. An error, a timeout or a cancellation aborts them all.
        """
        cleaned, deadline = clean_prompt(prompt), Deadline(self._session, timeout)
        each = score_params(continuations, samples, seed, block_length, cache_salt)
        messages = [RequestMessage(cleaned, params) for params in each]
        handles = await deadline.bound(self._submit_all(messages, check_priority(priority), None))
        try:
            return [read_score(await handle._result(deadline)) for handle in handles]
        except (DFastLLMError, asyncio.CancelledError):
            await self._session.abandon([handle.request_id for handle in handles])
            raise

    async def get(self, request_id: str) -> AsyncRequestHandle:
        """Return a handle to a request that any process submitted.

        Raises:
            NotFoundError: If the id is unknown, or its reply has expired.
        """
        handle = AsyncRequestHandle(self._session, check_name("request_id", request_id))
        await handle._check_exists()
        return handle

    async def submit_job(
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
    ) -> AsyncJob:
        """Upload a job. A bad row fails alone.

        Args:
            rows: A table, as for `run`, or any iterable.
                Each is a prompt, or a mapping with `prompt` or `messages` and optionally `id`,
                `priority`, fields of `SamplingParams`, and more of those in `sampling_params`.
            params: For whatever a row does not set. Unless given, `temperature` is 0 and
                `max_tokens` 128, as for the commands.
            job_id: Submitting the same rows under the same id again completes a broken upload.
            priority: For rows that have none.
            template: Makes each row plain data, whose `{columns}` fill this text.
            system: A system message for every row.
            expand: Also give the top-level properties of a JSON answer, as the row's `fields`.
            chat: Send each `prompt` as a user's message.
            id_column: The column that names a row.
        """
        begun = await begun_upload(self._session.connection, job_id)
        how = priority, template, system, expand, chat, id_column, begun.column_rules
        plan = JobPlan.of_stream(rows, RowRules.of_call(begun.params(params), *how), job_id)
        plan = plan._replace(header=begun.continued(plan.header))
        with naming_the_job(plan.header.job_id):
            await upload(self._session.connection, plan)
        return AsyncJob(self._session, plan.header.job_id)

    async def run(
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
        """Answer every row, and return the same kind of table with the answers added.

        A bad row has an `error`, and does not raise. A cancellation stops the job, and the same
        call then goes on where it stopped.

        Args:
            table: A pandas or Polars frame, an Arrow table, a Hugging Face `Dataset` or a list.
            params: As for `submit_job`.
            template: As for `submit_job`.
            system: As for `submit_job`.
            chat: As for `submit_job`.
            expand: Add a column for each top-level property of a JSON answer.
            priority: For rows that have none.
            progress: Show progress on standard error.
            resume: A file that keeps the answers, for any later call that makes the same requests.
        """
        rules = RowRules.of_call(params, priority, template, system, expand, chat)
        job = TableJob(table, rules)
        with job.storing(self._session, resume, reports=progress):
            with progress_bar(job.total, 0, is_quiet=not progress) as advance:
                await job.run(self._session, advance)
            return job.answered()

    async def teach(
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
        """Teach questions from examples, and return them, each with a `head` and an `evaluation`.

        The workers read the texts, and the heads are fitted in this process.

        Args:
            examples: A table, as for `run`. The column with a question's name has its answers.
            questions: As for `SamplingParams`, except that `choices` may be left to the examples.
            template: As for `run`. The heads answer only under the same one.
            system: Likewise.
            accuracy: How often the answers that are marked as sure must be right.
            priority: Of the work.
            progress: Show progress on standard error.
        """
        from dfastllm_producer.teaching.teacher import Teacher

        rules = RowRules.of_call(None, priority, template, system)
        teacher = Teacher.of_table(examples, questions, rules, accuracy)
        with progress_bar(teacher.total, 0, is_quiet=not progress) as advance:
            await teacher.run(self._session, advance)
        return await asyncio.to_thread(teacher.taught)

    async def get_job(self, job_id: str) -> AsyncJob:
        """Return a job that any process submitted.

        Raises:
            NotFoundError: If the id is unknown, or the job has expired.
        """
        job = AsyncJob(self._session, check_name("job_id", job_id))
        await job.status()
        return job

    async def close(self) -> None:
        """Close the connections. Submitted requests and jobs go on, but a `run` is stopped."""
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _submit(
        self, message: RequestMessage, request_id: str, priority: int, expires_in: float | None
    ) -> AsyncRequestHandle:
        call = [requests.QueuedRequest.of(request_id, message)]
        await self._session.submit(requests.Submission(call, priority, expires_in, 1))
        return AsyncRequestHandle(self._session, request_id)

    async def _submit_all(
        self, messages: Sequence[RequestMessage], priority: int, expires_in: float | None
    ) -> list[AsyncRequestHandle]:
        batch = [requests.QueuedRequest.of(uuid.uuid4().hex, message) for message in messages]
        sent: list[str] = []
        try:
            for call in requests.in_calls(batch):
                room_needed = len(batch) - len(sent)
                sent += [request.request_id for request in call]
                await self._session.submit(
                    requests.Submission(call, priority, expires_in, room_needed)
                )
        except (DFastLLMError, asyncio.CancelledError):
            await self._session.abandon(sent)
            raise
        return [AsyncRequestHandle(self._session, request_id) for request_id in sent]


class InternalClient(AsyncClient):
    """For the package's own use. It adds nothing to its settings, and shows its session."""

    def __init__(self, settings: QueueSettings, session: Session | None = None) -> None:
        self.session = self._session = session or Session(settings)

    submit_message = AsyncClient._submit

    def events(self, request_id: str, *, with_chunks: bool) -> AsyncGenerator[tuple[str, Event]]:
        """Follow a reply with no time limit, and without decoding it."""
        deadline = Deadline(self._session, None)
        return follow_reply(self._session, request_id, deadline, with_chunks=with_chunks)
