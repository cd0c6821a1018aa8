"""The search for large problems: add centres by splitting clusters, then anneal the labels and relocate centres.

Only the final assignment compares every point with every centre. All other work is linear in n and nearly so in k.
"""

from collections.abc import Iterator

import numpy as np

from sketches.clustering.assignment_cache import update_assignment
from sketches.clustering.center_step import update_centers
from sketches.clustering.distances import Assignment, compute_assigned_squared_distances
from sketches.clustering.nearest import PointSet
from sketches.clustering.partition import MAX_CANDIDATES, MIN_DISTANCE_FRACTION, UNKNOWN_GAIN, Partition
from sketches.clustering.quantization import MAX_KEY_COUNT, get_squared_norms
from sketches.clustering.refinement import RELAXATION, Problem, Solution, build_solution, evaluate_solution
from sketches.clustering.seeding import sample_problem

# A problem is large if it reaches the dimension, k and work of any of these rows. Its work is n * k * (dim + 8),
# divided by `effort`. The swap search finds lower costs in few dimensions, and is kept there while it is affordable.
MIN_WIDE_DIM = 24
LARGE_PROBLEMS = ((64, 2, 2e7), (MIN_WIDE_DIM, 64, 2e8), (1, 256, 4e9))
MAX_SWAP_SEARCH_K = 4096

GROWTH_RATE = 0.6  # the fraction of the clusters that one round splits
# A quarter of the centres are first found on a sample of this many points for each of all centres.
COARSE_FACTOR, COARSE_POINTS_PER_CENTER, MIN_COARSE_POINTS = 4, 24, 1000
GROWTH_SAMPLE_SIZE, RELOCATION_SAMPLE_SIZE = 64, 128  # the points from which one cluster's split is proposed
# A problem with twice these points for each centre, and in total, is annealed on a sample of that size.
ANNEALING_POINTS_PER_CENTER, MIN_ANNEALING_POINTS = 256, 16_384

# The boundaries between larger clusters take more steps to converge: this many times the root of the cluster size.
STEPS_PER_ROOT_SIZE, MIN_STEPS, MAX_STEPS = 1.25, 10, 24
# A search repeats the annealing while its steps have compared fewer coordinates than this. Repeats gain more below
# MIN_WIDE_DIM.
REPEAT_WORK, NARROW_REPEAT_WORK, MAX_REPEATS = 5e9, 1e11, 8
# The initial mobility of `Partition.take_step` is this number divided by the mean cluster size, up to the maximum.
MOBILITY_SCALE, MAX_MOBILITY = 20, 0.1
ANNEALING_RELAXATION = 1.7
RELOCATION_INTERVAL = 3  # in steps
# Neighbouring centres later recover part of a removal's loss, so annealing accepts this multiple of a split's gain.
ANNEALING_LOSS_FACTOR = 1.5
# Each final round of relocations must lower the cost by this fraction times the number of rounds so far.
MIN_PROGRESS, MAX_FINAL_ROUNDS = 0.001, 32
MEDIAN_STEPS = 4


def is_large_problem(shape: tuple[int, ...], k: int, effort: int) -> bool:
    """Return whether distinct points with this (n, dim) `shape` are clustered by this module's search."""
    point_count, dim = shape
    work = point_count * k * (dim + 8) / effort
    return point_count > k and (
        k > MAX_SWAP_SEARCH_K
        or any(
            dim >= min_dim and k >= min_k and work >= min_work for min_dim, min_k, min_work in LARGE_PROBLEMS
        )
    )


def solve_large_problem(
    problem: Problem, k: int, rng: np.random.Generator, initial_centers: np.ndarray | None, effort: int
) -> Solution:
    """Find `k` centres, at least two, starting from any number of `initial_centers` or from none.

    Raises `SolverTimeoutError` after the deadline.
    """
    return evaluate_partition(_search_partition(problem, k, rng, initial_centers, effort))


def summarize_problem(problem: Problem, size: int, rng: np.random.Generator) -> Problem:
    """Return a problem whose points are the centres of at most `size` clusters, weighted by their sizes."""
    sample_size = COARSE_POINTS_PER_CENTER * size
    sample = _draw_sample(problem, sample_size, rng) if len(problem.points) > sample_size else problem
    partition = _create_partition(sample, size, rng, None)
    _relocate_until_stalled(partition, rng)
    if sample is not problem:
        partition = Partition(problem, partition.centers)
        partition.take_step()
    is_used = partition.sizes > 0
    return problem._replace(points=PointSet(partition.centers[is_used]), weights=partition.sizes[is_used])


