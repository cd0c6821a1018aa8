"""Constrained clustering of a sample: build the problem, select its solver, and convert the solution to a result."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Protocol

import numpy as np

from sketches.clustering import identity
from sketches.clustering.distances import Assignment, compute_assigned_squared_distances
from sketches.clustering.identity import PreviousClusters
from sketches.clustering.nearest import PointSet, find_distinct_rows, find_source_rows
from sketches.clustering.refinement import Problem, build_solution, evaluate_solution
from sketches.clustering.result import Clustering, mask_beyond_radius
from sketches.constraints.labeling_rule import find_ties
from sketches.constraints.options import Constraints
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution
from sketches.coresets import fitting
from sketches.coresets.intervals import estimate_intervals
from sketches.coresets.sample import WeightedSample
from sketches.errors import InvalidInputError
from sketches.limits import MAX_DENSE_K
from sketches.validation import get_objective_power, select_columns, validate_coordinates, validate_integer

MAX_SHARE_ERROR = 0.06  # a share with a larger error (two standard errors) is unreliable
SMALL_CLUSTER_FRACTION = 0.25  # of the mean size
MAX_RELIABILITY_COST = 0.02  # the relative cost increase that is accepted to avoid small, unreliable clusters


class ConstrainedSolver(Protocol):
    """A function that solves one family of constrained problems."""

    def __call__(self, problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution: ...


class SolverKind(Enum):
    FACILITY_LOCATION = auto()
    OUTLIERS = auto()
    BALANCED = auto()
    KCENTER = auto()
    KCENTER_MIN_SIZE = auto()


def _load_facility_location() -> ConstrainedSolver:
    from sketches.constraints.facility_location import solve_facility_location

    return solve_facility_location


def _load_outliers() -> ConstrainedSolver:
    from sketches.constraints.outliers import solve_with_outliers

    return solve_with_outliers


def _load_balanced() -> ConstrainedSolver:
    from sketches.constraints.balanced import solve_balanced

    return solve_balanced


def _load_kcenter() -> ConstrainedSolver:
    from sketches.constraints.kcenter import solve_kcenter

    return solve_kcenter


def _load_kcenter_min_size() -> ConstrainedSolver:
    from sketches.constraints.kcenter_min_size import solve_kcenter_with_min_size

    return solve_kcenter_with_min_size


# Solvers are imported on first use, because some need SciPy's optimizers, which are slow to import.
SOLVER_LOADERS: dict[SolverKind, Callable[[], ConstrainedSolver]] = {
    SolverKind.FACILITY_LOCATION: _load_facility_location,
    SolverKind.OUTLIERS: _load_outliers,
    SolverKind.BALANCED: _load_balanced,
    SolverKind.KCENTER: _load_kcenter,
    SolverKind.KCENTER_MIN_SIZE: _load_kcenter_min_size,
}


def select_solver(problem: ConstrainedProblem) -> ConstrainedSolver:
    """Return the simplest solver that supports all the constraints of `problem`."""
    if problem.objective == "k-center":
        kind = SolverKind.KCENTER_MIN_SIZE if problem.min_size else SolverKind.KCENTER
    elif problem.has_size_bounds or problem.fair is not None:
        kind = SolverKind.BALANCED
    else:
        kind = SolverKind.OUTLIERS if problem.outliers else SolverKind.FACILITY_LOCATION
    return SOLVER_LOADERS[kind]()


def fit_constrained_clustering(
    sample: WeightedSample,
    k: int | None,
    objective: str,
    constraints: Constraints,
    seed: int,
    previous: fitting.WarmStart,
    effort: int,
) -> Clustering:
    """Cluster `sample` under validated `constraints`. `Coreset.cluster` documents the parameters.

    Raises `InvalidInputError` for an invalid argument, `InfeasibleConstraintsError` if the points cannot meet
    the constraints, `ProblemTooLargeError` above a solver's limits, and `SolverTimeoutError` after the deadline.
    """
    k = None if k is None else validate_integer(k, "k, under constraints or for k-center,", 1, MAX_DENSE_K)
    effort, rng, previous_clusters = fitting.validate_fit_options(sample, seed, previous, effort)
    space, power, fair = sample.space, get_objective_power(objective), constraints.fairness_tolerance
    fixed, candidates = _validate_sites(sample, k, constraints)
    if fair is not None and sample.groups is None:
        raise InvalidInputError(
            "fair needs groups: sketch the points with grouped=True, or set `group` under [points]"
        )
    constraints.validate_total_weight(k, float(sample.weights.sum()))
    if not len(sample):
        return _build_empty_result(sample, fixed, objective, previous_clusters)

    rows, point_indices = find_distinct_rows(space.embed(sample.points))
    group_names = groups = None
    if fair is not None and sample.groups is not None:  # each (point, group) pair becomes a separate point
        group_names, group_indices = np.unique(sample.groups, return_inverse=True)
        pairs, point_indices = np.unique(
            point_indices * len(group_names) + group_indices, return_inverse=True
        )
        rows, groups = rows[pairs // len(group_names)], pairs % len(group_names)
    problem = ConstrainedProblem(
        base=Problem(PointSet(rows), np.bincount(point_indices, sample.weights), power, space.spherical),
        space=space,
        objective=objective,
        k=k,
        initial_centers=space.embed(previous_clusters.centers),
        effort=effort,
        fixed=space.embed(fixed),
        candidates=None if candidates is None else space.embed(candidates),
        opening_cost=None if constraints.opening_cost is None else float(constraints.opening_cost),
        outliers=float(constraints.outliers or 0),
        min_size=float(constraints.min_size or 0),
        max_size=float(constraints.max_size or np.inf),
        fair=fair,
        groups=groups,
        is_repeated=(np.bincount(point_indices) > 1) | (np.bincount(point_indices, sample.copies) > 1),
    )
    solver = select_solver(problem)
    known_points = np.concatenate(
        [fixed, *([] if candidates is None else [candidates]), previous_clusters.centers]
    )

    def solve_with_min_size(min_size: float) -> Clustering:
        solution = solver(replace(problem, min_size=min_size), rng)
        return _build_result(sample, point_indices, problem, solution, previous_clusters, known_points, rng)

    result = solve_with_min_size(problem.min_size)
    if (reliable_size := _compute_reliable_min_size(result)) > problem.min_size:
        alternative = solve_with_min_size(reliable_size)
        result = alternative if alternative.cost <= result.cost * (1 + MAX_RELIABILITY_COST) else result
    return replace(
        result,
        group_names=None if group_names is None else tuple(group_names.tolist()),
        warnings=result.warnings + ([] if sample.exact else _describe_estimates(result, problem)),
    )


def _compute_reliable_min_size(result: Clustering) -> float:
    """Return a minimum size if some small cluster's shares are unreliable while most clusters' are not, or 0."""
    if result.share_errors is None:
        return 0.0
    errors, min_size = result.share_errors.max(axis=1), SMALL_CLUSTER_FRACTION * float(result.sizes.mean())
    return (
        min_size
        if np.median(errors) <= MAX_SHARE_ERROR < errors[result.sizes < min_size].max(initial=0)
        else 0.0
    )


def _validate_sites(
    sample: WeightedSample, k: int | None, constraints: Constraints
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the fixed centres, and the distinct candidates that are not fixed, in the user's units."""
    space, dim = sample.space, sample.points.shape[1]
    fixed, candidates = (
        validate_coordinates([] if rows is None else select_columns(rows, sample.columns), name, space, dim)
        for name, rows in (("fixed", constraints.fixed), ("candidates", constraints.candidates))
    )
    validate_integer(len(fixed), "the number of fixed centres", 0, MAX_DENSE_K)
    if constraints.candidates is None:
        return fixed, None
    if not len(fixed) + len(candidates):
        raise InvalidInputError("candidates is empty: pass at least one site")
    _, inverse_indices = find_distinct_rows(space.embed(np.concatenate([fixed, candidates])))
    first_rows = np.unique(inverse_indices, return_index=True)[1]
    candidates = candidates[np.sort(first_rows[first_rows >= len(fixed)]) - len(fixed)]
    if k is not None:
        constraints.validate_site_counts(k, len(fixed), len(candidates))
    return fixed, candidates


