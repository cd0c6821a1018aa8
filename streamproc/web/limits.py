"""Running blocking calls off the event loop, and limits on how many run and how often."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from aiohttp import web

MAX_REQUESTS_PER_SECOND = 20


def start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a new thread. Unlike an executor's thread, it does not delay the exit of the process."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="streamproc-http", daemon=True).start()
    return future


async def run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start_daemon_thread(function))


class RequestLimiter:
    """Refuses requests above `max_running` or `MAX_REQUESTS_PER_SECOND`. Use it only on the event loop.

    Args:
        description: The plural noun for these requests in a refusal.
        max_running: The limit on concurrent calls. A call counts until it returns, even if its client has left.
    """

    def __init__(self, description: str, max_running: int) -> None:
        self._description = description
        self._max_running = max_running
        self._running: list[Future] = []
        self._start_times: deque[float] = deque(maxlen=MAX_REQUESTS_PER_SECOND)

    def start_call[T](self, function: Callable[[], T]) -> Future[T]:
        """Call `function` on a new thread, or raise `HTTPTooManyRequests`."""
        now = time.monotonic()
        self._running = [future for future in self._running if not future.done()]
        if len(self._running) >= self._max_running:
            raise self._create_refusal(f"{self._max_running} at a time; wait until one has finished")
        if len(self._start_times) == self._start_times.maxlen and now - self._start_times[0] < 1:
            raise self._create_refusal(f"{self._start_times.maxlen} a second; send them less often")
        self._start_times.append(now)
        self._running.append(future := start_daemon_thread(function))
        return future

    async def run_call[T](self, function: Callable[[], T]) -> T:
        """Like `start_call`, but wait for the result."""
        return await asyncio.wrap_future(self.start_call(function))

    def _create_refusal(self, limit: str) -> web.HTTPTooManyRequests:
        return web.HTTPTooManyRequests(
            text=f"this worker limits {self._description} to {limit}", headers={"Retry-After": "1"}
        )
