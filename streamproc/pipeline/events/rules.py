"""Applies `timestamp`, `key_by`, `where` and `delete_when` to events, from Kafka and from files alike.

The conditions are data, evaluated a column at a time. Rows are never removed or reordered here.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import NO_TIMESTAMP, EventBatch, Operation
from streamproc.conditions import Condition
from streamproc.config import Config
from streamproc.pipeline.events.field_values import build_field_column, convert_to_numbers, convert_to_text
from streamproc.pipeline.events.operations import build_removals
from streamproc.pipeline.events.timestamps import describe_invalid_timestamp, parse_timestamps

# One column for each of `Config.extra_fields`, by path.
type Fields = Mapping[str, pa.Array]

_BOOLEAN_TEXTS = {True: ("true", "True", "TRUE", "t", "1"), False: ("false", "False", "FALSE", "f", "0")}
_MAX_EXACT_INTEGER = 2**53
_NO_RECORD_TIMESTAMP = "the Kafka record has no timestamp; name a field with `timestamp` under [records]"


def interpret_fields(
    events: EventBatch,
    fields: Fields,
    config: Config,
    old_fields: Fields | None = None,
    record_timestamps: np.ndarray | None = None,
) -> EventBatch:
    """Return `events` with their timestamps and partition keys, and with the rules applied.

    Args:
        events: The decoded events.
        fields: Their field values. A path that is absent is null in every row.
        config: The stream's configuration.
        old_fields: The field values that updates replace. A path that is absent is unchanged in every row.
        record_timestamps: (n,) Unix milliseconds of each event's Kafka record, if the stream uses event time.
    """
    if not (paths := config.extra_fields) and record_timestamps is None:
        return events
    fields = {path: fields[path] if path in fields else pa.nulls(len(events)) for path in paths}
    events = _assign_timestamps(events, fields, config, record_timestamps)
    if config.key_by is not None:
        old_keys = (old_fields or {}).get(config.key_by)
        events = replace(
            events,
            partition_keys=convert_to_text(fields[config.key_by]),
            old_partition_keys=None if old_keys is None else convert_to_text(old_keys),
        )
    if config.records.has_rules:
        if (
            "op" in paths and events.operations is not None
        ):  # the rules define the meaning of its other values
            events = _set_operation(events, events.match_operation(Operation.UNKNOWN), Operation.UNSPECIFIED)
        if config.mode_traits.requires_ids:
            events = _apply_table_rules(events, fields, config)
        else:
            events = _apply_event_rules(events, fields, fields | dict(old_fields or {}), config)
    return events if config.key_by is None else _require_keys(events, config.key_by)


def match_conditions(conditions: Mapping[str, Condition], fields: Fields, row_count: int) -> np.ndarray:
    """Return (row_count,) booleans, True where `fields` meet all `conditions`. Null meets no condition."""
    is_match = np.ones(row_count, bool)
    for path, condition in conditions.items():
        is_match &= _match_condition(condition, fields[path])
    return is_match


def _match_condition(condition: Condition, column: pa.Array) -> np.ndarray:
    if isinstance(condition, dict):
        values = convert_to_numbers(column)
        return (values >= float(condition.get("min", -math.inf))) & (
            values <= float(condition.get("max", math.inf))
        )
    texts = convert_to_text(build_field_column(condition)).to_pylist()
    texts += [text for value in condition if isinstance(value, bool) for text in _BOOLEAN_TEXTS[value]]
    is_match = np.asarray(pc.is_in(convert_to_text(column), pa.array(texts, pa.large_string())))
    # A number also matches its other spellings, such as "3.0", unless distinct integers would be equal as floats.
    numbers = [
        value for value in condition if not isinstance(value, str | bool) and abs(value) < _MAX_EXACT_INTEGER
    ]
    return is_match | np.isin(convert_to_numbers(column), numbers) if numbers else is_match


def _assign_timestamps(
    events: EventBatch, fields: Fields, config: Config, record_timestamps: np.ndarray | None
) -> EventBatch:
    if record_timestamps is not None:
        record_timestamps = np.maximum(record_timestamps, NO_TIMESTAMP)
    if (path := config.records.timestamp) is None:
        if record_timestamps is None:
            return events
        errors = _add_errors(events.errors, record_timestamps == NO_TIMESTAMP, _NO_RECORD_TIMESTAMP)
        return replace(events, timestamps=record_timestamps, errors=errors)
    timestamps, errors = parse_timestamps(fields[path]), events.errors
    if (is_invalid := timestamps == NO_TIMESTAMP).any():
        text = convert_to_text(fields[path])
        if record_timestamps is not None and config.mode_traits.requires_ids:  # a tombstone has no fields
            is_bare_deletion = events.match_operation(Operation.DELETE) & np.asarray(text.is_null())
            timestamps = np.where(is_bare_deletion, record_timestamps, timestamps)
            is_invalid = timestamps == NO_TIMESTAMP
        reasons = np.full(len(events), None)
        reasons[is_invalid] = [
            describe_invalid_timestamp(path, value) for value in text.filter(is_invalid).to_pylist()
        ]
        errors = _add_errors(errors, is_invalid, reasons)
    return replace(events, timestamps=timestamps, errors=errors)


def _match_deletions(fields: Fields, config: Config, row_count: int) -> np.ndarray:
    conditions = config.records.delete_when
    return match_conditions(conditions, fields, row_count) if conditions else np.zeros(row_count, bool)


def _apply_table_rules(events: EventBatch, fields: Fields, config: Config) -> EventBatch:
    is_live = match_conditions(config.records.where, fields, len(events))
    events = _set_operation(
        events, ~is_live | _match_deletions(fields, config, len(events)), Operation.DELETE
    )
    if config.records.format == "debezium":  # a change record has the whole row, so null coordinates are NULL
        return events
    is_lifecycle = np.isnan(events.points).all(axis=1) & ~events.match_operation(Operation.DELETE)
    if events.value_errors is not None:
        is_lifecycle &= ~events.value_errors.astype(bool)
    if not is_lifecycle.any():
        return events
    return replace(
        events,
        is_lifecycle=is_lifecycle,
        keep=np.repeat(is_lifecycle[:, None], events.points.shape[1], axis=1),
        has_point=None if events.has_point is None else events.has_point | is_lifecycle,
    )


def _apply_event_rules(events: EventBatch, fields: Fields, old_fields: Fields, config: Config) -> EventBatch:
    where, row_count = config.records.where, len(events)
    is_deletion = _match_deletions(fields, config, row_count)
    is_live = match_conditions(where, fields, row_count) & ~is_deletion
    is_update = events.match_operation(Operation.UPDATE)
    if "update" not in config.mode_traits.allowed_operations:
        is_update[:] = False
    is_applied = is_live.copy()
    if (is_deletion := is_deletion & ~is_update).any():
        # The fields that mark a deletion have changed since the insertion, so `where` cannot test them.
        unchanged = {path: where[path] for path in where.keys() - config.records.delete_when.keys()}
        is_applied |= is_deletion & match_conditions(unchanged, fields, row_count)
        events = _set_operation(events, is_deletion, Operation.DELETE)
    if is_update.any():
        was_live = is_update & match_conditions(where, old_fields, row_count)
        was_live &= ~_match_deletions(old_fields, config, row_count)
        is_applied |= was_live
        events = _set_operation(events, is_update & is_live & ~was_live, Operation.INSERT)
        events = _convert_to_removals(events, was_live & ~is_live, config)
    return events if is_applied.all() else replace(events, is_skipped=~is_applied)


def _convert_to_removals(events: EventBatch, mask: np.ndarray, config: Config) -> EventBatch:
    """Replace each update in `mask` by the deletion of its old point."""
    if not mask.any():
        return events
    old = build_removals(events, config.points)

    def select(old_column: np.ndarray | None, column: np.ndarray | None, default: object) -> np.ndarray:
        first, second = (
            np.full(len(mask), default) if each is None else each for each in (old_column, column)
        )
        return np.where(mask, first, second)

    def select_labels(old_labels: pa.Array | None, labels: pa.Array | None) -> pa.Array | None:
        if old_labels is None:
            return labels
        return pc.if_else(
            mask, convert_to_text(old_labels), None if labels is None else convert_to_text(labels)
        )

    value_errors = select(old.value_errors, events.value_errors, None)
    if old.has_point is not None:
        value_errors[mask & ~old.has_point] = "in the update's old point: `old` is missing"
    return replace(
        _set_operation(events, mask, Operation.DELETE),
        points=np.where(mask[:, None], old.points, events.points),
        weights=select(old.weights, events.weights, np.nan) if config.points.weight else None,
        groups=select_labels(old.groups, events.groups),
        partition_keys=select_labels(events.old_partition_keys, events.partition_keys),
        has_point=select(old.has_point, events.has_point, True),
        value_errors=value_errors,
    )


def _require_keys(events: EventBatch, key_by: str) -> EventBatch:
    reason = f"the key `{key_by}` has no value; give it text or a number"
    value_errors, old_errors = events.value_errors, events.old_errors
    if events.partition_keys is not None and events.partition_keys.null_count:
        is_missing = np.asarray(events.partition_keys.is_null())
        if events.is_lifecycle is not None:
            is_missing = is_missing & ~events.is_lifecycle
        value_errors = _add_errors(value_errors, is_missing, reason)
    if events.old_partition_keys is not None and events.old_partition_keys.null_count:
        old_errors = _add_errors(old_errors, np.asarray(events.old_partition_keys.is_null()), reason)
    return replace(events, value_errors=value_errors, old_errors=old_errors)


def _set_operation(events: EventBatch, mask: np.ndarray, operation: Operation) -> EventBatch:
    if not mask.any():
        return events
    operations = np.zeros(len(events), np.int8) if events.operations is None else events.operations
    return replace(events, operations=np.where(mask, np.int8(operation), operations))


def _add_errors(column: np.ndarray | None, mask: np.ndarray, reasons: str | np.ndarray) -> np.ndarray | None:
    """Return the error `column` with `reasons` in those rows of `mask` that have no error yet."""
    if not mask.any():
        return column
    column = np.full(len(mask), None) if column is None else column
    return np.where(mask & ~column.astype(bool), np.asarray(reasons, object), column)
