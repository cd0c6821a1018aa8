import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from sketches.adapters.sklearn import SketchClustering

MEANS = np.array([[0.0, 0], [50, 0], [0, 90]])
POINTS = MEANS.repeat(100, axis=0) + np.random.default_rng(0).normal(size=(300, 2))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_labels_follow_the_rows_of_init(order):
    model = clone(SketchClustering(3, objective="k-means", init=MEANS[order] + 1)).fit(POINTS)
    assert np.abs(model.cluster_centers_ - MEANS[order]).max() < 0.5


def test_init_frame_is_matched_by_column_name():
    frame, init = pd.DataFrame(POINTS, columns=["x", "y"]), pd.DataFrame(MEANS, columns=["x", "y"])
    model = SketchClustering(3, init=init[["y", "x"]]).fit(frame)
    assert np.abs(model.cluster_centers_ - MEANS).max() < 0.5


def test_init_function_is_called_for_each_start():
    calls = []

    def choose_centers(X, n_clusters, random_state):
        calls.append(random_state.choice(len(X), n_clusters, replace=False))
        return X[calls[-1]]

    model = SketchClustering(3, init=choose_centers, n_init=4).fit(POINTS)
    assert len({tuple(rows) for rows in calls}) == 4
    assert len(set(model.predict(MEANS))) == 3


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_more_starts_never_cost_more(init):
    X = np.random.default_rng(1).normal(size=(1_500, 6))
    one, many = (SketchClustering(12, init=init, n_init=count).fit(X).inertia_ for count in (1, 4))
    assert many < one


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"init": "kmeans++"}, "init must be"),
        ({"init": MEANS[:2]}, "init has 2 centres, but n_clusters is 3"),
        ({"init": np.ones((3, 5))}, "init has 5 columns"),
        ({"init": MEANS * np.nan}, "init has NaN"),
        ({"init": "random", "n_clusters": "auto"}, "omit init"),
        ({"n_init": 0}, "n_init"),
    ],
)
def test_invalid_start_fails_on_the_first_batch(parameters, message):
    with pytest.raises(ValueError, match=message):
        SketchClustering(**{"n_clusters": 3} | parameters).partial_fit(POINTS)
