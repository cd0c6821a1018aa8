import numpy as np
import pytest

from sketches import Sketch
from sketches.dynamic.grid import compute_bucket_indices
from sketches.dynamic.items import sort_items
from sketches.dynamic.kset import KSet
from sketches.dynamic.peeling import peel_item_list, peel_kset
from sketches.dynamic.settings import Settings
from sketches.errors import CorruptDataError
from tests.sketch.test_kernels import build_items

SETTINGS = Settings(3, max_k=10)


def generate_items(count):
    rng = np.random.default_rng(count)
    counts = rng.choice([1, 1, 1, -1, 7, 10**6], count)
    return np.concatenate(list(build_items(rng.standard_cauchy((count, 3)), SETTINGS, counts).values()))


@pytest.mark.parametrize(
    ("count", "is_complete"), [(1, True), (2_000, True), (8_000, False), (30_000, False)]
)
def test_tables_and_list_give_the_same_result_and_do_not_change(count, is_complete):
    items, kset = generate_items(count), KSet(SETTINGS)
    indices = compute_bucket_indices(items, SETTINGS)
    kset.add_items(items, indices)
    original_rows = kset.rows.copy()
    from_tables, from_list = peel_kset(kset), peel_item_list(items, indices, SETTINGS)
    assert from_tables.is_complete == from_list.is_complete == is_complete
    assert len(from_tables.items) >= min(count, 100)
    np.testing.assert_array_equal(sort_items(from_tables.items), sort_items(from_list.items))
    np.testing.assert_array_equal(from_tables.blocked_buckets, from_list.blocked_buckets)
    np.testing.assert_array_equal(kset.rows, original_rows)


def test_item_that_is_missing_from_one_of_its_buckets_is_corrupt():
    items, kset = generate_items(1), KSet(SETTINGS)
    kset.add_items(items, compute_bucket_indices(items, SETTINGS))
    kset.rows[kset.rows.any(axis=1).argmax()] = 0
    with pytest.raises(CorruptDataError, match="inconsistent"):
        peel_kset(kset)


def test_coreset_is_independent_of_earlier_decodings_and_of_the_representation():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(60_000, 3)), rng.uniform(0.5, 3, 60_000)
    direct, updated = Sketch(3, weighted=True), Sketch(3, weighted=True)
    direct.insert(X[:24_000], weights=weights[:24_000])
    updated.insert(X[::-1], weights=weights[::-1])
    for rows in np.split(np.arange(24_000, 60_000), 3):
        updated.coreset().points[:] = 0  # a coreset shares no memory with its sketch
        updated.delete(X[rows], weights=weights[rows])
    expected, actual = direct.coreset(), updated.coreset()
    assert not expected.exact
    assert actual.diagnostics == expected.diagnostics
    for name in expected.ROW_ATTRIBUTES:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_stratum_just_too_full_to_decode_is_not_reported_as_depleted():
    sketch = Sketch(10, seed=6)
    sketch.insert(np.random.default_rng(6).normal(size=(11_440, 10)), ids=np.arange(11_440))
    result = sketch.cluster(2, effort=0)
    assert not result.exact and not result.warnings
