"""The query agent of a keyed stream, with a sink that stores its records in memory."""

import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from sketches import Coreset, KeyedSketch
from streamproc.config import make_config
from streamproc.errors import InvalidQueryError, KafkaUnavailableError
from streamproc.kafka.clusterings import build_entry_headers, parse_entry
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.queries import keyed
from streamproc.pipeline.queries.agent import PublishJob, QueryAgent, TakeoverJob
from streamproc.protocol import BadQuery, KeyedEntry, QueryOptions, decode_query
from streamproc.snapshot import KeyedSnapshot
from tests.worker.harness import TIMEOUT_SECONDS, generate_blobs

X = generate_blobs(120, groups=2)


class KeyedFixture:
    """A keyed sketch, the agent that publishes it, and the entries that it has published."""

    def __init__(self, config=None, monitor=None, points=None, labels=False, **clustering):
        settings = {"name": "s", "key_by": "city", "labels": labels, "points": {"dim": 2} | (points or {})}
        self.config = config or make_config(settings | {"clustering": {"k": 2} | clustering})
        self.monitor = monitor or Monitor()
        self.sketch = KeyedSketch(**self.config.get_sketch_options())
        self.offset, self.entries, self.last_entries = 0, [], {}
        self.sink = Mock(
            acquire_keyed_leadership=lambda: list(self.last_entries.values()),
            publish_keyed_clusterings=self.store_batch,
        )
        self.agent = QueryAgent(self.config, self.sink, self.monitor)
        self.take_over()

    def close(self):
        self.agent.close()

    def store_batch(self, batch):
        self.entries += batch.entries
        self.last_entries |= {entry.clustering.key: entry for entry in batch.entries}
        for key in batch.deleted_keys:
            del self.last_entries[key]

    def take_over(self):
        self.agent.run_sequence_job(TakeoverJob())

    def take_snapshot(self, keys=None):
        self.offset += 1
        header = SimpleNamespace(shard=0, span=None, cutoff=None, rejected=0)
        shard = SimpleNamespace(sketch=self.sketch, offsets={0: self.offset}, create_header=lambda: header)
        return KeyedSnapshot([shard], [], keys)

    def publish_keys(self, keys=None, timeout_seconds=TIMEOUT_SECONDS):
        """Return the records that one job publishes, by key."""
        start = len(self.entries)
        self.agent.run_sequence_job(
            job := PublishJob(self.take_snapshot(keys), timeout_seconds=timeout_seconds)
        )
        job.done.result()
        return {entry.clustering.key: entry.clustering for entry in self.entries[start:]}


@pytest.fixture
def fixture():
    with closing(KeyedFixture()) as fixture:
        fixture.sketch.insert(X, keys="a")
        fixture.sketch.insert(X[:50], keys="b")
        yield fixture


def get_ids(record):
    return sorted(cluster.id for cluster in record.clusters)


def test_new_leader_continues_each_sequence_and_skips_unchanged_keys(fixture):
    fixture.sketch.insert(X[:9], keys="c")
    first = fixture.publish_keys()
    assert {key: (record.sequence, record.points) for key, record in first.items()} == {
        "a": (1, 120),
        "b": (1, 50),
        "c": (1, 9),
    }
    fixture.sketch.insert(X[50:60], keys="b")
    fixture.sketch.delete(X[:9], keys="c")
    fixture.take_over()
    second = fixture.publish_keys()
    assert second.keys() == {"b", "c"} and second["c"].is_empty
    assert (second["b"].sequence, get_ids(second["b"]), second["b"].changes) == (2, get_ids(first["b"]), [])


@pytest.mark.parametrize("changes_leader", [False, True])
def test_emptied_key_is_published_once_and_reuses_no_id(fixture, changes_leader):
    first = fixture.publish_keys()["b"]
    fixture.sketch.delete(X[:50], keys="b")
    empty = fixture.publish_keys(["b"])["b"]
    assert empty.is_empty and not empty.clusters
    assert sorted((change.type, change.cluster) for change in empty.changes) == [
        ("died", id_) for id_ in get_ids(first)
    ]
    assert fixture.monitor.get_history("b") is None and fixture.monitor.load_coreset("b") is None
    if changes_leader:
        fixture.take_over()
    assert not fixture.publish_keys(["a", "b", "never seen"])
    fixture.sketch.insert(X[:50], keys="b")
    returned = fixture.publish_keys(["b"])["b"]
    assert returned.sequence == 3 and min(get_ids(returned)) > max(get_ids(first))


