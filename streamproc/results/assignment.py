"""Assignment of unvalidated rows to clusters, for both `streamproc assign` and the labels topic."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sketches import Clustering
from sketches.space import MAX_COORDINATE


class ClusterAssignment(NamedTuple):
    """Three arrays of shape (n,). `clusters` and `distances` are undefined where `found` is false."""

    clusters: np.ndarray
    distances: np.ndarray
    found: np.ndarray


def assign_clusters(
    clustering: Clustering,
    X: np.ndarray,
    row_mask: np.ndarray,
    groups: pa.Array | None = None,
    ids: pa.Array | None = None,
) -> ClusterAssignment:
    """Assign each selected row that is a valid point to a cluster.

    Args:
        clustering: The clusters. If there are none, no row is assigned.
        X: Shape (n, dim). Rows that are not finite, or are outside the metric's domain, are not assigned.
        row_mask: Shape (n,). Only rows where it is true are assigned.
        groups: The group of each row, which a fair clustering uses.
        ids: The id of each row, which breaks ties deterministically.
    """
    found = row_mask & bool(len(clustering.ids))
    if len(X) and not -MAX_COORDINATE <= float(X.min()) <= float(X.max()) <= MAX_COORDINATE:
        found &= (np.abs(X, dtype=np.float64) <= MAX_COORDINATE).all(axis=1)
    found[list(clustering.space.find_invalid_rows(X))] = False
    if clustering.group_names is None:
        groups = None
    elif groups is None:
        groups = pa.repeat("", len(X))  # the sketch's default group
    if found.all():
        return ClusterAssignment(*clustering.assign(X, groups, ids), found)
    clusters, distances = np.zeros(len(X), np.int64), np.zeros(len(X))
    if found.any():
        groups, ids = (None if column is None else column.filter(found) for column in (groups, ids))
        clusters[found], distances[found] = clustering.assign(X[found], groups, ids)
    return ClusterAssignment(clusters, distances, found)
