"""Ids in coresets and results, and the settings `store_ids` and `compact`."""

import uuid

import numpy as np
import pyarrow as pa
import pytest

from sketches import Clustering, Coreset, KeyedSketch, Sketch
from sketches.dynamic.settings import create_settings, estimate_memory_bytes
from sketches.errors import InvalidInputError

X = np.random.default_rng(0).normal(size=(20_000, 2))
TEXT_IDS = [f"doc-{row}" for row in range(len(X))]


def get_ids_in_order(ids, **options):
    sketch = Sketch(2, **options)
    sketch.insert([[row, 0] for row in range(len(ids))], ids=ids)
    coreset = Sketch.from_bytes(sketch.to_bytes()).coreset()
    return None if coreset.ids is None else coreset.ids[coreset.points[:, 0].argsort()].tolist()


def test_small_integer_ids_need_no_storage():
    ids = [0, -5, 17, 10**12, 2**43 - 1]
    assert get_ids_in_order(ids) == ids


def test_text_among_large_integers_is_not_reported_as_an_integer():
    ids = [7, *TEXT_IDS[:5], *(1_800_000_000_000_000_000 + 10**12 * row for row in range(200))]
    assert get_ids_in_order(ids) == [7] + [None] * 205
    assert get_ids_in_order(ids, store_ids=True) == ids


def test_limit_on_integer_ids_decreases_with_the_number_of_hashes():
    assert get_ids_in_order([2**36, 2**30, *TEXT_IDS[:1000]])[:2] == [None, 2**30]


def test_hashes_of_text_are_not_reported_as_integers():
    for start in range(0, 60, 3):
        assert get_ids_in_order(TEXT_IDS[start : start + 1 + start % 4]) is None
    assert get_ids_in_order(["a", 7, None, "8"]) == [None, 7, None, 8]


def test_stored_ids_are_exact():
    ids = ["a", "", "é\0", "x" * 64, "\ud800", "007", None, -(2**62), 2**61, 2**64]
    assert get_ids_in_order(ids, store_ids=True, weighted=True, grouped=True) == [*ids[:-1], str(2**64)]
    assert get_ids_in_order(pa.array(["skipped", "b", None, "12"])[1:], store_ids=True) == ["b", None, 12]


def test_uuid_and_its_text_are_one_id():
    ids, sketch = [uuid.UUID(int=row << 100) for row in range(3)], Sketch(2, store_ids=True)
    sketch.insert(X[:3], ids=ids)
    sketch.delete(X[0], ids=ids[0])
    sketch.delete(X[1], ids=str(ids[1]))
    assert sketch.coreset().ids.tolist() == [str(ids[2])]


def test_long_id_is_rejected_with_its_batch():
    sketch = Sketch(2, store_ids=True)
    with pytest.raises(InvalidInputError, match="row 1: the id has 65 bytes, but store_ids holds 64"):
        sketch.insert(X[:2], ids=["a", "x" * 65])
    assert sketch == Sketch(2, store_ids=True)
    assert get_ids_in_order(["x" * 65], store_ids=65) == ["x" * 65]


@pytest.mark.parametrize(
    "options", [{"store_ids": "yes"}, {"store_ids": 5000}, {"compact": True, "method": "telescoping"}]
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Sketch(2, **options)


def test_results_of_a_sample_have_the_ids_of_their_points():
    sketch = Sketch(2, store_ids=True)
    sketch.insert(np.vstack([X, [[90, 90]]]), ids=[*TEXT_IDS, "far"])
    coreset = sketch.coreset()
    result, point_by_id = coreset.cluster(3, outliers=1), dict(zip(TEXT_IDS, X.tolist(), strict=True))
    assert not coreset.exact
    assert result.outlier_ids.tolist() == coreset.isolated(1).ids.tolist() == ["far"]
    assert [point_by_id[id_] for id_ in result.representative_ids] == result.representatives.tolist()
    assert [point_by_id.get(id_, [90, 90]) for id_ in coreset.ids] == coreset.points.tolist()


def test_deleted_ids_leave_no_trace():
    sketch, expected = Sketch(2, store_ids=True), Sketch(2, store_ids=True)
    sketch.insert(X, ids=TEXT_IDS)
    sketch.delete(X[10:], ids=TEXT_IDS[10:])
    expected.insert(X[:10], ids=TEXT_IDS[:10])
    assert sketch.to_bytes() == expected.to_bytes()


def test_keys_have_ids():
    keyed = KeyedSketch(2, store_ids=True)
    keyed.insert(X[:3], ids=["a", "b", "c"], keys=["x", "x", "y"])
    keyed.delete(X[3:4], ids=["never inserted"], keys="y")
    assert sorted(keyed.coreset("x").ids) == ["a", "b"]
    assert keyed.coreset("y").ids.tolist() == keyed["y"].coreset().ids.tolist() == ["c"]


def test_typical_points_are_the_nearest_of_each_cluster():
    coreset = Coreset([[0, 3], [0, 1], [0, 2], [50, 0]], ids=["c", "a", 2, "d"])
    typical = coreset.find_typical(coreset.evaluate([[0, 0], [49, 0], [-99, 0]]), 2)
    assert {key: found.ids.tolist() for key, found in typical.items()} == {0: ["a", 2], 1: ["d"], 2: []}
    assert typical[0].distances.tolist() == [1, 2] and typical[0].points.tolist() == [[0, 1], [0, 2]]
    with pytest.raises(InvalidInputError, match="must be a Clustering"):
        coreset.find_typical(np.zeros((1, 2)))


def test_ids_of_a_coreset_survive_a_saved_clustering(tmp_path):
    ids = [3.0, np.int32(4), uuid.UUID(int=5), None, "\udce9"]
    Coreset(np.arange(5.0)[:, None], ids=ids).cluster(5).save(tmp_path / "result.npz")
    loaded = Clustering.load(tmp_path / "result.npz")
    assert loaded.representative_ids[loaded.centers[:, 0].argsort()].tolist() == [
        3,
        4,
        str(ids[2]),
        None,
        "?",
    ]


@pytest.mark.parametrize("invalid_id", [1.5, b"bytes"])
def test_coreset_rejects_an_invalid_id(invalid_id):
    with pytest.raises(InvalidInputError, match="ids must be UUIDs, integers or strings"):
        Coreset(X[:1], ids=[invalid_id])


def test_mean_in_a_reduction_has_no_id():
    reduced = Coreset(X[:500], ids=np.arange(500)).reduce(200, "tree", k=2)
    assert None in reduced.ids.tolist()
    for id_, point in zip(reduced.ids, reduced.points.tolist(), strict=True):
        assert id_ is None or X[id_].tolist() == point


def test_compact_sketch_is_linear_and_keeps_its_sample_size():
    points = np.random.default_rng(0).normal(size=(60_000, 8))
    combined, first, second = (Sketch(8, max_k=100, compact=True) for _ in range(3))
    combined.insert(points, ids=np.arange(60_000))
    first.insert(points[:14_000], ids=np.arange(14_000))
    second.insert(points[14_000:], ids=np.arange(14_000, 60_000))
    assert (Sketch.from_bytes(second.to_bytes()) + first).to_bytes() == combined.to_bytes()
    assert first.coreset().exact and 90 * 100 < len(combined.coreset()) < 200 * 100
    assert (
        estimate_memory_bytes(create_settings(128, "float32", 1024, compact=True), 2_000_000) < 0.4 * 1024e6
    )
