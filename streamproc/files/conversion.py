"""Conversion of a file's selected columns, as Arrow arrays or Python values, to batches of events."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamproc.batches import EventBatch, Operation, is_list, is_number, is_text
from streamproc.errors import UserError
from streamproc.files import parsing
from streamproc.files.columns import ColumnSelection, PointColumns
from streamproc.files.geometry import parse_points
from streamproc.files.parsing import NumberFormat
from streamproc.files.source import MAX_BATCH_VALUES, LineNumbers, RowBatch, SourceLocation
from streamproc.files.vectors import parse_list_column

MAX_LABEL_BYTES = 64 << 10

type Column = pa.ChunkedArray | list[object]


@dataclass(frozen=True)
class ColumnConverter:
    """Converts the rows that start on `lines`. `columns` and `number_formats` are keyed by column index."""

    location: SourceLocation
    selection: ColumnSelection
    number_formats: Mapping[int, NumberFormat]
    columns: Mapping[int, Column]
    lines: LineNumbers

    def convert_batches(self) -> Iterator[RowBatch]:
        """Yield the rows in batches of at most `MAX_BATCH_VALUES` coordinates.

        Raises:
            UserError: At the first cell that is neither missing nor valid for its column's role.
        """
        step = max(1, MAX_BATCH_VALUES // self.selection.dim)
        for start in range(0, len(self.lines), step):
            rows = slice(start, start + step)
            columns = dict(self.columns)
            if len(self.lines) > step:
                columns = {index: column[rows] for index, column in columns.items()}
            for index, value in self.selection.constants.items():
                columns[index] = pa.chunked_array(
                    [pa.repeat(pa.scalar(value, pa.string()), len(self.lines[rows]))]
                )
            yield replace(self, columns=columns, lines=self.lines[rows])._convert_rows()

    def _convert_rows(self) -> RowBatch:
        selection = self.selection
        operations = self._convert_operations()
        points, weights, groups = self._convert_point_fields(selection.new)
        events = EventBatch(points, operations, self._convert_labels(selection.id), weights, groups)
        if (
            not selection.new.coordinates
            and not (is_deletion := events.match_operation(Operation.DELETE)).all()
        ):
            reason = "only a deletion may omit its coordinates; add their columns"
            raise self._create_error(int(is_deletion.argmin()), reason)
        if selection.old.coordinates and events.match_operation(Operation.UPDATE).any():
            points, weights, groups = self._convert_point_fields(selection.old)
            events = replace(events, old_points=points, old_weights=weights, old_groups=groups)
        if selection.extra:
            children = map(self._convert_extra_field, selection.extra.values())
            events = replace(
                events, raw_fields=pa.StructArray.from_arrays(list(children), list(selection.extra))
            )
        return RowBatch(self.location, self.lines, events)

    def _convert_extra_field(self, index: int) -> pa.Array:
        """Return a column for rules, timestamps or keys: as numbers, dates or trimmed text."""
        column = self.columns[index]
        if index in self.selection.range_indices or index in self.selection.numeric_indices:
            numbers = self._convert_numbers(index).combine_chunks()
            return pc.if_else(pc.is_nan(numbers), None, numbers)
        if not isinstance(column, list) and (
            pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
        ):
            return column.combine_chunks()
        return self._convert_labels(index)

    def _create_error(self, row: int, reason: str) -> UserError:
        return self.location.create_error(self.lines[row], reason)

    def _convert_point_fields(
        self, point: PointColumns
    ) -> tuple[np.ndarray, np.ndarray | None, pa.Array | None]:
        weights = None if point.weight is None else self._convert_numbers(point.weight).to_numpy()
        return self._convert_coordinates(point.coordinates), weights, self._convert_labels(point.group)

    def _convert_coordinates(self, indices: list[int]) -> np.ndarray:
        """Return the points, shape (n, dim), with NaN for a missing coordinate."""
        vector = self.selection.vector
        if not indices:
            return np.full((len(self.lines), self.selection.dim), np.nan)
        if vector is None:
            table = pa.table(
                [self._convert_numbers(index) for index in indices], names=list(map(str, indices))
            )
            parts = [np.asarray(part.to_tensor(null_to_nan=True)) for part in table.to_batches() if len(part)]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        if vector.encoding == "geometry":
            return self._convert_geometries(indices[0])
        if vector.indices_column is not None:
            return self._convert_sparse_vectors(indices[0], vector.indices_column)
        return self._convert_lists(indices[0], may_have_altitude=vector.encoding == "geojson")

    def _convert_numbers(self, index: int) -> pa.ChunkedArray:
        column = self.columns[index]
        if not isinstance(column, list):
            if pa.types.is_decimal(column.type):
                column = column.cast(pa.string())  # gives the nearest float, which a direct cast may miss
            if is_number(column.type) or pa.types.is_boolean(column.type):
                return column.cast(pa.float64(), safe=False)
            if is_text(column.type) and self.number_formats.get(index, NumberFormat()).decimal != ",":
                with suppress(pa.ArrowInvalid):
                    return column.cast(pa.float64())
            column = column.to_pylist()
        return pa.chunked_array([self._parse_values(index, column, range(len(column)))])

    def _parse_values(self, index: int, values: Sequence[object], rows: LineNumbers) -> np.ndarray:
        """Parse the cells or list items `values` of column `index`. `rows` holds the row of each."""
        name = self.selection.names[index]
        number_format = self.number_formats.get(index) or NumberFormat(
            hemispheres=parsing.get_hemispheres(name)
        )
        cache: dict[str, float] = {}
        numbers = np.empty(len(values))
        for position, value in enumerate(values):
            try:
                if not isinstance(value, str):
                    numbers[position] = parsing.parse_number(value, number_format)
                    continue
                if value not in cache:
                    cache[value] = parsing.parse_number(value, number_format)
                numbers[position] = cache[value]
            except ValueError as error:
                if value == "..." and self.selection.vector:
                    reason = (
                        f"the vectors in column {name!r} contain '...', because NumPy shortened them when they were "
                        "saved; the omitted numbers are lost, so save the vectors again with .tolist()"
                    )
                # A number in another format puts the entire column in doubt. An isolated word does not.
                elif self.selection.keeps_invalid_rows and not parsing.is_number(value):
                    numbers[position] = np.inf
                    continue
                elif value == name:
                    reason = "the header is repeated; remove the line"
                else:
                    reason = (
                        f"{str(value).strip()[:40]!r} in column {name!r} {error}. An empty cell skips the row"
                    )
                raise self._create_error(rows[position], reason) from None
        return numbers

    def _measure_lists(self, index: int) -> tuple[Column, np.ndarray]:
        """Return column `index` as lists, and their lengths. The length of a missing list is -1."""
        column = self.columns[index]
        if isinstance(column, list) or not is_list(column.type):
            is_literal = not isinstance(column, list) and is_text(column.type)
            column = parse_list_column(
                column if is_literal or isinstance(column, list) else column.to_pylist()
            )
        if isinstance(column, list):
            column = [value if value is None or isinstance(value, list) else [value] for value in column]
            return column, np.array([len(value) if isinstance(value, list) else -1 for value in column])
        return column, pc.list_value_length(column).fill_null(-1).to_numpy()

    def _flatten_lists(self, index: int, column: Column, lengths: np.ndarray) -> np.ndarray:
        if isinstance(column, list):
            items = [item for value in column if isinstance(value, list) for item in value]
            return self._parse_values(index, items, np.repeat(np.arange(len(column)), lengths.clip(0)))
        values = pc.list_flatten(column)
        return (values if values.type == pa.float32() else values.cast(pa.float64(), safe=False)).to_numpy()

    def _check_lengths(self, index: int, lengths: np.ndarray, is_valid: np.ndarray) -> None:
        if not is_valid.all():
            row, name = int(is_valid.argmin()), self.selection.names[index]
            reason = f"wrong dimension: {name!r} has {lengths[row]} coordinates, and {self.selection.dim} in other rows"
            raise self._create_error(row, f"{reason}. Correct or remove the {self.location.unit}")

    def _convert_lists(self, index: int, may_have_altitude: bool) -> np.ndarray:
        dim = self.selection.dim
        column, lengths = self._measure_lists(index)
        is_present = lengths > 0
        self._check_lengths(
            index, lengths, ~is_present | (lengths >= dim if may_have_altitude else lengths == dim)
        )
        values = self._flatten_lists(index, column, lengths)
        if (lengths == dim).all():
            return values.reshape(-1, dim)
        X = np.full((len(lengths), dim), np.nan, values.dtype)
        starts = np.cumsum(lengths[is_present]) - lengths[is_present]
        X[is_present] = values[starts[:, None] + np.arange(dim)]
        return X

    def _convert_sparse_vectors(self, values_column: int, indices_column: int) -> np.ndarray:
        """Expand (indices, values) pairs. A row whose indices are null is dense, as in Spark."""
        dim = self.selection.dim
        value_lists, lengths = self._measure_lists(values_column)
        index_lists, index_counts = self._measure_lists(indices_column)
        is_dense = index_counts < 0
        self._check_lengths(values_column, lengths, ~is_dense | (lengths == dim) | (lengths < 0))
        if len(mismatches := np.flatnonzero(~is_dense & (lengths != index_counts))):
            reason = "the sparse vector has different numbers of `indices` and `values`; correct or remove it"
            raise self._create_error(mismatches[0], reason)
        rows = np.repeat(np.arange(len(lengths)), lengths.clip(0))
        positions = np.empty(len(rows))
        positions[is_dense[rows]] = np.tile(np.arange(dim), np.count_nonzero(is_dense & (lengths > 0)))
        positions[~is_dense[rows]] = self._flatten_lists(indices_column, index_lists, index_counts)
        if len(invalid := np.flatnonzero(~np.isin(positions, np.arange(dim)))):
            reason = f"the sparse vector has the index {positions[invalid[0]]:g}, outside 0 to {dim - 1}; correct it"
            raise self._create_error(rows[invalid[0]], reason)
        X = np.zeros((len(lengths), dim))
        X[lengths < 0] = np.nan
        X[rows, positions.astype(np.intp)] = self._flatten_lists(values_column, value_lists, lengths)
        return X

    def _convert_geometries(self, index: int) -> np.ndarray:
        column = self.columns[index]
        values = column if isinstance(column, list) else column.to_pylist()
        X, is_invalid = parse_points([None if parsing.is_missing(value) else value for value in values])
        if is_invalid.any() and not self.selection.keeps_invalid_rows:
            row = int(is_invalid.argmax())
            reason = (
                f"{str(values[row])[:40]!r} in column {self.selection.names[index]!r} is not a point geometry"
            )
            raise self._create_error(
                row, f"{reason}; replace it by its centroid, or remove the {self.location.unit}"
            )
        X[is_invalid] = np.inf
        return np.ascontiguousarray(X[:, : self.selection.dim])

    def _convert_labels(self, index: int | None) -> pa.Array | None:
        """Return ids or groups: as integers if that changes none of them, since integers are faster to sketch."""
        if index is None:
            return None
        column = self.columns[index]
        if not isinstance(column, list) and column.null_count == len(column):
            return pa.nulls(len(column), pa.int64())
        if not isinstance(column, list) and pa.types.is_integer(column.type):
            return column.combine_chunks()
        if isinstance(column, list) or not is_text(column.type):
            values = column if isinstance(column, list) else column.to_pylist()
            labels = [self._encode_label(index, row, value) for row, value in enumerate(values)]
            column = pa.chunked_array([labels], pa.string())
        text = pc.ascii_trim_whitespace(column.cast(pa.string()).combine_chunks())
        if (pc.max(lengths := pc.binary_length(text)).as_py() or 0) > MAX_LABEL_BYTES:
            reason = f"{self.selection.names[index]!r} is longer than {MAX_LABEL_BYTES:,} bytes; shorten it"
            raise self._create_error(pc.greater(lengths, MAX_LABEL_BYTES).index(True).as_py(), reason)
        text = pc.if_else(pc.equal(text, ""), None, text)
        if pc.any(pc.ends_with(text, ".0")).as_py():
            # pandas writes 17 as 17.0 in a column that has missing values.
            text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
        try:
            integers = text.cast(pa.int64())
        except pa.ArrowInvalid:
            return text
        return integers if integers.cast(pa.string()).equals(text) else text

    def _encode_label(self, index: int, row: int, value: object) -> bytes | None:
        if value is None or value != value:  # None or NaN
            return None
        text = value.hex() if isinstance(value, bytes) else str(value)
        with suppress(UnicodeError):
            if not isinstance(value, list | dict):
                return (text.lower() if isinstance(value, bool) else text).encode()
        reason = f"{self.selection.names[index]!r} is neither a number nor UTF-8 text"
        raise self._create_error(row, f"{reason}; correct it, or save the file as UTF-8")

    def _convert_operations(self) -> np.ndarray | None:
        """Return the `Operation` code of each row, or None if all rows are insertions."""
        column = self._convert_labels(self.selection.op)
        if column is None or column.null_count == len(column):
            return None
        operation_format = self.selection.operation_format
        encoded = column.cast(pa.string()).fill_null("").dictionary_encode()
        words, word_indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        operations = {"": Operation.INSERT, **operation_format.operations}
        codes = np.array([operations.get(word.lower(), Operation.UNKNOWN) for word in words], np.int8)[
            word_indices
        ]
        if len(unknown := np.flatnonzero(codes == np.int8(Operation.UNKNOWN))):
            *choices, last_choice = operation_format.operations
            reason = f"unknown {operation_format.column} {words[word_indices[unknown[0]]][:40]!r}"
            raise self._create_error(unknown[0], f"{reason}; use {', '.join(choices)} or {last_choice}")
        return None if (codes == np.int8(Operation.INSERT)).all() else codes
