import itertools
import json

import msgspec
import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from sketches import Sketch
from streamproc import protocol, schemas
from streamproc.batches import RecordBatch
from streamproc.cli import main
from streamproc.config import make_config
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import derive_table_changes
from streamproc.pipeline.modes.events import apply_records
from streamproc.protocol import Label


def is_valid(name, record):
    return Draft202012Validator(schemas.schema(name)).is_valid(record)


@pytest.mark.parametrize("name", schemas.NAMES)
def test_command_prints_a_valid_schema(name):
    printed = json.loads(CliRunner().invoke(main, ["schema", name], catch_exceptions=False).stdout)
    Draft202012Validator.check_schema(printed)
    assert not Draft202012Validator(printed).is_valid({})


def is_accepted(config, sketch, event):
    records = RecordBatch([json.dumps(event).encode()])
    if not config.mode_traits.requires_ids:
        return not apply_records(sketch, records, config)
    parts, rejects = create_decoder(config).decode_batch(records)
    errors = [derive_table_changes(part.events, config.points, sketch.problems)[1] for part in parts]
    return not rejects and not any(errors)


@pytest.mark.parametrize("mode", [{}, {"mode": "table"}, {"mode": "window", "window": "1h"}])
@pytest.mark.parametrize(
    "points",
    [
        {"dim": 2},
        {"columns": ["x", "at.y"]},
        {"columns": ["x", "y"], "fill": [0, 0]},
        {"dim": 2, "weight": "w"},
    ],
)
def test_event_schema_agrees_with_the_worker(mode, points):
    config = make_config({"name": "s", "points": points} | mode)
    sketch = Sketch(**config.get_sketch_options())
    validator = Draft202012Validator(schemas.schema("event", config))
    coordinate_fields = [
        {},
        {"point": [1, 2]},
        {"point": [1, 2], "w": 2},
        {"point": [1, 2], "w": -1},
        {"point": [1]},
    ]
    coordinate_fields += [
        {"x": 1},
        {"x": 1, "at": {"y": 2}},
        {"x": 1, "at.y": 2},
        {"x": "1", "at.y": 2},
        {"point": [1, "2"]},
    ]
    outcomes = set()
    for coordinates, op, id_ in itertools.product(
        coordinate_fields, [None, "DELETE", "update", "upsert", "drop"], [1, "a", [1]]
    ):
        old = [3, 4] if "dim" in points else {"x": 3, "at.y": 4}
        for old_field in ({}, {"old": old}):
            event = coordinates | old_field | {"op": op, "id": id_}
            outcomes.add(outcome := is_accepted(config, sketch, event))
            assert validator.is_valid(event) == outcome, event
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"k": "auto"},
        {"k": 0},
        {"k": "many"},
        {"kk": 1},
        {"curve": [1, 3]},
        {"curve": [1]},
        {"offsets": {"0": 3}},
    ],
)
def test_query_schema_agrees_with_the_worker(fields):
    query = {"request_id": "r"} | fields
    if is_valid("query", query):
        assert protocol.decode_query(json.dumps(query).encode()).request_id == "r"
    else:
        with pytest.raises(protocol.BadQuery):
            protocol.decode_query(json.dumps(query).encode())


def test_label_schema():
    label = json.loads(msgspec.json.encode(Label("a", 3, 0.5, 1, 0, 17)))
    assert is_valid("label", label)
    assert not is_valid("label", label | {"cluster": "3"})
