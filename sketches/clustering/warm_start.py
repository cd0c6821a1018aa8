"""Warm starts: keep the previous centres, and move them only as far as the data justifies.

The previous centres are always compared with a new search, never with the last update, so gradual drift cannot
accumulate undetected.
"""

import numpy as np

from sketches.clustering.center_step import normalize_rows, update_centers
from sketches.clustering.distances import (
    compute_assigned_squared_distances,
    compute_squared_distance,
    compute_unit_costs,
)
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import (
    Problem,
    Solution,
    build_solution,
    compute_geodesic_cost,
    evaluate_solution,
    refine_geodesic,
    refine_solution,
    take_step,
)
from sketches.clustering.search import is_small_problem, solve_unconstrained
from sketches.clustering.seeding import resize_solution
from sketches.jit import kernel

# The previous centres may exceed the best cost found by the sampling noise plus the smaller of these fractions:
# of the total cost, and of the mean cost of a cluster.
TOTAL_TOLERANCE, CLUSTER_TOLERANCE = 0.012, 0.5
# A small problem has a tighter tolerance. Its warm search is short and misses rearrangements, so a cold search
# follows whenever the warm one improves on the previous centres by more than this fraction.
SMALL_TOTAL_TOLERANCE, MIN_SMALL_SEARCH_GAIN = 0.005, 0.001
# With fewer points per centre, one new point can change the best arrangement, so the cold search always runs.
MIN_STABLE_CLUSTER_SIZE = 16
# A centre moves only if that saves this fraction of its cluster's cost, plus this multiple of the noise.
MIN_MOVE_GAIN, NOISE_MULTIPLIER = 0.002, 4.0
MAX_REASSIGNED_FRACTION = 0.002  # of the total weight, in one update within the tolerance
MEDIAN_STEPS = 8
MAX_STEP_HALVINGS = 4


def solve_with_warm_start(
    problem: Problem,
    k: int,
    rng: np.random.Generator,
    previous_centers: np.ndarray,
    effort: int,
    variances: np.ndarray,
    geodesic: bool,
    is_quick: bool = False,
) -> Solution:
    """Find `k` centres that are as close to the previous ones as a near-best cost allows.

    previous_centers: (m, dim), for any m. An empty array gives a cold start.
    effort: the approximate factor by which the search is extended. It also divides the tolerance.
    variances: (n,) the sampling variances of the points' weights.
    geodesic: whether distances are great circles.
    is_quick: whether one short descent suffices for a cold search.

    Raises `SolverTimeoutError` after the deadline.
    """

    def finalize_solution(solution: Solution) -> Solution:
        return refine_geodesic(problem, solution) if geodesic else solution

    is_estimate = len(previous_centers) == k and is_small_problem(problem, k, effort)
    best = solve_unconstrained(problem, k, rng, previous_centers, effort, is_estimate, is_quick)
    if not len(previous_centers) or len(problem.points) <= k:
        return finalize_solution(best)
    previous = evaluate_solution(problem, previous_centers)
    noise = _estimate_noise(problem, best, variances)
    total_tolerance = SMALL_TOTAL_TOLERANCE if is_estimate else TOTAL_TOLERANCE
    tolerance = min(total_tolerance, CLUSTER_TOLERANCE / k) * best.cost / effort + noise.sum()
    cold = None
    has_improved = best.cost < previous.cost * (1 - MIN_SMALL_SEARCH_GAIN)
    if is_estimate and (has_improved or len(problem.points) < MIN_STABLE_CLUSTER_SIZE * k):
        cold = solve_unconstrained(problem, k, rng, None, effort, is_quick=is_quick)
    min_cost = best.cost if cold is None else min(best.cost, cold.cost)
    if len(previous_centers) == k and _uses_all_centers(previous):
        adjusted = _adjust_centers(problem, previous, variances)
        # The adjustment minimizes chord lengths, so it can raise the great-circle cost.
        if geodesic and compute_geodesic_cost(problem, adjusted) > compute_geodesic_cost(problem, previous):
            adjusted = previous
        if adjusted.cost <= min_cost + tolerance:
            return adjusted
        # Require half the tolerance, so that the next update does not have to move the centres again.
        refined = refine_solution(problem, previous, 1e-4, 50)
        if refined.cost <= min_cost + tolerance / 2 and _uses_all_centers(refined):
            best = refined
    if is_estimate:
        best = resize_solution(problem, take_step(problem, refine_solution(problem, best, 1e-5, 50)), k, rng)
    # The data has changed substantially, and a warm search may not reach the best arrangement.
    cold = cold or solve_unconstrained(problem, k, rng, None, effort, is_quick=is_quick)
    best = finalize_solution(cold if cold.cost < best.cost - tolerance / 2 else best)
    return _revert_small_moves(problem, best, previous_centers, variances, tolerance / 2)


def _uses_all_centers(solution: Solution) -> bool:
    return np.count_nonzero(np.bincount(solution.assignment.labels)) == len(solution.centers)


