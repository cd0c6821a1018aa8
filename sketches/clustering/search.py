"""Local search: seed the centres, alternate swaps with refinement, and reseed regions to escape local optima."""

import numpy as np

from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.large_search import is_large_problem, solve_large_problem, summarize_problem
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import (
    Problem,
    Solution,
    evaluate_solution,
    refine_solution,
    take_step,
)
from sketches.clustering.seeding import merge_clusters, resize_solution, seed_centers
from sketches.clustering.small_search import SearchBudget, search_small_problem
from sketches.clustering.small_steps import MAX_CENTERS, MAX_STEPS
from sketches.clustering.swaps import propose_swaps, try_swaps
from sketches.limits import AUTO_MAX_K

# The minimum gain of a swap, as a fraction of the mean cost of a cluster. A warm start requires more, so that
# sampling noise does not rearrange the clusters.
COLD_MIN_GAIN, WARM_MIN_GAIN = 0.001, 0.02

MIN_SWAP_TRIALS = 24  # a round proposes this many swaps, or k if that is more
MIN_PROGRESS = 0.002  # a round that lowers the cost by a smaller fraction has stalled
MAX_STALLED_ROUNDS = 3
COARSE_TOLERANCE, COARSE_STEPS = 3e-4, 8  # the refinement between rounds

# A problem's work is the number of coordinates that one assignment compares, in this unit. Problems with less
# work get tighter tolerances and more descents.
WORK_UNIT = 2e7
MAX_DESCENTS = 4
MAX_MERGE_K = 64  # merging takes k³ operations

# A large problem with at most this k starts from the solution for a summary of this many points.
MAX_SUMMARY_K, SUMMARY_POINTS_PER_CENTER, MIN_SUMMARY_SIZE = 48, 4, 48

# Problems within these limits on k and on the work use `small_search`, unless `effort` is raised. Its trials read
# every point, so they are slower than local ones beyond that. A quick search makes few trials.
MAX_COMPILED_K, MAX_COMPILED_WORK, MAX_QUICK_WORK = 32, 0.3, 3.0
MIN_SMALL_TRIALS = 8  # a descent ends after this many swaps without progress, or k² / 8 if that is more
# The smallest problems get a longer cold search for k-median, and a shorter warm one.
MAX_SMALL_K, MAX_SMALL_POINTS, MAX_SMALL_WORK = 16, 8192, 0.1
SMALL_SEARCH_FACTORS = {1: (3, 3), 2: (2, 1)}  # by power: the minimum descents, and a factor for the trials
# Few points have many local optima and make descents cheap, so a cold start repeats them until it has read this
# many points in total.
SMALL_DESCENT_POINTS, MAX_SMALL_DESCENTS = 1000, 12
# Other problems repeat descents until they total this work, within these bounds.
MEDIUM_DESCENT_WORK, MIN_MEDIUM_DESCENTS, MAX_MEDIUM_DESCENTS = 0.25, 2, 6
MEDIUM_TRIALS_PER_CENTER = 2.5

K_HYSTERESIS = 0.02  # the margin by which another k's silhouette must exceed that of the current k


def solve_unconstrained(
    problem: Problem,
    k: int,
    rng: np.random.Generator,
    initial_centers: np.ndarray | None = None,
    effort: int = 1,
    is_estimate: bool = False,
    is_quick: bool = False,
) -> Solution:
    """Find `k` centres for a problem with at least one point, or return all its points if there are at most `k`.

    initial_centers: (m, dim) centres to start from, for any m. None or an empty array gives a cold start.
    effort: the approximate factor by which the search is extended.
    is_estimate: whether the final refinement may be omitted, because the caller only compares the cost.
    is_quick: whether one short descent suffices.

    Raises `SolverTimeoutError` after the deadline.
    """
    if initial_centers is not None and not len(initial_centers):
        initial_centers = None
    if is_large_problem(problem.points.rows.shape, k, effort):
        if initial_centers is None and k <= MAX_SUMMARY_K:
            initial_centers = _solve_summary(problem, k, rng, effort)
        return solve_large_problem(problem, k, rng, initial_centers, effort)
    n = len(problem.points)
    if n <= k:
        return evaluate_solution(problem, problem.points.rows.copy())
    work = _estimate_work(problem, k)
    tolerance = min(work * 4e-5, 1e-4) / effort
    max_k, max_work = (MAX_CENTERS, MAX_QUICK_WORK) if is_quick else (MAX_COMPILED_K, MAX_COMPILED_WORK)
    if effort == 1 and k <= max_k and work <= max_work:
        final_tolerance = COARSE_TOLERANCE if is_estimate else tolerance
        budget = _plan_search(problem, k, initial_centers is None, is_quick, final_tolerance)
        if solution := _solve_small_problem(problem, k, rng, initial_centers, budget):
            return solution
    max_steps = int(np.clip(10 / work, 20, 300))

    if initial_centers is None:
        min_gain, descent_count = COLD_MIN_GAIN, effort * int(np.clip(round(work**-0.5), 1, MAX_DESCENTS))
        best = _run_descent(problem, seed_centers(problem, k, rng), min_gain, rng)
    else:
        min_gain, descent_count = WARM_MIN_GAIN, effort
        initial = resize_solution(problem, evaluate_solution(problem, initial_centers), k, rng)
        best = _run_descent(problem, initial, min_gain, rng, stop_early=True)
    best = refine_solution(problem, best, tolerance, max_steps)

    for descent in range(descent_count - 1 if k > 1 else 0):
        if descent == 0 and _can_merge(problem, k):
            trial = merge_clusters(problem, take_step(problem, resize_solution(problem, best, 2 * k, rng)), k)
        else:
            trial = _reseed_region(problem, best, rng)
        trial = refine_solution(
            problem, _run_descent(problem, trial, COLD_MIN_GAIN, rng), tolerance, max_steps
        )
        if trial.cost < best.cost * (1 - min_gain / k):
            best = trial
    # A final unrelaxed step puts k-means centres on their means. Resizing reseeds any cluster that it empties.
    return resize_solution(problem, take_step(problem, best), k, rng)


