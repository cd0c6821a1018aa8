"""The settings that `cluster` and `init` infer from a file."""

import json
from pathlib import Path

import numpy as np
import pytest

from streamproc.config import load_config
from streamproc.files import blocks

NOISE = np.random.default_rng(0).normal(size=(2000, 32))


def format_csv(header, X):
    return header + "\n" + "".join(",".join(map(repr, row)) + "\n" for row in X.tolist())


@pytest.fixture
def infer_config(run):
    def run_init(content, options=""):
        assert "Memory to expect" in run(f"init s --sample - --force {options}", stdin=content).stdout
        return load_config("streamproc.toml")

    return run_init


@pytest.mark.parametrize("file", ["in.csv", "in.csv again", "-"])
def test_late_deletion_by_id_selects_table_mode(run, monkeypatch, file):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    if "again" in file:
        monkeypatch.setattr("streamproc.files.sketching.MAX_SPOOL_BYTES", 10_000)
    content = "op,key,x\n" + "".join(f",k{i % 3},{i}\n" for i in range(3000)) + "delete,k0,\n"
    Path("in.csv").write_text(content)
    result = run(f"cluster {file.split()[0]} --id key --k 2 --json", stdin=content)
    assert sorted(cluster["center"] for cluster in json.loads(result.stdout)["clusters"]) == [[2998], [2999]]
    assert "Table mode: line 3002" in result.stderr


def test_standardising_finds_the_narrow_column_and_keeps_units(run):
    X = NOISE[:, :2] * [0.1, 1000] + [0, 50_000]
    X[::2, 0] += 10

    def compute_centers(options):
        result = run(f"cluster - --k 2 --json {options}", stdin=format_csv("age,income", X))
        return np.array(sorted(each["center"] for each in json.loads(result.stdout)["clusters"]))

    assert np.allclose(compute_centers(""), [[0, 50_000], [10, 50_000]], rtol=0.01, atol=0.2)
    assert np.ptp(compute_centers("--scale none")[:, 1]) > 1000


def test_scale_and_origin_cover_all_batches(infer_config, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    X = np.column_stack([1.7e9 + np.arange(2000), NOISE[:, 0]])
    points = infer_config(format_csv("odometer,load", X)).points
    assert points.scale == pytest.approx(X.std(axis=0), rel=1e-3)
    assert points.origin == pytest.approx(X.mean(axis=0))


def test_deleted_rows_do_not_set_the_scale(infer_config):
    assert infer_config("op,a,b\n,0,0\n,1,1\n,0,1000\ndelete,0,1000\n").points.scale is None


def test_columns_with_one_unit_are_not_scaled(infer_config):
    assert infer_config(format_csv("x,y", NOISE[:, :2] * [1, 1000])).points.scale is None
    assert infer_config(format_csv("a,b", np.array([[0, 0], [1, 900]])), "--delta 1000").points.scale is None
    pixels = np.clip(NOISE * np.arange(32) * 9, 0, 255).astype(int)
    points = infer_config(format_csv(",".join(f"pixel{i}" for i in range(32)), pixels)).points
    assert (points.scale, points.dtype) == (None, "uint8")
    x, y, fare = infer_config(format_csv("x,y,fare", NOISE[:, :3] * [1, 2, 100])).points.scale
    assert x == y < fare


def test_unit_vectors_select_cosine_and_float32(infer_config):
    X = (NOISE / np.linalg.norm(NOISE, axis=1, keepdims=True)).astype(np.float32)
    points = infer_config("".join(json.dumps({"text": "t", "v": row}) + "\n" for row in X.tolist())).points
    assert (points.vector, points.metric, points.dtype, points.scale) == ("v", "cosine", "float32", None)
    assert infer_config("a,b\n1.5,2\n3,4\n").points.dtype == "float64"


def test_latitude_first_across_the_date_line(run):
    output = run("cluster - --k 1", stdin="Latitude,Longitude\n0,179.9\n0,-179.9\n").stdout
    assert "cost 22.2" in output and "km" in output and "centre (Longitude, Latitude)" in output


def test_weight_column_is_applied(run):
    output = run(
        "cluster - --k 1 --objective k-means --weight w --group g", stdin="x,w,g\n0,0.5,a\n4,1,b\n"
    ).stdout
    assert "weight" in output and output.split()[-3::2] == ["1.5", "2.666667"]


def test_init_writes_fill_window_and_id(infer_config):
    config = infer_config("key,a,b\n1,1,\n2,2,5\n3,9,7\n", "--fill median --window 1h --id key")
    assert (config.points.fill, config.mode, config.window, config.records.id) == (
        (2, 6),
        "window",
        "1h",
        "key",
    )


def test_geographic_columns_among_others_produce_hint(run):
    result = run("cluster - --k 2", stdin=format_csv("lat,lon,parcels", NOISE[:, :3]))
    assert "pass --columns lon,lat" in result.stderr
