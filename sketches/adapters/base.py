"""A sketch with its latest clustering, for interfaces whose labels are the integers 0 to k - 1."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sketches.clustering.result import Clustering
from sketches.limits import MAX_K
from sketches.sketch import Sketch
from sketches.validation import get_objective_power, validate_integer

DEFAULT_MAX_K = 20

type ClusterCount = int | Literal["auto"]


def validate_parameters(n_clusters: Any, objective: str) -> tuple[ClusterCount, str]:
    """Return an estimator's `n_clusters` and `objective`, so that an error appears before the stream is read.

    Raises:
        InvalidInputError: One of them is invalid.
    """
    get_objective_power(objective)
    if n_clusters == "auto":
        return "auto", objective
    return validate_integer(n_clusters, 'n_clusters, unless "auto",', 1, MAX_K), objective


class LabelledClustering(NamedTuple):
    """A clustering whose clusters have consecutive labels."""

    clustering: Clustering
    label_rows: np.ndarray  # for each label, the row of its cluster in `clustering`
    parameters: tuple[ClusterCount, str]  # the k and objective that it was solved for
    revision: int  # the revision of the sketch that it was solved on

    @property
    def centers(self) -> np.ndarray:
        """The (k, dim) centres, by label."""
        return self.clustering.centers[self.label_rows]

    def predict_labels(self, X: np.ndarray) -> np.ndarray:
        """Return the (n,) labels of the nearest centres of the (n, dim) points `X`."""
        labels = np.argsort(self.label_rows)  # by row
        return replace(self.clustering, ids=labels).predict(X)


class IncrementalModel:
    """Solves on demand, starting from the previous solution. A cluster keeps its label while it exists.

    Args:
        dim: The number of coordinates in a point.
        k: The initial cluster count, which the default `max_k` accommodates.
        max_k, options: The options of `Sketch`.
    """

    def __init__(self, dim: int, k: ClusterCount, max_k: int | None, **options: Any) -> None:
        if max_k is None:
            max_k = DEFAULT_MAX_K if k == "auto" else max(DEFAULT_MAX_K, k)
        self.sketch = Sketch(dim, max_k=max_k, weighted=True, **options)
        self.solution: LabelledClustering | None = None

    def refresh_solution(self, parameters: tuple[ClusterCount, str]) -> LabelledClustering:
        """Return the clustering of the current sketch for a k and an objective, solving only if necessary."""
        previous, revision = self.solution, self.sketch.revision
        if previous and (previous.parameters, previous.revision) == (parameters, revision):
            return previous
        clustering = self._solve(parameters, previous.clustering if previous else None)
        rows_by_id = {cluster_id: row for row, cluster_id in enumerate(clustering.ids.tolist())}
        previous_ids = (
            previous.clustering.ids[previous.label_rows].tolist()[: len(rows_by_id)] if previous else []
        )
        label_rows = np.full(len(rows_by_id), -1)
        label_rows[: len(previous_ids)] = [rows_by_id.pop(cluster_id, -1) for cluster_id in previous_ids]
        label_rows[label_rows < 0] = list(rows_by_id.values())  # new clusters get the unused labels
        self.solution = LabelledClustering(clustering, label_rows, parameters, revision)
        return self.solution

    def _solve(self, parameters: tuple[ClusterCount, str], previous: Clustering | None) -> Clustering:
        return self.sketch.cluster(*parameters, seed=self.sketch.settings.seed, previous=previous)
