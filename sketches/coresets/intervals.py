"""95% confidence intervals for the cost and the cluster sizes that a solution has on the full data."""

import math
from typing import NamedTuple

import numpy as np

from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.large_search import is_large_problem
from sketches.clustering.refinement import Problem, Solution, take_step
from sketches.coresets.sample import WeightedSample

# With fewer rows than these the variance estimate is unreliable, so the cost has no upper bound.
MIN_SAMPLE_ROWS = 30
MIN_ROWS_PER_FITTED_CENTER = 10

MAX_REFITS = 4
REFIT_CENTER_BUDGET = 400  # optimism is a sum over clusters, so a large k needs few refits
REFIT_RELAXATIONS = (1.6, 1.9, 1.9)  # three over-relaxed steps find about as much optimism as 20 plain steps
# A refit only refines, whereas the solver also chose among local optima. On data without clear clusters a refit
# finds a third to a half of the real optimism, so the estimate is doubled and has this relative standard error.
OPTIMISM_RELATIVE_ERROR = 0.75

# Calibration matches the weight of a cell only approximately, so this share of the variance between cells remains.
RESIDUAL_VARIANCE_SHARE = 0.05
MAX_LEVERAGE = 0.9


class Intervals(NamedTuple):
    """Bounds on the cost as multiples of its estimate, and bounds of shape (m, 2) on the cluster sizes."""

    lower_cost_factor: float
    upper_cost_factor: float  # infinite if the sample is too small to bound the cost
    size_intervals: np.ndarray

    def compute_cost_interval(self, cost: float) -> tuple[float, float]:
        """Return the bounds for the estimate `cost`. An infinite upper bound stays infinite if `cost` is 0."""
        upper_bound = math.inf if math.isinf(self.upper_cost_factor) else cost * self.upper_cost_factor
        return cost * self.lower_cost_factor, upper_bound


def estimate_intervals(
    sample: WeightedSample,
    point_indices: np.ndarray,
    problem: Problem,
    solution: Solution,
    rng: np.random.Generator | None,
) -> Intervals:
    """Estimate bounds on the cost and the cluster sizes of `solution` on the data that `sample` represents.

    Args:
        sample: The n rows that were clustered.
        point_indices: Shape (n,). The index of each row in `problem.points`.
        problem: The embedded points and their weights.
        solution: The centres and the assignment of `problem.points`.
        rng: The generator for the overfitting estimate, or None if the centres were not fitted to `sample`.
    """
    cluster_count = len(solution.centers)
    sizes = np.bincount(solution.assignment.labels, problem.weights, cluster_count)
    if sample.exact:
        return Intervals(1.0, 1.0, sizes.repeat(2).reshape(-1, 2))

    labels = solution.assignment.labels[point_indices]
    cost_shares = solution.costs[point_indices] / (solution.cost or 1)
    variances = _estimate_variances(sample, labels, cost_shares, cluster_count)
    size_intervals = _compute_size_intervals(sample, labels, sizes, variances[1:])

    min_rows = max(MIN_SAMPLE_ROWS, 0 if rng is None else MIN_ROWS_PER_FITTED_CENTER * cluster_count)
    observed_share = min(compute_weighted_sum(sample.copies, cost_shares), 1.0)
    if len(sample) < min_rows:
        return Intervals(observed_share, math.inf, size_intervals)
    if not solution.cost:
        # Only a sample that is known to cover the data shows that no unsampled point has a positive cost.
        return Intervals(
            1.0, 1.0 if sample.diagnostics.coverage_radius < math.inf else math.inf, size_intervals
        )

    standard_error = math.sqrt(variances[0])
    optimism = 0.0 if rng is None else _estimate_optimism(sample, point_indices, problem, solution, rng)
    # Calibration moves a little weight from sparse regions to dense ones, which lowers the cost.
    bias = 2 * optimism + standard_error
    lower_factor = 1 - 2 * standard_error
    upper_factor = 1 + bias + 2 * math.hypot(standard_error, OPTIMISM_RELATIVE_ERROR * optimism)
    upper_factor += sample.diagnostics.tail_costs[problem.power - 1] / solution.cost
    if missing_weight := sample.diagnostics.missing_weight:
        # The missing weight was spread over the other rows, but may have any cost that an uncertain row has.
        unobserved_weights = sample.unobserved_weights
        if not unobserved_weights.any():
            return Intervals(observed_share, math.inf, size_intervals)
        lower_factor -= missing_weight / unobserved_weights.sum()
        upper_factor += missing_weight * cost_shares[unobserved_weights > 0].max()
    return Intervals(float(max(lower_factor, observed_share)), float(upper_factor), size_intervals)


