"""The tasks that all engines share, on Arrow batches in this process."""

from datetime import date
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sketches import KeyedSketch, Sketch
from sketches.adapters import dask as dask_adapter
from sketches.adapters.arrow import ClusterAssigner, SketchBuilder, merge_sketches
from sketches.errors import InvalidInputError
from streamproc.admin.importing import load_sketch_file
from streamproc.config import make_config
from streamproc.errors import ConfigError


def build_sketch(data, **options):
    """Sketch each row as its own partition, beside an empty one."""
    table = pa.table(data)
    builder = SketchBuilder(table.column_names, **options)
    parts = [builder.sketch_partition(table[row : row + 1].to_batches()) for row in range(len(table) + 1)]
    return builder.load_sketch(merge_sketches(parts))


def assign_rows(data, result, **options):
    batch = pa.record_batch(data)
    return ClusterAssigner(batch.column_names, result, **options).assign_batch(batch).to_pydict()


def test_every_role_matches_the_serial_sketch():
    data = {
        "position": [{"x": Decimal("0.1")}, {"x": Decimal("7.3")}, {"x": None}, {"x": Decimal("7.3")}],
        "y": [1, 2, 3, 2],
        "order": ["a", "b", None, "b"],
        "amount": [1.0, 2.0, 3.0, 2.0],
        "is_new": [True, False, None, False],
        "day": [date(2027, 1, 8)] * 4,
        "_change_type": ["insert", "update_postimage", "UPDATE_AFTER", "delete"],
    }
    roles = {"id": "order", "weight": "amount", "group": "is_new", "key_by": "day"}
    sketch = build_sketch(data, columns=["position.x", "y"], fill=[9, 0], seed=5, **roles)
    expected = KeyedSketch(2, columns=["position.x", "y"], weighted=True, grouped=True, seed=5)
    expected.insert([[0.1, 1], [9, 3]], ["a", None], keys="2027-01-08", weights=[1, 3], groups=["true", None])
    assert sketch.to_bytes() == expected.to_bytes()


@pytest.mark.parametrize("points", [{"columns": ["y", "x"], "fill": [0, 1]}, {"dim": 2, "vector": "v"}])
def test_sketch_with_frame_options_can_be_imported(tmp_path, points):
    settings = {"name": "s", "key_by": "city", "records": {"id": "order", "where": {"status": "open"}}}
    config = make_config(settings | {"points": points | {"weight": "w", "seed": 4, "store_ids": True}})
    with pytest.raises(ConfigError, match="is_filtered=True"):
        config.get_frame_options()
    data = {"x": [None], "y": [2.0], "v": [[2.0, 1.0]], "w": [3], "order": ["a-1"], "city": ["Lima"]}
    build_sketch(data, **config.get_frame_options(is_filtered=True)).save(tmp_path / "history")
    coreset = load_sketch_file(config, tmp_path / "history").coreset("Lima")
    assert (coreset.points.tolist(), coreset.weights.tolist(), list(coreset.ids)) == ([[2, 1]], [3], ["a-1"])


def test_deletions_in_an_op_column_are_subtracted():
    sketch = build_sketch({"x": [1, 2, 2, 3], "Op": [None, "insert", "DELETE", ""]}, columns=["x"])
    assert sorted(sketch.coreset().points.tolist()) == [[1], [3]]


