"""Searches that use 16-bit codes or a k-d tree give the same answers as computing every distance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from sketches import Coreset, Sketch
from sketches.clustering import prediction
from sketches.clustering.nearest import MIN_KD_TREE_K, PointSet
from sketches.clustering.quantization import MAX_KEY_COUNT
from sketches.errors import InvalidInputError
from sketches.space import Space
from sketches.threads import call_with_threads, get_thread_count

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(2, size=shape) * 1.0,
    "far groups": lambda rng, shape: rng.normal(size=shape) + 1e9 * rng.integers(3, size=(shape[0], 1)),
    "all scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-90, 90, (shape[0], 1)),
    "one axis": lambda rng, shape: rng.normal(size=shape) * np.where(np.arange(shape[1]), 1.5e-5, 1),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("k", "dim"), [(3, 1), (30, 9), (100, 2), (21, 301), (MAX_KEY_COUNT + 5, 17)])
def test_screening_finds_the_two_nearest_centers(name, k, dim):
    centers, points = np.split(DISTRIBUTIONS[name](np.random.default_rng(0), (k + 203, dim)), [k])
    squared, actual = (
        cdist(points, centers, "sqeuclidean"),
        PointSet(points).assign_subset(centers, np.arange(203)),
    )
    labels = prediction.find_nearest_labels(points, centers, Space())
    assert_allclose(
        np.c_[actual.squared_distances, actual.second_squared_distances], np.sort(squared)[:, :2], 1e-13
    )
    assert_array_equal(labels, actual.labels)
    if name != "all scales":  # where rounding decides between centres that are all near zero
        assert_array_equal(np.c_[labels, actual.second_labels], np.argsort(squared, kind="stable")[:, :2])


def test_kd_tree_finds_the_two_nearest_centers():
    centers, points = np.random.default_rng(0).normal(size=(2, MIN_KD_TREE_K, 2))
    actual = PointSet(points).assign(centers).select_rows(slice(200))
    assert_array_equal(
        np.c_[actual.labels, actual.second_labels], cdist(points[:200], centers).argsort()[:, :2]
    )


@pytest.mark.parametrize("dim", [3, 300])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_prediction_matches_assignment_on_any_thread_count(monkeypatch, dim, dtype):
    monkeypatch.setattr(prediction, "BLOCK_SIZE", 5000)
    X = np.asfortranarray(np.random.default_rng(0).normal(0, 100, (1000, dim)).astype(dtype))
    result = Coreset(X).evaluate(X[:7])
    for threads in (1, 3):
        labels = call_with_threads(threads, result.predict, X)
        assert_array_equal(labels, cdist(X, X[:7]).argmin(axis=1))
        assert_array_equal(labels, call_with_threads(threads, result.assign, X)[0])


@pytest.mark.parametrize("dim", [3, 300])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e101])
def test_prediction_names_an_invalid_value(monkeypatch, dim, value):
    monkeypatch.setattr(prediction, "BLOCK_SIZE", 5000)
    X = np.random.default_rng(0).normal(size=(1000, dim))
    X[777, 2] = value
    with pytest.raises(InvalidInputError, match="in row 777, column 2"):
        prediction.find_nearest_labels(X, X[:7], Space())


@pytest.mark.parametrize("count", [5, 700])
def test_isolated_points_are_exact_among_many_wide_points(count):
    X = np.random.default_rng(0).normal(size=(2 * MAX_KEY_COUNT, 24))
    distances = PointSet(X).assign(X).second_squared_distances ** 0.5
    isolated = Coreset(X).isolated(count)
    assert_array_equal(np.sort(isolated.points[:, 0]), np.sort(X[np.argsort(-distances)[:count], 0]))
    assert_allclose(isolated.distances, -np.sort(-distances)[:count])


def test_result_labels_with_the_thread_limit_of_its_sketch(monkeypatch):
    X, thread_counts = np.random.default_rng(0).normal(size=(100, 2)), []
    sketch = Sketch(2, threads=5)
    sketch.insert(X)
    result = sketch.cluster(2)
    map_tasks = prediction.map_tasks

    def record_thread_count(*arguments):
        thread_counts.append(get_thread_count())
        return map_tasks(*arguments)

    monkeypatch.setattr(prediction, "map_tasks", record_thread_count)
    result.assign(X)
    result.predict(X)
    assert thread_counts == [5, 5]
