"""The keys, timestamps and rule fields that the client writes, as the worker's decoder and the schema read them."""

import json
from datetime import UTC, datetime

import jsonschema
import pandas as pd
import pytest

from streamproc.batches import Operation, RecordBatch
from streamproc.client.validation import EventBuilder
from streamproc.client.writer import encode_keyed_records
from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.pipeline.decoders.arrow import write_frames
from streamproc.pipeline.decoders.columns import build_table
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.schemas import schema

TIME = datetime(2027, 1, 8, 10, tzinfo=UTC)
FRAME = pd.DataFrame(
    {
        "id": [1, 2],
        "x": [1.0, 9.0],
        "y": [2.0, 2.0],
        "to.city": ["a", "b"],
        "ts": [TIME] * 2,
        "status": "open",
    }
)


def make_stream_config(mode, **records):
    settings = {
        "name": "s",
        "mode": mode,
        "window": "1h",
        "key_by": "to.city",
        "points": {"columns": ["x", "y"]},
    }
    return make_config(settings | {"records": {"timestamp": "ts"} | records})


@pytest.mark.parametrize("mode", ["window", "table"])
def test_worker_decodes_what_the_client_writes(mode):
    config = make_stream_config(mode, where={"status": "open", "x": {"max": 5}})
    events = EventBuilder(config).build_insertions(FRAME, None, None, None)
    if mode == "table":
        values = [value for _, value in encode_keyed_records(events, config)]
    else:
        values = [frame for _, frame in write_frames(build_table(events, config))]
    ((decoded, *_),) = create_decoder(config).decode_batch(RecordBatch(values)).parts
    assert decoded.points[0].tolist() == [1, 2] and decoded.partition_keys[0].as_py() == "a"
    assert decoded.timestamps.tolist() == [1000 * TIME.timestamp()] * 2
    is_excluded = decoded.match_operation(Operation.DELETE) if mode == "table" else decoded.is_skipped
    assert is_excluded.tolist() == [False, True]


def test_event_schema_requires_key_and_timestamp():
    config = make_stream_config("table")
    events = EventBuilder(config).build_insertions([[1, 2]], [1], None, None, "a", "2027-01-08T10:00:00Z")
    ((_, value),) = encode_keyed_records(events, config)
    event, validator = json.loads(value), jsonschema.Draft202012Validator(schema("event", config))
    assert event == {"id": 1, "to": {"city": "a"}, "ts": "2027-01-08T10:00:00Z", "x": 1, "y": 2}
    assert validator.is_valid(event)
    assert not validator.is_valid(event | {"to": {}}) and not validator.is_valid(event | {"ts": None})


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="to.city"), "give keys=, or a column `to.city`"),
        (FRAME.assign(**{"to.city": ["a", None]}), "row 1: .*key"),
        (FRAME.assign(**{"to.city": "a" * 2000}), "row 0: the key has 2,000 bytes"),
        (FRAME.drop(columns="ts"), "give timestamps=, or a column `ts`"),
        (FRAME.assign(ts="yesterday"), "row 0: the timestamp `ts` holds 'yesterday'"),
        (FRAME.drop(columns="status"), "exclude every row without the field `status`"),
    ],
)
def test_missing_or_invalid_field_is_rejected_before_sending(frame, message):
    builder = EventBuilder(make_stream_config("table", where={"status": "open"}))
    with pytest.raises(UserError, match=message):
        builder.build_insertions(frame, None, None, None)
