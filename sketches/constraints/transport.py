"""The optimal assignment to given centres under load constraints, by column generation.

Under good dual variables nearly every point has one clearly best centre. The linear program therefore starts
with only the moves across nearby boundaries, and adds moves until none has a negative reduced cost.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from sketches.clustering.deadline import check_deadline, create_timeout_error, time_limit
from sketches.constraints.load_constraints import LoadConstraints
from sketches.constraints.problem import Flows, add_offsets
from sketches.errors import InfeasibleConstraintsError

INITIAL_MOVES, MOVES_PER_CONSTRAINT = 600, 8
INITIAL_MOVES_PER_GROUP = 4  # into each centre
RELATIVE_TOLERANCE = 1e-9
TIMEOUT_SECONDS = 120  # for all the linear programs of one assignment
STATUS_TIMEOUT, STATUS_INFEASIBLE = 1, 2  # linprog's status codes


@time_limit(TIMEOUT_SECONDS)
def solve_transport(
    constraints: LoadConstraints, costs: np.ndarray, duals: np.ndarray, cost_scale: float
) -> tuple[np.ndarray, Flows]:
    """Return the optimal dual variables and flows.

    costs: (columns, n) costs per unit of weight.
    duals: an estimate, which affects only the running time.
    cost_scale: a typical unit cost, above 0. It scales the tolerances.

    Raises `InfeasibleConstraintsError` if no assignment meets the constraints, and `SolverTimeoutError` after
    TIMEOUT_SECONDS or the caller's deadline.
    """
    all_points = np.arange(costs.shape[1])
    reduced_costs = add_offsets(costs, constraints.compute_offsets(duals), constraints.group_indices)
    base_labels = reduced_costs.argmin(axis=0)
    if not len(duals):
        return duals, Flows(all_points, base_labels, constraints.weights)
    reduced_costs -= reduced_costs[base_labels, all_points]
    batch_size = INITIAL_MOVES + MOVES_PER_CONSTRAINT * len(duals)
    is_allowed = np.zeros(costs.shape, bool)
    is_allowed[base_labels, all_points] = True
    move_count, moves_per_group = batch_size, INITIAL_MOVES_PER_GROUP
    while True:
        _allow_group_moves(is_allowed, reduced_costs, base_labels, constraints.group_indices, moves_per_group)
        is_allowed.flat[_find_smallest(reduced_costs.ravel(), len(all_points) + move_count)] = True
        if solution := _solve_restricted(constraints, costs, base_labels, is_allowed, cost_scale):
            break
        if len(all_points) + move_count >= costs.size:
            raise InfeasibleConstraintsError(
                f"no assignment of a total weight of {constraints.weights.sum():g} meets all the constraints: "
                "loosen min_size, max_size or fair"
            )
        move_count, moves_per_group = 2 * move_count, 3 * moves_per_group

    while solution:
        duals, flows = solution
        adjusted_costs = add_offsets(costs, constraints.compute_offsets(duals), constraints.group_indices)
        best_labels = adjusted_costs.argmin(axis=0)
        min_costs = adjusted_costs[best_labels, all_points]
        gains = np.where(is_allowed, adjusted_costs, np.inf).min(axis=0) - min_costs
        improvable = np.flatnonzero(gains > RELATIVE_TOLERANCE * cost_scale / 10)
        if not len(improvable):
            break
        # Duals that few moves determine can be inaccurate, so rank the new moves by the initial estimate.
        improvable = improvable[
            _find_smallest(reduced_costs[best_labels[improvable], improvable], batch_size)
        ]
        is_allowed[best_labels[improvable], improvable] = True
        # Also add the near ties, each of which would otherwise take another round.
        adjusted_costs -= min_costs
        is_allowed.flat[
            _find_smallest(np.where(is_allowed, np.inf, adjusted_costs).ravel(), batch_size // 4)
        ] = True
        batch_size *= 2
        solution = _solve_restricted(constraints, costs, base_labels, is_allowed, cost_scale)
    return duals, flows


def _allow_group_moves(
    is_allowed: np.ndarray,
    reduced_costs: np.ndarray,
    base_labels: np.ndarray,
    group_indices: np.ndarray,
    count: int,
) -> None:
    """Allow the `count` cheapest moves of each group into each centre, so that every centre can get a rare group."""
    columns = np.arange(len(reduced_costs))[:, None]
    for members in np.split(
        np.argsort(group_indices, kind="stable"), np.cumsum(np.bincount(group_indices))[:-1]
    ):
        move_costs = np.where(base_labels[members] == columns, np.inf, reduced_costs[:, members])
        cheapest = move_costs.argpartition(min(count, len(members) - 1), axis=1)[:, :count]
        is_allowed[columns, members[cheapest]] = True


def _find_smallest(values: np.ndarray, count: int) -> np.ndarray:
    return np.arange(len(values)) if count >= len(values) else np.argpartition(values, count)[:count]


def _solve_restricted(
    constraints: LoadConstraints,
    costs: np.ndarray,
    base_labels: np.ndarray,
    is_allowed: np.ndarray,
    cost_scale: float,
) -> tuple[np.ndarray, Flows] | None:
    """Solve with only the allowed moves, or return None if that is infeasible.

    The variables are the weight of each move away from `base_labels`, followed by the load table.
    """
    labels, points = np.nonzero(is_allowed)
    is_move = labels != base_labels[points]
    labels, points = labels[is_move], points[is_move]
    weight_unit = 2.0 ** np.round(np.log2(constraints.weights.mean()))  # division by a power of two is exact
    weights, point_count = constraints.weights / weight_unit, len(base_labels)
    base_flows = Flows(np.arange(point_count), base_labels, weights)
    move_count, (row_count, column_count) = len(points), constraints.shape
    cell_count, sources = row_count * column_count, base_labels[points]

    group_row, total_row = constraints.group_indices[points] * column_count, cell_count - column_count
    cells = np.concatenate([group_row + labels, total_row + labels, group_row + sources, total_row + sources])
    load_changes = sparse.coo_array(
        (np.repeat([-1.0, 1.0], 2 * move_count), (cells, np.tile(np.arange(move_count), 4))),
        (cell_count, move_count),
    )
    # A point with one move needs no supply constraint, because that variable's bound is equivalent.
    multi_move_points = np.flatnonzero(np.bincount(points, minlength=point_count) > 1)
    supplies = sparse.csr_array(
        (np.ones(move_count), (points, np.arange(move_count))), (point_count, move_count)
    )
    bounds = np.full((move_count + cell_count, 2), (-np.inf, np.inf))
    bounds[:move_count, 0], bounds[:move_count, 1] = 0, weights[points]
    cost_unit = cost_scale / 1000  # HiGHS's tolerances are absolute, and boundaries must be precise
    move_costs = (costs[labels, points] - costs[sources, points]) / cost_unit
    result = linprog(
        np.concatenate([np.clip(move_costs, -1e15, 1e15), np.zeros(cell_count)]),
        A_ub=sparse.block_diag([supplies[multi_move_points], constraints.matrix]),
        b_ub=np.concatenate([weights[multi_move_points], constraints.bounds / weight_unit]),
        A_eq=sparse.hstack([load_changes, sparse.eye_array(cell_count)]),
        b_eq=constraints.compute_loads(base_flows).ravel(),
        bounds=bounds,
        method="highs-ds",
        options={"presolve": False, "time_limit": check_deadline()},
    )
    if result.status == STATUS_TIMEOUT:
        raise create_timeout_error()
    if not result.success:
        # Without presolve, HiGHS can report an infeasible program as "unknown", so any failure counts as that.
        if result.status != STATUS_INFEASIBLE and is_allowed.all():
            raise InfeasibleConstraintsError(
                f"the linear program found no assignment ({result.message}): loosen min_size, max_size or fair"
            )
        return None
    moved = result.x[:move_count]
    flows = Flows(
        np.concatenate([base_flows.point_indices, points]),
        np.concatenate([base_labels, labels]),
        np.concatenate([weights - np.bincount(points, moved, point_count), moved]) * weight_unit,
    )
    duals = np.maximum(-result.ineqlin.marginals[len(multi_move_points) :], 0) * cost_unit
    return duals, flows.select_entries(
        flows.weights > RELATIVE_TOLERANCE * constraints.weights[flows.point_indices]
    )
