"""Exact labels for few centres in few dimensions, where encoding a row would cost more than its distances.

Float32 estimates decide a row if its two best differ by more than their error, and float64 distances otherwise.
"""

from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import compute_squared_distance
from sketches.clustering.quantization import UNUSED_KEY, Quantizer
from sketches.clustering.vector_ops import clamp_below, reinterpret_bits, select_max, select_min
from sketches.jit import lean_inlined, lean_kernel
from sketches.simd import load_vector, store_vector

MAX_CENTERS, MAX_DIM = 64, 256
LABEL_MASK = MAX_CENTERS - 1  # the low bits of an estimate, which hold its centre's index
MAX_SQUARED_NORM = 1e30  # in the quantizer's unit; below it, no estimate overflows
LANES = 16  # the rows that are compared at once, with four centres at a time


class Float32Screen(NamedTuple):
    """(k, dim) float64 `centers`, and their offsets from the `origin` in float32, padded to a multiple of four."""

    centers: np.ndarray
    origin: np.ndarray
    inverse_unit: float
    factors: np.ndarray  # -2 times the offsets
    squared_norms: np.ndarray

    def write_labels(self, rows: np.ndarray, out: np.ndarray) -> bool:
        """Write the nearest centre of each of `rows` to `out`. Return whether every row is within MAX_SQUARED_NORM."""
        tile, keys = np.zeros((rows.shape[1] + 1, LANES), np.float32), np.empty((2, LANES), np.int32)
        return _label_rows(rows, self, tile, keys, out)


def create_float32_screen(centers: np.ndarray, quantizer: Quantizer) -> Float32Screen | None:
    """Return the screen for the (k, dim) `centers`, or None if they exceed this module's limits."""
    k, dim = centers.shape
    if k > MAX_CENTERS or dim > MAX_DIM:
        return None
    offsets = centers - quantizer.origin
    if np.abs(offsets).max() > (MAX_SQUARED_NORM / dim) ** 0.5 * quantizer.unit:
        return None
    offsets /= quantizer.unit
    factors, squared_norms = np.zeros((k + -k % 4, dim), np.float32), np.full(k + -k % 4, 1e38, np.float32)
    factors[:k], squared_norms[:k] = -2 * offsets, (offsets * offsets).sum(axis=1)
    return Float32Screen(
        np.ascontiguousarray(centers), quantizer.origin, 1 / quantizer.unit, factors, squared_norms
    )


@lean_kernel
def _label_rows(
    rows: np.ndarray, screen: Float32Screen, tile: np.ndarray, keys: np.ndarray, out: np.ndarray
) -> bool:
    dim, is_in_range = rows.shape[1], True
    # An estimate is within (dim + 8) * eps * (|x|² + |c|²) of the truth, and |c|² is at most 2 |x|² + 2 |x - c|².
    # The tolerance covers two estimates and their label bits.
    tolerance = np.float32((6 * (dim + 8) + 2 * MAX_CENTERS) * 2.0**-23)
    for start in range(0, len(rows), LANES):
        count = min(LANES, len(rows) - start)
        for lane in range(count):
            for t in range(dim):
                tile[t, lane] = (rows[np.uint64(start + lane), t] - screen.origin[t]) * screen.inverse_unit
        _find_two_smallest_keys(tile, screen.factors, screen.squared_norms, keys)
        for lane in range(count):
            i, squared_norm = np.uint64(start + lane), tile[np.uint64(dim), lane]
            best, second = reinterpret_bits(keys[0, lane]), reinterpret_bits(keys[1, lane])
            out[i] = keys[0, lane] & LABEL_MASK
            if not (
                squared_norm < MAX_SQUARED_NORM
                and second - best > tolerance * (squared_norm + second) + 1e-30
            ):
                is_in_range &= squared_norm < MAX_SQUARED_NORM
                min_squared, out[i] = np.inf, 0
                for j in range(len(screen.centers)):
                    squared = compute_squared_distance(rows, start + lane, screen.centers, j)
                    if squared < min_squared:
                        min_squared, out[i] = squared, j
    return is_in_range


@lean_inlined
def _find_two_smallest_keys(
    tile: np.ndarray, factors: np.ndarray, squared_norms: np.ndarray, keys: np.ndarray
) -> None:
    """Write each lane's two smallest estimates to `keys`, and its squared norm to the last row of `tile`."""
    dim = factors.shape[1]
    row_norms = load_vector(tile, 0, 16) * load_vector(tile, 0, 16)
    for t in range(1, dim):
        row_norms = row_norms + load_vector(tile, t * LANES, 16) * load_vector(tile, t * LANES, 16)
    store_vector(tile, dim * LANES, row_norms)
    best = second = (load_vector(keys, 0, 16) & 0) + UNUSED_KEY
    for j in range(0, len(factors), 4):
        j0, j1, j2, j3 = np.uint64(j), np.uint64(j + 1), np.uint64(j + 2), np.uint64(j + 3)
        sum0, sum1 = row_norms + squared_norms[j0], row_norms + squared_norms[j1]
        sum2, sum3 = row_norms + squared_norms[j2], row_norms + squared_norms[j3]
        for t in range(dim):
            column = load_vector(tile, t * LANES, 16)
            sum0, sum1 = sum0 + column * factors[j0, t], sum1 + column * factors[j1, t]
            sum2, sum3 = sum2 + column * factors[j2, t], sum3 + column * factors[j3, t]
        best, second = _insert_key(best, second, sum0, j)
        best, second = _insert_key(best, second, sum1, j + 1)
        best, second = _insert_key(best, second, sum2, j + 2)
        best, second = _insert_key(best, second, sum3, j + 3)
    store_vector(keys, 0, best)
    store_vector(keys, LANES, second)


@lean_inlined
def _insert_key(
    best: np.ndarray, second: np.ndarray, estimates: np.ndarray, label: int
) -> tuple[np.ndarray, np.ndarray]:
    key = (clamp_below(reinterpret_bits(estimates), 0) & ~LABEL_MASK) ^ label
    return select_min(best, key), select_min(second, select_max(best, key))
