"""The JSON of a drift report, in `streamproc drift --json` and in the `drift` field of a clustering."""

from datetime import datetime

import msgspec


class SizeChange(msgspec.Struct, frozen=True):
    cluster: int  # its id in the baseline
    baseline_size: float
    size: float
    size_interval: tuple[float, float | None]


class NewCluster(msgspec.Struct, frozen=True):
    center: list[float]
    size: float
    nearest_cluster: int  # the id in the baseline of the cluster that holds most of it
    example_ids: list[int | str]  # the nearest to `center` first


class Drift(msgspec.Struct, frozen=True, kw_only=True):
    """A comparison of the live points with a baseline. A gain or an upper bound is null if it is infinite."""

    time: datetime
    baseline_time: datetime | None = None
    key: str | None = None
    objective: str
    k: int
    points: int
    exact: bool
    baseline_cost: float
    retrained_cost: float
    retrain_gain: float | None
    retrain_gain_interval: tuple[float | None, float | None]
    size_changes: list[SizeChange] = []  # those beyond sampling error, the largest first
    new_clusters: list[NewCluster] = []  # the largest first
    warnings: list[str] = []
