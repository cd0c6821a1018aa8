"""The solver for size bounds and fairness, against brute force and the complete linear program."""

import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

from sketches.constraints.balanced import solve_balanced
from sketches.errors import InfeasibleConstraintsError
from tests.constraints.helpers import build_problem, compute_flow_cost


def solve_problem(problem):
    solution = solve_balanced(problem, np.random.default_rng(0))
    return solution, compute_flow_cost(problem, solution.centers, solution.flows)


def predict_labels(problem, solution):
    return (problem.compute_costs(solution.centers).T + solution.offsets[problem.group_indices]).argmin(
        axis=1
    )


def count_labels(problem):
    return np.bincount(predict_labels(problem, solve_problem(problem)[0]), minlength=problem.k)


def compute_optimal_assignment_cost(problem, centers):
    """Solve the linear program with one variable for every pair of a centre and a point."""
    k, weights = len(centers), problem.weights
    identity, supplies = np.eye(k), np.tile(np.eye(len(weights)), k)
    sizes = np.kron(identity, np.ones(len(weights)))
    rows = [sizes, -sizes, supplies, -np.ones((1, k * len(weights)))]
    bounds = [
        [min(problem.max_size, 1e9)] * k,
        [-problem.min_size] * k,
        weights,
        [problem.outliers - weights.sum()],
    ]
    for group in [] if problem.groups is None else np.unique(problem.groups):
        surplus = (problem.groups == group) - np.average(problem.groups == group, weights=weights)
        rows += [np.kron(identity, surplus - problem.fair), np.kron(identity, -surplus - problem.fair)]
        bounds += [np.zeros(2 * k)]
    return linprog(problem.compute_costs(centers).ravel(), np.vstack(rows), np.concatenate(bounds)).fun


@pytest.mark.parametrize("seed", range(6))
def test_size_bounds_match_best_partition(seed):
    X = np.random.default_rng(seed).lognormal(size=(9, 2))
    masks = np.array(list(itertools.product(range(3), repeat=9)))[:, None] == np.arange(3)[:, None]
    masks = masks[np.isin(masks.sum(axis=2), (2, 3, 4)).all(axis=1)]
    optimum = (X**2).sum() - (((masks @ X) ** 2).sum(axis=2) / masks.sum(axis=2)).sum(axis=1).max()
    problem = build_problem(X, 3, "k-means", min_size=1.5, max_size=4.5)
    solution, cost = solve_problem(problem)
    assert optimum * 0.9999 <= cost <= optimum * 1.05
    assert set(np.bincount(predict_labels(problem, solution))) <= {2, 3, 4}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"max_size": 5, "min_size": 3}, {"outliers": 2}])
def test_fairness_matches_best_choice_of_sites(seed, options):
    rng = np.random.default_rng(seed)
    X, sites = rng.normal(size=(12, 2)), rng.normal(size=(6, 2))
    problem = build_problem(X, 3, "k-median", fair=0.1, groups=np.arange(12) % 3, candidates=sites, **options)
    choices = itertools.combinations(sites, 3)
    optimum = min(compute_optimal_assignment_cost(problem, np.array(centers)) for centers in choices)
    assert optimum * 0.9999 <= solve_problem(problem)[1] <= optimum * 1.05


@pytest.mark.parametrize("group_count", [2, 5])
def test_assignment_is_optimal_and_offsets_reproduce_it(group_count):
    rng = np.random.default_rng(group_count)
    X, groups, weights = (
        rng.normal(size=(500, 3)),
        rng.integers(group_count, size=500),
        rng.uniform(1, 9, 500),
    )
    X[:, 0] += groups
    problem = build_problem(
        X, 6, "k-median", weights, fair=0.03, groups=groups, max_size=450, outliers=20, fixed=X[:1]
    )
    solution, cost = solve_problem(problem)
    assert cost == pytest.approx(compute_optimal_assignment_cost(problem, solution.centers))
    assert (solution.centers[0] == X[0]).all()
    points, labels, flow_weights = solution.flows
    loads = np.bincount(labels * group_count + groups[points], flow_weights).reshape(6, group_count)
    shares = loads / loads.sum(axis=1, keepdims=True)
    assert np.abs(shares - np.bincount(groups, weights) / weights.sum()).max() <= 0.03 + 1e-6
    is_unsplit = flow_weights > 0.999 * weights[points]
    assert (predict_labels(problem, solution)[points] == labels)[is_unsplit].all()


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_offsets_give_equal_sizes_on_distant_groups(scale):
    X = np.random.default_rng(0).normal(size=(4000, 2))
    X[:, 0] += np.repeat([0, 1000, 3000], [2500, 1000, 500])
    assert (
        count_labels(build_problem(X * scale, 4, "k-means", min_size=1000, max_size=1000)).tolist()
        == [1000] * 4
    )


def test_size_bounds_hold_with_extreme_outliers():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    X[:3] *= 3000
    sizes = count_labels(build_problem(X, 8, "k-means", min_size=100, max_size=150))
    assert 100 <= sizes.min() <= sizes.max() <= 150


def test_centers_relocate_to_dense_region():
    X = np.random.default_rng(0).normal(size=(400, 2))
    X[:300] *= 0.01
    X[300:, 0] += 50
    solution, _ = solve_problem(build_problem(X, 4, "k-means", max_size=100))
    assert (solution.centers[:, 0] < 1).sum() == 3


def test_inactive_bounds_give_zero_offsets():
    X = np.random.default_rng(0).normal(size=(200, 2))
    assert not solve_problem(build_problem(X, 3, "k-means", min_size=2, max_size=190))[0].offsets.any()


def test_heavy_point_gets_several_centers():
    solution, cost = solve_problem(
        build_problem(np.eye(2), 4, "k-means", np.array([30.0, 10.0]), max_size=10)
    )
    assert cost == pytest.approx(0, abs=1e-9)
    assert np.bincount(solution.flows.labels, solution.flows.weights) == pytest.approx([10] * 4)


def test_infeasible_bounds_are_rejected():
    with pytest.raises(InfeasibleConstraintsError, match="max_size=2 cannot hold a total weight of 5"):
        solve_problem(build_problem(np.eye(5), 2, "k-means", max_size=2))
