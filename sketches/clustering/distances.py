"""Squared distances, computed from coordinate differences so that a large offset loses no precision.

The kernels read points as *tiles*: blocks of TILE_SIZE points in column-major order. The inner loop then runs
across points and vectorizes in any dimension.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sketches.jit import compile_kernel, kernel

TILE_SIZE = 64
UNROLL_FACTOR = 4  # tiles are padded with zero columns to a multiple of this


def reassociating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel whose sums may be reordered and fused. The order is fixed at compile time."""
    return compile_kernel(function, fastmath={"reassoc", "contract"})


class Assignment(NamedTuple):
    """The two nearest centres of each of n points, as (n,) arrays.

    If there is only one centre, it is also the second nearest, at infinite distance.
    """

    labels: np.ndarray
    squared_distances: np.ndarray
    second_labels: np.ndarray
    second_squared_distances: np.ndarray

    def select_rows(self, index: slice | np.ndarray) -> Assignment:
        """Return the assignment of some points. A slice gives views."""
        return Assignment(*(field[index] for field in self))

    def set_rows(self, row_indices: np.ndarray, other: Assignment) -> None:
        """Overwrite the points at `row_indices` with those of `other`."""
        for field, values in zip(self, other, strict=True):
            field[row_indices] = values


def allocate_assignment(point_count: int) -> Assignment:
    """Return an uninitialized assignment for `point_count` points."""
    labels, second_labels = np.empty(point_count, np.int64), np.empty(point_count, np.int64)
    return Assignment(labels, np.empty(point_count), second_labels, np.empty(point_count))


def compute_unit_costs(squared_distances: np.ndarray, power: int) -> np.ndarray:
    """Return the cost per unit of weight: each distance raised to `power`, which is 1 or 2."""
    return squared_distances if power == 2 else np.sqrt(squared_distances)


def compute_weighted_sum(weights: np.ndarray, values: np.ndarray) -> float:
    """Return the dot product of two (n,) arrays. It avoids BLAS, whose rounding varies with thread count."""
    return float((weights * values).sum())


