"""k-center: minimize the largest distance, with any outliers, fixed centres and candidates."""

import numpy as np

from sketches.clustering.distances import build_tiles
from sketches.clustering.nearest import PointSet
from sketches.constraints.center_update import snap_to_candidates
from sketches.constraints.covering import LOCATIONS_PER_STEP, CoverProblem, fit_enclosing_ball, search_cover
from sketches.constraints.outliers import compute_threshold, seed_robustly, trim_outliers
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution, Flows

SEARCH_WORK = 3e8  # search steps times points times coordinates
MIN_SEARCH_STEPS, MAX_SEARCH_STEPS = 40, 6000


def solve_kcenter(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution:
    """Solve k-center, ignoring `min_size`. Raises `SolverTimeoutError` after the deadline."""
    assert problem.k is not None
    centers = complete_centers(
        problem, seed_robustly(problem, problem.k, rng) if problem.outliers else problem.fixed
    )
    if len(problem.initial_centers):
        warm = complete_centers(
            problem, np.vstack([problem.fixed, snap_to_candidates(problem, problem.initial_centers)])
        )
        centers = min(warm, centers, key=lambda trial: _compute_radius(problem, trial))
    centers = _minimize_radius(problem, centers, rng)
    return ConstrainedSolution(centers, _build_covered_flows(problem, centers))


def complete_centers(problem: ConstrainedProblem, centers: np.ndarray) -> np.ndarray:
    """Deduplicate the (m, dim) `centers`, and truncate them or extend them to k by farthest-first traversal."""
    assert problem.k is not None
    rows, sites = problem.points.rows, _get_sites(problem)
    centers = centers[np.sort(np.unique(centers, axis=0, return_index=True)[1])][: problem.k]
    if len(centers) == problem.k:
        return centers
    if not len(centers):
        centers = snap_to_candidates(problem, rows[:1])
    squared, is_unused = (
        problem.points.assign(centers).squared_distances,
        sites.assign(centers).squared_distances > 0,
    )
    while len(centers) < problem.k and is_unused.any():
        farthest = np.flatnonzero(squared == (compute_threshold(problem, squared) or squared.max()))[:1]
        site = np.where(is_unused, sites.assign(rows[farthest]).squared_distances, np.inf).argmin()
        centers, is_unused[site] = np.vstack([centers, sites.rows[site]]), False
        squared = np.minimum(squared, problem.points.assign(centers[-1:]).squared_distances)
    return centers


def move_to_ball_centers(
    problem: ConstrainedProblem, centers: np.ndarray, flows: Flows, steps: int
) -> np.ndarray:
    """Move each free centre by `steps` steps towards the centre of its flows' enclosing ball, or the nearest site."""
    moved, fixed_count = centers.copy(), len(problem.fixed)
    for j in range(fixed_count, len(centers)):
        if len(rows := problem.points.rows[flows.point_indices[flows.labels == j]]):
            fit_enclosing_ball(build_tiles(rows), rows, moved[j : j + 1], problem.base.spherical, steps)
    moved[fixed_count:] = snap_to_candidates(problem, moved[fixed_count:])
    return moved if problem.candidates is None else complete_centers(problem, moved)


def _get_sites(problem: ConstrainedProblem) -> PointSet:
    return problem.points if problem.candidates is None else PointSet(problem.candidates)


def _compute_radius(problem: ConstrainedProblem, centers: np.ndarray) -> float:
    """Return the straight-line radius in the embedded space. Every metric is monotonic in it."""
    return compute_threshold(problem, problem.points.assign(centers).squared_distances) ** 0.5


def _build_covered_flows(problem: ConstrainedProblem, centers: np.ndarray) -> Flows:
    """Exclude only the points beyond the radius, because excluding others would not lower the cost."""
    trimmed = trim_outliers(problem, centers)
    return trimmed._replace(inlier_weights=problem.weights * (trimmed.costs <= trimmed.threshold)).flows


def _refine_centers(
    problem: ConstrainedProblem, centers: np.ndarray, max_rounds: int, steps: int
) -> tuple[np.ndarray, float]:
    radius = _compute_radius(problem, centers)
    for _ in range(max_rounds):
        trial = move_to_ball_centers(problem, centers, _build_covered_flows(problem, centers), steps)
        if (trial_radius := _compute_radius(problem, trial)) >= radius:
            break
        centers, radius = trial, trial_radius
    return centers, radius


def _minimize_radius(
    problem: ConstrainedProblem, centers: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Search for covers of smaller radii. The reduction grows after a success and shrinks after a failure."""
    if len(centers) == len(problem.fixed):
        return centers
    (points, weights, _, spherical), sites = problem.base, _get_sites(problem)
    cover_problem = CoverProblem(
        rows=points.rows,
        tiles=points.tiles,
        weights=weights,
        outlier_budget=float(problem.outliers),
        sites=sites.rows,
        site_tiles=sites.tiles,
        is_continuous=problem.candidates is None,
        spherical=spherical,
        fixed_count=len(problem.fixed),
    )
    step_work = (len(points) + len(sites) / 4) * (points.rows.shape[1] + 12)
    remaining_steps = problem.effort * int(
        np.clip(SEARCH_WORK / step_work, MIN_SEARCH_STEPS, MAX_SEARCH_STEPS)
    )
    reduction, steps_per_attempt = 0.08, max(remaining_steps // 8, 10)
    centers, radius = _refine_centers(problem, centers, 5, 30)
    while remaining_steps > 0 and radius > 0:
        trial, draws = centers.copy(), rng.random((steps_per_attempt, LOCATIONS_PER_STEP + 1))
        steps_taken = search_cover(cover_problem, trial, (radius * (1 - reduction)) ** 2, draws)
        remaining_steps -= steps_per_attempt if steps_taken < 0 else steps_taken + 10
        reduction = max(reduction / 2.5, 1e-4) if steps_taken < 0 else min(reduction * 1.3, 0.5)
        trial, trial_radius = _refine_centers(problem, complete_centers(problem, trial), 2, 30)
        if trial_radius < radius:
            centers, radius = trial, trial_radius
    return _refine_centers(problem, centers, 5, int(np.clip(SEARCH_WORK / step_work, 30, 500)))[0]
