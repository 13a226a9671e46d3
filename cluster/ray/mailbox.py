"""The Ray actor through which a driver and its workers talk.

`ray.train.report` is a barrier that is drained once in two seconds, so it cannot carry tasks or progress.
Tasks and news pass through here pickled, so that this process imports nothing and starts at once.
"""

import asyncio
from collections import defaultdict
from typing import Any

# Beside these queues, each rank has its own, with its next task, or None when the group is to end.
NEWS = "news"  # for the driver: (kind, *content)
PAUSE = "pause"  # for rank 0


class Mailbox:
    """Named queues of messages between a driver and its workers."""

    def __init__(self) -> None:
        self._queues: dict[int | str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def post(self, message: Any, *names: int | str) -> None:
        """Put a message in each of the named queues."""
        for name in names:
            self._queues[name].put_nowait(message)

    async def collect(self, name: int | str, seconds: float | None = None) -> list[Any]:
        """Return all that a queue holds, as soon as it holds something; or nothing, after `seconds`."""
        queue = self._queues[name]
        try:
            async with asyncio.timeout(seconds):
                return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        except TimeoutError:
            return []
