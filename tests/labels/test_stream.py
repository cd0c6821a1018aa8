import json
import signal
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka import TopicPartition

from sketches import Coreset, Sketch
from streamproc.batches import RecordBatch, build_point_column
from streamproc.config import load_config, make_config
from streamproc.errors import UserError
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_committed_end_offsets, open_scan_consumer, scan_forward
from streamproc.kafka.topics import fetch_topic_settings, prepare_topics
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.decoders.arrow import FRAME_MAGIC, write_frames
from streamproc.pipeline.sinks.label_records import CHUNK_ROWS, build_label_chunks, encode_labels
from streamproc.pipeline.sinks.labeller import run_labeller
from streamproc.pipeline.sinks.topics import ClusteringPublisher
from streamproc.protocol import SolverOptions, decode_clustering, encode
from streamproc.results import build_empty_record, build_record, result_of
from tests.admin.conftest import AdminStream
from tests.operations.test_process import fetch_metrics
from tests.web.conftest import make_record
from tests.worker.harness import TIMEOUT_SECONDS, encode_events, generate_blobs

kafka = pytest.mark.kafka


@pytest.fixture(scope="module")
def clustering():
    sketch = Sketch(2)
    sketch.insert([[0, 0]])
    return sketch.cluster(1)


def build_label_records(records, config, clustering, sequence):
    model = SimpleNamespace(clustering=clustering, record=SimpleNamespace(sequence=sequence))
    return [
        record
        for chunk in build_label_chunks(records, config, {None: model})
        for record in encode_labels(chunk)
    ]


def build_labels(clustering, values, keys=None, **settings):
    config = make_config({"name": "t", "points": {"dim": 2}} | settings)
    indices = np.arange(len(values))
    records = RecordBatch(values, keys, None, [2] * len(values), 10 + indices, 1500 + indices)
    return [
        (key, value and json.loads(value))
        for key, value in build_label_records(records, config, clustering, 9)
    ]


def extract_distances(records):
    return [(key, value and value["distance"]) for key, value in records]


def test_each_operation_gives_its_label_or_tombstone(clustering):
    values = [
        b"junk",
        b'{"id": 1, "point": [3, 4]}',
        b'{"id": 2, "op": "update", "point": [3, 4]}',
        b'{"id": 1, "op": "update", "point": [0, 2], "old": [3, 4]}',
        b'{"point": [0, 1]}',
        b'{"op": "delete", "point": [0, 1]}',
        b'{"id": 1, "op": "delete", "point": [0, 2]}',
    ]
    records = build_labels(clustering, values)
    assert extract_distances(records) == [(b"1", 5), (b"1", 2), (None, 1), (b"1", None)]
    location = {"partition": 2, "offset": 11, "row": 0}
    assert records[0][1] == {"id": "1", "cluster": clustering.ids[0], "distance": 5, "sequence": 9} | location
    records = build_labels(clustering, values, mode="window", window="1h")
    assert extract_distances(records) == [(b"1", 5), (None, 1)]
    assert [label["expires"] for _, label in records] == [f"1970-01-01T01:00:01.50{i}000Z" for i in (1, 4)]


def test_labels_of_a_frame_have_row_indices(clustering):
    X = np.stack([np.arange(CHUNK_ROWS + 5.0), np.zeros(CHUNK_ROWS + 5)], axis=1)
    X[3] = np.nan
    ((_, frame),) = write_frames(pa.table({"point": build_point_column(X)}))
    labels = [label for _, label in build_labels(clustering, [frame])]
    assert [label["row"] for label in labels] == [label["distance"] for label in labels]
    assert len(labels) == len(X) - 1


def test_table_mode_removals_give_tombstones(clustering):
    values = [b'{"point": [3, 4]}', None, b'{"point": [1]}', b'{"op": "delete"}']
    records = build_labels(clustering, values, [b"a", b"b", b"c", b"d"], mode="table")
    assert extract_distances(records) == [(b"a", 5), (b"b", None), (b"c", None), (b"d", None)]


def read_latest_labels(stream):
    """Return the last value of each key on the labels topic, which is None after a tombstone."""
    config, table = load_config(stream.config), {}
    topic = config.topics.labels
    with open_scan_consumer(config) as consumer:
        for partition, end in fetch_committed_end_offsets(
            connection.create_admin_client(config), topic, 10
        ).items():
            for message in scan_forward(consumer, topic, partition, 0, end):
                table[message.key().decode()] = message.value() and json.loads(message.value())
    return table


def read_labels(stream, count):
    return stream.wait_until(lambda: len(table := read_latest_labels(stream)) == count and table)


