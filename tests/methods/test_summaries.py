import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

from sketches import Coreset
from sketches.coresets import svd
from sketches.coresets.reductions import METHODS
from sketches.summaries import SUMMARIES, Bico, MergeReduce, Shindler, base
from streamproc.cli import options
from streamproc.cli.cluster import cluster
from streamproc.cli.init import init
from streamproc.config import load_config
from tests.sketch.fault_injection import generate_interrupted

for_each_method = pytest.mark.parametrize("method", SUMMARIES)


def generate_blobs(n=6000, dim=3):
    rng = np.random.default_rng(0)
    return rng.uniform(0, 60, (5, dim))[rng.integers(5, size=n)] + rng.standard_normal((n, dim))


def write_csv(directory, X, header="a,b,c"):
    np.savetxt(directory / "points.csv", X, delimiter=",", header=header, comments="")
    return str(directory / "points.csv")


def run_cluster(*arguments):
    return CliRunner().invoke(cluster, [*arguments, "--json"])


@pytest.mark.parametrize("summary_class", [Bico, Shindler])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_features_keep_the_one_means_cost(summary_class, offset):
    X, weights = generate_blobs() + offset, np.random.default_rng(1).uniform(0, 3, 6000)
    summary = summary_class(3, size=100)
    summary.insert(X, weights)
    coreset, center = summary.coreset(), X[:1]
    assert len(coreset) <= 100 and coreset.constant > 0
    assert coreset.cost(center, "k-means") == pytest.approx(weights @ ((X - center) ** 2).sum(axis=1))


@for_each_method
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_lossy_summary_is_inexact_and_its_interval_covers_the_cost(method, objective):
    X, summary = generate_blobs(), SUMMARIES[method](3, size=400)
    summary.insert(X[:400])
    assert summary.coreset().exact
    summary.insert(X[400:])
    result = summary.cluster(5, objective)
    low, high = result.cost_interval
    assert not result.exact and low < high
    assert low <= Coreset(X).cost(result.centers, objective) <= high * (1 + 1e-9)


@pytest.mark.parametrize("summary_class", [Bico, Shindler])
@pytest.mark.parametrize("size", [2, 50])
def test_sorted_and_widely_scaled_points(summary_class, size):
    summary = summary_class(1, size=size, max_k=2)
    summary.insert(np.repeat(np.geomspace(1e-90, 1e90, 2000), 2)[:, None])
    assert len(summary.coreset()) <= size and summary.coreset().weights.sum() == 4000


@for_each_method
def test_invalid_batch_or_deletion_changes_nothing(method):
    summary, X = SUMMARIES[method](3), generate_blobs(50_000)
    X[-1, 1] = np.nan
    with pytest.raises(ValueError, match="row 49999"):
        summary.insert(X)
    with pytest.raises(ValueError, match=method):
        summary.delete(X[:1])
    assert len(summary) == len(summary.coreset()) == 0


@pytest.mark.parametrize("reduction", METHODS)
def test_merge_and_reduce_over_each_reduction(reduction):
    summary = MergeReduce(3, size=200, max_k=5, reduction=reduction)
    summary.insert(generate_blobs(3500))
    coreset = summary.coreset()
    assert len(coreset) <= 200 and not coreset.exact
    assert coreset.weights.sum() == pytest.approx(3500, rel=0.1)


def test_command_offers_every_summary():
    assert tuple(SUMMARIES) == options.SUMMARY_METHODS


@for_each_method
@pytest.mark.parametrize(("header", "factors"), [("a,b", [1, 1000]), ("lon,lat", [1, 1])])
def test_command_output_matches_the_default_method(tmp_path, method, header, factors):
    path = write_csv(tmp_path, generate_blobs(dim=2) * factors, header)
    expected, actual = (
        json.loads(run_cluster(path, "-k5", *arguments).stdout) for arguments in ([], ["--method", method])
    )
    for name in ("points", "k", "columns", "metric", "scale", "objective"):
        assert actual.get(name) == expected.get(name)
    assert not actual["exact"] and actual["cost"] == pytest.approx(expected["cost"], rel=0.1)


