"""The k-center solvers, against brute force."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sketches import Coreset
from sketches.clustering.result import mask_beyond_radius
from sketches.coresets.constrained import select_solver
from tests.constraints.helpers import build_problem


def solve_and_verify(problem, rng):
    """Return the solution and its radius, after checking that it is feasible."""
    solution = select_solver(problem)(problem, rng)
    points, labels, weights = solution.flows
    assert len(solution.centers) == problem.k
    assert weights.sum() >= problem.weights.sum() - problem.outliers - 1e-6
    assert (np.bincount(points, weights, len(problem.weights)) <= problem.weights + 1e-9).all()
    assert np.bincount(labels, weights, problem.k).min() >= problem.min_size * (1 - 1e-5)
    return solution, problem.compute_distances(solution.centers)[labels, points].max()


def compute_bottleneck_radius(distances, outlier_count, min_size):
    slot_distances = np.repeat(distances, min_size, axis=0)
    for radius in np.sort(distances[distances >= np.sort(distances.min(axis=0))[-1 - outlier_count]]):
        if (slot_distances[linear_sum_assignment(slot_distances > radius)] <= radius).all():
            return radius


@pytest.mark.parametrize(("seed", "outliers", "min_size"), list(product(range(4), (0, 2), (0, 3))))
def test_candidates_match_brute_force(seed, outliers, min_size):
    rng = np.random.default_rng(seed)
    X, sites, fixed = rng.standard_t(3, (12, 2)), rng.normal(size=(8, 2)), rng.normal(size=(seed % 2, 2))
    problem = build_problem(
        X, 3, "k-center", outliers=outliers, min_size=min_size, candidates=sites, fixed=fixed
    )
    choices = combinations(sites, 3 - len(fixed))
    optimum = min(
        compute_bottleneck_radius(cdist([*fixed, *centers], X), outliers, min_size) for centers in choices
    )
    solution, radius = solve_and_verify(problem, rng)
    assert np.array_equal(solution.centers[: len(fixed)], fixed)
    assert len(np.unique(solution.centers, axis=0)) == 3
    assert optimum - 1e-9 <= radius <= 1.05 * optimum


@pytest.mark.parametrize(("seed", "outliers", "min_size"), list(product(range(3), (0, 2), (0, 3))))
def test_free_centers_on_line_match_brute_force(seed, outliers, min_size):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, (8, 1))
    choices = combinations(np.unique(X + X.T)[:, None] / 2, 2)
    optimum = min(compute_bottleneck_radius(cdist(centers, X), outliers, min_size) for centers in choices)
    problem = build_problem(X, 2, "k-center", outliers=outliers, min_size=min_size)
    assert solve_and_verify(problem, rng)[1] <= 1.05 * optimum


def test_offsets_reproduce_flows():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(2000, 2)), rng.uniform(1, 3, 2000)
    problem = build_problem(X, 6, "k-center", weights, min_size=550.0)
    (centers, flows, offsets, labeling_radius), radius = solve_and_verify(problem, rng)
    assert radius < 3
    labels = (mask_beyond_radius(problem.compute_distances(centers).T, labeling_radius) + offsets).argmin(
        axis=1
    )
    assert np.bincount(labels, weights).min() > 0.97 * 550
    assert np.average(labels[flows.point_indices] == flows.labels, weights=flows.weights) > 0.9


def test_heavy_point_is_split():
    problem = build_problem(np.array([[0.0], [4.0]]), 2, "k-center", np.array([20.0, 5.0]), min_size=10.0)
    assert solve_and_verify(problem, np.random.default_rng(0))[1] == pytest.approx(2, rel=0.02)


def test_ball_crosses_antimeridian():
    result = Coreset([[179, 0], [-179, 0], [179.5, 0]], metric="haversine").cluster(1, "k-center")
    assert result.cost == pytest.approx(111.2, rel=0.01)
