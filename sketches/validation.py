"""Validation of the arrays, data frames, group labels and options that callers pass to the library.

Every function raises `InvalidInputError` for an invalid argument. A `name` parameter is the argument's name in
that error.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import mmh3
import numpy as np
from numpy.typing import ArrayLike

from sketches.arrow_strings import get_arrow_strings
from sketches.errors import InvalidInputError
from sketches.space import MAX_COORDINATE, Space

MAX_EFFORT = 1000
MAX_WEIGHT = 1e50
GROUP_NAME_BYTES = 32  # a group's name is stored inside each of the sketch's items
_MIN_HASHED_LABELS = 2_048  # fewer do not repay the setup of a hash table

OBJECTIVE_POWERS = {"k-median": 1, "k-means": 2}  # the objectives that are sums
OBJECTIVES = (*OBJECTIVE_POWERS, "k-center")


def get_objective_power(objective: str) -> int:
    """Return the power to which `objective` raises each distance."""
    if not isinstance(objective, str) or objective not in OBJECTIVES:
        raise InvalidInputError(f"unknown objective {objective!r}; use one of {', '.join(OBJECTIVES)}")
    return OBJECTIVE_POWERS.get(objective, 1)


def validate_integer(value: object, name: str, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum` inclusive."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InvalidInputError(f"{name} must be an integer {bounds}, not {value!r}")


def fill_masked_values(values: Any) -> Any:
    """Replace the masked entries of a masked array, or of a list of them, with NaN.

    `np.asarray` would discard the mask and expose the placeholder under it. Other input is returned unchanged.
    """
    if isinstance(values, list | tuple):
        if values and isinstance(values[0], np.ndarray) and set(map(type, values)) != {np.ndarray}:
            return list(map(fill_masked_values, values))
    elif isinstance(values, np.ndarray) and type(values) is not np.ndarray and np.ma.is_masked(values):
        return np.where(np.ma.getmaskarray(values), np.nan, np.ma.getdata(values))
    return values


def _reject_sparse(values: object, name: str) -> None:
    if hasattr(type(values), "nnz"):
        raise InvalidInputError(
            f"{name} must be dense, not a sparse {type(values).__name__}: "
            "convert it with .toarray(), one batch of rows at a time if it is large"
        )


def _convert_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Convert an object array that holds numbers or, like a data frame's column of vectors, one row per element."""
    first = next((value for value in array.flat if value is not None), None)
    _reject_sparse(first, name)
    if not isinstance(first, np.ndarray | list | tuple):
        return array.astype(np.float64)
    if array.ndim != 1:
        raise InvalidInputError(
            f"{name} has nested arrays in its cells: pass the column of vectors itself, as in frame['embedding']"
        )
    rows = array.tolist()
    for index, row in enumerate(rows):
        if not isinstance(row, np.ndarray | list | tuple) or len(row) != len(first):
            found = f"has length {len(row)}" if isinstance(row, np.ndarray | list | tuple) else f"is {row!r}"
            raise InvalidInputError(
                f"{name} must hold vectors of length {len(first)}, but row {index} {found}: correct or drop it"
            )
    stacked = np.array(fill_masked_values(rows))
    return stacked.astype(np.float64) if stacked.dtype.kind == "O" else stacked


def as_numeric_array(values: Any, name: str) -> np.ndarray:
    """Return `values` as an array of booleans, integers or floats, copied only if necessary.

    Masked entries become NaN, a column of equally long vectors becomes a matrix, and sparse input is rejected.
    """
    array = values
    if type(values) is not np.ndarray or values.dtype.kind == "O":
        _reject_sparse(values[0] if isinstance(values, list | tuple) and values else values, name)
        try:
            array = np.asarray(fill_masked_values(values))
            if array.dtype.kind == "O":
                array = _convert_objects(array, name)
        except InvalidInputError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(
                f"{name} must hold only numbers, in rows of one length: {error}"
            ) from None
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(
            f"{name} must hold real numbers, not {array.dtype.name}: convert or drop the other columns"
        )
    return array


def as_matrix(values: ArrayLike, name: str, dim: int | None = None) -> np.ndarray:
    """Return an (n, dim) array of any real type, without validating its values."""
    array = as_numeric_array(values, name)
    if array.shape == (0,) and dim is not None:
        return array.reshape(0, dim)
    if array.ndim != 2 or array.shape[1] == 0:
        raise InvalidInputError(
            f"{name} must have shape (n, {dim or 'dim'}), not {array.shape}; give one row per point"
        )
    if dim is not None and array.shape[1] != dim:
        raise InvalidInputError(
            f"{name} has {array.shape[1]} columns, but the points have {dim}; give the same columns"
        )
    return array


