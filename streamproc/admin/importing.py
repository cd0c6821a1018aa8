"""`import`: starts a stream from a sketch or from rows, at a given position in the events topic."""

import hashlib
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sketches import KeyedSketch, Sketch
from sketches.serialization import KEYED_MAGIC, MAGIC
from streamproc.admin import backup_format
from streamproc.admin.key_layout import find_key_layout
from streamproc.admin.restore import describe_differences
from streamproc.admin.start_offsets import START_SYNTAX, StartPosition, is_topic_unused, resolve_start_offsets
from streamproc.admin.state_replacement import StateReplacement, replace_state
from streamproc.batches import EventBatch
from streamproc.checkpoint import (
    CheckpointHeader,
    StreamIdentity,
    find_lagging_partition,
    select_shard_offsets,
)
from streamproc.config import Config
from streamproc.errors import ConfigError, UserError
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS
from streamproc.kafka.history import fetch_cleanup_policy
from streamproc.pipeline.consumers.events import EventReader, read_until
from streamproc.pipeline.events.operations import MISSING_POINT_REASON
from streamproc.pipeline.modes.events import apply_records, apply_table
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.pipeline.modes.table_transfer import TransferShard
from streamproc.snapshot import AnySketch

# The options of `Sketch` that have another name under [points].
_SETTING_NAMES = {"weighted": "weighted ([points] weight)", "grouped": "grouped ([points] group)"}


class ImportResult(NamedTuple):
    point_count: int
    offsets: dict[int, int]  # from which the workers continue
    late_record_count: int = 0  # after `offsets`, but older than the start time and so already in the input
    hash_name: str | None = None  # the partitioner by which a table's rows were divided among the shards


class _ImportProgress(NamedTuple):
    offsets: dict[int, int]
    sketch_digest: str | None  # None for a table


def require_importable(config: Config) -> None:
    """Raise `ConfigError` if imported points could not expire correctly."""
    if config.mode_traits.has_expiry:
        raise ConfigError(
            "a window reads its points from the events topic, so that each can expire, and imports nothing. Let it "
            "fill, or set timestamp under [records] and send the recent rows with `streamproc produce`"
        )
    if config.window_seconds and not config.records.timestamp:
        raise ConfigError(
            "the ids of this table expire by the time of their Kafka records, which imported rows lack. Set timestamp "
            "under [records], or send the rows with `streamproc produce`"
        )


def load_sketch_file(config: Config, path: Path) -> AnySketch | None:
    """Return the sketch at `path`, or None if `path` holds something else.

    Raises:
        UserError: The file is a backup, or a sketch that is damaged or does not fit the stream.
    """
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            magic = file.read(len(MAGIC))
        if magic == backup_format.MAGIC:
            raise ValueError("it is a backup; pass it to `streamproc restore`")
        if magic not in (MAGIC, KEYED_MAGIC) and path.suffix != ".sketch":
            return None
        loaded = (KeyedSketch if magic == KEYED_MAGIC else Sketch).load(path)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot import {path}: {error}") from None
    if config.mode_traits.requires_ids:
        raise ConfigError(
            f"{path} is a sketch, but a table needs the point of every id to replace or delete it. Import a snapshot "
            "of the table's rows instead, such as a Parquet file"
        )
    if isinstance(loaded, KeyedSketch) != config.mode_traits.is_keyed:
        raise ConfigError(
            f"{path} has no keys, but key_by is {config.key_by!r}; build a KeyedSketch, or leave key_by out"
            if config.key_by
            else f"{path} is a KeyedSketch; set key_by to the field that its keys came from"
        )
    saved, current = (
        {_SETTING_NAMES.get(name, name): value for name, value in asdict(sketch.settings).items()}
        for sketch in (loaded, create_empty_sketch(config))
    )
    # Unnamed coordinates are matched by position.
    current["columns"] = loaded.columns and (config.points.columns or loaded.columns)
    if differences := describe_differences(saved, current, "the sketch"):
        raise ConfigError(
            f"{path} has other settings: {differences}. Change them under [points], or build the sketch again"
        )
    return loaded


def import_state(
    config: Config,
    source: AnySketch | Iterable[EventBatch],
    start: StartPosition | None,
    *,
    overwrites: bool = False,
    hash_name: str | None = None,
) -> ImportResult:
    """Make `source` the stream's state, as of `start`.

    Args:
        config: The stream's configuration.
        source: The result of `load_sketch_file`, which is modified, or valid events to apply in order.
        start: The first event that `source` does not cover. None is allowed if the topic has never had one.
        overwrites: Whether existing state may be discarded.
        hash_name: The producers' partitioner, for a table with several shards.

    Raises:
        UserError: `source` or `start` is invalid, the stream is in use, or Kafka failed. Only the last can leave
            the stream unfinished, until this is called again.
    """
    require_importable(config)
    with replace_state(config, overwrites=overwrites) as replacement, ExitStack() as stack:
        # A second run continues at the first run's offsets, although the topic may have grown.
        progress_key, started_at = f"import for {start}", time.time()
        progress = replacement.read_progress(progress_key, _ImportProgress)
        offsets = progress.offsets if progress else _find_offsets(replacement, start)
        if config.mode_traits.requires_ids:
            assert not isinstance(source, Sketch | KeyedSketch)
            headers = _create_headers(replacement.identity, offsets)
            shards, hash_name = _build_table_shards(
                replacement, source, headers, hash_name, started_at, stack
            )
            replacement.begin({progress_key: _ImportProgress(offsets, None)})
            for shard in shards:
                replacement.save_table(shard)
            return ImportResult(sum(shard.sketch.count for shard in shards), offsets, hash_name=hash_name)
        sketch = source if isinstance(source, Sketch | KeyedSketch) else _build_sketch(config, source)
        # A newer input covers events after the first run's offsets, which only a table can apply twice.
        digest = hashlib.sha256(sketch.to_bytes()).hexdigest()
        if progress and progress.sketch_digest != digest:
            offsets = _find_offsets(replacement, start)
        headers, point_count = _create_headers(replacement.identity, offsets), max(0, sketch.count)
        late_count = (
            _subtract_late_records(replacement, sketch, headers, start) if isinstance(start, int) else 0
        )
        replacement.begin({progress_key: _ImportProgress(offsets, digest)})
        for header in headers:  # only the sum of the sketches is meaningful
            replacement.save_sketch(header, create_empty_sketch(config) if header.shard else sketch)
        return ImportResult(point_count, offsets, late_count)


