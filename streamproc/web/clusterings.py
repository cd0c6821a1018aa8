"""Access to the latest and past clusterings on any worker, and the route GET /api/clustering."""

import asyncio
import logging
from concurrent.futures import Future
from datetime import datetime

import msgspec
from aiohttp import web

from streamproc.client.history import AdjacentClusterings, describe_missing_history, parse_time
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.monitoring.monitor import ClusteringHistory, Monitor
from streamproc.protocol import encode, resolve_key
from streamproc.web.backends import StreamBackend
from streamproc.web.limits import RequestLimiter, start_daemon_thread
from streamproc.web.messages import create_json_response, parse_parameters
from streamproc.web.status import is_kafka_unreachable

log = logging.getLogger(__name__)

MAX_HISTORY_READS = 8


class ClusteringParameters(msgspec.Struct):
    key: str | None = None
    at: str | None = None


class ClusteringReader:
    """Reads from the worker's own monitor while it publishes, and otherwise from `backend`."""

    def __init__(self, config: Config, monitor: Monitor, backend: StreamBackend) -> None:
        self._config = config
        self._monitor = monitor
        self._backend = backend
        self._refresh: Future[None] | None = None  # shared by all requests that arrive while it runs
        self._history_limiter = RequestLimiter("reads of past clusterings", MAX_HISTORY_READS)

    async def get_clustering(self, request: web.Request) -> web.Response:
        parameters = parse_parameters(request, ClusteringParameters)
        key = resolve_key(parameters.key, self._config.key_by)
        if parameters.at is None:
            return create_json_response(
                encode(self.require_history(await self.load_monitor(), key).clustering)
            )
        at = parse_time(parameters.at)
        current, following = await self.find_clusterings(key, at)
        if current is None:
            raise web.HTTPNotFound(text=describe_missing_history(at, following))
        return create_json_response(encode(current))

    def is_publishing(self) -> bool:
        """Return whether this worker is the leader and has published, so that it holds the coresets."""
        return self._monitor.get_state().is_publishing

    def poll_monitor(self) -> Monitor | None:
        """Return the monitor with the latest known clusterings, without waiting for the refresh that it starts."""
        if self.is_publishing():
            return self._monitor
        if not is_kafka_unreachable(self._monitor.get_state()):
            self._start_refresh()
        return self._backend.replica

    async def load_monitor(self) -> Monitor:
        """Return a monitor with the latest clusterings, or raise an error that gives status 503."""
        if self.is_publishing():
            return self._monitor
        self.require_kafka()
        await asyncio.wrap_future(self._start_refresh())
        if (replica := self._backend.replica) is None:
            raise _create_no_clustering_error()
        return replica

    async def find_clusterings(self, key: str | None, at: datetime) -> AdjacentClusterings:
        self.require_kafka()
        return await self._history_limiter.run_call(lambda: self._backend.find_clusterings(key, at))

    def require_kafka(self) -> None:
        """Fail at once during an outage, in which a request to Kafka would wait for its timeout."""
        if is_kafka_unreachable(self._monitor.get_state()):
            raise KafkaUnavailableError("Kafka does not answer this worker; try again when the broker is up")

    @staticmethod
    def require_history(monitor: Monitor, key: str | None) -> ClusteringHistory:
        if history := monitor.get_history(key):
            return history
        if key is None:
            raise _create_no_clustering_error()
        raise web.HTTPNotFound(text=f"the key {key[:100]!r} has no live points; keys are case-sensitive")

    def _start_refresh(self) -> Future[None]:
        if self._refresh is None or self._refresh.done():
            if self._refresh is not None and (error := self._refresh.exception()):
                log.debug("Cannot read the published clusterings: %s", error)
            self._refresh = start_daemon_thread(self._backend.refresh_replica)
        return self._refresh


def _create_no_clustering_error() -> web.HTTPServiceUnavailable:
    return web.HTTPServiceUnavailable(text="no clustering yet; try again in a few seconds")