@kafka
def test_all_shards_are_labelled_across_sigkill(stream, run):
    stream.write_config(shards=2, top="labels = true")
    prepare_topics(load_config(stream.config))
    X = generate_blobs(20_000)
    np.save("in.npy", X[:100])
    assert "no clustering" in run("assign in.npy", status=1).stderr
    stream.send_records("events", encode_events("insert", X[:1000], range(1000)))
    stream.start()
    read_labels(stream, 1000)
    stream.send_records("events", encode_events("insert", X[1000:15_000], range(1000, 15_000)))
    stream.stop(signal.SIGKILL)
    stream.send_records("events", encode_events("insert", X[15_000:], range(15_000, 20_000)))
    stream.start()
    read_labels(stream, len(X))
    stream.send_records("events", encode_events("delete", X[:10], range(10)))
    stream.wait_until(lambda: list(read_latest_labels(stream).values()).count(None) == 10)
    assert stream.stop() == 0

    history = {record["sequence"]: record for record in stream.read_history("clusterings")}
    table = read_latest_labels(stream)
    for id_ in range(10, len(X), 7):
        label = table[str(id_)]
        record = history[label["sequence"]]
        assert label["offset"] < record["offsets"][str(label["partition"])]
        distances = np.linalg.norm([cluster["center"] for cluster in record["clusters"]] - X[id_], axis=1)
        assert label["cluster"] == record["clusters"][distances.argmin()]["id"]
        assert label["distance"] == pytest.approx(distances.min())
    config = load_config(stream.config)
    with closing(connection.create_consumer(config, {"group.id": config.labeller_group_id})) as consumer:
        partitions = [TopicPartition(config.topics.events, partition) for partition in range(4)]
        assert (
            sum(max(0, committed.offset) for committed in consumer.committed(partitions, 10)) == len(X) + 10
        )

    result = run("assign in.npy")
    assert f"clustering {max(history)} " in result.stderr
    assert len(result.stdout.splitlines()) == 101


@kafka
def test_truncation_deletes_all_labels_with_labels_at_once(stream):
    top = 'labels = true\nlabels_at_once = true\n[records]\nformat = "debezium"'
    stream.write_config(top=top, points='columns = ["x"]')
    prepare_topics(load_config(stream.config))

    def encode_row(id_):
        return json.dumps({"op": "c", "after": {"id": id_, "x": id_}, "source": {}}).encode()

    stream.send_records("events", [encode_row(1), encode_row(2)])
    stream.start()
    read_labels(stream, 2)
    assert stream.stop() == 0
    # The restarted worker publishes once on takeover, and then not for an hour.
    stream.config.write_text(stream.config.read_text().replace("200ms", "1h"))
    last = stream.read_history("clusterings")[-1]["sequence"] + 1
    stream.start()
    stream.wait_for_record("clusterings", lambda record: json.loads(record.value)["sequence"] == last)
    stream.send_records("events", [encode_row(3), b'{"op": "t", "source": {}}', encode_row(5)])
    live = {key: label for key, label in read_labels(stream, 4).items() if label}
    assert list(live) == ["5"]
    assert live["5"]["distance"] == 3
    assert live["5"]["sequence"] <= last


@kafka
@pytest.mark.parametrize(
    "mode", ['mode = "table"', 'mode = "window"\nwindow = "1h"'], ids=["table", "window"]
)
def test_table_and_window_modes_label_live_ids(stream, mode):
    stream.write_config(shards=2, top=f"labels = true\n{mode}")
    prepare_topics(config := load_config(stream.config))
    unkeyed, *keyed = encode_events("insert", generate_blobs(21), range(21))
    stream.send_records("events", [unkeyed], partition=0)  # rejected in table mode
    for id_, event in enumerate(keyed, 1):
        stream.send_records("events", [event], key=str(id_).encode())
    stream.send_records("events", [None], key=b"1")  # rejected in window mode
    stream.send_records("events", [FRAME_MAGIC + b"..."], key=b"2")  # a deletion in table mode
    stream.start()
    live = {str(id_) for id_ in range(3 if config.mode == "table" else 0, 21)}
    stream.wait_until(lambda: {key for key, label in read_latest_labels(stream).items() if label} == live)
    stream.wait_until(lambda: fetch_metrics(stream).get("label_lag_records") == 0)


@kafka
def test_events_without_a_clustering_count_as_label_lag(stream):
    stream.write_config(top="labels = true")
    identity, monitor = prepare_topics(config := load_config(stream.config)), Monitor()
    stream.send_records("events", encode_events("insert", generate_blobs(7), range(7)))
    with run_labeller(config, identity, monitor) as raise_if_failed:
        while not (lags := monitor.get_state().label_lags):
            raise_if_failed()
            time.sleep(0.02)
    assert lags == {0: 7}


