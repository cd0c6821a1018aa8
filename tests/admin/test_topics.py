import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from streamproc.errors import UserError
from streamproc.kafka import topics
from streamproc.kafka.shard_assignment import ShardAssignment
from streamproc.kafka.topics import TopicGuard, prepare_topics
from tests.worker.harness import TIMEOUT_SECONDS

pytestmark = pytest.mark.kafka


def create_guard(stream):
    return TopicGuard(stream.settings, prepare_topics(stream.settings))


def test_concurrent_preparation_creates_topics_with_infinite_retention(stream):
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(prepare_topics, [stream.settings] * 6))) == 1
    settings = topics.fetch_topic_settings(stream.admin, stream.get_topic("events"))
    assert (settings["retention.ms"].value, settings["retention.bytes"].value) == ("-1", "-1")


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_a_compacted_events_topic_is_refused_at_start_and_later(stream, policy):
    guard = create_guard(stream)
    stream.alter_topic("events", "cleanup.policy", policy)
    for attempt in (guard.check_topics, lambda: prepare_topics(stream.settings)):
        with pytest.raises(UserError, match=r"is compacted.*Set cleanup\.policy=delete"):
            attempt()


@pytest.mark.parametrize(
    "setting", [("cleanup.policy", "compact"), ("retention.ms", "604800000"), ("retention.bytes", "1000000")]
)
def test_a_state_topic_that_could_drop_checkpoints_is_refused(stream, setting):
    prepare_topics(stream.settings)
    stream.alter_topic("state", *setting)
    with pytest.raises(UserError, match="{}={}, so Kafka could drop checkpoints".format(*setting)):
        prepare_topics(stream.settings)


def test_guard_detects_deleted_and_recreated_topic(stream):
    guard = create_guard(stream)
    stream.delete_topic("events")
    with pytest.raises(UserError, match=r"has been deleted, so.*Keep \S+\.state"):
        guard.check_topics()
    prepare_topics(stream.settings)
    with pytest.raises(UserError, match="deleted and created again"):
        guard.check_topics()


def test_guard_detects_reshard_to_original_count(stream):
    guard = create_guard(stream)
    assert "has only 4 partitions" in stream.run_command("reshard", 5)
    stream.run_command("reshard", 1)
    with pytest.raises(UserError, match="resharded"):
        guard.check_topics()


def test_guard_tolerates_unreachable_broker(stream):
    identity = prepare_topics(stream.settings)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        stream.broker = f"127.0.0.1:{closed.getsockname()[1]}"
        stream.write_config()
        assert TopicGuard(stream.settings, identity).check_topics() is None


def test_a_running_worker_stops_when_its_events_topic_is_recreated(stream):
    stream.start()
    stream.wait_for_clustering(stream.send_event_round())
    stream.delete_topic("events")
    prepare_topics(stream.settings)
    assert stream.process.wait(TIMEOUT_SECONDS) == 1
    assert "deleted" in stream.read_log().splitlines()[-1], stream.read_log()


def test_consumer_group_protocol_setting_does_not_hide_workers(stream):
    stream.write_config(kafka='group.protocol = "consumer"\ngroup.remote.assignor = "uniform"')
    prepare_topics(stream.settings)
    with closing(ShardAssignment(stream.settings)) as assignment:
        while not assignment.poll(0.1):
            pass
        assert "are running (1, on" in stream.run_command("reshard", 2, code=1)
