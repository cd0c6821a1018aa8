"""The gain of a retraining: the cost of the baseline's centres over that of retrained ones, minus 1.

Centres have a lower cost on the sample that they were fitted to than on the full data. The difference, their
optimism, can exceed the gain. The retrained centres have all of it. The baseline has a share of it, because a
sketch keeps sampling the same points for as long as they are live.
"""

import math
from typing import NamedTuple

import numpy as np

from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.validation import get_objective_power

# Optimism is proportional to the sampling variance if clusters are distinct, and to its square root if the solver
# chooses among many equal optima. The replicates double the variance, and so show from 1 to 0.7 of the optimism.
OPTIMISM_FACTOR, OPTIMISM_RELATIVE_ERROR = 1.2, 0.15
MIN_OVERLAP_ERROR = 0.15  # representatives are not a uniform draw from the baseline's sample
STANDARD_ERRORS = 2.0  # the half-width of a 95% interval


class Gain(NamedTuple):
    """The estimated costs on the full data, the gain that they imply, and its 95% interval."""

    baseline_cost: float
    retrained_cost: float
    value: float
    interval: tuple[float, float]


def estimate_gain(
    sample: Coreset, baseline: Clustering, current: Clustering, retrained: Clustering, seed: int
) -> Gain:
    """Estimate the gain on the data that `sample` represents.

    Args:
        sample: The coreset of the live points.
        baseline: The earlier clustering.
        current: The centres of `baseline`, evaluated on `sample`.
        retrained: Centres that were fitted to `sample`.
        seed: The seed of the replicates.
    """
    if not _has_row_statistics(sample, retrained):
        (baseline_low, baseline_high), (low, high) = current.cost_interval, retrained.cost_interval
        interval = _compute_gain(baseline_low, high), _compute_gain(baseline_high, low)
        return Gain(current.cost, retrained.cost, _compute_gain(current.cost, retrained.cost), interval)

    optimism, optimism_error = _estimate_optimism(sample, retrained, seed)
    overlap, overlap_error = _estimate_overlap(sample, baseline)
    baseline_cost, retrained_cost = current.cost + overlap * optimism, retrained.cost + optimism
    ratio = baseline_cost / retrained_cost
    # Both costs come from the same rows, so most of their sampling error cancels.
    differences = _compute_row_costs(sample, current) - ratio * _compute_row_costs(sample, retrained)
    error = math.hypot(
        _compute_standard_error(sample, differences),
        (ratio - overlap) * optimism_error,
        overlap_error * optimism,
    )
    margin = STANDARD_ERRORS * error / retrained_cost
    # Centres that are fitted to all live points, instead of the sample, cost about half the optimism less.
    full_data_ratio = baseline_cost / (retrained_cost - optimism / 2)
    interval = max(ratio - margin, 0.0) - 1, full_data_ratio + margin - 1
    return Gain(baseline_cost, retrained_cost, ratio - 1, interval)


def _has_row_statistics(sample: Coreset, retrained: Clustering) -> bool:
    """Return whether the costs are sums over a random sample whose variance can be estimated from its rows."""
    is_sum = retrained.objective != "k-center" and not sample.constant
    is_bounded = retrained.cost > 0 and math.isfinite(retrained.cost_interval[1])
    return is_sum and is_bounded and bool(sample.variances.any()) and not sample.diagnostics.missing_weight


def _compute_gain(baseline_cost: float, retrained_cost: float) -> float:
    if not retrained_cost:
        return math.inf if baseline_cost else 0.0
    return baseline_cost / retrained_cost - 1


def _compute_row_costs(sample: Coreset, result: Clustering) -> np.ndarray:
    return result.assign(sample.stored_points)[1] ** get_objective_power(result.objective)


def _compute_standard_error(sample: Coreset, values: np.ndarray) -> float:
    """Return the standard error of the weighted sum of the (n,) `values`, given the exact total weight."""
    residuals = values - np.average(values, weights=sample.unobserved_weights)
    return math.sqrt(sample.variances @ residuals**2)


def _estimate_optimism(sample: Coreset, retrained: Clustering, seed: int) -> tuple[float, float]:
    """Return the optimism of `retrained` and its standard error, from two complementary replicates.

    One replicate raises the weights of a random half of the rows by their standard errors and lowers the others,
    and the second does the opposite. Each is solved from a cold start, so the estimate includes the solver's
    choice among local optima, which refining the given centres would miss.
    """
    shifts = np.random.default_rng(seed).choice((-1, 1), len(sample)) * np.sqrt(sample.variances)
    row_costs = []
    for weights in (sample.weights + shifts, sample.weights - shifts):
        replicate = sample.take_rows(weights > 0)
        replicate.weights = replicate.copies = weights[weights > 0]
        replicate.exact = True  # its own intervals are not needed
        result = replicate.cluster(len(retrained.centers), retrained.objective, seed=seed)
        row_costs.append(_compute_row_costs(sample, result))
    differences = OPTIMISM_FACTOR * (row_costs[1] - row_costs[0]) / 2
    optimism = max(float(shifts @ (differences - np.average(differences, weights=sample.weights))), 0.0)
    return optimism, math.hypot(
        _compute_standard_error(sample, differences), OPTIMISM_RELATIVE_ERROR * optimism
    )


def _estimate_overlap(sample: Coreset, baseline: Clustering) -> tuple[float, float]:
    """Return the baseline's optimism on `sample` as a share of the retrained centres', and its standard error.

    That is the share of the baseline's sample that is still sampled, which its representatives show. It is lower
    if the baseline's sample included a larger part of its data, and so had less sampling error to fit.
    """
    if baseline.exact or not baseline.fitted:
        return 0.0, 0.0
    representatives = baseline.representatives
    candidates = sample.get_points(np.isin(sample.stored_points[:, 0], representatives[:, 0]))
    sampled_points = {row.tobytes() for row in candidates}
    share = float(np.mean([row.tobytes() in sampled_points for row in representatives]))
    unobserved_share = sample.unobserved_weights.sum() / sample.weights.sum()
    former_unobserved_share = 1 - sample.copies.sum() / (baseline.sizes.sum() or math.inf)
    overlap = share * float(np.clip(former_unobserved_share / unobserved_share, 0, 1))
    return overlap, math.hypot(0.5 / math.sqrt(len(representatives)), MIN_OVERLAP_ERROR)
