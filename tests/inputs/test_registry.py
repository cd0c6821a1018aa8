"""Schema Registry framing, against a mock registry that serves schemas over HTTP."""

import io
import json
import sys
import threading
import uuid
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import pytest

from sketches import Sketch
from sketches.table.table import SketchTable
from streamproc.batches import RecordBatch, deduplicate_rejects
from streamproc.config import make_config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.pipeline.decoders import registry
from streamproc.pipeline.decoders.dispatch import create_decoder, validate_record_format
from streamproc.pipeline.modes import events, table
from tests.inputs.helpers import build_config, build_sketch, encode_event, encode_frame

GUID = uuid.UUID(int=7)
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
ID = {"name": "id", "type": "long"}
KEY = {"type": "record", "name": "Key", "fields": [ID]}
COORDINATES = [{"name": "x", "type": ["null", "double"]}, {"name": "y", "type": DECIMAL}]
ROW = {"type": "record", "name": "Row", "fields": [ID, *COORDINATES]}
TEXT_ROW = {"type": "record", "name": "Row", "fields": [{"name": name, "type": "string"} for name in "xy"]}
SCHEMAS = {
    "ids/1": {"schema": json.dumps(ROW)},
    "ids/2": {"schema": json.dumps(KEY)},
    "ids/3": {"schema": "{}", "schemaType": "JSON"},
    "ids/4": {"schema": 'syntax = "proto3";', "schemaType": "PROTOBUF"},
    "ids/5": {"schema": '"Row"', "references": [{"name": "Row", "subject": "row", "version": 1}]},
    "ids/6": {"schema": json.dumps(KEY | {"doc": "a new version"})},
    "ids/7": {"schema": json.dumps(TEXT_ROW)},
    "ids/8": {"schema": '"Key"', "references": [{"name": "Key", "subject": "key", "version": 1}]},
    "/subjects/key/versions/1": {"schema": json.dumps(KEY), "subject": "key", "version": 1, "id": 2},
    f"guids/{GUID}": {"schema": json.dumps(ROW)},
}


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0].removeprefix("/schemas/")
        server.requests.append(path)
        schema, status, code = SCHEMAS.get(path), 404, 40403
        if server.forced_status:
            status = code = server.forced_status
        elif server.denials.get(path):
            server.denials[path] -= 1
        elif schema:
            status = 200
        elif "subjects" in path:
            status = code = 500
        elif not path.startswith("ids/") or int(path[4:]) >= 2**31:
            code = 404
        body = json.dumps(schema if status == 200 else {"error_code": code, "message": "hunter2"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    registry._create_registry.cache_clear()
    monkeypatch.setattr(registry, "MISSING_SCHEMA_TIMEOUT_SECONDS", 0.1)
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.forced_status, server.denials, server.requests = None, {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def build_registry_config(server, **settings):
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
    return build_config({"columns": ["x", "y"]}, schema_registry={"url": url}, **settings)


def apply_events(sketch, values, config, headers=None):
    return events.apply_records(sketch, RecordBatch(values, headers=headers), config)


def decode_ids(server, keys, headers=None):
    """Return the id that each key gives a valid record, and the rejects."""
    config = build_registry_config(server, mode="table", records={"id_from": "key"})
    records = RecordBatch([encode_event(x=1, y=2)] * len(keys), keys, headers)
    (part,), rejects = create_decoder(config).decode_batch(records)
    return part.events.ids.to_pylist(), rejects


def encode_prefix(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def encode_avro(schema, **record):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, record)
    return out.getvalue()


def encode_row(id_, x=1.5):
    return encode_avro(ROW, id=id_, x=x, y=Decimal("-12.34"))


def test_every_framing(server):
    values = [
        encode_prefix(1) + encode_row(0),
        b"\1" + GUID.bytes + encode_row(1),
        encode_row(2),
        encode_row(3),
    ]
    values += [encode_prefix(3) + encode_event(id=4, x=1.5, y=-12.34), encode_event(id=5, x=1.5, y=-12.34)]
    values += [encode_frame({"id": [6], "x": [1.5], "y": [-12.34]})]
    headers = [None] * 7
    headers[2:4] = (
        [("__value_schema_id", b"\1" + GUID.bytes)],
        [("a", None), ("__value_schema_id", encode_prefix(1))],
    )
    sketch = Sketch(2)
    assert apply_events(sketch, values, build_registry_config(server), headers) == []
    assert sketch == build_sketch([[1.5, -12.34]] * 7, range(7))


def test_framed_keys_and_tombstones(server):
    keys = [
        encode_prefix(2) + encode_avro(KEY, id=1),
        b"2",
        b"3",
        b"4",
        encode_prefix(3) + b'{"id": 2}',
        encode_avro(KEY, id=1),
        b"3",
    ]
    values = [
        *(encode_prefix(1) + encode_row(id_) for id_ in (1, 2, 3, 4)),
        None,
        None,
        encode_prefix(1) + b"\x02",
    ]
    headers = [None] * 5 + [[("__key_schema_id", encode_prefix(2))], None]
    with SketchTable(2) as points:
        rejects = table.apply_records(
            points, RecordBatch(values, keys, headers), build_registry_config(server, mode="table")
        )
        assert len(points) == 1 and points.get([4]).tolist() == [[1.5, -12.34]]
    assert [(index, "not valid Avro" in reason) for index, reason in rejects] == [(6, True)]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"\0\0", "cut short"),
        (encode_prefix(9) + encode_row(1), "no schema 9"),
        (encode_prefix(2**31) + encode_row(1), "no schema 2147483648"),
        (b"\1" + bytes(range(20)), "no schema 00010203-"),
        (encode_prefix(4) + b"\0", "PROTOBUF"),
        (encode_prefix(1) + encode_row(1)[:-2], "not valid Avro"),
        (encode_prefix(1) + encode_row(1, None), "`x`"),
        (encode_prefix(1) + encode_row(1, float("inf")), "infinite"),
        (encode_prefix(3) + b"{", "not valid JSON"),
    ],
)
def test_invalid_records_are_rejected(server, value, cause):
    sketch = Sketch(2)
    [(index, reason)] = apply_events(
        sketch, [encode_prefix(1) + encode_row(1), value], build_registry_config(server)
    )
    assert index == 1 and cause in reason and sketch.count == 1


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500])
def test_http_error_rejects_no_record(server, status):
    sketch, values, server.forced_status = (
        Sketch(2),
        [encode_event(x=1, y=1), encode_prefix(1) + encode_row(1)],
        status,
    )
    with pytest.raises(KafkaUnavailableError, match=str(status)) as raised:
        apply_events(sketch, values, build_registry_config(server))
    assert sketch.count == 0 and "hunter2" not in str(raised.value)
    server.forced_status = None
    assert not apply_events(sketch, values, build_registry_config(server)) and sketch.count == 2


