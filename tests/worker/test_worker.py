"""The worker, end to end on real Kafka."""

import json
import signal
import socket
import threading

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions
from confluent_kafka.cimpl import OFFSET_END, TopicPartition

from sketches import Coreset, Sketch
from streamproc.config import load_config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.worker import run_worker
from tests.worker.harness import Stream, encode_events, generate_blobs


def load_checkpoint(stream, shard=0):
    return TopicStore(load_config(stream.config)).load(shard)


def build_offline_sketch(points, ids):
    sketch = Sketch(dim=points.shape[1])
    sketch.insert(points, ids=ids)
    return sketch


def encode_arrow_frame(op, points, ids):
    column = pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])
    table = pa.table({"op": [op] * len(ids), "id": ids, "point": column})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.kafka
def test_clustering_covers_only_the_live_points(stream):
    points, ids = generate_blobs(40_000, groups=16), np.arange(40_000)
    is_deleted = points[:, 0] < 0
    stream.start()
    offsets = stream.send_records(
        "events",
        encode_events("insert", points, ids) + encode_events("delete", points[is_deleted], ids[is_deleted]),
    )
    clustering = stream.wait_for_clustering(offsets)

    live_coreset = Coreset(points[~is_deleted], np.ones((~is_deleted).sum()))
    best_cost = min(live_coreset.cluster(8, seed=seed).cost for seed in range(3))
    centers = np.array([cluster["center"] for cluster in clustering["clusters"]])
    cost = np.linalg.norm(points[~is_deleted, None] - centers, axis=2).min(axis=1).sum()
    assert clustering["points"] == (~is_deleted).sum()
    assert cost <= 1.01 * best_cost
    assert clustering["cost"] == pytest.approx(cost, rel=0.03)
    assert (clustering["stream"], clustering["k"], clustering["warnings"]) == (stream.name, 8, [])

    assert stream.stop() == 0
    assert (
        load_checkpoint(stream).sketch
        == build_offline_sketch(points[~is_deleted], ids[~is_deleted]).to_bytes()
    )
    # A busy machine can cause warnings, but no errors.
    assert "Traceback" not in stream.read_log() and "ERROR" not in stream.read_log()
    assert {path.name for path in stream.directory.iterdir()} == {"streamproc.toml", "worker.log"}


@pytest.mark.kafka
def test_sigkill_loses_and_duplicates_no_event(stream):
    points, ids = generate_blobs(30_000), np.arange(30_000)
    stream.write_config(checkpoint_every="200ms")
    stream.start()
    offsets = stream.send_records(
        "events", [b"not json", *encode_events("insert", points[:10_000], ids[:10_000])]
    )
    stream.wait_until(
        lambda: (last := load_checkpoint(stream)) and sum(last.header.offsets.values()) == 10_001
    )
    assert stream.stop(signal.SIGKILL) == -signal.SIGKILL

    # This worker publishes what it reads, and is killed before it has saved any of it.
    stream.write_config(checkpoint_every="1h")
    stream.start()
    assert "from its checkpoint, 0 records behind" in stream.read_log()
    offsets |= stream.send_records("events", encode_events("insert", points[10_000:], ids[10_000:]))
    before = stream.wait_for_clustering(offsets)
    stream.stop(signal.SIGKILL)

    offsets |= stream.send_records("events", encode_events("delete", points[::3], ids[::3]))
    stream.start()
    assert "from its checkpoint, 30,000 records behind" in stream.read_log()
    after = stream.wait_for_clustering(offsets)
    assert stream.stop() == 0

    live = ids % 3 > 0
    assert load_checkpoint(stream).sketch == build_offline_sketch(points[live], ids[live]).to_bytes()
    assert (after["points"], after["rejected"]) == (20_000, 1)
    assert after["sequence"] > before["sequence"]
    history = stream.read_history("clusterings")
    assert [record["sequence"] for record in history] == list(range(1, len(history) + 1))
    offset_sums = [sum(record["offsets"].values()) for record in history]
    assert offset_sums == sorted(offset_sums)


