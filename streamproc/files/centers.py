"""Centres that the user supplies, as a saved clustering or as any file of points."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import asdict

from sketches.geography import is_latitude_first
from sketches.limits import MAX_DENSE_K, MAX_K
from streamproc.column_names import ColumnIndex
from streamproc.errors import UserError
from streamproc.files.paths import open_path
from streamproc.files.source import ReadOptions
from streamproc.protocol import (
    MAX_CANDIDATES,
    QueryOptions,
    make_query_options,
)
from streamproc.saved_clusterings import is_saved_clustering, load_clusterings

_MAX_POINT_COUNTS = {"centers": MAX_K, "fixed": MAX_DENSE_K, "candidates": MAX_CANDIDATES}


def add_point_files(
    query: QueryOptions,
    point_files: Mapping[str, str],
    columns: Sequence[str] | None,
    dim: int,
    metric: str,
    latitude_first: bool = False,
) -> QueryOptions:
    """Return `query` with points read from files.

    Args:
        query: The other options.
        point_files: The path for any of the fields `centers`, `fixed` and `candidates`.
        columns: The names of the coordinates. A file that has names is matched to them.
        dim: The number of coordinates.
        metric: The metric, which decides whether the order of longitude and latitude matters.
        latitude_first: Whether unnamed haversine coordinates start with the latitude.

    Raises:
        UserError: If a file is invalid, empty, too long or of another dimension.
    """
    is_reversed = metric == "haversine" and is_latitude_first(columns or ())
    if is_reversed and columns:
        columns, latitude_first = columns[::-1], True
    fields = asdict(query)
    for name, path in point_files.items():
        if is_saved_clustering(path):
            points = _read_saved_centers(path, columns)
        else:
            points = _read_points(path, columns, metric, latitude_first, _MAX_POINT_COUNTS[name])
        if not points:
            raise UserError(f"{path} holds no centres; give one a row")
        if len(points[0]) != dim:
            raise UserError(
                f"the centres in {path} have {len(points[0])} coordinates, but the points have {dim}; "
                "give the same columns"
            )
        fields[name] = [point[::-1] for point in points] if is_reversed else points
    return make_query_options(**fields)


def _read_saved_centers(path: str, columns: Sequence[str] | None) -> list[list[float]]:
    saved, *others = load_clusterings(path).values()
    if others:
        raise UserError(
            f"{path} holds the clusterings of {len(others) + 1:,} keys; keep only the line of one key"
        )
    if not (columns and saved.columns):
        return [cluster.center for cluster in saved.clusters]
    indices = list(map(ColumnIndex(saved.columns, path).require_column, columns))
    return [[cluster.center[index] for index in indices] for cluster in saved.clusters]


def _read_points(
    path: str, columns: Sequence[str] | None, metric: str, latitude_first: bool, max_count: int
) -> list[list[float]]:
    points: list[list[float]] = []
    with open_path(path, ReadOptions(configured_columns=columns)) as source:
        order = source.schema.find_coordinate_order(columns, metric, latitude_first)
        for batch in source.batches:
            X = batch.events.points[:, order or slice(None)]
            if len(incomplete_rows := np.flatnonzero(~np.isfinite(X).all(axis=1))):
                raise batch.create_error(incomplete_rows[0], "a centre needs a number in every column")
            if len(points) + len(X) > max_count:
                raise UserError(f"{path} holds over {max_count:,} centres, which is the limit; give fewer")
            points += X.tolist()
    return points
