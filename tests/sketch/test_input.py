import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sketches import Sketch
from sketches.errors import InvalidInputError
from sketches.hashing import compute_tags
from tests.sketch.helpers import build_sketch


@pytest.mark.parametrize(
    ("options", "invalid_point", "message"),
    [
        ({}, [1, np.nan], "row 1: coordinate 1 is NaN"),
        ({}, [-np.inf, 1], "row 1: coordinate 0 is infinite"),
        ({}, [1, 1e200], "beyond"),
        ({}, [1, None], "NaN"),
        ({}, [1], "rows of one length"),
        ({}, [1, "x"], "real numbers"),
        ({}, [1, 1j], "real numbers"),
        ({"dtype": "float32"}, [1, 1e39], "beyond"),
        ({"dtype": "float16"}, [1, 70_000], "beyond"),
        ({"dtype": "uint8"}, [1, 256], "from 0 to 255"),
        ({"dtype": "int64"}, [1, 2.0**63], "holds integers"),
        ({"delta": 1024}, [1, 1025], "off the lattice"),
        ({"delta": 1024}, [1, -1], "off the lattice"),
        ({"delta": 1024}, [1, 1.5], "off the lattice"),
    ],
)
def test_invalid_point_is_reported_and_changes_nothing(options, invalid_point, message):
    sketch = build_sketch([[3, 4]], **options)
    before = sketch.to_bytes()
    for update in (sketch.insert, sketch.delete):
        with pytest.raises(InvalidInputError, match=message):
            update([[1, 2], invalid_point])
    assert (sketch.to_bytes(), len(sketch)) == (before, 1)


def test_invalid_shapes_ids_and_signs_change_nothing():
    sketch = Sketch(2)
    with pytest.raises(InvalidInputError, match=r"shape \(n, 2\)"):
        sketch.insert(np.zeros((4, 3)))
    for ids in ([1], [1, 2.5], [1, True], [1, float("nan")], [1, 2.0**60], {1, 2}, np.ones((2, 1), int)):
        with pytest.raises(InvalidInputError, match="ids"):
            sketch.insert(np.zeros((2, 2)), ids)
    with pytest.raises(InvalidInputError, match="signs"):
        sketch.update(np.zeros((2, 2)), [1, 0])
    assert sketch == Sketch(2)


def test_problems_lists_every_invalid_row():
    assert list(Sketch(2, delta=9).problems([[1, 1], [10, 1], [2, 2], [1, np.nan]])) == [1, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"dim": 10**6},
        {"dtype": "complex64"},
        {"dtype": "nonsense"},
        {"max_k": 10**6},
        {"seed": -1},
        {"delta": 0},
        {"delta": 300, "dtype": "uint8"},
        {"origin": [1, 2, 3]},
        {"origin": [1, np.nan]},
        {"dim": 16_000, "max_k": 4_000},
    ],
)
def test_invalid_settings_are_reported_by_name(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Sketch(**{"dim": 2} | options)


def test_delta_selects_the_narrowest_dtype():
    assert [Sketch(2, delta=delta).settings.dtype for delta in (255, 256, 65_536)] == [
        "uint8",
        "uint16",
        "uint32",
    ]


def test_equivalent_representations_of_a_point_cancel():
    sketch = build_sketch([[-0.0, 5.61]], [17], dtype="float32")
    sketch.delete([0, 5.610000133514404], "17")
    assert sketch.to_bytes() == Sketch(2, dtype="float32").to_bytes()


def test_memory_layout_and_data_frames_do_not_matter():
    X = np.random.default_rng(0).normal(size=(100, 4))
    for equivalent in (
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X.astype(">f8"),
        pd.DataFrame(X),
    ):
        assert build_sketch(equivalent) == build_sketch(X)


def test_id_containers_give_equal_tags():
    ids = [0, -1, 17, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]
    tags = compute_tags(ids, 7)
    assert len(set(tags.tolist()) - {0}) == 7
    texts = list(map(str, ids))
    for equivalent in (np.array(ids), pa.array(ids), pd.Series(ids), texts, np.array(texts), pa.array(texts)):
        np.testing.assert_array_equal(compute_tags(equivalent, 7), tags)
    np.testing.assert_array_equal(compute_tags(pa.array([*ids, None]), 8), [*tags, np.uint64(0)])
    large_ids = [2**64 - 1 - step for step in range(5)]
    np.testing.assert_array_equal(
        compute_tags(np.array(large_ids, np.uint64), 5), compute_tags(list(map(str, large_ids)), 5)
    )


def test_only_canonical_decimal_text_equals_an_integer_id():
    ids = ["17", "017", "+17", "17 ", "17\n", "17.0", "١٧", "0", "-0", ""]
    assert len(set(compute_tags(ids, len(ids)).tolist()) - {0}) == len(ids)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"weighted": True, "grouped": True}, {"delta": 99}]
)
def test_single_row_calls_equal_one_batch(options):
    X = np.random.default_rng(1).integers(100, size=(9_000, 2)).astype(float)
    ids = [(row, f"id-{row}", None)[row % 3] for row in range(len(X))]
    sketch = Sketch(2, **options)
    for row, (point, id_) in enumerate(zip(X, ids, strict=True)):
        representation = (point, point[None], point.tolist(), [tuple(map(int, point))])[row % 4]
        sketch.insert(representation, id_ if row % 2 else [id_])
        if row < 100:
            sketch.delete(point, [id_])
    for invalid_point in (
        [1, np.nan],
        [1.0, 1e300],
        [1, 10**400],
        [1, "2"],
        [1, 2, 3],
        np.array([1, np.inf]),
    ):
        with pytest.raises(InvalidInputError):
            sketch.insert(invalid_point)
    assert len(sketch) == 8_900
    assert sketch == build_sketch(X[100:], ids[100:], **options)
