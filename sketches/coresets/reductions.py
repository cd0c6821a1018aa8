"""Published methods that reduce a weighted point set to fewer points with about the same clustering costs."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import compute_squared_distance
from sketches.clustering.nearest import PointSet, find_distinct_rows, find_source_rows
from sketches.clustering.refinement import Problem, Solution, evaluate_solution
from sketches.clustering.seeding import sample_indices
from sketches.coresets.reduction_base import (
    TINY,
    ReducedPoints,
    compute_reference_solution,
    compute_sensitivities,
    normalize_within_parts,
    sample_stratified,
    select_representatives,
    solve_coarsely,
    split_by_label,
)
from sketches.coresets.sample import WeightedSample
from sketches.errors import InvalidInputError
from sketches.jit import kernel
from sketches.limits import MAX_DENSE_K
from sketches.validation import OBJECTIVE_POWERS, get_objective_power, validate_integer

# The range of log2(cell width / ring radius) for the grids. At the maximum, one cell contains a ring.
MIN_LOG_CELL_WIDTH, MAX_LOG_CELL_WIDTH = -18.0, 2.0
GRID_BISECTION_STEPS = 9
MIN_CELLS_PER_AXIS = 6  # with fewer, the cell around each centre contains most of the weight
MIN_GRID_FILL = 0.9  # the bisection stops when the cell count reaches this fraction of the size

MIN_SPLIT_GAIN = 0.01  # the ε of recursive splitting
MAX_SPLIT_ATTEMPTS = 3  # a part stays unsplit if this many coarse solutions all gain too little


class ReducedSample(NamedTuple):
    """The m rows that replace a sample."""

    points: np.ndarray  # (m, dim), in the user's units
    weights: np.ndarray  # (m,)
    copies: np.ndarray  # (m,) the observed part of each weight
    source_rows: np.ndarray  # (m,) for each, a row of the sample that it represents, in the same group
    exact: bool  # whether the sample was exact and only duplicates were merged


def reduce_sample(
    sample: WeightedSample, size: int, method: str, k: int, objective: str, seed: int
) -> ReducedSample | None:
    """Return at most `size` rows on which `k` centres cost about the same, or None if `sample` is that small.

    Each group is reduced separately and keeps its total weight. `method` is a key of METHODS.

    Raises `InvalidInputError` if an argument is invalid, or `size` is below the number of groups.
    """
    size, k = validate_integer(size, "size", 1), validate_integer(k, "k", 1, MAX_DENSE_K)
    rng, power = np.random.default_rng(validate_integer(seed, "seed", 0)), get_objective_power(objective)
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidInputError(f"unknown reduction method {method!r}; use one of {', '.join(METHODS)}")
    if objective not in OBJECTIVE_POWERS:
        raise InvalidInputError(
            f"a reduction preserves sums of distances, so objective must be k-median or k-means, not {objective}"
        )
    if len(sample) <= size:
        return None

    space, exact, parts = sample.space, sample.exact, []
    observed_weights = sample.weights if exact else sample.copies
    for members, group_size in _allocate_group_sizes(sample, size):
        rows, inverse_indices = find_distinct_rows(space.embed(sample.points[members]))
        weights = np.bincount(inverse_indices, sample.weights[members])
        reduced = ReducedPoints(np.arange(len(rows)), weights)
        if len(rows) > group_size:
            reduced = METHODS[method](
                Problem(PointSet(rows), weights, power, space.spherical), group_size, k, rng
            )
            exact = False
        source_rows = members[find_source_rows(inverse_indices)[reduced.source_rows]]
        copies = np.bincount(inverse_indices, observed_weights[members])[reduced.source_rows]
        points, copies = sample.points[source_rows], np.minimum(copies, reduced.weights)
        if reduced.rows is not None:
            is_mean = (reduced.rows != rows[reduced.source_rows]).any(axis=1)
            # A mean was never observed.
            points[is_mean], copies[is_mean] = (
                space.restore(reduced.rows[is_mean]),
                0,
            )
        parts.append((points, reduced.weights, copies, source_rows))
    points, weights, copies, source_rows = map(np.concatenate, zip(*parts, strict=True))
    return ReducedSample(points, weights, copies, source_rows, exact)


def _allocate_group_sizes(sample: WeightedSample, size: int) -> list[tuple[np.ndarray, int]]:
    """Return each group's rows and its part of `size`: one, plus a part proportional to its remaining rows."""
    if sample.groups is None:
        return [(np.arange(len(sample)), size)]
    _, group_indices, counts = np.unique(sample.groups, return_inverse=True, return_counts=True)
    if len(counts) > size:
        raise InvalidInputError(
            f"size = {size} cannot keep the coreset's {len(counts)} groups; pass a size of at least {len(counts)}"
        )
    cumulative = np.cumsum(counts - 1) * (size - len(counts)) // (len(sample) - len(counts))
    return list(
        zip(split_by_label(group_indices), (1 + np.diff(cumulative, prepend=0)).tolist(), strict=True)
    )


