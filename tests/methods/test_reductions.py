"""The reductions of a coreset to fewer points."""

import numpy as np
import pytest

from sketches import Coreset
from sketches.coresets.reductions import METHODS
from sketches.errors import InvalidInputError

for_each_method = pytest.mark.parametrize("method", METHODS)


def generate_groups(n=6_000, dim=2):
    rng = np.random.default_rng(0)
    return rng.normal(0, 10, (5, dim))[rng.integers(5, size=n)] + rng.normal(size=(n, dim))


@for_each_method
@pytest.mark.parametrize("dim", [1, 2, 9])
@pytest.mark.parametrize("size", [1, 2, 7, 60, 199])
def test_size_is_bounded_and_weight_is_preserved(method, dim, size):
    full = Coreset(generate_groups(200, dim), np.random.default_rng(1).lognormal(0, 4, 200))
    reduced = full.reduce(size, method)
    assert 1 <= len(reduced) <= size and (reduced.weights > 0).all() and not reduced.exact
    assert reduced.weights.sum() == pytest.approx(full.weights.sum(), rel=1e-12)


@for_each_method
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_costs_are_preserved_with_small_distant_group(method, objective):
    X = np.r_[generate_groups(), generate_groups(4) + 1e4]
    full = Coreset(X)
    reduced = full.reduce(600, method, k=6, objective=objective)
    for centers in (full.cluster(6, objective).centers, X[:6], X[-6:]):
        assert reduced.cost(centers, objective) == pytest.approx(full.cost(centers, objective), rel=0.1)
    result = reduced.cluster(6, objective)
    assert result.cost_interval[0] < result.cost < result.cost_interval[1]


@for_each_method
@pytest.mark.parametrize("space", [{"metric": "haversine"}, {"metric": "cosine"}, {"scale": [1, 50]}])
def test_space_columns_and_groups_are_preserved(method, space):
    X = generate_groups(2_000)
    full = Coreset(X, columns=["x", "y"], groups=["rare"] * 2 + ["a", "b"] * 999, **space)
    reduced = full.reduce(300, method, k=3)
    assert (reduced.space, reduced.columns) == (full.space, full.columns) and len(reduced) <= 300
    for group in ("rare", "a", "b"):
        assert reduced.weights[reduced.groups == group].sum() == pytest.approx((full.groups == group).sum())
    assert reduced.cost(X[:3]) == pytest.approx(full.cost(X[:3]), rel=0.15)


@for_each_method
def test_seed_determines_result(method):
    first, second = (Coreset(generate_groups(500)).reduce(50, method, seed=3) for _ in range(2))
    assert np.array_equal(first.points, second.points) and np.array_equal(first.weights, second.weights)


def test_few_distinct_points_stay_exact():
    coreset = Coreset(generate_groups(10))
    assert coreset.reduce(10) is coreset
    merged = Coreset(np.repeat(coreset.points, 5, axis=0)).reduce(10)
    assert merged.exact and merged.weights.tolist() == [5] * 10
    assert sorted(merged.points.tolist()) == sorted(coreset.points.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size"),
        ({"size": 2}, "3 groups"),
        ({"size": 5, "method": "best"}, "sensitivity"),
        ({"size": 5, "objective": "k-center"}, "k-center"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InvalidInputError, match=message):
        Coreset(generate_groups(9), groups=list("abc") * 3).reduce(**options)


@for_each_method
def test_cost_is_preserved_in_high_dimension(method):
    full = Coreset(np.random.default_rng(0).normal(size=(5_000, 32)))
    reduced, centers = full.reduce(500, method, k=3), np.eye(3, 32)
    assert reduced.cost(centers) == pytest.approx(full.cost(centers), rel=0.1)
    low, high = reduced.evaluate(centers).cost_interval
    assert low < full.cost(centers) < high


@for_each_method
def test_interval_covers_cost_of_centers_fitted_to_noise(method):
    full = Coreset(np.random.default_rng(0).normal(size=(4_000, 128)))
    result = full.reduce(500, method, k=5).cluster(5)
    assert result.cost_interval[0] < full.cost(result.centers) < result.cost_interval[1] < 1.1 * result.cost
