"""Local search among candidate sites: add, remove or swap as soon as the cost decreases, as in FasterPAM.

One scan of the points evaluates a site against every centre at once, so no distance matrix is stored.
"""

from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import Assignment, compute_squared_distance, fill_squared_distances
from sketches.clustering.refinement import Solution, evaluate_solution
from sketches.clustering.seeding import sample_indices
from sketches.constraints.center_update import find_nearest_sites
from sketches.constraints.problem import ConstrainedProblem
from sketches.jit import inlined, kernel
from sketches.space import EARTH_RADIUS_KM

PASS_WORK = 1.2e8  # a pass tries every site if that compares at most this many coordinates
MIN_SITES_PER_PASS, MIN_SITES_PER_CENTER = 128, 8
MAX_PASSES, MAX_RESTARTS = 12, 24
MIN_PROGRESS = 5e-4  # passes over shortlists end when one lowers the cost by a smaller fraction


class _PassSettings(NamedTuple):
    power: int
    geodesic: bool
    fixed_count: int
    min_count: int
    max_count: int
    opening_cost: float
    min_gain: float


def compute_site_budget(problem: ConstrainedProblem) -> int:
    """Return the number of sites that one pass may try."""
    n, dim = problem.points.rows.shape
    return max(int(problem.effort * PASS_WORK / (n * (dim + 8))), MIN_SITES_PER_PASS)


def search_medoids(
    problem: ConstrainedProblem,
    sites: np.ndarray,
    initial_centers: np.ndarray,
    min_gain: float,
    rng: np.random.Generator,
) -> Solution:
    """Search the (c, dim) `sites`, starting from those nearest to the (m, dim) `initial_centers`.

    A change must save the fraction `min_gain` of a cluster's mean cost.
    """
    selected = find_nearest_sites(sites, initial_centers, 1)[:, 0]
    selected = selected[np.sort(np.unique(selected, return_index=True)[1])]
    if not len(selected) and not len(problem.fixed):
        selected = rng.integers(len(sites), size=1)
    solution = evaluate_solution(problem.base, np.vstack([problem.fixed, sites[selected]]))
    cost, (min_count, max_count) = problem.compute_total_cost(solution), problem.center_count_range
    for _ in range(MAX_PASSES):
        previous_cost, count = cost, len(solution.centers)
        shortlist = _build_shortlist(problem, sites, solution, rng)
        selected = _run_pass(
            problem, sites, selected, solution, shortlist, min_gain * cost / max(count, min_count)
        )
        solution = evaluate_solution(problem.base, np.vstack([problem.fixed, sites[selected]]))
        cost, min_progress = (
            problem.compute_total_cost(solution),
            0 if len(shortlist) == len(sites) else MIN_PROGRESS,
        )
        if min_count <= count <= max_count and cost >= previous_cost * (1 - min_progress):
            break
    return solution


