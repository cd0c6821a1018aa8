"""Cooperative timeouts for solvers. A thread cannot be interrupted, so the solvers poll the deadline."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from sketches.errors import SolverTimeoutError


class _Deadline(NamedTuple):
    expires_at: float  # a time.monotonic() value
    timeout_seconds: float
    cancelled: threading.Event | None = None


_NO_DEADLINE = _Deadline(math.inf, math.inf)
_deadline = ContextVar("deadline", default=_NO_DEADLINE)


@contextmanager
def time_limit(seconds: float, cancelled: threading.Event | None = None) -> Iterator[None]:
    """Limit the total time of the solves that the current thread runs inside the block.

    A solve raises `SolverTimeoutError` at its first step after `seconds` have elapsed, or after another
    thread has set `cancelled`. If blocks are nested, the earliest deadline and the innermost event apply.
    """
    outer = _deadline.get()
    expires_at, timeout_seconds = min(outer[:2], (time.monotonic() + seconds, seconds))
    token = _deadline.set(_Deadline(expires_at, timeout_seconds, cancelled or outer.cancelled))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> float:
    """Return the seconds that remain, or raise `SolverTimeoutError` if the deadline has passed."""
    deadline = _deadline.get()
    if deadline.cancelled is not None and deadline.cancelled.is_set():
        raise SolverTimeoutError("the query was cancelled")
    remaining_seconds = deadline.expires_at - time.monotonic()
    if remaining_seconds <= 0:
        raise create_timeout_error()
    return remaining_seconds


def create_timeout_error() -> SolverTimeoutError:
    """Return the exception that reports the expiry of the current deadline."""
    return SolverTimeoutError(
        f"the search took over {_deadline.get().timeout_seconds:g} s, which is its timeout: "
        "lower k or effort, loosen the constraints, or merge rare groups"
    )
