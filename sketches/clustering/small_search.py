"""The local search for small problems, as one kernel call.

On small problems, the general search spends its time in NumPy calls and in finding second-nearest centres. This
one proposes the same kinds of swap, but refines each with the cheaper steps of `small_steps`, which may raise the
cost. A swap is accepted by its measured cost, and exact steps finish the result.
"""

from typing import NamedTuple

import numpy as np

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.refinement import Problem
from sketches.clustering.small_steps import (
    Workspace,
    assign_points,
    create_workspace,
    get_label,
    get_unit_cost,
    refine_centers,
    vectorized_kernel,
)
from sketches.clustering.swaps import SPLIT_FRACTION
from sketches.jit import kernel, lean_kernel

CANDIDATE_COUNT = 4  # the points that a greedy choice compares
_DRAWS_PER_CHOICE = CANDIDATE_COUNT + 2
COARSE_TOLERANCE = 2e-4
# float32 resolves the clusters well while their radius is above this fraction of the data's.
MIN_RELATIVE_RADIUS = 1e-4
MAX_WEIGHT_RATIO = 1e9  # beyond it, the rounding errors of incremental sums could exceed a light cluster


class SearchBudget(NamedTuple):
    """When the search stops."""

    descent_count: int  # independent starts
    max_stalled_trials: int  # consecutive swaps without progress that end a descent
    max_initial_trials: int  # the same limit until a swap has made progress
    min_gain: float  # of a swap, as a fraction of the mean cost of a cluster
    tolerance: (
        float  # the relative decrease in cost that ends the final refinement, if below COARSE_TOLERANCE
    )


def search_small_problem(
    problem: Problem,
    k: int,
    rng: np.random.Generator,
    initial_centers: np.ndarray | None,
    budget: SearchBudget,
) -> np.ndarray | None:
    """Return (k, dim) centres for k up to MAX_CENTERS, or None if the problem needs float64 distances.

    The first descent starts from the k `initial_centers`, if any.
    """
    if problem.weights.max() > MAX_WEIGHT_RATIO * problem.weights.min():
        return None
    work, origin_cost = create_workspace(problem, k)
    centers = np.empty((k, len(work.origin))) if initial_centers is None else initial_centers.copy()
    draws = rng.random((budget.descent_count, k + 4 * budget.max_stalled_trials, _DRAWS_PER_CHOICE))
    cost = _search_centers(work, centers, initial_centers is None, draws, budget)
    min_cost = origin_cost * work.scale * (work.scale if problem.power == 2 else 1)
    return centers if min_cost * MIN_RELATIVE_RADIUS**problem.power < cost < np.inf else None


