"""The data of a coreset: weighted points, their per-row attributes, and how they were sampled."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike

from sketches import validation
from sketches.errors import InvalidInputError
from sketches.geography import require_longitude_first
from sketches.hashing import encode_id
from sketches.space import Projection, create_space


@dataclass(frozen=True)
class SamplingDiagnostics:
    """What a sketch knows about the points that are not in its sample. The defaults claim nothing.

    Attributes:
        coverage_radius: With 95% probability, an unsampled point is within this distance of a sampled one.
        max_unobserved_weight: The largest unobserved weight of a row. A subset keeps the whole sample's value.
        depleted_share: The share of the sample that deletions removed beyond sampling error.
        missing_weight: The live weight that no row represents, because deletions targeted sampled points.
        is_subset: Whether the rows are one group of a sample, whose total weight is therefore an estimate.
        tail_costs: For a subset, bounds on the k-median and k-means cost of outliers that its rows do not show.
    """

    coverage_radius: float = math.inf
    max_unobserved_weight: float = 0.0
    depleted_share: float = 0.0
    missing_weight: float = 0.0
    is_subset: bool = False
    tail_costs: tuple[float, float] = (0.0, 0.0)


class WeightedSample:
    """Points with positive weights. The points and weights are copied, and rows of weight zero are dropped.

    Args:
        points: Shape (n, dim), in the user's units. n may be 0.
        weights: Shape (n,). The weight that each row represents. Defaults to 1.
        metric: "euclidean", "cosine" or "haversine"; see `Space`.
        scale: Shape (dim,). A divisor for each coordinate.
        projection: The random projection in which distances are measured.
        groups: Shape (n,). Group labels, stored as text.
        columns: The names of the coordinates. Defaults to those of `points` if it is a data frame.
        copies: Shape (n,). The observed part of each weight; the rest is an estimate. Defaults to `weights`.
        exact: Whether the rows are the full data. Defaults to whether `copies` equals `weights`.
        unmatched_deletes: The number of deletions in the stream that match no insertion.
        repeated_items: The number of repeated insertions of one id and point.
        max_k: The largest cluster count that the sample was sized for, if known.
        calibration_cells: Shape (n,). Integer labels of the sets of rows whose total weight was scaled to an
            exact count, which narrows intervals.
        priorities: Shape (n,). Uniform hashes in [0, 1) that select representatives; see `representatives`.
        diagnostics: What is known about the unsampled points.
        ids: Shape (n,). The id of each point, or None where it is unknown; see `sketches.ids`.
        check_input: Pass False only if `points` is a valid float32 or float64 array, `weights` and `copies` are
            valid float64 arrays, and nothing else refers to them. They are then neither validated nor copied.

    Attributes:
        stored_points: The points in float32 or float64, for code that must not copy them.

    Raises:
        InvalidInputError: An argument has an invalid shape or value.
    """

    # The attributes that hold None or one entry for each row. `take_rows` indexes all of them.
    ROW_ATTRIBUTES: ClassVar[tuple[str, ...]] = (
        "stored_points",
        "weights",
        "copies",
        "groups",
        "calibration_cells",
        "priorities",
        "ids",
    )

    constant = 0.0  # an additive term of the k-means cost; nonzero only in a CentroidCoreset

    def __init__(
        self,
        points: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        metric: str = "euclidean",
        scale: ArrayLike | None = None,
        projection: Projection | None = None,
        groups: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        copies: ArrayLike | None = None,
        exact: bool | None = None,
        unmatched_deletes: int = 0,
        repeated_items: int = 0,
        max_k: int | None = None,
        calibration_cells: np.ndarray | None = None,
        priorities: np.ndarray | None = None,
        diagnostics: SamplingDiagnostics | None = None,
        ids: ArrayLike | None = None,
        check_input: bool = True,
    ) -> None:
        matrix = validation.select_columns(points, columns)
        self.space = create_space(validation.as_matrix(matrix, "points").shape[1], metric, scale, projection)
        self.stored_points: np.ndarray = (
            validation.validate_coordinates(matrix, "points", self.space, None)
            if check_input
            else np.ascontiguousarray(matrix)
        )
        row_count, dim = self.stored_points.shape
        self.columns = validation.validate_column_names(
            validation.get_column_names(points) if columns is None else columns, dim
        )
        if columns is None:  # names from a stored sketch are passed explicitly, and must stay readable
            require_longitude_first(self.space.metric, self.columns)
        if weights is not None and check_input:
            weights = validation.validate_weights(weights, "weights", row_count)
        self.weights = np.ones(row_count) if weights is None else np.asarray(weights)
        self.copies = (
            _validate_copies(copies, self.weights) if check_input or copies is None else np.asarray(copies)
        )
        self.ids = None if ids is None else _validate_ids(ids, row_count)
        self.groups: np.ndarray | None = None
        if groups is not None:
            group_names, group_indices = validation.encode_groups(groups, row_count)
            self.groups = np.array(group_names, str)[group_indices]
        self.calibration_cells, self.priorities = calibration_cells, priorities
        if not self.weights.all():
            self._index_rows(self.weights > 0, WeightedSample.ROW_ATTRIBUTES)
        self.exact = np.array_equal(self.copies, self.weights) if exact is None else bool(exact)
        self.unmatched_deletes = unmatched_deletes
        self.repeated_items = repeated_items
        self.max_k = max_k
        self.diagnostics = diagnostics or SamplingDiagnostics()

    def __len__(self) -> int:
        return len(self.stored_points)

    @property
    def points(self) -> np.ndarray:
        """Shape (n, dim), in float64. The first access converts `stored_points`."""
        self.stored_points = self.stored_points.astype(np.float64, copy=False)
        return self.stored_points

    @points.setter
    def points(self, points: np.ndarray) -> None:
        self.stored_points = points

    def get_points(self, rows: np.ndarray) -> np.ndarray:
        """Return `points[rows]`, without converting the other rows."""
        return self.stored_points[rows].astype(np.float64, copy=False)

    def get_ids(self, rows: np.ndarray) -> np.ndarray | None:
        """Return `ids[rows]`, or None if the sample has no ids."""
        return None if self.ids is None else self.ids[rows]

    @property
    def dim(self) -> int:
        """The number of coordinates of a point."""
        return self.stored_points.shape[1]

    @property
    def unobserved_weights(self) -> np.ndarray:
        """Shape (n,). The part of each weight that represents points outside the sample."""
        return np.zeros(len(self)) if self.exact else self.weights - self.copies

    @property
    def variances(self) -> np.ndarray:
        """Shape (n,). Each row's term of the Horvitz-Thompson variance estimate of the total weight."""
        return self.weights * self.unobserved_weights

    def take_rows(self, indices: np.ndarray) -> Self:
        """Return a sample of the same type whose per-row arrays are copies of the rows at `indices`.

        Args:
            indices: Row indices, which may repeat, or a boolean mask of shape (n,).
        """
        subset = copy.copy(self)
        subset._index_rows(indices, self.ROW_ATTRIBUTES)
        return subset

    def _index_rows(self, indices: np.ndarray, attribute_names: Sequence[str]) -> None:
        for name in attribute_names:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values[indices])


