"""The fast path for one point per call.

NumPy's overhead per call is far larger than the sketch's cost per point, so single rows are validated in plain
Python and buffered as tuples.
"""

import math
from collections.abc import Collection
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from sketches.dynamic.encoding import get_coordinate_range
from sketches.dynamic.settings import Settings

_MAX_VALUES = 1 << 14  # coordinates in a full buffer

type BufferedRow = tuple[tuple[float, ...], int, int | str | None]  # point, sign, id


class RowParser:
    """Accepts only single rows that are certain to pass the batch validation."""

    def __init__(self, settings: Settings) -> None:
        accepts_any_float = settings.stored_dtype.kind == "f" and settings.metric == "euclidean"
        self._max_norm = get_coordinate_range(settings.dtype, None)[1] if accepts_any_float else -1
        self._dim = settings.dim
        self.capacity = -(-_MAX_VALUES // settings.dim)  # rows in a full buffer

    def parse_row(self, X: Any, sign: Any, id_: Any) -> BufferedRow | None:
        """Return the arguments as a buffered row, or None if they need the batch validation."""
        if type(X) is not list and type(X) is not tuple:
            if type(X) is not np.ndarray or X.size != self._dim or not X.ndim or X.dtype.kind != "f":
                return None
            X = X.tolist()
        if len(X) == 1 and type(X[0]) in (list, tuple):
            X = X[0]
        if len(X) != self._dim or type(sign) is not int or sign * sign != 1:
            return None
        if type(id_) is list and len(id_) == 1:
            id_ = id_[0]
        if not (id_ is None or type(id_) is str or (type(id_) is int and -(2**63) < id_ < 2**63)):
            return None
        for value in X:
            if type(value) is not float and type(value) is not int:
                return None
        try:
            return (tuple(X), sign, id_) if math.hypot(*X) <= self._max_norm else None  # None for NaN too
        except OverflowError:
            return None


def stack_rows(rows: Collection[BufferedRow]) -> tuple[np.ndarray, np.ndarray, list[int | str | None] | None]:
    """Return the (n, dim) points, (n,) signs and n ids of at least one row. The ids are None if no row has one."""
    points = np.fromiter(chain.from_iterable(map(itemgetter(0), rows)), np.float64).reshape(len(rows), -1)
    signs = np.fromiter(map(itemgetter(1), rows), np.int64, len(rows))
    ids = list(map(itemgetter(2), rows))
    return points, signs, None if ids.count(None) == len(ids) else ids
