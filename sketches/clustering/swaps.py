"""Swap search: remove one centre, add another, and refine the surrounding clusters before comparing costs.

With the other centres fixed, nearly every swap raises the cost, because the clusters that merge and the one that
splits all need their centres updated. Refining only those keeps the work of a trial independent of k.
"""

from typing import NamedTuple

import numpy as np

from sketches.clustering.center_step import normalize_rows, update_centers
from sketches.clustering.distances import (
    Assignment,
    allocate_assignment,
    allocate_tiles,
    assign_two_nearest,
    compute_squared_distance,
    fill_squared_distances,
    fill_tiles,
    reassociating_kernel,
)
from sketches.clustering.refinement import RELAXATION, UNRELAXED_STEPS, Problem, Solution
from sketches.clustering.seeding import compute_gains, compute_removal_losses, sample_indices
from sketches.jit import kernel

CANDIDATES_PER_CLUSTER = 8
MAX_NEIGHBOR_COUNT = 6
SPLIT_FRACTION = 0.2  # a centre that splits a cluster starts this far from the old centre towards a point
MIN_RESIDUAL_LOSS = 0.25  # the fraction of a removal loss that refinement almost never recovers
MAX_TRIAL_STEPS = 30
LOOKAHEAD_STEPS = 5.0  # a trial stops when this many steps like its last would not change the outcome


class Swaps(NamedTuple):
    """m proposed swaps."""

    removed_indices: np.ndarray  # (m,) the centre to remove
    added_centers: np.ndarray  # (m, dim) the centre to add
    neighbor_counts: np.ndarray  # (m,) how many centres near each of those two may move


class TrialRegion(NamedTuple):
    """Buffers for the points of the clusters in a trial. All are parallel to `row_indices`."""

    row_indices: np.ndarray
    tiles: np.ndarray
    weights: np.ndarray
    costs: np.ndarray
    outside_squared_distances: np.ndarray  # to a centre outside the trial, or infinite if none is known
    assignment: Assignment


def propose_swaps(problem: Problem, solution: Solution, count: int, rng: np.random.Generator) -> Swaps:
    """Return up to `count` swaps. Centres with small removal losses are the most likely to be removed.

    A third add the points with the largest immediate gain, which finds heavy points and groups with no centre.
    A third add points drawn by cost. A third split a cluster from near its centre, because in high dimension a
    centre on a point attracts no other point.
    """
    rows, labels, centers = problem.points.rows, solution.assignment.labels, solution.centers
    k, weighted_costs = len(centers), problem.weights * solution.costs
    is_greedy, is_split = np.arange(count) % 3 == 0, np.arange(count) % 3 == 2

    point_indices = sample_indices(weighted_costs, count, rng)
    best_points = find_best_candidates(problem, solution, weighted_costs, rng)
    point_indices[is_greedy] = best_points[sample_low_ranks(len(best_points), count, rng)[is_greedy]]
    clusters = labels[point_indices]
    added = rows[point_indices]
    added[is_split] += (1 - SPLIT_FRACTION) * (centers[clusters] - added)[is_split]

    losses = compute_removal_losses(problem, solution)
    removed = np.argsort(losses, kind="stable")[sample_low_ranks(k, count, rng)]
    # Some swaps remove the point's nearest or second-nearest centre, which rearranges one neighbourhood.
    second_clusters = solution.assignment.second_labels[point_indices]
    draws = rng.random(count)
    removed = np.where(draws < 0.1, second_clusters, np.where((draws < 0.2) & ~is_split, clusters, removed))
    # The swap with the best estimate is always included, so that even a short round detects a new group.
    best = best_points[0]
    clusters[0], second_clusters[0] = labels[best], solution.assignment.second_labels[best]
    removed[0], added[0] = losses.argmin(), rows[best]

    cluster_costs = np.bincount(labels, weighted_costs, k)
    max_gains = cluster_costs[clusters] + cluster_costs[second_clusters]
    is_viable = (MIN_RESIDUAL_LOSS * losses[removed] < max_gains) | (removed == clusters)
    neighbor_counts = rng.integers(2, MAX_NEIGHBOR_COUNT + 1, count)
    return Swaps(removed[is_viable], added[is_viable], neighbor_counts[is_viable])


