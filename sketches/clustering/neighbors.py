"""Approximate nearest-centre search: each group of rows is compared only with its own list of candidate centres."""

import math
from typing import NamedTuple

import numpy as np

from sketches.clustering.deadline import check_deadline
from sketches.clustering.distances import Assignment, compute_squared_distance
from sketches.clustering.nearest import PointSet
from sketches.clustering.quantization import (
    BLOCK_ROWS,
    KEY_STRIDE,
    MAX_KEY_COUNT,
    PANEL_SIZE,
    POSITION_MASK,
    UNUSED_KEY,
    allocate_keys,
    allocate_panels,
    fill_keys,
    find_min_key,
    get_estimate,
    pack_panels,
    store_keys,
)
from sketches.clustering.screening import TASK_WORK
from sketches.clustering.vector_ops import clamp_below, divide_lanes, reinterpret_bits
from sketches.jit import lean_inlined, lean_kernel
from sketches.simd import load_vector, prefetch_address
from sketches.threads import map_ranges

# An estimate below this fraction of the row's squared norm may be wrong by 0.5%, so it is recomputed in float64.
MIN_RESOLVED_FRACTION = 1e-4
MIN_DIVISOR = 0.25  # limits the leave-one-out correction of a row that dominates its cluster
# More than MAX_KEY_COUNT centres are divided into cells of about this size, and a row's candidates are the centres
# of the cells that are nearest to its own.
CELL_SIZE = 64

_FIRST_LANE = np.eye(PANEL_SIZE, dtype=np.float32)[0]
_MIN_DIVISOR_BITS = int(np.float32(MIN_DIVISOR).view(np.int32))


class Ranking(NamedTuple):
    """The m best candidates of each of n rows, in order, as (n, m) arrays."""

    labels: np.ndarray
    squared_distances: np.ndarray  # estimates, in multiples of the square of the rows' `Quantizer.unit`


class Masses(NamedTuple):
    """The weights for Hartigan's criterion, which compares the costs after the centres have followed the row.

    A row of mass c adds d² / (1 + c / M) to another cluster of mass M, and saves d² / (1 - c / M) in its own.
    """

    row_masses: np.ndarray  # (n,) float32
    inverse_cluster_masses: np.ndarray  # (k,) float32
    mobility: np.float32  # subtracted from the divisor of the row's own cluster


_NO_MASSES = Masses(np.empty(0, np.float32), np.empty(0, np.float32), np.float32(0))


