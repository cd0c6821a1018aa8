"""Conversion between Arrow tables of events and `EventBatch`. docs/records.md lists the columns.

A configured name with dots is a column of that name, or else a path through struct columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import (
    EventBatch,
    Operation,
    build_point_column,
    is_list,
    is_number,
    is_text,
    parse_operations,
)
from streamproc.config import Config
from streamproc.config_tables import PointSettings
from streamproc.errors import UserError
from streamproc.pipeline.events.field_values import convert_to_text
from streamproc.pipeline.events.rules import interpret_fields

# One column of lists, or one column per coordinate by name.
type Coordinates = pa.Array | dict[str, pa.Array]

_OPERATION_NAMES = [None if code is Operation.UNSPECIFIED else code.name.lower() for code in Operation]


class _ErrorColumn:
    """Builds an error column of an `EventBatch`. It is allocated on the first error."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self.reasons: np.ndarray | None = None

    def add_errors(self, errors: dict[int, str]) -> None:
        if errors:
            self._get_reasons()[list(errors)] = np.array(list(errors.values()), object)

    @contextmanager
    def catch_column_error(self) -> Iterator[None]:
        """Record a `UserError`, which describes a whole column, for every row."""
        try:
            yield
        except UserError as error:
            self._get_reasons().fill(str(error))

    def _get_reasons(self) -> np.ndarray:
        if self.reasons is None:
            self.reasons = np.full(self._row_count, None)
        return self.reasons


def convert_table(table: pa.Table, config: Config, record_timestamps: np.ndarray | None = None) -> EventBatch:
    """Convert a table of events to an `EventBatch`, sharing its memory where possible.

    A missing or mistyped column does not raise: it is recorded in the error columns of the result. The rules
    are applied, as `interpret_fields` describes.
    """
    settings, row_count = config.points, len(table)
    errors, value_errors, old_errors = (_ErrorColumn(row_count) for _ in range(3))
    ids = operation_names = operations = points = has_point = weights = groups = None
    old_points = has_old_point = old_weights = old_groups = None
    fields: dict[str, pa.Array] = {}
    old_extra_fields: dict[str, pa.Array] = {}
    with errors.catch_column_error():
        fields = _read_extra_fields(table, config)
        ids = validate_label_column(
            _read_role_column(table, "id", config.records.id, settings), config.records.id
        )
        if (operation_names := read_column(table, "op")) is not None:
            if operation_names.null_count < row_count and not is_text(operation_names.type):
                raise UserError(
                    f"`op` holds {operation_names.type}, but must be text, such as insert or delete"
                )
            operations = parse_operations(operation_names)
    with value_errors.catch_column_error():
        coordinates = (
            pa.nulls(row_count) if _is_lifecycle_table(table, config) else _find_coordinates(table, settings)
        )
        points, has_point = _read_points(coordinates, settings.vector or "point", settings, value_errors)
        weights = _read_weights(
            _read_role_column(table, "weight", settings.weight, settings), settings.weight
        )
        groups = _read_groups(_read_role_column(table, "group", settings.group, settings), settings.group)
    if not config.mode_traits.requires_ids:
        with old_errors.catch_column_error():
            if (old := read_column(table, "old")) is not None:
                old_points, has_old_point = (
                    _create_nan_points(row_count, settings.dim),
                    np.asarray(old.is_valid()),
                )
                is_struct = pa.types.is_struct(old.type)
                old_fields = _flatten_struct(old) if is_struct else pa.table({})
                old_extra_fields = _read_old_extra_fields(table, old, fields, config)
                coordinates = _find_coordinates(old_fields, settings) if is_struct else old
                old_points, is_present = _read_points(coordinates, "old", settings, old_errors)
                if is_present is not None:
                    rows = np.flatnonzero(has_old_point & ~is_present).tolist()
                    old_errors.add_errors(dict.fromkeys(rows, "`old` is missing its coordinates"))
                old_weights, old_groups = _read_old_attributes(table, old_fields, settings)
    events = EventBatch(
        _create_nan_points(row_count, settings.dim) if points is None else points,
        operations,
        ids,
        weights,
        groups,
        old_points,
        old_weights,
        old_groups,
        has_point,
        has_old_point,
        operation_names=operation_names,
        errors=errors.reasons,
        value_errors=value_errors.reasons,
        old_errors=old_errors.reasons,
    )
    interpreted = interpret_fields(events, fields, config, old_extra_fields, record_timestamps)
    where = config.records.where
    if where and fields.keys().isdisjoint([*where, *config.records.delete_when]) and errors.reasons is None:
        # The writer is unaware of the rules, which would otherwise exclude all its rows silently.
        reasons = np.full(row_count, f"there is no column `{min(where)}`, which `where` tests", object)
        if config.mode_traits.requires_ids:
            reasons[events.match_operation(Operation.DELETE)] = None
        return replace(interpreted, errors=reasons, is_skipped=None)
    return interpreted


