"""`restore`: continues a stream from a backup, on the same events topic or on another."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamproc.admin.anchors import locate_anchor
from streamproc.admin.backup_format import BackupManifest, BackupReader, list_state_settings, open_backup
from streamproc.admin.start_offsets import StartPosition, is_topic_unused, resolve_start_offsets
from streamproc.admin.state_replacement import StateReplacement, replace_state
from streamproc.admin.table_transfer import load_table_shards
from streamproc.admin.window_records import restore_window
from streamproc.checkpoint import (
    CheckpointHeader,
    StreamIdentity,
    find_lagging_partition,
    select_shard_offsets,
)
from streamproc.config import Config
from streamproc.errors import ConfigError, UserError
from streamproc.kafka.scan import open_scan_consumer
from streamproc.kafka.topic_creation import TopicLayout, plan_topics
from streamproc.pipeline.modes.partitioning import find_common_partitioners
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.pipeline.sinks.topics import ClusteringPublisher
from streamproc.protocol import Clustering, KeyedBatch, KeyedEntry, decode_clustering

KEYS_PER_TRANSACTION = 1000


class RestoreResult(NamedTuple):
    manifest: BackupManifest
    offsets: dict[int, int] | None  # from which the workers continue; None for a window
    skipped_offset_count: int = 0  # between the backup and `offsets`, if both are in the same topic
    written_record_count: int = 0  # of a window, to the events topic


def restore_backup(
    config: Config, path: Path, start: StartPosition | None = None, *, overwrites: bool = False
) -> RestoreResult:
    """Replace the stream's state by the backup at `path`, and continue its sequences.

    Args:
        config: The stream's configuration. Its name and its Kafka cluster may differ from the backup's.
        path: The backup.
        start: The first event that the backup does not cover, if that cannot be determined otherwise.
        overwrites: Whether existing state may be discarded.

    Raises:
        UserError: The backup is damaged or has other settings, its position is unknown, the stream is in use, or
            Kafka failed. Only the last can leave the stream unfinished, until this is called again.
    """
    with open_backup(path) as backup:
        require_same_settings(config, backup)
        manifest, layout = backup.manifest, _plan_events_topic(config, backup.manifest)
        with replace_state(config, overwrites=overwrites, events_layout=layout) as replacement:
            if config.mode_traits.has_expiry:
                result = RestoreResult(manifest, None, 0, restore_window(replacement, backup, start))
            else:
                result = _restore_shards(replacement, backup, start)
            _continue_sequences(replacement, backup)
        return result


def require_same_settings(config: Config, backup: BackupReader) -> None:
    """Raise `ConfigError`, which names the differences, unless the stream `config` can continue `backup`."""
    manifest = backup.manifest
    if config.mode_traits.resumes_from_checkpoint:
        is_compatible = manifest.identity.fingerprint == config.compute_fingerprint()
    else:  # the sketch is built again
        is_compatible = manifest.record_fingerprint == config.compute_record_fingerprint()
    saved, current = manifest.settings, list_state_settings(config)
    window_seconds = manifest.identity.window
    # A longer window needs points that the backup lacks.
    if config.window_seconds > window_seconds or (window_seconds and not config.window_seconds):
        saved = saved | {"window": f"{window_seconds:g}s" if window_seconds else None}
        current["window"] = config.window
    elif is_compatible:
        return
    differences = describe_differences(saved, current, "the backup")
    raise ConfigError(
        f"{backup.name} has other settings: {differences}. Restore it with the backup's settings"
    )


def describe_differences(saved: dict[str, Any], current: dict[str, Any], source: str) -> str:
    """Name each setting whose value in `source`, which has `saved`, differs from the configuration's `current`."""

    def format_value(value: Any) -> str:
        text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 200 else f"{text[:200]}..."

    return "; ".join(
        f"{name} is {format_value(saved.get(name))} in {source} "
        f"and {format_value(current.get(name))} in the configuration"
        for name in saved | current
        if saved.get(name) != current.get(name)
    )


