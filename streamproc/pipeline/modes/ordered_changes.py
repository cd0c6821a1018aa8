"""Applies the Debezium changes that involve more than one id: truncations and changes of primary key.

Both need the whole topic in one order, so they apply only to a single partition that is not compacted.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa

from streamproc.batches import DecodedRecords, EventBatch, Operation, RecordBatch, Reject, deduplicate_rejects
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.debezium import TableTruncatedError
from streamproc.pipeline.decoders.dispatch import create_decoder

if TYPE_CHECKING:
    from sketches.table.table import SketchTable

# Applies events to the table, and returns the reason for each invalid one by its index.
type EventApplier = Callable[[EventBatch], dict[int, str]]
# Returns the partition's records from offset 0 up to an end offset, or None if the first ones have been removed.
type HistoryReader = Callable[[int], Iterable[RecordBatch] | None]

_UNKNOWN_TABLE = "?"


class ChangeLogState(msgspec.Struct, omit_defaults=True):
    """What a shard remembers about earlier change records. It is committed with the index.

    Attributes:
        source_tables: The database tables that may have rows in the index.
        moved_point: The point of a row whose primary key is changing, between its delete and its create.
    """

    source_tables: set[str] = set()
    moved_point: list[float] | None = None

    @classmethod
    def create_unknown(cls) -> ChangeLogState:
        """Return the state for an index that was committed without one."""
        return cls({_UNKNOWN_TABLE})


def apply_ordered_records(
    table: SketchTable,
    records: RecordBatch,
    config: Config,
    state: ChangeLogState,
    apply_events: EventApplier,
    read_history: HistoryReader,
    *,
    clear_table: Callable[[], object],
) -> list[Reject]:
    """Apply the next `records` of a topic's only partition, and update `state`.

    `table` is only read. All changes go through `apply_events` and `clear_table`.

    Returns:
        At most one reject per record, in order.

    Raises:
        UserError: One of several tables was truncated, and the records that name its rows have been removed.
        KafkaUnavailableError: The Schema Registry cannot serve a schema.
    """
    rejects: list[Reject] = []
    for start, decoded, truncation in _split_at_truncations(records, config):
        for part in decoded.parts:
            if part.events.source_tables is not None:
                state.source_tables.update(part.events.source_tables.unique().drop_null().to_pylist())
            errors = _apply_with_key_changes(table, part.events, state, apply_events)
            decoded.rejects.extend(part.build_rejects(errors))
        rejects += [Reject(start + index, reason) for index, reason in decoded.rejects]
        if truncation is not None:
            offset = int(records.offsets[start + truncation.index])
            ids = _resolve_truncation(truncation.table, offset, config, state, read_history)
            if ids is None:
                clear_table()
                state.source_tables.clear()
            else:
                _delete_ids(ids, config.points.dim, apply_events)
                state.source_tables.discard(str(truncation.table))
    return deduplicate_rejects(rejects)


def find_truncated_ids(
    history: Iterable[RecordBatch], table_name: str | None, config: Config
) -> list[str] | None:
    """Return the ids whose last record in `history` is an upsert from the database table `table_name`.

    Returns None if `history` has no row of any other table, in which case a truncation removes every id.
    """
    if table_name is None:
        return None
    ids: dict[str, None] = {}
    has_other_tables = False
    for records in history:
        for _, decoded, _ in _split_at_truncations(records, config):
            for events, _, _ in decoded.parts:
                assert events.ids is not None and events.source_tables is not None
                is_deletion = events.match_operation(Operation.DELETE).tolist()
                for row_id, source, is_deleted in zip(
                    events.ids.to_pylist(), events.source_tables.to_pylist(), is_deletion, strict=True
                ):
                    is_other_table = source not in (None, table_name)
                    has_other_tables |= is_other_table
                    if is_deleted or is_other_table:
                        ids.pop(row_id, None)
                    else:
                        ids[row_id] = None
    return list(ids) if has_other_tables else None


def _split_at_truncations(
    records: RecordBatch, config: Config
) -> Iterator[tuple[int, DecodedRecords, TableTruncatedError | None]]:
    """Yield each run of records between truncations: its start index, its events, and the truncation after it."""
    decoder, start = create_decoder(config), 0
    while start < len(records):
        remaining, truncation = records.take(slice(start, None)) if start else records, None
        try:
            decoded = decoder.decode_batch(remaining)
        except TableTruncatedError as error:
            decoded, truncation = decoder.decode_batch(remaining.take(slice(error.index))), error
        yield start, decoded, truncation
        start = len(records) if truncation is None else start + truncation.index + 1


def _resolve_truncation(
    table_name: str | None, offset: int, config: Config, state: ChangeLogState, read_history: HistoryReader
) -> list[str] | None:
    """Return the ids that the truncation at `offset` removes, or None if it removes all."""
    if table_name is None or state.source_tables <= {table_name}:
        return None
    if state.source_tables.isdisjoint((table_name, _UNKNOWN_TABLE)):
        return []
    # The index does not store a row's table, so the ids are read from the topic again.
    if (history := read_history(offset)) is not None:
        return find_truncated_ids(history, table_name, config)
    if other_tables := state.source_tables - {table_name, _UNKNOWN_TABLE}:
        raise UserError(
            f"offset {offset} of {config.topics.events} truncates {table_name}, but the topic also holds "
            f"{min(other_tables)}, and the records that tell their rows apart have expired. Give the connector a "
            "new topic.prefix, let it take a snapshot, and start a new stream on that topic. From then on, empty "
            "a table with DELETE, or set the topic's retention.ms to -1"
        )
    return None


def _delete_ids(ids: list[str], dim: int, apply_events: EventApplier) -> None:
    chunk_size = max(1, (1 << 20) // dim)
    for start in range(0, len(ids), chunk_size):
        chunk = pa.array(ids[start : start + chunk_size], pa.large_string())
        operations = np.full(len(chunk), Operation.DELETE, np.int8)
        apply_events(EventBatch(np.zeros((len(chunk), dim)), operations, chunk))


def _apply_with_key_changes(
    table: SketchTable, events: EventBatch, state: ChangeLogState, apply_events: EventApplier
) -> dict[int, str]:
    """Apply `events`. A create that omits unchanged coordinates takes them from the delete of the old key."""
    # A table stores projected points, which cannot be inserted again.
    if events.is_key_change is None or events.ids is None or table.sketch.settings.project:
        if state.moved_point and events.match_operation(Operation.UPSERT).any():
            state.moved_point = None
        return apply_events(events)
    points = events.points.copy()
    keep = np.zeros(points.shape, bool) if events.keep is None else events.keep.copy()
    mended = replace(events, points=points, keep=None if events.keep is None else keep)
    is_deletion = events.match_operation(Operation.DELETE)
    rows = np.flatnonzero(events.is_key_change).tolist()
    errors: dict[int, str] = {}
    start = 0

    def apply_until(end: int) -> None:
        nonlocal start
        if end > start:
            errors.update(
                (start + row, reason) for row, reason in apply_events(mended.take(slice(start, end))).items()
            )
        start = end

    for row, next_row in zip(rows, [*rows[1:], None], strict=True):
        moved_point, state.moved_point = state.moved_point, None
        if not is_deletion[row]:
            if moved_point is not None:
                points[row], keep[row] = np.where(keep[row], moved_point, points[row]), False
        elif next_row is None or keep[next_row].any():  # otherwise the create has all its coordinates
            apply_until(row)
            (point,) = table.get(events.ids[row : row + 1])
            state.moved_point = None if np.isnan(point).any() else point.tolist()
    apply_until(len(events))
    return errors
