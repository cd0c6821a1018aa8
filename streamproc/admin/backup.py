"""`backup`: writes a stream's state to a file. Like an export, it needs no worker and affects none.

Each shard is loaded from its checkpoint or changelog and advanced past the offsets at which the topic ended at the
call. A shard is a function of its own offsets, so the shards need no common moment. One is in memory at a time, and
a table's rows stay on disk.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import BinaryIO

from confluent_kafka import Consumer
from confluent_kafka.admin import AdminClient, ClusterMetadata

from sketches.atomic_file import open_atomic_file
from streamproc.admin.anchors import read_anchors
from streamproc.admin.backup_format import (
    MAGIC,
    BackupManifest,
    BackupWriter,
    RecordAnchor,
    ShardEntry,
    list_state_settings,
)
from streamproc.admin.export import load_shards, wait_for_transactions
from streamproc.admin.window_records import copy_window
from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka import topics
from streamproc.kafka.clusterings import scan_last_messages, scan_latest_clustering
from streamproc.kafka.connection import translate_kafka_errors
from streamproc.kafka.history import fetch_first_offsets
from streamproc.kafka.scan import open_scan_consumer
from streamproc.pipeline.modes.partitioning import find_partitioner_conflict
from streamproc.pipeline.modes.restore import RestoredShard
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.shard_factory import open_caught_up_shard
from streamproc.protocol import Clustering, decode_clustering, encode

CLUSTERINGS_PER_BLOCK = 256


def create_backup(config: Config, path: Path, timeout: float = 120) -> BackupManifest:
    """Atomically write a backup that only its owner can read to `path`. See `write_backup`.

    An earlier backup at `path` is replaced, and any other existing file is refused with a `UserError`.
    """
    try:
        if path.exists() and not _is_replaceable(path):
            raise UserError(f"{path} exists and is not a backup, so it was not replaced; choose another file")
        with translate_kafka_errors(config), open_atomic_file(path.resolve(), 0o600) as file:
            admin, cluster = topics.connect_to_cluster(config)
            topics.require_complete_state(config, cluster)
            guard = topics.TopicGuard(config, _fetch_identity(config, admin, cluster))
            manifest = write_backup(config, admin, cluster, file, timeout)
            guard.check_topics()
            return manifest
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


def _fetch_identity(config: Config, admin: AdminClient, cluster: ClusterMetadata) -> StreamIdentity:
    for topic in (config.topics.state, config.topics.events):
        topics.get_partition_count(cluster, topic)  # reports a missing topic
    return topics.fetch_stream_identity(config, admin, cluster)


def write_backup(
    config: Config, admin: AdminClient, cluster: ClusterMetadata, file: BinaryIO, timeout: float
) -> BackupManifest:
    """Write the state that covers every event written before this call to `file`, and return its description.

    `timeout` is the number of seconds to wait for transactions that are open at the call.

    Raises:
        UserError: A checkpoint is unusable, or necessary events were deleted.
        KafkaException: Kafka did not serve a request.
    """
    topic, identity, created_at = config.topics.events, _fetch_identity(config, admin, cluster), time.time()
    end_offsets = wait_for_transactions(admin, topic, topics.get_partition_count(cluster, topic), timeout)
    writer, entries = BackupWriter(file), []
    anchors: dict[int, RecordAnchor] = {}
    with open_scan_consumer(config) as consumer:
        for restored in load_shards(
            config, identity, topics.get_partition_count(cluster, config.topics.state)
        ):
            if config.mode_traits.has_expiry:
                entry, shard_anchors = copy_window(config, consumer, restored.header, end_offsets, writer)
            else:
                entry = _copy_shard(config, admin, restored, end_offsets, writer)
                shard_anchors = read_anchors(consumer, topic, entry.header.offsets)
            entries.append(entry)
            anchors |= shard_anchors
        # Read last, so that the sequence is as recent as possible.
        records = batched(_read_last_clusterings(config, consumer), CLUSTERINGS_PER_BLOCK, strict=False)
        clusterings = writer.write_blocks(b"\n".join(map(encode, block)) for block in records)
    if conflict := find_partitioner_conflict(entry.header for entry in entries):
        raise UserError(conflict)
    if len(fetch_first_offsets(admin, topic)) != len(end_offsets):
        raise UserError(f"partitions were added to {topic} during the backup; run it again")
    settings, fingerprint = list_state_settings(config), config.compute_record_fingerprint()
    manifest = BackupManifest(
        created_at, settings, fingerprint, len(end_offsets), entries, anchors, clusterings
    )
    writer.write_manifest(manifest)
    return manifest


def _copy_shard(
    config: Config,
    admin: AdminClient,
    restored: RestoredShard,
    end_offsets: dict[int, int],
    writer: BackupWriter,
) -> ShardEntry:
    with open_caught_up_shard(config, restored, admin, end_offsets) as shard:
        header, count = shard.create_header(), shard.sketch.count
        if isinstance(shard, TableShard):
            return ShardEntry(
                header, writer.write_blocks(shard.export_changes(None)), count, shard.export_metadata()
            )
        return ShardEntry(header, writer.write_blocks([shard.sketch.to_bytes()]), count)


def _read_last_clusterings(config: Config, consumer: Consumer) -> Iterator[Clustering]:
    """Yield the record from which each sequence continues. An empty key has one too."""
    if not config.mode_traits.is_keyed:
        if latest := scan_latest_clustering(config):
            yield latest[0]
        return
    for message in scan_last_messages(consumer, config.topics.clusterings)[0].values():
        with suppress(UserError):  # a tombstone, or another program's record
            if (record := decode_clustering(message.value() or b"")).key is not None:
                yield record