def test_empty_key_gets_tombstone_after_retention(fixture, monkeypatch):
    fixture.publish_keys()
    fixture.sketch.delete(X[:50], keys="b")
    fixture.publish_keys(["b"])
    assert "b" in fixture.last_entries
    monkeypatch.setattr(keyed, "EMPTY_KEY_RETENTION_SECONDS", 0)
    fixture.publish_keys([])
    assert fixture.last_entries.keys() == {"a"}


def test_failed_commit_is_repeated_after_takeover(fixture):
    fixture.sink.publish_keyed_clusterings = Mock(side_effect=KafkaUnavailableError("fenced"))
    with pytest.raises(KafkaUnavailableError):
        fixture.publish_keys()
    fixture.sink.publish_keyed_clusterings = fixture.store_batch
    fixture.take_over()
    assert {key: record.sequence for key, record in fixture.publish_keys().items()} == {"a": 1, "b": 1}


def test_blocked_large_keys_delay_no_small_key(fixture, monkeypatch):
    fixture.publish_keys()
    release, cluster = threading.Event(), Coreset.cluster

    def cluster_after_release(coreset, **options):
        assert coreset.weights.sum() < 100 or release.wait(TIMEOUT_SECONDS)
        return cluster(coreset, **options)

    monkeypatch.setattr(Coreset, "cluster", cluster_after_release)
    monkeypatch.setattr(keyed, "LARGE_KEY_POINTS", 100)
    monkeypatch.setattr(keyed, "SLOW_SOLVE_CPU_SECONDS", np.inf)
    large_keys = [f"large-{index}" for index in range(keyed.os.process_cpu_count() + 1)]
    try:
        for round_number in range(2):
            for key in [*large_keys, "new"]:
                fixture.sketch.insert((X[:10] if key == "new" else X) + round_number, keys=key)
            published = fixture.publish_keys([*large_keys, "new"], timeout_seconds=0)
            while not published:
                published = fixture.publish_keys([], timeout_seconds=0.05)
            assert published.keys() == {"new"}
        assert max(entry.covered_offsets[0] for entry in fixture.entries if entry.covered_offsets) == 1
    finally:
        release.set()
    published = fixture.publish_keys([])
    assert {key: (each.sequence, each.points) for key, each in published.items()} == dict.fromkeys(
        large_keys, (2, 240)
    )
    assert fixture.entries[-1].covered_offsets == {0: fixture.offset}


def test_changes_that_cancel_still_advance_the_labellers():
    with closing(KeyedFixture(labels=True)) as fixture:
        fixture.sketch.insert(X, keys="a")
        first, second = fixture.publish_keys()["a"], fixture.publish_keys()["a"]
    assert (second.sequence, second.clusters, second.changes) == (2, first.clusters, [])
    assert fixture.entries[-1].covered_offsets == second.offsets == {0: 2}


def test_weights_and_constraints_apply_to_each_key():
    with closing(KeyedFixture(points={"weight": "w"}, max_size=130, fixed=[[0, 0]])) as fixture:
        fixture.sketch.insert(X, keys="feasible", weights=2.0)
        fixture.sketch.insert(X, keys="infeasible", weights=3.0)
        records = fixture.publish_keys()
        sizes = [cluster.size for cluster in records["feasible"].clusters]
        assert sum(sizes) == pytest.approx(240) and max(sizes) <= 130.001
        assert records["infeasible"].infeasible and not records["feasible"].infeasible
        fixture.sketch.delete(X, keys="feasible", weights=2.0)
        assert not fixture.publish_keys(["feasible"])["feasible"].clusters


def test_query_selects_one_key(fixture):
    published = fixture.publish_keys()["b"]

    def answer_query(**options):
        return fixture.agent.answer_query(QueryOptions(**options), fixture.take_snapshot())

    answer = answer_query(key="b")
    assert (answer.key, answer.points, get_ids(answer)) == ("b", 50, get_ids(published))
    assert len(answer_query(key="a", k=5).clusters) == 5
    assert "no live point has the key '7'" in answer_query(key=7).warnings[0]
    with pytest.raises(InvalidQueryError, match="for each `city`; give a key"):
        answer_query()


def test_entry_headers_keep_format_1():
    headers = [("input-digest-v1", b"0f3a"), ("covered-offsets-v1", b'{"0":7,"3":12}')]
    entry = KeyedEntry(None, b"0f3a", {0: 7, 3: 12})
    assert build_entry_headers(entry) == headers
    assert parse_entry(None, Mock(headers=lambda: headers)) == entry


def test_query_with_oversized_key_is_refused_when_decoded():
    with pytest.raises(BadQuery, match="the key has 2,000 bytes") as caught:
        decode_query(b'{"request_id": "r", "key": "%s"}' % (b"a" * 2000))
    assert caught.value.request_id == "r"
