"""Clustering with any combination of fixed centres, candidate sites and opening costs."""

from dataclasses import replace

import numpy as np

from sketches.clustering.refinement import Solution, evaluate_solution
from sketches.clustering.search import COLD_MIN_GAIN, WARM_MIN_GAIN, solve_unconstrained
from sketches.clustering.seeding import sample_problem
from sketches.constraints.center_update import find_nearest_sites
from sketches.constraints.free_centers import (
    refine_free_centers,
    remove_empty_clusters,
    resize_free_centers,
    search_free_centers,
)
from sketches.constraints.medoids import compute_site_budget, restart_medoid_search, search_medoids
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution, build_nearest_flows
from sketches.errors import ProblemTooLargeError

MAX_OPENED_CENTERS = 1000  # by an opening cost, if k is not given
MIN_SAMPLE_SIZE, SAMPLE_SIZE_PER_CENTER = 40_000, 200  # much larger problems are searched on a sample
RESTART_WORK, MAX_RESTARTS = 2e5, 4  # coordinates compared by one assignment, summed over the restarts
FINAL_TOLERANCE, FINAL_STEPS = 2e-5, 40


def solve_facility_location(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution:
    """Choose centres, and assign each point to the nearest. Outliers, size bounds and groups are ignored.

    Raises `ProblemTooLargeError` if k is not given and the opening cost would open more than
    MAX_OPENED_CENTERS centres, and `SolverTimeoutError` after the deadline.
    """
    fixed_count, (_, max_count) = len(problem.fixed), problem.center_count_range
    if max_count == fixed_count:
        solution = evaluate_solution(problem.base, problem.fixed.copy())
    elif not fixed_count and problem.candidates is None and problem.opening_cost is None:
        solution = solve_unconstrained(problem.base, max_count, rng, problem.initial_centers, problem.effort)
    else:
        solution = _search_centers(problem, rng)
    return ConstrainedSolution(solution.centers, build_nearest_flows(problem, solution))


def _search_centers(problem: ConstrainedProblem, rng: np.random.Generator) -> Solution:
    sample, initial_centers = _sample_if_large(problem, rng), _get_initial_free_centers(problem)
    if problem.candidates is None:
        best = _solve_continuous(sample, initial_centers, rng)
    else:
        best = _solve_discrete(sample, np.ascontiguousarray(problem.candidates), initial_centers, rng)
    _validate_center_count(problem, best)
    if sample is problem:
        return best
    best = evaluate_solution(problem.base, best.centers)
    return refine_free_centers(problem, best, FINAL_TOLERANCE, 3 * problem.effort)


def _sample_if_large(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedProblem:
    size = problem.effort * max(MIN_SAMPLE_SIZE, SAMPLE_SIZE_PER_CENTER * (problem.k or 0))
    if len(problem.points) <= 3 * size:
        return problem
    coarse = _seed_free_centers(problem, len(problem.fixed) + 16, rng)
    return replace(problem, base=sample_problem(problem.base, coarse, size, rng))


def _seed_free_centers(problem: ConstrainedProblem, k: int, rng: np.random.Generator) -> Solution:
    return resize_free_centers(problem, problem.fixed[:0], k, rng)


def _get_initial_free_centers(problem: ConstrainedProblem) -> np.ndarray | None:
    """Return the initial centres that are not fixed centres, or None for a cold start."""
    centers, fixed = problem.initial_centers, problem.fixed
    if not len(centers):
        return None
    if not len(fixed):
        return centers
    # Allow for the rounding of a conversion to the user's units and back.
    differences = np.abs(centers - fixed[find_nearest_sites(fixed, centers, 1)[:, 0]])
    return centers[differences.max(axis=1) > 1e-13 * np.abs(centers).max(axis=1)]


def _solve_discrete(
    problem: ConstrainedProblem,
    sites: np.ndarray,
    initial_centers: np.ndarray | None,
    rng: np.random.Generator,
) -> Solution:
    if initial_centers is not None:
        return search_medoids(problem, sites, initial_centers, WARM_MIN_GAIN, rng)
    initial_centers, fixed_count, (_, max_count) = sites[:0], len(problem.fixed), problem.center_count_range
    if len(sites) > compute_site_budget(problem) // 4:
        # The continuous relaxation finds a good arrangement faster than swaps among many sites do.
        k = max_count if problem.k else min(max_count, fixed_count + 2 * MAX_OPENED_CENTERS)
        initial_centers = _build_cold_start(replace(problem, candidates=None, k=k), rng).centers[fixed_count:]
    best = search_medoids(problem, sites, initial_centers, COLD_MIN_GAIN, rng)
    _validate_center_count(problem, best)
    return restart_medoid_search(problem, sites, best, COLD_MIN_GAIN, rng)


def _solve_continuous(
    problem: ConstrainedProblem, initial_centers: np.ndarray | None, rng: np.random.Generator
) -> Solution:
    fixed_count, (min_count, max_count) = len(problem.fixed), problem.center_count_range
    if initial_centers is not None:
        k = int(np.clip(fixed_count + len(initial_centers), min_count, max_count))
        best = search_free_centers(
            problem, resize_free_centers(problem, initial_centers, k, rng), WARM_MIN_GAIN, rng
        )
    else:
        best = search_free_centers(problem, _build_cold_start(problem, rng), COLD_MIN_GAIN, rng)
        n, dim = problem.points.rows.shape
        restart_count = min(int(RESTART_WORK / (n * len(best.centers) * (dim + 8))), MAX_RESTARTS)
        for _ in range((restart_count + 1) * problem.effort - 1):
            k = int(np.clip(len(best.centers) + rng.integers(-1, 2), min_count, max_count))
            trial = search_free_centers(problem, _seed_free_centers(problem, k, rng), COLD_MIN_GAIN, rng)
            best = min(best, trial, key=problem.compute_total_cost)
    best = refine_free_centers(problem, best, FINAL_TOLERANCE / problem.effort, FINAL_STEPS)
    if min_count == max_count:
        best = resize_free_centers(problem, best.centers[fixed_count:], max_count, rng)
    # A final unrelaxed step puts k-means centres on their means.
    return remove_empty_clusters(problem, refine_free_centers(problem, best, 0.0, 1))


def _build_cold_start(problem: ConstrainedProblem, rng: np.random.Generator) -> Solution:
    """Return an initial solution whose free centres are not restricted to candidates."""
    fixed_count, (min_count, max_count) = len(problem.fixed), problem.center_count_range
    best = refine_free_centers(problem, _seed_free_centers(problem, min_count, rng), 0.0, 2)
    # With an opening cost, add centres geometrically while the total cost decreases.
    while min_count < max_count and (count := len(best.centers)) < max_count and best.cost > 0:
        k = min(count + (count - fixed_count) // 3 + 1, max_count)
        trial = refine_free_centers(
            problem, resize_free_centers(problem, best.centers[fixed_count:], k, rng), 0.0, 2
        )
        if (
            problem.compute_total_cost(trial) >= problem.compute_total_cost(best)
            or len(trial.centers) <= count
        ):
            break
        best = trial
        _validate_center_count(problem, best, margin=1.25)
    k = len(best.centers)
    if k < 2 * fixed_count:  # the unconstrained solution is a poor start when most centres are fixed
        return best
    unconstrained = solve_unconstrained(problem.base, k, rng, None, problem.effort)
    trial = refine_free_centers(problem, resize_free_centers(problem, unconstrained.centers, k, rng), 0.0, 2)
    return min(best, trial, key=problem.compute_total_cost)


def _validate_center_count(problem: ConstrainedProblem, solution: Solution, margin: float = 1.0) -> None:
    if problem.k is None and len(solution.centers) - len(problem.fixed) > margin * MAX_OPENED_CENTERS:
        raise ProblemTooLargeError(
            f"opening_cost={problem.opening_cost:g} would open more than {MAX_OPENED_CENTERS:,} centres: "
            "raise it, or pass k as an upper limit"
        )
