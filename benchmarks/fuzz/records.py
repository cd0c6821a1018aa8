"""Fuzz targets for what users send: Kafka records, rules, files and queries."""

import base64
import contextlib
import io
import json
import struct

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from sketches import Sketch
from sketches.table.table import SketchTable
from streamproc import protocol
from streamproc.batches import RecordBatch
from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.files.format_detection import open_source
from streamproc.files.source import ReadOptions
from streamproc.pipeline.decoders import registry
from streamproc.pipeline.decoders.arrow import write_frames
from streamproc.pipeline.decoders.debezium import TableTruncatedError
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events import operations
from streamproc.pipeline.events.field_values import build_field_column
from streamproc.pipeline.events.timestamps import parse_timestamps
from streamproc.pipeline.modes import table as table_mode
from streamproc.pipeline.modes.events import apply_records

PLAIN_POINTS = [{"dim": 2}, {"columns": ["x", "y"], "dtype": "float32"}, {"dim": 2, "delta": 100}]
RICH_POINTS = [
    {"dim": 2, "weight": "w", "group": "g", "metric": "cosine"},
    {"columns": ["x", "at.y"], "weight": "w", "group": "g", "fill": [1, 1], "metric": "haversine"},
]
VALID_EVENT = b'{"id": 1, "point": [1, 2], "x": 1, "y": 2, "at": {"y": 2}, "w": 1, "g": "a"}'


def build_configs(points, **settings):
    return [make_config({"name": "fuzz", "points": each, **settings}) for each in points]


def build_tables(points, **settings):
    return [
        (SketchTable(**each.get_sketch_options()), each)
        for each in build_configs(points, mode="table", **settings)
    ]


CONFIGS = build_configs(PLAIN_POINTS + RICH_POINTS)
[WINDOW] = build_configs(RICH_POINTS[:1], mode="window", window="1h")
TABLES = build_tables(PLAIN_POINTS[1:2] + RICH_POINTS)
DEBEZIUM = build_tables(PLAIN_POINTS[:2] + RICH_POINTS, records={"format": "debezium"})
REGISTRY = {"url": "http://127.0.0.1"}
FRAMED = build_tables(RICH_POINTS, schema_registry=REGISTRY)
FRAMED += build_tables(RICH_POINTS[:1], schema_registry=REGISTRY, records={"format": "debezium"})


def fuzz_record(data):
    """Check that no value raises an exception, or causes another record to be rejected."""
    for config in CONFIGS:
        rejects = apply_records(
            Sketch(**config.get_sketch_options()), RecordBatch([VALID_EVENT, data, VALID_EVENT]), config
        )
        assert all(reject.index == 1 for reject in rejects)
    sketch = Sketch(**WINDOW.get_sketch_options())
    assert apply_records(sketch, RecordBatch([data]), WINDOW) == apply_records(
        sketch, RecordBatch([data]), WINDOW, sign=-1
    )
    assert sketch.count == 0
    check_table_record(TABLES, None, data)


def check_table_record(targets, key, value, valid_value=VALID_EVENT):
    for table, config in targets:
        records = RecordBatch([valid_value, value, None, valid_value], [b"1", key, key, None])
        rejects = table_mode.apply_records(table, records, config)
        assert all(reject.index in (1, 2) for reject in rejects)
        assert np.isfinite(table.get([1])).all()


def create_keyed_fuzzer(targets, valid_value=VALID_EVENT):
    """Return a fuzz target whose input is a key and a value, separated by "|"."""

    def fuzz_keyed_record(data):
        key, _, value = data.partition(b"|")
        with contextlib.suppress(TableTruncatedError):  # stops the worker by design
            check_table_record(targets, key, value, valid_value)

    return fuzz_keyed_record


def generate_keyed_seeds():
    for key in (b"1", b'"a17"', b'{"schema": {}, "payload": {"id": 1, "shop": [2.5]}}'):
        yield from (key + b"|" + value for value in (VALID_EVENT, *generate_event_seeds()))


