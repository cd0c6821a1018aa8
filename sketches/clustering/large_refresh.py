"""Warm starts for large problems: a short search shows whether to keep the previous centres, a few, or none.

The search always starts from the previous centres on the current points, so gradual drift cannot accumulate
undetected.
"""

import numpy as np

from sketches.clustering.assignment_cache import MAX_MOVED_SHARE, assign_with_cache, update_assignment
from sketches.clustering.distances import Assignment
from sketches.clustering.large_search import (
    compute_final_centers,
    count_affordable_steps,
    evaluate_partition,
    improve_partition,
    relocate_centers,
    resize_partition,
)
from sketches.clustering.partition import Partition
from sketches.clustering.refinement import Problem, Solution, build_solution, refine_geodesic
from sketches.clustering.search import MAX_SUMMARY_K, solve_unconstrained

TOLERANCE = (
    0.002  # the fraction by which the result's cost may exceed the short search's, divided by `effort`
)
# Within the tolerance, a centre moves if its squared displacement is this fraction of its points' mean squared
# distance. It is relocated if that gains this fraction of the mean cost of a cluster.
MIN_MOVE_GAIN, MIN_RELOCATION_GAIN = 0.02, 0.05
MAX_SHORT_ROUNDS, STALLED_GAIN = 4, TOLERANCE / 2
WARM_STEP_SHARE = 0.7  # of the steps of a cold start's annealing


def refresh_large_problem(
    problem: Problem,
    k: int,
    rng: np.random.Generator,
    previous_centers: np.ndarray,
    effort: int,
    geodesic: bool,
) -> tuple[Solution, Assignment | None]:
    """Find `k` centres, and also return the points' assignment to `previous_centers` if there are any.

    The parameters and exceptions are those of `solve_with_warm_start`.
    """
    if not len(previous_centers):
        solution, assignment = solve_unconstrained(problem, k, rng, None, effort), None
    else:
        assignment = assign_with_cache(problem.points, previous_centers)
        partition = resize_partition(Partition(problem, previous_centers, assignment.labels), k, rng)
        if len(previous_centers) == k:
            previous = build_solution(problem, previous_centers, assignment)
            if solution_within_tolerance := _update_locally(partition, previous, rng, effort):
                return solution_within_tolerance, assignment
        solution = evaluate_partition(improve_partition(partition, rng, effort, WARM_STEP_SHARE))
        if k <= MAX_SUMMARY_K:  # with few centres, a warm search often misses the best arrangement
            cold = solve_unconstrained(problem, k, rng, None, effort)
            solution = cold if cold.cost < solution.cost * (1 - TOLERANCE / effort) else solution
    return refine_geodesic(problem, solution) if geodesic else solution, assignment


def _search_briefly(partition: Partition, rng: np.random.Generator, effort: int) -> None:
    """Alternate relocations with two steps, and stop at once if the first step finds nearly nothing to gain."""
    min_stalled_cost = partition.cost * (1 - STALLED_GAIN / effort)
    for _ in range(int(np.clip(count_affordable_steps(partition) / 16, 1, MAX_SHORT_ROUNDS))):
        relocated_count = relocate_centers(partition, rng, min_gain=MIN_RELOCATION_GAIN)
        partition.take_step()
        if not relocated_count and partition.cost >= min_stalled_cost:
            return
        partition.take_step()


def _update_locally(
    partition: Partition, previous: Solution, rng: np.random.Generator, effort: int
) -> Solution | None:
    """Search briefly, and apply only the large moves to `previous`. Return None unless that is within the tolerance."""
    problem, k = partition.problem, len(previous.centers)
    _search_briefly(partition, rng, effort)
    cost_unit = problem.weights.mean() * problem.points.quantizer.unit**problem.power
    max_cost = partition.cost * cost_unit * (1 + TOLERANCE / effort)

    labels, targets = previous.assignment.labels, compute_final_centers(partition)
    sizes = np.bincount(labels, problem.weights, k)
    spreads = np.bincount(labels, problem.weights * previous.assignment.squared_distances, k)
    shifts = targets - previous.centers
    is_moved = (sizes * np.einsum("ij,ij->i", shifts, shifts) > MIN_MOVE_GAIN * spreads) | (sizes == 0)
    solution = previous
    if 0 < np.count_nonzero(is_moved) <= MAX_MOVED_SHARE * k:
        centers = np.where(is_moved[:, None], targets, previous.centers)
        assignment = update_assignment(problem.points, centers, previous.centers, previous.assignment)
        trial = build_solution(problem, centers, assignment)
        if trial.cost < previous.cost * (1 - MIN_RELOCATION_GAIN / k) or not sizes.all():
            solution = trial
    uses_all_centers = np.bincount(solution.assignment.labels, minlength=k).all()
    return solution if solution.cost <= max_cost and uses_all_centers else None
