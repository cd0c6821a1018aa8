"""The commands that need no broker."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streamproc.cli import COMMANDS
from streamproc.config import load_config

RIDERS = "op,id,name,x,y\n,1,a,0,0\n,2,b,0,2\n,3,c,0,1\n,4,d,50,50\n,5,e,900,9\ndelete,5,e,900,9\n"


def test_cluster_a_file_with_deletions(run):
    Path("riders.csv").write_text(RIDERS)
    result = run("cluster riders.csv --k 2 --json")
    clustering = json.loads(result.stdout)
    assert (clustering["points"], clustering["exact"]) == (4, True)
    assert clustering["cost"] == pytest.approx(2, rel=1e-3)
    assert sorted(cluster["size"] for cluster in clustering["clusters"]) == [1, 3]
    assert "Left out (not numbers): name" in result.stderr


def test_cluster_standard_input(run):
    lines = '{"[b]": 0, "y": 9}\n{"[b]": 4, "y": 1}\n'
    output = run("cluster - --k 1 --objective k-means --columns [b]", stdin=lines).stdout
    assert "2 points, k-means with k = 1: cost 8 (exact)" in output and "centre ([b])" in output


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y\n1,\n,2\n", "", "no row of bad is complete"),
        ("op,x\n,1\ndelete,\n", "", "line 3: the row has neither"),
        ("x,w\n1,1\n2,-1\n", "--weight w", "line 3: the weight is -1"),
        ("lat,lon\n95,1\n", "", "off the globe"),
        ("x,y\n1,2\n1,inf\n", "", "bad, line 3: coordinate 'y' is infinite"),
        ("x,y\n1,2\n1.5,2\n", "--delta 8", "lattice"),
        ("x,y\n1,2\n1e9,2\n", "--dtype float16", "float16"),
        ('{"point":[1,2]}\n{"point":[1,2,3]}\n', "", "line 2: wrong dimension"),
        ('{"point":[1,2]}\n{"point":[1,\n', "", "line 2: not valid JSON"),
        ('{"point":[1,2]}\n', "--columns x", "no column 'x'"),
        ("x,y\n1,2\n", "--delta 8 --dtype int8", "only one"),
    ],
)
def test_invalid_input_reports_cause(run, content, options, message):
    Path("bad").write_text(content)
    result = run(f"cluster bad --json {options}", status=1)
    assert message in result.stderr and not result.stdout


def test_demo_follows_insertions_and_deletions(run):
    result = run("demo --json --points 50000")
    steps = [json.loads(line) for line in result.stdout.splitlines()]
    assert [step["points"] for step in steps] == [50_000, 50_000, 50_000, 50_012, 1000]

    def find_sizes_near(step, x, y):
        return [c["size"] for c in step["clusters"] if abs(c["center"][0] - x) + abs(c["center"][1] - y) < 3]

    assert (
        find_sizes_near(steps[0], 0, 0)
        and not find_sizes_near(steps[1], 0, 0)
        and find_sizes_near(steps[1], 20, -15)
    )
    assert find_sizes_near(steps[3], 9000, 4000) == [pytest.approx(12, abs=2)]
    assert steps[4]["exact"] and "full recomputation" in result.stderr


def test_init_output_loads_and_requires_force_to_overwrite(run):
    Path("sample.csv").write_text('id,name,"a ""b""",größe\n1,x,2,3\n')
    run("init riders --sample sample.csv --k 50 --dtype float32")
    config = load_config("streamproc.toml")
    assert config.points.columns == ('a "b"', "größe")
    assert (config.points.dtype, config.points.max_k) == ("float32", 50)
    assert "--force" in run("init other --dim 3", status=1).stderr
    assert load_config("streamproc.toml") == config
    run("init other --dim 3 --force")
    assert load_config("streamproc.toml").points.dim == 3


def test_init_for_a_database_table_of_embeddings(run):
    run("init docs --debezium shop.public.docs --id key --columns embedding --dim 8192 --labels")
    config = load_config("streamproc.toml")
    assert (config.topics.events, config.mode, config.labels) == ("shop.public.docs", "table", True)
    assert (config.records.format, config.records.id) == ("debezium", "key")
    assert (config.points.vector, config.points.dim) == ("embedding", 8192)
    assert "leave --mode" in run("init docs --debezium t --dim 2 --mode events", status=2).stderr


def test_init_reports_coordinates_and_missing_id(run):
    Path("in.csv").write_text("order_id,lat,lon,parcels\no1,50,7,1\no2,51,8,2\n")
    result = run("init orders --sample in.csv --mode table")
    assert "lat, lon, parcels, with euclidean" in result.stdout and "--id" in result.stderr


@pytest.mark.parametrize("command", ["cluster in.csv", "cluster wide.csv", "query"])
def test_geojson_without_geographic_columns_fails_early(run, command):
    Path("in.csv").write_text("x,y\n1,2\n")
    Path("wide.csv").write_text("x,y,z\n1,2,3\n")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        run(f"init riders --dim 2 --broker 127.0.0.1:{unused_socket.getsockname()[1]}")
        result = run(f"{command} --geojson map.json", status=1)
    assert "needs longitude and latitude" in result.stderr and not result.stdout


def test_embedding_prints_one_line_per_cluster(run):
    np.save("in.npy", np.random.default_rng(0).normal(size=(50, 64)))
    assert len(run("cluster in.npy -k 10").stdout.splitlines()) == 3 + 10


def test_missing_configuration_suggests_init(run):
    assert "streamproc init" in run("query", status=1).stderr


@pytest.mark.parametrize("command", ["produce -", "query", "tail"])
def test_unreachable_broker_is_reported(run, monkeypatch, command):
    monkeypatch.setattr("streamproc.client.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        run(f"init riders --dim 2 --broker {address}")
        assert f"cannot reach Kafka at {address}" in run(command, stdin="1,2\n", status=1).stderr


@pytest.mark.parametrize("command", ["", *(name for name in COMMANDS if name != "worker")])
def test_help_and_clients_load_no_kernels(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "streamproc", *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"numba", "faust"}
