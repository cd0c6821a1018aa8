"""The kernels of k-center: a local search for a cover of a given radius, and minimum enclosing balls."""

from typing import NamedTuple

import numpy as np

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.distances import compute_squared_distance, fill_squared_distances
from sketches.jit import kernel

LOCATIONS_PER_STEP = 8  # evaluated in each step of the search


class CoverProblem(NamedTuple):
    """The inputs of `search_cover` that do not depend on the radius."""

    rows: np.ndarray  # (n, dim) the points
    tiles: np.ndarray
    weights: np.ndarray
    outlier_budget: float  # the weight that may stay uncovered
    sites: np.ndarray  # the candidates, or the points if centres may be anywhere
    site_tiles: np.ndarray
    is_continuous: bool  # whether centres may be anywhere
    spherical: bool
    fixed_count: int


@kernel
def search_cover(problem: CoverProblem, centers: np.ndarray, squared_radius: float, draws: np.ndarray) -> int:
    """Swap `centers` in place until at most the outlier budget is farther than the radius from all of them.

    Each step covers a random uncovered point by the swap that uncovers the smallest penalty. A point's penalty
    grows while it is uncovered, which drives the search out of local optima. `draws` is
    (max_steps, LOCATIONS_PER_STEP + 1), uniform in [0, 1). Returns the number of steps taken, or -1 on failure.
    """
    rows, tiles, weights, budget, sites, site_tiles, is_continuous, spherical, fixed_count = problem
    n, k, dim = len(rows), len(centers), rows.shape[1]
    # For a point with a cover count of 1, the sum of the covering centres' indices identifies that centre.
    cover_counts, index_sums = np.zeros(n, np.int64), np.zeros(n, np.int64)
    location_squared, center_squared = np.empty((LOCATIONS_PER_STEP, n)), np.empty((1, n))
    site_squared = np.empty((1, len(sites)))
    uncovered, nearby_sites = np.empty(n, np.int64), np.empty(len(sites), np.int64)
    locations, losses, swap_losses = np.empty((LOCATIONS_PER_STEP, dim)), np.empty(k), np.empty(k)
    base_penalties = np.ones(n)
    if budget > 0:
        for i in range(n):
            base_penalties[i] = min(weights[i], 2 * budget)
    penalties, last_swapped = base_penalties.copy(), -1
    for j in range(k):
        fill_squared_distances(tiles, centers[j : j + 1], center_squared)
        _update_coverage(center_squared[0], squared_radius, j, 1, cover_counts, index_sums)

    for step in range(len(draws)):
        uncovered_count, uncovered_weight = 0, 0.0
        for j in range(k):
            losses[j] = 0.0
        for i in range(n):
            if cover_counts[i] == 0:
                uncovered[uncovered_count] = i
                uncovered_count, uncovered_weight = uncovered_count + 1, uncovered_weight + weights[i]
                if budget == 0:
                    penalties[i] += base_penalties[i]
                elif penalties[i] < 4 * base_penalties[i]:  # without a cap, outliers would attract centres
                    penalties[i] += base_penalties[i] / 8
            elif cover_counts[i] == 1:
                losses[index_sums[i]] += penalties[i]
        if uncovered_weight <= budget:
            return step
        point = uncovered[int(draws[step, LOCATIONS_PER_STEP] * uncovered_count)]
        fill_squared_distances(site_tiles, rows[point : point + 1], site_squared)
        nearby_count = 0
        for site in range(len(sites)):
            nearby_sites[nearby_count] = site
            nearby_count += site_squared[0, site] <= (4 * squared_radius if is_continuous else squared_radius)
        if nearby_count == 0:
            continue
        _propose_locations(
            problem, point, nearby_sites[:nearby_count], centers, squared_radius, draws[step], locations
        )
        if is_continuous and spherical:
            normalize_rows(locations)
        fill_squared_distances(tiles, locations, location_squared)

        min_increase, added, removed = np.inf, -1, -1
        for location in range(LOCATIONS_PER_STEP):
            gain = 0.0
            for j in range(k):
                swap_losses[j] = losses[j]
            for i in range(n):
                if location_squared[location, i] <= squared_radius:
                    if cover_counts[i] == 0:
                        gain += penalties[i]
                    elif cover_counts[i] == 1:
                        swap_losses[index_sums[i]] -= penalties[i]
            for j in range(fixed_count, k):
                if swap_losses[j] - gain < min_increase and (j != last_swapped or k - fixed_count <= 2):
                    min_increase, added, removed = swap_losses[j] - gain, location, j
        fill_squared_distances(tiles, centers[removed : removed + 1], center_squared)
        _update_coverage(center_squared[0], squared_radius, removed, -1, cover_counts, index_sums)
        _update_coverage(location_squared[added], squared_radius, removed, 1, cover_counts, index_sums)
        for t in range(dim):
            centers[removed, t] = locations[added, t]
        last_swapped = removed
    return -1