def estimate_radius_interval(sample: WeightedSample, radius: float) -> tuple[float, float]:
    """Return bounds on the k-center cost of centres whose farthest sample row is at distance `radius`.

    No statistic of the rows bounds a maximum, so the upper bound is infinite unless the sketch has measured
    how far an unsampled point can be from the sample.
    """
    if sample.exact:
        return radius, radius
    upper_bound = radius + sample.diagnostics.coverage_radius
    if sample.space.spherical:
        antipodal_distance = float(sample.space.convert_squared_distances(np.array(4.0)))
        upper_bound = max(min(upper_bound, antipodal_distance), radius)
    return radius, upper_bound


def estimate_tail_costs(sample: WeightedSample, is_member: np.ndarray) -> tuple[float, float]:
    """Return bounds on the k-median and k-means cost of one group's unsampled outliers.

    A small group's rows can miss its few outliers, and then their variance does not reveal them. The other groups
    show how frequent outliers are. Distances are relative to each group's own centre and spread, so the groups may
    differ in both.

    Args:
        sample: The n rows of all groups.
        is_member: Shape (n,). Whether each row belongs to the group.
    """
    assert sample.groups is not None
    _, group_indices = np.unique(sample.groups, return_inverse=True)
    rows, weights = sample.space.embed(sample.points), sample.weights
    group_weights = np.bincount(group_indices, weights)
    sums = np.column_stack([np.bincount(group_indices, weights * column) for column in rows.T])
    distances = np.linalg.norm(rows - (sums / group_weights[:, None])[group_indices], axis=1)
    spreads = (np.bincount(group_indices, weights * distances) / group_weights)[group_indices]
    relative_distances = distances / np.where(spreads > 0, spreads, 1)
    # Beyond its farthest uncertain row, the group's own variance estimate has no evidence.
    is_uncertain = sample.unobserved_weights > sample.copies
    is_tail = relative_distances > relative_distances[is_member & is_uncertain].max(initial=1.0)
    tail_distances = relative_distances[is_tail] * spreads[is_member][0]
    share = weights[is_member].sum() / weights.sum()

    def compute_bound(costs: np.ndarray) -> float:
        unobserved_weights = share * sample.unobserved_weights[is_tail]
        return float(unobserved_weights @ costs + 2 * math.sqrt(unobserved_weights @ costs**2))

    return compute_bound(tail_distances), compute_bound(tail_distances**2)


def _estimate_variances(
    sample: WeightedSample,
    labels: np.ndarray,
    cost_shares: np.ndarray,
    cluster_count: int,
) -> np.ndarray:
    """Return the variance of the relative cost, followed by the variance of each cluster's size."""
    rows = np.flatnonzero(sample.variances > 0)
    if not len(rows):
        return np.zeros(1 + cluster_count)
    unobserved_weights, variance_terms = sample.unobserved_weights[rows], sample.variances[rows]
    labels, cost_shares = labels[rows], cost_shares[rows]

    def compute_stratified_variances(strata: np.ndarray) -> np.ndarray:
        """The variances if the total weight of each stratum is known."""
        strata = np.unique(strata, return_inverse=True)[1]
        totals = np.bincount(strata, unobserved_weights)
        # A row is part of its stratum's mean, which shrinks its squared residual by its share of the weight.
        row_variances = variance_terms / (1 - np.minimum(unobserved_weights / totals[strata], MAX_LEVERAGE))
        mean_costs = np.bincount(strata, unobserved_weights * cost_shares) / totals
        cost_variance = compute_weighted_sum(row_variances, (cost_shares - mean_costs[strata]) ** 2)
        # The same sum for each cluster's indicator variable, over the strata that intersect the cluster.
        pairs, pair_indices = np.unique(strata * cluster_count + labels, return_inverse=True)
        pair_strata, pair_clusters = np.divmod(pairs, cluster_count)
        shares = np.bincount(pair_indices, unobserved_weights) / totals[pair_strata]
        inside = np.bincount(pair_indices, row_variances)
        outside = np.maximum(np.bincount(strata, row_variances)[pair_strata] - inside, 0)
        pair_variances = inside * (1 - shares) ** 2 + outside * shares**2
        return np.r_[cost_variance, np.bincount(pair_clusters, pair_variances, cluster_count)]

    variances = compute_stratified_variances(np.zeros(len(rows), np.int64))
    if sample.diagnostics.is_subset:
        # The cells contain other groups too, and the total weight of this group is an estimate.
        uncalibrated_variances = np.r_[
            compute_weighted_sum(variance_terms, cost_shares**2),
            np.bincount(labels, variance_terms, cluster_count),
        ]
        if sample.calibration_cells is None:
            return uncalibrated_variances
        return _blend_variances(variances, uncalibrated_variances)
    if sample.calibration_cells is None:
        return variances
    return _blend_variances(compute_stratified_variances(sample.calibration_cells[rows]), variances)


