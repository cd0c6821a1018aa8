"""The state of the search for large problems: labels and centres that are updated incrementally.

A step compares each point only with the centres near its own, by 16-bit estimates, and updates the sums of only
those clusters that gained or lost it. Labels are therefore approximate, and the caller evaluates the final centres.
"""

import copy
from typing import Self

import numpy as np

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.distances import compute_unit_costs, reassociating_kernel
from sketches.clustering.neighbors import Masses, find_neighbors, rank_candidates, rank_centers
from sketches.clustering.quantization import get_squared_norms
from sketches.clustering.refinement import Problem
from sketches.clustering.splits import Splits, propose_splits
from sketches.simd import prefetch_address
from sketches.threads import get_thread_count, map_ranges

# A point is compared with the FIXED_CANDIDATES nearest neighbours of its centre, and with one in ROTATION_STEPS of
# the others, in turn. Up to MAX_CANDIDATES centres are all compared.
FIXED_CANDIDATES, MAX_CANDIDATES, ROTATION_STEPS = 16, 48, 4
NEIGHBOR_COUNT = FIXED_CANDIDATES + (MAX_CANDIDATES - FIXED_CANDIDATES) * ROTATION_STEPS
MAX_NARROW_DIM = 4  # in so few dimensions, the fixed candidates include every adjacent cluster
# Points move simultaneously, so under Hartigan's criterion a tiny cluster would attract all that surround it.
# Its mass therefore counts as at least this fraction of the median.
MIN_MASS_FRACTION = 0.5
# k-median weights each point by its inverse distance, as in Weiszfeld's step. A point's coefficient is updated
# when it changes cluster, and after this many steps. The distance is at least this fraction of its cluster's mean.
REWEIGHTING_STEPS, MIN_DISTANCE_FRACTION = 4, 0.25
MAX_INCREMENTAL_RANGE = 1e9  # if the terms of the sums differ by more, subtracting one loses the others
UNKNOWN_GAIN = 2.0  # above every relative gain, so that a new cluster is tried first
PREFETCH_DISTANCE = 4  # in rows
MIN_TASK_VALUES = 1 << 19  # the coordinates that one thread's task adds


