import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.sketch.helpers import build_sketch, generate_blobs, measure_distortion


def generate_bulk_and_far_groups(rng, dim=16):
    bulk = 30_000 + 20 * generate_blobs(rng, 150_000, dim)
    far = [rng.normal(rng.uniform(2_000, 63_000, dim), 60, (size, dim)) for size in (3, 5, 10, 30, 100)]
    return np.concatenate([bulk, *far])


@pytest.mark.parametrize("with_ids", [True, False])
def test_cost_is_close_to_that_of_all_points(with_ids):
    X = generate_bulk_and_far_groups(np.random.default_rng(0))
    coreset = build_sketch(X, np.arange(len(X)) if with_ids else None, dtype="float32").coreset()
    assert len(coreset) < len(X) / 10
    assert coreset.weights.sum() == pytest.approx(len(X))
    assert measure_distortion(coreset, X) < 0.015


@pytest.mark.parametrize(
    ("column", "offset", "options"),
    [
        (1.7e9, 0, {}),
        (1.7e9, 0, {"dtype": "float32"}),
        (1.7e18, 0, {"origin": [0] * 16 + [1.7e18]}),
        (0, 1e8, {}),
        (0, 1e12, {}),
    ],
)
def test_large_offsets_do_not_hide_far_groups(column, offset, options):
    X = generate_bulk_and_far_groups(np.random.default_rng(1))
    X = np.column_stack([X, np.full(len(X), np.dtype(options.get("dtype")).type(column))]) + offset
    assert measure_distortion(build_sketch(X, **options).coreset(), X) < 0.015


def test_small_far_groups_are_found():
    rng = np.random.default_rng(2)
    sites = rng.uniform(-1e5, 1e5, (500, 8))
    X = np.concatenate([generate_blobs(rng, 200_000, 8), rng.normal(np.repeat(sites, 3, axis=0), 1)])
    coreset = build_sketch(X, np.arange(len(X))).coreset()
    assert (cdist(sites, coreset.points).min(axis=1) < 20).sum() >= 499


def test_heavy_hitter_without_id_keeps_its_weight():
    rng = np.random.default_rng(3)
    X = rng.normal(0, 1, (200_000, 16))
    copies = np.array([30_000, 8_192, 2_000, 1_000, 500])
    coreset = build_sketch(np.concatenate([X, np.repeat(X[:5], copies - 1, axis=0)])).coreset()
    recovered_weights = (cdist(X[:5], coreset.points) == 0) @ coreset.weights
    np.testing.assert_allclose(recovered_weights, copies, rtol=0.05)


def test_unmatched_deletions_are_reported_without_distortion():
    X = generate_blobs(np.random.default_rng(4), 202_000, 6)
    live = X[2_000:]
    sketch = build_sketch(live)
    size = len(sketch.coreset())
    sketch.delete(X[:2_000])
    coreset = sketch.coreset()
    assert 1_400 < coreset.unmatched_deletes < 2_600
    assert len(coreset) > 0.9 * size
    assert measure_distortion(coreset, live) < 0.02


@pytest.mark.parametrize("n", [100, 100_000])
def test_more_deletions_than_insertions(n):
    X = generate_blobs(np.random.default_rng(5), 3 * n, 3)
    sketch = build_sketch(X[:n])
    sketch.delete(X[n:])
    coreset = sketch.coreset()
    assert len(sketch) == 0
    assert coreset.weights.sum() == pytest.approx(n, rel=0.08)
    assert coreset.unmatched_deletes == pytest.approx(2 * n, rel=0.08)


def test_repeated_items_count_twice_and_are_reported():
    X = generate_blobs(np.random.default_rng(6), 100_000, 3)
    sketch = build_sketch(X, np.arange(len(X)))
    sketch.insert(X[:20_000], np.arange(20_000))
    coreset = sketch.coreset()
    assert coreset.weights.sum() == pytest.approx(120_000)
    assert coreset.repeated_items == pytest.approx(20_000, rel=0.1)
    sketch.delete(X[10:], np.arange(10, len(X)))
    sketch.delete(X[10:20_000], np.arange(10, 20_000))
    assert sketch.coreset().weights.tolist() == [2] * 10
