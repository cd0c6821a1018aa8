"""`where`, `delete_when` and `key_by`, in every record format that carries events."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamproc.batches import EventBatch, Operation, RecordBatch, deduplicate_rejects
from streamproc.conditions import parse_conditions
from streamproc.config import load_config
from streamproc.errors import ConfigError
from streamproc.pipeline.decoders.columns import build_table, convert_table
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.field_values import build_field_column
from streamproc.pipeline.events.operations import (
    create_row_validator,
    derive_signed_items,
    derive_table_changes,
)
from streamproc.pipeline.events.rules import match_conditions
from tests.inputs.helpers import apply_log, build_config, encode_event, encode_frame, get_live_points

POINTS = {"columns": ["pickup.x", "pickup.y"]}
OPEN_ORDERS = {"where": {"order": {"status": ["created", "accepted"]}}, "delete_when": {"type": "purge"}}


def build_order(order_id, status, x=None, **fields):
    pickup = {} if x is None else {"pickup": {"x": x, "y": 0}}
    return {"id": order_id, "order": {"status": status}} | pickup | fields


def encode_json(rows):
    return [json.dumps(row).encode() for row in rows]


def encode_wrapped(rows):
    return encode_json({"schema": {"type": "struct"}, "payload": row} for row in rows)


def encode_frames(rows):
    return [encode_frame(pa.Table.from_pylist([row])) for row in rows]


ENCODERS = pytest.mark.parametrize("encode", [encode_json, encode_wrapped, encode_frames])


def derive_items(values, config):
    """Return the signed items as sorted (x, sign, partition key) tuples, and the rejects."""
    parts, rejects = create_decoder(config).decode_batch(RecordBatch(values))
    result = []
    for part in parts:
        items, errors = derive_signed_items(part.events, config.points, create_row_validator(config.points))
        keys = items.partition_keys.to_pylist() if config.key_by else [None] * len(items.X)
        result += zip(items.X[:, 0].tolist(), items.signs.tolist(), keys, strict=True)
        rejects += part.build_rejects(errors)
    return sorted(result), deduplicate_rejects(rejects)


@ENCODERS
@pytest.mark.parametrize("batch_size", [1, 100])
def test_table_holds_the_open_orders(encode, batch_size):
    rows = [build_order(order_id, "created", order_id) for order_id in range(1, 8)]
    rows += [
        build_order(1, "accepted"),
        build_order(2, "accepted", pickup=None),
        build_order(3, "accepted", 30),
        build_order(4, "delivered"),
        build_order(5, "cancelled", "n/a"),
        {"id": 6, "type": "purge"},
        build_order(7, "created", 70, type="purge"),
        build_order(8, "delivered", 8),
    ]
    sketch, rejects = apply_log(encode(rows), POINTS, batch_size=batch_size, records=OPEN_ORDERS)
    assert (get_live_points(sketch), rejects) == ([[1, 0], [2, 0], [30, 0]], [])


@ENCODERS
def test_invalid_coordinates_in_a_live_record_are_rejected(encode):
    rows = [build_order(1, "created", 1), build_order(1, "accepted", "n/a"), build_order(2, "accepted")]
    sketch, rejects = apply_log(encode(rows), POINTS, records=OPEN_ORDERS)
    assert sketch.count == 0 and [index for index, _ in rejects] == [1, 2]
    assert "`pickup.x`" in rejects[0][1] and "its id has no point" in rejects[1][1]


def test_lifecycle_record_leaves_missing_attributes_unset():
    config = build_config(
        POINTS | {"weight": "w", "group": "g"}, mode="table", key_by="city", records=OPEN_ORDERS
    )
    rows = [build_order(1, "created", 1, w=2, city="a"), build_order(1, "accepted")]
    rows += [build_order(1, "accepted", w=3, g="h", city=7), build_order(2, "created", 1, w=1)]
    (part,) = create_decoder(config).decode_batch(RecordBatch(encode_json(rows))).parts
    changes, errors = derive_table_changes(part.events, config.points, create_row_validator(config.points))
    assert changes.is_lifecycle.tolist() == [False, True, True, False]
    np.testing.assert_array_equal(changes.weights[:3], [2, np.nan, 3])
    assert changes.groups.to_pylist()[:3] == ["", None, "h"]
    assert changes.partition_keys.to_pylist()[:3] == ["a", None, "7"]
    assert list(errors) == [3] and "`city`" in errors[3]


@ENCODERS
def test_update_enters_and_leaves_the_filter(encode):
    def build_update(old_status, status, x):
        old = {"pickup": {"x": -x, "y": 0}, "city": "a"} | (
            {"order": {"status": old_status}} if old_status else {}
        )
        return build_order(x, status, x, op="update", old=old, city="b")

    rows = [
        build_update("draft", "created", 1),
        build_update("created", "delivered", 2),
        build_update(None, "accepted", 3),
        build_update("draft", "delivered", 4),
        build_order(5, "delivered", "n/a"),
        build_order(6, "created", 6, type="purge", city="a"),
        build_order(7, "draft", 7, op="delete"),
    ]
    expected = [(-3, -1, "a"), (-2, -1, "a"), (1, 1, "b"), (3, 1, "b"), (6, -1, "a")]
    assert derive_items(encode(rows), build_config(POINTS, key_by="city", records=OPEN_ORDERS)) == (
        expected,
        [],
    )


def test_deletion_is_not_filtered_by_the_field_that_marks_it():
    config = build_config(records={"where": {"op": "open", "city": "a"}, "delete_when": {"op": "closed"}})
    values = [encode_event(op=op, city=city, point=[1, 2]) for op in ("open", "closed") for city in "ab"]
    assert derive_items(values, config) == ([(1, -1, None), (1, 1, None)], [])


def test_frame_without_the_rule_columns_is_rejected():
    items, (reject,) = derive_items([encode_frame({"point": [[1, 2]]})], build_config(records=OPEN_ORDERS))
    assert not items and "no column `order.status`" in reject.reason


def test_keys_and_raw_fields_survive_a_frame():
    config = build_config(key_by="city", records={"where": {"open": True}})
    events = EventBatch(
        np.array([[1.0, 0], [2, 0], [3, 0]]),
        np.full(3, Operation.UPDATE, np.int8),
        old_points=np.array([[-1.0, 0], [-2, 0], [-3, 0]]),
        partition_keys=pa.array(["a", "b", "c"]),
        old_partition_keys=pa.array(["z", None, None]),
        raw_fields=pa.array([{"open": True}, {"open": True}, {"open": False}]),
    )
    expected = [(-2, -1, "b"), (-1, -1, "z"), (1, 1, "a"), (2, 1, "b")]
    assert derive_items([encode_frame(build_table(events, config))], config) == (expected, [])


def test_condition_on_a_coordinate_reads_a_point_column():
    config = build_config({"columns": ["x", "y"]}, records={"where": {"y": {"min": 0}}})
    events = convert_table(pa.table({"point": [[1, 2], [1, -2]]}), config)
    assert events.is_skipped.tolist() == [False, True]


@pytest.mark.parametrize(
    ("condition", "matching", "other"),
    [
        (3, [3, 3.0, "3", "3.0", " 3"], [4, "three", None, True, [3]]),
        ("3", [3, 3.0, "3"], ["03", "3.0"]),
        (True, [True, "true", "True", 1], [False, 0, "yes", None]),
        (2**60, [2**60, str(2**60)], [2**60 + 1]),
        ({"min": 0, "max": 9}, [0, 9, 0.5, "9", "1e0"], [-1, 9.5, "a", None, float("nan"), 10**30]),
        (["a", ""], ["a", ""], ["A", "a ", None, {"a": 1}]),
    ],
)
def test_condition_matches_by_value_in_any_type(condition, matching, other):
    conditions, values = parse_conditions({"f": condition}, "where"), matching + other
    expected = [True] * len(matching) + [False] * len(other)
    assert match_conditions(conditions, {"f": build_field_column(values)}, len(values)).tolist() == expected
    assert [
        match_conditions(conditions, {"f": build_field_column([value])}, 1)[0] for value in values
    ] == expected


SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(["1", "1.0", "a", "true"])
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(SCALARS, min_size=1, max_size=5))
def test_key_and_match_do_not_depend_on_the_batch(values):
    config = build_config(key_by="f", records={"where": {"f": {"min": 0}}})

    def decode(values):
        records = RecordBatch([encode_event(f=value, point=[1, 2]) for value in values])
        return [
            (key, part.events.is_skipped is not None and part.events.is_skipped[row])
            for part in create_decoder(config).decode_batch(records).parts
            for row, key in enumerate(part.events.partition_keys.to_pylist())
        ]

    assert decode(values) == [result for value in values for result in decode([value])]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"records": {"where": {"a": []}}}, "`a` in where is an empty list"),
        ({"records": {"where": {"a": {"min": 2, "max": 1}}}}, "matches nothing"),
        ({"records": {"where": {"a": {"min": "x"}}}}, "finite number"),
        ({"records": {"where": {"a": {"min": 1, "above": 2}}}}, "has the keys"),
        ({"records": {"delete_when": {"a": [[1]]}}}, "`a` in delete_when holds"),
        ({"records": {"where": {"point": 1}}}, "holds a point"),
        ({"records": {"timestamp": "ts"}, "mode": "table"}, "needs a window"),
        ({"records": {"delete_when": {"a": 1}}, "mode": "window", "window": "1h"}, "has no deletions"),
        ({"records": {"protobuf_message": "a.B"}}, "set both or neither"),
        ({"key_by": "op"}, "cannot be key_by"),
        ({"changelog": True}, "has a changelog"),
    ],
)
def test_invalid_settings_are_refused(overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        build_config(**overrides)


def test_environment_variable_holds_conditions_as_json(monkeypatch, tmp_path):
    (path := tmp_path / "streamproc.toml").write_text('name = "t"\npoints.dim = 2')
    monkeypatch.setenv("STREAMPROC_RECORDS_WHERE", '{"status": "open"}')
    assert load_config(path).records.where == {"status": ["open"]}
    monkeypatch.setenv("STREAMPROC_RECORDS_WHERE", "status=open")
    with pytest.raises(ConfigError, match="STREAMPROC_RECORDS_WHERE must be a JSON object"):
        load_config(path)


def test_fingerprint_follows_the_meaning_of_the_settings():
    def compute_fingerprint(**overrides):
        return build_config(mode="table", **overrides).compute_fingerprint()

    variants = [{}, {"key_by": "a"}, {"window": "1h"}, {"window": "1h", "records": {"timestamp": "a"}}]
    variants += [{"records": {name: {"a": value}}} for name in ("where", "delete_when") for value in (1, 2)]
    assert len({compute_fingerprint(**variant) for variant in variants}) == len(variants)
    assert compute_fingerprint(window="1h", changelog=True) == compute_fingerprint(window="2h")
    assert compute_fingerprint(records={"where": {"a.b": [1, 2], "c": "x"}}) == compute_fingerprint(
        records={"where": {"c": ["x"], "a": {"b": [2.0, 1]}}}
    )
    resized = build_config({"dim": 2, "max_k": 50, "scale": [1, 2]})
    assert resized.compute_record_fingerprint() == build_config().compute_record_fingerprint()
