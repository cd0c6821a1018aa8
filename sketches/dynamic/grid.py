"""Randomly shifted grids, which determine an item's buckets in the K-sets and the cell counters.

Level a has cells of width 4^a. A point's top level has a cell width of about dim × its largest coordinate. There
it shares a cell with all points nearer the origin, so the data needs no declared bounds. Ten levels resolve 18 bits
of a coordinate. Six more levels, spaced two apart, extend that to 42 bits. They are used for 64-bit points and for
points whose coordinates differ widely in magnitude, as when one is a timestamp.

On odd levels each group has its own cells, so it is sampled and calibrated separately. Even levels ignore groups,
because many groups would otherwise saturate the coarse levels from which outlying points are recovered.

Levels that are 32 apart share a table, which bounds the memory for any range of data.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from sketches.dynamic.items import HASH, PAYLOAD, get_points
from sketches.dynamic.settings import GROUP_WORDS, PLAIN_ROWS, SLOTS, Settings
from sketches.dynamic.tables import ROW_MASK, TABLE_SHIFT, Tables
from sketches.hashing import U64, RandomStream, generate_random_words, mix_bits
from sketches.jit import lean_inlined, lean_kernel
from sketches.simd import (
    get_low_bits,
    intrinsic,
    load_vector,
    multiply_add,
    multiply_high,
    multiply_low_bits,
    store_vector,
)

LEVEL_TABLES = 32  # the plain rows' tables are numbered after these
SHALLOW_LEVELS, DEEP_LEVELS = 10, 16
EXPONENT_GAP = 6  # binary orders of magnitude from a point's largest coordinate to its typical one
_SLOT_SHIFTS = np.arange(0, 2 * DEEP_LEVELS, 2, dtype=np.uint32)


class BucketIndices(NamedTuple):
    """The buckets and counters of n items. `sketches.dynamic.tables` defines the format of an index."""

    buckets: np.ndarray  # (n, PLAIN_ROWS + DEEP_LEVELS): the plain rows, then the levels from coarse to fine
    counters: np.ndarray  # (n, DEEP_LEVELS)
    depths: np.ndarray  # (n,): the number of levels that the item uses
    tables: int  # one bit for each level table that any of the items uses

    @classmethod
    def allocate(cls, count: int) -> BucketIndices:
        """Return uninitialized indices for `count` items."""
        buckets, counters = (
            np.empty((count, PLAIN_ROWS + DEEP_LEVELS), np.uint32),
            np.empty((count, DEEP_LEVELS), np.uint32),
        )
        return cls(buckets, counters, np.empty(count, np.uint8), 0)


class GridPositions(NamedTuple):
    """An item's coordinates on the grids are `points[row, first:]`. `bits` is an integer view of `points`."""

    points: np.ndarray
    bits: np.ndarray
    first: int


class GridParameters(NamedTuple):
    """Precomputed constants. The first four are indexed by a point's top level and hold one value per level."""

    scales: np.ndarray  # 1 / cell width
    shifts: np.ndarray  # for each coordinate, in cell widths
    level_salts: np.ndarray
    tables: np.ndarray
    table_masks: np.ndarray  # by top level, for a shallow and for a deep point
    top_levels: np.ndarray  # by a float's exponent field
    cell_factors: np.ndarray
    sizes: np.ndarray  # scalars; see _fill_bucket_indices


def _compute_levels(top: np.ndarray) -> np.ndarray:
    """Return the (n, DEEP_LEVELS) levels of points whose top levels are the (n, 1) array `top`."""
    first_sparse = top - SHALLOW_LEVELS - 1
    sparse = first_sparse + first_sparse % 2 - 2 * np.arange(DEEP_LEVELS - SHALLOW_LEVELS)
    return np.hstack([top - np.arange(SHALLOW_LEVELS), sparse])


_TABLES_BY_TOP_TABLE = _compute_levels(np.arange(LEVEL_TABLES)[:, None]) % LEVEL_TABLES


def get_level_starts(tables: Tables) -> np.ndarray:
    """Return the first row of each level's table, by the table of the top level, for `load_level_rows`."""
    return tables.starts.astype(np.uint32).take(_TABLES_BY_TOP_TABLE)


@lean_inlined
def load_level_rows(level_starts: np.ndarray, indices: np.ndarray, item: int, column: int) -> Any:
    """Return `get_row_index` of an item's DEEP_LEVELS bucket indices, which start at `indices[item, column]`.

    The top level determines the tables of all levels, so one vector replaces a lookup for each level.
    """
    top_table = (indices[item, column] >> TABLE_SHIFT) & (LEVEL_TABLES - 1)
    rows = load_vector(indices, item * indices.shape[1] + column, DEEP_LEVELS) & ROW_MASK
    return rows + load_vector(level_starts, top_table * DEEP_LEVELS, DEEP_LEVELS)


