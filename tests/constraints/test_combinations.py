"""Combinations of constraints through `cluster`, and the exception that each kind of failure raises."""

import numpy as np
import pytest

from sketches import Coreset, Sketch
from sketches.clustering.deadline import time_limit
from sketches.errors import (
    InfeasibleConstraintsError,
    InvalidInputError,
    ProblemTooLargeError,
    SolverTimeoutError,
)

rng = np.random.default_rng(0)
X = np.concatenate(
    [rng.normal(mean, 2, (n, 2)) for mean, n in (((10, 40), 150), ((30, 20), 60), ((-20, 30), 30))]
)
GROUPS = np.where(rng.random(len(X)) < np.where(X[:, 0] > 20, 0.8, 0.3), "a", "b")
OPTIONS = {
    "outliers": 6,
    "min_size": 40,
    "max_size": 70,
    "fair": 0.05,
    "fixed": [[11.1, 39.3]],
    "candidates": X[::7],
}
COMBINATIONS = [
    ("k-median", ["outliers", "fixed", "candidates"]),
    ("k-means", ["min_size", "max_size"]),
    ("k-median", ["max_size", "fixed", "candidates"]),
    ("k-means", ["fair"]),
    ("k-median", list(OPTIONS)),
    ("k-center", []),
    ("k-center", ["outliers", "min_size", "fixed", "candidates"]),
]


@pytest.mark.parametrize("space", [{}, {"metric": "haversine"}, {"scale": [3, 0.7]}])
@pytest.mark.parametrize(("objective", "names"), COMBINATIONS)
def test_combined_constraints_all_hold(objective, names, space):
    coreset, options = Coreset(X, groups=GROUPS, **space), {name: OPTIONS[name] for name in names}
    result = coreset.cluster(4, objective, **options)
    assert result.cost_interval == (result.cost, result.cost)
    excluded_weight = result.outlier_weights.sum() if "outliers" in names else 0
    assert excluded_weight <= options.get("outliers", 0) + 1e-6
    assert result.sizes.sum() + excluded_weight == pytest.approx(len(X))
    assert result.sizes.min() >= options.get("min_size", 0) - 1e-6
    assert result.sizes.max() <= options.get("max_size", np.inf) + 1e-6
    centers = set(map(tuple, result.centers))
    assert set(map(tuple, options.get("fixed", []))) <= centers
    if "candidates" in names:
        assert centers <= {*map(tuple, X[::7]), (11.1, 39.3)}
    if "fair" in names:
        assert np.abs(result.shares[:, 0] - (GROUPS == "a").mean()).max() <= 0.05 + 1e-6
    if objective != "k-center":
        label_counts = np.bincount(np.searchsorted(result.ids, result.predict(X, GROUPS)), minlength=4)
        np.testing.assert_allclose(label_counts, result.sizes, atol=4 + excluded_weight)

    warm_result = coreset.cluster(4, objective, previous=result, **options)
    assert warm_result.cost <= result.cost * 1.001
    if warm_result.cost > result.cost * 0.999:
        assert warm_result.changes == []


def test_opening_cost_determines_k_and_is_included_in_cost():
    coreset = Coreset(X)
    result = coreset.cluster(opening_cost=200)
    assert (len(result.centers), result.opening_cost) == (3, 600)
    assert result.cost == pytest.approx(coreset.cost(result.centers) + 600)


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (4, {"min_size": 70, "max_size": 60}, "is above"),
        (4, {"outliers": -1}, "outliers must be"),
        (4, {"max_size": float("nan")}, "max_size must be"),
        (4, {"fair": 2}, "tolerance"),
        (4, {"fair": 0}, "tolerance"),
        (4, {"fair": 0.02}, "needs groups"),
        (1, {"fixed": X[:2]}, "at least 2"),
        (3, {"candidates": [[1, 1], [1, 1], [2, 2]]}, "only 2 distinct"),
        (3, {"fixed": [[1, 1, 1]]}, "fixed has 3 columns"),
        (4, {"opening_cost": 1, "max_size": 99}, "opening_cost together with max_size"),
        (4, {"objective": "k-center", "max_size": 99}, "k-center together with max_size"),
        ("auto", {"outliers": 3}, "together with outliers"),
        (None, {}, "k is missing"),
    ],
)
def test_invalid_options_are_rejected(k, options, message):
    with pytest.raises(InvalidInputError, match=message):
        Coreset(X).cluster(k, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 50}, "hold 200, but 240"),
        ({"min_size": 70}, "need 280 points, but there are 240"),
        ({"outliers": 240}, "leave none"),
    ],
)
def test_infeasible_constraints_are_rejected(options, message):
    with pytest.raises(InfeasibleConstraintsError, match=message):
        Coreset(X).cluster(4, **options)


