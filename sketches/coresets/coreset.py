"""The public coreset types: a weighted sample with methods for every query."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from sketches import validation
from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.nearest import PointSet
from sketches.clustering.result import Clustering
from sketches.constraints.options import Constraints
from sketches.coresets import constrained, fitting, queries
from sketches.coresets.reductions import ReducedSample, reduce_sample
from sketches.coresets.sample import WeightedSample
from sketches.coresets.typical import TypicalPoints, find_typical_points
from sketches.errors import InvalidInputError
from sketches.threads import call_with_threads


class Coreset(WeightedSample):
    """Weighted points whose clustering cost approximates that of a larger point set.

    `WeightedSample` documents the constructor's arguments and the attributes.

    >>> result = Coreset([[0.0], [1.0], [10.0]], [3, 1, 1]).cluster(2)
    >>> sorted(result.centers.tolist()), result.cost
    ([[0.0], [10.0]], 1.0)
    """

    threads: int | None = None  # the most threads that a query uses, or None for the default

    def __repr__(self) -> str:
        return f"<Coreset: {len(self)} points, dim={self.dim}, weight={self.weights.sum():.10g}, exact={self.exact}>"

    def cost(self, centers: ArrayLike, objective: str = "k-median") -> float:
        """Return the cost of assigning each point to the nearest of `centers`.

        Args:
            centers: Shape (m, dim).
            objective: "k-median" for the weighted sum of distances, "k-means" for that of squared distances,
                or "k-center" for the largest distance.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        power = validation.get_objective_power(objective)
        _, distances = self._assign_points(centers)
        if objective == "k-center":
            return float(distances.max(initial=0))
        return compute_weighted_sum(self.weights, distances**power)

    def _assign_points(self, centers: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each point's nearest centre, and the distance to it."""
        center_rows = fitting.validate_centers(self, centers)
        if not len(self):
            return np.empty(0, np.int64), np.empty(0)
        points = PointSet(self.space.embed(self.points))
        nearest = call_with_threads(self.threads, points.assign, self.space.embed(center_rows))
        return nearest.labels, self.space.convert_squared_distances(nearest.squared_distances)

    def cluster(
        self,
        k: int | Literal["auto"] | None = None,
        objective: str = "k-median",
        *,
        seed: int = 0,
        previous: fitting.WarmStart = None,
        reuse_ids: bool = False,
        effort: int = 1,
        outliers: float = 0,
        min_size: float | None = None,
        max_size: float | None = None,
        fair: float | None = None,
        fixed: ArrayLike | None = None,
        candidates: ArrayLike | None = None,
        opening_cost: float | None = None,
    ) -> Clustering:
        """Find k centres, or return the distinct points if there are at most k.

        Args:
            k: The cluster count. "auto" selects the number of well-separated groups, from 2 to 50.
            objective: "k-median", "k-means" or "k-center".
            seed: The seed of the search. The same seed gives the same result.
            previous: A result or (m, dim) centres to start from; m need not equal k. A result's ids carry over.
            reuse_ids: Whether ids are always the row indices of the centres. A cluster keeps the row that it had in
                `previous`, and a new cluster takes the row of a removed one.
            effort: A multiplier for the search budget. 0 selects one short descent where that is faster.
            outliers: The number of points, or the weight, that may be excluded from the cost.
            min_size: The lower bound on each cluster's size.
            max_size: The upper bound on each cluster's size.
            fair: The largest difference between a group's share of a cluster and its overall share, such as 0.02.
            fixed: Shape (f, dim). Centres that do not move; k includes them.
            candidates: Shape (c, dim). The sites from which the other centres are chosen.
            opening_cost: The cost of each centre that is not fixed. k is then an optional upper limit.

        Raises:
            InvalidInputError: An argument is invalid.
            InfeasibleConstraintsError: No clustering satisfies the constraints.
            ProblemTooLargeError: The constrained problem exceeds a size limit.
            SolverTimeoutError: An enclosing `time_limit` expired.
        """
        constraints = Constraints(outliers, min_size, max_size, fair, fixed, candidates, opening_cost)
        constraints.validate_options(k, objective)
        if isinstance(k, str) and k == "auto":
            k = call_with_threads(self.threads, queries.choose_k, self, objective, seed, previous)
        if not isinstance(reuse_ids, bool | np.bool_):
            raise InvalidInputError(f"reuse_ids must be True or False, not {reuse_ids!r}")
        if reuse_ids:
            previous = fitting.validate_warm_start(self, previous).enable_id_reuse()
        if k is None or constraints.active_names or objective == "k-center":
            fit = partial(constrained.fit_constrained_clustering, self, k, objective, constraints)
        else:
            fit = partial(fitting.fit_clustering, self, k, objective)
        result = call_with_threads(self.threads, fit, seed, previous, effort)
        assigns_nearest = not (outliers or min_size or max_size or fair or opening_cost)
        if self.threads is not None:
            result = replace(result, threads=self.threads)
        return self._adjust_result(result, assigns_nearest)

    def evaluate(self, centers: ArrayLike, objective: str = "k-median") -> Clustering:
        """Return the cost and sizes, with their intervals, of (m, dim) `centers`, which do not move.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        result = call_with_threads(self.threads, fitting.evaluate_centers, self, centers, objective)
        return self._adjust_result(replace(result, fitted=False, threads=self.threads), assigns_nearest=True)

    def _adjust_result(self, result: Clustering, assigns_nearest: bool) -> Clustering:
        """A hook for subclasses whose cost is more than that of their rows."""
        return result

    def cost_curve(
        self, ks: Iterable[int], objective: str = "k-median", *, seed: int = 0
    ) -> list[Clustering]:
        """Return a clustering for each of `ks`, in their order. The cost never rises with k.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        return queries.compute_cost_curve(
            ks, lambda k, centers: self.cluster(k, objective, seed=seed, previous=centers)
        )

    def isolated(self, n: int = 10) -> queries.Isolated:
        """Return the n points that are farthest from any other. A sketch samples these with high probability.

        Raises:
            InvalidInputError: `n` is not a positive integer.
        """
        return call_with_threads(self.threads, queries.find_isolated_points, self, n)

    def find_typical(self, result: Clustering, n: int = 5) -> dict[int, TypicalPoints]:
        """Return, by cluster id, the n points of each cluster of `result` that are nearest to its centre.

        Raises:
            InvalidInputError: `n` is not a positive integer, or `result` is not a clustering of such points.
        """
        return find_typical_points(self, result, n)

    def reduce(
        self,
        size: int,
        method: str = "sensitivity",
        *,
        k: int = 20,
        objective: str = "k-median",
        seed: int = 0,
    ) -> Coreset:
        """Return at most `size` weighted points on which up to `k` centres have about the same cost.

        Args:
            size: The largest row count of the result. A coreset that is no larger is returned unchanged.
            method: "sensitivity", "rings", "tree", "grids", "rays" or "splitting".
            k: The largest cluster count that the result is for.
            objective: "k-median" or "k-means".
            seed: The seed of the reduction.

        Raises:
            InvalidInputError: An argument is invalid, or `size` is below the number of groups.
        """
        reduced = reduce_sample(self, size, method, k, objective, seed)
        return self if reduced is None else self._apply_reduction(reduced)

    def _apply_reduction(self, reduced: ReducedSample) -> Self:
        result = self.take_rows(reduced.source_rows)
        if result.ids is not None and (is_mean := (reduced.points != result.points).any(axis=1)).any():
            result.ids = np.where(is_mean, np.array(None), result.ids)
        result.points, result.weights, result.copies = reduced.points, reduced.weights, reduced.copies
        result.exact, result.calibration_cells = reduced.exact, None
        result.diagnostics = replace(self.diagnostics, coverage_radius=np.inf)
        return result

    def select(self, columns: Sequence[int | str] | None = None, group: int | str | None = None) -> Coreset:
        """Return the coreset of some columns, of one group, or both.

        Args:
            columns: Column names or indices. Defaults to all columns.
            group: A group label. Defaults to all rows.

        Raises:
            InvalidInputError: A column is unknown or cannot be selected, or the sample has no row of `group`.
        """
        subset = self if group is None else queries.select_sample_group(self, group)
        return subset if columns is None else queries.select_sample_columns(subset, columns)


class CentroidCoreset(Coreset):
    """A coreset whose rows are the means of subsets of the data, with the scatter of each subset.

    Means alone understate every cost, so `cost`, `cluster` and `evaluate` add the scatter. The cost is that of
    assigning each subset whole, which is at least the true cost (approximately so on a sphere). Its interval
    extends down to the bound from the triangle inequality, and is deterministic unless `is_sampled`.

    Args:
        points: Shape (n, dim). The means.
        weights: Shape (n,). The weight of each subset.
        scatters: Shape (n,). Each subset's weighted sum of squared distances to its mean. `constant` is their sum.
        options: The keyword arguments of `WeightedSample`.
    """

    ROW_ATTRIBUTES = (*Coreset.ROW_ATTRIBUTES, "scatters")

    def __init__(
        self,
        points: ArrayLike,
        weights: np.ndarray,
        scatters: np.ndarray,
        **options: Any,
    ) -> None:
        # A mean of different points is not an observed point.
        options.setdefault("copies", np.where(scatters > 0, 0, weights))
        super().__init__(points, weights, **options)
        self.scatters = scatters[weights > 0]
        self.is_sampled = False  # whether the rows also represent other subsets, as after `reduce`
        self.constant = float(self.scatters.sum())

    def _apply_reduction(self, reduced: ReducedSample) -> Self:
        """Keep `constant`, and distribute it over the new rows like the variances of their source rows."""
        result = super()._apply_reduction(reduced)
        scatters = result.weights * (self.scatters / self.weights)[reduced.source_rows]
        shares = scatters if scatters.any() else result.weights
        result.scatters, result.is_sampled = shares * (self.constant / shares.sum()), True
        return result

    def cost(self, centers: ArrayLike, objective: str = "k-median") -> float:
        cost_of_means = super().cost(centers, objective)
        if self.exact or objective == "k-center":
            return cost_of_means
        if objective == "k-means":
            return cost_of_means + self.constant
        return float(self.weights @ self._compute_rms_distances(self._assign_points(centers)[1]))

    def _compute_rms_distances(self, distances: np.ndarray) -> np.ndarray:
        """From each mean's distance to a centre, return the root mean square distance of its subset."""
        return np.sqrt(distances**2 + self.scatters / self.weights)

    def _adjust_result(self, result: Clustering, assigns_nearest: bool) -> Clustering:
        if self.exact:
            return result
        if result.objective == "k-center":
            warning = "A summary does not store its farthest points: the radius is that of its means"
            return replace(result, warnings=[*result.warnings, warning])
        lower_factor, upper_factor = 1.0, 1.0
        if self.is_sampled and result.cost:
            lower_factor, upper_factor = (bound / result.cost for bound in result.cost_interval)
        labels, distances = self._assign_points(result.centers)
        rms_distances, variances = self._compute_rms_distances(distances), self.scatters / self.weights
        power = validation.get_objective_power(result.objective)
        if not assigns_nearest:
            # At a centre that is not the nearest, a subset's scatter adds no more than at the nearest.
            cost = result.cost + float(self.weights @ (rms_distances**power - distances**power))
            displacement = float(self.weights @ variances ** (power / 2)) ** (1 / power)
            assignment_cost = max(result.cost - result.opening_cost, 0)
            min_cost = max(assignment_cost ** (1 / power) - displacement, 0) ** power
            cost_interval = min_cost * lower_factor + result.opening_cost, cost * upper_factor
            return replace(result, cost=cost, cost_interval=cost_interval)
        cost = float(self.weights @ rms_distances**power)
        min_cost = float(self.weights @ np.maximum(distances - np.sqrt(variances), 0) ** power)
        distance_sums = np.bincount(labels, self.weights * rms_distances, len(result.centers))
        return replace(
            result,
            cost=cost,
            cost_interval=(min_cost * lower_factor, cost * upper_factor),
            mean_distances=np.divide(
                distance_sums, result.sizes, out=np.zeros_like(distance_sums), where=result.sizes > 0
            ),
        )
