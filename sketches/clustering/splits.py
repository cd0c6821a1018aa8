"""Proposals to divide a cluster in two, from a 2-means search on a sample of its points."""

import math
from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import reassociating_kernel
from sketches.clustering.neighbors import sort_by_label
from sketches.clustering.refinement import Problem
from sketches.threads import map_ranges

MIN_TASK_VALUES = 1 << 17  # the coordinates that one thread's task samples
# A search starts twice. A second centre on a distant point finds a small group. Two centres on either side of the
# current one find the principal axis, since in high dimension a centre on a point attracts no other point.
POINT_START_STEPS, AXIS_START_STEPS = 2, 5


class Splits(NamedTuple):
    """m proposals."""

    gains: np.ndarray  # (m,) the decrease in cost, as a fraction of the cluster's cost
    centers: np.ndarray  # (m, 2, dim) the two centres that replace the cluster's


class Workspace(NamedTuple):
    """The buffers of one search."""

    pair: np.ndarray  # (2, dim) the two centres, as residuals
    sums: np.ndarray  # (2, dim)
    squared_norms: np.ndarray  # of the sampled residuals


def propose_splits(
    problem: Problem,
    centers: np.ndarray,
    labels: np.ndarray,
    costs: np.ndarray,
    clusters: np.ndarray,
    sample_size: int,
    rng: np.random.Generator,
) -> Splits:
    """Return a proposal for each of the (m,) indices in `clusters`, from up to `sample_size` of its points.

    `labels` and `costs` are (n,): each point's centre, and its cost per unit of weight in any unit.
    """
    rows, dim = problem.points.rows, centers.shape[1]
    order, offsets = sort_by_label(labels, len(centers))
    draws, out = (
        rng.random((len(clusters), 3)),
        Splits(np.zeros(len(clusters)), np.empty((len(clusters), 2, dim))),
    )

    def propose_range(start: int, stop: int) -> None:
        residuals, weights = np.empty((sample_size, dim), np.float32), np.empty(sample_size)
        workspace = Workspace(
            np.empty((2, dim), np.float32), np.empty((2, dim), np.float32), np.empty(sample_size)
        )
        for index in range(start, stop):
            j = clusters[index]
            members, center = order[offsets[j] : offsets[j + 1]], centers[j]
            count, scale = _sample_residuals(
                rows, problem.weights, costs, members, center, draws[index, 0], residuals, weights
            )
            out.gains[index] = _search_split(
                residuals[:count], weights[:count], problem.power, problem.spherical, draws[index], center, scale,
                workspace, out.centers[index],
            )  # fmt: skip

    map_ranges(propose_range, len(clusters), MIN_TASK_VALUES // (sample_size * dim) + 1)
    return out


@reassociating_kernel
def _sample_residuals(
    rows: np.ndarray, weights: np.ndarray, costs: np.ndarray, members: np.ndarray, center: np.ndarray, draw: float,
    residuals: np.ndarray, sample_weights: np.ndarray,
) -> tuple[int, float]:  # fmt: skip
    """Write a systematic sample of `rows[members] - center`, drawn half by weight and half by cost.

    Returns its size, and the scale by which the residuals were divided so that they fit float32.
    """
    total_weight = total_cost = 0.0
    farthest, capacity = -1, len(residuals)
    for i in members:
        total_weight += weights[i]
        total_cost += weights[i] * costs[i]
        farthest = i if farthest < 0 or costs[i] > costs[farthest] else farthest
    if not total_cost > 0:
        return 0, 0.0
    scale = 1e-150
    for t in range(len(center)):
        scale = max(scale, abs(rows[farthest, t] - center[t]))
    count, position, inverse_scale = 0, draw, 1 / scale
    for i in members:
        probability = min(0.5 * capacity * weights[i] * (1 / total_weight + costs[i] / total_cost), 1.0)
        probability = 1.0 if len(members) <= capacity else probability
        position += probability
        if position >= 1 and count < capacity:
            for t in range(len(center)):
                residuals[count, t] = (rows[i, t] - center[t]) * inverse_scale
            sample_weights[count] = weights[i] / probability / total_weight
            count, position = count + 1, position - 1
    return count, scale


@reassociating_kernel
def _search_split(
    residuals: np.ndarray, weights: np.ndarray, power: int, spherical: bool, draws: np.ndarray, center: np.ndarray,
    scale: float, workspace: Workspace, out: np.ndarray,
) -> float:  # fmt: skip
    """Write the best two centres found for the points `center + scale * residuals`, and return their relative gain."""
    (count, dim), (pair, sums, squared_norms), initial_cost = residuals.shape, workspace, 0.0
    for t in range(dim):
        out[0, t] = out[1, t] = center[t]
    for i in range(count):
        squared_norm = np.float32(0)
        for t in range(dim):
            squared_norm += residuals[i, t] * residuals[i, t]
        squared_norms[i] = squared_norm
        initial_cost += weights[i] * (squared_norm if power == 2 else math.sqrt(squared_norm))
    if not initial_cost > 0:
        return 0.0
    min_cost = initial_cost
    for is_axis_start in range(2):
        total, seed = 0.0, 0
        for i in range(count):
            total += weights[i] * squared_norms[i] * (1.0 if is_axis_start else squared_norms[i])
        total *= draws[1 + is_axis_start]
        while seed < count - 1:
            total -= weights[seed] * squared_norms[seed] * (1.0 if is_axis_start else squared_norms[seed])
            if total < 0:
                break
            seed += 1
        for t in range(dim):
            pair[1, t] = residuals[seed, t] * (0.1 if is_axis_start else 1.0)
            pair[0, t] = -pair[1, t] * is_axis_start
        for _ in range(AXIS_START_STEPS if is_axis_start else POINT_START_STEPS):
            if spherical:
                _project_to_sphere(pair, center, scale)
            norm0 = norm1 = np.float32(0)
            for t in range(dim):
                norm0, norm1 = norm0 + pair[0, t] * pair[0, t], norm1 + pair[1, t] * pair[1, t]
                sums[0, t] = sums[1, t] = 0
            cost = mass0 = mass1 = 0.0
            for i in range(count):
                dot0 = dot1 = np.float32(0)
                for t in range(dim):
                    dot0, dot1 = dot0 + residuals[i, t] * pair[0, t], dot1 + residuals[i, t] * pair[1, t]
                side = np.uint64(norm1 - 2 * dot1 < norm0 - 2 * dot0)
                squared = max(squared_norms[i] + min(norm0 - 2 * dot0, norm1 - 2 * dot1), 0.0)
                cost += weights[i] * (squared if power == 2 else math.sqrt(squared))
                # For k-median, Weiszfeld's coefficient with a lower limit on the distance.
                mass = weights[i] if power == 2 else weights[i] / max(math.sqrt(squared) / initial_cost, 0.3)
                mass0, mass1 = mass0 + mass * (1 - side), mass1 + mass * side
                for t in range(dim):
                    sums[side, t] += np.float32(mass) * residuals[i, t]
            is_best, min_cost = cost < min_cost, min(cost, min_cost)
            factor0, factor1 = np.float32(1 / max(mass0, 1e-30)), np.float32(1 / max(mass1, 1e-30))
            for t in range(dim):
                if is_best:
                    out[0, t], out[1, t] = center[t] + scale * pair[0, t], center[t] + scale * pair[1, t]
                pair[0, t], pair[1, t] = sums[0, t] * factor0, sums[1, t] * factor1
    return 1 - min_cost / initial_cost


@reassociating_kernel
def _project_to_sphere(steps: np.ndarray, center: np.ndarray, scale: float) -> None:
    """Change each row of `steps` so that `center + scale * step` is normalized, without cancellation."""
    for row in range(len(steps)):
        excess = 0.0  # (|center + scale * step|² - 1) / scale
        for t in range(len(center)):
            excess += (2 * center[t] + scale * steps[row, t]) * steps[row, t]
        norm = math.sqrt(max(1 + scale * excess, 1e-12))
        shift, inverse_norm = excess / (1 + norm), 1 / norm
        for t in range(len(center)):
            steps[row, t] = (steps[row, t] - shift * center[t]) * inverse_norm
