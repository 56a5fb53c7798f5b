"""`dfastllm status`."""

import asyncio
import json
import logging
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from dfastllm.broker import jobs
from dfastllm.broker.jobs import JobStatus
from dfastllm.broker.stats import (
    QueueStats,
    RequestStatus,
    queue_names,
    queue_stats,
    request_status,
    serving_workers,
)
from dfastllm.cli.root import printable
from dfastllm.errors import BrokerError, NotFoundError, ValidationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.client.session import Session
from dfastllm_producer.commands import options
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.progress import duration

logger = logging.getLogger(__name__)

_GATEWAY_CALL = re.compile(r"(?:[a-z]+[-_])?([0-9a-f]{32})")  # as its log or its answer has it
_WATCH_SECONDS = 1.0
_SLOW_STEP_SECONDS = 30


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
@click.option("--watch", is_flag=True, help="Keep showing it; with an ID, until that has ended.")
@click.option("--all", "of_all", is_flag=True, help="Show every queue on the server.")
@options.queue_flags()
def status(job_id: str | None, as_json: bool, watch: bool, of_all: bool, **flags: Any) -> None:
    """Show the queue and, if it is stuck, why; or show one job or request."""
    if of_all and job_id:
        raise ValidationError("give an id or --all, not both")
    queue = options.read_queue(flags)
    if of_all and "+cluster://" in queue.redis_url:
        logger.warning("in a Cluster, --all sees only the queues on the primary of %s", queue.queue)

    async def show(client: InternalClient) -> None:
        while True:
            if job_id:
                facts, lines = await _describe_one(client, job_id)
            elif of_all:
                facts, lines = await _describe_all(client.session)
            else:
                facts, lines = await _describe_queue(client.session)
            if watch and not as_json and sys.stdout.isatty():
                click.clear()
            click.echo(json.dumps(facts) if as_json else printable("\n".join(lines)))
            if not watch or facts.get("finished"):
                return
            await asyncio.sleep(_WATCH_SECONDS)

    Deployment(queue).run(show)


async def _describe_one(client: InternalClient, name: str) -> tuple[dict[str, Any], list[str]]:
    session = client.session
    with suppress(NotFoundError):
        state = await (await client.get_job(name)).status()
        problems = (
            [await session.explain_no_worker()] if state.pending and not state.workers else []
        )
        stuck = [f"Stuck: {problem}" for problem in problems + _held([state])]
        return _job_facts(state), [_job_line(state), *stuck]
    request = await request_status(session.connection, name)
    if not request and (call := _GATEWAY_CALL.fullmatch(name)):
        request = await request_status(session.connection, f"{call[1]}.0")
    if not request:
        raise NotFoundError(
            f"there is no job or request {name} on queue {session.connection.settings.queue}: the "
            "id is wrong, or it has expired or been deleted"
        )
    lines = [_request_line(request)]
    if request.state == "waiting" and not (await serving_workers(session.connection))[0]:
        lines.append(f"Stuck: {await session.explain_no_worker()}")
    return request._asdict() | {"finished": request.state not in ("waiting", "running")}, lines


async def _describe_all(session: Session) -> tuple[dict[str, Any], list[str]]:
    settings, queues, lines = session.connection.settings, [], []
    for name in sorted({settings.queue, *await queue_names(session.connection)}):
        other = Session(settings.model_copy(update={"queue": name}))
        try:
            facts, own_lines = await _describe_queue(other)
        except BrokerError as error:  # such as an ACL that keeps this user out of it
            facts, own_lines = (
                {"queue": name, "error": error.message},
                [f"Queue {name}: {error.message}"],
            )
        finally:
            await other.close()
        queues.append(facts)
        lines += ["", *own_lines]
    return {"queues": queues}, lines[1:]


