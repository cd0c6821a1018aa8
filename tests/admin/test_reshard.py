import json
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from streamproc.admin import reshard
from streamproc.admin.export import build_merged_sketch
from streamproc.checkpoint import Checkpoint, CheckpointHeader
from streamproc.client.connection import ConnectionPool
from streamproc.errors import UserError
from streamproc.kafka import topics
from streamproc.kafka.shard_assignment import ShardAssignment
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.pipeline.persistence.topic_store import TopicStore

pytestmark = pytest.mark.kafka


def test_reshard_needs_no_retained_events(stream):
    stream.run_worker_round()
    for shards in (3, 2):
        stream.expire_events()
        assert f"Set shards = {shards}" in stream.run_command("reshard", shards)
        stream.write_config(shards=shards)
        clustering = stream.run_worker_round()
    assert (clustering["points"], clustering["rejected"]) == (1000, 3)
    assert stream.export_sketch_bytes("--checkpoints-only") == stream.expected.to_bytes()
    assert "nothing was changed" in stream.run_command("reshard", 2)


class SimulatedCrash(BaseException):
    pass


def test_a_crash_after_any_step_loses_nothing(stream, monkeypatch):
    stream.run_worker_round()
    stream.expire_events()
    stream.alter_topic("state", "max.message.bytes", "2000000")
    remaining_steps = 0

    def wrap_with_crash(step):
        def run_step(*arguments):
            nonlocal remaining_steps
            step(*arguments)
            remaining_steps -= 1
            if remaining_steps == 0:
                raise SimulatedCrash

        return run_step

    for owner, name in ((reshard, "clone_topic"), (reshard, "delete_topic"), (TopicStore, "save")):
        monkeypatch.setattr(owner, name, wrap_with_crash(getattr(owner, name)))

    # Each run resumes the last: staging created, sum saved, state deleted, state created, first shard saved.
    for steps in (1, 2, 1, 1, 3):
        remaining_steps = steps
        with pytest.raises(SimulatedCrash):
            reshard.reshard_stream(stream.settings, 3)
        with pytest.raises(UserError, match="was interrupted"):
            topics.prepare_topics(stream.settings)
        assert "was interrupted" in stream.run_command("export", stream.directory / "out.sketch", code=1)

    stream.run_command("reshard", 2)
    assert stream.export_sketch_bytes() == stream.expected.to_bytes()
    shards = json.loads(stream.run_command("status", "--json"))["shards"]
    assert [shard["rejected"] for shard in shards] == [1, 0]
    assert (
        topics.fetch_topic_settings(stream.admin, stream.get_topic("state"))["max.message.bytes"].value
        == "2000000"
    )


def seed_state(stream):
    """Save checkpoints of one round of events, and delete the events."""
    identity = topics.prepare_topics(stream.settings)
    stream.send_event_round()
    reshard._save_shards(stream.settings, identity, build_merged_sketch(stream.settings), 1, lambda: None)
    stream.expire_events()


def call_after(monkeypatch, owner, name, callback):
    step = getattr(owner, name)

    def run_step(*arguments):
        step(*arguments)
        callback(*arguments)

    monkeypatch.setattr(owner, name, run_step)


def test_a_second_reshard_is_refused_at_every_step(stream, monkeypatch):
    seed_state(stream)
    refusals = []
    for name in ("clone_topic", "_save_shards", "delete_topic"):
        call_after(
            monkeypatch, reshard, name, lambda *_: refusals.append(stream.run_command("reshard", 2, code=1))
        )
    assert reshard.reshard_stream(stream.settings, 3).point_count == 400
    assert ["another reshard" in each for each in refusals] == [True] * 6
    assert stream.export_sketch_bytes("--checkpoints-only") == stream.expected.to_bytes()


def test_stale_deletion_does_not_delete_recreated_topic(stream):
    seed_state(stream)
    with closing(ConnectionPool(stream.settings)) as pool:
        old = pool.describe_topic(stream.get_topic("state"))
        stream.run_command("reshard", 2)
        reshard.delete_topic(pool, old)
    assert stream.export_sketch_bytes("--checkpoints-only") == stream.expected.to_bytes()


@pytest.mark.parametrize("joins_group", [True, False])
def test_worker_started_during_reshard_causes_no_loss(stream, monkeypatch, joins_group):
    seed_state(stream)
    with ExitStack() as stack, monkeypatch.context() as patch:

        def start_competing_worker(config, identity, merged, shard_count, _lock):
            if shard_count == 1:
                return
            if joins_group:
                assignment = stack.enter_context(closing(ShardAssignment(config)))
                while not assignment.poll(0.1):
                    pass
            else:  # it found the new topic empty, and saved what it had read since
                header = CheckpointHeader(replace(identity, shards=shard_count), 0, {0: 1000, 2: 1000}, 0)
                TopicStore(config).save(Checkpoint(header, create_empty_sketch(config).to_bytes()))

        call_after(patch, reshard, "_save_shards", start_competing_worker)
        assert "Stop them all" in stream.run_command("reshard", 2, code=1)
    stream.run_command("reshard", 2)
    assert stream.export_sketch_bytes("--checkpoints-only") == stream.expected.to_bytes()


def test_failed_commands_leave_state_unchanged(stream):
    assert "does not exist" in stream.run_command("reshard", 2, code=1)
    stream.start()
    stream.wait_for_clustering(stream.send_event_round())
    assert "Stop them all" in stream.run_command("reshard", 2, code=1)
    assert stream.stop() == 0

    stream.write_config(points="dim = 2\nseed = 1")
    assert "other settings under [points]" in stream.run_command("reshard", 2, code=1)
    assert "other settings under [points]" in stream.run_command(
        "export", stream.directory / "out.sketch", code=1
    )
    assert "other settings under [points]" in stream.run_command("status")
    stream.write_config()
    assert stream.export_sketch_bytes("--checkpoints-only") == stream.expected.to_bytes()

    stream.send_event_round()
    stream.expire_events()
    assert "no longer holds the events" in stream.run_command(
        "export", stream.directory / "out.sketch", code=1
    )
    assert "Problem: partition 0 starts at offset" in stream.run_command("status")
