"""Rebalancing of labels, on arrays. tests/cli/test_capacities.py covers it through `streamproc assign`."""

import numpy as np
import pytest

from sketches.constraints.rebalancing import NO_CLUSTER, rebalance_labels
from sketches.errors import InfeasibleConstraintsError

COSTS = np.abs(np.array([0.0, 1, 2, 3, 4, 9])[:, None] - [0, 10])
LABELS = np.array([0, 0, 0, 0, NO_CLUSTER, 1])


def compute_moves(min_size=0.0, max_size=np.inf):
    moves = rebalance_labels(
        LABELS,
        np.ones(6),
        cluster_count=2,
        min_size=min_size,
        max_size=max_size,
        iterate_costs=lambda rows: [COSTS[rows]],
    )
    return dict(zip(moves.rows.tolist(), moves.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    ("bounds", "expected_moves"),
    [({"max_size": 4}, {}), ({"max_size": 3.5}, {3: 1}), ({"min_size": 1.5}, {3: 1})],
)
def test_cheapest_labelled_row_moves(bounds, expected_moves):
    assert compute_moves(**bounds) == expected_moves


def test_infeasible_bounds_report_current_sizes():
    with pytest.raises(InfeasibleConstraintsError, match="max_size=2: the 2 clusters have sizes from 1 to 4"):
        compute_moves(max_size=2)
