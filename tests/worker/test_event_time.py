"""Expiry on a real broker: at each cutoff, the sketch equals one that is built offline."""

import json
import time
from contextlib import ExitStack, closing
from datetime import datetime

import numpy as np
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from sketches import Sketch
from streamproc.checkpoint import StreamIdentity
from streamproc.config import load_config
from streamproc.interfaces import ShardRebuildError
from streamproc.kafka import connection, topics
from streamproc.pipeline.consumers import expiry
from streamproc.pipeline.consumers.events import read_until
from streamproc.pipeline.consumers.window import PRODUCER_TIMESTAMPS_REASON, WindowReader
from streamproc.pipeline.modes.restore import RestoredShard, load_shard
from streamproc.pipeline.modes.window_factory import open_window_shard
from tests.worker.harness import Stream

pytestmark = pytest.mark.kafka

IDENTITY = StreamIdentity("", window=3600)


def create_stream(stream, top, partition_count, topic_settings=(), **settings):
    stream.write_config(top=top, **settings)
    config = load_config(stream.config)
    admin = connection.create_admin_client(config)
    topic = NewTopic(config.topics.events, partition_count, config=dict(topic_settings))
    admin.create_topics([topic])[topic.topic].result()
    topics.wait_for_leaders(admin, [topic.topic])
    return config, admin


def write_records(config, records):
    """Write records, given as options of `produce`. Return (partition, offset, timestamp) for each."""
    producer, written = connection.create_producer(config, {}), {}  # idempotent, so retries keep the order
    for index, options in enumerate(records):

        def store_position(error, message, index=index):
            assert error is None
            written[index] = message.partition(), message.offset(), message.timestamp()[1]

        producer.produce(config.topics.events, on_delivery=store_position, **options)
    assert producer.flush(60) == 0
    return np.array([written[index] for index in range(len(written))])


def get_end_offsets(positions):
    return {partition: offset + 1 for partition, offset, _ in positions.tolist()}


def build_sketch(ids):
    sketch = Sketch(2)
    sketch.insert(np.column_stack([ids, ids]), ids)
    return sketch


def encode_row(id_, **fields):
    return json.dumps({"id": id_, "point": [id_, id_], **fields})


def open_shard(stack, config, admin, partition_count, cutoff_ms, restored=None, **options):
    restored = restored or load_shard(config, IDENTITY, 0, None)
    options = {"index_directory": None, "rebuild_reason": None} | options
    shard, reader, _ = open_window_shard(
        config, IDENTITY, restored, stack, admin=admin, cutoff_ms=cutoff_ms, **options
    )
    reader.add_partitions(partition_count)
    return shard, reader


def advance_shard(shard, reader, end_offsets, cutoff_ms):
    shard.advance_cutoff(cutoff_ms)
    expected_state = end_offsets, cutoff_ms / 1000
    for batch in read_until(reader, lambda: (shard.offsets, shard.create_header().cutoff) == expected_state):
        shard.apply_batch(batch)


@pytest.mark.parametrize("records_table", ["", '[records]\ntimestamp = "ts"'])
def test_window_by_producer_timestamps(stream, tmp_path, records_table):
    config, admin = create_stream(stream, f'mode = "window"\nwindow = "1h"\n{records_table}', 12)
    start_ms = round(1000 * time.time()) - 7_200_000
    ids = np.arange(1200)
    timestamps = start_ms + 5000 * ids + np.random.default_rng(0).integers(-300_000, 300_000, len(ids))
    timestamps[900] = start_ms + (10**11 if records_table else 9_000_000)  # the broker allows an hour ahead

    def write_rows(rows):
        return write_records(
            config,
            (
                {"value": encode_row(id_, ts=timestamp), "partition": id_ % 12}
                | ({} if records_table else {"timestamp": timestamp})
                for id_, timestamp in zip(ids[rows].tolist(), timestamps[rows].tolist(), strict=True)
            ),
        )

    end_offsets = get_end_offsets(write_rows(slice(600)))
    for result in admin.delete_records([TopicPartition(config.topics.events, 0, 2)]).values():
        result.result()
    cutoff_ms, index_directory = int(timestamps[300]), tmp_path / "index"
    with ExitStack() as stack:
        shard, reader = open_shard(stack, config, admin, 12, cutoff_ms, index_directory=index_directory)
        advance_shard(shard, reader, end_offsets, cutoff_ms)
        assert shard.sketch.to_bytes() == build_sketch(ids[:600][timestamps[:600] > cutoff_ms]).to_bytes()
        cutoff_ms = int(timestamps[:600].max())  # some of the next rows are late
        advance_shard(shard, reader, end_offsets, cutoff_ms)
        first_end_offsets, end_offsets = end_offsets, get_end_offsets(write_rows(slice(600, None)))
        advance_shard(shard, reader, end_offsets, cutoff_ms)
        assert shard.sketch.to_bytes() == build_sketch(ids[timestamps > cutoff_ms]).to_bytes()
        restored = RestoredShard(shard.create_header(), shard.sketch)
    assert not list(index_directory.glob("copy-*"))
    assert all(restored.header.span.tails[partition] >= end for partition, end in first_end_offsets.items())
    with ExitStack() as stack:
        shard, reader = open_shard(stack, config, admin, 12, cutoff_ms - 1000, restored)
        advance_shard(shard, reader, end_offsets, cutoff_ms)
        assert shard.sketch == restored.sketch
        advance_shard(shard, reader, end_offsets, start_ms + 8_000_000)
        assert shard.sketch == build_sketch([900])


