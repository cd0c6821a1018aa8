"""The status of a stream, read from Kafka. It needs no worker, and reads only the manifests of checkpoints."""

import time
from contextlib import closing, suppress
from datetime import datetime

import msgspec
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Message
from confluent_kafka.admin import AdminClient

from streamproc.checkpoint import CheckpointHeader, StreamIdentity, describe_missing_history
from streamproc.client.connection import ConnectionPool
from streamproc.config import Config
from streamproc.errors import CorruptCheckpointError
from streamproc.kafka import connection, topics
from streamproc.kafka.changelog_topic import has_changelog_topic
from streamproc.kafka.clusterings import scan_messages_backward
from streamproc.kafka.scan import fetch_watermarks, scan_backward
from streamproc.pipeline.persistence.changelog import ChangelogReader
from streamproc.pipeline.persistence.chunks import MANIFEST_KEY, read_manifest
from streamproc.protocol import find_latest_clustering

# Fetch one batch at a time and prefetch almost nothing, so that checkpoint chunks are not downloaded.
MANIFEST_CONSUMER_PROPERTIES = {
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "fetch.wait.max.ms": 10,
    "max.partition.fetch.bytes": 4096,
    "queued.min.messages": 1,
}


class ShardStatus(msgspec.Struct, frozen=True):
    shard: int
    owner: str | None
    partitions: list[int]
    lag: int  # offsets not yet read
    checkpoint_age_seconds: float | None
    checkpoint_lag: int  # offsets that a restart would read
    rejected: int  # records rejected up to the checkpoint


class ClusteringSummary(msgspec.Struct, frozen=True):
    sequence: int
    time: datetime
    points: int
    k: int
    objective: str
    cost: float
    rejected: int


class StreamStatus(msgspec.Struct, frozen=True):
    """The output of `streamproc status --json`."""

    stream: str
    mode: str
    workers: int
    shards: list[ShardStatus]
    clustering: ClusteringSummary | None
    problems: list[str]


def fetch_status(config: Config) -> StreamStatus:
    """Return the owner, lag and checkpoint of each shard, and the latest clustering.

    Raises:
        UserError: The stream's topics do not exist, a reshard is in progress, or Kafka failed.
    """
    with (
        connection.translate_kafka_errors(config),
        closing(connection.create_consumer(config, MANIFEST_CONSUMER_PROPERTIES)) as consumer,
        closing(ConnectionPool(config)) as pool,
    ):
        admin, cluster = topics.connect_to_cluster(config)
        topics.require_complete_state(config, cluster)
        events_topic, state_topic = config.topics.events, config.topics.state
        shard_count = topics.get_partition_count(cluster, state_topic)
        partition_count = topics.get_partition_count(cluster, events_topic)
        watermarks = [fetch_watermarks(consumer, events_topic, p) for p in range(partition_count)]
        first_offsets = {partition: first for partition, (first, _) in enumerate(watermarks)}
        identity = msgspec.structs.replace(
            topics.fetch_stream_identity(config, admin, cluster), shards=shard_count
        )
        workers = pool.list_group_members(config.worker_group_id)
        committed_offsets = _fetch_committed_offsets(config, admin)
        owners = {
            number: f"{worker.host} ({worker.member_id[-8:]})"
            for worker in workers
            for number in worker.assignment.get(state_topic, ())
        }

        def compute_lag(offsets: dict[int, int]) -> int:
            return sum(max(0, watermarks[partition][1] - offset) for partition, offset in offsets.items())

        shards, problems, has_changelog = [], [], has_changelog_topic(config, admin)
        if shard_count != config.shards:
            problems.append(f"the stream has {shard_count} shards, but the settings say {config.shards}")
        for number in range(shard_count):
            latest = read_latest_header(consumer, state_topic, number)
            header, age = latest or (CheckpointHeader(identity, number, {}, 0), None)
            partitions = list(range(number, partition_count, shard_count))
            saved = {p: header.offsets.get(p, first_offsets[p]) for p in partitions}
            # Without an owner, the records after the checkpoint will be read again.
            read = (
                {p: max(saved[p], committed_offsets.get(p, 0)) for p in partitions}
                if number in owners
                else saved
            )
            shards.append(
                ShardStatus(
                    number,
                    owners.get(number),
                    partitions,
                    compute_lag(read),
                    age,
                    compute_lag(saved),
                    header.rejected,
                )
            )
            if has_changelog and (manifest := ChangelogReader(config, identity, number).manifest):
                problems += _find_missing_offsets("changelog", manifest.header, first_offsets)
            else:
                problems += _find_checkpoint_problems(config, identity, header, first_offsets)
        clustering = _read_latest_clustering(config, consumer)
        return StreamStatus(config.name, config.mode_traits.name, len(workers), shards, clustering, problems)


def read_latest_header(consumer: Consumer, topic: str, shard: int) -> tuple[CheckpointHeader, float] | None:
    """Return the header of a shard's latest checkpoint and its age in seconds, or None if it has none.

    The checksum is not verified, since that requires the whole checkpoint.
    """
    for record in scan_backward(consumer, topic, shard):
        with suppress(CorruptCheckpointError):
            if record.key() == MANIFEST_KEY and (header := read_manifest(record.value()).header):
                return header, round(max(0.0, time.time() - record.timestamp()[1] / 1000), 1)
    return None


def _find_checkpoint_problems(
    config: Config, identity: StreamIdentity, header: CheckpointHeader, first_offsets: dict[int, int]
) -> list[str]:
    if conflict := identity.find_conflict(header.lineage):
        return [f"the checkpoint of shard {header.shard} cannot be used: {conflict}"]
    if config.mode_traits.requires_ids and (reason := describe_missing_history(header, first_offsets)):
        return [f"{reason}; only a worker with that shard's index in data_dir can take it over"]
    if not config.mode_traits.resumes_from_checkpoint:
        return []
    return _find_missing_offsets("checkpoint", header, first_offsets)


def _find_missing_offsets(source: str, header: CheckpointHeader, first_offsets: dict[int, int]) -> list[str]:
    return [
        f"partition {partition} starts at offset {first}, and the {source} of shard {header.shard} needs {offset}"
        for partition, first in first_offsets.items()
        if (offset := header.offsets.get(partition, first)) < first
    ]


def _fetch_committed_offsets(config: Config, admin: AdminClient) -> dict[int, int]:
    group_id = config.worker_group_id
    futures = admin.list_consumer_group_offsets(
        [ConsumerGroupTopicPartitions(group_id)], request_timeout=connection.REQUEST_TIMEOUT_SECONDS
    )
    positions = futures[group_id].result().topic_partitions
    return {each.partition: each.offset for each in positions if each.topic == config.topics.events}


def _read_latest_clustering(config: Config, consumer: Consumer) -> ClusteringSummary | None:
    latest = find_latest_clustering(
        scan_messages_backward(consumer, config.topics.clusterings), Message.value
    )
    return msgspec.convert(latest[0], ClusteringSummary, from_attributes=True) if latest else None