def allocate_tiles(point_count: int, dim: int) -> np.ndarray:
    """Return zeroed tiles for `point_count` points of `dim` coordinates."""
    padded_dim = -(-dim // UNROLL_FACTOR) * UNROLL_FACTOR
    return np.zeros((-(-point_count // TILE_SIZE), padded_dim, TILE_SIZE))


def build_tiles(rows: np.ndarray) -> np.ndarray:
    """Return the (n, dim) `rows` as tiles."""
    tiles = allocate_tiles(*rows.shape)
    fill_tiles(rows, np.arange(len(rows)), tiles)
    return tiles


@kernel
def fill_tiles(rows: np.ndarray, row_indices: np.ndarray, tiles: np.ndarray) -> None:
    """Copy `rows[row_indices]` to the start of `tiles`."""
    for index in range(len(row_indices)):
        i = np.uint64(row_indices[index])
        tile, lane = np.uint64(index // TILE_SIZE), np.uint64(index % TILE_SIZE)
        for t in range(rows.shape[1]):
            tiles[tile, t, lane] = rows[i, t]


@kernel
def compute_squared_distance(left: np.ndarray, i: int, right: np.ndarray, j: int) -> float:
    """Return |left[i] - right[j]|². Four accumulators in a fixed order round identically in every caller."""
    dim, s0, s1, s2, s3 = left.shape[1], 0.0, 0.0, 0.0, 0.0
    for block in range(dim // 4):
        t = 4 * block
        s0 += (left[i, t] - right[j, t]) ** 2
        s1 += (left[i, t + 1] - right[j, t + 1]) ** 2
        s2 += (left[i, t + 2] - right[j, t + 2]) ** 2
        s3 += (left[i, t + 3] - right[j, t + 3]) ** 2
    for t in range(dim - dim % 4, dim):
        s0 += (left[i, t] - right[j, t]) ** 2
    return (s0 + s1) + (s2 + s3)


@kernel
def compute_assigned_squared_distances(
    rows: np.ndarray, row_indices: np.ndarray, centers: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the squared distance from each of `rows[row_indices]` to the matching row of `centers[labels]`."""
    out = np.empty(len(row_indices))
    for index in range(len(row_indices)):
        out[index] = compute_squared_distance(rows, row_indices[index], centers, labels[index])
    return out


@kernel
def reassign_two_nearest(
    rows: np.ndarray, centers: np.ndarray, previous: Assignment, out: Assignment
) -> None:
    """Assign each row among its two centres in `previous`, which suffices after a small move of `centers`."""
    for i in range(len(rows)):
        label, second_label = previous.labels[i], previous.second_labels[i]
        best = (compute_squared_distance(rows, i, centers, label), label)
        second = (compute_squared_distance(rows, i, centers, second_label), second_label)
        if second < best:
            best, second = second, best
        out.squared_distances[i], out.labels[i] = best
        out.second_squared_distances[i], out.second_labels[i] = second


@reassociating_kernel
def _fill_tile_distances(tiles: np.ndarray, tile: int, centers: np.ndarray, j: int, out: np.ndarray) -> None:
    dim = centers.shape[1]
    for lane in range(TILE_SIZE):
        out[lane] = 0.0
    for block in range(tiles.shape[1] // UNROLL_FACTOR):
        t = block * UNROLL_FACTOR
        c0 = centers[j, t]
        c1 = centers[j, t + 1] if t + 1 < dim else 0.0
        c2 = centers[j, t + 2] if t + 2 < dim else 0.0
        c3 = centers[j, t + 3] if t + 3 < dim else 0.0
        for lane in range(TILE_SIZE):
            d0, d1 = tiles[tile, t, lane] - c0, tiles[tile, t + 1, lane] - c1
            d2, d3 = tiles[tile, t + 2, lane] - c2, tiles[tile, t + 3, lane] - c3
            out[lane] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@kernel
def fill_squared_distances(tiles: np.ndarray, centers: np.ndarray, out: np.ndarray) -> None:
    """Fill the (k, n) array `out` with the squared distances from k centres to the first n tiled points."""
    squared = np.empty(TILE_SIZE)
    for tile in range(-(-out.shape[1] // TILE_SIZE)):
        start = tile * TILE_SIZE
        for j in range(len(centers)):
            _fill_tile_distances(tiles, tile, centers, j, squared)
            for lane in range(min(TILE_SIZE, out.shape[1] - start)):
                out[j, np.uint64(start + lane)] = squared[lane]


@kernel
def assign_two_nearest(tiles: np.ndarray, point_count: int, centers: np.ndarray, out: Assignment) -> None:
    """Fill `out` for the first `point_count` tiled points. A tie goes to the centre with the lower index."""
    squared, best, second = np.empty(TILE_SIZE), np.empty(TILE_SIZE), np.empty(TILE_SIZE)
    labels, second_labels = np.empty(TILE_SIZE, np.int64), np.empty(TILE_SIZE, np.int64)
    for tile in range(-(-point_count // TILE_SIZE)):
        for lane in range(TILE_SIZE):
            best[lane] = second[lane] = np.inf
            labels[lane] = second_labels[lane] = 0
        for j in range(len(centers)):
            _fill_tile_distances(tiles, tile, centers, j, squared)
            for lane in range(TILE_SIZE):
                new, old, old_label = squared[lane], best[lane], labels[lane]
                is_nearer = new < old
                larger, larger_label = (old if is_nearer else new), (old_label if is_nearer else j)
                best[lane], labels[lane] = (new if is_nearer else old), (j if is_nearer else old_label)
                old_second, old_second_label = second[lane], second_labels[lane]
                second[lane] = larger if larger < old_second else old_second
                second_labels[lane] = larger_label if larger < old_second else old_second_label
        for lane in range(min(TILE_SIZE, point_count - tile * TILE_SIZE)):
            i = np.uint64(tile * TILE_SIZE + lane)
            out.labels[i], out.squared_distances[i] = labels[lane], best[lane]
            out.second_labels[i], out.second_squared_distances[i] = second_labels[lane], second[lane]
