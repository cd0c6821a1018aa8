import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewPartitions
from kafka import KafkaProducer
from kafka.partitioner import murmur2
from kafka.producer.record_accumulator import RecordAccumulator

from streamproc.batches import EventBatch
from streamproc.client import Client, UserError
from streamproc.client.partitioning import assign_partitions
from streamproc.config import make_config
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_committed_end_offsets, open_scan_consumer, scan_forward
from streamproc.kafka.topics import wait_for_leaders
from streamproc.pipeline.decoders.columns import build_table
from streamproc.schemas import schema

POINTS = 'columns = ["x", "y"]\nweight = "w"\ngroup = "g"'
ROWS = {"y": [0, 10], "note": ["a", "b"], "x": [1.0, 2.0], "id": ["a", "b"], "w": [1, 3], "g": ["n", "s"]}


def create_offline_client(monkeypatch, mode="events", **points):
    """Return a client, and the list that receives the table of each batch that it would write."""
    client, tables = Client(make_config({"name": "s", "mode": mode, "points": points})), []

    def write_events(batches):
        tables.extend(build_table(events, client.config) for events in batches)

    monkeypatch.setattr(client, "write_events", write_events)
    return client, tables


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch, dict])
def test_frames_are_matched_by_name(monkeypatch, frame):
    client, tables = create_offline_client(monkeypatch, columns=["x", "y"], weight="w", group="g")
    client.insert(frame(ROWS))
    assert tables[0].to_pydict() == {"point": [[1, 0], [2, 10]]} | {k: ROWS[k] for k in ("id", "w", "g")}
    client, tables = create_offline_client(monkeypatch, dim=2, vector="at.v")
    client.insert(frame({"at": [{"v": [1, 2]}], "id": [7]}))
    assert tables[0].to_pydict() == {"point": [[1, 2]], "id": [7]}


@pytest.mark.parametrize(
    "ids", [[17, "a"], [2**70, 1], np.array(["a", "b"]), range(2), pd.Categorical(["a", "b"])]
)
def test_id_types(monkeypatch, ids):
    client, tables = create_offline_client(monkeypatch, dim=1)
    client.insert([[1], [2]], ids)
    assert list(map(str, tables[0]["id"].to_pylist())) == list(map(str, ids))


@pytest.mark.parametrize(
    ("mode", "call", "cause"),
    [
        ("events", lambda c: c.insert([[1, 2], [3, np.nan]]), "row 1: coordinate 'y' is NaN"),
        ("events", lambda c: c.insert([[1, 2, 3]]), "wrong dimension"),
        ("events", lambda c: c.insert(pd.DataFrame({"x": [1], "z": [2]})), "no column `y`"),
        ("events", lambda c: c.insert(pl.DataFrame({"x": [1], "y": ["far"]})), "must be numbers"),
        ("events", lambda c: c.insert({"x": [1], "y": [2], "op": ["delete"]}), "`op` column"),
        ("events", lambda c: c.insert([[1, 2]], [1, 2]), "2 ids for 1 points"),
        ("events", lambda c: c.insert([[1, 2]], [1.5]), "integers or strings"),
        ("events", lambda c: c.insert([[1, 2]], weights=[1]), "has no weights"),
        ("events", lambda c: c.delete(ids=[1]), "give the points"),
        ("events", lambda c: c.update([[1, 2]], old=[[1, np.inf]]), "in old: row 0"),
        ("events", lambda c: c.upsert([[1, 2]], [1]), "only mode"),
        ("events", lambda c: c.query(k=0), "invalid query"),
        ("table", lambda c: c.insert([[1, 2]]), "needs an id"),
        ("table", lambda c: c.delete(ids=[1, None]), "row 1: the id is missing"),
    ],
)
def test_bad_input_sends_nothing(monkeypatch, mode, call, cause):
    client, tables = create_offline_client(monkeypatch, mode, columns=["x", "y"])
    with pytest.raises(UserError, match=cause):
        call(client)
    assert not tables


def test_latitude_first_stream_needs_named_columns(monkeypatch):
    client, tables = create_offline_client(monkeypatch, columns=["lat", "lon"], metric="haversine")
    client.insert({"lon": [170.0], "lat": [60.0]})
    assert tables[0].to_pydict() == {"point": [[60, 170]]}  # a frame has the order of the configuration file
    for call in (lambda: client.insert([[60, 10]]), lambda: client.query(centers=[[60, 10]])):
        with pytest.raises(UserError, match="order is ambiguous"):
            call()