@lean_kernel
def _draw_index(cumulative: np.ndarray, draw: float) -> int:
    """Return the first index whose cumulative mass exceeds the fraction `draw` of the total."""
    low, high, mass = 0, len(cumulative) - 1, draw * cumulative[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cumulative[middle] > mass else (middle + 1, high)
    return low


@lean_kernel
def _accumulate_costs(weights: np.ndarray, costs: np.ndarray, cumulative: np.ndarray) -> int:
    """Fill in the cumulative weighted costs, and return the index of the largest term."""
    total, largest, largest_index = 0.0, 0.0, 0
    for i in range(len(costs)):
        term = weights[i] * costs[i]
        total += term
        cumulative[i] = total
        if term > largest:
            largest, largest_index = term, i
    return largest_index


@vectorized_kernel
def _compute_gain(work: Workspace, index: int, costs: np.ndarray) -> float:
    """Return the decrease in cost from a new centre at point `index`, and leave its distances in `work.nearest`."""
    assign_points(work, work.rows, index, np.int64(1), np.bool_(False))
    weights, nearest, power, gain = work.weights, work.nearest, work.power, 0.0
    for i in range(len(costs)):
        decrease = costs[i] - get_unit_cost(nearest[i], power)
        gain += weights[i] * (decrease if decrease > 0 else np.float32(0))
    return gain


@lean_kernel
def _select_candidate(
    work: Workspace, costs: np.ndarray, cumulative: np.ndarray, draws: np.ndarray, first: int
) -> int:
    """Return the point with the largest gain among `first` and further candidates drawn by cost."""
    best_index, best_gain = first, -1.0
    for draw in range(CANDIDATE_COUNT):
        index = _draw_index(cumulative, draws[draw]) if draw else first
        gain = _compute_gain(work, index, costs)
        if gain > best_gain:
            best_index, best_gain = index, gain
    return best_index


@lean_kernel
def _copy_row(source: np.ndarray, i: int, target: np.ndarray, j: int) -> None:
    for t in range(target.shape[1]):
        target[j, t] = source[i, t]


@lean_kernel
def _copy_centers(source: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(source)):
        _copy_row(source, j, target, j)


class _SwapState(NamedTuple):
    """What the proposal of a swap needs to know about the current centres."""

    costs: np.ndarray  # (n,) float32, per unit of weight
    cumulative: np.ndarray  # (n,) the cumulative weighted costs
    labels: np.ndarray  # (n,)
    losses: np.ndarray  # (k,) the increase in cost from the removal of each centre
    order: np.ndarray  # (k,) the centres by increasing loss


@lean_kernel
def _seed_centers(work: Workspace, state: _SwapState, centers: np.ndarray, draws: np.ndarray) -> None:
    """Fill `centers` by greedy k-means++."""
    costs, cumulative = state.costs, state.cumulative
    for i in range(len(costs)):
        costs[i] = 4.0  # the largest cost between two scaled points
    for j in range(len(centers)):
        _accumulate_costs(work.weights, costs, cumulative)
        index = _draw_index(cumulative, draws[j, 0])
        if j:
            index = _select_candidate(work, costs, cumulative, draws[j], index)
        _copy_row(work.rows, index, centers, j)
        _compute_gain(work, index, costs)
        for i in range(len(costs)):
            costs[i] = min(costs[i], get_unit_cost(work.nearest[i], work.power))


@lean_kernel
def _update_swap_state(work: Workspace, centers: np.ndarray, state: _SwapState) -> int:
    """Fill `state` and `work.second_nearest`, and return the index of the point with the largest weighted cost."""
    costs, cumulative, labels, losses, order = state
    assign_points(work, centers, np.int64(0), len(centers), np.bool_(True))
    for j in range(len(losses)):
        losses[j] = 0.0
    for i in range(len(costs)):
        costs[i], labels[i] = get_unit_cost(work.nearest[i], work.power), get_label(work.nearest[i])
        losses[labels[i]] += work.weights[i] * (get_unit_cost(work.second_nearest[i], work.power) - costs[i])
    for j in range(len(order)):
        rank = j
        while rank and losses[order[rank - 1]] > losses[j]:
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = j
    return _accumulate_costs(work.weights, costs, cumulative)


@lean_kernel
def _run_descent(
    work: Workspace, state: _SwapState, centers: np.ndarray, trial_centers: np.ndarray, draws: np.ndarray,
    budget: SearchBudget,
) -> float:  # fmt: skip
    """Try a swap for each row of `draws` until they stall. Update `centers` in place, and return their cost."""
    (k, dim), rows, (costs, cumulative, labels, _, order) = centers.shape, work.rows, state
    cost = refine_centers(work, centers, np.inf, COARSE_TOLERANCE)
    stalled_count, max_stalled_count, is_stale, costliest = 0, budget.max_initial_trials, True, 0
    for trial in range(len(draws) if k > 1 else 0):
        if stalled_count >= max_stalled_count or cost == 0:
            break
        if is_stale:
            costliest = _update_swap_state(work, centers, state)
        # The first swap has the best estimate, so that even a short descent detects a small, distant group.
        index = _draw_index(cumulative, draws[trial, 0]) if stalled_count else costliest
        if stalled_count % 3 == 0:
            index = _select_candidate(work, costs, cumulative, draws[trial], index)
        is_split, cluster, removed = stalled_count % 3 == 2, labels[index], order[0]
        if stalled_count:
            removed = order[int(k * draws[trial, -1] ** 2)]
            if draws[trial, -2] < 0.2:  # rearrange one neighbourhood
                second_cluster = np.int64(get_label(work.second_nearest[index]))
                removed = second_cluster if is_split or draws[trial, -2] < 0.1 else cluster
        _copy_centers(centers, trial_centers)
        _copy_row(rows, index, trial_centers, removed)
        for t in range(dim if is_split else 0):
            trial_centers[removed, t] += (1 - SPLIT_FRACTION) * (centers[cluster, t] - rows[index, t])
        if work.spherical:
            normalize_rows(trial_centers)
        target_cost = cost * (1 - budget.min_gain / k)
        trial_cost = refine_centers(work, trial_centers, target_cost, COARSE_TOLERANCE)
        is_stale = trial_cost < target_cost
        stalled_count += 1
        if trial_cost < min(target_cost, cost * (1 - 5 * COARSE_TOLERANCE)):
            stalled_count, max_stalled_count = 0, budget.max_stalled_trials
        if is_stale:
            cost = trial_cost
            _copy_centers(trial_centers, centers)
    return cost


@kernel
def _search_centers(
    work: Workspace, centers: np.ndarray, is_cold: bool, draws: np.ndarray, budget: SearchBudget
) -> float:
    n, (k, dim) = len(work.rows), centers.shape
    state = _SwapState(
        np.empty(n, np.float32), np.empty(n), np.empty(n, np.int64), np.empty(k), np.empty(k, np.int64)
    )
    current, trial_centers, best_cost = np.empty((k, dim)), np.empty((k, dim)), np.inf
    _copy_centers(centers, current)
    for descent in range(len(draws)):
        if descent or is_cold:
            _seed_centers(work, state, current, draws[descent])
        cost = _run_descent(work, state, current, trial_centers, draws[descent, k:], budget)
        if cost < best_cost or not descent:
            best_cost = cost
            _copy_centers(current, centers)
    if budget.tolerance < COARSE_TOLERANCE:
        return refine_centers(work, centers, np.inf, budget.tolerance)
    return best_cost
