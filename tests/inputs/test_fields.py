"""Weights, groups, fill, nested fields and windows, in JSON and frames alike."""

import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.pipeline.decoders.json_parser import EventLayout, parse_events
from streamproc.pipeline.modes.events import apply_records
from tests.inputs.helpers import (
    apply_values,
    build_sketch,
    encode_event,
    encode_frame,
)
from tests.inputs.test_records import INVALID_RECORDS


def encode_as_json_and_frame(rows):
    return [[encode_event(**row) for row in rows], [encode_frame(pa.Table.from_pylist(rows))]]


def test_float32_point_is_deleted_by_its_float64_text():
    values = [encode_event(point=[5.61]), encode_event(op="delete", point=[5.610000133514404])]
    assert apply_values(values, dim=1, dtype="float32") == (Sketch(1, dtype="float32"), [])


@pytest.mark.parametrize("vector", [False, True])
def test_updates_of_weights_and_groups(vector):
    def build_coordinates(x):
        return {"v": [x]} if vector else {"x": x}

    points = ({"dim": 1, "vector": "v"} if vector else {"columns": ["x"]}) | {"weight": "w", "group": "g"}
    rows = [
        {"op": None, "old": None, **build_coordinates(1), "w": 2, "g": None},
        {
            "op": "update",
            "old": {**build_coordinates(1), "w": 2, "g": None},
            **build_coordinates(1),
            "w": 3,
            "g": 7,
        },
        {
            "op": "update",
            "old": {**build_coordinates(1), "w": None, "g": 7},
            **build_coordinates(2),
            "w": 3,
            "g": 8,
        },
    ]
    last = encode_event(
        op="update", old=[2] if vector else build_coordinates(2), **build_coordinates(4), w=3, g="8"
    )
    for values in encode_as_json_and_frame(rows):
        assert apply_values([*values, last], **points) == (
            build_sketch([[4]], weights=[3], groups=["8"], **points),
            [],
        )


@pytest.mark.parametrize("extra", [{}, {"w": None}, {"w": -1}, {"w": "2"}, {"w": 1, "g": 1.5}])
def test_invalid_weight_or_group_is_rejected(extra):
    for values in encode_as_json_and_frame([{"point": [1]} | extra]):
        sketch, rejects = apply_values(values, dim=1, weight="w", group="g")
        assert sketch.count == 0 and len(rejects) == 1


def test_coordinate_can_be_the_weight():
    points = {"columns": ["x", "size"], "weight": "size"}
    rows = [{"x": 1, "size": 2, "op": None, "old": None}]
    rows.append({"x": 1, "size": 5, "op": "update", "old": {"x": 1, "size": 2}})
    for values in encode_as_json_and_frame(rows):
        assert apply_values(values, **points) == (build_sketch([[1, 5]], weights=[5], **points), [])


def test_fill_replaces_missing_coordinates():
    points = {"columns": ["x", "y"], "fill": [8, 9]}
    for values in encode_as_json_and_frame([{"x": 1, "y": None}, {"y": 2}, {"x": 3, "y": 4}]):
        assert apply_values(values, **points) == (build_sketch([[1, 9], [8, 2], [3, 4]]), [])
    sketch, rejects = apply_values(
        [encode_event(point=[None, 2]), encode_event(op="delete", id=1)], dim=2, fill=[8, 9]
    )
    assert sketch == build_sketch([[8, 2]]) and "`point` is missing" in rejects[0].reason


@pytest.mark.parametrize(
    "row",
    [
        {"a": {"b": {"v": [1, 2], "id": 5}, "w": 3, "g": "n", "other": [["x"]]}},
        {"a.b.v": [1, 2], "a.b.id": 5, "a.w": 3, "a.g": "n"},
        {"a.b": {"v": [1, 2]}, "a": {"b.id": 5, "w": 3, "g": "n"}},
    ],
)
def test_dotted_paths(row):
    points = {"dim": 2, "vector": "a.b.v", "weight": "a.w", "group": "a.g"}
    config = make_config({"name": "t", "points": points, "records": {"id": "a.b.id"}})
    for values in encode_as_json_and_frame([row]):
        sketch = Sketch(**config.get_sketch_options())
        assert not apply_records(sketch, RecordBatch(values), config)
        assert sketch == build_sketch([[1, 2]], [5], weights=[3], groups=["n"], **points)


@pytest.mark.parametrize("name", ['size "cm"', "a\\b", "größe"])
def test_any_name_can_be_a_field(name):
    assert apply_values([encode_event(**{name: 1})], columns=[name]) == (build_sketch([[1]], dim=1), [])


def test_window_expires_exactly_what_it_inserted():
    points = {"dim": 2, "delta": 1024}
    config = make_config({"name": "t", "mode": "window", "window": "1h", "points": points})
    values = [
        encode_event(point=[1, 2]),
        encode_event(op="delete", point=[1, 2]),
        encode_frame({"point": [[3, 4], [-1, 1]]}),
    ]
    values += [encode_event(op="update", old=[1, 2], point=[5, 5]), *(value for value, _ in INVALID_RECORDS)]
    sketch = Sketch(**points)
    rejects = apply_records(sketch, RecordBatch(values), config)
    assert sketch == build_sketch([[1, 2], [3, 4]], **points) and "only insertions" in rejects[0].reason
    assert apply_records(sketch, RecordBatch(values), config, sign=-1) == rejects and sketch == Sketch(
        **points
    )


def test_nested_structs_agree_with_the_generic_parser():
    layout = EventLayout(2, ("a.b.x", "a.y"), weight="a.b.w", allows_missing=True)
    inner_values = [None, 3, [], {}, {"x": 1}, {"x": None, "w": 2}, {"x": "text"}]
    outer_values = [None, "text", {"b.x": 4, "b": {"x": 5}}] + [
        {"b": inner, "y": 6} for inner in inner_values
    ]
    records = [
        {"a": outer} | extra for outer in outer_values for extra in ({}, {"a.y": 7}, {"a.b": {"x": 8}})
    ]
    from_json = parse_events([encode_event(**record) for record in records], layout)
    from_dicts = parse_events(records, layout)
    assert from_json.rejects == from_dicts.rejects and len(from_json.rejects) == 3
    for column in ("points", "weights", "has_point"):
        np.testing.assert_array_equal(
            getattr(from_json.part.events, column), getattr(from_dicts.part.events, column)
        )