def test_second_read_uses_one_consumer_and_bounded_buffers(stream, monkeypatch):
    settings = {"message.timestamp.type": "LogAppendTime"}
    config, admin = create_stream(stream, 'mode = "window"\nwindow = "1h"', 24, settings)
    rounds = [range(start, start + 4800) for start in range(0, 14_400, 4800)]
    positions = np.concatenate(
        [
            write_records(config, ({"value": encode_row(i), "partition": i % 24} for i in ids))
            for ids in rounds
        ]
    )
    monkeypatch.setattr(expiry, "MIN_BUFFER_BYTES", 16_000)  # about 50 of a partition's 600 records
    monkeypatch.setattr(expiry, "TOTAL_BUFFER_BYTES", 0)
    consumers, create_consumer = [], connection.create_consumer
    monkeypatch.setattr(
        connection, "create_consumer", lambda *args: consumers.append(1) or create_consumer(*args)
    )
    with ExitStack() as stack:
        shard, reader = open_shard(stack, config, admin, 24, 1)
        assert isinstance(reader, WindowReader) and len(consumers) == 2
        for cutoff_ms in [1, *np.sort(positions[:, 2])[[3000, 7000, -1]].tolist()]:
            advance_shard(shard, reader, get_end_offsets(positions), cutoff_ms)
            assert shard.sketch == build_sketch(np.flatnonzero(positions[:, 2] > cutoff_ms))


def test_producer_timestamps_make_an_index_free_window_use_an_index(stream):
    config, admin = create_stream(stream, 'mode = "window"\nwindow = "1h"', 1)
    now_ms = round(1000 * time.time())
    write_records(config, ({"value": encode_row(i), "timestamp": now_ms - 1000 * i} for i in range(3)))
    with closing(WindowReader(config, 0, {}, None, now_ms - 1500)) as reader:
        reader.add_partitions(1)
        with pytest.raises(ShardRebuildError, match=PRODUCER_TIMESTAMPS_REASON):
            list(read_until(reader, lambda: False))
    with ExitStack() as stack:
        shard, reader = open_shard(
            stack, config, admin, 1, now_ms - 1500, rebuild_reason=PRODUCER_TIMESTAMPS_REASON
        )
        advance_shard(shard, reader, {0: 3}, now_ms - 1500)
        assert shard.sketch == build_sketch([0, 1])


def test_two_workers_publish_a_table_at_one_cutoff(stream, tmp_path):
    config, _ = create_stream(stream, 'mode = "table"\nwindow = "1m"', 4, shards=2)
    (tmp_path / "other").mkdir()
    with closing(Stream(stream.broker, tmp_path / "other")) as other:
        other.config.write_text(stream.config.read_text())
        stream.start()
        other.launch_worker()
        other.wait_until(lambda: "Reading shard" in other.read_log())
        rng = np.random.default_rng(0)
        ids, is_deletion = rng.integers(300, size=1000).tolist(), rng.random(1000) < 0.2
        timestamps = round(1000 * time.time()) + rng.integers(-62_000, -54_000, 1000)
        ids[0], is_deletion[0], timestamps[0] = 999, False, timestamps[0] + 1_800_000
        positions = write_records(
            config,
            (
                {"key": str(id_), "value": None if is_deleted else encode_row(id_), "timestamp": timestamp}
                for id_, is_deleted, timestamp in zip(ids, is_deletion, timestamps.tolist(), strict=True)
            ),
        )
        end_offsets = {str(partition): end for partition, end in get_end_offsets(positions).items()}
        while stream.wait_for_clustering(end_offsets)["points"] > 1:
            pass
    cutoffs = []
    for clustering in stream.read_history("clusterings"):
        cutoffs.append(round(1000 * datetime.fromisoformat(clustering["cutoff"]).timestamp()))
        latest_rows = {
            ids[row]: row
            for row in timestamps.argsort(kind="stable")
            if positions[row, 1] < clustering["offsets"].get(str(positions[row, 0]), 0)
        }
        rows = list(latest_rows.values())
        assert clustering["points"] == np.sum(~is_deletion[rows] & (timestamps[rows] > cutoffs[-1]))
    assert cutoffs == sorted(cutoffs) and clustering["points"] == 1
