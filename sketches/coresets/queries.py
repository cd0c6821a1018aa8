"""Queries on a sample other than one clustering: the choice of k, cost curves, isolated points and subsets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from sketches import validation
from sketches.clustering.nearest import PointSet, find_distinct_rows, find_source_rows
from sketches.clustering.neighbors import assign_approximately
from sketches.clustering.result import Clustering
from sketches.clustering.search import choose_centers
from sketches.coresets.fitting import WarmStart, build_problem, validate_fit_options
from sketches.coresets.intervals import estimate_tail_costs
from sketches.coresets.sample import WeightedSample
from sketches.errors import InvalidInputError
from sketches.limits import MAX_K

MAX_KD_TREE_DIM = 10  # above this, a k-d tree query visits most points
MIN_EXACT_BATCH = 256  # the candidates for isolated points that are first compared with all points
MAX_LISTED_NAMES = 20  # in an error message


@dataclass(frozen=True, eq=False)
class Isolated:
    """The most isolated points of a coreset, in descending order of distance. It unpacks to `points, distances`."""

    points: np.ndarray  # shape (n, dim)
    distances: np.ndarray  # shape (n,): to the nearest other distinct point of the coreset
    ids: np.ndarray | None  # shape (n,); see `sketches.ids`

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.points, self.distances))


def choose_k(sample: WeightedSample, objective: str, seed: int, previous: WarmStart) -> int:
    """Return the cluster count with the best silhouette. The count of `previous` is preferred in a near tie.

    Raises:
        InvalidInputError: `objective`, `seed` or `previous` is invalid.
    """
    if not len(sample):
        return 1
    _, rng, previous_clusters = validate_fit_options(sample, seed, previous, effort=1)
    problem, _ = build_problem(sample, validation.get_objective_power(objective))
    return len(choose_centers(problem, rng, None if previous is None else len(previous_clusters.centers)))


def compute_cost_curve(
    ks: Iterable[int], solve: Callable[[int, np.ndarray | None], Clustering]
) -> list[Clustering]:
    """Return `solve(k, initial_centers)` for each of `ks`, in their order.

    Each solve starts from the centres of the next smaller k, so the cost never rises with k.

    Raises:
        InvalidInputError: A k is not an integer from 1 to MAX_K.
    """
    requested_ks = [validation.validate_integer(k, "each k", 1, MAX_K) for k in ks]
    results: dict[int, Clustering] = {}
    centers = None
    for k in sorted(set(requested_ks)):
        results[k] = solve(k, centers)
        centers = results[k].centers
    return [results[k] for k in requested_ks]


def find_isolated_points(sample: WeightedSample, count: int) -> Isolated:
    """Return the `count` distinct points of `sample` that are farthest from their nearest neighbour.

    Raises:
        InvalidInputError: `count` is not a positive integer.
    """
    count = validation.validate_integer(count, "the number of isolated points", 1)
    points, point_indices = find_distinct_rows(sample.space.embed(sample.points))
    if len(points) < 2:
        return Isolated(sample.points[:0], np.empty(0), sample.get_ids(np.arange(0)))
    if points.shape[1] <= MAX_KD_TREE_DIM:
        from scipy.spatial import KDTree  # slow to import

        squared_distances = KDTree(points).query(points, 2)[0][:, 1] ** 2
    else:
        squared_distances = _bound_neighbor_distances(PointSet(points), count)
    farthest = np.argsort(-squared_distances, kind="stable")[:count]
    rows = find_source_rows(point_indices)[farthest]
    distances = sample.space.convert_squared_distances(squared_distances[farthest])
    return Isolated(sample.get_points(rows), distances, sample.get_ids(rows))


def _bound_neighbor_distances(points: PointSet, count: int) -> np.ndarray:
    """Return upper bounds on each point's squared distance to the nearest other. The `count` largest are exact."""
    bounds = assign_approximately(points, points.rows).second_squared_distances
    order, start, stop = np.argsort(-bounds, kind="stable"), 0, max(count, MIN_EXACT_BATCH)
    while True:
        batch = order[start:stop]
        bounds[batch] = points.assign_subset(points.rows, batch).second_squared_distances
        if stop >= len(order) or np.count_nonzero(bounds[order[:stop]] > bounds[order[stop]]) >= count:
            return bounds
        start, stop = stop, 2 * stop


