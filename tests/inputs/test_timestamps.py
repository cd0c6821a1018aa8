"""Event times, as producers write them."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from streamproc.batches import NO_TIMESTAMP, RecordBatch
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.field_values import build_field_column
from streamproc.pipeline.events.operations import create_row_validator, derive_table_changes
from streamproc.pipeline.events.timestamps import parse_timestamps
from tests.inputs.helpers import build_config, encode_event, encode_frame

TIME = datetime(2027, 1, 8, 10, 0, 0, 123_000, UTC)
MILLISECONDS = 1_799_402_400_123
SPELLINGS = [
    "2027-01-08T10:00:00.123Z",
    "2027-01-08T10:00:00.123999999Z",
    "2027-01-08t10:00:00.123z",
    "2027-01-08 10:00:00.123",
    "2027-01-08 10:00:00,123",
    "2027-01-08 11:00:00.123+01",
    "2027-01-08T04:30:00.123-0530",
    "2027-01-08T11:00:00.123+01:00[Europe/Berlin]",
    "2027-01-08 11:00:00.123 +0100 CET",
    "2027-01-08 11:00:00.123 +0100",
    " 2027-01-08 10:00:00.123 UTC",
    "20270108T100000.123Z",
    MILLISECONDS / 1000,
    MILLISECONDS,
    float(MILLISECONDS),
    MILLISECONDS * 1000 + 999,
    MILLISECONDS * 10**6,
    str(MILLISECONDS),
    "1799402400.123",
    Decimal("1799402400.123000000"),
    {"seconds": 1_799_402_400, "nanos": 123_000_000},
    TIME,
    TIME.replace(tzinfo=None),
]
UNREADABLE = [
    None,
    "",
    "yesterday",
    "20270108",
    20270108100000,
    "08/01/2027",
    "2027-02-30",
    "0001-01-01T00:00:00Z",
    -5,
    1e30,
    True,
    [1],
    {},
]


def parse_values(values):
    return parse_timestamps(build_field_column(values)).tolist()


def test_formats_parse_individually_and_in_a_mixed_batch():
    values, expected = (
        SPELLINGS + UNREADABLE,
        [MILLISECONDS] * len(SPELLINGS) + [NO_TIMESTAMP] * len(UNREADABLE),
    )
    assert [parse_values([value])[0] for value in values] == expected
    assert parse_values(values) == expected


def test_dates_and_distant_times_parse():
    midnight = 1_799_366_400_000
    assert parse_values(["2027-01-08", date(2027, 1, 8), midnight // 1000]) == [midnight] * 3
    assert parse_timestamps(pa.array([date(2027, 1, 8), None])).tolist() == [midnight, NO_TIMESTAMP]
    assert parse_values(["9999-12-31T23:59:59Z"]) == [253_402_300_799_000]


@pytest.mark.parametrize("time_type", [pa.timestamp("ms"), pa.timestamp("ns", "Asia/Tokyo")])
def test_frame_has_arrow_timestamps(time_type):
    config = build_config(mode="window", window="1h", records={"timestamp": "at.ts"})
    frame = encode_frame({"point": [[1, 2]], "at": pa.array([{"ts": TIME}], pa.struct({"ts": time_type}))})
    (part,) = create_decoder(config).decode_batch(RecordBatch([frame])).parts
    assert part.events.timestamps.tolist() == [MILLISECONDS]


def test_default_is_the_timestamp_of_the_kafka_record():
    values = [
        encode_event(id=1, point=[1, 2]),
        b"{",
        encode_frame({"id": [1, 2], "point": [[1, 2]] * 2}),
        None,
    ]
    records = RecordBatch(values, [b"1", b"1", None, b"1"], timestamps=[10, 20, 30, 40])
    parts = create_decoder(build_config(mode="table", window="5m")).decode_batch(records).parts
    assert [time for part in parts for time in part.events.timestamps] == [10, 20, 30, 30, 40]


def test_record_without_a_readable_timestamp_is_rejected_and_changes_nothing():
    config = build_config(mode="table", window="5m", records={"timestamp": "ts"})
    values = [encode_event(point=[1, 2], **fields) for fields in ({"ts": MILLISECONDS}, {}, {"ts": "soon"})]
    (part,) = (
        create_decoder(config)
        .decode_batch(RecordBatch([*values, None], [b"1"] * 4, timestamps=[7] * 4))
        .parts
    )
    changes, errors = derive_table_changes(part.events, config.points, create_row_validator(config.points))
    assert changes.timestamps.tolist() == [MILLISECONDS, 7] and changes.deleted.tolist() == [False, True]
    assert "`ts` has no value" in errors[1] and "`ts` holds 'soon'" in errors[2]