@kafka
def test_window_mode_rejects_infinite_label_retention(broker, tmp_path):
    with closing(AdminStream(broker, tmp_path)) as stream:
        stream.write_config(top='labels = true\nmode = "window"\nwindow = "30d"')
        identity = prepare_topics(stream.settings)
        retention = fetch_topic_settings(stream.admin, stream.get_topic("labels"))["retention.ms"].value
        assert int(retention) == 60 * 86_400_000
        stream.alter_topic("labels", "cleanup.policy", "compact")
        with (
            run_labeller(stream.settings, identity, Monitor()) as raise_if_failed,
            pytest.raises(UserError, match="for ever"),
        ):
            while True:
                raise_if_failed()
                time.sleep(0.02)


@pytest.mark.parametrize("has_ids", [False, True])
def test_tied_points_in_separate_batches_respect_max_size(has_ids):
    X = np.repeat([[0.0, 0], [5, 5], [9, 0]], [400, 100, 100], axis=0)
    config, coreset = make_config({"name": "s", "points": {"dim": 2}}), Coreset(X)
    result = coreset.cluster(3, fixed=[[0, 0], [5, 5], [9, 0]], max_size=200)
    record = build_record(
        build_empty_record(config, coreset, sequence=1, points=600), coreset, result, SolverOptions(k=3)
    )
    clustering, sizes = result_of(decode_clustering(encode(record))), Counter()
    for offset, point in enumerate(X.tolist()):
        event = json.dumps(
            {"op": "insert", "point": point} | ({"id": 5000 + offset} if has_ids else {})
        ).encode()
        ((_, label),) = build_label_records(RecordBatch([event], offsets=[offset]), config, clustering, 1)
        sizes[json.loads(label)["cluster"]] += 1
    assert max(sizes.values()) <= 205


def label_all_events(stream, identity):
    """Run a labeller, without a worker, until it has labelled the whole events topic."""
    config, monitor = load_config(stream.config), Monitor()
    end_offsets = fetch_committed_end_offsets(
        connection.create_admin_client(config), config.topics.events, 10
    )
    publisher = ClusteringPublisher(config, identity)
    publisher.take_over()
    publisher.append(make_record([[0] * config.points.dim], offsets=end_offsets))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with run_labeller(config, identity, monitor) as raise_if_failed:
        while monitor.get_state().label_lags != dict.fromkeys(range(config.shards), 0):
            raise_if_failed()
            assert time.monotonic() < deadline
            time.sleep(0.02)
    return read_latest_labels(stream)


@kafka
def test_events_of_one_id_in_different_partitions_are_labelled_in_order(stream, monkeypatch):
    # The buffers are too small for the insertions, so reading must pause some partitions.
    monkeypatch.setattr("streamproc.pipeline.consumers.unlabelled.MAX_BUFFERED_RECORDS", 100)
    stream.write_config(shards=2, top="labels = true")
    identity, X = prepare_topics(load_config(stream.config)), generate_blobs(6000)
    steps = [
        ("insert", range(6000), 3),
        ("delete", range(5600, 5800), 1),  # the same shard as the insertions
        ("delete", range(5800, 6000), 0),  # another shard
        ("insert", range(5700, 5900), 2),
    ]
    start_ms = int(time.time() * 1000)
    for index, (op, ids, partition) in enumerate(steps):
        events = encode_events(op, X[ids], ids)
        stream.send_records("events", events, partition=partition, timestamp_ms=start_ms + index)
    labels = label_all_events(stream, identity)
    assert len(labels) == len(X)
    assert {int(id_) for id_, label in labels.items() if not label} == {
        *range(5600, 5700),
        *range(5900, 6000),
    }


@kafka
def test_truncation_keeps_the_labels_of_other_tables(stream):
    stream.write_config(top='labels = true\n[records]\nformat = "debezium"', points='columns = ["x"]')
    identity = prepare_topics(load_config(stream.config))
    events = [
        {"op": "c", "after": {"id": 1, "x": 1}, "source": {"table": "north"}},
        {"op": "c", "after": {"id": 2, "x": 2}, "source": {"table": "south"}},
        {"op": "t", "source": {"table": "north"}},
    ]
    stream.send_records("events", [json.dumps(event).encode() for event in events])
    labels = label_all_events(stream, identity)
    assert (labels["1"], labels["2"]["distance"]) == (None, 2)
