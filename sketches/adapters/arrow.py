"""Sketching and labelling of Arrow batches: the tasks that a distributed engine runs on each partition.

A task is a pure function of its input, and its result is a serialized sketch. An engine keeps one result for
each task, so a task that is retried or duplicated counts once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from sketches.adapters.arrow_columns import (
    PointReader,
    convert_numbers,
    find_sign_column,
    get_column,
    read_labels,
    read_signs,
    split_column_path,
)
from sketches.clustering.result import Clustering
from sketches.dynamic.encoding import find_row_errors
from sketches.errors import InvalidInputError
from sketches.keyed.keys import normalize_key, parse_keys
from sketches.keyed.sketch import KeyedSketch
from sketches.serialization import KEYED_MAGIC
from sketches.sketch import Sketch
from sketches.threads import call_with_threads

MERGE_FAN_IN = 8  # the number of sketches that one task of the merge tree adds
OUTPUT_COLUMNS = ("cluster", "distance")
_BATCH_VALUES = 1 << 20  # a larger batch is converted in slices

type AnySketch = Sketch | KeyedSketch


class SketchBuilder:
    """Sketches the partitions of a table. It can be sent to other processes.

    >>> table = pa.table({"x": [0.0, 2.0, 9.0]})
    >>> builder = SketchBuilder(table.column_names, columns=["x"])
    >>> parts = [builder.sketch_partition(part.to_batches()) for part in (table[:1], table[1:])]
    >>> builder.load_sketch(merge_sketches(parts))
    <Sketch of 3 points: dim=1, dtype=float64>

    Args:
        column_names: The names of all the table's columns. A dotted name below denotes a field of a struct.
        columns: The column of each coordinate.
        vector: Instead of `columns`, a column of lists or of Spark ML vectors.
        id, weight, group: The columns with these roles.
        sign: A column of 1 and -1, or of a change feed's values. By default `op` or `_change_type`.
        key_by: The column of keys. The result is then a `KeyedSketch`.
        fill: The value of a missing coordinate: one number, or one for each coordinate.
        options: The arguments of `Sketch`. `dim` is optional, and `weight` and `group` imply their flags.

    Attributes:
        input_columns: The only columns that `sketch_partition` reads.
        role_columns: Those that it reads for another purpose than coordinates.

    Raises:
        InvalidInputError: A column does not exist, or an option is invalid.
    """

    def __init__(
        self,
        column_names: Sequence[str],
        *,
        columns: Sequence[str] | None = None,
        vector: str | None = None,
        id: str | None = None,
        sign: str | None = None,
        weight: str | None = None,
        group: str | None = None,
        key_by: str | None = None,
        fill: Any = None,
        **options: Any,
    ) -> None:
        self._points = PointReader.create(columns, vector, fill)
        self._id, self._weight, self._group, self._key_by = id, weight, group, key_by
        self._sign = find_sign_column(column_names) if sign is None else sign
        self.role_columns = _list_input_columns([id, self._sign, weight, group, key_by], column_names)
        self.input_columns = _list_input_columns([*self._points.names, *self.role_columns], column_names)
        self._dim = options.pop("dim", None if columns is None else len(columns))
        flags = {"weighted": weight is not None, "grouped": group is not None}
        self._options: dict[str, Any] = flags | options | {"columns": self._points.columns}
        if self._dim is not None:
            self._create_sketch(self._dim)  # reports an invalid option before a job starts

    def sketch_partition(self, batches: Iterable[pa.RecordBatch]) -> bytes:
        """Return the serialized sketch of `batches`, or b"" if they have no rows. It uses one thread.

        Raises:
            InvalidInputError: A column has an unsuitable type, or a row is invalid.
        """
        return call_with_threads(1, self._sketch_batches, batches)

    def load_sketch(self, data: bytes) -> AnySketch:
        """Return the sketch in `data`, a result of `sketch_partition` or `merge_sketches`.

        Raises:
            InvalidInputError: There were no rows, and the length of the vectors is unknown.
        """
        if not data and self._dim is None:
            raise InvalidInputError(
                f"there are no rows, so the length of {self._points.vector!r} is unknown: pass dim="
            )
        sketch = _deserialize_sketch(data) if data else self._create_sketch(self._dim)
        sketch.threads = self._options.get("threads")
        return sketch

    def _create_sketch(self, dim: int, **overrides: Any) -> AnySketch:
        return (Sketch if self._key_by is None else KeyedSketch)(dim, **self._options | overrides)

    def _sketch_batches(self, batches: Iterable[pa.RecordBatch]) -> bytes:
        sketch = None
        for batch in _split_batches(batches):
            X = self._points.read_points(batch, self._dim if sketch is None else sketch.dim)
            if sketch is None:
                sketch = self._create_sketch(X.shape[1], threads=1)
            self._update_sketch(sketch, X, batch)
        return b"" if sketch is None else sketch.to_bytes()

    def _update_sketch(self, sketch: Any, X: np.ndarray, batch: pa.RecordBatch) -> None:
        weights = None
        if self._weight is not None:
            weights = convert_numbers(get_column(batch, self._weight), self._weight)
            weights = weights.cast(pa.float64()).to_numpy(zero_copy_only=False)
        ids, keys = read_labels(batch, self._id), read_labels(batch, self._key_by)
        errors = find_row_errors(X, sketch.settings, 1, self._points.columns, weights)
        if keys is not None:
            errors = errors or sketch.find_key_errors(keys)
        for row, reason in errors.items():
            # A row's index within an engine's batch would not help to find it.
            location = f"a row of {self._points.vector!r}" if self._points.vector else "a row"
            location = location if ids is None else f"the row with {self._id} {ids[row].as_py()!r}"
            raise InvalidInputError(f"{location}: {reason}")
        signs = 1 if self._sign is None else read_signs(batch, self._sign)
        key_argument = {} if keys is None else {"keys": keys}
        sketch.update(
            X, signs, ids, weights, read_labels(batch, self._group), check_input=False, **key_argument
        )


def merge_sketches(parts: Iterable[bytes]) -> bytes:
    """Return the serialized sum of the serialized sketches `parts`, read one at a time. It uses one thread.

    The order and the grouping of merges do not affect the result. b"" stands for a partition without rows.

    Raises:
        InvalidInputError: The settings of two parts differ, as when their vectors have different lengths.
    """
    return call_with_threads(1, _add_parts, filter(None, parts))


def _add_parts(parts: Iterator[bytes]) -> bytes:
    first, second = next(parts, b""), next(parts, None)
    if second is None:
        return first
    total: Any = _deserialize_sketch(first)
    for part in chain([second], parts):
        total += _deserialize_sketch(part)
    return total.to_bytes()


def _deserialize_sketch(data: bytes) -> AnySketch:
    return (KeyedSketch if data.startswith(KEYED_MAGIC) else Sketch).from_bytes(data)


class ClusterAssigner:
    """Labels the rows of a table from a clustering. It can be sent to other processes.

    Args:
        column_names: The names of all the table's columns.
        result: A `Clustering`, or with `key_by` a dict of them by key.
        columns, vector, fill: As in `SketchBuilder`. `columns` defaults to those of `result`.
        id: The column of ids, by which a clustering with size bounds divides tied rows.
        group: The column of groups, which a fair clustering requires.
        key_by: The column of keys.
        output_columns: The names for the cluster id and the distance.

    Attributes:
        input_columns: The only columns that `assign_batch` reads.
        output_schema: The schema of its result.

    Raises:
        InvalidInputError: An input column does not exist, an output column does, or the arguments conflict.
    """

    def __init__(
        self,
        column_names: Sequence[str],
        result: Clustering | Mapping[Any, Clustering],
        *,
        columns: Sequence[str] | None = None,
        vector: str | None = None,
        id: str | None = None,
        group: str | None = None,
        key_by: str | None = None,
        fill: Any = None,
        output_columns: tuple[str, str] = OUTPUT_COLUMNS,
    ) -> None:
        if isinstance(result, Mapping) != (key_by is not None):
            raise InvalidInputError(
                "key_by= and a dict of clusterings by key go together: pass both or neither"
            )
        results = result if isinstance(result, Mapping) else {"": result}
        if not all(isinstance(each, Clustering) for each in results.values()):
            raise InvalidInputError("result must be a Clustering: pass sketch.cluster(k)")
        self._results = {normalize_key(key): each for key, each in results.items() if len(each.centers)}
        if (first := next(iter(self._results.values()), None)) is None:
            raise InvalidInputError(
                "result has no centres to label rows with: insert points and cluster again"
            )
        self._dim = first.centers.shape[1]
        self._points = PointReader.create(
            first.columns if columns is vector is None else columns, vector, fill
        )
        if first.columns and set(first.columns) == set(self._points.names):
            # Matched by name, as in `Clustering.assign`.
            self._points = PointReader(first.columns, None, fill)
        if columns is not None and len(columns) != self._dim:
            raise InvalidInputError(
                f"columns has {len(columns)} names, but the centres have {self._dim} coordinates"
            )
        self._id, self._group, self._key_by = id, group, key_by
        self.input_columns = _list_input_columns([*self._points.names, id, group, key_by], column_names)
        self.output_schema = _build_output_schema(output_columns, column_names)

    def assign_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return each row's cluster id and distance. It uses one thread.

        Both are null if a coordinate is missing or infinite, or if the row's key has no clustering.

        Raises:
            InvalidInputError: A column has an unsuitable type, or a point is invalid under the metric.
        """
        labels, distances = np.zeros(len(batch), np.int64), np.full(len(batch), np.nan)
        if len(batch):
            X = self._points.read_points(batch, self._dim)
            ids, groups = read_labels(batch, self._id), read_labels(batch, self._group)
            for result, rows in self._group_rows(batch, np.isfinite(X).all(axis=1)):
                points = X if len(rows) == len(X) else X[rows]
                row_labels = (None if column is None else column.take(rows) for column in (groups, ids))
                labels[rows], distances[rows] = call_with_threads(1, result.assign, points, *row_labels)
        is_null = np.isnan(distances)
        columns = [pa.array(labels, mask=is_null), pa.array(distances, mask=is_null)]
        return pa.record_batch(columns, schema=self.output_schema)

    def _group_rows(
        self, batch: pa.RecordBatch, is_valid: np.ndarray
    ) -> Iterator[tuple[Clustering, np.ndarray]]:
        """Yield each clustering with the indices of its valid rows."""
        if self._key_by is None:
            yield self._results[""], np.flatnonzero(is_valid)
            return
        keys, key_indices = parse_keys(read_labels(batch, self._key_by), len(batch)).dictionary
        rows = np.flatnonzero(is_valid & (key_indices >= 0))
        rows = rows[key_indices[rows].argsort(kind="stable")]
        ends = np.cumsum(np.bincount(key_indices[rows], minlength=len(keys)))
        for key, key_rows in zip(keys, np.split(rows, ends)[:-1], strict=True):
            if key in self._results:
                yield self._results[key], key_rows


def _list_input_columns(names: Iterable[str | None], column_names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(split_column_path(name, column_names)[0] for name in names if name is not None))


def _build_output_schema(output_columns: tuple[str, str], column_names: Sequence[str]) -> pa.Schema:
    if isinstance(output_columns, str) or not len(output_columns) == len(set(output_columns)) == 2:
        raise InvalidInputError(f"output_columns must be two different names, not {output_columns!r}")
    existing_names = {str(name).lower() for name in column_names}  # Spark ignores letter case
    if conflicts := [name for name in output_columns if name.lower() in existing_names]:
        raise InvalidInputError(
            f"the table already has a column {conflicts[0]!r}: "
            'pass other names, as in output_columns=("cluster_id", "center_distance")'
        )
    return pa.schema(zip(output_columns, (pa.int64(), pa.float64()), strict=True))


def _split_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        step = max(1, len(batch) * 8 * _BATCH_VALUES // max(batch.nbytes, 8 * _BATCH_VALUES))
        yield from (batch[start : start + step] for start in range(0, len(batch), step))
