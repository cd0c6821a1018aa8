"""What the shards that keep their live points in an index share: the index's options, and expiry by cutoff."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sketches.dynamic.encoding import find_row_errors
from sketches.table.log import MIN_TIME
from sketches.table.stream_table import StreamTable
from sketches.table.table import SketchTable
from streamproc.batches import NO_TIMESTAMP, EventBatch, Reject
from streamproc.checkpoint import CheckpointHeader
from streamproc.config import Config
from streamproc.interfaces import Rows
from streamproc.pipeline.events.operations import RowValidator
from streamproc.pipeline.modes.base import BaseShard, convert_rows
from streamproc.snapshot import AnySketch


def get_window_ms(config: Config) -> int:
    """Return the length of the window in milliseconds, which is at least 1, or 0 without a window."""
    return max(1, round(1000 * config.window_seconds)) if config.window_seconds else 0


def get_index_options(config: Config) -> dict[str, Any]:
    """Return the keyword arguments for the `StreamTable` of a shard."""
    options = {"is_keyed": config.mode_traits.is_keyed, "window_ms": get_window_ms(config)}
    return config.get_sketch_options() | options


def create_point_validator(table: SketchTable) -> RowValidator:
    """Return a function that checks the points and weights of rows for `table`, but not their partition keys."""
    return lambda X, weights: find_row_errors(X, table.settings, weights=weights)


def find_key_errors(table: SketchTable, keys: pa.Array | None, is_checked: np.ndarray) -> dict[int, str]:
    """Return why `table` cannot take the partition key of each row in the mask `is_checked`, by row index."""
    if keys is None or not len(rows := np.flatnonzero(is_checked)):
        return {}
    sketch: Any = table.sketch
    errors = sketch.find_key_errors(keys if len(rows) == len(keys) else keys.take(rows))
    return {int(rows[index]): reason for index, reason in errors.items()}


class IndexedShard(BaseShard):
    """A `BaseShard` whose sketch is that of the index `_table`, which a subclass opens."""

    _table: StreamTable

    @property
    def sketch(self) -> AnySketch:
        sketch: AnySketch = self._table.sketch
        return sketch

    def advance_cutoff(self, cutoff_ms: int) -> None:
        if self._config.window_seconds and cutoff_ms > self._table.expiry.cutoff:
            self._table.expire_records(cutoff_ms, self._compute_horizon(cutoff_ms))

    def create_header(self) -> CheckpointHeader:
        cutoff_ms = self._table.expiry.cutoff
        return replace(super().create_header(), cutoff=None if cutoff_ms == MIN_TIME else cutoff_ms / 1000)

    def _compute_horizon(self, cutoff_ms: int) -> int:
        """Return the time up to which expired records can also be removed from the index."""
        return cutoff_ms

    @abstractmethod
    def _apply_events(self, events: EventBatch) -> dict[int, str]:
        """Apply `events`, and return the reason for each invalid one by its index."""

    def _apply_rows(self, table: Rows) -> list[Reject]:
        events = convert_rows(table, self._config)
        if not self.follows_clock and events.timestamps is not None:
            timestamps = events.timestamps[events.timestamps != NO_TIMESTAMP]
            if len(timestamps):
                self.advance_cutoff(int(timestamps.max()) - get_window_ms(self._config))
        return [Reject(*error) for error in sorted(self._apply_events(events).items())]
