"""Applies `where` and `delete_when` before a file's mode is known, so that only matching rows shape its settings."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import EventBatch, Operation
from streamproc.column_names import format_names, normalize_name
from streamproc.conditions import Condition
from streamproc.config import Config, make_config
from streamproc.errors import UserError
from streamproc.files.source import RowBatch
from streamproc.pipeline.events.field_values import convert_to_text
from streamproc.pipeline.events.rules import interpret_fields

_MAX_TRACKED_VALUES = 1000
_MAX_TRACKED_IDS = 20_000


def interpret_raw_fields(events: EventBatch, config: Config) -> EventBatch:
    """Return `events` with the rules, timestamps and keys of `config` applied from their `raw_fields`."""
    if events.raw_fields is None or not config.extra_fields:
        return events
    columns = {path: events.raw_fields.field(path) for path in config.extra_fields}
    return interpret_fields(events, columns, config, _read_old_fields(events.raw_fields, config))


def select_raw_fields(
    raw_fields: pa.StructArray, uses_old_values: np.ndarray, config: Config
) -> pa.StructArray:
    """Return the fields to write to Kafka: in the rows of the mask `uses_old_values`, those that an update replaces."""
    columns = {path: raw_fields.field(path) for path in config.extra_fields}
    for path, old_values in _read_old_fields(raw_fields, config).items():
        columns[path] = pc.if_else(uses_old_values, old_values, convert_to_text(columns[path]))
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def _read_old_fields(raw_fields: pa.StructArray, config: Config) -> dict[str, pa.Array]:
    """Return the values that updates replace, by path. An empty cell means that the value is unchanged."""
    return {
        path: pc.coalesce(*(convert_to_text(raw_fields.field(name)) for name in (f"old.{path}", path)))
        for path in config.extra_fields
        if f"old.{path}" in raw_fields.type.names
        and raw_fields.field(f"old.{path}").null_count < len(raw_fields)
    }


class RowFilter:
    """Removes the rows that fail `where`, and marks those that match `delete_when` as deletions.

    Attributes:
        has_repeated_ids: Whether a matching row's id has another row. Only the first such ids are tracked.
        has_state_changes: Whether the id of a matching row also has a row that a rule removes.
    """

    def __init__(
        self, dim: int, where: Mapping[str, Condition], delete_when: Mapping[str, Condition]
    ) -> None:
        self._rules = {"--where": where, "--delete-when": delete_when}
        records = {"where": where, "delete_when": delete_when}
        self._config = make_config(
            {"name": "file", "points": {"dim": dim}, "records": records}, "the options"
        )
        self._values: dict[str, set[str]] = {path: set() for path in self._config.extra_fields}
        self._tracked_ids = pa.array([], pa.string())
        self._matched_count = self._excluded_count = 0
        self.has_repeated_ids = self.has_state_changes = False

    def mark_events(self, events: EventBatch) -> EventBatch:
        """Return `events` with `is_skipped` and the deletions set by the rules."""
        if events.raw_fields is not None:
            for path, values in self._values.items():
                if len(values) <= _MAX_TRACKED_VALUES:
                    distinct = events.raw_fields.field(path).unique().drop_null()
                    values.update(map(str, distinct[: _MAX_TRACKED_VALUES + 1].to_pylist()))
        events = interpret_raw_fields(events, self._config)
        excluded_count = 0 if events.is_skipped is None else int(events.is_skipped.sum())
        self._excluded_count += excluded_count
        self._matched_count += len(events) - excluded_count
        return events

    def filter_batch(self, batch: RowBatch) -> RowBatch:
        """Return the rows of `batch` that pass `where`, and record which ids repeat."""
        events = self.mark_events(batch.events)
        is_skipped = np.zeros(len(events), bool) if events.is_skipped is None else events.is_skipped
        if events.ids is not None and not self.has_state_changes:
            is_deletion = events.match_operation(Operation.DELETE)
            is_removed = (is_skipped | is_deletion) & ~batch.events.match_operation(Operation.DELETE)
            self._track_ids(events.ids.cast(pa.string()), ~is_skipped & ~is_deletion, is_removed)
        rows = np.flatnonzero(~is_skipped)
        events = replace(events, raw_fields=None, is_skipped=None).take(rows)
        return RowBatch(batch.location, np.asarray(batch.lines)[rows], events)

    def check_matches(self, source_name: str) -> list[str]:
        """Return notes on the effect of the rules on the rows so far.

        Raises:
            UserError: No row passes `where`, or a value in a rule differs from a row's only in letter case.
        """
        for option, conditions in self._rules.items():
            for path, condition in conditions.items():
                values = self._values[path]
                spellings = {normalize_name(value): value for value in values}
                for value in condition if isinstance(condition, list) else ():
                    spelling = isinstance(value, str) and spellings.get(normalize_name(value))
                    if spelling and value not in values and len(values) <= _MAX_TRACKED_VALUES:
                        raise UserError(
                            f"{source_name}: {option} has {value!r}, but column {path!r} has {spelling!r}; "
                            "values are case-sensitive"
                        )
        if self._excluded_count and not self._matched_count:
            found = (
                f"{path!r} has {format_names(sorted(self._values[path])) or 'no values'}"
                for path in self._rules["--where"]
            )
            raise UserError(f"no row of {source_name} matches --where: {'; '.join(found)}")
        total = self._matched_count + self._excluded_count
        notes = [f"{self._matched_count:,} of {total:,} rows match --where"] if self._rules["--where"] else []
        return notes + [
            f"No row has a value for {path!r}, which {option} reads; check its spelling"
            for option, conditions in self._rules.items()
            for path in conditions
            if not self._values[path]
        ]

    def _track_ids(self, ids: pa.Array, is_live: np.ndarray, is_removed: np.ndarray) -> None:
        live_ids = ids.filter(is_live).drop_null()
        new_ids = live_ids.unique()
        self.has_repeated_ids |= len(new_ids) < len(live_ids) or _has_common_value(new_ids, self._tracked_ids)
        candidates = pa.concat_arrays([self._tracked_ids, new_ids])
        self.has_state_changes |= _has_common_value(ids.filter(is_removed), candidates)
        self._tracked_ids = pa.concat_arrays([candidates[:_MAX_TRACKED_IDS]])  # the copy frees the rest


def _has_common_value(first: pa.Array, second: pa.Array) -> bool:
    return bool(len(first) and len(second) and pc.any(pc.is_in(first, second)).as_py())
