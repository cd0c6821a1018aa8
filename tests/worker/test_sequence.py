"""The record from which a new leader continues the sequence."""

import json

import pytest
from confluent_kafka import Producer

from streamproc.config import load_config
from streamproc.kafka.topics import prepare_topics
from streamproc.pipeline.sinks.topics import ClusteringPublisher
from streamproc.protocol import Clustering, encode

pytestmark = pytest.mark.kafka


def make_record(sequence):
    fields = {"objective": "k-median", "points": 0, "cost": 0.0, "cost_interval": (0.0, 0.0), "exact": True}
    return Clustering(stream="s", sequence=sequence, k=1, coreset_size=0, clusters=[], **fields)


@pytest.mark.parametrize(("id_suffix", "expected_sequence"), [("leader", 1), ("hanging", 2)])
def test_takeover_includes_only_transactions_that_survive_fencing(stream, id_suffix, expected_sequence):
    """Another transactional id simulates a transaction whose marker the broker lost."""
    config = load_config(stream.config)
    publisher = ClusteringPublisher(config, prepare_topics(config))
    assert publisher.take_over() is None
    publisher.append(make_record(1))

    settings = {"bootstrap.servers": stream.broker, "transactional.id": f"{config.name}.{id_suffix}"}
    producer = Producer(settings)
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(config.topics.clusterings, encode(make_record(2)), b"s", 0)
    assert producer.flush(30) == 0
    assert publisher.take_over().sequence == expected_sequence


def test_sequence_and_ids_continue_after_unusual_records(stream):
    config = load_config(stream.config)
    publisher = ClusteringPublisher(config, prepare_topics(config))
    fields = json.loads(encode(make_record(3))) | {"next_id": 1}
    cluster = {"id": 0, "center": [1, 2], "size": 0, "mean_distance": 0, "representative": [None, None]}
    stream.send_records("clusterings", [json.dumps(fields | {"clusters": [cluster]}).encode()], key=b"s")
    latest = publisher.take_over()
    assert (latest.sequence, latest.clusters[0].center) == (3, [1, 2])

    undecodable = fields | {"sequence": 4, "next_id": 9, "cost": None}
    stream.send_records("clusterings", [json.dumps(undecodable).encode(), b"junk"], key=b"s")
    latest = publisher.take_over()
    assert (latest.sequence, latest.next_id, latest.clusters) == (4, 9, [])
