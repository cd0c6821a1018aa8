"""Window mode: a clustering covers exactly the records from its `tails` up to its `offsets`."""

import json
import time
from contextlib import closing
from datetime import datetime
from unittest.mock import Mock

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic
from msgspec.structs import replace

from streamproc.admin.export import build_merged_sketch
from streamproc.checkpoint import CheckpointHeader, StreamIdentity, WindowState
from streamproc.config import load_config, make_config
from streamproc.errors import UserError
from streamproc.interfaces import PeersUpdated, ShardAssigned, Tick
from streamproc.kafka import connection, topics
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.pipeline.modes.restore import RestoredShard, create_empty_sketch
from streamproc.pipeline.modes.window import WindowShard
from streamproc.pipeline.sketch_agent import SketchAgent
from tests.worker.harness import Stream, encode_events, generate_blobs

pytestmark = pytest.mark.kafka


def configure_window(stream, window, **settings):
    stream.write_config(top=f'mode = "window"\nwindow = "{window}"', **settings)
    return load_config(stream.config)


def write_inserts(stream, count, partition=0):
    return stream.send_records(
        "events", encode_events("insert", generate_blobs(count), range(count)), partition=partition
    )


def wait_for_point_count(stream, points):
    record = stream.wait_for_record(
        "clusterings", lambda record: json.loads(record.value)["points"] == points
    )
    return json.loads(record.value)


def assert_clusterings_are_exact(stream, config, window):
    """Assert that each clustering matches its offsets, and that no record expired early."""
    with open_scan_consumer(config) as consumer:
        topic = config.topics.events
        expiry_times = {
            (str(partition), record.offset()): record.timestamp()[1] / 1000 + window
            for partition in (0, 1)
            for record in scan_forward(
                consumer, topic, partition, *fetch_watermarks(consumer, topic, partition)
            )
            if b"insert" in record.value()
        }
    for clustering in stream.read_history("clusterings"):
        published_at = datetime.fromisoformat(clustering["time"]).timestamp()
        read_records = {
            (partition, offset): expiry_times[partition, offset]
            for partition, offset in expiry_times
            if offset < clustering["offsets"].get(partition, 0)
        }
        expired = [
            expiry_time
            for (partition, offset), expiry_time in read_records.items()
            if offset < clustering["tails"][partition]
        ]
        assert clustering["points"] == len(read_records) - len(expired)
        cutoff = datetime.fromisoformat(clustering["cutoff"]).timestamp()
        assert len(expired) == sum(
            expiry_time - window < cutoff + 0.0005 for expiry_time in read_records.values()
        )
        assert all(expiry_time <= published_at + 0.001 for expiry_time in expired)
        assert (clustering["window"], clustering["unmatched_deletes"], clustering["warnings"]) == (
            window,
            0,
            [],
        )


def test_records_expire_on_an_idle_topic(stream):
    config = configure_window(stream, "2s")
    stream.start()
    offsets = stream.send_records("events", encode_events("delete", generate_blobs(1), [0]), partition=1)
    while not stream.wait_for_clustering(offsets := offsets | write_inserts(stream, 5))["points"]:
        pass  # on a busy machine they can expire before they are published
    last = wait_for_point_count(stream, 0)
    assert (last["tails"]["0"], last["rejected"]) == (offsets["0"], 1)
    assert len(stream.read_history("rejected")) == 1
    assert_clusterings_are_exact(stream, config, 2)


def test_restart_with_another_window_length(stream):
    config = configure_window(stream, "1h")
    stream.start()
    stream.send_records("events", [b"bad"], partition=1)
    stream.wait_for_clustering(write_inserts(stream, 5) | {"1": 1})
    assert stream.stop() == 0

    def restart_worker():
        published_count = len(stream.read_history("clusterings"))
        stream.start()
        first = stream.wait_for_clustering({})
        assert stream.stop() == 0
        assert (first["sequence"], first["rejected"]) == (published_count + 1, 1)
        return first["points"], any("may lack" in warning for warning in first["warnings"])

    write_inserts(stream, 4)
    assert restart_worker() == (9, False)
    assert "from its checkpoint" in stream.read_log()
    configure_window(stream, "1ms")
    assert restart_worker() == (0, False)
    configure_window(stream, "1h")
    assert restart_worker() == (9, False)
    assert not build_merged_sketch(config).incomplete_until
    admin = connection.create_admin_client(config)
    for result in admin.delete_records([TopicPartition(config.topics.events, 0, 7)]).values():
        result.result()
    assert restart_worker() == (2, True)
    assert restart_worker() == (2, True) and "from its checkpoint" in stream.read_log()
    assert len(stream.read_history("rejected")) == 1
    exported = build_merged_sketch(config)
    assert len(exported.sketch) == 2 and exported.incomplete_until > time.time()


def test_peer_shard_expires(stream, tmp_path):
    config = configure_window(stream, "2s", shards=2)
    (tmp_path / "other").mkdir()
    with closing(Stream(stream.broker, tmp_path / "other")) as other:
        other.config.write_text(stream.config.read_text())
        stream.start()
        other.launch_worker()
        other.wait_until(lambda: "Reading shard" in other.read_log())
        for _ in range(2):  # the second time, the other worker is killed while it holds points
            wait_for_point_count(stream, 0)
            while not stream.wait_for_clustering(write_inserts(stream, 5, 0) | write_inserts(stream, 4, 1))[
                "points"
            ]:
                pass
    wait_for_point_count(stream, 0)
    assert_clusterings_are_exact(stream, config, 2)


@pytest.mark.parametrize(("delay_seconds", "is_published"), [(-600, True), (600, False)])
def test_peer_shard_with_expired_records_blocks_publishing(delay_seconds, is_published):
    settings = {"name": "w", "mode": "window", "window": "1h", "shards": 2, "points": {"dim": 2}}
    config = make_config(settings | {"clustering": {"every": "0.001ms"}})
    identity = StreamIdentity("", window=3600)
    cutoff = time.time() - 3600 - delay_seconds
    own, peer = (
        RestoredShard(
            CheckpointHeader(identity, number, {}, 0, WindowState({}, None), cutoff=cutoff),
            create_empty_sketch(config),
        )
        for number in range(2)
    )
    agent = SketchAgent(config, Mock(), None, shard_count=2, scheduled=True)
    (takeover,) = agent.handle_message(ShardAssigned(WindowShard(config, own, Mock())))
    takeover.done.set_result(None)
    agent.handle_message(PeersUpdated({1: peer}))
    assert bool(agent.handle_message(Tick())) == is_published


def test_size_limited_topic_requires_accept_missing_history(stream):
    config = configure_window(stream, "1h")
    settings = {"message.timestamp.type": "LogAppendTime", "retention.bytes": "1000000"}
    admin = connection.create_admin_client(config)
    admin.create_topics([NewTopic(config.topics.events, 1, config=settings)])[config.topics.events].result()
    with pytest.raises(UserError, match=r"set retention\.bytes=-1"):
        topics.prepare_topics(config)
    topics.prepare_topics(replace(config, accept_missing_history=True))


def test_unsuitable_topic_error_names_the_setting(stream):
    topics.prepare_topics(configure_window(stream, "1h"))
    with pytest.raises(UserError, match=r"set retention\.ms="):
        topics.prepare_topics(configure_window(stream, "30d"))
