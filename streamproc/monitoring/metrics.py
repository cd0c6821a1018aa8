"""The monitor's state as Prometheus metrics. They are computed at each scrape, not during ingestion."""

import math
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from streamproc.drift_records import Drift
from streamproc.monitoring.monitor import Monitor, Watchdog

# Metric name and help text, by key of `MonitorState.counts`.
_COUNTERS = {
    "records": ("records", "Kafka records read from the events topic."),
    "rejected": ("rejected_records", "Records that were rejected as invalid."),
    "assignments": ("shard_assignments", "Shards taken over."),
    "checkpoints": ("checkpoints", "Checkpoints written."),
    "clusterings": ("clusterings", "Scheduled clusterings published."),
    "answered": ("queries_answered", "Queries answered."),
    "refused": ("queries_refused", "Queries refused."),
}
# Help text, by field of the clustering record.
_CLUSTERING_GAUGES = {
    "sequence": "Sequence number",
    "points": "Live points",
    "cost": "Cost",
    "coreset_size": "Coreset points",
    "unmatched_deletes": "Deletions without an insertion",
    "repeated_items": "Items inserted more than once",
}


class _WorkerCollector(Collector):
    def __init__(self, stream: str, monitor: Monitor, watchdog: Watchdog) -> None:
        self._stream = stream
        self._monitor = monitor
        self._watchdog = watchdog

    def collect(self) -> Iterator[Metric]:
        state = self._monitor.get_state()
        for key, (name, help_text) in _COUNTERS.items():
            counter = Metric(f"streamproc_{name}", help_text, "counter")
            counter.add_sample(f"{counter.name}_total", {"stream": self._stream}, state.counts[key])
            yield counter
        yield self._create_gauge(
            "ready", "1 while /readyz succeeds.", not self._watchdog.describe_unreadiness()
        )
        yield self._create_gauge("shards", "Shards held. A standby holds none.", len(state.shards))

        lags = {number: sum(shard.lags.values()) for number, shard in state.shards.items()}
        stalls = dict.fromkeys(state.shards, 0.0) | self._watchdog.stalled_seconds
        checkpointed = {number: shard for number, shard in state.shards.items() if shard.checkpoint_time}
        times = {number: shard.checkpoint_time or 0.0 for number, shard in checkpointed.items()}
        sizes = {number: shard.checkpoint_bytes for number, shard in checkpointed.items()}
        yield self._create_shard_gauge("lag_records", "Offsets still to be applied.", lags)
        yield self._create_shard_gauge("label_lag_records", "Offsets still to be labelled.", state.label_lags)
        yield self._create_shard_gauge("stalled_seconds", "Time spent with lag and without progress.", stalls)
        yield self._create_shard_gauge(
            "checkpoint_timestamp_seconds", "When the last checkpoint was written.", times
        )
        yield self._create_shard_gauge("checkpoint_bytes", "Size of the last checkpoint.", sizes)

        # A former leader's last clustering would make the stream appear stalled.
        if (clustering := state.clustering) and state.is_leader:
            timestamp = clustering.time.timestamp()
            yield self._create_gauge(
                "clustering_timestamp_seconds", "Time of the last clustering.", timestamp
            )
            for field, help_text in _CLUSTERING_GAUGES.items():
                value = getattr(clustering, field)
                yield self._create_gauge(
                    f"clustering_{field}", f"{help_text}, in the last clustering.", value
                )
            if clustering.drift is not None:
                yield from self._collect_drift(clustering.drift)
        if (keyed := state.keyed) and state.is_leader:
            yield self._create_gauge(
                "clustering_timestamp_seconds",
                "When changed keys were last looked for.",
                keyed.time.timestamp(),
            )
            yield self._create_gauge("clustering_points", "Live points of all keys.", keyed.points)
            yield self._create_gauge("keys", "Live keys that have a clustering.", keyed.key_count)
            yield self._create_gauge(
                "unpublished_keys",
                "Changed keys that are queued or being solved.",
                keyed.unpublished_key_count,
            )

    def _collect_drift(self, drift: Drift) -> Iterator[Metric]:
        low, high = drift.retrain_gain_interval
        for name, help_text, value in (
            (
                "retrain_gain",
                "The baseline's cost over the retrained cost, minus 1.",
                drift.retrain_gain,
            ),
            ("retrain_gain_low", "Lower end of the gain's 95% interval.", low),
            ("retrain_gain_high", "Upper end of the gain's 95% interval.", high),
            ("new_clusters", "Groups of points that are new since the baseline.", len(drift.new_clusters)),
            ("timestamp_seconds", "Time of the last comparison with the baseline.", drift.time.timestamp()),
        ):
            yield self._create_gauge(f"drift_{name}", help_text, math.inf if value is None else value)

    def _create_gauge(self, name: str, help_text: str, value: float) -> Metric:
        gauge = Metric(f"streamproc_{name}", help_text, "gauge")
        gauge.add_sample(gauge.name, {"stream": self._stream}, value)
        return gauge

    def _create_shard_gauge(self, name: str, help_text: str, values: Mapping[int, float]) -> Metric:
        gauge = Metric(f"streamproc_{name}", help_text, "gauge")
        for shard, value in values.items():
            gauge.add_sample(gauge.name, {"stream": self._stream, "shard": str(shard)}, value)
        return gauge


def create_registry(stream: str, monitor: Monitor, watchdog: Watchdog) -> CollectorRegistry:
    """Return a registry of the worker's metrics, labelled with `stream`, and of the process metrics."""
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(stream, monitor, watchdog))
    ProcessCollector(registry=registry)
    return registry
