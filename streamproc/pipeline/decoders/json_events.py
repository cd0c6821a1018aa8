"""Decodes JSON events, with or without Kafka Connect's wrapper, and takes their ids from keys in table mode.

Kafka compacts by key and a tombstone has only a key, so in table mode the key determines the id. A record whose id
field differs from its key is rejected: using the field would make its tombstone miss the point, and using the key
would silently merge all the points of a producer that keys by region.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import (
    DecodedPart,
    EventBatch,
    Operation,
    Reject,
    build_error_column,
    concatenate_events,
    take_column,
)
from streamproc.config import Config
from streamproc.pipeline.decoders.arrow import is_frame
from streamproc.pipeline.decoders.connect import split_wrapper, unwrap_events
from streamproc.pipeline.decoders.fields import convert_key_to_id, convert_keys_to_ids, parse_key
from streamproc.pipeline.decoders.json_parser import EventLayout, ParsedEvents, extract_id, parse_events
from streamproc.pipeline.events.rules import interpret_fields

_DELETION = b'{"op":"delete"}'


def decode_events(
    values: Sequence[object],
    keys: Sequence[object] | None,
    config: Config,
    timestamps: np.ndarray | None = None,
) -> tuple[DecodedPart, list[Reject]]:
    """Return the events in `values`, and a reject for each value that cannot be parsed.

    Args:
        values: JSON text, None for a tombstone, or dicts from Avro or Protobuf.
        keys: One key per value, or None if keys are ignored.
        config: The stream's configuration.
        timestamps: The timestamp of each Kafka record, if the stream uses event time.

    In table mode, an unparseable record whose id is known also gives a deletion of that id.
    """
    layout = _build_layout(config)
    is_table = config.mode_traits.requires_ids
    # A configuration can also name the wrapper's own fields, as in columns = ["payload.x"].
    paths = (
        *(layout.columns or (layout.point,)),
        layout.id,
        layout.weight,
        layout.group,
        *layout.extra_fields,
    )
    may_unwrap = not any(path.partition(".")[0] in ("schema", "payload") for path in paths if path)

    def parse_values(values: Sequence[object]) -> ParsedEvents:
        if is_table and None in values:
            values = [_DELETION if value is None else value for value in values]
        return parse_events(values, layout)

    # A wrapper has no coordinates of its own, so only the records without a point need to be examined.
    is_wrapped = may_unwrap and bool(values) and split_wrapper(values[0]) is not None
    if not is_wrapped:
        part, rejects, fields, old_fields = parse_values(values)
        is_wrapped = may_unwrap and any(
            split_wrapper(values[i]) for i in _find_wrapper_candidates(part, rejects)
        )
    if is_wrapped:
        values = unwrap_events(values)
        part, rejects, fields, old_fields = parse_values(values)
    if is_table:
        part = _assign_ids(part, keys, layout, config.records.id_from != "key")
    event_timestamps = take_column(timestamps, part.record_indices)
    part = part._replace(events=interpret_fields(part.events, fields, config, old_fields, event_timestamps))
    if is_table:
        part = _add_deletions(part, _find_rejected_ids(rejects, values, keys, layout, config), timestamps)
    return part, rejects


def _build_layout(config: Config) -> EventLayout:
    points, is_table = config.points, config.mode_traits.requires_ids
    return EventLayout(
        points.dim,
        points.columns,
        id=config.records.id,
        point=points.vector or "point",
        old=None if is_table else "old",
        weight=points.weight,
        group=points.group,
        allows_missing=is_table or points.fill is not None or config.records.has_rules,
        extra_fields=config.extra_fields,
    )


def _find_wrapper_candidates(part: DecodedPart, rejects: list[Reject]) -> list[int]:
    """Return the indices of the records that failed to parse, or that have neither a point nor an `op`."""
    indices = [reject.index for reject in rejects]
    if part.events.has_point is not None:
        is_empty = ~part.events.has_point & part.events.match_operation(Operation.UNSPECIFIED)
        indices += part.record_indices[is_empty].tolist()
    return indices


def _assign_ids(
    part: DecodedPart, keys: Sequence[object] | None, layout: EventLayout, uses_id_field: bool
) -> DecodedPart:
    events, record_indices = part.events, part.record_indices
    ids, errors = events.ids if uses_id_field else None, {}
    if keys is not None and any(key is not None for key in keys):
        key_ids = convert_keys_to_ids(keys)
        key_ids = key_ids.take(record_indices) if len(events) < len(keys) else key_ids
        if ids is None:
            ids = key_ids
        else:
            ids = ids.cast(pa.large_string())
            errors = _find_id_conflicts(ids, key_ids, keys, record_indices, layout.id)
            ids = pc.coalesce(key_ids, ids)
    return part._replace(events=replace(events, ids=ids, errors=build_error_column(errors, len(events))))


def _find_id_conflicts(
    field_ids: pa.Array, key_ids: pa.Array, keys: Sequence[object], record_indices: np.ndarray, id_field: str
) -> dict[int, str]:
    """Return the reason for each event whose key neither equals its id nor has the id as one of its fields."""
    differs = pc.not_equal(field_ids, key_ids).fill_null(False)
    rows = np.flatnonzero(np.asarray(differs)).tolist()
    errors = {}
    for row, field_id, key_id in zip(
        rows, field_ids.filter(differs).to_pylist(), key_ids.filter(differs).to_pylist(), strict=True
    ):
        key_fields = parse_key(keys[record_indices[row]])
        if not (
            isinstance(key_fields, dict) and str(key_fields.get(id_field.rpartition(".")[2])) == field_id
        ):
            errors[row] = (
                f"the key is {key_id[:60]!r} but `{id_field}` is {field_id[:60]!r}, so a tombstone would not "
                'delete this point; make them equal, or set id_from = "key" or "field" under [records]'
            )
    return errors


def _find_rejected_ids(
    rejects: list[Reject],
    values: Sequence[object],
    keys: Sequence[object] | None,
    layout: EventLayout,
    config: Config,
) -> dict[int, str]:
    """Return the id of each rejected record that has a readable one, by record index. Frames are skipped."""
    ids = {}
    for index, _ in rejects:
        if not is_frame(values[index]):
            event_id = None if keys is None else convert_key_to_id(keys[index])
            if event_id is None and config.records.id_from != "key":
                event_id = extract_id(values[index], layout)
            if event_id is not None:
                ids[index] = event_id
    return ids


def _add_deletions(
    part: DecodedPart, deleted_ids: dict[int, str], timestamps: np.ndarray | None
) -> DecodedPart:
    """Insert a deletion for each of `deleted_ids`, at the position of its record index."""
    if not deleted_ids:
        return part
    events, deletion_count = part.events, len(deleted_ids)
    deletions = EventBatch(
        np.full((deletion_count, events.points.shape[1]), np.nan),
        np.full(deletion_count, Operation.DELETE, np.int8),
        pa.array(deleted_ids.values(), pa.large_string()),
        has_point=np.zeros(deletion_count, bool),
        timestamps=take_column(timestamps, np.array(list(deleted_ids))),
    )
    record_indices = np.concatenate([part.record_indices, list(deleted_ids)])
    order = np.argsort(record_indices)
    return DecodedPart(concatenate_events(events, deletions).take(order), record_indices[order])
