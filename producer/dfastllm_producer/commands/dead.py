"""`dfastllm dead`."""

import json
from typing import Any

import click

from dfastllm.broker import jobs, requests
from dfastllm.broker.redis.connection import Connection
from dfastllm.broker.stats import DeadLetter, dead_letters, delete_dead_letter
from dfastllm.cli.root import Exit, printable
from dfastllm.errors import NotFoundError, ValidationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import say
from dfastllm_producer.commands.deployment import Deployment


@click.command()
@click.argument("action", type=click.Choice(["list", "retry", "purge"]), default="list")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--json", "as_json", is_flag=True, help="List as JSON, one object a line.")
@options.queue_flags(submits=True)
def dead(action: str, ids: tuple[str, ...], as_json: bool, **flags: Any) -> Exit:
    """List, retry or purge the requests that were given up: all, or those named.

    A retried request gets a new id, which is printed, because its old one has its terminal event.
    """
    if as_json and action != "list":
        raise ValidationError("--json applies only to the list")

    async def apply(client: InternalClient) -> Exit:
        connection, seen, status = client.session.connection, set(), Exit.OK
        async for letter in dead_letters(connection):
            # A row that is retried here and dies again at once must not be retried for ever.
            if (ids and letter.request_id not in ids) or (
                action == "retry" and letter.request_id in seen
            ):
                continue
            seen.add(letter.request_id)
            if action == "list":
                _show(letter, as_json=as_json)
            elif action == "purge" or await _retry(connection, letter):
                await delete_dead_letter(connection, letter)
            else:
                say(f"{letter.request_id} cannot be retried: it has no payload, or its job is gone")
                status = Exit.FAILED
        for name in set(ids) - seen:
            raise NotFoundError(f"there is no dead letter {name}")
        say(f"{len(seen)} dead letters" + (" purged" if action == "purge" else ""))
        return status

    return Deployment(options.read_queue(flags)).run(apply)


def _show(letter: DeadLetter, *, as_json: bool) -> None:
    facts = {"id": letter.request_id, "priority": letter.priority, "reason": letter.reason}
    click.echo(json.dumps(facts) if as_json else printable(f"{letter.request_id}\t{letter.reason}"))


async def _retry(connection: Connection, letter: DeadLetter) -> bool:
    job_id, is_row, row = letter.request_id.rpartition(":")
    new_id = letter.request_id
    if is_row:
        try:
            if not (row.isdecimal() and await jobs.sweep(connection, job_id, "retry", int(row))):
                return False
        except NotFoundError:
            return False
    elif letter.payload:
        # Made from the letter, so that repeating a broken retry does not run it twice.
        new_id = f"{letter.request_id[:90]}.retry-{letter.entry_id}"
        request = requests.QueuedRequest(new_id, letter.payload, letter.unset)
        await requests.submit(connection, [request], letter.priority, None, 1)
    else:
        return False
    click.echo(printable(new_id))
    return True