def test_failure_to_fetch_a_referenced_schema_rejects_nothing(server):
    with pytest.raises(KafkaUnavailableError, match="500"):
        apply_events(Sketch(2), [encode_prefix(5) + encode_row(1)], build_registry_config(server))


def test_unreachable_registry_rejects_no_record(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(KafkaUnavailableError, match="cannot be reached"):
        apply_events(Sketch(2), [encode_prefix(1) + encode_row(1)], build_registry_config(server))


def test_missing_extra_or_setting_is_named(server, monkeypatch):
    plain = make_config({"name": "t", "points": {"dim": 2}})
    assert "[schema_registry]" in apply_events(Sketch(2), [encode_prefix(1) + encode_row(1)], plain)[0].reason
    with pytest.raises(UserError, match="not valid") as raised:
        validate_record_format(build_config(schema_registry={"url": "me:hunter2@127.0.0.1"}))
    assert "hunter2" not in str(raised.value)
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(UserError, match=r"\.\[registry\]"):
        validate_record_format(build_registry_config(server))


def test_transient_denial_of_a_schema_rejects_no_record(server, monkeypatch):
    monkeypatch.setattr(registry, "MISSING_SCHEMA_TIMEOUT_SECONDS", 60)
    server.denials, sketch = {"ids/1": 2, "ids/2": 2}, Sketch(2)
    values = [encode_prefix(1) + encode_row(row_id) for row_id in range(1000)]
    assert not apply_events(sketch, values, build_registry_config(server)) and sketch.count == 1000
    assert decode_ids(server, [encode_prefix(2) + encode_avro(KEY, id=5)]) == (["5"], [])


def test_missing_schema_is_awaited_once_and_found_when_registered(server):
    server.denials, config = {"ids/1": 10**6}, build_registry_config(server)
    values = [encode_prefix(1) + encode_row(1)] * 3
    assert len(apply_events(Sketch(2), values, config)) == 3
    server.requests.clear()
    assert len(apply_events(Sketch(2), values, config)) == 3 and server.requests == ["ids/1"]
    server.denials = {}
    assert not apply_events(Sketch(2), values, config)


def test_framed_key_with_a_missing_schema_is_rejected(server):
    body = encode_avro(KEY, id=5)
    keys = [encode_prefix(2) + body, encode_prefix(9) + body, body]
    ids, rejects = decode_ids(server, keys, [None, None, [("__key_schema_id", encode_prefix(9))]])
    assert ids == ["5"]
    assert [index for index, reason in deduplicate_rejects(rejects) if "no schema 9" in reason] == [1, 2]


@pytest.mark.parametrize("first", [0, 2**24, 2 * 2**24, 3 * 2**24, 9 * 2**24, 2**55, 2**56])
def test_java_long_keys_stay_distinct(server, first):
    ids, rejects = decode_ids(server, [(first + i).to_bytes(8) for i in range(4)])
    assert len(set(ids)) == 4 and not rejects


@pytest.mark.parametrize("key", [b"\0\x80" + bytes(14), b"\1" + b"\x80" * 19])
def test_binary_key_that_cannot_name_a_schema_is_its_own_id(server, key):
    assert decode_ids(server, [key]) == (["0x" + key.hex()], [])


def test_binary_keys_are_awaited_once(server):
    decode_ids(server, [(100 * 2**24).to_bytes(8)])
    server.requests.clear()
    decode_ids(server, [(100 * 2**24).to_bytes(8), (101 * 2**24).to_bytes(8)])
    assert server.requests == ["ids/101"]


def test_key_schemas_distinguish_prefixes(server):
    small, large = encode_avro(KEY, id=5), encode_avro(KEY, id=10_000)  # the second makes an 8-byte key
    keys = [encode_prefix(2) + small, encode_prefix(6) + large, b"5", (2 * 2**24).to_bytes(8), small]
    records = RecordBatch([None] * 5, keys, [None] * 4 + [[("__key_schema_id", encode_prefix(2))]])
    schemas = registry.find_key_schemas(records, build_registry_config(server, mode="table"))
    assert schemas == ["schema 2", "schema 6", "", None, ""]


def test_schema_references_are_resolved(server):
    assert decode_ids(server, [encode_prefix(8) + encode_avro(KEY, id=5)]) == (["5"], [])


def test_avro_text_decimals_are_never_base64(server):
    config = build_registry_config(server, records={"format": "debezium"})
    records = RecordBatch([encode_prefix(7) + encode_avro(TEXT_ROW, x="120", y="1200")], [b"1"])
    with SketchTable(2) as points:
        assert not table.apply_records(points, records, config)
        assert points.get([1]).tolist() == [[120, 1200]]