def sort_by_label(labels: np.ndarray, label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices in the order of `labels`, and each label's (label_count + 1,) offset among them."""
    order = np.argsort(labels.astype(np.min_scalar_type(label_count - 1)), kind="stable")  # a radix sort
    return order, np.concatenate([[0], np.bincount(labels, minlength=label_count).cumsum()])


def rank_candidates(
    points: PointSet,
    groups: np.ndarray,
    centers: np.ndarray,
    candidates: np.ndarray,
    count: int,
    masses: Masses = _NO_MASSES,
) -> Ranking:
    """Return the `count` nearest of each point's candidates. Missing ones repeat the first, infinitely far.

    groups: (n,) each point's row of `candidates`.
    candidates: (g, m) indices of `centers`, where m is at most MAX_KEY_COUNT. A row may end with values of -1.
    masses: if given, candidates are ranked by Hartigan's criterion, and a row's first candidate is its own centre.

    Raises `SolverTimeoutError` after the deadline.
    """
    order, offsets = sort_by_label(groups, len(candidates))
    codes, center_codes = points.codes, points.quantizer.encode_rows(centers)
    out = Ranking(np.empty((len(points), count), np.int64), np.empty((len(points), count)))
    width = candidates.shape[1]

    def rank_range(start: int, stop: int) -> None:
        check_deadline()
        _rank_rows(
            points.rows, codes, order, offsets.clip(start, stop), centers, center_codes, candidates,
            points.quantizer.unit, masses, allocate_panels(width, codes), allocate_keys(),
            np.zeros(width + PANEL_SIZE, np.float32), out,
        )  # fmt: skip

    map_ranges(rank_range, len(points), max(2 * TASK_WORK // ((width + 32) * (centers.shape[1] + 64)), 256))
    return out


@lean_kernel
def _rank_rows(
    rows: np.ndarray, codes: np.ndarray, order: np.ndarray, offsets: np.ndarray, centers: np.ndarray,
    center_codes: np.ndarray, candidates: np.ndarray, unit: float, masses: Masses, panels: np.ndarray,
    keys: np.ndarray, inverse_masses: np.ndarray, out: Ranking,
) -> None:  # fmt: skip
    has_masses, width = len(masses.row_masses) > 0, codes.shape[1]
    for group in range(len(candidates)):
        if offsets[group] == offsets[group + 1]:
            continue
        center_indices = candidates[group]
        while center_indices[-1] < 0:
            center_indices = center_indices[:-1]
        panel_count = -(-len(center_indices) // PANEL_SIZE)
        pack_panels(center_codes, center_indices, panels)
        if has_masses:
            for position in range(len(center_indices)):
                inverse_masses[position] = masses.inverse_cluster_masses[center_indices[position]]
            inverse_masses[0] *= -1
        for start in range(offsets[group], offsets[group + 1], BLOCK_ROWS):
            block = order[start : min(start + BLOCK_ROWS, offsets[group + 1])]
            fill_keys(codes, block, panels[:panel_count], keys)
            for row in range(len(block)):
                i = block[row]
                upcoming = order[min(start + row + BLOCK_ROWS, len(order) - 1)]
                for offset in range(0, min(width, 128) + 15, 16):
                    prefetch_address(codes, upcoming * width + offset)
                prefetch_address(out.labels, upcoming * out.labels.shape[1])
                prefetch_address(out.squared_distances, upcoming * out.labels.shape[1])
                prefetch_address(masses.row_masses, upcoming)
                min_resolved = MIN_RESOLVED_FRACTION * reinterpret_bits(codes[i, width - 1])
                if get_estimate(find_min_key(keys, row, panel_count)) < min_resolved:
                    for position in range(len(center_indices)):
                        if get_estimate(keys[row, position]) < min_resolved:
                            squared = compute_squared_distance(rows, i, centers, center_indices[position])
                            bits = reinterpret_bits(np.float32(min(squared / unit**2, 1e37)))
                            keys[row, position] = bits & ~POSITION_MASK | position
                mass = masses.row_masses[i] if has_masses else np.float32(0)
                if has_masses:
                    _apply_masses(keys, row, panel_count, mass, inverse_masses, masses.mobility)
                for rank in range(out.labels.shape[1]):
                    key = find_min_key(keys, row, panel_count)
                    position = key & POSITION_MASK
                    if rank and rank >= len(center_indices):
                        out.labels[i, rank], out.squared_distances[i, rank] = out.labels[i, 0], math.inf
                        continue
                    keys[row, position] = UNUSED_KEY
                    divisor = 1 + mass * inverse_masses[position] - masses.mobility * (position == 0)
                    out.labels[i, rank] = center_indices[position]
                    out.squared_distances[i, rank] = get_estimate(key) * max(divisor, MIN_DIVISOR)


@lean_inlined
def _apply_masses(
    keys: np.ndarray,
    row: int,
    panel_count: int,
    mass: np.float32,
    inverse_masses: np.ndarray,
    mobility: np.float32,
) -> None:
    for panel in range(panel_count):
        divisors = load_vector(inverse_masses, panel * PANEL_SIZE, 16) * mass + np.float32(1)
        if not panel:
            divisors = divisors + load_vector(_FIRST_LANE, 0, 16) * -mobility
        divisors = reinterpret_bits(clamp_below(reinterpret_bits(divisors), _MIN_DIVISOR_BITS))
        estimates = reinterpret_bits(load_vector(keys, row * KEY_STRIDE + panel * PANEL_SIZE, 16))
        store_keys(reinterpret_bits(divide_lanes(estimates, divisors)), keys, row, panel)


def rank_centers(points: PointSet, centers: np.ndarray, count: int, offset: int = 0) -> Ranking:
    """Return `count` of the nearest `centers` to each point, comparing it with at most MAX_KEY_COUNT of them.

    `offset` varies the division of a larger number of centres into cells, so that other neighbours are missed.
    """
    k = len(centers)
    if k <= MAX_KEY_COUNT:
        return rank_candidates(points, np.zeros(len(points), np.int64), centers, np.arange(k)[None], count)
    pivots = np.ascontiguousarray(centers[offset % CELL_SIZE :: CELL_SIZE])
    order, offsets = sort_by_label(rank_centers(PointSet(centers), pivots, 1).labels[:, 0], len(pivots))
    cells = np.split(order, offsets[1:-1])
    nearest_cells = rank_centers(PointSet(pivots), pivots, min(len(pivots), 2 * MAX_KEY_COUNT // CELL_SIZE))
    candidates = np.full((len(pivots), MAX_KEY_COUNT), -1)
    for row, cell_indices in zip(candidates, nearest_cells.labels, strict=True):
        members = np.concatenate([cells[index] for index in cell_indices])[:MAX_KEY_COUNT]
        row[: len(members)] = members
    return rank_candidates(points, rank_centers(points, pivots, 1).labels[:, 0], centers, candidates, count)


def find_neighbors(centers: np.ndarray, count: int, offset: int = 0) -> np.ndarray:
    """Return (k, count) indices: each of `centers`, followed by near ones. `offset` is that of `rank_centers`."""
    labels = rank_centers(PointSet(centers), centers, count, offset).labels
    own_indices = np.arange(len(centers))
    # A centre that coincides with another may not be first in its own ranking.
    rows, columns = np.nonzero(labels == own_indices[:, None])
    labels[rows, columns] = labels[rows, 0]
    labels[:, 0] = own_indices
    return labels


def assign_approximately(points: PointSet, centers: np.ndarray) -> Assignment:
    """Return `points.assign(centers)`, but among at most MAX_KEY_COUNT near centres for each point."""
    if len(centers) <= MAX_KEY_COUNT:
        return points.assign(centers)
    labels, second_labels = np.ascontiguousarray(rank_centers(points, centers, 2).labels.T)
    unused = np.empty(len(points))
    return points.reassign(centers, Assignment(labels, unused, second_labels, unused))
