"""The search and the refresh for large problems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sketches import Coreset
from sketches.clustering import assignment_cache, large_search, neighbors
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Problem, evaluate_solution, refine_solution, take_step
from sketches.threads import call_with_threads

from .reference import compute_squared_distances


@pytest.fixture(autouse=True)
def lower_size_limit(monkeypatch):
    """Make every problem of 24 dimensions and at least 20 centres large."""
    monkeypatch.setattr(large_search, "LARGE_PROBLEMS", ((24, 20, 2e6),))


def generate_planted_clusters():
    """Return the float32 points and the centres of 64 clusters, 24 of which have five points."""
    rng = np.random.default_rng(0)
    true_centers = rng.normal(0, 10, (64, 24))
    points = np.repeat(true_centers, [200] * 40 + [5] * 24, axis=0)
    return (points + rng.normal(size=points.shape)).astype(np.float32), true_centers


def generate_diffuse_points(count, seed=0):
    return (np.random.default_rng(seed).normal(size=(count, 24)) / np.arange(1, 25) ** 0.5).astype(np.float32)


def assert_result_is_exact(result, points):
    squared = compute_squared_distances(
        result.space.embed(points.astype(float)), result.space.embed(result.centers)
    )
    assert_array_equal(result.sizes, np.bincount(squared.argmin(axis=1)))
    assert_allclose(result.cost, (squared.min(axis=1) ** (1 if result.objective == "k-means" else 0.5)).sum())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_search_finds_every_small_cluster(objective, metric):
    points, true_centers = generate_planted_clusters()
    coreset = Coreset(points, metric=metric)
    result = coreset.cluster(64, objective)
    assert result.cost < coreset.cost(true_centers, objective)
    assert_result_is_exact(result, points)


def test_search_on_a_sample_finds_every_small_cluster(monkeypatch):
    monkeypatch.setattr(large_search, "ANNEALING_POINTS_PER_CENTER", 16)
    monkeypatch.setattr(large_search, "MIN_ANNEALING_POINTS", 0)
    points, true_centers = generate_planted_clusters()
    assert Coreset(points).cluster(64).cost < Coreset(points).cost(true_centers)


@pytest.mark.parametrize("k", [20, 200])
def test_cost_is_as_low_as_that_of_the_swap_search(monkeypatch, k):
    coreset = Coreset(generate_planted_clusters()[0][::2])
    cost = coreset.cluster(k, "k-means").cost
    monkeypatch.setattr(large_search, "LARGE_PROBLEMS", ())
    assert cost < 1.01 * coreset.cluster(k, "k-means").cost


def test_search_resolves_clusters_that_are_tiny_beside_their_distances():
    points, true_centers = generate_planted_clusters()
    shifts = np.where(np.arange(64) % 2, 1e7, 0.0)[:, None]
    points = points + np.repeat(shifts, [200] * 40 + [5] * 24, axis=0)
    coreset = Coreset(np.vstack([points, np.full(24, 1e99)]))
    assert coreset.cluster(65, "k-means").cost < Coreset(points).cost(true_centers + shifts, "k-means")


def test_result_is_independent_of_thread_count_and_stored_dtype():
    points = generate_diffuse_points(20_000)
    expected = call_with_threads(1, Coreset(points).cluster, 100)
    actual = call_with_threads(3, Coreset(points, check_input=False).cluster, 100)
    assert_array_equal(actual.centers, expected.centers)
    assert actual.cost == expected.cost


def test_search_handles_extreme_weight_ratios():
    points = generate_planted_clusters()[0]
    result = Coreset(points, np.where(np.arange(len(points)) < 3, 1e30, 1e-30)).cluster(64)
    assert np.count_nonzero(result.sizes) == 64
    assert_allclose(result.assign(points[:3])[1], 0, atol=1e-9)


@pytest.mark.parametrize("distinct_count", [300, 301, 400])
def test_repeated_points_leave_no_cluster_empty(distinct_count):
    result = Coreset(np.tile(generate_diffuse_points(distinct_count), (5, 1))).cluster(300, "k-means")
    assert np.count_nonzero(result.sizes) == 300
    assert (result.cost == 0) == (distinct_count == 300)


def test_refresh_of_unchanged_points_keeps_ids_and_centers():
    coreset = Coreset(generate_planted_clusters()[0])
    cold = coreset.cluster(64)
    warm = coreset.cluster(64, previous=cold, seed=1)
    assert warm.changes == []
    assert_array_equal(warm.centers, cold.centers)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_refresh_moves_few_centers_to_a_new_group_with_or_without_the_cache(metric):
    points = generate_diffuse_points(6000)
    cold = Coreset(points, metric=metric).cluster(100, "k-means")
    new_group = 0.01 * points[:90] + np.float32(2) * (np.arange(24) > 15)
    points = np.vstack([points[60:], new_group])
    warm = Coreset(points, metric=metric).cluster(100, "k-means", previous=cold)
    assert_result_is_exact(warm, points)
    assert warm.assign(new_group)[1].max() < 0.1
    assert len(warm.changes) == 2
    assert np.isin(warm.centers[:, 0], cold.centers[:, 0]).sum() >= 90
    assignment_cache._entries.clear()
    assert_array_equal(
        Coreset(points, metric=metric).cluster(100, "k-means", previous=cold).centers, warm.centers
    )


@pytest.mark.parametrize("previous_k", [1, 60, 100, 170])
def test_refresh_after_drift_is_as_good_as_a_cold_start(previous_k):
    previous = Coreset(generate_diffuse_points(6000)).cluster(previous_k, "k-means")
    coreset = Coreset(generate_diffuse_points(6000, 1) + np.float32(0.3))
    warm = coreset.cluster(100, "k-means", previous=previous)
    assert len(warm.centers) == 100
    assert warm.cost < 1.005 * coreset.cluster(100, "k-means").cost


@pytest.mark.parametrize("moved_count", [0, 1, 7])
def test_updated_assignment_equals_a_full_search(moved_count):
    rng = np.random.default_rng(moved_count)
    points, old_centers = (
        PointSet(rng.integers(2, size=(2000, 24)).astype(np.float32)),
        rng.integers(2, size=(80, 24)) * 1.0,
    )
    centers = old_centers.copy()
    centers[rng.choice(80, moved_count, replace=False)] = points.rows[:moved_count]
    actual = assignment_cache.update_assignment(points, centers, old_centers, points.assign(old_centers))
    assert_array_equal(actual, points.assign(centers))


def test_more_centers_than_fit_one_key_keep_their_ids():
    points = generate_diffuse_points(9000)
    k = neighbors.MAX_KEY_COUNT + 152
    cold = Coreset(points).cluster(k, "k-means")
    assert cold.cost < 0.8 * Coreset(points).cost(points[:k], "k-means")
    points = np.vstack([points, np.full((1, 24), 30, np.float32)])
    warm = Coreset(points).cluster(k, "k-means", previous=cold)
    assert warm.assign(points[-1:])[1] < 1e-6
    assert np.mean(warm.predict(points) == cold.predict(points)) > 0.9


def test_two_nearest_step_approximates_full_step():
    problem = Problem(PointSet(np.random.default_rng(0).normal(size=(2000, 5))), np.ones(2000), 2)
    solution = refine_solution(problem, evaluate_solution(problem, problem.points.rows[:10]), 0, 8)
    restricted = take_step(problem, solution, two_nearest_only=True)
    assert (restricted.assignment.labels != solution.assignment.labels).any()
    assert_allclose(restricted.cost, take_step(problem, solution).cost, rtol=1e-4)


def test_gradual_drift_does_not_accumulate_over_refreshes():
    points = generate_diffuse_points(5000) + np.linspace(0, 0.5, 5000, dtype=np.float32)[:, None]
    result = Coreset(points[:4000]).cluster(100, "k-means")
    for start in range(40, 1001, 40):
        result = Coreset(points[start : start + 4000]).cluster(
            100, "k-means", previous=result, reuse_ids=True
        )
    assert_array_equal(result.ids, np.arange(100))
    assert result.cost < 1.005 * Coreset(points[1000:]).cluster(100, "k-means").cost
