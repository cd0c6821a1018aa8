"""The solver for outliers, against brute force."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sketches.constraints.outliers import solve_with_outliers
from tests.constraints.helpers import build_problem, compute_flow_cost


def solve_and_verify(problem, rng):
    """Return the solution and its cost, after checking the excluded weight."""
    solution = solve_with_outliers(problem, rng)
    assert solution.flows.weights.sum() == pytest.approx(problem.weights.sum() - problem.outliers)
    return solution, compute_flow_cost(problem, solution.centers, solution.flows)


@pytest.mark.parametrize("seed", range(8))
def test_candidates_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    X, sites, weights = rng.standard_t(2, (14, 2)), rng.normal(0, 2, (9, 2)), rng.integers(1, 4, 14)
    fixed = rng.normal(size=(seed % 2, 2))
    problem = build_problem(X, 3, "k-median", weights * 1.0, outliers=4.0, candidates=sites, fixed=fixed)
    optimum = min(
        np.sort(np.repeat(cdist(X, [*fixed, *centers]).min(axis=1), weights))[:-4].sum()
        for centers in combinations(sites, 3 - len(fixed))
    )
    solution, cost = solve_and_verify(problem, rng)
    assert np.array_equal(solution.centers[: len(fixed)], fixed)
    assert optimum - 1e-9 <= cost <= 1.05 * optimum


@pytest.mark.parametrize("seed", range(8))
def test_free_means_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(2, (8, 2))
    # Label 2 marks the two outliers.
    labelings = (
        np.array(row) for row in product(range(3), repeat=8) if row.count(2) == 2 and len(set(row)) == 3
    )
    optimum = min(
        sum(X[labels == j].var(axis=0).sum() * (labels == j).sum() for j in (0, 1)) for labels in labelings
    )
    assert solve_and_verify(build_problem(X, 2, "k-means", outliers=2.0), rng)[1] <= 1.05 * optimum


@pytest.mark.parametrize("objective", ["k-median", "k-means"])
@pytest.mark.parametrize("offset", [100, 1e6])
def test_outliers_are_excluded_and_small_group_is_kept(objective, offset):
    rng = np.random.default_rng(0)
    groups = [rng.normal(mean, 1, (size, 3)) for mean, size in ((0, 1500), (20, 1500), (offset, 15))]
    X = np.vstack([*groups, rng.normal(0, 3000, (30, 3))])
    solution, _ = solve_and_verify(build_problem(X, 3, objective, outliers=30.0), rng)
    assert np.array_equal(solution.flows.point_indices, np.arange(3015))
    assert cdist([group.mean(axis=0) for group in groups], solution.centers).min(axis=1).max() < 1
