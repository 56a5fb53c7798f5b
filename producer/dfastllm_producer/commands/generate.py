"""`dfastllm generate`."""

import sys
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from dfastllm.api.chunks import StreamChunk
from dfastllm.api.outputs import RequestOutput
from dfastllm.api.prompts import clean_prompt
from dfastllm.api.validation import DEFAULT_PRIORITY
from dfastllm.broker.row_wire import frame_prompt
from dfastllm.cli.root import CommandError, Exit, printable
from dfastllm.errors import GenerationError
from dfastllm_producer.client.async_client import InternalClient
from dfastllm_producer.commands import options
from dfastllm_producer.commands.console import say
from dfastllm_producer.commands.deployment import Deployment
from dfastllm_producer.progress import duration


@click.command()
@click.argument("text")
@click.option("--raw", is_flag=True, help="Continue TEXT as it is, even on a chat model.")
@options.request_flags(DEFAULT_PRIORITY, skip=("logprobs",))
@options.model_flags()
@options.worker_timeout_flag()
@options.queue_flags(submits=True)
def generate(text: str, raw: bool, **flags: Any) -> Exit:
    """Answer one prompt, and show it as it is denoised. TEXT may be @FILE."""
    deployment, params = Deployment.choose(flags), options.read_params(flags)
    plain, system = clean_prompt(options.file_flag(text)), options.text_flag(flags["system"])

    async def answer(client: InternalClient) -> RequestOutput:
        worker = await deployment.wait_for_worker(client.session)
        as_chat = worker.can_chat and not raw and params.suffix is None
        prompt = frame_prompt(plain, system, can_chat=as_chat)
        handle = await client.submit(prompt, params, priority=flags["priority"])
        try:
            await _show(handle.stream(timeout=None))
        except BaseException:
            await client.session.abandon([handle.request_id])
            raise
        return await handle.result()

    try:
        output = deployment.run(answer)
    except GenerationError as error:
        raise CommandError(error.message, Exit.FAILED) from None
    for choice in output.outputs:
        if choice.reasoning:
            say(f"reasoning: {choice.reasoning.rstrip()}")
        calls = [f"{call.name}({call.arguments})" for call in choice.tool_calls or ()]
        for line in [choice.text, *calls] if choice.text or not calls else calls:
            print(printable(line) if sys.stdout.isatty() else line, flush=True)
        labelled: dict[str, Any] = choice.blanks or {"labels": choice}
        for name, each in labelled.items():
            if each.probabilities:
                shares = ", ".join(f"{label} {p:.1%}" for label, p in each.probabilities.items())
                say(f"{name}: {shares} (label mass {each.label_mass:.1%})")
        for name, each in (choice.answers or {}).items():
            verdict = {None: "", True: ", sure", False: ", not sure"}[each.sure]
            say(f"{name}: {each.value} ({each.confidence:.1%}{verdict})")
    metrics, tokens = output.metrics, sum(len(choice.token_ids) for choice in output.outputs)
    reasons = ", ".join(choice.finish_reason for choice in output.outputs)
    say(
        f"tokens: {tokens}, passes: {metrics.forward_passes}, "
        f"time: {duration(metrics.total_seconds)}, finish: {reasons}"
    )
    return Exit.FAILED if output.aborted else Exit.OK


async def _show(chunks: AsyncIterator[StreamChunk]) -> None:
    console, latest = Console(stderr=True), {}
    live = Live(console=console, auto_refresh=False, transient=True)
    with live if console.is_terminal else nullcontext():
        async for chunk in chunks:
            latest[chunk.index] = Text.assemble(
                (printable(chunk.reasoning), "dim"),
                printable(chunk.text),
                (printable(chunk.preview), "cyan"),
            )
            if console.is_terminal:
                live.update(Text("\n").join(latest[i] for i in sorted(latest)), refresh=True)