def build_table(events: EventBatch, config: Config) -> pa.Table:
    """Convert valid `events` to the Arrow table that a frame holds. This is the inverse of `convert_table`."""

    def build_points(points: np.ndarray, is_present: np.ndarray | None) -> pa.Array:
        points = _swap_if_latitude_first(points, config.points)
        return build_point_column(points, None if is_present is None or is_present.all() else ~is_present)

    columns = {"point": build_points(events.points, events.has_point), "id": events.ids}
    if events.operations is not None and not events.match_operation(Operation.INSERT).all():
        columns["op"] = pa.array(_OPERATION_NAMES).take(events.operations)
    if config.points.weight:
        columns[config.points.weight] = events.weights
    if config.points.group:
        columns[config.points.group] = events.groups
    if config.key_by and events.partition_keys is not None:
        columns[config.key_by] = events.partition_keys
    if config.records.timestamp and events.timestamps is not None:
        columns[config.records.timestamp] = pa.array(events.timestamps, pa.timestamp("ms", "UTC"))
    if (raw_fields := events.raw_fields) is not None:
        columns |= {
            field.name: column for field, column in zip(raw_fields.type, raw_fields.flatten(), strict=True)
        }
    if events.old_points is not None:
        columns["old_key"] = events.old_partition_keys
        columns["old"] = build_points(events.old_points, events.has_old_point)
        columns["old_group"] = events.old_groups
        if events.old_weights is not None:
            columns["old_weight"] = pa.array(events.old_weights, from_pandas=True)
    return pa.table({name: column for name, column in columns.items() if column is not None})


def find_column(table: pa.Table, path: str) -> pa.ChunkedArray | None:
    """Return the column named `path`, or else the struct field at that dotted path, or else None.

    Raises:
        UserError: Several columns have that name.
    """
    indices = table.schema.get_all_field_indices(path)
    if len(indices) > 1:
        raise UserError(f"there are {len(indices)} columns named `{path}`; keep one")
    if indices:
        return table.column(indices[0])
    for index, field in enumerate(table.schema if "." in path else ()):
        if path.startswith(field.name + ".") and pa.types.is_struct(field.type):
            nested = find_column(_flatten_struct(table.column(index)), path[len(field.name) + 1 :])
            if nested is not None:
                return nested
    return None


def read_column(table: pa.Table, path: str) -> pa.Array | None:
    """Return the result of `find_column` as one array, with dictionaries and string views expanded."""
    column = find_column(table, path)
    if column is None:
        return None
    chunks = [_expand_array(chunk) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.nulls(0)])


def validate_label_column(column: pa.Array | None, name: str) -> pa.Array | None:
    """Return a column of ids or groups, or None if it has no value.

    Raises:
        UserError: The column, called `name` in the message, holds neither integers nor text.
    """
    if column is None or column.null_count == len(column):
        return None
    if not (pa.types.is_integer(column.type) or is_text(column.type)):
        raise UserError(f"`{name}` holds {str(column.type)[:100]}, but must be integers or text")
    return column


