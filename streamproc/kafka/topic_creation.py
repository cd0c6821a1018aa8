"""The partitions, replication and settings of a stream's topics, and their creation under a cluster's policy."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka.connection import MAX_RESULT_BYTES, REQUEST_TIMEOUT_SECONDS, describe_error
from streamproc.kafka.retry import (
    FAILOVER_SECONDS,
    choose_exception_type,
    get_error_code,
    is_transient_error,
    retry_request,
)

log = logging.getLogger(__name__)

TARGET_REPLICATION_FACTOR = 3
MIN_IN_SYNC_REPLICAS = 2  # an acknowledged record survives a broker failure, and writes continue during one
BROKER_DEFAULT = -1
MIN_EVENT_PARTITIONS = 4
HISTORY_BYTES = 1 << 30  # the size of the past clusterings that are exempt from compaction
MANAGED_MAX_MESSAGE_BYTES = 8 << 20  # the limit of MSK Serverless and Confluent Cloud
INFINITE_RETENTION = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
CHANGELOG_RETENTION = INFINITE_RETENTION | {"cleanup.policy": "compact,delete"}
_WEEK_MS = 7 * 24 * 3600 * 1000
_POLICY_ERROR_CODES = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)
# Results depend on these, so they are never omitted to satisfy a policy.
_REQUIRED_SETTINGS = (*INFINITE_RETENTION, "message.timestamp.type")
# Trimmed checkpoints are removed from disk one whole segment at a time.
_SMALL_SEGMENTS = {"segment.bytes": str(16 << 20), "file.delete.delay.ms": "5000"}
_SEGMENT_SETTINGS = (*_SMALL_SEGMENTS, "segment.ms")
# With key_by, a new leader or subscriber scans the whole topic for the latest clustering of each key.
_KEYED_HISTORY = {
    "min.compaction.lag.ms": "300000",
    "segment.ms": "300000",
    "segment.bytes": str(64 << 20),
    "delete.retention.ms": "86400000",
}


class TopicLayout(NamedTuple):
    partition_count: int
    settings: dict[str, str]


def plan_topics(config: Config) -> dict[str, TopicLayout]:
    """Return the layout of each of the stream's topics, by name."""
    topics = config.topics
    large_records = {"max.message.bytes": str(MAX_RESULT_BYTES)}
    # Explicit, because a broker that compacts by default rejects records without a key.
    uncompacted = {"cleanup.policy": "delete"}
    # Compaction keeps the latest clustering indefinitely, and the sequence continues from it.
    history = {"cleanup.policy": "compact", "min.compaction.lag.ms": str(_compute_history_ms(config))}
    if config.key_by:
        history |= _KEYED_HISTORY
    layouts = {
        topics.events: _plan_events_topic(config),
        topics.state: TopicLayout(config.shards, INFINITE_RETENTION | _SMALL_SEGMENTS),
        topics.clusterings: TopicLayout(1, large_records | history),
        topics.queries: TopicLayout(1, uncompacted),
        topics.answers: TopicLayout(1, large_records | uncompacted),
        topics.rejected: TopicLayout(1, uncompacted),
    }
    if config.labels:
        settings = uncompacted | _get_window_retention(config)
        if config.mode_traits.requires_ids:  # only then does every label have a key
            settings = {"cleanup.policy": "compact", "delete.retention.ms": str(_WEEK_MS)}
        layouts[topics.labels] = TopicLayout(config.shards, settings)
    return layouts


def plan_changelog_topic(config: Config) -> TopicLayout:
    """Return the layout of the changelog topic, which the owner of a shard creates when it needs one."""
    # The active segment is never deleted, so without a time limit it could keep deleted ids for a week.
    return TopicLayout(config.shards, CHANGELOG_RETENTION | _SMALL_SEGMENTS | {"segment.ms": "3600000"})


def _plan_events_topic(config: Config) -> TopicLayout:
    if config.mode_traits.requires_ids:
        # One partition per shard orders all of an id's records. The topic is not compacted, because that would
        # require producers to send a key and the whole point in every record.
        return TopicLayout(config.shards, INFINITE_RETENTION | {"delete.retention.ms": str(_WEEK_MS)})
    settings = INFINITE_RETENTION | _get_window_retention(config)
    if config.mode_traits.has_expiry:
        settings["message.timestamp.type"] = "LogAppendTime"
    partitions_per_shard = -(-MIN_EVENT_PARTITIONS // config.shards)
    return TopicLayout(config.shards * partitions_per_shard, settings)


def _get_window_retention(config: Config) -> dict[str, str]:
    """Retain records for twice the window, and for at least a week. Empty in a mode without a window."""
    if not config.mode_traits.has_expiry:
        return {}
    return {"retention.ms": str(max(_WEEK_MS, round(2000 * config.window_seconds)))}


def _compute_history_ms(config: Config) -> int:
    """A week, or less for large clusterings: one with 256 embeddings takes megabytes."""
    k = config.clustering.k if isinstance(config.clustering.k, int) else config.points.max_k
    record_bytes = 600 + k * (150 + 40 * config.points.dim)
    return min(_WEEK_MS, round(1000 * config.clustering.every_seconds * HISTORY_BYTES / record_bytes))


def choose_replication(
    admin: AdminClient, cluster: ClusterMetadata, group_id: str
) -> tuple[int, dict[str, str]]:
    """Return the replication factor and the settings for new topics. Neither is below the cluster's default.

    The metadata lists only running brokers, so it understates the size of a cluster that is starting. The
    replication factor of Kafka's offsets topic is a lower bound on the intended size. While fewer brokers have
    registered, topic creation fails with a transient error.

    Args:
        admin: A client of the cluster.
        cluster: The cluster's current metadata.
        group_id: A consumer group that this user may describe.

    Raises:
        KafkaUnavailableError: The cluster hides its settings and cannot host consumer groups yet.
    """
    broker_count = len(cluster.brokers)
    defaults = _fetch_broker_defaults(admin, min(cluster.brokers))
    if "offsets.topic.replication.factor" not in defaults and broker_count < TARGET_REPLICATION_FACTOR:
        _require_group_coordinator(admin, group_id)
        broker_count = len(admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).brokers)
    cluster_size = max(broker_count, defaults.get("offsets.topic.replication.factor", 1))
    factor = min(TARGET_REPLICATION_FACTOR, cluster_size)
    default_factor = defaults.get("default.replication.factor", 1)
    settings = {}
    if (
        max(factor, default_factor) >= TARGET_REPLICATION_FACTOR
        and defaults.get("min.insync.replicas", 1) < MIN_IN_SYNC_REPLICAS
    ):
        settings["min.insync.replicas"] = str(MIN_IN_SYNC_REPLICAS)
    return factor if factor > default_factor else BROKER_DEFAULT, settings