def test_integer_id_and_its_text_share_a_partition():
    for data_type, ids in (
        (pa.int64(), [*range(-500, 500), -(2**63), 2**63 - 1]),
        (pa.uint64(), [2**64 - 1]),
        (pa.int8(), [-128]),
    ):
        texts = pa.array(["padding", *map(str, ids)])[1:]
        assert np.array_equal(
            assign_partitions(pa.array(ids, data_type), 7, 0), assign_partitions(texts, 7, 0)
        )
    assert assign_partitions(pa.array([None, ""], pa.string()), 7, 5).tolist() == [5, 0]


@pytest.mark.parametrize("ids", [range(0, 32_000, 4), [f"user-{n}@example.com" for n in range(8000)]])
def test_ids_are_spread_over_the_partitions(ids):
    assert np.bincount(assign_partitions(pa.array(ids), 8, 0)) == pytest.approx([1000] * 8, rel=0.15)


@pytest.mark.kafka
def test_deletion_from_new_client_follows_its_insertion_in_one_partition(stream):
    points = np.random.default_rng(0).normal(size=(600, 2))
    with Client(stream.config) as client:
        client.insert(points, range(600))
    for start in range(0, 60, 10):
        with Client(stream.config) as client:
            client.delete(points[start : start + 10], [str(id_) for id_ in range(start, start + 10)])
    topic, live_ids = stream.get_topic("events"), []
    ends = fetch_committed_end_offsets(connection.create_admin_client(client.config), topic, 10)
    with open_scan_consumer(client.config) as consumer:
        for partition, end in ends.items():
            partition_ids = set()
            for record in scan_forward(consumer, topic, partition, 0, end):
                frame = pa.ipc.open_stream(record.value()).read_all()
                ids = set(map(int, frame["id"].to_pylist()))
                partition_ids = partition_ids - ids if "op" in frame.column_names else partition_ids | ids
            live_ids += partition_ids
    assert sorted(live_ids) == list(range(60, 600))


