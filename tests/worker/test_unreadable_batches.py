"""Record batches that the Kafka client cannot decompress, or whose checksum is wrong."""

import time
from contextlib import closing

import pytest
from confluent_kafka import Producer

from streamproc.config import load_config
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.consumers.queries import QueryReader
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import ShardFactory
from tests.conftest import run_local_kafka
from tests.worker.harness import TIMEOUT_SECONDS, Stream
from tests.worker.java import require_java

pytestmark = pytest.mark.kafka

POINT = b'{"point": [1.5, 1]}'
OVERSIZED_BYTES = 120_000_000  # librdkafka decompresses at most 100 MB by default


def write_batch(stream, role, values, compression="zstd"):
    """Write `values` to partition 0 as a single record batch."""
    settings = {"compression.type": compression, "linger.ms": 10_000}
    limits = dict.fromkeys(["message.max.bytes", "batch.size"], 2 * OVERSIZED_BYTES)
    producer = Producer({"bootstrap.servers": stream.broker} | settings | limits)
    producer.list_topics(stream.get_topic(role), TIMEOUT_SECONDS)
    for value in values:
        producer.produce(stream.get_topic(role), value, partition=0)
    assert producer.flush(TIMEOUT_SECONDS) == 0


def read_shard_until(config, is_done):
    """Apply batches until `is_done(shard)`, and return the shard and its rejects."""
    assigned, reader = ShardFactory(config, prepare_topics(config), TopicStore(config)).acquire_shard(0)
    shard, rejected, deadline = assigned.shard, [], time.monotonic() + TIMEOUT_SECONDS
    with closing(reader):
        while not is_done(shard):
            assert time.monotonic() < deadline
            if batch := reader.read_batch(0.05):
                rejected += shard.apply_batch(batch)
    return shard, rejected


def test_worker_rejects_a_batch_that_expands_beyond_the_limit(stream):
    stream.start()
    write_batch(stream, "events", [POINT])
    write_batch(stream, "events", [POINT, bytes(OVERSIZED_BYTES), POINT, POINT, POINT])
    clustering = stream.wait_for_clustering(stream.send_records("events", [POINT], partition=0))
    assert (clustering["points"], clustering["rejected"]) == (2, 5)
    assert stream.stop() == 0
    (reject,) = stream.read_history("rejected")
    assert reject["offset"] == 1 and "offsets 1 to 5" in reject["reason"]


def test_query_reader_skips_an_oversized_batch(stream):
    config = load_config(stream.config)
    prepare_topics(config)
    write_batch(stream, "queries", [bytes(OVERSIZED_BYTES)])
    stream.send_records("queries", [b'{"request_id": "next"}'])
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with closing(QueryReader(config, None)) as reader:
        while not (queries := reader.read_queries()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert [query.request_id for query in queries] == ["next"]


def test_window_expires_past_an_oversized_batch(stream):
    stream.write_config(top='mode = "window"\nwindow = "1h"')
    config = load_config(stream.config)
    prepare_topics(config)
    for value in (POINT, bytes(OVERSIZED_BYTES), POINT):
        write_batch(stream, "events", [value])

    def has_expired(shard):
        if shard.offsets.get(0) == 3:
            shard.advance_cutoff(round(1000 * time.time()))
        return shard.offsets and shard.create_header().span.tails[0] == 3

    shard, rejected = read_shard_until(config, has_expired)
    assert (shard.sketch.count, [reject.offset for reject in rejected]) == (0, [1])


def test_batch_altered_on_the_brokers_disk_is_rejected(tmp_path):
    require_java()
    with run_local_kafka(tmp_path) as address, closing(Stream(address, tmp_path)) as stream:
        config = load_config(stream.config)
        prepare_topics(config)
        for values in ([b'{"point": [2, 2]}'], [POINT, POINT], [b'{"point": [3, 3]}']):
            write_batch(stream, "events", values, "none")
        (segment,) = tmp_path.rglob(f"{config.topics.events}-0/*.log")
        with segment.open("r+b") as file:
            file.seek(file.read().index(b"1.5"))
            file.write(b"9")
        shard, (reject,) = read_shard_until(config, lambda shard: shard.offsets.get(0) == 4)
    assert sorted(shard.sketch.coreset().points.tolist()) == [[2, 2], [3, 3]]
    assert (shard.rejected_count, reject.offset) == (2, 1) and "CRC32C" in reject.reason
