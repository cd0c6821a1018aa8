"""A sketch is a function of its is_live points alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketches import Sketch
from sketches.dynamic.settings import DTYPES
from tests.sketch.helpers import build_sketch, generate_blobs, sort_rows

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def assert_sketches_equal(left, right):
    assert left.to_bytes() == right.to_bytes()
    actual, expected = left.coreset(), right.coreset()
    np.testing.assert_array_equal(actual.points, expected.points)
    np.testing.assert_array_equal(actual.weights, expected.weights)


@seeded
@given(
    seed=st.integers(0, 2**32),
    n=st.sampled_from([0, 1, 50, 3_000, 9_000, 40_000]),
    dim=st.sampled_from([1, 2, 3, 8, 33]),
    dtype=st.sampled_from(["float64", "float32", "float16", "int8", "int32"]),
    live_fraction=st.sampled_from([0, 0.02, 0.3, 0.9]),
    with_ids=st.sampled_from([0, 0.5, 1]),
    shards=st.integers(1, 3),
    batches=st.sampled_from([1, 7, 300]),
)
def test_bytes_depend_only_on_live_points(seed, n, dim, dtype, live_fraction, with_ids, shards, batches):
    rng = np.random.default_rng(seed)
    X = generate_blobs(rng, n, dim).astype(dtype)
    X[: n // 4] = X[rng.zipf(1.5, n // 4) % max(n, 1)]
    ids = np.where(rng.random(n) < with_ids, np.arange(n), None)
    is_live = rng.random(n) < live_fraction
    rows = np.concatenate([np.arange(n), np.flatnonzero(~is_live)])
    signs = np.where(np.arange(len(rows)) < n, 1, -1)
    options = {"dtype": dtype, "max_k": 10, "seed": seed}

    parts = [Sketch(dim, **options) for _ in range(shards)]
    for batch in np.array_split(rng.permutation(len(rows)), batches):  # deletions may come first
        parts[rng.integers(shards)].update(X[rows[batch]], signs[batch], ids[rows[batch]])
    total = sum((Sketch.from_bytes(part.to_bytes()) for part in parts[1:]), parts[0])

    assert_sketches_equal(total, build_sketch(X[is_live], ids[is_live], **options))
    assert len(total) == is_live.sum()


@pytest.mark.parametrize("with_ids", [True, False])
def test_few_live_points_of_a_million_are_recovered_exactly(with_ids):
    X = generate_blobs(np.random.default_rng(1), 1_000_000, 4)
    ids = np.arange(len(X))
    sketch = build_sketch(X, ids if with_ids else None)
    assert sketch.nbytes < X.nbytes / 2
    sketch.delete(X[4_000:], ids[4_000:] if with_ids else None)
    coreset = sketch.coreset()
    assert coreset.exact
    assert (coreset.weights == 1).all()
    np.testing.assert_array_equal(sort_rows(coreset.points), sort_rows(X[:4_000]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_recovers_its_extreme_values(dtype):
    rng = np.random.default_rng(2)
    if dtype.startswith("float"):
        largest = min(float(np.finfo(dtype).max), 1e100)
        values = np.array([0, -1, 1, np.finfo(dtype).smallest_subnormal, largest, -largest], dtype)
    else:
        values = np.array(
            [0, 1, np.iinfo(dtype).max, np.iinfo(dtype).min, -1 if dtype[0] == "i" else 2], dtype
        )
    X = rng.choice(values, (30_000, 3))
    sketch = build_sketch(X, np.arange(len(X)), dtype=dtype)
    sketch.delete(X[500:], np.arange(500, len(X)))
    np.testing.assert_array_equal(sort_rows(sketch.coreset().points), sort_rows(X[:500].astype(float)))


def test_subtraction_inverts_addition_without_changing_operands():
    X = generate_blobs(np.random.default_rng(3), 80_000, 3)
    a, b = build_sketch(X[:50_000]), build_sketch(X[50_000:])
    before = a.to_bytes(), b.to_bytes()
    assert a + b == build_sketch(X)
    assert_sketches_equal(a + b - a, b)
    assert a != b
    assert (a.to_bytes(), b.to_bytes()) == before
    a += a
    assert_sketches_equal(a, build_sketch(np.tile(X[:50_000], (2, 1))))
    a -= a
    assert a.to_bytes() == Sketch(3).to_bytes()


def test_coreset_does_not_affect_later_updates():
    X = generate_blobs(np.random.default_rng(4), 60_000, 2)
    sketch = Sketch(2)
    for batch in np.array_split(X, 6):
        sketch.insert(batch)
        sketch.coreset()
    assert_sketches_equal(sketch, build_sketch(X))


def test_caller_may_reuse_its_arrays():
    X, ids, signs = np.ones((8, 2)), np.arange(8), np.ones(8, np.int64)
    sketch = Sketch(2)
    sketch.update(X, signs, ids)
    X[:], ids[:], signs[:] = 5, 0, -1
    assert sketch == build_sketch(np.ones((8, 2)), np.arange(8))


@pytest.mark.parametrize(
    "other", [{"dim": 3}, {"dtype": "float32"}, {"max_k": 30}, {"seed": 1}, {"origin": [1, 1]}]
)
def test_settings_mismatch_is_rejected_by_name(other):
    a, b = Sketch(2), Sketch(**{"dim": 2} | other)
    for operation in (a.__add__, a.__sub__, a.__eq__):
        with pytest.raises(ValueError, match=f"differ in {next(iter(other))}"):
            operation(b)
