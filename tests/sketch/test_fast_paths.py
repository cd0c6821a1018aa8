"""Each shortcut of insertion gives the result of the general path."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from sketches import Sketch
from sketches.dynamic import batch_buffer
from sketches.dynamic.heavy_hitters import HeavyHitterCounters, compute_buckets
from sketches.dynamic.items import HASH, get_counts, get_item_width
from sketches.dynamic.settings import Settings
from sketches.errors import InvalidInputError
from sketches.hashing import _mix_bits, compute_tags
from sketches.validation import encode_groups


@pytest.mark.parametrize("options", [{}, {"weighted": True, "grouped": True}])
def test_thread_count_changes_no_byte(options, monkeypatch):
    monkeypatch.setattr(batch_buffer, "_BUFFER_BYTES", 1)
    rng = np.random.default_rng(0)
    X, signs = rng.standard_cauchy((70_000, 3)), rng.choice([1, 1, -1], 70_000)
    arguments = {"weights": rng.integers(3, size=len(X)), "groups": signs} if options else {}
    serial, parallel = (Sketch(3, max_k=1, threads=count, **options) for count in (1, 5))
    for sketch in (serial, parallel):
        sketch.insert(X, **arguments)
        sketch.update(X + 1, signs, **arguments)  # the strata now have tables, which several threads share
    assert serial.to_bytes() == parallel.to_bytes()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_small_arrays_equal_lists(dtype):
    X = np.array([[-0.0, -1e-60, 0.1], [3e38, -2.5, 1e-40]])
    from_arrays, from_lists = Sketch(3, dtype=dtype), Sketch(3, dtype=dtype)
    for ids in (None, [-1, 2**63 - 1], [0, -(2**63)]):
        from_arrays.insert(X, ids and np.array(ids))
        from_lists.insert(X.tolist(), ids)
    assert from_arrays == from_lists


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e39])
def test_small_array_with_an_invalid_row_is_not_applied(value):
    sketch = Sketch(2, dtype="float32")
    with pytest.raises(InvalidInputError, match="row 1: coordinate 0"):
        sketch.insert(np.array([[1, 2], [value, 2]]))
    assert sketch == Sketch(2, dtype="float32")


def test_bit_counts_equal_a_plain_sum():
    rng, settings = np.random.default_rng(0), Settings(1)
    items = np.zeros((2_000, get_item_width(settings)), np.uint64)
    items[:, HASH] = rng.integers(2**60, size=3)[rng.integers(3, size=len(items))]  # runs of over 255 items
    get_counts(items)[:] = np.concatenate([np.ones(1_500), rng.choice([-1, 1, 2, -(2**20)], 500)])
    counters = HeavyHitterCounters(settings)
    counters.add_items(items)
    words = np.stack([_mix_bits(items[:, HASH] + np.uint64(4)), items[:, HASH] | np.uint64(2**63)], axis=1)
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    expected = np.zeros(counters.rows.shape, np.int64)
    np.add.at(expected, compute_buckets(items, len(expected)), bits * get_counts(items)[:, None])
    np.testing.assert_array_equal(counters.rows, expected.astype(np.uint32))


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Index, pl.Series])
@pytest.mark.parametrize("last_id", ["17", "", "é", "a\0b"])
def test_text_ids_have_the_same_tags_in_any_container(container, last_id):
    ids = ["order-0123456789abc"[:length] for length in range(20)] + [last_id]
    expected = [compute_tags([None, text], 2)[1] for text in ids]  # None selects the general path
    assert compute_tags(container(ids), len(ids)).tolist() == expected


@pytest.mark.parametrize(
    "groups",
    [
        np.array([-128, 127, 0] * 100, np.int8),
        np.array([7, -(2**63), 7]),
        np.array([2**64 - 1] * 2, np.uint64),
        np.array(["b", "", "é", "b"] * 1_000 + ["rare"]),
        np.array([f"group-{index % 700}" for index in range(3_000)]),
        pd.Series([3, 1, 3]),
        pd.Series(["b", "a", "b"]),
        pd.Series(["b", "a", "b"], dtype="category"),
        pl.Series(["b", "a", "b"]),
    ],
)
def test_groups_have_their_names_in_any_container(groups):
    names, indices = encode_groups(groups, len(groups))
    assert [names[index] for index in indices] == list(map(str, groups))
    assert len(set(names)) == len(names)
