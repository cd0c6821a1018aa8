"""Unconstrained clustering of a sample: solve in the embedded Euclidean space, report in the user's units."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sketches import validation
from sketches.clustering import identity
from sketches.clustering.assignment_cache import remember_assignment
from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.identity import ClusterIdMapping, Previous, PreviousClusters
from sketches.clustering.large_refresh import refresh_large_problem
from sketches.clustering.large_search import is_large_problem
from sketches.clustering.nearest import PointSet, find_distinct_rows, find_equal_rows
from sketches.clustering.refinement import Problem, Solution, evaluate_solution, reorder_centers
from sketches.clustering.result import Clustering
from sketches.clustering.warm_start import solve_with_warm_start
from sketches.coresets.compact_points import embed_compactly
from sketches.coresets.intervals import estimate_intervals, estimate_radius_interval
from sketches.coresets.representatives import select_representative_rows
from sketches.coresets.sample import WeightedSample
from sketches.errors import InvalidInputError
from sketches.limits import MAX_K
from sketches.space import Space

type WarmStart = Clustering | Previous | PreviousClusters | ArrayLike | None

MIN_REPORTED_DEPLETION = 0.1  # the share of the sample whose deletion adds a warning
MIN_DISTINCT_SHARE = 0.9  # a large problem with more distinct rows is not copied to merge the repeated ones


def fit_clustering(
    sample: WeightedSample, k: int, objective: str, seed: int, previous: WarmStart, effort: int
) -> Clustering:
    """Find k centres for `sample`. `Coreset.cluster` documents the arguments.

    Raises:
        InvalidInputError: An argument is invalid.
    """
    k = validation.validate_integer(k, "k", 1, MAX_K)
    search_effort, rng, previous_clusters = validate_fit_options(sample, seed, previous, effort)
    power, space = validation.get_objective_power(objective), sample.space
    if not len(sample):
        id_mapping = identity.allocate_new_ids(previous_clusters, 0)
        return build_empty_clustering(sample, np.empty((0, sample.dim)), objective, id_mapping)

    problem, point_indices = build_problem(sample, power, k, search_effort)
    previous_centers, geodesic = space.embed(previous_clusters.centers), space.metric == "haversine"
    if is_large_problem(problem.points.rows.shape, k, search_effort):
        solution, previous_assignment = refresh_large_problem(
            problem, k, rng, previous_centers, search_effort, geodesic
        )
        id_mapping = identity.match_cluster_ids(
            previous_clusters, problem, solution, space, previous_assignment
        )
        order = np.argsort(id_mapping.ids)
        solution = reorder_centers(solution, order)
        remember_assignment(problem.points, solution.centers, solution.assignment)
    else:
        variances = (
            np.zeros(len(problem.points)) if sample.exact else np.bincount(point_indices, sample.variances)
        )
        solution = solve_with_warm_start(
            problem, k, rng, previous_centers, search_effort, variances, geodesic, is_quick=effort == 0
        )
        id_mapping = identity.match_cluster_ids(previous_clusters, problem, solution, space)
        if (order := np.argsort(id_mapping.ids)).tolist() != list(range(len(order))):
            solution = evaluate_solution(problem, solution.centers[order])
    id_mapping = id_mapping._replace(ids=id_mapping.ids[order])

    centers = restore_centers(solution.centers, previous_clusters.centers, space)
    return build_clustering(sample, point_indices, problem, solution, centers, objective, id_mapping, rng)


def validate_fit_options(
    sample: WeightedSample, seed: int, previous: WarmStart, effort: int
) -> tuple[int, np.random.Generator, PreviousClusters]:
    """Return `effort`, raised to 1, a generator seeded with `seed`, and the clusters of `previous`.

    Raises:
        InvalidInputError: An argument is invalid, or `previous` does not match the dimension of `sample`.
    """
    return (
        max(validation.validate_integer(effort, "effort", 0, validation.MAX_EFFORT), 1),
        np.random.default_rng(validation.validate_integer(seed, "seed", 0)),
        validate_warm_start(sample, previous),
    )


def validate_warm_start(sample: WeightedSample, previous: WarmStart) -> PreviousClusters:
    """Return the clusters of `previous`.

    Raises:
        InvalidInputError: `previous` is invalid, or does not match the dimension of `sample`.
    """
    if isinstance(previous, PreviousClusters):
        return previous
    if not isinstance(previous, Clustering):
        return identity.validate_previous(previous, sample.space, sample.dim)
    # A solver produced its fields, but perhaps for other points.
    centers = validation.validate_coordinates(previous.centers, "previous", sample.space, sample.dim)
    return PreviousClusters(centers, previous.ids, previous.next_id, previous.sizes, previous.mean_distances)


def restore_centers(centers: np.ndarray, known_points: np.ndarray, space: Space) -> np.ndarray:
    """Convert embedded `centers` to the user's units.

    A centre that coincides with a row of `known_points`, of shape (p, dim), is returned as that row, because
    embedding and restoring it would change its last bits.
    """
    if not len(known_points) or space == Space():
        return space.restore(centers)
    matches = find_equal_rows(centers, space.embed(known_points))
    return np.where(matches[:, None] >= 0, known_points[matches], space.restore(centers))


def evaluate_centers(sample: WeightedSample, centers: ArrayLike, objective: str = "k-median") -> Clustering:
    """Describe the clusters of (m, dim) `centers` that were not fitted to `sample`, in their given order.

    Raises:
        InvalidInputError: `centers` or `objective` is invalid.
    """
    power, space = validation.get_objective_power(objective), sample.space
    center_rows = validate_centers(sample, centers)
    if len(center_rows) > MAX_K:
        raise InvalidInputError(f"centers has {len(center_rows)} rows; give at most {MAX_K}")
    id_mapping = identity.allocate_new_ids(
        identity.validate_previous(None, space, sample.dim), len(center_rows)
    )
    if not len(sample):
        return build_empty_clustering(sample, center_rows, objective, id_mapping)
    problem, point_indices = build_problem(sample, power, len(center_rows))
    solution = evaluate_solution(problem, space.embed(center_rows))
    return build_clustering(
        sample, point_indices, problem, solution, center_rows, objective, id_mapping, None
    )


def validate_centers(sample: WeightedSample, centers: ArrayLike) -> np.ndarray:
    """Return `centers` as an (m, dim) array in the user's units. A data frame is matched by column name.

    Raises:
        InvalidInputError: `centers` has an invalid shape or value, or is empty while `sample` is not.
    """
    center_rows = validation.validate_coordinates(
        validation.select_columns(centers, sample.columns), "centers", sample.space, sample.dim
    )
    if len(sample) and not len(center_rows):
        raise InvalidInputError("centers is empty, so the cost is undefined; give at least one centre")
    return center_rows


def build_problem(
    sample: WeightedSample, power: int, k: int = 1, effort: int = 1
) -> tuple[Problem, np.ndarray]:
    """Return the distinct embedded points of `sample` with summed weights, and each row's index among them.

    If the problem is large for `k` and `effort`, its points may be float32, and a few may be repeated.
    """
    space = sample.space
    dim = space.embed(sample.get_points(np.arange(0))).shape[1] if space.projection else sample.dim
    if is_large_problem((len(sample), dim), k, effort) and space.metric != "haversine":
        points = PointSet(embed_compactly(sample))
        distinct_count = 1 + np.count_nonzero(np.diff(points.sorted_hashes[0]))
        if distinct_count > max(MIN_DISTINCT_SHARE * len(sample), 2 * k):
            return Problem(points, sample.weights, power, space.spherical), np.arange(len(sample))
    rows, point_indices = find_distinct_rows(space.embed(sample.points))
    weights = np.bincount(point_indices, sample.weights)
    return Problem(PointSet(rows), weights, power, space.spherical), point_indices


def split_sample(
    sample: WeightedSample, point_indices: np.ndarray, part_points: np.ndarray, part_weights: np.ndarray
) -> tuple[WeightedSample, np.ndarray]:
    """Split the rows of `sample` among p parts, as a constrained solution splits points among clusters.

    Args:
        sample: The n rows.
        point_indices: Shape (n,). The index of each row's distinct point.
        part_points: Shape (p,). The distinct point that each part is taken from.
        part_weights: Shape (p,). The positive weight of each part.

    Returns:
        A sample with one row for each part and each row of its point, and the part index of each of its rows.
    """
    row_counts = np.bincount(point_indices)
    part_sizes = row_counts[part_points]
    part_indices = np.repeat(np.arange(len(part_points)), part_sizes)
    # Both cumulative sums are end offsets: of a point's rows in sorted order, and of a part's rows in the result.
    offsets = np.cumsum(row_counts)[part_points] - np.cumsum(part_sizes)
    rows = np.argsort(point_indices, kind="stable")[np.arange(len(part_indices)) + offsets[part_indices]]
    shares = (part_weights / np.bincount(point_indices, sample.weights)[part_points])[part_indices]
    parts = sample.take_rows(rows)
    parts.weights *= shares
    parts.copies *= shares
    return parts, part_indices


def build_clustering(
    sample: WeightedSample,
    point_indices: np.ndarray,
    problem: Problem,
    solution: Solution,
    centers: np.ndarray,
    objective: str,
    id_mapping: ClusterIdMapping,
    rng: np.random.Generator | None,
) -> Clustering:
    """Compute the sizes, cost, intervals and representatives of `solution`.

    Args:
        sample: The n rows that were clustered.
        point_indices: Shape (n,). The index of each row in `problem.points`.
        problem: The embedded points and their weights.
        solution: The embedded centres and the assignment of `problem.points`.
        centers: Shape (m, dim). The same centres in the user's units.
        objective: "k-median", "k-means" or "k-center".
        id_mapping: The ids of the clusters, in the order of `centers`.
        rng: The generator for the overfitting estimate, or None if the centres were not fitted to `sample`.
    """
    labels, cluster_count = solution.assignment.labels, len(centers)
    distances = sample.space.convert_squared_distances(solution.assignment.squared_distances)
    sizes = np.bincount(labels, problem.weights, cluster_count)
    distance_sums = np.bincount(labels, problem.weights * distances, cluster_count)
    intervals = estimate_intervals(sample, point_indices, problem, solution, rng)
    if objective == "k-center":
        cost = float(distances.max())
        cost_interval = estimate_radius_interval(sample, cost)
    else:
        cost = compute_weighted_sum(problem.weights, distances**problem.power)
        cost_interval = intervals.compute_cost_interval(cost)
    representative_rows = select_representative_rows(sample, point_indices, problem, solution)
    return Clustering(
        centers=centers,
        ids=id_mapping.ids,
        sizes=sizes,
        size_intervals=intervals.size_intervals,
        mean_distances=np.divide(distance_sums, sizes, out=np.zeros(cluster_count), where=sizes > 0),
        representatives=sample.get_points(representative_rows),
        representative_ids=sample.get_ids(representative_rows),
        cost=cost,
        cost_interval=cost_interval,
        objective=objective,
        exact=_is_result_exact(sample),
        changes=id_mapping.changes,
        next_id=id_mapping.next_id,
        warnings=_describe_sample_limits(sample, cluster_count) + describe_stream_errors(sample),
        space=sample.space,
        columns=sample.columns,
    )


def build_empty_clustering(
    sample: WeightedSample, centers: np.ndarray, objective: str, id_mapping: ClusterIdMapping
) -> Clustering:
    """Return the result for (m, dim) `centers` and a `sample` that has no rows."""
    cluster_count, missing_weight = len(centers), sample.diagnostics.missing_weight
    return Clustering(
        centers=centers,
        ids=id_mapping.ids,
        sizes=np.zeros(cluster_count),
        size_intervals=np.full((cluster_count, 2), (0.0, missing_weight)),
        mean_distances=np.zeros(cluster_count),
        representatives=np.full(centers.shape, np.nan),
        cost=0.0,
        cost_interval=(0.0, math.inf if missing_weight else 0.0),
        objective=objective,
        exact=_is_result_exact(sample),
        changes=id_mapping.changes,
        next_id=id_mapping.next_id,
        warnings=_describe_sample_limits(sample, 0) + describe_stream_errors(sample),
        space=sample.space,
        columns=sample.columns,
    )


def _is_result_exact(sample: WeightedSample) -> bool:
    """After an unmatched deletion the live set is uncertain: the point that it meant to delete may remain."""
    return sample.exact and not sample.unmatched_deletes


def describe_stream_errors(sample: WeightedSample) -> list[str]:
    """Return a warning for unmatched deletions and one for repeated insertions, if `sample` has any."""
    qualifier = "" if sample.exact else "about "
    warnings = []
    if sample.unmatched_deletes:
        warnings.append(
            f"deletions that match no insertion: {qualifier}{sample.unmatched_deletes:,}; "
            "a deletion must carry the id and the point that were inserted"
        )
    if sample.repeated_items:
        warnings.append(
            f"repeated insertions of one id and point: {qualifier}{sample.repeated_items:,}; every copy counts"
        )
    return warnings


def _describe_sample_limits(sample: WeightedSample, k: int) -> list[str]:
    warnings = []
    if not sample.exact and sample.max_k is not None and k > sample.max_k:
        warnings.append(
            f"k = {k} is too large for a sketch made with max_k = {sample.max_k}: centres and sizes are less "
            f"accurate, and the cost is understated. Build the sketch with max_k = {k} or more"
        )
    if (depleted_share := sample.diagnostics.depleted_share) >= MIN_REPORTED_DEPLETION:
        warnings.append(
            f"deletions of sampled points have removed at least {depleted_share:.0%} of the sample, so "
            "estimates are less accurate. Rebuild the sketch with another seed to draw a new sample"
        )
    return warnings
