"""The contract that every coreset construction must satisfy."""

from functools import cache

import numpy as np
import pytest

from sketches import Coreset, Sketch
from sketches.coresets.reductions import METHODS as REDUCTIONS
from sketches.dynamic.settings import METHODS as DYNAMIC
from sketches.summaries import SUMMARIES
from tests.sketch.helpers import generate_blobs

X = np.rint(2_000 + 40 * generate_blobs(np.random.default_rng(0), 60_000, 2, groups=8))
X.flags.writeable = False  # no method may write to its input
for_each_method = pytest.mark.parametrize("method", [*DYNAMIC, *SUMMARIES, *REDUCTIONS])


def build_coreset(method, points):
    if method in REDUCTIONS:
        return Coreset(points).reduce(3_000, method, k=8)
    summary = Sketch(2, delta=4_095, method=method) if method in DYNAMIC else SUMMARIES[method](2, size=3_000)
    for batch in np.array_split(points, 3):
        summary.insert(batch)
    assert len(summary) == len(points)
    return summary.coreset()


@cache
def get_cached_coreset(method):
    return build_coreset(method, X)


@for_each_method
def test_coreset_is_small_with_positive_weights_that_sum_to_n(method):
    coreset = get_cached_coreset(method)
    assert len(coreset) < len(X) / 3
    assert not coreset.exact
    assert (coreset.weights > 0).all()
    assert coreset.weights.sum() == pytest.approx(len(X), rel=0.02)


@for_each_method
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_centers_and_costs_are_close_to_the_full_data(method, objective):
    coreset, full = get_cached_coreset(method), Coreset(X)
    centers = coreset.cluster(8, objective).centers
    assert full.cost(centers, objective) < 1.05 * full.cluster(8, objective).cost
    for candidate_centers in (centers, X[:8]):
        assert coreset.cost(candidate_centers, objective) == pytest.approx(
            full.cost(candidate_centers, objective), rel=0.1
        )


@for_each_method
def test_same_seed_gives_the_same_coreset(method):
    np.testing.assert_array_equal(build_coreset(method, X).points, get_cached_coreset(method).points)


@for_each_method
def test_empty_input_and_identical_points(method):
    assert len(build_coreset(method, X[:0]).cluster(3).centers) == 0
    result = build_coreset(method, np.repeat(X[:1], 5_000, axis=0)).cluster(3)
    np.testing.assert_allclose(result.centers, X[:1], atol=0.5)
    assert result.sizes.sum() == pytest.approx(5_000)


@for_each_method
def test_nan_is_rejected(method):
    with pytest.raises(ValueError, match="NaN"):
        build_coreset(method, np.array([[1, 2], [np.nan, 3], [4, 5]]))
