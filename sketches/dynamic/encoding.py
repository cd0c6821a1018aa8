"""Validation of points, and their canonical encoding as an item's payload.

A payload is a row of 64-bit words: the coordinates, then the weight if the sketch is weighted, then the group's
name if it is grouped.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sketches.dynamic.settings import GROUP_WORDS, MAX_WEIGHT, MIN_WEIGHT, Settings
from sketches.errors import InvalidInputError
from sketches.space import MAX_COORDINATE
from sketches.threads import map_ranges
from sketches.validation import GROUP_NAME_BYTES, as_numeric_array, encode_groups, fill_masked_values

_BLOCK_VALUES = 1 << 17  # small enough that a second pass over a block finds it in the CPU cache
_MAX_COLUMN_WISE_DIM = 5  # NumPy copies narrower rows faster one column at a time


class ValidatedBatch(NamedTuple):
    """The result of `validate_batch`."""

    rows: np.ndarray  # (n, dim)
    weights: np.ndarray | None  # (n,)
    groups: tuple[np.ndarray, np.ndarray] | None  # the words of each name, and each row's index into them


def validate_batch(
    settings: Settings, X: Any, weights: Any = None, groups: Any = None, *, check_input: bool = True
) -> ValidatedBatch:
    """Validate (n, dim) points with their (n,) weights and groups. `check_input=False` skips `find_row_errors`.

    Raises:
        InvalidInputError: An argument or one of its rows is invalid.
    """
    rows = validate_rows(X, settings.dim)
    row_weights = broadcast_weights(weights, len(rows), settings)
    if check_input:
        for row, reason in find_row_errors(rows, settings, max_errors=1, weights=row_weights).items():
            raise InvalidInputError(f"row {row}: {reason}")
    if not settings.grouped:
        if groups is not None:
            raise InvalidInputError("this sketch takes no groups: create it with grouped=True")
        return ValidatedBatch(rows, row_weights, None)
    names, name_indices = encode_groups("" if groups is None else groups, len(rows))
    words = np.array([name.encode() for name in names], f"S{GROUP_NAME_BYTES}").view(np.uint64)
    return ValidatedBatch(rows, row_weights, (words.reshape(-1, GROUP_WORDS), name_indices))


def validate_rows(X: Any, dim: int) -> np.ndarray:
    """Return `X` as an (n, dim) numeric array, without validating its values. A (dim,) array is one point.

    Raises:
        InvalidInputError: `X` is sparse, is not numeric or has another shape.
    """
    rows = as_numeric_array(X, "points")
    if rows.dtype.kind == "b":
        rows = rows.astype(np.float64)
    if rows.ndim == 1 and (dim == 1 or len(rows) in (0, dim)):
        return rows.reshape(-1, dim)
    if rows.ndim != 2 or rows.shape[1] != dim:
        raise InvalidInputError(
            f"wrong dimension: points must have shape (n, {dim}), but these have {rows.shape}"
        )
    return rows


def broadcast_weights(weights: Any, count: int, settings: Settings) -> np.ndarray | None:
    """Return (count,) float64 weights, which default to 1, or None if the sketch is not weighted.

    Raises:
        InvalidInputError: `weights` has another length, or is given for a sketch that is not weighted.
    """
    if not settings.weighted:
        if weights is not None:
            raise InvalidInputError("this sketch takes no weights: create it with weighted=True")
        return None
    try:
        values = 1 if weights is None else fill_masked_values(weights)
        return np.broadcast_to(np.asarray(values, np.float64), count)
    except TypeError, ValueError, OverflowError:
        raise InvalidInputError(f"weights must be one number for each of the {count} points") from None


@cache
def get_coordinate_range(dtype: str, delta: int | None) -> tuple[float, float]:
    """Return the smallest and largest coordinate that a sketch with this `dtype` and `delta` accepts."""
    if delta is not None:
        return 0, delta
    if dtype.startswith("float"):
        largest = min(float(np.finfo(dtype).max), MAX_COORDINATE)
        return -largest, largest
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def find_row_errors(
    rows: np.ndarray,
    settings: Settings,
    max_errors: int | None = None,
    names: Sequence[str] | None = None,
    weights: np.ndarray | None = None,
) -> dict[int, str]:
    """Return the error message of each row that cannot be stored, by ascending row index.

    Args:
        rows: An (n, dim) numeric array.
        settings: The settings of the sketch.
        max_errors: Report at most this many rows.
        names: The column names to use in messages, instead of column indices.
        weights: (n,) weights to validate as well.
    """
    if not rows.size:
        return {}
    errors = settings.space.find_invalid_rows(rows) | _find_coordinate_errors(
        rows, settings, max_errors, names
    )
    if weights is not None:
        is_valid = (weights == 0) | ((weights >= MIN_WEIGHT) & (weights <= MAX_WEIGHT))
        for row in np.flatnonzero(~is_valid)[:max_errors].tolist():
            bounds = f"0, or from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}"
            errors.setdefault(
                row, f"the weight is {weights[row]}, but must be {bounds}: correct or rescale it"
            )
    return dict(sorted(errors.items())[:max_errors]) if errors else errors


def _find_coordinate_errors(
    rows: np.ndarray, settings: Settings, max_errors: int | None, names: Sequence[str] | None
) -> dict[int, str]:
    low, high = get_coordinate_range(settings.dtype, settings.delta)
    may_be_fractional = settings.stored_dtype.kind != "f" and rows.dtype.kind == "f"
    # Python numbers compare exactly, whatever their types. NaN fails every comparison.
    block_size = _BLOCK_VALUES // rows.shape[1] + 1

    def is_in_range(start: int, stop: int) -> bool:
        blocks = (rows[first : min(first + block_size, stop)] for first in range(start, stop, block_size))
        return all(low <= block.min().item() and block.max().item() <= high for block in blocks)

    if not may_be_fractional and all(map_ranges(is_in_range, len(rows), 4 * block_size)):
        return {}
    with np.errstate(invalid="ignore"):  # casting a signalling NaN raises this flag
        floats = rows.astype(np.float64, copy=False)
    needs_check = ~((floats >= low) & (floats <= high) & (np.abs(floats) < 2.0**53 if high < 2**64 else True))
    if may_be_fractional:
        needs_check |= floats != np.floor(floats)
    errors: dict[int, str] = {}
    for row in np.flatnonzero(needs_check.any(axis=1)).tolist():
        for column in np.flatnonzero(needs_check[row]).tolist():
            if reason := _describe_invalid_coordinate(rows[row, column].item(), settings):
                errors[row] = f"coordinate {names[column] if names else column!r} {reason}"
                break
        if len(errors) == max_errors:
            break
    return errors


def _describe_invalid_coordinate(value: float, settings: Settings) -> str | None:
    low, high = get_coordinate_range(settings.dtype, settings.delta)
    if value != value:
        return "is NaN (missing or masked): drop the point, or fill in a finite number"
    if abs(value) == np.inf:
        return "is infinite: drop the point, or fill in a finite number"
    if low <= value <= high and (settings.stored_dtype.kind == "f" or value == int(value)):
        return None
    if settings.delta is not None:
        return f"is {value}, off the lattice of integers from 0 to {high}: round it, or change delta"
    if settings.stored_dtype.kind != "f":
        return f"is {value}, but {settings.dtype} holds integers from {low} to {high}: use another dtype"
    return f"is {value}, beyond the limit of ±{high:g} for {settings.dtype} points: rescale that column"


def encode_batch(batch: ValidatedBatch, settings: Settings) -> np.ndarray:
    """Return the payloads of the rows, as a new (n, payload_words) uint64 array."""
    words = np.empty((len(batch.rows), settings.payload_words), np.uint64)
    write_payloads(batch, settings, slice(None), words)
    return words


def encode_coordinates(rows: np.ndarray, settings: Settings) -> np.ndarray:
    """Return a new (n, payload_words) uint64 array whose rows start with the validated (n, dim) `rows`."""
    return encode_batch(ValidatedBatch(rows, None, None), settings)


def write_payloads(batch: ValidatedBatch, settings: Settings, chunk: slice, words: np.ndarray) -> None:
    """Overwrite the contiguous (n, payload_words) `words` with the payloads of the n rows in `chunk`."""
    rows, dtype, dim = batch.rows[chunk], settings.stored_dtype, settings.stored_dim
    if projection := settings.space.projection:
        rows = projection.apply(rows.astype(dtype, copy=False)).clip(
            *get_coordinate_range(settings.dtype, None)
        )
    rows, padded = rows.astype(dtype, copy=False), words.view(dtype)
    is_contiguous = padded.shape[1] == dim and rows.flags.c_contiguous
    if padded.shape[1] > dim:
        words.fill(0)
    for columns in range(dim) if dim <= _MAX_COLUMN_WISE_DIM and not is_contiguous else [slice(dim)]:
        np.add(rows[:, columns], 0, out=padded[:, columns])  # turns -0.0 into 0.0
    if batch.weights is not None:
        np.add(batch.weights[chunk], 0, out=words.view(np.float64)[:, settings.point_words])
    if batch.groups is not None:
        name_words, name_indices = batch.groups
        name_type = f"V{GROUP_NAME_BYTES}"  # NumPy copies one wide element faster than a short row
        words[:, -GROUP_WORDS:].view(name_type)[:, 0] = name_words.view(name_type)[:, 0].take(
            name_indices[chunk]
        )


def decode_coordinates(words: np.ndarray, settings: Settings) -> np.ndarray:
    """Return an (n, stored_dim) view of the coordinates in (n, payload_words) payloads."""
    return words.view(settings.stored_dtype)[:, : settings.stored_dim]


def decode_weights(words: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the (n,) weights in (n, payload_words) payloads. They are 1 if the sketch is not weighted."""
    return words.view(np.float64)[:, settings.point_words] if settings.weighted else np.ones(len(words))


def decode_groups(words: np.ndarray, settings: Settings) -> np.ndarray | None:
    """Return the (n,) group names in (n, payload_words) payloads, or None if the sketch is not grouped."""
    if not settings.grouped:
        return None
    names = np.ascontiguousarray(words[:, -GROUP_WORDS:]).view(f"S{GROUP_NAME_BYTES}")[:, 0]
    return np.char.decode(names, errors="replace")