def _get_working_dtype(settings: Settings) -> np.dtype:
    fits_float32 = (
        np.can_cast(settings.stored_dtype, np.float32) and settings.origin is None and settings.scale is None
    )
    return np.dtype(np.float32 if fits_float32 else np.float64)


@lru_cache(maxsize=16)
def build_grid(settings: Settings) -> GridParameters:
    """Return the constants of the grids for `settings`."""
    dtype, dim, seed = _get_working_dtype(settings), settings.stored_dim, settings.seed
    info = np.finfo(dtype)
    # Within these top levels every scale is a normal float.
    top = np.arange(info.minexp // 2 + 22, info.maxexp // 2 - 1)[:, None]
    levels = _compute_levels(top)
    tables = levels % LEVEL_TABLES
    exponents = np.arange(2 * info.maxexp) + info.minexp
    exponents[0] = 0  # zero has no exponent
    top_levels = np.clip((exponents + dim.bit_length()) // 2, top[0, 0], top[-1, 0]) - top[0, 0]
    shift_words = generate_random_words(seed, RandomStream.SHIFT, LEVEL_TABLES * dim)
    shifts = (shift_words >> U64(48)).reshape(-1, dim) / 2**16
    table_masks = np.bitwise_or.accumulate(1 << tables, axis=1)[:, [SHALLOW_LEVELS - 1, DEEP_LEVELS - 1]]
    always_deep = not np.can_cast(settings.stored_dtype, np.float32)
    return GridParameters(
        scales=np.ldexp(1.0, -2 * levels).astype(dtype),
        shifts=np.ascontiguousarray(shifts.astype(dtype)[tables[:LEVEL_TABLES]].transpose(0, 2, 1)),
        level_salts=generate_random_words(seed, RandomStream.LEVEL, LEVEL_TABLES).astype(np.uint32)[tables],
        tables=(tables << TABLE_SHIFT).astype(np.uint32),
        table_masks=np.ascontiguousarray(table_masks),
        top_levels=top_levels.astype(U64),
        cell_factors=generate_random_words(seed, RandomStream.CELL, dim).astype(np.uint32) | np.uint32(1),
        sizes=np.array(
            [
                settings.level_buckets // SLOTS,
                settings.plain_buckets,
                settings.counters_per_level,
                always_deep,
                settings.grouped * (PAYLOAD + settings.payload_words - GROUP_WORDS),
            ]
        ),
    )


@lean_inlined
def _mix_bits32(lanes: Any) -> Any:
    lanes = (lanes ^ (lanes >> 16)) * 0x85EBCA6B
    lanes = (lanes ^ (lanes >> 13)) * 0xC2B2AE35
    return lanes ^ (lanes >> 16)


@intrinsic
def _get_float_format(_: Any, array: Any) -> Any:
    """Return the number of mantissa bits and the exponent mask of an array's floats, as compile-time constants.

    With `np.finfo`, loading the cached kernel would import SciPy.
    """
    info = np.finfo(str(array.dtype))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant_generic(builder, signature.return_type, (info.nmant, 2 * info.maxexp - 1))

    return types.UniTuple(types.int64, 2)(array), emit


@lean_inlined
def _measure_exponents(positions: GridPositions, row: int, dim: int) -> tuple[int, bool]:
    """Return the exponent field of a point's largest coordinate, and whether the others are far smaller."""
    points, bits, first = positions
    largest, total, nonzero = np.int32(0), np.int32(0), np.int32(0)
    mantissa_bits, exponent_mask = _get_float_format(points)
    for column in range(dim):
        exponent = np.int32((bits[U64(row), U64(first + column)] >> mantissa_bits) & exponent_mask)
        largest, total = max(largest, exponent), np.int32(total + exponent)
        nonzero = np.int32(nonzero + (exponent > 0))
    return int(largest), bool((largest - EXPONENT_GAP) * nonzero > total)


@lean_kernel
def _fill_bucket_indices(
    items: np.ndarray, positions: GridPositions, grid: GridParameters, indices: BucketIndices
) -> int:
    """Fill in `indices` for `items`, and return the mask of their tables."""
    (points, _, first), (buckets, counters, depths, _) = positions, indices
    cell_count, plain_buckets, counter_count, always_deep, group_lane = grid.sizes
    dim, table_mask = len(grid.cell_factors), 0
    # Adding this leaves the nearest integer in a float's low bits.
    rounding_offset = 1.5 * (1 << _get_float_format(points)[0])
    for row in range(len(items)):
        exponent, has_wide_range = _measure_exponents(positions, row, dim)
        top, is_deep = np.int64(grid.top_levels[U64(exponent)]), has_wide_range | (always_deep > 0)
        depths[row] = DEEP_LEVELS if is_deep else SHALLOW_LEVELS
        table_mask |= grid.table_masks[U64(top), U64(is_deep)]

        scales = load_vector(grid.scales, top * DEEP_LEVELS, DEEP_LEVELS)
        tables = load_vector(grid.tables, top * DEEP_LEVELS, DEEP_LEVELS)
        shift_offset = (top & (LEVEL_TABLES - 1)) * dim * DEEP_LEVELS
        total = multiply_low_bits(scales, 0)
        for column in range(dim):
            shift = load_vector(grid.shifts, shift_offset + column * DEEP_LEVELS, DEEP_LEVELS)
            # Each scale is a power of two. A product that underflows does not affect the rounded position.
            position = multiply_add(scales, points[row, U64(first + column)], shift)
            total = total + multiply_low_bits(position + rounding_offset, grid.cell_factors[column])
        cell = load_vector(grid.level_salts, top * DEEP_LEVELS, DEEP_LEVELS) + get_low_bits(total)
        if group_lane:
            group = U64(0)
            for word in range(GROUP_WORDS):
                group = mix_bits(group ^ items[row, group_lane + word])
            cell = cell + ((tables >> TABLE_SHIFT) & 1) * group

        cell, item_hash, offset = _mix_bits32(cell), items[row, HASH], row * (PLAIN_ROWS + DEEP_LEVELS)
        slots = (item_hash >> load_vector(_SLOT_SHIFTS, 0, DEEP_LEVELS)) & (SLOTS - 1)
        store_vector(buckets, offset + PLAIN_ROWS, tables + multiply_high(cell, cell_count) * SLOTS + slots)
        store_vector(counters, row * DEEP_LEVELS, tables + multiply_high(cell * 0x9E3779B1, counter_count))
        plain_hash = mix_bits(item_hash + U64(2))
        for plain_row in range(PLAIN_ROWS):
            table = U64((LEVEL_TABLES + plain_row) << TABLE_SHIFT)
            buckets[row, plain_row] = table + multiply_high(
                plain_hash << U64(21 * plain_row), U64(plain_buckets)
            )
    return table_mask


@lean_kernel
def _normalize_rows(source: np.ndarray, first: int, points: np.ndarray) -> None:
    """Store the rows of `source[:, first:]`, scaled to unit length, in `points`.

    The order of summation is fixed. NumPy's order depends on the CPU and the batch.
    """
    dim = points.shape[1]
    for row in range(len(points)):
        even = odd = 0.0
        for pair in range(dim // 2):
            even += np.float64(source[row, U64(first + 2 * pair)]) ** 2
            odd += np.float64(source[row, U64(first + 2 * pair + 1)]) ** 2
        factor = 1 / np.sqrt(even + odd + dim % 2 * np.float64(source[row, U64(first + dim - 1)]) ** 2)
        for column in range(dim):
            points[row, column] = source[row, U64(first + column)] * factor


def compute_positions(items: np.ndarray, settings: Settings) -> GridPositions:
    """Return the coordinates of (n, width) `items` on the grids.

    Longitude and latitude are used unchanged, because sines differ between machines. The only cost is a few
    more samples near the poles and the date line.
    """
    dtype = _get_working_dtype(settings)
    if settings.stored_dtype == dtype and not (settings.origin or settings.scale):
        points, first = items.view(dtype), PAYLOAD * 8 // dtype.itemsize
    else:
        points, first = get_points(items, settings).astype(dtype, order="C"), 0
        if settings.origin:
            points -= settings.origin
        if settings.scale:
            points /= settings.scale
    if settings.metric == "cosine":
        unit_vectors = np.empty((len(items), settings.stored_dim), dtype)
        _normalize_rows(points, first, unit_vectors)
        points, first = unit_vectors, 0
    return GridPositions(points, points.view(f"i{dtype.itemsize}"), first)


def compute_bucket_indices(items: np.ndarray, settings: Settings) -> BucketIndices:
    """Return the buckets and counters of (n, width) `items`."""
    indices = BucketIndices.allocate(len(items))
    table_mask = _fill_bucket_indices(
        items, compute_positions(items, settings), build_grid(settings), indices
    )
    return indices._replace(tables=table_mask)