def test_a_failure_to_connect_leaves_no_thread(monkeypatch):
    monkeypatch.setattr("streamproc.client.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address, before = f"127.0.0.1:{closed.getsockname()[1]}", set(threading.enumerate())
        config = make_config({"name": "a", "points": {"dim": 2}, "kafka": {"bootstrap.servers": address}})
        with Client(config) as client, pytest.raises(UserError, match="cannot reach Kafka"):
            client.latest()
    assert set(threading.enumerate()) <= before


def test_client_imports_neither_numba_nor_faust():
    code = (
        "import sys, sketches, streamproc.client.validation, streamproc.client.writer, streamproc.schemas\n"
        "print({'numba', 'faust', 'sklearn', 'river'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.kafka
@pytest.mark.parametrize("top", ["", 'mode = "table"', 'mode = "table"\nrecords.id_from = "field"'])
def test_write_query_and_subscribe(stream, top):
    stream.write_config(points=POINTS, top=top)
    with Client(stream.config) as client:
        assert client.insert(pl.DataFrame(ROWS)) == 2
        assert client.latest() is None
        stream.start()
        with ThreadPoolExecutor(3) as threads:
            assert sum(threads.map(lambda i: client.insert([i, i], i, weights=2, groups="n"), range(6))) == 6
        assert client.insert(np.empty((0, 2)), [], weights=[]) == 0
        moved = pd.DataFrame(ROWS).assign(x=[4.0, 8.0], w=[3, 1], g=["s", "n"])
        client.update(moved, old=pa.table(ROWS))
        if top:
            client.delete(ids=range(6))
        else:
            client.delete([[i, i] for i in range(6)], range(6), weights=2, groups="n")

        answer = client.query(np.int64(1), "k-means")
        assert (answer.points, answer.rejected, answer.unmatched_deletes) == (2, 0, 0)
        assert answer.clusters[0].center == [5, 2.5]
        assert client.query(1, group="n", columns=["y"]).clusters[0].center == [10]
        assert client.query(centers=pd.DataFrame({"y": [0], "x": [8]})).cost == pytest.approx(22)
        more = client.query(1, curve=(1, 2), isolated=1)
        assert ([each.k for each in more.curve], len(more.isolated)) == ([1, 2], 1)
        with pytest.raises(UserError, match="refused"):
            client.query(columns=["z"])
        with closing(client.subscribe()) as clusterings:
            seen = next(each for each in clusterings if each.offsets == answer.offsets)
        assert client.latest().sequence >= seen.sequence

    stream.send_records("events", [b"not JSON"], partition=0)
    stream.wait_for_record("rejected", lambda record: True)
    topics = {"queries": "query", "answers": "answer", "clusterings": "clustering", "rejected": "rejected"}
    for topic, name in topics.items():
        records, validator = stream.read_history(topic), jsonschema.Draft202012Validator(schema(name))
        assert records
        for record in records:
            validator.validate(record)
            assert not validator.is_valid(record | {next(iter(record)): [None]})


def add_partitions(stream, count):
    admin, topic = AdminClient({"bootstrap.servers": stream.broker}), stream.get_topic("events")
    admin.create_partitions([NewPartitions(topic, count)])[topic].result()
    while len(wait_for_leaders(admin, [topic]).topics[topic].partitions) < count:
        pass


@pytest.mark.kafka
def test_the_docs_code_runs_and_a_query_covers_new_partitions(stream):
    stream.write_config(points='columns = ["lon", "lat"]\ngroup = "region"', top="labels = true")
    stream.start()
    pages = "".join(
        (Path(__file__).parents[2] / "docs" / name).read_text() for name in ("client.md", "labels.md")
    )
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", pages, re.DOTALL | re.MULTILINE))
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=stream.directory, text=True)
    assert printed.startswith("1000\n")
    assert re.search(r"^cluster \d+$", printed, re.MULTILINE)

    with Client(stream.config) as client:
        assert len(client.query(1).offsets) == 4
        add_partitions(stream, 5)
        producer = Producer({"bootstrap.servers": stream.broker})
        producer.produce(stream.get_topic("events"), b'{"lon": 1, "lat": 2}', partition=4)
        producer.flush()
        assert client.query(1).points == 1002
    assert stream.read_history("queries")[-1]["offsets"]["4"] == 1


@pytest.mark.kafka
def test_keys_are_partitioned_by_current_partition_count(stream):
    stream.write_config(top='mode = "table"')
    with Client(stream.config) as client:
        client.insert([[0, 0]], ["first"])
        add_partitions(stream, 3)
        client.insert(np.zeros((30, 2)), range(30))
        ends = fetch_committed_end_offsets(
            connection.create_admin_client(client.config), stream.get_topic("events"), 10
        )
    expected = Counter((murmur2(str(id_).encode()) & 0x7FFFFFFF) % 3 for id_ in range(30)) + Counter([0])
    assert ends == expected


@pytest.mark.kafka
def test_interrupted_write_reports_progress_and_sends_nothing_later(stream, monkeypatch):
    def generate_batches():
        yield EventBatch(np.ones((1, 2)))
        raise KeyboardInterrupt

    # The producer cannot send its batch, as when the broker is unreachable.
    monkeypatch.setattr(RecordAccumulator, "ready", lambda *_, **__: (set(), 0.1, False))
    with Client(stream.config) as client:
        with client._pool.acquire_producer() as producer:
            sender = producer._producer._sender
        with pytest.raises(KeyboardInterrupt, match="The first 0 rows"):
            client.write_events(generate_batches())
    sender.join(60)
    assert not sender.is_alive()


@pytest.mark.kafka
def test_latest_times_out_without_records(stream, monkeypatch):
    with Client(stream.config) as client:
        client.create_missing_topics()
        stream.send_records("clusterings", [b"{}"], key=b"s")
        monkeypatch.setattr("streamproc.client.connection.PooledConsumer._fetch_records", lambda consumer: [])
        monkeypatch.setattr("streamproc.client.connection.REQUEST_TIMEOUT_SECONDS", 1)
        with pytest.raises(UserError, match="no records were received"):
            client.latest()


@pytest.mark.kafka
def test_the_faust_example_sees_only_committed_clusterings(stream):
    Client(stream.config).create_missing_topics()
    record = {"stream": "s", "objective": "k-median", "k": 1, "points": 1, "cost": 0, "cost_interval": [0, 0]}
    record |= {"exact": True, "coreset_size": 1}
    record["clusters"] = [{"id": 4, "center": [1, 2], "size": 1, "mean_distance": 0}]
    with closing(KafkaProducer(bootstrap_servers=stream.broker, transactional_id=stream.name)) as producer:
        producer.init_transactions()
        for sequence, kind, cluster in ((1, "born", 4), (2, "born", 5), (2, "died", 3)):
            producer.begin_transaction()
            value = record | {"sequence": sequence, "changes": [{"type": kind, "cluster": cluster}]}
            producer.send(stream.get_topic("clusterings"), json.dumps(value).encode(), b"s")
            producer.flush()
            (producer.abort_transaction if cluster == 5 else producer.commit_transaction)()
    example = Path(__file__).parents[2] / "examples" / "faust_agent.py"
    with (stream.directory / "worker.log").open("wb") as log:
        stream.process = subprocess.Popen(
            [sys.executable, example, "worker", "--without-web"],
            env=os.environ | {"STREAM": stream.name, "BROKER": stream.broker},
            cwd=stream.directory,
            stdout=log,
            stderr=log,
        )
    stream.wait_until(lambda: "2: cluster 3 died" in stream.read_log())
    assert "1: cluster 4 born at [1.0, 2.0]" in stream.read_log()
    assert "cluster 5" not in stream.read_log()
