"""Clustering features: the count, sum and sum of squares of a group of points.

Both sums are of offsets from the group's first point, so data far from zero loses no precision.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sketches.coresets.coreset import CentroidCoreset
from sketches.jit import compile_kernel
from sketches.redo_log import Step, plan_assignment
from sketches.space import EARTH_RADIUS_KM
from sketches.summaries.base import Summary

# No value is ever subtracted again, so the compiler may reorder sums, which lets it vectorize them.
fastmath_kernel: Callable[..., Any] = partial(compile_kernel, fastmath={"reassoc", "contract"}, _nrt=False)
fastmath_inlined: Callable[[Any], Any] = partial(fastmath_kernel, forceinline=True)


class ClusteringFeatures(NamedTuple):
    """One row per feature. `sums` and `squares` are of offsets from `references`."""

    references: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray


class PointGroups(NamedTuple):
    """The input that is added to features: single points, or earlier features."""

    means: np.ndarray
    weights: np.ndarray
    scatters: np.ndarray  # the weighted sum of squared distances to the mean


@fastmath_inlined
def compute_squared_distance(left: np.ndarray, left_row: int, right: np.ndarray, right_row: int) -> float:
    """Return the squared distance between `left[left_row]` and `right[right_row]`."""
    squared = 0.0
    for column in range(left.shape[1]):
        difference = left[np.uint64(left_row), column] - right[np.uint64(right_row), column]
        squared += difference * difference
    return squared


@fastmath_inlined
def open_feature(features: ClusteringFeatures, feature: int, groups: PointGroups, group: int) -> None:
    """Initialize row `feature` of `features` with row `group` of `groups`."""
    for column in range(groups.means.shape[1]):
        features.references[feature, column], features.sums[feature, column] = (
            groups.means[group, column],
            0.0,
        )
    features.counts[feature], features.squares[feature] = groups.weights[group], groups.scatters[group]


@fastmath_inlined
def join_feature(
    features: ClusteringFeatures, feature: int, groups: PointGroups, group: int, squared_distance: float
) -> None:
    """Add row `group` of `groups` to row `feature` of `features`, whose reference is at `squared_distance`."""
    weight, target, source = groups.weights[group], np.uint64(feature), np.uint64(group)
    for column in range(groups.means.shape[1]):
        offset = groups.means[source, column] - features.references[target, column]
        features.sums[target, column] += weight * offset
    features.counts[feature] += weight
    features.squares[feature] += groups.scatters[group] + weight * squared_distance


class FeatureSummary(Summary):
    """Clustering features that are rebuilt with twice the cost threshold whenever there are too many."""

    _index: tuple[np.ndarray, ...]  # the subclass's structure for finding the nearest feature

    def _initialize_state(self) -> None:
        width, capacity = self.space.embed(np.ones((1, self.dim))).shape[1], self.size + 1
        self._features = ClusteringFeatures(
            np.zeros((capacity, width)), np.zeros(capacity), np.zeros((capacity, width)), np.zeros(capacity)
        )
        # The cost that each feature would have had to join its neighbour.
        self._join_costs = np.zeros(capacity)
        self._feature_count = np.zeros(1, np.int64)  # an array, so that kernels can update it
        self._threshold = 0.0  # at zero, only equal points share a feature

    def _add_rows(self, rows: np.ndarray, weights: np.ndarray) -> list[Step]:
        groups = PointGroups(np.ascontiguousarray(self.space.embed(rows)), weights, np.zeros(len(rows)))
        return self._continue_insertion(groups, np.zeros(1, np.int64))

    def _continue_insertion(self, groups: PointGroups, cursor: np.ndarray) -> list[Step]:
        limit, continuation = self._get_feature_limit(), partial(self._continue_insertion, groups, cursor)
        if self._feature_count[0] > limit:
            return [self._rebuild_features, continuation]
        if cursor[0] < len(groups.weights):
            return [*self._add_groups(groups, cursor, limit), continuation]
        return []

    def _rebuild_features(self) -> list[Step]:
        join_costs = self._join_costs[: self._feature_count[0]]
        threshold = 2 * self._threshold or float(np.quantile(join_costs, 0.25, method="lower")) or 1e-300
        order = self._rewind_rng().permutation(len(join_costs))
        groups = PointGroups(*(array[order] for array in self._compute_groups()))
        return [
            self._save_rng,
            plan_assignment(self, _threshold=threshold),
            self._clear_features,
            partial(self._add_groups, groups, np.zeros(1, np.int64), len(order)),
        ]

    def _clear_features(self) -> None:
        self._feature_count[0] = 0

    def _compute_groups(self) -> PointGroups:
        references, counts, sums, squares = (array[: self._feature_count[0]] for array in self._features)
        mean_offsets = sums / counts[:, None]
        scatters = np.maximum(squares - np.einsum("ij,ij->i", mean_offsets, sums), 0)
        return PointGroups(references + mean_offsets, counts.copy(), scatters)

    def _build_coreset(self) -> CentroidCoreset:
        means, weights, scatters = self._compute_groups()
        if self.space.spherical:
            # A mean lies inside the sphere. If it is too short to have a direction, use the reference point.
            lengths = np.linalg.norm(means, axis=1, keepdims=True)
            references = self._features.references[: len(means)].copy()
            means = np.divide(means, lengths, out=references, where=lengths > 1e-9)
            scatters = scatters + weights * (1 - lengths[:, 0]) ** 2 * (scatters > 0)
        if self.space.metric == "haversine":
            scatters = scatters * EARTH_RADIUS_KM**2
        return CentroidCoreset(self.space.restore(means), weights, scatters, **self._coreset_options)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self._features, self._join_costs, *self._index))

    def _get_feature_limit(self) -> int:
        return self.size

    @abstractmethod
    def _add_groups(self, groups: PointGroups, cursor: np.ndarray, limit: int) -> list[Step]:
        """Return steps that add groups from `cursor[0]` on, and advance it, until `limit` features are exceeded."""
