"""Measurement of drift against a saved clustering record, for the worker and the command line."""

import math

import numpy as np
from msgspec.structs import replace

from sketches import Coreset, DriftReport, measure_drift
from sketches.ids import list_ids
from streamproc.drift_records import Drift, NewCluster, SizeChange
from streamproc.errors import UserError
from streamproc.protocol import Clustering, get_utc_now
from streamproc.results.query import select_coreset
from streamproc.results.records import result_of


def validate_baseline_record(baseline: Clustering) -> None:
    """Raise `UserError` if no points could be compared with `baseline`."""
    if not baseline.clusters:
        raise UserError("the baseline has no clusters; save it after points have been inserted")
    if baseline.constraints is not None:
        raise UserError(
            "the baseline was computed under constraints, which a retraining would not apply; save one without "
            "them, as `streamproc query --unconstrained --json` does"
        )
    points = [
        each
        for cluster in baseline.clusters
        for each in (cluster.center, cluster.representative)
        if each is not None
    ]
    if len(set(map(len, points))) > 1:
        raise UserError("the baseline's points differ in length; use the clustering as it was saved")


def build_drift_record(baseline: Clustering, coreset: Coreset, point_count: int, seed: int) -> Drift:
    """Compare `coreset`, of `point_count` live points, with `baseline`, on the columns and group of the latter.

    Raises:
        ValueError: `baseline` is invalid or describes other points, or the solver timed out.
    """
    validate_baseline_record(baseline)
    time = get_utc_now()
    if len(baseline.clusters[0].center) == coreset.dim and baseline.columns == list(coreset.columns or ()):
        baseline = replace(baseline, positions=[])  # the columns were selected as the points were read
    report = measure_drift(select_coreset(coreset, baseline), result_of(baseline), seed=seed)
    low, high = map(_replace_infinity, report.retrain_gain_interval)
    return Drift(
        time=time,
        baseline_time=baseline.time,
        key=baseline.key,
        objective=baseline.objective,
        k=len(baseline.clusters),
        points=point_count,
        exact=bool(report.current.exact),
        baseline_cost=float(report.baseline_cost),
        retrained_cost=float(report.retrained_cost),
        retrain_gain=_replace_infinity(report.retrain_gain),
        retrain_gain_interval=(low, high),
        size_changes=_list_size_changes(baseline, report),
        new_clusters=[
            NewCluster(
                cluster.center.tolist(),
                cluster.size,
                cluster.nearest_cluster,
                [each for each in list_ids(np.array(cluster.example_ids, object), 0) if each is not None],
            )
            for cluster in report.new_clusters
        ],
        warnings=report.retrained.warnings,
    )


def _list_size_changes(baseline: Clustering, report: DriftReport) -> list[SizeChange]:
    low, high = report.size_change_intervals.T
    rounding_errors = 1e-9 * report.current.sizes
    indices = np.flatnonzero((low > rounding_errors) | (high < -rounding_errors))
    changes = []
    for index in indices[np.argsort(-np.abs(report.size_changes[indices]), kind="stable")]:
        cluster, (low, high) = baseline.clusters[index], report.current.size_intervals[index].tolist()
        size = float(report.current.sizes[index])
        changes.append(SizeChange(cluster.id, float(cluster.size), size, (low, _replace_infinity(high))))
    return changes


def _replace_infinity(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
