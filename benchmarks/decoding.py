"""The time to decode a record in each format, relative to a flat JSON record with the same fields."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from benchmarks.measuring import Options, Table, generate_mixture
from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.pipeline.decoders.dispatch import create_decoder

BATCH_SIZES = (500, 20_000)
RECORDS_PER_RUN = 20_000
START_MILLISECONDS = 1_800_000_000_000

type Row = dict[str, Any]


class RecordFormat(NamedTuple):
    name: str
    build_value: Callable[[Row, list[str]], object]  # from a flat row and the names of its coordinates
    column_prefix: str = ""
    is_debezium: bool = False
    is_wrapped: bool = False


def build_row(index: int, coordinates: dict[str, float]) -> Row:
    """Return an order with `coordinates` and the few other fields that such a record has."""
    status = ("created", "accepted")[index % 2]
    return {"id": index, "status": status, "ts": START_MILLISECONDS + index, **coordinates, "total": 18.5}


def nest_coordinates(row: Row, columns: list[str]) -> Row:
    """Return `row` with its `columns` moved into the object `pickup`."""
    others = {name: value for name, value in row.items() if name not in columns}
    return others | {"pickup": {name: row[name] for name in columns}}


def build_change(row: Row, _columns: list[str]) -> Row:
    """Return the envelope that the PostgreSQL connector writes for an update of `row`, or every tenth time a delete."""
    index, milliseconds = row["id"], row["ts"]
    times = {"ts_ms": milliseconds, "ts_us": milliseconds * 10**3, "ts_ns": milliseconds * 10**6}
    source = {
        "version": "3.8.0.Final",
        "connector": "postgresql",
        "name": "shop",
        **times,
        "snapshot": "false",
    }
    source |= {"db": "shop", "sequence": f'["{index}","{index + 1}"]', "schema": "public", "table": "orders"}
    source |= {"txId": index, "lsn": 36_000_000 + index, "xmin": None}
    before, after, op = (None, row, "u") if index % 10 else (row, None, "d")
    return {"before": before, "after": after, "source": source, "transaction": None, "op": op, **times}


def describe_schema(value: object) -> Row:
    """Return a Kafka Connect schema for `value`."""
    if isinstance(value, dict):
        fields = [describe_schema(item) | {"field": name} for name, item in value.items()]
        return {"type": "struct", "fields": fields, "optional": True}
    return {"type": {int: "int64", float: "double"}.get(type(value), "string"), "optional": True}


FORMATS = (
    RecordFormat("flat", lambda row, _: row),
    RecordFormat("nested", nest_coordinates, "pickup."),
    RecordFormat("flat, in Kafka Connect's wrapper", lambda row, _: row, is_wrapped=True),
    RecordFormat("Debezium", build_change, is_debezium=True),
    RecordFormat("Debezium, in the wrapper", build_change, is_debezium=True, is_wrapped=True),
)


def encode_values(values: list[Any], is_wrapped: bool) -> list[bytes]:
    schema = describe_schema(values[1])
    return [
        msgspec.json.encode({"schema": schema, "payload": each} if is_wrapped else each) for each in values
    ]


def prepare_decoding(record_format: RecordFormat, dim: int, batch_size: int) -> Callable[[], float]:
    """Return a function that decodes batches in `record_format`, and returns the CPU seconds for each record."""
    columns = [f"x{index}" for index in range(dim)]
    points = generate_mixture(batch_size, dim).astype(float).round(6).tolist()
    rows = [build_row(index, dict(zip(columns, point, strict=True))) for index, point in enumerate(points)]
    values = encode_values(
        [record_format.build_value(row, columns) for row in rows], record_format.is_wrapped
    )
    keys = encode_values([{"id": row["id"]} for row in rows], record_format.is_wrapped)
    settings: Row = {
        "name": "orders",
        "points": {"columns": [record_format.column_prefix + c for c in columns]},
    }
    if record_format.is_debezium:
        settings["records"] = {"format": "debezium"}
    decoder, batch_count = create_decoder(make_config(settings)), RECORDS_PER_RUN // batch_size

    def decode_batches() -> float:
        start = time.process_time()
        for _ in range(batch_count):
            parts, rejects = decoder.decode_batch(RecordBatch(values, keys))
            assert sum(len(part.events) for part in parts) == batch_size and not rejects
        return (time.process_time() - start) / (batch_count * batch_size)

    return decode_batches


def measure_tables(options: Options) -> Iterator[Table]:
    cases = [(dim, batch_size) for dim in (2, 16) for batch_size in BATCH_SIZES]
    rows: list[list[object]] = [[record_format.name] for record_format in FORMATS]
    for case in cases:
        runs = [prepare_decoding(record_format, *case) for record_format in FORMATS]
        rounds = [[run() for run in runs] for _ in range(2 if options.quick else 7)]
        seconds = list(map(min, zip(*rounds, strict=True)))
        for row, record_seconds in zip(rows, seconds, strict=True):
            row.append(f"{record_seconds * 1e6:.2f} ({record_seconds / seconds[0]:.1f}×)")
    yield Table(
        "Decoding records",
        "CPU microseconds to decode one JSON record, and the ratio to the flat record: the least of seven "
        "alternating runs, with no broker. Each record is an order with an id, coordinates and three other fields. "
        "Debezium's records also have their envelope, which is several times as long, and a key that is parsed.",
        ["format", *(f"d = {dim}, batches of {batch_size:,}" for dim, batch_size in cases)],
        rows,
    )
