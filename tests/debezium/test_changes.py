"""Records captured from a real connector (see capture.py), applied to a table."""

import struct
from base64 import b64encode
from decimal import Decimal

import pytest

from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.debezium import TableTruncatedError, decode_changes
from tests.debezium.helpers import (
    XY,
    apply_changes,
    build_config,
    build_sketch_bytes,
    encode_json,
    load_fixture,
)

SHOPS = {1: [12.34, 5.61], 4: [7, 8], 2**53 + 1: [1, 2]}
PLACEHOLDER = "__debezium_unavailable_value"


def decode_row(after, points):
    """Return the events of one update whose row is `after`, as an Avro deserialiser would give it."""
    return decode_changes([{"op": "u", "after": after}], [{"id": 1}], lambda: [None], build_config(points))[
        0
    ].events


@pytest.mark.parametrize("encoding", ["wrapped", "bare", "strings", "flat", "flat_doubles"])
@pytest.mark.parametrize(
    "points",
    [
        XY,
        {"columns": ["x", "loose"]},
        {"columns": ["doc.at.x", "doc.at.y"]},
        {"columns": ["geom.x", "spot.y"], "dtype": "float32"},
        {"vector": "v", "dim": 2},
        {"vector": "h", "dim": 2, "dtype": "float16"},
        {"vector": "geom", "dim": 2, "dtype": "float32"},
        {"vector": "geog", "dim": 2, "dtype": "float32", "metric": "haversine"},
    ],
    ids=str,
)
def test_every_encoding_gives_the_table(encoding, points):
    assert apply_changes(load_fixture(f"shops-{encoding}"), points) == (build_sketch_bytes(SHOPS, points), [])


@pytest.mark.parametrize("encoding", ["wrapped", "flat", "flat_doubles"])
@pytest.mark.parametrize("points", [{"columns": ["price", "y"]}, {"vector": "pair", "dim": 2}], ids=str)
def test_decimals(encoding, points):
    pairs = load_fixture(f"shops-{encoding}")
    assert apply_changes(pairs[:2], points) == (
        build_sketch_bytes({1: [12.34, 5.61], 2: [-12.34, 0.5]}, points),
        [],
    )


def test_decimals_as_strings():
    points = {"columns": ["price", "loose"]}
    assert apply_changes(load_fixture("shops-strings"), points) == (build_sketch_bytes(SHOPS, points), [])


def test_binary_decimal_without_a_scale_is_rejected():
    points = {"columns": ["price", "y"]}
    sketch, reasons = apply_changes(load_fixture("shops-bare"), points)
    assert sketch == build_sketch_bytes({}, points)
    assert len(reasons) == 6 and all("decimal.handling.mode=double" in reason for reason in reasons)
    for value in ("1234", "1e10"):
        assert "scale" in apply_changes([({"id": 1}, {"x": value, "y": 1})], XY)[1][0]
    assert "scale" in decode_row({"x": b"\x04\xd2", "y": 1}, XY).value_errors[0]


def test_values_from_avro():
    row = {"x": Decimal("-12.34"), "y": {"scale": 2, "value": b"\x04\xd2"}}
    assert decode_row(row, XY).points.tolist() == [[-12.34, 12.34]]


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_repeats_and_compaction_change_nothing(batch_size):
    pairs = load_fixture("shops-wrapped")
    compacted = list({encode_json(key): (key, value) for key, value in pairs}.values())
    no_tombstones = [pair for pair in pairs if pair[1]]
    for log in (pairs + pairs[2:], pairs + pairs, compacted, no_tombstones):
        assert apply_changes(log, XY, batch_size) == (build_sketch_bytes(SHOPS, XY), [])


def test_key_only_delete_does_not_remove_the_origin():
    origin = [{"id": 77}, {"op": "c", "after": {"id": 77, "x": 0.0, "y": 0.0}}]
    assert apply_changes([origin, *load_fixture("shops-bare")], XY) == (
        build_sketch_bytes(SHOPS | {77: [0, 0]}, XY),
        [],
    )


def test_without_keys_the_id_is_a_field():
    pairs = [(None, value) for _, value in load_fixture("shops-bare") if value]
    assert apply_changes(pairs, XY) == (build_sketch_bytes(SHOPS, XY), [])
    moved = (None, {"op": "u", "before": {"id": 4}, "after": {"id": 5, "x": 7, "y": 8}})
    assert apply_changes([*pairs[-1:], moved], XY) == (build_sketch_bytes({5: [7, 8]}, XY), [])
    assert "no key or `sku`" in apply_changes(pairs[:1], XY, id="sku")[1][0]


def test_id_outside_the_replica_identity_is_not_read_as_zero():
    delete = ({"id": 1}, {"op": "d", "before": {"id": 1, "sku": 0}})
    assert "replica identity" in apply_changes([delete], XY, id="sku", id_from="field")[1][0]


