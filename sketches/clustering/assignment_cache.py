"""Exact assignments from earlier ones, searching only for the points and centres that have changed.

The assignments of the latest large results are kept in memory, by the hashes of their points. They only save time:
a refresh gives the same result with or without them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import Assignment
from sketches.clustering.nearest import PointSet

CACHE_SIZE = 4
MAX_MOVED_SHARE = 0.25  # if more of the centres have moved, a full search is as fast
# Converting a centre to the user's units and back changes its coordinates by less than this fraction.
ROUNDING_TOLERANCE = 1e-15
DISTANCE_TOLERANCE = 1e-9  # a point whose squared distances differ more is not the point that had its hash


class _Entry(NamedTuple):
    centers: np.ndarray
    hashes: np.ndarray  # of the points, in increasing order
    assignment: Assignment  # in the order of `hashes`


_entries: deque[_Entry] = deque(maxlen=CACHE_SIZE)


def remember_assignment(points: PointSet, centers: np.ndarray, assignment: Assignment) -> None:
    """Keep the exact `assignment` of `points` to `centers` for `assign_with_cache`."""
    hashes, order = points.sorted_hashes
    _entries.append(_Entry(centers.copy(), hashes, assignment.select_rows(order)))


def assign_with_cache(points: PointSet, centers: np.ndarray) -> Assignment:
    """Return `points.assign(centers)`, from a remembered assignment to mostly the same centres, if any."""
    for entry in reversed(_entries.copy()):
        if (
            entry.centers.shape == centers.shape
            and _find_moved_centers(centers, entry.centers).mean() <= MAX_MOVED_SHARE
        ):
            hashes, order = points.sorted_hashes
            positions = np.empty(len(points), np.int64)
            positions[order] = np.searchsorted(entry.hashes[:-1], hashes)
            is_new = np.empty(len(points), bool)
            is_new[order] = entry.hashes[positions[order]] != hashes
            return update_assignment(
                points, centers, entry.centers, entry.assignment.select_rows(positions), is_new
            )
    return points.assign(centers)


def update_assignment(
    points: PointSet,
    centers: np.ndarray,
    old_centers: np.ndarray,
    old: Assignment,
    is_new: np.ndarray | bool = False,
) -> Assignment:
    """Return `points.assign(centers)`, given the assignment `old` to the same number of `old_centers`.

    `is_new` marks the points for which `old` has arbitrary labels.
    """
    is_moved = _find_moved_centers(centers, old_centers)
    if len(centers) < 2 or np.count_nonzero(is_moved) > MAX_MOVED_SHARE * len(centers):
        return points.assign(centers)
    out = points.reassign(centers, old)
    is_stale = is_new | is_moved[old.labels] | is_moved[old.second_labels]
    is_stale |= (
        np.abs(out.squared_distances - old.squared_distances) > DISTANCE_TOLERANCE * old.squared_distances
    )
    if len(moved := np.flatnonzero(is_moved)):
        nearest = points.assign(centers[moved])
        _insert_candidates(out, moved[nearest.labels], nearest.squared_distances)
        _insert_candidates(out, moved[nearest.second_labels], nearest.second_squared_distances)
    if len(stale := np.flatnonzero(is_stale)):
        out.set_rows(stale, points.assign_subset(centers, stale))
    return out


def _find_moved_centers(centers: np.ndarray, old_centers: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(centers - old_centers) > ROUNDING_TOLERANCE * np.abs(old_centers)).any(axis=1))


def _insert_candidates(out: Assignment, labels: np.ndarray, squared: np.ndarray) -> None:
    """Offer each point one more centre, with these (n,) `labels` and `squared` distances."""
    rows = np.flatnonzero(squared <= out.second_squared_distances)
    current = out.select_rows(rows)
    all_labels = np.stack([current.labels, current.second_labels, labels[rows]], axis=1)
    all_squared = np.stack(
        [current.squared_distances, current.second_squared_distances, squared[rows]], axis=1
    )
    order = np.lexsort((all_labels, all_squared))
    all_labels, all_squared = (
        np.take_along_axis(all_labels, order, 1),
        np.take_along_axis(all_squared, order, 1),
    )
    out.set_rows(rows, Assignment(all_labels[:, 0], all_squared[:, 0], all_labels[:, 1], all_squared[:, 1]))
