"""The refinement steps of `small_search`: distances in float32, and centres and sums in float64.

A step finds only each point's nearest centre. The label replaces the low bits of the squared distance, and
non-negative floats are ordered like their bits, so one integer minimum selects both.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import extending

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.refinement import RELAXATION, UNRELAXED_STEPS, Problem
from sketches.clustering.swaps import LOOKAHEAD_STEPS, MAX_TRIAL_STEPS
from sketches.jit import compile_kernel, lean_inlined, lean_kernel
from sketches.simd import get_low_bits, load_vector, store_vector

MAX_CENTERS = 64  # a power of 2
_LABEL_MASK = MAX_CENTERS - 1
_DISTANCE_MASK = (1 << 32) - MAX_CENTERS
_INFINITY_BITS = 0x7F80_0000
_TILE_SIZE = 64  # points whose squared distances stay in registers
MAX_STEPS = 300

# A step takes microseconds, so counting references to the workspace's arrays would be a large part of it.
vectorized_kernel = partial(compile_kernel, fastmath={"reassoc", "contract"}, _nrt=False)


class Workspace(NamedTuple):
    """A problem of n points, and the state of its search. Costs are those of the scaled points."""

    rows: np.ndarray  # (n, dim + 1 rounded up to 4) the points, each followed by a 1
    weights: np.ndarray  # (n,)
    origin: np.ndarray  # (dim,)
    tiles: np.ndarray  # (n / _TILE_SIZE, dim, _TILE_SIZE) float32: (points - origin) * scale, by column
    negated_centers: np.ndarray  # (k, dim) float32: (origin - centres) * scale
    nearest: np.ndarray  # uint32: the squared distance to the nearest centre, with its label in the low bits
    second_nearest: np.ndarray  # the same for the second nearest centre, if it was requested
    coefficients: np.ndarray  # (n,) each point's weight in the next step
    labels: np.ndarray  # (n,) the assignment that `sums` is for
    changed_points: np.ndarray  # (n,) scratch space
    sums: np.ndarray  # (k, rows.shape[1]) each cluster's sum of `rows` times `coefficients`
    coincident_weights: np.ndarray  # (k,) the weight that lies on each centre, for k-median
    scale: float
    power: int
    spherical: bool


def create_workspace(problem: Problem, k: int) -> tuple[Workspace, float]:
    """Return a workspace for at least two distinct points, and their cost at its origin before scaling."""
    points, weights, power, spherical = problem
    (n, dim), tile_count = points.rows.shape, -(-len(points) // _TILE_SIZE)
    rows, origin = np.zeros((n, dim // 4 * 4 + 4)), np.zeros(dim)
    tiles = np.zeros((tile_count, dim, _TILE_SIZE), np.float32)
    scale, origin_cost = _fill_points(points.rows, weights, power, rows, origin, tiles)
    nearest, second_nearest, labels, changed_points = np.empty((4, tile_count * _TILE_SIZE), np.uint32)
    work = Workspace(
        rows, weights, origin, tiles, np.empty((k, dim), np.float32), nearest, second_nearest, weights.copy(),
        labels, changed_points, np.empty((k, rows.shape[1])), np.empty(k), scale, power, spherical,
    )  # fmt: skip
    return work, origin_cost


@vectorized_kernel
def _fill_points(
    points: np.ndarray,
    weights: np.ndarray,
    power: int,
    rows: np.ndarray,
    origin: np.ndarray,
    tiles: np.ndarray,
) -> tuple[float, float]:
    """Fill `rows`, `origin` with the mean, and `tiles`. Return the scale and the unscaled cost at the origin."""
    (n, dim), total_weight, max_squared, origin_cost = points.shape, 0.0, 0.0, 0.0
    for i in range(n):
        total_weight += weights[i]
        for t in range(dim):
            rows[i, t] = points[i, t]
            origin[t] += weights[i] * points[i, t]
        rows[i, dim] = 1.0
    for t in range(dim):
        origin[t] /= total_weight
    for i in range(n):
        squared = 0.0
        for t in range(dim):
            squared += (points[i, t] - origin[t]) ** 2
        max_squared = max(max_squared, squared)
        origin_cost += weights[i] * (squared if power == 2 else np.sqrt(squared))
    scale = 1 / np.sqrt(max_squared) if max_squared > 0 else 1.0
    for i in range(n):
        tile, lane = np.uint64(i) // np.uint64(_TILE_SIZE), np.uint64(i) % np.uint64(_TILE_SIZE)
        for t in range(dim):
            tiles[tile, t, lane] = (points[i, t] - origin[t]) * scale
    return scale, origin_cost


def _define_minimum(typing_context: Any, left: Any, right: Any) -> Any:
    def emit_selection(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", *args), *args)

    return left(left, right), emit_selection


_compute_minimum: Any = extending.intrinsic(_define_minimum)  # of each lane of two integer vectors


@vectorized_kernel
def assign_points(
    work: Workspace, centers: np.ndarray, first: int | np.int64, count: int | np.int64, finds_second: np.bool_
) -> None:
    """Fill `work.nearest` for the `count` rows of `centers` from `first` on, and optionally `second_nearest`.

    Pass constants as NumPy scalars, because each Python literal would compile another copy.
    """
    tiles, negated_centers, dim = work.tiles, work.negated_centers, len(work.origin)
    for j in range(count):
        for t in range(dim):
            negated_centers[j, t] = (work.origin[t] - centers[first + j, t]) * work.scale
    for tile in range(len(tiles)):
        start = tile * _TILE_SIZE
        nearest = load_vector(work.nearest, start, _TILE_SIZE) & 0 ^ _INFINITY_BITS
        if finds_second:
            store_vector(work.second_nearest, start, nearest)
        for j in range(count):
            difference = load_vector(tiles, start * dim, _TILE_SIZE) + negated_centers[j, 0]
            squared = difference * difference
            for t in range(1, dim):
                column = load_vector(tiles, start * dim + t * _TILE_SIZE, _TILE_SIZE)
                difference = column + negated_centers[j, np.uint64(t)]
                squared = squared + difference * difference
            labelled = get_low_bits(squared) & _DISTANCE_MASK ^ j
            minimum = _compute_minimum(nearest, labelled)
            if finds_second:
                second = load_vector(work.second_nearest, start, _TILE_SIZE)
                store_vector(
                    work.second_nearest, start, _compute_minimum(second, nearest ^ labelled ^ minimum)
                )
            nearest = minimum
        store_vector(work.nearest, start, nearest)


@lean_inlined
def get_label(labelled: np.uint32) -> np.uint32:
    """Return the index of the centre in an entry of `Workspace.nearest`."""
    return np.uint32(labelled & _LABEL_MASK)


@lean_inlined
def get_unit_cost(labelled: np.uint32, power: int) -> np.float32:
    """Return the cost per unit of weight in an entry of `Workspace.nearest`."""
    squared = np.uint32(labelled & _DISTANCE_MASK).view(np.float32)
    return squared if power == 2 else np.sqrt(squared)


@vectorized_kernel
def _measure_cost(work: Workspace, centers: np.ndarray) -> float:
    """Assign the points and return the cost. For k-median, a point on its centre gets minus its weight."""
    assign_points(work, centers, np.int64(0), len(centers), np.bool_(False))
    weights, nearest, coefficients, cost = work.weights, work.nearest, work.coefficients, 0.0
    if work.power == 2:
        for i in range(len(weights)):
            cost += weights[i] * get_unit_cost(nearest[i], 2)
    else:
        for i in range(len(weights)):
            distance = get_unit_cost(nearest[i], 1)
            cost += weights[i] * distance
            coefficients[i] = weights[i] * (work.scale * (np.float32(1) / distance) if distance > 0 else -1.0)
    return cost


@lean_inlined
def _add_row(work: Workspace, i: int | np.int64, label: np.uint32, coefficient: float) -> None:
    width = work.rows.shape[1]
    for t in range(0, width, 4):
        term = load_vector(work.rows, i * width + t, 4) * coefficient
        store_vector(work.sums, label * width + t, load_vector(work.sums, label * width + t, 4) + term)


@vectorized_kernel
def _compute_sums(work: Workspace, is_incremental: bool) -> None:
    """Fill `work.sums` for the last assignment. If `is_incremental`, read only the points with a new label."""
    weights, labels, nearest, changed_count = work.weights, work.labels, work.nearest, 0
    if is_incremental:
        for i in range(len(weights)):
            work.changed_points[np.uint64(changed_count)] = i
            changed_count += labels[i] != get_label(nearest[i])
        for index in range(changed_count):
            i = work.changed_points[index]
            _add_row(work, np.int64(i), labels[i], -weights[i])
            labels[i] = get_label(nearest[i])
            _add_row(work, np.int64(i), labels[i], weights[i])
        return
    for j in range(len(work.sums)):
        work.coincident_weights[j] = 0.0
        for t in range(work.sums.shape[1]):
            work.sums[j, t] = 0.0
    for i in range(len(weights)):
        labels[i] = label = get_label(nearest[i])
        if work.coefficients[i] < 0:
            work.coincident_weights[label] -= work.coefficients[i]
        else:
            _add_row(work, i, label, work.coefficients[i])


@vectorized_kernel
def _move_centers(work: Workspace, centers: np.ndarray, relaxation: float) -> None:
    """Take Lloyd's step, or the step of Vardi and Zhang, from `work.sums`."""
    (k, dim), sums = centers.shape, work.sums
    for j in range(k):
        coincident_weight, mass, squared_step = work.coincident_weights[j], sums[j, dim], 0.0
        if work.spherical:  # the target is the mean's direction, and the mass shrinks with the mean's length
            mass = 0.0
            for t in range(dim):
                mass += sums[j, t] ** 2
            mass = np.sqrt(mass)
        if not 0 < mass < np.inf:
            continue
        for t in range(dim):
            squared_step += (sums[j, t] / mass - centers[j, t]) ** 2
        gradient = mass * np.sqrt(squared_step)
        if coincident_weight < gradient < np.inf:
            for t in range(dim):
                step = sums[j, t] / mass - centers[j, t]
                centers[j, t] += relaxation * (1 - coincident_weight / gradient) * step
    if work.spherical:
        normalize_rows(centers)


@lean_kernel
def refine_centers(work: Workspace, centers: np.ndarray, target_cost: float, tolerance: float) -> float:
    """Refine `centers` in place and return their cost. Stop early if `target_cost` is out of reach.

    A finite `target_cost` marks a trial, which continues from the sums of the previous call.
    """
    cost = _measure_cost(work, centers)
    for step_index in range(MAX_STEPS):
        _compute_sums(work, work.power == 2 and (step_index > 0 or target_cost < np.inf))
        _move_centers(work, centers, 1.0 if step_index < UNRELAXED_STEPS else RELAXATION)
        previous_cost, cost = cost, _measure_cost(work, centers)
        if previous_cost - cost <= tolerance * cost:
            break
        if cost > target_cost and (
            (previous_cost - cost) * LOOKAHEAD_STEPS <= cost - target_cost or step_index >= MAX_TRIAL_STEPS
        ):
            break
    return cost
