"""Rebuilds a table's shards from a backup, also for another number of shards or partitions."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sketches.table.stream_store import RecordBlock
from streamproc.admin.backup_format import BackupReader
from streamproc.admin.key_layout import find_key_layout
from streamproc.checkpoint import CheckpointHeader
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.pipeline.modes.partitioning import find_common_partitioners
from streamproc.pipeline.modes.table_transfer import TransferShard


def load_table_shards(
    config: Config,
    backup: BackupReader,
    headers: list[CheckpointHeader],
    partition_count: int,
    caught_up_at: float,
    stack: ExitStack,
) -> Iterator[TransferShard]:
    """Return the shards that hold the rows of `backup`. Every refusal is raised before this returns.

    Args:
        config: The stream's configuration.
        backup: A backup of a table with the same record settings.
        headers: The position of each new shard.
        partition_count: The number of partitions of the events topic.
        caught_up_at: The Unix time at which the rows were current.
        stack: Receives the resources to close after the iteration.

    Raises:
        UserError: Rows would have to move between shards, and their new shards are unknown.
    """
    manifest = backup.manifest

    def open_shard(header: CheckpointHeader) -> closing[TransferShard]:
        return closing(TransferShard(config, header.lineage, header.shard, partition_count))

    def generate_unchanged_shards() -> Generator[TransferShard]:
        for header, entry in zip(headers, manifest.shards, strict=True):
            with open_shard(header) as shard:
                shard.load_index(entry.index_metadata, backup.read_blocks(entry.blocks))
                shard.adopt_position(header, caught_up_at)
                yield shard

    if len(headers) == len(manifest.shards) and (
        len(headers) == 1 or partition_count == manifest.partition_count
    ):
        return stack.enter_context(closing(generate_unchanged_shards()))

    shards = [stack.enter_context(open_shard(header)) for header in headers]
    latest_entry = max(manifest.shards, key=lambda entry: entry.header.cutoff or 0)  # expiry cannot be undone
    for shard in shards:
        shard.load_index(latest_entry.index_metadata, ())
    saved_names = find_common_partitioners(entry.header for entry in manifest.shards)
    layout = None
    for block, ids in _decode_blocks(backup, shards[0]):
        numbers, is_unplaced = np.zeros(len(ids), np.int64), np.asarray(ids.is_null())
        if len(shards) > 1 and partition_count > 1:
            layout = layout or find_key_layout(config, partition_count, None, saved_names)
            numbers[~is_unplaced] = layout.assign_shards(ids.drop_null(), len(shards))
        for shard in shards:
            if len(rows := np.flatnonzero(is_unplaced | (numbers == shard.number))):
                shard.load_rows(block, rows)
    for shard, header in zip(shards, headers, strict=True):
        partitioners = layout.partitioners if layout else header.partitioners
        shard.adopt_position(replace(header, partitioners=partitioners), caught_up_at)
    return iter(shards)


def _decode_blocks(backup: BackupReader, shard: TransferShard) -> Iterator[tuple[RecordBlock, pa.Array]]:
    manifest = backup.manifest
    for entry in manifest.shards:
        for data in backup.read_blocks(entry.blocks):
            try:
                yield shard.decode_block(data, entry.index_metadata)
            except UserError as error:
                raise UserError(
                    f"the rows cannot move to other shards: {error}. Keep shards = {len(manifest.shards)} and "
                    f"{manifest.partition_count} partitions, or run `streamproc import --replace` on a snapshot of "
                    "the table, with the new settings"
                ) from None
