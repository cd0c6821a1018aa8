"""Each kind of query, against a file and against a worker."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from streamproc.protocol import decode_clustering
from streamproc.results import result_of
from tests.worker.harness import Stream

CENTERS = np.array([[0.0, 0.0], [50.0, 10.0], [20.0, 80.0]])
POINTS = np.repeat(CENTERS, 100, axis=0) + np.random.default_rng(0).normal(size=(300, 2))
POINTS[-1] = 30, 80
SHOPS = ["north"] * 100 + ["south"] * 200


@pytest.fixture(params=["cluster", pytest.param("query", marks=pytest.mark.kafka)])
def command(request, run, tmp_path):
    rows = [f"{x!r},{y!r},{shop}\n" for (x, y), shop in zip(POINTS.tolist(), SHOPS, strict=True)]
    Path("in.csv").write_text("x,y,shop\n" + "".join(rows))
    if request.param == "cluster":
        yield "cluster in.csv --group shop"
        return
    with closing(Stream(request.getfixturevalue("broker"), tmp_path)) as stream:
        stream.write_config(points='columns = ["x", "y"]\ngroup = "shop"')
        stream.start()
        run("produce in.csv")
        yield "query"


def test_query_options_give_expected_results(run, command):
    def run_query(options):
        return json.loads(run(f"{command} --json {options}").stdout)

    automatic = run_query("--k auto")
    assert automatic["k"] == 3
    for cluster in automatic["clusters"]:
        assert cluster["size_interval"] == [100, 100] and cluster["representative"] in POINTS.tolist()

    one_column = run_query("--k 1 --objective k-means --columns Y")
    assert one_column["columns"] == ["y"]
    assert one_column["clusters"][0]["center"] == pytest.approx([POINTS[:, 1].mean()])

    north = run_query("--k 1 --objective k-means --only-group north")
    assert (north["group"], north["points"]) == ("north", 100)
    assert north["clusters"][0]["center"] == pytest.approx(POINTS[:100].mean(axis=0))
    assert "north" in run(f"{command} --only-group west", status=1).stderr

    Path("sites.csv").write_text("name;Y;X\n" + "".join(f"site;{y};{x}\n" for x, y in CENTERS))
    evaluated = run_query("--centers sites.csv")
    assert [cluster["center"] for cluster in evaluated["clusters"]] == CENTERS.tolist()
    assert evaluated["cost"] == pytest.approx(np.linalg.norm(POINTS[:, None] - CENTERS, axis=2).min(1).sum())
    for indent in (None, 2):
        Path("saved.json").write_text(json.dumps(automatic, indent=indent))
        assert run_query("--centers saved.json")["cost"] == pytest.approx(automatic["cost"])

    extended = run_query("--k 3 --curve 2-5 --isolated 2")
    assert [point["k"] for point in extended["curve"]] == [2, 3, 4, 5]
    assert extended["curve"][1]["cost"] == pytest.approx(extended["cost"], rel=0.01)
    assert len(extended["isolated"]) == 2 and extended["isolated"][0]["point"] == [30, 80]
    text = run(f"{command} --k 3 --curve 2-5 --isolated 2").stdout
    assert "95% interval" in text and "isolated point (x, y)" in text


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--k many", 2, "many"),
        ("--curve 9-2", 1, "the smaller k first"),
        ("--curve 1-500", 1, "shorter range"),
        ("--curve wide", 2, "such as 2-20"),
        ("--only-group a", 2, "--group"),
        ("--centers in.csv --k 2", 2, "leave --k out"),
        ("--centers incomplete.csv", 1, "incomplete.csv, line 3"),
        ("--centers narrow.csv", 1, "have 1 coordinates"),
        ("--geojson nowhere/map.json", 2, "cannot be written"),
    ],
)
def test_invalid_query_reports_cause(run, options, status, message):
    Path("in.csv").write_text("x,y\n0,0\n1,1\n")
    Path("incomplete.csv").write_text("x,y\n0,0\n1,\n")
    Path("narrow.csv").write_text("3\n4\n")
    assert message in run(f"cluster in.csv {options}", status=status).stderr


def test_saved_clustering_assigns_with_its_scale(run):
    Path("in.csv").write_text("age,pay\n20,1000\n60,2000\n")
    record = decode_clustering(run("cluster in.csv --k 2 --scale 1,1000 --json").stdout_bytes)
    young = next(cluster.id for cluster in record.clusters if cluster.center[0] == 20)
    ids, distances = result_of(record).assign([[20, 3000]])
    assert (ids.tolist(), distances.tolist()) == ([young], [2])


def test_plot_and_geojson_are_written(run):
    Path("in.csv").write_text("lat,lon\n50,7\n51,8\n-30,140\n")
    run("cluster in.csv --k 2 --plot out.png --geojson out.json")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads(Path("out.json").read_text())["features"]) == 2
