"""--where, --delete-when, --timestamp, --window and --key-by on files, compared with files that need none."""

import csv
import io
import json
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from streamproc.config import make_config
from streamproc.embedded import run_embedded
from streamproc.files.events import MissingValueCounts, build_event_batches
from streamproc.files.paths import open_path
from streamproc.files.source import ReadOptions

START = 1_799_402_400  # 2027-01-08T10:00:00Z
ORDERS = """order_id,status,city,ts,x,y
a,created,Berlin,2027-01-08T10:00:00Z,1,1
b,created,Berlin,2027-01-08T10:01:00Z,2,2
c,created,Paris,2027-01-08T10:02:00Z,50,50
a,accepted,,2027-01-08T10:10:00Z,,
b,delivered,,2027-01-08T10:21:00Z,,
z,accepted,,2027-01-08T10:22:00Z,,
d,created,Paris,2027-01-08T10:23:00Z,60,60
"""


def write_csv(name, rows):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def generate_rows(count=60):
    points = np.random.default_rng(0).uniform(0, 9, (count, 2)).round(3).tolist()
    return [
        {"city": ("Berlin", "Paris", "NA")[index % 3], "ts": START + 60 * index, "x": x, "y": y}
        for index, (x, y) in enumerate(points)
    ]


def parse_clusterings(result):
    return {record.get("key"): record for record in map(json.loads, result.stdout.splitlines())}


def get_centers(record):
    return sorted(cluster["center"] for cluster in record["clusters"])


@pytest.mark.parametrize(
    ("condition", "expected_count"),
    [
        ("status=created,accepted", 3),
        ("'Status = created, accepted'", 3),
        ("\"status=='created'\"", 2),
        ("'status=\"on hold, late\"'", 1),
        ("urgent=true", 2),
        ("zone=7", 2),
        ("code=007", 1),
        ("price=5..1200", 3),
        ("'price>5' --where 'price<=1200'", 2),
        ("'x<3'", 2),
    ],
)
def test_where_accepts_conditions_as_users_type_them(run, condition, expected_count):
    Path("in.csv").write_text(
        "status,urgent,zone,code,price,x,y\n"
        "created,True,7.0,007,$5,1,1\n"
        ' created ,False,7.0,7,"$1,200.00",2,2\n'
        "accepted,True,8.0,8,$7.5,3,3\n"
        '"on hold, late",False,,9,,4,4\n'
    )
    result = run(f"cluster in.csv --columns x,y -k 1 --json --where {condition}")
    assert json.loads(result.stdout)["points"] == expected_count


def test_excluded_rows_do_not_affect_inferred_settings(run):
    rows = generate_rows()
    write_csv("clean.csv", [row for row in rows if row["city"] == "Paris"])
    write_csv("all.csv", [row if row["city"] == "Paris" else row | {"x": 1e6 * row["x"]} for row in rows])
    actual = json.loads(run("cluster all.csv -k 2 --json --where city=Paris").stdout)
    expected = json.loads(run("cluster clean.csv -k 2 --json").stdout)
    assert actual["clusters"] == expected["clusters"] and not actual.get("scale")


@pytest.mark.parametrize("rule", ["--where status=created,accepted", "--delete-when status=delivered"])
def test_lifecycle_rows_keep_or_remove_the_point_of_their_id(run, rule):
    Path("orders.csv").write_text(ORDERS)
    result = run(f"cluster orders.csv --id order_id -k 3 --json {rule}")
    assert get_centers(json.loads(result.stdout)) == [[1, 1], [50, 50], [60, 60]]
    assert "Table mode" in result.stderr and "Skipped 1 row without coordinates" in result.stderr


def test_all_options_combine_on_nested_fields(run):
    lines = [
        {
            "id": row["order_id"],
            "meta": {"status": row["status"], "ts": row["ts"], "city": row["city"] or None},
        }
        | ({"at": {"x": int(row["x"]), "y": int(row["y"])}} if row["x"] else {})
        for row in csv.DictReader(io.StringIO(ORDERS))
    ]
    Path("orders.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = "--where meta.status=created,accepted --key-by meta.city --timestamp meta.ts --window 20m"
    records = parse_clusterings(run(f"cluster orders.jsonl -k 2 --json {options}"))
    assert {key: get_centers(record) for key, record in records.items()} == {
        "Berlin": [[1, 1]],
        "Paris": [[60, 60]],
    }


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: int(time.timestamp()),
        lambda time: f"{1000 * time.timestamp():.1f}",
        lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
        lambda time: f" {time:%Y-%m-%d %H:%M:%S} UTC",
        lambda time: time,
    ],
)
def test_window_ends_at_the_latest_timestamp_in_any_row_order(run, format_time):
    rows = generate_rows()
    write_csv("clean.csv", rows[-15:])
    rows = [
        row | {"ts": format_time(datetime.fromtimestamp(row["ts"], UTC))} for row in rows[30:] + rows[:30]
    ]
    if isinstance(rows[0]["ts"], datetime):
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "events")
    else:
        write_csv("events", rows)
    actual = json.loads(run("cluster events -k 2 --json --timestamp ts --window '15 min'").stdout)
    assert actual["clusters"] == json.loads(run("cluster clean.csv -k 2 --json").stdout)["clusters"]
    assert datetime.fromisoformat(actual["cutoff"]).timestamp() == START + 60 * 44


