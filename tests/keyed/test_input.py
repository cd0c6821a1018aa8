"""The types and limits of keys, and the errors of solves."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sketches import KeyedSketch
from sketches.clustering.deadline import time_limit
from sketches.errors import InfeasibleConstraintsError, InvalidInputError, SolverTimeoutError
from sketches.keyed import sketch as sketch_module
from sketches.limits import MAX_KEY_BYTES, MAX_KEYS

TEXTS = ["7", "-1", "7"]
KEY_COLUMNS = [
    TEXTS,
    (7, "-1", "7"),
    np.array(TEXTS),
    np.array(["7", "x", "-1", "x", "7"])[::2],
    np.array(TEXTS, np.dtypes.StringDType()),
    np.array([7, -1, 7], np.int8),
    pd.Series(TEXTS, index=[5, 3, 1]),
    pd.Series(TEXTS, dtype="category"),
    pd.Categorical(TEXTS),
    pl.Series(TEXTS),
    pl.Series(TEXTS, dtype=pl.Categorical),
    pa.array(["x", *TEXTS])[1:],
    pa.array(TEXTS).dictionary_encode(),
    pa.chunked_array([[7], [-1, 7]]),
]


@pytest.mark.parametrize("keys", KEY_COLUMNS, ids=lambda keys: type(keys).__name__)
def test_key_column_types_are_equivalent(keys):
    keyed = KeyedSketch(1)
    keyed.insert([1, 2, 3], keys=keys)
    assert keyed.get_counts() == {"7": 2, "-1": 1}
    assert 7 in keyed and len(keyed[7]) == 2
    with pytest.raises(KeyError):
        keyed["absent"]


def test_keys_that_differ_after_nul_are_distinct():
    keyed = KeyedSketch(1)
    keyed.insert([1, 2], keys=np.array(["a\0b", "a\0c"]))
    assert keyed.keys() == ["a\0b", "a\0c"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["a", None], "missing"),
        (pd.Series(["a", None]), "missing"),
        (pd.Series([1, None], dtype="Int64"), "missing"),
        (np.ma.array([1, 2], mask=[False, True]), "missing"),
        (np.ma.array(["a", "b"], mask=[False, True]), "missing"),
        (["é" * (MAX_KEY_BYTES // 2), "é" * (MAX_KEY_BYTES // 2) + "x"], "1,025 bytes"),
        ([1, 1.5], "float"),
        ([1, True], "bool"),
        (["a", b"b"], "bytes"),
        (["a", "\ud800"], "UTF-8"),
    ],
)
def test_invalid_key_rejects_its_row(keys, message):
    keyed = KeyedSketch(1)
    assert list(keyed.problems([1, 2], keys=keys)) == [1]
    with pytest.raises(InvalidInputError, match=f"row 1: .*{message}"):
        keyed.insert([1, 2], keys=keys)
    assert (len(keyed), keyed.count) == (0, 0)


@pytest.mark.parametrize("keys", [None, ["a"], {"a", "b"}, np.zeros((2, 1), int)])
def test_keys_of_wrong_shape_are_rejected(keys):
    with pytest.raises(InvalidInputError, match="one key per point"):
        KeyedSketch(1).insert([1, 2], keys=keys)


def test_new_keys_are_admitted_in_row_order(monkeypatch):
    monkeypatch.setattr(sketch_module, "MAX_KEYS", 3)
    keyed = KeyedSketch(1)
    keyed.insert([1, 2], keys=["a", "b"])
    errors = keyed.problems([np.nan, 1, 2, 3, 4, 5], keys=["rejected", "c", "d", "a", "c", None])
    assert list(errors) == [0, 2, 5]
    assert "limit of 3 keys" in errors[2]
    keyed.insert([1], keys="c")
    with pytest.raises(InvalidInputError, match="limit of 3 keys"):
        keyed.insert([1], keys="d")
    keyed.delete([1], keys="a")
    keyed.insert([1], keys="d")
    assert keyed.keys() == ["b", "c", "d"]


def test_key_limit_is_reachable_and_rows_stay_small():
    keyed = KeyedSketch(2)
    keyed.insert(np.ones((MAX_KEYS, 2)), keys=np.arange(MAX_KEYS))
    assert list(keyed.find_key_errors([0, -1])) == [1]
    assert (len(keyed), keyed.nbytes) == (MAX_KEYS, 32 * MAX_KEYS)


def test_frame_names_reach_sketches_and_results():
    keyed = KeyedSketch(2)
    keyed.insert(pd.DataFrame({"x": [1.0], "y": [2.0]}), keys="a")
    keyed.insert(pd.DataFrame({"y": [2.0], "x": [1.0]}), keys="a")
    result = KeyedSketch.from_bytes(keyed.to_bytes()).cluster(2)["a"]
    assert (result.columns, keyed["a"].columns, result.centers.tolist()) == (("x", "y"), ("x", "y"), [[1, 2]])


@pytest.mark.parametrize("threads", [1, 2])
def test_solver_error_names_its_key(threads):
    keyed, errors = KeyedSketch(1), {}
    keyed.insert(np.arange(5), keys=["small", *["large"] * 4])
    with pytest.raises(InfeasibleConstraintsError, match="key 'large'"):
        keyed.cluster(1, max_size=2, threads=threads)
    assert list(keyed.cluster(1, max_size=2, threads=threads, on_error=errors.__setitem__)) == ["small"]
    assert list(errors) == ["large"]
    with time_limit(0), pytest.raises(SolverTimeoutError):
        keyed.cluster(1, threads=threads)


def test_results_equal_those_of_each_sketch_on_any_thread_count():
    rng, keyed = np.random.default_rng(0), KeyedSketch(2)
    keyed.insert(rng.normal(size=(900, 2)), keys=rng.integers(5, size=900))
    for threads in (1, 3):
        for key, result in keyed.cluster(4, threads=threads).items():
            assert np.array_equal(result.centers, keyed[key].cluster(4).centers)
