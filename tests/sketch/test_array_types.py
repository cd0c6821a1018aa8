"""Sparse, masked and nested arrays are converted correctly or rejected by name, at every entry point."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from sketches import Bico, Coreset, Sketch, SketchTable
from sketches.adapters.sklearn import SketchClustering
from sketches.errors import InvalidInputError
from tests.sketch.helpers import build_sketch, sort_rows

ROWS = [[0.0, 0.0], [0.0, 1.0], [5.0, 5.0], [5.0, 6.0]]
MASKED_ROWS = np.ma.masked_equal([*ROWS[:3], [5, -9999]], -9999)


def insert_rows(summary, X):
    summary.insert(X)
    return summary.coreset().points


def upsert_rows(X):
    with SketchTable(2) as table:
        table.upsert(range(4), X)
        return table.get(range(4))


def label_rows(X):
    result = Coreset(ROWS).cluster(4)
    return result.centers[result.predict(X)]


for_each_entry_point = pytest.mark.parametrize(
    "read_points",
    [
        lambda X: insert_rows(Sketch(2), X),
        lambda X: insert_rows(Bico(2), X),
        lambda X: Coreset(X).points,
        upsert_rows,
        label_rows,
    ],
)


@for_each_entry_point
def test_masked_coordinate_is_rejected_with_its_row(read_points):
    for X in (MASKED_ROWS, list(MASKED_ROWS), MASKED_ROWS.astype(int)):
        with pytest.raises(InvalidInputError, match=r"row 3.*masked"):
            read_points(X)


@for_each_entry_point
def test_sparse_input_is_rejected_with_a_remedy(read_points):
    for X in (sparse.csr_matrix(ROWS), sparse.coo_array(ROWS), list(sparse.csr_matrix(ROWS))):
        with pytest.raises(InvalidInputError, match=r"sparse.*\.toarray\(\)"):
            read_points(X)


@for_each_entry_point
def test_column_of_vectors_equals_a_matrix(read_points):
    for X in (
        pd.Series(ROWS),
        pd.Series(list(np.array(ROWS, np.float32))),
        pl.Series(ROWS),
        pl.Series(ROWS, dtype=pl.Array(pl.Float64, 2)),
        pa.array(ROWS),
        pa.chunked_array([ROWS[:1], ROWS[1:]], pa.list_(pa.float32(), 2)),
        np.ma.array(ROWS),
    ):
        np.testing.assert_allclose(sort_rows(read_points(X)), ROWS, atol=1e-9)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.Series([[1, 2], [3]]), "row 1 has length 1"),
        (pa.array([None, [1, 2]]), "row 0 is None"),
        (pa.array([[1, 2], [3, None]]), "row 1: coordinate 1 is NaN"),
        (pd.DataFrame({"vector": ROWS}), "pass the column of vectors itself"),
        (pa.table({"vector": ROWS}), "pass the column of vectors itself"),
        (pl.DataFrame({"vector": ROWS}), "pass the column of vectors itself"),
        (pl.DataFrame({"vector": np.array(ROWS)}), "pass the column of vectors itself"),
    ],
)
def test_invalid_nested_input_is_rejected_by_name(X, message):
    with pytest.raises(InvalidInputError, match=message):
        Sketch(2).insert(X)


def test_masked_weights_signs_and_options_are_rejected():
    values = np.ma.array([1, 1, 1, 1], mask=[0, 0, 1, 0])
    for call in (
        lambda: Sketch(2, weighted=True).insert(ROWS, weights=values),
        lambda: Sketch(2).update(ROWS, values),
        lambda: Sketch(4, scale=values),
        lambda: Coreset(ROWS, values),
    ):
        with pytest.raises(InvalidInputError):
            call()
    with pytest.raises(ValueError, match="NaN"):
        SketchClustering(2).fit(MASKED_ROWS)


def test_masked_ids_and_groups_are_missing_values():
    labels = np.ma.masked_equal([1, 2, -1, 4], -1)
    sketch = Sketch(2, grouped=True)
    sketch.insert(ROWS, labels, groups=labels)
    sketch.delete(ROWS, [1, 2, None, 4], groups=[1, 2, None, 4])
    assert sketch == Sketch(2, grouped=True)
    with SketchTable(2) as table, pytest.raises(InvalidInputError, match="row 2: the id is missing"):
        table.upsert(labels, ROWS)


def test_masked_rows_are_listed_by_problems_and_ignored_in_deletions():
    assert list(Sketch(2).problems(MASKED_ROWS)) == [3]
    with SketchTable(2) as table:
        table.apply(range(4), MASKED_ROWS, [False, False, False, True])
        assert table.sketch == build_sketch(ROWS[:3], range(3))
