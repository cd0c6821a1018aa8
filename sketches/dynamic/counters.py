"""Cell counters: for each grid level, the exact weight of the points in each hashed cell."""

import numpy as np

from sketches.dynamic.grid import DEEP_LEVELS, LEVEL_TABLES, BucketIndices, get_level_starts, load_level_rows
from sketches.dynamic.items import COUNT, PAYLOAD
from sketches.dynamic.settings import Settings
from sketches.dynamic.tables import Tables
from sketches.hashing import U64
from sketches.jit import lean_inlined, lean_kernel
from sketches.redo_log import create_applied_flag
from sketches.simd import load_vector, prefetch_address, store_vector

TOTAL_TABLE = LEVEL_TABLES  # one more table, whose single counter holds the total weight
# Floats do not cancel exactly, so weights are summed in fixed point: four digits of 28 bits, without carries.
_DIGIT_COUNT, _DIGIT_BASE = 4, 2.0**28
_DIGIT_VALUES = 2.0**-60 * _DIGIT_BASE ** np.arange(_DIGIT_COUNT)
_DIGIT_SCALES = 1 / _DIGIT_VALUES
_PREFETCH_DISTANCE = 4  # in items
_RING_SIZE = 8  # a power of two above _PREFETCH_DISTANCE


@lean_inlined
def _prefetch_counters(
    rows: np.ndarray, level_starts: np.ndarray, indices: BucketIndices, item: int, ring: np.ndarray
) -> None:
    """Store the flat offsets of an item's counters in its row of `ring`, and prefetch them."""
    slot = item & (_RING_SIZE - 1)
    offsets = load_level_rows(level_starts, indices.counters, item, 0) * rows.shape[1]
    store_vector(ring, slot * DEEP_LEVELS, offsets)
    for level in range(indices.depths[item]):
        prefetch_address(rows, ring[slot, level])


@lean_kernel
def _add_counts(
    rows: np.ndarray, level_starts: np.ndarray, total_row: int, items: np.ndarray, indices: BucketIndices,
    sign: int, applied: np.ndarray, ring: np.ndarray,
) -> None:  # fmt: skip
    """Add `sign` times the count of each of `items` to its counters and to the total."""
    if applied[0]:
        return
    applied[0] = True
    total = np.int64(0)
    for later_item in range(len(items) + _PREFETCH_DISTANCE):
        if later_item < len(items):
            _prefetch_counters(rows, level_starts, indices, later_item, ring)
            prefetch_address(items, later_item * items.shape[1])
        if later_item >= _PREFETCH_DISTANCE:
            item = U64(later_item - _PREFETCH_DISTANCE)
            count = np.int64(items[item, COUNT]) * sign
            total += count
            for level in range(indices.depths[item]):
                offset = ring[item & U64(_RING_SIZE - 1), level]
                store_vector(rows, offset, load_vector(rows, offset, 1) + count)
    rows[total_row, 0] += total


@lean_kernel
def _add_weights(
    rows: np.ndarray, level_starts: np.ndarray, total_row: int, items: np.ndarray, indices: BucketIndices,
    sign: int, applied: np.ndarray, ring: np.ndarray, weight_lane: int, digits: np.ndarray,
) -> None:  # fmt: skip
    """Like `_add_counts`, for count × weight in fixed point. `digits` is scratch."""
    if applied[0]:
        return
    applied[0] = True
    total_offset = total_row * _DIGIT_COUNT
    for later_item in range(len(items) + _PREFETCH_DISTANCE):
        if later_item < len(items):
            _prefetch_counters(rows, level_starts, indices, later_item, ring)
            weight = U64(items[later_item, weight_lane]).view(np.float64)
            count = np.int64(items[later_item, COUNT]) * sign
            for digit in range(_DIGIT_COUNT):
                quotient = np.floor(weight * _DIGIT_SCALES[digit])
                value = np.int64(quotient - np.floor(quotient / _DIGIT_BASE) * _DIGIT_BASE)
                digits[later_item & (_RING_SIZE - 1), digit] = count * value
        if later_item >= _PREFETCH_DISTANCE:
            item = later_item - _PREFETCH_DISTANCE
            slot = item & (_RING_SIZE - 1)
            increment = load_vector(digits, slot * _DIGIT_COUNT, _DIGIT_COUNT)
            for level in range(indices.depths[item]):
                offset = ring[slot, level]
                store_vector(rows, offset, load_vector(rows, offset, _DIGIT_COUNT) + increment)
            store_vector(rows, total_offset, load_vector(rows, total_offset, _DIGIT_COUNT) + increment)


@lean_kernel
def _sum_digits(rows: np.ndarray, digit_values: np.ndarray, weights: np.ndarray) -> None:
    if rows.shape[1] == 1:  # this loop vectorizes
        for row in range(len(rows)):
            weights[row] = rows[row, 0]
        return
    for row in range(len(rows)):
        weight = 0.0
        for digit in range(len(_DIGIT_VALUES)):
            weight += rows[row, digit] * digit_values[digit]
        weights[row] = weight


class CellCounters(Tables):
    """One table of counters for each grid level. A row is a count, or the fixed-point digits of a weight."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._digit_values = _DIGIT_VALUES if settings.weighted else np.ones(1)
        super().__init__(
            [settings.counters_per_level] * LEVEL_TABLES + [1], len(self._digit_values), np.int64
        )

    def add_items(
        self, items: np.ndarray, indices: BucketIndices, sign: int = 1, applied: np.ndarray | None = None
    ) -> None:
        """Add `sign` times the (n, width) `items`. With a flag from `create_applied_flag`, this is idempotent."""
        self.allocate_tables(indices.tables | 1 << TOTAL_TABLE)
        applied = create_applied_flag() if applied is None else applied
        layout = self.rows, get_level_starts(self), self.starts[TOTAL_TABLE]
        arguments = *layout, items, indices, sign, applied, np.empty((_RING_SIZE, DEEP_LEVELS), np.uint32)
        if self.settings.weighted:
            weight_lane = PAYLOAD + self.settings.point_words
            _add_weights(*arguments, weight_lane, np.empty((_RING_SIZE, _DIGIT_COUNT), np.int64))
        else:
            _add_counts(*arguments)

    def to_weights(self) -> Tables:
        """Return the same tables with one float for each counter."""
        weights = np.empty(len(self.rows))
        _sum_digits(self.rows, self._digit_values, weights)
        return self.with_rows(weights)
