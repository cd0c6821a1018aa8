"""Derive the labelling rule that reproduces an optimal assignment: offsets, and the ties that offsets cannot break."""

import numpy as np

from sketches.clustering.result import Tie
from sketches.constraints.problem import ConstrainedProblem, Flows, add_offsets

TIE_TOLERANCE = 1e-9  # relative to the costs and offsets; larger than the linear program's tolerance
MAX_TIE_MARGIN = 0.01  # as a fraction of the mean cost
MAX_TIE_ENTRIES = 2000  # clusters, summed over all ties, so that a rule fits in a Kafka record


def center_offsets(
    problem: ConstrainedProblem, costs: np.ndarray, offsets: np.ndarray, flows: Flows, cost_scale: float
) -> np.ndarray:
    """Return offsets under which each point strictly prefers the centre of its largest flow, where possible.

    Optimal dual variables put boundaries exactly on points. The shifts of `offsets`, (groups, k), that preserve
    every label are bounded by shortest paths among the centres, and the mean of those extremes is in the interior.
    A repeated point stays tied among all the centres that share it. `costs` is (k, n), and `cost_scale` limits
    the shifts.
    """
    entries = flows.find_largest_entries()
    if problem.is_repeated is not None:
        entries = np.union1d(entries, np.flatnonzero(problem.is_repeated[flows.point_indices]))
    (points, labels, _), k = flows.select_entries(entries), len(costs)
    reduced_costs = add_offsets(costs, offsets, problem.group_indices)[:, points]
    if not offsets.any() and (reduced_costs.argmin(axis=0) == labels).all():
        return offsets
    reduced_costs -= reduced_costs[labels, np.arange(len(points))]
    cells = problem.group_indices[points] * k + labels
    order = np.argsort(cells, kind="stable")
    used_cells, starts = np.unique(cells[order], return_index=True)
    # slack[g, i, j] is the smallest increase in cost from moving a point of group g from centre i to centre j.
    slack = np.full((len(offsets), k, k), cost_scale)
    slack.reshape(-1, k)[used_cells] = np.minimum.reduceat(reduced_costs[:, order], starts, axis=1).T.clip(
        0, cost_scale
    )
    slack[:, np.arange(k), np.arange(k)] = 0
    for via in range(k):  # Floyd-Warshall
        np.minimum(slack, slack[:, :, via, None] + slack[:, None, via, :], out=slack)
    return offsets + (slack.mean(axis=2) - slack.mean(axis=1)) / 2


def find_ties(
    problem: ConstrainedProblem, costs: np.ndarray, offsets: np.ndarray, flows: Flows
) -> tuple[Tie, ...]:
    """Return how `flows` divide each set of points that tie among the same centres.

    `costs` is (k, n) and `offsets` is (groups, k). Ties among more centres come first, and the lightest ties
    beyond MAX_TIE_ENTRIES are omitted.
    """
    groups = problem.group_indices
    mean_cost = np.average(costs[flows.labels, flows.point_indices], weights=flows.weights)
    tolerance = TIE_TOLERANCE * (mean_cost + np.abs(offsets).max())
    gaps = add_offsets(costs, offsets, groups)
    gaps -= gaps.min(axis=0)
    is_minimal = gaps <= tolerance
    is_tied = (is_minimal.sum(axis=0) > 1)[flows.point_indices] & is_minimal[
        flows.labels, flows.point_indices
    ]
    points, labels, weights = flows.select_entries(is_tied)
    keys = np.vstack([np.packbits(is_minimal[:, points], axis=0), groups[points]])
    _, first_entries, tie_indices = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    tie_indices = tie_indices.ravel()
    by_weight = np.argsort(-np.bincount(tie_indices, weights), kind="stable")
    cluster_counts = is_minimal[:, points[first_entries[by_weight]]].sum(axis=0)
    ties = []
    for tie_index in by_weight[cluster_counts.cumsum() <= MAX_TIE_ENTRIES]:
        point, is_member = points[first_entries[tie_index]], tie_indices == tie_index
        clusters = np.flatnonzero(is_minimal[:, point])
        # Make the margin as wide as the other points allow, because a sketch may have rounded the coordinates.
        other_gaps = gaps[clusters].max(axis=0)[groups == groups[point]]
        nearest_gap = other_gaps[other_gaps > tolerance].min(initial=np.inf)
        margin = max(tolerance, min(MAX_TIE_MARGIN * mean_cost, nearest_gap / 2))
        tie_weights = np.bincount(labels[is_member], weights[is_member], len(costs))[clusters]
        ties.append(
            Tie(int(groups[point]), tuple(clusters.tolist()), tuple(tie_weights.tolist()), float(margin))
        )
    return tuple(sorted(ties, key=lambda tie: -len(tie.clusters)))