def encode_change(op, row):
    return b'{"op": "%s", "source": {}, "before": null, "after": %s}' % (op, row)


def generate_debezium_seeds():
    unchanged = b'{"id": 1, "x": "__debezium_unavailable_value", "y": {"scale": 2, "value": "BNI="}, "w": 2}'
    geometry = base64.b64encode(struct.pack("<BIIdd", 1, 0x20000001, 4326, 1, 2))
    rows = [
        unchanged,
        b'{"id": 1, "point": null, "x": "BNI=", "at": "{\\"y\\": 2}", "w": "1.5", "g": 7}',
        b'{"id": 1, "point": {"wkb": "%s"}, "x": 1, "at": {"wkb": "%s"}, "w": 1, "g": null}'
        % (geometry, geometry),
        b'{"id": 1, "point": "[1, 2]", "__op": "u", "__deleted": "false", "__connector": "mysql"}',
    ]
    fields = [
        {"field": "x", "type": "bytes", "parameters": {"scale": "2"}},
        {
            "field": "point",
            "type": "array",
            "name": "io.debezium.data.DoubleVector",
            "items": {"type": "double"},
        },
    ]
    schema = json.dumps(
        {"fields": [{"field": "op"}, {"field": "after", "fields": fields}]}, separators=(",", ":")
    )
    values = [
        VALID_EVENT,
        *rows,
        *(encode_change(b"u", row) for row in rows),
        encode_change(b"c", VALID_EVENT),
        encode_change(
            b"c", json.dumps('{"x": {"$numberLong": "1"}, "y": 2, "point": {"type": "Point"}}').encode()
        ),
        encode_change(b"t", b"null"),
    ]
    values.append(
        b'{"op": "u", "before": %s, "after": %s, "source": {"connector": "postgresql"}}'
        % (VALID_EVENT, rows[1])
    )
    for value in values:
        yield b'{"id": 1}|' + value
        yield b'{"id": 1}|{"schema":%s,"payload":%s}' % (schema.encode(), value)


