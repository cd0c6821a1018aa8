"""Degenerate, extreme and invalid input to the solvers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError

from .reference import OBJECTIVE_POWERS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
POINTS = np.random.default_rng(0).normal(size=(50, 2))


def test_empty_coreset_gives_no_centers():
    coreset = Coreset(np.empty((0, 3)))
    result = coreset.cluster(5, previous=np.ones((2, 3)))
    assert (len(coreset), result.centers.shape, result.cost, result.cost_interval) == (0, (0, 3), 0, (0, 0))
    assert coreset.cost(result.centers) == 0
    assert len(result.predict([])) == 0
    with pytest.raises(InvalidInputError, match="no centres"):
        result.predict(np.ones((1, 3)))


@pytest.mark.parametrize("objective", OBJECTIVE_POWERS)
@pytest.mark.parametrize("k", [2, 3, 4096])
def test_at_most_k_distinct_points_become_centers(objective, k):
    coreset = Coreset([[0.0], [-0.0], [0.1], [0.1], [9]], [2, 2, 3, 3, 0], copies=[1, 1, 1, 1, 0])
    result = coreset.cluster(k, objective)
    assert dict(zip(result.centers[:, 0], result.sizes, strict=True)) == {0: 4, 0.1: 6}
    assert result.cost == 0
    assert not result.mean_distances.any()


@pytest.mark.parametrize("objective", OBJECTIVE_POWERS)
@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1, 1e99])
@pytest.mark.parametrize("weight", [1e-300, 1e50])
@pytest.mark.parametrize("k", [1, 5, 49])
def test_extreme_scales_never_give_nan(objective, scale, weight, k):
    result = Coreset(POINTS * scale, np.full(50, weight), copies=np.zeros(50)).cluster(k, objective)
    assert len(result.centers) == k
    for values in (result.centers, result.sizes, result.mean_distances, result.cost):
        assert np.isfinite(values).all()
    assert not np.isnan(result.cost_interval).any()


def test_no_cluster_is_empty():
    assert Coreset(POINTS).cluster(40, previous=np.zeros((40, 2))).sizes.min() >= 1


def test_inputs_are_neither_changed_nor_shared():
    points, weights, initial_centers = np.asfortranarray(POINTS), np.ones(50), POINTS[:3].copy()
    for array in (points, weights, initial_centers):
        array.flags.writeable = False
    coreset = Coreset(points, weights)
    result = coreset.cluster(3, previous=initial_centers)
    centers = result.centers.copy()
    coreset.cluster(3, "k-means", previous=result)
    assert_array_equal(result.centers, centers)
    assert_array_equal(coreset.points, POINTS)
    assert not np.shares_memory(coreset.points, points)
    assert not np.shares_memory(coreset.weights, weights)


def test_predict_reports_invalid_row_across_blocks():
    result = Coreset([[0, 0], [10, 0]]).cluster(2)
    rows = np.zeros((300_000, 2), np.float32)
    rows[::3, 0] = 10
    assert_array_equal(result.centers[result.predict(rows)], rows)
    rows[299_999, 1] = np.nan
    with pytest.raises(InvalidInputError, match="NaN in row 299999, column 1"):
        result.predict(rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Coreset([1, 2]), "shape"),
        (lambda: Coreset([[1, 2], [3]]), "rows of one length"),
        (lambda: Coreset([["a"]]), "real numbers"),
        (lambda: Coreset([[1j]]), "real numbers"),
        (lambda: Coreset([[1], [None]]), "NaN in row 1"),
        (lambda: Coreset([[1, -np.inf]]), "-inf in row 0, column 1"),
        (lambda: Coreset([[1e200]]), "rescale"),
        (lambda: Coreset([[1]], [-1]), "not negative"),
        (lambda: Coreset([[1]], [np.nan]), "finite"),
        (lambda: Coreset([[1]], [1, 2]), "one number a point"),
        (lambda: Coreset([[1]], [1], copies=[2]), "above its weight"),
        (lambda: Coreset(POINTS).cluster(0), "k must be"),
        (lambda: Coreset(POINTS).cluster(2.5), "k must be"),
        (lambda: Coreset(POINTS).cluster(True), "k must be"),
        (lambda: Coreset(POINTS).cluster(65_537), "from 1 to 65536"),
        (lambda: Coreset(POINTS).cluster(2, "k-modes"), "k-median, k-means"),
        (lambda: Coreset(POINTS).cluster(2, seed=-1), "seed must be"),
        (lambda: Coreset(POINTS).cluster(2, effort=-1), "effort must be"),
        (lambda: Coreset(POINTS).cluster(2, previous=[[1, 2, 3]]), "previous has 3 columns"),
        (lambda: Coreset(POINTS).cluster(2, previous=np.zeros((70_000, 2))), "at most 65536"),
        (lambda: Coreset(POINTS).cost([]), "at least one centre"),
        (lambda: Coreset(POINTS).cluster(2).predict([[1]]), "columns"),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()
