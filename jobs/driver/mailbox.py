"""The Ray actor through which a driver and its workers talk.

`ray.train.report` is a barrier that is drained once in two seconds, so it cannot carry tasks or progress.
Tasks and outcomes pass through here as bytes, so that this process imports nothing and starts at once.
"""

import asyncio
from contextlib import suppress
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._tasks: list[bytes] = []
        self._closed = self._pause = False
        self._news: list[tuple[str, Any]] = []
        self._changed = asyncio.Condition()
        self._controller: Any = None

    async def register(self, controller: Any) -> None:
        self._controller = controller

    async def controller(self) -> Any:
        """Ray Train's controller, once it has started."""
        return self._controller

    async def assign(self, task: bytes) -> None:
        async with self._changed:
            self._tasks.append(task)
            self._changed.notify_all()

    async def pause(self) -> None:
        async with self._changed:
            self._pause = True
            self._changed.notify_all()

    async def close(self) -> None:
        async with self._changed:
            self._closed = self._pause = True
            self._changed.notify_all()

    async def post(self, kind: str, content: Any) -> None:
        async with self._changed:
            self._news.append((kind, content))
            self._changed.notify_all()

    async def task(self, number: int) -> bytes | None:
        """For workers: their next task, once there is one, or None when the group is to end."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or number < len(self._tasks))
            return None if self._closed else self._tasks[number]

    async def paused(self) -> None:
        """For workers: returns when the driver wants a pause."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._pause)

    async def news(self, seconds: float) -> list[tuple[str, Any]]:
        """For the driver: what workers have posted since it last asked."""
        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait_for(lambda: self._news)
            news, self._news = self._news, []
            return news
