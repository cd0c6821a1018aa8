"""Checks whether the events topic can rebuild a table, before a reshard deletes the table's state."""

import time
from contextlib import closing

from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient

from streamproc.admin.status import MANIFEST_CONSUMER_PROPERTIES, read_latest_header
from streamproc.checkpoint import describe_missing_history
from streamproc.config import Config
from streamproc.kafka import connection, topics
from streamproc.kafka.changelog_topic import depends_on_replaced_records
from streamproc.kafka.history import fetch_first_offsets

RETENTION_MARGIN_HOURS = 6  # the time allowed for the workers to start and replay the topic


def find_replay_risk(
    config: Config, admin: AdminClient, shard_count: int, *, has_changelog: bool
) -> str | None:
    """Return why a replay of the events topic might not give the table that the old shards hold, or None.

    Args:
        config: The stream's configuration.
        admin: The client for metadata requests.
        shard_count: The number of partitions of the state topic, or 0 if it does not exist.
        has_changelog: Whether the table has a changelog, which the reshard will delete.
    """
    topic = config.topics.events
    prefix = f"in table mode a reshard reads {topic} again, but"
    advice = "" if has_changelog else ". Run the workers once with changelog = true, and run this again"
    first_offsets = fetch_first_offsets(admin, topic)
    settings = topics.fetch_topic_settings(admin, topic)
    policy = str(settings["cleanup.policy"].value)
    with closing(connection.create_consumer(config, MANIFEST_CONSUMER_PROPERTIES)) as consumer:
        for shard in range(shard_count):
            latest = read_latest_header(consumer, config.topics.state, shard)
            if latest and (reason := describe_missing_history(latest[0], first_offsets)):
                return f"{prefix} its first records are gone: {reason}{advice}"
        if "delete" in policy and any(first_offsets.values()) and not config.accept_missing_history:
            return (
                f"{prefix} its first records are gone. "
                "To cluster the remaining records, set accept_missing_history = true"
            )
        # Without a changelog, every failover already replays the compacted topic.
        if "compact" in policy and depends_on_replaced_records(config) and has_changelog:
            return (
                f"{prefix} it is compacted, and under these settings an id's point can depend on a record that "
                "compaction has removed"
            )
        if not has_changelog or "delete" not in policy:
            return None
        retention_ms, retention_bytes = (
            int(settings[name].value or -1) for name in ("retention.ms", "retention.bytes")
        )
        deadline_ms = round(1000 * (time.time() + 3600 * RETENTION_MARGIN_HOURS)) - retention_ms
        if retention_bytes >= 0 or (
            retention_ms >= 0 and _starts_before(consumer, topic, list(first_offsets), deadline_ms)
        ):
            return (
                f"{prefix} with retention.ms={retention_ms} and retention.bytes={retention_bytes} Kafka may delete "
                f"its first records within {RETENTION_MARGIN_HOURS} hours. Set both to -1 until the workers have "
                "caught up after the reshard, and run this again"
            )
    return None


def _starts_before(consumer: Consumer, topic: str, partitions: list[int], timestamp_ms: int) -> bool:
    """Return whether the first record of any partition has a timestamp below `timestamp_ms`."""
    if timestamp_ms <= 0:
        return False

    def find_offsets(timestamp: int) -> dict[int, int]:
        request = [TopicPartition(topic, partition, timestamp) for partition in partitions]
        positions = consumer.offsets_for_times(request, connection.REQUEST_TIMEOUT_SECONDS)
        return {position.partition: position.offset for position in positions}

    return find_offsets(timestamp_ms) != find_offsets(0)
