"""Real Delta tables: their current rows, and incremental runs on their change feeds."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from sketches import KeyedSketch, Sketch
from tests.cli.test_file_inputs import cluster_file, get_centers

CHANGE_FEED = {"delta.enableChangeDataFeed": "true"}


def generate_rows(first_id, last_id, seed=0):
    ids = np.arange(first_id, last_id)
    X = np.random.default_rng([first_id, seed]).normal(size=(len(ids), 2))
    return pa.table({"id": ids, "x": X[:, 0], "y": X[:, 1], "city": np.where(ids % 2, "Lima", "Oslo")})


def append_rows(first_id, last_id):
    write_deltalake("table", generate_rows(first_id, last_id), mode="append")


def merge_rows():
    merger = DeltaTable("table").merge(generate_rows(19_000, 22_000, 1), "t.id = s.id", "s", "t")
    merger.when_matched_delete("s.x > 1").when_matched_update_all().when_not_matched_insert_all().execute()


def sketch_snapshot(key_by):
    rows = pa.table(DeltaTable("table").scan()).to_pandas().dropna()
    sketch = KeyedSketch(2) if key_by else Sketch(2)
    sketch.insert(rows[["x", "y"]], rows["id"], **({"keys": rows[key_by]} if key_by else {}))
    return sketch


@pytest.mark.parametrize("key_by", [None, "city"])
def test_each_incremental_run_equals_a_sketch_of_the_snapshot(run, key_by):
    write_deltalake("table", generate_rows(0, 20_000), partition_by="city", configuration=CHANGE_FEED)
    # An evaluation of given centres is quicker than a solve.
    Path("centers.csv").write_text("x,y\n0,0\n")
    command = "cluster table --state state --save-sketch sketch --centers centers.csv"
    changes = [
        (lambda: None, "Read version 0"),
        (lambda: None, "still at version 0"),
        (
            lambda: (append_rows(20_000, 20_500), append_rows(20_500, 21_000)),
            "1 to 2 of table: 1,000 rows added, 0",
        ),
        (lambda: DeltaTable("table").update({"x": "x + 3"}, predicate="id < 50"), "50 removed"),
        (lambda: DeltaTable("table").update({"x": "NULL"}, predicate="id = 7"), "Skipped 1 row"),
        (lambda: DeltaTable("table").delete("y > 1 OR id = 7"), "0 rows added"),
        (merge_rows, "6 to 6"),
        (lambda: append_rows(30_000, 30_010), "10 rows added"),
        (lambda: DeltaTable("table").optimize.compact(), "8 to 8 of table: 0 rows added, 0 removed"),
        (lambda: DeltaTable("table").delete("city = 'Lima'"), "0 rows added"),
    ]
    for change_table, expected_note in changes:
        change_table()
        assert expected_note in run(command + (f" --key-by {key_by}" if key_by else "")).stderr
        assert Path("sketch").read_bytes() == sketch_snapshot(key_by).to_bytes()


def test_incremental_run_reads_only_new_files_with_the_first_runs_settings(run):
    vectors = pa.array([[1, 0], [3, 0], [8, 8]], pa.list_(pa.float32()))
    write_deltalake("table", pa.table({"v": vectors[:2], "n": [5, 6]}), configuration=CHANGE_FEED)
    first = cluster_file(run, "table --state state --columns v --k 1 --objective k-means")
    for path in Path("table").glob("*.parquet"):
        path.unlink()
    write_deltalake("table", pa.table({"v": pa.nulls(1, vectors.type), "n": [7]}), mode="append")
    assert (
        cluster_file(run, "table --state state --columns v --k 1 --objective k-means")["cost"]
        == first["cost"]
    )
    write_deltalake("table", pa.table({"v": vectors[2:], "n": [7]}), mode="append")
    assert get_centers(cluster_file(run, "table --state state --columns v --k 3")) == vectors.to_pylist()
    assert Path("state").stat().st_mode & 0o777 == 0o600


def test_change_feed_with_unusual_column_names(run):
    rows = pa.table({"p.x": [1.5], 'Size "cm"': [2.5], "position": [{"Z": 3.5}], "old_p.x": [4.5]})
    for point_count in (1, 2):
        write_deltalake("table", rows, mode="append", configuration=CHANGE_FEED)
        clustering = cluster_file(run, "table --state state")
        assert (clustering["points"], get_centers(clustering)) == (point_count, [[1.5, 2.5, 3.5, 4.5]])


def test_column_mapping_is_refused_before_the_first_run(run):
    properties = CHANGE_FEED | {"delta.columnMapping.mode": "name"}
    write_deltalake("table", generate_rows(0, 4), configuration=properties)
    assert cluster_file(run, "table")["points"] == 4
    assert "column mapping" in run("cluster table --state state", status=1).stderr


def vacuum_changes():
    DeltaTable("table").delete("id = 1")
    shutil.rmtree("table/_change_data")


def suspend_change_feed():
    DeltaTable("table").alter.set_table_properties(dict.fromkeys(CHANGE_FEED, "false"))
    DeltaTable("table").update({"x": "9"}, predicate="id = 1")
    DeltaTable("table").alter.set_table_properties(CHANGE_FEED)


def expire_log():
    for first_id in (10, 11):
        append_rows(first_id, first_id + 1)
    DeltaTable("table").create_checkpoint()
    for version in (0, 1):
        Path(f"table/_delta_log/{version:020}.json").unlink()


def omit_changes_from_log():
    DeltaTable("table").delete("id = 1")
    log = Path(f"table/_delta_log/{1:020}.json")
    lines = [line for line in log.read_text().splitlines() if "cdc" not in json.loads(line)]
    log.write_text("\n".join(lines).replace('"dataChange":true', '"dataChange":false'))


def recreate_table():
    shutil.rmtree("table")
    write_deltalake("table", generate_rows(0, 4), configuration=CHANGE_FEED)


def narrow_column():
    rows = generate_rows(0, 4)
    rows = rows.set_column(1, "x", rows["x"].cast(pa.float32()))
    write_deltalake("table", rows, mode="overwrite", schema_mode="overwrite")


@pytest.mark.parametrize(
    ("change_table", "options", "message"),
    [
        (vacuum_changes, "", "from version 1 to 1 cannot be read"),
        (suspend_change_feed, "", "from version 1 to 3 cannot be read"),
        (expire_log, "", "from version 1 to 2 cannot be read"),
        (omit_changes_from_log, "", "has a gap"),
        (recreate_table, "", "another table"),
        (narrow_column, "", """'x' of table has changed from "double" to "float\""""),
        (lambda: None, "--where city=Lima", "--where differs"),
    ],
)
def test_state_that_cannot_be_continued_exactly_is_refused(run, change_table, options, message):
    write_deltalake("table", generate_rows(0, 4), configuration=CHANGE_FEED)
    run("cluster table --state state")
    saved = Path("state").read_bytes()
    change_table()
    error = run(f"cluster table --state state {options}", status=1).stderr
    assert message in error and "delete state" in error and Path("state").read_bytes() == saved


