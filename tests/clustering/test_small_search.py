import numpy as np
import pytest

from sketches import Coreset


@pytest.mark.parametrize("objective", ["k-means", "k-median"])
@pytest.mark.parametrize(("offset", "gap"), [(0, 1e3), (1e12, 1e3), (0, 1e12)])
def test_tight_clusters_are_resolved_at_any_offset_and_distance(objective, offset, gap):
    means = np.array([[0, 0], [0, 10], [10, 0], [gap, 0], [gap, 10], [gap + 10, 0]]) + offset
    X = means.repeat(200, axis=0) + np.random.default_rng(0).normal(0, 0.1, (1_200, 2))
    assert Coreset(X).cluster(6, objective, effort=0).sizes.tolist() == [200] * 6


@pytest.mark.parametrize("k", [5, 20, 40])
def test_short_search_is_close_to_the_default(k):
    rng = np.random.default_rng(k)
    coreset = Coreset(rng.normal(0, 4, (50, 4))[rng.integers(50, size=1_500)] + rng.normal(size=(1_500, 4)))
    assert coreset.cluster(k, "k-means", effort=0).cost < 1.03 * coreset.cluster(k, "k-means").cost
