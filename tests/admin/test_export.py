import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from sketches import Sketch
from streamproc.admin.export import write_export
from streamproc.kafka.topics import prepare_topics
from tests.worker.harness import encode_events, generate_blobs


@pytest.mark.kafka
def test_an_export_covers_committed_events_that_no_checkpoint_holds(stream):
    prepare_topics(stream.settings)
    producer = stream.begin_transaction()
    producer.produce(
        stream.get_topic("events"), encode_events("insert", generate_blobs(1), [-1])[0], partition=0
    )
    producer.flush()
    stream.send_event_round()
    assert "still open" in stream.run_command(
        "export", stream.directory / "out.sketch", "--timeout", 0, code=1
    )
    producer.abort_transaction()

    assert stream.export_sketch_bytes() == stream.expected.to_bytes()
    assert stream.export_sketch_bytes("--checkpoints-only") == Sketch(dim=2).to_bytes()
    output = stream.run_command("export", stream.directory / "out.csv")
    assert "400 points, 1 records rejected" in output
    assert "0: 103, 1: 100, 2: 100, 3: 100" in output
    assert pyarrow.csv.read_csv(stream.directory / "out.csv").column_names == ["x1", "x2", "weight"]


@pytest.mark.parametrize(
    ("name", "read", "first_name"),
    [("a.CSV", pyarrow.csv.read_csv, "'=1+1"), ("a.parquet", pyarrow.parquet.read_table, "=1+1")],
)
def test_a_coreset_file_keeps_numbers_exact_and_names_as_text(tmp_path, name, read, first_name):
    sketch = Sketch(dim=2)
    sketch.insert(generate_blobs(50_000))
    write_export(sketch, tmp_path / name, ["=1+1", "Weight"])
    table, coreset = read(tmp_path / name), sketch.coreset()
    assert table.column_names == [first_name, "Weight", "coreset_weight"]
    assert np.array_equal(np.column_stack(table.columns), np.column_stack([coreset.points, coreset.weights]))
    assert [path.name for path in tmp_path.iterdir()] == [name]
