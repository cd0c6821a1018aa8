"""Constraints as options of the commands that need no broker, and what a query inherits."""

import csv
import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from streamproc import solver_options
from streamproc.config import load_config, make_config
from streamproc.errors import UserError
from streamproc.protocol import QueryOptions, SolverOptions


@pytest.fixture
def towns(run):
    """90 points near (0, 0) and 30 near (10, 0). The small town is all of group b."""
    X = np.random.default_rng(0).normal(0, 1, (120, 2))
    X[90:, 0] += 10
    rows = [f"{x},{y},{'a' if i < 60 else 'b'}\n" for i, (x, y) in enumerate(X)]
    Path("in.csv").write_text("x,y,kind\n" + "".join(rows))


def save_clustering(run, options):
    Path("saved.json").write_text(run(f"cluster in.csv --json {options}").stdout)
    return json.loads(Path("saved.json").read_text())


def assign_labels(run):
    output = run("assign in.csv --clustering saved.json").stdout
    return np.array([int(row["cluster"]) for row in csv.DictReader(io.StringIO(output))])


def test_assign_follows_the_size_rule(run, towns):
    record = save_clustering(run, "-k 2 --max-size 65")
    assert record["constraints"] == {"max_size": 65} and record["estimated"] == []
    assert max(Counter(assign_labels(run)).values()) <= 66


def test_assign_passes_each_rows_group(run, towns):
    record = save_clustering(run, "-k 2 --group kind --fair 5%")
    assert record["group_names"] == ["a", "b"]
    labels = assign_labels(run)
    for cluster in record["clusters"]:
        assert cluster["shares"][0] == pytest.approx(0.5, abs=0.07)
        assert np.mean(np.flatnonzero(labels == cluster["id"]) < 60) == pytest.approx(0.5, abs=0.09)
    assert "share of" in run("cluster in.csv -k 2 --group kind --fair").stdout


def test_sites_are_matched_by_name(run, towns):
    Path("old.csv").write_text("Y,X\n5,0\n")
    Path("new.csv").write_text("name,y,x\np,0,10\nq,0,70\nr,60,0\n")
    record = save_clustering(run, "-k 2 --fixed old.csv --candidates new.csv")
    assert sorted(each["center"] for each in record["clusters"]) == [[0, 5], [10, 0]]
    run("init s --sample in.csv --opening-cost 50 --fixed old.csv --candidates new.csv")
    settings = load_config().clustering
    assert (settings.k, settings.fixed, len(settings.candidates)) == (None, ((0, 5),), 3)


def test_opening_cost_determines_k(run, towns):
    record = save_clustering(run, "--opening-cost 100")
    assert (record["k"], record["opening_cost"]) == (2, 200)
    assert save_clustering(run, "--opening-cost 0.001")["k"] > 20


def test_outliers_are_printed_and_mapped(run):
    Path("in.csv").write_text("lon,lat\n0,0\n0,1\n1,0\n1,1\n100,50\n")
    output = run("cluster in.csv -k 1 --objective k-center --outliers 1 --geojson out.json").stdout
    assert "radius" in output and "100, 50" in output
    last = json.loads(Path("out.json").read_text())["features"][-1]
    assert last["properties"]["outlier"] and last["geometry"]["coordinates"] == pytest.approx([100, 50])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-k 2 --max-size 50", "120"),
        ("-k 2 --min-size 70", "120"),
        ("--fair", "--group"),
        ("--opening-cost 1 --max-size 9", "opening_cost"),
        ("--objective k-center --max-size 9", "k-center"),
    ],
)
def test_invalid_constraints_are_rejected(run, towns, options, message):
    result = run(f"cluster in.csv {options}", status=1)
    assert message in result.stderr and not result.stdout


def test_constraints_load_from_configuration(run, monkeypatch):
    with pytest.raises(UserError, match="3 coordinates"):
        make_config({"name": "s", "points": {"dim": 2}, "clustering": {"fixed": [[1, 2, 3]]}})
    settings = {"NAME": "s", "POINTS_DIM": "2", "POINTS_GROUP": "g", "CLUSTERING_FIXED": "[[1, 2]]"}
    for name, value in settings.items():
        monkeypatch.setenv(f"STREAMPROC_{name}", value)
    for text, fair in (("true", True), ("0.1", 0.1)):
        monkeypatch.setenv("STREAMPROC_CLUSTERING_FAIR", text)
        assert solver_options.get_constraints(load_config().clustering) == {"fair": fair, "fixed": ((1, 2),)}


def test_query_inherits_configured_constraints():
    configured = SolverOptions(k=5, outliers=3, fair=0.1, fixed=((1, 2),))

    def resolve_options(positions=(), **fields):
        return solver_options.get_solver_arguments(
            solver_options.apply_defaults(QueryOptions(**fields), configured, positions)
        )

    assert resolve_options(k=2, outliers=0) == {"k": 2, "fair": 0.1, "fixed": ((1, 2),)}
    assert resolve_options([1], group="a") == {"k": 5, "outliers": 3, "fixed": ((2,),)}
    assert resolve_options(unconstrained=True, opening_cost=7) == {"opening_cost": 7}
    assert resolve_options(centers=((0, 0),)) == {}
