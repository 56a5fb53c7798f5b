"""Ending background tasks."""

import asyncio
from collections.abc import Collection


async def cancel_all(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancel again and again: a cancellation that meets a broken connection can be swallowed."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.05)
