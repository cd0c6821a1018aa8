"""The worker's status, as the live page shows it."""

import time
from typing import Literal

import msgspec

from streamproc.config import Config
from streamproc.monitoring.monitor import CHECK_INTERVAL_SECONDS, IngestionRates, KeyedProgress, MonitorState
from streamproc.protocol import Clustering, get_utc_now

BACKLOG_SECONDS = 10  # a busy worker always has some lag; more than this much work counts as a backlog
KAFKA_SILENCE_SECONDS = 4 * CHECK_INTERVAL_SECONDS  # without a response to the watchdog

Phase = Literal[
    "starting", "connecting", "kafka-down", "unhealthy", "standby", "follower", "catching-up", "empty", "live"
]


class WorkerStatus(msgspec.Struct, frozen=True):
    phase: Phase
    detail: str
    event_rate: float  # per second
    lag: int
    rejected: int


def is_kafka_unreachable(state: MonitorState) -> bool:
    """Return whether Kafka has stopped responding. It is true sooner than /readyz fails."""
    return _measure_kafka_silence(state) > KAFKA_SILENCE_SECONDS


def build_status(
    config: Config,
    state: MonitorState,
    rates: IngestionRates,
    unready_reason: str | None,
    published: Clustering | None,
) -> WorkerStatus:
    """Summarise `state`. `unready_reason` is the error of /readyz, and `published` is the displayed clustering."""
    lag = sum(sum(shard.lags.values()) for shard in state.shards.values())
    # A clustering's count includes every shard, and the rejects from before a restart.
    latest = (state.keyed if state.is_leader else None) or published
    rejected = latest.rejected if latest else state.counts["rejected"]
    has_backlog = lag > max(1, rates.records) * BACKLOG_SECONDS
    return WorkerStatus(
        *_describe_phase(config, state, has_backlog, unready_reason), rates.events, lag, rejected
    )


def _measure_kafka_silence(state: MonitorState) -> float:
    return 0.0 if state.broker_response_at is None else time.monotonic() - state.broker_response_at


def _describe_phase(
    config: Config, state: MonitorState, has_backlog: bool, unready_reason: str | None
) -> tuple[Phase, str]:
    leader_hint = (
        "It shows the published centres. Only the leader, which holds shard 0, also draws the points."
    )
    if is_kafka_unreachable(state):
        seconds = _measure_kafka_silence(state)
        return (
            "kafka-down",
            f"Kafka has not answered for {seconds:.0f} s, so what is shown may be out of date.",
        )
    if state.loop_at is None:
        return "starting", "The worker is loading and connecting to Kafka."
    if any(shard.restoring for shard in state.shards.values()):
        return "catching-up", "The sketch is being restored from its checkpoint."
    if unready_reason:
        return "unhealthy", f"{unready_reason[0].upper()}{unready_reason[1:]}. See the worker's log."
    if not state.shards:
        # An outage also revokes the shards, so only a recent response shows that this is a standby.
        if _measure_kafka_silence(state) > 1.5 * CHECK_INTERVAL_SECONDS:
            return "connecting", "The worker holds no shard, and is waiting for Kafka."
        return "standby", f"This worker holds no shard, and takes one when it is free. {leader_hint}"
    if not state.is_leader:
        return (
            "follower",
            f"This worker holds shard {', '.join(map(str, sorted(state.shards)))}. {leader_hint}",
        )
    if has_backlog:
        return "catching-up", "The worker is reading a backlog. Newer events are not shown yet."
    if (latest := state.keyed or state.clustering) is None:
        return "catching-up", "The first clustering comes once every shard has read its backlog."
    age_seconds = (get_utc_now() - latest.time).total_seconds()
    if age_seconds > 3 * config.clustering.every_seconds + BACKLOG_SECONDS:
        return "catching-up", "The next clustering is late. Run “streamproc status” to see if a shard lags."
    if not (latest.key_count if isinstance(latest, KeyedProgress) else latest.clusters):
        return "empty", f"Write events to {config.topics.events}, for example with “streamproc produce FILE”."
    return "live", ""