def sample_low_ranks(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` integers below `size`, skewed towards 0."""
    return (size * rng.random(count) ** 3).astype(np.int64)


def find_best_candidates(
    problem: Problem, solution: Solution, weighted_costs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the index of each cluster's best sampled point for a second centre, by decreasing gain.

    `weighted_costs` is (n,): each point's weight times its cost. Clusters with no sampled point are omitted.
    """
    points, weights, power, _ = problem
    labels, costs, k = solution.assignment.labels, solution.costs, len(solution.centers)
    mean_costs = np.bincount(labels, weighted_costs, k)[labels] / np.bincount(labels, weights, k)[labels]
    # Sampling by cost alone misses a small, distant group next to a large, diffuse one.
    count, excess_costs = CANDIDATES_PER_CLUSTER * k // 2, weights * np.maximum(costs - mean_costs, 0)
    candidates = np.union1d(
        sample_indices(weighted_costs, count, rng), sample_indices(excess_costs, count, rng)
    )

    order, sizes = np.argsort(labels.astype(np.int16), kind="stable"), np.bincount(labels, minlength=k)
    tiles, gains = allocate_tiles(int(sizes.max()), points.rows.shape[1]), np.full(k, -1.0)
    best_points = _select_candidates(
        points.rows, weights, costs, power, order, sizes, candidates, labels[candidates], tiles, gains
    )
    return best_points[np.argsort(gains, kind="stable")[::-1][: np.count_nonzero(gains >= 0)]]


@kernel
def _select_candidates(
    rows: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
    power: int,
    order: np.ndarray,
    sizes: np.ndarray,
    candidates: np.ndarray,
    candidate_labels: np.ndarray,
    tiles: np.ndarray,
    best_gains: np.ndarray,
) -> np.ndarray:
    """Return each cluster's best candidate, and write its gain to `best_gains`. `order` sorts points by label."""
    best_points, end = np.empty(len(sizes), np.int64), 0
    for j in range(len(sizes)):
        members, end = order[end : end + sizes[j]], end + sizes[j]
        cluster_candidates = candidates[candidate_labels == j][: 8 * CANDIDATES_PER_CLUSTER]
        squared = np.empty((len(cluster_candidates), len(members)))
        fill_tiles(rows, members, tiles)
        fill_squared_distances(tiles, rows[cluster_candidates], squared)
        gains = compute_gains(squared if power == 2 else np.sqrt(squared), costs[members], weights[members])
        for index in range(len(cluster_candidates)):
            if gains[index] > best_gains[j]:
                best_points[j], best_gains[j] = cluster_candidates[index], gains[index]
    return best_points


def try_swaps(problem: Problem, solution: Solution, swaps: Swaps, min_gain: float) -> np.ndarray | None:
    """Apply each swap that lowers the cost by more than `min_gain`.

    Returns the new (k, dim) centres, or None if no swap was applied.
    """
    points, weights, power, spherical = problem
    n, dim = points.rows.shape
    region = TrialRegion(
        np.empty(n, np.int64),
        allocate_tiles(n, dim),
        np.empty(n),
        np.empty(n),
        np.empty(n),
        allocate_assignment(n),
    )
    centers, costs = solution.centers.copy(), solution.costs.copy()
    assignment = solution.assignment._replace(labels=solution.assignment.labels.copy())
    accepted_count = _run_trials(
        points.rows, weights, power, spherical or None, centers, assignment, costs, swaps, min_gain, region
    )
    return centers if accepted_count else None


@kernel
def _run_trials(
    rows: np.ndarray,
    weights: np.ndarray,
    power: int,
    spherical: bool | None,
    centers: np.ndarray,
    assignment: Assignment,
    costs: np.ndarray,
    swaps: Swaps,
    min_gain: float,
    region: TrialRegion,
) -> int:
    """Update `centers`, `costs` and the labels in place. Afterwards a label may not be the nearest centre."""
    k, dim = centers.shape
    has_moved, accepted_count = np.zeros(k, np.bool_), 0
    for trial in range(len(swaps.removed_indices)):
        removed, neighbor_count = swaps.removed_indices[trial], swaps.neighbor_counts[trial]
        if has_moved[removed]:  # its removal loss is out of date
            continue
        is_movable = np.zeros(k, np.bool_)
        _mark_nearest(centers, swaps.added_centers, trial, neighbor_count, is_movable)
        _mark_nearest(centers, centers, removed, neighbor_count + 1, is_movable)
        is_movable[removed] = True
        center_indices, center_count = np.empty(k, np.int64), 0
        for j in range(k):
            center_indices[center_count] = j
            center_count += is_movable[j]
        trial_centers = np.empty((center_count, dim))
        for index in range(center_count):
            j = center_indices[index]
            for t in range(dim):
                trial_centers[index, t] = swaps.added_centers[trial, t] if j == removed else centers[j, t]

        point_count, current_cost = 0, 0.0
        for i in range(len(rows)):
            region.row_indices[point_count] = i
            point_count += is_movable[np.uint64(assignment.labels[i])]
        for index in range(point_count):
            i = region.row_indices[index]
            second = assignment.second_labels[i]
            is_stale = is_movable[second] | has_moved[second]
            region.outside_squared_distances[index] = (
                np.inf if is_stale else assignment.second_squared_distances[i]
            )
            region.weights[index] = weights[i]
            current_cost += weights[i] * costs[i]

        row_indices = region.row_indices[:point_count]
        if refine_region(rows, region, row_indices, trial_centers, power, spherical, current_cost - min_gain):
            accepted_count += 1
            for index in range(center_count):
                has_moved[center_indices[index]] = True
                for t in range(dim):
                    centers[center_indices[index], t] = trial_centers[index, t]
            for index in range(point_count):
                i, label = row_indices[index], region.assignment.labels[index]
                assignment.labels[i] = center_indices[label] if label >= 0 else assignment.second_labels[i]
                costs[i] = region.costs[index]
    return accepted_count


@kernel
def _mark_nearest(centers: np.ndarray, rows: np.ndarray, i: int, count: int, mask: np.ndarray) -> None:
    """Set `mask` for the `count` centres that are nearest to `rows[i]`."""
    squared = np.empty(len(centers))
    for j in range(len(centers)):
        squared[j] = compute_squared_distance(rows, i, centers, j)
    for _ in range(count):
        nearest = 0
        for j in range(len(centers)):
            if squared[j] < squared[nearest]:
                nearest = j
        mask[nearest], squared[nearest] = True, np.inf


@reassociating_kernel
def refine_region(
    rows: np.ndarray,
    region: TrialRegion,
    row_indices: np.ndarray,
    centers: np.ndarray,
    power: int,
    spherical: bool | None,
    target_cost: float,
) -> bool:
    """Refine `centers` in place on `rows[row_indices]`, and return whether the cost ends below `target_cost`.

    The final labels and costs are written to `region`. A point that is nearer to an outside centre has label -1.
    """
    fill_tiles(rows, row_indices, region.tiles)
    labels, squared = region.assignment.labels, region.assignment.squared_distances
    outside_squared, costs, weights = region.outside_squared_distances, region.costs, region.weights
    if spherical is not None and spherical:
        normalize_rows(centers)
    cost = np.inf
    for step_index in range(MAX_TRIAL_STEPS):
        if step_index:
            relaxation = 1.0 if step_index <= UNRELAXED_STEPS else RELAXATION
            update_centers(rows, row_indices, weights, labels, costs, centers, power, spherical, relaxation)
        assign_two_nearest(region.tiles, len(row_indices), centers, region.assignment)
        previous_cost, cost = cost, 0.0
        for index in range(len(row_indices)):
            is_outside = outside_squared[index] < squared[index]
            min_squared = outside_squared[index] if is_outside else squared[index]
            labels[index] = -1 if is_outside else labels[index]
            costs[index] = min_squared if power == 2 else np.sqrt(min_squared)
            cost += weights[index] * costs[index]
        if (previous_cost - cost) * LOOKAHEAD_STEPS <= abs(cost - target_cost):
            break
    return cost < target_cost
