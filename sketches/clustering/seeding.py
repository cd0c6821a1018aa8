"""Add or remove centres until there are exactly k, none with an empty cluster."""

import numpy as np

from sketches.clustering.distances import compute_unit_costs, fill_squared_distances, reassociating_kernel
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Problem, Solution, evaluate_solution

CANDIDATES_PER_CENTER = 4
MAX_CENTERS_PER_PASS = 8


def sample_indices(masses: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` indices with replacement, with probabilities proportional to the (n,) `masses`."""
    cumulative = np.cumsum(masses)
    indices = np.searchsorted(cumulative, rng.random(count) * cumulative[-1], side="right")
    return np.minimum(indices, len(cumulative) - 1)


def sample_problem(problem: Problem, solution: Solution, size: int, rng: np.random.Generator) -> Problem:
    """Return an importance sample of about `size` points, which favours high costs and small clusters."""
    weights, labels = problem.weights, solution.assignment.labels
    importance = weights / np.bincount(labels, weights)[labels] / len(solution.centers)
    importance += weights * solution.costs / (solution.cost or 1)
    # The uniform term keeps the sample near `size` when a few points have nearly all the weight.
    probabilities = np.minimum(size * (0.75 * importance / importance.sum() + 0.25 / len(importance)), 1)
    kept = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
    return problem._replace(
        points=PointSet(problem.points.rows[kept]), weights=weights[kept] / probabilities[kept]
    )


def compute_removal_losses(problem: Problem, solution: Solution) -> np.ndarray:
    """Return, for each centre, the increase in cost if it is removed and no other centre moves."""
    second_costs = compute_unit_costs(solution.assignment.second_squared_distances, problem.power)
    increases = problem.weights * (second_costs - solution.costs)
    return np.bincount(solution.assignment.labels, increases, len(solution.centers))


def seed_centers(problem: Problem, k: int, rng: np.random.Generator) -> Solution:
    """Choose `k` of the points as centres by greedy k-means++."""
    first = evaluate_solution(problem, problem.points.rows[sample_indices(problem.weights, 1, rng)])
    return _add_centers(problem, first.centers, first.costs, k, rng)


def merge_clusters(problem: Problem, solution: Solution, k: int) -> Solution:
    """Merge the pair of clusters that least increases the k-means cost until `k` remain (Ward's method).

    This finds two small, distant groups that should share one centre between them, which no swap does.
    """
    centers = solution.centers.copy()
    sizes = np.bincount(solution.assignment.labels, problem.weights, len(centers))
    while len(centers) > k:
        squared_distances = ((centers[:, None] - centers) ** 2).sum(axis=2)
        fractions = sizes / np.maximum(sizes[:, None] + sizes, np.finfo(float).tiny)
        losses = squared_distances * sizes[:, None] * fractions
        np.fill_diagonal(losses, np.inf)
        kept, removed = np.unravel_index(losses.argmin(), losses.shape)
        centers[kept] += fractions[kept, removed] * (centers[removed] - centers[kept])
        sizes[kept] += sizes[removed]
        centers, sizes = np.delete(centers, removed, axis=0), np.delete(sizes, removed)
    return evaluate_solution(problem, centers)


def remove_centers(problem: Problem, solution: Solution, k: int, fixed_count: int = 0) -> Solution:
    """Remove the centres with the smallest losses until at most `k` remain. The first `fixed_count` stay."""
    while (excess := len(solution.centers) - k) > 0:
        # Two centres in one group both have small losses, so remove only a few between assignments.
        order = np.argsort(compute_removal_losses(problem, solution)[fixed_count:], kind="stable")
        removed = fixed_count + order[: -(-excess // 8)]
        solution = evaluate_solution(problem, np.delete(solution.centers, removed, axis=0))
    return solution


def resize_solution(problem: Problem, solution: Solution, k: int, rng: np.random.Generator) -> Solution:
    """Return a solution with exactly `k` centres. One with an empty cluster is reseeded at the same index."""
    solution = remove_centers(problem, solution, k)
    is_used = np.bincount(solution.assignment.labels, minlength=k) > 0
    if is_used.all():
        return solution
    used = np.flatnonzero(is_used)
    centers = _add_centers(problem, solution.centers[used], solution.costs, k, rng).centers
    return evaluate_solution(problem, centers[np.argsort(np.concatenate([used, np.flatnonzero(~is_used)]))])


def _add_centers(
    problem: Problem, centers: np.ndarray, costs: np.ndarray, k: int, rng: np.random.Generator
) -> Solution:
    """Greedy k-means++: draw candidates in proportion to their cost, and add the one with the largest gain.

    At large k, one pass over the points evaluates the candidates for several centres.
    """
    points, weights, power, _ = problem
    centers_per_pass = min(k // 32 + 1, MAX_CENTERS_PER_PASS)
    squared_distances = np.empty((CANDIDATES_PER_CENTER * centers_per_pass, len(points)))
    added: list[int] = []
    while (missing_count := k - len(centers) - len(added)) > 0:
        candidates = sample_indices(weights * costs, len(squared_distances), rng)
        fill_squared_distances(points.tiles, points.rows[candidates], squared_distances)
        candidate_costs, min_gain = compute_unit_costs(squared_distances, power), 0.0
        for _ in range(min(centers_per_pass, missing_count)):
            gains = compute_gains(candidate_costs, costs, weights)
            best = gains.argmax()
            if gains[best] < min_gain:  # the remaining candidates are in groups that now have a centre
                break
            min_gain = max(min_gain, gains[best] / 4)
            added.append(candidates[best])
            costs = np.minimum(costs, candidate_costs[best])
    return evaluate_solution(problem, np.concatenate([centers, points.rows[added]]))


@reassociating_kernel
def compute_gains(candidate_costs: np.ndarray, costs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the decrease in total cost from adding each of m candidates as a centre.

    `candidate_costs` is (m, n). `costs` and `weights` are the points' current unit costs and weights, (n,).
    """
    gains = np.empty(len(candidate_costs))
    for candidate in range(len(candidate_costs)):
        gain = 0.0
        for i in range(len(costs)):
            decrease = costs[i] - candidate_costs[candidate, i]
            gain += weights[i] * (decrease if decrease > 0 else 0.0)
        gains[candidate] = gain
    return gains
