"""k-median and k-means with outliers: trim the costliest weight, solve for the rest, and try swaps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.nearest import PointSet
from sketches.clustering.seeding import compute_gains, sample_indices
from sketches.constraints.center_update import move_centers, snap_to_candidates
from sketches.constraints.facility_location import solve_facility_location
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution, Flows

SEEDING_CANDIDATES = 8  # evaluated for each new centre
SWAP_CANDIDATES, SWAP_TRIALS = 32, 4  # locations evaluated, and swaps refined, in each round
MAX_STALLED_ROUNDS = 2
STEP_TOLERANCE, MIN_SWAP_GAIN = 1e-4, 1e-3  # fractions of the cost
MAX_STARTS, START_WORK = 12, 2e6  # small problems get several starts. Work is counted in coordinates


class TrimmedSolution(NamedTuple):
    """A nearest-centre assignment from which the costliest weight is excluded."""

    centers: np.ndarray
    labels: np.ndarray  # (n,)
    costs: np.ndarray  # (n,) per unit of weight
    inlier_weights: np.ndarray  # (n,) the part of each point's weight that is not excluded
    threshold: float  # the largest unit cost of an inlier
    cost: float

    @property
    def flows(self) -> Flows:
        inliers = np.flatnonzero(self.inlier_weights > 0)
        return Flows(inliers, self.labels[inliers], self.inlier_weights[inliers])


def find_largest(values: np.ndarray, weights: np.ndarray, budget: float) -> np.ndarray:
    """Return the indices of the largest `values`, descending, through the first whose weight exceeds `budget`.

    Weights are cumulative, and both arrays are (n,).
    """
    budget *= 1 + 1e-12  # so that rounding leaves no tiny remainder of a point
    count = 64 + int(min(2 * budget / weights.mean(), len(values)))
    while True:
        rank = max(len(values) - count, 0)
        top = np.flatnonzero(values >= np.partition(values, rank)[rank])
        if not rank or weights[top].sum() > budget:
            top = top[np.argsort(-values[top], kind="stable")]
            return top[: np.searchsorted(np.cumsum(weights[top]), budget, side="right") + 1]
        count *= 6


def compute_threshold(problem: ConstrainedProblem, costs: np.ndarray) -> float:
    """Return the largest of the (n,) `costs` that remains after the outliers are excluded."""
    return float(costs[find_largest(costs, problem.weights, problem.outliers)[-1]])


def trim_outliers(problem: ConstrainedProblem, centers: np.ndarray) -> TrimmedSolution:
    """Assign the points to the (k, dim) `centers`, and exclude the costliest weight. One point may be split."""
    nearest = problem.points.assign(centers)
    costs, weights = problem.convert_to_costs(nearest.squared_distances), problem.weights.copy()
    top = find_largest(costs, weights, problem.outliers)
    remaining_budget = problem.outliers - weights[top[:-1]].sum()
    weights[top[:-1]] = 0
    if remaining_budget > 1e-12 * problem.outliers:
        weights[top[-1]] -= remaining_budget
    cost = compute_weighted_sum(weights, costs)
    return TrimmedSolution(centers, nearest.labels, costs, weights, float(costs[top[-1]]), cost)


def seed_robustly(problem: ConstrainedProblem, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return (k, dim) centres from greedy k-means++ on capped costs. A candidate site may be chosen twice.

    Costs are capped at the outlier threshold, so an outlier counts no more than the costliest inlier.
    """
    rows, weights, centers = problem.points.rows, problem.weights, problem.fixed
    if not len(centers):
        centers = snap_to_candidates(problem, rows[sample_indices(weights, 1, rng)])
    costs = problem.compute_costs(centers).min(axis=0)
    while len(centers) < k:
        capped_costs = np.minimum(costs, compute_threshold(problem, costs) or np.inf)
        locations = snap_to_candidates(
            problem, rows[sample_indices(weights * capped_costs, SEEDING_CANDIDATES, rng)]
        )
        candidate_costs = problem.compute_costs(locations)
        best = compute_gains(candidate_costs, capped_costs, weights).argmax()
        centers, costs = np.vstack([centers, locations[best]]), np.minimum(costs, candidate_costs[best])
    return centers