AVRO_FIELDS = {
    "id": ["long", "string"],
    "point": ["null", {"type": "array", "items": "float"}],
    "x": "double",
    "w": {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
    "g": ["null", "string"],
}
AVRO = {"type": "record", "name": "Row", "fields": [{"name": n, "type": t} for n, t in AVRO_FIELDS.items()]}


PROTOBUF = text_format.Parse(
    """
    syntax: "proto3" dependency: "confluent/type/decimal.proto"
    message_type {
      name: "Row"
      field { name: "id" number: 1 type: TYPE_INT64 }
      field { name: "point" number: 2 type: TYPE_FLOAT label: LABEL_REPEATED }
      field { name: "w" number: 3 type: TYPE_MESSAGE type_name: ".confluent.type.Decimal" }
      field { name: "g" number: 4 type: TYPE_STRING }
      field { name: "at" number: 5 type: TYPE_MESSAGE type_name: ".Row" }
      field { name: "y" number: 6 type: TYPE_DOUBLE }
    }
    """,
    FileDescriptorProto(),
)


def get_schema(_client, schema_id, *_):
    """Mocks the registry, so that no request is made."""
    if schema_id == 3:
        return Schema(base64.b64encode(PROTOBUF.SerializeToString()).decode(), "PROTOBUF")
    if schema_id not in (1, 2):
        raise SchemaRegistryError(404, 40403, "")
    return Schema(json.dumps(AVRO), "AVRO" if schema_id == 1 else "JSON")


SchemaRegistryClient.get_schema = SchemaRegistryClient.get_schema_by_guid = get_schema
registry.MISSING_SCHEMA_TIMEOUT_SECONDS = 0


def generate_avro_seeds():
    out = io.BytesIO()
    fastavro.schemaless_writer(out, AVRO, {"id": 1, "point": [1, 2], "x": 1, "w": b"\x04\xd2", "g": "a"})
    yield b"1|\0\0\0\0\1" + out.getvalue()
    yield b"\0\0\0\0\1%s|\0\0\0\0\2%s" % (out.getvalue(), VALID_EVENT)


def generate_protobuf_seeds():
    message = b"\x08\x01\x12\x08%s\x1a\x03\x0a\x01\x02\x22\x01a\x2a\x09\x31%s" % (
        struct.pack("<ff", 1, 2),
        struct.pack("<d", 2),
    )
    yield b"1|\0\0\0\0\3\0" + message
    yield b"\0\0\0\0\3\0\x08\x01|\0\0\0\0\3\2\0" + message


RULES = {"where": {"at.s": ["a", 1, True], "x": {"min": 0}}, "delete_when": {"t": "end"}}
RULE_CONFIGS = build_configs(RICH_POINTS, key_by="k", records=RULES)
for record_format in ("events", "debezium"):
    timed_rules = RULES | {"timestamp": "ts", "format": record_format}
    RULE_CONFIGS += build_configs(RICH_POINTS, mode="table", window="1h", key_by="k", records=timed_rules)
RULE_ROW = {
    "id": 1,
    "point": [1, 2],
    "x": 1,
    "at": {"y": 2, "s": "a"},
    "w": 1,
    "g": "a",
    "k": "a",
    "ts": 1.8e9,
    "t": None,
}


def fuzz_rules(data):
    """Check that no value raises an exception under rules, keys and event time, or affects another record."""
    valid_value = json.dumps(RULE_ROW).encode()
    for config in RULE_CONFIGS:
        is_table = config.mode_traits.requires_ids
        derive = operations.derive_table_changes if is_table else operations.derive_signed_items
        with contextlib.suppress(TableTruncatedError):
            parts, rejects = create_decoder(config).decode_batch(
                RecordBatch([valid_value, data, valid_value])
            )
            applied_records = set()
            for part in parts:
                result, errors = derive(
                    part.events, config.points, operations.create_row_validator(config.points)
                )
                rejects += part.build_rejects(errors)
                applied_records.update(part.record_indices[result.rows].tolist())
            assert all(reject.index == 1 for reject in rejects) and applied_records >= {0, 2}


def generate_rule_seeds():
    rows = [
        RULE_ROW | {"op": "update", "old": RULE_ROW | {"k": 7}, "t": "end"},
        {"id": 1, "x": 0, "at": None},
    ]
    rows += [
        RULE_ROW | {"ts": "2027-01-08T10:00:00Z", "k": True},
        RULE_ROW | {"ts": {"$date": 1}, "w": "n/a"},
    ]
    for row in rows:
        yield json.dumps(row).encode()
        yield encode_change(b"u", json.dumps(row).encode())
        yield from (frame for _, frame in write_frames(pa.Table.from_pylist([row])))


def fuzz_timestamp(data):
    """Check that a time parses identically in a uniform column, which Arrow parses, and in a mixed one."""
    text = data.decode(errors="replace")
    assert (
        parse_timestamps(build_field_column([text]))[0]
        == parse_timestamps(build_field_column([text, "?"]))[0]
    )


def generate_timestamp_seeds():
    yield from (b"2027-01-08T10:00:00.123Z", b"2027-01-08 11:00:00+01", b"2027-01-08", b"1799402400.5e3")
    yield from (b"2027-01-08T11:00+01:00[Europe/Berlin]", b"2027-01-08 11:00:00 +0100 CET")


def generate_event_seeds():
    yield b'{"op": "update", "id": "a17", "old": [1.5, 2.0], "point": [3.0, 4e1]}'
    yield b'{"op": "update", "id": 18446744073709551616, "old": {"x": 1, "y": -0.0}, "x": 3, "y": 4}'
    yield b'{"op": "delete", "id": null, "point": [3, 4], "other": {"a": [true, "\\u00e9"]}}'
    yield b'{"op": "update", "old": {"point": [1, 2], "x": 1, "w": 2, "g": null}, "point": [3, 4], "w": 1, "g": 7}'
    yield b'{"schema": {"fields": [{"field": "x", "parameters": {"scale": "2"}}]}, "payload": {"x": "BNI=", "y": 1}}'


def generate_frame_seeds():
    points, ops = [[1.0, 2.0], [3.0, 4.0]], pa.array(["insert", "update"])
    frames = [
        {"point": pa.array(points, pa.list_(pa.float32(), 2)), "id": [1, None]},
        {"point": points, "old": [None, points[0]], "op": ops.dictionary_encode(), "id": ["a", "17"]},
        {"x": [1, 2], "y": [3.0, None], "old": [None, {"x": 1, "y": 2}], "op": ops.cast(pa.string_view())},
        {
            "id": [1, 2],
            "x": [1, 2],
            "at": [{"y": 1.0}, None],
            "w": [1, 2],
            "g": ["a", None],
            "op": ops,
            "old": [None, {"x": 1, "at": {"y": 2}, "g": "b"}],
        },
    ]
    for table in map(pa.table, frames):
        for codec in (None, "zstd", "lz4"):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(
                sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)
            ) as out:
                out.write_table(table)
            yield sink.getvalue().to_pybytes()


