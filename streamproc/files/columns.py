"""Selection of a file's coordinate columns, and of the columns that hold an event's other fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sketches.limits import MAX_DIM
from streamproc.column_names import ColumnIndex, format_columns_option, format_names, normalize_name
from streamproc.config_tables import EVENT_FIELDS
from streamproc.errors import UserError
from streamproc.files.identifiers import (
    classify_non_coordinate,
    describe_ambiguous_column,
    is_axis_name,
    is_consecutive,
)
from streamproc.files.operation_formats import EVENT_FORMAT, OPERATION_FORMATS, OperationFormat
from streamproc.files.parsing import is_numeric_column
from streamproc.files.source import ReadOptions, SourceLocation, SourceSchema
from streamproc.files.vectors import VectorColumn, detect_vector_column

MAX_COLUMNS = 100_000

type ColumnSamples = Sequence[Sequence[object]]


class PointColumns(NamedTuple):
    """The indices of the columns that describe a point. A vector has one coordinate column."""

    coordinates: list[int]
    weight: int | None = None
    group: int | None = None


@dataclass(frozen=True)
class ColumnSelection:
    """The role of each selected column, by index into `names`.

    `old` describes the point that an update replaces. It has no coordinates if the file does not state them.
    `extra` has the column of each of `ReadOptions.extra_fields`, and `range_indices` those that hold numbers.
    `constants` has the values of the last columns, which are in directory names. The properties that list indices
    are for readers, and omit them.
    """

    names: Sequence[str]
    dim: int
    new: PointColumns
    old: PointColumns
    vector: VectorColumn | None = None
    op: int | None = None
    id: int | None = None
    operation_format: OperationFormat = EVENT_FORMAT
    keeps_invalid_rows: bool = False
    extra: Mapping[str, int] = field(default_factory=dict)
    range_indices: Sequence[int] = ()
    constants: Mapping[int, str | None] = field(default_factory=dict)

    @property
    def file_column_count(self) -> int:
        return len(self.names) - len(self.constants)

    @property
    def numeric_indices(self) -> list[int]:
        """The columns of coordinates and weights, and those that a rule compares with bounds."""
        indices = [index for point in (self.new, self.old) for index in (*point.coordinates, point.weight)]
        indices.append(self.vector.indices_column if self.vector else None)
        indices += [index for index in self.range_indices if index not in indices]
        return [index for index in indices if index is not None and index not in self.constants]

    @property
    def label_indices(self) -> list[int]:
        """The columns of operations, ids and groups, and the extra fields that are not numeric."""
        numeric_indices = set(self.numeric_indices if self.extra else ())
        extra_indices = [index for index in self.extra.values() if index not in numeric_indices]
        indices = dict.fromkeys((self.op, self.id, self.new.group, self.old.group, *extra_indices))
        return [index for index in indices if index is not None and index not in self.constants]

    @property
    def used_indices(self) -> list[int]:
        return self.numeric_indices + self.label_indices

    def build_schema(self) -> SourceSchema:
        """Return the selection by column name."""

        def get_name(index: int | None) -> str | None:
            return None if index is None else self.names[index]

        names = tuple(self.names[index] for index in self.new.coordinates)
        return SourceSchema(
            self.dim,
            columns=None if self.vector else names or None,
            vector=names[0] if self.vector else None,
            id=get_name(self.id),
            weight=get_name(self.new.weight),
            group=get_name(self.new.group),
            is_geometry=self.vector is not None and self.vector.encoding in ("geojson", "geometry"),
            operation_format=self.operation_format,
            extra_columns={path: self.names[index] for path, index in self.extra.items()},
        )


def check_column_count(location: SourceLocation, column_count: int) -> None:
    """Raise `UserError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise UserError(
            f"{location.file} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}; "
            "save fewer, with one point in each row"
        )


def check_dim(location: SourceLocation, dim: int) -> None:
    """Raise `UserError` if points of `dim` coordinates exceed `MAX_DIM`."""
    if dim > MAX_DIM:
        raise UserError(
            f"{location.file} has {dim:,} coordinates a point, and at most {MAX_DIM:,} can be used; keep fewer"
        )


def select_columns(
    location: SourceLocation, names: Sequence[str], samples: ColumnSamples, options: ReadOptions
) -> tuple[ColumnSelection, list[str]]:
    """Assign roles to a file's columns, as `options` requests or else from their names and values.

    Args:
        location: The file, for error messages.
        names: The name of each column.
        samples: The first non-missing values of each column.
        options: The columns that the user or the stream's configuration names.

    Returns:
        The selection, and notes that name the columns which it leaves out.

    Raises:
        UserError: If a requested column does not exist, or the coordinates are absent, ambiguous or too many.
    """
    check_column_count(location, len(names))
    names, samples, constants = _append_partition_columns(names, samples, options.partition_values)
    columns = ColumnIndex(names, location.file)
    op, operation_format = _find_operation_column(columns, samples)
    id_ = (
        columns.require_column(options.id) if options.id and options.id != "id" else columns.find_column("id")
    )
    if options.dim and op is not None and set(range(len(names))) == {op, id_} and not options.timestamp:
        no_point = PointColumns([])  # the file only deletes by id
        return ColumnSelection(
            names, options.dim, no_point, no_point, None, op, id_, operation_format, constants=constants
        ), []
    extra = {path: columns.require_column(path) for path in options.extra_fields}
    range_indices = [extra[path] for path in sorted(options.range_fields)]
    weight = columns.require_column(options.weight) if options.weight else None
    group = columns.require_column(options.group) if options.group else None
    # A change feed states an update's old point in a row of its own, so its old_x is an ordinary column.
    has_updates = op is not None and not operation_format.is_unordered
    old_columns = _find_old_columns(names) if has_updates else {}
    reserved = {op, id_, weight, group, *old_columns.values()}
    extra |= {
        f"old.{path}": old_columns[index]
        for path, index in extra.items()
        if index in old_columns and path != options.timestamp
    }
    # A column with a bound may still be a coordinate, as in a bounding box.
    excluded = reserved | (set(extra.values()) - set(range_indices))
    excluded |= {extra[path] for path in (options.key_by, options.timestamp) if path}
    candidates = [index for index in range(len(names)) if index not in excluded and index not in constants]
    vectors = {
        index: vector
        for index in candidates
        if (vector := detect_vector_column(index, columns, samples, options.dim))
    }

    notes: list[str] = []
    if not (coordinates := _find_requested_columns(columns, samples, vectors, options)):
        if op is None:
            _reject_unnamed_op_column(columns, samples, candidates)
        coordinates, notes = _infer_coordinates(columns, samples, candidates, vectors)
    elif len(set(coordinates) - reserved) < len(coordinates):
        raise UserError(
            f"{location.file}: among the coordinates {format_names([names[index] for index in coordinates])}, "
            "one is named twice or is already the op, id, weight or group"
        )
    elif len(coordinates) > 1 and not vectors.keys().isdisjoint(coordinates):
        raise UserError(
            f"{location.file}: a column of lists holds complete points; name it alone in --columns"
        )

    vector = vectors.get(coordinates[0])
    if vector and vector.problem:
        raise UserError(f"{location.file}: column {names[coordinates[0]]!r} {vector.problem}")
    check_dim(location, dim := vector.dim if vector else len(coordinates))
    if vector and has_updates and (old_vector := columns.find_column("old")) is not None:
        old_columns[coordinates[0]] = old_vector
    has_old_point = all(index in old_columns for index in coordinates) and not (
        vector and vector.encoding == "sparse"
    )
    old = PointColumns(
        [old_columns[index] for index in coordinates] if has_old_point else [],
        None if weight is None else old_columns.get(weight),
        None if group is None else old_columns.get(group),
    )
    new = PointColumns(coordinates, weight, group)
    used = {*reserved, *extra.values(), *coordinates}
    if unused_keys := [names[index] for index in constants if index not in used]:
        notes.append(f"Left out (only in directory names): {format_names(unused_keys)}")
    return ColumnSelection(
        names,
        dim,
        new,
        old,
        vector,
        op,
        id_,
        operation_format,
        options.keeps_invalid_rows,
        extra,
        range_indices,
        constants,
    ), notes


def _append_partition_columns(
    names: Sequence[str], samples: ColumnSamples, values: Mapping[str, str | None]
) -> tuple[Sequence[str], ColumnSamples, dict[int, str | None]]:
    """Return `names` and `samples` with the keys of `values` that they lack, and the value at each new index."""
    file_names = set(map(normalize_name, names)) if values else set()
    added = {key: value for key, value in values.items() if normalize_name(key) not in file_names}
    added_samples = [[] if value is None else [value] for value in added.values()]
    return [*names, *added], [*samples, *added_samples], dict(enumerate(added.values(), len(names)))


def _find_operation_column(
    columns: ColumnIndex, samples: ColumnSamples
) -> tuple[int | None, OperationFormat]:
    """Prefer a column with sampled values, since the JSON reader lists `op` even if no sampled row has it."""
    # Kafka Connect may wrap each row in `payload`. A nested `op` is ordinary data.
    matches = [
        (index, operation_format)
        for operation_format in OPERATION_FORMATS
        for prefix in (("",) if operation_format is EVENT_FORMAT else ("", "payload."))
        if (index := columns.find_column(prefix + operation_format.column)) is not None
    ]
    return min(matches, key=lambda match: not samples[match[0]]) if matches else (None, EVENT_FORMAT)


def _find_old_columns(names: Sequence[str]) -> dict[int, int]:
    """Map the index of each column x to the index of old.x or old_x."""
    indices = {name.lower(): index for index, name in enumerate(names)}
    return {
        index: indices[prefix + name]
        for name, index in indices.items()
        for prefix in ("old_", "old.")
        if prefix + name in indices
    }


def _find_requested_columns(
    columns: ColumnIndex, samples: ColumnSamples, vectors: Mapping[int, VectorColumn], options: ReadOptions
) -> list[int]:
    """Return the coordinates that `options` names, or an empty list if they are to be inferred."""
    requested = options.columns or options.configured_columns or ()
    # In JSON, a struct that is null in some row is also listed as a column without values.
    if len(requested) == 1 and ((parent := columns.find_column(requested[0])) is None or not samples[parent]):
        for child in ("values", "coordinates"):  # the name of a sparse vector's or a GeoJSON point's struct
            if (index := columns.find_column(f"{requested[0]}.{child}")) is not None and index in vectors:
                return [index]
    if options.columns:
        return columns.resolve_columns(options.columns)
    has_vector = any(not vector.exclusion for vector in vectors.values())
    if has_vector and any(columns.find_column(name) is None for name in requested):
        return []
    return list(map(columns.require_column, requested))


def _reject_unnamed_op_column(columns: ColumnIndex, samples: ColumnSamples, candidates: list[int]) -> None:
    for index in candidates:
        if samples[index] and all(
            isinstance(value, str) and value.strip().lower() in EVENT_FORMAT.operations
            for value in samples[index]
        ):
            raise UserError(
                f"{columns.source_name}: column {columns.names[index]!r} seems to hold each row's operation; "
                "rename it to op, or name the coordinates with --columns to insert every row"
            )


def _infer_coordinates(
    columns: ColumnIndex, samples: ColumnSamples, candidates: list[int], vectors: Mapping[int, VectorColumn]
) -> tuple[list[int], list[str]]:
    """Return one vector column or all scalar measurements, and notes on the other columns."""
    names, file = columns.names, columns.source_name
    eligible = [index for index, vector in vectors.items() if not vector.exclusion]
    eligible = [index for index in eligible if names[index].lower() != "old"] or eligible
    eligible = [index for index in eligible if names[index].strip().lower() == "point"] or eligible
    if len(eligible) > 1:
        raise UserError(
            f"{file} has several columns of lists or geometries ({format_names([names[i] for i in eligible])}); "
            "choose one with --columns"
        )
    if eligible and vectors[eligible[0]].is_evident:
        return eligible, _format_vector_notes(names, samples, candidates, eligible[0])
    scalars, excluded = _classify_scalar_columns(columns, samples, candidates, vectors)
    if eligible and len(scalars) > 1:
        raise UserError(
            f"{file}: the points could be the lists in {names[eligible[0]]!r} or the other numeric columns; pass "
            f"{_format_choice(names, eligible)} or {_format_choice(names, scalars)}"
        )
    if eligible:
        return eligible, _format_vector_notes(names, samples, candidates, eligible[0])
    if (
        not scalars
        and len(vectors) == 1
        and vectors[index := next(iter(vectors))].exclusion != "lists of ids"
    ):
        return [index], []  # reading the only list column reports the row or the type that is at fault
    notes = [f"Left out ({reason}): {format_names(labels)}" for reason, labels in excluded.items()]
    if not scalars:
        first_values = format_names([str(samples[index][0]) for index in candidates if samples[index]], 4)
        sentences = [f"{file} has no column of numbers to cluster", *notes]
        sentences += [f"It starts with {first_values}"] if first_values else []
        raise UserError(
            f"{'. '.join(sentences)}. Write one number or a list such as [1.5, 2] in each cell, or name the "
            "coordinates with --columns"
        )
    _reject_ambiguous_columns(columns, samples, scalars)
    return scalars, notes


def _format_vector_notes(
    names: Sequence[str], samples: ColumnSamples, candidates: list[int], vector: int
) -> list[str]:
    others = [names[i] for i in candidates if i != vector and samples[i] and names[i].lower() != "old"]
    return (
        [f"Left out (the point is in {format_names([names[vector]])}): {format_names(others)}"]
        if others
        else []
    )


def _classify_scalar_columns(
    columns: ColumnIndex, samples: ColumnSamples, candidates: list[int], vectors: Mapping[int, VectorColumn]
) -> tuple[list[int], dict[str, list[str]]]:
    """Return the indices of the measurements, and the other columns' names by the reason for their exclusion."""
    selected: list[int] = []
    excluded: dict[str, list[str]] = {}
    for index in candidates:
        name, values = columns.names[index], samples[index]
        reason: str | None
        if not name or name.startswith(("Unnamed: ", "__index_level_")):
            reason, name = "unnamed, like a row index", f"column {index + 1}" if values else ""
        elif not values:
            reason, name = "empty at the start of the file", "" if name in EVENT_FIELDS else name
        elif index in vectors:
            reason = vectors[index].exclusion or "lists"
        elif not is_numeric_column(values, name):
            reason = "not numbers"
        elif (reason := classify_non_coordinate(name, values)) is None:
            selected.append(columns.require_column(name))  # rejects a duplicate name
            continue
        if name:
            excluded.setdefault(reason, []).append(name)
    counter = next((index for index in selected if is_consecutive(samples[index])), None)
    if counter is not None and len(selected) > 2:
        name = columns.names[counter]
        if not is_axis_name(name) and (counter == 0 or not name.isdecimal()):
            excluded["numbers the rows"] = [name]
            selected.remove(counter)
    return selected, excluded


def _reject_ambiguous_columns(columns: ColumnIndex, samples: ColumnSamples, scalars: list[int]) -> None:
    """Raise `UserError` if a minority of `scalars` look like ids or times, which would dominate the result."""
    names = columns.names
    ambiguous = {i: kind for i in scalars if (kind := describe_ambiguous_column(names[i], samples[i]))}
    if ambiguous and len(scalars) > 2 * len(ambiguous):
        index, kind = next(iter(ambiguous.items()))
        raise UserError(
            f"{columns.source_name}: column {names[index]!r} could be {kind} or a measurement; pass "
            f"{_format_choice(names, [i for i in scalars if i not in ambiguous])} to leave it out, or "
            f"{_format_choice(names, scalars)} to keep it"
        )


def _format_choice(names: Sequence[str], indices: list[int]) -> str:
    if len(indices) > 50:
        return f"--columns with {format_names([names[index] for index in indices])}"
    return format_columns_option(names[index] for index in indices)
