"""Stable cluster ids: a new cluster inherits the id of the previous cluster whose points it contains.

The previous points are not stored, so a previous cluster's membership is inferred from its centre, size and mean
distance. A published record contains all three, so ids survive a restart.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sketches.clustering.distances import Assignment
from sketches.clustering.nearest import PointSet, find_equal_rows
from sketches.clustering.neighbors import assign_approximately, sort_by_label
from sketches.clustering.quantization import MAX_KEY_COUNT
from sketches.clustering.refinement import Problem, Solution
from sketches.errors import InvalidInputError
from sketches.limits import MAX_K
from sketches.space import Space
from sketches.validation import as_numeric_array, validate_coordinates, validate_integer, validate_weights

# These four are multiples of a previous cluster's mean distance.
STATIONARY_RADIUS = 0.1  # a centre that moved less keeps its id, even if constraints give it other points
UNAMBIGUOUS_RADIUS = 0.5  # if every centre moved less, and little towards another, no overlap is computed
CORE_RADIUS = 2.0  # at least half of any cluster is within this distance of its centre
MAX_DISPLACEMENT = 4.0  # how far a cluster may move between two results

MAX_GAP_FRACTION = 0.25  # a cluster may also move this fraction of the distance to the next centre
NOISE_MARGIN = 1.1  # a factor for the noise in a cluster's size and cost
MIN_OVERLAP = 0.25  # the fraction of the smaller cluster that two related clusters share


class Change(NamedTuple):
    """The creation or removal of the cluster whose id is `cluster`."""

    type: Literal["born", "died", "merged", "split"]
    cluster: int
    others: tuple[int, ...] = ()  # the ids that it merged into or split from, largest overlap first


class Previous(NamedTuple):
    """The fields of a previous result that keep cluster ids stable. Values are in the user's units."""

    centers: ArrayLike  # (m, dim)
    ids: ArrayLike  # (m,)
    sizes: ArrayLike  # (m,)
    next_id: int
    mean_distances: ArrayLike  # (m,)


class PreviousClusters(NamedTuple):
    """A validated `Previous`. `sizes` and `mean_distances` are None if the caller gave only centres."""

    centers: np.ndarray
    ids: np.ndarray
    next_id: int
    sizes: np.ndarray | None = None
    mean_distances: np.ndarray | None = None
    reuse_ids: bool = False  # whether the ids of the next result must be its row indices, as `ids` then are

    def enable_id_reuse(self) -> PreviousClusters:
        """Return these clusters with `reuse_ids` set, and the rank of each id as its new id."""
        return self._replace(ids=np.argsort(np.argsort(self.ids)), reuse_ids=True)


class ClusterIdMapping(NamedTuple):
    """The id of each new cluster, the changes since the previous result, and the first unused id."""

    ids: np.ndarray
    changes: list[Change]
    next_id: int


def validate_previous(previous: Previous | ArrayLike | None, space: Space, dim: int) -> PreviousClusters:
    """Validate a `Previous`, an (m, dim) array of centres (which get ids 0 to m - 1), or None.

    Raises `InvalidInputError` if a field has an invalid shape or value, or there are more than MAX_K centres.
    """
    raw_centers = previous.centers if isinstance(previous, Previous) else previous
    centers = validate_coordinates([] if raw_centers is None else raw_centers, "previous", space, dim)
    count = len(centers)
    if count > MAX_K:
        raise InvalidInputError(f"previous has {count} centres; pass at most {MAX_K}")
    if not isinstance(previous, Previous):
        return PreviousClusters(centers, np.arange(count), count)
    ids = as_numeric_array(previous.ids, "previous.ids")
    if ids.shape != (count,) or (count and (ids.dtype.kind not in "iu" or len(set(ids[ids >= 0])) < count)):
        raise InvalidInputError(
            f"previous.ids must be {count} distinct non-negative integers, one for each centre, "
            f"not {np.array2string(ids, threshold=10)}"
        )
    return PreviousClusters(
        centers,
        ids.astype(np.int64),
        validate_integer(previous.next_id, "previous.next_id", int(ids.max()) + 1 if count else 0, 2**62),
        validate_weights(previous.sizes, "previous.sizes", count),
        validate_weights(previous.mean_distances, "previous.mean_distances", count, np.finfo(float).max),
    )


