"""Exact coresets and the SVD reduction agree with the full data."""

import numpy as np
import pytest

from sketches.coresets import accurate, svd
from sketches.coresets.coreset import Coreset

DATA_KINDS = ["plain", "offset", "scales", "deficient", "repeats", "identical", "weights", "tails"]


def generate_cases(kind):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        n, dim = [1, 4, 30, 2000][seed % 4], int(rng.integers(1, 6))
        X, input_weights = rng.normal(size=(n, dim)), rng.uniform(0.1, 3, n)
        input_weights[1::7] = 0
        if kind == "offset":
            X += 1e9
        elif kind == "scales":
            X *= 10.0 ** rng.integers(-12, 12, dim)
        elif kind == "deficient":
            X = np.column_stack([X, 2 * X[:, 0], np.zeros(n), np.full(n, 7.0)])
        elif kind == "repeats":
            X, input_weights = np.sign(X), np.ones(n)
        elif kind == "identical":
            X[:] = 3.0
        elif kind == "weights":
            input_weights *= 10.0 ** rng.uniform(-15, 15, n)
        elif kind == "tails":
            X = rng.standard_cauchy((n, dim)) ** 3
        yield rng, X, input_weights, X.shape[1]


def assert_sums_preserved(subset, size, input_weights, terms):
    """Assert that `subset` has at most `size` rows, and preserves the weighted sum of each column of `terms`."""
    rows, weights = subset
    assert (
        len(rows) <= size
        and (weights > 0).all()
        and (input_weights[rows] > 0).all()
        and (np.diff(rows) > 0).all()
    )
    assert (
        np.abs(weights @ terms[rows] - input_weights @ terms) <= 1e-9 * (input_weights @ np.abs(terms))
    ).all()


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_sum_and_one_mean_are_preserved(kind):
    for rng, X, input_weights, dim in generate_cases(kind):
        assert_sums_preserved(
            accurate.vector_sum(X, input_weights),
            dim + 1,
            input_weights,
            np.column_stack([X, X - X[0], np.ones(len(X))]),
        )
        centers = np.average(X, 0, input_weights) + rng.normal(size=(3, dim)) * [[1e-3], [1], [1e3]]
        assert_sums_preserved(
            accurate.one_mean(X, input_weights),
            dim + 2,
            input_weights,
            np.square(X[:, None] - centers).sum(axis=2),
        )


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_gram_matrix_is_preserved(kind):
    for _, X, input_weights, dim in generate_cases(kind):
        rows, weights = accurate.gram(X, input_weights)
        assert len(rows) <= (dim + 1) ** 2 + 1 and (weights > 0).all()
        for A in (X, X - X[0]):
            full = (A.T * input_weights) @ A
            size = np.sqrt(full.diagonal())
            assert (np.abs((A[rows].T * weights) @ A[rows] - full) <= 1e-9 * np.outer(size, size)).all()


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_least_squares_and_line_errors_are_preserved(kind):
    for rng, X, input_weights, dim in generate_cases(kind):
        model, noise = rng.normal(size=dim) / (np.ptp(X, axis=0) + 1), rng.normal(size=len(X))
        y = (X - X[0]) @ model + 1e-3 * noise
        assert_sums_preserved(
            accurate.least_squares(X, y, input_weights),
            (dim + 2) ** 2 + 1,
            input_weights,
            np.column_stack([noise, y + 1]) ** 2,
        )
        errors = np.square(X @ rng.normal(size=(dim, 3)) - y[:, None])
        assert_sums_preserved(
            accurate.least_squares(X, y, input_weights, intercept=False),
            (dim + 1) ** 2 + 1,
            input_weights,
            errors,
        )
        elapsed = np.arange(len(X), dtype=float)
        slope = rng.normal(size=dim)
        positions = X + np.outer(elapsed, slope)
        errors = [
            np.square(positions - positions[0] - 1 - np.outer(elapsed, b)).sum(axis=1)
            for b in (slope, -slope)
        ]
        assert_sums_preserved(
            accurate.line_fit(1.7e9 + elapsed, positions, input_weights),
            2 * dim + 4,
            input_weights,
            np.transpose(errors),
        )


def test_one_center_preserves_largest_distance():
    rng = np.random.default_rng(0)
    for dim in range(1, 6):
        X = 1e6 + np.outer(rng.normal(size=200), rng.normal(size=dim))
        input_weights = rng.integers(0, 3, 200)
        rows, _ = accurate.one_center(X, input_weights)
        distances = np.linalg.norm(X[:, None] - X[:9] + rng.normal(size=(9, dim)), axis=2)
        assert len(rows) == 2 and distances[rows].max(axis=0) == pytest.approx(
            distances[input_weights > 0].max(axis=0), rel=1e-9
        )
    assert accurate.one_center([5, 5, 5]).indices.tolist() == [0]


def test_empty_input_gives_empty_subset():
    for select_subset in (accurate.vector_sum, accurate.one_mean, accurate.gram, accurate.one_center):
        assert len(select_subset([]).indices) == len(select_subset([1, 2], [0, 0]).indices) == 0
    assert len(accurate.line_fit([], []).indices) == 0


@pytest.mark.parametrize("n", [2, 300])
@pytest.mark.parametrize("dim", [1, 4, 8])
def test_svd_preserves_cost(n, dim):
    rng = np.random.default_rng(n + dim)
    full = Coreset(1e4 + rng.normal(size=(n, 8)), rng.uniform(1, 9, n), scale=rng.uniform(0.1, 9, 8))
    projected = svd.reduce(full, dim)
    centers = rng.normal(size=(3, dim))
    assert projected.cost(centers) == pytest.approx(
        full.cost(projected.restore(centers), "k-means"), rel=1e-9
    )
    assert np.allclose(projected.transform(full.points), projected.coreset.points)
    assert np.allclose(projected.transform(projected.restore(centers)), centers)
    scatter_matrix = (
        np.cov(full.space.embed(full.points).T, aweights=full.weights, ddof=0) * full.weights.sum()
    )
    assert projected.constant == pytest.approx(np.linalg.eigvalsh(scatter_matrix)[: 8 - dim].sum(), abs=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accurate.vector_sum([[1, np.nan]]), "NaN in row 0, column 1"),
        (lambda: accurate.one_mean([1, 2], [1, -1]), "weights has -1"),
        (lambda: accurate.gram(np.zeros((3000, 70))), "too many columns"),
        (lambda: accurate.least_squares([1, 2], [1]), "targets has 1 rows"),
        (lambda: accurate.line_fit([[1, 2]], [1]), "times has 2 columns"),
        (lambda: accurate.one_center([[0, 0], [1, 1], [2, 0]]), "not on one line: row 1"),
        (lambda: svd.reduce(Coreset([[1, 2]]), 3), "dim must be"),
        (lambda: svd.reduce(Coreset([[1, 2]], [0]), 1), "empty"),
        (lambda: svd.reduce(Coreset([[1, 2]], metric="cosine"), 1), "cosine"),
    ],
)
def test_invalid_input_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