def test_composite_keys_and_nulls():
    a1, b1 = '{"number":"1","town":"a"}', '{"number":"1","town":"b"}'
    sketch, reasons = apply_changes(load_fixture("visits-bare"), XY)
    assert sketch == build_sketch_bytes({a1: [1, 1]}, XY) and len(reasons) == 1
    filled = XY | {"fill": [0, -1]}
    assert apply_changes(load_fixture("visits-bare"), filled) == (
        build_sketch_bytes({a1: [1, 1], b1: [3, -1]}, filled),
        [],
    )
    assert apply_changes(load_fixture("visits-wrapped")[:5], XY) == apply_changes(
        load_fixture("visits-bare")[:5], XY
    )


def test_misspelled_column_is_not_filled():
    assert (
        "`z` is not a column"
        in decode_row({"x": 1, "y": 2}, {"columns": ["x", "z"], "fill": [0, 0]}).value_errors[0]
    )


def test_weights_and_groups():
    points = XY | {"weight": "stock", "group": "kind"}
    expected = build_sketch_bytes(SHOPS, points, weights=[4, 3, 3], groups=["kiosk"] * 3)
    assert apply_changes(load_fixture("shops-wrapped"), points) == (expected, [])


@pytest.mark.parametrize("encoding", ["wrapped", "bare", "flat"])
@pytest.mark.parametrize("column", ["ints", "doc"])
def test_placeholder_keeps_the_old_point(encoding, column):
    points, pairs = {"vector": column, "dim": 600}, load_fixture(f"toasted-{encoding}")
    assert apply_changes(pairs[:2], points, batch_size=1) == (
        build_sketch_bytes({1: [1234] * 600}, points),
        [],
    )
    sketch, reasons = apply_changes(pairs, points)  # the key changes, and the new key has no point to keep
    assert sketch == build_sketch_bytes({}, points) and len(reasons) == 1


@pytest.mark.parametrize(
    "value",
    [
        PLACEHOLDER,
        PLACEHOLDER.encode(),
        b64encode(PLACEHOLDER.encode()).decode(),
        [PLACEHOLDER],
        [float(byte) for byte in PLACEHOLDER.encode()],
        {PLACEHOLDER: PLACEHOLDER},
        {"wkb": struct.pack("<BIIdd", 1, 0x20000001, 4326, -99999999, -99999999)},
        {"wkb": struct.pack("<BIIdd", 1, 0x20000001, 4326, 179.999999, 89.999999)},
    ],
)
def test_each_encoding_of_the_placeholder(value):
    assert decode_row({"v": value}, {"vector": "v", "dim": 28}).keep.tolist() == [[True] * 28]
    row = decode_row({"v": value, "y": 2}, {"columns": ["v.x", "y"]})
    assert row.keep.tolist() == [[True, False]] and row.points[0, 1] == 2


def test_unchanged_pgvector_arrives_as_null():
    points = {"vector": "v", "dim": 600}
    sketch, reasons = apply_changes(load_fixture("vectors-bare"), points)
    assert sketch == build_sketch_bytes({1: [1] * 600}, points)
    assert (
        "may be stale" in reasons[0]
        and "REPLICA IDENTITY FULL" in reasons[0]
        and "has no value" in reasons[1]
    )
    complete = load_fixture("whole_vectors-bare")
    assert apply_changes(complete[:-1], points) == (build_sketch_bytes({2: [1] * 600}, points), [])
    assert apply_changes(complete, points) == (build_sketch_bytes({}, points), ["`v` has no value"])


def build_null_update(before=None, source=None, schema=None, **others):
    value = {"op": "u", "before": before, "after": {"id": 1, "v": None, **others}, "source": source or {}}
    fields = [{"field": "op"}, {"field": "after", "fields": [{"field": "v", **(schema or {})}]}]
    return {"schema": {"fields": fields}, "payload": value} if schema else value


PGVECTOR = {"type": "array", "name": "io.debezium.data.DoubleVector", "items": {"type": "double"}}


@pytest.mark.parametrize(
    ("dim", "value", "is_null"),
    [
        (600, build_null_update(source={"connector": "postgresql"}), False),
        (600, build_null_update(source={"connector": "mysql"}), True),
        (600, {"id": 1, "v": None}, False),
        (600, {"id": 1, "v": None, "__connector": "mysql"}, True),
        (600, {"id": 1, "v": None, "__op": "c"}, True),
        (600, build_null_update(before={"id": 1, "v": None, "n": 1}, n=2), True),
        (600, build_null_update(before={"id": 1, "v": None, "n": None}, n=2), False),
        (600, build_null_update(schema={"type": "string"}), True),
        (600, build_null_update(schema={"type": "array", "items": {"type": "int32"}}), True),
        (384, build_null_update(schema=PGVECTOR), False),
        (64, build_null_update(schema=PGVECTOR, text="a" * 200), True),
        (32, build_null_update(text="a" * 9000), True),
        (8, build_null_update(**{f"text{i}": "a" * 60 for i in range(40)}), False),
    ],
)
def test_null_removes_the_point_unless_it_may_mean_unchanged(dim, value, is_null):
    points = {"vector": "v", "dim": dim}
    sketch, [reason] = apply_changes([({"id": 1}, {"v": [1] * dim}), ({"id": 1}, value)], points)
    assert sketch == build_sketch_bytes({} if is_null else {1: [1] * dim}, points)
    assert ("has no value" if is_null else "may be stale") in reason