def _solve_summary(problem: Problem, k: int, rng: np.random.Generator, effort: int) -> np.ndarray:
    """Return centres for a summary of `problem`. Its swaps move whole groups, which moves of single points cannot."""
    summary = summarize_problem(problem, max(SUMMARY_POINTS_PER_CENTER * k, MIN_SUMMARY_SIZE), rng)
    # The summary's points span a subspace of at most as many dimensions as their number.
    origin = 0.0 if problem.spherical else problem.points.quantizer.origin
    basis, coordinates = np.linalg.qr((summary.points.rows - origin).T)
    summary = summary._replace(points=PointSet(np.ascontiguousarray(coordinates.T)))
    centers = solve_unconstrained(
        summary, k, rng, None, effort + 1
    ).centers  # above 1 selects the full search
    return np.asarray(origin + np.einsum("ij,kj->ik", centers, basis))


def _estimate_work(problem: Problem, k: int) -> float:
    n, dim = problem.points.rows.shape
    return n * k * (dim + 8) / WORK_UNIT  # selecting the nearest centre costs about as much as 8 coordinates


def is_small_problem(problem: Problem, k: int, effort: int) -> bool:
    """Return whether a cold search is cheap enough to replace most of a warm one."""
    return (
        effort == 1
        and k <= MAX_SMALL_K
        and len(problem.points) <= MAX_SMALL_POINTS
        and _estimate_work(problem, k) <= MAX_SMALL_WORK
    )


