"""Intervals and warnings on inputs where a naive estimate would be confidently wrong."""

import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.coverage_data import generate_points
from sketches import Coreset, Sketch


def measure_cost_and_sizes(X, centers):
    distances = cdist(X, centers)
    return distances.min(axis=1).sum(), np.bincount(distances.argmin(axis=1), minlength=len(centers))


def compute_size_coverage(result, sizes):
    lower_bounds, upper_bounds = result.size_intervals.T
    return np.mean((lower_bounds <= sizes) & (sizes <= upper_bounds))


def generate_binary_rows(rng):
    return rng.random((400_000, 24)) < np.linspace(0.03, 0.4, 24)


def generate_small_integers(rng):
    return rng.poisson(np.linspace(0.3, 3, 7), (300_000, 7))


def generate_one_hot_rows(rng):
    return np.hstack([np.eye(size)[rng.binomial(size - 1, 0.3, 200_000)] for size in range(4, 11)])


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("generate", [generate_binary_rows, generate_small_integers, generate_one_hot_rows])
def test_lattice_cost_is_unbiased_and_intervals_cover(generate, with_ids):
    X = generate(np.random.default_rng(0)).astype(np.float32)
    sketch = Sketch(X.shape[1], dtype="float32")
    sketch.insert(X, np.arange(len(X)) if with_ids else None)
    result = sketch.cluster(20, "k-means")
    labels, distances = result.assign(X)
    true_cost = (distances**2).sum()
    assert result.cost == pytest.approx(true_cost, rel=0.03)
    assert result.cost_interval[0] <= true_cost <= result.cost_interval[1]
    assert compute_size_coverage(result, np.bincount(labels)) >= 0.9


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_repeated_lattice_points_are_recovered_with_their_counts(dtype):
    X = generate_binary_rows(np.random.default_rng(1))
    bit_values = 2.0 ** np.arange(24)
    codes, counts = np.unique(X @ bit_values, return_counts=True)
    sketch = Sketch(24, dtype=dtype)
    sketch.insert(X.astype(dtype))
    coreset = sketch.coreset()
    sampled_codes = coreset.points @ bit_values
    assert np.isin(sampled_codes, codes).all()
    assert np.isin(codes[counts >= 50], sampled_codes).mean() > 0.9
    true_counts = counts[np.searchsorted(codes, sampled_codes)]
    assert np.abs(coreset.copies - true_counts).sum() < 0.1 * true_counts.sum()


@pytest.mark.parametrize("group_size", [20, 226, 3_000])
def test_cost_interval_of_a_small_group_contains_its_cost(group_size):
    X = np.random.default_rng(2).normal(size=(200_000, 8))
    groups = (np.arange(len(X)) < group_size).astype(int)
    sketch = Sketch(8, grouped=True)
    sketch.insert(X, np.arange(len(X)), groups=groups)
    group_coreset = sketch.coreset().select(group=1)
    for k in (1, 5, 20):
        result = group_coreset.cluster(k)
        true_cost, sizes = measure_cost_and_sizes(X[:group_size], result.centers)
        assert result.cost_interval[0] <= true_cost <= result.cost_interval[1]
        assert compute_size_coverage(result, sizes) >= 0.8
    assert math.isfinite(group_coreset.cluster(1).cost_interval[1]) == (len(group_coreset) >= 30)


@pytest.mark.parametrize("dim", [2, 64])
def test_k_center_interval_contains_an_unsampled_far_point(dim):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(100_000, dim)).astype(np.float32)
    X[0] *= 4
    sketch = Sketch(dim, dtype="float32")
    sketch.insert(X, np.arange(len(X)))
    result = sketch.cluster(10, "k-center")
    assert result.cost_interval[0] <= result.assign(X)[1].max() <= result.cost_interval[1] < math.inf


def test_k_center_interval_is_unbounded_for_a_sample_of_unknown_coverage():
    points = np.random.default_rng(4).normal(size=(100, 2))
    result = Coreset(points, np.full(100, 10), copies=np.ones(100)).cluster(3, "k-center")
    assert result.cost_interval == (result.cost, math.inf)


def test_size_interval_of_a_cluster_without_samples_is_not_zero():
    points = np.random.default_rng(5).normal(size=(100, 2))
    result = Coreset(points, np.full(100, 11), copies=np.ones(100)).evaluate([[0, 0], [9, 9]])
    assert result.size_intervals[1].tolist() == [0, 30]


def build_indexed_sketch(row_count):
    """Return points whose first coordinates are sorted and distinct, and their sketch with row indices as ids."""
    X = np.random.default_rng(6).normal(size=(row_count, 2))
    X = X[np.argsort(X[:, 0])]
    sketch = Sketch(2)
    sketch.insert(X, np.arange(row_count))
    return X, sketch


def test_deleting_representatives_does_not_bias_the_cost():
    X, sketch = build_indexed_sketch(500_000)
    is_live, result = np.ones(len(X), bool), sketch.cluster(20)
    assert (
        np.linalg.norm(result.representatives - result.centers, axis=1).mean()
        < result.mean_distances.mean() / 3
    )
    initial_centers = result.centers
    for _ in range(120):
        rows = np.searchsorted(X[:, 0], result.representatives[:, 0])
        assert is_live[rows].all()
        is_live[rows] = False
        sketch.delete(X[rows], rows)
        result = sketch.coreset().evaluate(initial_centers)
    result = sketch.cluster(20)
    true_cost, _ = measure_cost_and_sizes(X[is_live], result.centers)
    assert result.cost == pytest.approx(true_cost, rel=0.02)
    assert result.cost_interval[0] <= true_cost <= result.cost_interval[1]
    assert "another seed" in result.warnings[0]


@pytest.mark.parametrize("deleted_share", [0.4, 1.0])
def test_deleting_the_cheapest_sampled_points_widens_the_interval(deleted_share):
    X, sketch = build_indexed_sketch(200_000)
    coreset = sketch.coreset()
    centers = coreset.cluster(20).centers
    order = np.argsort(cdist(coreset.points, centers).min(axis=1))
    rows = np.searchsorted(X[:, 0], coreset.points[order[: int(deleted_share * len(order))], 0])
    sketch.delete(X[rows], rows)
    result = sketch.coreset().evaluate(centers)
    true_cost, _ = measure_cost_and_sizes(np.delete(X, rows, axis=0), centers)
    assert result.cost_interval[0] <= true_cost <= result.cost_interval[1]
    assert "another seed" in result.warnings[0]


@pytest.mark.parametrize("options", [{}, {"max_size": 2_000}])
def test_result_after_unmatched_deletions_is_inexact_and_warns(options):
    X = np.random.default_rng(7).normal(size=(5_000, 2))
    sketch = Sketch(2)
    sketch.insert(X[:3_000])
    sketch.delete(X[3_000:])
    result = sketch.cluster(3, **options)
    assert not result.exact
    assert "deletions that match no insertion: 2,000" in result.warnings[0]


def test_cost_interval_of_a_group_allows_for_its_unsampled_outliers():
    X = generate_points("far-groups", "euclidean")
    groups = (np.random.default_rng(1).random(len(X)) > 0.97).astype(int)
    for seed in range(12):
        sketch = Sketch(5, dtype="float32", grouped=True, seed=seed)
        sketch.insert(X, np.arange(len(X)), groups=groups)
        result = sketch.coreset().select(group=1).cluster(3)
        true_cost, _ = measure_cost_and_sizes(X[groups == 1], result.centers)
        assert true_cost <= result.cost_interval[1] < math.inf
