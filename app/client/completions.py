"""Runs an async job for each item of an iterable, with limited concurrency, and yields results as they finish."""

import asyncio
import queue
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Generator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from copy import copy
from typing import Generic, Self, TypeVar

from anyio.from_thread import start_blocking_portal

from ray_epd.app.client.connection import closed_at_exit
from ray_epd.app.client.flow import Flow

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
# A factory of context managers. Each opens what all jobs share, such as connections, and yields the job function.
Workshop = Callable[[], AbstractAsyncContextManager[Callable[[_Item], Awaitable[_Value]]]]


class Completions(Generic[_Item, _Value]):
    """Yields each item's index with its job's result or exception. Use it with either `for` or `async for`.

    Items are read lazily, in the caller's thread, whenever fewer than `flow.limit` jobs are running. If the iterable
    raises, the running jobs finish before the error is passed on. Closing this iterator, or dropping the last reference
    to it, cancels the running jobs.
    """

    def __init__(
        self, items: Iterable[_Item] | AsyncIterable[_Item], workshop: Workshop[_Item, _Value], flow: Flow
    ) -> None:
        # Both generators are lazy. Neither refers to `self`, so they are closed when this object is dropped.
        self._blocking, self._awaiting = (
            closed_at_exit(_blocking(items, workshop, flow)),
            _awaiting(items, workshop, flow),
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, _Value | Exception]:
        return next(self._blocking)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, _Value | Exception]:
        return await anext(self._awaiting)

    def close(self) -> None:
        self._blocking.close()

    async def aclose(self) -> None:
        await self._awaiting.aclose()


@asynccontextmanager
async def _running(
    workshop: Workshop[_Item, _Value], done: Callable[[tuple[int, _Value | Exception]], None]
) -> AsyncIterator[Callable[[int, _Item], object]]:
    """Yields a thread-safe function that starts an item's job. Jobs that still run on exit are cancelled."""
    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    async with workshop() as job:

        async def run(index: int, item: _Item) -> None:
            try:
                done((index, await job(item)))
            except Exception as error:
                done((index, error))

        def start(index: int, item: _Item) -> None:
            tasks.add(task := loop.create_task(run(index, item)))
            task.add_done_callback(tasks.discard)

        try:
            # A dict is copied, since the caller's generator may reuse it for the next item.
            yield lambda index, item: loop.call_soon_threadsafe(
                start, index, copy(item) if isinstance(item, dict) else item
            )
        finally:
            await asyncio.sleep(0)  # lets scheduled `start` calls run, so that their tasks are cancelled too
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _blocking(
    items: Iterable[_Item] | AsyncIterable[_Item], workshop: Workshop[_Item, _Value], flow: Flow
) -> Generator[tuple[int, _Value | Exception]]:
    if not isinstance(items, Iterable):
        raise TypeError("the requests are no iterable; an asynchronous one needs `async for`")
    results = queue.SimpleQueue[tuple[int, _Value | Exception]]()
    open_jobs, failure = 0, None
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(_running(workshop, results.put)) as start:
        try:
            for index, item in enumerate(items):
                start(index, item)
                open_jobs += 1
                while open_jobs >= flow.limit or not results.empty():
                    open_jobs -= 1
                    yield results.get()
        except Exception as error:
            failure = error
        for _ in range(open_jobs):
            yield results.get()
    if failure:
        raise failure


async def _awaiting(
    items: Iterable[_Item] | AsyncIterable[_Item], workshop: Workshop[_Item, _Value], flow: Flow
) -> AsyncGenerator[tuple[int, _Value | Exception]]:
    """Implements `async for`. A separate task reads the items, so that a slow iterable does not delay results."""
    results, room = asyncio.Queue[tuple[int, _Value | Exception] | None](), asyncio.Event()
    started = given = 0

    async def feed() -> None:
        nonlocal started
        async for item in items if isinstance(items, AsyncIterable) else _asynchronous(items):
            start(started, item)
            started += 1
            while started - given >= flow.limit:
                room.clear()
                await room.wait()

    async with _running(workshop, results.put_nowait) as start:
        feeding = asyncio.create_task(feed())
        feeding.add_done_callback(lambda _: results.put_nowait(None))
        try:
            while not feeding.done() or given < started:
                if result := await results.get():
                    yield result
                    given += 1
                    room.set()
        finally:
            feeding.cancel()
    feeding.result()


async def _asynchronous(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    for item in items:
        yield item
