"""Reads the point, weight and group from one database row or MongoDB document."""

from collections.abc import Callable
from typing import Any, NamedTuple

from streamproc.config_tables import PointSettings
from streamproc.pipeline.decoders.connect import Schema
from streamproc.pipeline.decoders.debezium_values import (
    LITERAL_SCHEMA,
    MISSING,
    NO_SCHEMA,
    UnchangedValueError,
    UnreadableValueError,
    parse_geometry,
    parse_json_column,
    parse_number,
    parse_vector,
    raise_if_placeholder,
)
from streamproc.pipeline.decoders.fields import get_field
from streamproc.pipeline.events.operations import REPLICA_IDENTITY_REMEDY

_TOAST_THRESHOLD_BYTES = 2000  # PostgreSQL moves values out of line only from a longer row
# Allowance for columns that the connector excludes, and for a row that was once longer.
_UNSEEN_COLUMN_COUNT = 4
_BYTES_PER_COORDINATE = {"io.debezium.data.DoubleVector": 4, "io.debezium.data.FloatVector": 2}
_ARRAY_HEADER_BYTES = 24


class InvalidRowError(Exception):
    """A row gives no valid point. The message is the reason for its reject."""


class RowEncoding(NamedTuple):
    """How the values of a row are typed.

    Attributes:
        schemas: The Kafka Connect schema of each column, by dotted path.
        default_schema: The schema of any other column.
        is_document: Whether the row is a MongoDB document, in which an absent field is null.
    """

    schemas: dict[str, Schema]
    default_schema: Schema = NO_SCHEMA
    is_document: bool = False


SCHEMALESS_JSON = RowEncoding({})
AVRO = RowEncoding({}, LITERAL_SCHEMA)
DOCUMENT = RowEncoding({}, LITERAL_SCHEMA, is_document=True)


class RowPoint(NamedTuple):
    """A row's coordinates. `keep` marks those that Debezium omitted as unchanged."""

    coordinates: list[float]
    keep: list[bool] | None = None


def create_unchanged_point(dim: int) -> RowPoint:
    """Return a point whose `dim` coordinates all keep their current values."""
    return RowPoint([0.0] * dim, [True] * dim)


def read_point_from_columns(row: dict[str, Any], encoding: RowEncoding, columns: tuple[str, ...]) -> RowPoint:
    """Return the point with one coordinate from each of `columns`, or raise `InvalidRowError`."""
    if encoding.is_document and all(get_field(row, path, MISSING) is MISSING for path in columns):
        raise InvalidRowError(f"`{columns[0]}` is missing; the document has {', '.join(row)[:200]}")
    coordinates: list[float] = []
    keep = None
    for path in columns:
        value = row.get(path)
        if type(value) is not float:
            try:
                value = parse_number(*_find_value(row, encoding, path))
            except UnchangedValueError:
                keep = keep or [False] * len(columns)
                keep[len(coordinates)], value = True, 0.0
            except UnreadableValueError as error:
                raise InvalidRowError(f"`{path}` {error}") from None
        coordinates.append(MISSING if value is None else value)
    return RowPoint(coordinates, keep)


def read_point_from_vector(
    row: dict[str, Any], encoding: RowEncoding, settings: PointSettings
) -> RowPoint | None:
    """Return the point in the vector column, or None if that is null. Raises `InvalidRowError`."""
    path = settings.vector or "point"
    try:
        coordinates = parse_vector(*_find_value(row, encoding, path))
    except UnchangedValueError:
        return create_unchanged_point(settings.dim)
    except UnreadableValueError as error:
        raise InvalidRowError(f"`{path}` {error}") from None
    if coordinates is None:
        return None
    if len(coordinates) != settings.dim:
        raise InvalidRowError(
            f"wrong dimension: `{path}` has {len(coordinates)} coordinates, and a point has {settings.dim} here"
        )
    return RowPoint(coordinates)


def read_attribute[T](
    row: dict[str, Any], encoding: RowEncoding, path: str, parse: Callable[[object, Schema], T]
) -> T:
    """Return the weight, group or other value at `path`, converted by `parse`, or raise `InvalidRowError`."""
    try:
        return parse(*_find_value(row, encoding, path))
    except UnchangedValueError:
        raise InvalidRowError(f"Debezium omitted `{path}` as unchanged; {REPLICA_IDENTITY_REMEDY}") from None
    except UnreadableValueError as error:
        raise InvalidRowError(f"`{path}` {error}") from None


def may_be_unchanged(
    name: str, dim: int, encoding: RowEncoding, before: object, after: dict[str, Any], source: object
) -> bool:
    """Return whether the null in the vector column `name` of `after` may stand for an unchanged value.

    PostgreSQL does not log a value that is stored out of line and unchanged. Debezium has no placeholder for such
    a pgvector or float array and writes null, as it does for `SET v = NULL`. `before`, `source` and the column's
    type and size can rule the first case out.
    """
    schema = encoding.schemas.get(name, NO_SCHEMA)
    return (
        name in after  # a field inside a JSON column is never omitted alone
        and not encoding.is_document
        and get_field(source, "connector") in (None, "postgresql")
        and not _has_placeholder(schema)
        and not _is_full_row(before, after, name)
        and _may_be_out_of_line(dim, schema, after)
    )


def _find_value(row: dict[str, Any], encoding: RowEncoding, path: str) -> tuple[object, Schema]:
    """Return a column, or the value at a dotted path in a struct, JSON column or geometry, with its schema."""
    schema = encoding.schemas.get(path, encoding.default_schema)
    if path in row:
        return row[path], schema
    if encoding.is_document:
        return get_field(row, path), schema
    name = max((name for name in row if path.startswith(f"{name}.")), key=len, default=None)
    if name is None:
        raise UnreadableValueError(f"is not a column; the row has {', '.join(row)[:200]}")
    column, inner_path = row[name], path[len(name) + 1 :]
    raise_if_placeholder(column)
    if isinstance(column, str):
        return get_field(parse_json_column(column), inner_path), LITERAL_SCHEMA
    if isinstance(column, dict) and "wkb" in column and inner_path in ("x", "y", "z"):
        column = dict(zip("xyz", parse_geometry(column) or (), strict=False))
    return get_field(column, inner_path), schema


def _has_placeholder(schema: Schema) -> bool:
    return schema.get("type") == "string" or get_field(schema, "items.type") in ("int32", "int64", "string")


def _is_full_row(before: object, after: dict[str, Any], name: str) -> bool:
    """Return whether `before` is the whole old row, from which Debezium fills in unchanged values."""
    if not isinstance(before, dict):
        return False
    return before.get(name) is not None or all(before.get(column) for column, value in after.items() if value)


def _may_be_out_of_line(dim: int, schema: Schema, row: dict[str, Any]) -> bool:
    """The largest value moves first, so the vector moves only if the row is too long without larger values."""
    vector_size = _ARRAY_HEADER_BYTES + dim * _BYTES_PER_COORDINATE.get(str(schema.get("name")), 8)
    other_size = sum(
        min(vector_size, _estimate_stored_size(value, vector_size))
        for value in row.values()
        if value is not None
    )
    return vector_size * (1 + _UNSEEN_COLUMN_COUNT) + other_size > _TOAST_THRESHOLD_BYTES


def _estimate_stored_size(value: object, default_size: int) -> int:
    if isinstance(value, str):
        return 4 + len(value.encode())
    return 8 if isinstance(value, int | float) else default_size
