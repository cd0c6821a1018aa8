"""Validation of the fields that `key_by`, `timestamp`, `where` and `delete_when` read from a client's rows."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from sketches.keyed.keys import find_invalid_keys
from streamproc.batches import NO_TIMESTAMP, EventBatch
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.events.timestamps import describe_invalid_timestamp, parse_timestamps

type Columns = Mapping[str, pa.Array]


def add_extra_fields(events: EventBatch, columns: Columns, config: Config) -> EventBatch:
    """Return `events` with their keys and timestamps, and with the values that the worker's rules read.

    Args:
        events: Valid insertions, or deletions that state their points.
        columns: The values that the caller gave for `config.extra_fields`, by path.
        config: The stream's configuration.

    Raises:
        UserError: A key, a timestamp or a field of `where` is missing or invalid.
    """
    if not config.extra_fields or not len(events):
        return events
    records, columns = config.records, _get_event_columns(events, config) | dict(columns)
    if key_by := config.key_by:
        if key_by not in columns:
            raise UserError(
                f"this stream has one clustering for each key; give keys=, or a column `{key_by}`"
            )
        events = replace(events, partition_keys=validate_keys(columns[key_by]))
    if records.timestamp:
        if records.timestamp not in columns:
            raise UserError(
                f"this stream uses event times; give timestamps=, or a column `{records.timestamp}`"
            )
        events = add_timestamps(events, columns[records.timestamp], records.timestamp)
    if missing_paths := [path for path in records.where if path not in (*columns, "op")]:
        raise UserError(
            f"`where` would exclude every row without the field `{missing_paths[0]}`; give a frame with that column"
        )
    # The worker rejects a frame that lacks a rule's column. `op` is not overwritten, as it holds the operation.
    no_values = pa.nulls(len(events), pa.string())
    paths = [path for path in (*records.where, *records.delete_when) if path != "op"]
    rule_columns = {path: columns.get(path, no_values) for path in paths}
    if not rule_columns:
        return events
    return replace(events, raw_fields=pa.StructArray.from_arrays(rule_columns.values(), list(rule_columns)))


def validate_keys(keys: pa.Array) -> pa.Array:
    """Return `keys` as text, or raise `UserError` for the first that is missing or too long."""
    if errors := find_invalid_keys(keys, len(keys)):
        raise UserError(f"row {min(errors)}: {errors[min(errors)]}. Nothing was sent")
    return keys.cast(pa.large_string())


def add_timestamps(events: EventBatch, column: pa.Array, field: str) -> EventBatch:
    """Return `events` with the event times in `column`, or raise `UserError` for the first that is invalid."""
    timestamps = parse_timestamps(column)
    if (is_invalid := timestamps == NO_TIMESTAMP).any():
        value = column[row := int(is_invalid.argmax())]
        reason = describe_invalid_timestamp(field, str(value) if value.is_valid else None)
        raise UserError(f"row {row}: {reason}. Nothing was sent")
    return replace(events, timestamps=timestamps)


def _get_event_columns(events: EventBatch, config: Config) -> dict[str, pa.Array]:
    """Return the extra fields that are also the id, the weight, the group or a coordinate."""
    points = config.points
    columns = {config.records.id: events.ids, points.weight: events.weights, points.group: events.groups}
    columns |= dict(zip(points.columns or (), events.points.T, strict=False))
    return {path: pa.array(columns[path]) for path in config.extra_fields if columns.get(path) is not None}
