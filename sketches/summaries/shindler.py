"""Streaming k-means: Shindler, Wong and Meyerson, "Fast and Accurate k-means For Large Datasets", NIPS 2011.

This is online facility location. A point opens a facility with probability (its cost to the nearest facility) / f,
and otherwise joins that facility. When there are more than k log n facilities, f doubles, and the facilities move
to their centres of mass and are reinserted. The nearest facility is searched along one random projection.

The paper proves a constant approximation factor for well-separated data, not a (1+ε) coreset. It examines the two
facilities adjacent to the point's projection. Those seldom include the nearest one, so this implementation
examines up to SEARCH_WIDTH on each side.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from sketches.redo_log import Step
from sketches.summaries.features import (
    ClusteringFeatures,
    FeatureSummary,
    PointGroups,
    compute_squared_distance,
    fastmath_kernel,
    join_feature,
    open_feature,
)

SEARCH_WIDTH = 64


class ProjectionIndex(NamedTuple):
    """The facilities, sorted by their projections on a unit vector."""

    direction: np.ndarray
    projections: np.ndarray
    facilities: np.ndarray


class Shindler(FeatureSummary):
    """The smallest summary: beyond `size` points, max_k·log2(n) facilities. See `Summary` for the arguments."""

    method = "shindler"
    _index: ProjectionIndex

    def _initialize_state(self) -> None:
        super()._initialize_state()
        capacity, width = self._features.references.shape
        direction = self._rng.standard_normal(width)
        self._index = ProjectionIndex(
            direction / np.linalg.norm(direction), np.zeros(capacity), np.zeros(capacity, np.uint32)
        )

    def _get_feature_limit(self) -> int:
        if not self._threshold:
            return self.size
        return min(self.size, self.max_k * math.ceil(math.log2(self.count + 2)))

    def _add_groups(self, groups: PointGroups, cursor: np.ndarray, limit: int) -> list[Step]:
        max_costs = self._threshold * self._rewind_rng().random(len(groups.weights))
        state = self._features, self._index, self._join_costs, self._feature_count
        return [self._save_rng, partial(_insert_groups, *state, limit, max_costs, groups, cursor)]


@fastmath_kernel
def _insert_groups(
    features: ClusteringFeatures,
    index: ProjectionIndex,
    join_costs: np.ndarray,
    feature_count: np.ndarray,
    limit: int,
    max_costs: np.ndarray,
    groups: PointGroups,
    cursor: np.ndarray,
) -> None:
    rows, projections, facilities, count = groups.means, index.projections, index.facilities, feature_count[0]
    if count > limit:
        return
    end = len(rows)
    for row in range(cursor[0], len(rows)):
        projection = 0.0
        for column in range(rows.shape[1]):
            projection += rows[row, column] * index.direction[column]
        rank, remaining = 0, count
        while remaining:  # branch-free binary search
            half = remaining // 2
            rank += (remaining - half) * (projections[rank + half] < projection)
            remaining = half
        nearest, min_squared = -1, np.inf
        for offset in range(SEARCH_WIDTH):
            has_candidate = False
            for slot in (rank + offset, rank - 1 - offset):
                if 0 <= slot < count and (projections[slot] - projection) ** 2 < min_squared:
                    has_candidate = True
                    squared = compute_squared_distance(rows, row, features.references, facilities[slot])
                    if squared < min_squared:
                        nearest, min_squared = int(facilities[slot]), squared
            if not has_candidate:
                break
        if nearest >= 0 and groups.weights[row] * min_squared <= max_costs[row]:
            join_feature(features, nearest, groups, row, min_squared)
            continue

        open_feature(features, count, groups, row)
        join_costs[count] = groups.weights[row] * min_squared
        for slot in range(count, rank, -1):
            projections[slot], facilities[slot] = projections[slot - 1], facilities[slot - 1]
        projections[rank], facilities[rank] = projection, count
        count += 1
        if count > limit:
            end = row + 1
            break
    cursor[0], feature_count[0] = end, count
