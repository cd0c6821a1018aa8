"""Helpers for the tests of table mode."""

import json

from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity
from streamproc.config import load_config, make_config
from streamproc.interfaces import ShardBatch
from streamproc.kafka import connection, topics
from streamproc.pipeline.modes.table import TableShard

CONFIG = make_config({"name": "t", "mode": "table", "points": {"dim": 2}, "clustering": {"k": 8}})
IDENTITY = StreamIdentity("")
POINT = b'{"point": [1, 1]}'


def configure_table(stream, partition_count=None, topic_settings=(), top="", **settings):
    """Write a table mode configuration. With `partition_count`, also create the events topic."""
    stream.write_config(top=f'mode = "table"\n{top}', **settings)
    config = load_config(stream.config)
    if partition_count:
        admin = connection.create_admin_client(config)
        topic = NewTopic(config.topics.events, partition_count, config=dict(topic_settings))
        admin.create_topics([topic])[topic.topic].result()
        topics.wait_for_leaders(admin, [topic.topic])
    return config


def write_points(stream, points_by_id):
    """Write one keyed record for each id: an upsert, or a tombstone for None. Return the end offsets."""
    offsets = {}
    for point_id, point in points_by_id.items():
        value = point and json.dumps({"point": point}).encode()
        offsets |= stream.send_records("events", [value], key=str(point_id).encode())
    return offsets


def delete_events(config, end_offset, partition=0):
    admin = connection.create_admin_client(config)
    (future,) = admin.delete_records([TopicPartition(config.topics.events, partition, end_offset)]).values()
    future.result()


def get_centers(clustering):
    return sorted(cluster["center"] for cluster in clustering["clusters"])


def open_temporary_shard(config=CONFIG, partition_count=1, is_compacted=False):
    shard = TableShard(config, IDENTITY, 0, None, partition_count)
    shard.set_cleanup_policy(is_compacted)
    return shard


def apply_keyed(shard, keys, values=None, partitions=None):
    """Apply records whose offsets count from 0, and return the rejects."""
    records = RecordBatch(values or [POINT] * len(keys), keys, partitions=partitions)
    return shard.apply_batch(ShardBatch(0, records, {}))
