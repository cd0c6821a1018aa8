"""Fork-join parallelism for functions that release the GIL, such as kernels and large NumPy operations.

The calling thread runs tasks itself, and starts worker threads that end with the call. There is no pool, so
nothing has to be rebuilt after `fork`, and a call completes even if no worker can be started. Concurrent callers
share one budget of workers, and a call inside a task runs serially.

Results must not depend on the thread count. Divide floating-point sums into tasks by the input's size alone, and
add the partial sums in order.
"""

import _thread
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from pathlib import Path
from typing import Any

from sketches.errors import InvalidInputError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup versions 2 and 1

_thread_count: ContextVar[int | None] = ContextVar("thread_count", default=None)
_worker_ids: set[int] = set()  # the running workers of all callers


@cache
def _detect_thread_count() -> int:
    if text := os.environ.get("NUMBA_NUM_THREADS", "").strip():
        if not text.isdecimal() or not int(text):
            raise InvalidInputError(f"NUMBA_NUM_THREADS must be an integer of at least 1, not {text!r}")
        return int(text)
    return min(os.process_cpu_count() or 1, _read_cpu_quota())


def _read_cpu_quota() -> int:
    """Return the container's CPU quota in cores, rounded up. Importing `joblib.cpu_count` would take 0.1 s."""
    for names in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # a missing file, or "max" for no quota
            quota, period = map(int, " ".join((_CGROUP_ROOT / name).read_text() for name in names).split())
            if quota > 0:
                return -(-quota // period)
    return sys.maxsize


def _reset_after_fork() -> None:
    _worker_ids.clear()
    _detect_thread_count.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def get_thread_count() -> int:
    """Return the number of threads that the current call may use.

    That is the value given to `call_with_threads`, or else NUMBA_NUM_THREADS, or else the number of cores that
    the process's CPU affinity and its container's CPU quota allow.
    """
    return _thread_count.get() or _detect_thread_count()


def call_with_threads[R](threads: int | None, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Return `function(*args, **kwargs)`, called with a thread count of `threads`. None keeps the current count."""
    if threads is None:
        return function(*args, **kwargs)
    context = copy_context()  # unlike a `with` block, this leaves nothing to undo after a KeyboardInterrupt
    context.run(_thread_count.set, threads)
    return context.run(function, *args, **kwargs)


def map_tasks[T, R](function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Return `[function(task) for task in tasks]`, computed on up to `get_thread_count()` threads.

    Tasks start in order, so put the longest first. They see the caller's context variables. A task should take
    at least 0.2 ms, which is several times the cost of starting a thread.

    If a task raises an exception, no further task starts, and the exception of the earliest failed task is raised
    when the running tasks have ended. Only a `KeyboardInterrupt` during that wait leaves tasks running.
    """
    if len(tasks) <= 1 or (thread_count := get_thread_count()) == 1:
        return list(map(function, tasks))
    pending = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)
    errors: dict[int, BaseException] = {}

    def run_pending_tasks() -> None:
        while True:
            try:
                index, task = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(task)
            except BaseException as error:
                errors[index] = error
                pending.clear()

    def run_worker(lock: _thread.LockType) -> None:
        if lock.acquire(blocking=False):  # otherwise the caller has run every task already
            _worker_ids.add(_thread.get_ident())
            call_with_threads(1, run_pending_tasks)
            _worker_ids.discard(_thread.get_ident())
            lock.release()

    locks = [_thread.allocate_lock() for _ in range(min(thread_count - len(_worker_ids), len(tasks)) - 1)]
    try:
        with suppress(RuntimeError):  # the process is at its thread limit, or is exiting
            for lock in locks:
                # `threading.Thread.start` would block until the new thread has been scheduled.
                _thread.start_new_thread(copy_context().run, (run_worker, lock))
        call_with_threads(1, run_pending_tasks)
    finally:
        pending.clear()
        for lock in locks:
            lock.acquire()
    if errors:
        # A KeyboardInterrupt takes precedence over an ordinary exception.
        raise errors[min(errors, key=lambda index: (isinstance(errors[index], Exception), index))]
    return results


def map_ranges[R](function: Callable[[int, int], R], count: int, min_size: int) -> list[R]:
    """Divide `range(count)` into equal ranges, and return `function(start, stop)` for each, as `map_tasks` does.

    The ranges depend only on `count` and `min_size`. Each has at least `min_size` elements, unless it is the only
    one. Their number is a power of two up to 64, which balances the load on the usual core counts.
    """
    if count < 2 * min_size:
        return [function(0, count)]
    range_count = min(1 << (count // min_size).bit_length() - 1, 64)
    return map_tasks(
        lambda index: function(count * index // range_count, count * (index + 1) // range_count),
        range(range_count),
    )