def test_command_rejects_unsupported_input_by_name(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("op,a,b\ninsert,1,2\ndelete,1,2\n")
    result = run_cluster(str(path), "--method", "bico")
    assert "line 3" in (text := result.output + str(result.exception)) and "bico is insert-only" in text
    assert (
        "shindler does not take --outliers"
        in run_cluster(str(path), "--method=shindler", "--outliers=1").output
    )


@pytest.mark.parametrize("choice", ["--method=telescoping", "--method=heavy-cells", "--project=2"])
def test_inferred_settings_are_compatible_with_the_method(tmp_path, choice):
    path, config = write_csv(tmp_path, generate_blobs(300) * [1, 1000, 1] + 1e9), tmp_path / "streamproc.toml"
    assert CliRunner().invoke(init, ["s", "--sample", path, "--config", str(config), choice]).exit_code == 0
    points = load_config(str(config)).points
    assert choice in (f"--method={points.method}", f"--project={points.project}")
    assert json.loads(run_cluster(path, choice).stdout)["points"] == 300


@pytest.fixture(scope="module")
def lossy_summary():
    """Points, and a summary in which most of their cost is the constant."""
    X, summary = generate_blobs(dim=20), Bico(20, size=400)
    summary.insert(X)
    return X, summary.coreset()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_reduction_keeps_the_constant(lossy_summary, method, objective):
    X, coreset = lossy_summary
    smaller = coreset.reduce(len(coreset) // 2, method, k=5, objective=objective)
    assert len(smaller) < len(coreset) and smaller.constant == pytest.approx(coreset.constant)
    result = smaller.cluster(5, objective)
    cost = Coreset(X).cost(result.centers, objective)
    assert result.cost_interval[0] < cost < result.cost_interval[1]
    assert result.cost == pytest.approx(cost, rel=0.1)


def test_projection_keeps_the_constant(lossy_summary):
    X, coreset = lossy_summary
    projected = svd.reduce(coreset, 2)
    center = projected.transform(X[:1])
    assert projected.cost(center) == pytest.approx(Coreset(X).cost(projected.restore(center), "k-means"))


@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_constrained_cost_includes_the_constant(lossy_summary, objective):
    X, coreset = lossy_summary
    result = coreset.cluster(5, objective, max_size=len(X) / 2)
    low, high = result.cost_interval
    assert low <= Coreset(X).cost(result.centers, objective) <= high * (1 + 1e-9)


@for_each_method
def test_interrupted_insert_equals_a_summary_of_the_first_rows(monkeypatch, method):
    monkeypatch.setattr(base, "_CHUNK_VALUES", 300)
    X, expected = generate_blobs(300), {}
    for row_count in (0, 100, 200, 300):
        summary = SUMMARIES[method](3, size=30, max_k=2)
        summary.insert(X[:row_count])
        expected[row_count] = summary.coreset()
    for summary in generate_interrupted(
        lambda: SUMMARIES[method](3, size=30, max_k=2),
        lambda summary: summary.insert(X),
        {"base", "features", "bico", "shindler", "merge_reduce", "redo_log"},
    ):
        np.testing.assert_array_equal(summary.coreset().points, expected[len(summary)].points)
        summary.insert(X[len(summary) :])
        np.testing.assert_array_equal(copy.deepcopy(summary).coreset().weights, expected[300].weights)


@for_each_method
def test_threads_share_a_summary(method):
    summary = SUMMARIES[method](3, size=100)

    def insert_and_read(batch):
        summary.insert(batch)
        return summary.coreset()

    with ThreadPoolExecutor(4) as pool:
        coresets = list(pool.map(insert_and_read, np.split(generate_blobs(), 30)))
    assert sorted(round(coreset.weights.sum()) for coreset in coresets)[-1] == len(summary) == 6000
    assert all(round(coreset.weights.sum()) % 200 == 0 for coreset in coresets)
