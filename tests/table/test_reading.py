"""Iteration over a table, its cache of records, and tables of wide points."""

import uuid

import numpy as np
import pytest

from sketches import Sketch, SketchTable
from sketches.errors import InvalidInputError
from sketches.table import record_cache, wide_store
from sketches.table.hash_index import HashIndex


def test_iteration_yields_the_live_rows(tmp_path):
    some_uuid = uuid.UUID(int=5)
    with SketchTable(2, path=tmp_path, store_ids=True, weighted=True, grouped=True) as table:
        table.upsert(
            ["a", 2**62, some_uuid, "gone"], [[1, 1], [2, 2], [3, 3], [4, 4]], [1, 2, 3, 4], list("wxyz")
        )
        table.upsert(["a"], [[5, 5]], [5], ["v"])
        table.delete(["gone", "x" * 100])
    with SketchTable(2, path=tmp_path, store_ids=True, weighted=True, grouped=True) as table:
        assert {id_: point[0] for id_, point in table.items()} == {"a": 5, 2**62: 2, str(some_uuid): 3}
        assert set(table) == set(table.coreset().ids) and some_uuid in table and "gone" not in table
        (batch,) = table.iter_batches()
        assert sorted(zip(batch.weights, batch.groups, strict=True)) == [(2, "x"), (3, "y"), (5, "v")]
        with pytest.raises(InvalidInputError, match="changed during iteration"):
            for id_ in table:
                table.delete([id_])
    with pytest.raises(InvalidInputError, match="store_ids=64, not 0"):
        SketchTable(2, path=tmp_path, weighted=True, grouped=True)


def test_text_ids_need_store_ids(tmp_path):
    with SketchTable(2, path=tmp_path) as table:
        table.upsert([-(2**62), 2**61], [[1, 1], [2, 2]])
        assert sorted(table) == [-(2**62), 2**61]
        table.upsert(["a"], [[3, 3]])
        assert next(table.iter_batches()).ids.tolist() == [-(2**62), 2**61, None]
        with pytest.raises(InvalidInputError, match="store_ids=True"):
            list(table)
    with pytest.raises(InvalidInputError, match="store_ids=0, not 64"):
        SketchTable(2, path=tmp_path, store_ids=True)


def test_commit_erases_the_text_of_a_deleted_id(tmp_path):
    with SketchTable(2, path=tmp_path, store_ids=True) as table:
        for version in range(3):
            table.upsert(["kept-id", "secret-id"], [[version, 0], [version, 1]])
        table.apply(["secret-id"], [[0, 0]], [True])
        table.commit()
        data = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert b"kept-id" in data and b"secret-id" not in data + table.sketch.to_bytes()


def apply_random_changes(table, id_count, batch_count):
    """Return the live points by id."""
    rng, live = np.random.default_rng(0), {}
    for _ in range(batch_count):
        ids, deleted = rng.integers(id_count, size=id_count).tolist(), rng.random(id_count) < 0.2
        points = rng.normal(size=(id_count, table.settings.dim)).astype(np.float32)
        table.apply(ids, points, deleted)
        live |= {id_: None if gone else point for id_, point, gone in zip(ids, points, deleted, strict=True)}
    return {id_: point for id_, point in live.items() if point is not None}


def build_sketch(live, dim, **options):
    sketch = Sketch(dim, **options)
    sketch.insert(list(live.values()), ids=list(live))
    return sketch


def test_ids_beyond_the_cache_are_read_from_disk(monkeypatch):
    monkeypatch.setattr(record_cache, "MAX_CACHE_BYTES", 16 * 100)
    with SketchTable(2) as table:
        live = apply_random_changes(table, 300, 6)
        assert table.sketch == build_sketch(live, 2)


