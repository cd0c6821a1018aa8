"""Construction of the constrained solvers' input."""

import numpy as np

from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Problem
from sketches.constraints.problem import ConstrainedProblem
from sketches.space import Space


def build_problem(rows, k, objective, weights=None, metric="euclidean", **constraints):
    """Return a cold-start problem on `rows`, which are already embedded."""
    space, power = Space(metric), 2 if objective == "k-means" else 1
    base = Problem(PointSet(rows), np.ones(len(rows)) if weights is None else weights, power, space.spherical)
    return ConstrainedProblem(base, space, objective, k, rows[:0], 1, **{"fixed": rows[:0], **constraints})


def compute_flow_cost(problem, centers, flows):
    return problem.compute_costs(centers)[flows.labels, flows.point_indices] @ flows.weights
