"""A per-object lock that is released whichever instruction a `KeyboardInterrupt` arrives at.

`with lock:` does not guarantee that. CPython 3.14 can run a signal handler after `__enter__` returns and before
the block is entered, which leaves the lock held and blocks every other thread.
"""

import _thread
from collections.abc import Callable
from functools import wraps
from typing import Any, cast


class InstanceLock(_thread.RLock):  # type: ignore[misc]
    """A lock for `call_locked`. Pickling or deep-copying it gives a new, unlocked one."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceLock, ()


def call_locked[R](lock: Any, function: Callable[..., R], *args: Any) -> R:
    """Return `function(*args)`, called while the `InstanceLock` `lock` is held.

    Raises:
        RuntimeError: This thread already holds `lock`, as when a signal handler uses the object whose method
            it interrupted.
    """
    if lock._is_owned():
        raise RuntimeError(
            "reentrant call: this thread is already inside a method of the same object; "
            "in a signal handler, set a flag or raise an exception, and use the object afterwards"
        )
    try:
        lock.acquire()
        result = function(*args)
        lock.release()
    except BaseException:
        # Not contextlib.suppress: a second signal could be handled inside that call, before the release.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # interrupted before the lock was acquired, or after it was released
            pass
        raise
    return result


def synchronized[F: Callable[..., Any]](method: F) -> F:
    """Run `method` under `self._lock`. One synchronized method must not call another on the same object."""

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call_locked(self._lock, lambda: method(self, *args, **kwargs))

    return cast(F, wrapper)