def _fetch_broker_defaults(admin: AdminClient, broker_id: int) -> dict[str, int]:
    """Return the replication settings of a broker. An ACL or a managed service may hide any of them."""
    resource = ConfigResource(ResourceType.BROKER, str(broker_id))
    try:
        entries = admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)[
            resource
        ].result()
    except KafkaException as error:
        if is_transient_error(error):
            raise
        return {}
    names = ("default.replication.factor", "min.insync.replicas", "offsets.topic.replication.factor")
    return {name: int(entries[name].value) for name in names if name in entries and entries[name].value}


def _require_group_coordinator(admin: AdminClient, group_id: str) -> None:
    """Kafka has no group coordinator until enough brokers are running to replicate its offsets topic."""

    def fetch_offsets(attempt_timeout: float) -> None:
        request = [ConsumerGroupTopicPartitions(group_id)]
        admin.list_consumer_group_offsets(request, request_timeout=attempt_timeout)[group_id].result()

    try:
        # On a new cluster the first attempt fails, because it only triggers the creation of that topic.
        retry_request(admin, "__consumer_offsets", fetch_offsets, FAILOVER_SECONDS)
    except KafkaException as error:
        if is_transient_error(error):
            raise KafkaUnavailableError(
                f"the cluster has no group coordinator yet ({describe_error(error)}); start all of its brokers"
            ) from None


def create_missing_topics(
    admin: AdminClient, cluster: ClusterMetadata, layouts: Mapping[str, TopicLayout], group_id: str
) -> None:
    """Create the topics in `layouts` that `cluster` lacks. See `choose_replication` and `create_topics`."""
    if missing := {name: layout for name, layout in layouts.items() if name not in cluster.topics}:
        replication_factor, durability = choose_replication(admin, cluster, group_id)
        new_topics = [
            NewTopic(name, layout.partition_count, replication_factor, config=layout.settings | durability)
            for name, layout in missing.items()
        ]
        create_topics(admin, new_topics)


def create_topics(admin: AdminClient, topics: list[NewTopic]) -> None:
    """Create `topics`. A topic that another process creates first is not an error.

    If the cluster's policy rejects a topic's settings, those that only tune it are reduced or omitted.

    Raises:
        KafkaUnavailableError: Too few brokers are running.
        UserError: The cluster rejects a topic even with only its required settings.
    """
    if not topics:
        return
    futures = admin.create_topics(topics, request_timeout=REQUEST_TIMEOUT_SECONDS)
    for topic in topics:
        error = futures[topic.topic].exception()
        preferred = settings = topic.config or {}
        fallbacks = _iterate_fallback_settings(preferred)
        while error and get_error_code(error) in _POLICY_ERROR_CODES and (fallback := next(fallbacks, None)):
            settings = fallback
            relaxed = NewTopic(topic.topic, topic.num_partitions, topic.replication_factor, config=settings)
            error = admin.create_topics([relaxed], request_timeout=REQUEST_TIMEOUT_SECONDS)[
                topic.topic
            ].exception()
        if error is None:
            log.info("Created the topic %s", topic.topic)
            if rejected := dict(preferred.items() - settings.items()):
                log.warning(
                    "To satisfy the cluster's policy, %s was created without %s",
                    topic.topic,
                    _format_settings(rejected),
                )
        elif not isinstance(error, KafkaException):
            raise error
        elif get_error_code(error) != KafkaError.TOPIC_ALREADY_EXISTS:
            remedy = (
                f"Have it created with {topic.num_partitions} partitions and {_format_settings(settings)}"
            )
            if is_transient_error(error):
                remedy = "Start all of the cluster's brokers"
            raise choose_exception_type(error)(
                f"cannot create the topic {topic.topic}: {describe_error(error).rstrip('.')}. {remedy}"
            )


def _iterate_fallback_settings(preferred: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield successively smaller sets of settings, each different from the one before."""
    capped = {name: value for name, value in preferred.items() if name not in _SEGMENT_SETTINGS}
    if int(capped.get("max.message.bytes", 0)) > MANAGED_MAX_MESSAGE_BYTES:
        capped["max.message.bytes"] = str(MANAGED_MAX_MESSAGE_BYTES)
    # Confluent Cloud accepts all capped settings, and MSK Serverless only the required ones and the record size.
    previous = preferred
    for optional_names in (capped, ("max.message.bytes", "min.insync.replicas"), ("max.message.bytes",), ()):
        settings = {
            name: value for name, value in capped.items() if name in (*_REQUIRED_SETTINGS, *optional_names)
        }
        if settings != previous:
            yield (previous := settings)


def _format_settings(settings: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(settings.items()))
