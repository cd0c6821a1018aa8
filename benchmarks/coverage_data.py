"""The generated data sets of the coverage sweep. Each has enough distinct points to saturate a default sketch."""

from collections.abc import Callable

import numpy as np

from benchmarks.measuring import generate_mixture

ROW_COUNT = 120_000
REPEATED_ROW_COUNT = 400_000  # for data sets with many copies


def _draw_zipf_indices(rng: np.random.Generator, value_count: int, row_count: int) -> np.ndarray:
    frequencies = 1 / np.arange(1, value_count + 1)
    return rng.choice(value_count, row_count, p=frequencies / frequencies.sum())


def _generate_binary(rng: np.random.Generator) -> np.ndarray:
    return rng.random((REPEATED_ROW_COUNT, 24)) < np.linspace(0.03, 0.4, 24)


def _generate_small_integers(rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(np.linspace(0.3, 3, 7), (REPEATED_ROW_COUNT, 7))


def _generate_one_hot(rng: np.random.Generator) -> np.ndarray:
    return np.hstack([np.eye(size)[_draw_zipf_indices(rng, size, ROW_COUNT)] for size in range(3, 10)])


def _generate_pixel_lattice(rng: np.random.Generator) -> np.ndarray:
    colors = rng.uniform(0, 63, (12, 3))[rng.integers(12, size=REPEATED_ROW_COUNT)]
    return np.rint(rng.laplace(colors, 3)).clip(0, 63).astype(int)


def _generate_zipf_copies(rng: np.random.Generator) -> np.ndarray:
    return generate_mixture(ROW_COUNT, 8)[_draw_zipf_indices(rng, ROW_COUNT, REPEATED_ROW_COUNT)]


def _generate_repeated_locations(rng: np.random.Generator) -> np.ndarray:
    towns = rng.integers(40, size=ROW_COUNT)
    locations = rng.laplace(rng.uniform(0, 1_000, (40, 2))[towns], rng.lognormal(2.5, 0.8, (40, 1))[towns])
    popularity = rng.lognormal(0, 2, ROW_COUNT)
    return locations[rng.choice(ROW_COUNT, REPEATED_ROW_COUNT, p=popularity / popularity.sum())].round(1)


def _generate_sparse_counts(rng: np.random.Generator) -> np.ndarray:
    return rng.geometric(0.3, (ROW_COUNT, 20)) * (rng.random((ROW_COUNT, 20)) < 0.2)


def _generate_embeddings(rng: np.random.Generator) -> np.ndarray:
    row_count, dim = ROW_COUNT // 2, 64
    topics = rng.standard_normal((100, dim))[rng.integers(100, size=row_count)]
    vectors = (rng.standard_normal((row_count, dim)) + 0.5 * topics) * np.arange(1, dim + 1) ** -0.4
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _generate_far_groups(rng: np.random.Generator) -> np.ndarray:
    groups = [
        rng.normal(rng.normal(0, distance, 5), 2, (rng.integers(2, 200), 5))
        for distance in np.geomspace(30, 3_000, 12)
    ]
    return np.concatenate([rng.standard_normal((ROW_COUNT, 5)), *groups])


GENERATORS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "binary": _generate_binary,
    "small-integers": _generate_small_integers,
    "one-hot": _generate_one_hot,
    "pixel-lattice": _generate_pixel_lattice,
    "zipf-copies": _generate_zipf_copies,
    "repeated-locations": _generate_repeated_locations,
    "sparse-counts": _generate_sparse_counts,
    "student-t": lambda rng: rng.standard_t(3, (ROW_COUNT, 6)),
    "lognormal": lambda rng: rng.lognormal(0, 1.2, (ROW_COUNT, 4)),
    "embeddings": _generate_embeddings,
    "gaussian-mixture": lambda rng: generate_mixture(ROW_COUNT, 12),
    "far-groups": _generate_far_groups,
}


def generate_points(kind: str, metric: str) -> np.ndarray:
    """Return the float32 rows of the data set `kind`, made valid for `metric`.

    For "cosine", zero vectors are dropped. For "haversine", the rows are projected on two random directions and
    mapped into the ranges of longitude and latitude, which keeps copies identical.
    """
    rng = np.random.default_rng(0)
    points = GENERATORS[kind](rng).astype(np.float32)
    if metric == "cosine":
        return points[points.any(axis=1)]
    if metric == "haversine":
        projected = np.einsum("ij,jk->ik", points, rng.standard_normal((points.shape[1], 2)))
        standardized = (projected - projected.mean(axis=0)) / projected.std(axis=0)
        return (np.tanh(standardized / 4) * (180, 90)).astype(np.float32)
    return points