def _search_partition(
    problem: Problem, k: int, rng: np.random.Generator, initial_centers: np.ndarray | None, effort: int
) -> Partition:
    sample_size = max(ANNEALING_POINTS_PER_CENTER * k, MIN_ANNEALING_POINTS) * effort
    if len(problem.points) < 2 * sample_size:
        partition = _create_partition(problem, k, rng, initial_centers)
        labels = partition.labels
        partition.take_step()
        if not np.array_equal(labels, partition.labels):
            return improve_partition(partition, rng, effort)
        # The clusters are well separated, so annealing would not help.
        _relocate_until_stalled(partition, rng)
        return partition
    sample = _draw_sample(problem, sample_size, rng)
    partition = Partition(problem, _search_partition(sample, k, rng, initial_centers, effort).centers)
    for relaxation in (1.0, ANNEALING_RELAXATION, ANNEALING_RELAXATION, 1.0):
        partition.take_step(0.0, relaxation)
    _relocate_until_stalled(partition, rng)
    return partition


def _draw_sample(problem: Problem, size: int, rng: np.random.Generator) -> Problem:
    """Return an importance sample that favours the points far from the origin of the problem's codes."""
    labels, squared = np.zeros(len(problem.points), np.int64), get_squared_norms(problem.points.codes)
    assignment = Assignment(labels, squared.astype(np.float64), labels, squared)
    return sample_problem(
        problem, build_solution(problem, problem.points.quantizer.origin[None], assignment), size, rng
    )


