"""The compiled kernels of the solver, against plain references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sketches.clustering.distances import build_tiles, fill_squared_distances
from sketches.clustering.nearest import PointSet, find_distinct_rows
from sketches.clustering.refinement import Problem, evaluate_solution, refine_solution, take_step
from sketches.clustering.seeding import compute_gains, compute_removal_losses
from sketches.clustering.swaps import Swaps, propose_swaps, try_swaps

from .reference import compute_squared_distances, generate_groups


def assert_assignment_matches_reference(points, centers):
    actual, expected = PointSet(points).assign(centers), compute_squared_distances(points, centers)
    order = np.argsort(expected, axis=1, kind="stable")
    assert_array_equal(actual.labels, order[:, 0])
    assert_array_equal(actual.second_labels, order[:, 1])
    assert_allclose(
        np.c_[actual.squared_distances, actual.second_squared_distances], np.sort(expected)[:, :2], rtol=1e-12
    )


@pytest.mark.parametrize("n", [1, 64, 131])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 5, 33])
@pytest.mark.parametrize("k", [2, 70])
def test_distances_match_reference(n, dim, k):
    rng = np.random.default_rng(0)
    points, centers = rng.normal(size=(n, dim)), rng.normal(size=(k, dim))
    assert_assignment_matches_reference(points, centers)
    out = np.empty((k, n))
    fill_squared_distances(build_tiles(points), centers, out)
    assert_allclose(out.T, compute_squared_distances(points, centers), rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-60, 1e-22, 1, 1e17, 1e19, 1e90])
@pytest.mark.parametrize("spread", [1, 1e3, 1e9])
def test_screening_is_exact_where_float32_is_not(scale, spread):
    points = generate_groups([100] * 6, 32, spread=spread)[0] * scale
    assert_assignment_matches_reference(points, points[::7] + 0.1 * scale)


@pytest.mark.parametrize("dim", [3, 30])
def test_ties_go_to_lower_center_index(dim):
    lattice = np.random.default_rng(0).integers(0, 2, (500, dim)).astype(float)
    assert_assignment_matches_reference(lattice, lattice[:80])


def test_distinct_rows_are_independent_of_order():
    rows = np.random.default_rng(0).integers(-1, 2, (500, 3)) * np.repeat([[1.0], [-1.0]], 250, axis=0)
    actual, inverse_indices = find_distinct_rows(rows)
    assert len(actual) == 27
    assert_array_equal(actual[inverse_indices], rows)
    assert_array_equal(find_distinct_rows(rows[::-1].copy())[0], actual)


def generate_problem(power, seed=0):
    rng = np.random.default_rng(seed)
    problem = Problem(PointSet(rng.normal(size=(300, 3))), rng.pareto(1, 300) + 1, power)
    return problem, evaluate_solution(problem, problem.points.rows[:12].copy())


def test_kmeans_step_gives_weighted_means():
    problem, solution = generate_problem(2)
    members = solution.assignment.labels == np.arange(12)[:, None]
    means = [np.average(problem.points.rows[m], axis=0, weights=problem.weights[m]) for m in members]
    assert_allclose(take_step(problem, solution).centers, means)


def test_median_leaves_light_point_and_reaches_heavy_point():
    points, weights = np.random.default_rng(0).normal(size=(200, 64)), np.ones(200)
    problem = Problem(PointSet(points), weights, 1)
    assert np.linalg.norm(refine_solution(problem, evaluate_solution(problem, points[:1]), 0, 5).centers) < 1
    weights[7] = 200
    assert_array_equal(
        refine_solution(problem, evaluate_solution(problem, points[:1]), 0, 20).centers[0], points[7]
    )


@pytest.mark.parametrize("power", [1, 2])
def test_losses_and_gains_match_full_evaluations(power):
    problem, solution = generate_problem(power)
    costs_after_removal = [
        evaluate_solution(problem, np.delete(solution.centers, j, axis=0)).cost for j in range(12)
    ]
    assert_allclose(solution.cost + compute_removal_losses(problem, solution), costs_after_removal)
    sites = problem.points.rows[20:25]
    costs_after_addition = [
        evaluate_solution(problem, np.vstack([solution.centers, site])).cost for site in sites
    ]
    candidate_costs = compute_squared_distances(sites, problem.points.rows) ** (power / 2)
    assert_allclose(
        solution.cost - compute_gains(candidate_costs, solution.costs, problem.weights), costs_after_addition
    )


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_swaps_are_accepted_only_above_min_gain(power, seed):
    problem, solution = generate_problem(power, seed)
    swaps = propose_swaps(problem, solution, 100, np.random.default_rng(seed))
    min_gain = solution.cost / 100
    assert (
        evaluate_solution(problem, try_swaps(problem, solution, swaps, min_gain)).cost
        < solution.cost - min_gain
    )
    assert try_swaps(problem, solution, swaps, solution.cost) is None


def test_swap_is_evaluated_after_refinement():
    # Two centres share one group, and two groups share one centre. In 200 dimensions, a centre on a
    # point attracts few others, so the gain shows only once the centres may move.
    rng = np.random.default_rng(0)
    means = np.zeros((3, 200))
    means[1:, 0] = 100, 110
    points = np.repeat(means, 200, axis=0) + rng.normal(size=(600, 200))
    problem = Problem(PointSet(points), np.ones(600), 2)
    local_optimum = refine_solution(problem, evaluate_solution(problem, points[[0, 1, 200]]), 0, 20)
    site = local_optimum.centers[2] + 0.2 * (points[400] - local_optimum.centers[2])
    assert (
        evaluate_solution(problem, np.vstack([site, local_optimum.centers[1:]])).cost
        > 0.9 * local_optimum.cost
    )
    centers = try_swaps(problem, local_optimum, Swaps(np.array([0]), site[None], np.array([2])), 0.0)
    assert_allclose(np.sort(centers[:, 0]), [0, 100, 110], atol=0.5)