def _estimate_noise(problem: Problem, solution: Solution, variances: np.ndarray) -> np.ndarray:
    """Estimate each cluster's gain from overfitting the sample: its cost over its effective sample size."""
    labels, k = solution.assignment.labels, len(solution.centers)
    if not np.count_nonzero(variances):
        return np.zeros(k)
    sizes = np.bincount(labels, problem.weights, k)[labels]
    relative_variances = np.bincount(labels, variances / sizes / sizes, k)
    return np.bincount(labels, problem.weights * solution.costs, k) * relative_variances


def _compute_min_gains(problem: Problem, solution: Solution, variances: np.ndarray) -> np.ndarray:
    """Return the decrease in each cluster's cost that justifies moving its centre."""
    labels, k = solution.assignment.labels, len(solution.centers)
    cluster_costs = np.bincount(labels, problem.weights * solution.costs, k)
    return MIN_MOVE_GAIN * cluster_costs + NOISE_MULTIPLIER * _estimate_noise(problem, solution, variances)


def _compute_assigned_costs(problem: Problem, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    squared = compute_assigned_squared_distances(problem.points.rows, np.arange(len(labels)), centers, labels)
    return compute_unit_costs(squared, problem.power)


def _revert_small_moves(
    problem: Problem, solution: Solution, previous_centers: np.ndarray, variances: np.ndarray, max_loss: float
) -> Solution:
    """Revert the moves with small gains, so that a local change leaves the other centres unchanged."""
    labels, k = solution.assignment.labels, len(solution.centers)
    origins = previous_centers[PointSet(solution.centers).assign(previous_centers).labels]
    increases = _compute_assigned_costs(problem, origins, labels) - solution.costs
    losses = np.bincount(labels, problem.weights * increases, k)
    reverted = np.flatnonzero(losses <= _compute_min_gains(problem, solution, variances))
    reverted = reverted[np.argsort(losses[reverted], kind="stable")]
    reverted = reverted[losses[reverted].cumsum() <= max_loss]
    centers = solution.centers.copy()
    centers[reverted] = origins[reverted]
    trial = evaluate_solution(problem, centers)
    return trial if _uses_all_centers(trial) else solution


def _adjust_centers(problem: Problem, previous: Solution, variances: np.ndarray) -> Solution:
    """Move each centre with a significant gain towards its cluster's optimum, reassigning little weight."""
    points, weights, _, spherical = problem
    labels, targets = previous.assignment.labels, _find_targets(problem, previous)
    gains = weights * (previous.costs - _compute_assigned_costs(problem, targets, labels))
    is_moved = np.bincount(labels, gains, len(targets)) > _compute_min_gains(problem, previous, variances)
    if not is_moved.any():
        return previous
    targets = np.where(is_moved[:, None], targets, previous.centers)
    for _ in range(MAX_STEP_HALVINGS):
        assignment = points.assign(targets)
        if not _shorten_disruptive_moves(
            weights, labels, assignment.labels, previous.centers, targets, spherical
        ):
            trial = build_solution(problem, targets, assignment)
            # On the sphere the cost is not convex, so a halved step can be worse than no step.
            return trial if trial.cost <= previous.cost else previous
    return previous


def _find_targets(problem: Problem, solution: Solution) -> np.ndarray:
    """Return the optimal centre of each cluster of `solution`."""
    points, weights, power, spherical = problem
    labels, targets, row_indices = solution.assignment.labels, solution.centers.copy(), np.arange(len(points))
    for step in range(MEDIAN_STEPS if power == 1 else 1):
        costs = _compute_assigned_costs(problem, targets, labels) if step else solution.costs
        update_centers(
            points.rows, row_indices, weights, labels, costs, targets, power, spherical or None, 1.0
        )
    return targets


@kernel
def _shorten_disruptive_moves(
    weights: np.ndarray, labels: np.ndarray, new_labels: np.ndarray, origins: np.ndarray, targets: np.ndarray,
    spherical: bool,
) -> bool:  # fmt: skip
    """Return whether `new_labels` reassign too much weight or empty a cluster, and if so, halve the moves.

    Only the moves of the clusters that gained or lost points are halved, in `targets`.
    """
    is_affected, is_used = np.zeros(len(targets), np.bool_), np.zeros(len(targets), np.bool_)
    total_weight, reassigned_weight, used_count = 0.0, 0.0, 0
    for i in range(len(weights)):
        total_weight += weights[i]
        used_count += not is_used[new_labels[i]]
        is_used[new_labels[i]] = True
        if new_labels[i] != labels[i]:
            reassigned_weight += weights[i]
            is_affected[labels[i]] = is_affected[new_labels[i]] = True
    if reassigned_weight <= MAX_REASSIGNED_FRACTION * total_weight and used_count == len(targets):
        return False
    for j in range(len(targets)):
        if is_affected[j] and compute_squared_distance(targets, j, origins, j) > 0:
            for t in range(targets.shape[1]):
                targets[j, t] = (targets[j, t] + origins[j, t]) / 2
            if spherical:
                normalize_rows(targets[j : j + 1])
    return True
