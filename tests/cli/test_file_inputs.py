"""Directories, change logs and geographic coordinates, through the commands."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamproc.cli.display import format_summary
from streamproc.config import load_config
from streamproc.protocol import Clustering

# One degree of longitude at a latitude of 60 degrees.
ONE_DEGREE_KM = pytest.approx(55.6, abs=0.05)


def cluster_file(run, arguments):
    return json.loads(run(f"cluster {arguments} --json").stdout)


def get_centers(clustering):
    return sorted(cluster["center"] for cluster in clustering["clusters"])


def write_parts(directory, parts):
    for name, content in parts.items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_text(content)


def test_parquet_directory_is_one_table(run):
    parts = {
        "_SUCCESS": "",
        ".part-0.crc": "checksum",
        "_temporary/part-9.parquet": {"a": [99.0], "b": [99.0]},
        "day=1/part-0.parquet": {"a": pa.array([], pa.float64()), "b": pa.array([], pa.float64())},
        "day=1/part-1.parquet": {"a": [1.0, 3.0], "b": [0.0, 0.0]},
        "day=2/part-0.parquet": {"b": [6.0], "a": [2.0]},
    }
    write_parts("table", parts)
    result = run("cluster table --k 1 --objective k-means --json")
    assert get_centers(json.loads(result.stdout)) == [[2, 2]] and "directory names): day" in result.stderr


def test_parts_apply_in_numeric_order_and_errors_name_the_part(run):
    write_parts("log", {"2.csv": "op,id,x\n,1,5\n,2,7\n", "10.csv": "op,id,x\ndelete,1,\n"})
    assert get_centers(cluster_file(run, "log --k 1")) == [[7]]
    write_parts("log", {"11.csv": "op,id,x\n,3,1\n,4,inf\n"})
    assert "11.csv, line 3" in run("cluster log", status=1).stderr


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"a.parquet": {"x": [1]}, "_delta_log/0.json": "{}"}, "Delta Lake"),
        ({"a.csv": "x\n1\n", "notes.txt": "5\n"}, "several kinds of files"),
        ({"a.csv": "x,y\n1,2\n", "b.csv": "x,z\n1,2\n"}, "b.csv has no column 'y'"),
        ({"a.csv": "id,x\n1,2\n", "b.csv": "x\n1\n"}, "differ in id"),
        ({"_SUCCESS": ""}, "no rows in the files of table"),
    ],
)
def test_inconsistent_directory_is_rejected(run, parts, message):
    write_parts("table", parts)
    assert message in run("cluster table", status=1).stderr


@pytest.mark.parametrize("flags", [("false", "true"), (False, True)])
def test_unwrapped_debezium_rows_are_upserts_and_deletions(run, flags):
    rows = [(1, 50, 0), (2, 4, 0), (3, 900, 0), (1, 2, 0), (3, 0, 1)]
    records = [{"key": key, "x": x, "__lsn": 7 * x, "__deleted": flags[deleted]} for key, x, deleted in rows]
    Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    clustering = cluster_file(run, "log.jsonl --k 2 --id key")
    assert (clustering["points"], get_centers(clustering)) == (2, [[2], [4]])
    assert "--id" in run("cluster log.jsonl", status=1).stderr


@pytest.mark.parametrize(
    "images", [("update_preimage", "update_postimage"), ("UPDATE_BEFORE", "UPDATE_AFTER")]
)
def test_change_feed_applies_in_any_order(run, images):
    columns = {
        "id": [1, 1, 1, 2, 3, 3],
        "x": [2.0, 50.0, 50.0, 4.0, None, None],
        "_change_type": [images[1], images[0], "insert", "insert", "insert", "delete"],
        "_commit_version": [1, 1, 0, 0, 0, 2],
    }
    pq.write_table(pa.table(columns), "feed.parquet")
    clustering = cluster_file(run, "feed.parquet --k 2")
    assert (clustering["points"], get_centers(clustering)) == (2, [[2], [4]])
    assert "--mode events" in run("cluster feed.parquet --mode table", status=1).stderr


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("lat,lon\n60,10\n", "--columns lat,lon --metric haversine"),
        ("north,lon\n60,10\n", "--metric haversine"),
        ("shape,floors\nPOINT (10 60),3\n", ""),
        ('{"type": "Feature", "geometry": {"type": "Point", "coordinates": [10, 60]}}\n', ""),
    ],
)
def test_longitude_is_identified_in_points_centers_and_labels(run, content, options):
    Path("in").write_text(content)
    header = content.partition("\n")[0] if options else "latitude,longitude"
    Path("site.csv").write_text(f"{header}\n60,11\n")
    assert cluster_file(run, f"in {options} --centers site.csv")["cost"] == ONE_DEGREE_KM
    Path("saved.json").write_text(run(f"cluster in {options} --json --geojson map.json").stdout)
    (feature,) = json.loads(Path("map.json").read_text())["features"]
    assert feature["geometry"]["coordinates"] == pytest.approx([10, 60])
    label = json.loads(run("assign site.csv --clustering saved.json --format jsonl").stdout)
    assert label["distance"] == ONE_DEGREE_KM


def test_projected_geometry_is_euclidean(run):
    Path("in.csv").write_text("shape\nPOINT (500000 4100000)\nPOINT (500006 4100008)\n")
    assert cluster_file(run, "in.csv --k 1 --objective k-means")["cost"] == pytest.approx(50)


@pytest.mark.parametrize("sites", ["lon,lat\n10,60\n", "60,10\n", "shape\nPOINT (10 60)\n"])
def test_init_with_latitude_first(run, sites):
    Path("sites.csv").write_text(sites)
    run("init s --columns lat,lon --metric haversine --fill 61,11 --fixed sites.csv")
    config = load_config()
    assert (config.points.columns, config.points.latitude_first) == (("lon", "lat"), True)
    assert (config.points.fill, config.clustering.fixed) == ((11, 61), ((10, 60),))


def test_init_debezium_writes_all_files_or_none(run):
    command = "init shop --debezium db.public.orders --columns x,y"
    Path("shop.sql").write_text("existing")
    assert "shop.sql exists" in run(command, status=1).stderr
    assert [path.name for path in Path().iterdir()] == ["shop.sql"]
    run(f"{command} --force")
    assert '"public"."orders" REPLICA IDENTITY FULL' in Path("shop.sql").read_text()
    assert json.loads(Path("shop.connector.json").read_text())["config"]["skipped.operations"] == "none"


def test_init_preserves_the_permissions_of_a_private_file(run):
    Path("streamproc.toml").touch(0o600)
    run("init s --dim 2 --force")
    assert Path("streamproc.toml").stat().st_mode & 0o777 == 0o600


def test_open_ended_interval_is_printed_as_a_lower_bound():
    totals = {"points": 9, "cost": 90, "cost_interval": (87, float("inf")), "exact": False, "coreset_size": 2}
    record = Clustering(stream="s", sequence=1, objective="k-median", k=0, clusters=[], **totals)
    assert "cost 90 (at least 87, from" in format_summary(record)
