"""The refresh of a clustering from a few buffered rows, without decoding the sketch.

While the rows since a solve are a small share of every cluster and of the cost, they cannot have made other
centres significantly better, so a warm start would keep the centres. The cost and the sizes then change by exactly
what those rows contribute, and so do their true values, so the shifted intervals keep their coverage.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sketches.clustering.distances import compute_weighted_sum
from sketches.clustering.nearest import PointSet
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.dynamic.encoding import decode_coordinates, decode_weights
from sketches.dynamic.items import create_empty_items, get_counts, group_by_stratum
from sketches.dynamic.recovery import compute_priorities
from sketches.dynamic.settings import Settings
from sketches.validation import OBJECTIVE_POWERS

MAX_BUFFERED_ROWS = 1024  # every refresh reads all rows since the solve
# The limits on the inserted plus the deleted rows: of each cluster's size, of the cost, and of the mean cost of a
# cluster. They are a fraction of the tolerances of a warm start.
MAX_SIZE_SHARE, MAX_COST_SHARE, MAX_CLUSTER_COST_SHARE = 0.01, 0.004, 0.1
_SUPPORTED_OPTIONS = {"seed", "effort", "reuse_ids"}

type EncodedRows = tuple[np.ndarray, np.ndarray, np.ndarray]  # payloads, tags and signs


class BaseSolve(NamedTuple):
    """A clustering that was solved on a sketch's coreset, and the arguments that it was solved for."""

    clustering: Clustering
    revision: int  # of the sketch
    arguments: tuple[Any, ...]
    priorities: np.ndarray | None  # if the coreset was exact, the ascending priorities of all live items

    def matches_request(
        self, previous: Clustering, arguments: tuple[Any, ...] | None, columns: tuple[str, ...] | None
    ) -> bool:
        """Return whether a call has these arguments and columns, and its `previous` still has these centres."""
        is_same_query = arguments == self.arguments and columns == self.clustering.columns
        return is_same_query and np.array_equal(previous.centers, self.clustering.centers)


def normalize_arguments(k: Any, objective: Any, options: dict[str, Any]) -> tuple[Any, ...] | None:
    """Return the arguments of `Sketch.cluster` other than `previous`, or None if they always need a solve."""
    values = {name: value for name, value in options.items() if name != "previous"}
    is_supported = (
        isinstance(objective, str)
        and objective in OBJECTIVE_POWERS
        and values.keys() <= _SUPPORTED_OPTIONS
        and all(isinstance(value, int | np.integer) for value in (k, *values.values()))
    )
    return (k, objective, values) if is_supported else None


def create_base_solve(
    result: Clustering, coreset: Coreset, revision: int, arguments: tuple[Any, ...] | None, settings: Settings
) -> BaseSolve | None:
    """Return the record of a solve on `coreset`, or None if `result` cannot be refreshed from buffered rows."""
    if arguments is None or settings.method != "strata" or settings.project:
        return None
    if len(result.centers) != arguments[0] or not result.sizes.all():
        return None
    if coreset.unmatched_deletes or coreset.repeated_items:  # later rows may correct them
        return None
    return BaseSolve(_copy_result(result), revision, arguments, coreset.priorities if result.exact else None)


def _copy_result(result: Clustering, **changes: Any) -> Clustering:
    """Return a result that shares no array with `result`, which its owner may modify."""
    copies: dict[str, Any] = {
        name: value.copy() for name, value in vars(result).items() if isinstance(value, np.ndarray | list)
    }
    return replace(result, **copies | changes)


def _are_updates_regular(priorities: np.ndarray, rows: EncodedRows, settings: Settings) -> bool:
    """Return whether `rows` are distinct, and exactly the deleted ones are among the live `priorities`."""
    items = np.concatenate([create_empty_items(settings), *group_by_stratum(*rows, settings).values()])
    row_priorities = compute_priorities(items)
    is_live = priorities.take(priorities.searchsorted(row_priorities), mode="clip") == row_priorities
    return len(set(row_priorities.tolist())) == len(items) and (is_live == (get_counts(items) < 0)).all()


def refresh_clustering(solve: BaseSolve, rows: EncodedRows, settings: Settings) -> Clustering | None:
    """Return the result of `solve` after the `rows` that were applied since, or None if they require a solve."""
    base, (words, _, counts) = solve.clustering, rows
    space, k = base.space, len(base.centers)
    points = np.array(decode_coordinates(words, settings), np.float64, order="C")
    centers = space.embed(base.centers)
    nearest = PointSet(space.embed(points)).assign(centers)
    labels, distances = nearest.labels, space.convert_squared_distances(nearest.squared_distances)
    weights, costs = counts * decode_weights(words, settings), distances ** OBJECTIVE_POWERS[base.objective]
    max_cost = base.cost * min(MAX_COST_SHARE, MAX_CLUSTER_COST_SHARE / k)
    # The last condition is that a row is a representative, which must be a live point.
    if (
        compute_weighted_sum(np.abs(weights), costs) > max_cost
        or (np.bincount(labels, np.abs(weights), k) > MAX_SIZE_SHARE * base.sizes).any()
        or not PointSet(points).assign(base.representatives).squared_distances.all()
    ):
        return None
    # An exact result reports every irregular update, and its representatives are the points nearest to the centres.
    if solve.priorities is not None and (
        (
            nearest.squared_distances
            <= ((space.embed(base.representatives) - centers) ** 2).sum(axis=1)[labels]
        ).any()
        or not _are_updates_regular(solve.priorities, rows, settings)
    ):
        return None
    size_changes, cost_change = np.bincount(labels, weights, k), compute_weighted_sum(weights, costs)
    distance_sums = base.mean_distances * base.sizes + np.bincount(labels, weights * distances, k)
    min_cost, max_cost = base.cost_interval
    return _copy_result(
        base,
        sizes=base.sizes + size_changes,
        size_intervals=np.maximum(base.size_intervals + size_changes[:, None], 0),
        mean_distances=np.maximum(distance_sums, 0) / (base.sizes + size_changes),
        cost=base.cost + cost_change,
        cost_interval=(max(min_cost + cost_change, 0.0), max_cost + cost_change),
        changes=[],
    )
