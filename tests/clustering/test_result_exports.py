"""A `Clustering` as text, a data frame, a plot, a faiss index and a file."""

import dataclasses
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from sketches import Clustering, Coreset
from sketches.clustering.identity import Change
from sketches.clustering.result import Tie
from sketches.errors import CorruptDataError, InvalidInputError
from sketches.space import Projection, Space

FROZEN_SAMPLE = Path(__file__).parent.parent / "formats/samples/clustering-1.npz"
# It sets every optional field, and is the content of FROZEN_SAMPLE.
COMPLETE = Clustering(
    centers=np.array([[0.1, 2.0], [30.0, -4.0]]),
    ids=np.array([3, 7]),
    sizes=np.array([10.0, 20.5]),
    size_intervals=np.array([[9.0, 11.0], [18.0, np.inf]]),
    mean_distances=np.array([0.5, 0.25]),
    representatives=np.array([[0.0, 2.0], [np.nan, np.nan]]),
    cost=10.125,
    cost_interval=(9.5, np.inf),
    objective="k-means",
    exact=False,
    changes=[Change("split", 7, (3,))],
    next_id=9,
    warnings=["<script>warn()</script>"],
    space=Space("euclidean", (2.0, 0.5)),
    columns=("size", "<b>$y$</b>"),
    representative_ids=np.array(["<img src=x>", 5], object),
    fitted=False,
    outliers=np.array([[99.0, 99.0]]),
    outlier_weights=np.array([1.5]),
    outlier_ids=np.array([12]),
    opening_cost=2.0,
    offsets=np.array([[0.0, 1.0], [2.0, 0.0]]),
    ties=(Tie(1, (0, 1), (0.25, 0.75), 1e-9),),
    group_names=("f", "m"),
    shares=np.array([[0.5, 0.5], [0.4, 0.6]]),
    share_errors=np.full((2, 2), 0.01),
)


def assert_results_equal(actual, expected):
    np.testing.assert_equal(vars(actual), vars(expected))
    assert list(map(type, vars(actual).values())) == list(map(type, vars(expected).values()))


def test_frozen_file_loads_completely():
    loaded = Clustering.load(FROZEN_SAMPLE)
    assert_results_equal(loaded, COMPLETE)
    assert (loaded.changes[0].others, loaded.ties[0].margin) == ((3,), 1e-9)


@pytest.mark.parametrize(
    "result",
    [
        COMPLETE,
        dataclasses.replace(COMPLETE, space=Space(projection=Projection(2, 1, 5))),
        Coreset(np.empty((0, 3))).cluster(2),
    ],
)
def test_file_round_trip(tmp_path, result):
    result.save(path := tmp_path / "any.name")
    assert_results_equal(Clustering.load(path), result)
    assert np.array_equal(np.load(path)["centers"], result.centers)
    assert path.stat().st_mode & 0o077 == 0


def replace_members(**members):
    np.savez(buffer := io.BytesIO(), **{**np.load(FROZEN_SAMPLE), **members})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"stream": "file"}', "result_of"),
        (FROZEN_SAMPLE.read_bytes()[:-40], "not a valid file"),
        (FROZEN_SAMPLE.read_bytes().replace(b"10.125", b"11.125"), "CRC"),
        (replace_members(sizes=np.ones(3)), "sizes has the shape"),
        (replace_members(centers=np.full((2, 2), np.nan)), "centers"),
        (replace_members(sizes=np.full(2, np.inf)), "not finite"),
        (replace_members(ids=np.array([{}, {}])), "allow_pickle"),
        (replace_members(clustering=np.frombuffer(json.dumps({"version": 2}).encode(), "u1")), "upgrade"),
    ],
    ids=["json", "truncated", "altered", "shape", "nan", "inf", "pickle", "version"],
)
def test_invalid_file_is_rejected(tmp_path, data, message):
    (path := tmp_path / "bad").write_bytes(data)
    with pytest.raises(CorruptDataError, match=message):
        Clustering.load(path)


def test_representations_are_short_and_escape_text():
    wide = Coreset(np.eye(50, 400)).evaluate(np.eye(50, 400))
    assert repr(wide) == "<Clustering: 50 clusters, weight=50, dim=400, k-median cost=0 (exact)>"
    assert len(wide._repr_html_()) < 5000 and "all 50 clusters" in wide._repr_html_()
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(COMPLETE._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {"center_<b>$y$</b>", "<img src=x>", "Warning: <script>warn()</script>"} <= set(texts)


def test_frame_has_a_row_for_each_cluster():
    frame = COMPLETE.to_frame()
    assert frame.loc[7, ["size", "size_low", "center_size", "representative_id"]].tolist() == [
        20.5,
        18,
        30,
        5,
    ]
    assert dataclasses.replace(COMPLETE, columns=("a", "b")).to_frame()["b"].to_dict() == {3: 2, 7: -4}


def test_plot_draws_a_frame_by_column_name():
    frame = pd.DataFrame({"a": [0.0, 1, 10, 11], r"$\b{$": [0.0, 1, 5, 6]})
    axes = Coreset(frame).cluster(2).plot(frame.iloc[:, ::-1], ax=Figure().subplots())
    axes.figure.savefig(io.BytesIO())
    dots, centers, _ = axes.collections
    assert np.array_equal(dots.get_offsets(), frame) and len(centers.get_offsets()) == 2
    assert len(np.unique(dots.get_facecolors(), axis=0)) == 2


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_faiss_index_has_a_list_for_each_center(metric):
    X = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
    result = Coreset(X, metric=metric).evaluate(X[:5] * np.arange(1, 6)[:, None])
    index = result.to_faiss()
    index.add(X)
    assert list(map(index.get_list_size, range(5))) == result.sizes.tolist()
    with pytest.raises(InvalidInputError, match="scale"):
        COMPLETE.to_faiss()