def _plan_events_topic(config: Config, manifest: BackupManifest) -> TopicLayout:
    """Keep the number of partitions, on which a table's shards and a mirror depend."""
    partition_count, settings = plan_topics(config)[config.topics.events]
    if manifest.partition_count >= config.shards or config.shards == len(manifest.shards):
        partition_count = manifest.partition_count
    if config.mode_traits.has_expiry and manifest.count and not config.records.timestamp:
        settings = settings | {"message.timestamp.type": "CreateTime"}  # so that the records keep their times
    return TopicLayout(partition_count, settings)


def _restore_shards(
    replacement: StateReplacement, backup: BackupReader, start: StartPosition | None
) -> RestoreResult:
    config, manifest = replacement.config, backup.manifest
    end_offsets = resolve_start_offsets(config, replacement.admin, "latest")
    # A cluster that has lost records reuses their offsets.
    is_same_log = (
        replacement.is_same_topic(manifest.identity)
        and find_lagging_partition(end_offsets, manifest.offsets) is None
    )
    progress_key = f"offsets of {backup.digest} for {start}"
    offsets = replacement.read_progress(progress_key, dict[int, int]) or (
        _find_resume_offsets(replacement, backup, start)
        if is_same_log
        else _find_new_offsets(replacement, backup, start)
    )
    skipped_count = sum(offsets.values()) - sum(manifest.offsets.values()) if is_same_log else 0
    headers = create_shard_headers(
        manifest, replacement.identity, offsets, is_same_log=is_same_log and not skipped_count
    )
    with ExitStack() as stack:
        if config.mode_traits.requires_ids:
            # The age of the rows shows whether compaction may have removed a tombstone that follows them.
            shares_history = is_same_log or (start is None and any(offsets.values()))
            caught_up_at = manifest.created_at if shares_history else time.time()
            shards = load_table_shards(config, backup, headers, len(offsets), caught_up_at, stack)
            replacement.begin({progress_key: offsets})
            for shard in shards:
                replacement.save_table(shard)
        else:
            replacement.begin({progress_key: offsets})
            for header in headers:  # only the sum of the sketches is meaningful
                sketch: Any = create_empty_sketch(config)
                for entry in manifest.shards[header.shard :: config.shards]:
                    sketch += type(sketch).from_bytes(b"".join(backup.read_blocks(entry.blocks)))
                replacement.save_sketch(header, sketch)
    return RestoreResult(manifest, offsets, skipped_count)


def create_shard_headers(
    manifest: BackupManifest, identity: StreamIdentity, offsets: dict[int, int], *, is_same_log: bool
) -> list[CheckpointHeader]:
    """Return the header of each shard of the stream `identity` that continues a backup at `offsets`.

    `is_same_log` says whether the backup was built from exactly the records below `offsets`.
    """
    saved_headers, shard_count = [entry.header for entry in manifest.shards], identity.shards
    import_id = next((header.import_id for header in saved_headers if header.import_id), None)
    if not is_same_log:
        import_id = uuid.uuid4().hex
    start_offsets = dict(
        item for saved in saved_headers if is_same_log for item in saved.start_offsets.items()
    )
    # With several shards, the key layout guards the rows' placement. One shard can learn a new topic's layout.
    keeps_layout = len(offsets) == manifest.partition_count and (is_same_log or shard_count > 1)
    keyed_headers = [header for header in saved_headers if keeps_layout and header.partitioners]
    return [
        CheckpointHeader(
            identity,
            number,
            select_shard_offsets(offsets, number, shard_count),
            sum(header.rejected for header in saved_headers[number::shard_count]),
            partitioners=find_common_partitioners(keyed_headers) or None,
            uncompactable=is_same_log and any(header.uncompactable for header in saved_headers),
            key_schema=keyed_headers[0].key_schema if keyed_headers else None,
            start_offsets=select_shard_offsets(start_offsets, number, shard_count),
            import_id=import_id,
        )
        for number in range(shard_count)
    ]


