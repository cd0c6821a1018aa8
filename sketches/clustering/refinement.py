"""Refinement: alternately assign the points to centres and update the centres. No step raises the cost."""

from typing import NamedTuple

import numpy as np

from sketches.clustering.center_step import update_centers, update_centers_geodesic
from sketches.clustering.distances import (
    Assignment,
    compute_unit_costs,
    compute_weighted_sum,
)
from sketches.clustering.nearest import PointSet

# Steps after the first UNRELAXED_STEPS are lengthened by this over-relaxation factor. It speeds up the slow
# convergence of the boundaries between adjacent clusters.
RELAXATION = 1.6
UNRELAXED_STEPS = 2
GEODESIC_TOLERANCE, MAX_GEODESIC_STEPS = 1e-5, 30


class Problem(NamedTuple):
    """An unconstrained clustering problem in the embedded space."""

    points: PointSet  # n distinct points
    weights: np.ndarray  # (n,)
    power: int  # the exponent of the distances: 1 for k-median, 2 for k-means
    spherical: bool = False  # whether points and centres are unit vectors


class Solution(NamedTuple):
    """Centres, with the assignment and straight-line cost that they give a `Problem`."""

    centers: np.ndarray  # (k, dim)
    assignment: Assignment
    costs: np.ndarray  # (n,) each point's cost per unit of weight
    cost: float


def evaluate_solution(problem: Problem, centers: np.ndarray) -> Solution:
    """Assign every point to the nearest of the (k, dim) `centers`, and compute the cost."""
    return build_solution(problem, centers, problem.points.assign(centers))


def build_solution(problem: Problem, centers: np.ndarray, assignment: Assignment) -> Solution:
    """Compute the cost of a given `assignment` to the (k, dim) `centers`."""
    costs = compute_unit_costs(assignment.squared_distances, problem.power)
    return Solution(centers, assignment, costs, compute_weighted_sum(problem.weights, costs))


def reorder_centers(solution: Solution, order: np.ndarray) -> Solution:
    """Return `solution` with the centres `solution.centers[order]`, without a search."""
    labels, squared, second_labels, second_squared = solution.assignment
    new_indices = np.argsort(order)
    labels, second_labels = new_indices[labels], new_indices[second_labels]
    ties = np.flatnonzero((squared == second_squared) & (second_labels < labels))
    labels[ties], second_labels[ties] = second_labels[ties], labels[ties]
    assignment = Assignment(labels, squared, second_labels, second_squared)
    return solution._replace(centers=solution.centers[order], assignment=assignment)


def take_step(
    problem: Problem, solution: Solution, relaxation: float = 1.0, two_nearest_only: bool = False
) -> Solution:
    """Update every centre once and reassign the points.

    relaxation: the factor by which the step is lengthened, from 1 to 2.
    two_nearest_only: reassign each point only between its two nearest centres in `solution`, which is faster.
    """
    points, weights, power, spherical = problem
    centers, labels, row_indices = solution.centers.copy(), solution.assignment.labels, np.arange(len(points))
    update_centers(
        points.rows,
        row_indices,
        weights,
        labels,
        solution.costs,
        centers,
        power,
        spherical or None,
        relaxation,
    )
    if not two_nearest_only:
        return evaluate_solution(problem, centers)
    return build_solution(problem, centers, points.reassign(centers, solution.assignment))


def get_relaxation(step_index: int) -> float:
    """Return the over-relaxation factor for a step of a refinement, counted from 0."""
    return 1.0 if step_index < UNRELAXED_STEPS else RELAXATION


def refine_solution(problem: Problem, solution: Solution, tolerance: float, max_steps: int) -> Solution:
    """Take up to `max_steps` steps, until one lowers the cost by at most the fraction `tolerance`."""
    for step_index in range(max_steps):
        previous_cost, solution = solution.cost, take_step(problem, solution, get_relaxation(step_index))
        if previous_cost - solution.cost <= tolerance * solution.cost:
            break
    return solution


def compute_geodesic_cost(problem: Problem, solution: Solution) -> float:
    """Return the cost of a spherical solution in great-circle distance, in radians."""
    angles = 2 * np.arcsin(np.minimum(np.sqrt(solution.assignment.squared_distances) / 2, 1))
    return compute_weighted_sum(problem.weights, angles**problem.power)


def refine_geodesic(problem: Problem, solution: Solution) -> Solution:
    """Refine a spherical solution for great-circle distance. The search itself minimizes chord lengths."""
    points, weights, power, _ = problem
    row_indices, cost = np.arange(len(points)), compute_geodesic_cost(problem, solution)
    for _ in range(MAX_GEODESIC_STEPS):
        centers = solution.centers.copy()
        update_centers_geodesic(
            points.rows, row_indices, weights, solution.assignment.labels, centers, power, 1.0
        )
        trial = evaluate_solution(problem, centers)
        trial_cost = compute_geodesic_cost(problem, trial)
        if trial_cost >= cost * (1 - GEODESIC_TOLERANCE):
            break
        solution, cost = trial, trial_cost
    return solution
