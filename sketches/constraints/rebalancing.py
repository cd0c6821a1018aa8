"""Correct the labels of a complete data set so that they meet a clustering's size bounds.

The labelling rule is fitted to a sample, so on all rows it can miss a bound by a few percent. The exact
assignment then moves the rows for which that costs least.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sketches.clustering.result import UNKNOWN_GROUP, Clustering, mask_beyond_radius, select_offsets
from sketches.constraints.duals import estimate_duals
from sketches.constraints.load_constraints import LoadConstraints
from sketches.constraints.transport import solve_transport
from sketches.errors import InfeasibleConstraintsError
from sketches.validation import get_objective_power

MAX_PAIRS = 5_000_000  # rows times centres in the linear program, unless more rows than that must move
MAX_ROUNDS = 6  # of tightening the bounds, for weighted rows that the assignment would split
NO_CLUSTER = -1


class RowMoves(NamedTuple):
    """The rows whose labels change."""

    rows: np.ndarray  # ascending row indices
    labels: np.ndarray  # the new centre index of each


def compute_assignment_costs(
    clustering: Clustering, distances: np.ndarray, group_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return the (m, k) costs plus offsets under the labelling rule of `clustering`.

    distances: (m, k), from `clustering.transform`.
    group_indices: (m,) indices into `clustering.group_names`, or -1 for an unknown group, which is the default.
    """
    costs = distances ** get_objective_power(clustering.objective)
    if (
        clustering.objective == "k-center"
    ):  # exceeding the radius costs more than any chain of moves within it
        costs[np.isinf(mask_beyond_radius(distances, clustering.cost))] += (
            2 * distances.shape[1] * clustering.cost
        )
    if clustering.offsets is None:
        return costs
    if group_indices is None or len(clustering.offsets) == 1:
        group_indices = np.full(1, UNKNOWN_GROUP)
    return costs + select_offsets(clustering.offsets, group_indices)


def rebalance_labels(
    labels: np.ndarray,
    weights: np.ndarray,
    *,
    cluster_count: int,
    min_size: float,
    max_size: float,
    iterate_costs: Callable[[np.ndarray], Iterable[np.ndarray]],
) -> RowMoves:
    """Return the cheapest moves after which every cluster's weight is from `min_size` to `max_size`.

    labels: (n,) centre indices. Rows with NO_CLUSTER are ignored.
    weights: (n,) finite and non-negative. No row is split.
    iterate_costs: takes ascending row indices, and yields those rows' costs in order, in (m, cluster_count)
        blocks. It is called at most twice.

    Raises `InfeasibleConstraintsError` if no such labels are found, and `SolverTimeoutError` on a timeout.
    """
    rows = np.flatnonzero((labels != NO_CLUSTER) & (weights > 0))
    labels, weights = labels[rows], weights[rows]
    lower, upper = (min_size, max_size) if (weights % 1).any() else (np.ceil(min_size), np.floor(max_size))
    loads = np.bincount(labels, weights, cluster_count)
    if not (violations := _compute_violations(loads, lower, upper)).any():
        return RowMoves(np.empty(0, np.int64), np.empty(0, np.int64))
    if cluster_count * lower <= loads.sum() <= cluster_count * upper:
        max_violation = (np.abs(violations) / loads.clip(loads.mean())).max()
        fraction = max(MAX_PAIRS / (len(rows) * cluster_count), 2 * max_violation)
        movable = (
            _select_boundary_rows(labels, fraction, iterate_costs(rows))
            if fraction < 1
            else np.arange(len(rows))
        )
        costs = np.concatenate(list(iterate_costs(rows[movable]))).T.copy()
        fixed_loads = loads - np.bincount(labels[movable], weights[movable], cluster_count)
        new_labels = _assign_unsplit_rows(costs, weights[movable], lower - fixed_loads, upper - fixed_loads)
        if new_labels is not None:
            is_moved = new_labels != labels[movable]
            return RowMoves(rows[movable[is_moved]], new_labels[is_moved])
    raise InfeasibleConstraintsError(
        f"The rows, with a total weight of {loads.sum():,.10g}, could not be fitted within min_size={min_size:,.10g} "
        f"and max_size={max_size:,.10g}: the {cluster_count} clusters have sizes from {loads.min():,.10g} to "
        f"{loads.max():,.10g}. Cluster the rows again with wider bounds or another k"
    )


def _compute_violations(
    loads: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float
) -> np.ndarray:
    """Return each load's excess over `upper` (positive) or shortfall below `lower` (negative)."""
    return loads - loads.clip(lower, upper)


def _select_boundary_rows(
    labels: np.ndarray, fraction: float, cost_blocks: Iterable[np.ndarray]
) -> np.ndarray:
    """Return the `fraction` of each cluster's rows that have the smallest gap between their two lowest costs."""
    gaps = np.concatenate([np.ptp(np.partition(costs, 1, axis=1)[:, :2], axis=1) for costs in cost_blocks])
    order, counts = np.lexsort((gaps, labels)), np.bincount(labels)
    ranks = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[order]]
    return np.sort(order[ranks < fraction * counts[labels[order]]])


def _assign_unsplit_rows(
    costs: np.ndarray, weights: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray | None:
    """Return the cheapest label for each column of the (k, m) `costs` within the (k,) load bounds, or None."""
    k, row_count = costs.shape
    cost_scale = float(np.ptp(costs, axis=0).mean()) / k or 1.0
    columns, signs = np.tile(np.arange(k), 2), np.repeat([1.0, -1.0], k)
    matrix = sparse.csr_array((signs, (np.arange(2 * k), k + columns)), (2 * k, 2 * k))
    bounds = np.concatenate([np.minimum(upper, weights.sum()), -np.maximum(lower, 0)])
    group_indices = np.zeros(row_count, np.int64)
    constraints = LoadConstraints(matrix, matrix.T.tocsr(), bounds, columns, (2, k), group_indices, weights)
    duals = estimate_duals(constraints, costs, np.zeros(2 * k), cost_scale, 30).duals
    for _ in range(MAX_ROUNDS):
        try:
            duals, flows = solve_transport(constraints, costs, duals, cost_scale)
        except InfeasibleConstraintsError:
            return None
        labels = flows.labels[flows.find_largest_entries()]
        violations = _compute_violations(np.bincount(labels, weights, k), lower, upper)[columns]
        if not violations.any():
            return labels
        # Rounding split rows violated a bound. Tighten that bound and solve again.
        max_split_weight = weights[np.bincount(flows.point_indices) > 1].max(initial=0)
        margins = np.where(signs * violations > 0, np.maximum(max_split_weight / 2, np.abs(violations)), 0)
        constraints = constraints._replace(bounds=constraints.bounds - margins)
    return None
