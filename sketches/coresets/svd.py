"""Dimension reduction of a coreset, for k-means.

Source: Feldman, Schmidt and Sohler, "Turning Big Data into Tiny Data". Points are projected onto their leading
principal axes, and their squared distance from that subspace becomes an additive constant. For centres in the
subspace, the projected cost plus the constant equals the original cost. For arbitrary k centres it is within
1 ± ε only with about k/ε² dimensions. There is no guarantee for k-median.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError
from sketches.space import Space
from sketches.validation import embed_points, select_columns, validate_finite_matrix, validate_integer


@dataclass(frozen=True, eq=False)
class Projected:
    """The result of `reduce`. Its methods raise `InvalidInputError` for an invalid shape or value.

    coreset: the same rows and weights, in `dim` dimensions.
    constant: the amount to add to a k-means cost of `coreset`. It includes the original coreset's constant.
    mean, axes: the subspace's origin and its (dim, original dim) orthonormal axes, in scaled units.
    space, columns: those of the original coreset.
    """

    coreset: Coreset
    constant: float
    mean: np.ndarray
    axes: np.ndarray
    space: Space
    columns: tuple[str, ...] | None

    def transform(self, points: ArrayLike) -> np.ndarray:
        """Project (n, original dim) `points`, or a data frame, to (n, dim) coordinates in the subspace."""
        rows = embed_points(select_columns(points, self.columns), "points", self.space, len(self.mean))
        return (rows - self.mean) @ self.axes.T

    def restore(self, centers: ArrayLike) -> np.ndarray:
        """Map (m, dim) `centers` from the subspace to the original columns and units."""
        rows = validate_finite_matrix(centers, "centers", len(self.axes))
        return self.space.restore(rows @ self.axes + self.mean)

    def cost(self, centers: ArrayLike) -> float:
        """Return the original coreset's k-means cost at `restore(centers)`, for (m, dim) `centers`."""
        return self.coreset.cost(centers, "k-means") + self.constant


def reduce(coreset: Coreset, dim: int) -> Projected:
    """Project `coreset` onto its `dim` leading principal axes, which minimizes the constant.

    Raises `InvalidInputError` if `dim` exceeds the number of columns, or if the coreset is empty, not
    Euclidean, or already a random projection.
    """
    if not isinstance(coreset, Coreset):
        raise InvalidInputError(
            f"coreset must be a Coreset, not {type(coreset).__name__}; pass Coreset(points)"
        )
    if coreset.space.projection is not None:
        raise InvalidInputError(
            "coreset is a random projection already: sketch with a smaller `project` instead"
        )
    if coreset.space.spherical:
        raise InvalidInputError(
            f"coreset has the {coreset.space.metric} metric, whose points would not stay on the sphere; "
            "use a Euclidean coreset, of unit vectors if necessary"
        )
    dim = validate_integer(dim, "dim", 1, coreset.dim)
    if not len(coreset):
        raise InvalidInputError("coreset is empty, so it has no principal axes; insert points first")
    rows = coreset.space.embed(coreset.points)
    mean = np.average(rows, axis=0, weights=coreset.weights)
    rows = rows - mean
    triangular = np.linalg.qr(rows * np.sqrt(coreset.weights)[:, None], mode="r")
    _, singular_values, axes = np.linalg.svd(triangular, full_matrices=len(triangular) < dim)
    axes = axes[:dim].copy()
    projected = Coreset(
        rows @ axes.T,
        coreset.weights,
        groups=coreset.groups,
        copies=coreset.copies,
        exact=coreset.exact,
        unmatched_deletes=coreset.unmatched_deletes,
        repeated_items=coreset.repeated_items,
        max_k=coreset.max_k,
        priorities=coreset.priorities,
        ids=coreset.ids,
        diagnostics=coreset.diagnostics,  # a projection lengthens no distance, so its radius still holds
    )
    constant = coreset.constant + float(np.square(singular_values[dim:]).sum())
    return Projected(projected, constant, mean, axes, coreset.space, coreset.columns)