def resolve_column_indices(sample: WeightedSample, columns: Sequence[int | str]) -> list[int]:
    """Return the index of each of `columns`, which are names or indices.

    Raises:
        InvalidInputError: A column is unknown or repeated, or the cost on these columns cannot be computed.
    """
    names = sample.columns or ()
    if sample.space.projection is not None:
        raise InvalidInputError(
            "columns cannot be selected after a projection, which mixes all columns: sketch without `project`"
        )
    indices = []
    for column in [columns] if isinstance(columns, str | Integral) else columns:
        if column in names:
            indices.append(names.index(column))
        elif isinstance(column, Integral) and 0 <= int(column) < sample.dim:
            indices.append(int(column))
        else:
            choices = f"one of {', '.join(map(repr, names[:MAX_LISTED_NAMES]))}, or " if names else ""
            raise InvalidInputError(
                f"there is no column {column!r}: give {choices}an index from 0 to {sample.dim - 1}"
            )
    if not indices or len(set(indices)) < len(indices):
        raise InvalidInputError(f"columns must name at least one column, and none twice; got {columns!r}")
    if sample.space.metric == "haversine" and indices != [0, 1]:
        raise InvalidInputError("haversine distances need both longitude and latitude: omit `columns`")
    if sample.constant and indices != list(range(sample.dim)):
        raise InvalidInputError(
            "a summary stores the spread around its means summed over all columns, so the cost of "
            f"columns={columns!r} is unknown: summarise only those columns, or use a Sketch"
        )
    return indices


def select_sample_columns[S: WeightedSample](sample: S, columns: Sequence[int | str]) -> S:
    """Return `sample` restricted to `columns`, which are names or indices.

    Raises:
        InvalidInputError: `resolve_column_indices` rejects `columns`, or a row becomes invalid for the metric.
    """
    indices = resolve_column_indices(sample, columns)
    if indices == list(range(sample.dim)):
        return sample
    subset, scale = sample.take_rows(np.arange(len(sample))), sample.space.scale
    subset.space = replace(sample.space, scale=scale and tuple(scale[index] for index in indices))
    subset.points = validation.validate_coordinates(sample.points[:, indices], "points", subset.space, None)
    subset.columns = sample.columns and tuple(sample.columns[index] for index in indices)
    if len(indices) < sample.dim:
        # The grid isolates points by all their columns, so a rare value of one column can be unsampled.
        subset.diagnostics = replace(sample.diagnostics, coverage_radius=np.inf)
    return subset


def select_sample_group[S: WeightedSample](sample: S, group: int | str) -> S:
    """Return the rows of `sample` whose label is `group`.

    Raises:
        InvalidInputError: `sample` has no groups, or no row of `group`.
    """
    if sample.groups is None:
        raise InvalidInputError(
            "these points have no groups: sketch them with grouped=True, or `group` under [points]"
        )
    is_member = sample.groups == validation.normalize_group_name(group)
    if not is_member.any():
        names = ", ".join(map(repr, np.unique(sample.groups)[:MAX_LISTED_NAMES].tolist())) or "none"
        raise InvalidInputError(
            f"no point of the group {group!r} is in the sample; the sampled groups include: {names}"
        )
    subset = sample.take_rows(is_member)
    if not is_member.all():
        # The row that is near an unsampled point may belong to another group.
        subset.diagnostics = replace(
            sample.diagnostics,
            coverage_radius=np.inf,
            is_subset=True,
            tail_costs=estimate_tail_costs(sample, is_member),
        )
    return subset
