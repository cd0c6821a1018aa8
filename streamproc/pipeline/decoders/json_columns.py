"""Converts lists of parsed Python values to NumPy and Arrow columns."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

# This NaN payload distinguishes an absent field from a null one.
_ABSENT_BITS = 0x7FF8_0000_0AB5_E270
ABSENT = float(np.uint64(_ABSENT_BITS).view(np.float64))

Label = int | str | None


def is_all_none(values: Sequence[object]) -> bool:
    """Return whether `values` holds nothing but None."""
    return not values or (values[0] is None and values.count(None) == len(values))


def convert_to_matrix(points: list[Any], dim: int) -> np.ndarray:
    """Convert sequences of `dim` Python floats to an (n, dim) array, several times faster than `np.array`.

    MessagePack writes each sequence as a short header and then, per float, a tag byte and a big-endian double.
    """
    if not points:
        return np.empty((0, dim))
    row_header_size = 1 if dim < 16 else 3
    stride = row_header_size + 9 * dim
    header_size = 1 if len(points) < 16 else 3 if len(points) < 2**16 else 5
    packed = msgspec.msgpack.encode(points)
    if len(packed) != header_size + stride * len(points):  # None takes one byte
        absent_point = (ABSENT,) * dim
        packed = msgspec.msgpack.encode([absent_point if point is None else point for point in points])
        if len(packed) != header_size + stride * len(points):
            return np.array(msgspec.msgpack.decode(packed), np.float64)
    return np.ndarray((len(points), dim), ">f8", packed, header_size + row_header_size + 1, (stride, 9))


def find_present_points(X: np.ndarray) -> np.ndarray | None:
    """Return the mask of the rows of `X` that have any coordinate field, or None if all have one."""
    bits = X.view(np.uint64)
    is_present = bits[:, 0] != _ABSENT_BITS
    if is_present.all():
        return None
    rows = np.flatnonzero(~is_present)
    is_present[rows] = (bits.take(rows, axis=0) != _ABSENT_BITS).any(axis=1)
    return is_present


def build_label_column(labels: list[Label]) -> pa.Array | None:
    """Return ids or groups as integers or text, or None if all are None."""
    if is_all_none(labels):
        return None
    try:
        return pa.array(labels, pa.large_string() if isinstance(labels[0], str) else pa.int64())
    except pa.ArrowException, OverflowError:
        # The types are mixed, or an integer exceeds 64 bits. 17 and "17" are the same label, so text is lossless.
        return pa.array([None if label is None else str(label) for label in labels], pa.large_string())