def _reduce_by_sensitivity(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """Sensitivity sampling (Langberg and Schulman, 2010; Feldman and Langberg, 2011).

    A point is drawn in proportion to an upper bound on its fraction of any solution's cost. A sample size that
    depends on k, the dimension and ε, but not on n, preserves the cost of every k centres within 1 ± ε. The
    proofs need larger samples than are practical, and independent draws. Here the draws are stratified by
    cluster, and each cluster gets its exact weight, which trades a slight bias for lower variance.
    """
    solution = compute_reference_solution(problem, size, k, rng)
    sensitivities = compute_sensitivities(problem.weights, solution)
    return sample_stratified(problem.weights, sensitivities, solution.assignment.labels, size, rng)


def _assign_rings(problem: Problem, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Return an id for each point's ring around its centre, and the ring's radius: the mean radius times 2^i."""
    mean_radius = max((solution.cost / problem.weights.sum()) ** (1 / problem.power), TINY**0.5)
    distances = np.maximum(np.sqrt(solution.assignment.squared_distances), mean_radius)
    exponents = np.ceil(np.log2(distances / mean_radius)).astype(np.int64)
    return solution.assignment.labels * (exponents.max() + 1) + exponents, mean_radius * 2.0**exponents


def _reduce_by_rings(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """Chen's rings ("On coresets for k-median and k-means clustering in metric and Euclidean spaces", 2009).

    Each cluster of a coarse solution is divided into rings whose radii double, and each ring gets a uniform
    sample of equal size. About dk/ε² samples per ring, times logarithmic factors, preserve the cost of every k
    centres within 1 ± ε. Practical sizes give a ring only tens of samples, so no ε is guaranteed.
    """
    ring_ids, _ = _assign_rings(problem, compute_reference_solution(problem, size, k, rng))
    return sample_stratified(
        problem.weights, normalize_within_parts(ring_ids, problem.weights), ring_ids, size, rng
    )


def _reduce_by_grids(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """Exponential grids (Har-Peled and Mazumdar, "On coresets for k-means and k-median clustering", 2004).

    Around each coarse centre, the cell width doubles with each ring, and each cell becomes one point. No point
    moves by more than ε times its distance plus the mean distance, so O(k log n / ε^d) cells preserve every cost
    within 1 ± O(ε). Here ε is the smallest that fits `size`, and only the two or three axes of highest variance
    are divided. The bound therefore holds in low dimension. In higher dimension the cells are strata of a sample.
    """
    solution = compute_reference_solution(problem, size, k, rng)
    ring_ids, radii = _assign_rings(problem, solution)
    part_indices = labels = solution.assignment.labels
    offsets = (problem.points.rows - solution.centers[labels]) / radii[:, None]
    axis_count = max(int(math.log(size / len(solution.centers), MIN_CELLS_PER_AXIS)), 2)
    if offsets.shape[1] > axis_count:
        offsets = offsets[:, np.argsort(offsets.var(axis=0))[-axis_count:]]
    cell_keys = np.empty((len(labels), offsets.shape[1] + 1))
    cell_keys[:, 0] = ring_ids
    low, high = MIN_LOG_CELL_WIDTH, MAX_LOG_CELL_WIDTH
    for _ in range(GRID_BISECTION_STEPS):
        log_width = (low + high) / 2
        np.rint(offsets * 2.0**-log_width, out=cell_keys[:, 1:])
        cells, cell_indices = find_distinct_rows(cell_keys)
        if len(cells) > size:
            low = log_width
            continue
        high, part_indices = log_width, cell_indices
        if len(cells) >= MIN_GRID_FILL * size:
            break
    return select_representatives(problem, part_indices, solution, size, rng)


def _reduce_by_rays(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """Rays (Har-Peled and Kushal, "Smaller coresets for k-median and k-means clustering", 2005).

    Each point is assigned to the nearest of a set of rays from its coarse centre. Each ray is divided into
    batches of about equal error, and each batch becomes one point. With an ε-net of directions, O(k²/ε^d) points
    preserve every k-median cost within 1 ± ε, for any n. Beyond a few dimensions no such net fits a practical
    size, so the directions are sampled from the points in proportion to cost, and no ε is guaranteed.
    """
    solution, (points, weights, power, spherical) = compute_reference_solution(problem, size, k, rng), problem
    labels, center_count = solution.assignment.labels, len(solution.centers)
    distances = np.sqrt(solution.assignment.squared_distances)
    directions = (points.rows - solution.centers[labels]) / np.maximum(distances, TINY**0.5)[:, None]
    # Use as many batches along a ray as there are rays along each other axis.
    batches_per_ray = max((size / center_count) ** (1 / max(directions.shape[1] - spherical, 1)), 2)
    extra_ray_count, costs = max(int(size / batches_per_ray) - center_count, 0), weights * solution.costs
    ray_indices, ray_count = np.empty(len(points), np.int64), 0
    for members in split_by_label(labels):
        if directions.shape[1] == 1 and size >= 2 * center_count:
            rays = np.array([[-1.0], [1.0]])
        else:
            draw_count = 1 + int(extra_ray_count * costs[members].sum() / max(solution.cost, TINY))
            rays = directions[members[np.unique(sample_indices(costs[members], draw_count, rng))]]
        ray_indices[members] = ray_count + PointSet(directions[members]).assign(rays).labels
        ray_count += len(rays)

    order = np.lexsort((distances, ray_indices))
    is_ray_start = np.diff(ray_indices[order], prepend=-1) > 0
    gaps = np.where(is_ray_start, 0, np.diff(distances[order], prepend=0))
    # A batch's error is about its weight times its length to the power. Equal intervals of this sum equalize it.
    positions = np.cumsum((weights[order] * gaps**power) ** (1 / (power + 1)))
    intervals = np.floor(positions / max(positions[-1], TINY) * (size - is_ray_start.sum()))
    part_indices = np.empty(len(points), np.int64)
    part_indices[order] = np.cumsum(is_ray_start | (np.diff(intervals, prepend=0) > 0))
    return select_representatives(problem, part_indices, solution, size, rng)


def _reduce_by_splitting(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """Recursive splitting (Feldman, Schmidt and Sohler, "Turning big data into tiny data", 2013).

    A part is split into k clusters until its cost with one centre is within 1 + ε of its cost with k. Its mean
    then represents it for any solution, up to a constant: the part's own variance. The paper's size is exponential
    in 1/ε², so here the costliest parts are split first, until there are `size`. If much variance remains, the
    parts are strata of a sample, which needs no constant. No ε is guaranteed.
    """
    rows, weights = problem.points.rows, problem.weights
    part_indices, part_count = np.zeros(len(rows), np.int64), 1
    heap = [(0.0, 0, np.arange(len(rows)))]  # (negated cost, part index, members)
    while heap and part_count < size:
        _, part_index, members = heapq.heappop(heap)
        part = problem._replace(points=PointSet(rows[members]), weights=weights[members])
        unsplit_cost = evaluate_solution(
            part, np.average(part.points.rows, axis=0, weights=part.weights)[None]
        ).cost
        for _ in range(MAX_SPLIT_ATTEMPTS):
            split = solve_coarsely(part, min(max(k, 2), size - part_count + 1, len(members)), rng)
            if unsplit_cost > (1 + MIN_SPLIT_GAIN) * split.cost:
                break
        else:
            continue
        children, costs = split_by_label(split.assignment.labels), part.weights * split.costs
        child_indices = [part_index, *range(part_count, part_count + len(children) - 1)]
        for child, child_index in zip(children, child_indices, strict=True):
            part_indices[members[child]] = child_index
            if len(child) > 1 and len(children) > 1:
                heapq.heappush(heap, (-costs[child].sum(), child_index, members[child]))
        part_count += len(children) - 1
    return select_representatives(
        problem, part_indices, compute_reference_solution(problem, size, k, rng), size, rng
    )


def _reduce_by_tree(problem: Problem, size: int, k: int, rng: np.random.Generator) -> ReducedPoints:
    """The coreset tree of StreamKM++ (Ackermann, Märtens, Raupach, Swierkot, Lammersen and Sohler, 2012).

    A leaf is drawn in proportion to its cost, and then one of its points likewise. The leaf's points that are
    nearer to that point form a new leaf, and each leaf finally becomes one point. The tree is a fast
    approximation of k-means++ seeding. The paper's bound, which is exponential in the dimension, is for exact
    seeding, so the tree has no guarantee.
    """
    rows, weights, power = problem.points.rows, problem.weights, problem.power
    order, costs, spans = np.arange(len(rows)), np.full(len(rows), np.inf), [(0, len(rows))]
    _, _, cost = _split_leaf(rows, weights, power, order, costs, int(sample_indices(weights, 1, rng)[0]))
    # Each leaf has an exponential timer whose rate is its cost, so the next to expire is drawn in proportion to cost.
    heap = [(rng.exponential() / cost, 0)] if cost else []
    while heap and len(spans) < size:
        time, leaf = heapq.heappop(heap)
        start, end = spans[leaf]
        center = int(order[start + sample_indices(costs[start:end], 1, rng)[0]])
        kept_count, *child_costs = _split_leaf(
            rows, weights, power, order[start:end], costs[start:end], center
        )
        spans[leaf] = (start, start + kept_count)
        spans.append((start + kept_count, end))
        for child, cost in zip((leaf, len(spans) - 1), child_costs, strict=True):
            if cost:
                heapq.heappush(heap, (time + rng.exponential() / cost, child))
    part_indices = np.empty(len(rows), np.int64)
    for leaf, (start, end) in enumerate(spans):
        part_indices[order[start:end]] = leaf
    return select_representatives(
        problem, part_indices, compute_reference_solution(problem, size, k, rng), size, rng
    )


@kernel
def _split_leaf(
    rows: np.ndarray, weights: np.ndarray, power: int, members: np.ndarray, costs: np.ndarray, center: int
) -> tuple[int, float, float]:
    """Partition `members` and their `costs` in place, so that those that are cheaper at `rows[center]` are last.

    Returns the number and the cost of the others, and the cost of the moved members.
    """
    kept_count, kept_cost, moved_cost = 0, 0.0, 0.0
    for index in range(len(members)):
        i, cost = members[index], costs[index]
        squared = compute_squared_distance(rows, i, rows, center)
        new_cost = weights[i] * (squared if power == 2 else np.sqrt(squared))
        if new_cost < cost:
            costs[index] = new_cost
            moved_cost += new_cost
        else:
            members[index], costs[index] = members[kept_count], costs[kept_count]
            members[kept_count], costs[kept_count] = i, cost
            kept_count += 1
            kept_cost += cost
    return kept_count, kept_cost, moved_cost


# Each takes a problem with more than `size` distinct points, then size, k and a generator.
METHODS: dict[str, Callable[[Problem, int, int, np.random.Generator], ReducedPoints]] = {
    "sensitivity": _reduce_by_sensitivity,
    "rings": _reduce_by_rings,
    "tree": _reduce_by_tree,
    "grids": _reduce_by_grids,
    "rays": _reduce_by_rays,
    "splitting": _reduce_by_splitting,
}
