"""Rules, partition keys and timestamps on change records that real MySQL and MongoDB connectors wrote."""

import pytest

from streamproc.config import make_config
from streamproc.pipeline.decoders.dispatch import create_decoder
from tests.debezium.helpers import XY, apply_changes, build_records, build_sketch_bytes, load_fixture

MYSQL_ORDERS = {1: [1.5, 2], 2: [-3.25, 4.5], 3: [5, 6]}
MYSQL_ENCODINGS = pytest.mark.parametrize("encoding", ["wrapped", "bare"])


def decode_events(pairs, timestamp, key_by):
    records = {"format": "debezium", "timestamp": timestamp}
    config = make_config({"name": "s", "points": XY, "window": "1h", "key_by": key_by, "records": records})
    (part,) = create_decoder(config).decode_batch(build_records(pairs)).parts
    assert part.events.errors is None
    return part.events


@MYSQL_ENCODINGS
@pytest.mark.parametrize(
    "points", [XY, {"vector": "location", "dim": 2}, {"columns": ["document.x", "document.y"]}]
)
def test_mysql_rows(encoding, points):
    records = load_fixture(f"orders-mysql_{encoding}")
    assert apply_changes(records, points) == (build_sketch_bytes(MYSQL_ORDERS, points), [])


@MYSQL_ENCODINGS
@pytest.mark.parametrize(
    ("rules", "live_ids"),
    [
        ({"where": {"status": "created"}}, [1, 2]),
        ({"delete_when": {"is_test": True}}, [1, 3]),
        ({"where": {"x": {"max": 1.5}, "source.table": "orders"}}, [1, 2]),
    ],
)
def test_rules_select_mysql_rows(encoding, rules, live_ids):
    expected = build_sketch_bytes({row_id: MYSQL_ORDERS[row_id] for row_id in live_ids}, XY)
    assert apply_changes(load_fixture(f"orders-mysql_{encoding}"), XY, **rules) == (expected, [])


@MYSQL_ENCODINGS
@pytest.mark.parametrize("column", ["local_time", "zoned_time"])
def test_mysql_times_and_old_keys(encoding, column):
    events = decode_events(load_fixture(f"orders-mysql_{encoding}"), column, "city")
    assert events.timestamps.tolist() == [1_799_402_400_123] * 6 + [
        0,
        0,
    ]  # a delete has the Kafka record's time
    assert events.partition_keys.to_pylist()[3:5] == ["Ulm", "Bonn"]
    assert events.old_partition_keys.to_pylist()[3:5] == ["Ulm", "Ulm"]


def test_misspelled_rule_column_is_rejected():
    _, reasons = apply_changes(load_fixture("orders-mysql_bare")[:1], XY, where={"state": "created"})
    assert len(reasons) == 1 and "`state` is not a column" in reasons[0]


def test_excluded_row_needs_no_vector():
    points = {"vector": "embedding", "dim": 512}
    update = {"op": "u", "after": {"id": 1, "embedding": None, "status": "archived"}}
    assert apply_changes([({"id": 1}, update)], points, where={"status": "archived"})[1]
    assert apply_changes([({"id": 1}, update)], points, where={"status": "open"})[1] == []


def test_mongodb_extended_json():
    records = load_fixture("shops-mongo_bare")
    expected = build_sketch_bytes({7: [5, 6.5], '"north"': [7, 8]}, XY)
    assert apply_changes(records, XY, where={"stock": 3, "x": {"min": 4}}) == (expected, [])
    change = {"op": "c", "after": '{"x": 1, "y": 2, "at": {"$date": 1799402400123}, "shop": {"$oid": "ab"}}'}
    events = decode_events([({"id": 1}, change)], "at", "shop")
    assert (events.timestamps.tolist(), events.partition_keys.to_pylist()) == ([1_799_402_400_123], ["ab"])
