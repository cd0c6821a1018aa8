"""Detection and correction of a sample that has lost rows, because deletions targeted the sampled points.

Deletions that ignore the sample leave the estimated total weight within sampling error of the exact total. This
holds for every range of priorities separately, and which range is short shows what was deleted: published
representatives come from the low priorities (see `coresets.representatives`), and other points from all.
"""

from typing import NamedTuple

import numpy as np

from sketches.coresets.representatives import RESERVE_SHARE

# A false alarm for the reserve costs only an eighth of the sample, so its threshold is low.
RESERVE_STANDARD_ERRORS = 2
DEPLETION_STANDARD_ERRORS = 3
CONTROL_SHARE = 1 / 4  # the highest priorities, which are the last to be published as representatives


class DepletionCorrection(NamedTuple):
    probabilities: np.ndarray  # shape (n,): the effective probability that each item is still in the sample
    depleted_share: float  # the share of the sample that was deleted, beyond sampling error
    missing_weight: float  # the weight that was represented by rows deleted in a possibly biased order


def correct_for_depletion(
    observed_weights: np.ndarray, probabilities: np.ndarray, priorities: np.ndarray, unobserved_total: float
) -> DepletionCorrection:
    """Compare the sample with the exact total, and lower the probabilities of its items if it is depleted.

    Args:
        observed_weights: Shape (n,). The weight of each item's own copies; negative for an unmatched deletion.
        probabilities: Shape (n,). Each item's probability of recovery.
        priorities: Shape (n,). Uniform hashes in [0, 1).
        unobserved_total: The live weight that was not recovered, according to the exact counters.
    """
    if not unobserved_total:
        return DepletionCorrection(probabilities, 0.0, 0.0)
    is_live = observed_weights > 0
    estimates = observed_weights / probabilities - observed_weights
    unobserved_weights = np.where(is_live, estimates, 0)
    # `unobserved_total` includes an estimate of the unmatched deletions.
    unmatched_variance = (estimates * observed_weights / probabilities)[~is_live].sum()

    def measure_shortfall(min_priority: float, max_priority: float, standard_errors: float) -> float:
        """The share of `unobserved_total` by which the estimate from this priority range is significantly low."""
        share = max_priority - min_priority
        estimate = (
            unobserved_weights[(min_priority <= priorities) & (priorities < max_priority)].sum() / share
        )
        variance = (unobserved_weights**2 * (1 / share - probabilities)).sum() + unmatched_variance
        return float(max(1 - (estimate + standard_errors * variance**0.5) / unobserved_total, 0))

    depleted_share = measure_shortfall(0, 1, DEPLETION_STANDARD_ERRORS)
    missing_share = measure_shortfall(1 - CONTROL_SHARE, 1, DEPLETION_STANDARD_ERRORS)
    corrected_weights = unobserved_weights
    if measure_shortfall(0, RESERVE_SHARE, RESERVE_STANDARD_ERRORS):
        # The remaining reserve rows are biased away from the centres, so they represent only themselves.
        corrected_weights = np.where(priorities < RESERVE_SHARE, 0, unobserved_weights / (1 - RESERVE_SHARE))
    if depleted_share and corrected_weights.any():
        corrected_weights = corrected_weights * (unobserved_total / corrected_weights.sum())
    if corrected_weights is not unobserved_weights:
        probabilities = np.where(
            is_live, observed_weights / (observed_weights + corrected_weights), probabilities
        )
    # Where a stratum is just too full to decode, one more item can block many others, so the estimate is low without
    # any deletion. That error is a large share of the unobserved weight in a small sketch, but never of all weight.
    depleted_share *= float(unobserved_total / (unobserved_total + observed_weights[is_live].sum()))
    return DepletionCorrection(probabilities, depleted_share, missing_share * float(unobserved_total))
