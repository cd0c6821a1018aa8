"""Conversion of Arrow columns to the points, signs and labels that a sketch takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.change_feed import CHANGE_TYPE_COLUMN, CHANGE_TYPE_SIGNS
from sketches.errors import InvalidInputError
from sketches.validation import validate_column_names

# A batch may have this column of lists instead of the coordinates' columns, with their values in order.
PACKED_COLUMN = "__streamproc_point"
_OPERATION_COLUMN = "op"  # of archived events, in which an empty value is an insertion
_UPSERT_COLUMNS = ("__deleted", "__op", "_fivetran_deleted")  # of change logs whose updates lack the old row


def split_column_path(name: str, column_names: Sequence[str]) -> list[str]:
    """Return `[name]` if a column has that name, or else the column and the struct fields of a dotted `name`.

    Raises:
        InvalidInputError: `column_names` has neither.
    """
    if name in column_names:
        return [name]
    if isinstance(name, str) and (path := name.split("."))[0] in column_names:
        return path
    available = ", ".join(map(repr, column_names[:12])) + ", ..." * (len(column_names) > 12)
    raise InvalidInputError(f"there is no column {name!r} among {available}: correct the name")


def get_column(batch: pa.RecordBatch, name: str) -> pa.Array:
    """Return the column or struct field `name` of `batch`, without dictionary encoding or an extension type."""
    column_name, *fields = split_column_path(name, batch.column_names)
    column = batch[column_name]
    try:
        column = pc.struct_field(column, fields) if fields else column
    except pa.ArrowException:
        raise InvalidInputError(f"column {column_name!r} has no field {name!r}: correct the name") from None
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def convert_numbers(values: pa.Array, name: str) -> pa.Array:
    """Return the `values` of column `name` as float32 if they have that type, and otherwise as float64."""
    types, data_type = pa.types, values.type
    if types.is_decimal(data_type):
        values = values.cast(pa.string())  # gives the nearest float, which a direct cast may miss
    elif not any(
        test(data_type) for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_null)
    ):
        raise InvalidInputError(f"column {name!r} holds {data_type}, not numbers: cast it to a numeric type")
    return values if data_type == pa.float32() else values.cast(pa.float64(), safe=False)


def read_labels(batch: pa.RecordBatch, name: str | None) -> pa.Array | None:
    """Return the ids, groups or keys in column `name`. Dates, decimals and booleans become their text."""
    if name is None:
        return None
    column = get_column(batch, name)
    tests = (pa.types.is_date, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_string_view)
    return column.cast(pa.large_string()) if any(test(column.type) for test in tests) else column


def find_sign_column(column_names: Sequence[str]) -> str | None:
    """Return the column that marks deletions, if there is one, so that they are not counted as insertions.

    Raises:
        InvalidInputError: Several columns could mark them, or the table is a log of upserts.
    """
    if name := next((name for name in column_names if str(name).lower() in _UPSERT_COLUMNS), None):
        raise InvalidInputError(
            f"column {name!r} marks a change log, whose updates lack the old row: "
            "keep the latest row of each id unless it is deleted, and then drop that column"
        )
    names = [name for name in column_names if str(name).lower() in (_OPERATION_COLUMN, CHANGE_TYPE_COLUMN)]
    if len(names) > 1:
        raise InvalidInputError(
            f"both {names[0]!r} and {names[1]!r} could mark deletions: choose one with sign="
        )
    return names[0] if names else None


def read_signs(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """Return the (n,) signs in column `name`, which holds 1 and -1, or a change feed's `_change_type` values."""
    encoded = get_column(batch, name).dictionary_encode(null_encoding="encode")
    signs = []
    for value in encoded.dictionary.to_pylist():
        sign = CHANGE_TYPE_SIGNS.get(value.lower()) if isinstance(value, str) else value
        if name.lower() == _OPERATION_COLUMN and value in (None, ""):
            sign = 1
        if isinstance(sign, bool) or sign not in (1, -1):
            raise InvalidInputError(
                f"the sign column {name!r} has {value!r}: use 1, -1, {', '.join(CHANGE_TYPE_SIGNS)}. "
                "Write an update as a deletion and an insertion, or drop the column to insert every row"
            )
        signs.append(sign)
    return np.array(signs, np.int64)[encoded.indices.to_numpy()]


