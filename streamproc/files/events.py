"""Conversion of a file's rows to the valid insertions and deletions of a stream, with errors reported by line."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sketches.dynamic.encoding import find_row_errors
from sketches.dynamic.settings import create_settings
from streamproc.batches import NO_TIMESTAMP, EventBatch, Operation
from streamproc.column_names import format_names
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.files import parsing
from streamproc.files.identifiers import is_serial_date_column
from streamproc.files.row_filter import interpret_raw_fields, select_raw_fields
from streamproc.files.source import SAMPLE_ROWS, FileSource, RowBatch, SourceSchema
from streamproc.pipeline.events.id_lengths import record_long_ids
from streamproc.pipeline.events.operations import find_incomplete_removal, split_updates


@dataclass
class MissingValueCounts:
    """The numbers of rows that were skipped or filled because of missing values."""

    skipped: int = 0
    filled: int = 0
    without_point: int = 0  # rows without coordinates whose id had no point to keep
    skipped_by_column: Counter[str] = field(default_factory=Counter)
    filled_by_column: Counter[str] = field(default_factory=Counter)

    def format_notes(self) -> list[str]:
        """Return a sentence for the user about each count that is not zero."""
        counts = (
            ("Skipped", self.skipped, self.skipped_by_column),
            ("Filled", self.filled, self.filled_by_column),
        )
        notes = [
            f"{verb} {row_count:,} row{'s' * (row_count > 1)} with missing values, in "
            + format_names([f"{name[:28]} ({count:,})" for name, count in by_column.most_common()])
            for verb, row_count, by_column in counts
            if row_count
        ]
        if count := self.without_point:
            notes.append(
                f"Skipped {count:,} row{'s' * (count > 1)} without coordinates, whose id has no point"
            )
        return notes


def build_event_batches(
    source: FileSource,
    batches: Iterable[RowBatch],
    config: Config,
    missing_counts: MissingValueCounts,
    *,
    for_expiry: bool = False,
) -> Iterator[EventBatch]:
    """Yield non-empty batches of insertions and deletions that the stream `config` accepts.

    Args:
        source: The open file.
        batches: Its batches, or a replay of them.
        config: The stream. Coordinates are put in the order of its columns.
        missing_counts: Updated with the rows that are skipped or filled.
        for_expiry: Whether skipped rows that have a timestamp are yielded with `is_skipped` set. They count
            towards the latest timestamp, at which a file's window ends.

    Raises:
        UserError: At the first row that the stream would reject for a reason other than a missing value.
    """
    schema, points, is_table = source.schema, config.points, config.mode_traits.requires_ids
    if schema.dim != points.dim:
        raise UserError(
            f"wrong dimension: {source.name} has {schema.dim} coordinates a point, and the stream has "
            f"{points.dim}; choose them with --columns, or change [points] in the configuration"
        )
    if is_table and schema.operation_format.is_unordered:
        raise UserError(
            f"{source.name} is a change feed ({schema.operation_format.column}), whose rows are in no fixed order, "
            'so the latest row of an id is unknown; use mode = "events" (--mode events)'
        )
    if schema.operation_format.has_upserts:
        require_row_order(source, config)
    sketch_settings = create_settings(**points.get_sketch_options())
    order = schema.find_coordinate_order(points.columns, points.metric, points.latitude_first)
    for batch in batches:
        events = _interpret_fields(batch, config) if config.extra_fields else batch.events
        if events.operations is not None:
            require_row_order(source, config)
        _check_mode_requirements(batch._replace(events=events), schema, config)
        if order:
            old_points = None if events.old_points is None else events.old_points[:, order]
            events = replace(events, points=events.points[:, order], old_points=old_points)
        if is_table:  # the index has the old values
            events = replace(events, old_points=None, old_weights=None, old_groups=None)
            rows = np.arange(len(events))
        else:  # so that a missing value affects only the half of an update that has it
            events, rows = split_updates(events, points)
        if events.raw_fields is not None and config.extra_fields:
            is_old_point = batch.events.match_operation(Operation.UPDATE)[rows] & (not is_table)
            is_old_point &= events.match_operation(Operation.DELETE)
            events = replace(events, raw_fields=select_raw_fields(events.raw_fields, is_old_point, config))
        if events.timestamps is not None and (lacks_time := events.timestamps == NO_TIMESTAMP).any():
            is_counted = lacks_time & ~_get_mask(events.is_skipped, len(events))
            missing_counts.skipped += (row_count := len(np.unique(rows[is_counted])))
            missing_counts.skipped_by_column += Counter({str(config.records.timestamp): row_count})
            events, rows = events.take(np.flatnonzero(~lacks_time)), rows[~lacks_time]
        if not len(events):
            continue
        events = _handle_missing_values(events, rows, schema, config, missing_counts)
        if events.is_skipped is not None and not (for_expiry and config.window):
            kept = np.flatnonzero(~events.is_skipped)
            events, rows = replace(events, is_skipped=None).take(kept), rows[kept]

        checked_events, checked_rows = events, rows
        if (is_unused := _find_unused_points(events, is_table)).any():
            checked_events, checked_rows = events.take(np.flatnonzero(~is_unused)), rows[~is_unused]
            events = replace(events, has_point=~is_unused) if is_table and events.keep is None else events
        errors = find_row_errors(
            checked_events.points, sketch_settings, 1, points.columns, checked_events.weights
        )
        record_long_ids(checked_events.ids, points, errors)
        for row, reason in errors.items():
            raise batch.create_error(
                checked_rows[row], f"{reason}. Correct or remove the {batch.location.unit}"
            )
        if len(events):
            yield (
                events
                if events.ids is None or events.ids.null_count < len(events)
                else replace(events, ids=None)
            )


def require_row_order(source: FileSource, config: Config) -> None:
    """Raise `UserError` if `config` keeps the latest row of each id, and nothing orders the rows of `source`."""
    if config.mode_traits.requires_ids and not (source.schema.has_row_order or config.records.timestamp):
        raise UserError(
            f"the rows of {source.name} are in no fixed order, so the latest row of an id is unknown; "
            'use mode = "events" (--mode events), and --where to leave out deleted rows'
        )


def _interpret_fields(batch: RowBatch, config: Config) -> EventBatch:
    """Apply the rules, keys and timestamps. Raises `UserError` at a value that is invalid but not missing."""
    events = batch.events
    if (raw_fields := events.raw_fields) is None:  # the file only deletes by id
        return events
    if (timestamp := config.records.timestamp) and (
        is_serial_date_column(raw_fields.field(timestamp)[:SAMPLE_ROWS].drop_null().to_pylist())
    ):
        raise batch.create_error(
            0,
            f"the timestamps in {timestamp!r} look like a spreadsheet's day counts, and would be misread as Unix time; "
            "save them as ISO 8601, such as 2027-01-08T10:00:00Z",
        )
    events = interpret_raw_fields(events, config)
    is_used = ~_get_mask(events.is_skipped, len(events))
    if events.timestamps is not None and events.errors is not None:
        rows = np.flatnonzero((events.timestamps == NO_TIMESTAMP) & is_used)
        values = raw_fields.field(config.records.timestamp).take(rows).to_pylist()
        for row, value in zip(rows.tolist(), values, strict=True):
            if not parsing.is_missing(value):
                raise batch.create_error(row, str(events.errors[row]))
    return replace(events, errors=None, value_errors=None)


def _get_mask(mask: np.ndarray | None, row_count: int) -> np.ndarray:
    return np.zeros(row_count, bool) if mask is None else mask


def _find_unused_points(events: EventBatch, is_table: bool) -> np.ndarray:
    """Return a mask of the events whose coordinates, weight and key have no effect."""
    if is_table:
        return events.match_operation(Operation.DELETE) | _get_mask(events.is_lifecycle, len(events))
    return _get_mask(events.is_skipped, len(events))


def _check_mode_requirements(batch: RowBatch, schema: SourceSchema, config: Config) -> None:
    events, traits = batch.events, config.mode_traits
    if events.is_skipped is not None and events.operations is not None:  # a skipped removal needs no point
        operations = np.where(events.is_skipped, np.int8(Operation.INSERT), events.operations)
        events = replace(events, operations=operations)
    if traits.requires_ids:
        if events.ids is None or events.ids.null_count:
            row = 0 if events.ids is None else events.ids.is_null().index(True).as_py()
            reason = (
                "the row has no id, which every row needs where deletion is by id; name the column with --id"
            )
            raise batch.create_error(row, reason)
    elif "delete" not in traits.allowed_operations:
        if (is_removal := events.match_operation(Operation.DELETE, Operation.UPDATE)).any():
            reason = f"in {traits.name} mode points are removed only by age; remove the deletions and updates"
            raise batch.create_error(int(is_removal.argmax()), reason)
    elif not schema.operation_format.is_unordered and (row := find_incomplete_removal(events)) is not None:
        raise batch.create_error(
            row,
            "the row does not say which point it removes; give the point (and its weight), "
            'or use mode = "table" (--mode table), which deletes by id',
        )


def _handle_missing_values(
    events: EventBatch,
    rows: np.ndarray,
    schema: SourceSchema,
    config: Config,
    counts: MissingValueCounts,
) -> EventBatch:
    """Fill or skip the events that have missing values. `rows` holds the index of each in the file's batch."""
    points, is_table = config.points, config.mode_traits.requires_ids
    X, weights, keys = events.points, events.weights, events.partition_keys
    has_keys = keys is None or not keys.null_count
    if has_keys and not np.isnan(X.min()) and (weights is None or not np.isnan(weights.min())):
        return events
    is_missing, is_deletion = np.isnan(X), events.match_operation(Operation.DELETE)
    lacks_weight = np.zeros(len(X), bool) if weights is None else np.isnan(weights)
    lacks_key = np.zeros(len(X), bool) if keys is None else np.array(keys.is_null())
    is_unused = _find_unused_points(events, is_table)
    is_missing[is_unused] = lacks_weight[is_unused] = lacks_key[is_unused] = False
    is_incomplete = is_missing.any(axis=1)
    can_fill = is_incomplete & (points.fill is not None)
    if schema.vector:
        can_fill &= ~is_missing.all(axis=1)  # the entire vector is absent
    is_skipped = (is_incomplete & ~can_fill) | lacks_weight | lacks_key
    is_filled = can_fill & ~is_skipped

    def count_by_column(mask: np.ndarray) -> Counter[str]:
        if schema.vector:
            return +Counter({schema.vector: int(is_incomplete[mask].sum())})
        names = points.columns or [f"column {index + 1}" for index in range(points.dim)]
        return +Counter(dict(zip(names, is_missing[mask].sum(axis=0).tolist(), strict=True)))

    counts.skipped += len(np.unique(rows[is_skipped]))
    counts.filled += len(np.unique(rows[is_filled]))
    counts.skipped_by_column += count_by_column(is_skipped) + Counter(
        {str(schema.weight): int(lacks_weight.sum()), str(config.key_by): int(lacks_key.sum())}
    )
    counts.filled_by_column += count_by_column(is_filled)
    if points.fill is not None:
        events = replace(events, points=np.where(is_missing, points.fill, X))
    if is_table:  # a skipped row still removes the earlier point of its id
        operations = np.where(is_deletion | is_skipped, np.int8(Operation.DELETE), np.int8(Operation.INSERT))
        return replace(events, operations=operations)
    return replace(events, is_skipped=is_skipped | is_unused)
