"""Window mode for timestamps that are not in log order, and for `key_by`: the live rows are kept in an index.

The index is temporary. Each owner of the shard builds it by reading the topic from the window's start.
"""

import shutil
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sketches.table.log import MIN_TIME
from sketches.table.stream_table import StreamTable
from streamproc.batches import EventBatch, RecordBatch, Reject, deduplicate_rejects, take_column
from streamproc.checkpoint import CheckpointHeader, StreamIdentity, WindowState
from streamproc.config import Config
from streamproc.interfaces import ShardBatch
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import SignedItems, derive_signed_items
from streamproc.pipeline.modes import index_replicas
from streamproc.pipeline.modes.indexed import (
    IndexedShard,
    create_point_validator,
    find_key_errors,
    get_index_options,
    get_window_ms,
)
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.protocol import Rejected

SEGMENTS_PER_WINDOW = 64  # the resolution of the window's start offsets


class _Segment(NamedTuple):
    """A run of batches: the offsets at which it starts, and the latest timestamp up to its end."""

    start_offsets: dict[int, int]
    latest_timestamp: int


class IndexedWindowShard(IndexedShard):
    """A `Shard` whose sketch covers the rows below `offsets` with a timestamp after the cutoff. It starts empty.

    Args:
        config: The stream's configuration.
        identity: The identity of the stream.
        number: The shard number.
        index_directory: The directory in which to keep the index, or None for a temporary directory.

    Raises:
        ConfigError: The directory is not writable.
    """

    def __init__(
        self, config: Config, identity: StreamIdentity, number: int, index_directory: Path | None
    ) -> None:
        super().__init__(config, identity, number)
        create_empty_sketch(config)  # reports invalid settings
        self._reader_window = WindowState({}, None)  # its `tails` are the offsets at which reading started
        self._segments: deque[_Segment] = deque()  # those that may hold live rows
        self._latest_timestamp = MIN_TIME
        with ExitStack() as resources:
            path = None
            if index_directory is not None:
                path = resources.enter_context(index_replicas.acquire_replica(index_directory))
                shutil.rmtree(path, ignore_errors=True)  # the index of a killed worker
                resources.callback(shutil.rmtree, path, ignore_errors=True)
            self._table = StreamTable(path=path, durable=False, **get_index_options(config))
            resources.callback(self._table.close)
            self._resources = resources.pop_all()

    def apply_batch(self, batch: ShardBatch) -> list[Rejected]:
        if batch.expiry is not None:
            self._reader_window = batch.expiry.window
        start_offsets, previous_timestamp = dict(self.offsets), self._latest_timestamp
        rejected = super().apply_batch(batch)
        if self._latest_timestamp > max(previous_timestamp, self._table.expiry.cutoff):
            segment_ms = get_window_ms(self._config) // SEGMENTS_PER_WINDOW + 1
            if self._segments and previous_timestamp // segment_ms == self._latest_timestamp // segment_ms:
                start_offsets = self._segments.pop().start_offsets
            self._segments.append(_Segment(start_offsets, self._latest_timestamp))
        return rejected

    def advance_cutoff(self, cutoff_ms: int) -> None:
        super().advance_cutoff(cutoff_ms)
        while self._segments and self._segments[0].latest_timestamp <= cutoff_ms:
            self._segments.popleft()

    def create_header(self) -> CheckpointHeader:
        tails = self._reader_window.tails | (
            self._segments[0].start_offsets if self._segments else self.offsets
        )
        incomplete_until = self._reader_window.short_until
        window = WindowState(
            tails if self.follows_clock else {},
            None,
            incomplete_until if time.time() < incomplete_until else 0.0,
            indexed=True,
        )
        return replace(super().create_header(), span=window)

    def close(self) -> None:
        self._resources.close()

    def _apply_records(self, records: RecordBatch) -> list[Reject]:
        parts, rejects = create_decoder(self._config, with_timestamps=True).decode_batch(records)
        for part in parts:
            rejects += part.build_rejects(self._apply_events(part.events))
        return deduplicate_rejects(rejects)

    def _apply_events(self, events: EventBatch) -> dict[int, str]:
        table = self._table
        items, row_errors = derive_signed_items(
            events, self._config.points, create_point_validator(table), inserts_only=True
        )
        if not len(items.rows):
            return row_errors
        if key_errors := find_key_errors(table, items.partition_keys, np.ones(len(items.rows), bool)):
            row_errors |= {int(items.rows[index]): reason for index, reason in key_errors.items()}
            valid = np.delete(np.arange(len(items.rows)), list(key_errors))
            items = SignedItems._make(take_column(column, valid) for column in items)
        assert items.timestamps is not None
        table.insert_rows(
            items.X,
            items.ids,
            items.timestamps,
            weights=items.weights,
            groups=items.groups,
            partition_keys=items.partition_keys,
        )
        self._latest_timestamp = int(items.timestamps.max(initial=self._latest_timestamp))
        return row_errors