def test_frame_without_rows_gives_an_empty_sketch():
    assert build_sketch({"x": []}, columns=["x"]).to_bytes() == Sketch(1, columns=["x"]).to_bytes()
    assert build_sketch({"v": []}, vector="v", dim=3) == Sketch(3)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": [1]}, {}, "either columns="),
        ({"x": [1]}, {"columns": "x"}, "different names"),
        ({"x": [1]}, {"columns": ["y"]}, "no column 'y' among 'x'"),
        ({"x": [1]}, {"columns": ["x.y"]}, "no field 'x.y'"),
        ({"x": ["1"]}, {"columns": ["x"]}, "holds string"),
        ({"x": [1, None], "n": [6, 7]}, {"columns": ["x"], "id": "n"}, "row with n 7: coordinate 'x' is NaN"),
        ({"x": [1], "s": [2]}, {"columns": ["x"], "sign": "s"}, "sign column 's' has 2"),
        ({"x": [1], "op": ["update"]}, {"columns": ["x"]}, "a deletion and an insertion"),
        ({"x": [1], "__deleted": [True]}, {"columns": ["x"]}, "marks a change log"),
        ({"x": [1], "op": [""], "_change_type": ["delete"]}, {"columns": ["x"]}, "choose one with sign="),
        ({"x": [1], "k": [None]}, {"columns": ["x"], "key_by": "k"}, "key is missing"),
        ({"x": [1]}, {"columns": ["x"], "fill": [1, 2]}, "fill must be"),
        ({"v": [1]}, {"vector": "v"}, "not lists"),
        ({"v": [[1, 2], [3]]}, {"vector": "v"}, "differ in dim"),
        ({"v": [[1, 2], [3]]}, {"vector": "v", "dim": 2}, "vector of length 1"),
        ({"v": [[1, 2], None]}, {"vector": "v", "dim": 2, "fill": 0}, "a row of 'v'"),
        ({"v": []}, {"vector": "v"}, "pass dim="),
    ],
)
def test_invalid_input_is_rejected(data, options, message):
    with pytest.raises(InvalidInputError, match=message):
        build_sketch(data, **options)


def test_rows_without_a_point_or_a_clustering_get_nulls():
    keyed = KeyedSketch(2)
    keyed.insert([[0, 0], [10, 0]], keys=[1, 2])
    data = {"v": [[10, 3], None, [0, 4], [0, 0], [0, 0], [0, None]], "k": [2, 1, 1, 3, None, 1]}
    labels = assign_rows(data, keyed.cluster(1), vector="v", key_by="k")
    assert labels == {"cluster": [0, None, 0, None, None, None], "distance": [3, None, 4, None, None, None]}


def test_labelling_matches_columns_by_name_and_overwrites_none():
    data = {"distance": [3.0], "fare": [50.0]}
    result = build_sketch(data, columns=["distance", "fare"]).cluster(1)
    with pytest.raises(InvalidInputError, match="already has a column 'distance'"):
        assign_rows(data, result)
    labels = assign_rows(data, result, columns=["fare", "distance"], output_columns=("c", "d"))
    assert labels == {"c": [0], "d": [0]}


def test_dask_frame_of_vectors_with_a_repeated_index():
    X = np.arange(12, dtype=np.float32).reshape(6, 2)
    vectors = pd.array(X.tolist(), pd.ArrowDtype(pa.list_(pa.float32())))
    frame = dd.from_pandas(pd.DataFrame({"v": vectors, "other": 1}, index=[0, 0, 1, 1, 2, 2]), npartitions=3)
    sketch = dask_adapter.build_sketch(frame, vector="v", dtype="float32")
    expected = Sketch(2, dtype="float32")
    expected.insert(X)
    assert sketch.to_bytes() == expected.to_bytes()
    result = sketch.cluster(2)
    labelled = dask_adapter.assign_clusters(frame, result, vector="v").compute()
    assert labelled["cluster"].tolist() == result.predict(X).tolist()


@pytest.mark.parametrize(("sketch_type", "keys"), [(Sketch, {}), (KeyedSketch, {"keys": "a"})])
def test_sum_adds_sketches_without_changing_them(sketch_type, keys):
    first, second = sketch_type(1), sketch_type(1)
    first.insert([[1]], **keys)
    second.insert([[2]], **keys)
    assert sum([first, second]) == first + second and first.count == 1
    assert sum([first]) is not first
    with pytest.raises(TypeError):
        1 + first
