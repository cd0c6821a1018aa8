"""Metrics, scales, weights and groups."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.optimize import minimize

from sketches import Bico, Coreset, Sketch, SketchTable
from sketches.adapters.river import SketchClusterer
from sketches.adapters.sklearn import SketchClustering
from sketches.dynamic.settings import estimate_memory_bytes
from tests.sketch.helpers import build_sketch, generate_blobs


def compute_great_circle_km(X, center):
    (lon, lat), (lon0, lat0) = np.radians(X).T, np.radians(center)
    half = np.sin((lat - lat0) / 2) ** 2 + np.cos(lat) * np.cos(lat0) * np.sin((lon - lon0) / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(half))


def test_haversine_is_correct_across_the_date_line_and_at_the_poles():
    result = build_sketch([[179.9, 0], [-179.9, 0]], metric="haversine").cluster(1)
    assert result.cost == pytest.approx(22.24, abs=0.01)
    assert abs(result.centers[0, 0]) >= 179.9 - 1e-9
    ring = build_sketch([[lon, 89.9] for lon in range(-180, 180, 10)], metric="haversine").cluster(1)
    assert ring.centers[0, 1] == pytest.approx(90, abs=1e-3)
    assert ring.mean_distances[0] == pytest.approx(11.12, abs=0.01)
    two_clusters = Coreset([[179, 0], [90, 0]], metric="haversine").cluster(2)
    assert two_clusters.centers[two_clusters.predict([[-170, 0]])[0], 0] == pytest.approx(179)
    poles = Coreset([[0, 90], [0, -90]], metric="haversine").cluster(1, "k-means")
    assert np.isfinite(poles.centers).all()


def test_haversine_rejects_columns_named_latitude_first():
    frame = pd.DataFrame({"lat": [60, 60], "lon": [0, 1]})
    with SketchTable(2, metric="haversine") as table:
        for call in (
            lambda: Sketch(2, metric="haversine", columns=["lat", "lon"]),
            lambda: Sketch(2, metric="haversine").insert(frame),
            lambda: SketchTable(2, metric="haversine", columns=["lat", "lon"]),
            lambda: table.upsert([1, 2], frame),
            lambda: Bico(2, metric="haversine").insert(frame),
            lambda: SketchClustering(1, metric="haversine").fit(frame),
            lambda: SketchClusterer(metric="haversine", features=("lat", "lon")),
        ):
            with pytest.raises(ValueError, match=r"in the order \['lon', 'lat'\]"):
                call()
    sketch = Sketch(2, metric="haversine", columns=["lon", "lat"])
    sketch.insert(frame)
    assert sketch.cluster(1).cost == pytest.approx(55.6, abs=0.05)


@pytest.mark.parametrize(("objective", "power"), [("k-median", 1), ("k-means", 2)])
def test_center_minimizes_great_circle_cost(objective, power):
    rng = np.random.default_rng(0)
    X = np.concatenate([rng.normal((0, 10), 15, (300, 2)), rng.normal((130, -20), 15, (250, 2))])
    result = Coreset(X, metric="haversine").cluster(1, objective)

    def compute_cost(center):
        return (compute_great_circle_km(X, center) ** power).sum()

    assert result.cost == pytest.approx(compute_cost(result.centers[0]))
    assert result.cost < 1.001 * minimize(compute_cost, result.centers[0], method="Nelder-Mead").fun


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_cosine_deletion_is_exact_for_any_batching(dtype):
    X = generate_blobs(np.random.default_rng(1), 30_000, 37)
    sketch = build_sketch(X, metric="cosine", dtype=dtype)
    for batch in np.split(np.asfortranarray(X[:0:-1]), [1, 2, 5, 100, 9_000]):
        sketch.delete(batch)
        sketch.nbytes  # noqa: B018 - applies the batch by itself
    assert sketch == build_sketch(X[:1], metric="cosine", dtype=dtype)


def test_cosine_ignores_length():
    rng = np.random.default_rng(2)
    topic = rng.integers(5, size=50_000)
    X = (np.eye(24)[topic] + rng.normal(0, 0.05, (50_000, 24))) * 10 ** rng.uniform(-6, 6, (50_000, 1))
    result = build_sketch(X, metric="cosine").cluster(5, objective="k-means")
    np.testing.assert_allclose(np.linalg.norm(result.centers, axis=1), 1)
    labels = result.predict(X)
    assert len(set(zip(labels, topic, strict=True))) == 5
    cosines = (X * result.centers[labels]).sum(axis=1) / np.linalg.norm(X, axis=1)
    assert result.cost == pytest.approx((2 - 2 * cosines).sum(), rel=0.015)


def test_scale_normalizes_columns_and_centers_keep_original_units():
    rng = np.random.default_rng(3)
    side = rng.integers(2, size=60_000)
    X = np.column_stack([rng.normal(5e4, 1e4, 60_000), side + rng.normal(0, 0.01, 60_000)])
    result = build_sketch(X, scale=[1e5, 0.5]).cluster(2)
    np.testing.assert_allclose(
        result.centers[np.argsort(result.centers[:, 1])], [[5e4, 0], [5e4, 1]], 0.02, 0.01
    )
    assert len(set(zip(result.predict(X), side, strict=True))) == 2


@pytest.mark.parametrize("unit", [1e-9, 1, 1e7])
def test_weights_determine_sampling_and_cancel_exactly(unit):
    rng = np.random.default_rng(4)
    X, ids = generate_blobs(rng, 150_000, 3), np.arange(150_000)
    weights = unit * np.floor(rng.lognormal(2, 2.5, len(X)))  # some are zero
    sketch, expected = Sketch(3, weighted=True), Sketch(3, weighted=True)
    sketch.insert(X, ids, weights=weights)
    sketch.delete(X[100_000:], ids[100_000:], weights=weights[100_000:])
    X, weights = X[:100_000], weights[:100_000]
    expected.insert(X, ids[:100_000], weights=weights)
    assert Sketch.from_bytes(sketch.to_bytes()) == expected
    assert len(sketch) == 100_000
    coreset, full = sketch.coreset(), Coreset(X, weights)
    assert coreset.weights.sum() == pytest.approx(weights.sum())
    for centers in (coreset.cluster(20).centers, X[:20]):
        assert coreset.cost(centers) == pytest.approx(full.cost(centers), rel=0.01)


def test_groups_are_recovered_with_their_sizes():
    rng = np.random.default_rng(5)
    X = generate_blobs(rng, 200_000, 2)
    groups = rng.choice(["f", "m", "größe", "x" * 50], len(X), p=[0.6, 0.38, 0.0199, 0.0001])
    sketch = Sketch(2, grouped=True)
    sketch.insert(X, groups=groups)
    coreset = sketch.coreset()
    assert len(set(coreset.groups)) == 4
    for name in set(coreset.groups):
        size = np.char.startswith(groups, name[:5]).sum()
        assert coreset.weights[coreset.groups == name].sum() == pytest.approx(size, rel=0.03, abs=4)
    sketch.delete(X, groups=pa.array(groups).dictionary_encode())
    assert sketch == Sketch(2, grouped=True)


def test_equivalent_group_labels_cancel():
    sketch = Sketch(1, grouped=True, weighted=True)
    sketch.insert([1, 2], groups=[17, None])
    sketch.delete([1, 2], groups=pa.array(["17", ""]), weights=[1, 1.0])
    assert sketch == Sketch(1, grouped=True, weighted=True)


@pytest.mark.parametrize(
    ("options", "point", "extra", "message"),
    [
        ({"metric": "haversine"}, [40, 120], {}, "longitude, then latitude"),
        ({"metric": "cosine"}, [0, 0], {}, "zero vector"),
        ({"weighted": True}, [1, 2], {"weights": [1, -1]}, "row 1: the weight is -1"),
        ({"weighted": True}, [1, 2], {"weights": [1, np.nan]}, "weight is nan"),
        ({"weighted": True}, [1, 2], {"weights": [1, 2, 3]}, "one number for each"),
        ({"grouped": True}, [1, 2], {"groups": ["a", 1.5]}, "integers or strings"),
        ({}, [1, 2], {"weights": [1, 1]}, "weighted=True"),
        ({}, [1, 2], {"groups": [1, 1]}, "grouped=True"),
    ],
)
def test_invalid_input_changes_nothing(options, point, extra, message):
    sketch = Sketch(2, **options)
    with pytest.raises(ValueError, match=message):
        sketch.insert([[1, 1], point], **extra)
    assert sketch == Sketch(2, **options)


@pytest.mark.parametrize(
    ("n", "dim", "with_ids"), [(5_000, 40, True), (400_000, 2, True), (200_000, 16, False)]
)
def test_memory_matches_the_estimate(n, dim, with_ids):
    sketch = build_sketch(
        generate_blobs(np.random.default_rng(6), n, dim), np.arange(n) if with_ids else None
    )
    assert sketch.nbytes == pytest.approx(estimate_memory_bytes(sketch.settings, n, with_ids), rel=0.3)
