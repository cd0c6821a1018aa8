"""The only interpreter of `op` and `old`: converts an `EventBatch` to what a sketch or a table takes.

Rows are validated here. Invalid data never raises, and the result for an event does not depend on its batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sketches.dynamic.encoding import find_row_errors
from sketches.dynamic.settings import create_settings
from streamproc.batches import NO_TIMESTAMP, EventBatch, Operation, take_column
from streamproc.config_tables import PointSettings
from streamproc.pipeline.events.id_lengths import record_long_ids

# Takes (n, dim) points and optional (n,) weights. Returns the reason for each row that a sketch cannot store.
type RowValidator = Callable[[np.ndarray, np.ndarray | None], dict[int, str]]

REPLICA_IDENTITY_REMEDY = "run ALTER TABLE ... REPLICA IDENTITY FULL, and take a new snapshot"
MISSING_POINT_REASON = "the record has no coordinates, and its id has no point from an earlier record"
_INSERTS_ONLY = 'a window takes only insertions, which expire; to delete, use mode = "events" or "table"'


class SignedItems(NamedTuple):
    """The arguments of `Sketch.update`: one item per valid event, followed by the old point of each update.

    `rows` holds the index of each item's event.
    """

    X: np.ndarray
    signs: np.ndarray
    ids: pa.Array | None
    weights: np.ndarray | None
    groups: pa.Array | None
    rows: np.ndarray
    partition_keys: pa.Array | None = None
    timestamps: np.ndarray | None = None


class TableChanges(NamedTuple):
    """The arguments of `SketchTable.apply`: upserts and deletions by id, in order.

    `rows` holds the index of each change's event. Where `is_lifecycle` is set, a NaN weight, a null group and a
    null partition key mean that the id keeps its value.
    """

    rows: np.ndarray
    ids: pa.Array
    X: np.ndarray
    deleted: np.ndarray
    weights: np.ndarray | None
    groups: pa.Array | None
    keep: np.ndarray | None
    partition_keys: pa.Array | None = None
    timestamps: np.ndarray | None = None
    is_lifecycle: np.ndarray | None = None


def create_row_validator(settings: PointSettings) -> RowValidator:
    """Return the equivalent of `Sketch.problems` for callers that have no sketch. It does not load numba."""
    sketch_settings = create_settings(**settings.get_sketch_options())
    return lambda X, weights: find_row_errors(X, sketch_settings, None, settings.columns, weights)


def derive_signed_items(
    events: EventBatch,
    settings: PointSettings,
    validate: RowValidator,
    *,
    inserts_only: bool = False,
) -> tuple[SignedItems, dict[int, str]]:
    """Convert insertions, deletions and updates to signed items. An update gives two items or none.

    Args:
        events: The events.
        settings: The stream's `[points]` settings.
        validate: Usually `Sketch.problems`.
        inserts_only: Whether deletions and updates are invalid, as in a window.

    Returns:
        The items of the valid events, and the reason for each invalid event by its index.
    """
    errors = _read_error_column(events.errors)
    record_long_ids(events.ids, settings, errors)
    _check_operations(events, (Operation.UNKNOWN, Operation.UPSERT), "insert, delete or update", errors)
    if inserts_only:
        _record_row_errors(events.match_operation(Operation.DELETE, Operation.UPDATE), _INSERTS_ONLY, errors)
    X, weights, groups = _validate_values(events, settings, validate, errors, ignored=events.is_skipped)
    if events.old_points is not None:
        has_old_point = True if events.has_old_point is None else events.has_old_point
        reason = '`old` is given without an `op`; add "op": "update"'
        _record_row_errors(events.match_operation(Operation.UNSPECIFIED) & has_old_point, reason, errors)

    signs = 1 - 2 * events.match_operation(Operation.DELETE).view(np.int8)
    rows, partition_keys = np.arange(len(events)), events.partition_keys
    updates = np.flatnonzero(events.match_operation(Operation.UPDATE))
    if len(updates) and not inserts_only:
        old_errors: dict[int, str] = {}
        removals = build_removals(events.take(updates), settings)
        old_X, old_weights, old_groups = _validate_values(removals, settings, validate, old_errors, "old")
        for index, reason in old_errors.items():
            errors.setdefault(int(updates[index]), f"in the update's old point: {reason}")
        X, rows = np.concatenate([X, old_X]), np.concatenate([rows, updates])
        signs = np.concatenate([signs, np.full(len(updates), -1, np.int8)])
        weights, groups = _concatenate_weights(weights, old_weights), _concatenate_labels(groups, old_groups)
        partition_keys = _concatenate_labels(partition_keys, removals.partition_keys)

    if errors or events.is_skipped is not None:
        is_valid = np.ones(len(events), bool) if events.is_skipped is None else ~events.is_skipped
        errors = {row: reason for row, reason in errors.items() if is_valid[row]}
        is_valid[list(errors)] = False
        valid = np.flatnonzero(is_valid[rows])
        X, signs, rows = X.take(valid, axis=0), signs[valid], rows[valid]
        weights, groups = take_column(weights, valid), take_column(groups, valid)
        partition_keys = take_column(partition_keys, valid)
    ids = take_column(events.ids, rows) if len(rows) < len(events) or len(updates) else events.ids
    timestamps = take_column(events.timestamps, rows)
    return SignedItems(X, signs, ids, weights, groups, rows, partition_keys, timestamps), errors


def derive_table_changes(
    events: EventBatch, settings: PointSettings, validate: RowValidator, id_field: str = "id"
) -> tuple[TableChanges, dict[int, str]]:
    """Convert events to upserts and deletions by id.

    An invalid event deletes the point of its id, because compaction will remove the record that set that point.
    An event whose timestamp is missing cannot be ordered, so it changes nothing.

    Args:
        events: The events.
        settings: The stream's `[points]` settings.
        validate: Usually `Sketch.problems`.
        id_field: The name of the id field, for error messages.

    Returns:
        One change per event that has an id and can be ordered, and the reason for each invalid event by its index.
    """
    event_count = len(events)
    errors = _read_error_column(events.errors)
    ids = pa.nulls(event_count, pa.int64()) if events.ids is None else events.ids
    if ids.null_count:
        reason = f"there is no id; in table mode, give each record the field `{id_field}` or a key"
        _record_row_errors(np.asarray(ids.is_null()), reason, errors)
    record_long_ids(events.ids, settings, errors)
    _check_operations(events, (Operation.UNKNOWN,), "insert, update, upsert or delete", errors)

    deleted = events.match_operation(Operation.DELETE)
    X, weights, groups = _validate_values(events, settings, validate, errors, ignored=deleted)
    deleted[list(errors)] = True
    if events.is_lifecycle is not None:
        weights, groups = _restore_missing_attributes(events, events.is_lifecycle & ~deleted, weights, groups)
    changes = TableChanges(
        np.arange(event_count),
        ids,
        X,
        deleted,
        weights,
        groups,
        events.keep,
        events.partition_keys,
        events.timestamps,
        events.is_lifecycle,
    )
    is_omitted = np.asarray(ids.is_null()) if ids.null_count else np.False_
    if events.timestamps is not None:
        is_omitted = is_omitted | (events.timestamps == NO_TIMESTAMP)
    if is_omitted.any():
        rows = np.flatnonzero(~is_omitted)
        changes = TableChanges._make(take_column(column, rows) for column in changes)
    return changes, errors


def describe_missing_point(changes: TableChanges, index: int) -> str:
    """Return the reason to reject the change at `index`, which keeps coordinates of an id that has no point."""
    if changes.is_lifecycle is not None and changes.is_lifecycle[index]:
        return MISSING_POINT_REASON
    return f"the record leaves coordinates unchanged, but its id has no point; {REPLICA_IDENTITY_REMEDY}"


def split_updates(events: EventBatch, settings: PointSettings) -> tuple[EventBatch, np.ndarray]:
    """Replace each update by a deletion of its old point followed by an insertion of its new point.

    Nothing is validated. Returns the new events, and for each the index of the event that it came from.
    """
    is_update = events.match_operation(Operation.UPDATE)
    updates, rows = np.flatnonzero(is_update), np.arange(len(events))
    if not len(updates):
        return events, rows
    removals = build_removals(events.take(updates), settings)
    is_deletion = np.concatenate([np.ones(len(updates), bool), events.match_operation(Operation.DELETE)])
    rows = np.concatenate([updates, rows])
    combined = EventBatch(
        np.concatenate([removals.points, events.points]),
        np.where(is_deletion, np.int8(Operation.DELETE), np.int8(Operation.INSERT)),
        take_column(events.ids, rows),
        _concatenate_weights(removals.weights, events.weights),
        _concatenate_labels(removals.groups, events.groups),
        timestamps=take_column(events.timestamps, rows),
        partition_keys=_concatenate_labels(removals.partition_keys, events.partition_keys),
        is_skipped=take_column(events.is_skipped, rows),
        raw_fields=take_column(events.raw_fields, rows),
    )
    order = np.argsort(rows, kind="stable")
    return combined.take(order), rows[order]


def find_incomplete_removal(events: EventBatch) -> int | None:
    """Return the index of the first deletion or update that does not state the point that it removes, if any."""
    if events.operations is None:
        return None
    deletions = np.flatnonzero(events.match_operation(Operation.DELETE))
    updates = np.flatnonzero(events.match_operation(Operation.UPDATE))
    is_incomplete = np.isnan(events.points[deletions]).all(axis=1)
    if events.weights is not None:
        is_incomplete |= np.isnan(events.weights[deletions])
    if events.old_points is not None:
        updates = updates[np.isnan(events.old_points[updates]).all(axis=1)]
    return min([*deletions[is_incomplete][:1].tolist(), *updates[:1].tolist()], default=None)


def build_removals(updates: EventBatch, settings: PointSettings) -> EventBatch:
    """Return the points that `updates` remove. A weight, group or key that an update does not state is unchanged."""
    points, has_point = updates.old_points, updates.has_old_point
    if points is None:
        points, has_point = np.full(updates.points.shape, np.nan), np.zeros(len(updates), bool)
    weights, groups = updates.weights, updates.groups
    if settings.columns and settings.weight in settings.columns:
        weights = _fill_missing(points, settings)[:, settings.columns.index(settings.weight)].astype(
            np.float64
        )
    elif weights is not None and updates.old_weights is not None:
        weights = np.where(np.isnan(updates.old_weights), weights, updates.old_weights)
    if updates.old_groups is not None:
        old_groups = updates.old_groups.cast(pa.large_string())
        groups = old_groups if groups is None else old_groups.fill_null(groups.cast(pa.large_string()))
    partition_keys = updates.partition_keys
    if partition_keys is not None and updates.old_partition_keys is not None:
        partition_keys = updates.old_partition_keys.fill_null(partition_keys)
    return EventBatch(
        points,
        weights=weights,
        groups=groups,
        has_point=has_point,
        value_errors=updates.old_errors,
        partition_keys=partition_keys,
    )


def _restore_missing_attributes(
    events: EventBatch, is_lifecycle: np.ndarray, weights: np.ndarray | None, groups: pa.Array | None
) -> tuple[np.ndarray | None, pa.Array | None]:
    """Replace the defaults in `weights` and `groups` by NaN and null where a lifecycle event has no value."""
    if weights is not None:
        weights = np.where(is_lifecycle, np.nan if events.weights is None else events.weights, weights)
    if groups is not None:
        is_missing = is_lifecycle & (events.groups is None or np.asarray(events.groups.is_null()))
        groups = groups.take(pa.array(np.arange(len(events)), mask=is_missing))
    return weights, groups


def _validate_values(
    events: EventBatch,
    settings: PointSettings,
    validate: RowValidator,
    errors: dict[int, str],
    point_field: str | None = None,
    ignored: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray | None, pa.Array | None]:
    """Return the points, weights and groups with defaults applied, and add the invalid rows to `errors`.

    `point_field` overrides the name of the coordinates in messages. Rows in the mask `ignored` are not validated.
    """
    is_checked = np.ones(len(events), bool) if ignored is None else ~ignored
    if events.value_errors is not None:
        for row, reason in _read_error_column(np.where(is_checked, events.value_errors, "")).items():
            errors.setdefault(row, reason)
    if events.has_point is not None:
        name = point_field or (settings.columns[0] if settings.columns else settings.vector or "point")
        _record_row_errors(is_checked & ~events.has_point, f"`{name}` is missing", errors)

    # 1.0 is a placeholder that is a valid coordinate and weight under all settings.
    X = events.points if events.keep is None else np.where(events.keep, 1.0, events.points)
    if has_ignored := not is_checked.all():
        X = np.where(is_checked[:, None], X, 1.0)
    X = _fill_missing(X, settings)
    weights = groups = None
    if settings.weight is not None:
        weights = np.full(len(events), np.nan) if events.weights is None else events.weights
        weights = np.where(is_checked, weights, 1.0) if has_ignored else weights
        if events.is_lifecycle is not None:
            weights = np.where(events.is_lifecycle & np.isnan(weights), 1.0, weights)
        _record_row_errors(np.isnan(weights), f"the weight `{settings.weight}` has no value", errors)
    if settings.group is not None:
        groups = pa.nulls(len(events)) if events.groups is None else events.groups
        groups = groups.cast(pa.large_string()).fill_null("") if groups.null_count else groups

    reasons = validate(X, weights)
    if rows := [row for row in reasons if row not in errors]:
        is_missing = np.isnan(X[rows])
        first_missing = np.where(is_missing.any(axis=1), is_missing.argmax(axis=1), -1)
        for row, column in zip(rows, first_missing.tolist(), strict=True):
            errors[row] = reasons[row] if column < 0 else _describe_missing_coordinate(column, settings)
    return X, weights, groups


def _describe_missing_coordinate(column: int, settings: PointSettings) -> str:
    name = f"`{settings.columns[column]}`" if settings.columns else f"coordinate {column}"
    return f"{name} has no value (null or NaN); give one, or set `fill`"


def _fill_missing(X: np.ndarray, settings: PointSettings) -> np.ndarray:
    if settings.fill is not None and (is_missing := np.isnan(X)).any():
        return np.where(is_missing, np.array(settings.fill), X)
    return X


def _check_operations(
    events: EventBatch, invalid: tuple[Operation, ...], choices: str, errors: dict[int, str]
) -> None:
    if events.operations is None or not len(rows := np.flatnonzero(events.match_operation(*invalid))):
        return
    if events.operation_names is None:
        names = [Operation(code).name for code in events.operations[rows].tolist()]
    else:
        names = events.operation_names.take(rows).to_pylist()
    for row, name in zip(rows.tolist(), names, strict=True):
        errors.setdefault(row, f"unknown op {name.strip().lower()[:40]!r}; use {choices}")


def _read_error_column(column: np.ndarray | None) -> dict[int, str]:
    if column is None:
        return {}
    rows = np.flatnonzero(column)
    return dict(zip(rows.tolist(), column[rows].tolist(), strict=True))


def _record_row_errors(mask: np.ndarray, reason: str, errors: dict[int, str]) -> None:
    for row in np.flatnonzero(mask).tolist():
        errors.setdefault(row, reason)


def _concatenate_weights(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return None if first is None or second is None else np.concatenate([first, second])


def _concatenate_labels(first: pa.Array | None, second: pa.Array | None) -> pa.Array | None:
    if first is None or second is None:
        return None
    return pa.concat_arrays([first.cast(pa.large_string()), second.cast(pa.large_string())])