@pytest.mark.parametrize(
    "options",
    [{"outliers": 1}, {"max_size": 5}, {"objective": "k-center"}, {"opening_cost": 1}, {"fair": 0.1}],
)
def test_no_points_or_fewer_distinct_points_than_k(options):
    sketch = Sketch(2, grouped=True)
    assert len(sketch.cluster(3, **options).centers) == 0
    sketch.insert([[1, 1]] * 4 + [[5, 5]] * 4, groups=list("ababbaba"))
    result = sketch.cluster(3, **options)
    assert result.cost == pytest.approx(result.opening_cost, abs=1e-9)
    assert np.isfinite(result.centers).all()


def test_fixed_centers_keep_ids_without_points():
    result = Coreset(X).cluster(3, fixed=X[:1])
    empty = Sketch(2).cluster(3, fixed=X[:1], previous=result)
    assert empty.ids.tolist() == result.predict(X[:1]).tolist()


def test_inexact_result_warns_about_estimates():
    points, groups = rng.normal(size=(60_000, 2)), rng.integers(2, size=60_000)
    sketch = Sketch(2, grouped=True)
    sketch.insert(points, groups=groups)
    fair = sketch.cluster(3, fair=0.02, max_size=21_000)
    assert "true sizes may be off by" in fair.warnings[0] and "shares" in fair.warnings[0]
    with pytest.raises(InvalidInputError, match="groups="):
        fair.predict(points)
    kcenter_result = sketch.cluster(5, "k-center")
    low, high = kcenter_result.cost_interval
    assert low <= Coreset(points).cost(kcenter_result.centers, "k-center") <= high
    assert "radius" in kcenter_result.warnings[0]


@pytest.mark.parametrize("options", [{}, {"max_size": 70}, {"objective": "k-center"}, {"candidates": X}])
def test_expired_time_limit_raises_timeout(options):
    with time_limit(0), pytest.raises(SolverTimeoutError, match="took over 0 s"):
        Coreset(X).cluster(4, **options)
    assert len(Coreset(X).cluster(4, **options).centers) == 4


def test_problem_above_limits_is_rejected():
    with pytest.raises(ProblemTooLargeError, match="k of up to 1,000"):
        Coreset(X).cluster(1001, max_size=9)
    with pytest.raises(ProblemTooLargeError, match="at k = 100 takes up to 50 groups, not 51"):
        Coreset(X, groups=np.arange(len(X)) % 51).cluster(100, fair=0.02)


@pytest.mark.parametrize(("distance", "is_kept"), [(100, False), (5000, True)])
def test_small_cluster_with_unreliable_shares_requires_large_gain(distance, is_kept):
    points = np.random.default_rng(0).normal(size=(4000, 2))
    points[:, 0] += np.repeat([0, 4, distance], [2000, 1995, 5])
    sample = Coreset(points, np.full(4000, 10), copies=np.ones(4000), groups=np.arange(4000) % 2)
    result = sample.cluster(3, fair=0.02, fixed=[[0, 0], [4, 0]], candidates=[[0, 1.5], [distance, 0]])
    assert (result.share_errors.max() > 0.06) == is_kept
