"""`streamproc worker` in a process from a fork server, which saves seconds of imports at each restart."""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from streamproc.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
# Only one thread may read an exit status from the fork server, and starting a process reads all of them.
_LOCK = threading.Lock()


class WorkerProcess:
    """A worker that runs in `directory` and logs to worker.log there."""

    def __init__(self, directory: Path) -> None:
        (directory / "worker.log").touch()
        self._process = _CONTEXT.Process(target=_run_worker, args=(directory,))
        with _LOCK:
            _CONTEXT.set_forkserver_preload(["benchmarks.chaos.preload"])
            self._process.start()

    def get_exit_status(self) -> int | None:
        """Return None while the process runs, and the negated signal number if a signal ended it."""
        with _LOCK:
            return self._process.exitcode

    def send_signal(self, signal_number: int) -> None:
        if self.get_exit_status() is None and self._process.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)


def _run_worker(directory: Path) -> None:
    os.setsid()  # in our process group, a stopped worker could be sent SIGHUP if the calling shell ended
    os.chdir(directory)
    log = os.open("worker.log", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.exit(main(["worker", "--verbose"]))
