"""The columnar batches that pass between the stages of the pipeline.

A consumer produces a `RecordBatch`. A decoder, a file reader or the client produces an `EventBatch`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

type Headers = Sequence[tuple[str, bytes | None]] | None
# A column, a function that builds it on first use, or None for its default.
type LazyColumn[T] = Sequence[T] | np.ndarray | Callable[[], Sequence[T] | np.ndarray] | None
type Indices = slice | Sequence[int] | np.ndarray

# In `EventBatch.timestamps`. Kafka uses the same value, and valid timestamps are not negative.
NO_TIMESTAMP = -1


class RecordBatch:
    """Kafka records as columns of equal length.

    Most streams read only `values`, so every other column may be given as a function, which is called on first
    access. By default keys and headers are None, partitions and timestamps are 0, and offsets count from 0.
    """

    def __init__(
        self,
        values: Sequence[bytes | None],
        keys: LazyColumn[bytes | None] = None,
        headers: LazyColumn[Headers] = None,
        partitions: LazyColumn[int] = None,
        offsets: LazyColumn[int] = None,
        timestamps: LazyColumn[int] = None,
    ) -> None:
        self.values = values
        self.event_count = len(values)  # for monitoring. Decoding an Arrow frame adds its other rows
        self._keys, self._headers = keys, headers
        self._partitions, self._offsets, self._timestamps = partitions, offsets, timestamps

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def keys(self) -> Sequence[bytes | None]:
        """The key of each record."""
        return self._load_objects(self._keys)

    @cached_property
    def headers(self) -> Sequence[Headers]:
        """The (name, value) headers of each record."""
        return self._load_objects(self._headers)

    @cached_property
    def partitions(self) -> np.ndarray:
        """The partition of each record, as int64."""
        return self._load_integers(self._partitions)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The offset of each record, as int64."""
        return self._load_integers(range(len(self)) if self._offsets is None else self._offsets)

    @cached_property
    def timestamps(self) -> np.ndarray:
        """The timestamp of each record, in Unix milliseconds as int64."""
        return self._load_integers(self._timestamps)

    def take(self, indices: Indices) -> RecordBatch:
        """Return the records at `indices`. Columns that are not loaded yet stay lazy."""
        selection = indices if isinstance(indices, slice) else np.asarray(indices, np.intp)

        def select[T](column: Sequence[T]) -> Sequence[T]:
            return (
                column[selection] if isinstance(selection, slice) else [column[i] for i in selection.tolist()]
            )

        return RecordBatch(
            select(self.values),
            lambda: select(self.keys),
            lambda: select(self.headers),
            lambda: self.partitions[selection],
            lambda: self.offsets[selection],
            lambda: self.timestamps[selection],
        )

    def replace_values(self, values: Sequence[bytes | None]) -> RecordBatch:
        """Return the same records with other `values`, one per record."""
        batch = self.take(slice(None))
        batch.values = values
        return batch

    def _load_objects[T](self, column: LazyColumn[T | None]) -> Sequence[T | None]:
        loaded = column() if callable(column) else column
        if loaded is None:
            return [None] * len(self)
        return list(loaded) if isinstance(loaded, np.ndarray) else loaded

    def _load_integers(self, column: LazyColumn[int]) -> np.ndarray:
        loaded = column() if callable(column) else column
        return np.zeros(len(self), np.int64) if loaded is None else np.asarray(loaded, np.int64)


class Operation(IntEnum):
    """The codes in `EventBatch.operations`. `pipeline.events.operations` defines their effects."""

    UNSPECIFIED = 0
    INSERT = 1
    DELETE = 2
    UPDATE = 3
    UPSERT = 4
    UNKNOWN = 5


