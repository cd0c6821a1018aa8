"""Detection of groups of points that did not exist when the baseline was computed.

The baseline's points are not stored, but three statistics of each of its clusters are: the size, the mean distance,
and the centre, at which the gradient of the cluster's cost was zero. A group is new if it explains how these have
changed. Either it is far from every centre and accounts for the excess distance of the clusters that it falls in,
or it accounts for both their growth and their gradients. The second test finds a new topic among embeddings, which
is no farther from the centres than old topics are.
"""

from typing import NamedTuple

import numpy as np

from sketches.clustering.deadline import check_deadline
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.validation import get_objective_power

MAX_NEW_CLUSTERS = 100
MAX_CONSECUTIVE_REJECTIONS = 12
EXAMPLE_COUNT = 10
MIN_ROW_COUNT, SEED_ROW_COUNT = 10, 16
REFINEMENT_STEPS = 5
MAX_RADIUS_GROWTH = 4.0  # of a far group in one step
MIN_EXPLAINED_SHARE = 0.5  # of a group's contribution to a statistic, that the statistic must have changed by
MIN_DISTANCE_RATIO = 3.0  # of a far group's mean distance to that of the baseline's clusters
MIN_DISTANCE_Z_SCORE, MIN_GRADIENT_Z_SCORE, MIN_SIZE_Z_SCORE = 3.0, 4.0, 3.0
# The noise of a statistic is how much the median cluster has changed without the group, in standard errors of a new
# sample. It is above 1 if all points were replaced, since the baseline was fitted to the old ones.
MIN_GRADIENT_NOISE, MIN_SIZE_NOISE = 1.0, 0.35
MEDIAN_TO_DEVIATION = 1.48  # for the absolute values of a normal distribution
RETRY_PRIORITY_FACTOR = 0.5  # for a cluster whose candidate was rejected


class NewCluster(NamedTuple):
    """A group of live points that the baseline's data did not have."""

    center: np.ndarray  # (dim,) the mean of the group
    size: float  # the weight of the points that are nearer to `center` than to any centre of the baseline
    nearest_cluster: int  # the id of the baseline's cluster that holds most of the group
    examples: np.ndarray  # (e, dim) live points, the nearest to `center` first
    example_ids: list[int | str]  # their ids, if the coreset has them


def find_new_clusters(sample: Coreset, baseline: Clustering) -> list[NewCluster]:
    """Return the groups of `sample` that are new since `baseline`, the largest first."""
    if not len(sample) or not baseline.sizes.any():
        return []
    search = _Search(sample, baseline)
    new_clusters: list[NewCluster] = []
    rejection_count = 0
    while len(new_clusters) < MAX_NEW_CLUSTERS and rejection_count < MAX_CONSECUTIVE_REJECTIONS:
        check_deadline()
        rows = search.propose_group()
        if len(rows) >= MIN_ROW_COUNT and (
            search.explains_distances(rows) or search.explains_gradients(rows)
        ):
            new_clusters.append(search.remove_group(rows))
            rejection_count = 0
        else:
            rejection_count += 1
    return sorted(new_clusters, key=lambda cluster: -cluster.size)


