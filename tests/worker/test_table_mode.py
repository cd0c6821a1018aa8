"""Table mode: the index and its replicas, replays, and compaction."""

import os
import shutil
import signal
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions
from msgspec.structs import replace

from sketches import Sketch
from streamproc.admin.export import build_merged_sketch
from streamproc.admin.reshard import reshard_stream
from streamproc.admin.status import fetch_status
from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity
from streamproc.config import make_config
from streamproc.embedded import run_embedded
from streamproc.errors import UserError
from streamproc.interfaces import ReadPosition, ShardAssigned, ShardBatch, Tick
from streamproc.kafka import connection, topics
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.pipeline.consumers.events import EventReader
from streamproc.pipeline.decoders.arrow import FRAME_MAGIC
from streamproc.pipeline.modes import index_replicas
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.queries.agent import PublishJob
from streamproc.pipeline.shard_factory import ShardFactory
from streamproc.pipeline.sketch_agent import SketchAgent
from tests.worker.harness import TIMEOUT_SECONDS
from tests.worker.tables import (
    CONFIG,
    IDENTITY,
    POINT,
    configure_table,
    get_centers,
    open_temporary_shard,
    write_points,
)

FAST_COMPACTION = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}


def wait_for_compaction(stream, config, is_obsolete):
    """Upsert id 3, which rolls segments, until no record `is_obsolete`. Return the end offsets."""
    topic, deadline = config.topics.events, time.monotonic() + TIMEOUT_SECONDS
    with open_scan_consumer(config) as consumer:
        while True:
            offsets = write_points(stream, {3: [3, 3]})
            first_offset, end_offset = fetch_watermarks(consumer, topic, 0)
            if not any(map(is_obsolete, scan_forward(consumer, topic, 0, first_offset, end_offset))):
                assert first_offset == 0  # compaction never moves the first offset
                return offsets
            assert time.monotonic() < deadline, "the broker did not compact"
            time.sleep(0.2)


