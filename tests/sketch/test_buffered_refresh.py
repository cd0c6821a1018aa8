import numpy as np
import pytest

from sketches import Coreset, Sketch
from tests.sketch.helpers import generate_blobs

POINTS = generate_blobs(np.random.default_rng(0), 30_000, 3)


@pytest.fixture
def decodings(monkeypatch):
    calls, decode = [], Sketch.coreset
    monkeypatch.setattr(Sketch, "coreset", lambda sketch: calls.append(1) or decode(sketch))
    return calls


def solve_sketch(point_count, objective="k-means"):
    sketch = Sketch(3)
    sketch.insert(POINTS[:point_count], np.arange(point_count))
    return sketch, sketch.cluster(2, objective)


@pytest.mark.parametrize("objective", ["k-means", "k-median"])
@pytest.mark.parametrize("point_count", [4_000, 29_000])
def test_few_updates_change_the_estimates_by_their_exact_contribution(point_count, objective, decodings):
    sketch, first = solve_sketch(point_count, objective)
    result = first
    for row in range(2):
        sketch.delete(POINTS[row], [row])
        result = sketch.cluster(2, objective, previous=result)
    sketch.insert(POINTS[-2:], [-1, -2])
    result = sketch.cluster(2, objective, previous=result)
    assert len(decodings) == 1
    assert (result.exact, result.changes) == (point_count == 4_000, [])
    np.testing.assert_array_equal(result.centers, first.centers)

    before = Coreset(POINTS[:point_count]).evaluate(first.centers, objective)
    after = Coreset(np.vstack([POINTS[2:point_count], POINTS[-2:]])).evaluate(first.centers, objective)
    assert result.cost - first.cost == pytest.approx(after.cost - before.cost)
    assert np.subtract(result.cost_interval, first.cost_interval) == pytest.approx(after.cost - before.cost)
    assert result.sizes - first.sizes == pytest.approx(after.sizes - before.sizes)
    assert (result.size_intervals - first.size_intervals)[:, 1] == pytest.approx(after.sizes - before.sizes)
    if result.exact:
        assert result.mean_distances == pytest.approx(after.mean_distances)


UPDATES = {
    "outlier": lambda sketch, result: sketch.insert([1e6, 0, 0], [-1]),
    "many rows": lambda sketch, result: sketch.delete(POINTS[:100], np.arange(100)),
    "deleted representative": lambda sketch, result: sketch.delete(
        result.representatives[0], result.representative_ids[:1]
    ),
    "new representative": lambda sketch, result: sketch.insert(result.centers[0], [-1]),
    "unmatched deletion": lambda sketch, result: sketch.delete(POINTS[0], [-1]),
    "repeated deletion": lambda sketch, result: sketch.delete(POINTS[[0, 0]], [0, 0]),
    "repeated insertion": lambda sketch, result: sketch.insert(POINTS[0], [0]),
    "flushed rows": lambda sketch, result: (
        sketch.delete(POINTS[0], [0]),
        sketch.to_bytes(),
        sketch.delete(POINTS[1], [1]),
    ),
    "merge": lambda sketch, result: (sketch.__iadd__(Sketch(3)), sketch.delete(POINTS[0], [0])),
    "modified centres": lambda sketch, result: (result.centers.fill(0), sketch.delete(POINTS[0], [0])),
}


@pytest.mark.parametrize("name", UPDATES)
def test_significant_updates_are_solved(name, decodings):
    sketch, previous = solve_sketch(4_000)
    UPDATES[name](sketch, previous)
    result = sketch.cluster(2, "k-means", previous=previous)
    assert len(decodings) == 2
    expected = sketch.coreset().cluster(2, "k-means", previous=previous)
    assert (result.cost, result.warnings) == (expected.cost, expected.warnings)


def test_other_arguments_are_solved(decodings):
    sketch, previous = solve_sketch(4_000)
    sketch.delete(POINTS[0], [0])
    assert len(sketch.cluster(3, "k-means", previous=previous).centers) == 3
    assert len(decodings) == 2


def test_small_changes_accumulate_until_a_solve(decodings):
    sketch, result = solve_sketch(4_000)
    for row in range(60):
        sketch.delete(POINTS[row], [row])
        result = sketch.cluster(2, "k-means", previous=result)
    assert 3 <= len(decodings) <= 15
    assert result.cost == pytest.approx(Coreset(POINTS[60:4_000]).cost(result.centers, "k-means"))
