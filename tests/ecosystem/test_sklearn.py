import doctest

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from sketches import Sketch
from sketches.adapters import sklearn as adapter
from sketches.adapters.sklearn import SketchClustering
from tests.sketch.fault_injection import generate_interrupted


def generate_cluster(x, n=200):
    return np.random.default_rng(x).normal((x, 0), 1, (n, 2))


@estimator_checks.parametrize_with_checks([SketchClustering()])
def test_sklearn_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # without it, the array API check skips itself
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_checks_on_feature_names(check):
    check("SketchClustering", SketchClustering(3))


def test_the_docstring():
    assert doctest.testmod(adapter) == (0, 2)


def test_forget_is_exact_and_remaining_clusters_keep_their_labels():
    a, b, c, d = map(generate_cluster, (0, 100, 200, 5000))
    model = SketchClustering(3).fit(np.vstack([a, b, c]))
    before = model.predict([[0, 0], [100, 0], [200, 0]]).tolist()
    for removed_rows in (a, b, c):
        model.forget(removed_rows).partial_fit(d)
        model.predict(d)
        model.forget(d).partial_fit(removed_rows)
        assert model.predict([[0, 0], [100, 0], [200, 0]]).tolist() == before
    model.forget(b).partial_fit(d)
    assert model.predict([[0, 0], [5000, 0], [200, 0]]).tolist() == before
    assert model.sketch_ == SketchClustering(3).fit(np.vstack([d, c, a])).sketch_
    assert np.allclose(model.transform(a), np.linalg.norm(a[:, None] - model.cluster_centers_, axis=2))
    assert model.score(np.vstack([a, c, d])) == pytest.approx(-model.inertia_)
    assert not hasattr(model.forget(d), "labels_")


def test_solving_is_lazy(monkeypatch):
    solves, cluster = [], Sketch.cluster
    monkeypatch.setattr(Sketch, "cluster", lambda *a, **kw: solves.append(1) or cluster(*a, **kw))
    model = (
        SketchClustering(2)
        .partial_fit(generate_cluster(0))
        .partial_fit(generate_cluster(50))
        .forget(generate_cluster(0)[:5])
    )
    assert not solves
    model.predict(generate_cluster(0)), model.transform(generate_cluster(0))
    assert len(solves) == 1


def test_pipeline_with_weights_names_and_auto():
    frame = pd.DataFrame(np.vstack([generate_cluster(0), generate_cluster(90) + 90]), columns=["a", "b"])
    pipeline = make_pipeline(StandardScaler(), SketchClustering("auto")).set_output(transform="pandas")
    assert adjusted_rand_score(pipeline.fit_predict(frame), np.arange(400) // 200) == 1
    assert list(pipeline[-1].feature_names_in_) == ["a", "b"]
    model = SketchClustering(1, objective="k-means").fit([[0], [4]], sample_weight=[3, 1])
    assert model.cluster_centers_.tolist() == [[1]]
    with pytest.raises(ValueError, match="only 2 are live"):
        model.forget([[0], [1], [2]])


@pytest.mark.parametrize(
    "parameters",
    [{"n_clusters": 0}, {"n_clusters": "many"}, {"objective": "kmeans"}, {"metric": "l1"}, {"max_k": 0}],
)
def test_invalid_parameter_fails_on_the_first_batch(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        SketchClustering(**parameters).partial_fit(generate_cluster(0))


def test_float32_storage_cancels_later_float64_rows():
    first = generate_cluster(0).astype(np.float32)
    model = (
        SketchClustering(2).partial_fit(first).partial_fit(generate_cluster(9)).forget(generate_cluster(9))
    )
    assert model.sketch_.settings.dtype == "float32"
    assert model.sketch_ == SketchClustering(2).fit(first).sketch_


def test_later_batch_may_have_zero_weight():
    model = SketchClustering(1).partial_fit([[1]]).partial_fit([[9]], sample_weight=[0])
    assert model.cluster_centers_.tolist() == [[1]]


def test_set_params_takes_effect_at_the_next_fit():
    X = np.vstack([generate_cluster(x, 20) for x in range(0, 600, 100)])
    model = SketchClustering(3).fit(X).set_params(n_clusters=6, objective="k-means")
    assert len(model.cluster_centers_) == 3
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    assert model.score(X) == pytest.approx(-model.inertia_)
    assert len(set(model.partial_fit(X).labels_)) == 6
    np.testing.assert_array_equal(model.predict(X), model.labels_)


def test_partial_fit_sets_the_labels_of_its_batch():
    batch = np.array([[0, 0], [0, 1], [5, 5], [5, 6.0]])
    model = SketchClustering(2).partial_fit(batch)
    batch[:] = 0  # the caller may reuse its array before the labels are read
    assert model.labels_.tolist() in ([0, 0, 1, 1], [1, 1, 0, 0])
    assert model.partial_fit([[5, 7]]).labels_.tolist() == model.predict([[5, 5]]).tolist()


def test_interrupted_partial_fit_leaves_no_stale_result():
    for model in generate_interrupted(
        lambda: SketchClustering(1, objective="k-means").fit([[0]]),
        lambda model: model.partial_fit([[3], [6]]),
        {"sklearn", "sketch"},
    ):
        assert model.cluster_centers_[0, 0] == pytest.approx({1: 0, 3: 3}[len(model.sketch_)])
        if hasattr(model, "labels_"):
            assert len(model.labels_) == {1: 1, 3: 2}[len(model.sketch_)]
