"""`streamproc drift` on files and on a stream, and the worker's metric."""

import json
import re
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest

from sketches import Clustering, Coreset
from streamproc.client import Client
from streamproc.protocol import encode
from streamproc.results import result_of
from tests.worker.harness import Stream
from tests.worker.test_large_results import create_default_size_topics

RNG = np.random.default_rng(0)
OLD = np.repeat([[0.0, 0], [30, 0], [0, 30]], 100, axis=0) + RNG.normal(size=(300, 2))
NEW = RNG.normal((120, 60), 1, (40, 2))
COLUMNS = ["x", "y"]


@pytest.fixture
def run_drift(run):
    """Write old.csv, and new.csv with one more group and another column order. y needs a scale."""
    frame = pd.DataFrame(np.concatenate([OLD, NEW]) * (1, 1000), columns=COLUMNS)
    frame["id"] = [f"old{row}" for row in range(300)] + [f"new{row}" for row in range(40)]
    frame["city"] = ["a", "b"] * 150 + ["b"] * 40
    frame[:300].to_csv("old.csv", index=False)
    frame.iloc[:, ::-1].to_csv("new.csv", index=False)
    Path("base.json").write_text(
        run("cluster old.csv -k 3 --scale standard --json --save-centers centers.npy").stdout
    )
    return lambda arguments, status=0: run(f"drift {arguments}", status=status)


def test_file_is_compared_in_the_columns_and_scale_of_the_baseline(run_drift):
    baseline = json.loads(Path("base.json").read_text())
    assert baseline["scale"]
    assert np.load("centers.npy").tolist() == [cluster["center"] for cluster in baseline["clusters"]]
    unchanged = run_drift("old.csv --baseline base.json --max-gain 1%").stdout
    assert "would gain 0.00% (exact)" in unchanged and unchanged.count(": none") == 2

    report = json.loads(run_drift("new.csv --baseline base.json --json --max-gain 0.02", status=3).stdout)
    (change, *_), (group,) = report["size_changes"], report["new_clusters"]
    assert (change["baseline_size"], change["size"], group["size"]) == (100, 140, 40)
    assert change["cluster"] == group["nearest_cluster"] and report["retrain_gain"] > 0.2
    assert [id_[:3] for id_ in group["example_ids"]] == ["new"] * 10
    assert group["example_ids"][0] in run_drift("new.csv --baseline base.json").stdout


def test_baseline_may_come_from_the_library_or_powershell(run, run_drift):
    Coreset(OLD * (1, 1000), columns=COLUMNS, scale=[1, 1000]).cluster(3).save("saved")
    Path("utf16.json").write_text(Path("base.json").read_text(), "utf-16")
    for name in ("saved", "utf16.json"):
        assert "New clusters: 1" in run_drift(f"new.csv --baseline {name}").stdout
    labels = run("assign old.csv --clustering saved").stdout.splitlines()[1:]
    expected = Clustering.load("saved").predict(OLD * (1, 1000))
    assert [int(line.split(",")[1]) for line in labels] == expected.tolist()


def test_each_key_is_compared_with_its_own_baseline(run, run_drift):
    Path("keys.json").write_text(run("cluster old.csv -k 3 --key-by city --json").stdout)
    result = run_drift("new.csv --baseline keys.json --json --max-gain 5%", status=3)
    reports = list(map(json.loads, result.stdout.splitlines()))
    assert [(each["key"], each["points"], len(each["new_clusters"])) for each in reports] == [
        ("a", 150, 0),
        ("b", 190, 1),
    ]
    assert "1 of 2 keys" in result.stderr
    assert run_drift("new.csv --baseline keys.json --key a --max-gain 5%").stdout.startswith("Key 'a'")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("new.csv", 2, "--baseline"),
        ("new.csv --baseline base.json --max-gain 2", 2, "such as 2%"),
        ("new.csv --baseline old.csv", 1, "save one with --json"),
        ("new.csv --baseline base.json --columns x", 1, "scale"),
        ("new.csv --baseline base.json --scale none", 1, "the baseline has scale="),
        ("new.csv --baseline base.json --key a", 1, "no keys"),
        ("--baseline base.json --columns x", 2, "applies to a file"),
        ("--baseline base.json", 1, "name it"),
    ],
)
def test_invalid_arguments_are_explained(run_drift, arguments, status, message):
    assert message in run_drift(arguments, status).stderr


@pytest.mark.kafka
def test_stream_reports_drift_and_returns_a_split_answer(run, broker, tmp_path):
    dim = 500
    old, new = (np.pad(points, [(0, 0), (0, dim - 2)], constant_values=1 / 3) for points in (OLD, NEW))
    with closing(Stream(broker, tmp_path)) as stream:
        stream.write_config(points=f'dim = {dim}\n[drift]\nbaseline = "base.json"\nevery = "100ms"')
        stream.config.write_text(stream.config.read_text().replace("k = 8", "k = 3"))
        with Client() as client:
            create_default_size_topics(client.config)
            client.insert(old, range(300))
            stream.start()
            stream.wait_until(lambda: "Cannot measure drift against base.json" in stream.read_log())
            Path("base.json").write_bytes(encode(client.query()))
            client.insert(new, range(1000, 1040))
            report = json.loads(run("drift --json --max-gain 10%", status=3).stdout)
            assert report["points"] == 340 and min(report["new_clusters"][0]["example_ids"]) >= 1000

            answer = client.query(k=100)
            assert len(encode(answer)) > 1 << 20 and result_of(answer).sizes.sum() == 340
            drift = stream.wait_until(
                lambda: (drift := client.latest().drift) and drift.points == 340 and drift
            )
        assert drift.retrain_gain == pytest.approx(report["retrain_gain"])
        url = re.search(r"http://127\.0\.0\.1:\d+", stream.read_log())[0]
        pattern = r"^streamproc_drift_retrain_gain\{.*\} (.*)"

        def read_gain():
            with urlopen(f"{url}/metrics") as response:
                return re.findall(pattern, response.read().decode(), re.MULTILINE)

        stream.wait_until(lambda: read_gain() == [repr(drift.retrain_gain)])
        assert stream.stop() == 0