def _validate_ids(ids: ArrayLike, row_count: int) -> np.ndarray:
    array = np.array(ids)
    if array.dtype.kind not in "iO":  # NumPy turns the integers in a list with text into text
        array = np.array(ids, object)
    if array.shape != (row_count,):
        raise InvalidInputError(f"ids must have shape ({row_count},), not {array.shape}; give one id a point")
    if array.dtype == object and not set(map(type, array)) <= {int, str, type(None)}:
        array[:] = list(map(_normalize_id, array))
    return array


def _normalize_id(value: object) -> int | str | None:
    """Return a UUID as text and a whole number as an `int`. Raise `InvalidInputError` if `value` is not an id."""
    if value is None or isinstance(value, str):
        return None if value is None else str(value)
    text = encode_id(value).decode()
    return text if isinstance(value, UUID) else int(text)


def _validate_copies(copies: ArrayLike | None, weights: np.ndarray) -> np.ndarray:
    if copies is None:
        return weights.copy()
    observed_weights = validation.validate_weights(copies, "copies", len(weights))
    if len(invalid_rows := np.flatnonzero(observed_weights > weights * (1 + 1e-9))):
        row = invalid_rows[0]
        raise InvalidInputError(
            f"copies has {observed_weights[row]} in row {row}, above its weight of {weights[row]}; "
            "give only the observed part of each weight"
        )
    return np.minimum(observed_weights, weights)
