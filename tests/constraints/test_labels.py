"""The labels of a constrained result meet its constraints."""

import numpy as np
import pytest

from sketches import Coreset, Sketch


def generate_orders(seed, scattered_count=900, repeat_counts=(700, 400)):
    """Return distinct locations, plus one repeated location for each of `repeat_counts`."""
    rng = np.random.default_rng(seed)
    X = rng.normal((5, 50), 0.2, (scattered_count + len(repeat_counts), 2))
    return rng.permutation(np.repeat(X, [1] * scattered_count + list(repeat_counts), axis=0))


def count_labels(result, *args, **options):
    return np.bincount(result.predict(*args, **options), minlength=len(result.ids))


@pytest.mark.parametrize("metric", ["euclidean", "haversine"])
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
@pytest.mark.parametrize("seed", range(2))
def test_identical_points_are_divided_to_match_sizes(seed, objective, metric):
    X = generate_orders(seed)
    result = Coreset(X, metric=metric).cluster(8, objective, max_size=270)
    labels, distances = result.assign(X)
    assert np.bincount(labels).tolist() == result.sizes.round().tolist()
    assert np.bincount(labels).max() <= 270 and not result.warnings
    assert distances == pytest.approx(result.transform(X)[np.arange(len(X)), labels])
    assert (distances ** (1 + (objective == "k-means"))).sum() == pytest.approx(result.cost)


def test_collinear_tied_points_are_divided():
    X = np.random.default_rng(0).normal(size=(600, 1))
    result = Coreset(X).cluster(2, fixed=[[5], [6]], max_size=300)
    assert count_labels(result, X).tolist() == [300, 300]


def test_ids_give_same_label_in_every_call():
    X, ids = generate_orders(0), np.array([f"order {index}" for index in range(2000)])
    result = Coreset(X).cluster(8, max_size=270)
    labels = result.predict(X, ids=ids)
    assert np.bincount(labels).max() <= 270 * 1.15
    assert [result.predict(X[[index]], ids=ids[[index]])[0] for index in range(50)] == labels[:50].tolist()


@pytest.mark.parametrize("has_ids", [False, True])
def test_ties_from_rounded_sample_apply_to_original_points(has_ids):
    X, sketch = generate_orders(1, 40_000, (14_000, 6_000)), Sketch(2, dtype="float32")
    sketch.insert(X, np.arange(len(X)) if has_ids else None)
    result = sketch.cluster(6, "k-means", max_size=10_500)
    assert not result.exact
    assert count_labels(result, X).max() <= 10_500 * 1.07


def test_shares_hold_with_repeated_points():
    X = generate_orders(2)
    groups = (X[:, 0] > np.median(X[:, 0])) ^ (np.arange(len(X)) % 5 == 0)
    result = Coreset(X, groups=groups).cluster(5, fair=0.02)
    labels = result.predict(X, groups)
    assert np.abs(np.bincount(labels, groups) / np.bincount(labels) - groups.mean()).max() <= 0.03


@pytest.mark.parametrize("metric", ["euclidean", "haversine"])
@pytest.mark.parametrize("repeat_counts", [(), (300,)])
@pytest.mark.parametrize("seed", range(2))
def test_kcenter_labels_meet_radius_and_min_size(seed, repeat_counts, metric):
    X = generate_orders(seed, repeat_counts=repeat_counts)
    min_size = 0.9 * len(X) / 7
    result = Coreset(X, metric=metric).cluster(7, "k-center", min_size=min_size)
    labels, distances = result.assign(X)
    assert result.cost * 0.9998 <= distances.max() <= result.cost
    assert np.bincount(labels).min() >= min_size
    distant_point = [[9, 60]]
    assert result.predict(distant_point) == result.transform(distant_point).argmin()