def _blend_variances(calibrated_variances: np.ndarray, uncalibrated_variances: np.ndarray) -> np.ndarray:
    return calibrated_variances + RESIDUAL_VARIANCE_SHARE * (uncalibrated_variances - calibrated_variances)


def _compute_size_intervals(
    sample: WeightedSample, labels: np.ndarray, sizes: np.ndarray, size_variances: np.ndarray
) -> np.ndarray:
    """Return (m, 2) bounds. The upper bound has a Poisson correction, which matters in clusters of few rows."""
    cluster_count, diagnostics = len(sizes), sample.diagnostics
    unobserved_sizes = np.bincount(labels, sample.unobserved_weights, cluster_count)
    # The weight that one more row would have added to each cluster.
    row_weights = np.bincount(labels, sample.unobserved_weights**2, cluster_count) / np.where(
        unobserved_sizes > 0, unobserved_sizes, 1
    )
    lacks_rows = (sizes == 0) | (len(sample) < MIN_SAMPLE_ROWS)
    row_weights[lacks_rows] = max(diagnostics.max_unobserved_weight, sample.unobserved_weights.max())

    observed_sizes = np.minimum(np.bincount(labels, sample.copies, cluster_count), sizes)
    reassigned_sizes = diagnostics.missing_weight * unobserved_sizes / (unobserved_sizes.sum() or 1)
    lower_bounds = np.maximum(sizes - 2 * np.sqrt(size_variances) - reassigned_sizes, observed_sizes)
    lower_bounds[lacks_rows] = observed_sizes[lacks_rows]
    upper_bounds = sizes + row_weights + 2 * np.sqrt(size_variances + row_weights**2)
    return np.stack([lower_bounds, upper_bounds + diagnostics.missing_weight], axis=1)


def _estimate_optimism(
    sample: WeightedSample,
    point_indices: np.ndarray,
    problem: Problem,
    solution: Solution,
    rng: np.random.Generator,
) -> float:
    """Estimate the share by which fitting to the sample understates the cost, with a weighted bootstrap.

    Each replicate redraws the unobserved weights with their sampling variance and refits the centres.
    """
    cluster_count = len(solution.centers)
    refit_count = min(max(REFIT_CENTER_BUDGET // cluster_count, 1), MAX_REFITS)
    two_nearest_only = is_large_problem(problem.points.rows.shape, cluster_count, effort=1)
    optimism = 0.0
    for _ in range(refit_count):
        drawn_weights = sample.weights * rng.standard_gamma(sample.unobserved_weights / sample.weights)
        replicate = problem._replace(weights=np.bincount(point_indices, sample.copies + drawn_weights))
        refit = solution
        for relaxation in REFIT_RELAXATIONS:
            refit = take_step(replicate, refit, relaxation, two_nearest_only=two_nearest_only)
        optimism += compute_weighted_sum(refit.costs - solution.costs, problem.weights - replicate.weights)
    return max(optimism, 0.0) / (refit_count * solution.cost)
