"""The structs that parse usual change records give the same events as the parser of single records."""

import random
from dataclasses import fields

import numpy as np
import pytest

from streamproc.batches import EventBatch, Operation
from streamproc.config import make_config
from streamproc.pipeline.decoders import debezium
from streamproc.pipeline.decoders.debezium_typed import parse_typed_changes
from streamproc.pipeline.decoders.fields import convert_key_to_id, convert_keys_to_ids
from tests.debezium.helpers import XY, build_records, encode_json, load_fixture

UNUSUAL_VALUES = [
    None,
    3,
    -0.5,
    True,
    "7",
    "",
    "kiosk",
    "__debezium_unavailable_value",
    [1, 2],
    [1.5],
    {},
    2**70,
]
KEYS = [
    {"id": 1},
    {"id": "a"},
    {"id": ""},
    {"id": None},
    {"id": 2**70},
    {"id": 1, "n": 2},
    {"id": 1.5},
    b"x",
    None,
]
SETTINGS = [
    {"points": XY},
    {"points": {"vector": "v", "dim": 2}},
    {"points": {"columns": ["x"], "weight": "stock", "group": "kind"}},
    {"points": XY, "key_by": "kind", "records": {"where": {"stock": {"min": 1}}}},
    {"points": XY, "records": {"where": {"price": {"min": 1}}}},
]


def generate_pairs(seed):
    rng, pairs = random.Random(seed), load_fixture("shops-bare") + load_fixture("shops-wrapped")
    for key, value in pairs:
        envelope = value and value.get("payload", value)
        if envelope and rng.random() < 0.5:
            for row in filter(None, (envelope["before"], envelope["after"])):
                row[rng.choice(["x", "v", "kind", "stock"])] = rng.choice(UNUSUAL_VALUES)
        yield (rng.choice(KEYS) if rng.random() < 0.1 else key), value


def describe_changes(records, config):
    """Return each column as a list. The coordinates of a deletion have no meaning."""
    (events, record_indices, _), rejects = debezium.decode_changes(
        records.values, records.keys, lambda: records.headers, config
    )
    columns = {field.name: getattr(events, field.name) for field in fields(EventBatch)}
    columns["points"] = events.points[~events.match_operation(Operation.DELETE)]
    columns["groups"] = events.groups and events.groups.cast("large_string").fill_null("")
    texts = {name: repr(column.tolist()) for name, column in columns.items() if column is not None}
    return texts, record_indices.tolist(), rejects


@pytest.mark.parametrize("settings", SETTINGS)
def test_typed_and_general_parsing_agree(settings, monkeypatch):
    records_settings = settings.get("records", {}) | {"format": "debezium"}
    config = make_config({"name": "s", **settings, "records": records_settings})
    batches = [build_records(list(generate_pairs(seed))[:: 1 if seed % 2 else -1]) for seed in range(12)]
    assert all(len(parse_typed_changes(each.values, each.keys, config).part.events) for each in batches)
    typed = [describe_changes(records, config) for records in batches]
    monkeypatch.setattr(debezium, "parse_typed_changes", lambda *_: None)
    assert typed == [describe_changes(records, config) for records in batches]


def test_key_gives_the_same_id_after_any_first_key():
    wrapped_keys = [{"schema": {}, "payload": key} for key in KEYS if not isinstance(key, bytes)]
    keys = [*map(encode_json, KEYS + wrapped_keys), b'{"schema":{},"payload":{"id":1},"n":{}}', b'{"id":']
    for shift in range(len(keys)):
        rotated = np.roll(np.array(keys, object), shift).tolist()
        assert convert_keys_to_ids(rotated).to_pylist() == list(map(convert_key_to_id, rotated))
