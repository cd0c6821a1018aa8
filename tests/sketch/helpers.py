import numpy as np
from scipy.spatial.distance import cdist

from sketches import Sketch


def build_sketch(X, ids=None, **options):
    sketch = Sketch(np.shape(X)[1], **options)
    sketch.insert(X, ids)
    return sketch


def generate_blobs(rng, n, dim, groups=10):
    return rng.normal(0, 10, (groups, dim))[rng.integers(groups, size=n)] + rng.normal(0, 1, (n, dim))


def sort_rows(X):
    return X[np.lexsort(X.T)]


def measure_distortion(coreset, X, k=20):
    """Return the largest relative error in k-median cost, over the coreset's solution and four random ones."""
    rng = np.random.default_rng(0)
    solutions = [coreset.cluster(k).centers, *(X[rng.choice(len(X), k)] for _ in range(4))]
    return max(abs(coreset.cost(centers) / cdist(X, centers).min(axis=1).sum() - 1) for centers in solutions)