@pytest.mark.kafka
def test_invalid_records_are_rejected_with_their_offsets(stream):
    valid_events = encode_events("insert", generate_blobs(3), range(3))
    invalid_events = [b'{"point": [1, 2', b'{"point": [1, 2, 3]}', b'{"point": [NaN, 1]}', b"\xff\x00", b""]
    stream.start()
    offsets = stream.send_records(
        "events",
        [valid_events[0], *invalid_events[:2], valid_events[1], *invalid_events[2:], valid_events[2]],
        partition=2,
    )
    clustering = stream.wait_for_clustering(offsets)
    assert (clustering["points"], clustering["rejected"], clustering["exact"]) == (3, 5, True)
    assert stream.stop() == 0

    rejected = stream.read_history("rejected")
    assert [(record["partition"], record["offset"]) for record in rejected] == [
        (2, offset) for offset in (1, 2, 4, 5, 6)
    ]
    assert all(record["reason"] for record in rejected)
    assert rejected[1]["value"] == invalid_events[1].decode()
    assert load_checkpoint(stream).sketch == build_offline_sketch(generate_blobs(3), np.arange(3)).to_bytes()


@pytest.mark.kafka
def test_queries_are_answered_or_refused(stream):
    prepare_topics(load_config(stream.config))
    stream.send_records("queries", [b'{"request_id": "before the worker"}'])
    stream.start()
    empty = stream.wait_for_answer("before the worker")
    assert (empty["points"], empty["clusters"], empty["cost"], empty["k"]) == (0, [], 0, 8)

    # A query for events that are not written yet waits for them, and does not block other queries.
    stream.send_records(
        "queries", [b'{"request_id": "early", "k": 3, "objective": "k-means", "offsets": {"1": 500}}']
    )
    assert stream.run_query()["points"] == 0
    stream.send_records("events", encode_events("insert", generate_blobs(500), range(500)), partition=1)
    early = stream.wait_for_answer("early")
    assert (early["points"], early["objective"], len(early["clusters"])) == (500, "k-means", 3)
    assert sum(cluster["size"] for cluster in early["clusters"]) == 500

    assert "$.k" in stream.run_query(k=0)["error"]
    assert "k-mean" in stream.run_query(objective="k-mean")["error"]
    stream.send_records("queries", [b"{"], key=b"broken")
    assert "invalid query" in stream.wait_for_answer("broken")["error"]
    assert len(stream.wait_for_clustering({"1": 500})["clusters"]) == 8

    # An offset that only a transaction's marker reaches is covered too, and aborted events don't count.
    producer = Producer({"bootstrap.servers": stream.broker, "transactional.id": stream.name})
    producer.init_transactions(60)
    for end_transaction in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        producer.produce(stream.get_topic("events"), b'{"point": [1, 2]}', partition=3)
        producer.flush()
        end_transaction(60)
    assert stream.run_query(offsets={"3": 4})["points"] == 501


@pytest.mark.kafka
def test_arrow_frames_and_json_over_several_shards(stream):
    points, ids = generate_blobs(60_000), np.arange(60_000)
    stream.write_config(shards=2)
    stream.start()
    offsets = {}
    for partition, part in enumerate(np.array_split(ids, 4)):
        offsets |= stream.send_records(
            "events", [encode_arrow_frame("insert", points[part], part)], partition=partition
        )
    # These deletions reach shard 1, and their insertions shard 0.
    offsets |= stream.send_records(
        "events", [encode_arrow_frame("delete", points[:9000], ids[:9000])], partition=1
    )
    offsets |= stream.send_records(
        "events", encode_events("delete", points[9000:10_000], ids[9000:10_000]), partition=3
    )

    admin = connection.create_admin_client(load_config(stream.config))
    admin.create_partitions([NewPartitions(stream.get_topic("events"), 5)])[
        stream.get_topic("events")
    ].result()
    stream.wait_until(lambda: stream.run_query()["offsets"].get("4") == 0)

    clustering = stream.wait_for_clustering(offsets)
    assert (clustering["points"], clustering["unmatched_deletes"]) == (50_000, 0)
    assert stream.stop() == 0
    even, odd = load_checkpoint(stream, 0), load_checkpoint(stream, 1)
    assert (set(even.header.offsets), set(odd.header.offsets)) == ({0, 2, 4}, {1, 3})
    total = Sketch.from_bytes(even.sketch) + Sketch.from_bytes(odd.sketch)
    assert total.to_bytes() == build_offline_sketch(points[10_000:], ids[10_000:]).to_bytes()


