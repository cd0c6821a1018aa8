"""Chains of keyed checkpoints in both stores, and the leader's view of them."""

import time
from contextlib import closing

import numpy as np
import pytest

from sketches import KeyedSketch
from streamproc.checkpoint import CheckpointHeader, StreamIdentity, encode_checkpoint
from streamproc.config import load_config
from streamproc.errors import CorruptCheckpointError
from streamproc.kafka.retry import poll_until
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.modes.restore import RestoredShard, parse_sketch
from streamproc.pipeline.persistence import keyed
from streamproc.pipeline.persistence.directory_store import DirectoryStore
from streamproc.pipeline.persistence.peers import PeerReader
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.snapshot import KeyedSnapshot, ShardChangeTracker

IDENTITY = StreamIdentity("fingerprint")


def build_sketch(offset, key_count=50):
    """Return the state after `offset` events, of which each odd one adds a key and each even one empties it."""
    sketch, rows = KeyedSketch(2), np.arange(20 * key_count)
    sketch.insert(np.column_stack([rows, rows % 7]), keys=rows % key_count)
    for event in range(1, offset + 1):
        apply_event(sketch, event)
    return sketch


def apply_event(sketch, event):
    sketch.insert([[event, 0]], keys=[str(event % 50)])
    sketch.update([[1, 1]], 1 if event % 2 else -1, keys=[f"temporary-{(event + 1) // 2}"])


class Owner:
    """A worker that owns shard 0 from `offset` on."""

    def __init__(self, store, offset=0):
        store.load(0)
        self.offset, self.sketch = offset, build_sketch(offset)
        self.writer = keyed.ChainWriter(self.sketch, store)

    def save_until(self, offset):
        """Apply the events below `offset`, save once, and return the checkpoint's index in its chain."""
        for self.offset in range(self.offset + 1, offset + 1):  # noqa: B020
            apply_event(self.sketch, self.offset)
        return self.writer.save_checkpoint(CheckpointHeader(IDENTITY, 0, {0: offset}, 0)).link.index


def load_verified_offset(store):
    offset, sketch = store.load_newest(0, lambda saved: (saved.header.offsets[0], parse_sketch(saved)))
    assert sketch == build_sketch(offset)
    return offset


@pytest.fixture
def config(stream):
    config = load_config(stream.config)
    prepare_topics(config)
    return config


def test_delta_size_follows_the_changed_keys(tmp_path):
    sketch, store = build_sketch(0, key_count=10_000), DirectoryStore(tmp_path)
    writer = keyed.ChainWriter(sketch, store)
    full = writer.save_checkpoint(CheckpointHeader(IDENTITY, 0, {0: 1}, 0))
    sketch.insert(np.ones((100, 2)), keys=np.arange(0, 10_000, 100))
    delta = writer.save_checkpoint(CheckpointHeader(IDENTITY, 0, {0: 2}, 0))
    assert len(encode_checkpoint(delta)) < 0.02 * len(encode_checkpoint(full))
    assert DirectoryStore(tmp_path).load_newest(0, parse_sketch) == sketch


def test_directory_keeps_two_chains_and_restores_their_valid_prefix(tmp_path, monkeypatch):
    monkeypatch.setattr(keyed, "MAX_DELTAS", 3)
    owner = Owner(store := DirectoryStore(tmp_path))
    for offset in range(1, 13):
        assert owner.save_until(offset) == (offset - 1) % 4
        assert load_verified_offset(store) == offset
    deltas, fulls = (sorted(tmp_path.glob(pattern)) for pattern in ("*.delta", "*.checkpoint"))
    assert (len(fulls), len(deltas)) == (2, 6)
    assert not any(path.stat().st_mode & 0o077 for path in deltas)

    deltas[5].write_bytes(deltas[5].read_bytes()[:-1])
    assert load_verified_offset(store) == 11
    deltas[4].write_bytes(deltas[1].read_bytes())  # the same index in another chain
    assert load_verified_offset(store) == 10
    deltas[3].unlink()
    assert load_verified_offset(store) == 9
    fulls[1].write_bytes(b"")
    assert load_verified_offset(store) == 8
    fulls[0].write_bytes(deltas[0].read_bytes())
    with pytest.raises(CorruptCheckpointError, match="every checkpoint"):
        store.load(0)


def test_failed_save_loses_no_changed_key(tmp_path, monkeypatch):
    owner = Owner(store := DirectoryStore(tmp_path))
    owner.save_until(1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "save", lambda _checkpoint: 1 / 0)
        owner.save_until(2)
    assert owner.save_until(3) == 0
    assert load_verified_offset(store) == 3


