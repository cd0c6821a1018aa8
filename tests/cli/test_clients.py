"""produce, query and tail against real Kafka."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from kafka import KafkaConsumer, KafkaProducer
from kafka.partitioner import murmur2

from tests.worker.harness import Stream, generate_blobs

pytestmark = pytest.mark.kafka


@pytest.fixture
def stream(broker, tmp_path):
    with closing(Stream(broker, tmp_path)) as stream:
        yield stream


def test_produce_query_tail(run, stream):
    stream.write_config(points='columns = ["x", "y"]')
    rows = [f"{i},{y!r},{x!r}\n" for i, (x, y) in enumerate(generate_blobs(100_000).tolist())]
    Path("in.csv").write_text("id,y,x\n" + "".join(rows))
    assert "Sent 100,000 events" in run("produce in.csv").stdout  # before any worker has made the topics
    stream.start()
    assert json.loads(run("query --json").stdout)["points"] == 100_000

    # The invalid row is beyond the first block, so valid batches precede it.
    Path("bad.csv").write_text("id,y,x\n" + "".join(rows * 2) + "7,inf,1\n")
    assert "bad.csv, line 200002" in run("produce bad.csv", status=1).stderr
    assert "wrong dimension" in run("produce -", stdin='{"point": [1, 2, 3]}', status=1).stderr

    run("produce -", stdin="op,id,y,x\n" + "".join(f"delete,{row}" for row in rows[1:]))
    answer = json.loads(run("query --k 1 --objective k-means --json").stdout)
    assert (answer["points"], answer["rejected"], answer["objective"]) == (1, 0, "k-means")
    assert np.allclose(answer["clusters"][0]["center"], generate_blobs(100_000)[0])

    stream.wait_for_clustering(answer["offsets"])
    assert json.loads(run("tail --json --count 1").stdout)["offsets"] == answer["offsets"]
    assert "1 point," in run("tail --count 1").stdout


def test_produce_in_table_mode(run, stream):
    stream.write_config(points='columns = ["x", "y"]', top='mode = "table"')
    rows = [f",r{i},{i},0\n" for i in range(50)] + [f"delete,r{i}\n" for i in range(49)] + [",r49,7,8\n"]
    for _ in range(2):
        assert "Sent 100 events" in run("produce -", stdin="op,id,x,y\n" + "".join(rows)).stdout
    topic = stream.get_topic("events")
    with closing(
        KafkaConsumer(topic, bootstrap_servers=stream.broker, auto_offset_reset="earliest")
    ) as reader:
        records = [next(reader) for _ in range(200)]
        count = len(reader.partitions_for_topic(topic))
    assert all(record.partition == (murmur2(record.key) & 0x7FFFFFFF) % count for record in records)
    assert sum(record.value is None for record in records) == 98
    stream.start()
    answer = json.loads(run("query --k 1 --json").stdout)
    assert (answer["points"], answer["rejected"], answer["clusters"][0]["center"]) == (1, 0, [7, 8])


@pytest.mark.parametrize("mode", ["events", "table"])
def test_produce_vectors_with_weights_and_groups(run, stream, mode):
    points = 'dim = 2\nvector = "at.v"\nweight = "w"\ngroup = "g"'
    stream.write_config(points=points, top=f'mode = "{mode}"\nrecords.id = "key"')
    rows = [{"key": i, "at": {"v": [i, 0]}, "w": i + 0.5, "g": "ab"[i % 2]} for i in range(3)]
    run("produce -", stdin="\n".join(map(json.dumps, [*rows, rows[1] | {"op": "delete"}])))
    stream.start()
    answer = json.loads(run("query --k 1 --json").stdout)
    assert (answer["points"], answer["rejected"], answer["clusters"][0]["size"]) == (2, 0, 3)


def test_tail_shows_only_committed_clusterings(run, stream):
    run("produce -", stdin="1,2\n")
    record = {"stream": "s", "objective": "k-median", "k": 1, "points": 0, "cost": 0, "cost_interval": [0, 0]}
    record |= {"exact": True, "coreset_size": 0, "clusters": []}
    with closing(KafkaProducer(bootstrap_servers=stream.broker, transactional_id=stream.name)) as producer:
        producer.init_transactions()
        for sequence in range(1, 25):
            producer.begin_transaction()
            producer.send(
                stream.get_topic("clusterings"), json.dumps(record | {"sequence": sequence}).encode(), b"s"
            )
            producer.flush()
            (producer.commit_transaction if sequence in (1, 3) else producer.abort_transaction)()

    def read_sequences(options):
        return [json.loads(line)["sequence"] for line in run(f"tail --json {options}").stdout.splitlines()]

    assert read_sequences("--from-start --count 2") == [1, 3]
    assert read_sequences("--count 1") == [3]


def test_a_query_without_worker_reports_lag(run, stream, monkeypatch):
    monkeypatch.setattr("streamproc.client.connection.TOPIC_TIMEOUT_SECONDS", 0.3)
    assert "does not exist; start `streamproc worker`" in run("query", status=1).stderr
    monkeypatch.setattr("streamproc.client.connection.TOPIC_TIMEOUT_SECONDS", 10)
    run("produce -", stdin="1,2\n")
    message = run("query --timeout 0.5", status=1).stderr
    assert "no answer" in message
    assert "shard 0 has a lag of 1" in message


def test_a_query_that_times_out_names_the_shard(run, stream):
    stream.start()
    with closing(KafkaProducer(bootstrap_servers=stream.broker, transactional_id=stream.name)) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(stream.get_topic("events"), b'{"point": [1, 2]}', partition=2)
        producer.flush()
        assert "shard 0 lags: partition 2" in run("query --timeout 4", status=1).stderr
        producer.abort_transaction()