@dataclass(frozen=True)
class PointReader:
    """Reads points from a column for each coordinate, or from one column of lists or Spark ML vectors.

    Attributes:
        fill: The value of each missing coordinate. It does not replace a vector that is null.
    """

    columns: tuple[str, ...] | None
    vector: str | None
    fill: Any = None

    @classmethod
    def create(cls, columns: Sequence[str] | None, vector: str | None, fill: Any) -> PointReader:
        """Raise `InvalidInputError` unless exactly one of `columns` and `vector` names the coordinates."""
        if (columns is None) == (vector is None):
            raise InvalidInputError(
                'name the coordinates with either columns=["x", "y"] or vector="embedding"'
            )
        return cls(None if columns is None else validate_column_names(columns, len(columns)), vector, fill)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that `read_points` reads."""
        return self.columns or (str(self.vector),)

    def read_points(self, batch: pa.RecordBatch, dim: int | None) -> np.ndarray:
        """Return (n, dim) points, with NaN where a value is null. Without `dim`, the first vector sets it."""
        if PACKED_COLUMN in batch.column_names:
            X, is_present = _read_vectors(batch[PACKED_COLUMN], PACKED_COLUMN, dim)
        elif self.columns:
            numbers = [convert_numbers(get_column(batch, name), name) for name in self.columns]
            X = np.asarray(pa.record_batch(numbers, self.columns).to_tensor(null_to_nan=True))
            is_present = np.array(True)
        else:
            X, is_present = _read_vectors(get_column(batch, str(self.vector)), str(self.vector), dim)
        if self.fill is None:
            return X
        if np.shape(self.fill) not in ((), X.shape[1:]):
            raise InvalidInputError(
                f"fill must be one number, or one for each of the {X.shape[1]} coordinates"
            )
        return np.where(np.isnan(X) & is_present, np.asarray(self.fill, np.float64), X)


def _read_vectors(column: pa.Array, name: str, dim: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, dim) points, and an (n, 1) mask of the vectors that are not null."""
    is_spark_vector = pa.types.is_struct(column.type) and {"size", "indices", "values"} <= set(
        column.type.names
    )
    lists = pc.struct_field(column, "values") if is_spark_vector else column
    if pa.types.is_null(lists.type):
        lists = lists.cast(pa.list_(pa.float64()))
    if not hasattr(lists.type, "value_type"):
        raise InvalidInputError(
            f"column {name!r} holds {column.type}, not lists or Spark ML vectors: convert it, or use columns="
        )
    value_counts = pc.list_value_length(lists)
    # A sparse vector states its length in `size`, which is null in a dense one.
    sizes = pc.struct_field(column, "size") if is_spark_vector else pa.nulls(len(column), pa.int32())
    lengths = pc.coalesce(sizes, value_counts).fill_null(-1).to_numpy()
    is_present = lengths >= 0
    dim = dim or max(int(lengths[is_present.argmax()]), 1)
    if len(other_lengths := lengths[is_present & (lengths != dim)]):
        raise InvalidInputError(
            f"column {name!r} has a vector of length {other_lengths[0]}, but the points have {dim} coordinates: "
            "correct or filter out that row"
        )
    values = convert_numbers(lists.flatten(), name).to_numpy(zero_copy_only=False)
    is_sparse = np.asarray(sizes.is_valid())
    if is_present.all() and not is_sparse.any():
        return values.reshape(-1, dim), is_present[:, None]
    X = np.zeros((len(column), dim), values.dtype)
    X[~is_present] = np.nan
    value_rows = np.repeat(np.arange(len(column)), value_counts.fill_null(0).to_numpy())
    is_sparse_value = is_sparse[value_rows]
    X[is_present & ~is_sparse] = values[~is_sparse_value].reshape(-1, dim)
    if is_sparse.any():
        indices = pc.struct_field(column, "indices").filter(is_sparse).flatten().to_numpy()
        X[value_rows[is_sparse_value], indices] = values[is_sparse_value]
    return X, is_present[:, None]
