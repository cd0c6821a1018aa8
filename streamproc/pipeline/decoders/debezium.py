"""Decodes Debezium's change records into upserts and deletions by id.

Old values are never read as coordinates: without REPLICA IDENTITY FULL they can be zeros that look like data.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamproc.batches import (
    DecodedPart,
    EventBatch,
    Headers,
    Operation,
    Reject,
    build_error_column,
    concatenate_events,
    take_column,
)
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.connect import split_wrappers
from streamproc.pipeline.decoders.debezium_envelope import (
    TOMBSTONE,
    ChangeRecord,
    format_table_name,
    parse_record,
    parse_row_id,
)
from streamproc.pipeline.decoders.debezium_rows import (
    REPLICA_IDENTITY_REMEDY,
    InvalidRowError,
    RowPoint,
    create_unchanged_point,
    may_be_unchanged,
    read_attribute,
    read_point_from_columns,
    read_point_from_vector,
)
from streamproc.pipeline.decoders.debezium_typed import ParsedChanges, parse_typed_changes
from streamproc.pipeline.decoders.debezium_values import (
    parse_group,
    parse_number,
    parse_scalar,
)
from streamproc.pipeline.decoders.fields import get_field
from streamproc.pipeline.events.field_values import build_field_column
from streamproc.pipeline.events.rules import interpret_fields

_DELETE, _UPSERT = int(Operation.DELETE), int(Operation.UPSERT)  # NumPy converts plain integers faster
_UPSERT_OPS = ("c", "r", "u", None)
# A change of primary key is a delete with the first header, followed by a create with the second.
_KEY_CHANGE_HEADERS = ("__debezium.newkey", "__debezium.oldkey")


class TableTruncatedError(UserError):
    """A record truncates a database table. Only a caller that reads the whole topic in order can apply it.

    Attributes:
        index: The index of the record in its batch.
        table: The table's qualified name, as in `EventBatch.source_tables`, or None if the record names none.
    """

    def __init__(self, index: int, table: str | None = None) -> None:
        super().__init__(
            "the source table was truncated, and Kafka does not order that against the rows in other partitions. "
            "Give the connector a new topic.prefix, let it take a snapshot, and start a new stream on that topic. "
            "From then on, empty the table with DELETE, or use one uncompacted partition"
        )
        self.index = index
        self.table = table


def decode_changes(
    values: Sequence[object],
    keys: Sequence[object] | None,
    load_headers: Callable[[], Sequence[Headers]],
    config: Config,
    timestamps: np.ndarray | None = None,
) -> tuple[DecodedPart, list[Reject]]:
    """Return the events in change records, and a reject for each record that cannot be applied as written.

    Args:
        values: JSON text, dicts from Avro, or None for a tombstone.
        keys: One key per value, or None if keys are ignored.
        load_headers: Returns the headers of each record. Most batches do not need them.
        config: The stream's configuration.
        timestamps: The timestamp of each Kafka record, if the stream uses event time.

    Raises:
        TableTruncatedError: A record truncates a table.
    """
    typed = parse_typed_changes(values, keys, config)
    indices = np.delete(np.arange(len(values)), typed.part.record_indices if typed else []).tolist()
    builder, other_values = _EventBuilder(config, load_headers), [values[index] for index in indices]
    for index, value, payload, schema in zip(
        indices, other_values, *split_wrappers(other_values), strict=True
    ):
        key = None if keys is None else keys[index]
        try:
            change = parse_record(value, payload, schema)
        except (ValueError, RecursionError) as error:
            builder.add_unreadable(index, key, f"not a Debezium record in JSON: {str(error)[:200]}")
            continue
        if change is not None:
            builder.add_change(index, key, change)
    changes = builder.build_changes()
    if typed:
        changes = _merge_changes(typed, changes) if len(changes.part.events) else typed
    decoded, record_indices, _ = changes.part
    decoded = replace(decoded, is_key_change=_find_key_changes(changes, builder.moved_indices, load_headers))
    fields = {path: build_field_column(column) for path, column in changes.extra_values.items()}
    old_fields = {config.key_by: build_field_column(changes.old_keys)} if config.key_by else {}
    events = interpret_fields(decoded, fields, config, old_fields, take_column(timestamps, record_indices))
    # A row that a rule removes needs no point, so its null vector is not a reject.
    removed = set(record_indices[events.operations != decoded.operations].tolist()) if builder.rejects else ()
    return DecodedPart(events, record_indices), [
        reject for reject in builder.rejects if reject.index not in removed
    ]


def _merge_changes(first: ParsedChanges, second: ParsedChanges) -> ParsedChanges:
    """Return the changes of two disjoint sets of records, in record order."""
    record_indices = np.concatenate([first.part.record_indices, second.part.record_indices])
    order = np.argsort(record_indices, kind="stable")
    rows = order.tolist()

    def merge_values(values: list[object]) -> list[object]:
        return list(map(values.__getitem__, rows)) if values else []

    return ParsedChanges(
        DecodedPart(
            concatenate_events(first.part.events, second.part.events).take(order), record_indices[order]
        ),
        {
            path: merge_values(values + second.extra_values[path])
            for path, values in first.extra_values.items()
        },
        merge_values(first.old_keys + second.old_keys),
        first.deletion_indices + second.deletion_indices,
    )


def _has_key_change_header(headers: Headers) -> bool:
    return any(name in _KEY_CHANGE_HEADERS for name, _ in headers or ())


def _find_key_changes(
    changes: ParsedChanges, moved_indices: list[int], load_headers: Callable[[], Sequence[Headers]]
) -> np.ndarray | None:
    """A delete matters only if a create needs its point, in this batch or at the start of the next."""
    events, record_indices, _ = changes.part
    if not moved_indices and not events.match_operation(Operation.DELETE)[-1:].any():
        return None
    indices = [index for index in changes.deletion_indices if _has_key_change_header(load_headers()[index])]
    return np.isin(record_indices, indices + moved_indices) if indices or moved_indices else None


def _describe_missing_row(source: object) -> str:
    if get_field(source, "connector") == "mongodb":
        return (
            "`after` holds no MongoDB document. Unless the document was deleted right afterwards, set "
            "capture.mode=change_streams_update_full on the connector, and take a new snapshot"
        )
    return "`after` holds no row"


class _EventBuilder:
    """Accumulates the columns of an `EventBatch`. Sparse columns are dicts by event index."""

    def __init__(self, config: Config, load_headers: Callable[[], Sequence[Headers]]) -> None:
        self._load_headers = load_headers
        self._settings, self._id_field, self._id_from = (
            config.points,
            config.records.id,
            config.records.id_from,
        )
        self._no_point = [0.0] * config.points.dim
        self._record_indices: list[int] = []
        self._operations: list[int] = []
        self._ids: list[str] = []
        self._coordinates: list[float] = []
        self._weights: dict[int, float | None] = {}
        self._groups: dict[int, str | None] = {}
        self._keep: dict[int, list[bool]] = {}
        self._source_tables: dict[int, str | None] = {}
        self._deletion_indices: list[int] = []
        self.moved_indices: list[int] = []  # of the creates that need the point of their old key
        self._errors: dict[int, str] = {}
        self._value_errors: dict[int, str] = {}
        self._key_by = config.key_by
        self._extra_values: dict[str, dict[int, object]] = {path: {} for path in config.extra_fields}
        self._old_keys: dict[int, object] = {}
        self.rejects: list[Reject] = []

    def add_change(self, index: int, key: object, change: ChangeRecord) -> None:
        op = change.op
        if op == "t":
            raise TableTruncatedError(index, format_table_name(change.source))
        row_id = parse_row_id(key)
        if row_id is None and self._id_from != "key":
            row_id = self._read_id_field(change)
            if (
                op == "u"
                and row_id
                and (old_id := self._read_id_field(change._replace(op="d"))) not in (None, row_id)
            ):
                self._append_event(index, _DELETE, str(old_id), self._no_point)
        if row_id is None:
            return self.rejects.append(Reject(index, self._describe_missing_id(change)))
        row = len(self._ids)
        if self._extra_values:
            self._read_extra_fields(row, change)
        if op == "d":
            if change is not TOMBSTONE:
                self._deletion_indices.append(index)
            return self._append_event(index, _DELETE, row_id, self._no_point)
        self._source_tables[row] = format_table_name(change.source)
        try:
            coordinates = self._read_row(index, change)
        except InvalidRowError as error:
            self._value_errors[row], coordinates = str(error), self._no_point
        self._append_event(index, _UPSERT, row_id, coordinates)

    def add_unreadable(self, index: int, key: object, reason: str) -> None:
        self.rejects.append(Reject(index, reason))
        if (row_id := parse_row_id(key)) is not None:
            self._append_event(index, _DELETE, row_id, self._no_point)

    def build_changes(self) -> ParsedChanges:
        settings, rows = self._settings, range(len(self._ids))
        keep = None
        if self._keep:
            keep = np.zeros((len(rows), settings.dim), bool)
            keep[list(self._keep)] = list(self._keep.values())
        events = EventBatch(
            np.array(self._coordinates, np.float64).reshape(len(rows), settings.dim),
            np.array(self._operations, np.int8),
            pa.array(self._ids, pa.large_string()),
            np.array(list(map(self._weights.get, rows)), np.float64) if settings.weight else None,
            pa.array(list(map(self._groups.get, rows)), pa.large_string()) if settings.group else None,
            keep=keep,
            source_tables=pa.array(list(map(self._source_tables.get, rows)), pa.large_string()),
            errors=build_error_column(self._errors, len(rows)),
            value_errors=build_error_column(self._value_errors, len(rows)),
        )
        old_keys = self._extra_values[self._key_by] | self._old_keys if self._key_by else None
        return ParsedChanges(
            DecodedPart(events, np.array(self._record_indices, np.int64)),
            {path: list(map(values.get, rows)) for path, values in self._extra_values.items()},
            [] if old_keys is None else list(map(old_keys.get, rows)),
            self._deletion_indices,
        )

    def _read_extra_fields(self, row: int, change: ChangeRecord) -> None:
        """A path such as `source.ts_ms` reads the envelope. A delete has no other fields: `before` is the old row."""
        op, before, after, source, encoding = change
        for path, values in self._extra_values.items():
            if path.startswith("source.") and (value := get_field(source, path[7:])) is not None:
                values[row] = value
            elif op != "d" and isinstance(after, dict):
                try:
                    values[row] = read_attribute(after, encoding, path, parse_scalar)
                except InvalidRowError as error:
                    self._errors.setdefault(row, str(error))
            elif op != "d":
                self._errors.setdefault(row, _describe_missing_row(source))
        if self._key_by and op == "u" and isinstance(before, dict):
            with suppress(InvalidRowError):
                if (old_key := read_attribute(before, encoding, self._key_by, parse_scalar)) is not None:
                    self._old_keys[row] = old_key

    def _is_key_change(self, index: int) -> bool:
        return _has_key_change_header(self._load_headers()[index])

    def _append_event(self, index: int, operation: int, row_id: str, coordinates: list[float]) -> None:
        self._record_indices.append(index)
        self._operations.append(operation)
        self._ids.append(row_id)
        self._coordinates += coordinates

    def _read_id_field(self, change: ChangeRecord) -> str | None:
        value = get_field(change.before if change.op == "d" else change.after, self._id_field)
        if change.op == "d" and self._id_from == "field" and value in (0, ""):
            return None  # Debezium's filler for a column outside the replica identity
        return parse_row_id({"id": value})

    def _describe_missing_id(self, change: ChangeRecord) -> str:
        if change is TOMBSTONE:
            return "the tombstone's key names no row; leave id_from out, or set tombstones.on.delete=false"
        location = {"key": "key", "field": f"`{self._id_field}`"}.get(
            self._id_from, f"key or `{self._id_field}`"
        )
        return (
            f"the record has no {location}; give the table a primary key, or set [records] id to a unique column "
            "in its replica identity"
        )

    def _read_row(self, index: int, change: ChangeRecord) -> list[float]:
        op, _, after, source, encoding = change
        settings, row = self._settings, len(self._ids)
        if op not in _UPSERT_OPS:
            raise InvalidRowError(f"unknown op {str(op)[:40]!r}; Debezium's are c, r, u, d and t")
        if not isinstance(after, dict):
            raise InvalidRowError(_describe_missing_row(source))
        if settings.weight:
            self._weights[row] = read_attribute(after, encoding, settings.weight, parse_number)
        if settings.group:
            self._groups[row] = read_attribute(after, encoding, settings.group, parse_group)
        if settings.columns:
            point = read_point_from_columns(after, encoding, settings.columns)
        else:
            vector_point = read_point_from_vector(after, encoding, settings)
            point = vector_point or self._resolve_null_vector(index, change, after)
        if point.keep:
            if op == "c" and self._is_key_change(index):
                self.moved_indices.append(index)
            elif op in ("c", "r"):
                raise InvalidRowError(
                    f"the row's key changed, and Debezium omitted its point as unchanged; {REPLICA_IDENTITY_REMEDY}"
                )
            self._keep[row] = point.keep
        return point.coordinates

    def _resolve_null_vector(self, index: int, change: ChangeRecord, after: dict[str, Any]) -> RowPoint:
        op, before, _, source, encoding = change
        name, dim = self._settings.vector or "point", self._settings.dim
        if op == "r" or not may_be_unchanged(name, dim, encoding, before, after, source):
            raise InvalidRowError(f"`{name}` has no value")
        if op == "c" and not self._is_key_change(index):
            raise InvalidRowError(
                f"`{name}` has no value. If it has one and the row's key changed, {REPLICA_IDENTITY_REMEDY}"
            )
        # Most updates do not change an embedding, so removing the point would be wrong far more often.
        reason = (
            f"`{name}` is null, which Debezium writes both for NULL and for a large value that is unchanged. "
            f"Any point that the row had stays, and may be stale; {REPLICA_IDENTITY_REMEDY}"
        )
        is_envelope = op in ("u", "c") and "__op" not in after
        self.rejects.append(Reject(index, reason if is_envelope else f"{reason}. Do not unwrap the records"))
        return create_unchanged_point(dim)
