"""In table mode an id's point depends on its last record alone, for any records and any batch size."""

import json
import random

import pytest

from tests.inputs.helpers import apply_log

IDS = [*range(-2, 25), 2**63, 2**64 + 1, "007", "-0", "a", "é", " 1", '{"a', "x" * 300]
KEY_TEMPLATES = ["{}", '{{"sku": {}}}', '{{"schema": null, "payload": {{"sku": {}}}}}']
UNUSUAL_VALUES = [
    None,
    True,
    0,
    -1,
    0.5,
    1e39,
    1e300,
    10**400,
    "",
    "text",
    "12.5",
    "g" * 5000,
    [],
    [0, 0],
    [1],
    {},
]
UNUSUAL_VALUES += [
    [None, 1],
    [None, None],
    [1, "2"],
    [1e300, 1],
    {"y": None},
    {"y": "a"},
    {"scale": 1, "value": "AQ=="},
]
MALFORMED_RECORDS = [
    b"",
    b" ",
    b"null",
    b"[]",
    b"7",
    b"{}",
    b"\xff",
    b"\0\0\0\0\1",
    b"[" * 5000,
    b'{"x": NaN}',
]
POINTS = [
    {"dim": 2},
    {"vector": "v", "dim": 2, "metric": "cosine", "dtype": "float32", "group": "sku"},
    {"columns": ["x", "at.y"], "weight": "w", "group": "g", "fill": [1, 1], "metric": "haversine"},
    {"columns": ["x", "w"], "weight": "w", "delta": 50},
]


def generate_record(rng, id_, format):
    """Return a value, and whether the id then has a point, or None if that depends on the settings."""
    x, case = rng.randint(1, 50), rng.randrange(10)
    row = {
        "sku": id_,
        "point": [x, 1],
        "v": [1, x],
        "x": x,
        "at": {"y": 2},
        "w": x,
        "g": [None, 3, "a"][x % 3],
    }
    ops = ["c", "r", "u"] if format == "debezium" else ["insert", "Update", "upsert", None]
    op, has_point = rng.choice(ops), True
    if case == 0:
        return rng.choice([None, None, *MALFORMED_RECORDS]), False
    if case == 1:
        op, has_point = rng.choice(["d", "delete", "other", 5]), False
    if case in (1, 2, 3, 4):
        row[rng.choice(list(row))], has_point = rng.choice(UNUSUAL_VALUES), has_point and None
    if case == 5:
        del row[rng.choice(list(row))]
        has_point = None
    value = row | {"op": op}
    if format == "debezium":
        envelope = {"op": op, "before": rng.choice([None, row]), "after": row, "source": {}}
        value = rng.choice([envelope, row | {"__op": op}])
        value = rng.choice([value, {"schema": {"type": "struct"}, "payload": value}])
    text = json.dumps(value, separators=(",", ":")).encode()
    return (text[: rng.randrange(len(text))], False) if case == 6 else (text, has_point)


@pytest.mark.parametrize("id_from", ["either", "key"])
@pytest.mark.parametrize("format", ["events", "debezium"])
@pytest.mark.parametrize("points", POINTS, ids=range(len(POINTS)))
def test_last_record_determines_the_point(points, format, id_from):
    rng = random.Random(f"{points}{format}{id_from}")
    keys = {id_: rng.choice(KEY_TEMPLATES).format(json.dumps(id_)).encode() for id_ in IDS}
    generated = [(keys[id_], *generate_record(rng, id_, format)) for id_ in rng.choices(IDS, k=600)]

    def apply_generated(records, batch_size=1000):
        log = [(key, value) for key, value, _ in records]
        return apply_log(
            log, points, batch_size=batch_size, records={"format": format, "id": "sku", "id_from": id_from}
        )

    assert apply_generated(generated, 7) == apply_generated(generated)
    for end in range(60, 601, 60):
        last = list({entry[0]: entry for entry in generated[:end]}.values())
        assert apply_generated(last)[0] == apply_generated(generated[:end])[0]
    certain = [entry for entry in generated if entry[2] is not None]
    assert (
        apply_generated(certain)[0].count
        == sum({key: has_point for key, _, has_point in certain}.values())
        > 0
    )