@pytest.mark.parametrize(
    ("wkb", "point"),
    [
        (struct.pack(">BIdd", 0, 1, 1, 2), [1, 2]),
        (struct.pack("<BIddd", 1, 0x40000001, 1, 2, 3), [1, 2]),
        (struct.pack("<BIIddd", 1, 0xA0000001, 4326, 1, 2, 3), [1, 2, 3]),
        (struct.pack("<BIdddd", 1, 3001, 1, 2, 3, 4), [1, 2, 3]),
    ],
)
def test_wkb_point_variants(wkb, point):
    assert decode_row({"g": {"wkb": wkb}}, {"vector": "g", "dim": len(point)}).points.tolist() == [point]


@pytest.mark.parametrize(
    ("wkb", "cause"),
    [
        (struct.pack("<BIIdddd", 1, 2, 2, 1, 2, 3, 4), "not a point"),
        (struct.pack("<BIdd", 1, 1, float("nan"), float("nan")), "no value"),
        (b"\x01\x01", "not well-known binary"),
    ],
)
def test_invalid_geometries_are_rejected(wkb, cause):
    assert cause in decode_row({"g": {"wkb": wkb}}, {"vector": "g", "dim": 2}).value_errors[0]


def test_records_that_change_no_row():
    others = [
        {"ts_ms": 1},
        {"schema": {"type": "struct"}, "payload": {"ts_ms": 1}},
        {"source": {}, "databaseName": "shop", "ddl": "ALTER TABLE t", "tableChanges": []},
        {"status": "BEGIN", "id": "1:2", "event_count": None, "data_collections": None},
        {"op": "m", "source": {}, "message": {}},
    ]
    assert apply_changes([({"serverName": "s"}, other) for other in others], XY) == (
        build_sketch_bytes({}, XY),
        [],
    )


def test_invalid_record_removes_only_its_own_point():
    pairs = load_fixture("shops-wrapped")
    complete = encode_json(pairs[0][1])
    invalid = [
        b"",
        b"\xff",
        b"[1]",
        b"[" * 100_000,
        complete[:-9] + b"}",
        {"op": "x", "after": {}},
        {"op": "u", "after": 3},
    ]
    invalid += [
        {"x": [], "y": 1},
        {"x": 10**400, "y": 1},
        {"x": "NaN", "y": 1},
        {"x": {"scale": 10**9, "value": "AQ=="}},
    ]
    sketch, reasons = apply_changes(pairs + [({"id": 4}, value) for value in invalid], XY)
    assert sketch == build_sketch_bytes({id: point for id, point in SHOPS.items() if id != 4}, XY)
    assert len(reasons) == len(invalid)


def test_schema_change_within_a_batch():
    key, value = load_fixture("shops-wrapped")[0]
    rescaled = encode_json(value).replace(b'"scale":"2"', b'"scale":"1"')
    values, config = [encode_json(value), rescaled, encode_json(value)], build_config({"columns": ["price"]})
    part, _ = decode_changes(values, [key] * 3, lambda: [None] * 3, config)
    assert part.events.points.tolist() == [[12.34], [123.4], [12.34]]


def test_unordered_truncate_raises():
    pairs = load_fixture("whole-bare")
    with pytest.raises(TableTruncatedError, match=r"topic\.prefix") as raised:
        apply_changes(pairs, XY)
    assert raised.value.index == len(pairs) - 1


def test_only_table_mode_takes_debezium():
    with pytest.raises(UserError, match="twice"):
        make_config({"name": "s", "points": XY, "mode": "events", "records": {"format": "debezium"}})


MONGO_SHOPS = {"01" * 12: [1.5, 2], 2**53 + 1: [3, 1200], 7: [5, 6.5], '"north"': [7, 8]}


@pytest.mark.parametrize("encoding", ["wrapped", "bare"])
@pytest.mark.parametrize(
    "points", [XY, {"vector": "location", "dim": 2}, {"vector": "location.coordinates", "dim": 2}], ids=str
)
def test_mongodb_documents(encoding, points):
    records = load_fixture(f"shops-mongo_{encoding}")
    assert apply_changes(records, points) == (build_sketch_bytes(MONGO_SHOPS, points), [])


def test_mongodb_absent_field_is_null():
    points = {"columns": ["x", "z"], "fill": [0, -1], "weight": "stock", "group": "kind"}
    rows = {row_id: [x, -1] for row_id, (x, _) in MONGO_SHOPS.items()}
    expected = build_sketch_bytes(rows, points, weights=[3] * 4, groups=["", "00" * 12, "", ""])
    assert apply_changes(load_fixture("shops-mongo_bare"), points) == (expected, [])
    _, reasons = apply_changes(load_fixture("shops-mongo_bare")[:1], {"columns": ["lon"], "fill": [0]})
    assert "`lon` is missing" in reasons[0]


def test_mongodb_update_without_a_document_names_the_setting():
    update = {"op": "u", "after": None, "updateDescription": {}, "source": {"connector": "mongodb"}}
    assert "capture.mode" in apply_changes([({"id": "7"}, update)], XY)[1][0]
