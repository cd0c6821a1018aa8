"""Globs, partitioned directories and a stream's settings, through the commands."""

import json
from pathlib import Path

import pytest

from sketches import Sketch
from streamproc.config import load_config
from tests.cli.test_file_inputs import cluster_file, get_centers, write_parts

FORMATS = {
    "parquet": lambda x: {"x": [x]},
    "csv": lambda x: f"x\n{x}\n",
    "jsonl": lambda x: json.dumps({"x": x}) + "\n",
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_partition_values_are_columns(run, suffix):
    directories = [
        "city=S%C3%A3o%20Paulo/year=2026",
        "city=007/year=2027",
        "city=007/year=2025",
        "city=__HIVE_DEFAULT_PARTITION__/year=2027",
    ]
    write_parts("t", {f"{name}/0.{suffix}": FORMATS[suffix](x + 0.5) for x, name in enumerate(directories)})
    result = run("cluster t --k 1 --key-by city --where year>=2026 --json")
    centers = {each["key"]: get_centers(each) for each in map(json.loads, result.stdout.splitlines())}
    assert centers == {"007": [[1.5]], "São Paulo": [[0.5]]}
    assert "Skipped 1 row" in result.stderr and "directory names" not in result.stderr
    assert get_centers(cluster_file(run, "t/city=0* --k 2 --columns x,year")) == [[1.5, 2027], [2.5, 2025]]


def test_change_type_in_a_directory_name_deletes(run):
    write_parts("t", {"_change_type=insert/0.csv": "x\n1\n5\n", "_change_type=delete/0.csv": "x\n5\n"})
    assert get_centers(cluster_file(run, "t --k 2")) == [[1]]


def test_commands_take_globs_and_several_paths(run):
    parts = {
        "a/10.csv": "x\n10\n",
        "a/9.csv": "x\n9\n",
        "a/_temporary/1.csv": "x\n99\n",
        "b[1].csv": "x\n1\n",
    }
    write_parts(".", parts)
    assert get_centers(cluster_file(run, "a/** b[1].csv --k 3")) == [[1], [9], [10]]
    Path("saved.json").write_text(run("cluster b[1].csv --json").stdout)
    labels = run("assign a/**/*.csv b[1].csv --clustering saved.json --format jsonl").stdout.splitlines()
    assert [(label["row"], label["distance"]) for label in map(json.loads, labels)] == [
        (1, 8),
        (2, 9),
        (3, 0),
    ]
    run("init s --sample a/*.csv --sample b[1].csv --fill median")
    assert load_config().points.fill == (9,)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cluster t/*.parquet", "no file matches t/*.parquet"),
        ("cluster t/*.csv t/a.csv", "t/a.csv is named twice"),
        ("cluster t/*.csv --save-sketch t/a.csv", "would overwrite the input"),
        ("cluster t --save-sketch t/sketch", "inside the input directory"),
        ("cluster t --state state", "follows one Delta table"),
        ("cluster iceberg", "an Iceberg table"),
        ("cluster iceberg/data/*.csv", "an Iceberg table"),
    ],
)
def test_invalid_input_is_rejected(run, command, message):
    write_parts(
        ".", {"t/a.csv": "x\n1\n", "iceberg/data/a.csv": "x\n1\n", "iceberg/metadata/1.metadata.json": "{}"}
    )
    assert message in run(command, status=1).stderr


def test_saved_sketch_has_the_settings_of_the_configuration(run):
    Path("in.csv").write_text("order,y,other,x,status\n1,2,0,1000,open\n2,,0,3000,open\n3,5,0,5,closed\n")
    run("init s --columns x,y --id order --fill 7 --seed 3 --max-k 30 --k 1 --where status=open")
    clustering = cluster_file(run, "in.csv --config streamproc.toml --save-sketch history")
    expected = Sketch(2, columns=["x", "y"], seed=3, max_k=30)
    expected.insert([[1000, 2], [3000, 7]], ids=[1, 2])
    assert Path("history").read_bytes() == expected.to_bytes()
    assert (clustering["stream"], clustering["k"]) == ("s", 1)
    assert (
        "--config decides --seed" in run("cluster in.csv --config streamproc.toml --seed 1", status=2).stderr
    )
