"""The state of a window is its records: a backup copies them, and a restore writes them to a topic that lacks them."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from confluent_kafka import Consumer, Message

from streamproc.admin.anchors import ANCHOR_RECORDS, create_anchor, locate_anchor
from streamproc.admin.backup_format import BackupReader, BackupWriter, RecordAnchor, ShardEntry, WindowRecord
from streamproc.admin.start_offsets import StartPosition, is_topic_unused, resolve_start_offsets
from streamproc.admin.state_replacement import StateReplacement
from streamproc.checkpoint import CheckpointHeader, find_lagging_partition
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka.history import fetch_first_offsets
from streamproc.kafka.producer import create_transactional_producer
from streamproc.kafka.retry import FAILOVER_SECONDS
from streamproc.kafka.scan import open_scan_consumer, scan_forward
from streamproc.kafka.topics import fetch_topic_settings, get_restore_topic
from streamproc.pipeline.consumers.window import find_window_starts

BLOCK_BYTES = 4 << 20
RECORD_OVERHEAD_BYTES = 128  # keeps a block's record count below the producer's queue limit
TRANSACTION_TIMEOUT_MS = 60_000


def copy_window(
    config: Config,
    consumer: Consumer,
    header: CheckpointHeader,
    end_offsets: dict[int, int],
    writer: BackupWriter,
) -> tuple[ShardEntry, dict[int, RecordAnchor]]:
    """Write the records of a shard's window below `end_offsets`, and return its entry and their anchors.

    `header` is that of the shard's checkpoint. Records that have expired may be included.
    """
    partitions = range(header.shard, len(end_offsets), header.lineage.shards)
    start_offsets = find_window_starts(config, consumer, partitions)
    if config.records.timestamp and header.span and header.lineage.window >= config.window_seconds:
        start_offsets = {p: max(offset, header.span.tails.get(p, 0)) for p, offset in start_offsets.items()}
    anchors, record_count = {}, 0

    def generate_blocks(partition: int) -> Iterator[bytes]:
        nonlocal record_count
        last_messages: deque[Message] = deque(maxlen=ANCHOR_RECORDS)
        records: list[msgspec.Raw] = []  # each is a `WindowRecord`
        byte_count, offsets = 0, (start_offsets[partition], end_offsets[partition])
        for message in scan_forward(
            consumer, config.topics.events, partition, *offsets, skip_unreadable=True
        ):
            if byte_count >= BLOCK_BYTES:
                yield msgspec.msgpack.encode(records)
                records, byte_count = [], 0
            last_messages.append(message)
            position = message.timestamp()[1], partition, message.offset()
            encoded = msgspec.msgpack.encode((*position, message.key(), message.value(), message.headers()))
            records.append(msgspec.Raw(encoded))
            byte_count += len(encoded) + RECORD_OVERHEAD_BYTES
            record_count += 1
        if records:
            anchors[partition] = create_anchor(last_messages, has_timestamps=not config.records.timestamp)
            yield msgspec.msgpack.encode(records)

    blocks = writer.write_blocks(block for partition in partitions for block in generate_blocks(partition))
    lineage = msgspec.structs.replace(header.lineage, window=config.window_seconds)
    offsets = {partition: end_offsets[partition] for partition in partitions}
    return ShardEntry(
        CheckpointHeader(lineage, header.shard, offsets, header.rejected), blocks, record_count
    ), anchors


def restore_window(replacement: StateReplacement, backup: BackupReader, start: StartPosition | None) -> int:
    """Begin `replacement`, and write the backup's records unless the events topic has them. Return their count.

    Each block is one transaction that also records the progress, so a second run writes no record twice.
    """
    config, manifest, topic = replacement.config, backup.manifest, replacement.config.topics.events
    progress_topic, progress_key = get_restore_topic(config), f"written blocks of {backup.digest}"
    # This ends the open transaction of a killed run, so it precedes every read.
    producer = create_transactional_producer(config, progress_topic, TRANSACTION_TIMEOUT_MS)
    if (written_count := replacement.read_progress(progress_key, int)) is None:
        if not _lacks_records(replacement, backup, start):
            replacement.begin({})
            return 0
        written_count = 0
    timestamp_type = fetch_topic_settings(replacement.admin, topic)["message.timestamp.type"].value
    if timestamp_type == "LogAppendTime" and not config.records.timestamp:
        raise UserError(
            f"{topic} has message.timestamp.type=LogAppendTime, so the backup's records would lose their times and "
            "expire late. Set it to CreateTime, and run this again"
        )
    replacement.begin({progress_key: written_count})
    ranges = [block for shard in manifest.shards for block in shard.blocks]
    for block_count, block in enumerate(backup.read_blocks(ranges[written_count:]), written_count + 1):
        producer.producer.begin_transaction()
        for record in msgspec.msgpack.decode(block, type=list[WindowRecord]):
            producer.producer.produce(
                topic,
                record.value,
                record.key,
                record.partition % replacement.partition_count,
                timestamp=max(1, record.timestamp),
                headers=list[Any](record.headers or ()),
            )
        producer.write_records(progress_topic, 0, [replacement.encode_progress(progress_key, block_count)])
        producer.producer.commit_transaction(FAILOVER_SECONDS)  # fails if any record was refused
    return manifest.count


def _lacks_records(replacement: StateReplacement, backup: BackupReader, start: StartPosition | None) -> bool:
    """Return whether the events topic has none of the backup's records. Raise `UserError` if that is unclear."""
    config, manifest, topic = replacement.config, backup.manifest, replacement.config.topics.events
    if start not in (None, "earliest", "latest"):
        raise UserError("a window is read from its own start, so --start takes only earliest or latest")
    if replacement.is_same_topic(manifest.identity):
        _require_retained_window(replacement, backup)
        return False
    if not manifest.count or is_topic_unused(replacement.admin, topic):
        return bool(manifest.count)
    if start == "latest":
        return False
    with open_scan_consumer(config) as consumer:
        is_found = [
            locate_anchor(consumer, topic, partition % replacement.partition_count, anchor) is not None
            for partition, anchor in manifest.anchors.items()
        ]
    if any(is_found) or start == "earliest":
        return not any(is_found)
    raise UserError(
        f"{topic} has records, but not the last ones of the window in {backup.name}. If it holds only later events, "
        "pass --start earliest to add the window's records. If it is a copy of the old topic, pass --start latest"
    )


def _require_retained_window(replacement: StateReplacement, backup: BackupReader) -> None:
    config = replacement.config
    first_offsets = fetch_first_offsets(replacement.admin, config.topics.events)
    # A cluster that has lost its latest records ends below the backup's offsets.
    end_offsets = resolve_start_offsets(config, replacement.admin, "latest")
    is_truncated = find_lagging_partition(end_offsets, backup.manifest.offsets) is not None
    if config.accept_missing_history or not (is_truncated or any(first_offsets.values())):
        return
    cutoff_ms = 1000 * (time.time() - config.window_seconds)
    for block in backup.read_blocks(block for shard in backup.manifest.shards for block in shard.blocks):
        for record in msgspec.msgpack.decode(block, type=list[WindowRecord]):
            is_retained = first_offsets[record.partition] <= record.offset < end_offsets[record.partition]
            if record.timestamp > cutoff_ms and not is_retained:
                raise UserError(
                    f"Kafka no longer has offset {record.offset} of {config.topics.events}, partition "
                    f"{record.partition}, which is still in the window. Set events_topic to a new topic, to which "
                    "the backup's records are then written, or set accept_missing_history = true to omit them"
                )