@dataclass(frozen=True, eq=False)
class EventBatch:
    """`n` events in order, as decoded: not yet validated, filled or interpreted.

    Every field is a column of length `n`, or None if no event has a value for it, so a new field needs only its
    declaration here. Text columns are Arrow arrays, because NumPy has no nullable integers or packed strings.

    Attributes:
        points: (n, dim) floats. NaN is a missing coordinate.
        operations: (n,) int8 `Operation` codes. None means that all are UNSPECIFIED.
        ids: Integers or text. Null means no id.
        weights: (n,) float64. NaN is a missing weight.
        groups: Integers or text. Null is the group "".
        old_points: (n, dim) floats: the points that updates replace.
        old_weights: (n,) float64: the weights that updates replace. NaN means unchanged.
        old_groups: Integers or text: the groups that updates replace. Null means unchanged.
        has_point: (n,) booleans, False where an event has no coordinate field. None means that all have one.
        has_old_point: The same for `old_points`.
        keep: (n, dim) booleans, True where a coordinate keeps the value that the id has now.
        operation_names: The text of each operation, for reporting those that are UNKNOWN.
        source_tables: The qualified name of the database table that each upsert came from.
        is_key_change: (n,) booleans, True for the deletion and the upsert of a change of primary key, where the
            upsert may need the deleted point.
        errors: (n,) objects: why an event is invalid, or None.
        value_errors: The same, for an unreadable point, weight or group. A deletion by id ignores these.
        old_errors: The same, for unreadable old values. Only an update is affected.
        timestamps: (n,) int64 event times in Unix milliseconds, or `NO_TIMESTAMP`.
        partition_keys: Text: the values of the `key_by` field. Null means no value.
        old_partition_keys: Text: the keys that updates replace. Null means unchanged.
        is_skipped: (n,) booleans, True where `where` excludes an event. It has no effect and is not a reject.
        is_lifecycle: (n,) booleans, True for an upsert without coordinates. Its id keeps its point, and also the
            weight, group and partition key for which the event has no value.
        raw_fields: A struct of the uninterpreted `Config.extra_fields`, in events that are written to Kafka.
    """

    points: np.ndarray
    operations: np.ndarray | None = None
    ids: pa.Array | None = None
    weights: np.ndarray | None = None
    groups: pa.Array | None = None
    old_points: np.ndarray | None = None
    old_weights: np.ndarray | None = None
    old_groups: pa.Array | None = None
    has_point: np.ndarray | None = None
    has_old_point: np.ndarray | None = None
    keep: np.ndarray | None = None
    operation_names: pa.Array | None = None
    source_tables: pa.Array | None = None
    is_key_change: np.ndarray | None = None
    errors: np.ndarray | None = None
    value_errors: np.ndarray | None = None
    old_errors: np.ndarray | None = None
    timestamps: np.ndarray | None = None
    partition_keys: pa.Array | None = None
    old_partition_keys: pa.Array | None = None
    is_skipped: np.ndarray | None = None
    is_lifecycle: np.ndarray | None = None
    raw_fields: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.points)

    def take(self, indices: slice | np.ndarray) -> EventBatch:
        """Return the events at `indices`: a slice, which copies nothing, or an array of integers."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return EventBatch(**{name: take_column(column, indices) for name, column in columns.items()})

    def match_operation(self, *operations: Operation) -> np.ndarray:
        """Return (n,) booleans, True for each event whose code is one of `operations`."""
        if self.operations is None:
            return np.full(len(self), Operation.UNSPECIFIED in operations)
        mask = np.zeros(len(self), bool)
        for operation in operations:
            mask |= self.operations == np.int8(operation)
        return mask


def take_column[T: (np.ndarray, pa.Array, np.ndarray | None, pa.Array | None)](
    column: T, indices: slice | np.ndarray
) -> T:
    """Return the rows of an optional NumPy or Arrow `column` at `indices`."""
    if column is None:
        return column
    if isinstance(indices, slice):
        return column[indices]
    return column.take(indices, axis=0) if isinstance(column, np.ndarray) else column.take(indices)


def concatenate_events(first: EventBatch, second: EventBatch) -> EventBatch:
    """Return the events of `first` followed by those of `second`. Ids and groups become text."""
    columns = {}
    for field in fields(EventBatch):
        parts = [getattr(first, field.name), getattr(second, field.name)]
        template = parts[1] if parts[0] is None else parts[0]
        for index, batch in enumerate((first, second)):
            if parts[index] is None and template is not None:
                parts[index] = _create_default_column(field.name, template, batch)
        if isinstance(template, np.ndarray):
            columns[field.name] = np.concatenate(parts)
        elif template is not None:
            columns[field.name] = pa.concat_arrays([part.cast(pa.large_string()) for part in parts])
    return EventBatch(**columns)


def _create_default_column(
    name: str, template: np.ndarray | pa.Array, batch: EventBatch
) -> np.ndarray | pa.Array:
    """Return the column `name` of `batch`, which is None, as an explicit column of the type of `template`."""
    if not isinstance(template, np.ndarray):
        return pa.nulls(len(batch))
    defaults = {"has_point": True, "has_old_point": batch.old_points is not None, "timestamps": NO_TIMESTAMP}
    default = defaults.get(name, {"f": np.nan, "O": None}.get(template.dtype.kind, 0))
    return np.full((len(batch), *template.shape[1:]), default, template.dtype)


def build_error_column(errors: dict[int, str], row_count: int) -> np.ndarray | None:
    """Convert reasons by row index to an error column of an `EventBatch`."""
    if not errors:
        return None
    column = np.full(row_count, None)
    column[list(errors)] = np.array(list(errors.values()), object)
    return column


def parse_operations(names: pa.Array) -> np.ndarray | None:
    """Convert a text array to `Operation` codes, ignoring case and surrounding whitespace.

    Null and empty text are UNSPECIFIED, and unrecognised text is UNKNOWN. Returns None if all names are null.
    """
    if names.null_count == len(names):
        return None
    encoded = names.dictionary_encode(null_encoding="encode")
    codes = [
        _OPERATION_CODES.get((name or "").strip().lower(), Operation.UNKNOWN)
        for name in encoded.dictionary.to_pylist()
    ]
    return np.array(codes, np.int8).take(encoded.indices.to_numpy())


_OPERATION_CODES = {
    "": Operation.UNSPECIFIED,
    "insert": Operation.INSERT,
    "delete": Operation.DELETE,
    "update": Operation.UPDATE,
    "upsert": Operation.UPSERT,
}


class Reject(NamedTuple):
    """A rejected record or row, by its index in the caller's input."""

    index: int  # type: ignore[assignment]
    reason: str


