import numpy as np
import pytest

from sketches import Sketch
from tests.inputs.helpers import (
    apply_log,
    encode_event,
    encode_frame,
    get_live_points,
)


def test_upserts_and_deletes_keep_their_order():
    log = [
        encode_event(id=1, point=[1, 1]),
        encode_event(op="insert", id=1, point=[2, 2]),
        encode_event(op="update", id=2, point=[3, 3], old="ignored"),
        encode_frame({"id": [2, 3, 4], "op": ["delete", "upsert", None], "point": [None, [4, 4], [5, 5]]}),
        encode_event(op="delete", id=3),
        encode_frame({"id": [4, 99], "op": ["delete", "delete"]}),
        encode_event(op="UPSERT", id=4, point=[6, 6]),
    ]
    sketch, rejects = apply_log(log * 2)
    assert not rejects and get_live_points(sketch) == [[2, 2], [6, 6]]


def test_create_delete_tombstone_leaves_no_points():
    log = [(b"7", encode_event(id=7, point=[1, 2])), (b"7", encode_event(op="delete", id=7)), (b"7", None)]
    for batch_size in (1, 3):
        assert apply_log(log, batch_size=batch_size) == (Sketch(2), [])


def test_integer_id_equals_its_text():
    sketch, rejects = apply_log([encode_event(id=17, point=[1, 1]), encode_event(id="17", point=[2, 2])])
    assert not rejects and get_live_points(sketch) == [[2, 2]]


@pytest.mark.parametrize("large_id", [2**53, 2**63 - 1, 2**64])
def test_consecutive_large_ids_stay_distinct(large_id):
    log = [encode_event(id=large_id, point=[1, 1]), encode_event(id=large_id + 1, point=[2, 2])]
    assert get_live_points(apply_log(log)[0]) == [[1, 1], [2, 2]]
    assert get_live_points(apply_log([*log, (b'{"id": %d}' % (large_id + 1), None)])[0]) == [[1, 1]]


KEYS = [
    b"17",
    b'"17"',
    b'{"id": 17}',
    b'{"schema": {}, "payload": {"id": 17}}',
    b'{"schema": {}, "payload": 17}',
]


@pytest.mark.parametrize("key", KEYS)
def test_every_key_encoding_gives_the_same_id(key):
    for first in (
        encode_event(id=17, point=[1, 1]),
        (key, encode_event(id=17, point=[1, 1])),
        (b"17", encode_event(point=[1, 1])),
    ):
        sketch, rejects = apply_log([first, (b"\xff\x00", encode_event(point=[2, 2])), (key, None)])
        assert not rejects and get_live_points(sketch) == [[2, 2]]


def test_composite_keys():
    log = [
        (b'{"shop": 1, "id": 5}', encode_event(id=5, point=[1, 1])),
        (b'{"shop": 2, "id": 5}', encode_event(id=5, point=[2, 2])),
        (b'{"schema": null, "payload": {"id": "5", "shop": 1}}', None),
    ]
    sketch, rejects = apply_log(log)
    assert not rejects and get_live_points(sketch) == [[2, 2]]


def test_key_that_differs_from_the_id_requires_id_from():
    log = [(b"north", encode_event(id=1, point=[1, 1])), (b"north", encode_event(id=2, point=[2, 2]))]
    sketch, rejects = apply_log(log)
    assert get_live_points(sketch) == [] and ["id_from" in reason for _, reason in rejects] == [True, True]
    assert get_live_points(apply_log(log, records={"id_from": "field"})[0]) == [[1, 1], [2, 2]]
    assert get_live_points(apply_log(log, records={"id_from": "key"})[0]) == [[2, 2]]


INVALID_UPSERTS = [
    encode_event(id=1),
    encode_event(id=1, point=[1]),
    encode_event(id=1, point=[None, 1]),
    encode_event(id=1, point="text"),
    encode_event(id=1, point=[1e300, 1]),
    encode_event(id=1, op="truncate"),
    b'{"point": [1e999, 1], "id": 1}',
    (b"1", b"not JSON"),
    (b"1", b""),
    (b"1", encode_event(id=2, point=[1, 1])),
    encode_frame({"id": [1], "point": [[np.nan, 1]]}),
    encode_frame({"id": [1]}),
]


@pytest.mark.parametrize("invalid_record", INVALID_UPSERTS, ids=range(len(INVALID_UPSERTS)))
def test_invalid_upsert_removes_the_old_point(invalid_record):
    log = [encode_event(id=1, point=[5, 5]), encode_event(id=2, point=[6, 6]), invalid_record]
    sketch, rejects = apply_log(log)
    assert [index for index, _ in rejects] == [2] and get_live_points(sketch) == [[6, 6]]
    assert get_live_points(apply_log([*log, log[0]])[0]) == [[5, 5], [6, 6]]


@pytest.mark.parametrize(
    "value", [encode_event(point=[1, 1]), None, encode_event(op="delete"), encode_frame({"point": [[1, 1]]})]
)
def test_record_with_no_id_is_rejected(value):
    sketch, [(index, reason)] = apply_log([encode_event(id=1, point=[5, 5]), value])
    assert index == 1 and "no id" in reason and get_live_points(sketch) == [[5, 5]]


def test_fill_does_not_apply_to_a_record_without_coordinate_fields():
    log = [
        encode_event(id=1, x=1),
        encode_event(id=2, x=None, y=None),
        encode_event(id=3),
        encode_event(id=4, y=4),
    ]
    sketch, rejects = apply_log(log, {"columns": ["x", "y"], "fill": [8, 9]})
    assert [index for index, _ in rejects] == [2] and get_live_points(sketch) == [[1, 9], [8, 4], [8, 9]]
