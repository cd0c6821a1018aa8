"""Plain NumPy versions of what the kernels compute, and test data."""

import numpy as np

OBJECTIVE_POWERS = {"k-median": 1, "k-means": 2}


def compute_squared_distances(points, centers):
    return ((points[:, None, :] - centers[None, :, :]) ** 2).sum(axis=2)


def compute_cost(points, weights, centers, objective):
    return weights @ compute_squared_distances(points, centers).min(axis=1) ** (
        OBJECTIVE_POWERS[objective] / 2
    )


def generate_groups(sizes, dim, seed=0, spread=100.0):
    """Return points from unit-variance Gaussian groups of the given sizes, and the groups' centres."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(-spread, spread, (len(sizes), dim))
    return np.repeat(centers, sizes, axis=0) + rng.normal(size=(sum(sizes), dim)), centers