@pytest.mark.kafka
def test_unusable_checkpoint_stops_the_worker(stream):
    stream.start()
    stream.wait_for_clustering(
        stream.send_records("events", encode_events("insert", generate_blobs(10), range(10)), partition=0)
    )
    assert stream.stop() == 0
    before = load_checkpoint(stream)

    stream.write_config(points="dim = 2\nseed = 1")
    assert "other settings under [points]" in stream.read_startup_error()
    stream.write_config(shards=2)
    assert "Set shards = 1" in stream.read_startup_error()

    stream.write_config()
    topic, admin = stream.get_topic("events"), connection.create_admin_client(load_config(stream.config))
    stream.send_records("events", encode_events("insert", generate_blobs(5), range(10, 15)), partition=0)
    for result in admin.delete_records([TopicPartition(topic, 0, OFFSET_END)]).values():
        result.result()
    message = stream.read_startup_error()
    assert "starts at offset 15, and 10 is needed" in message and "delete the topic" not in message

    admin.delete_topics([topic])[topic].result()
    message = stream.read_startup_error()
    assert "deleted and created again" in message and "delete the topic" not in message
    assert load_checkpoint(stream) == before


def test_unreachable_broker_is_reported_and_retried(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_SECONDS", 0.5)
    stop = threading.Event()
    monkeypatch.setattr(stop, "wait", lambda _: "Connection refused" in caplog.text and stop.set())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # reserved, but not listening
        stream = Stream(f"127.0.0.1:{closed.getsockname()[1]}", tmp_path)
        run_worker(load_config(stream.config), stop)
        assert f"s more: cannot reach Kafka at {stream.broker}" in caplog.text

        monkeypatch.setattr("streamproc.worker.STARTUP_TIMEOUT_SECONDS", 0)
        with pytest.raises(UserError, match="cannot reach Kafka"):
            run_worker(load_config(stream.config), threading.Event())

        stream.write_config(kafka='"no.such.property" = "hunter2"')
        message = stream.read_startup_error()
        assert "no.such.property" in message and "hunter2" not in message


@pytest.mark.kafka
def test_standby_resumes_from_the_checkpoint(stream, tmp_path_factory):
    stream.start()
    standby = Stream(stream.broker, tmp_path_factory.mktemp("standby"))
    standby.name = stream.name
    standby.write_config()
    try:
        standby.launch_worker()
        standby.wait_until(lambda: "waiting for shards" in standby.read_log())
        before = stream.wait_for_clustering(
            stream.send_records("events", encode_events("insert", generate_blobs(100), range(100)))
        )
        assert stream.stop() == 0
        after = standby.wait_for_clustering(
            standby.send_records("events", [json.dumps({"point": [0, 0]}).encode()], partition=0)
        )
        assert after["points"] == 101 and after["sequence"] > before["sequence"]
        assert "from its checkpoint" in standby.read_log()
    finally:
        standby.close()


@pytest.mark.kafka
def test_stop_during_an_outage_is_not_an_error(stream, monkeypatch, caplog):
    def simulate_outage(config, identity, guard, stop, monitor):
        stop.set()
        raise KafkaUnavailableError("no broker answers")

    monkeypatch.setattr("streamproc.worker._run_pipeline", simulate_outage)
    run_worker(load_config(stream.config), threading.Event())
    assert "no last checkpoint, which costs only a replay: no broker answers" in caplog.text
