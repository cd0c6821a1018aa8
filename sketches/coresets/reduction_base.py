"""The shared steps of the reductions: a coarse solution, stratified sampling, and representatives of a partition."""

from typing import NamedTuple

import numpy as np

from sketches.clustering.nearest import PointSet, find_source_rows
from sketches.clustering.refinement import Problem, Solution, evaluate_solution, refine_solution
from sketches.clustering.seeding import seed_centers

COARSE_TOLERANCE, COARSE_STEPS = 0.01, 2
MIN_POINTS_PER_CENTER = (
    4  # in the output, so that a small output has more points than the coarse solution's k
)
MAX_HIDDEN_COST = 0.01  # the fraction of the coarse solution's cost that replacing parts by means may lose
UNIFORM_FRACTION = 0.25  # of a stratified sample is divided equally among the parts; the rest, by sensitivity
TINY = float(np.finfo(float).tiny)


class ReducedPoints(NamedTuple):
    """The m output points of a reduction method."""

    source_rows: np.ndarray  # (m,) for each, a point of the problem that it represents
    weights: np.ndarray  # (m,)
    rows: np.ndarray | None = None  # (m, dim) their coordinates, if not those of `source_rows`


def solve_coarsely(problem: Problem, k: int, rng: np.random.Generator) -> Solution:
    """Run greedy k-means++ and at most two steps, in place of the papers' constant-factor approximation."""
    return refine_solution(problem, seed_centers(problem, k, rng), COARSE_TOLERANCE, COARSE_STEPS)


def compute_reference_solution(problem: Problem, size: int, k: int, rng: np.random.Generator) -> Solution:
    """Return the coarse solution, with at most `k` centres, that guides the selection of `size` points."""
    return solve_coarsely(problem, min(k, max(size // MIN_POINTS_PER_CENTER, 1)), rng)


def split_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct value of the (n,) `labels`, in ascending order of value."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def normalize_within_parts(part_indices: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Divide each of the (n,) `masses` by the total of its part."""
    return masses / np.maximum(np.bincount(part_indices, masses), TINY)[part_indices]


def compute_sensitivities(weights: np.ndarray, solution: Solution) -> np.ndarray:
    """Return (n,) upper bounds, up to a common factor, on each point's fraction of any solution's cost."""
    labels, costs = solution.assignment.labels, weights * solution.costs
    weight_fractions = normalize_within_parts(labels, weights)
    # The terms are the point's own cost, its fraction of its cluster's cost, and that of its cluster's weight.
    cost_terms = (costs + weight_fractions * np.bincount(labels, costs)[labels]) / max(solution.cost, TINY)
    return cost_terms + weight_fractions / len(solution.centers)


def sample_stratified(
    weights: np.ndarray,
    importance: np.ndarray,
    part_indices: np.ndarray,
    size: int,
    rng: np.random.Generator,
    strata: np.ndarray | None = None,
) -> ReducedPoints:
    """Sample `size` points by `importance` without replacement, and rescale each part to its original weight.

    All arrays are (n,), with n above `size`. The sample is stratified by part, and within a part by `strata`.
    """
    probabilities = _compute_inclusion_probabilities(importance, size)
    certain, uncertain = np.flatnonzero(probabilities >= 1), np.flatnonzero(probabilities < 1)
    # The points are in hash order, so a systematic sample is a random sample within each stratum.
    keys = part_indices if strata is None else part_indices * (strata.max() + 1) + strata
    uncertain = uncertain[np.argsort(keys[uncertain], kind="stable")]
    cumulative, draw_count = np.cumsum(probabilities[uncertain]), size - len(certain)
    positions = (np.arange(draw_count) + rng.random()) * (cumulative[-1] / draw_count)
    drawn = uncertain[np.unique(np.searchsorted(cumulative[:-1], positions, side="right"))]
    part_weights, drawn_parts = np.bincount(part_indices[uncertain], weights[uncertain]), part_indices[drawn]
    drawn_weights = part_weights[drawn_parts] * normalize_within_parts(
        drawn_parts, weights[drawn] / probabilities[drawn]
    )
    drawn_weights *= part_weights.sum() / drawn_weights.sum()  # some parts may have no drawn point
    return ReducedPoints(np.r_[certain, drawn], np.r_[weights[certain], drawn_weights])


def _compute_inclusion_probabilities(importance: np.ndarray, size: int) -> np.ndarray:
    """Return probabilities proportional to `importance`, capped at 1, that sum to `size`. Fewer than `size` are 1."""
    importance = np.maximum(importance, 1e-100 * importance.max())
    partitioned = np.partition(importance, -size)
    top = np.sort(partitioned[-size:])
    # rates[i] is the probability per unit of importance if every point above top[i] is capped.
    rates = np.arange(1, size + 1) / (partitioned[:-size].sum() + np.cumsum(top))
    last_uncapped = np.flatnonzero(top * rates <= 1 + 1e-9)[-1]
    return np.where(
        importance > top[last_uncapped], 1.0, np.minimum(importance * rates[last_uncapped], 1 - 1e-12)
    )


def select_representatives(
    problem: Problem, part_indices: np.ndarray, solution: Solution, size: int, rng: np.random.Generator
) -> ReducedPoints:
    """Replace each part by its mean if the parts are compact, or else draw `size` points stratified by part.

    Means lose the variance within parts, which in high dimension is most of the cost of `solution`. One draw
    from each part would be unbiased, but the parts' weights vary so much that centres would fit the heaviest.
    """
    from scipy.sparse import csr_array  # slow to import, and every use of a coreset imports this module

    part_indices = (np.cumsum(np.bincount(part_indices) > 0) - 1)[part_indices]
    rows, weight_fractions = problem.points.rows, normalize_within_parts(part_indices, problem.weights)
    part_weights, part_sizes = np.bincount(part_indices, problem.weights), np.bincount(part_indices)
    source_rows = find_source_rows(part_indices)

    means = csr_array((weight_fractions, part_indices, np.arange(len(rows) + 1))).T @ rows
    if problem.spherical:
        norms = np.linalg.norm(means, axis=1, keepdims=True)
        has_direction = (norms > 1e-9) & (part_sizes > 1)[:, None]  # antipodal points have no mean direction
        means = np.divide(means, norms, out=rows[source_rows], where=has_direction)
    cost = evaluate_solution(
        problem._replace(points=PointSet(means), weights=part_weights), solution.centers
    ).cost
    if cost >= (1 - MAX_HIDDEN_COST) * solution.cost:
        return ReducedPoints(source_rows, part_weights, means)

    sensitivities = compute_sensitivities(problem.weights, solution)
    importance = UNIFORM_FRACTION * weight_fractions / len(part_sizes)
    importance += (1 - UNIFORM_FRACTION) * sensitivities / sensitivities.sum()
    return sample_stratified(problem.weights, importance, solution.assignment.labels, size, rng, part_indices)
