"""The input and output of the constrained solvers. Coordinates are embedded, and costs are in the user's units."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sketches.clustering.deadline import check_deadline
from sketches.clustering.distances import compute_weighted_sum, fill_squared_distances
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Problem, Solution
from sketches.limits import MAX_DENSE_K
from sketches.space import Space


@dataclass(frozen=True, eq=False)
class ConstrainedProblem:
    """A validated problem, whose size bounds are consistent with its total weight."""

    base: Problem  # n > 0 points, distinct within each group. For k-center the power is 1
    space: Space
    objective: str
    k: int | None  # includes the fixed centres. With `opening_cost` it is an upper bound, or None
    initial_centers: np.ndarray  # (m, dim) for a warm start; empty for a cold one
    effort: int
    fixed: np.ndarray  # (f, dim), possibly empty
    candidates: np.ndarray | None = None  # (c, dim) distinct sites, excluding the fixed centres
    opening_cost: float | None = None  # for each centre that is not fixed
    outliers: float = 0.0  # the weight that may be excluded
    min_size: float = 0.0
    max_size: float = np.inf
    fair: float | None = None  # the maximum difference between a group's share of a cluster and of all points
    groups: np.ndarray | None = None  # (n,) group indices from 0, with none unused; only with `fair`
    is_repeated: np.ndarray | None = None  # (n,) whether the point represents several input rows

    @property
    def points(self) -> PointSet:
        return self.base.points

    @property
    def weights(self) -> np.ndarray:
        return self.base.weights

    @property
    def has_size_bounds(self) -> bool:
        return self.min_size > 0 or self.max_size < np.inf

    @property
    def group_indices(self) -> np.ndarray:
        """`groups`, or all zeros if fairness is not required."""
        return np.zeros(len(self.weights), np.int64) if self.groups is None else self.groups

    @property
    def center_count_range(self) -> tuple[int, int]:
        """The minimum and maximum number of centres, including the fixed ones."""
        maximum = self.k or max(MAX_DENSE_K, len(self.fixed))
        if self.candidates is not None:
            maximum = min(maximum, len(self.fixed) + len(self.candidates))
        return maximum if self.opening_cost is None else max(len(self.fixed), 1), maximum

    def select_points(self, indices: np.ndarray, weights: np.ndarray) -> ConstrainedProblem:
        """Return the same problem for the points at `indices`, with new `weights`."""
        return replace(
            self,
            base=self.base._replace(points=PointSet(self.points.rows[indices]), weights=weights),
            groups=None if self.groups is None else self.groups[indices],
            is_repeated=None if self.is_repeated is None else self.is_repeated[indices],
        )

    def round_size_bounds(self, k: int) -> ConstrainedProblem:
        """Round the size bounds inwards if the weights are integers and `k` clusters remain feasible.

        Integer bounds and weights give an integer optimum, which splits no input row.
        """
        min_size, max_size, total_weight = np.ceil(self.min_size), np.floor(self.max_size), self.weights.sum()
        is_feasible = (
            min_size <= max_size
            and k * min_size <= total_weight
            and k * max_size >= total_weight - self.outliers
        )
        if (self.weights % 1).any() or not is_feasible:
            return self
        return replace(self, min_size=float(min_size), max_size=float(max_size))

    def compute_distances(self, centers: np.ndarray) -> np.ndarray:
        """Return the (m, n) distances from the (m, dim) `centers` to the points, in the metric's units."""
        check_deadline()
        squared = np.empty((len(centers), len(self.points)))
        fill_squared_distances(self.points.tiles, np.ascontiguousarray(centers), squared)
        return self.space.convert_squared_distances(squared)

    def compute_costs(self, centers: np.ndarray) -> np.ndarray:
        """Return the (m, n) costs per unit of weight of assigning each point to each of `centers`."""
        return self.compute_distances(centers) ** self.base.power

    def convert_to_costs(self, squared_distances: np.ndarray) -> np.ndarray:
        """Convert squared straight-line distances to costs per unit of weight."""
        return self.space.convert_squared_distances(squared_distances) ** self.base.power

    def compute_total_cost(self, solution: Solution) -> float:
        """Return the assignment cost of `solution` in the user's units, plus its opening costs."""
        costs = self.convert_to_costs(solution.assignment.squared_distances)
        opened_count = len(solution.centers) - len(self.fixed)
        return compute_weighted_sum(self.weights, costs) + (self.opening_cost or 0.0) * opened_count


class Flows(NamedTuple):
    """A fractional assignment, as parallel arrays.

    A point's weight may be split among centres. Weight that is in no flow is excluded as an outlier.
    """

    point_indices: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def select_entries(self, selection: np.ndarray) -> Flows:
        """Return the flows that `selection`, a mask or an array of indices, selects."""
        return Flows(self.point_indices[selection], self.labels[selection], self.weights[selection])

    def find_largest_entries(self) -> np.ndarray:
        """Return the index of each point's largest flow, in the order of the points."""
        order = np.lexsort((-self.weights, self.point_indices))
        return order[np.unique(self.point_indices[order], return_index=True)[1]]


class ConstrainedSolution(NamedTuple):
    """Centres, the flows to them, and the rule that labels other points."""

    centers: np.ndarray  # (m, dim), starting with the fixed ones
    flows: Flows
    # A point goes to the centre with the lowest cost plus offset. The shape is (1, m), or (groups, m) under
    # fairness. None means the nearest centre.
    offsets: np.ndarray | None = None
    radius: float = np.inf  # under k-center, the rule excludes centres beyond this distance


def build_nearest_flows(problem: ConstrainedProblem, solution: Solution) -> Flows:
    """Return the flows that send each point's weight to its centre in `solution`."""
    return Flows(np.arange(len(problem.weights)), solution.assignment.labels, problem.weights)


def add_offsets(costs: np.ndarray, offsets: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Add to the (m, n) `costs` each point's row of the (groups, m) `offsets`."""
    return costs + (offsets.T if len(offsets) == 1 else offsets.T[:, group_indices])