def allocate_new_ids(previous: PreviousClusters, count: int) -> ClusterIdMapping:
    """Return the mapping for `count` clusters that share no points with the previous ones."""
    ids = np.full(count, -1)
    next_id = _fill_missing_ids(previous, ids)
    changes = [Change("died", cluster_id) for cluster_id in previous.ids.tolist()]
    changes += [Change("born", cluster_id) for cluster_id in ids.tolist()]
    return ClusterIdMapping(ids, changes, next_id)


def _fill_missing_ids(previous: PreviousClusters, ids: np.ndarray) -> int:
    """Replace each -1 in `ids` with an id that no other cluster has, and return the first id never used."""
    is_missing = ids < 0
    if not previous.reuse_ids:
        ids[is_missing] = previous.next_id + np.arange(np.count_nonzero(is_missing))
        return previous.next_id + int(np.count_nonzero(is_missing))
    is_free = np.ones(len(ids), bool)
    is_free[ids[~is_missing]] = False
    # A centre that the search moved from a row returns to it, if no other cluster has inherited that row.
    ids[is_missing & is_free] = np.flatnonzero(is_missing & is_free)
    ids[is_missing & ~is_free] = np.flatnonzero(is_free & ~is_missing)
    return max(previous.next_id, len(ids))


def match_cluster_ids(
    previous: PreviousClusters,
    problem: Problem,
    solution: Solution,
    space: Space,
    previous_assignment: Assignment | None = None,
) -> ClusterIdMapping:
    """Assign ids to the clusters of `solution`, in the order of its centres, and list the changes.

    `previous_assignment` is that of the problem's points to the previous centres, if the caller has it.
    """
    k, labels = len(solution.centers), solution.assignment.labels
    if not len(previous.ids):
        return allocate_new_ids(previous, k)
    old_centers = space.embed(previous.centers)
    nearest = _find_nearest_old_centers(solution.centers, old_centers)
    displacements = space.convert_squared_distances(nearest.squared_distances)
    radii = 0 if previous.mean_distances is None else previous.mean_distances[nearest.labels]
    is_stationary = displacements <= STATIONARY_RADIUS * radii
    is_unambiguous = (displacements <= UNAMBIGUOUS_RADIUS * radii) & (
        nearest.squared_distances <= MAX_GAP_FRACTION**2 * nearest.second_squared_distances
    )
    if len(set(nearest.labels[is_stationary | is_unambiguous].tolist())) == len(old_centers) == k:
        return ClusterIdMapping(previous.ids[nearest.labels], [], previous.next_id)

    old_assignment = previous_assignment or problem.points.assign(old_centers)
    old_labels, old_weights = _infer_membership(
        previous, old_centers, old_assignment, problem, solution, space
    )
    sizes = np.bincount(labels, problem.weights, k)
    old_sizes = (
        np.bincount(old_labels, old_weights, len(old_centers)) if previous.sizes is None else previous.sizes
    )

    # The pairs of an old and a new cluster that share weight, by decreasing overlap.
    pairs, pair_indices = np.unique(old_labels * k + labels, return_inverse=True)
    overlaps = np.bincount(pair_indices, old_weights)
    order = np.argsort(-overlaps, kind="stable")[: np.count_nonzero(overlaps)]
    (old_indices, new_indices), overlaps = np.divmod(pairs[order], k), overlaps[order]
    is_related = overlaps >= MIN_OVERLAP * np.minimum(old_sizes[old_indices], sizes[new_indices])

    # Stationary centres are matched first, and then the related pairs, greedily.
    stationary = np.flatnonzero(is_stationary)
    stationary = stationary[np.argsort(nearest.squared_distances[stationary], kind="stable")]
    ids, is_matched = np.full(k, -1), np.zeros(len(old_centers), bool)
    is_inheritable = (previous.ids < k) | (not previous.reuse_ids)
    for old, new in zip(
        np.r_[nearest.labels[stationary], old_indices[is_related]].tolist(),
        np.r_[stationary, new_indices[is_related]].tolist(),
        strict=True,
    ):
        if ids[new] < 0 and is_inheritable[old] and not is_matched[old]:
            ids[new], is_matched[old] = previous.ids[old], True
    created = np.flatnonzero(ids < 0)
    next_id = _fill_missing_ids(previous, ids)

    changes = []
    pair_order, offsets = sort_by_label(old_indices, len(old_centers))
    for old in np.flatnonzero(~is_matched):
        own_pairs = pair_order[offsets[old] : offsets[old + 1]]
        successors = _select_major_overlaps(ids[new_indices[own_pairs]], overlaps[own_pairs], old_sizes[old])
        changes.append(Change("merged" if successors else "died", int(previous.ids[old]), successors))
    pair_order, offsets = sort_by_label(new_indices, k)
    for new in created:
        own_pairs = pair_order[offsets[new] : offsets[new + 1]]
        predecessors = _select_major_overlaps(
            previous.ids[old_indices[own_pairs]], overlaps[own_pairs], sizes[new]
        )
        changes.append(Change("split" if predecessors else "born", int(ids[new]), predecessors))
    return ClusterIdMapping(ids, changes, next_id)


