"""The points of a sample that are nearest to the centre of their cluster."""

from typing import NamedTuple

import numpy as np

from sketches.clustering.result import Clustering
from sketches.coresets.sample import WeightedSample
from sketches.errors import InvalidInputError
from sketches.validation import validate_integer


class TypicalPoints(NamedTuple):
    """Points of one cluster, in ascending order of distance."""

    points: np.ndarray  # shape (n, dim)
    distances: np.ndarray  # shape (n,): to the cluster's centre
    ids: np.ndarray | None  # shape (n,); see `sketches.ids`


def find_typical_points(sample: WeightedSample, result: Clustering, count: int) -> dict[int, TypicalPoints]:
    """Return, by cluster id, the `count` rows of `sample` in each cluster of `result` that are nearest to its centre.

    Raises:
        InvalidInputError: `count` is not a positive integer, or `result` is not a clustering of such points.
    """
    count = validate_integer(count, "the number of typical points", 1)
    if not isinstance(result, Clustering):
        raise InvalidInputError(
            f"result must be a Clustering, not {type(result).__name__}: pass what cluster() or evaluate() returned"
        )
    labels, distances = result.assign(sample.stored_points, sample.groups, sample.ids)
    order = np.lexsort((distances, labels))
    starts, ends = (np.searchsorted(labels[order], result.ids, side) for side in ("left", "right"))
    typical = {}
    for cluster_id, start, end in zip(result.ids.tolist(), starts.tolist(), ends.tolist(), strict=True):
        rows = order[start : min(start + count, end)]
        typical[cluster_id] = TypicalPoints(sample.get_points(rows), distances[rows], sample.get_ids(rows))
    return typical