def build_matrix(
    coordinates: Coordinates, field: str, settings: PointSettings, errors: dict[int, str]
) -> np.ndarray:
    """Return `coordinates` as an (n, dim) array in which a missing value is NaN.

    Rows whose list is null or has the wrong length are added to `errors`, under the name `field`.

    Raises:
        UserError: A column does not hold numbers.
    """
    if isinstance(coordinates, dict):
        return _stack_columns(coordinates)
    X, has_point, length_errors = _convert_lists(coordinates, field, settings.dim)
    errors |= length_errors
    if has_point is not None:
        errors |= dict.fromkeys(np.flatnonzero(~has_point).tolist(), f"`{field}` is missing")
    return X


def _flatten_struct(structs: pa.Array | pa.ChunkedArray) -> pa.Table:
    return pa.table(structs.flatten(), names=[field.name for field in structs.type])


def _expand_array(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _expand_array(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def _read_role_column(
    table: pa.Table, role: str, name: str | None, settings: PointSettings
) -> pa.Array | None:
    """Return the column `name`, or else the column `role` unless that name is configured for something else."""
    if name is None:
        return None
    column = read_column(table, name)
    if column is None and role not in (settings.weight, settings.group, *(settings.columns or ())):
        return read_column(table, role)
    return column


def _read_extra_fields(table: pa.Table, config: Config) -> dict[str, pa.Array]:
    """Return the columns among `config.extra_fields`. An id or coordinate may be in the column `id` or `point`."""
    settings, fields = config.points, {}
    for path in config.extra_fields:
        is_id = path == config.records.id
        column = _read_role_column(table, "id", path, settings) if is_id else read_column(table, path)
        if column is None and settings.columns and path in settings.columns:
            column = _read_coordinate(read_column(table, "point"), path, settings)
        if column is not None:
            fields[path] = column
    return fields


def _read_coordinate(lists: pa.Array | None, name: str, settings: PointSettings) -> pa.Array | None:
    if lists is None or not is_list(lists.type):
        return None
    X, _ = _read_points(lists, "point", settings, _ErrorColumn(len(lists)))
    return pa.array(X[:, (settings.columns or ()).index(name)])


def _read_old_extra_fields(
    table: pa.Table, old: pa.Array, fields: dict[str, pa.Array], config: Config
) -> dict[str, pa.Array]:
    """Return the extra fields before each update, from the struct or list `old`, or else from `old_key`."""
    if pa.types.is_struct(old.type):
        old_fields = _read_extra_fields(_flatten_struct(old), config)
    else:
        old_fields = _read_extra_fields(pa.table({"point": old}), config)
    key_by = config.key_by or ""
    if (
        key_by in fields
        and key_by not in old_fields
        and (old_keys := read_column(table, "old_key")) is not None
    ):
        old_fields[key_by] = convert_to_text(old_keys).fill_null(convert_to_text(fields[key_by]))
    return old_fields


def _is_lifecycle_table(table: pa.Table, config: Config) -> bool:
    """Return whether `table` has no coordinate column, in a stream whose rules allow that."""
    names = ("point", config.points.vector or "point", *(config.points.columns or ()))
    return config.records.has_rules and all(find_column(table, name) is None for name in names)


def _find_coordinates(table: pa.Table, settings: PointSettings) -> Coordinates:
    columns = {name: read_column(table, name) for name in settings.columns or ()}
    missing = [name for name, column in columns.items() if column is None]
    if columns and not missing:
        return columns
    lists = _read_role_column(table, "point", settings.vector or "point", settings)
    if lists is None:
        raise UserError(f"there is no column `{missing[0] if missing else settings.vector or 'point'}`")
    return lists


def _read_points(
    coordinates: Coordinates, field: str, settings: PointSettings, errors: _ErrorColumn
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `EventBatch.points` and `EventBatch.has_point`."""
    if isinstance(coordinates, dict):
        return _stack_columns(coordinates), None
    X, has_point, length_errors = _convert_lists(coordinates, field, settings.dim)
    errors.add_errors(length_errors)
    return _swap_if_latitude_first(X, settings), has_point


def _swap_if_latitude_first(X: np.ndarray, settings: PointSettings) -> np.ndarray:
    """A list of coordinates is in the order of the configuration file, but an `EventBatch` has longitude first."""
    return X[:, ::-1] if settings.latitude_first else X


def _read_weights(column: pa.Array | None, name: str | None) -> np.ndarray | None:
    return None if column is None else _convert_to_floats(column, str(name)).astype(np.float64, copy=False)


def _read_groups(column: pa.Array | None, name: str | None) -> pa.Array | None:
    return validate_label_column(column, str(name))


def _read_old_attributes(
    table: pa.Table, old_fields: pa.Table, settings: PointSettings
) -> tuple[np.ndarray | None, pa.Array | None]:
    """Return the old weights and groups, from the fields of `old` or else from `old_weight` and `old_group`."""
    weights = groups = None
    if settings.weight is not None:
        column = _read_role_column(old_fields, "weight", settings.weight, settings)
        column = read_column(table, "old_weight") if column is None else column
        if column is not None:
            weights = _convert_to_floats(column, "old_weight").astype(np.float64)
            # Only null means unchanged. An explicit NaN must remain an invalid weight.
            weights = np.where(np.isnan(weights) & np.asarray(column.is_valid()), np.inf, weights)
    if settings.group is not None:
        column = _read_role_column(old_fields, "group", settings.group, settings)
        if column is None:
            groups = _read_groups(read_column(table, "old_group"), "old_group")
        else:
            _read_groups(column, settings.group)
            groups = column.cast(pa.large_string()).fill_null("")  # inside `old`, null is the group ""
    return weights, groups


def _create_nan_points(row_count: int, dim: int) -> np.ndarray:
    return np.broadcast_to(np.nan, (row_count, dim))


def _stack_columns(columns: dict[str, pa.Array]) -> np.ndarray:
    return np.stack([_convert_to_floats(column, name) for name, column in columns.items()], axis=1)


def _convert_lists(
    lists: pa.Array, field: str, dim: int
) -> tuple[np.ndarray, np.ndarray | None, dict[int, str]]:
    """Return the (n, dim) points, the mask of non-null lists if any is null, and the rows of the wrong length."""
    if pa.types.is_null(lists.type):
        return _create_nan_points(len(lists), dim), np.zeros(len(lists), bool), {}
    if not is_list(lists.type):
        raise UserError(f"`{field}` holds {str(lists.type)[:100]}, but must be lists of {dim} numbers")
    if pa.types.is_fixed_size_list(lists.type):
        if lists.type.list_size != dim:
            raise UserError(_describe_wrong_dimension(field, lists.type.list_size, dim))
        if not lists.null_count:
            return _convert_to_floats(lists.flatten(), field).reshape(-1, dim), None, {}
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    is_complete, has_point = lengths == dim, lengths >= 0
    if is_complete.all():
        return _convert_to_floats(lists.flatten(), field).reshape(-1, dim), None, {}
    X = np.full((len(lists), dim), np.nan)
    X[is_complete] = _convert_to_floats(lists.filter(is_complete).flatten(), field).reshape(-1, dim)
    rows = np.flatnonzero(has_point & ~is_complete)
    reasons = {
        length: _describe_wrong_dimension(field, length, dim) for length in set(lengths[rows].tolist())
    }
    return (
        X,
        has_point,
        dict(zip(rows.tolist(), map(reasons.__getitem__, lengths[rows].tolist()), strict=True)),
    )


def _describe_wrong_dimension(field: str, length: int, dim: int) -> str:
    return f"wrong dimension: `{field}` has {length} coordinates, and a point has {dim} here"


def _convert_to_floats(array: pa.Array, name: str) -> np.ndarray:
    """Nulls become NaN. Integers pass through float64, as in JSON, so that both formats give the same item."""
    if not is_number(array.type):
        raise UserError(f"`{name}` holds {str(array.type)[:100]}, but must be numbers")
    if array.type not in (pa.float32(), pa.float64()):
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)
