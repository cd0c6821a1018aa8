"""Retention has deleted events that the stored state depends on."""

import shutil
import signal
from contextlib import closing

import pytest
from msgspec.structs import replace

from streamproc.admin.export import build_merged_sketch
from streamproc.admin.reshard import reshard_stream
from streamproc.admin.status import fetch_status
from streamproc.config import load_config
from streamproc.errors import UserError
from streamproc.kafka.history import describe_state_reset
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.shard_factory import ShardFactory
from tests.worker.tables import configure_table, delete_events, write_points

pytestmark = pytest.mark.kafka

ACCEPT = "accept_missing_history = true"
WITHOUT_CHANGELOG = f"{ACCEPT}\nchangelog = false"
DESTRUCTIVE_ADVICE = "delete the topic"


def read_shard(config, store=None):
    """Read shard 0 to its end, commit and checkpoint it as a worker would, and return its point count."""
    store = store or TopicStore(config)
    assigned, reader = ShardFactory(config, prepare_topics(config), store).acquire_shard(0)
    with closing(assigned.shard) as shard, closing(reader):
        while shard.offsets != assigned.backlog:
            if batch := reader.read_batch(0.05):
                shard.apply_batch(batch)
        shard.commit()
        store.save(shard.create_checkpoint())
        return len(shard.sketch)


def test_failover_refuses_a_replay_that_lacks_published_points(stream):
    config = configure_table(stream, 1, top=WITHOUT_CHANGELOG)
    offsets = write_points(stream, {i: [i, 0] for i in range(10)})
    delete_events(config, 2)
    stream.start()
    assert stream.wait_for_clustering(offsets)["points"] == 8
    stream.stop(signal.SIGKILL)  # before the first periodic checkpoint
    assert fetch_status(config).problems == []
    published = stream.read_history("clusterings")

    delete_events(config, 5)
    shutil.rmtree(stream.directory / "streamproc-data")
    message = stream.read_startup_error()
    assert "now starts at offset 5, but shard 0 was built from offset 2" in message
    assert DESTRUCTIVE_ADVICE not in message
    assert stream.read_history("clusterings") == published
    assert ["a replay would lose points" in problem for problem in fetch_status(config).problems] == [True]


def test_only_the_index_can_continue_a_truncated_table(stream):
    config = configure_table(stream, 1, top=WITHOUT_CHANGELOG)
    first, second, third = (replace(config, data_dir=str(stream.directory / name)) for name in "abc")
    write_points(stream, {i: [i, 0] for i in range(10)})
    delete_events(config, 2)
    assert read_shard(first) == 8
    write_points(stream, {i: [i, 0] for i in range(10, 14)})
    assert read_shard(second) == 12  # no more has been deleted, so the replay is complete

    delete_events(config, 12)
    write_points(stream, {14: [14, 0]})
    for outdated_config in (first, third):
        with pytest.raises(UserError, match="a replay would lose points"):
            read_shard(outdated_config)
    with pytest.raises(UserError, match="a replay would lose points"):
        build_merged_sketch(config)
    with pytest.raises(UserError, match="a replay would lose points"):
        reshard_stream(config, 2)
    assert read_shard(second) == 13


def test_index_is_not_discarded_when_the_topic_cannot_rebuild_it(stream):
    config = replace(configure_table(stream, 1, top="changelog = false"), data_dir=str(stream.directory))
    write_points(stream, {i: [i, 0] for i in range(10)})
    assert read_shard(config) == 10
    delete_events(config, 5)
    changed_config = replace(config, points=replace(config.points, max_k=7))
    empty_store = TopicStore(config)
    empty_store.load_newest = lambda *_: None
    with pytest.raises(UserError, match="accept_missing_history"):
        read_shard(changed_config, empty_store)
    assert read_shard(config) == 10


def test_deleting_the_state_is_advised_only_if_the_events_can_rebuild_it(stream):
    stream.write_config(shards=2, top=ACCEPT)
    config = load_config(stream.config)
    prepare_topics(config)
    for partition in (0, 1):
        stream.send_records("events", [b'{"point": [1, 1]}'] * 5, partition=partition)
    assert read_shard(config) == 5
    changed_config = replace(config, points=replace(config.points, max_k=7))
    with pytest.raises(UserError, match=f"other settings.*{DESTRUCTIVE_ADVICE} {config.topics.state}"):
        read_shard(changed_config)

    header = TopicStore(config).load(0).header
    assert "ends before offset 6" in describe_state_reset(config, replace(header, offsets={0: 6}))

    delete_events(config, 3, partition=1)  # of the other shard, whose checkpoints are in the same topic
    with pytest.raises(UserError, match=r"Keep the topic.*partition 1 of \S+ starts at offset 3") as raised:
        read_shard(changed_config)
    assert DESTRUCTIVE_ADVICE not in str(raised.value)