def validate_finite_matrix(
    values: ArrayLike, name: str, dim: int | None = None, first_row: int = 0
) -> np.ndarray:
    """Return a new (n, dim) float64 array of values within ±MAX_COORDINATE. Errors count rows from `first_row`."""
    rows = np.array(as_matrix(values, name, dim), np.float64, order="C")
    if len(rows) and not -MAX_COORDINATE <= rows.min() <= rows.max() <= MAX_COORDINATE:
        row, column = np.argwhere(~(np.abs(rows) <= MAX_COORDINATE))[0]
        value = rows[row, column]
        remedy = (
            f"beyond ±{MAX_COORDINATE:g} squared distances may overflow, so rescale the data"
            if np.isfinite(value)
            else "coordinates must be finite and not masked, so drop or fill that row"
        )
        value_text = "NaN" if np.isnan(value) else value
        raise InvalidInputError(
            f"{name} has {value_text} in row {first_row + row}, column {column}; {remedy}"
        )
    return rows


def validate_coordinates(
    values: ArrayLike, name: str, space: Space, dim: int | None, first_row: int = 0
) -> np.ndarray:
    """Return `validate_finite_matrix(values)`, if every row is a valid point under the metric of `space`."""
    rows = validate_finite_matrix(values, name, dim, first_row)
    for row, reason in space.find_invalid_rows(rows).items():
        raise InvalidInputError(f"{name}, row {first_row + row}: {reason}")
    return rows


def embed_points(values: ArrayLike, name: str, space: Space, dim: int, first_row: int = 0) -> np.ndarray:
    """Validate (n, dim) points in the user's units, and return them in the solvers' Euclidean space."""
    return space.embed(validate_coordinates(values, name, space, dim, first_row))


def validate_weights(values: ArrayLike, name: str, count: int, maximum: float = MAX_WEIGHT) -> np.ndarray:
    """Return a new (count,) float64 array of values from 0 to `maximum`."""
    array = np.array(as_numeric_array(values, name), np.float64)
    if array.shape != (count,):
        raise InvalidInputError(
            f"{name} must have shape ({count},), not {array.shape}; give one number a point"
        )
    invalid_rows = np.flatnonzero(~((array >= 0) & (array <= maximum)))
    if len(invalid_rows):
        raise InvalidInputError(
            f"{name} has {array[invalid_rows[0]]} in row {invalid_rows[0]}; each must be finite, not negative "
            f"and at most {maximum:g}, so correct or drop that row"
        )
    return array


def get_column_names(X: Any) -> tuple[str, ...] | None:
    """Return the column names of a pandas, polars or Arrow frame, or None unless all of them are strings."""
    names = getattr(X, "column_names", None) or getattr(X, "columns", None)
    if names is None or not len(names) or not all(isinstance(name, str) for name in names):
        return None
    if len(set(names)) < len(names):
        raise InvalidInputError(f"the columns {_format_names(names)} repeat a name: rename one")
    return tuple(names)


def select_columns(X: Any, columns: Sequence[str] | None) -> Any:
    """Return the frame's `columns`, in that order. Input without column names is returned unchanged."""
    if columns is None or (names := get_column_names(X)) is None or names == tuple(columns):
        return X
    available = set(names)
    if missing := [name for name in columns if name not in available]:
        raise InvalidInputError(
            f"there is no column {missing[0]!r} among {_format_names(names)}: "
            f"give {_format_names(columns)}, or an array with no names"
        )
    return X.select(list(columns)) if hasattr(type(X), "select") else X[list(columns)]


def validate_column_names(columns: Any, dim: int) -> tuple[str, ...] | None:
    """Return `columns` as a tuple of `dim` distinct strings, or None if it is None."""
    if columns is None:
        return None
    names = tuple(columns) if np.iterable(columns) and not isinstance(columns, str) else ()
    if not all(isinstance(name, str) for name in names) or not len(set(names)) == len(names) == dim:
        raise InvalidInputError(f"columns must be {dim} different names, one for each coordinate")
    return tuple(map(str, names))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, list(names)[:12])) + (", ..." if len(names) > 12 else "")


