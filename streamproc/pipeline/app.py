"""The Faust app that runs the agents, behind a blocking interface for the source.

    source ─▶ inbox ─▶ sketch agent ─┬─▶ scheduled ─▶ query agent
                                     └─▶ ad hoc ────▶ query agent, on another thread

The source runs on the caller's thread, so it receives signals and exceptions as usual. The event loop runs on a
second thread, and each agent's handler on a thread of its own.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from types import TracebackType
from typing import Any, Self

import faust
import mode
from faust.app import BootStrategy

from streamproc.interfaces import (
    AgentMessage,
    CleanupPolicyChanged,
    PublishRequest,
    SaveRequest,
    ShardRevoked,
    SnapshotRequest,
    Tick,
)
from streamproc.pipeline.queries.agent import AnswerJob, QueryAgent
from streamproc.pipeline.sketch_agent import SketchAgent
from streamproc.protocol import Clustering
from streamproc.snapshot import KeyedSnapshot, SketchSnapshot

INBOX_BATCHES = 1  # sufficient for reading to overlap with sketching
TICK_SECONDS = 0.02
_ROLES = ("sketch", "scheduled", "ad-hoc")


class _BrokerlessBootStrategy(BootStrategy):
    # Faust's own consumer handles records one at a time, and stores offsets separately from the state.
    enable_kafka = False
    enable_web = False
    enable_sensors = False


class _FaustApp(faust.App):
    BootStrategy = _BrokerlessBootStrategy
    logger = logging.getLogger("faust.app")

    async def on_first_start(self) -> None:
        """Skip the creation of Faust's table directories, because the app has no tables."""

    async def on_shutdown(self) -> None:
        # Faust creates a consumer even when Kafka is disabled, and would leak its unused event loop.
        consumer: Any = self.consumer
        consumer._thread.thread_loop.close()


class Processor:
    """A context manager that runs `sketch_agent` and `query_agent` in a Faust app called `name`.

    After an agent has failed, every method raises that agent's exception.
    """

    def __init__(self, name: str, sketch_agent: SketchAgent, query_agent: QueryAgent) -> None:
        self._name = name
        self._sketch_agent = sketch_agent
        self._query_agent = query_agent
        self._executors = {role: ThreadPoolExecutor(1, f"streamproc-{role}") for role in _ROLES}
        self._loop_thread = threading.Thread(target=self._run_loop, name="streamproc-faust", daemon=True)
        self._started: Future[tuple[asyncio.AbstractEventLoop, Any]] = Future()
        self._stopping: Future[None] = Future()
        self._failure: Future[Any] = Future()

    def __enter__(self) -> Self:
        self._loop_thread.start()
        self._loop, self._inbox = self._wait_for_result(self._started)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stopping.set_result(None)
        self._query_agent.close()
        self._loop_thread.join()
        for role, executor in self._executors.items():
            # A slow ad hoc query must not delay the reassignment of the shards.
            executor.shutdown(wait=role != "ad-hoc" and not isinstance(error, KeyboardInterrupt))

    def put(self, message: AgentMessage) -> None:
        """Send `message` to the sketch agent. Blocks while the inbox is full, or until a reply is ready."""
        self.raise_if_failed()
        self._wait_for_result(asyncio.run_coroutine_threadsafe(self._inbox.put(message), self._loop))
        if isinstance(message, ShardRevoked | CleanupPolicyChanged):
            done: Future[Any] = message.done
            self._wait_for_result(done)

    def publish_clustering(self) -> Clustering:
        """Publish a clustering that covers exactly the messages sent so far, and return it."""
        self.put(request := PublishRequest())
        clustering = self._wait_for_result(request.done)
        assert clustering is not None
        return clustering

    def publish_keyed_clusterings(self) -> dict[str, Clustering]:
        """Publish the keys that the messages sent so far have changed, and return every live key's clustering."""
        sequences = self._query_agent.keyed_sequences
        assert sequences is not None
        self.put(request := PublishRequest())
        self._wait_for_result(request.done)
        return self._wait_for_result(self._executors["scheduled"].submit(sequences.get_latest_clusterings))

    def take_snapshot(self) -> SketchSnapshot | KeyedSnapshot:
        """Return a snapshot that covers exactly the messages sent so far."""
        self.put(request := SnapshotRequest())
        return self._wait_for_result(request.done)

    def save_checkpoints(self) -> None:
        """Write checkpoints that cover the messages sent so far."""
        self.put(request := SaveRequest())
        self._wait_for_result(request.done)

    def raise_if_failed(self) -> None:
        """Raise the exception of the first agent that failed, if any has."""
        if self._failure.done():
            self._failure.result()

    def _wait_for_result[T](self, future: Future[T]) -> T:
        wait([future, self._failure], return_when=FIRST_COMPLETED)
        self.raise_if_failed()
        return future.result()

    def _record_failure(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    def _run_loop(self) -> None:
        try:
            asyncio.run(self._run_agents())
        except BaseException as error:
            self._record_failure(error)

    async def _run_agents(self) -> None:
        loop = asyncio.get_running_loop()
        app = _FaustApp(self._name, loop=loop, agent_supervisor=mode.CrashingSupervisor)
        # Channels pass any object through unchanged, although their annotations require Faust's events.
        inbox: Any = app.channel(maxsize=INBOX_BATCHES)
        scheduled: Any = app.channel(maxsize=1)
        # A leader has one job in progress at a time, but a slow job can outlast several leadership terms.
        ad_hoc: Any = app.channel(maxsize=8)

        @app.agent(inbox, name="sketch")
        async def handle_messages(messages: AsyncIterable[Any]) -> None:
            async for message in messages:
                for job in (
                    await self._run_handler("sketch", self._sketch_agent.handle_message, message) or ()
                ):
                    await (ad_hoc if isinstance(job, AnswerJob) else scheduled).put(job)

        @app.agent(scheduled, name="scheduled")
        async def run_sequence_jobs(jobs: AsyncIterable[Any]) -> None:
            async for job in jobs:
                await self._run_handler("scheduled", self._query_agent.run_sequence_job, job)

        @app.agent(ad_hoc, name="ad-hoc")
        async def run_answer_jobs(jobs: AsyncIterable[Any]) -> None:
            async for job in jobs:
                await self._run_handler("ad-hoc", self._query_agent.run_answer_job, job)

        @app.task
        async def send_ticks() -> None:
            while not app.should_stop:
                await app.sleep(TICK_SECONDS)
                await inbox.put(Tick())

        # Without a broker, nothing else resumes the channels. Resuming also clears them, so call it only once.
        app.flow_control.resume()
        await app.start()
        try:
            self._started.set_result((loop, inbox))
            await asyncio.wrap_future(self._stopping)
        finally:
            await app.stop()

    async def _run_handler[M, T](self, role: str, handler: Callable[[M], T], message: M) -> T | None:
        # After a failure the state may be partially updated, so it must not be used or checkpointed.
        if self._failure.done() or self._stopping.done():
            return None
        try:
            return await asyncio.wrap_future(self._executors[role].submit(handler, message))
        except Exception as error:
            self._record_failure(error)
            return None
