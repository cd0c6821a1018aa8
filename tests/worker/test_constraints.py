"""Constraints on a running worker."""

import threading
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from streamproc.client import Client, UserError
from streamproc.config import make_config
from streamproc.interfaces import QueriesReceived, RowBatch, ShardAssigned
from streamproc.pipeline.app import Processor
from streamproc.pipeline.modes.embedded import open_embedded_shard
from streamproc.pipeline.queries.agent import QueryAgent
from streamproc.pipeline.sketch_agent import SketchAgent
from streamproc.protocol import Query
from streamproc.results import result_of
from tests.labels.test_stream import read_labels
from tests.worker.harness import TIMEOUT_SECONDS, encode_events, generate_blobs


def configure_clustering(stream, settings, **config_options):
    stream.write_config(**config_options)
    stream.config.write_text(stream.config.read_text().replace("k = 8", settings))


@pytest.mark.kafka
def test_sequence_continues_while_size_bounds_are_infeasible(stream):
    configure_clustering(stream, "k = 2\nmin_size = 40\nmax_size = 60\nopening_cost = 1")
    assert "opening_cost" in stream.read_startup_error()
    configure_clustering(stream, "k = 2\nmin_size = 40\nmax_size = 60")
    stream.start()
    assert stream.wait_for_clustering({})["clusters"] == []
    X = generate_blobs(200)
    for first, last, feasible in ((0, 50, False), (50, 100, True), (100, 200, False)):
        offsets = stream.send_records("events", encode_events("insert", X[first:last], range(first, last)))
        record = stream.wait_for_clustering(offsets)
        assert len(record["clusters"]) == 2
        assert (record["infeasible"] is None) == (record["constraints"] is not None) == feasible
        assert ("error" not in stream.run_query(offsets=offsets)) == feasible
        if feasible:
            assert all(40 <= cluster["size"] <= 60 for cluster in record["clusters"])
    assert "200" in record["infeasible"] and "does not meet" in record["warnings"][0]
    assert stream.run_query(k=4)["constraints"] == {"min_size": 40, "max_size": 60}
    assert stream.run_query(unconstrained=True)["constraints"] is None


@pytest.mark.kafka
def test_fair_labels_depend_on_the_group(stream):
    configure_clustering(stream, "k = 2\nfair = 0.05", points='dim = 2\ngroup = "kind"', top="labels = true")
    X = np.random.default_rng(0).normal(0, 1, (400, 2))
    X[200:, 0] += 6
    groups = np.repeat(["a", "b"], 200)  # so the nearest centres would separate the groups
    with Client(stream.config) as client:
        client.insert(X, range(400), groups=groups)
        stream.start()
        labels = read_labels(stream, 400)
        cluster_ids = [labels[str(id_)]["cluster"] for id_ in range(400)]
        clustering = next(
            record for record in client.subscribe(True) if record.sequence == labels["0"]["sequence"]
        )
        assert cluster_ids == result_of(clustering).predict(X, groups).tolist()
        for cluster, size in Counter(cluster_ids).items():
            assert cluster_ids[:200].count(cluster) / size == pytest.approx(0.5, abs=0.07)
        with pytest.raises(UserError, match="k-center"):
            client.query(objective="k-center")
        with pytest.raises(UserError, match="give fewer"):
            client.query(candidates=generate_blobs(50_000))
        assert client.query(fair=False, candidates=X[:2]).constraints.candidates == 2


def test_publishing_continues_during_a_slow_query():
    config = make_config({"name": "s", "points": {"columns": ["x"]}, "clustering": {"k": 1}})
    sink, solving, published = Mock(), threading.Event(), threading.Event()
    sink.acquire_leadership.return_value = None
    sink.write_answer.side_effect = lambda _: (solving.set(), published.wait(TIMEOUT_SECONDS))
    agents = SketchAgent(config, sink, None, shard_count=1, scheduled=False), QueryAgent(config, sink)
    with Processor("s", *agents) as processor:
        processor.put(ShardAssigned(open_embedded_shard(config, None, None)))
        processor.put(QueriesReceived([Query("slow")]))
        assert solving.wait(TIMEOUT_SECONDS)
        processor.put(RowBatch(0, pa.table({"x": [1.0]})))
        assert processor.publish_clustering().points == 1
        published.set()
