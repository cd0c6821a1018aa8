"""True costs on the full data, in plain NumPy, and the offline solutions that summaries are compared with."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from sklearn.cluster import KMeans, kmeans_plusplus

from benchmarks.models import K, iterate_batches
from sketches import Coreset, Sketch

POWERS = {"k-median": 1, "k-means": 2}
BLOCK_SIZE = 4_096  # points whose distances stay in cache
SEARCH_SEEDS = (1_000, 1_001, 1_002)  # none of the seeds that are scored
REFINEMENT_STEPS = 12
MAX_HIGH_EFFORT_DIM = 64  # above this dimension, more effort takes minutes


class Scorer:
    """Weighted points, centred and in float64 to limit cancellation in the expanded square."""

    def __init__(self, points: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.origin = np.median(points[:: 1 + len(points) // BLOCK_SIZE], axis=0).astype(np.float64)
        self.rows = points - self.origin
        self.norms = np.einsum("ij,ij->i", self.rows, self.rows)
        self.weights = np.ones(len(points)) if weights is None else weights

    def _compute_distance_blocks(self, centers: np.ndarray) -> Iterator[np.ndarray]:
        """Squared distances less each point's own norm, as (centres, points)."""
        shifted_centers = centers - self.origin
        scaled_centers, norms = -2 * shifted_centers, (shifted_centers**2).sum(axis=1, keepdims=True)
        for block_rows in iterate_batches(len(self.rows), BLOCK_SIZE):
            block = scaled_centers @ self.rows[block_rows].T
            block += norms
            yield block

    def compute_cost(self, centers: np.ndarray, objective: str) -> float:
        minima = np.concatenate([block.min(axis=0) for block in self._compute_distance_blocks(centers)])
        return float(self.weights @ np.maximum(minima + self.norms, 0) ** (POWERS[objective] / 2))

    def refine_centers(self, centers: np.ndarray, objective: str) -> np.ndarray:
        """One step of Lloyd's algorithm, or of Weiszfeld's for k-median."""
        nearest = [
            (block.argmin(axis=0), block.min(axis=0)) for block in self._compute_distance_blocks(centers)
        ]
        labels, minima = map(np.concatenate, zip(*nearest, strict=True))
        step_weights = self.weights
        if objective == "k-median":
            distances = np.sqrt(np.maximum(minima + self.norms, 0))
            step_weights = step_weights / np.maximum(distances, 1e-9 * distances.mean())
        members = csr_array((step_weights, labels, np.arange(len(labels) + 1)), (len(labels), len(centers))).T
        totals = members.sum(axis=1)[:, None]
        means = members @ self.rows / np.where(totals > 0, totals, 1) + self.origin
        return np.where(totals > 0, means, centers)


def find_probe_centers(X: np.ndarray) -> dict[str, list[np.ndarray]]:
    """For each objective, ten sets of centres from very good to poor."""
    full_scorer, rng = Scorer(X), np.random.default_rng(0)
    large_sketch = Sketch(X.shape[1], dtype="float32", max_k=4 * K, seed=SEARCH_SEEDS[0])
    large_sketch.insert(X, np.arange(len(X)))
    coreset = large_sketch.coreset()
    points, weights = np.asarray(coreset.points, np.float64), coreset.weights
    baseline_centers = [
        KMeans(K, random_state=0).fit(points, sample_weight=weights).cluster_centers_,
        *(kmeans_plusplus(points, K, sample_weight=weights, random_state=seed)[0] for seed in range(3)),
        *(X[rng.choice(len(X), K, replace=False)].astype(np.float64) for _ in range(2)),
    ]
    return {
        objective: [*_search_centers(full_scorer, coreset, objective), *baseline_centers]
        for objective in POWERS
    }


def _search_centers(full_scorer: Scorer, coreset: Coreset, objective: str) -> list[np.ndarray]:
    effort = 4 if coreset.points.shape[1] <= MAX_HIGH_EFFORT_DIM else 1
    solutions = [coreset.cluster(K, objective, seed=seed, effort=effort).centers for seed in SEARCH_SEEDS]
    best = min(solutions, key=lambda centers: full_scorer.compute_cost(centers, objective))
    for _ in range(REFINEMENT_STEPS):
        best = full_scorer.refine_centers(best, objective)
    return [best, *solutions]