def solve_with_outliers(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution:
    """Solve k-median or k-means with outliers, and any fixed centres and candidates.

    Size bounds and groups are ignored. Raises `SolverTimeoutError` after the deadline.
    """
    assert problem.k is not None
    n, dim = problem.points.rows.shape
    if len(problem.initial_centers):
        best = _run_descent(problem, problem.initial_centers, rng, is_warm=True)
    else:
        start_count = problem.effort * int(np.clip(START_WORK / (n * problem.k * (dim + 8)), 1, MAX_STARTS))
        starts = (
            (_seed_randomly if index % 2 else seed_robustly)(problem, problem.k, rng)
            for index in range(start_count)
        )
        best = min((_run_descent(problem, centers, rng) for centers in starts), key=lambda trial: trial.cost)
    return ConstrainedSolution(best.centers, best.flows)


def _seed_randomly(problem: ConstrainedProblem, k: int, rng: np.random.Generator) -> np.ndarray:
    """Sample centres by weight. Greedy seeding tends to exclude the same points every time."""
    indices = sample_indices(problem.weights, k - len(problem.fixed), rng)
    return np.vstack([problem.fixed, snap_to_candidates(problem, problem.points.rows[indices])])


def _run_descent(
    problem: ConstrainedProblem, centers: np.ndarray, rng: np.random.Generator, is_warm: bool = False
) -> TrimmedSolution:
    last_input = trim_outliers(problem, centers)
    best = _solve_inliers(problem, last_input, rng, is_warm)
    for _ in range(4):
        previous, best = best, _swap_centers(problem, best, rng)
        if best is previous and np.array_equal(best.inlier_weights, last_input.inlier_weights):
            break
        last_input, trial = best, _solve_inliers(problem, best, rng, is_warm=True)
        best = trial if trial.cost < best.cost else best
        if best.cost >= previous.cost * (1 - MIN_SWAP_GAIN):
            break
    return best


def _solve_inliers(
    problem: ConstrainedProblem, trimmed: TrimmedSolution, rng: np.random.Generator, is_warm: bool
) -> TrimmedSolution:
    """Run the solver without outliers on the current inliers, and trim again."""
    inliers, _, weights = trimmed.flows
    initial_centers = trimmed.centers if is_warm else trimmed.centers[:0]
    subproblem = replace(
        problem.select_points(inliers, weights), outliers=0.0, initial_centers=initial_centers, effort=1
    )
    return _refine_trimmed(
        problem, trim_outliers(problem, solve_facility_location(subproblem, rng).centers), 30
    )


def _refine_trimmed(problem: ConstrainedProblem, best: TrimmedSolution, max_steps: int) -> TrimmedSolution:
    for _ in range(max_steps):
        previous_cost, trial = (
            best.cost,
            trim_outliers(problem, move_centers(problem, best.centers, best.flows)),
        )
        best = trial if trial.cost < previous_cost else best
        if best.cost >= previous_cost * (1 - STEP_TOLERANCE):
            break
    return best


def _swap_centers(
    problem: ConstrainedProblem, best: TrimmedSolution, rng: np.random.Generator
) -> TrimmedSolution:
    """Try swaps that can change the outliers: they remove centres on outliers, and cover excluded groups."""
    stalled_rounds = 0
    while stalled_rounds < MAX_STALLED_ROUNDS and best.cost > 0 and len(best.centers) > len(problem.fixed):
        stalled_rounds += 1
        for removed, location in _propose_swaps(problem, best, rng):
            centers = best.centers.copy()
            centers[removed] = location
            trial = _refine_trimmed(problem, trim_outliers(problem, centers), 2)
            if trial.cost < best.cost * (1 - MIN_SWAP_GAIN):
                best, stalled_rounds = _refine_trimmed(problem, trial, 10), 0
                break
    return best


def _propose_swaps(
    problem: ConstrainedProblem, current: TrimmedSolution, rng: np.random.Generator
) -> list[tuple[int, np.ndarray]]:
    """Return the best (removed index, added location) pairs when every cost is capped at the threshold."""
    weights, k, fixed_count = problem.weights, len(current.centers), len(problem.fixed)
    capped_costs = np.minimum(current.costs, current.threshold)
    indices = [
        sample_indices(masses, SWAP_CANDIDATES // 2, rng)
        for masses in (weights * capped_costs, weights - current.inlier_weights)
    ]
    locations = np.unique(snap_to_candidates(problem, problem.points.rows[np.concatenate(indices)]), axis=0)
    locations = locations[PointSet(locations).assign(current.centers).squared_distances > 0]
    second_squared = problem.points.assign(current.centers).second_squared_distances
    second_costs = np.minimum(problem.convert_to_costs(second_squared), current.threshold)
    swap_costs = np.empty((len(locations), k - fixed_count))
    for index in range(len(locations)):
        candidate_costs = problem.compute_costs(locations[index : index + 1])[0]
        new_costs = np.minimum(candidate_costs, capped_costs)
        losses = np.bincount(
            current.labels, weights * (np.minimum(candidate_costs, second_costs) - new_costs), k
        )
        swap_costs[index] = (weights * new_costs).sum() + losses[fixed_count:]
    selected = np.argsort(swap_costs.min(axis=1), kind="stable")[:SWAP_TRIALS]
    return [(fixed_count + int(swap_costs[index].argmin()), locations[index]) for index in selected]
