"""Local search for *free* centres, which may be anywhere, alongside fixed centres or under an opening cost.

A trial adds, removes or swaps a centre, and refines the neighbouring centres before costs are compared.
"""

from collections.abc import Iterator

import numpy as np

from sketches.clustering.center_step import normalize_rows
from sketches.clustering.distances import (
    allocate_assignment,
    allocate_tiles,
    compute_unit_costs,
    compute_weighted_sum,
    fill_squared_distances,
)
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Solution, evaluate_solution, get_relaxation
from sketches.clustering.search import COARSE_STEPS, COARSE_TOLERANCE, MIN_PROGRESS, MIN_SWAP_TRIALS
from sketches.clustering.seeding import (
    compute_removal_losses,
    remove_centers,
    resize_solution,
    sample_indices,
)
from sketches.clustering.swaps import (
    MAX_NEIGHBOR_COUNT,
    SPLIT_FRACTION,
    TrialRegion,
    find_best_candidates,
    refine_region,
    sample_low_ranks,
)
from sketches.constraints.center_update import move_centers
from sketches.constraints.problem import ConstrainedProblem, build_nearest_flows

MAX_STALLED_ROUNDS = 2  # for each unit of effort


def refine_free_centers(
    problem: ConstrainedProblem, solution: Solution, tolerance: float, max_steps: int
) -> Solution:
    """Update the centres that are not fixed, until a step lowers the cost by at most the fraction `tolerance`."""
    cost = problem.compute_total_cost(solution)
    for step_index in range(max_steps):
        flows = build_nearest_flows(problem, solution)
        trial = evaluate_solution(
            problem.base, move_centers(problem, solution.centers, flows, get_relaxation(step_index))
        )
        previous_cost, cost = cost, problem.compute_total_cost(trial)
        if cost < previous_cost:
            solution = trial
        if previous_cost - cost <= tolerance * cost:
            break
    return solution


def resize_free_centers(
    problem: ConstrainedProblem, free_centers: np.ndarray, k: int, rng: np.random.Generator
) -> Solution:
    """Add to or remove from the (m, dim) `free_centers`, until they and the fixed centres number `k`.

    No free centre of the result has an empty cluster, so there are fewer than `k` if the cost reaches 0.
    """
    base, fixed_count = problem.base, len(problem.fixed)
    if not fixed_count and not len(free_centers):
        free_centers = base.points.rows[sample_indices(base.weights, 1, rng)]
    solution = evaluate_solution(base, np.vstack([problem.fixed, free_centers]))
    solution = remove_empty_clusters(problem, remove_centers(base, solution, k, fixed_count))
    if len(solution.centers) < k and solution.cost > 0:
        # `resize_solution` would reseed a fixed centre whose cluster is empty, so pass only the used centres.
        used = evaluate_solution(base, solution.centers[np.unique(solution.assignment.labels)])
        extended = resize_solution(base, used, len(used.centers) + k - len(solution.centers), rng)
        centers = np.vstack([solution.centers, extended.centers[len(used.centers) :]])
        solution = remove_empty_clusters(problem, evaluate_solution(base, centers))
    return solution


def remove_empty_clusters(problem: ConstrainedProblem, solution: Solution) -> Solution:
    """Remove the centres that have no points, except fixed centres."""
    is_kept = np.bincount(solution.assignment.labels, minlength=len(solution.centers)) > 0
    is_kept[: len(problem.fixed)] = True
    return solution if is_kept.all() else evaluate_solution(problem.base, solution.centers[is_kept])


def search_free_centers(
    problem: ConstrainedProblem, solution: Solution, min_gain: float, rng: np.random.Generator
) -> Solution:
    """Run rounds of trials until they stall. A trial must save the fraction `min_gain` of a cluster's mean cost."""
    solution, stalled_rounds = refine_free_centers(problem, solution, COARSE_TOLERANCE, COARSE_STEPS), 0
    while (
        stalled_rounds < MAX_STALLED_ROUNDS * problem.effort
        and (cost := problem.compute_total_cost(solution)) > 0
    ):
        trials = _TrialRound(problem, solution, min_gain * cost / len(solution.centers))
        for removed, added in _propose_changes(problem, solution, rng):
            trials.try_change(removed, added, int(rng.integers(2, MAX_NEIGHBOR_COUNT + 1)))
        solution = evaluate_solution(problem.base, trials.centers[trials.is_active])
        solution = refine_free_centers(problem, solution, COARSE_TOLERANCE, COARSE_STEPS)
        stalled_rounds += problem.compute_total_cost(solution) >= cost * (1 - MIN_PROGRESS)
    return solution