def restart_medoid_search(
    problem: ConstrainedProblem, sites: np.ndarray, best: Solution, min_gain: float, rng: np.random.Generator
) -> Solution:
    """While the work budget allows, replace random centres of `best` and search again. Returns the best found."""
    for _ in range(min(compute_site_budget(problem) // len(sites), MAX_RESTARTS * problem.effort)):
        free_centers = best.centers[len(problem.fixed) :]
        kept = free_centers[rng.random(len(free_centers)) < rng.random()]
        replacements = sites[rng.integers(len(sites), size=max(len(free_centers) - len(kept), 1))]
        trial = search_medoids(problem, sites, np.vstack([kept, replacements]), min_gain, rng)
        best = min(best, trial, key=problem.compute_total_cost)
    return best


def _build_shortlist(
    problem: ConstrainedProblem, sites: np.ndarray, solution: Solution, rng: np.random.Generator
) -> np.ndarray:
    """Return shuffled indices of all sites, or if there are too many, of those near centres and costly points."""
    fixed_count, (min_count, _) = len(problem.fixed), problem.center_count_range
    free_centers = solution.centers[fixed_count:]
    size = max(
        compute_site_budget(problem), MIN_SITES_PER_CENTER * max(len(free_centers), min_count - fixed_count)
    )
    if len(sites) <= size:
        return rng.permutation(len(sites))
    near_centers = find_nearest_sites(sites, free_centers, 2 * size // (3 * len(free_centers) + 1) + 1)
    costly_points = problem.points.rows[sample_indices(problem.weights * solution.costs, size // 3, rng)]
    shortlist = rng.permutation(np.union1d(near_centers, find_nearest_sites(sites, costly_points, 1)))
    if (
        len(solution.centers) < min_count
    ):  # guarantee enough sites, even if all points share their nearest ones
        shortlist = np.concatenate(
            [shortlist, rng.choice(len(sites), min_count - fixed_count, replace=False)]
        )
    return shortlist


def _run_pass(
    problem: ConstrainedProblem,
    sites: np.ndarray,
    selected: np.ndarray,
    solution: Solution,
    shortlist: np.ndarray,
    min_gain: float,
) -> np.ndarray:
    """Return the indices of the selected sites after one pass. It overwrites `solution.assignment`."""
    (points, weights, power, _), assignment = problem.base, solution.assignment
    fixed_count, count, (min_count, max_count) = (
        len(problem.fixed),
        len(solution.centers),
        problem.center_count_range,
    )
    geodesic, opening_cost = problem.space.metric == "haversine", problem.opening_cost or 0.0
    settings = _PassSettings(power, geodesic, fixed_count, min_count, max_count, opening_cost, min_gain)
    capacity = max(count, max_count)
    centers, site_indices = np.empty((capacity, sites.shape[1])), np.full(capacity, -1)
    centers[:count], site_indices[fixed_count:count] = solution.centers, selected
    costs = problem.convert_to_costs(
        np.stack([assignment.squared_distances, assignment.second_squared_distances])
    )
    count = _try_sites(
        points.rows,
        points.tiles,
        weights,
        sites,
        shortlist,
        centers,
        site_indices,
        count,
        assignment,
        costs,
        settings,
    )
    return site_indices[fixed_count:count]


@inlined
def _convert_to_cost(squared_distance: float, settings: _PassSettings) -> float:
    if settings.geodesic and squared_distance < np.inf:
        return (2 * EARTH_RADIUS_KM * np.arcsin(min(np.sqrt(squared_distance) / 2, 1.0))) ** settings.power
    return squared_distance if settings.power == 2 else np.sqrt(squared_distance)


@kernel
def _try_sites(
    rows: np.ndarray,
    tiles: np.ndarray,
    weights: np.ndarray,
    sites: np.ndarray,
    shortlist: np.ndarray,
    centers: np.ndarray,
    site_indices: np.ndarray,
    count: int,
    assignment: Assignment,
    costs: np.ndarray,
    settings: _PassSettings,
) -> int:
    """Try each site of `shortlist`, updating the first `count` centres in place. Returns the new count.

    `costs` is (2, n): each point's unit cost at its nearest and second-nearest centre.
    """
    squared, losses, swap_losses = np.empty((1, len(rows))), np.empty(len(centers)), np.empty(len(centers))
    second_squared, labels, is_stale = assignment.second_squared_distances, assignment.labels, True
    for site in shortlist:
        while is_stale:  # recompute the removal losses, and remove centres that cost more than they save
            losses[:] = 0.0
            for i in range(len(rows) if count > 1 else 0):
                losses[labels[i]] += weights[i] * (costs[1, i] - costs[0, i])
            j = _find_minimum(losses, settings.fixed_count, count)
            is_stale = count > settings.max_count or (
                count > settings.min_count and losses[j] < settings.opening_cost - settings.min_gain
            )
            if is_stale:
                count -= 1
                site_indices[j] = site_indices[count]
                _set_center(rows, centers, count, j, centers[count], assignment, costs, settings)

        is_selected = False
        for j in range(count):
            swap_losses[j], is_selected = losses[j], is_selected or site_indices[j] == site
        if is_selected:
            continue
        fill_squared_distances(tiles, sites[site : site + 1], squared)
        gain = 0.0  # from adding the site. `swap_losses` are from then removing each centre
        for i in range(len(rows)):
            if squared[0, i] < second_squared[i]:
                new_cost, old_cost = _convert_to_cost(squared[0, i], settings), costs[0, i]
                gain += weights[i] * max(old_cost - new_cost, 0.0)
                second_cost = costs[1, i] if count > 1 else old_cost
                swap_losses[labels[i]] += weights[i] * (max(new_cost, old_cost) - second_cost)
        j = _find_minimum(swap_losses, settings.fixed_count, count)
        swap_gain = gain - swap_losses[j] if j < count else -np.inf
        opening_gain = gain - settings.opening_cost if count < settings.max_count else -np.inf
        if count < settings.min_count or opening_gain > max(swap_gain, settings.min_gain):
            j, count = count, count + 1
        elif swap_gain <= settings.min_gain:
            continue
        site_indices[j], is_stale = site, True
        _set_center(rows, centers, count, j, sites[site], assignment, costs, settings)
    return count


@inlined
def _find_minimum(values: np.ndarray, start: int, end: int) -> int:
    best = start
    for j in range(start, end):
        if values[j] < values[best]:
            best = j
    return best


@kernel
def _set_center(
    rows: np.ndarray,
    centers: np.ndarray,
    count: int,
    index: int,
    location: np.ndarray,
    assignment: Assignment,
    costs: np.ndarray,
    settings: _PassSettings,
) -> None:
    """Set `centers[index]` to `location`, and update `assignment` and `costs` for the first `count` centres."""
    for t in range(len(location)):
        centers[index, t] = location[t]
    labels, squared, second_labels, second_squared = assignment
    for i in range(len(rows)):
        start, end = index, min(index + 1, count)
        if labels[i] == index or second_labels[i] == index or max(labels[i], second_labels[i]) >= count:
            start, end = 0, count
            squared[i] = second_squared[i] = costs[0, i] = costs[1, i] = np.inf
            labels[i] = second_labels[i] = 0
        has_changed = False
        for j in range(start, end):
            new_squared = compute_squared_distance(rows, i, centers, j)
            if new_squared < squared[i]:
                second_labels[i], second_squared[i] = labels[i], squared[i]
                labels[i], squared[i], has_changed = j, new_squared, True
            elif new_squared < second_squared[i]:
                second_labels[i], second_squared[i], has_changed = j, new_squared, True
        if has_changed:
            costs[0, i] = _convert_to_cost(squared[i], settings)
            costs[1, i] = _convert_to_cost(second_squared[i], settings)