def _build_empty_result(
    sample: WeightedSample, fixed: np.ndarray, objective: str, previous: PreviousClusters
) -> Clustering:
    if not len(fixed):
        return fitting.build_empty_clustering(
            sample, fixed, objective, identity.allocate_new_ids(previous, 0)
        )
    # The fixed centres keep their ids. Matching ids requires points, so the centres themselves are used.
    centers = sample.space.embed(fixed)
    problem = Problem(PointSet(centers), np.ones(len(centers)), 1)
    id_mapping = identity.match_cluster_ids(
        previous, problem, evaluate_solution(problem, centers), sample.space
    )
    order = np.argsort(id_mapping.ids)
    return fitting.build_empty_clustering(
        sample, fixed[order], objective, id_mapping._replace(ids=id_mapping.ids[order])
    )


def _build_result(
    sample: WeightedSample,
    point_indices: np.ndarray,
    problem: ConstrainedProblem,
    solution: ConstrainedSolution,
    previous: PreviousClusters,
    known_points: np.ndarray,
    rng: np.random.Generator,
) -> Clustering:
    """Treat each flow as a separate point, so that sizes and intervals are computed as for any clustering."""
    flows = solution.flows.select_entries(solution.flows.weights > 0)
    flow_problem = problem.base._replace(
        points=PointSet(problem.points.rows[flows.point_indices]), weights=flows.weights
    )
    flow_sample, flow_indices = fitting.split_sample(
        sample, point_indices, flows.point_indices, flows.weights
    )

    nearest = evaluate_solution(flow_problem, solution.centers)
    id_mapping = identity.match_cluster_ids(previous, flow_problem, nearest, problem.space)
    order = np.argsort(id_mapping.ids)
    centers, labels = solution.centers[order], np.argsort(order)[flows.labels]
    solution = ConstrainedSolution(
        centers,
        flows._replace(labels=labels),
        None if solution.offsets is None else solution.offsets[:, order],
        solution.radius,
    )
    squared = compute_assigned_squared_distances(problem.points.rows, flows.point_indices, centers, labels)
    result = fitting.build_clustering(
        flow_sample,
        flow_indices,
        flow_problem,
        build_solution(flow_problem, centers, Assignment(labels, squared, labels, squared)),
        fitting.restore_centers(centers, known_points, problem.space),
        problem.objective,
        id_mapping._replace(ids=id_mapping.ids[order]),
        None,
    )

    low, high = result.cost_interval
    if problem.objective != "k-center":  # unconstrained centres overfit at least as much as constrained ones
        intervals = estimate_intervals(flow_sample, flow_indices, flow_problem, nearest, rng)
        high = max(high, intervals.compute_cost_interval(result.cost)[1])
    opening_cost = (problem.opening_cost or 0.0) * (len(centers) - len(problem.fixed))
    result = replace(
        result,
        cost=result.cost + opening_cost,
        cost_interval=(low + opening_cost, high + opening_cost),
        opening_cost=opening_cost,
    )
    result = _add_labeling_rule(result, problem, solution)
    if problem.outliers:
        outliers, outlier_weights = _find_outliers(problem, solution)
        source_rows = find_source_rows(point_indices)[outliers]
        result = replace(
            result,
            outliers=sample.get_points(source_rows),
            outlier_weights=outlier_weights,
            outlier_ids=sample.get_ids(source_rows),
        )
    if problem.groups is not None:
        groups, group_count = problem.groups[flows.point_indices[flow_indices]], int(problem.groups.max()) + 1
        result = _add_shares(result, flow_sample, labels[flow_indices], groups, group_count)
    return result


