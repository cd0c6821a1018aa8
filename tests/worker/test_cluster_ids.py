"""Cluster ids across changes in the data and crashes."""

import json
import signal

import numpy as np
import pyarrow as pa
import pytest

from streamproc.config import make_config
from streamproc.embedded import Ask, run_embedded
from tests.worker.harness import encode_events

BLOB_CENTERS = {"a": (0, 0), "b": (60, 0), "c": (0, 60), "far": (900, 900), "farther": (-2000, 500)}
BLOB_SIZE = 3000


def encode_blob(op, name):
    index = list(BLOB_CENTERS).index(name)
    points = np.random.default_rng(index).normal(BLOB_CENTERS[name], 2, (BLOB_SIZE, 2))
    return encode_events(op, points, index * BLOB_SIZE + np.arange(BLOB_SIZE))


def map_blobs_to_ids(clustering):
    return {
        min(
            BLOB_CENTERS, key=lambda name: np.hypot(*np.subtract(BLOB_CENTERS[name], cluster["center"]))
        ): cluster["id"]
        for cluster in clustering["clusters"]
    }


@pytest.mark.kafka
def test_ids_survive_a_restart_and_are_never_reused(stream):
    stream.config.write_text(stream.config.read_text().replace("k = 8", "k = 3"))
    stream.start()

    def send_change(inserted, deleted=()):
        """Send one record, so that the change is atomic."""
        lines = [line for name in inserted for line in encode_blob("insert", name)]
        lines += [line for name in deleted for line in encode_blob("delete", name)]
        table = pa.Table.from_pylist(list(map(json.loads, lines)))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return stream.send_records("events", [sink.getvalue().to_pybytes()])

    first = stream.wait_for_clustering(send_change("abc"))
    old = map_blobs_to_ids(first)
    second = stream.wait_for_clustering(send_change(["far"], "c"))
    new = map_blobs_to_ids(second)
    assert new == {"a": old["a"], "b": old["b"], "far": first["next_id"]}

    assert len(stream.run_query(k=7)["clusters"]) == 7
    stream.stop(signal.SIGKILL)
    # The cluster with the highest id is deleted while no worker runs, so only the record holds that id.
    offsets = send_change(["farther"], ["far"])
    stream.start()
    third = stream.wait_for_clustering(offsets)
    last = map_blobs_to_ids(third)
    assert last == {"a": old["a"], "b": old["b"], "farther": new["far"] + 1}
    assert map_blobs_to_ids(stream.run_query()) == last
    stream.wait_for_clustering(offsets)

    later = [
        record for record in stream.read_history("clusterings") if record["sequence"] > first["sequence"]
    ]
    assert [(change["type"], change["cluster"]) for record in later for change in record["changes"]] == [
        ("died", old["c"]),
        ("born", new["far"]),
        ("died", new["far"]),
        ("born", last["farther"]),
    ]


def test_ids_are_not_reused_after_the_stream_empties():
    config = make_config({"name": "s", "points": {"columns": ["x"]}, "clustering": {"k": 2}})
    insert, delete = (pa.table({"op": [op] * 2, "x": [0.0, 9.0]}) for op in ("insert", "delete"))
    clusterings = []
    run_embedded(config, [insert, Ask(), Ask(), delete, Ask(), insert], on_clustering=clusterings.append)
    assert [[(change.type, change.cluster) for change in record.changes] for record in clusterings] == [
        [("born", 0), ("born", 1)],
        [],
        [("died", 0), ("died", 1)],
        [("born", 2), ("born", 3)],
    ]
    assert [record.sequence for record in clusterings] == [1, 2, 3, 4]


def test_automatic_k_tracks_the_blob_count():
    config = make_config({"name": "s", "points": {"columns": ["x"]}, "clustering": {"k": "auto"}})
    a, b, c = (pa.table({"x": np.random.default_rng(mean).normal(mean, 1, 200)}) for mean in (0, 100, 300))
    clusterings = []
    run_embedded(config, [a, b, Ask(), c], on_clustering=clusterings.append)
    assert [record.k for record in clusterings] == [2, 3]
    assert [(change.type, change.cluster) for change in clusterings[1].changes] == [("born", 2)]
