"""`measure_drift` and its report."""

from dataclasses import dataclass, replace

import numpy as np

from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.drift.gain import estimate_gain
from sketches.drift.new_clusters import NewCluster, find_new_clusters
from sketches.errors import InvalidInputError
from sketches.space import Space


@dataclass(frozen=True, eq=False, repr=False)
class DriftReport:
    """How the live points differ from those of a baseline with m clusters. Intervals are for 95% confidence."""

    retrain_gain: float  # baseline_cost / retrained_cost - 1
    retrain_gain_interval: tuple[float, float]
    baseline_cost: float  # of the baseline's centres on all live points
    retrained_cost: float  # of the centres of `retrained` on all live points
    size_changes: np.ndarray  # (m,) the weight that each cluster has gained, in the order of the baseline
    size_change_intervals: np.ndarray  # (m, 2)
    new_clusters: list[NewCluster]  # the largest first
    current: Clustering  # the baseline's centres and ids, with the live points' sizes
    retrained: Clustering  # m centres from a cold start

    def __repr__(self) -> str:
        low, high = self.retrain_gain_interval
        return (
            f"<DriftReport: retrain_gain={self.retrain_gain:.2%} ({low:.2%} to {high:.2%}), "
            f"{len(self.new_clusters)} new cluster{'s' * (len(self.new_clusters) != 1)}>"
        )


def measure_drift(coreset: Coreset, baseline: Clustering, *, seed: int = 0) -> DriftReport:
    """Compare the points that `coreset` represents with the earlier clustering `baseline`.

    It takes the time of one clustering if `coreset` is exact, and otherwise of three.

    Args:
        coreset: The coreset of the live points.
        baseline: A result without constraints, whose cluster count and objective the retraining uses. For
            centres from elsewhere, keep `coreset.evaluate(centers, objective)` from when they were trained.
        seed: The seed of the retraining.

    Raises:
        InvalidInputError: `baseline` has no centres, has constraints, or describes other coordinates.
    """
    if not isinstance(coreset, Coreset):
        raise InvalidInputError(
            f"coreset must be a Coreset, not {type(coreset).__name__}: pass sketch.coreset() or Coreset(points)"
        )
    validate_baseline(baseline, coreset.dim, coreset.space, coreset.columns)
    retrained = coreset.cluster(len(baseline.centers), baseline.objective, seed=seed)
    current = coreset.evaluate(baseline.centers, baseline.objective)
    current = replace(current, ids=baseline.ids, next_id=baseline.next_id, changes=[], fitted=False)
    gain = estimate_gain(coreset, baseline, current, retrained, seed)
    size_changes = current.sizes - baseline.sizes
    # The errors are added as if the samples were independent. Rows that they share only reduce the true error.
    margins = np.hypot(
        current.size_intervals - current.sizes[:, None],
        baseline.size_intervals[:, ::-1] - baseline.sizes[:, None],
    )
    return DriftReport(
        retrain_gain=gain.value,
        retrain_gain_interval=gain.interval,
        baseline_cost=gain.baseline_cost,
        retrained_cost=gain.retrained_cost,
        size_changes=size_changes,
        size_change_intervals=size_changes[:, None] + margins * (-1, 1),
        new_clusters=find_new_clusters(coreset, baseline),
        current=current,
        retrained=retrained,
    )


def validate_baseline(baseline: Clustering, dim: int, space: Space, columns: tuple[str, ...] | None) -> None:
    """Raise `InvalidInputError` unless points with this `dim`, `space` and `columns` can be compared with it."""
    if not isinstance(baseline, Clustering):
        raise InvalidInputError(
            f"baseline must be a sketches.Clustering, not {type(baseline).__name__}: pass a result of cluster(), "
            "evaluate(centers), Clustering.load(path) or streamproc.results.result_of(record)"
        )
    if not len(baseline.centers):
        raise InvalidInputError("the baseline has no centres; compute it after points have been inserted")
    if baseline.offsets is not None or baseline.outliers is not None or baseline.opening_cost:
        raise InvalidInputError(
            "the baseline was computed under constraints, which a retraining would not apply; "
            "use a clustering without them"
        )
    settings = {
        "dim": (baseline.centers.shape[1], dim),
        "columns": (baseline.columns or columns, columns or baseline.columns),
        "metric": (baseline.space.metric, space.metric),
        "scale": (baseline.space.scale, space.scale),
        "projection": (baseline.space.projection, space.projection),
    }
    for name, (expected, actual) in settings.items():
        if expected != actual:
            raise InvalidInputError(
                f"the baseline has {name}={expected!r:.200}, but the points have {name}={actual!r:.200}; "
                "sketch the points with the baseline's settings"
            )
