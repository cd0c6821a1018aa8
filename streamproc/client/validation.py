"""Conversion of arrays and data frames to an `EventBatch`. A row that a worker would reject raises `UserError`."""

from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.dynamic.encoding import broadcast_weights, find_row_errors, validate_rows
from sketches.dynamic.settings import create_settings
from sketches.validation import get_column_names
from streamproc.batches import EventBatch, Operation
from streamproc.client.fields import add_extra_fields, add_timestamps, validate_keys
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.columns import build_matrix, read_column, validate_label_column
from streamproc.pipeline.events.id_lengths import record_long_ids

MAX_LABEL_BYTES = 64 << 10  # so that every row fits in a Kafka record

type UserData = Any  # an array, a list, a scalar, or a data frame or column of any supported library


class EventBuilder:
    """Builds the validated events of each `Client` method. `Client` describes the arguments."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._points = config.points
        self._id_field = config.records.id
        self._requires_ids = config.mode_traits.requires_ids
        self._sketch_settings = create_settings(**config.get_sketch_options())

    def build_insertions(
        self,
        X: UserData,
        ids: UserData,
        weights: UserData,
        groups: UserData,
        keys: UserData = None,
        timestamps: UserData = None,
    ) -> EventBatch:
        events = self._read_rows(X, ids, weights, groups)
        self._validate_ids(events.ids, len(events))
        return add_extra_fields(
            events, self._read_extra_fields(X, len(events), keys, timestamps), self._config
        )

    def build_deletions(
        self,
        X: UserData,
        ids: UserData,
        weights: UserData,
        groups: UserData,
        keys: UserData = None,
        timestamps: UserData = None,
    ) -> EventBatch:
        """In table mode, only the ids and the optional timestamps are read."""
        if not self._requires_ids:
            return _set_operation(
                self.build_insertions(X, ids, weights, groups, keys, timestamps), Operation.DELETE
            )
        if ids is None and (names := _get_column_names(X)):
            ids = _read_frame_column(X, names, self._id_field)
        id_column = _convert_labels(_wrap_scalar(ids), "ids", None)
        self._validate_ids(id_column, None)
        row_count = len(id_column or ())
        points = np.broadcast_to(np.nan, (row_count, self._points.dim))
        events = EventBatch(points, ids=id_column, has_point=np.zeros(row_count, bool))
        columns = self._read_extra_fields(X, row_count, None, timestamps)
        if (field := self._config.records.timestamp) in columns:
            events = add_timestamps(events, columns[field], field)
        return _set_operation(events, Operation.DELETE)

    def build_updates(
        self, new: EventBatch, old: UserData, weights: UserData, groups: UserData, keys: UserData = None
    ) -> EventBatch:
        """Add the `old` points to `new`. Old `weights`, `groups` and `keys` that are not given are unchanged."""
        try:
            previous = self._read_rows(old, None, weights, groups, new)
            if previous.ids is not None and not _has_equal_text(previous.ids, new.ids):
                raise UserError("the old rows have other ids than the new ones; give both in the same order")
            columns = self._read_extra_fields(old, len(new), keys, None)
            key_by = self._config.key_by
            old_keys = columns.get(
                key_by or "", previous.groups if key_by and key_by == self._points.group else None
            )
            old_keys = None if old_keys is None else validate_keys(old_keys)
            for path in self._config.records.where:
                if (
                    path in columns
                    and new.raw_fields
                    and not _has_equal_text(columns[path], new.raw_fields.field(path))
                ):
                    raise UserError(f"`{path}`, which `where` reads, has changed; use delete and then insert")
        except UserError as error:
            raise UserError(f"in old: {error}") from None
        # In `old_groups`, null means unchanged, so the null group is written as "".
        old_groups = None if previous.groups is None else previous.groups.cast(pa.string()).fill_null("")
        updates = replace(
            new,
            old_points=previous.points,
            old_weights=previous.weights,
            old_groups=old_groups,
            old_partition_keys=old_keys,
        )
        return _set_operation(updates, Operation.UPDATE)

    def _read_extra_fields(
        self, X: UserData, row_count: int, keys: UserData, timestamps: UserData
    ) -> dict[str, pa.Array]:
        """Return the columns of `X` that are in `Config.extra_fields`. `keys` and `timestamps` replace theirs."""
        config, names = self._config, _get_column_names(X)
        columns = {path: _read_frame_column(X, names, path) for path in config.extra_fields}
        if keys is not None:
            if config.key_by is None:
                raise UserError('this stream has no keys; set key_by = "NAME", or give none')
            columns[config.key_by] = (
                pa.repeat(str(keys), row_count) if isinstance(keys, str | int | np.integer) else keys
            )
        if config.key_by:
            columns[config.key_by] = _convert_labels(columns[config.key_by], "keys", row_count)
        if timestamps is not None:
            if config.records.timestamp is None:
                raise UserError(
                    'this stream reads no timestamp field; set timestamp = "NAME" under [records], or give none'
                )
            columns[config.records.timestamp] = _convert_timestamps(timestamps, row_count)
        for path, column in columns.items():
            if column is not None and len(column) != row_count:
                raise UserError(
                    f"there are {len(column):,} values of `{path}` for {row_count:,} points; give one per point"
                )
        return {path: column for path, column in columns.items() if column is not None}

    def _read_rows(
        self, X: UserData, ids: UserData, weights: UserData, groups: UserData, new: EventBatch | None = None
    ) -> EventBatch:
        """An argument that is None comes from the column of `X` with the configured name, or else from `new`."""
        settings = self._points
        for role, values, name in (("weight", weights, settings.weight), ("group", groups, settings.group)):
            if values is not None and name is None:
                raise UserError(
                    f'this stream has no {role}s; set {role} = "NAME" under [points], or give none'
                )
        errors: dict[int, str] = {}
        if names := _get_column_names(X):
            if "op" in names:
                raise UserError(
                    "X has an `op` column, but this call applies one operation to every row; split X by it"
                )
            ids = _read_frame_column(X, names, self._id_field) if ids is None else ids
            weights = _read_frame_column(X, names, settings.weight) if weights is None else weights
            groups = _read_frame_column(X, names, settings.group) if groups is None else groups
            X = self._read_coordinates(X, names, errors)
        else:
            settings.require_positional_order("X")
        try:
            X = validate_rows(X, settings.dim)
            if settings.fill is not None and (is_missing := np.isnan(X)).any():
                X = np.where(is_missing, settings.fill, X)
            X = X if X.dtype == np.float32 else X.astype(np.float64, copy=False)
            if new is not None and len(X) != len(new):
                raise ValueError(f"there are {len(X):,} old points for {len(new):,} new ones; give one each")
            if settings.weight in (settings.columns or ()):
                weights = X[:, (settings.columns or ()).index(settings.weight)]
            elif settings.weight and weights is None:
                if new is None:
                    raise ValueError(
                        f"this stream is weighted; give weights=, or a column `{settings.weight}`"
                    )
                weights = new.weights
            weights = broadcast_weights(weights, len(X), self._sketch_settings)
        except ValueError as error:
            raise UserError(str(error)) from None
        if errors := find_row_errors(X, self._sketch_settings, 1, settings.columns, weights) | errors:
            raise UserError(f"row {min(errors)}: {errors[min(errors)]}. Nothing was sent")
        if isinstance(groups, str | int | np.integer):
            groups = pa.repeat(str(groups), len(X))
        return EventBatch(
            X,
            ids=_convert_labels(_wrap_scalar(ids), "ids", len(X)),
            weights=weights,
            groups=_convert_labels(groups, "groups", len(X)),
        )

    def _validate_ids(self, ids: pa.Array | None, row_count: int | None) -> None:
        errors: dict[int, str] = {}
        record_long_ids(ids, self._points, errors)
        for row, reason in errors.items():
            raise UserError(f"row {row}: {reason}. Nothing was sent")
        if not self._requires_ids or row_count == 0:
            return
        if ids is None:
            raise UserError(f"in table mode every row needs an id; give ids=, or a column `{self._id_field}`")
        if (row := ids.cast(pa.string()).fill_null("").index("").as_py()) >= 0:
            raise UserError(f"row {row}: the id is missing, and table mode needs it. Nothing was sent")

    def _read_coordinates(self, X: UserData, names: list[str], errors: dict[int, str]) -> np.ndarray:
        settings, vector = self._points, self._points.vector or "point"
        if settings.columns is None and (lists := _read_frame_column(X, names, vector)) is not None:
            return build_matrix(lists, vector, settings, errors)
        other_roles = (self._id_field, settings.weight, settings.group, *self._config.extra_fields)
        coordinate_names = settings.columns or [name for name in names if name not in other_roles]
        if len(coordinate_names) != settings.dim:
            raise UserError(
                f"wrong dimension: a point has {settings.dim} coordinates, and X has {len(coordinate_names)} such "
                f"columns ({', '.join(coordinate_names[:8])}); select them, or put them in a column `{vector}` of lists"
            )
        columns = {name: _read_frame_column(X, names, name) for name in coordinate_names}
        if missing := [name for name, column in columns.items() if column is None]:
            raise UserError(f"X has no column `{missing[0]}`, only {', '.join(names[:20])}; add or rename it")
        if len({len(column or ()) for column in columns.values()}) > 1:
            raise UserError("the columns of X differ in length; give each column one value per point")
        return build_matrix(columns, vector, settings, errors)


def _set_operation(events: EventBatch, operation: Operation) -> EventBatch:
    return replace(events, operations=np.full(len(events), operation, np.int8))


def _wrap_scalar(ids: UserData) -> UserData:
    return [ids] if isinstance(ids, str | int | np.integer) else ids


def _get_column_names(X: UserData) -> list[str]:
    return list(X if isinstance(X, dict) else get_column_names(X) or ())


def _read_frame_column(X: UserData, names: list[str], path: str | None) -> pa.Array | None:
    """Convert only the column at `path`, so that unused columns may have any type."""
    if path is None:
        return None
    if names.count(path) > 1:
        raise UserError(f"X has several columns named `{path}`; keep one")
    for name in [path] if path in names else [each for each in names if path.startswith(f"{each}.")]:
        try:
            if (column := read_column(pa.table({name: _convert_to_arrow(X[name])}), path)) is not None:
                return column
        except (pa.ArrowException, TypeError) as error:
            raise UserError(
                f"the column `{name}` cannot be read ({error}); give it values of one type"
            ) from None
    return None


def _convert_to_arrow(values: UserData) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if hasattr(values, "__arrow_c_stream__"):
            return pa.chunked_array(values)
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        # Mixed types, or integers beyond 64 bits. 17 and "17" are the same label, so text is equivalent.
        texts = [str(each) if type(each) is int or isinstance(each, np.integer) else each for each in values]
        return pa.array(texts, from_pandas=True)


def _convert_labels(values: UserData, name: str, row_count: int | None) -> pa.Array | None:
    """Convert ids or groups to an integer or text array of `row_count` values, or of any length if that is None."""
    if values is None:
        return None
    try:
        if isinstance(values, dict) or (isinstance(values, set) and row_count is not None):
            raise TypeError(f"a {type(values).__name__} is unordered")
        array: pa.Array = read_column(pa.table({name: _convert_to_arrow(values)}), name)
        if pa.types.is_floating(array.type):  # pandas stores integers with missing values as floats
            array = array.cast(pa.int64())
            array.cast(pa.float64())  # raises beyond 2^53, where a float may have lost digits
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise UserError(f"{name} must be a flat list of integers or strings: {str(error)[:200]}") from None
    if row_count is not None and len(array) != row_count:
        raise UserError(f"there are {len(array):,} {name} for {row_count:,} points; give one per point")
    if validate_label_column(array, name) is None:
        return array.cast(pa.string())
    if not pa.types.is_integer(array.type) and pc.max(pc.binary_length(array)).as_py() > MAX_LABEL_BYTES:
        raise UserError(f"one of the {name} is longer than {MAX_LABEL_BYTES:,} bytes; shorten it")
    return array


def _convert_timestamps(values: UserData, row_count: int) -> pa.Array:
    """Convert one time for each row, or one for all `row_count` rows, to an array."""
    is_scalar = isinstance(values, str | int | float | date | np.generic)
    try:
        column = _convert_to_arrow([values] if is_scalar else values)
        array: pa.Array = read_column(pa.table({"timestamps": column}), "timestamps")
    except (pa.ArrowException, TypeError) as error:
        raise UserError(f"timestamps must be a flat list of times of one type: {str(error)[:200]}") from None
    return pa.repeat(array[0], row_count) if is_scalar else array


def _has_equal_text(ids: pa.Array, other_ids: pa.Array | None) -> bool:
    return other_ids is not None and ids.cast(pa.string()).equals(other_ids.cast(pa.string()))
