"""Several workers on one stream, on real Kafka."""

import json
import signal
import time
from contextlib import ExitStack, closing
from itertools import pairwise

import numpy as np
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from streamproc.config import load_config
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer
from tests.worker.harness import Stream, encode_events, generate_blobs

pytestmark = pytest.mark.kafka


@pytest.fixture
def launch_extra_worker(stream, tmp_path_factory):
    """A function that launches one more worker with the stream's configuration."""
    with ExitStack() as stack:

        def launch_process():
            worker = stack.enter_context(closing(Stream(stream.broker, tmp_path_factory.mktemp("worker"))))
            worker.name = stream.name
            worker.config.write_text(stream.config.read_text())
            worker.launch_worker()
            return worker

        yield launch_process


def set_clustering_interval(stream, line):
    stream.config.write_text(stream.config.read_text().replace('every = "200ms"', line))


def insert_points(stream, start, stop, partition):
    return stream.send_records(
        "events",
        encode_events("insert", generate_blobs(stop)[start:], range(start, stop)),
        partition=partition,
    )


def assert_monotonic_history(history):
    assert [clustering["sequence"] for clustering in history] == list(range(1, len(history) + 1))
    for before, after in pairwise(history):
        assert all(after["offsets"].get(p, 0) >= offset for p, offset in before["offsets"].items())


def fetch_state_end_offsets(stream):
    config = load_config(stream.config)
    with open_scan_consumer(config) as consumer:
        return [fetch_watermarks(consumer, config.topics.state, shard)[1] for shard in range(config.shards)]


def test_query_offsets_are_reached_across_workers(stream, launch_extra_worker):
    stream.write_config(shards=2)
    set_clustering_interval(stream, 'every = "1h"')  # so that only a query can cause a checkpoint
    stream.start()
    second = launch_extra_worker()
    second.wait_until(lambda: "Reading shard" in second.read_log())
    offsets = {}
    for partition in range(3):  # the fourth stays idle
        offsets |= insert_points(stream, 100 * partition, 100 * partition + 100, partition)
    assert stream.run_query(offsets=offsets | {"3": 0})["points"] == 300

    topic, admin = stream.get_topic("events"), connection.create_admin_client(load_config(stream.config))
    admin.create_partitions([NewPartitions(topic, 6)])[topic].result()
    stream.wait_until(lambda: len(admin.list_topics(topic, 10).topics[topic].partitions) == 6)
    producer = Producer({"bootstrap.servers": stream.broker, "transactional.id": stream.name})
    producer.init_transactions(60)
    for end_transaction in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        for partition in (4, 5):
            producer.produce(topic, json.dumps({"point": [partition, 0]}), partition=partition)
        producer.flush()
        end_transaction(60)
    assert stream.run_query(offsets={"4": 4, "5": 4})["points"] == 302

    before = fetch_state_end_offsets(stream)
    refusal = stream.run_query(offsets={"0": 100, "1": 101}, timeout=0.5)["error"]
    assert "shard 1 lags: partition 1 has reached offset 100, not 101" in refusal
    assert stream.run_query(offsets=offsets)["points"] == 302
    assert fetch_state_end_offsets(stream) == before


def test_paused_leader_is_fenced_and_rejoins(stream, launch_extra_worker):
    stream.write_config(shards=2, kafka='"session.timeout.ms" = 3000\n"heartbeat.interval.ms" = 500')
    stream.start()
    second = launch_extra_worker()
    second.wait_until(lambda: "Reading shard" in second.read_log())
    leader, other = (second, stream) if "Reading shard 0" in second.read_log() else (stream, second)
    offsets = insert_points(stream, 0, 100, 0) | insert_points(stream, 100, 200, 1)
    # The other worker checkpoints at the clustering interval, although checkpoint_every is an hour.
    assert stream.wait_for_clustering(offsets)["points"] == 200

    leader.process.send_signal(signal.SIGSTOP)
    offsets |= insert_points(stream, 200, 300, 0)
    assert other.wait_for_clustering(offsets)["points"] == 300
    assignment_count = leader.read_log().count("Reading shard")
    leader.process.send_signal(signal.SIGCONT)
    leader.wait_until(lambda: leader.read_log().count("Reading shard") > assignment_count)
    assert "Lost shard 0" in leader.read_log()

    offsets |= insert_points(stream, 300, 400, 2) | insert_points(stream, 400, 500, 3)
    assert other.wait_for_clustering(offsets)["points"] == 500
    assert (leader.stop(), other.stop()) == (0, 0)
    assert_monotonic_history(stream.read_history("clusterings"))


def test_standby_publishes_after_sigkill_with_default_settings(stream, launch_extra_worker, record_property):
    stream.write_config(checkpoint_every="10s")
    set_clustering_interval(stream, "")
    stream.start()
    standby = launch_extra_worker()
    standby.wait_until(lambda: "waiting for shards" in standby.read_log())
    stream.wait_for_clustering(insert_points(stream, 0, 1000, 0))
    stream.stop(signal.SIGKILL)
    killed_at = time.monotonic()
    assert standby.wait_for_clustering(insert_points(stream, 1000, 1001, 1))["points"] == 1001
    record_property("failover_seconds", time.monotonic() - killed_at)
    assert_monotonic_history(stream.read_history("clusterings"))


def test_many_large_queries_do_not_block_publishing(stream):
    stream.start()
    stream.wait_for_clustering(insert_points(stream, 0, 20_000, 0))
    k_values = np.arange(3000) % 1000 + 3000
    stream.send_records(
        "queries", [json.dumps({"request_id": f"q{n}", "k": int(k)}).encode() for n, k in enumerate(k_values)]
    )
    stream.wait_for_record("answers", lambda record: b"ask less often" in record.value)
    assert stream.wait_for_clustering(insert_points(stream, 20_000, 21_000, 1))["points"] == 21_000
    assert "<= 65536" in stream.run_query(k=65_537)["error"]
    assert "still being solved" in stream.run_query(k=2, timeout=0.2)["error"]