def _propose_changes(
    problem: ConstrainedProblem, solution: Solution, rng: np.random.Generator
) -> Iterator[tuple[int | None, np.ndarray | None]]:
    """Yield (removed index, added location) pairs. Under an opening cost, either may be None."""
    base, fixed_count, labels = problem.base, len(problem.fixed), solution.assignment.labels
    by_loss = fixed_count + np.argsort(compute_removal_losses(base, solution)[fixed_count:], kind="stable")
    if problem.opening_cost is not None:
        yield from ((j, None) for j in by_loss[: len(by_loss) // 4 + 2])
    if solution.cost == 0:
        return
    count, weighted_costs = max(len(by_loss), MIN_SWAP_TRIALS), base.weights * solution.costs
    point_indices = sample_indices(weighted_costs, count, rng)
    best_points = find_best_candidates(base, solution, weighted_costs, rng)[: count // 3]
    point_indices[: 3 * len(best_points) : 3] = best_points
    added = base.points.rows[point_indices]
    # In high dimension a centre on a point attracts no other point, so a third start near an existing centre.
    added[2::3] += (1 - SPLIT_FRACTION) * (solution.centers[labels[point_indices]] - added)[2::3]
    if base.spherical:
        normalize_rows(added)
    ranks = sample_low_ranks(len(by_loss), count, rng)
    ranks[0] = 0
    for index in range(count):
        if problem.opening_cost is not None and (index % 2 == 0 or not len(by_loss)):
            yield None, added[index]
        if len(by_loss) and (problem.opening_cost is None or index % 2 or index == 0):
            yield by_loss[ranks[index]], added[index]


class _TrialRound:
    """The state of one round. A moved centre is deactivated and appended, so existing indices stay valid.

    Until the round ends, a point's label may not be its nearest centre.
    """

    def __init__(self, problem: ConstrainedProblem, solution: Solution, min_gain: float) -> None:
        n, dim = problem.points.rows.shape
        self.problem, self.min_gain = problem, min_gain
        self.centers, self.is_active = solution.centers.copy(), np.ones(len(solution.centers), bool)
        self.labels = solution.assignment.labels.copy()
        self.squared_distances = solution.assignment.squared_distances.copy()
        self._added_squared, self._tiles = np.empty((1, n)), allocate_tiles(n, dim)

    def try_change(self, removed: int | None, added: np.ndarray | None, neighbor_count: int) -> None:
        """Apply the change if, after refining nearby centres, it lowers the total cost by more than `min_gain`."""
        problem, (points, _, power, spherical) = self.problem, self.problem.base
        count_change = (added is not None) - (removed is not None)
        min_count, max_count = problem.center_count_range
        if removed is not None and not self.is_active[removed]:
            return
        if count_change and not min_count <= self.is_active.sum() + count_change <= max_count:
            return
        is_affected, movable = self._select_neighbors(removed, added, neighbor_count)
        is_member, trial_centers = is_affected[self.labels], self.centers[movable]
        if added is not None:
            fill_squared_distances(points.tiles, added[None], self._added_squared)
            # Include all of the nearest point's cluster: its centre may be fixed, and so not among the neighbours.
            nearest_label = self.labels[self._added_squared.argmin()]
            is_member |= (self._added_squared[0] < self.squared_distances) | (self.labels == nearest_label)
            trial_centers = np.vstack([trial_centers, added])
        members, outside = np.flatnonzero(is_member), np.flatnonzero(self.is_active & ~is_affected)
        weights, count = problem.weights[members], len(members)
        labels, squared = np.zeros(count, np.int64), np.full(count, np.inf)
        if len(outside):
            labels, squared, _, _ = PointSet(points.rows[members]).assign(self.centers[outside])
            labels = outside[labels]

        current_squared = self.squared_distances[members]
        current_cost = compute_weighted_sum(weights, problem.convert_to_costs(current_squared))
        target_cost = current_cost - count_change * (problem.opening_cost or 0.0) - self.min_gain
        if target_cost <= 0:
            return
        if len(trial_centers):
            region = TrialRegion(
                members, self._tiles, weights, np.empty(count), squared, allocate_assignment(count)
            )
            # The refinement uses straight-line costs. It needs the target only as a stopping criterion.
            straight_cost = compute_weighted_sum(weights, compute_unit_costs(current_squared, power))
            scale = straight_cost / current_cost if current_cost else 1.0
            refine_region(
                points.rows, region, members, trial_centers, power, spherical or None, target_cost * scale
            )
            inside = region.assignment
            labels = np.where(inside.labels < 0, labels, len(self.centers) + inside.labels)
            squared = np.minimum(squared, inside.squared_distances)
        if compute_weighted_sum(weights, problem.convert_to_costs(squared)) < target_cost:
            self.labels[members], self.squared_distances[members] = labels, squared
            self.centers = np.vstack([self.centers, trial_centers])
            self.is_active = np.concatenate(
                [self.is_active & ~is_affected, np.ones(len(trial_centers), bool)]
            )

    def _select_neighbors(
        self, removed: int | None, added: np.ndarray | None, neighbor_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the centres that a trial moves or removes, and the indices of those that it moves."""
        is_affected, active = np.zeros(len(self.centers), bool), np.flatnonzero(self.is_active)
        for location in (added, None if removed is None else self.centers[removed]):
            if location is not None:
                order = ((self.centers[active] - location) ** 2).sum(axis=1).argsort()
                is_affected[active[order[: neighbor_count + 1]]] = True
        is_affected[: len(self.problem.fixed)] = False
        movable = np.flatnonzero(is_affected)
        if removed is not None:
            is_affected[removed], movable = True, movable[movable != removed]
        return is_affected, movable
