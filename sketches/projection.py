"""A seeded random projection to fewer dimensions (Johnson and Lindenstrauss).

A projection to m dimensions preserves a squared distance in expectation, with a relative error of about sqrt(2 / m).
"""

from functools import lru_cache

import numpy as np

from sketches.hashing import RandomStream, generate_random_words
from sketches.jit import kernel


@lru_cache(maxsize=4)
def build_projection_matrix(dim: int, size: int, seed: int) -> np.ndarray:
    """Return a (dim, size) matrix of uniform entries. Entries of ±1 would map some integer vectors to zero."""
    words = generate_random_words(seed, RandomStream.PROJECTION, dim * size)
    centered = (words >> np.uint64(48)).astype(np.float64) - 32767.5
    return (centered * (np.sqrt(3 / size) / 32768)).astype(np.float32).reshape(dim, size)


@kernel
def _multiply_rows(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Multiply in a fixed order. BLAS rounding depends on the batch, so a deletion would not cancel its insertion."""
    product = np.zeros((len(rows), matrix.shape[1]))
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            value = np.float64(rows[row, column])
            for target in range(matrix.shape[1]):
                product[row, target] += value * matrix[column, target]
    return product


def project_rows(rows: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the (n, size) float64 projections of (n, dim) `rows`."""
    return _multiply_rows(np.array(rows, order="C"), build_projection_matrix(rows.shape[1], size, seed))


@lru_cache(maxsize=4)
def _compute_pseudoinverse(dim: int, size: int, seed: int) -> np.ndarray:
    return np.linalg.pinv(build_projection_matrix(dim, size, seed).astype(np.float64))


def lift_rows(projected: np.ndarray, dim: int, seed: int) -> np.ndarray:
    """Return the shortest (n, dim) vectors that have these (n, size) projections."""
    return projected @ _compute_pseudoinverse(dim, projected.shape[1], seed)