def _plan_search(problem: Problem, k: int, is_cold: bool, is_quick: bool, tolerance: float) -> SearchBudget:
    is_small, trial_count = is_small_problem(problem, k, 1), max(k * k // 8, MIN_SMALL_TRIALS)
    medium_trial_count = int(MEDIUM_TRIALS_PER_CENTER * k) + MIN_SMALL_TRIALS
    if not is_cold:
        initial_count = 3 * trial_count // 8 if is_small else max(k, MIN_SWAP_TRIALS) // 2
        later_count = initial_count if is_small or is_quick else medium_trial_count
        return SearchBudget(1, later_count, initial_count, WARM_MIN_GAIN, tolerance)
    if is_quick:
        descent_count, trial_count = 1, min(max(k, MIN_SMALL_TRIALS), MIN_SWAP_TRIALS)
    elif is_small:
        descent_count, trial_factor = SMALL_SEARCH_FACTORS[problem.power]
        trial_count *= trial_factor
    else:
        affordable_count = round(MEDIUM_DESCENT_WORK / _estimate_work(problem, k))
        descent_count = min(max(affordable_count, MIN_MEDIUM_DESCENTS), MAX_MEDIUM_DESCENTS)
        trial_count = medium_trial_count
    descent_count = max(descent_count, min(SMALL_DESCENT_POINTS // len(problem.points), MAX_SMALL_DESCENTS))
    return SearchBudget(descent_count, trial_count, trial_count, COLD_MIN_GAIN, tolerance)


def _solve_small_problem(
    problem: Problem,
    k: int,
    rng: np.random.Generator,
    initial_centers: np.ndarray | None,
    budget: SearchBudget,
) -> Solution | None:
    """Return the result of `search_small_problem` after exact steps, or None if it needs float64 distances."""
    if initial_centers is None:
        initial_centers = _merge_seeded_clusters(problem, k, rng)
    elif len(initial_centers) != k:
        initial_centers = resize_solution(
            problem, evaluate_solution(problem, initial_centers), k, rng
        ).centers
    if (centers := search_small_problem(problem, k, rng, initial_centers, budget)) is None:
        return None
    solution = evaluate_solution(problem, centers)
    for _ in range(MAX_STEPS if budget.tolerance < COARSE_TOLERANCE else 0):
        previous_cost, solution = solution.cost, take_step(problem, solution)
        if previous_cost - solution.cost <= budget.tolerance * solution.cost:
            break
    return resize_solution(problem, solution, k, rng)


def _merge_seeded_clusters(problem: Problem, k: int, rng: np.random.Generator) -> np.ndarray | None:
    """Return k centres from merging 2k refined ones, or None where that does not improve on a seeded start."""
    if (
        not _can_merge(problem, k)
        or not 1 < k <= MAX_CENTERS // 2
        or len(problem.points) <= SMALL_DESCENT_POINTS
    ):
        return None
    centers = search_small_problem(problem, 2 * k, rng, None, SearchBudget(1, 0, 0, 0.0, COARSE_TOLERANCE))
    return (
        None if centers is None else merge_clusters(problem, evaluate_solution(problem, centers), k).centers
    )


def _can_merge(problem: Problem, k: int) -> bool:
    return problem.power == 2 and not problem.spherical and k <= MAX_MERGE_K and len(problem.points) > 2 * k


def _run_descent(
    problem: Problem, solution: Solution, min_gain: float, rng: np.random.Generator, stop_early: bool = False
) -> Solution:
    """Run rounds of swaps until they stall. With `stop_early`, stop if a short first round stalls."""
    solution = refine_solution(problem, solution, COARSE_TOLERANCE, COARSE_STEPS)
    k, stalled_rounds = len(solution.centers), 0
    while k > 1 and stalled_rounds < MAX_STALLED_ROUNDS and solution.cost > 0:
        previous_cost = solution.cost
        swaps = propose_swaps(problem, solution, max(k, MIN_SWAP_TRIALS) // (2 if stop_early else 1), rng)
        centers = try_swaps(problem, solution, swaps, min_gain * previous_cost / k)
        if centers is not None:
            solution = refine_solution(
                problem, evaluate_solution(problem, centers), COARSE_TOLERANCE, COARSE_STEPS
            )
        if solution.cost < previous_cost * (1 - MIN_PROGRESS):
            stop_early = False
        elif stop_early:
            break
        else:
            stalled_rounds += 1
    return solution


def _reseed_region(problem: Problem, solution: Solution, rng: np.random.Generator) -> Solution:
    """Remove the third of the centres that are nearest to a random one, and seed replacements."""
    centers, k = solution.centers, len(solution.centers)
    order = np.argsort(((centers - centers[rng.integers(k)]) ** 2).sum(axis=1), kind="stable")
    kept = np.sort(order[max(k // 3, 2) :])
    if not len(kept):
        return seed_centers(problem, k, rng)
    return resize_solution(problem, evaluate_solution(problem, centers[kept]), k, rng)


def choose_centers(problem: Problem, rng: np.random.Generator, current_k: int | None = None) -> np.ndarray:
    """Return approximate centres for the k, up to AUTO_MAX_K, that has the highest simplified silhouette.

    The search starts from the largest k and removes one centre at a time, so it misses no group. `current_k`
    is preferred by the margin K_HYSTERESIS.
    """
    max_k = min(AUTO_MAX_K, len(problem.points) // 2)
    if max_k < 2:
        return problem.points.rows
    solution = best = solve_unconstrained(problem, max_k, rng)
    best_score = -1.0
    for k in range(max_k, 1, -1):
        solution = resize_solution(problem, solution, k, rng)
        solution = refine_solution(problem, solution, COARSE_TOLERANCE, COARSE_STEPS)
        if (score := _compute_silhouette(problem, solution) + K_HYSTERESIS * (k == current_k)) >= best_score:
            best, best_score = solution, score
    return best.centers


def _compute_silhouette(problem: Problem, solution: Solution) -> float:
    """Return the mean of 1 - (nearest / second-nearest centre distance). A singleton cluster scores 0."""
    labels, squared, _, second_squared = solution.assignment
    scores = 1 - np.sqrt(squared / np.maximum(second_squared, np.finfo(float).tiny))
    return (
        compute_weighted_sum(problem.weights, scores * (np.bincount(labels)[labels] > 1))
        / problem.weights.sum()
    )