async def _describe_queue(session: Session) -> tuple[dict[str, Any], list[str]]:
    connection = session.connection
    queue, (used, limit) = await queue_stats(connection), await connection.memory()
    states = await jobs.list_jobs(connection)
    facts: dict[str, Any] = {
        "queue": connection.settings.queue,
        "waiting": sum(backlog.waiting for backlog in queue.backlogs),
        "unsent": sum(backlog.unsent for backlog in queue.backlogs),
        "running": sum(backlog.running for backlog in queue.backlogs),
        "priorities": [
            {"priority": p, **backlog._asdict()} for p, backlog in enumerate(queue.backlogs)
        ],
        "workers": [asdict(worker) for worker in queue.workers],
        "jobs": [_job_facts(state) for state in states],
        "dead_letters": queue.dead_letters,
        "redis": {"used_bytes": used, "limit_bytes": limit},
        "problems": await _problems(session, queue, used / limit if limit else 0) + _held(states),
    }

    lines = [f"Queue {facts['queue']}: {facts['waiting']:,} waiting, {facts['running']:,} running"]
    lines += [
        f"  priority {priority}: {backlog.waiting:,} waiting, {backlog.running:,} running, "
        f"longest wait {duration(backlog.oldest_wait_seconds)}"
        for priority, backlog in enumerate(queue.backlogs)
        if backlog.waiting or backlog.running
    ]
    lines.append(f"Workers: {len(queue.workers)}")
    lines += [
        f"  {w.id}: {w.state}, {w.model} on {w.device}, {w.running}/{w.max_batch_size} requests, "
        f"{w.tokens_in_use:,}/{w.max_tokens_per_batch:,} tokens, "
        f"last step {w.last_step_seconds * 1000:,.0f} ms"
        for w in queue.workers
    ]
    lines += [f"Jobs: {len(states)}", *(f"  {_job_line(state)}" for state in states)]
    lines.append(f"Dead letters: {queue.dead_letters:,}")
    lines.append(f"Redis: {used / 1e6:,.0f} of {limit / 1e6:,.0f} MB" if used else "Redis: hidden")
    return facts, lines + [f"Stuck: {problem}" for problem in facts["problems"]]


async def _problems(session: Session, queue: QueueStats, memory_share: float) -> list[str]:
    problems = []
    waiting = [priority for priority, backlog in enumerate(queue.backlogs) if backlog.waiting]
    ready = [worker for worker in queue.workers if worker.state == "ready"]
    unserved = [p for p in waiting if not any(p in worker.priorities for worker in ready)]
    if waiting and not queue.workers:
        problems.append(await session.explain_no_worker())
    elif waiting and not ready:
        problems.append("every worker is draining: start another")
    elif unserved:
        problems.append(f"no worker serves priority {unserved[0]}: see their --priorities")
    problems += [
        f"{worker.id} has been in one step for {duration(worker.current_step_seconds)}"
        for worker in queue.workers
        if worker.current_step_seconds > max(_SLOW_STEP_SECONDS, 10 * worker.last_step_seconds)
    ]
    if memory_share >= jobs.MEMORY_SHARE:
        problems.append(
            f"Redis's memory is {memory_share:.0%} full, which is too much for more jobs: delete "
            "finished ones, or raise maxmemory"
        )
    return problems


def _held(states: list[JobStatus]) -> list[str]:
    return [
        f"the rows of job {state.job_id} are held back, because more of its results would leave no "
        "room in Redis for single requests: delete finished jobs, or raise maxmemory"
        for state in states
        if state.is_held
    ]


def _request_line(request: RequestStatus) -> str:
    parts = [request.state + (f" on {request.worker}" if request.worker else "")]
    parts.append(f"priority {request.priority}")
    if request.age_seconds is not None:
        parts += [f"attempt {request.attempt}", f"submitted {duration(request.age_seconds)} ago"]
    if request.expires_in is not None:
        parts.append(f"kept for {duration(request.expires_in)}")
    detail = f"; {request.detail}" if request.detail else ""
    return f"{request.request_id}: {', '.join(parts)}{detail}"


def _job_facts(state: JobStatus) -> dict[str, Any]:
    return {**asdict(state), "finished": state.finished}


def _job_line(state: JobStatus) -> str:
    counts = (
        f"{state.completed:,} completed, {state.failed:,} failed, {state.aborted:,} aborted, "
        f"{state.pending:,} pending"
    )
    counts += f" ({state.duplicates:,} share a duplicate's request)" * bool(state.duplicates)
    if state.finished:
        return f"{state.job_id}: finished, {counts}; kept for {duration(state.expires_in or 0)}"
    if state.is_windowed and state.has_producer:
        return f"{state.job_id}: running, {counts}, {state.unsent:,} yet to be sent"
    if state.is_windowed:
        return f"{state.job_id}: its run has stopped, {counts}; start it again to go on"
    return f"{state.job_id}: {'running' if state.total else 'upload incomplete'}, {counts}"
