"""Size bounds, fairness and the outlier budget, as linear inequalities on a table of loads.

A load is an assigned weight. The table has one row for each group and a last row of totals. It has one column
for each centre and, if outliers are allowed, a last column for them, which accepts any point at no cost.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from sketches.constraints.problem import ConstrainedProblem, Flows


class LoadConstraints(NamedTuple):
    """The inequalities `matrix @ loads.ravel() <= bounds`. Each has a non-negative dual variable."""

    matrix: sparse.csr_array
    transposed_matrix: sparse.csr_array
    bounds: np.ndarray
    columns: np.ndarray  # the column of the load table that each inequality constrains
    shape: tuple[int, int]  # of the load table
    group_indices: np.ndarray  # (n,) of the points
    weights: np.ndarray  # (n,) of the points

    def compute_offsets(self, duals: np.ndarray) -> np.ndarray:
        """Return the (groups, columns) amounts that `duals` add to the cost of a unit of weight."""
        table = (self.transposed_matrix @ duals).reshape(self.shape)
        return table[:-1] + table[-1]

    def compute_loads(self, flows: Flows) -> np.ndarray:
        """Return the load table of `flows`."""
        row_count, column_count = self.shape
        cells = self.group_indices[flows.point_indices] * column_count + flows.labels
        table = np.bincount(cells, flows.weights, row_count * column_count).reshape(self.shape)
        table[-1] = table.sum(axis=0)
        return table

    def compute_max_violation(self, flows: Flows) -> float:
        """Return the largest violation, relative to its bound if that is a minimum, or else to the mean load."""
        violations = self.matrix @ self.compute_loads(flows).ravel() - self.bounds
        mean_load = self.weights.sum() / self.shape[1]
        return float((violations / np.where(self.bounds < 0, -self.bounds, mean_load)).max(initial=0))


def build_load_constraints(problem: ConstrainedProblem, k: int) -> LoadConstraints:
    """Return the inequalities of `problem` for `k` centres."""
    weights, group_indices = problem.weights, problem.group_indices
    shares = np.bincount(group_indices, weights) / weights.sum()
    group_count, column_count = len(shares), k + (problem.outliers > 0)

    # Each template applies to every centre: (group, group load's coefficient, total load's coefficient, bound).
    templates: list[tuple[int, float, float, float]] = []
    if problem.max_size < weights.sum():
        templates.append((0, 0, 1, problem.max_size))
    if problem.min_size > 0:
        templates.append((0, 0, -1, -problem.min_size))
    if problem.fair is not None:
        for group, share in enumerate(shares):
            if share + problem.fair < 1:
                templates.append((group, 1, -share - problem.fair, 0))
            # With two groups, one's lower bound is implied by the other's upper bound.
            if share > problem.fair and group_count > 2:
                templates.append((group, -1, share - problem.fair, 0))
    table = np.repeat(np.array(templates, float).reshape(-1, 4), k, axis=0)
    columns = np.tile(np.arange(k), len(templates))
    if problem.outliers > 0:
        table, columns = np.vstack([table, (0, 0, 1, problem.outliers)]), np.append(columns, k)

    shape = (group_count + 1, column_count)
    rows = np.tile(np.arange(len(table)), 2)
    group_cells = table[:, 0].astype(np.int64) * column_count + columns
    cells = np.concatenate([group_cells, group_count * column_count + columns])
    matrix = sparse.csr_array((table[:, 1:3].T.ravel(), (rows, cells)), (len(table), shape[0] * shape[1]))
    matrix.eliminate_zeros()
    return LoadConstraints(matrix, matrix.T.tocsr(), table[:, 3], columns, shape, group_indices, weights)


def compute_cost_table(problem: ConstrainedProblem, centers: np.ndarray) -> np.ndarray:
    """Return the (columns, n) unit costs: one row for each centre, and a row of zeros if outliers are allowed."""
    costs = problem.compute_costs(centers)
    return np.vstack([costs, np.zeros(costs.shape[1])]) if problem.outliers > 0 else costs
