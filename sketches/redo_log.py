"""An in-memory redo log, which makes a multi-step update safe against an exception at any instruction.

A `KeyboardInterrupt` or `MemoryError` can stop an update halfway, and copying the tables for a rollback would
cost more than the update. The owner therefore commits first: one assignment statement stores the new row count
together with a log of the remaining work. CPython runs signal handlers only at calls and backward jumps, so such
a statement is atomic. Every later access replays the log before it reads or writes the state.

A step that was interrupted runs again, so each step must be one of two kinds:

- A planning step changes no contents and returns the steps that replace it.
- A writing step returns None and is idempotent. It assigns values that were computed in advance, or it calls a
  kernel that records its own progress in an array. Kernels cannot be interrupted.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from sketches.locking import InstanceLock, call_locked
from sketches.threads import map_tasks

type Step = Callable[[], Sequence[Step] | None]


class RedoLog:
    """The steps that remain of a committed update."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps = list(steps)
        self._lock = InstanceLock()  # both operands of a merge share one log

    def replay(self) -> None:
        """Run the remaining steps in order. After an exception, the next call resumes at the failed step."""
        if self._steps:
            call_locked(self._lock, self._run_steps)

    def _run_steps(self) -> None:
        steps = self._steps
        while steps:
            steps[:1] = steps[0]() or ()


def plan_concurrent_steps(steps: Iterable[Step]) -> Step:
    """Return a writing step that runs `steps` on several threads, each with the steps that it plans, in order.

    Each of `steps` has a log of its own. After an interruption, the lock of that log makes the next replay wait
    for a thread that is still running it.
    """
    return partial(_replay_logs, [RedoLog([step]) for step in steps])


def _replay_logs(logs: list[RedoLog]) -> None:
    map_tasks(RedoLog.replay, logs)


def plan_assignment(target: object, **attributes: object) -> Step:
    """Return a writing step that sets `attributes` on `target`."""
    return partial(_set_attributes, target, attributes)


def _set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def create_applied_flag() -> np.ndarray:
    """Return a (1,) boolean array that a kernel sets when it runs, so that a retry changes nothing."""
    return np.zeros(1, bool)
