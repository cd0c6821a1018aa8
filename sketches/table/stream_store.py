"""The storage engine of a `StreamTable`: a `RecordStore` whose records can have a partition key and a timestamp.

These take one word each, in that order, after the payload.

The timestamps of an id's records never decrease along the log. Expiry therefore writes no deletions: the stored
horizon alone says which records are dead.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sketches.errors import InvalidInputError
from sketches.table.hash_index import ABSENT, DELETED, IndexedRecords
from sketches.table.log import MIN_TIME, ExpiryState
from sketches.table.partition_keys import KeyDictionary
from sketches.table.store import KEY_WORDS, KeptValues, RecordStore
from sketches.table.timestamps import APPLIED, DEAD, MARKER, NO_POINT, Threshold, TimestampIndex


class RecordBlock(NamedTuple):
    """(n, width) records for another index with the same secret, and their n partition keys if they have any."""

    records: np.ndarray
    partition_keys: pa.DictionaryArray | None


def _get_time_words(records: np.ndarray) -> np.ndarray:
    return records[:, -1].view(np.int64)


class StreamStore(RecordStore):
    """See `RecordStore`. With `is_keyed`, `sketch` is a `KeyedSketch`. With a `window_ms` above 0, records expire."""

    def __init__(self, file: Path, sketch: Any, *, durable: bool, is_keyed: bool, window_ms: int) -> None:
        self._is_keyed, self._window_ms = is_keyed, window_ms
        self._key_column = KEY_WORDS + sketch.settings.payload_words
        extra_words = ("partition_key",) * is_keyed + ("timestamp",) * bool(window_ms)
        super().__init__(file, sketch, durable=durable, extra_words=extra_words)

    def _rebuild_index(self) -> None:
        self._timestamps = TimestampIndex()
        self._dictionary = KeyDictionary(self.log) if self._is_keyed else None
        super()._rebuild_index()

    def recover_index(self) -> None:
        if self._is_keyed or self._window_ms:
            raise InvalidInputError("a change to this table was interrupted: close it and open it again")
        super().recover_index()

    def _index_records(
        self, records: np.ndarray, first: int, requires_previous: np.ndarray | None = None
    ) -> IndexedRecords:
        if not self._window_ms:
            return super()._index_records(records, first, requires_previous)
        words = _get_time_words(records)
        records[:, 1] |= words >> 1 <= self.log.expiry.horizon
        indexed = super()._index_records(records, first, requires_previous)
        live_words = np.where(records[:, 1] & DELETED, DEAD, words)
        self._timestamps.track_records(live_words, first, indexed.previous_positions, self.log.start)
        return indexed

    def _track_erasures(self, records: np.ndarray, first: int, previous_positions: np.ndarray) -> None:
        super()._track_erasures(records, first, previous_positions)
        if self._window_ms:
            deleted_positions = previous_positions[_get_time_words(records) & MARKER == MARKER]
            self._erasures.track_removals(
                deleted_positions[deleted_positions != ABSENT], first + len(records)
            )

    def _update_sketch(self, inserted: np.ndarray, deleted: np.ndarray) -> None:
        if self._dictionary:
            self._dictionary.count_records(inserted[:, self._key_column], 1)
            self._dictionary.count_records(deleted[:, self._key_column], -1)
        super()._update_sketch(self._select_points(inserted), self._select_points(deleted))

    def _select_points(self, records: np.ndarray) -> np.ndarray:
        """Return the live `records` that the sketch holds: those after the cutoff that are not markers."""
        if not self._window_ms:
            return records
        words = _get_time_words(records)
        is_point = (words >> 1 > self.log.expiry.cutoff) & (words & MARKER == 0)
        return records if is_point.all() else records.compress(is_point, axis=0)

    def _get_sketch_arguments(self, inserted: np.ndarray, deleted: np.ndarray) -> tuple[Any, ...]:
        arguments = super()._get_sketch_arguments(inserted, deleted)
        if not self._dictionary:
            return arguments
        codes = np.concatenate([inserted[:, self._key_column], deleted[:, self._key_column]])
        return *arguments, self._dictionary.decode_keys(codes)

    def _read_stored_points(self, positions: np.ndarray) -> np.ndarray:
        records = self.log.read_records(positions)
        points = self._get_coordinates(records).astype(np.float64)
        if self._window_ms:
            points[_get_time_words(records) & MARKER == MARKER] = np.nan
        return points

    def encode_extra_words(
        self, row_count: int, partition_keys: pa.Array | None, timestamps: np.ndarray | None
    ) -> np.ndarray:
        """Return the words that follow the payloads of `row_count` records."""
        words = np.zeros((row_count, self.log.width - self._key_column), np.uint64)
        if self._dictionary and partition_keys is not None:
            words[:, 0] = self._dictionary.encode_keys(partition_keys)
        if self._window_ms and timestamps is not None:
            _get_time_words(words)[:] = 2 * timestamps
        return words

    def apply_records(self, records: np.ndarray, kept: KeptValues | None) -> None:
        """As in `RecordStore`, but by timestamp. A record that lacks a previous point has no effect."""
        if not self._window_ms:
            return super().apply_records(records, kept)
        ordered, expiry = records.copy(), self.log.expiry
        is_deletion = records[:, 1] & DELETED
        ordered[:, 1] ^= is_deletion
        ordered[:, -1] |= is_deletion
        if self._is_keyed:
            ordered[is_deletion != 0, self._key_column] = 0
        words = _get_time_words(ordered).copy()
        requires_previous = np.zeros(len(records), bool) if kept is None else kept.coordinates.any(axis=1)
        outcomes = self._timestamps.order_records(
            ordered,
            words,
            self._hash_index.find_positions(ordered),
            requires_previous & (is_deletion == 0),
            expiry.horizon,
            self._window_ms,
        )
        records[:, 1] |= (outcomes == NO_POINT) & (words >> 1 > expiry.cutoff)
        if kept is not None:
            kept = KeptValues._make(mask & (is_deletion == 0)[:, None] for mask in kept)
        if not (is_applied := outcomes == APPLIED).all():
            ordered, kept = ordered[is_applied], kept and kept.select_rows(is_applied)
        if len(ordered):
            self.append_records(ordered, kept)

    def insert_rows(self, tags: np.ndarray, words: np.ndarray) -> None:
        """Append one record for each row of `words` that has not expired. None of them replaces another."""
        is_live = _get_time_words(words) >> 1 > self.log.expiry.cutoff
        tags, words = tags[is_live], words[is_live]
        for chunk in self._split_chunks(len(tags)):
            # No position is used twice, so it makes a unique check word.
            checks = np.arange(self.log.end, self.log.end + len(tags[chunk]), dtype=np.uint64) << np.uint64(2)
            self.append_records(np.column_stack([tags[chunk], checks, words[chunk]]), None)

    def expire_records(self, cutoff: int, horizon: int) -> None:
        """Advance `log.expiry` to at least `cutoff` and `horizon`."""
        log, old = self.log, self.log.expiry
        cutoff = max(cutoff, old.cutoff)
        horizon = max(min(horizon, cutoff), old.horizon)
        advance_threshold = self._timestamps.advance_threshold
        for positions in advance_threshold(Threshold.HORIZON, MIN_TIME, horizon, log.chunk_size):
            records = log.read_sorted_records(positions)
            self._update_sketch(records[:0], records)
            records[:, 1] |= DELETED
            self._hash_index.insert_records(records, log.end)
            self._timestamps.remove_positions(positions)
            self._erasures.track_removals(positions, log.end)
        if cutoff > horizon:
            for positions in advance_threshold(Threshold.CUTOFF, old.cutoff, cutoff, log.chunk_size):
                points = self._select_points(log.read_sorted_records(positions))
                super()._update_sketch(points[:0], points)
        log.expiry = ExpiryState(cutoff, horizon)
        self._compact_log()

    def clear(self) -> None:
        super().clear()
        self._timestamps = TimestampIndex()
        if self._dictionary:
            self._dictionary.reset_counts()

    def commit(self, note: bytes) -> None:
        if self._dictionary:
            self._dictionary.delete_unused_keys()
        super().commit(note)

    def discard_unsaved_changes(self) -> None:
        self._dictionary = None  # its record counts describe the unsaved state
        super().discard_unsaved_changes()

    def reset_index(self, secret: bytes, expiry: ExpiryState) -> None:
        """Remove every record, and adopt the `secret` and `expiry` of another index."""
        self.clear()
        self.log.save_secret(secret)
        self.log.expiry = expiry

    def export_blocks(self, since: int | None, block_size: int) -> Iterator[RecordBlock]:
        """Yield the live records in log order, in blocks of at most `block_size`.

        With a position `since`, yield those from that position on, together with the deletions among them.
        """
        for first, records in self.log.scan_chunks(since):
            positions = np.arange(first, first + len(records))
            is_selected = self._hash_index.find_positions(records) == positions
            if since is not None:
                is_deletion = (records[:, 1] & DELETED != 0) & (records[:, 0] != 0)
                records[is_deletion, KEY_WORDS:] = 0
                is_selected = (is_selected | is_deletion) & (positions >= since)
            records = records.compress(is_selected, axis=0)
            for start in range(0, len(records), block_size):
                block = records[start : start + block_size]
                keys = self._dictionary and self._dictionary.decode_keys(block[:, self._key_column])
                yield RecordBlock(block, keys)

    def load_block(self, block: RecordBlock) -> None:
        """Append the records of `block`, which replace the stored ones whatever their timestamps."""
        records = block.records.copy()
        if self._dictionary:
            assert block.partition_keys is not None
            records[:, self._key_column] = self._dictionary.encode_keys(
                block.partition_keys.dictionary_decode()
            )
        for chunk in self._split_chunks(len(records)):
            self.append_records(records[chunk], None)