def test_damaged_or_newer_state_is_refused(run):
    write_deltalake("table", generate_rows(0, 4), configuration=CHANGE_FEED)
    run("cluster table --state state")
    saved = Path("state").read_bytes()
    for damaged in (saved[:-30], saved.replace(b'"table_version":0', b'"table_version":1'), b"x\n1\n"):
        Path("state").write_bytes(damaged)
        assert "is damaged" in run("cluster table --state state", status=1).stderr
    with zipfile.ZipFile("state", "w") as archive:
        archive.writestr("manifest.json", '{"format_version": 2}')
    assert "upgrade streamproc" in run("cluster table --state state", status=1).stderr


def test_commands_read_the_live_rows_of_a_table(run):
    rows = {"key": ["a", "b", "c"], "position": [{"x": 1.5}, {"x": 2.5}, {"x": 99.5}]}
    write_deltalake("lake/table", pa.table(rows))
    DeltaTable("lake/table").delete("key = 'c'")
    assert get_centers(cluster_file(run, "lake --k 3")) == [[1.5], [2.5]]
    Path("saved.json").write_text(run("cluster lake/table --json").stdout)
    labels = run("assign lake/table --clustering saved.json --id key --format jsonl").stdout.splitlines()
    assert sorted(json.loads(label)["id"] for label in labels) == ["a", "b"]
    run("init s --sample lake/table")
    assert "position.x" in Path("streamproc.toml").read_text()
    for command, message in [
        ("assign lake/table --clustering saved.json", "name the column of ids"),
        ("cluster lake/table --id key --mode table", "no fixed order"),
        ("cluster lake/table/*.parquet", "also hold deleted rows"),
        ("cluster lake/table --state state", "delta.enableChangeDataFeed"),
    ]:
        assert message in run(command, status=1).stderr
