"""Conversion of the fields that constraints add to a clustering record."""

import dataclasses
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from sketches import Clustering as SolverResult
from sketches.clustering.result import Tie as SolverTie
from sketches.ids import list_ids, stack_ids
from streamproc.errors import UserError
from streamproc.protocol import SITE_FIELDS, Applied, Clustering, Outlier, Tie

# These limits keep a record within one Kafka message.
MAX_LISTED_OUTLIERS = 5000
MAX_LISTED_COORDINATES = 16_000


def add_constraint_fields(
    record: Clustering, result: SolverResult, constraints: dict[str, Any]
) -> Clustering:
    """Return `record` with the constraint fields of `result`, which was solved under `constraints`."""
    clusters, warnings = record.clusters, record.warnings
    if result.shares is not None:
        share_errors = np.zeros_like(result.shares) if result.share_errors is None else result.share_errors
        rows = zip(clusters, result.shares.round(6).tolist(), share_errors.round(6).tolist(), strict=True)
        clusters = [replace(cluster, shares=shares, share_errors=errors) for cluster, shares, errors in rows]
    outliers, outlier_weight = _list_outliers(result), 0.0
    if result.outlier_weights is not None:
        outlier_weight = float(result.outlier_weights.sum())
        if len(outliers) < (count := len(result.outlier_weights)):
            warnings = [*warnings, f"only the farthest {len(outliers):,} of {count:,} outliers are listed"]
    estimated = ["radius" if result.objective == "k-center" else "cost", "sizes"]
    estimated += ["shares"] * (result.shares is not None) + ["outliers"] * bool(outliers)
    applied = {name: len(value) if name in SITE_FIELDS else value for name, value in constraints.items()}
    return replace(
        record,
        clusters=clusters,
        constraints=Applied(**applied) if applied else None,
        infeasible=None,
        solver_error=None,
        outliers=outliers,
        outlier_weight=outlier_weight,
        opening_cost=float(result.opening_cost or 0),
        label_offsets=None if result.offsets is None else result.offsets.tolist(),
        label_ties=[Tie(*tie) for tie in result.ties],
        group_names=list(result.group_names or ()),
        estimated=[] if result.exact else estimated,
        warnings=warnings,
    )


def parse_constraint_fields(record: Clustering, dim: int) -> dict[str, Any]:
    """Return the constraint fields of `record` as keyword arguments of `sketches.Clustering`.

    Raises:
        UserError: `label_offsets` or `label_ties` is inconsistent with `clusters`.
    """
    fields: dict[str, Any] = {
        "opening_cost": record.opening_cost,
        "group_names": tuple(record.group_names) or None,
    }
    if record.label_offsets is not None:
        rows = record.label_offsets
        if len(rows) not in (1, len(record.group_names) or 1) or {*map(len, rows)} != {len(record.clusters)}:
            raise UserError("label_offsets do not match the clusters; use the clustering as it was saved")
        fields["offsets"] = np.array(rows, float)
        for tie in record.label_ties:
            if max(tie.clusters) >= len(record.clusters) or len(tie.weights) != len(tie.clusters):
                raise UserError("label_ties do not match the clusters; use the clustering as it was saved")
        fields["ties"] = tuple(SolverTie(*astuple(tie)) for tie in record.label_ties)
    if record.outliers:
        fields["outliers"] = np.array([outlier.point for outlier in record.outliers], float).reshape(-1, dim)
        fields["outlier_weights"] = np.array([outlier.weight for outlier in record.outliers], float)
        fields["outlier_ids"] = stack_ids([outlier.id for outlier in record.outliers])
    if record.clusters and all(cluster.shares for cluster in record.clusters):
        fields["shares"] = np.array([cluster.shares for cluster in record.clusters], float)
        fields["share_errors"] = np.array([cluster.share_errors for cluster in record.clusters], float)
    return fields


def _list_outliers(result: SolverResult) -> list[Outlier]:
    points, weights = result.outliers, result.outlier_weights
    if points is None or weights is None or not len(points) or not len(result.centers):
        return []
    count = min(MAX_LISTED_OUTLIERS, MAX_LISTED_COORDINATES // points.shape[1])
    ids = list_ids(result.outlier_ids, len(points))[:count]
    points, weights = points[:count], weights[:count]
    _, distances = dataclasses.replace(result, offsets=None).assign(points)
    return list(map(Outlier, points.tolist(), weights.tolist(), distances.tolist(), ids, strict=True))
