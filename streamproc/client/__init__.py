"""Writing events to a stream and reading its clusterings. Imports neither numba nor Faust."""

import math
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import msgspec

from streamproc.client import history, queries
from streamproc.client.connection import ConnectionPool
from streamproc.config import Config, load_config
from streamproc.errors import InvalidQueryError, UserError
from streamproc.protocol import (
    SITE_FIELDS,
    Answer,
    ClusterChoice,
    Clustering,
    Objective,
    QueryOptions,
    make_query_options,
    resolve_key,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from streamproc.batches import EventBatch
    from streamproc.client.validation import EventBuilder
    from streamproc.client.writer import EventWriter

__all__ = ["Answer", "Client", "Clustering", "UserError"]

CONNECT_TIMEOUT_SECONDS = 4

# Aliases are evaluated lazily, so signatures can be inspected although NumPy and Arrow are not loaded.
type Labels = Iterable[int | str | None] | int | str | None  # ids, groups or keys, one per point
type Numbers = ArrayLike | None
type Timestamps = ArrayLike | Iterable[datetime] | datetime | None  # or ISO 8601 text, or Unix times
type EventBatches = Iterable[EventBatch]


class Client:
    """Writes to one stream and reads its results.

    Points are an (n, dim) array, or a pandas, polars or Arrow frame whose columns are matched by name. `ids`,
    `weights`, `groups`, `keys` and `timestamps` have one value per point, and default to the frame's columns with
    the configured names. One group, key or timestamp applies to every point.
    A write validates every row before it sends any, and returns the row count once Kafka has acknowledged them all.
    Invalid input and Kafka failures raise `UserError`.

    Connections stay open until `close`, or the end of a `with` block. Threads can share a client.

    Args:
        config: A `Config`, or the path of a configuration file. The default is streamproc.toml.
    """

    def __init__(self, config: Config | str | os.PathLike[str] | None = None) -> None:
        if not isinstance(config, Config):
            config = load_config(None if config is None else os.fspath(config))
        self.config = config
        self._pool = ConnectionPool(self.config, CONNECT_TIMEOUT_SECONDS)
        self._has_topics = False
        weakref.finalize(self, self._pool.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections."""
        self._pool.close()

    def insert(
        self,
        X: Any,
        ids: Labels = None,
        *,
        weights: Numbers = None,
        groups: Labels = None,
        keys: Labels = None,
        timestamps: Timestamps = None,
    ) -> int:
        """Add points. In table mode, each replaces the point that its id had."""
        return self.write_events([self._builder.build_insertions(X, ids, weights, groups, keys, timestamps)])

    def upsert(
        self,
        X: Any,
        ids: Labels = None,
        *,
        weights: Numbers = None,
        groups: Labels = None,
        keys: Labels = None,
        timestamps: Timestamps = None,
    ) -> int:
        """Set each id's point, whether or not it has one. Table mode only."""
        if "upsert" not in self.config.mode_traits.allowed_operations:
            raise UserError('only mode = "table" stores the point of an id; use insert, or update with old=')
        return self.insert(X, ids, weights=weights, groups=groups, keys=keys, timestamps=timestamps)

    def delete(
        self,
        X: Any = None,
        ids: Labels = None,
        *,
        weights: Numbers = None,
        groups: Labels = None,
        keys: Labels = None,
        timestamps: Timestamps = None,
    ) -> int:
        """Remove points, given as they were inserted. In table mode the ids are enough."""
        self._require_removable(X, "X")
        return self.write_events([self._builder.build_deletions(X, ids, weights, groups, keys, timestamps)])

    def update(
        self,
        X: Any,
        ids: Labels = None,
        *,
        old: Any = None,
        weights: Numbers = None,
        groups: Labels = None,
        keys: Labels = None,
        timestamps: Timestamps = None,
        old_weights: Numbers = None,
        old_groups: Labels = None,
        old_keys: Labels = None,
    ) -> int:
        """Replace each row of `old` by that of `X` atomically. Table mode needs no `old`.

        `old_weights`, `old_groups` and `old_keys` default to the columns of `old`, or else to the new values.
        """
        self._require_removable(old, "old=")
        events = self._builder.build_insertions(X, ids, weights, groups, keys, timestamps)
        if not self.config.mode_traits.requires_ids:
            events = self._builder.build_updates(events, old, old_weights, old_groups, old_keys)
        return self.write_events([events])

    def query(
        self,
        k: ClusterChoice | None = None,
        objective: Objective | None = None,
        timeout: float = 120,
        *,
        key: str | int | None = None,
        columns: Sequence[str | int] | None = None,
        group: str | int | None = None,
        centers: Numbers = None,
        curve: tuple[int, int] | None = None,
        isolated: int | None = None,
        typical: int | None = None,
        **more: Any,
    ) -> Answer:
        """Return a clustering that covers every event written before this call.

        Args:
            k: The number of clusters, or "auto". It and `objective` default to the configured values.
            objective: "k-median", "k-means" or "k-center".
            timeout: The seconds to wait for the answer.
            key: The key whose points to cluster. A stream with `key_by` requires it.
            columns: The coordinates to cluster on, by name or by index from 0.
            group: Cluster only the points of this group.
            centers: A (k, dim) array or a frame of centres to evaluate, instead of searching for centres.
            curve: The smallest and largest k for which to report the cost.
            isolated: The number of most isolated points to report.
            typical: The number of points nearest to each centre to report.
            **more: The constraints: outliers, min_size, max_size, fair, opening_cost, fixed and candidates.

        Raises:
            InvalidQueryError: An option is invalid, or the worker refused the query.
            UserError: No answer arrived within `timeout`, or Kafka failed.
        """
        options = {"k": k, "objective": objective, "columns": columns, "group": group, "centers": centers}
        options |= {"key": key, "curve": curve, "isolated": isolated, "typical": typical, **more}
        for name in ("centers", *SITE_FIELDS):
            if options.get(name) is not None:
                options[name] = self._order_coordinates(options[name], name, columns)
        return self.send_query(
            make_query_options(**msgspec.to_builtins(options, enc_hook=_convert_array)), timeout
        )

    def send_query(self, options: QueryOptions, timeout: float) -> Answer:
        """The same as `query`, for `options` whose coordinates are in the order of `config.points.columns`."""
        if not 0 < timeout <= math.inf:
            raise InvalidQueryError(f"timeout is {timeout}; give a number of seconds above zero")
        return queries.send_query(self._pool, options, timeout)

    def latest(self, key: str | int | None = None, *, at: datetime | str | None = None) -> Clustering | None:
        """Return the latest scheduled clustering, or None if there is none. No worker is involved.

        A stream with `key_by` requires `key`, and the result is None if that key has no live points.
        With `at`, a datetime or ISO 8601 text that is in UTC unless it has a zone, the result is the latest
        clustering up to that time, or None if Kafka retains none.
        """
        key = resolve_key(key, self.config.key_by)
        if at is None:
            return queries.read_latest_clustering(self._pool, key)
        return history.read_adjacent_clusterings(self._pool, key, history.parse_time(at)).current

    def latest_by_key(self) -> dict[str, Clustering]:
        """Return the latest scheduled clustering of every live key of a stream with `key_by`, sorted by key."""
        if self.config.key_by is None:
            raise InvalidQueryError(
                "this stream has no keys; use latest(), or set key_by in its configuration"
            )
        return queries.read_latest_clusterings(self._pool)

    def subscribe(self, from_start: bool = False, *, key: str | int | None = None) -> Generator[Clustering]:
        """Yield the latest clustering, or with `from_start` all retained ones, and then each new one.

        A stream with `key_by` starts with the latest clustering of every live key, or only that of `key`.
        """
        key = None if key is None else resolve_key(key, self.config.key_by)
        return queries.follow_clusterings(self._pool, from_start, key)

    def create_missing_topics(self) -> None:
        """Create the topics as a worker would. With a broker's default settings, events would expire."""
        if self._has_topics:
            return
        if self._pool.describe_topic(self.config.topics.events) is None:
            from streamproc.kafka.connection import translate_kafka_errors
            from streamproc.kafka.topics import prepare_topics

            with translate_kafka_errors(self.config):
                prepare_topics(self.config)
        self._has_topics = True

    def write_events(
        self, batches: EventBatches, on_progress: Callable[[int], object] = lambda _: None
    ) -> int:
        """Send `batches` that are already validated. `on_progress` receives counts of acknowledged rows."""
        writer = self._writer
        self.create_missing_topics()
        return writer.write_events(batches, on_progress)

    # These are imported on first use, so that a client that only reads does not load Arrow.

    @cached_property
    def _builder(self) -> EventBuilder:
        from streamproc.client.validation import EventBuilder

        return EventBuilder(self.config)

    @cached_property
    def _writer(self) -> EventWriter:
        from streamproc.client.writer import create_event_writer

        return create_event_writer(self._pool)

    def _require_removable(self, points: object, argument: str) -> None:
        traits = self.config.mode_traits
        if "delete" not in traits.allowed_operations:
            raise UserError(
                'in window mode points are removed only by expiry; to delete them, use mode = "events"'
            )
        if points is None and not traits.requires_ids:
            raise UserError(f'give the points to remove as {argument}; only mode = "table" finds them by id')

    def _order_coordinates(self, points: Any, argument: str, columns: Sequence[str | int] | None) -> Any:
        """Select the columns of a frame in the stream's order. An array is returned unchanged."""
        if not hasattr(points, "columns"):
            if hasattr(points, "__len__") and len(points):
                self.config.points.require_positional_order(argument)
            return points
        from sketches.validation import select_columns

        names: Sequence[str] | None = self.config.points.columns
        if names and columns:
            names = [names[column] if isinstance(column, int) else column for column in columns]
        return select_columns(points, names)


def _convert_array(value: object) -> object:
    import numpy as np

    if not hasattr(value, "__array__"):
        raise InvalidQueryError(
            f"a query takes numbers, text, lists and arrays, not a {type(value).__name__}"
        )
    return np.asarray(value).tolist()
