"""Selection of a real point for each cluster, such that deleting that point does not bias the sample.

Applications delete the points that they are shown: a dispatcher serves the order that represents a cluster. If
that were always the sample row nearest to the centre, the sample would lose exactly its cheapest rows. So the
representative is the nearest *expendable* row: one that represents only itself, or one in the *reserve*, the
rows with priority below RESERVE_SHARE. Once the reserve is measurably depleted, recovery stops using it to
estimate unobserved weight. A cluster without an expendable row near its centre gives its row of lowest
priority, which is a uniform draw, so that further deletions thin its sample evenly.
"""

import numpy as np

from sketches.clustering.nearest import PointSet, find_source_rows
from sketches.clustering.refinement import Problem, Solution
from sketches.coresets.sample import WeightedSample
from sketches.jit import lean_kernel

RESERVE_SHARE = 1 / 8
MAX_EXPENDABLE_UNOBSERVED_SHARE = 0.1  # of a row's weight


def select_representative_rows(
    sample: WeightedSample, point_indices: np.ndarray, problem: Problem, solution: Solution
) -> np.ndarray:
    """Return, for each of the m centres, the index of a sample row in its cluster.

    An empty cluster gets the nearest row of any cluster.

    Args:
        sample: The n rows to choose from.
        point_indices: Shape (n,). The index of each row in `problem.points`.
        problem: The distinct points of `sample`.
        solution: The centres and the assignment of `problem.points`.
    """
    labels = solution.assignment.labels[point_indices]
    ranks = _rank_rows(sample, labels, solution.assignment.squared_distances[point_indices])
    rows = np.full(len(solution.centers), -1)
    _select_min_ranks(labels, ranks, point_indices, rows)
    is_empty = rows < 0
    if np.count_nonzero(is_empty):
        nearest_points = PointSet(solution.centers[is_empty]).assign(problem.points.rows).labels
        rows[is_empty] = find_source_rows(point_indices)[nearest_points]
    return rows


@lean_kernel
def _select_min_ranks(
    labels: np.ndarray, ranks: np.ndarray, point_indices: np.ndarray, rows: np.ndarray
) -> None:
    """Replace each cluster's -1 in `rows` with its row of lowest rank."""
    for row in range(len(labels)):
        best = rows[labels[row]]
        # Ties go to the last distinct point, whose index depends on its coordinates and not on the row order.
        if (
            best < 0
            or ranks[row] < ranks[best]
            or (ranks[row] == ranks[best] and point_indices[row] >= point_indices[best])
        ):
            rows[labels[row]] = row


def _rank_rows(sample: WeightedSample, labels: np.ndarray, squared_distances: np.ndarray) -> np.ndarray:
    """Return a sort key: expendable rows within their cluster's mean distance, then other rows by priority."""
    if sample.exact or sample.priorities is None:
        return squared_distances
    distances = np.sqrt(squared_distances)
    cluster_weights = np.bincount(labels, sample.weights)[labels]
    mean_distances = np.bincount(labels, sample.weights * distances)[labels] / cluster_weights
    is_expendable = (sample.priorities < RESERVE_SHARE) | (
        sample.unobserved_weights <= MAX_EXPENDABLE_UNOBSERVED_SHARE * sample.weights
    )
    relative_distances = distances / (distances.max() or 1)
    expendable_ranks = np.where(distances <= mean_distances, relative_distances, 4 + relative_distances)
    return np.where(is_expendable, expendable_ranks, 2 + sample.priorities)