@kernel
def _update_coverage(
    squared_distances: np.ndarray,
    squared_radius: float,
    center_index: int,
    sign: int,
    cover_counts: np.ndarray,
    index_sums: np.ndarray,
) -> None:
    for i in range(len(squared_distances)):
        change = sign if squared_distances[i] <= squared_radius else 0
        cover_counts[i] += change
        index_sums[i] += change * center_index


@kernel
def _propose_locations(
    problem: CoverProblem,
    point: int,
    nearby_sites: np.ndarray,
    centers: np.ndarray,
    squared_radius: float,
    draws: np.ndarray,
    locations: np.ndarray,
) -> None:
    """Fill `locations` so that each covers `point`: minimal moves of its three nearest centres, then random ones."""
    rows, sites, is_continuous = problem.rows, problem.sites, problem.is_continuous
    center_squared = np.empty(len(centers))
    for j in range(len(centers)):
        center_squared[j] = compute_squared_distance(rows, point, centers, j)
    for index in range(LOCATIONS_PER_STEP):
        selected = nearby_sites[int(draws[index] * len(nearby_sites))]
        for t in range(rows.shape[1]):
            locations[index, t] = sites[selected, t]
        if index < min(3, len(centers)):
            j = int(center_squared.argmin())
            center_squared[j], min_squared = np.inf, np.inf
            if not is_continuous:
                for site in nearby_sites:
                    squared = compute_squared_distance(sites, site, centers, j)
                    if squared < min_squared:
                        min_squared, selected = squared, site
            for t in range(rows.shape[1]):
                locations[index, t] = centers[j, t] if is_continuous else sites[selected, t]
        distance = np.sqrt(compute_squared_distance(rows, point, locations, index))
        max_distance = (0.999 - 0.05 * draws[index] ** 4) * np.sqrt(squared_radius)
        if is_continuous and distance > max_distance:
            for t in range(rows.shape[1]):
                locations[index, t] += (1 - max_distance / distance) * (rows[point, t] - locations[index, t])


@kernel
def fit_enclosing_ball(
    tiles: np.ndarray, rows: np.ndarray, center: np.ndarray, spherical: bool, steps: int
) -> None:
    """Move the (1, dim) `center` towards the centre of the minimum ball around `rows`, whose tiles are `tiles`.

    It takes Bădoiu and Clarkson's steps and keeps the best iterate, so the radius never increases.
    """
    squared, trial, best_squared_radius = np.empty((1, len(rows))), center.copy(), np.inf
    for step in range(steps):
        fill_squared_distances(tiles, trial, squared)
        farthest, squared_radius = 0, -1.0
        for i in range(len(rows)):
            if squared[0, i] > squared_radius:
                farthest, squared_radius = i, squared[0, i]
        for t in range(rows.shape[1]):
            if squared_radius < best_squared_radius:
                center[0, t] = trial[0, t]
            trial[0, t] += (rows[farthest, t] - trial[0, t]) / (step + 2)
        best_squared_radius = min(best_squared_radius, squared_radius)
        if spherical:
            normalize_rows(trial)