class _Search:
    """The n rows of a sample, assigned to the m centres of a baseline. A removed row has the weight 0."""

    def __init__(self, sample: Coreset, baseline: Clustering) -> None:
        self._sample, self._baseline, space = sample, baseline, sample.space
        ids, self._distances = baseline.assign(sample.stored_points)
        order = np.argsort(baseline.ids)
        self._labels = order[np.searchsorted(baseline.ids, ids, sorter=order)]
        self._cluster_count = len(baseline.ids)
        boundaries = np.bincount(self._labels, minlength=self._cluster_count).cumsum()[:-1]
        self._rows_by_cluster = np.split(np.argsort(self._labels, kind="stable"), boundaries)
        self._centers = space.embed(baseline.centers)
        # Each row relative to its centre, so that data far from the origin loses no precision.
        self._offsets = np.empty((len(sample), self._centers.shape[1]))
        self._origin, self._center_products = np.median(self._centers, axis=0), np.empty(len(sample))
        for center, rows in zip(self._centers, self._rows_by_cluster, strict=True):
            self._offsets[rows] = offsets = space.embed(sample.get_points(rows)) - center
            self._center_products[rows] = offsets @ (center - self._origin)
        self._squared_norms = np.einsum("ij,ij->i", self._offsets, self._offsets)
        self._weights = sample.weights.copy()
        self._is_seeded = np.zeros(len(sample), bool)
        self._total_gradients, self._priorities = np.empty_like(self._centers), np.empty(self._cluster_count)
        self._gradient_scores = np.empty(self._cluster_count)
        for cluster in range(self._cluster_count):
            self._update_cluster(cluster)

    def _compute_gradients(self, rows: np.ndarray) -> np.ndarray:
        """Return the weighted direction in which each of `rows`, all of one cluster, would move its centre."""
        gradients = self._offsets[rows]
        if get_objective_power(self._baseline.objective) == 1:
            norms = np.sqrt(self._squared_norms[rows, None])
            gradients /= np.where(norms > 0, norms, 1)
        if self._sample.space.spherical and len(rows):
            center = self._centers[self._labels[rows[0]]]
            gradients -= np.outer(gradients @ center, center)
        return gradients * self._weights[rows, None]

    def _compute_excess_distances(self, rows: np.ndarray) -> np.ndarray:
        former_distances = self._baseline.mean_distances[self._labels[rows]]
        return self._weights[rows] * (self._distances[rows] - former_distances)

    def _compute_z_scores(self, cluster: int) -> tuple[float, float]:
        """Return the changes of the gradient and, if a row is far, of the mean distance, in standard errors."""
        rows = self._rows_by_cluster[cluster]
        gradients, excess = self._compute_gradients(rows), self._compute_excess_distances(rows)
        gradient_score = np.linalg.norm(gradients.sum(axis=0)) / (np.linalg.norm(gradients) or 1)
        min_distance = MIN_DISTANCE_RATIO * self._baseline.mean_distances[cluster]
        has_far_row = self._weights[rows] @ (self._distances[rows] > min_distance) > 0
        return float(gradient_score), _compute_z_score(excess) if has_far_row else 0.0

    def _update_cluster(self, cluster: int) -> None:
        self._total_gradients[cluster] = self._compute_gradients(self._rows_by_cluster[cluster]).sum(axis=0)
        self._gradient_scores[cluster], distance_score = self._compute_z_scores(cluster)
        self._priorities[cluster] = max(self._gradient_scores[cluster], distance_score)

    def propose_group(self) -> np.ndarray:
        """Return the rows that one more centre would take, if it starts in the most changed cluster."""
        cluster = int(self._priorities.argmax())
        self._priorities[cluster] *= RETRY_PRIORITY_FACTOR
        rows = self._select_seed_rows(cluster)
        self._is_seeded[rows] = True
        for _ in range(REFINEMENT_STEPS):
            if len(rows):
                rows = self._refine_group(rows)
        return rows

    def _refine_group(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows around the mean of `rows` that are nearer to it than to their centres."""
        squared_distances = self._compute_squared_distances(self._compute_mean(rows))
        margins = self._squared_norms - squared_distances
        is_member = (margins > 0) & (self._weights > 0)
        if self._is_far(rows):
            # The mean is also the nearest centre for other far groups. The second term covers rounding.
            spread = squared_distances[rows].mean() + 1e-12 * self._squared_norms[rows].mean()
            return np.flatnonzero(is_member & (squared_distances <= MAX_RADIUS_GROWTH**2 * spread))
        # It also takes old points on related topics, so keep as many rows as best explain the gradients.
        rows = np.flatnonzero(is_member)
        rows = rows[np.argsort(-margins[rows])]
        decreases = np.empty(len(rows))
        for cluster in np.unique(self._labels[rows]):
            is_in_cluster = self._labels[rows] == cluster
            total = self._total_gradients[cluster]
            remainders = total - self._compute_gradients(rows[is_in_cluster]).cumsum(axis=0)
            decreases[is_in_cluster] = -np.diff(np.square(remainders).sum(axis=1), prepend=total @ total)
        return rows[: decreases.cumsum().argmax() + 1] if len(rows) else rows

    def _is_far(self, rows: np.ndarray) -> bool:
        former_distances = self._baseline.mean_distances[self._labels[rows]]
        return self._weights[rows] @ (self._distances[rows] - MIN_DISTANCE_RATIO * former_distances) > 0

    def _select_seed_rows(self, cluster: int) -> np.ndarray:
        """Return the cluster's extreme rows in the direction of its gradient, or of its farthest row."""
        members = self._rows_by_cluster[cluster]
        rows = members[(self._weights[members] > 0) & ~self._is_seeded[members]]
        if not len(rows):
            return rows
        gradient_score, distance_score = self._compute_z_scores(cluster)
        if distance_score > gradient_score:
            direction = self._offsets[rows[self._distances[rows].argmax()]]
        else:
            direction = self._total_gradients[cluster]
        return rows[np.argsort(-self._offsets[rows] @ direction)[:SEED_ROW_COUNT]]

    def _compute_mean(self, rows: np.ndarray) -> np.ndarray:
        points = self._offsets[rows] + self._centers[self._labels[rows]]
        mean = np.average(points, axis=0, weights=self._weights[rows])
        norm = np.linalg.norm(mean)
        return (mean / norm if norm else points[0]) if self._sample.space.spherical else mean

    def _compute_squared_distances(self, point: np.ndarray) -> np.ndarray:
        """Return the (n,) squared distances from the rows to the embedded `point`."""
        squared_shifts = np.square(point - self._centers).sum(axis=1)
        products = self._offsets @ (point - self._origin) - self._center_products
        return self._squared_norms + squared_shifts[self._labels] - 2 * products

    def explains_distances(self, rows: np.ndarray) -> bool:
        """Return whether `rows` are far from their centres, and their clusters' distances grew accordingly."""
        if not self._is_far(rows):
            return False
        clusters = np.unique(self._labels[rows])
        excess = self._compute_excess_distances(np.flatnonzero(np.isin(self._labels, clusters)))
        noise = _estimate_noise(np.delete(self._gradient_scores, clusters))
        min_excess = MIN_EXPLAINED_SHARE * self._compute_excess_distances(rows).sum()
        return excess.sum() >= min_excess and _compute_z_score(excess) >= MIN_DISTANCE_Z_SCORE * noise

    def explains_gradients(self, rows: np.ndarray) -> bool:
        """Return whether the sizes and gradients of the clusters of `rows` changed as if `rows` were added."""
        # The least-squares coefficient of the group's gradients in its clusters' gradients is 1 if it is new.
        products, squared_norm, remaining_scores = [], 0.0, self._gradient_scores.copy()
        for cluster in np.unique(self._labels[rows]):
            members = self._rows_by_cluster[cluster]
            gradients = self._compute_gradients(members)
            contribution = gradients[np.isin(members, rows)].sum(axis=0)
            products.append(gradients @ contribution)
            squared_norm += contribution @ contribution
            remainder = self._total_gradients[cluster] - contribution
            remaining_scores[cluster] = np.linalg.norm(remainder) / (np.linalg.norm(gradients) or 1)
        terms, noise = np.concatenate(products), _estimate_noise(remaining_scores)
        return (
            terms.sum() >= MIN_EXPLAINED_SHARE * squared_norm
            and _compute_z_score(terms) >= MIN_GRADIENT_Z_SCORE * noise
            and self._explains_sizes(rows, noise)
        )

    def _explains_sizes(self, rows: np.ndarray, gradient_noise: float) -> bool:
        is_resampled = gradient_noise > MIN_GRADIENT_NOISE
        former_sizes, count = self._baseline.sizes, self._cluster_count
        sizes = np.bincount(self._labels, self._weights, count)
        group_sizes = np.bincount(self._labels[rows], self._weights[rows], count)
        # The growth of the whole data set is not evidence. On a new sample, overfitted centres all have gradients
        # towards the points between them, so there the group must also be concentrated in a minority of clusters.
        old_sizes = sizes if is_resampled else sizes - group_sizes
        ratios = old_sizes / np.where(former_sizes > 0, former_sizes, 1)
        growth = np.quantile(ratios, 0.5, weights=former_sizes, method="inverted_cdf")
        increase = group_sizes @ (sizes - growth * former_sizes)
        errors = np.sqrt(np.bincount(self._labels, self._weights**2, count))
        remainders = np.abs(sizes - group_sizes - growth * former_sizes)
        remaining_scores = remainders / np.where(errors > 0, errors, 1)
        min_noise = gradient_noise if is_resampled else MIN_SIZE_NOISE
        noise = max(MEDIAN_TO_DEVIATION * float(np.median(remaining_scores)), min_noise)
        error = noise * np.linalg.norm(errors * group_sizes)
        return increase >= max(MIN_EXPLAINED_SHARE * (group_sizes @ group_sizes), MIN_SIZE_Z_SCORE * error)

    def remove_group(self, rows: np.ndarray) -> NewCluster:
        """Exclude `rows` from further tests, and return their description."""
        sample, mean = self._sample, self._compute_mean(rows)
        examples = rows[np.argsort(self._compute_squared_distances(mean)[rows])[:EXAMPLE_COUNT]]
        ids = sample.get_ids(examples)
        group_sizes = np.bincount(self._labels[rows], self._weights[rows])
        self._weights[rows] = 0
        for cluster in np.flatnonzero(group_sizes).tolist():
            self._update_cluster(cluster)
        return NewCluster(
            center=sample.space.restore(mean[None])[0],
            size=float(group_sizes.sum()),
            nearest_cluster=int(self._baseline.ids[group_sizes.argmax()]),
            examples=sample.get_points(examples),
            example_ids=[] if ids is None else [each for each in ids.tolist() if each is not None],
        )


def _estimate_noise(gradient_scores: np.ndarray) -> float:
    return max(float(np.median(gradient_scores)) if len(gradient_scores) else 0.0, MIN_GRADIENT_NOISE)


def _compute_z_score(terms: np.ndarray) -> float:
    """Return the sum of independent `terms` in standard errors, under the hypothesis that their mean is 0."""
    return float(terms.sum() / (np.linalg.norm(terms) or 1))