def _find_nearest_old_centers(centers: np.ndarray, old_centers: np.ndarray) -> Assignment:
    """Assign `centers` to `old_centers`. Among many, a centre that has not moved is not searched for."""
    if len(old_centers) <= MAX_KEY_COUNT:
        return PointSet(centers).assign(old_centers)
    matches = find_equal_rows(centers, old_centers)
    nearest = Assignment(matches, np.zeros(len(centers)), matches.copy(), np.full(len(centers), np.inf))
    if len(moved := np.flatnonzero(matches < 0)):
        nearest.set_rows(moved, assign_approximately(PointSet(centers[moved]), old_centers))
    return nearest


def _select_major_overlaps(ids: np.ndarray, overlaps: np.ndarray, size: float) -> tuple[int, ...]:
    """Return the ids with large `overlaps` (given in decreasing order), or none if all total under `size` / 2."""
    if not len(ids) or overlaps.sum() < size / 2:
        return ()
    return tuple(ids[overlaps >= MIN_OVERLAP * overlaps[0]].tolist())


def _infer_membership(
    previous: PreviousClusters,
    old_centers: np.ndarray,
    assignment: Assignment,
    problem: Problem,
    solution: Solution,
    space: Space,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest previous centre, and its weight if it can have been in that cluster, or 0."""
    weights = problem.weights
    old_labels, distances = assignment.labels, space.convert_squared_distances(assignment.squared_distances)
    squared_gaps = assign_approximately(PointSet(old_centers), old_centers).second_squared_distances
    gap_radii = MAX_GAP_FRACTION * space.convert_squared_distances(squared_gaps)[old_labels]
    if previous.sizes is None or previous.mean_distances is None:
        labels = solution.assignment.labels
        new_distances = space.convert_squared_distances(solution.assignment.squared_distances)
        mean_distances = (
            np.bincount(labels, weights * new_distances)[labels] / np.bincount(labels, weights)[labels]
        )
        return old_labels, weights * (distances <= np.maximum(MAX_DISPLACEMENT * mean_distances, gap_radii))

    sizes, mean_distances = previous.sizes[old_labels], previous.mean_distances[old_labels]
    order = np.lexsort((distances, old_labels))
    boundaries = np.flatnonzero(np.diff(old_labels[order])) + 1

    def accumulate_by_distance(values: np.ndarray) -> np.ndarray:
        """Return cumulative sums within each cluster by increasing distance, counting half of each point itself."""
        sums = np.empty(len(values))
        sums[order] = np.concatenate([part.cumsum() for part in np.split(values[order], boundaries)])
        return sums - values / 2

    is_in_core = distances <= CORE_RADIUS * mean_distances
    is_in_range = distances <= np.maximum(MAX_DISPLACEMENT * mean_distances, gap_radii)
    # A cluster that has not moved also contained distant points, as many as its cost accounts for.
    is_stationary = np.bincount(old_labels, weights * is_in_core)[old_labels] >= MIN_OVERLAP * sizes
    is_within_cost = accumulate_by_distance(weights * distances) <= NOISE_MARGIN * sizes * mean_distances
    is_within_size = accumulate_by_distance(weights) <= NOISE_MARGIN * sizes
    return old_labels, weights * (
        is_in_core | (is_within_size & (is_in_range | (is_stationary & is_within_cost)))
    )