def _create_headers(identity: StreamIdentity, offsets: dict[int, int]) -> list[CheckpointHeader]:
    import_id, shard_count = uuid.uuid4().hex, identity.shards
    return [
        CheckpointHeader(
            identity, number, select_shard_offsets(offsets, number, shard_count), 0, import_id=import_id
        )
        for number in range(shard_count)
    ]


def _find_offsets(replacement: StateReplacement, start: StartPosition | None) -> dict[int, int]:
    config, admin, topic = replacement.config, replacement.admin, replacement.config.topics.events
    if start is None and not is_topic_unused(admin, topic):
        raise UserError(
            f"{topic} already has records. Give the first event that the input does not cover with --start: "
            f"{START_SYNTAX}"
        )
    if isinstance(start, int):
        retention_seconds = fetch_cleanup_policy(
            admin, topic, REQUEST_TIMEOUT_SECONDS
        ).tombstone_retention_seconds
        if time.time() - start / 1000 >= retention_seconds:
            raise UserError(
                f"{topic} keeps tombstones for only {retention_seconds:g} s, so deletions since the --start time may "
                "be gone. Import a newer snapshot"
            )
    return resolve_start_offsets(config, admin, start or "earliest")


def _require_accepted_rows(reasons: Iterable[str]) -> None:
    if reason := next((reason for reason in reasons if reason != MISSING_POINT_REASON), None):
        raise UserError(f"a row cannot be imported: {reason}. Correct or remove it")


def _build_sketch(config: Config, batches: Iterable[EventBatch]) -> AnySketch:
    sketch = create_empty_sketch(config)
    for events in batches:
        _require_accepted_rows(reject.reason for reject in apply_table(sketch, events, config))
    return sketch


def _subtract_late_records(
    replacement: StateReplacement, sketch: AnySketch, headers: list[CheckpointHeader], start_ms: int
) -> int:
    """Subtract the records that the workers will read although they are older than `start_ms`, and count them.

    Producers' timestamps are not in log order, so no offset separates the older records from the newer ones.
    """
    config, record_count = replacement.config, 0
    end_offsets = resolve_start_offsets(config, replacement.admin, "latest")
    for header in headers:
        required_offsets = {partition: end_offsets[partition] for partition in header.offsets}
        with closing(EventReader(config, header.shard, header.offsets)) as reader:
            reader.add_partitions(replacement.partition_count)
            for batch in read_until(reader, partial(_has_reached, reader, required_offsets)):
                if len(late_indices := np.flatnonzero(batch.records.timestamps < start_ms)):
                    apply_records(sketch, batch.records.take(late_indices), config, sign=-1)
                    record_count += len(late_indices)
    return record_count


def _has_reached(reader: EventReader, offsets: dict[int, int]) -> bool:
    return find_lagging_partition(reader.offsets, offsets) is None


def _build_table_shards(
    replacement: StateReplacement,
    batches: Iterable[EventBatch],
    headers: list[CheckpointHeader],
    hash_name: str | None,
    caught_up_at: float,
    stack: ExitStack,
) -> tuple[list[TransferShard], str | None]:
    """Return temporary shards with the rows of `batches`, and the partitioner that divided them, if any did."""
    config, partition_count = replacement.config, replacement.partition_count
    shards = [
        stack.enter_context(closing(TransferShard(config, header.lineage, header.shard, partition_count)))
        for header in headers
    ]
    layout = (
        find_key_layout(config, partition_count, hash_name)
        if min(config.shards, partition_count) > 1
        else None
    )
    for events in batches:
        assert events.ids is not None
        numbers = (
            layout.assign_shards(events.ids, config.shards) if layout else np.zeros(len(events), np.int64)
        )
        for number in np.unique(numbers):
            rejects = shards[number].apply_rows(events.take(np.flatnonzero(numbers == number)))
            _require_accepted_rows(reject.reason for reject in rejects)
    for shard, header in zip(shards, headers, strict=True):
        shard.adopt_position(
            replace(header, partitioners=layout.partitioners if layout else None), caught_up_at
        )
    return shards, layout.hash_name if layout else None
