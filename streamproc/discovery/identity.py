"""Inference of the field that identifies a record's entity, and of how it relates to the record's key."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from streamproc.discovery.rows import SampledRow
from streamproc.files.identifiers import is_id_name

MIN_MATCHING_SHARE = 0.95  # allows for a few malformed records
MAX_STATE_COUNT = 12


class RecordIdentity(NamedTuple):
    """Where the ids of a topic are.

    Attributes:
        field: The field that holds the id, if there is one.
        id_from: The value for `records.id_from`, or None if the records have no ids.
        key_field: The field whose values equal the keys, if there is one.
        has_repeats: Whether some id has several records.
        spans_partitions: Whether some id has records in several partitions.
    """

    field: str | None
    id_from: Literal["either", "key", "field"] | None
    key_field: str | None
    has_repeats: bool
    spans_partitions: bool


def infer_identity(rows: Sequence[SampledRow], id_field: str | None, keys_are_ids: bool) -> RecordIdentity:
    """Choose the source of the ids.

    Args:
        rows: The sample.
        id_field: The field that the user named, if any.
        keys_are_ids: Whether the topic deletes by key, through compaction or tombstones.
    """
    paths = list(dict.fromkeys(path for row in rows for path in row.fields))
    keyed_rows = [row for row in rows if row.key is not None]
    key_fields = [path for path in paths if keyed_rows and _equals_key(keyed_rows, path)]
    if id_field is None:
        candidates = [path for path in paths if is_id_name(path) and _is_always_present(rows, path)]
        candidates.sort(key=lambda path: (path not in key_fields, path != "id", -_count_values(rows, path)))
        id_field = next(iter(key_fields if keys_are_ids and keyed_rows else candidates), None)
    id_from: Literal["either", "key", "field"] | None
    if id_field is not None:
        id_from = "either" if id_field in key_fields or not keyed_rows else "field"
    elif keyed_rows and (keys_are_ids or not key_fields):
        id_from = "key"
    else:
        id_from = None
    partitions_by_id = defaultdict(list)
    for row in rows if id_from else ():
        if (row_id := _get_id(row, id_field)) is not None:
            partitions_by_id[row_id].append(row.partition)
    # A producer's retries duplicate a few records even where every event has its own id.
    has_repeats = len(partitions_by_id) < MIN_MATCHING_SHARE * sum(map(len, partitions_by_id.values()))
    spans_partitions = any(len(set(partitions)) > 1 for partitions in partitions_by_id.values())
    return RecordIdentity(id_field, id_from, next(iter(key_fields), None), has_repeats, spans_partitions)


def find_state_field(rows: Sequence[SampledRow], id_field: str | None) -> tuple[str, list[str]] | None:
    """Return a text field with few values that changes between the records of an id, and its values."""
    for path in dict.fromkeys(path for row in rows for path in row.fields if path != "op"):
        pairs = [
            (_get_id(row, id_field), value) for row in rows if isinstance(value := row.fields.get(path), str)
        ]
        states = list(dict.fromkeys(value for _, value in pairs))
        if len(states) <= MAX_STATE_COUNT and len(set(pairs)) > len(dict(pairs)):
            return path, states
    return None


def _get_id(row: SampledRow, id_field: str | None) -> str | None:
    value = row.key if id_field is None else row.fields.get(id_field)
    return None if value is None else str(value)


def _equals_key(rows: Sequence[SampledRow], path: str) -> bool:
    return sum(_get_id(row, path) == row.key for row in rows) >= MIN_MATCHING_SHARE * len(rows)


def _is_always_present(rows: Sequence[SampledRow], path: str) -> bool:
    return sum(row.fields.get(path) is not None for row in rows) >= MIN_MATCHING_SHARE * len(rows)


def _count_values(rows: Sequence[SampledRow], path: str) -> int:
    return len({_get_id(row, path) for row in rows})