def _create_partition(
    problem: Problem, k: int, rng: np.random.Generator, centers: np.ndarray | None
) -> Partition:
    if centers is None:
        coarse_k = k // COARSE_FACTOR
        size = max(min(len(problem.points) // COARSE_FACTOR, COARSE_POINTS_PER_CENTER * k), MIN_COARSE_POINTS)
        if coarse_k > 1 and 2 * size <= len(problem.points):
            centers = _create_partition(_draw_sample(problem, size, rng), coarse_k, rng, None).centers
        else:
            centers = problem.points.rows[:1].astype(np.float64)
    return resize_partition(Partition(problem, centers), k, rng)


def resize_partition(partition: Partition, k: int, rng: np.random.Generator) -> Partition:
    """Take a step, and then split the clusters with the largest gains or remove the least useful until `k` remain."""
    partition.take_step()
    while (count := len(partition.centers)) != k:
        if count < k:
            added_count = min(max(int(GROWTH_RATE * count), 1), k - count)
            clusters, splits = partition.propose_splits(added_count * 4 // 3 + 8, GROWTH_SAMPLE_SIZE, rng)
            added_count = max(min(added_count, int(np.count_nonzero(splits.gains > 0))), -(-added_count // 4))
            partition.apply_splits(
                clusters[:added_count], splits.centers[:added_count], count + np.arange(added_count)
            )
        else:
            removals = _iterate_removals(partition, np.zeros(count, bool))
            removed = [
                center
                for _, (center, _) in zip(range(min(count - k, -(-count // 4))), removals, strict=False)
            ]
            partition = partition.remove_centers(np.array(removed))
        partition.take_step()
    return partition


def _iterate_removals(partition: Partition, is_locked: np.ndarray) -> Iterator[tuple[int, float]]:
    """Yield centres that can be removed together, with their losses in increasing order, skipping `is_locked`.

    A yielded centre and its nearest neighbour are locked: two centres in one group both have small losses.
    """
    losses, is_removed = partition.estimate_removal_losses(), np.zeros(len(is_locked), bool)
    for center in np.argsort(losses, kind="stable"):
        if not is_locked[center] and not is_removed[neighbor := partition.neighbors[center, 1]]:
            is_locked[center] = is_locked[neighbor] = is_removed[center] = True
            yield center, losses[center]


def relocate_centers(
    partition: Partition,
    rng: np.random.Generator,
    loss_factor: float = 1.0,
    min_gain: float = 0.0,
    extra_count: int = 0,
) -> int:
    """Move centres from where they are least useful to the clusters whose splits gain most. Return their number.

    A move is made if its loss is below `loss_factor` times its gain, minus the fraction `min_gain` of the mean
    cost of a cluster. `extra_count` more clusters than usual are tried. A step must follow.
    """
    k = len(partition.centers)
    clusters, splits = partition.propose_splits(max(k // 4, 32) + extra_count, RELOCATION_SAMPLE_SIZE, rng)
    is_locked, margin = np.zeros(k, bool), min_gain * partition.cost / k
    removals, moves = _iterate_removals(partition, is_locked), {}
    for index, cluster in enumerate(clusters[: -(-len(clusters) // 2)]):
        if not is_locked[cluster]:
            is_locked[cluster] = True
            removed, loss = next(removals, (-1, np.inf))
            if not loss < loss_factor * splits.gains[index] - margin:
                break
            moves[index] = removed
    if indices := list(moves):
        partition.apply_splits(clusters[indices], splits.centers[indices], np.array(list(moves.values())))
    return len(moves)


def count_affordable_steps(partition: Partition) -> float:
    """Return the number of steps that fit the budget for repeated annealing."""
    (k, dim), point_count = partition.centers.shape, len(partition.labels)
    comparison_count = point_count * (min(k, MAX_CANDIDATES) + 32) + k * min(k, MAX_KEY_COUNT)
    return (REPEAT_WORK if dim >= MIN_WIDE_DIM else NARROW_REPEAT_WORK) / (comparison_count * (dim + 64))


def improve_partition(
    partition: Partition, rng: np.random.Generator, effort: int, step_share: float = 1.0
) -> Partition:
    """Anneal `partition`, several times if steps are cheap or `effort` is above 1, and return the best outcome.

    `step_share` reduces the number of steps, for a partition that is already near a local optimum.
    """
    cluster_size = len(partition.labels) / len(partition.centers)
    min_step_count = int(np.clip(STEPS_PER_ROOT_SIZE * cluster_size**0.5, MIN_STEPS, MAX_STEPS))
    multiple = effort * int(np.clip(count_affordable_steps(partition) / min_step_count, 1, MAX_REPEATS))
    total_step_count = step_share * multiple * min_step_count
    # One slow annealing gains more than several fast ones, up to MAX_STEPS.
    repeat_count = max(int(total_step_count / MAX_STEPS), 1)
    best = partition.copy()
    for _ in range(repeat_count):
        _anneal_partition(partition, rng, round(total_step_count / repeat_count))
        if partition.cost < best.cost:
            best = partition.copy()
        else:
            partition = best.copy()
    return partition


def _anneal_partition(partition: Partition, rng: np.random.Generator, step_count: int) -> None:
    mobility = min(MOBILITY_SCALE * len(partition.centers) / len(partition.labels), MAX_MOBILITY)
    for step_index in range(step_count - 2):
        progress = step_index / (step_count - 2)
        if step_index % RELOCATION_INTERVAL == RELOCATION_INTERVAL - 1 and progress < 0.75:
            relocate_centers(partition, rng, ANNEALING_LOSS_FACTOR)
        partition.take_step(mobility * (1 - progress), ANNEALING_RELAXATION)
    partition.take_step()
    if not _relocate_until_stalled(partition, rng):
        partition.take_step()


def _relocate_until_stalled(partition: Partition, rng: np.random.Generator) -> int:
    """Make the moves that are certain to gain, until a round gains little. Return the number of rounds."""
    for round_index in range(MAX_FINAL_ROUNDS):
        previous_cost = partition.cost
        untried_count = int(np.count_nonzero(partition.split_gains == UNKNOWN_GAIN))
        if not relocate_centers(partition, rng, min_gain=0.01, extra_count=untried_count):
            return round_index
        partition.take_step()
        partition.take_step()
        if partition.cost > previous_cost * (1 - MIN_PROGRESS * (round_index + 1)):
            break
    return round_index + 1


def compute_final_centers(partition: Partition) -> np.ndarray:
    """Return the partition's centres, with exact k-median steps for those that are very near to a point.

    The partition's own steps limit the influence of such a point, so a centre cannot reach a heavy one.
    """
    (points, weights, power, spherical), centers = partition.problem, partition.centers.copy()
    if power == 1:
        mean_distances = partition.cluster_costs / np.maximum(partition.sizes, 1e-300)
        is_near = partition.costs <= MIN_DISTANCE_FRACTION * mean_distances[partition.labels]
        is_affected = np.bincount(partition.labels[is_near], minlength=len(centers)) > 0
        row_indices = np.flatnonzero(is_affected[partition.labels])
        labels = partition.labels[row_indices]
        for _ in range(MEDIAN_STEPS if len(labels) else 0):
            distances = np.sqrt(compute_assigned_squared_distances(points.rows, row_indices, centers, labels))
            update_centers(
                points.rows,
                row_indices,
                weights[row_indices],
                labels,
                distances,
                centers,
                1,
                spherical or None,
                RELAXATION,
            )
    return centers


def evaluate_partition(partition: Partition) -> Solution:
    """Return the exact solution of the final centres, after moving any that has no point to a costly point."""
    problem = partition.problem
    if problem.power == 1:
        partition.reweight_points()
    solution = evaluate_solution(problem, compute_final_centers(partition))
    while len(
        empty := np.flatnonzero(np.bincount(solution.assignment.labels, minlength=len(solution.centers)) == 0)
    ):
        centers = solution.centers.copy()
        costliest = np.argsort(-problem.weights * solution.costs, kind="stable")[: len(empty)]
        centers[empty] = problem.points.rows[costliest]
        assignment = update_assignment(problem.points, centers, solution.centers, solution.assignment)
        previous_cost, solution = solution.cost, build_solution(problem, centers, assignment)
        if not solution.cost < previous_cost:  # the remaining distances are too small to represent
            break
    return solution
