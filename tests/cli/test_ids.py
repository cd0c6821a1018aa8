"""Ids in the output of `cluster`, and the settings that `init` chooses for embeddings."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from sketches import KeyedSketch
from streamproc.admin.export import write_export
from streamproc.client.validation import EventBuilder
from streamproc.config import load_config
from streamproc.errors import UserError
from tests.inputs.helpers import apply_log, apply_values, build_config, encode_event

DOCUMENTS = "id,x,y\nred,0,0\n[b]lue,0,1\ngreen,0,3\nfar,90,90\n"


def test_cluster_lists_text_ids(run):
    Path("documents.csv").write_text(DOCUMENTS)
    command = "cluster documents.csv --k 1 --typical 2 --isolated 1 --outliers 1"
    record = json.loads(run(f"{command} --json").stdout)
    (cluster,) = record["clusters"]
    assert [point["id"] for point in cluster["typical"]] == ["[b]lue", "red"]
    assert cluster["representative_id"] == "[b]lue"
    assert record["outliers"][0]["id"] == record["isolated"][0]["id"] == "far"
    text = run(command).stdout
    assert text.count("far") == 2 and "[b]lue" in text and "green" not in text


def test_cluster_lists_large_integer_ids(run):
    ids = [1_800_000_000_000_000_000 + row for row in range(3)]
    pq.write_table(pa.table({"id": ids, "x": [0.0, 1.0, 5.0]}), "posts.parquet")
    record = json.loads(run("cluster posts.parquet --k 1 --typical 1 --json").stdout)
    assert record["clusters"][0]["typical"][0]["id"] == ids[1]


def test_typical_point_without_id_has_coordinates(run):
    Path("documents.csv").write_text(DOCUMENTS)
    record = json.loads(run("cluster documents.csv --k 2 --typical 1 --store-ids 0 --json").stdout)
    typical = [cluster["typical"][0] for cluster in record["clusters"]]
    assert sorted((point["id"] is None, point["point"]) for point in typical) == [
        (True, [0, 1]),
        (True, [90, 90]),
    ]


@pytest.mark.parametrize(("k", "compact"), [(20, False), (1024, True)])
def test_init_chooses_settings_for_embeddings(run, k, compact):
    vectors = np.random.default_rng(0).normal(size=(50, 128)).astype(np.float32)
    ids = [f"doc-{row}" for row in range(50)]
    pq.write_table(pa.table({"id": ids, "embedding": list(vectors)}), "documents.parquet")
    run(f"init documents --sample documents.parquet --k {k}")
    points = load_config("streamproc.toml").points
    assert (points.max_k, points.compact, points.store_ids) == (k, compact, 64)


@pytest.mark.parametrize("mode", ["events", "table"])
def test_only_the_event_with_a_long_id_is_rejected(mode):
    values, points = (
        [encode_event(id=id_, point=[1, 2]) for id_ in ("a", "x" * 65)],
        {"dim": 2, "store_ids": True},
    )
    sketch, ((index, reason),) = (
        apply_log(values, points) if mode == "table" else apply_values(values, **points)
    )
    assert sketch.coreset().ids.tolist() == ["a"] and index == 1 and "the id has 65 bytes" in reason
    with pytest.raises(UserError, match="row 1: the id has 65 bytes"):
        EventBuilder(build_config(points, mode=mode)).build_insertions(np.eye(2), ["a", "x" * 65], None, None)


@pytest.mark.parametrize(("ids", "expected"), [([5, None], {5, None}), (["=1+1", 7], {"'=1+1", "7"})])
def test_export_has_ids(tmp_path, ids, expected):
    sketch = KeyedSketch(1, store_ids=True)
    sketch.insert([[0], [1]], ids, keys=["a", "b"])
    write_export(sketch, tmp_path / "coreset.csv", ["x"], "city", with_ids=True)
    table = pyarrow.csv.read_csv(tmp_path / "coreset.csv")
    assert table.column_names == ["city", "id", "x", "weight"] and set(table["id"].to_pylist()) == expected
