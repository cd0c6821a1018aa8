"""`measure_drift`: the gain of a retraining, size changes and new clusters."""

import numpy as np
import pytest

from sketches import Bico, Coreset, Sketch, SketchTable, measure_drift
from sketches.errors import InvalidInputError


def compute_true_gain(baseline, report, points):
    full = Coreset(points)
    costs = [full.cost(result.centers, baseline.objective) for result in (baseline, report.retrained)]
    return costs[0] / costs[1] - 1


def draw_sample(points, uniforms, probability):
    """Return a coreset that, like a sketch, samples a point whenever its fixed uniform number is low."""
    rows = points[uniforms < probability]
    return Coreset(rows, np.full(len(rows), len(points) / len(rows)), copies=np.ones(len(rows)))


@pytest.mark.parametrize("replaced_share", [0, 0.5, 1])
def test_gain_is_corrected_for_both_fits(replaced_share):
    rng = np.random.default_rng(1)
    points, uniforms = rng.normal(size=(20_000, 30)), rng.random(20_000)
    live = slice(start := int(10_000 * replaced_share), start + 10_000)
    baseline = draw_sample(points[:10_000], uniforms[:10_000], 0.1).cluster(30, "k-means", seed=1)
    report = measure_drift(draw_sample(points[live], uniforms[live], 0.1), baseline)
    true_gain, (low, high) = compute_true_gain(baseline, report, points[live]), report.retrain_gain_interval
    assert low < true_gain < high < low + 0.2 and abs(report.retrain_gain - true_gain) < 0.025
    assert report.current.cost / report.retrained.cost - 1 > 0.07 * replaced_share - 0.01
    assert not report.new_clusters


@pytest.mark.parametrize("objective", ["k-median", "k-means"])
def test_topic_that_is_no_farther_than_old_topics_is_reported(objective):
    rng = np.random.default_rng(2)
    topics = np.r_[rng.integers(1, 40, 4000), [0] * 100]
    X = rng.normal(size=(40, 64))[topics] + rng.normal(size=(len(topics), 64))
    sketch = Sketch(64, metric="cosine")
    sketch.insert(X[:3900], range(3900))
    baseline = sketch.cluster(8, objective)
    sketch.insert(X[3900:4000], range(3900, 4000))
    assert not sketch.measure_drift(baseline).new_clusters
    sketch.insert(X[4000:], range(4000, 4100))
    (group,) = sketch.measure_drift(baseline).new_clusters
    assert 90 <= group.size <= 110 and len(group.example_ids) == 10
    assert np.array_equal(X[group.example_ids], group.examples) and not topics[group.example_ids].any()


def test_table_reports_exact_changes_by_the_ids_of_the_baseline():
    rng = np.random.default_rng(3)
    X = np.repeat([[0.0, 0], [40, 0], [0, 40], [-90, 0], [-90, -90]], 50, axis=0) + rng.normal(size=(250, 2))
    with SketchTable(2) as table:
        table.upsert(range(150), X[:150])
        baseline = table.cluster(3, previous=Coreset(X[150:] + 999).cluster(2))
        table.delete(range(50, 70))
        table.upsert(range(150, 250), X[150:])
        report = table.measure_drift(baseline)
    ids = baseline.predict(X[[0, 50, 100]]).tolist()
    assert dict(zip(report.current.ids.tolist(), report.size_changes, strict=True)) == dict(
        zip(ids, (100, -20, 0), strict=True)
    )
    true_gain = compute_true_gain(baseline, report, np.delete(X, range(50, 70), axis=0))
    assert report.retrain_gain_interval == pytest.approx((true_gain, true_gain)) and true_gain > 1
    groups = sorted(
        (min(each.example_ids) // 50, each.size, each.nearest_cluster) for each in report.new_clusters
    )
    assert groups == [(3, 50, ids[0]), (4, 50, ids[0])]
    assert repr(report).endswith("2 new clusters>")


def test_degenerate_inputs_have_a_defined_gain():
    X = np.random.default_rng(4).normal(size=(300, 2))
    baseline = Coreset(X).cluster(3)
    empty = Sketch(2).measure_drift(baseline)
    assert (empty.retrain_gain, empty.size_changes.sum(), empty.new_clusters) == (0, -300, [])
    assert measure_drift(Coreset(X[:2]), baseline).retrain_gain == np.inf
    summary = Bico(2, size=100)
    summary.insert(X)
    low, high = measure_drift(summary.coreset(), baseline).retrain_gain_interval
    assert -1 < low < 0 < high < np.inf


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (lambda: np.eye(2), r"evaluate\(centers\)"),
        (lambda: Sketch(2).cluster(2), "no centres"),
        (lambda: Coreset(np.eye(3)).cluster(2), "dim=3"),
        (lambda: Coreset(np.eye(2), metric="cosine").cluster(2), "metric='cosine'"),
        (lambda: Coreset(np.eye(2), columns=["y", "x"]).cluster(2), "columns="),
    ],
)
def test_unsuitable_baseline_is_rejected(baseline, message):
    with pytest.raises(InvalidInputError, match=message):
        Sketch(2, columns=["x", "y"]).measure_drift(baseline())


def test_sketch_passed_as_the_coreset_is_rejected():
    baseline = Coreset([[0.0], [1.0]]).cluster(1)
    with pytest.raises(InvalidInputError, match=r"pass sketch\.coreset\(\)"):
        measure_drift(Sketch(1), baseline)
