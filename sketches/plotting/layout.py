"""The positions of a clustering's centres, and of a sample of its points, in a plane."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from sketches.plotting.projection import PlaneProjector, compute_inlier_box
from sketches.space import Space

MAX_DOTS = 6000
MAX_COORDINATES = 1_500_000  # of all dots together, which bounds the cost in high dimensions
MARGIN_FRACTION = 0.08


class Clusters(Protocol):
    """The part of `sketches.Clustering` that a view reads."""

    @property
    def centers(self) -> np.ndarray: ...
    @property
    def ids(self) -> np.ndarray: ...
    @property
    def sizes(self) -> np.ndarray: ...
    @property
    def space(self) -> Space: ...
    @property
    def columns(self) -> tuple[str, ...] | None: ...
    def predict(self, X: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray: ...


class Dots(NamedTuple):
    """Points to draw under the centres."""

    points: np.ndarray  # (n, dim)
    weights: np.ndarray  # (n,)
    groups: np.ndarray | None = None  # (n,)


class Layout(NamedTuple):
    """Plane coordinates. A box is a (2, 2) array of its lower and upper corners."""

    dots: np.ndarray  # (n, 2)
    cluster_indices: np.ndarray  # (n,) for each dot, a row of `centers`
    weights: np.ndarray  # (n,) in multiples of the mean
    centers: np.ndarray  # (m, 2)
    inlier_box: np.ndarray  # excludes outliers, and has no margin
    full_box: np.ndarray  # includes every point, and has no margin
    axis_names: tuple[str, str]
    aspect: float | None  # as in `ProjectedPoints`


def compute_layout(clusters: Clusters, dots: Dots | None, projector: PlaneProjector) -> Layout:
    """Project the centres of `clusters`, which must have at least one, and at most MAX_DOTS of `dots`."""
    centers = clusters.centers
    if dots is not None and len(dots.points):
        rows = _subsample_rows(dots.points)
        points, weights = np.ascontiguousarray(dots.points[rows], float), dots.weights[rows]
        labels = clusters.predict(points, None if dots.groups is None else dots.groups[rows])
        order = np.argsort(clusters.ids)
        cluster_indices = order[np.searchsorted(clusters.ids, labels, sorter=order)]
        view_weights = np.concatenate([weights, np.zeros(len(centers))])
    else:
        points, weights, cluster_indices = centers[:0], np.empty(0), np.empty(0, int)
        view_weights = np.where(clusters.sizes > 0, clusters.sizes, 1.0)
    xy, axis_names, aspect = projector.project_points(
        np.concatenate([points, centers]), view_weights, clusters.space, list(clusters.columns or ())
    )
    return Layout(
        dots=xy[: len(points)],
        cluster_indices=cluster_indices,
        weights=weights / view_weights.sum() * len(points),
        centers=xy[len(points) :],
        inlier_box=compute_inlier_box(xy, view_weights, aspect),
        full_box=np.array([xy.min(axis=0), xy.max(axis=0)]),
        axis_names=axis_names,
        aspect=aspect and float(aspect),
    )


def pad_box(box: np.ndarray) -> np.ndarray:
    """Return `box` with a margin on each side, which is positive even if the box is a point."""
    width = box[1] - box[0]
    margin = MARGIN_FRACTION * np.where(width > 0, width, width.max() or 1.0)
    margin = np.maximum(margin, 1e-12 * np.abs(box).max(axis=0))  # a smaller margin is lost to rounding
    return np.array([box[0] - margin, box[1] + margin])


def _subsample_rows(points: np.ndarray) -> np.ndarray | slice:
    """Select rows by a hash of their coordinates, so that successive views show the same points."""
    limit = min(MAX_DOTS, MAX_COORDINATES // points.shape[1])
    if len(points) <= limit:
        return slice(None)
    bits = np.ascontiguousarray(points).view(f"u{points.itemsize}")
    multipliers = np.random.default_rng(0).integers(2**63, size=points.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", bits ^ (bits >> 4 * points.itemsize), multipliers)
    return np.argpartition(hashes, limit)[:limit]
