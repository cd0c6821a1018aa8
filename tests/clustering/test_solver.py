"""The quality and determinism of the unconstrained solver."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

from sketches.coresets.coreset import Coreset

from .reference import OBJECTIVE_POWERS, compute_cost, compute_squared_distances, generate_groups

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
for_each_objective = pytest.mark.parametrize("objective", OBJECTIVE_POWERS)


def compute_optimal_cost(points, weights, k, objective):
    """Return the minimum cost over all partitions."""
    part_costs = {(): 0.0}
    for size in range(1, len(points) + 1):
        for part in itertools.combinations(range(len(points)), size):
            rows, part_weights = points[list(part)], weights[list(part)]

            def compute_part_cost(center, rows=rows, part_weights=part_weights):
                return compute_cost(rows, part_weights, center[None], objective)

            mean = np.average(rows, axis=0, weights=part_weights)
            part_costs[part] = min(
                minimize(compute_part_cost, mean).fun if size > 2 else compute_part_cost(mean),
                *map(compute_part_cost, rows),
            )
    return min(
        sum(part_costs[tuple(i for i, label in enumerate(labels) if label == j)] for j in range(k))
        for labels in itertools.product(range(k), repeat=len(points))
    )


@for_each_objective
@pytest.mark.parametrize("seed", range(6))
def test_tiny_inputs_reach_optimum(objective, seed):
    rng = np.random.default_rng(seed)
    points, weights, k = rng.normal(size=(7, 1 + seed % 2)), rng.uniform(0.5, 3, 7), 1 + seed % 3
    actual_cost = Coreset(points, weights).cluster(k, objective).cost
    assert actual_cost == pytest.approx(compute_optimal_cost(points, weights, k, objective), rel=1e-5)


@for_each_objective
@pytest.mark.parametrize(("k", "dim"), [(12, 16), (100, 40)])
def test_groups_of_very_different_sizes_are_all_found(objective, k, dim):
    points, true_centers = generate_groups(np.geomspace(300, 5, k).astype(int), dim)
    coreset = Coreset(points)
    assert coreset.cluster(k, objective).cost <= coreset.cost(true_centers, objective)


@for_each_objective
def test_result_fields_match_centers(objective):
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(500, 3)), rng.uniform(1, 9, 500)
    coreset = Coreset(points, weights)
    result = coreset.cluster(7, objective)
    squared = compute_squared_distances(points, result.centers)
    labels = squared.argmin(axis=1)
    assert_array_equal(result.predict(points), labels)
    assert_array_equal(result.ids, range(7))
    assert_allclose(result.sizes, np.bincount(labels, weights))
    assert_allclose(
        result.mean_distances * result.sizes, np.bincount(labels, weights * squared.min(1) ** 0.5)
    )
    assert result.cost == pytest.approx(compute_cost(points, weights, result.centers, objective))
    assert result.cost == pytest.approx(coreset.cost(result.centers, objective))
    assert (result.objective, result.exact, result.cost_interval) == (objective, True, (result.cost,) * 2)


@for_each_objective
def test_weights_equal_repeats_in_any_order(objective):
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(300, 4)), rng.integers(0, 5, 300)
    repeated = Coreset(rng.permutation(np.repeat(points, weights, axis=0))).cluster(9, objective)
    assert_array_equal(Coreset(points, weights).cluster(9, objective).centers, repeated.centers)


def test_seed_determines_result():
    coreset = Coreset(np.random.default_rng(0).normal(size=(500, 8)))
    first, again, other = (coreset.cluster(10, seed=seed).centers for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_blas_threads_do_not_change_the_result():
    script = (
        "import numpy as np; from sketches.coresets.coreset import Coreset;"
        "X = np.random.default_rng(0).normal(size=(11000, 32));"
        "r = Coreset(X, np.full(11000, 3), copies=np.ones(11000)).cluster(64);"
        "print(r.centers.tobytes().hex(), r.cost_interval)"
    )
    one, four = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OPENBLAS_NUM_THREADS": n})
        for n in "14"
    )
    assert one == four


@for_each_objective
@pytest.mark.parametrize(("k", "dim"), [(8, 3), (70, 30)])
def test_large_offsets_do_not_change_cost(objective, k, dim):
    points, _ = generate_groups([30] * k, dim)
    expected_cost = Coreset(points).cluster(k, objective).cost
    for shifted_points in (points + 1e8, np.c_[points, np.full(len(points), 1.7e9)]):
        assert Coreset(shifted_points).cluster(k, objective).cost == pytest.approx(expected_cost, rel=1e-5)


@for_each_objective
def test_extreme_outliers_do_not_degrade_other_clusters(objective):
    points, true_centers = generate_groups([100] * 5, 4)
    outliers = np.diag([1e6, 1e12, 1e40, 1e99])
    coreset = Coreset(np.vstack([points, outliers]))
    assert coreset.cluster(9, objective).cost <= coreset.cost(np.vstack([true_centers, outliers]), objective)


@for_each_objective
def test_warm_start_reassigns_few_points_after_small_change(objective):
    points = np.random.default_rng(0).uniform(size=(4000, 2))
    before = Coreset(points[:-20]).cluster(12, objective)
    after = Coreset(points[20:]).cluster(12, objective, seed=1, previous=before)
    assert np.mean(before.predict(points) != after.predict(points)) < 0.02


@for_each_objective
@pytest.mark.parametrize("previous_k", [0, 1, 6, 15, 60])
def test_warm_start_recovers_from_any_previous_k(objective, previous_k):
    points, true_centers = generate_groups([60] * 15, 5)
    coreset, previous_centers = Coreset(points), generate_groups([4] * 15, 5, seed=1)[0][:previous_k]
    result = coreset.cluster(15, objective, previous=previous_centers)
    assert len(result.centers) == 15
    assert result.cost <= coreset.cost(true_centers, objective)


@for_each_objective
@pytest.mark.parametrize("seed", range(10))
def test_warm_start_detects_small_new_group(objective, seed):
    points, _ = generate_groups([300] * 8, 4, seed)
    before = Coreset(points).cluster(12, objective)
    new_points = np.random.default_rng(seed).normal(300, 1, (3, 4))
    after = Coreset(np.vstack([points, new_points])).cluster(12, objective, seed=seed, previous=before)
    assert after.sizes[np.searchsorted(after.ids, after.predict(new_points))].tolist() == [3, 3, 3]


@for_each_objective
@pytest.mark.parametrize(
    ("metric", "dim"), [("euclidean", 1), ("euclidean", 5), ("cosine", 30), ("haversine", 2)]
)
def test_small_search_is_close_to_full_search(objective, metric, dim):
    ratios = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        points = rng.normal(0, 10, (12, dim))[rng.integers(12, size=300)] + rng.normal(0, 3, (300, dim))
        coreset = Coreset(points, rng.pareto(2, 300) + 1, metric=metric)
        ratios.append(coreset.cluster(8, objective).cost / coreset.cluster(8, objective, effort=2).cost)
    assert np.mean(ratios) < 1.01


def test_higher_effort_lowers_cost():
    coreset = Coreset(np.random.default_rng(0).uniform(size=(600, 2)))
    default_cost, high_effort_cost = (
        sum(coreset.cluster(40, seed=s, effort=e).cost for s in range(3)) for e in (1, 5)
    )
    assert high_effort_cost < default_cost


@for_each_objective
def test_cost_interval_covers_true_cost(objective):
    rng = np.random.default_rng(0)
    points, covered_count = rng.normal(size=(20000, 6)), 0
    for seed in range(20):
        sample = rng.choice(points, 1000, replace=False)
        result = Coreset(sample, np.full(1000, 20), copies=np.ones(1000)).cluster(15, objective, seed=seed)
        low, high = result.cost_interval
        assert not result.exact
        assert 0.9 * result.cost < low < result.cost < high < 1.35 * result.cost
        covered_count += low <= Coreset(points).cost(result.centers, objective) <= high
    assert covered_count >= 18


@pytest.mark.parametrize("final_size", [30, 60, 300])
def test_warm_starts_on_a_growing_small_set_stay_near_the_cold_cost(final_size):
    for seed in range(10):
        X, result = np.random.default_rng(seed).standard_t(3, (final_size, 2)), None
        for size in np.linspace(0, final_size, 6).astype(int)[1:]:
            result = Coreset(X[:size]).cluster(8, previous=result)
        assert result.cost <= 1.01 * Coreset(X).cluster(8).cost