def test_new_chain_starts_when_deltas_reach_the_full_size(tmp_path):
    owner = Owner(DirectoryStore(tmp_path))
    assert [owner.save_until(offset) for offset in (1, 51, 101, 102)] == [0, 1, 0, 1]


def test_snapshot_holds_the_sum_of_the_changed_keys_only():
    def create_shard(number, sketch):
        return RestoredShard(CheckpointHeader(IDENTITY, number, {number: 1}, 0, cutoff=5.0 + number), sketch)

    shards, tracker = (
        [create_shard(0, build_sketch(1)), create_shard(1, build_sketch(0))],
        ShardChangeTracker(),
    )
    assert tracker.pop_changed_keys(shards) == {*map(str, range(50)), "temporary-1"}
    assert tracker.pop_changed_keys(shards) == set()

    apply_event(shards[0].sketch, 2)
    shards[1] = create_shard(1, build_sketch(0))  # as after a change of owner
    shards[1].sketch.insert([[0, 0]], keys=["7"])
    snapshot = KeyedSnapshot(shards[:1], shards[1:], tracker.pop_changed_keys(shards))
    expected = (shards[0].sketch + shards[1].sketch).select_keys(["2", "7"])
    shards[0].sketch.insert([[0, 0]], keys=["2"])
    assert snapshot.keys == ["2", "7", "temporary-1"] and snapshot.sketch == expected
    assert (snapshot.count, snapshot.offsets, snapshot.cutoff) == (2003, {0: 1, 1: 1}, 5.0)


@pytest.mark.kafka
def test_topic_is_trimmed_by_complete_chains_and_survives_torn_writes(stream, config, monkeypatch):
    monkeypatch.setattr(keyed, "MAX_DELTAS", 3)
    owner = Owner(TopicStore(config))
    assert [owner.save_until(offset) for offset in range(1, 12)] == [0, 1, 2, 3] * 2 + [0, 1, 2]
    with open_scan_consumer(config) as consumer:  # a checkpoint has one chunk and a manifest
        assert poll_until(lambda: fetch_watermarks(consumer, config.topics.state, 0) == (8, 22), 60)
    stream.send_records("state", [b"from a writer that crashed"], key=b"abc/0")
    assert load_verified_offset(TopicStore(config)) == 11

    def reject_newest_chain(checkpoint):
        if checkpoint.header.offsets[0] >= 9:
            raise CorruptCheckpointError("injected")
        return parse_sketch(checkpoint)

    assert TopicStore(config).load_newest(0, reject_newest_chain) == build_sketch(8)
    assert owner.save_until(12) == 0


@pytest.mark.kafka
def test_former_owner_cannot_hide_or_break_the_chain_of_the_owner(config, monkeypatch):
    monkeypatch.setattr(keyed, "MAX_DELTAS", 1)
    former = Owner(TopicStore(config))
    former.save_until(1)
    owner = Owner(TopicStore(config), 1)
    assert [owner.save_until(offset) for offset in (10, 11)] == [0, 1]
    assert [former.save_until(offset) for offset in (2, 3, 4)] == [0, 1, 0]
    assert load_verified_offset(TopicStore(config)) == 11

    owner.save_until(12)
    for offset in range(20, 25):  # the former owner is ahead now, and deletes the owner's chain
        former.save_until(offset)
    assert owner.save_until(30) == 0
    assert load_verified_offset(TopicStore(config)) == 30


@pytest.mark.kafka
def test_leader_follows_deltas_and_changes_of_owner(config):
    owner, tracker = Owner(TopicStore(config)), ShardChangeTracker()
    owner.save_until(1)
    owner.save_until(2)
    with closing(PeerReader(config, IDENTITY)) as reader:

        def wait_for_offset(offset):
            deadline = time.monotonic() + 60
            while not (peers := reader.poll_checkpoints({0})) or peers[0].offsets != {0: offset}:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            assert peers[0].sketch == build_sketch(offset)
            return peers[0].sketch, tracker.pop_changed_keys(peers.values())

        first_sketch, keys = wait_for_offset(2)
        assert len(keys) == 50
        owner.save_until(3)
        owner.save_until(4)
        sketch, keys = wait_for_offset(4)
        assert sketch is first_sketch and keys == {"3", "4", "temporary-2"}

        owner = Owner(TopicStore(config), 2)  # its full checkpoint is behind, and its delta is ahead
        assert [owner.save_until(offset) for offset in (3, 5)] == [0, 1]
        assert wait_for_offset(5)[1] == {"5", "temporary-3"}