class Partition:
    """Centres for `problem`, and each point's label. Costs are in the unit of the points' quantizer.

    `labels` are the (n,) initial labels for the (k, dim) `centers`. By default they are searched for.
    """

    def __init__(self, problem: Problem, centers: np.ndarray, labels: np.ndarray | None = None) -> None:
        self.problem, self.centers = problem, centers.copy()
        self.weights = problem.weights / problem.weights.mean()
        self.labels = rank_centers(problem.points, centers, 1).labels[:, 0] if labels is None else labels
        self.split_gains = np.full(len(centers), UNKNOWN_GAIN)  # relative, from each cluster's last proposal
        terms = self.weights * np.maximum(np.sqrt(get_squared_norms(problem.points.codes)), 1)
        self._is_incremental = terms.max() < MAX_INCREMENTAL_RANGE * terms.min()
        self._step_count, self._has_jumped = 0, True
        self._coefficients, self._summed_labels = self.weights, np.full(len(self.labels), -1)
        self._sums, self._masses = np.zeros(centers.shape), np.zeros(len(centers))

    def copy(self) -> Self:
        """Return an independent partition in the same state."""
        other = copy.copy(self)
        other.centers, other._sums = self.centers.copy(), self._sums.copy()
        other.split_gains = self.split_gains.copy()
        return other

    def take_step(self, mobility: float = 0.0, relaxation: float = 1.0) -> None:
        """Reassign the points and update the centres. `cost` is that of the new labels at the old centres.

        mobility: a point also leaves for a cluster whose squared distance is larger by up to this fraction, which
            escapes shallow local optima.
        relaxation: the factor by which the step of the centres is lengthened.
        """
        k = len(self.centers)
        arguments = self.problem.points, self.labels, self.centers, self._select_candidates(), 2
        if self._has_jumped:  # Hartigan's criterion holds only for centres that are the means of their points
            ranking, relaxation = rank_candidates(*arguments), 1.0
        else:
            min_mass = MIN_MASS_FRACTION * np.partition(self._masses, k // 2)[k // 2] + 1e-12
            masses = Masses(
                np.minimum(self._coefficients, 1e12).astype(np.float32),
                (1 / np.maximum(self._masses, min_mass)).astype(np.float32),
                np.float32(mobility),
            )
            ranking = rank_candidates(*arguments, masses)
        self.labels, self.second_labels = np.ascontiguousarray(ranking.labels.T)
        self.costs, self.second_costs = compute_unit_costs(ranking.squared_distances, self.problem.power).T
        self.sizes = np.bincount(self.labels, self.weights, k)
        self.cluster_costs = np.bincount(self.labels, self.weights * self.costs, k)
        self.cost = float(self.cluster_costs.sum())
        self._update_sums()
        self._move_centers(relaxation)
        self._step_count, self._has_jumped = self._step_count + 1, False

    def reweight_points(self) -> None:
        """Take a k-median step in which the coefficient of every point is updated."""
        self._step_count += -self._step_count % REWEIGHTING_STEPS
        self.take_step()

    def _select_candidates(self) -> np.ndarray:
        (k, dim), turn = self.centers.shape, self._step_count % ROTATION_STEPS
        # Finding a neighbour costs about as much as a point's step, so small clusters get fewer neighbours.
        affordable_count = min(max(4 * len(self.labels) // k, 2 * FIXED_CANDIDATES), NEIGHBOR_COUNT)
        count = min(k, FIXED_CANDIDATES if dim <= MAX_NARROW_DIM else affordable_count)
        if self._has_jumped or ((count < k or k > MAX_CANDIDATES) and not turn):
            self.neighbors = find_neighbors(self.centers, count, self._step_count)
        if count <= MAX_CANDIDATES:
            return self.neighbors
        stride = -(-(count - FIXED_CANDIDATES) // (MAX_CANDIDATES - FIXED_CANDIDATES))
        rotating = self.neighbors[:, FIXED_CANDIDATES + self._step_count % stride :: stride]
        return np.hstack([self.neighbors[:, :FIXED_CANDIDATES], rotating])

    def _update_sums(self) -> None:
        points, labels, k = self.problem.points, self.labels, len(self.centers)
        old_labels, old_coefficients = self._summed_labels, self._coefficients
        is_median = self.problem.power == 1
        if not self._is_incremental or (is_median and self._step_count % REWEIGHTING_STEPS == 0):
            old_labels, self._sums = np.full(len(labels), -1), np.zeros(self.centers.shape)
        changed = np.flatnonzero(labels != old_labels)
        if is_median:
            mean_distance = self.cost / len(labels) or 1.0
            floors = np.maximum(self.cluster_costs / np.maximum(self.sizes, 1e-300), 1e-3 * mean_distance)
            distances = np.maximum(self.costs[changed], MIN_DISTANCE_FRACTION * floors[labels[changed]])
            self._coefficients = old_coefficients.copy()
            self._coefficients[changed] = self.weights[changed] * mean_distance / distances

        def update_range(start: int, stop: int) -> None:
            _transfer_rows(
                points.rows, points.quantizer.origin, changed, old_labels, old_coefficients, labels,
                self._coefficients, start, self._sums[start:stop],
            )  # fmt: skip

        # Every task reads the labels of all changed rows. Each sum has one task, so their number affects no result.
        is_parallel = len(changed) * self.centers.shape[1] >= 2 * MIN_TASK_VALUES
        map_ranges(update_range, k, max(k // get_thread_count(), 1) if is_parallel else k)
        self._summed_labels, self._masses = labels, np.bincount(labels, self._coefficients, k)

    def _move_centers(self, relaxation: float) -> None:
        self._sums[self._masses == 0] = 0
        origin = self.problem.points.quantizer.origin
        _move_to_means(self._sums, self._masses, origin, relaxation, self.problem.spherical, self.centers)

    def propose_splits(
        self, count: int, sample_size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Splits]:
        """Return the indices of up to `count` promising clusters and their splits, by decreasing absolute gain."""
        # The constant allows for points that have changed cluster since the last proposal.
        priorities = self.cluster_costs * (self.split_gains + 0.02)
        clusters = np.argsort(-priorities, kind="stable")[:count]
        splits = propose_splits(
            self.problem, self.centers, self.labels, self.costs, clusters, sample_size, rng
        )
        self.split_gains[clusters] = splits.gains
        gains = splits.gains * self.cluster_costs[clusters]
        order = np.argsort(-gains, kind="stable")
        return clusters[order], Splits(gains[order], splits.centers[order])

    def estimate_removal_losses(self) -> np.ndarray:
        """Return the increase in cost from removing each centre.

        It is the smaller of two bounds: for moving the points to their second centres, and for merging the cluster
        with its nearest neighbour.
        """
        power, partners = self.problem.power, self.neighbors[:, 1]
        losses = np.bincount(self.labels, self.weights * (self.second_costs - self.costs), len(self.centers))
        differences = (self.centers - self.centers[partners]) / self.problem.points.quantizer.unit
        gaps = np.linalg.norm(np.clip(differences, -1e30, 1e30), axis=1)
        sizes, costs = self.sizes, self.cluster_costs
        # Each centre moves by the other's share of the gap, at right angles to most of its points.
        moment = gaps * sizes * sizes[partners] / np.maximum(sizes + sizes[partners], 1e-300)
        if power == 2:
            return np.minimum(losses, moment * gaps)
        return np.minimum(
            losses, np.hypot(costs, moment) + np.hypot(costs[partners], moment) - costs - costs[partners]
        )

    def apply_splits(self, clusters: np.ndarray, pairs: np.ndarray, targets: np.ndarray) -> None:
        """Split `clusters` at the (m, 2, dim) `pairs`, and store the second centres at the indices `targets`.

        The targets are either the next m unused indices, or centres to remove as in `remove_centers`.
        """
        if targets[0] == len(self.centers):
            self.centers, self._sums, self.split_gains = (
                np.concatenate([array, np.zeros((len(targets), *array.shape[1:]))])
                for array in (self.centers, self._sums, self.split_gains)
            )
        else:
            self.labels = self._reassign_removed(targets)
            self.split_gains[self.neighbors[targets, 1]] = UNKNOWN_GAIN
        self.centers[clusters], self.centers[targets] = pairs[:, 0], pairs[:, 1]
        self.split_gains[clusters] = self.split_gains[targets] = UNKNOWN_GAIN
        if self.problem.spherical:
            normalize_rows(self.centers)
        self._has_jumped = True

    def remove_centers(self, removed: np.ndarray) -> Partition:
        """Return a partition without the centres at the indices `removed`, whose nearest neighbours must remain."""
        kept = np.delete(np.arange(len(self.centers)), removed)
        return Partition(
            self.problem, self.centers[kept], np.searchsorted(kept, self._reassign_removed(removed))
        )

    def _reassign_removed(self, removed: np.ndarray) -> np.ndarray:
        is_removed = np.zeros(len(self.centers), bool)
        is_removed[removed] = True
        rows, labels = np.flatnonzero(is_removed[self.labels]), self.labels.copy()
        second_labels = self.second_labels[rows]
        labels[rows] = np.where(is_removed[second_labels], self.neighbors[labels[rows], 1], second_labels)
        return labels


@reassociating_kernel
def _transfer_rows(
    rows: np.ndarray, origin: np.ndarray, changed: np.ndarray, old_labels: np.ndarray, old_coefficients: np.ndarray,
    labels: np.ndarray, coefficients: np.ndarray, first_cluster: int, sums: np.ndarray,
) -> None:  # fmt: skip
    """Move `rows[changed] - origin` between the `sums` of the clusters from `first_cluster` on. -1 is no cluster."""
    for index, i in enumerate(changed):
        upcoming = changed[min(index + PREFETCH_DISTANCE, len(changed) - 1)] * len(origin)
        for offset in range(0, min(len(origin), 256), 16):
            prefetch_address(rows, upcoming + offset)
        for label, coefficient in ((old_labels[i], -old_coefficients[i]), (labels[i], coefficients[i])):
            if 0 <= label - first_cluster < len(sums):
                j, row = np.uint64(label - first_cluster), np.uint64(i)
                for t in range(len(origin)):
                    sums[j, t] += coefficient * (rows[row, t] - origin[t])


@reassociating_kernel
def _move_to_means(
    sums: np.ndarray,
    masses: np.ndarray,
    origin: np.ndarray,
    relaxation: float,
    spherical: bool,
    centers: np.ndarray,
) -> None:
    for j in range(len(centers)):
        if masses[j] > 0:
            inverse_mass, factor = 1 / masses[j], relaxation
            if spherical:
                squared_norm = 1e-300
                for t in range(len(origin)):
                    squared_norm += (origin[t] + sums[j, t] * inverse_mass) ** 2
                factor /= np.sqrt(squared_norm)
            for t in range(len(origin)):
                centers[j, t] = (
                    factor * (origin[t] + sums[j, t] * inverse_mass) - (relaxation - 1) * centers[j, t]
                )
    if spherical:
        normalize_rows(centers)