@pytest.fixture
def wide_tables(monkeypatch):
    """Treat every table as wide, so that small ones have a sample."""
    monkeypatch.setattr(wide_store, "is_wide", lambda *_: True)


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"scale": 3, "origin": 1}])
def test_wide_table_has_the_live_points_and_their_sketch(tmp_path, wide_tables, options):
    with SketchTable(12, path=tmp_path, dtype="float32", **options) as table:
        table.upsert([-1], np.ones((1, 12)))
        table.clear()
        assert len(table.coreset()) == 0
        live = apply_random_changes(table, 300, 4)
        coreset = table.coreset()
        assert coreset.exact and not coreset.unmatched_deletes and len(table) == len(live) == len(coreset)
        assert np.array_equal([live[id_] for id_ in coreset.ids.tolist()], coreset.points)
        expected = build_sketch(live, 12, dtype="float32", **options)
        assert coreset.cost(np.eye(2, 12)) == pytest.approx(expected.coreset().cost(np.eye(2, 12)))
        sketch = table.sketch
        assert sketch.to_bytes() == expected.to_bytes()
        table.delete(list(live))
        assert sketch == Sketch(12, dtype="float32", **options)


def test_sample_of_a_wide_table_has_weights_groups_and_outliers(tmp_path, wide_tables):
    rng, options = (
        np.random.default_rng(0),
        {"weighted": True, "grouped": True, "store_ids": True, "max_k": 10},
    )
    X, weights = rng.normal(size=(30_000, 12)), rng.integers(1, 4, 30_000)
    X[7] += 500
    with SketchTable(12, path=tmp_path, **options) as table:
        table.upsert([f"doc-{row}" for row in range(len(X))], X, weights, np.arange(len(X)) % 2)
        coreset = table.coreset()
    rows = np.array([int(id_[4:]) for id_ in coreset.ids])
    assert not coreset.exact and 7 in rows
    assert np.array_equal(coreset.points, X[rows]) and np.array_equal(coreset.groups.astype(int), rows % 2)
    assert coreset.cost(np.zeros((1, 12))) == pytest.approx(weights @ np.linalg.norm(X, axis=1), rel=0.02)
    with SketchTable(12, path=tmp_path, **options) as table:
        assert np.array_equal(table.coreset().weights, coreset.weights)


@pytest.mark.parametrize("is_temporary", [False, True])
def test_closed_wide_table_has_its_coreset_and_sketch(tmp_path, wide_tables, is_temporary):
    with SketchTable(12, path=None if is_temporary else tmp_path) as table:
        live = apply_random_changes(table, 300, 3)
        table.commit()
    assert table.path.exists() != is_temporary
    assert sorted(table.coreset().ids) == sorted(live)
    assert table.sketch == build_sketch(live, 12)
    assert table.cluster(2).sizes.sum() == len(live)


def test_closed_wide_table_rejects_a_changed_index(tmp_path, wide_tables):
    with SketchTable(12, path=tmp_path) as saved:
        saved.upsert([1], np.ones((1, 12)))
    with SketchTable(12, path=tmp_path) as unsaved:
        unsaved.apply([2], np.ones((1, 12)), [False])
        with pytest.raises(InvalidInputError, match="in use"):
            saved.coreset()
    assert saved.coreset().ids.tolist() == [1]
    with SketchTable(12, path=tmp_path) as changed:
        changed.upsert([3], np.zeros((1, 12)))
    for table in (saved, unsaved):
        with pytest.raises(InvalidInputError, match="index has changed"):
            table.coreset()
    (tmp_path / "index.sqlite").unlink()
    with pytest.raises(InvalidInputError, match="index has changed"):
        changed.coreset()
    assert not list(tmp_path.iterdir())


def test_keys_with_one_tag_get_different_positions():
    index = HashIndex()
    index.insert_records(np.array([[9, 2], [5, 0], [9, 6], [7, 0], [7, 1]], np.uint64), 10)
    assert index.find_tag_positions(np.array([9, 5, 9], np.uint64)).tolist() in ([10, 11, 12], [12, 11, 10])
