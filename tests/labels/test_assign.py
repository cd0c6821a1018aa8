import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamproc.files import arrays, arrow_tables
from streamproc.protocol import Cluster, Clustering, encode

ASSIGN = "assign in --clustering saved.json"


def save_clustering(centers=((0, 0), (10, 0)), columns=("x", "y"), **fields):
    clusters = [Cluster(7 + i, list(center), 1, 0.0) for i, center in enumerate(centers)]
    totals = {"points": 2, "cost": 0, "cost_interval": (0, 0), "exact": True, "coreset_size": 2}
    record = Clustering(
        stream="s",
        sequence=3,
        objective="k-median",
        k=2,
        clusters=clusters,
        columns=columns,
        **totals,
        **fields,
    )
    Path("saved.json").write_bytes(encode(record))


def assign_labels(run, content, options=""):
    Path("in").write_bytes(content.encode() if isinstance(content, str) else content)
    return [tuple(row) for row in csv.reader(io.StringIO(run(f"{ASSIGN} {options}").stdout))]


def encode_file(write, value):
    write(buffer := io.BytesIO(), value)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n3,4\n10,2\n",
        "Shops\nY;other;X\n4,0;1;3,0\n\n2;1;10\n",
        "3,4\n10,2\n",
        gzip.compress(b"y\tx\n4\t3\n2\t10\n"),
        '{"y": 4, "x": 3}\n{"x": 10, "y": 2}\n',
        '{"point": [3, 4]}\n{"point": [10, 2]}\n',
        encode_file(lambda sink, table: pq.write_table(table, sink), pa.table({"y": [4, 2], "x": [3, 10]})),
        encode_file(np.save, np.array([[3, 4], [10, 2]], np.float32)),
    ],
    ids=range(8),
)
def test_every_format_gives_the_same_labels(run, content):
    save_clustering()
    assert assign_labels(run, content) == [
        ("row", "cluster", "distance", "problem"),
        ("1", "7", "5", ""),
        ("2", "8", "2", ""),
    ]


def test_labels_agree_with_what_cluster_printed(run):
    rng = np.random.default_rng(0)
    X = (rng.integers(3, size=(300, 1)) * 20 + rng.normal(size=(300, 2))) * (1, 1000)
    np.savetxt("in", X, delimiter=",", header="a,b", comments="")
    Path("saved.json").write_text(run("cluster in -k 3 --scale standard --json").stdout)
    saved = json.loads(Path("saved.json").read_text())
    rows = [json.loads(line) for line in run(f"{ASSIGN} --format jsonl").stdout.splitlines()]
    assert sum(row["distance"] for row in rows) == pytest.approx(saved["cost"])
    for cluster in saved["clusters"]:
        assert sum(row["cluster"] == cluster["id"] for row in rows) == cluster["size"]


def test_rows_without_a_point_keep_their_index(run):
    save_clustering()
    rows = assign_labels(run, "x,y\n3,4\n1,\n,\nsoon,1\n1e200,0\n10,2\n")[1:]
    assert [row[0] for row in rows] == list("123456")
    assert [row[1] for row in rows] == ["7", "", "", "", "", "8"]
    assert [row[3] for row in rows[1:5]] == ["missing value", "missing value", "not a number", "out of range"]
    assert "4 rows have no cluster" in run(ASSIGN).stderr
    assert assign_labels(run, "op,id,x,y\ndelete,a,3,4\ninsert,b,3,4\n")[1:] == [
        ("a", "", "", "deletion"),
        ("b", "7", "5", ""),
    ]


def test_metric_scale_and_fill(run):
    save_clustering([(179, 0), (-170, 0)], metric="haversine")
    valid, invalid = assign_labels(run, "x,y\n-180,0\n0,91\n")[1:]
    assert (valid[1], float(valid[2]), invalid[3]) == ("7", pytest.approx(111.195, 1e-4), "out of range")
    save_clustering([(1, 0), (0, 1)], metric="cosine")
    assert assign_labels(run, "x,y\n0,50\n0,0\n")[1:] == [("1", "8", "0", ""), ("2", "", "", "out of range")]
    save_clustering(scale=[1, 100], fill=[0, 400])
    assert assign_labels(run, "x,y\n3,400\n3,\n")[1:] == [("1", "7", "5", ""), ("2", "7", "5", "")]


def test_columns_match_by_name_or_position(run):
    save_clustering()
    assert assign_labels(run, "x,y\n3,4\n", "--columns y,x")[1] == ("1", "7", "5", "")
    assert assign_labels(run, "b,a\n0,9\n", "--columns a,b")[1] == ("1", "8", "1", "")
    assert "has no column 'x'" in run(ASSIGN, status=1).stderr
    assert "wrong dimension" in run(f"{ASSIGN} --columns a", status=1).stderr
    save_clustering([(0,), (10,)], columns=(), positions=[2])
    assert assign_labels(run, "0,0,9\n")[1] == ("1", "8", "1", "")


def test_ids_stay_text_in_a_spreadsheet(run):
    save_clustering()
    ids = ["=1+1", "@a", "-2+3", "+1", "-5", "007", "a,b"]
    content = "id,x,y\n" + "".join(f'"{id_}",0,0\n' for id_ in ids)
    assert [row[0] for row in assign_labels(run, content)[1:]] == ["'=1+1", "'@a", "'-2+3", "'+1", *ids[4:]]
    run(f"{ASSIGN} -o out.parquet")
    assert pq.read_table("out.parquet")["id"].to_pylist() == ids


def test_labels_continue_across_batches(run, monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_VALUES", 8)
    monkeypatch.setattr(arrow_tables, "BATCH_VALUES", 8)
    save_clustering()
    ids = ["1", "2", "3", "x", None]
    pq.write_table(pa.table({"id": ids, "x": [0, 9, None, 0, 9], "y": [0] * 5}), "in")
    run(f"{ASSIGN} -o out.parquet")
    assert pq.read_table("out.parquet").select([0, 1]).to_pydict() == {
        "id": ids,
        "cluster": [7, 8, None, 7, 8],
    }
    assert [row[0] for row in assign_labels(run, encode_file(np.save, np.zeros((9, 2))))] == [
        "row",
        *"123456789",
    ]


def test_failure_preserves_existing_output(run):
    save_clustering()
    Path("in").write_text("x,y\n1,2\n1,2\n1,2,3\n")
    Path("out.csv").write_text("earlier")
    assert "line 4" in run(f"{ASSIGN} -o out.csv", status=1).stderr
    assert "overwrite" in run(f"{ASSIGN} -o in", status=1).stderr
    assert "cannot write" in run(f"{ASSIGN} -o nowhere/out.csv", status=1).stderr
    assert "--clustering" in run("assign in", status=1).stderr
    save_clustering([])
    assert "no clusters" in run(f"{ASSIGN} -o out.csv", status=1).stderr
    assert Path("out.csv").read_text() == "earlier"
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out.csv", "saved.json"]
