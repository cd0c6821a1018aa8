"""Estimates of squared distances from 16-bit codes, with a bound on their error.

A row's *code* is its offset from a common origin, scaled to a fixed length and rounded to int16. It is stored as
int32 words: the pairs of coordinates, then the bits of two float32 values, the scale and the squared norm. Dot
products of codes are exact, and take half the memory and half the instructions of float32 ones.

Centres are packed into *panels*, which hold the codes of PANEL_SIZE centres in column-major order. An estimate is
written as a *key*: the bits of a non-negative float32, whose lowest bits are replaced by the centre's position.
Keys therefore compare as integers, and the smallest identifies its centre.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from sketches.clustering.distances import reassociating_kernel
from sketches.clustering.vector_ops import (
    clamp_below,
    convert_to_float,
    multiply_pairs,
    reduce_min,
    reinterpret_bits,
    select_min,
)
from sketches.jit import lean_inlined, lean_kernel
from sketches.simd import load_vector, store_vector
from sketches.threads import map_ranges

CODE_LENGTH = 32_000  # leaves room for rounding below 2¹⁵, so that a dot product fits in int32
PANEL_SIZE = 16
BLOCK_ROWS = 32  # the rows whose keys are computed together
MAX_KEY_COUNT = 2048  # the centres whose positions fit in a key
POSITION_MASK = MAX_KEY_COUNT - 1
KEY_STRIDE = MAX_KEY_COUNT + PANEL_SIZE  # a power of two would map every row of keys to the same cache sets
# In multiples of `Quantizer.unit`. A shorter offset is coded as zero, and a longer one is shortened to the maximum,
# so that float32 neither underflows nor overflows.
MIN_NORM, MAX_NORM = 1e-16, 1e18
UNUSED_KEY = int(np.float32(1e38).view(np.int32)) & ~POSITION_MASK  # above every estimate
MIN_TASK_VALUES = 1 << 18  # the coordinates that one thread's task reads

LANE_POSITIONS = np.arange(PANEL_SIZE, dtype=np.int32)


class Quantizer(NamedTuple):
    """The frame of a set of codes. Estimates are in multiples of `unit` squared."""

    origin: np.ndarray  # (dim,)
    unit: float

    @classmethod
    def fit(cls, rows: np.ndarray) -> Self:
        """Return a frame in which typical rows of the non-empty (n, dim) `rows` have a norm near 1."""
        sample = rows[:: len(rows) // 32 + 1].astype(np.float64)
        middle = len(sample) // 2
        origin = np.sort(sample, axis=0)[middle]
        unit = np.sort(np.linalg.norm(sample - origin, axis=1))[middle]
        return cls(origin, max(float(unit), 1e-100) if unit else 1.0)

    def encode_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the codes of the (n, dim) float `rows`. A row that is not finite gets the norm MAX_NORM."""
        row_count, dim = rows.shape
        codes = np.empty((row_count, (dim + 1) // 2 + 2), np.int32)

        def encode_range(start: int, stop: int) -> None:
            out = codes[start:stop]
            _encode_rows(rows[start:stop], self.origin, self.unit, out.view(np.int16), out.view(np.float32))

        map_ranges(encode_range, row_count, MIN_TASK_VALUES // dim + 1)
        return codes


@reassociating_kernel
def _encode_rows(
    rows: np.ndarray, origin: np.ndarray, unit: float, coordinates: np.ndarray, trailers: np.ndarray
) -> None:
    dim, width = rows.shape[1], trailers.shape[1]
    for i in range(len(rows)):
        squared_norm = 0.0
        for t in range(dim):
            squared_norm += (rows[i, t] - origin[t]) ** 2
        norm = math.sqrt(squared_norm)
        factor = CODE_LENGTH / norm if norm > MIN_NORM * unit else 0.0
        coordinates[i, 2 * width - 5], squared_length = 0, 0.0  # the padding of an odd `dim`
        for t in range(dim):
            coordinate = np.rint((rows[i, t] - origin[t]) * factor)
            coordinates[i, t] = np.int32(coordinate)
            squared_length += coordinate * coordinate
        is_in_range = norm < MAX_NORM * unit
        scale = (norm / unit if is_in_range else MAX_NORM) / CODE_LENGTH
        trailers[i, width - 2] = scale
        trailers[i, width - 1] = scale * scale * squared_length if norm < math.inf else MAX_NORM**2


def get_squared_norms(codes: np.ndarray) -> np.ndarray:
    """Return a view of the (n,) float32 squared norms in `codes`."""
    return codes.view(np.float32)[:, -1]


def allocate_panels(center_count: int, codes: np.ndarray) -> np.ndarray:
    """Return uninitialized panels for `center_count` centres whose codes are as wide as `codes`."""
    return _allocate_aligned((-(-center_count // PANEL_SIZE), codes.shape[1], PANEL_SIZE))


def allocate_keys() -> np.ndarray:
    """Return an uninitialized buffer for `fill_keys`."""
    return _allocate_aligned((BLOCK_ROWS, KEY_STRIDE))


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an int32 array that starts on a cache line, so that no vector load spans two."""
    size = math.prod(shape)
    buffer = np.empty(size + PANEL_SIZE, np.int32)
    return buffer[-buffer.ctypes.data // 4 % PANEL_SIZE :][:size].reshape(shape)


@lean_kernel
def pack_panels(center_codes: np.ndarray, center_indices: np.ndarray, panels: np.ndarray) -> None:
    """Copy `center_codes[center_indices]` to the start of `panels`. Unused lanes give UNUSED_KEY or more."""
    count, width = len(center_indices), center_codes.shape[1]
    for position in range(-(-count // PANEL_SIZE) * PANEL_SIZE):
        panel, lane = np.uint64(position // PANEL_SIZE), np.uint64(position % PANEL_SIZE)
        j = np.uint64(center_indices[min(position, count - 1)])
        for t in range(width):
            panels[panel, t, lane] = center_codes[j, t]
        if position >= count:
            panels[panel, width - 2, lane], panels[panel, width - 1, lane] = 0, UNUSED_KEY


@lean_kernel
def fill_keys(codes: np.ndarray, row_indices: np.ndarray, panels: np.ndarray, keys: np.ndarray) -> None:
    """Write to each row of `keys` the estimates from one of `codes[row_indices]` to the centres in `panels`.

    There must be at most BLOCK_ROWS rows and MAX_KEY_COUNT centres.
    """
    last, width = len(row_indices) - 1, codes.shape[1]
    for panel in range(len(panels)):
        start = panel * width * PANEL_SIZE
        for row in range(0, last + 1, 4):
            i0, i1 = np.uint64(row_indices[row]), np.uint64(row_indices[min(row + 1, last)])
            i2, i3 = np.uint64(row_indices[min(row + 2, last)]), np.uint64(row_indices[min(row + 3, last)])
            dot0 = dot1 = dot2 = dot3 = load_vector(LANE_POSITIONS, 0, 16) & 0
            for t in range(width - 2):
                column = load_vector(panels, start + t * PANEL_SIZE, 16)
                dot0 = dot0 + multiply_pairs(column, codes[i0, t])
                dot1 = dot1 + multiply_pairs(column, codes[i1, t])
                dot2 = dot2 + multiply_pairs(column, codes[i2, t])
                dot3 = dot3 + multiply_pairs(column, codes[i3, t])
            _store_keys(dot0, codes, i0, panels, panel, keys, row)
            _store_keys(dot1, codes, i1, panels, panel, keys, row + 1)
            _store_keys(dot2, codes, i2, panels, panel, keys, row + 2)
            _store_keys(dot3, codes, i3, panels, panel, keys, row + 3)


@lean_inlined
def _store_keys(
    dots: np.ndarray,
    codes: np.ndarray,
    i: np.uint64,
    panels: np.ndarray,
    panel: int,
    keys: np.ndarray,
    row: int,
) -> None:
    width = codes.shape[1]
    trailer = ((panel + 1) * width - 2) * PANEL_SIZE
    scales = reinterpret_bits(load_vector(panels, trailer, 16))
    squared_norms = reinterpret_bits(load_vector(panels, trailer + PANEL_SIZE, 16))
    scale = np.float32(-2) * reinterpret_bits(codes[i, np.uint64(width - 2)])
    squared_norms = squared_norms + reinterpret_bits(codes[i, np.uint64(width - 1)])
    estimates = clamp_below(reinterpret_bits(convert_to_float(dots) * scales * scale + squared_norms), 0)
    store_keys(estimates, keys, row, panel)


@lean_inlined
def store_keys(bits: np.ndarray, keys: np.ndarray, row: int, panel: int) -> None:
    """Write one panel's keys, given as a vector with the `bits` of its non-negative estimates."""
    positions = load_vector(LANE_POSITIONS, 0, 16) + panel * PANEL_SIZE
    store_vector(keys, row * KEY_STRIDE + panel * PANEL_SIZE, (bits & ~POSITION_MASK) ^ positions)


@lean_inlined
def find_min_key(keys: np.ndarray, row: int, panel_count: int) -> int:
    """Return the smallest key of the first `panel_count` panels in one row of `keys`."""
    smallest = load_vector(keys, row * KEY_STRIDE, 16)
    for panel in range(1, panel_count):
        smallest = select_min(smallest, load_vector(keys, row * KEY_STRIDE + panel * PANEL_SIZE, 16))
    return reduce_min(smallest)


@lean_inlined
def get_estimate(key: int) -> float:
    """Return the squared distance in `key`."""
    return np.float64(reinterpret_bits(np.int32(key & ~POSITION_MASK)))


@lean_inlined
def add_error_bound(squared: float, squared_norm: float, dim: int) -> float:
    """Bound a row's estimate from its true `squared` distance to a centre, or the true one from the estimate.

    `squared_norm` is that of the row's code. Rounding moves a code by at most `error` times its norm, and the
    centre's norm is at most the row's plus their distance. The other terms cover float32 arithmetic, the
    position bits of a key, and MIN_NORM. The bound is infinite if either code may have been shortened.
    """
    error = 0.5 * math.sqrt(dim) / CODE_LENGTH
    distance = math.sqrt(squared * (1 + 2.5e-4) + 2e-6 * squared_norm + 1e-30)
    bound = ((distance + 2.1 * error * math.sqrt(squared_norm)) * (1 + 2 * error)) ** 2
    return bound if bound + squared_norm < 0.01 * MAX_NORM**2 else math.inf
