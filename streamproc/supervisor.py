"""The process around a worker: its signals, its watchdog and its HTTP server."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import FrameType

from streamproc.config import Config
from streamproc.config_tables import parse_duration
from streamproc.monitoring.monitor import CHECK_INTERVAL_SECONDS, Monitor, Watchdog

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 30.0  # /healthz reports a stall for this long before the process exits

type WorkerFunction = Callable[[Config, threading.Event, Monitor], None]


def supervise_worker(config: Config, worker_function: WorkerFunction) -> None:
    """Call `worker_function` with `config`, a stop event and a monitor, and propagate its exception.

    It runs on its own thread, so that a blocking Kafka call cannot delay a signal handler. The process exits
    with status 1 if the worker stalls.
    """
    stop, monitor = threading.Event(), Monitor()
    _install_signal_handlers(stop, monitor)

    # These imports are slow, so they follow the installation of the signal handlers.
    from streamproc.kafka.scan import KafkaProbe
    from streamproc.monitoring import metrics
    from streamproc.web import api, server
    from streamproc.web.backends import TopicBackend
    from streamproc.web.server import serve_http

    stall_seconds = parse_duration(config.stall_after)
    watchdog = Watchdog(monitor, KafkaProbe(config), stall_seconds)
    routes = server.create_probe_routes(watchdog, metrics.create_registry(config.name, monitor, watchdog))
    backend = TopicBackend(config)
    routes += api.create_page_routes(config, monitor, backend, watchdog.describe_unreadiness)
    with (
        closing(backend),
        serve_http(config.web, routes) as address,
        ThreadPoolExecutor(2, "streamproc") as executor,
    ):
        log.info("Serving HTTP on %s", address)
        done = threading.Event()
        watchdog_task = executor.submit(_run_watchdog, watchdog, min(stall_seconds, GRACE_SECONDS), done)
        worker_task = executor.submit(worker_function, config, stop, monitor)
        # Poll, because a signal that is delivered to another thread is handled only when this thread runs.
        while not worker_task.done():
            if watchdog_task.done():
                stop.set()
            time.sleep(0.05)
        done.set()
        worker_task.result()
        watchdog_task.result()


def _install_signal_handlers(stop: threading.Event, monitor: Monitor) -> None:
    def handle_signal(number: int, _frame: FrameType | None) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()
        if monitor.get_state().loop_at is None:
            log.info("Stopped during start-up; nothing had been read")
            os._exit(0)
        log.info("Stopping after a checkpoint; a second signal stops at once")

    for number in STOP_SIGNALS:
        signal.signal(number, handle_signal)


def _run_watchdog(watchdog: Watchdog, grace_seconds: float, done: threading.Event) -> None:
    while not (stall_reason := watchdog.describe_stall(grace_seconds)):
        watchdog.check_progress()
        if done.wait(CHECK_INTERVAL_SECONDS):
            return
    log.error("Stack of each thread:\n%s", _format_thread_stacks())
    log.error(
        "Stalled: %s. Exiting, so that another worker or a restart resumes from the last checkpoint. "
        "If the machine is slow rather than blocked, increase stall_after",
        stall_reason,
    )
    # A blocked thread cannot be cancelled, and its partially updated sketch must not be saved.
    os._exit(1)


def _format_thread_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"{names.get(ident, ident)}\n{''.join(traceback.format_stack(frame, limit=8))}"
        for ident, frame in sys._current_frames().items()
    )
