"""BICO: Fichtenberger, Gillé, Schmidt, Schwiegelshohn and Sohler, ESA 2013.

A point joins a clustering feature whose reference point is within that feature's radius, unless the feature's
cost would exceed a threshold T. Otherwise it opens a feature, one level below the full features that cover it.
The squared radius at level i is T / 2^(i+3). When there are too many features, T doubles and they are reinserted.

The paper proves a (1+ε) coreset for k-means, at a size exponential in the dimension. Here the size is a parameter,
and features are searched in one leaf of a tree of hyperplanes instead of among a parent's children, which keeps
the time per point nearly constant. At any size, the weight, the mean and the 1-means cost are preserved exactly.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from sketches.redo_log import Step
from sketches.summaries.features import (
    ClusteringFeatures,
    FeatureSummary,
    PointGroups,
    compute_squared_distance,
    fastmath_inlined,
    fastmath_kernel,
    join_feature,
    open_feature,
)

TOP_RADIUS = 1 / 16  # the squared radius at the top level, as a fraction of the threshold
POWER_ITERATIONS = 3


class HyperplaneTree(NamedTuple):
    """A binary space partition of the features' reference points. Node 0 is the root."""

    normals: np.ndarray
    offsets: np.ndarray  # a point whose projection on the normal exceeds this goes to the second child
    children: np.ndarray  # the first of two adjacent children, or 0 in a leaf
    members: np.ndarray  # the features in each leaf
    member_counts: np.ndarray
    radii: np.ndarray  # the squared radius of each feature
    node_count: np.ndarray  # (1,)
    scratch: np.ndarray  # the projections of a leaf's members during a split


class Bico(FeatureSummary):
    """The fastest summary for k-means on an insert-only stream. See `Summary` for the arguments.

    >>> summary = Bico(dim=1)
    >>> summary.insert([[0], [2], [9]])
    >>> summary.cluster(2, "k-means").cost
    2.0
    """

    method = "bico"
    _index: HyperplaneTree

    def _initialize_state(self) -> None:
        super()._initialize_state()
        capacity, width = self._features.references.shape
        leaf_size = 16 if width <= 8 else 32  # in more dimensions, a hyperplane separates more neighbours
        max_nodes = 2 * (capacity // (leaf_size // 4)) + 3
        self._index = HyperplaneTree(
            normals=np.zeros((max_nodes, width)),
            offsets=np.zeros(max_nodes),
            children=np.zeros(max_nodes, np.uint32),
            members=np.zeros((max_nodes, leaf_size), np.uint32),
            member_counts=np.zeros(max_nodes, np.int32),
            radii=np.zeros(capacity),
            node_count=np.ones(1, np.int64),
            scratch=np.zeros(leaf_size),
        )

    def _clear_features(self) -> None:
        super()._clear_features()
        tree = self._index
        tree.children[:], tree.member_counts[:], tree.node_count[0] = 0, 0, 1

    def _add_groups(self, groups: PointGroups, cursor: np.ndarray, limit: int) -> list[Step]:
        state = self._features, self._index, self._join_costs, self._feature_count
        return [partial(_insert_groups, *state, limit, self._threshold, groups, cursor)]


@fastmath_inlined
def _project_row(rows: np.ndarray, row: int, normals: np.ndarray, node: int) -> float:
    projection = 0.0
    for column in range(rows.shape[1]):
        projection += rows[np.uint64(row), column] * normals[node, column]
    return projection


@fastmath_kernel
def _insert_groups(
    features: ClusteringFeatures,
    tree: HyperplaneTree,
    join_costs: np.ndarray,
    feature_count: np.ndarray,
    limit: int,
    threshold: float,
    groups: PointGroups,
    cursor: np.ndarray,
) -> None:
    rows, count = groups.means, feature_count[0]
    if count > limit:
        return
    end = len(rows)
    for row in range(cursor[0], len(rows)):
        node = np.uint32(0)
        while tree.children[node]:
            is_second = _project_row(rows, row, tree.normals, node) > tree.offsets[node]
            node = np.uint32(tree.children[node] + is_second)
        weight, max_cost = groups.weights[row], threshold - groups.scatters[row]
        nearest, min_squared = -1, np.inf
        for slot in range(tree.member_counts[node]):
            feature = tree.members[node, slot]
            squared = compute_squared_distance(rows, row, features.references, feature)
            fits = (squared <= tree.radii[feature]) & (
                features.squares[feature] + weight * squared <= max_cost
            )
            candidate = squared if fits | (squared == 0) else np.inf
            nearest, min_squared = (
                (int(feature), candidate) if candidate < min_squared else (nearest, min_squared)
            )
        if nearest >= 0:
            join_feature(features, nearest, groups, row, min_squared)
            continue

        radius = TOP_RADIUS * threshold
        for slot in range(tree.member_counts[node]):
            feature = tree.members[node, slot]
            squared = compute_squared_distance(rows, row, features.references, feature)
            min_squared = min(min_squared, squared)
            if squared <= tree.radii[feature]:
                radius = min(radius, tree.radii[feature] / 2)
        open_feature(features, count, groups, row)
        tree.radii[count], join_costs[count] = radius, min_squared * max(weight, 1 / TOP_RADIUS)
        tree.members[node, tree.member_counts[node]] = count
        tree.member_counts[node] += 1
        count += 1
        if tree.member_counts[node] == tree.members.shape[1]:
            _split_leaf(features.references, tree, node)
        if count > limit:
            end = row + 1
            break
    cursor[0], feature_count[0] = end, count


@fastmath_kernel
def _split_leaf(references: np.ndarray, tree: HyperplaneTree, node: int) -> None:
    """Split a full leaf across its principal axis, at the widest gap between its first and third quartiles."""
    members, projections, normal = tree.members[node], tree.scratch, tree.normals[node]
    count, dim = len(members), len(normal)
    for slot in range(count):
        projections[slot] = compute_squared_distance(references, members[slot], references, members[0])
    for _ in range(POWER_ITERATIONS):
        mean, max_component = 0.0, 0.0
        for slot in range(count):
            mean += projections[slot] / count
        for column in range(dim):
            normal[column] = 0.0
        for slot in range(count):
            for column in range(dim):
                offset = references[members[slot], column] - references[members[0], column]
                normal[column] += (projections[slot] - mean) * offset
        for column in range(dim):
            max_component = max(max_component, abs(normal[column]))
        for column in range(dim):
            normal[column] = normal[column] / max_component if 0 < max_component < np.inf else 1.0
        for slot in range(count):
            projections[slot] = _project_row(references, members[slot], tree.normals, node)

    for slot in range(1, count):  # insertion sort
        index = slot
        while index and projections[index - 1] > projections[index]:
            projections[index - 1], projections[index] = projections[index], projections[index - 1]
            members[index - 1], members[index] = members[index], members[index - 1]
            index -= 1
    split = count // 2
    for slot in range(count // 4, count - count // 4 + 1):
        if projections[slot] - projections[slot - 1] > projections[split] - projections[split - 1]:
            split = slot
    first_child = tree.node_count[0]
    tree.node_count[0] += 2
    tree.children[node], tree.offsets[node] = first_child, (projections[split - 1] + projections[split]) / 2
    for slot in range(count):
        child = first_child + (slot >= split)
        tree.members[child, tree.member_counts[child]] = members[slot]
        tree.member_counts[child] += 1
