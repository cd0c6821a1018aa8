import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sketches import Coreset, Sketch, SketchTable
from sketches.summaries import Bico
from tests.sketch.helpers import build_sketch, generate_blobs


def generate_separated_groups(rng, groups, dim, n):
    """Unit Gaussians of unequal sizes, whose centres lie at least four radii apart."""
    gap, centers = 4 * dim**0.5 + 4, np.zeros((1, dim))
    while len(centers) < groups:
        candidate = rng.uniform(-1, 1, dim) * gap * max(groups ** (1 / dim), 2) / (dim / 2) ** 0.5
        if np.linalg.norm(centers - candidate, axis=1).min() > gap:
            centers = np.vstack([centers, candidate])
    shares = rng.uniform(1, 5, groups)
    return centers[rng.choice(groups, n, p=shares / shares.sum())] + rng.normal(size=(n, dim))


@pytest.mark.parametrize(("groups", "dim"), [(2, 2), (3, 64), (7, 5), (19, 16), (30, 2), (30, 64)])
def test_auto_finds_the_number_of_groups(groups, dim):
    X = generate_separated_groups(np.random.default_rng(groups), groups, dim, 20_000)
    assert len(build_sketch(X).cluster("auto").centers) == groups


def test_auto_with_few_points():
    assert len(Sketch(2).cluster("auto").centers) == 0
    assert len(build_sketch([[1, 1]] * 5).cluster("auto").centers) == 1
    assert len(Coreset([[0], [0.1], [0.2], [9], [9.1], [9.2]]).cluster("auto").centers) == 2


def test_cost_curve_decreases_and_matches_separate_solves():
    coreset = build_sketch(generate_blobs(np.random.default_rng(0), 30_000, 3)).coreset()
    curve = coreset.cost_curve([8, 2, 3, 12, 5])
    assert [len(result.centers) for result in curve] == [8, 2, 3, 12, 5]
    assert curve[1].cost > curve[2].cost > curve[4].cost > curve[0].cost > curve[3].cost
    for result in curve:
        assert result.cost < 1.02 * coreset.cluster(len(result.centers)).cost


def test_evaluate_keeps_centers_and_covers_true_cost():
    X = generate_blobs(np.random.default_rng(1), 100_000, 3)
    result = build_sketch(X).coreset().evaluate(X[:7])
    np.testing.assert_array_equal(result.centers, X[:7])
    assert result.cost_interval[0] < Coreset(X).cost(X[:7]) < result.cost_interval[1]


@pytest.mark.parametrize("dim", [2, 30])
def test_isolated_returns_live_outliers(dim):
    rng = np.random.default_rng(2)
    outliers = rng.normal(0, 1e3, (12, dim))
    sketch = build_sketch(np.concatenate([generate_blobs(rng, 100_000, dim), outliers]))
    sketch.delete(outliers[10:])
    points, distances = sketch.coreset().isolated(10)
    assert set(map(tuple, points)) == set(map(tuple, outliers[:10]))
    assert (np.diff(distances) <= 0).all()


def test_select_restricts_columns_and_group():
    rng = np.random.default_rng(3)
    X, groups = generate_blobs(rng, 100_000, 4), rng.choice([1, 2], 100_000, p=[0.95, 0.05])
    sketch = Sketch(4, grouped=True, columns=list("abcd"), scale=[1, 2, 3, 4])
    sketch.insert(X, groups=groups)
    coreset = sketch.coreset()
    result = coreset.select(["d", 1], group=2).cluster(3)
    assert result.columns == ("d", "b")
    full = Coreset(X[groups == 2][:, [3, 1]], scale=[4, 2])
    assert result.cost == pytest.approx(full.cost(result.centers), rel=0.05)
    with pytest.raises(ValueError, match="no column 'e'"):
        coreset.select(["e"])
    with pytest.raises(ValueError, match="'1', '2'"):
        coreset.select(group=3)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_are_matched_by_column_name(frame):
    sketch = Sketch(2)
    sketch.insert(frame({"x": [0.0, 9.0, 5.0], "y": [1, 2, 3]}))
    sketch.delete(frame({"note": ["a"], "y": [3], "x": [5.0]}))
    assert sketch == build_sketch([[0, 1], [9, 2]])
    result = sketch.copy().cluster(2)
    assert result.columns == ("x", "y")
    assert result.centers[result.predict(frame({"y": [9.0], "x": [0.0]}))[0], 0] == 0
    with pytest.raises(ValueError, match="no column 'y'"):
        sketch.insert(frame({"x": [1.0], "z": [1.0]}))
    with SketchTable(2) as table:
        table.upsert([1], frame({"x": [1.0], "y": [2.0]}))
        table.upsert([2], frame({"y": [2.0], "x": [1.0]}))
        assert table.get([1, 2]).tolist() == [[1, 2], [1, 2]]


def test_haversine_coreset_rejects_a_frame_with_latitude_first():
    with pytest.raises(ValueError, match="longitude"):
        Coreset(pd.DataFrame({"lat": [60.0], "lon": [1.0]}), metric="haversine")


def test_copies_keep_column_names():
    sketch = build_sketch(pd.DataFrame({"x": [1], "y": [2]}))
    for duplicate in (copy.deepcopy(sketch), pickle.loads(pickle.dumps(sketch))):
        assert (duplicate, duplicate.columns) == (sketch, ("x", "y"))
    assert Sketch.from_bytes(Sketch(2, columns=["a", "b"]).to_bytes()).columns == ("a", "b")
    with pytest.raises(ValueError, match="differ in columns"):
        sketch + build_sketch(pd.DataFrame({"y": [1], "x": [2]}))


def test_select_keeps_summary_scatter_or_raises():
    X, summary = np.random.default_rng(0).normal(size=(5000, 2)), Bico(dim=2, size=50)
    summary.insert(X)
    coreset = summary.coreset()
    assert coreset.select([0, 1]).cost([[0, 0]], "k-means") == pytest.approx((X**2).sum())
    with pytest.raises(ValueError, match="spread around its means"):
        coreset.select([0])