def test_window_ends_at_a_row_that_where_excludes(run):
    write_csv("events.csv", generate_rows())
    result = run("cluster events.csv -k 1 --timestamp ts --window 5m --where city=Berlin")
    assert result.stdout.startswith("1 point after 2027-01-08T10:54:00Z")


def test_window_keeps_the_latest_row_of_each_repeated_id(run):
    Path("in.csv").write_text(
        f"courier,ts,x,y\na,{START + 600},1,1\na,{START + 500},2,2\nb,{START},3,3\nc,,4,4\n"
    )
    command = "cluster in.csv --id courier -k 2 --json --timestamp ts --window 5m"
    result = run(command)
    assert get_centers(json.loads(result.stdout)) == [[1, 1]] and "in ts (1)" in result.stderr
    assert get_centers(json.loads(run(f"{command} --mode window").stdout)) == [[1, 1], [2, 2]]


def test_each_key_is_clustered_like_a_file_of_its_rows(run):
    rows = generate_rows()
    write_csv("all.csv", [*rows, rows[0] | {"city": ""}])
    result = run("cluster all.csv -k 2 --json --key-by city --curve 1-2")
    records = parse_clusterings(result)
    assert list(records) == ["Berlin", "NA", "Paris"] and "in city (1)" in result.stderr
    for key, record in records.items():
        expected = json.loads(run(f"cluster all.csv -k 2 --json --where city={key}").stdout)
        assert record["points"] == 20 and record["cost"] == pytest.approx(expected["cost"], rel=0.01)
    assert "Key 'Paris': 20 points" in run("cluster all.csv -k 2 --key-by city").stdout


@pytest.mark.parametrize("bounds", ["", "--max-size 10"])
def test_assign_labels_each_row_from_its_own_key(run, bounds):
    rows = generate_rows()
    write_csv("all.csv", rows)
    result = run(f"cluster all.csv -k 2 --json --key-by city {bounds}")
    Path("saved.json").write_text(result.stdout)
    records = parse_clusterings(result)
    write_csv("new.csv", [*rows, rows[0] | {"city": "=Rome"}, rows[0] | {"city": ""}])
    *labels, unknown, missing = csv.DictReader(
        io.StringIO(run("assign new.csv --clustering saved.json").stdout)
    )
    assert (unknown["key"], unknown["problem"], missing["problem"]) == (
        "'=Rome",
        "unknown key",
        "missing key",
    )
    for row, label in zip(rows, labels, strict=True):
        centers = {str(cluster["id"]): cluster["center"] for cluster in records[row["city"]]["clusters"]}
        distances = {name: np.hypot(row["x"] - x, row["y"] - y) for name, (x, y) in centers.items()}
        assert label["key"] == row["city"] and float(label["distance"]) == pytest.approx(
            distances[label["cluster"]]
        )
        if bounds:
            assert (
                sum((each["key"], each["cluster"]) == (label["key"], label["cluster"]) for each in labels)
                == 10
            )
        else:
            assert label["cluster"] == min(distances, key=distances.get)


def test_infeasible_key_does_not_stop_the_others(run):
    write_csv("all.csv", [*generate_rows(), {"city": "Rome", "ts": START, "x": 1, "y": 1}])
    records = parse_clusterings(run("cluster all.csv -k 2 --json --key-by city --min-size 5"))
    assert [key for key, record in records.items() if record.get("infeasible")] == ["Rome"] and len(
        records
    ) == 4
    assert "Warning" in run("cluster all.csv -k 2 --key-by city --min-size 5").stderr


def test_several_paths_are_one_input(run):
    rows = generate_rows()
    write_csv("first.csv", rows[:25])
    write_csv("second.csv", rows[25:])
    assert run("cluster first.csv second.csv -k 1 --where city=Paris").stdout.startswith("20 points")
    assert "named twice" in run("cluster first.csv ./first.csv", status=1).stderr


