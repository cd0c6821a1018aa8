"""Clustering under size bounds or fairness, by alternating an assignment with centre updates.

The search uses approximate dual variables on a sample. It also relocates centres, because updates alone never
move one from a sparse region to a dense one. The final assignment is exact and uses every point.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.seeding import sample_indices
from sketches.constraints.center_update import move_centers
from sketches.constraints.duals import SOFTMIN_TEMPERATURE, estimate_duals
from sketches.constraints.facility_location import solve_facility_location
from sketches.constraints.labeling_rule import center_offsets
from sketches.constraints.load_constraints import LoadConstraints, build_load_constraints, compute_cost_table
from sketches.constraints.outliers import solve_with_outliers
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution, Flows, add_offsets
from sketches.constraints.transport import RELATIVE_TOLERANCE, solve_transport
from sketches.errors import InfeasibleConstraintsError, ProblemTooLargeError

MAX_PAIRS = 30_000_000  # points times centres
MAX_LOAD_CELLS = 10_000  # groups times centres
MAX_BOUNDARIES = 500_000  # groups times centres squared, to which the exact assignment's time is proportional
MIN_SAMPLE_SIZE, SAMPLE_SIZE_PER_CENTER = 2000, 30
MAX_RELOCATIONS = 20  # for each unit of effort
RELOCATION_WORK = 1e7  # relocations times pairs. With hundreds of centres, each relocation gains little
MAX_VIOLATION = 0.3  # a larger relative violation means that the dual variables have not converged
MAX_EXACT_PAIRS = 2000  # up to this size, single points matter and exact rounds are cheap


class _SearchState(NamedTuple):
    centers: np.ndarray
    duals: np.ndarray
    flows: Flows  # includes the column of outliers
    cost: float
    cost_scale: float  # a typical cost per unit of weight, above 0

    @property
    def inlier_flows(self) -> Flows:
        return self.flows.select_entries(self.flows.labels < len(self.centers))


def solve_balanced(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution:
    """Solve k-median or k-means with size bounds or fairness, and any outliers, fixed centres and candidates.

    Raises `ProblemTooLargeError` above this module's limits, `InfeasibleConstraintsError` if no assignment meets
    the constraints, and `SolverTimeoutError` after the deadline.
    """
    _validate_problem_size(problem)
    centers = _choose_initial_centers(problem, rng)
    k = len(centers)
    _validate_capacity(problem, k)
    problem = problem.round_size_bounds(k)
    constraints = build_load_constraints(problem, k)
    sample = _sample_problem(problem, centers, rng)
    state = _search_centers(sample, centers, rng)
    if sample is not problem:
        has_same_constraints = build_load_constraints(sample, k).matrix.shape == constraints.matrix.shape
        duals = state.duals if has_same_constraints else np.zeros(len(constraints.bounds))
        state = _assign_approximately(problem, constraints, state.centers, duals, state.cost_scale, 30)
    state = _refine_exactly(problem, constraints, _refine_state(problem, constraints, state, 15, 3e-4), rng)
    flows, offsets = state.inlier_flows, constraints.compute_offsets(state.duals)[:, :k]
    offsets = center_offsets(problem, problem.compute_costs(state.centers), offsets, flows, state.cost_scale)
    return ConstrainedSolution(state.centers, flows, offsets)


def _validate_problem_size(problem: ConstrainedProblem) -> None:
    point_count, k = len(problem.points), problem.k or 1
    if point_count * k > MAX_PAIRS:
        raise ProblemTooLargeError(
            f"size bounds and fairness take up to {MAX_PAIRS:,} points times centres, not {point_count:,} x {k}: "
            "query a Sketch of the points, or lower k"
        )
    max_groups = min(MAX_LOAD_CELLS // k, MAX_BOUNDARIES // k**2)
    if problem.groups is not None and (group_count := problem.groups.max() + 1) > max_groups:
        raise ProblemTooLargeError(
            f"fairness at k = {k} takes up to {max_groups:,} groups, not {group_count:,}: "
            "merge rare groups, or lower k"
        )


def _choose_initial_centers(problem: ConstrainedProblem, rng: np.random.Generator) -> np.ndarray:
    if len(problem.initial_centers) == problem.k and problem.candidates is None and not len(problem.fixed):
        centers = problem.initial_centers  # an unconstrained solve would discard the previous arrangement
    else:
        solver = solve_with_outliers if problem.outliers > 0 else solve_facility_location
        centers = solver(replace(problem, effort=1), rng).centers
    # With fewer distinct points than k, a point heavier than max_size still needs several centres.
    weights, unused_count = problem.weights, (problem.k or 0) - len(centers)
    while unused_count > 0 and problem.candidates is None and problem.max_size < weights.max():
        excess_weights = weights - (problem.compute_distances(centers) == 0).sum(axis=0) * problem.max_size
        if excess_weights.max() <= 0:
            break
        centers, unused_count = (
            np.vstack([centers, problem.points.rows[excess_weights.argmax()]]),
            unused_count - 1,
        )
    return centers


def _validate_capacity(problem: ConstrainedProblem, k: int) -> None:
    total_weight, margin = problem.weights.sum(), 1 + RELATIVE_TOLERANCE
    if (
        k * problem.min_size > total_weight * margin
        or k * problem.max_size * margin < total_weight - problem.outliers
    ):
        raise InfeasibleConstraintsError(
            f"{k} clusters with min_size={problem.min_size:g} and max_size={problem.max_size:g} cannot hold a "
            f"total weight of {total_weight:g}: widen the bounds or change k"
        )


def _sample_problem(
    problem: ConstrainedProblem, centers: np.ndarray, rng: np.random.Generator
) -> ConstrainedProblem:
    """Sample by weight and cost. Each group keeps its total weight, so the constraints are unchanged."""
    weights, size = (
        problem.weights,
        max(MIN_SAMPLE_SIZE, SAMPLE_SIZE_PER_CENTER * len(centers)) * problem.effort,
    )
    if len(weights) <= 1.5 * size:
        return problem
    groups, nearest = problem.group_indices, problem.points.assign(centers)
    costs = weights * nearest.squared_distances ** (problem.base.power / 2)
    probabilities = np.minimum(size * (0.7 * weights / weights.sum() + 0.3 * costs / (costs.sum() or 1)), 1)
    probabilities[np.unique(groups, return_index=True)[1]] = 1
    # Systematic sampling, stratified by group and by the two nearest centres.
    order = np.lexsort((nearest.second_labels, nearest.labels, groups))
    draw_counts = np.floor(np.cumsum(np.append(rng.random(), probabilities[order])))
    kept = np.union1d(order[np.diff(draw_counts) > 0], np.flatnonzero(probabilities == 1))
    sample_weights = weights[kept] / probabilities[kept]
    sample_weights *= (np.bincount(groups, weights) / np.bincount(groups[kept], sample_weights))[groups[kept]]
    return problem.select_points(kept, sample_weights)


def _search_centers(
    problem: ConstrainedProblem, centers: np.ndarray, rng: np.random.Generator
) -> _SearchState:
    constraints = build_load_constraints(problem, len(centers))
    state = _refine_state(problem, constraints, _initialize_state(problem, constraints, centers), 25, 1e-3)
    if len(centers) == len(problem.fixed):
        return state
    pair_count = len(centers) * len(problem.points)
    for _ in range(
        problem.effort * int(np.clip(RELOCATION_WORK * problem.effort / pair_count, 2, MAX_RELOCATIONS))
    ):
        centers, duals = _relocate_center(problem, constraints, state, rng)
        trial = _assign_approximately(problem, constraints, centers, duals, state.cost_scale, 15)
        trial = _refine_state(problem, constraints, trial, 12, 2e-3, target_cost=state.cost)
        if trial.cost < state.cost:
            # Dual variables that have not converged understate the cost.
            trial = _assign_approximately(
                problem, constraints, trial.centers, trial.duals, trial.cost_scale, 60
            )
            trial = _assign_exactly(problem, constraints, trial) if pair_count <= MAX_EXACT_PAIRS else trial
            if trial.cost < state.cost and constraints.compute_max_violation(trial.flows) < MAX_VIOLATION:
                state = trial
    return state


def _initialize_state(
    problem: ConstrainedProblem, constraints: LoadConstraints, centers: np.ndarray
) -> _SearchState:
    """Anneal the dual variables from a high temperature, because constraints can raise the cost by any factor."""
    costs, weights, duals = problem.compute_costs(centers), problem.weights, np.zeros(len(constraints.bounds))
    min_costs = costs.min(axis=0)
    order = np.argsort(-min_costs)
    inliers = order[
        min(np.searchsorted(np.cumsum(weights[order]), problem.outliers, "right"), len(order) - 1) :
    ]
    if problem.outliers > 0:
        duals[-1] = min_costs[inliers[0]]
    cost_scale = float(np.average(costs.mean(axis=0)[inliers], weights=weights[inliers])) or 1.0
    state = _assign_approximately(problem, constraints, centers, duals, cost_scale, 30)
    for _ in range(12):
        cost_scale = max(state.cost_scale, cost_scale / 8)
        has_converged = cost_scale == state.cost_scale
        state = _assign_approximately(problem, constraints, centers, state.duals, cost_scale, 30)
        if has_converged:
            break
    return state


def _assign_approximately(
    problem: ConstrainedProblem,
    constraints: LoadConstraints,
    centers: np.ndarray,
    duals: np.ndarray,
    cost_scale: float,
    max_steps: int,
) -> _SearchState:
    costs = compute_cost_table(problem, centers)
    duals, flows, cost = estimate_duals(constraints, costs, duals, cost_scale, max_steps)
    if constraints.compute_max_violation(flows) > MAX_VIOLATION:
        # A distant centre needs a large change in its dual variable, which is fast only at a high temperature.
        annealing_scale = float(np.average(costs[: len(centers)].max(axis=0), weights=problem.weights))
        while annealing_scale > 3 * cost_scale:
            duals = estimate_duals(constraints, costs, duals, annealing_scale, 10).duals
            annealing_scale = max(annealing_scale / 10, 3 * cost_scale)
        duals, flows, cost = estimate_duals(constraints, costs, duals, cost_scale, 2 * max_steps)
    # The median cluster sets the scale, because a few wide clusters would make it too coarse for the others.
    sizes = np.bincount(flows.labels, flows.weights, len(costs))
    cluster_costs = np.bincount(
        flows.labels, flows.weights * costs[flows.labels, flows.point_indices], len(costs)
    )
    used = np.flatnonzero(sizes[: len(centers)])
    median_cost = float(np.median(cluster_costs[used] / sizes[used])) if len(used) else 0.0
    if mean_cost := cluster_costs.sum() / problem.weights.sum():
        cost_scale = max(min(median_cost, mean_cost), mean_cost / 1e4, cost_scale / 10)
    return _SearchState(centers, duals, flows, cost, cost_scale)


def _assign_exactly(
    problem: ConstrainedProblem, constraints: LoadConstraints, state: _SearchState
) -> _SearchState:
    costs = compute_cost_table(problem, state.centers)
    duals = _assign_approximately(
        problem, constraints, state.centers, state.duals, state.cost_scale / 3, 100
    ).duals
    duals, flows = solve_transport(constraints, costs, duals, state.cost_scale)
    cost = compute_weighted_sum(flows.weights, costs[flows.labels, flows.point_indices])
    return state._replace(duals=duals, flows=flows, cost=cost)


def _refine_state(
    problem: ConstrainedProblem,
    constraints: LoadConstraints,
    state: _SearchState,
    max_rounds: int,
    tolerance: float,
    target_cost: float = np.inf,
) -> _SearchState:
    """Alternate until the cost changes by less than the fraction `tolerance`, or cannot reach `target_cost`."""
    for _ in range(max_rounds):
        previous_cost, centers = state.cost, move_centers(problem, state.centers, state.inlier_flows)
        state = _assign_approximately(problem, constraints, centers, state.duals, state.cost_scale, 10)
        change = abs(previous_cost - state.cost)
        reference_cost = min(state.cost, 3 * state.cost_scale * problem.weights.sum())
        if change <= tolerance * reference_cost or state.cost - 6 * change > target_cost:
            break
    return state


def _refine_exactly(
    problem: ConstrainedProblem, constraints: LoadConstraints, state: _SearchState, rng: np.random.Generator
) -> _SearchState:
    """Separate coincident centres, and run exact rounds.

    The softmin can merge centres in a dense region, and offsets cannot distinguish coincident centres.
    """
    centers, flows, fixed_count = state.centers.copy(), state.inlier_flows, len(problem.fixed)
    pair_costs = problem.convert_to_costs(pdist(centers, "sqeuclidean"))
    duplicates = np.unique(
        np.triu_indices(len(centers), 1)[1][pair_costs < SOFTMIN_TEMPERATURE * state.cost_scale]
    )
    duplicates = duplicates[
        (duplicates >= fixed_count) & np.isin(duplicates, flows.labels) & (problem.candidates is None)
    ]
    for j in duplicates:
        point = flows.point_indices[sample_indices(flows.weights * (flows.labels == j), 1, rng)[0]]
        centers[j] += 0.3 * (problem.points.rows[point] - centers[j])
    if len(duplicates) and problem.base.spherical:
        normalize_rows(centers[fixed_count:])
    state = _assign_exactly(problem, constraints, state._replace(centers=centers))
    for _ in range(
        20 if len(centers) * len(problem.points) <= MAX_EXACT_PAIRS else 3 * bool(len(duplicates))
    ):
        centers = move_centers(problem, state.centers, state.inlier_flows)
        trial = _assign_exactly(problem, constraints, state._replace(centers=centers))
        if trial.cost >= state.cost * (1 - 1e-9):
            break
        state = trial
    return state


def _relocate_center(
    problem: ConstrainedProblem, constraints: LoadConstraints, state: _SearchState, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Move a centre with a small removal loss to a point with a high cost plus offset. Returns centres and duals."""
    k, fixed_count, flows = len(state.centers), len(problem.fixed), state.inlier_flows
    offsets = constraints.compute_offsets(state.duals)[:, :k]
    adjusted_costs = add_offsets(problem.compute_costs(state.centers), offsets, problem.group_indices)
    flow_costs = adjusted_costs[flows.labels, flows.point_indices]
    second_costs = np.partition(adjusted_costs, min(1, k - 1), axis=0)[min(1, k - 1), flows.point_indices]
    losses = np.bincount(flows.labels, flows.weights * np.maximum(second_costs - flow_costs, 0), k)
    losses += np.bincount(constraints.columns, state.duals * constraints.bounds, k)[:k]
    removed = fixed_count + np.argsort(losses[fixed_count:])[(rng.geometric(0.3) - 1) % (k - fixed_count)]
    if not len(flow_costs):
        return state.centers, state.duals

    entry = sample_indices(flows.weights * (flow_costs - flow_costs.min() + 1e-3 * state.cost_scale), 1, rng)[
        0
    ]
    location = problem.points.rows[flows.point_indices[entry]]
    if problem.candidates is not None:
        nearby = problem.candidates[np.argsort(((problem.candidates - location) ** 2).sum(axis=1))[: k + 1]]
        unused = [site for site in nearby if not (state.centers == site).all(axis=1).any()]
        location = unused[(rng.geometric(0.6) - 1) % len(unused)] if unused else state.centers[removed]
    centers, duals = state.centers.copy(), state.duals.copy()
    centers[removed] = location
    duals[constraints.columns == removed] = state.duals[constraints.columns == flows.labels[entry]]
    return centers, duals
