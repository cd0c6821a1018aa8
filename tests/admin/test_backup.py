"""`import`, `backup` and `restore` in events and window mode. Another topic stands for another cluster."""

import itertools
import json
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer
from msgspec.structs import replace

from sketches import KeyedSketch, Sketch
from streamproc.admin import maintenance, window_records
from streamproc.errors import UserError
from streamproc.kafka import topics
from streamproc.kafka.history import describe_state_reset
from streamproc.kafka.producer import RecordProducer
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.sinks.topics import ClusteringPublisher
from streamproc.protocol import Clustering, KeyedBatch, KeyedEntry
from tests.admin.test_reshard import SimulatedCrash, call_after
from tests.worker.harness import encode_events, generate_blobs

pytestmark = pytest.mark.kafka


def crash_after(monkeypatch, owner, name):
    def raise_crash(*_):
        raise SimulatedCrash

    call_after(monkeypatch, owner, name, raise_crash)


def mirror_events(source, target):
    """Copy the records as a mirror does, but after an aborted transaction, so that their offsets differ."""
    target.create_topics()
    producer, topic = target.begin_transaction(), target.get_topic("events")
    for partition in range(4):
        producer.produce(topic, b"aborted", partition=partition, timestamp=1)
    producer.flush()
    producer.abort_transaction()
    producer = Producer({"bootstrap.servers": target.broker})
    with open_scan_consumer(source.settings) as consumer:
        for partition in range(4):
            watermarks = fetch_watermarks(consumer, source.get_topic("events"), partition)
            for record in scan_forward(consumer, source.get_topic("events"), partition, *watermarks):
                producer.produce(
                    topic, record.value(), record.key(), partition, timestamp=record.timestamp()[1]
                )
    producer.flush()


def test_import_at_a_time_counts_unordered_records_once(stream, tmp_path):
    stream.write_config(shards=2)
    stream.create_topics()
    points, start_ms, history = generate_blobs(6), round(1000 * time.time()) - 60_000, Sketch(2)
    ages_ms = [2, 0, 1, -1, 3, -2]  # the first, third and fifth records precede the start
    for value, age_ms in zip(encode_events("insert", points, range(6)), ages_ms, strict=True):
        stream.send_records("events", [value], partition=1, timestamp_ms=start_ms - age_ms)
    history.insert(points[::2], [0, 2, 4])
    history.save(path := tmp_path / "history.sketch")
    assert "with --start" in stream.run_command("import", path, code=1)
    assert "give one offset for each" in stream.run_command("import", path, "--start", "0:0", code=1)
    assert "2 later records" in stream.run_command("import", path, "--start", start_ms)
    assert "--replace" in stream.run_command("import", path, "--start", "latest", code=1)
    stream.run_command("reshard", 1)
    stream.expected.insert(points, list(range(6)))
    assert stream.export_sketch_bytes() == stream.expected.to_bytes()
    header = TopicStore(stream.settings).load(0).header
    assert "Keep the topic" in describe_state_reset(stream.settings, header)


def test_interrupted_import_blocks_workers_and_keeps_its_start(stream, tmp_path, monkeypatch):
    stream.create_topics()
    stream.alter_topic("state", "max.message.bytes", "2000000")
    (path := tmp_path / "history.csv").write_text("id,x,y\n-1,1,2\n-2,3,4\n")
    stream.expected.insert([[1, 2], [3, 4]], [-1, -2])
    for name in ("delete_topic", "save_checkpoint"):
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            crash_after(patch, maintenance, name)
            stream.run_command("import", path, "--start", "latest")
        with pytest.raises(UserError, match="was interrupted"):
            topics.prepare_topics(stream.settings)
        stream.send_event_round()
    assert "was interrupted" in stream.run_command("backup", tmp_path / "partial.backup", code=1)
    stream.run_command("import", path, "--start", "latest")
    assert stream.export_sketch_bytes() == stream.expected.to_bytes()
    assert (
        topics.fetch_topic_settings(stream.admin, stream.get_topic("state"))["max.message.bytes"].value
        == "2000000"
    )


def test_interrupted_import_chooses_a_new_start_for_a_newer_sketch(stream, tmp_path, monkeypatch):
    stream.create_topics()
    stream.expected.save(path := tmp_path / "history.sketch")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        crash_after(patch, maintenance, "delete_topic")
        stream.run_command("import", path, "--start", "latest")
    stream.send_event_round()
    stream.expected.save(path)
    stream.run_command("import", path, "--start", "latest")
    assert stream.export_sketch_bytes() == stream.expected.to_bytes()


def test_restore_finds_its_position_in_a_mirror_or_refuses(stream, tmp_path):
    stream.create_topics()
    stream.send_event_round()
    stream.run_command("backup", path := tmp_path / "stream.backup")
    stream.send_event_round()
    with closing(stream.create_sibling()) as mirror:
        mirror_events(stream, mirror)
        mirror.run_command("restore", path)
        assert mirror.export_sketch_bytes() == stream.expected.to_bytes()
        mirror.expire_events()
        assert "were not found in its partition" in mirror.run_command("restore", path, "--replace", code=1)

    stream.run_command("restore", path, "--start", "earliest")  # never before the backup's own offsets
    assert stream.export_sketch_bytes() == stream.expected.to_bytes()
    stream.expire_events()
    assert "Restore a newer backup" in stream.run_command("restore", path, "--replace", code=1)


