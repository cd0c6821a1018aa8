"""Checks whether the events topic still holds the records that the stored state was built from."""

import logging
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from streamproc.checkpoint import CheckpointHeader, find_lagging_partition
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.retry import FAILOVER_SECONDS, refresh_metadata, retry_request
from streamproc.kafka.scan import UNKNOWN_TOPIC_CODES, describe_topic, fetch_committed_end_offsets
from streamproc.kafka.topics import fetch_topic_id, fetch_topic_settings

log = logging.getLogger(__name__)

TRIM_TIMEOUT_SECONDS = 0.5  # ingestion is blocked during a trim


class CleanupPolicy(NamedTuple):
    """The compaction settings of a topic."""

    is_compacted: bool
    tombstone_retention_seconds: float  # infinite if the topic is not compacted


def fetch_cleanup_policy(admin: AdminClient, topic: str, timeout: float) -> CleanupPolicy:
    """Return the compaction settings of `topic`. Raises `KafkaException` after `timeout` seconds."""
    settings = fetch_topic_settings(admin, topic, timeout)
    if "compact" not in str(settings["cleanup.policy"].value):
        return CleanupPolicy(False, float("inf"))
    return CleanupPolicy(True, int(settings["delete.retention.ms"].value or 0) / 1000)


def fetch_first_offsets(admin: AdminClient, topic: str, timeout: float = FAILOVER_SECONDS) -> dict[int, int]:
    """Return the first retained offset of every partition of `topic`. Raises `KafkaException`."""
    partitions = describe_topic(admin, topic, timeout, UNKNOWN_TOPIC_CODES).partitions
    specs = {TopicPartition(topic, partition.id): OffsetSpec.earliest() for partition in partitions}

    def request_offsets(attempt_timeout: float) -> dict[int, int]:
        futures = admin.list_offsets(specs, request_timeout=attempt_timeout)
        offsets = {key.partition: future.result().offset for key, future in futures.items()}
        if min(offsets.values()) < 0:  # a request that times out returns an invalid offset
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"no start offsets for {topic}"))
        return dict(sorted(offsets.items()))

    return retry_request(admin, topic, request_offsets, timeout, UNKNOWN_TOPIC_CODES)


def trim_partition(admin: AdminClient, topic: str, partition: int, offset: int) -> bool:
    """Delete the records below `offset`, and return whether Kafka confirmed it. A failure does not raise."""
    request = [TopicPartition(topic, partition, offset)]
    try:
        futures = admin.delete_records(request, request_timeout=connection.REQUEST_TIMEOUT_SECONDS)
        for future in futures.values():
            future.result(TRIM_TIMEOUT_SECONDS)
        return True
    except TimeoutError:
        pass  # Kafka responds only after every replica has trimmed, including one that has just failed
    except KafkaException as error:
        log.warning("Obsolete records stay in %s: %s", topic, connection.describe_error(error))
    refresh_metadata(admin, topic)
    return False


def describe_state_reset(config: Config, header: CheckpointHeader | None = None) -> str:
    """Advise how to start without the stream's checkpoints.

    Deleting the state topic is advised only if the events topic can rebuild all shards.

    Args:
        config: The stream's configuration.
        header: The header of a stored checkpoint, if one is readable.
    """
    topics = config.topics
    try:
        risk = _find_replay_loss(config, header)
    except (KafkaException, KafkaUnavailableError) as error:
        risk = f"the offsets of {topics.events} cannot be checked now ({error})"
    if risk is None:
        return (
            f"{topics.events} holds every record that is needed, so you can stop the workers and delete the "
            f"topic {topics.state} to rebuild the sketch"
        )
    return describe_new_stream(config, risk)


def describe_new_stream(config: Config, risk: str) -> str:
    """Advise how to start over without deleting any state. `risk` says what the events topic lacks."""
    topics = config.topics
    return (
        f"Keep the topic {topics.state}, which may be the only copy of earlier points: {risk}. To cluster "
        f'only the remaining records, start a stream with another name, events_topic = "{topics.events}" '
        "and accept_missing_history = true"
    )


def _find_replay_loss(config: Config, header: CheckpointHeader | None) -> str | None:
    """Return the reason why a replay could lack points that the checkpoints hold, if there is one."""
    admin, topic = connection.create_admin_client(config), config.topics.events
    if header is not None and header.lineage.topic_id != fetch_topic_id(admin, topic):
        return f"{topic} is not the topic that they were read from"
    if header is not None and header.import_id is not None:
        return f"the stream started from an import or a backup, whose points {topic} may lack"
    if (header.lineage.window if header else config.window_seconds) > 0:
        return None  # a window's checkpoint is usable only while the topic holds all of its records
    for partition, first_offset in fetch_first_offsets(admin, topic).items():
        if first_offset > 0:
            return f"partition {partition} of {topic} starts at offset {first_offset}"
    if header is not None:
        end_offsets = fetch_committed_end_offsets(admin, topic, FAILOVER_SECONDS)
        if (lagging := find_lagging_partition(end_offsets, header.offsets)) is not None:
            return f"partition {lagging} of {topic} ends before offset {header.offsets[lagging]}"
    # Only a table whose records are all keyed by their ids survives compaction.
    if header is None or not any(header.offsets.values()):
        survives_compaction = config.mode_traits.requires_ids
    else:
        survives_compaction = header.partitioners is not None and not header.uncompactable
    policy = fetch_cleanup_policy(admin, topic, connection.REQUEST_TIMEOUT_SECONDS)
    if policy.is_compacted and not survives_compaction:
        return f"compaction may have removed records from {topic}"
    return None
