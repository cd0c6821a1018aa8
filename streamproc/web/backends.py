"""The sources of the clusterings and answers that the HTTP server does not hold itself."""

import logging
import math
import threading
import time
from collections import deque
from datetime import datetime
from typing import Protocol

from streamproc.client import CONNECT_TIMEOUT_SECONDS, queries
from streamproc.client.connection import ConnectionPool
from streamproc.client.history import AdjacentClusterings, read_adjacent_clusterings, split_clusterings
from streamproc.config import Config
from streamproc.errors import InvalidQueryError, UserError
from streamproc.monitoring.monitor import MAX_COST_SAMPLES, Monitor
from streamproc.protocol import MAX_QUERY_SECONDS, SOLVER_TIMEOUT_SECONDS, Answer, Clustering, Query

# After a longer pause the replica is rebuilt, since the missed records may be many or compacted.
MAX_REPLICA_IDLE_SECONDS = 240


class StreamBackend(Protocol):
    """Every method blocks, is thread-safe, and raises `UserError` if the stream cannot be reached."""

    replica: Monitor | None  # the published clusterings as of the last refresh, for a non-leader

    def refresh_replica(self) -> None:
        """Add the newly published clusterings to `replica`. Calls must not overlap."""

    def find_clusterings(self, key: str | None, at: datetime) -> AdjacentClusterings:
        """Return the retained clusterings of `key` on both sides of the time `at`."""

    def run_query(self, query: Query, cancelled: threading.Event) -> Answer:
        """Return the answer. Raise `InvalidQueryError` if `query` is refused or `cancelled` is set."""

    def cancel_query(self, request_id: str) -> None:
        """Cancel a query that was submitted to another process, if there is one."""


class TopicBackend:
    """The `StreamBackend` of a worker. It is a client of the stream's topics, so it works on any worker."""

    def __init__(self, config: Config) -> None:
        # The pool raises its failures. kafka-python would also log several lines a second during an outage.
        logging.getLogger("kafka").setLevel(logging.CRITICAL)
        self._pool = ConnectionPool(config, CONNECT_TIMEOUT_SECONDS)
        self.replica: Monitor | None = None
        self._next_offset: int | None = None
        self._refreshed_at = -math.inf

    def close(self) -> None:
        self._pool.close()

    def refresh_replica(self) -> None:
        replica = self.replica
        if replica is None or time.monotonic() - self._refreshed_at > MAX_REPLICA_IDLE_SECONDS:
            replica, self.replica, self._next_offset = Monitor(), None, None
        clusterings, self._next_offset = queries.read_new_clusterings(self._pool, self._next_offset)
        if self._pool.config.key_by is None:
            for clustering in clusterings:
                replica.record_clustering(clustering)
        else:
            replica.record_keyed_clusterings(clusterings)
        self.replica, self._refreshed_at = replica, time.monotonic()

    def find_clusterings(self, key: str | None, at: datetime) -> AdjacentClusterings:
        return read_adjacent_clusterings(self._pool, key, at)

    def run_query(self, query: Query, cancelled: threading.Event) -> Answer:
        return queries.submit_query(self._pool, query, _get_timeout(query), cancelled)

    def cancel_query(self, request_id: str) -> None:
        queries.cancel_query(self._pool, request_id)


class MemoryBackend:
    """The `StreamBackend` of a process without Kafka. `record_clustering` must receive each clustering."""

    replica: Monitor | None = None

    def __init__(self, config: Config, monitor: Monitor) -> None:
        self._config = config
        self._monitor = monitor
        self.clusterings: deque[Clustering] = deque(maxlen=MAX_COST_SAMPLES)

    def record_clustering(self, clustering: Clustering) -> None:
        self.clusterings.append(clustering)

    def refresh_replica(self) -> None:
        """No other process publishes."""

    def find_clusterings(self, key: str | None, at: datetime) -> AdjacentClusterings:
        return split_clusterings((each for each in self.clusterings.copy() if each.key == key), at)

    def run_query(self, query: Query, cancelled: threading.Event) -> Answer:
        return solve_published_coreset(self._config, self._monitor, query, cancelled)

    def cancel_query(self, request_id: str) -> None:
        """No other process accepts queries."""


def solve_published_coreset(
    config: Config, monitor: Monitor, query: Query, cancelled: threading.Event
) -> Answer:
    """Answer `query` on this thread, from the coreset of the latest clustering in `monitor`.

    Raises:
        InvalidQueryError: The query has no answer, or `cancelled` was set.
        UserError: There is no such clustering yet.
    """
    # These load numba, which must not delay the probes.
    from sketches.clustering.deadline import time_limit
    from streamproc.results import QUERY_ERRORS, execute_query

    key = None if query.key is None else str(query.key)
    history, coreset = monitor.get_history(key), monitor.load_coreset(key)
    if history is None or coreset is None:
        raise UserError("there is no clustering to query yet; try again in a few seconds")
    try:
        with time_limit(_get_timeout(query), cancelled):
            record = execute_query(
                query.options, history.clustering, coreset, config.points.seed, config.clustering
            )
    except QUERY_ERRORS as error:
        raise InvalidQueryError(str(error)) from None
    return Answer.from_clustering(record, query.request_id)


def _get_timeout(query: Query) -> float:
    return min(query.timeout or SOLVER_TIMEOUT_SECONDS, MAX_QUERY_SECONDS)
