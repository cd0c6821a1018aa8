"""A stream's whole life: a backfill, a backup while it runs, and a move to a second Kafka cluster."""

from contextlib import closing

import pytest

from sketches import Sketch
from tests.conftest import run_local_kafka
from tests.worker.harness import encode_events, generate_blobs

pytestmark = pytest.mark.kafka


def get_ids_by_center(clustering):
    """The blobs are far apart, so a cluster is identified by the nearest blob."""
    blobs = Sketch(2)
    blobs.insert(generate_blobs(2000))
    reference = blobs.cluster(8)
    labels = reference.predict([cluster["center"] for cluster in clustering["clusters"]]).tolist()
    return dict(zip(labels, (cluster["id"] for cluster in clustering["clusters"]), strict=True))


def test_backfilled_stream_moves_to_another_cluster(stream, tmp_path):
    history, ids = generate_blobs(80_000, seed=1), range(-80_000, 0)
    stream.expected.columns = ("x", "y")  # as in a sketch of a data frame
    stream.expected.insert(history, list(ids))
    stream.expected.save(sketch_path := tmp_path / "history.sketch")
    stream.create_topics()
    stream.send_records("events", encode_events("insert", history[-50:], ids[-50:]))  # also in the sketch
    assert "Imported 80,000 points" in stream.run_command("import", sketch_path, "--start", "latest")

    stream.start()
    stream.send_records("events", encode_events("delete", history[:100], ids[:100]))
    stream.expected.delete(history[:100], list(ids[:100]))
    # A far cluster that comes and goes, so that the ids differ from those of a new sequence.
    far_points, far_ids = generate_blobs(5000) + 10_000, range(10**6, 10**6 + 5000)
    for operation in ("insert", "delete"):
        stream.wait_for_clustering(
            stream.send_records("events", encode_events(operation, far_points, far_ids))
        )
    stream.wait_for_clustering(stream.send_event_round())
    stream.send_event_round()  # the backup covers these, whether or not the worker has read them
    backup_path = tmp_path / "stream.backup"
    assert "80,600 points" in stream.run_command("backup", backup_path)
    assert "Stop them all" in stream.run_command("restore", backup_path, "--replace", code=1)
    assert stream.stop() == 0
    stream.expire_events()

    with run_local_kafka(tmp_path) as address, closing(stream.create_sibling(address)) as moved:
        moved.write_config(shards=2)
        assert "80,600 points" in moved.run_command("restore", backup_path)
        (last,) = moved.read_history("clusterings")
        assert last["clusters"] == stream.read_history("clusterings")[last["sequence"] - 1]["clusters"]
        moved.start()
        latest = moved.wait_for_clustering(moved.send_event_round())
        assert moved.stop() == 0
        assert moved.export_sketch_bytes("--checkpoints-only") == moved.expected.to_bytes()
        sequences = [clustering["sequence"] for clustering in moved.read_history("clusterings")]
    assert (latest["points"], latest["rejected"]) == (80_900, 3)
    assert sequences == list(range(last["sequence"], last["sequence"] + len(sequences)))
    assert latest["next_id"] >= last["next_id"] > 8
    assert get_ids_by_center(latest) == get_ids_by_center(last)
