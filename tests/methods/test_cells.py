"""The two methods that count cells: linear, canonical, and close to the true cost."""

import numpy as np
import pytest

from sketches import Coreset, Sketch
from sketches.cells.state import EXACT
from sketches.cells.telescoping import print_theorem
from sketches.dynamic.items import PAYLOAD, TAG

for_each_method = pytest.mark.parametrize("method", ["telescoping", "heavy-cells"])


def generate_blobs(n, dim=2, delta=None):
    rng = np.random.default_rng(n)
    X = rng.uniform(-100, 100, (8, dim))[rng.integers(8, size=n)] + rng.normal(0, 9, (n, dim))
    return X if delta is None else ((X + 150) / 300 * delta).round().clip(0, delta)


def build_sketch(X, ids=None, **options):
    sketch = Sketch(X.shape[1], max_k=5, **options)
    sketch.insert(X, ids)
    return sketch


@for_each_method
@pytest.mark.parametrize(
    ("n", "dim", "delta", "live_fraction"),
    [(0, 2, None, 0), (50, 1, 7, 0.5), (6_000, 3, None, 0.9), (9_000, 2, 1023, 0.02), (9_000, 5, 255, 0.7)],
)
def test_bytes_depend_only_on_live_points(method, n, dim, delta, live_fraction):
    rng, X, options = (
        np.random.default_rng(0),
        generate_blobs(n, dim, delta),
        {"method": method, "delta": delta},
    )
    ids, live = np.where(rng.random(n) < 0.5, np.arange(n), None), rng.random(n) < live_fraction
    rows = np.concatenate([np.arange(n), np.flatnonzero(~live)])
    signs = np.where(np.arange(len(rows)) < n, 1, -1)
    parts = [build_sketch(X[:0], **options) for _ in range(2)]
    for batch in np.array_split(rng.permutation(len(rows)), 7):
        parts[rng.integers(2)].update(X[rows[batch]], signs[batch], ids[rows[batch]])
    total, expected_sketch = (
        parts[0] + Sketch.from_bytes(parts[1].to_bytes()),
        build_sketch(X[live], ids[live], **options),
    )
    assert total.to_bytes() == expected_sketch.to_bytes()
    actual, expected = total.coreset(), expected_sketch.coreset()
    np.testing.assert_array_equal(actual.points, expected.points)
    np.testing.assert_array_equal(actual.weights, expected.weights)
    assert actual.weights.sum() == pytest.approx(live.sum())
    assert (total - expected_sketch).to_bytes() == build_sketch(X[:0], **options).to_bytes()


@for_each_method
def test_few_points_are_recovered_exactly(method):
    X = np.array([[-1e30, 2.5], [0, 0], [1e-300, 0], [1.7e9, 0.1]])
    coreset = build_sketch(X, method=method).coreset()
    assert coreset.exact
    assert sorted(coreset.points.tolist()) == X.tolist()


@for_each_method
def test_cost_is_close_with_many_copies_and_no_ids(method):
    X = generate_blobs(20_000)
    X[:8_000] = X[-1]
    coreset = build_sketch(X, method=method).coreset()
    assert not coreset.exact
    assert coreset.cost(X[-8:]) == pytest.approx(Coreset(X).cost(X[-8:]), rel=0.05)


def test_signed_cost_is_unbiased():
    X = generate_blobs(3_500, 6, 15)
    X = np.vstack([X, np.random.default_rng(0).integers(16, size=(6_000, 6))])
    signed = [
        build_sketch(X, method="telescoping", delta=15, seed=seed).signed_coreset() for seed in range(200)
    ]
    assert all((coreset.weights < 0).any() for coreset in signed)
    errors = np.array([coreset.cost(X[:5]) for coreset in signed]) / Coreset(X).cost(X[:5]) - 1
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(len(errors)) < 0.005


def test_print_theorem_shows_the_bound(capsys):
    print_theorem(0.25, k=10, dim=2, delta=1024)
    assert "25,600,000" in capsys.readouterr().out


@for_each_method
def test_large_constant_column_does_not_merge_points(method):
    X = generate_blobs(9_000) / 100 + [1.7e9, 0]
    assert build_sketch(X, method=method).coreset().cost(X[:8]) == pytest.approx(
        Coreset(X).cost(X[:8]), rel=0.05
    )


@for_each_method
@pytest.mark.parametrize(("n", "tolerance"), [(100, 0), (20_000, 0.3)])
def test_unmatched_deletes_and_repeated_ids_are_counted(method, n, tolerance):
    X, ids, fault_count = generate_blobs(n), np.arange(n), n // 10
    sketch = build_sketch(X, ids, method=method)
    sketch.insert(np.repeat(X[:1], 5, axis=0))  # without ids, copies are no fault
    assert (sketch.coreset().repeated_items, sketch.coreset().unmatched_deletes) == (0, 0)
    sketch.insert(X[:fault_count], ids[:fault_count])
    sketch.delete(X[-2 * fault_count :], ids[-2 * fault_count :] + n)
    coreset = Sketch.from_bytes(sketch.to_bytes()).coreset()
    assert coreset.repeated_items == pytest.approx(fault_count, rel=tolerance)
    assert coreset.unmatched_deletes == pytest.approx(2 * fault_count, rel=tolerance)


@pytest.mark.parametrize(
    ("depth", "lane", "value", "cause"),
    [
        (3, TAG, 200, "impossible width"),
        (3, TAG, 5_000 << 8 | 3, "impossible width"),
        (3, TAG, 4, "wrong depth"),
        (3, PAYLOAD, 8, "outside its grid"),
        (22, PAYLOAD, np.float64("nan").view(np.uint64), "NaN"),
    ],
)
def test_invalid_cells_are_rejected_on_load(depth, lane, value, cause):
    sketch = build_sketch(generate_blobs(1), method="telescoping")
    sketch._flush_buffer().ksets[EXACT + depth]._merge_lists()[0, lane] = value
    with pytest.raises(ValueError, match=cause):
        Sketch.from_bytes(sketch.to_bytes())
