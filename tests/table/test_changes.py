import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from sketches.hashing import _mix_bits, compute_tags
from sketches.table import log
from sketches.table.keys import compute_siphash
from sketches.table.table import SketchTable

IDS = [
    *range(-40, 60),
    *map(str, range(50)),
    *(f"rider {n}" * n for n in range(60)),
    2**63,
    2**70,
    "é",
    "017",
]


def build_expected_sketch(model, dim, **options):
    sketch = Sketch(dim, **options)
    sketch.insert(list(model.values()), ids=list(model))
    return sketch


@pytest.mark.parametrize(("seed", "dim", "dtype"), [(0, 2, "float64"), (1, 3, "float32"), (2, 70, "int16")])
def test_any_history_matches_a_dict_model(tmp_path, monkeypatch, seed, dim, dtype):
    monkeypatch.setattr(log, "_SCAN_BYTES", 4096)  # so that compaction runs, and batches are split
    rng, model, saved = np.random.default_rng(seed), {}, {}
    table = SketchTable(dim, path=tmp_path, dtype=dtype)
    for step in range(120):
        ids = [IDS[index] for index in rng.integers(len(IDS), size=rng.integers(300))]
        X = rng.integers(1000, size=(len(ids), dim)).astype(float)
        deleted = rng.random(len(ids)) < rng.random()
        keep = (rng.random(X.shape) < 0.5) & (rng.random((len(ids), 1)) < 0.2 * (step % 2))
        X[deleted], X[keep] = np.nan, np.inf
        implicit_deletions = []
        for row, id in enumerate(map(str, ids)):
            if deleted[row]:
                model.pop(id, None)
            elif keep[row].any() and id not in model:
                implicit_deletions.append(row)
            else:
                model[id] = np.where(keep[row], model.get(id, 0), X[row])
        assert table.apply(ids, X, deleted, keep=keep if step % 2 else None).tolist() == implicit_deletions
        if step == 30:
            table.clear()
            model.clear()
        if rng.random() < 0.4:
            table.commit(b"%d" % step)
            saved = dict(model)
        if step % 13 == 0:
            table.close()
            table, model = SketchTable(dim, path=tmp_path, dtype=dtype), dict(saved)
        assert len(table) == len(model)
        if step % 4 == 0:
            assert table.sketch.to_bytes() == build_expected_sketch(model, dim, dtype=dtype).to_bytes()
    np.testing.assert_array_equal(table.get(IDS), [model.get(str(id), [np.nan] * dim) for id in IDS])
    assert table._log.start > 0
    table.close()


def test_repeated_delivery_is_idempotent():
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    with SketchTable(2) as table:
        for _ in range(4):
            table.upsert(np.arange(len(X)), X)
            table.delete(np.arange(90_000, 200_000))
        assert table.sketch == build_expected_sketch(dict(enumerate(X[:90_000])), 2)


@pytest.mark.parametrize(
    "convert_ids",
    [
        list,
        tuple,
        np.array,
        lambda ids: np.array(ids, np.uint64),
        lambda ids: [str(id) for id in ids],
        lambda ids: np.array(ids).astype(str),
        pa.array,
        lambda ids: pa.array(["x", *map(str, ids)])[1:],
        lambda ids: pa.chunked_array([[str(id)] for id in ids], pa.large_string()),
        lambda ids: pa.array(map(str, ids)).dictionary_encode(),
    ],
)
def test_id_is_equal_in_every_container(convert_ids):
    with SketchTable(1) as table:
        table.upsert([17, "17", 2**53, 2**53 + 1, 2**63, 2**63 + 1], [[0], [1], [2], [3], [4], [5]])
        assert len(table) == 5
        assert table.get(convert_ids([17, 2**53 + 1])).tolist() == [[1], [3]]
        table.delete(convert_ids([17, 2**53]))
        table.delete(np.array([2**63], np.uint64))
        assert sorted(table.coreset().points.tolist()) == [[3], [5]]


def test_ids_with_equal_tags_stay_distinct():
    heads = np.random.default_rng(0).integers(97, 123, (9000, 8), np.uint8).view(np.uint64)[:, 0]
    states = _mix_bits(_mix_bits(np.array([17], np.uint64)) ^ heads)
    tails = states ^ states[0] ^ heads[0]  # each brings the hash to the same state
    texts = np.column_stack([heads, tails]).view(np.uint8)
    first, second = (text.tobytes().decode() for text in texts[(texts < 128).all(axis=1)][:2])
    tags = compute_tags([first, second], 2)
    assert tags[0] == tags[1]
    ids = [first, second, int(tags[0]) - 2**63]
    with SketchTable(1) as table:
        table.upsert(ids, [[1], [2], [3]])
        table.delete(first)
        np.testing.assert_array_equal(table.get(ids), [[np.nan], [2], [3]])


def test_siphash_matches_the_published_test_vector():
    text = np.frombuffer(bytes(range(16)), np.uint8)
    assert compute_siphash(text, 0, 15, text.view(np.uint64)) == 0xA129CA6149BE45E5


@pytest.mark.parametrize(
    ("ids", "X", "message"),
    [
        ([1, 2], [[5, 5], [np.nan, 0]], "row 1: .*NaN"),
        ([1, None], [[5, 5], [6, 6]], "row 1: the id is missing"),
        ([1], [[5, 5], [6, 6]], "1 ids for 2 points"),
        ([1.5], [[5, 5]], "integers or strings"),
        ([1], [[5, 5, 5]], "wrong dimension"),
    ],
)
def test_invalid_input_changes_nothing(ids, X, message):
    with SketchTable(2) as table:
        table.upsert(1, [0, 1])
        with pytest.raises(ValueError, match=message):
            table.upsert(ids, X)
        assert table.get(1).tolist() == [[0, 1]]
        assert table.sketch == build_expected_sketch({1: [0, 1]}, 2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "haversine"])
def test_weights_and_groups_are_deleted_with_their_point(metric):
    options = {"metric": metric, "weighted": True, "grouped": True}
    with SketchTable(2, **options) as table:
        table.upsert([1, 2, 3], [[1, 2], [3, 4], [5, 6]], [1, 2, 3], ["a", "b", "c"])
        keep = [[False, False], [True, False]]
        X, weights, groups = [[0, 0], [0, 8]], pa.array([-1, 9]), pa.array([None, 7])
        table.apply([1, 2], X, [True, False], weights=weights, groups=groups, keep=keep)
        expected = Sketch(2, **options)
        expected.insert([[3, 8], [5, 6]], [2, 3], weights=[9, 3], groups=["7", "c"])
        assert table.sketch == expected


def test_kept_coordinates_cannot_produce_a_zero_vector():
    with SketchTable(2, metric="cosine") as table:
        table.upsert([1, 2], [[0, 1], [3, 1]])
        implicit_deletions = table.apply([1, 2, 1, 3], [[9, 0]] * 4, [False] * 4, keep=[[True, False]] * 4)
        assert implicit_deletions.tolist() == [0, 2, 3]
        assert table.sketch == build_expected_sketch({2: [3, 0]}, 2, metric="cosine")
