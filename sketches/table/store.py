"""The storage engine of a `SketchTable`: the record log, its hash index, and the sketch of its live records.

The sketch is updated atomically, one chunk of records at a time, and that update is the chunk's commit point.
After an exception, `recover_index` adjusts the log to the sketch and rebuilds the hash index from the log.
"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sketches.dynamic.encoding import decode_coordinates, decode_groups, decode_weights, find_row_errors
from sketches.ids import decode_ids
from sketches.jit import lean_kernel
from sketches.sketch import Sketch
from sketches.table.erasure import ErasureQueue
from sketches.table.hash_index import ABSENT, DELETED, HashIndex, IndexedRecords
from sketches.table.log import LogExtent, RecordLog
from sketches.table.record_cache import RecordCache

KEY_WORDS = 2  # the words of a record before its payload


class TableBatch(NamedTuple):
    """n live rows of a table."""

    ids: np.ndarray | None  # (n,), as described in `sketches.ids`
    points: np.ndarray  # (n, dim) float64
    weights: np.ndarray | None  # (n,), if the table is weighted
    groups: np.ndarray | None  # (n,), if the table is grouped


class KeptValues(NamedTuple):
    """Masks of the values that records copy from the previous record of their key.

    Only a record that keeps a coordinate may keep one of the other words.
    """

    coordinates: np.ndarray  # (n, stored_dim)
    other_words: np.ndarray  # (n, the number of words after the coordinates)

    def select_rows(self, rows: slice | np.ndarray) -> KeptValues:
        """Return the masks of `rows`."""
        return KeptValues(self.coordinates[rows], self.other_words[rows])


@lean_kernel
def _copy_kept_values(
    values: np.ndarray, old_values: np.ndarray, keep: np.ndarray, rows: np.ndarray, sources: np.ndarray
) -> None:
    """Copy to each of `rows` from the row `source` of `values`, or from row `~source` of `old_values`."""
    for index in range(len(rows)):
        row, source = rows[index], sources[index]
        for column in range(keep.shape[1]):
            if keep[row, column]:
                values[row, column] = values[source, column] if source >= 0 else old_values[~source, column]


class RecordStore:
    """The latest record of each key. The caller validates the input and serializes the calls.

    The constructor opens the log in `file` and adds its live records to the empty `sketch`. `RecordLog` describes
    `durable`, `extra_words` and the exceptions. A subclass may pass a `sampler` to receive the records instead.
    """

    def __init__(
        self,
        file: Path,
        sketch: Sketch,
        *,
        durable: bool,
        extra_words: tuple[str, ...] = (),
        sampler: Sketch | None = None,
    ) -> None:
        self.sketch, self.sampler = sketch, sketch if sampler is None else sampler
        self._erasures = ErasureQueue()
        # A sketch revision, and the extent that the log must have as soon as the sketch is past that revision.
        self._pending_extent: tuple[int, LogExtent] | None = None
        self._payload_columns = slice(KEY_WORDS, KEY_WORDS + sketch.settings.payload_words)
        width = self._payload_columns.stop + len(extra_words)
        self.log = RecordLog(file, asdict(sketch.settings), width, durable=durable, extra_words=extra_words)
        try:
            self._rebuild_index()
            for first, records in self.log.scan_chunks():
                self._update_sketch(self._select_live_records(records, first), records[:0])
            self.commit(self.log.note)  # erases the ids that a killed process had deleted
        except BaseException:
            self.log.close()
            raise

    def _rebuild_index(self) -> None:
        self._reset_memory()
        self._erasures.reset_history()
        for first, records in self.log.scan_chunks():
            previous_positions, entries = self._index_records(records, first)
            self._track_erasures(records, first, previous_positions)
            self._cache.write_words(entries, records[:, KEY_WORDS:])
        if self.log.columns:
            self.sketch.columns = tuple(self.log.columns)

    def _index_records(
        self, records: np.ndarray, first: int, requires_previous: np.ndarray | None = None
    ) -> IndexedRecords:
        return self._hash_index.insert_records(records, first, requires_previous)

    def _track_erasures(self, records: np.ndarray, first: int, previous_positions: np.ndarray) -> None:
        self._erasures.track_records(records, first, previous_positions, self.log.start)

    def _read_old_records(
        self, records: np.ndarray, entries: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Overwrite `records` with the stored ones of their keys, which have these `entries` and `positions`."""
        is_uncached = entries >= self._cache.capacity
        if not is_uncached.all():
            records[:, KEY_WORDS:] = self._cache.read_words(entries)
        if is_uncached.any():
            records[is_uncached] = self.log.read_records(positions[is_uncached])
        return records

    def recover_index(self) -> None:
        """Restore consistency after an exception in a method that writes. This scans the entire log."""
        self._resolve_pending_extent()
        self.log.delete_unused_blocks()
        self._rebuild_index()

    def _resolve_pending_extent(self) -> None:
        if self._pending_extent and self._pending_extent[0] != self.sampler.revision:
            self.log.extent = self._pending_extent[1]
        self._pending_extent = None

    def _split_chunks(self, row_count: int) -> Iterator[slice]:
        chunk_size = self.log.chunk_size
        return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))

    def _get_coordinates(self, records: np.ndarray) -> np.ndarray:
        return decode_coordinates(records[:, KEY_WORDS:], self.sketch.settings)

    def _select_live_records(self, records: np.ndarray, first: int) -> np.ndarray:
        return records[self._hash_index.find_positions(records) == np.arange(first, first + len(records))]

    def _update_sketch(self, inserted: np.ndarray, deleted: np.ndarray) -> None:
        if len(inserted) or len(deleted):
            self.sampler.update_encoded(*self._get_sketch_arguments(inserted, deleted))

    def _get_sketch_arguments(self, inserted: np.ndarray, deleted: np.ndarray) -> tuple[Any, ...]:
        words = np.concatenate([inserted[:, self._payload_columns], deleted[:, self._payload_columns]])
        tags = np.concatenate([inserted[:, 0], deleted[:, 0]])
        return words, tags, np.repeat([1, -1], [len(inserted), len(deleted)])

    def _read_stored_points(self, positions: np.ndarray) -> np.ndarray:
        return self._get_coordinates(self.log.read_records(positions))

    def read_points(self, keys: np.ndarray) -> np.ndarray:
        """Return the (n, stored_dim) float64 points of (n, 2) `keys`, with NaN for a key that has no point."""
        points = np.full((len(keys), self.sketch.settings.stored_dim), np.nan)
        for chunk in self._split_chunks(len(keys)):
            positions = self._hash_index.find_positions(keys[chunk])
            is_present = positions != ABSENT
            points[chunk][is_present] = self._read_stored_points(positions[is_present])
        return points

    def _decode_ids(self, records: np.ndarray) -> np.ndarray | None:
        payloads, is_integer = records[:, self._payload_columns], records[:, 1] == 0
        return decode_ids(records[:, 0], payloads, self.sketch.settings, is_integer)

    def _select_points(self, records: np.ndarray) -> np.ndarray:
        """Return the live `records` that the sketch holds."""
        return records

    def scan_batches(self) -> Iterator[TableBatch]:
        """Yield the live rows in log order. The store must not change during the iteration."""
        settings = self.sketch.settings
        for first, chunk in self.log.scan_chunks():
            if len(records := self._select_points(self._select_live_records(chunk, first))):
                payloads = records[:, self._payload_columns]
                yield TableBatch(
                    self._decode_ids(records),
                    self._get_coordinates(records).astype(np.float64),
                    decode_weights(payloads, settings).copy() if settings.weighted else None,
                    decode_groups(payloads, settings),
                )

    def is_invalid_update(self, record: np.ndarray, keep: np.ndarray) -> bool:
        """Return whether a (1, width) `record` is an invalid point once it has the old coordinates in `keep`."""
        position = self._hash_index.find_positions(record)
        old_point = self._get_coordinates(self.log.read_records(position[position != ABSENT]))
        point = np.where(keep, old_point, self._get_coordinates(record))
        return bool(find_row_errors(point, self.sketch.settings))

    def delete_keys(self, keys: np.ndarray) -> None:
        """Append a deletion for each of the (n, 2) `keys` that has a point."""
        keys = keys[self._hash_index.find_positions(keys) != ABSENT]
        keys[:, 1] |= DELETED
        for chunk in self._split_chunks(len(keys)):
            self.append_records(np.pad(keys[chunk], ((0, 0), (0, self.log.width - KEY_WORDS))), None)

    def apply_records(self, records: np.ndarray, kept: KeptValues | None) -> None:
        """Apply one chunk of a caller's changes, with the arguments of `append_records`."""
        self.append_records(records, kept)

    def append_records(self, records: np.ndarray, kept: KeptValues | None) -> None:
        """Apply one chunk of records to the hash index, the log and the sketch.

        Args:
            records: (n, width) records, which are modified in place.
            kept: The values to copy from each key's previous record. A record that needs such values but has no
                previous record is turned into a deletion.
        """
        first = self.log.end
        requires_previous = None if kept is None else np.asarray(kept.coordinates.any(axis=1))
        previous_positions, entries = self._index_records(records, first, requires_previous)
        self._track_erasures(records, first, previous_positions)
        is_live = (records[:, 1] & DELETED) == 0
        replaces_stored = (previous_positions != ABSENT) & (previous_positions < first)
        old_records = self._read_old_records(
            records.compress(replaces_stored, axis=0),
            entries[replaces_stored],
            previous_positions[replaces_stored],
        )
        if kept is not None:
            rows = np.flatnonzero(requires_previous & is_live)
            sources = np.where(replaces_stored, -replaces_stored.cumsum(), previous_positions - first)[rows]
            bits = f"u{self.sketch.settings.stored_dtype.itemsize}"  # numba has no float16
            points, old_points = (self._get_coordinates(each).view(bits) for each in (records, old_records))
            _copy_kept_values(points, old_points, kept.coordinates, rows, sources)
            if kept.other_words.any():
                columns = slice(KEY_WORDS + self.sketch.settings.point_words, None)
                _copy_kept_values(
                    records[:, columns], old_records[:, columns], kept.other_words, rows, sources
                )
        is_live[previous_positions[previous_positions >= first] - first] = (
            False  # superseded within the chunk
        )

        self._cache.write_words(entries, records[:, KEY_WORDS:])
        extent = self.log.write_records(records)
        self._pending_extent = self.sampler.revision, extent
        self._update_sketch(records if is_live.all() else records.compress(is_live, axis=0), old_records)
        self.log.extent, self._pending_extent = extent, None
        self._compact_log()

    def _compact_log(self) -> None:
        """While most of the log is dead, move the live records of its oldest chunk to its end.

        A deletion in that chunk has no older record left, so it is dropped. The limit of four chunks per call
        bounds the pause.
        """
        log = self.log
        for _ in range(4):
            if log.end - log.start <= 2 * (self._hash_index.count + log.chunk_size):
                return
            new_start = log.start + log.chunk_size
            live_records = self._select_live_records(log.read_range(log.start, new_start), log.start)
            self._index_records(live_records, log.end)
            log.extent = log.write_records(live_records)._replace(start=new_start)
            log.delete_unused_blocks()

    def clear(self) -> None:
        """Remove every record."""
        live_points, extent = self.sampler.copy(), self.log.get_empty_extent()
        self._pending_extent = self.sampler.revision, extent
        self.sampler -= live_points
        self.log.extent, self._pending_extent = extent, None
        self.log.delete_unused_blocks()
        self._erasures.track_clear(extent.end)
        self._reset_memory()

    def close(self) -> None:
        """Release the file and the memory of the index. The sketch stays readable."""
        self.log.close()
        self._reset_memory()

    def _reset_memory(self) -> None:
        self._hash_index, self._cache = HashIndex(), RecordCache(self.log.width - KEY_WORDS)

    def save_column_names(self, names: tuple[str, ...]) -> None:
        """Store the column names, so that frames are still matched by name after the table is reopened."""
        self.log.save_column_names(names)
        self.sketch.columns = names

    def save_changes(self) -> None:
        """Commit the changes without waiting for the disk. Deleted ids are erased only if they are overdue."""
        self.log.commit(self.log.note)
        self._erasures.confirm_deletions()
        if self._erasures.is_overdue:
            self.commit(self.log.note)

    def commit(self, note: bytes) -> None:
        """Erase the deleted ids, and commit the changes durably with `note`."""
        self.log.erase_records(self._erasures.get_positions())
        self.log.commit(note)
        self.log.sync_to_disk()
        self._erasures.clear()

    def discard_unsaved_changes(self) -> None:
        """Roll the log back to its last commit, and erase the ids deleted before it. Only closing may follow."""
        self.log.rollback()
        self._erasures.reset_history()
        if self._erasures.has_pending:
            self.commit(self.log.note)