def test_assign_marks_rows_that_rules_remove(run):
    Path("orders.csv").write_text(ORDERS)
    Path("saved.json").write_text(run("cluster orders.csv -k 1 --json").stdout)
    result = run("assign orders.csv --clustering saved.json --where city=Paris")
    problems = [row["problem"] for row in csv.DictReader(io.StringIO(result.stdout))]
    assert [index for index, problem in enumerate(problems) if problem != "excluded by --where"] == [2, 6]


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        ("--where status", 2, "is not a condition"),
        ("--where status!=created", 2, "list the values to match"),
        ("--where status=created,city=Paris", 2, "repeat the option"),
        ("--where status=created --where status=accepted", 2, "status has two conditions"),
        ("--where 'ts>2027-01-08'", 2, "compares numbers"),
        ("--where x=9..1", 2, "matches nothing"),
        ("--window 15", 2, "one number and one unit"),
        ("--window 15m", 2, "--timestamp"),
        ("--mode window", 2, "such as --window 15m"),
        ("--mode events --timestamp ts --window 1h", 2, "has no expiry"),
        ("--timestamp ts", 2, "--window"),
        ("--key-by city --plot out.png", 2, "--where city=VALUE"),
        ("--where state=created", 1, "has no column 'state'; it has order_id, status"),
        ("--where status=Created,accepted", 1, "has 'Created', but column 'status' has 'created'"),
        ("--delete-when city=Paris --timestamp ts --window 1h", 1, "which needs ids"),
        ("--where status=open", 1, "'status' has accepted, created, delivered"),
        ("--where 'city>3'", 1, "line 2: 'Berlin' in column 'city'"),
        ("--timestamp status --window 1h", 1, "line 2: the timestamp `status` holds 'created'"),
    ],
)
def test_invalid_options_name_the_cause(run, options, status, expected_message):
    Path("orders.csv").write_text(ORDERS)
    assert expected_message in run(f"cluster orders.csv {options}", status=status).stderr


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [("1/8/2027 10:00", "ISO 8601"), ("46395.42", "day counts"), ("20270108100000", "ISO 8601")],
)
def test_ambiguous_timestamps_are_refused(run, value, expected_message):
    Path("in.csv").write_text(f"ts,x,y\n{value},1,2\n")
    assert expected_message in run("cluster in.csv --timestamp ts --window 1h", status=1).stderr


def test_init_writes_the_options_as_the_sample_spells_them(run):
    Path("orders.csv").write_text(ORDERS)
    run(
        "init orders --sample orders.csv --id order_id --where STATUS=created,accepted "
        "--key-by City --timestamp ts --window 1hr"
    )
    settings = tomllib.loads(Path("streamproc.toml").read_text())
    assert (settings["mode"], settings["key_by"], settings["window"]) == ("table", "city", "1h")
    assert settings["records"] == {
        "id": "order_id",
        "timestamp": "ts",
        "where": {"status": ["accepted", "created"]},
    }


def test_update_is_produced_as_a_deletion_with_its_old_fields(tmp_path):
    (path := tmp_path / "in.csv").write_text(
        "op,city,status,x,old_city,old_status,old_x\nupdate,Paris,open,2,Berlin,,1\nupdate,Paris,done,2,,open,2\n"
    )
    settings = {"key_by": "city", "points": {"columns": ["x"]}, "records": {"where": {"status": "open"}}}
    config = make_config({"name": "orders"} | settings)
    with open_path(str(path), ReadOptions.from_config(config)) as source:
        (events,) = build_event_batches(source, source.batches, config, MissingValueCounts())
    assert events.operations.tolist() == [2, 1, 2] and events.points.ravel().tolist() == [1, 2, 2]
    assert events.raw_fields.to_pylist() == [
        {"city": city, "status": "open"} for city in ("Berlin", "Paris", "Paris")
    ]


def test_run_embedded_applies_rules_expiry_and_keys_to_tables():
    records = {"timestamp": "ts", "where": {"city": ["Berlin", "Paris"]}}
    settings = {"mode": "window", "window": "30m", "key_by": "city", "records": records}
    config = make_config(
        {"name": "rides", "points": {"columns": ["x", "y"]}, "clustering": {"k": 2}} | settings
    )
    table = pa.Table.from_pylist(generate_rows())
    clusterings = run_embedded(config, [table[:25], table[25:]])
    assert {key: clustering.points for key, clustering in clusterings.items()} == {"Berlin": 10, "Paris": 10}
