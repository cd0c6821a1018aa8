import doctest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import checks
from river.checks import common

from sketches.adapters import river as adapter
from sketches.adapters.river import SketchClusterer
from tests.sketch.fault_injection import generate_interrupted
from tests.sketch.helpers import generate_blobs

SAMPLES = [
    {"x": x, "y": y} for x, y in generate_blobs(np.random.default_rng(0), 10_000, 2, groups=3).tolist()
]


def test_river_checks():
    checks.check_estimator(SketchClusterer())
    assert doctest.testmod(adapter).failed == 0


# River runs these on other kinds of model, but has no data set for clusterers.
@pytest.mark.parametrize(
    "check",
    [
        common.check_learn_one,
        common.check_pickling,
        common.check_shuffle_features_no_impact,
        common.check_predict_one_pure,
        common.check_predict_one_before_any_learn,
        common.check_no_state_aliasing_with_input,
        common.check_clone_is_independent,
        common.check_predict_many_matches_predict_one,
        common.check_seeding_is_idempotent,
    ],
)
def test_checks_that_need_data(check):
    check(SketchClusterer(3), [(x, None) for x in SAMPLES[:50]])


def test_memory_growth_is_bounded():
    common.check_bounded_memory_growth(SketchClusterer(), [(x, None) for x in SAMPLES[:2000]])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_single_samples_equal_batches(frame):
    single_model, batch_model = SketchClusterer(3), SketchClusterer(3)
    for x in SAMPLES:
        single_model.learn_one(x, 2)
    for x in SAMPLES[:3000]:
        single_model.forget_one(x, 2)
    batch_model.learn_many(frame(SAMPLES[2000:])[["y", "x"]], 2)
    batch_model.forget_many(frame(SAMPLES[2000:3000]), 2)
    assert single_model.centers == batch_model.centers
    assert [single_model.predict_one(center) for center in single_model.centers.values()] == [0, 1, 2]
    assert list(batch_model.predict_many(frame(SAMPLES[:20]))) == list(
        map(single_model.predict_one, SAMPLES[:20])
    )


@pytest.mark.parametrize(
    ("x", "w", "cause"),
    [
        ({"x": 1}, 1, "'y' is missing"),
        ({"x": 1, "y": 2, "z": 3}, 1, "'z' is new"),
        ({"x": 1, "y": float("nan")}, 1, "NaN"),
        ({"x": 1, "y": "north"}, 1, "must be numbers"),
        ({"x": 1, "y": 2}, -1, "weight"),
    ],
)
def test_invalid_sample_is_rejected_immediately_without_losing_others(x, w, cause):
    model = SketchClusterer(2)
    model.learn_one({"x": 5, "y": 6})
    with pytest.raises(ValueError, match=cause):
        model.learn_one(x, w)
    assert model.centers == {0: {"x": 5, "y": 6}}


def test_predictions_follow_the_data():
    model = SketchClusterer(2, features=["x"])
    for x in (0, 1, 10, 11):
        model.learn_one({"x": x, "name": "ignored"})
    assert model.predict_one({"x": 0}) != model.predict_one({"x": 11})
    model.learn_one({"x": 1000})
    assert model.predict_one({"x": 0}) == model.predict_one({"x": 11})


def test_rejected_first_sample_does_not_fix_the_features():
    model = SketchClusterer(1)
    with pytest.raises(ValueError, match="must be numbers"):
        model.learn_one({"x": 1, "name": "north"})
    model.learn_one({"x": 1})
    assert model.centers == {0: {"x": 1}}


def test_interrupted_flush_applies_each_sample_once(monkeypatch):
    monkeypatch.setattr(adapter, "BUFFER_VALUES", 6)

    def learn_samples(model):
        for x in range(1, 6):
            model.learn_one({"x": x})

    for model in generate_interrupted(
        lambda: SketchClusterer(1, "k-means"), learn_samples, {"river", "sketch"}
    ):
        model.learn_many(pd.DataFrame({"x": [0]}))
        mean = model.centers[0]["x"]
        coreset = model._model.sketch.coreset()
        assert sorted(coreset.points[:, 0]) == list(range(len(coreset))) and (coreset.weights == 1).all()
        assert mean == pytest.approx((len(coreset) - 1) / 2)


def test_threads_share_a_clusterer(monkeypatch):
    monkeypatch.setattr(adapter, "BUFFER_VALUES", 40)
    model = SketchClusterer(1, "k-means")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.learn_one, SAMPLES[:3000]))
    assert model.centers[0] == pytest.approx(pd.DataFrame(SAMPLES[:3000]).mean().to_dict())
    assert len(model._model.sketch) == 3000
