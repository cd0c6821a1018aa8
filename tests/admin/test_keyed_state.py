"""`export` and `reshard` with keys, expiry and a changelog."""

import json
import time
from datetime import datetime

import pyarrow.csv
import pyarrow.parquet
import pytest

from sketches import KeyedSketch
from streamproc.admin.export import write_export
from streamproc.kafka.topics import prepare_topics

POINTS = 'columns = ["x", "y"]'


def send_rows(stream, rows, partition=0):
    offsets = {}
    for row in rows:
        offsets |= stream.send_records(
            "events", [json.dumps(row).encode()], key=str(row["id"]).encode(), partition=partition
        )
    return offsets


def export_keyed_sketch(stream, *options):
    output = stream.run_command("export", stream.directory / "out.sketch", *options)
    return KeyedSketch.load(stream.directory / "out.sketch"), output


def build_expected_sketch(rows):
    sketch = KeyedSketch(2, columns=["x", "y"])
    for row in rows:
        sketch.insert([[row["x"], row["y"]]], [row["id"]], keys=[row["city"]])
    return sketch


def create_rows(ids, **fields):
    return [{"id": id_, "x": id_, "y": 1, "city": f"city-{id_ % 3}", **fields} for id_ in ids]


@pytest.mark.parametrize(
    ("name", "read", "formula"),
    [("a.csv", pyarrow.csv.read_csv, "'=1+1"), ("a.parquet", pyarrow.parquet.read_table, "=1+1")],
)
def test_coreset_file_names_the_key_of_each_row(tmp_path, name, read, formula):
    sketch = KeyedSketch(1)
    write_export(sketch, tmp_path / name, ["x"], "city")
    assert read(tmp_path / name).to_pydict() == {"city": [], "x": [], "weight": []}
    sketch.insert([[1.5], [2.5], [3.5]], keys=["Oslo", "=1+1", "Oslo"])
    write_export(sketch, tmp_path / name, ["x"], "city")
    rows = sorted(tuple(row.values()) for row in read(tmp_path / name).to_pylist())
    assert rows == [(formula, 2.5, 1), ("Oslo", 1.5, 1), ("Oslo", 3.5, 1)]


@pytest.mark.kafka
def test_reshard_keeps_every_key_without_retained_events(stream):
    stream.write_config(points=POINTS, top='key_by = "city"', checkpoint_every="100ms")
    stream.start()
    rows = create_rows(range(12))
    for partition in range(4):
        stream.wait_for_clustering(send_rows(stream, rows[partition::4], partition))
    assert stream.stop() == 0
    stream.expire_events()
    assert "holding 12 points" in stream.run_command("reshard", 2)
    assert export_keyed_sketch(stream, "--checkpoints-only")[0] == build_expected_sketch(rows)

    send_rows(stream, create_rows(range(0, 12, 3), op="delete"), partition=1)
    sketch, output = export_keyed_sketch(stream)
    assert sketch == build_expected_sketch(row for row in rows if row["id"] % 3)
    assert "the sketches of 2 keys" in output and "8 points" in output


@pytest.mark.kafka
def test_export_of_an_expiring_table_states_one_cutoff(stream):
    top = 'key_by = "city"\nmode = "table"\nwindow = "1h"'
    stream.write_config(shards=2, points=f'{POINTS}\n[records]\ntimestamp = "ts"', top=top)
    prepare_topics(stream.settings)
    live_rows, started_at = create_rows(range(6), ts=time.time() - 60), time.time()
    send_rows(stream, live_rows + create_rows(range(6, 9), ts=started_at - 3660), partition=None)
    sketch, output = export_keyed_sketch(stream)
    assert sketch == build_expected_sketch(live_rows)
    cutoff = datetime.fromisoformat(output.split("have expired: ")[1].strip()).timestamp()
    assert started_at - 3601 <= cutoff <= time.time() - 3600


@pytest.mark.kafka
def test_table_with_a_changelog_is_replayed_only_if_the_events_can_rebuild_it(stream):
    top = 'key_by = "city"\nmode = "table"\nchangelog = true'
    stream.write_config(shards=4, points=POINTS, top=top)

    def run_worker(rows):
        stream.start()
        stream.wait_for_clustering(send_rows(stream, rows, partition=None))
        assert stream.stop() == 0

    run_worker(create_rows(range(9)))
    stream.alter_topic("events", "cleanup.policy", "delete")
    stream.alter_topic("events", "retention.ms", "3600000")
    assert "holding 9 points" in stream.run_command("reshard", 3)
    stream.alter_topic("events", "retention.ms", str(7 * 86_400_000))
    stream.run_command("reshard", 2)
    assert stream.get_topic("changelog") not in stream.admin.list_topics().topics

    stream.write_config(shards=2, points=POINTS, top=top)
    run_worker(create_rows(range(9, 12)))
    stream.expire_events()
    send_rows(stream, create_rows([12]), partition=None)
    assert "holding 13 points" in stream.run_command("reshard", 3)
    assert export_keyed_sketch(stream)[0] == build_expected_sketch(create_rows(range(13)))

    stream.delete_topic("changelog")
    send_rows(stream, create_rows([13]), partition=None)
    assert "first records are gone" in stream.run_command("reshard", 2, code=1)
    assert "--checkpoints-only" in stream.run_command("export", stream.directory / "out.sketch", code=1)
