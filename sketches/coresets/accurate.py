"""Exact coresets: small weighted subsets of the rows that preserve one family of queries, up to rounding.

Sources: Jubran, Maalouf and Feldman, "Introduction to Coresets: Accurate Coresets", and, for the recursion over
groups of rows, their "Fast and Accurate Least-Mean-Squares Solvers". By Carathéodory's theorem, a positive
combination of vectors with m entries needs only m of the vectors. The subsets guarantee nothing for two or more
centres.

In every function, `points` is (n, d), or (n,) for one column. `weights` is (n,) and defaults to 1, and rows of
weight zero are never selected. Each raises `InvalidInputError` for an invalid shape or value, and
`ProblemTooLargeError` if it would have to reduce to more than MAX_SUMS rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import qr
from scipy.linalg.blas import dger

from sketches.errors import InvalidInputError, ProblemTooLargeError
from sketches.validation import as_numeric_array, validate_finite_matrix, validate_weights

MAX_SUMS = 2200  # time is cubic in the number of preserved sums. This allows a Gram matrix of 64 columns


class Subset(NamedTuple):
    """Ascending indices of input rows, and their positive weights."""

    indices: np.ndarray
    weights: np.ndarray


def vector_sum(points: ArrayLike, weights: ArrayLike | None = None) -> Subset:
    """Return at most d + 1 rows with the same weighted sum and total weight, and therefore the same mean."""
    rows, support = _drop_zero_weights(_validate_columns(points, "points"), weights)
    return _preserve_sums(support, _subtract_mean(rows, support.weights))


def one_mean(points: ArrayLike, weights: ArrayLike | None = None) -> Subset:
    """Return at most d + 2 rows with the same weighted sum of squared distances to any one centre."""
    rows, support = _drop_zero_weights(_validate_columns(points, "points"), weights)
    rows = _subtract_mean(rows, support.weights)
    return _preserve_sums(support, rows, np.square(rows).sum(axis=1))


def gram(points: ArrayLike, weights: ArrayLike | None = None) -> Subset:
    """Return at most (d + 1)(d + 2)/2 + 1 rows with the same weighted Gram matrix, mean and covariance."""
    return _preserve_products(
        *_drop_zero_weights(_validate_columns(points, "points"), weights), intercept=True
    )


def least_squares(
    points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None, *, intercept: bool = True
) -> Subset:
    """Return rows on which every linear model of the (n,) or (n, t) `targets` has the same weighted squared error.

    For one target there are at most (d + 1)(d + 2)/2 + 1 rows, where d counts the intercept as a column. With
    `intercept=False`, only the errors of models through the origin are preserved.
    """
    rows, support = _drop_zero_weights(_append_columns(points, targets, "targets"), weights)
    return _preserve_products(rows, support, intercept=intercept)


def line_fit(times: ArrayLike, points: ArrayLike, weights: ArrayLike | None = None) -> Subset:
    """Return at most 2d + 4 rows with the same weighted squared distance to any line a + b * time.

    `times` is (n,).
    """
    times = _validate_columns(times, "times")
    if times.shape[1] != 1:
        raise InvalidInputError(f"times has {times.shape[1]} columns; pass one number for each point")
    rows, support = _drop_zero_weights(_append_columns(points, times, "times"), weights)
    rows = _subtract_mean(rows, support.weights)
    time, values = rows[:, -1:], rows[:, :-1]
    time = time / (np.abs(time).max(initial=0) or 1)
    # Subtract the linear trend, whose rounding error would otherwise exceed the residual of a good fit.
    residuals = values - time * (support.weights @ (time * values)) / (
        (support.weights @ time**2).item() or 1
    )
    return _preserve_sums(
        support, time, time**2, residuals, time * residuals, np.square(residuals).sum(axis=1)
    )


def one_center(points: ArrayLike, weights: ArrayLike | None = None) -> Subset:
    """Return the two endpoints of collinear points, with their own weights. One is the farthest from any centre.

    As in `Coreset.cost`, a weight counts copies of a point and does not multiply its distance. Raises
    `InvalidInputError` if the points are not collinear.
    """
    rows, support = _drop_zero_weights(_validate_columns(points, "points"), weights)
    if not len(rows):
        return support
    positions = rows[:, np.ptp(rows, axis=0).argmax()]
    low, high = positions.argmin(), positions.argmax()
    length = positions[high] - positions[low]
    fractions = (positions - positions[low]) / (length or 1)
    deviations = np.abs(rows - rows[low] - np.outer(fractions, rows[high] - rows[low])).max(axis=1)
    if deviations.max() > 1e-10 * length + 8 * np.spacing(np.abs(rows).max()):
        raise InvalidInputError(
            f"points are not on one line: row {support.indices[deviations.argmax()]} deviates by "
            f'{deviations.max():.3g}; pass one column, or cluster with objective="k-center"'
        )
    endpoints = np.unique([low, high])
    return Subset(support.indices[endpoints], support.weights[endpoints])


def _validate_columns(values: ArrayLike, name: str) -> np.ndarray:
    array = as_numeric_array(values, name)
    return validate_finite_matrix(array[:, None] if array.ndim == 1 else array, name)


def _append_columns(points: ArrayLike, values: ArrayLike, name: str) -> np.ndarray:
    left, right = _validate_columns(points, "points"), _validate_columns(values, name)
    if len(left) != len(right):
        raise InvalidInputError(
            f"{name} has {len(right)} rows, but points has {len(left)}; pass one for each point"
        )
    return np.hstack([left, right])


def _drop_zero_weights(rows: np.ndarray, weights: ArrayLike | None) -> tuple[np.ndarray, Subset]:
    """Return the rows of positive weight, and their indices and weights."""
    values = np.ones(len(rows)) if weights is None else validate_weights(weights, "weights", len(rows))
    indices = np.flatnonzero(values)
    return rows if len(indices) == len(rows) else rows[indices], Subset(indices, values[indices])


def _subtract_mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return rows - (weights / weights.sum()) @ rows


def _preserve_sums(support: Subset, *columns: np.ndarray) -> Subset:
    """Preserve the total weight and the weighted sum of each column."""
    terms = np.column_stack([np.ones(len(support.weights)), *columns])
    if not _needs_reduction(support, terms.shape[1]):
        return support
    terms *= support.weights[:, None]
    return _reduce_rows(support, terms.shape[1], lambda indices, factors: factors @ terms[indices])


def _preserve_products(rows: np.ndarray, support: Subset, *, intercept: bool) -> Subset:
    """Preserve the weighted sum of each product of two columns."""
    if intercept:
        rows = np.column_stack([np.ones(len(rows)), _subtract_mean(rows, support.weights)])
    sum_count = rows.shape[1] * (rows.shape[1] + 1) // 2 + 1
    if not _needs_reduction(support, sum_count):
        return support
    # An orthonormal basis of the columns has the same valid subsets, and does not square the condition number.
    basis = np.ascontiguousarray(qr(rows * np.sqrt(support.weights)[:, None], mode="economic")[0])
    upper_triangle = np.triu_indices(rows.shape[1])

    def compute_sums(indices: np.ndarray, factors: np.ndarray) -> np.ndarray:
        block = basis[indices]
        # Preserving the factors' sum bounds each factor, so none can amplify the rounding error of a light row.
        return np.append(((block.T * factors) @ block)[upper_triangle], factors.sum())

    return _reduce_rows(support, sum_count, compute_sums)


def _needs_reduction(support: Subset, sum_count: int) -> bool:
    """Return whether there are more rows than sums to preserve. If so, `sum_count` must be within MAX_SUMS."""
    if len(support.indices) > sum_count > MAX_SUMS:
        raise ProblemTooLargeError(
            f"too many columns: the subset would have {sum_count} rows, and the limit is {MAX_SUMS}; "
            "select or project the columns first"
        )
    return len(support.indices) > sum_count


def _reduce_rows(
    support: Subset, sum_count: int, compute_sums: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Subset:
    """Halve the rows until at most `sum_count` remain. `compute_sums(indices, factors)` returns the sums."""
    indices, factors = np.arange(len(support.indices)), np.ones(len(support.indices))
    while len(indices) > sum_count:
        groups = np.array_split(np.arange(len(indices)), min(2 * sum_count, len(indices)))
        group_sums = np.array([compute_sums(indices[group], factors[group]) for group in groups])
        factors = factors * np.repeat(
            _compute_caratheodory_factors(group_sums), [len(group) for group in groups]
        )
        indices, factors = indices[factors > 0], factors[factors > 0]
    return Subset(support.indices[indices], support.weights[indices] * factors)


def _compute_caratheodory_factors(vectors: np.ndarray) -> np.ndarray:
    """Return non-negative factors that preserve the sum of the (n, m) `vectors`. At most m are nonzero."""
    column_norms = np.abs(vectors).sum(axis=0)
    vectors = vectors / np.where(column_norms > 0, column_norms, 1)
    initial_masses = np.maximum(np.abs(vectors).sum(axis=1), np.finfo(float).tiny)
    # Moving mass along these directions changes no sum, whatever the rank of the vectors.
    null_space = np.asfortranarray(qr(vectors / initial_masses[:, None])[0][:, vectors.shape[1] :])
    masses = initial_masses.copy()
    while True:
        # With this sign the total mass never grows, which avoids cancellation between large terms.
        direction = null_space[:, 0] if null_space[:, 0].sum() >= 0 else -null_space[:, 0]
        decreasing = np.flatnonzero(direction > 1e-100)
        eliminated = decreasing[(masses[decreasing] / direction[decreasing]).argmin()]
        masses = np.maximum(masses - masses[eliminated] / direction[eliminated] * direction, 0)
        masses[eliminated] = 0
        if null_space.shape[1] == 1:
            return masses / initial_masses
        # A Householder reflection leaves only the first direction with a component on the eliminated vector.
        # That direction is then dropped.
        reflector = null_space[eliminated] / np.linalg.norm(null_space[eliminated])
        reflector[0] += np.copysign(1, reflector[0])
        null_space = dger(
            -1 / abs(reflector[0]),
            null_space @ reflector,
            reflector[1:],
            a=null_space[:, 1:],
            overwrite_a=True,
        )
        null_space[eliminated] = 0
