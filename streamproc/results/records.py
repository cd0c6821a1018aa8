"""Conversion between the solver's result and a clustering record."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
from msgspec.structs import replace

from sketches import Clustering as SolverResult
from sketches import Coreset
from sketches.clustering import identity
from sketches.ids import list_ids, stack_ids
from sketches.space import Projection, create_space
from streamproc.config import Config
from streamproc.protocol import Change, Cluster, Clustering, SolverOptions
from streamproc.results.constraints import add_constraint_fields, parse_constraint_fields
from streamproc.solver_options import get_constraints


def build_empty_record(config: Config, coreset: Coreset, **stream_fields: Any) -> Clustering:
    """Build a record that describes a stream and has no clusters.

    Args:
        config: The stream's configuration.
        coreset: The coreset of its live points.
        stream_fields: The fields that depend on neither, including `sequence` and `points`.
    """
    points = config.points
    return Clustering(
        stream=config.name,
        objective=config.clustering.objective,
        k=0,
        cost=0.0,
        cost_interval=(0.0, 0.0),
        exact=coreset.exact,
        coreset_size=len(coreset),
        clusters=[],
        columns=list(points.columns or ()),
        metric=points.metric,
        scale=list(points.scale) if points.scale else None,
        projection=(points.project, points.seed) if points.project else None,
        fill=list(points.fill) if points.fill else None,
        weight=points.weight,
        group_column=points.group,
        key_column=config.key_by,
        **stream_fields,
    )


def build_record(
    base: Clustering, coreset: Coreset, result: SolverResult, options: SolverOptions
) -> Clustering:
    """Return `base` with the clusters of `result`, which was solved on `coreset` with `options`."""
    convert_size = float if base.weight else round
    k = options.k if isinstance(options.k, int) and not options.opening_cost else max(1, len(result.centers))
    representative_ids = list_ids(result.representative_ids, len(result.ids))
    record = replace(
        base,
        objective=result.objective,
        k=k,
        cost=float(result.cost),
        cost_interval=convert_interval(result.cost_interval),
        exact=bool(result.exact),
        fitted=result.fitted,
        coreset_size=len(coreset),
        clusters=[
            Cluster(
                id=int(result.ids[index]),
                center=result.centers[index].tolist(),
                size=convert_size(float(result.sizes[index])),
                mean_distance=float(result.mean_distances[index]),
                size_interval=(convert_size(low), convert_size(high)),
                representative=result.representatives[index].tolist(),
                representative_id=representative_ids[index],
            )
            for index, (low, high) in enumerate(result.size_intervals.tolist())
        ],
        changes=[
            Change(change.type, int(change.cluster), list(map(int, change.others)))
            for change in result.changes
        ],
        next_id=int(result.next_id),
        warnings=list(result.warnings),
    )
    return add_constraint_fields(record, result, get_constraints(options))


def build_file_record(result: SolverResult, time: datetime) -> Clustering:
    """Return the record of a `result` that the library saved at `time`, and that belongs to no stream."""
    space = result.space
    base = Clustering(
        stream="file",
        sequence=1,
        time=time,
        objective=result.objective,
        k=0,
        points=round(result.sizes.sum()),
        cost=0.0,
        cost_interval=(0.0, 0.0),
        exact=result.exact,
        coreset_size=0,
        clusters=[],
        columns=list(result.columns or ()),
        metric=space.metric,
        scale=None if space.scale is None else list(space.scale),
        projection=space.projection and (space.projection.size, space.projection.seed),
        weight="weight",  # the sizes may be weights, which must not be rounded
    )
    record = build_record(base, Coreset(result.centers[:0]), result, SolverOptions())
    return replace(record, weight=None)


def result_of(record: Clustering) -> SolverResult:
    """Convert a record to the library's `Clustering`, which labels points with `predict` and `assign`.

    A cluster without a representative gets a row of NaN in `representatives`.

    Raises:
        ValueError: The record's fields are inconsistent with each other.
    """
    clusters = record.clusters
    dim = len(clusters[0].center) if clusters else len(record.columns or record.scale or ()) or 2
    projection = None if record.projection is None else Projection(dim, *record.projection)
    return SolverResult(
        centers=_stack_rows([cluster.center for cluster in clusters], dim),
        ids=np.array([cluster.id for cluster in clusters], np.int64),
        sizes=np.array([cluster.size for cluster in clusters], float),
        mean_distances=np.array([cluster.mean_distance for cluster in clusters], float),
        cost=record.cost,
        cost_interval=record.cost_interval,
        objective=record.objective,
        exact=record.exact,
        fitted=record.fitted,
        space=create_space(dim, record.metric, record.scale, projection),
        size_intervals=_stack_rows([cluster.size_interval or [cluster.size] * 2 for cluster in clusters], 2),
        representatives=_stack_rows([cluster.representative or [np.nan] * dim for cluster in clusters], dim),
        representative_ids=stack_ids([cluster.representative_id for cluster in clusters]),
        changes=[
            identity.Change(change.type, change.cluster, tuple(change.others)) for change in record.changes
        ],
        next_id=_compute_next_id(record),
        warnings=list(record.warnings),
        columns=tuple(record.columns) or None,
        **parse_constraint_fields(record, dim),
    )


def extract_previous(result: SolverResult, weighted: bool) -> identity.Previous:
    """Return the warm start for the solve that follows `result`.

    Unless the stream is `weighted`, sizes are rounded as in the record. The warm start then equals the one
    that `restore_previous` gives, so a change of leader does not affect later clusterings.
    """
    sizes = result.sizes if weighted else result.sizes.round()
    return identity.Previous(result.centers, result.ids, sizes, result.next_id, result.mean_distances)


def restore_previous(record: Clustering, dim: int, metric: str) -> identity.Previous:
    """Rebuild the warm start from a published record.

    If the record has another `dim` or `metric`, its clusters are dropped, but their ids are not reused.
    """
    is_compatible = record.metric == metric and all(len(cluster.center) == dim for cluster in record.clusters)
    clusters = record.clusters if is_compatible else []
    return identity.Previous(
        centers=_stack_rows([cluster.center for cluster in clusters], dim),
        ids=np.array([cluster.id for cluster in clusters], np.int64),
        sizes=np.array([cluster.size for cluster in clusters], float),
        next_id=_compute_next_id(record),
        mean_distances=np.array([cluster.mean_distance for cluster in clusters], float),
    )


def convert_interval(interval: tuple[float, float]) -> tuple[float, float]:
    """Convert NumPy scalars, which msgspec does not encode, to floats."""
    return float(interval[0]), float(interval[1])


def _stack_rows(rows: Sequence[Sequence[float]], column_count: int) -> np.ndarray:
    return np.array(rows, float).reshape(-1, column_count)


def _compute_next_id(record: Clustering) -> int:
    return max([record.next_id, *(cluster.id + 1 for cluster in record.clusters)])
