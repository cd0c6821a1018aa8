"""The mapping between the user's units and the Euclidean space in which the solvers work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sketches.errors import InvalidInputError

METRICS = ("euclidean", "cosine", "haversine")
EARTH_RADIUS_KM = 6371.0088  # the mean radius
# Together, these limits keep every weighted sum of squared distances finite.
MAX_COORDINATE = 1e100
MAX_SCALE = 1e20


class Projection(NamedTuple):
    """A random projection from `dim` to `size` coordinates.

    Its kernels are imported on first use, because clients import this module and must not load numba.
    """

    dim: int
    size: int
    seed: int

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n, size) projections of (n, dim) `rows`."""
        from sketches.projection import project_rows

        return project_rows(rows, self.size, self.seed)

    def lift(self, projected: np.ndarray) -> np.ndarray:
        """Return the shortest (n, dim) vectors that have these (n, size) projections."""
        from sketches.projection import lift_rows

        return lift_rows(projected, self.dim, self.seed)


@dataclass(frozen=True)
class Space:
    """A metric on points. Coordinates are first divided by `scale`, or projected. The distance is then:

    euclidean: the Euclidean distance.
    cosine: the Euclidean distance between unit vectors, sqrt(2 - 2 cos), so k-means is spherical k-means.
    haversine: the great-circle distance in km between points given as longitude and latitude in degrees.
    """

    metric: str = "euclidean"
    scale: tuple[float, ...] | None = None
    projection: Projection | None = None

    @property
    def spherical(self) -> bool:
        """Whether embedded points lie on the unit sphere."""
        return self.metric != "euclidean"

    def embed(self, rows: np.ndarray) -> np.ndarray:
        """Map (n, dim) `rows` in the user's units to the solvers' space."""
        if self.metric == "haversine":
            longitude, latitude = np.radians(rows).T
            parallel_radius = np.cos(latitude)
            return np.stack(
                [parallel_radius * np.cos(longitude), parallel_radius * np.sin(longitude), np.sin(latitude)],
                axis=1,
            )
        rows = rows if self.scale is None else rows / self.scale
        rows = rows if self.projection is None else self.projection.apply(rows)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True) if self.spherical else rows

    def restore(self, embedded: np.ndarray) -> np.ndarray:
        """Map rows of the solvers' space to (n, dim) points in the user's units."""
        if self.metric == "haversine":
            x, y, z = embedded.T
            return np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], axis=1))
        if self.projection is not None:
            return self.projection.lift(embedded)
        return embedded if self.scale is None else embedded * self.scale

    def convert_squared_distances(self, squared: np.ndarray) -> np.ndarray:
        """Convert squared Euclidean distances between embedded points to distances under the metric."""
        if self.metric == "haversine":
            return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(np.sqrt(squared) / 2, 1))
        return np.sqrt(squared)

    def find_invalid_rows(self, rows: np.ndarray) -> dict[int, str]:
        """Return an error message, by row index, for each of the (n, dim) `rows` that the metric cannot measure."""
        if self.metric == "cosine":
            # A reduction along short rows is slow, so one column excludes most rows first.
            candidates = np.flatnonzero(np.abs(rows[:, 0], dtype=float) < 1 / MAX_COORDINATE)
            suspects = rows if len(candidates) == len(rows) else rows[candidates]
            norms = np.maximum(suspects.max(axis=1), -1.0 * suspects.min(axis=1)).astype(float)
            return dict.fromkeys(
                candidates[norms < 1 / MAX_COORDINATE].tolist(),
                "a zero vector has no cosine distance: drop it",
            )
        if self.metric == "haversine":
            return {
                row: f"({rows[row, 0]}, {rows[row, 1]}) is out of range: give longitude, then latitude, in degrees"
                for row in np.flatnonzero((np.abs(rows, dtype=float) > (360, 90)).any(axis=1)).tolist()
            }
        return {}


def validate_column_values(name: str, values: Any, dim: int) -> tuple[float, ...]:
    """Return the argument `name`, a scalar or a (dim,) array, as a tuple of `dim` floats.

    Raises:
        InvalidInputError: `values` has another shape, or a value that is not finite.
    """
    try:
        array = np.broadcast_to(np.ma.filled(np.ma.asarray(values, np.float64), np.nan), dim)
        if (np.abs(array) <= MAX_COORDINATE).all():
            return tuple((array + 0.0).tolist())
    except TypeError, ValueError, OverflowError:
        pass
    raise InvalidInputError(f"{name} must be {dim} finite numbers, one for each coordinate")


def create_space(
    dim: int, metric: Any = "euclidean", scale: Any = None, projection: Projection | None = None
) -> Space:
    """Return the space of points with `dim` coordinates.

    Raises:
        InvalidInputError: `metric` or `scale` is invalid, or does not suit `dim`.
    """
    if not isinstance(metric, str) or metric not in METRICS:
        raise InvalidInputError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
    if metric == "haversine" and (dim != 2 or scale is not None):
        raise InvalidInputError("the haversine metric takes longitude and latitude: use dim=2, and no scale")
    if scale is None:
        return Space(metric, None, projection)
    scale = validate_column_values("scale", scale, dim)
    if not 1 / MAX_SCALE <= min(scale) <= max(scale) <= MAX_SCALE:
        raise InvalidInputError(
            f"scale must lie from {1 / MAX_SCALE:g} to {MAX_SCALE:g}: use 1 for a constant column"
        )
    return Space(metric, scale)