def fuzz_file(data):
    with contextlib.suppress(UserError), open_source(io.BytesIO(data), "file", ReadOptions()) as source:
        for batch in source.batches:
            assert batch.events.points.shape == (len(batch.lines), source.schema.dim)


def generate_file_seeds():
    yield b'Sales, March\n\nOrder No;Date;x;y;\n1;45000;1.234,5 \x80;(3);\n2;45001;"7 \x80";n/a;\n'
    yield b'op,id,v,old\n,1,"[1.5, 2]",\nupdate,1,"{3,4}",[1.5 2]\ndelete,1\n'
    yield b"n x y\n" + b"a 2 3\n" * 9 + b"all 18 27\n"
    yield "x\ty\nkm\tkg\n1\t2\n3\t4\n".encode("utf-16")
    yield b'{"op": "update", "id": 1, "at": {"x": 1, "y": "2"}, "old": {"at": {"x": 0, "y": 0}}}\n'
    yield b'{"v": [1, 2], "t": "[3, 4]"}\n{"v": "[5, 6]"}\n'
    pq.write_table(
        pa.table({"id": [1, 2], "v": [[1.0, 2.0], None], "zip": [10115, 80331]}), out := io.BytesIO()
    )
    yield out.getvalue()
    np.save(out := io.BytesIO(), np.ones((2, 3), "f4"))
    yield out.getvalue()


def fuzz_query(data):
    with contextlib.suppress(protocol.BadQuery):
        protocol.encode(protocol.decode_query(data))


def generate_query_seeds():
    yield b'{"request_id": "r1", "k": 8, "objective": "k-means", "offsets": {"0": 812003, "1": 0}}'


TARGETS = {
    "event": (fuzz_record, generate_event_seeds),
    "frame": (fuzz_record, generate_frame_seeds),
    "keyed": (create_keyed_fuzzer(TABLES), generate_keyed_seeds),
    "debezium": (create_keyed_fuzzer(DEBEZIUM, encode_change(b"c", VALID_EVENT)), generate_debezium_seeds),
    "avro": (create_keyed_fuzzer(FRAMED), generate_avro_seeds),
    "protobuf": (create_keyed_fuzzer(FRAMED), generate_protobuf_seeds),
    "rules": (fuzz_rules, generate_rule_seeds),
    "timestamp": (fuzz_timestamp, generate_timestamp_seeds),
    "file": (fuzz_file, generate_file_seeds),
    "query": (fuzz_query, generate_query_seeds),
}
