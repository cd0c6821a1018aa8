"""Clusterings of many high-dimensional centres, which may exceed the record size of their topics."""

import json
from contextlib import closing

import pytest
from confluent_kafka.cimpl import NewTopic

from streamproc import parts
from streamproc.client import Client
from streamproc.config import make_config
from streamproc.errors import ConfigError
from streamproc.kafka import connection
from streamproc.kafka.clusterings import fetch_latest_clustering, fetch_latest_clusterings
from streamproc.kafka.topics import fetch_topic_settings, prepare_topics
from streamproc.pipeline.sinks.label_clusterings import ClusteringFollower
from streamproc.pipeline.sinks.topics import ClusteringPublisher, create_source_header
from streamproc.protocol import Cluster, Clustering, KeyedBatch, KeyedEntry
from streamproc.solver_options import validate_record_size

LONGEST_FLOAT = -1.2345678901234567e-100


def make_record(config, k, sequence=1, key=None):
    point = [LONGEST_FLOAT] * config.points.dim
    interval = LONGEST_FLOAT, LONGEST_FLOAT
    clusters = [Cluster(id_, point, LONGEST_FLOAT, LONGEST_FLOAT, interval, point) for id_ in range(k)]
    fields = {"objective": "k-median", "points": 1, "cost": 0.0, "cost_interval": (0.0, 0.0), "exact": False}
    return Clustering(
        stream=config.name, key=key, sequence=sequence, k=k, coreset_size=1, clusters=clusters, **fields
    )


def make_stream_config(stream, dim, **settings):
    kafka = {"bootstrap.servers": stream.broker}
    return make_config({"name": stream.name, "kafka": kafka, "points": {"dim": dim}, **settings})


def create_default_size_topics(config):
    """Create the topics for results as a managed service would, with a broker's default limit of 1 MB."""
    topics = [NewTopic(config.topics.clusterings, 1, config={"cleanup.policy": "compact"})]
    admin = connection.create_admin_client(config)
    for future in admin.create_topics([*topics, NewTopic(config.topics.answers, 1)]).values():
        future.result()


def test_incomplete_record_is_skipped(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 4)
    first, second = (list(parts.split_record(b"a/b", value)) for value in (b"0123456789", b"abcdefghi"))
    joiner = parts.PartJoiner(lambda record: record, lambda record, value: (record[0], value))
    aborted, partly_compacted = first[:2], [first[0], *first[2:]]
    records = [*first[1:], *aborted, *first, (b"c", None), *partly_compacted, (b"c", b'{"parts":'), *second]
    joined = [each for record in records for each in joiner.join_records([record])]
    assert joined == [(b"a/b", b"0123456789"), (b"c", None), (b"c", b'{"parts":'), (b"a/b", b"abcdefghi")]


def test_format_1_is_readable():
    digest = b"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    records = [(b"\xff0/k", b"ab"), (b"\xff1/k", b"c"), (b"k", b'{"parts":2,"sha256":"%s"}' % digest)]
    joiner = parts.PartJoiner(lambda record: record, lambda _, value: value)
    assert list(joiner.join_records(records)) == [b"abc"]


def test_limit_allows_the_largest_k_for_common_embeddings():
    validate_record_size(65_536, 1536)
    with pytest.raises(ConfigError, match="choose a k of at most 6,291"):
        validate_record_size(10_000, 16_000)


@pytest.mark.kafka
def test_clustering_within_the_topic_limit_is_one_record_and_is_compacted_soon(stream):
    config = make_stream_config(stream, 305, clustering={"k": 4096})
    publisher = ClusteringPublisher(config, prepare_topics(config))
    publisher.take_over()
    publisher.append(record := make_record(config, 4096))
    with Client(config) as client:
        assert client.latest() == record
    assert [each["k"] for each in stream.read_history("clusterings")] == [4096]
    settings = fetch_topic_settings(connection.create_admin_client(config), config.topics.clusterings)
    assert int(settings["min.compaction.lag.ms"].value) < 3600_000


@pytest.mark.kafka
@pytest.mark.parametrize("key", [None, "Berlin"])
def test_every_reader_joins_a_split_clustering(stream, key):
    config = make_stream_config(stream, 1000, key_by=key and "city")
    create_default_size_topics(config)
    identity = prepare_topics(config)

    def publish_as_new_leader(record):
        publisher = ClusteringPublisher(config, identity)
        if key is None:
            previous = publisher.take_over()
            publisher.append(record)
            return previous
        entries = publisher.take_over_keys()
        publisher.append_keyed(KeyedBatch([KeyedEntry(record)], []))
        return entries[0].clustering if entries else None

    first, second, third = (make_record(config, k, number, key) for number, k in enumerate((200, 50, 1), 1))
    publish_as_new_leader(first)
    with Client(config) as client, closing(connection.create_consumer(config)) as consumer:
        follower = ClusteringFollower(config, consumer, create_source_header(identity))
        subscription = client.subscribe()
        assert client.latest(key) == next(subscription) == follower.latest_record == first
        assert (fetch_latest_clusterings(config)[key] if key else fetch_latest_clustering(config)) == first
        assert publish_as_new_leader(second) == first
        assert next(subscription) == second
        while follower.latest_record == first:
            follower.poll_clusterings(0.1)
        assert follower.latest_record == second
        assert publish_as_new_leader(third) == second
        assert client.latest(key) == third
        assert client.latest(key, at=first.time) == first

    # Compaction keeps the last value of each key, so no part of an earlier clustering may remain.
    last_values = {}
    while b'"sequence":3' not in (last_values.get((key or config.name).encode()) or b""):
        last_values |= {record.key: record.value for record in stream.read("clusterings")}
    assert len(last_values) > 10
    assert [json.loads(value)["k"] for value in filter(None, last_values.values())] == [1]
