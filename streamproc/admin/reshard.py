"""Changing the number of shards without a replay.

Only the sum of the shards' sketches is meaningful. The new shard 0 therefore takes the whole sum and the count of
rejected records. The other shards start empty, each at the offsets that the sum covers in its own partitions.

1. Save the sum in a staging topic, and read it back. No worker starts while that topic exists.
2. Recreate the state topic, with one partition for each new shard.
3. Save the new shards.
4. Read them back, verify that no worker has started, and delete the staging topic.

Until step 1 is complete, the state topic is unchanged. After it, every run starts from the staged sum, so
steps 2 to 4 can be repeated any number of times, also with another number of shards.

A table's index and a window's start offsets cannot be divided that way. In those modes steps 1 and 3 save nothing,
and the workers rebuild their shards from the events topic. If that topic cannot rebuild a table, step 1 saves the
rows of its changelog, and step 3 writes them to a new changelog.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import msgspec
from confluent_kafka.admin import AdminClient

from streamproc.admin.export import MergedShards, load_shards, merge_shards
from streamproc.admin.maintenance import (
    acquire_state_lock,
    clone_topic,
    delete_topic,
    require_no_workers,
    save_checkpoint,
    save_table,
)
from streamproc.admin.reshard_table import StagedTable
from streamproc.checkpoint import CheckpointHeader, StreamIdentity, select_shard_offsets
from streamproc.client.connection import ConnectionPool
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka import connection, topics
from streamproc.pipeline.modes.restore import RestoredShard, create_empty_sketch
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.persistence.topic_store import TopicStore


class ReshardResult(NamedTuple):
    point_count: int | None  # None if the workers will rebuild the shards
    partition_count: int  # of the events topic


def reshard_stream(config: Config, shard_count: int) -> ReshardResult | None:
    """Change the stream to `shard_count` shards. Return None if it has that many already.

    `config.shards` is not used, so that setting can be changed before or after.

    Raises:
        UserError: Workers or another reshard are running, the shards could not be rebuilt, or Kafka failed.
    """
    with connection.translate_kafka_errors(config), closing(ConnectionPool(config)) as pool:
        admin, cluster = topics.connect_to_cluster(config)
        topics.get_partition_count(cluster, config.topics.events)  # the lock needs that topic
        with acquire_state_lock(pool) as require_lock, ExitStack() as stack:
            return _run_steps(pool, admin, shard_count, require_lock, stack)


def _run_steps(
    pool: ConnectionPool,
    admin: AdminClient,
    shard_count: int,
    require_lock: Callable[[], None],
    stack: ExitStack,
) -> ReshardResult | None:
    def require_exclusive_access() -> None:
        require_lock()
        require_no_workers(pool)

    config = pool.config
    transfers_sketch = config.mode_traits.resumes_from_checkpoint
    staging_config = topics.get_staging_config(config)
    state_topic, staging_topic = config.topics.state, staging_config.topics.state
    old_state_info = pool.describe_topic(state_topic)
    cluster = admin.list_topics(timeout=connection.REQUEST_TIMEOUT_SECONDS)
    topics.require_no_restore(config, cluster)
    partition_count = topics.get_partition_count(cluster, config.topics.events)
    has_changelog = config.mode_traits.requires_ids and config.topics.changelog in cluster.topics
    changelog_info = pool.describe_topic(config.topics.changelog) if has_changelog else None
    is_resumed = staging_topic in cluster.topics
    if not is_resumed and topics.get_partition_count(cluster, state_topic) == shard_count:
        return None
    require_exclusive_access()
    identity = topics.fetch_stream_identity(config, admin, cluster)

    table, table_shards = StagedTable(config, stack), None
    if not transfers_sketch:
        if config.mode_traits.requires_ids:
            table_shards = table.prepare_shards(
                admin, cluster, msgspec.structs.replace(identity, shards=shard_count)
            )
            require_exclusive_access()
        if not is_resumed:
            clone_topic(admin, cluster, state_topic, staging_topic, 1)
        table.write_staging_topic()
    elif not is_resumed or TopicStore(staging_config).load(0) is None:
        old_shard_count = topics.get_partition_count(cluster, state_topic)
        merged = merge_shards(config, load_shards(config, identity, old_shard_count))
        require_exclusive_access()
        clone_topic(admin, cluster, state_topic, staging_topic, 1)
        _save_shards(staging_config, identity, merged, 1, require_lock)
    merged = merge_shards(config, load_shards(staging_config, identity, 1) if transfers_sketch else ())
    staging_info = pool.describe_topic(staging_topic)

    require_exclusive_access()
    if changelog_info is not None:
        delete_topic(pool, changelog_info)
    delete_topic(pool, old_state_info)
    clone_topic(
        admin, topics.wait_for_leaders(admin, [staging_topic]), staging_topic, state_topic, shard_count
    )
    if transfers_sketch:
        _save_shards(config, identity, merged, shard_count, require_lock)
    elif table_shards is not None:
        merged = merge_shards(config, _save_tables(config, admin, shard_count, table_shards, require_lock))

    # A worker that started before the staging topic existed is now in the group, or has written a checkpoint.
    require_exclusive_access()
    if merge_shards(config, load_shards(config, identity, shard_count)) != merged:
        raise UserError(
            f"a worker wrote to {state_topic} during the reshard. Stop them all and run this again"
        )
    delete_topic(pool, staging_info)
    return ReshardResult(
        max(merged.sketch.count, 0) if transfers_sketch or table_shards else None, partition_count
    )


def _save_tables(
    config: Config,
    admin: AdminClient,
    shard_count: int,
    shards: Iterable[TableShard],
    require_lock: Callable[[], None],
) -> Iterator[RestoredShard]:
    for shard in shards:
        require_lock()
        save_table(msgspec.structs.replace(config, shards=shard_count), admin, shard)
        yield RestoredShard(shard.create_header(), shard.sketch)


def _save_shards(
    config: Config,
    identity: StreamIdentity,
    merged: MergedShards,
    shard_count: int,
    require_lock: Callable[[], None],
) -> None:
    identity = msgspec.structs.replace(identity, shards=shard_count)
    for number in range(shard_count):
        offsets = select_shard_offsets(merged.offsets, number, shard_count)
        sketch = create_empty_sketch(config) if number else merged.sketch
        rejected_count = 0 if number else merged.rejected_count
        header = CheckpointHeader(identity, number, offsets, rejected_count, import_id=merged.import_id)
        require_lock()
        save_checkpoint(config, header, sketch)