def deduplicate_rejects(rejects: list[Reject]) -> list[Reject]:
    """Return the first reject of each record, sorted by index."""
    return sorted({reject.index: reject for reject in reversed(rejects)}.values())


class DecodedPart(NamedTuple):
    """The events of consecutive records, which are either all Arrow frames or all single events.

    Attributes:
        events: The n events.
        record_indices: (n,) non-decreasing indices of their records in the `RecordBatch`.
        is_frame: Whether the records are Arrow frames.
    """

    events: EventBatch
    record_indices: np.ndarray
    is_frame: bool = False

    def compute_frame_rows(self) -> np.ndarray:
        """Return (n,) integers: the row of each event within its frame, or 0 for a single event."""
        if not self.is_frame:
            return np.zeros(len(self.events), np.int64)
        return np.arange(len(self.events)) - self.record_indices.searchsorted(self.record_indices)

    def build_rejects(self, errors: dict[int, str]) -> list[Reject]:
        """Convert reasons by event index to rejects by record index. A frame gets one reject for all its rows."""
        if not self.is_frame or not errors:
            return [Reject(int(self.record_indices[row]), reason) for row, reason in errors.items()]
        rows = np.sort(np.fromiter(errors, np.int64, len(errors)))
        frames, firsts, counts = np.unique(self.record_indices[rows], return_index=True, return_counts=True)
        starts, ends = (self.record_indices.searchsorted(frames, side) for side in ("left", "right"))
        rejects = []
        for index, row, count, start, end in np.stack(
            [frames, rows[firsts], counts, starts, ends], 1
        ).tolist():
            suffix = ", and the others applied" if count < end - start else ""
            summary = f"{count:,} of the frame's {end - start:,} rows left out{suffix}"
            rejects.append(Reject(index, f"{summary}; row {row - start}: {errors[row]}"))
        return rejects


class DecodedRecords(NamedTuple):
    """The result of decoding a `RecordBatch`.

    Attributes:
        parts: The events, in record order. Frames are decompressed as this iterator advances, so that a batch
            of compressed frames is never in memory at once.
        rejects: The undecodable records. The list is complete, but unsorted, once `parts` is exhausted. If a
            record appears twice, its first reason is the more specific.
    """

    parts: Iterator[DecodedPart]
    rejects: list[Reject]


class RecordDecoder(Protocol):
    """Decodes one record format. A record's result depends on its own bytes, never on its batch."""

    def decode_batch(self, records: RecordBatch) -> DecodedRecords:
        """Decode `records`. Invalid data is reported in the result and does not raise.

        Raises:
            KafkaUnavailableError: The Schema Registry cannot serve a schema now. No record has been decoded.
            TableTruncatedError: A record truncates a database table. No record has been decoded.
        """


def build_point_column(X: np.ndarray, is_null: np.ndarray | None = None) -> pa.Array:
    """Return the rows of the (n, dim) array `X` as Arrow lists, null where `is_null`. A contiguous `X` is shared."""
    flat = np.ascontiguousarray(X).reshape(-1)
    values = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])
    mask = None if is_null is None else pa.array(is_null)
    return pa.FixedSizeListArray.from_arrays(values, X.shape[1], mask=mask)


def is_text(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of Arrow's string types."""
    types = pa.types
    return types.is_string(data_type) or types.is_large_string(data_type) or types.is_string_view(data_type)


def is_number(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a float or integer type, or the type of an all-null column."""
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type) or pa.types.is_null(data_type)


def is_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is one of Arrow's list types."""
    types = pa.types
    return types.is_fixed_size_list(data_type) or types.is_list(data_type) or types.is_large_list(data_type)