def _find_outliers(
    problem: ConstrainedProblem, solution: ConstrainedSolution
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the points with unassigned weight, farthest first, and that weight."""
    flows, weights = solution.flows, problem.weights
    unassigned = weights - np.bincount(flows.point_indices, flows.weights, len(weights))
    outliers = np.flatnonzero(unassigned > 1e-6 * weights)
    squared = PointSet(problem.points.rows[outliers]).assign(solution.centers).squared_distances
    outliers = outliers[np.argsort(-squared, kind="stable")]
    return outliers, unassigned[outliers]


def _add_labeling_rule(
    result: Clustering, problem: ConstrainedProblem, solution: ConstrainedSolution
) -> Clustering:
    centers, flows, offsets, radius = solution
    if offsets is None:
        return result
    costs = problem.compute_costs(centers)
    if radius < np.inf:  # `Clustering.assign` reads the radius from `cost`
        costs = mask_beyond_radius(costs.T, radius).T
        result = replace(result, cost=radius, cost_interval=(radius, max(radius, result.cost_interval[1])))
    return replace(result, offsets=offsets, ties=find_ties(problem, costs, offsets, flows))


def _add_shares(
    result: Clustering, sample: WeightedSample, labels: np.ndarray, groups: np.ndarray, group_count: int
) -> Clustering:
    """Add the groups' shares and their errors. `labels` and `groups` have one entry for each row of `sample`."""

    def sum_by_cell(values: np.ndarray) -> np.ndarray:
        cell_count = len(result.ids) * group_count
        return np.bincount(labels * group_count + groups, values, cell_count).reshape(-1, group_count)

    sizes = np.where(result.sizes > 0, result.sizes, 1)[:, None]
    shares, group_variances = sum_by_cell(sample.weights) / sizes, sum_by_cell(sample.variances)
    other_variances = group_variances.sum(axis=1, keepdims=True) - group_variances
    variances = group_variances * (1 - shares) ** 2 + other_variances * shares**2
    return replace(result, shares=shares, share_errors=2 * np.sqrt(variances) / sizes)


def _describe_estimates(result: Clustering, problem: ConstrainedProblem) -> list[str]:
    """Return a warning with the sampling errors of the constrained quantities, if there are any."""
    errors = []
    if problem.has_size_bounds:
        errors.append(f"true sizes may be off by {np.abs(result.size_intervals.T - result.sizes).max():,.4g}")
    if result.share_errors is not None:
        errors.append(f"true shares may be off by {100 * result.share_errors.max():.1f} percentage points")
    if problem.objective == "k-center":
        max_radius = result.cost_interval[1]
        errors.append(
            f"the true radius may reach {max_radius:.4g}"
            if max_radius < np.inf
            else "the true radius may be larger"
        )
    return [f"these figures are estimates from a sample: {', and '.join(errors)}"] if errors else []
