"""Protobuf records, written by Confluent's serialiser or without framing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from streamproc.batches import RecordBatch
from streamproc.errors import ConfigError
from streamproc.pipeline.decoders import protobuf, registry
from streamproc.pipeline.decoders.dispatch import create_decoder, validate_record_format
from tests.inputs.helpers import apply_log, build_config, encode_event, get_live_points

FILES = text_format.Parse(
    """
    file {
      name: "geo.proto" package: "geo" syntax: "proto3"
      message_type {
        name: "Point"
        field { name: "x" number: 1 type: TYPE_DOUBLE } field { name: "y" number: 2 type: TYPE_FLOAT }
      }
    }
    file {
      name: "shop.proto" package: "shop" syntax: "proto3"
      dependency: ["geo.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
      enum_type { name: "Status" value { name: "CREATED" number: 0 } value { name: "DELIVERED" number: 1 } }
      message_type { name: "Key" field { name: "id" number: 1 type: TYPE_INT64 } }
      message_type {
        name: "Orders"
        nested_type {
          name: "Order"
          field { name: "id" number: 1 type: TYPE_INT64 }
          field { name: "status" number: 2 type: TYPE_ENUM type_name: ".shop.Status" }
          field { name: "pickup" number: 3 type: TYPE_MESSAGE type_name: ".geo.Point" }
          field { name: "ts" number: 4 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
          field { name: "city" number: 5 type: TYPE_MESSAGE type_name: ".google.protobuf.StringValue" }
          field { name: "vector" number: 6 type: TYPE_FLOAT label: LABEL_REPEATED }
        }
      }
    }
    """,
    FileDescriptorSet(),
)
POOL = protobuf.link_files(FILES.file)[0].pool
Key, Order = (
    message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))
    for name in ("shop.Key", "shop.Orders.Order")
)
ORDERS = [
    Order(id=1, pickup={"x": 1.5, "y": 2}),
    Order(id=2, pickup={"x": 3, "y": 4}),
    Order(id=0, pickup={"y": 5}),
    Order(id=1),
    Order(id=2, status="DELIVERED"),
]
OPEN_POINTS = [[0, 5], [1.5, 2]]
POINTS, RULES = {"columns": ["pickup.x", "pickup.y"]}, {"where": {"status": "CREATED"}}


class RegistryHandler(BaseHTTPRequestHandler):
    """Stores the schemas that are posted, and serves a descriptor only if the request asks for that format."""

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject, schemas = urlsplit(self.path).path.split("/")[2], self.server.schemas
        self.send_json(
            schemas.setdefault(subject, schema | {"id": len(schemas) + 1, "subject": subject, "version": 1})
        )

    def do_GET(self):
        url, schemas = urlsplit(self.path), self.server.schemas
        _, resource, subject, *rest = url.path.split("/")
        schema = schemas[subject] if resource == "subjects" else list(schemas.values())[int(rest[0]) - 1]
        is_serialized = parse_qs(url.query).get("format") == ["serialized"]
        self.send_json(schema if is_serialized else schema | {"schema": 'syntax = "proto3";'})

    def send_json(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def registry_url():
    registry._create_registry.cache_clear()
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.schemas = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def descriptor_settings(tmp_path):
    (path := tmp_path / "shop.binpb").write_bytes(FILES.SerializeToString())
    return {"protobuf_descriptor": str(path), "protobuf_message": "shop.Orders.Order"}


def serialize_messages(messages, url, field):
    options = {"subject.name.strategy": topic_subject_name_strategy}
    serializer = ProtobufSerializer(type(messages[0]), SchemaRegistryClient({"url": url}), options)
    return [serializer(message, SerializationContext("orders", field)) for message in messages]


def test_registry_serves_keys_values_and_references(registry_url):
    values = serialize_messages(ORDERS, registry_url, MessageField.VALUE)
    keys = serialize_messages([Key(id=order.id) for order in ORDERS], registry_url, MessageField.KEY)
    log = [*zip(keys, values, strict=True), (keys[1], values[1][:-1]), (keys[1], values[1][:5] + b"\x02\x7e")]
    sketch, rejects = apply_log(log, POINTS, records=RULES, schema_registry={"url": registry_url})
    assert get_live_points(sketch) == OPEN_POINTS
    assert [(index, "not valid Protobuf" in reason) for index, reason in rejects] == [(5, True), (6, True)]


def test_descriptor_file_reads_plain_and_framed_messages(registry_url, descriptor_settings):
    plain = [order.SerializeToString() for order in ORDERS]
    for values in (plain, serialize_messages(ORDERS, registry_url, MessageField.VALUE)):
        log = [*values, b"\x1a\x7f", encode_event(id=9, status="CREATED", pickup={"x": 9, "y": 9})]
        sketch, ((index, reason),) = apply_log(log, POINTS, records=RULES | descriptor_settings)
        assert get_live_points(sketch) == [*OPEN_POINTS, [9, 9]]
        assert index == 5 and "not a valid shop.Orders.Order" in reason


def test_timestamps_wrappers_and_repeated_fields(descriptor_settings):
    records = descriptor_settings | {"timestamp": "ts"}
    config = build_config(
        {"dim": 2, "vector": "vector"}, mode="table", window="1h", key_by="city", records=records
    )
    order = Order(
        id=1, vector=[1, 2], ts={"seconds": 1_799_402_400, "nanos": 5_000_000}, city={"value": "Ulm"}
    )
    (part,) = create_decoder(config).decode_batch(RecordBatch([order.SerializeToString()])).parts
    assert part.events.points.tolist() == [[1, 2]] and part.events.partition_keys.to_pylist() == ["Ulm"]
    assert part.events.timestamps.tolist() == [1_799_402_400_005]


@pytest.mark.parametrize(
    ("content", "message_name", "cause"),
    [
        (None, "shop.Key", "cannot be read"),
        (b'syntax = "proto3";', "shop.Key", "descriptor_set_out"),
        (FileDescriptorSet(file=FILES.file[1:]).SerializeToString(), "shop.Key", "include_imports"),
        (FILES.SerializeToString(), "Key", "which has .*shop.Key"),
    ],
    ids=["absent", "source", "incomplete", "unknown message"],
)
def test_invalid_descriptor_is_refused(tmp_path, content, message_name, cause):
    path = tmp_path / "shop.binpb"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        validate_record_format(
            build_config(records={"protobuf_descriptor": str(path), "protobuf_message": message_name})
        )