def _find_resume_offsets(
    replacement: StateReplacement, backup: BackupReader, start: StartPosition | None
) -> dict[int, int]:
    """Return the offsets in the topic that was backed up. No `start` can make an event count twice."""
    config, saved = replacement.config, backup.manifest.offsets
    start_offsets = resolve_start_offsets(config, replacement.admin, start or "earliest")
    if start is None and config.mode_traits.requires_ids and len(start_offsets) != len(saved):
        raise UserError(
            f"{config.topics.events} has gained partitions since {backup.name}, so the order of an id's later records "
            "is unknown. Import a new snapshot, or pass --start earliest if no record was written in between"
        )
    if start is None and (partition := find_lagging_partition(saved, start_offsets)) is not None:
        raise UserError(
            f"{backup.name} ends at offset {saved.get(partition, 0)} of {config.topics.events}, partition {partition}, "
            f"but Kafka has deleted the events up to offset {start_offsets[partition]}. Restore a newer backup, or "
            "pass --start earliest to continue without those events"
        )
    return {partition: max(offset, saved.get(partition, 0)) for partition, offset in start_offsets.items()}


def _find_new_offsets(
    replacement: StateReplacement, backup: BackupReader, start: StartPosition | None
) -> dict[int, int]:
    """Return the offsets in a topic in which the backup's own offsets have no meaning."""
    config, manifest, topic = replacement.config, backup.manifest, replacement.config.topics.events
    offsets = resolve_start_offsets(config, replacement.admin, start or "earliest")
    if start is not None or is_topic_unused(replacement.admin, topic):
        return offsets

    def create_error(reason: str) -> UserError:
        return UserError(
            f"{topic} is not the topic that {backup.name} was taken from, and {reason}. If it holds only events that "
            "were written after the backup, pass --start earliest. If it is a mirror, let that catch up and run this "
            "again, or give the offsets of the first later events, as in --start 0:120,1:98"
        )

    if len(offsets) != manifest.partition_count:
        raise create_error(f"it has {len(offsets)} partitions instead of {manifest.partition_count}")
    with open_scan_consumer(config) as consumer:
        for partition in (partition for partition, offset in manifest.offsets.items() if offset):
            anchor = manifest.anchors.get(partition)
            if anchor is None or (offset := locate_anchor(consumer, topic, partition, anchor)) is None:
                raise create_error(f"the backup's last records were not found in its partition {partition}")
            offsets[partition] = offset
    return offsets


def _continue_sequences(replacement: StateReplacement, backup: BackupReader) -> None:
    """Publish the backup's last clusterings again, except where the topic already has a later one."""
    config = replacement.config
    publisher = ClusteringPublisher(config, replacement.identity)
    if config.mode_traits.is_keyed:
        published = {entry.clustering.key: entry.clustering for entry in publisher.take_over_keys()}
    else:
        published = {latest.key: latest} if (latest := publisher.take_over()) else {}

    def generate_records() -> Iterator[Clustering]:
        for block in backup.read_blocks(backup.manifest.clusterings):
            for record in map(decode_clustering, block.splitlines()):
                existing = published.get(record.key)
                if existing is None or existing.sequence < record.sequence:
                    next_id = max(record.next_id, existing.next_id if existing else 0)
                    if not replacement.is_same_topic(backup.manifest.identity):
                        record = replace(record, offsets={}, tails={})
                    yield replace(record, stream=config.name, next_id=next_id)

    for records in batched(generate_records(), KEYS_PER_TRANSACTION, strict=False):
        if config.mode_traits.is_keyed:
            publisher.append_keyed(KeyedBatch(list(map(KeyedEntry, records)), []))
        else:
            publisher.append(records[0])