def test_every_key_continues_its_sequence_and_none_goes_back(stream, tmp_path):
    def publish_sequences(target, sequences):
        publisher = ClusteringPublisher(target.settings, target.create_topics())
        publisher.take_over_keys()
        fields = {"objective": "k-median", "k": 0, "cost": 0, "cost_interval": (0, 0), "exact": True}
        base = Clustering(stream=target.name, sequence=0, points=0, coreset_size=0, clusters=[], **fields)
        entries = [
            KeyedEntry(replace(base, key=key, sequence=n, next_id=2 * n)) for key, n in sequences.items()
        ]
        publisher.append_keyed(KeyedBatch(entries, []))

    sketch = KeyedSketch(2)
    sketch.insert([[1, 2], [3, 4]], [1, 2], keys=["Oslo", "Bern"])
    sketch.save(sketch_path := tmp_path / "history.sketch")
    stream.write_config(top='key_by = "city"')
    stream.run_command("import", sketch_path)
    stream.send_records("events", [b'{"op": "delete", "id": 2, "point": [3, 4], "city": "Bern"}'])
    publish_sequences(stream, {"Oslo": 7, "Bern": 3})
    stream.run_command("backup", path := tmp_path / "stream.backup")
    with closing(stream.create_sibling()) as moved:
        moved.write_config(shards=2, top='key_by = "city"')
        publish_sequences(moved, {"Oslo": 9})
        moved.run_command("restore", path)
        moved.run_command("export", sketch_path, "--checkpoints-only")
        records = moved.read_history("clusterings")
    assert KeyedSketch.load(sketch_path) == sketch.select_keys(["Oslo"])
    assert [(each["stream"], each["key"], each["sequence"], each["next_id"]) for each in records] == [
        (moved.name, "Oslo", 9, 18),
        (moved.name, "Bern", 3, 6),
    ]


def test_window_records_are_written_once_with_their_times(stream, tmp_path, monkeypatch):
    settings = {"top": 'mode = "window"\nwindow = "1h"'}
    stream.write_config(**settings)
    stream.create_topics()
    stream.alter_topic("events", "message.timestamp.type", "CreateTime")
    points, now_ms = generate_blobs(6), round(1000 * time.time())
    for index, value in enumerate(encode_events("insert", points, range(6))):
        age_ms = 60_000 * (70, 50, 40, 20, 10, 0)[index]
        stream.send_records("events", [value], partition=index % 2, timestamp_ms=now_ms - age_ms)
    monkeypatch.setattr(window_records, "BLOCK_BYTES", 1)
    path = tmp_path / "stream.backup"
    assert "5 records" in stream.run_command("backup", path)
    with closing(stream.create_sibling()) as moved:
        moved.write_config(**settings)
        write_count = itertools.count(1)

        def crash_in_third_transaction(*_):
            if next(write_count) == 4:  # the first write precedes the transactions
                raise SimulatedCrash

        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            call_after(patch, RecordProducer, "write_records", crash_in_third_transaction)
            moved.run_command("restore", path)
        assert "were written to" in moved.run_command("restore", path)
        assert "are already in" in moved.run_command("restore", path)
        moved.write_config(top='mode = "window"\nwindow = "45m"')
        moved.expected.insert(points[2:], [2, 3, 4, 5])
        assert moved.export_sketch_bytes() == moved.expected.to_bytes()
    stream.expire_events()
    assert "still in the window" in stream.run_command("restore", path, code=1)


def test_event_time_window_is_written_once_although_the_broker_sets_timestamps(stream, tmp_path):
    settings = {"top": 'mode = "window"\nwindow = "1h"', "points": 'dim = 2\n[records]\ntimestamp = "ts"'}
    stream.write_config(**settings)
    stream.create_topics()
    events = [{"point": [age, 0], "ts": round(time.time()) - 60 * age} for age in (10, 70, 20)]
    stream.send_records("events", [json.dumps(event).encode() for event in events], partition=1)
    stream.run_command("backup", path := tmp_path / "stream.backup")
    with closing(stream.create_sibling()) as moved:
        moved.write_config(**settings)
        assert "were written to" in moved.run_command("restore", path, "--start", "earliest")
        assert "are already in" in moved.run_command("restore", path, "--start", "earliest")
        moved.expected.insert([[10, 0], [20, 0]])
        assert moved.export_sketch_bytes() == moved.expected.to_bytes()


def test_backup_replaces_only_a_backup(stream, tmp_path):
    stream.create_topics()
    config_text = stream.config.read_text()
    assert "is not a backup" in stream.run_command("backup", stream.config, code=1)
    assert stream.config.read_text() == config_text
    stream.run_command("backup", path := tmp_path / "stream.backup")
    first_backup = path.read_bytes()
    stream.run_command("backup", path)
    assert path.read_bytes() != first_backup


@pytest.mark.parametrize("records", ["", '\n[records]\ntimestamp = "ts"'])
def test_window_refuses_a_retention_shorter_than_itself(stream, records):
    stream.write_config(top='mode = "window"\nwindow = "1h"', points=f"dim = 2{records}")
    guard = topics.TopicGuard(stream.settings, stream.create_topics())
    stream.alter_topic("events", "retention.ms", "3599999")
    for check in (stream.create_topics, guard.check_topics):  # at a worker's start, and while it runs
        with pytest.raises(UserError, match=r"retention\.ms=3599999.*set retention\.ms=7200000"):
            check()


def test_window_restore_detects_lost_latest_records(stream, tmp_path, monkeypatch):
    stream.write_config(top='mode = "window"\nwindow = "1h"')
    stream.create_topics()
    stream.send_records("events", encode_events("insert", generate_blobs(2), range(2)), partition=0)
    stream.run_command("backup", path := tmp_path / "stream.backup")
    # These are the end offsets after an unclean leader election has truncated partition 0.
    monkeypatch.setattr(window_records, "resolve_start_offsets", lambda *_: {0: 1, 1: 0, 2: 0, 3: 0})
    assert "no longer has offset 1" in stream.run_command("restore", path, code=1)
