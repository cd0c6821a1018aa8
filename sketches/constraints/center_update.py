"""One update of the centres for given flows, which respects fixed centres and candidate sites."""

import numpy as np

from sketches.clustering.center_step import update_centers, update_centers_geodesic
from sketches.clustering.distances import (
    build_tiles,
    compute_assigned_squared_distances,
    fill_squared_distances,
)
from sketches.constraints.problem import ConstrainedProblem, Flows

SHORTLIST_SIZE = 24  # the candidates nearest to a cluster's optimum, which are evaluated on its points
MEDIAN_STEPS = 3  # Weiszfeld steps towards that optimum


def move_centers(
    problem: ConstrainedProblem, centers: np.ndarray, flows: Flows, relaxation: float = 1.0
) -> np.ndarray:
    """Return (k, dim) centres for which the same `flows` cost no more than for `centers`.

    Fixed centres do not move, and with candidates the others move to distinct candidates. `relaxation`, from 1
    to 2, lengthens the step of centres that may be anywhere.
    """
    fixed_count = len(problem.fixed)
    flows = flows.select_entries(flows.labels >= fixed_count)
    if problem.candidates is None:
        return _move_freely(problem, centers, flows, relaxation)
    targets = centers
    for _ in range(MEDIAN_STEPS if problem.base.power == 1 else 1):
        targets = _move_freely(problem, targets, flows, 1.0)
    if len(centers) > fixed_count:
        targets[fixed_count:] = problem.candidates[
            _select_sites(problem, problem.candidates, centers, targets, flows)
        ]
    return targets


def find_nearest_sites(sites: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` nearest `sites` to each of m `queries`, unordered, as (m, count).

    `count` is reduced to the number of sites if it is larger.
    """
    tiles, squared = build_tiles(sites), np.empty((1, len(sites)))
    nearest = np.empty((len(queries), min(count, len(sites))), np.int64)
    for index, query in enumerate(queries):
        fill_squared_distances(tiles, query[None].copy(), squared)
        nearest[index] = (
            squared[0].argmin() if count == 1 else squared[0].argpartition(nearest.shape[1] - 1)[:count]
        )
    return nearest


def snap_to_candidates(problem: ConstrainedProblem, locations: np.ndarray) -> np.ndarray:
    """Replace each of the (m, dim) `locations` with its nearest candidate, if the problem has candidates."""
    if problem.candidates is None or not len(locations):
        return locations
    return problem.candidates[find_nearest_sites(problem.candidates, locations, 1)[:, 0]]


def _move_freely(
    problem: ConstrainedProblem, centers: np.ndarray, flows: Flows, relaxation: float
) -> np.ndarray:
    (points, _, power, spherical), (row_indices, labels, weights) = problem.base, flows
    moved = centers.copy()
    if problem.space.metric == "haversine":
        update_centers_geodesic(points.rows, row_indices, weights, labels, moved, power, relaxation)
    else:
        distances = np.sqrt(compute_assigned_squared_distances(points.rows, row_indices, moved, labels))
        update_centers(
            points.rows, row_indices, weights, labels, distances, moved, power, spherical or None, relaxation
        )
    return moved


def _select_sites(
    problem: ConstrainedProblem, sites: np.ndarray, centers: np.ndarray, targets: np.ndarray, flows: Flows
) -> np.ndarray:
    """Return a distinct site for each free centre. Its shortlist includes its current site, so no cost rises."""
    fixed_count = len(problem.fixed)
    current_sites = find_nearest_sites(sites, centers[fixed_count:], 1)
    shortlists = np.hstack([current_sites, find_nearest_sites(sites, targets[fixed_count:], SHORTLIST_SIZE)])
    costs, labels, free_count = np.empty(shortlists.shape), flows.labels - fixed_count, len(shortlists)
    for rank, site_indices in enumerate(shortlists.T):
        squared = compute_assigned_squared_distances(
            problem.points.rows, flows.point_indices, sites[site_indices], labels
        )
        costs[:, rank] = np.bincount(labels, flows.weights * problem.convert_to_costs(squared), free_count)
    selected = shortlists[np.arange(free_count), costs.argmin(axis=1)]
    if len(np.unique(selected)) == free_count:
        return selected

    from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

    # Enough sites, even if the shortlists overlap.
    site_indices = np.union1d(shortlists, np.arange(free_count))
    table = np.full((free_count, len(site_indices)), 2 * costs.max(axis=1).sum() + 1e-300)
    np.put_along_axis(table, np.searchsorted(site_indices, shortlists), costs, axis=1)
    return site_indices[linear_sum_assignment(table)[1]]
