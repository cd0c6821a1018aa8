"""The solver for fixed centres, candidate sites and opening costs, against brute force."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest

from sketches.constraints import facility_location
from sketches.constraints.center_update import move_centers
from sketches.constraints.problem import Flows
from sketches.errors import ProblemTooLargeError
from sketches.space import Space
from tests.constraints.helpers import build_problem, compute_flow_cost

for_each_cost_function = pytest.mark.parametrize(
    ("metric", "objective"), list(product(("euclidean", "haversine"), ("k-median", "k-means")))
)


def generate_points(rng, count, metric="euclidean"):
    return Space(metric).embed(rng.uniform(-70, 70, (count, 2)))


def generate_problem(rng, point_count, k, objective="k-median", metric="euclidean", fixed_count=0, **options):
    rows, weights = generate_points(rng, point_count, metric), rng.uniform(1, 5, point_count)
    return build_problem(
        rows, k, objective, weights, metric, fixed=generate_points(rng, fixed_count, metric), **options
    )


def generate_variant(seed, point_count, metric, objective):
    """Consecutive seeds give every combination of fixed centres, opening cost and upper limit on k."""
    rng = np.random.default_rng(seed)
    problem = generate_problem(rng, point_count, 4, objective, metric, fixed_count=seed % 3)
    if seed % 2:
        cost = compute_total_cost(problem, np.vstack([problem.fixed, problem.points.rows[:1]]))
        problem = replace(problem, opening_cost=cost * rng.uniform(0.02, 0.3), k=None if seed % 4 == 1 else 4)
    return problem, rng


def compute_total_cost(problem, centers):
    opening_cost = (problem.opening_cost or 0) * (len(centers) - len(problem.fixed))
    return problem.compute_costs(centers).min(axis=0) @ problem.weights + opening_cost


def solve_and_verify(problem, rng):
    """Return the centres, after checking that the solution is feasible."""
    centers, flows, *_ = facility_location.solve_facility_location(problem, rng)
    assert np.array_equal(centers[: len(problem.fixed)], problem.fixed)
    assert len(np.unique(centers, axis=0)) == len(centers) <= (problem.k or np.inf)
    assert np.array_equal(flows.labels, problem.compute_costs(centers).argmin(axis=0))
    if problem.candidates is not None:
        assert set(map(tuple, centers[len(problem.fixed) :])) <= set(map(tuple, problem.candidates))
    return centers


def compute_solved_cost(problem, rng):
    return compute_total_cost(problem, solve_and_verify(problem, rng))


@for_each_cost_function
@pytest.mark.parametrize("seed", range(12))
def test_candidates_match_brute_force(seed, metric, objective):
    problem, rng = generate_variant(seed, 30, metric, objective)
    problem = replace(problem, candidates=generate_points(rng, 9, metric))
    max_count = (problem.k or 99) - len(problem.fixed)
    counts = range(not len(problem.fixed), min(max_count, 9) + 1) if problem.opening_cost else [max_count]
    choices = (
        problem.candidates[list(indices)] for count in counts for indices in combinations(range(9), count)
    )
    optimum = min(compute_total_cost(problem, np.vstack([problem.fixed, centers])) for centers in choices)
    assert compute_solved_cost(problem, rng) <= 1.01 * optimum


@pytest.mark.parametrize("seed", range(12))
def test_free_means_match_best_partition(seed):
    problem, rng = generate_variant(seed, 8, "euclidean", "k-means")
    # Dynamic programming over the 256 subsets of the points. Each iteration allows one more free centre.
    subset_weights = (np.arange(256)[:, None] >> np.arange(8) & 1) * problem.weights
    means = subset_weights @ problem.points.rows / np.maximum(subset_weights.sum(axis=1), 1e-9)[:, None]
    cluster_costs = (subset_weights * problem.compute_costs(means)).sum(axis=1) + (problem.opening_cost or 0)
    optima = subset_weights @ problem.compute_costs(problem.fixed).min(axis=0, initial=1e30)
    submasks = [np.flatnonzero(np.arange(256) & ~mask == 0) for mask in range(256)]
    for _ in range((problem.k or 10) - len(problem.fixed)):
        splits = [
            (cluster_costs[submasks[mask]] + optima[mask ^ submasks[mask]]).min() for mask in range(256)
        ]
        optima = np.minimum(optima, splits)
    assert compute_solved_cost(problem, rng) <= 1.05 * optima[-1]


@for_each_cost_function
@pytest.mark.parametrize("seed", range(4))
def test_free_centers_cost_no_more_than_medoids(seed, metric, objective):
    problem, rng = generate_variant(seed, 25, metric, objective)
    medoid_cost = compute_solved_cost(replace(problem, candidates=problem.points.rows), rng)
    assert compute_solved_cost(problem, rng) <= 1.02 * medoid_cost


@pytest.mark.parametrize("has_candidates", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_warm_start_keeps_good_centers_and_replaces_bad_ones(seed, has_candidates):
    problem, rng = generate_variant(seed + 1, 3000, "euclidean", "k-median")
    problem = replace(problem, candidates=problem.points.rows if has_candidates else None)
    cold = solve_and_verify(problem, rng)
    warm = solve_and_verify(replace(problem, initial_centers=cold), rng)
    assert np.linalg.norm(warm[:, None] - cold, axis=2).min(axis=0).max() < 2
    distant_start = replace(problem, initial_centers=generate_points(rng, 7) + 500)
    assert compute_solved_cost(distant_start, rng) < 1.05 * compute_total_cost(problem, cold)


def test_center_count_with_few_points_or_sites():
    rng = np.random.default_rng(0)
    problem = generate_problem(rng, 3, 9, fixed_count=2)
    assert len(solve_and_verify(problem, rng)) == 5
    assert len(solve_and_verify(replace(problem, k=2), rng)) == 2
    assert len(solve_and_verify(replace(problem, candidates=generate_points(rng, 4)), rng)) == 6
    assert len(solve_and_verify(replace(problem, fixed=problem.points.rows), rng)) == 3
    assert len(solve_and_verify(replace(problem, k=None, opening_cost=1e9), rng)) == 2
    assert len(solve_and_verify(replace(problem, k=None, opening_cost=0.0), rng)) == 5


def test_distant_candidates_give_k_centers():
    rng = np.random.default_rng(0)
    problem = generate_problem(rng, 3000, 30, candidates=generate_points(rng, 5000) + 1e4)
    assert len(solve_and_verify(problem, rng)) == 30


def test_sampled_search_has_similar_cost(monkeypatch):
    rng = np.random.default_rng(0)
    problem = generate_problem(rng, 10_000, 6, fixed_count=2)
    unsampled_cost = compute_solved_cost(problem, rng)
    monkeypatch.setattr(facility_location, "MIN_SAMPLE_SIZE", 2000)
    assert compute_solved_cost(problem, rng) < 1.03 * unsampled_cost


def test_too_many_opened_centers_are_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(ProblemTooLargeError, match="more than 1,000 centres"):
        solve_and_verify(generate_problem(rng, 2000, None, opening_cost=1e-6), rng)


@for_each_cost_function
@pytest.mark.parametrize("has_candidates", [False, True])
def test_update_lowers_cost_and_keeps_centers_distinct(metric, objective, has_candidates):
    rng = np.random.default_rng(0)
    sites = generate_points(rng, 60, metric)
    problem = generate_problem(rng, 50, 6, objective, metric, 1, candidates=sites if has_candidates else None)
    centers = np.vstack([problem.fixed, sites[:5]])
    flows = Flows(rng.integers(50, size=200), rng.integers(5, size=200), rng.random(200))
    moved = move_centers(problem, centers, flows)
    assert compute_flow_cost(problem, moved, flows) < compute_flow_cost(problem, centers, flows)
    assert np.array_equal(moved[0], centers[0])
    assert len(np.unique(moved, axis=0)) == 6
