"""Projection of points of any dimension to a plane that is stable from one clustering to the next."""

from typing import NamedTuple

import numpy as np

from sketches.space import Space

TAIL_FRACTION = 0.02  # of the weight, at each end of an axis, that does not affect the range of the view
OUTLIER_WIDTHS = 1.5  # a point farther than this many ranges outside the range is an outlier
ROTATION_THRESHOLD = 1.25  # the variance ratio at which another plane replaces the current one
SUBSPACE_ITERATIONS = 12


class ProjectedPoints(NamedTuple):
    xy: np.ndarray  # (n, 2)
    axis_names: tuple[str, str]
    aspect: float | None  # the length of a unit of y in units of x, or None if there is no y axis


def compute_inlier_box(xy: np.ndarray, weights: np.ndarray, aspect: float | None) -> np.ndarray:
    """Return the lower and upper corners, of shape (2, 2), of the (n, 2) points `xy` without their outliers."""
    low, high = _compute_trimmed_range(xy, weights)
    width = high - low
    if aspect:
        width = max(width[0], width[1] * aspect) / np.array([1, aspect])
    tolerance = np.where(width > 0, OUTLIER_WIDTHS * width, np.inf)
    inliers = xy[((xy >= low - tolerance) & (xy <= high + tolerance)).all(axis=1)]
    return np.array([inliers.min(axis=0), inliers.max(axis=0)])


class PlaneProjector:
    """Keeps its plane and its central meridian between calls. Not thread-safe."""

    def __init__(self) -> None:
        self._meridian = 0.0
        self._origin: np.ndarray | None = None
        self._basis: np.ndarray | None = None

    def project_points(
        self, points: np.ndarray, weights: np.ndarray, space: Space, columns: list[str]
    ) -> ProjectedPoints:
        """Project (n, dim) `points`. Those of weight zero are projected, but do not affect the plane."""
        names = columns or ["x", "y"]
        if space.metric == "haversine":
            return self._project_geographic(points, weights)
        if points.shape[1] == 1:
            return ProjectedPoints(np.column_stack([points, np.zeros(len(points))]), (names[0], ""), None)
        if points.shape[1] == 2 and not space.spherical:
            x_scale, y_scale = space.scale or (1.0, 1.0)
            return ProjectedPoints(points, (names[0], names[1]), x_scale / y_scale)
        xy = self._project_principal(space.embed(points), weights)
        return ProjectedPoints(xy, ("component 1", "component 2"), 1.0)

    def _project_geographic(self, points: np.ndarray, weights: np.ndarray) -> ProjectedPoints:
        longitudes, latitudes = points.T

        def wrap_longitudes(meridian: float) -> np.ndarray:
            return (longitudes - meridian + 180) % 360 + meridian - 180

        def measure_width(meridian: float) -> float:
            return float(np.ptp(_compute_trimmed_range(wrap_longitudes(meridian), weights)))

        # The central meridian is 0° or 180°. It changes only if the data becomes much narrower.
        if measure_width(180 - self._meridian) < 0.6 * measure_width(self._meridian) - 1:
            self._meridian = 180 - self._meridian
        central_latitude = _compute_trimmed_range(latitudes, weights).mean()
        aspect = 1 / np.cos(np.radians(min(80, 5 * round(abs(central_latitude) / 5))))
        xy = np.column_stack([wrap_longitudes(self._meridian), latitudes])
        return ProjectedPoints(xy, ("longitude", "latitude"), aspect)

    def _project_principal(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        median = np.median(points[weights > 0], axis=0)
        centered = points - median
        # Norms are clipped, because a single outlier would otherwise determine a component.
        norms = np.linalg.norm(centered, axis=1)
        max_norm = _compute_quantiles(norms, weights, [1 - 2 * TAIL_FRACTION])[0] or norms.max() or 1.0
        centered /= np.maximum(norms, max_norm)[:, None]
        centered -= np.average(centered, axis=0, weights=weights)
        centered *= np.sqrt(weights / weights.sum())[:, None]

        basis = _compute_principal_plane(centered)
        if self._origin is None or self._basis is None:
            self._origin, self._basis = median, basis
        elif np.square(centered @ basis).sum() > ROTATION_THRESHOLD * np.square(centered @ self._basis).sum():
            # Orthogonal Procrustes: the basis of the new plane that is closest to the old basis.
            left, _, right = np.linalg.svd(basis.T @ self._basis)
            self._basis = basis @ left @ right
        return (points - self._origin) @ self._basis


def _compute_quantiles(values: np.ndarray, weights: np.ndarray, fractions: list[float]) -> np.ndarray:
    return np.quantile(values, fractions, axis=0, weights=weights, method="inverted_cdf")


def _compute_trimmed_range(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _compute_quantiles(values, weights, [TAIL_FRACTION, 1 - TAIL_FRACTION])


def _compute_principal_plane(centered: np.ndarray) -> np.ndarray:
    """Return a (dim, 2) basis by subspace iteration, which is linear in dim, unlike a full SVD."""
    dim = centered.shape[1]
    basis = np.random.default_rng(0).normal(size=(dim, min(dim, 6)))
    for _ in range(SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(centered.T @ (centered @ basis)).Q
    reduced = centered @ basis
    plane = basis @ np.linalg.eigh(reduced.T @ reduced).eigenvectors[:, [-1, -2]]
    return plane * np.sign(plane[np.abs(plane).argmax(axis=0), [0, 1]])