def set_cleanup_policy(config, policy):
    entry = ConfigEntry("cleanup.policy", policy, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", config.topics.events, incremental_configs=[entry])
    admin = connection.create_admin_client(config)
    admin.incremental_alter_configs([resource])[resource].result()
    while topics.fetch_topic_settings(admin, config.topics.events)["cleanup.policy"].value != policy:
        time.sleep(0.05)


def test_embedded_run_resumes_from_its_index(tmp_path):
    first = pa.table({"id": [1, 2, 3], "point": [[1.0, 1], [2, 2], [3, 3]]})
    second = pa.table({"op": ["delete", "insert"], "id": [1, 2], "point": [None, [9.0, 9]]})
    assert run_embedded(CONFIG, [first], store=tmp_path).points == 3
    for store in (tmp_path, None):
        result = run_embedded(CONFIG, [first, second], store=store)
        assert sorted(cluster.center for cluster in result.clusters) == [[3, 3], [9, 9]]


def test_locked_index_does_not_block_the_next_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(index_replicas, "HANDOVER_TIMEOUT_SECONDS", 0.01)
    with closing(TableShard(CONFIG, IDENTITY, 0, tmp_path)) as blocked_shard:
        blocked_shard.commit()
        with closing(TableShard(CONFIG, IDENTITY, 0, tmp_path)) as shard:
            shard.apply_rows(pa.table({"id": [1], "point": [[1.0, 1]]}))
            os.utime(tmp_path / "copy-0" / "committed", (1, 1))  # independent of the timestamp resolution
            shard.commit()
    with closing(TableShard(CONFIG, IDENTITY, 0, tmp_path)) as shard:
        assert (shard.offsets, len(shard.sketch)) == ({0: 1}, 1)
    with closing(TableShard(CONFIG, StreamIdentity("other"), 0, tmp_path)) as shard:
        assert (shard.offsets, len(shard.sketch)) == ({}, 0)


def test_only_an_idle_replica_is_deleted(tmp_path, monkeypatch):
    config = replace(CONFIG, data_dir=str(tmp_path))
    directories = [index_replicas.get_index_directory(config, number) for number in range(3)]
    locked_directory, _, reused_directory = directories
    cleaner = index_replicas.ReplicaCleaner(config)

    def commit_point(directory, point_id):
        with closing(TableShard(config, IDENTITY, 0, directory)) as shard:
            shard.apply_rows(pa.table({"id": [point_id], "point": [[1.0, 1]]}))
            shard.commit()
        os.utime(directory / "copy-0" / "committed", (point_id, point_id))

    def clean_at(seconds):
        monkeypatch.setattr(index_replicas, "time", SimpleNamespace(monotonic=lambda: seconds))
        cleaner.delete_abandoned_replicas()
        return [(directory / "copy-0").exists() for directory in directories]

    for directory in directories:
        commit_point(directory, 1)  # an old commit time alone must not cause a deletion
    with closing(TableShard(config, IDENTITY, 0, locked_directory)):
        assert clean_at(1e6) == clean_at(1e6 + 3000) == [True, True, True]
        commit_point(reused_directory, 2)
        assert clean_at(1e6 + 4000) == [True, False, True]
        assert clean_at(1e6 + 8000) == [True, False, False]


def test_table_with_a_compaction_gap_is_neither_published_nor_saved():
    config = make_config(
        {"name": "t", "mode": "table", "points": {"dim": 2}, "checkpoint_every": "0.001ms"}
        | {"clustering": {"every": "0.001ms"}}
    )
    agent = SketchAgent(config, Mock(), store := Mock(), shard_count=1, scheduled=True)
    with closing(open_temporary_shard(config)) as shard:
        (takeover,) = agent.handle_message(ShardAssigned(shard, backlog={0: 5}))
        takeover.done.set_result(None)
        agent.handle_message(
            ShardBatch(0, RecordBatch([POINT], [b"1"]), {0: 5}, position=ReadPosition(0, True))
        )
        assert agent.handle_message(Tick()) == [] and not store.save.called
        agent.handle_message(ShardBatch(0, RecordBatch([]), {0: 5}, position=ReadPosition(0, False)))
        assert isinstance(agent.handle_message(Tick())[0], PublishJob) and store.save.called


@pytest.mark.kafka
def test_reader_reports_a_compaction_gap_until_it_has_read_the_successors(stream, monkeypatch):
    config = replace(configure_table(stream, 1, FAST_COMPACTION), data_dir=str(stream.directory))
    write_points(stream, {1: [1, 1], 2: [2, 2], 4: [4, 4]})
    end_offset = write_points(stream, {1: [9, 9]})["0"]
    wait_for_compaction(stream, config, lambda record: record.offset() == 0)
    monkeypatch.setattr(EventReader, "_consume_messages", lambda self, _: self._consumer.consume(1, 1))
    assigned, reader = ShardFactory(config, topics.prepare_topics(config), TopicStore(config)).acquire_shard(
        0
    )
    with closing(assigned.shard), closing(reader):
        gap_flags = []
        while not gap_flags or reader.has_compaction_gap:
            if batch := reader.read_batch(1):
                gap_flags += [batch.position.has_compaction_gap] * len(batch.records)
        assert gap_flags[:3] == [True] * 3 and reader.offsets[0] >= end_offset


@pytest.mark.kafka
def test_index_matches_a_replay_after_a_cleanup_policy_change(stream):
    config = replace(configure_table(stream), data_dir=str(stream.directory))
    store = TopicStore(config)
    factory = ShardFactory(config, topics.prepare_topics(config), store)

    def read_then_change_policy(offsets, policy):
        """Return the reason to rebuild, or else whether the index was resumed, and the point count."""
        assigned, reader = factory.acquire_shard(0)
        with closing(assigned.shard) as shard, closing(reader):
            is_resumed = shard.offsets[0] > 0
            while shard.offsets[0] < offsets["0"]:
                if batch := reader.read_batch(0.05):
                    shard.apply_batch(batch)
            set_cleanup_policy(config, policy)
            change = reader.observe_end_offsets({0: offsets["0"]}, time.time(), TIMEOUT_SECONDS)
            rebuild_reason = change and shard.set_cleanup_policy(change.is_compacted)
            shard.commit()
            store.save(shard.create_checkpoint())
            return rebuild_reason or is_resumed, len(shard.sketch)

    offsets = write_points(stream, {1: [1, 1]})
    assert read_then_change_policy(offsets, "compact") == (False, 1)
    assert read_then_change_policy(offsets, "compact") == (True, 1)
    assert read_then_change_policy(offsets, "delete") == ("the topic is no longer compacted", 1)
    assert read_then_change_policy(offsets, "delete") == (False, 1)
    offsets = stream.send_records("events", [b'{"id": 2, "point": [2, 2]}'])
    assert "compacted now" in read_then_change_policy(offsets, "compact")[0]
    with pytest.raises(UserError, match=r"Set cleanup\.policy=delete.*Keep the topic"):
        read_then_change_policy(offsets, "compact")
    set_cleanup_policy(config, "delete")
    assert read_then_change_policy(offsets, "delete") == (True, 2)


@pytest.mark.kafka
def test_index_is_resumed_or_rebuilt(stream):
    config = configure_table(stream, checkpoint_every="200ms")
    stream.start()
    write_points(stream, {1: [1, 1], 2: [2, 2], 3: [3, 3], 4: [4]})
    clustering = stream.wait_for_clustering(write_points(stream, {1: None, 2: [9, 9]}))
    assert get_centers(clustering) == [[3, 3], [9, 9]]
    assert stream.stop() == 0

    data_directory = stream.directory / "streamproc-data"
    for step, index_state in enumerate(["intact", "corrupt", "missing"]):
        if index_state == "corrupt":
            for path in data_directory.rglob("index*"):
                path.write_bytes(b"x" * 5000)
        elif index_state == "missing":
            shutil.rmtree(data_directory)
        offsets = write_points(stream, {3: [step, 0]})
        stream.start()
        assert ("from its index" in stream.read_log()) == (index_state == "intact")
        clustering = stream.wait_for_clustering(offsets)
        assert (get_centers(clustering), clustering["rejected"]) == ([[step, 0], [9, 9]], 1)
        stream.stop(signal.SIGKILL if index_state == "missing" else signal.SIGTERM)

    published_offsets = [record["offsets"].get("0", 0) for record in stream.read_history("clusterings")]
    assert published_offsets == sorted(published_offsets)
    assert len(stream.read_history("rejected")) == 1
    write_points(stream, {2: None})
    expected = Sketch(2)
    expected.insert([[2, 0]], ids=[3])
    assert build_merged_sketch(config).sketch == expected


@pytest.mark.kafka
def test_tombstone_removed_by_compaction_is_not_missed(stream):
    config = configure_table(stream, 1, FAST_COMPACTION | {"delete.retention.ms": "1000"})
    stream.start()
    write_points(stream, {1: [1, 1], 2: [2, 2]})
    offsets = stream.send_records("events", [FRAME_MAGIC + b"rows of many ids"], key=b"frame")
    assert stream.wait_for_clustering(offsets)["rejected"] == 1
    assert "is compacted" in stream.read_history("rejected")[0]["reason"]
    assert stream.stop() == 0
    write_points(stream, {1: None})
    offsets = wait_for_compaction(stream, config, lambda record: record.key() == b"1")
    stream.start()
    assert get_centers(stream.wait_for_clustering(offsets)) == [[2, 2], [3, 3]]
    assert "keeps tombstones for 1 s" in stream.read_log()


@pytest.mark.kafka
def test_shards_sum_to_the_table_before_and_after_a_reshard(stream):
    config = configure_table(stream, 4, shards=2)
    stream.start()
    offsets = write_points(stream, {i: [i, 0] for i in range(20)})
    offsets |= write_points(stream, dict.fromkeys(range(2, 20)))
    offsets |= stream.send_records("events", [b'{"id": 0, "point": [7, 7]}'], partition=0)
    offsets |= stream.send_records("events", [b'{"id": 1, "point": [7, 7]}'], key=b"north")
    clustering = stream.wait_for_clustering(offsets)
    assert (get_centers(clustering), clustering["rejected"]) == ([[0, 0], [1, 0]], 2)
    assert stream.stop() == 0
    assert any("key each record by its id" in record["reason"] for record in stream.read_history("rejected"))

    assert reshard_stream(config, 1).point_count is None
    config = configure_table(stream)
    offsets = write_points(stream, {0: None})
    stream.start()
    assert get_centers(stream.wait_for_clustering(offsets)) == [[1, 0]]
    status = fetch_status(config)
    assert (status.mode, status.workers, status.problems) == ("table", 1, [])

    admin = connection.create_admin_client(config)
    admin.create_partitions([NewPartitions(config.topics.events, 7)])[config.topics.events].result()
    assert stream.process.wait(TIMEOUT_SECONDS) == 1
    assert "Partitions were added" in stream.read_log()


@pytest.mark.kafka
def test_tombstones_from_another_partitioner_are_rejected(stream):
    configure_table(stream, 4)
    producer = Producer({"bootstrap.servers": stream.broker})
    for point_id in range(20):
        producer.produce(stream.get_topic("events"), POINT, b"%d" % point_id)
    producer.flush()
    stream.start()
    assert stream.wait_for_clustering({})["points"] == 20
    clustering = stream.wait_for_clustering(write_points(stream, dict.fromkeys(range(20))))
    assert 0 < clustering["points"] == clustering["rejected"] < 20
    assert stream.stop() == 0
    assert all("another partition" in record["reason"] for record in stream.read_history("rejected"))
