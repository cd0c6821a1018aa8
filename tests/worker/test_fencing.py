"""Fencing, corrupt checkpoints and the event reader, without worker processes."""

import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from msgspec.structs import replace

from streamproc.batches import RecordBatch
from streamproc.checkpoint import Checkpoint, CheckpointHeader, StreamIdentity
from streamproc.config import load_config, make_config
from streamproc.embedded import run_embedded
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.interfaces import ShardAssigned, ShardBatch, Tick
from streamproc.kafka import connection
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.consumers import events
from streamproc.pipeline.modes.events import EventShard
from streamproc.pipeline.modes.restore import create_empty_sketch, load_shard
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.queries.agent import PublishJob, TakeoverJob
from streamproc.pipeline.sinks.topics import ClusteringPublisher
from streamproc.pipeline.sketch_agent import SketchAgent
from tests.worker.harness import TIMEOUT_SECONDS


@pytest.fixture
def prepared_stream(stream):
    config = load_config(stream.config)
    return config, prepare_topics(config)


def test_new_leader_waits_for_the_last_published_offsets():
    config = make_config({"name": "a", "points": {"dim": 2}, "clustering": {"every": "0.001ms"}})
    agent = SketchAgent(config, Mock(), None, shard_count=1, scheduled=True)
    (takeover,) = agent.handle_message(
        ShardAssigned(EventShard(config, load_shard(config, StreamIdentity(""), 0, None)))
    )
    assert isinstance(takeover, TakeoverJob) and agent.handle_message(Tick()) == []
    takeover.done.set_result(replace(run_embedded(config, []), offsets={0: 5}))
    agent.handle_message(ShardBatch(0, RecordBatch([]), {0: 4}))
    assert agent.handle_message(Tick()) == []
    agent.handle_message(ShardBatch(0, RecordBatch([]), {0: 5}))
    (job,) = agent.handle_message(Tick())
    assert isinstance(job, PublishJob) and job.snapshot.offsets == {0: 5}


@pytest.mark.kafka
def test_only_the_latest_leader_can_publish(prepared_stream, capfd):
    config, identity = prepared_stream
    first = replace(run_embedded(config, []), offsets={0: 5})
    old, new = ClusteringPublisher(config, identity), ClusteringPublisher(config, identity)
    assert old.take_over() is None
    old.append(first)
    assert new.take_over() == first
    with pytest.raises(KafkaUnavailableError):
        old.append(replace(first, sequence=2, points=1))
    new.append(second := replace(first, sequence=2))
    assert old.take_over() == second
    assert ClusteringPublisher(config, replace(identity, topic_id="new")).take_over() == replace(
        second, offsets={}
    )
    assert "FATAL" not in capfd.readouterr().err


@pytest.mark.kafka
def test_stale_writer_neither_hides_nor_trims_newer_checkpoints(prepared_stream):
    config, identity = prepared_stream

    def create_checkpoint(offset):
        return Checkpoint(CheckpointHeader(identity, 0, {0: offset}, 0), b"%d" % offset)

    stale, owner = TopicStore(config), TopicStore(config)
    for store, offset in [(stale, 1), (stale, 2), (owner, 10), (owner, 20), (stale, 3), (stale, 4)]:
        store.save(create_checkpoint(offset))
    assert TopicStore(config).load(0) == create_checkpoint(20)
    owner.save(create_checkpoint(30))
    assert TopicStore(config).load(0) == create_checkpoint(30)


@pytest.mark.kafka
def test_unparsable_sketch_falls_back_to_the_previous_checkpoint(prepared_stream):
    config, identity = prepared_stream
    store, sketch = TopicStore(config), create_empty_sketch(config).to_bytes()
    store.save(Checkpoint(CheckpointHeader(identity, 0, {0: 1}, 0), sketch))
    store.save(Checkpoint(CheckpointHeader(identity, 0, {0: 2}, 0), sketch[:-1]))
    assert load_shard(config, identity, 0, TopicStore(config)).offsets == {0: 1}


@pytest.mark.kafka
def test_truncated_topic_requires_accept_missing_history(stream, prepared_stream):
    config, _ = prepared_stream
    stream.send_records("events", [b"{}"] * 3, partition=0)
    admin = connection.create_admin_client(config)
    for result in admin.delete_records([TopicPartition(config.topics.events, 0, OFFSET_END)]).values():
        result.result()
    with (
        closing(events.EventReader(config, 0, {})) as reader,
        pytest.raises(UserError, match="accept_missing_history"),
    ):
        reader.add_partitions(4)
    accepting_config = replace(config, accept_missing_history=True)
    with closing(events.EventReader(accepting_config, 0, {})) as reader:
        reader.add_partitions(4)
        assert reader.offsets[0] == 3
    with (
        closing(events.EventReader(accepting_config, 0, {0: 1})) as reader,
        pytest.raises(UserError, match=r"Keep the topic.*1 is needed"),
    ):
        reader.add_partitions(4)


@pytest.mark.kafka
def test_batch_size_stays_bounded_when_records_grow(stream, prepared_stream):
    config, _ = prepared_stream
    stream.send_records("events", [b"{}"] * 5000 + [bytes(900_000)] * 150, partition=0)
    sizes = []
    with closing(events.EventReader(config, 0, {})) as reader:
        reader.add_partitions(1)
        time.sleep(1)  # lets the client fill its prefetch queue
        while reader.offsets[0] < 5150:
            if batch := reader.read_batch(2):
                sizes.append(sum(map(len, batch.records.values)))
    assert max(sizes) <= events.BATCH_BYTES + (34 << 20)


@pytest.mark.kafka
def test_load_succeeds_during_a_concurrent_trim(prepared_stream):
    config, identity = prepared_stream
    checkpoints = [
        Checkpoint(CheckpointHeader(identity, 0, {0: offset}, 0), b"%d" % offset) for offset in range(1, 5)
    ]
    owner, loader, pending_checkpoints = TopicStore(config), TopicStore(config), checkpoints[1:]
    owner.save(checkpoints[0])
    read_checkpoint = loader._read_checkpoint

    def read_after_trim(*args):
        while pending_checkpoints:
            owner.save(pending_checkpoints.pop(0))
        return read_checkpoint(*args)

    loader._read_checkpoint = read_after_trim
    assert loader.load(0) == checkpoints[-1]


@pytest.mark.kafka
def test_out_of_range_offset_is_reported(stream, prepared_stream):
    config, _ = prepared_stream
    with closing(events.EventReader(config, 0, {0: 99})) as reader:
        reader.add_partitions(1)
        with pytest.raises(UserError, match=r"no longer holds.*Keep the topic"):
            for _ in range(10 * TIMEOUT_SECONDS):
                reader.read_batch(0.1)