def normalize_group_name(label: Any) -> str:
    """Return the name of the group with this label.

    Names are text, so 17 and "17" are one group, and a missing label is the group "". A label longer than
    `GROUP_NAME_BYTES` is replaced by its prefix and a hash.
    """
    if label is None or (isinstance(label, float) and label != label):
        return ""
    if not isinstance(label, str | Integral | np.bool_):
        raise InvalidInputError(f"groups must be integers or strings, but one is {label!r}")
    text = str(label).encode(errors="backslashreplace")
    if len(text) <= GROUP_NAME_BYTES and b"\0" not in text:
        return text.decode()
    prefix = text.replace(b"\0", b"")[: GROUP_NAME_BYTES - 13].decode(errors="ignore")
    return f"{prefix}~{mmh3.mmh3_x64_128_digest(text)[:6].hex()}"


def _find_distinct_integers(labels: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Return the distinct values of at least one label, and the index of each label among them."""
    lowest, highest = int(labels.min()), int(labels.max())
    if highest - lowest < len(labels) and highest < 2**63:  # a lookup table is cheaper than a sort
        offsets = np.subtract(labels, lowest, dtype=np.int64, casting="unsafe")
        is_present = np.bincount(offsets) > 0
        values, indices = np.flatnonzero(is_present) + lowest, (np.cumsum(is_present) - 1).take(offsets)
    else:
        values, indices = np.unique(labels, return_inverse=True)
    return values.tolist(), indices


def _encode_unicode_groups(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Group the labels by a hash of their code points, which avoids one Python string for each label."""
    codes = np.ascontiguousarray(labels).view(np.uint32).reshape(len(labels), -1)
    factors = np.random.default_rng(0).integers(2**32, size=codes.shape[1], dtype=np.uint32)
    slots = (np.einsum("ij,j->i", codes, factors) >> 16).astype(np.intp)
    sample_rows = np.full(1 << 16, -1)
    sample_rows[slots] = np.arange(len(labels))
    is_used = sample_rows >= 0
    values, indices = labels[sample_rows[is_used]], (np.cumsum(is_used) - 1).take(slots)
    if len(collisions := np.flatnonzero(values.take(indices) != labels)):
        other_values, other_indices = np.unique(labels[collisions], return_inverse=True)
        indices[collisions] = len(values) + other_indices
        values = np.concatenate([values, other_values])
    return list(map(normalize_group_name, values.tolist())), indices


def encode_groups(groups: Any, count: int) -> tuple[list[str], np.ndarray]:
    """Return the group names, and a (count,) array with the index of each point's name.

    `groups` is one label, or a sequence of `count` labels. A null or masked label is a missing label.
    """
    if isinstance(groups, str | Integral):
        return [normalize_group_name(groups)], np.zeros(count, np.int64)
    if not hasattr(groups, "__len__") or getattr(groups, "ndim", 1) != 1 or len(groups) != count:
        raise InvalidInputError(
            f"groups must be a flat list or array with one label for each of the {count} points"
        )
    dtype = getattr(groups, "dtype", None)
    if isinstance(dtype, np.dtype) and not np.ma.is_masked(groups):
        if dtype.kind in "iu" and count:
            values, name_indices = _find_distinct_integers(np.asarray(groups))
            return list(map(str, values)), name_indices
        if dtype.kind == "U" and dtype.itemsize and count >= _MIN_HASHED_LABELS:
            return _encode_unicode_groups(np.asarray(groups))
    if count and hasattr(dtype, "categories") and hasattr(groups, "cat"):  # pandas; -1 is a missing label
        labels = [None, *groups.cat.categories.tolist()]
        codes, name_indices = _find_distinct_integers(groups.cat.codes.to_numpy())
        return [normalize_group_name(labels[code + 1]) for code in codes], name_indices
    if (strings := get_arrow_strings(groups)) is not None:
        groups = strings
    if hasattr(groups, "dictionary_encode") and groups.null_count < count:  # Arrow
        combined = groups.combine_chunks() if hasattr(groups, "chunks") else groups
        decoded = combined.dictionary_decode() if hasattr(combined, "dictionary") else combined
        encoded = decoded.dictionary_encode(null_encoding="encode")
        return list(map(normalize_group_name, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()
    if type(groups) is not list or (count and not isinstance(groups[0], str)):
        groups = (
            groups.to_pylist() if hasattr(groups, "to_pylist") else np.asanyarray(groups, object).tolist()
        )
    indices: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        name_indices = np.fromiter(map(indices.__getitem__, groups), np.int64, count)
    except TypeError:
        raise InvalidInputError("groups must be integers or strings, one per point") from None
    return list(map(normalize_group_name, indices)), name_indices
