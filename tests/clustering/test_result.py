"""The fields and methods of `Clustering`."""

import numpy as np
import pytest

from sketches import Coreset, Sketch
from sketches.coresets.fitting import evaluate_centers

POINTS = np.random.default_rng(0).normal(size=(40000, 2)) * [20, 10]


def build_coreset(seed=0, rows=POINTS):
    sketch = Sketch(2, seed=seed)
    sketch.insert(rows)
    return sketch.coreset()


@pytest.mark.parametrize("options", [{}, {"scale": [2, 5]}, {"metric": "cosine"}, {"metric": "haversine"}])
def test_distances_and_representatives_use_input_units(options):
    points = POINTS[:500]
    result = Coreset(points, **options).cluster(4)
    (ids, distances), table = result.assign(points), result.transform(points)
    assert np.array_equal(ids, result.ids[table.argmin(axis=1)])
    assert distances == pytest.approx(table.min(axis=1))
    assert distances.sum() == pytest.approx(result.cost)
    assert np.array_equal(result.representatives, points[table.argmin(axis=0)])
    assert result.transform([]).shape == (0, 4)


def test_intervals_collapse_when_exact():
    result = build_coreset(rows=POINTS[:1000]).cluster(50)
    assert result.cost_interval == (result.cost, result.cost)
    assert np.array_equal(result.size_intervals.T, [result.sizes] * 2)
    assert result.warnings == []


def test_k_above_max_k_warns_with_required_value():
    coreset = build_coreset()
    assert coreset.cluster(20).warnings == []
    assert "max_k = 60" in coreset.cluster(60).warnings[0]


def test_evaluation_keeps_centers_with_empty_clusters():
    centers = [[1e6, 0.0], [0.0, 0.0], [0.0, 0.0]]
    result = evaluate_centers(Coreset([[3.0, 4.0], [0.0, 1.0]]), centers)
    assert (result.centers.tolist(), result.sizes.tolist(), result.cost) == (centers, [0, 2, 0], 6)
    assert result.representatives.tolist() == [[3, 4], [0, 1], [0, 1]]


def test_sketch_intervals_are_narrow_and_cover_true_values():
    cost_is_covered, size_is_covered = [], []
    for seed in range(12):
        coreset = build_coreset(seed)
        for result in coreset.cluster(20), evaluate_centers(coreset, POINTS[:20]):
            ids, distances = result.assign(POINTS)
            (low, high), (min_sizes, max_sizes) = result.cost_interval, result.size_intervals.T
            assert high - low < 0.06 * result.cost
            cost_is_covered.append(low <= distances.sum() <= high)
            size_is_covered.append((min_sizes <= np.bincount(ids)) & (np.bincount(ids) <= max_sizes))
    assert np.mean(cost_is_covered) >= 0.9
    assert np.mean(size_is_covered) >= 0.9
