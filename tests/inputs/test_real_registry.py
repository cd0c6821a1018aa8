"""Confluent's serialisers and the decoders, against the Confluent-compatible API of a real Apicurio Registry."""

import json
import subprocess
import tarfile
from decimal import Decimal

import pytest
import tenacity
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamproc.pipeline.decoders import registry
from tests.conftest import find_free_ports
from tests.inputs import test_protobuf as protobuf_samples
from tests.inputs.helpers import apply_log, get_live_points
from tests.inputs.test_registry import KEY, ROW, encode_prefix
from tests.worker.java import require_java

ARTIFACT = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"


@pytest.fixture
def registry_url(tmp_path):
    require_java()
    download = ["mvn", "-B", "-q", "dependency:copy", f"-Dartifact={ARTIFACT}", "-DoutputDirectory=."]
    subprocess.run(download, cwd=tmp_path, check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path)
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    command = [
        "java",
        "-Xmx300m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-Dquarkus.http.host=127.0.0.1",
    ]
    command += [f"-Dquarkus.http.port={port}", "-jar", next(tmp_path.glob("*-runner.jar"))]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            retry = tenacity.Retrying(stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(0.5))
            retry(SchemaRegistryClient({"url": url, "max.retries": 0}).get_subjects)
            yield url
        finally:
            server.kill()


def serialize_avro(schema, record, url, field):
    options = {"subject.name.strategy": topic_subject_name_strategy}
    serializer = AvroSerializer(SchemaRegistryClient({"url": url}), json.dumps(schema), conf=options)
    return serializer(record, SerializationContext("rows", field))


def test_avro_protobuf_and_a_missing_schema(registry_url, monkeypatch):
    monkeypatch.setattr(registry, "MISSING_SCHEMA_TIMEOUT_SECONDS", 0.1)
    settings = {"schema_registry": {"url": registry_url}}
    rows = [{"id": index, "x": index + 0.5, "y": Decimal("2.25")} for index in range(3)]
    keys = [serialize_avro(KEY, {"id": row["id"]}, registry_url, MessageField.KEY) for row in rows]
    values = [serialize_avro(ROW, row, registry_url, MessageField.VALUE) for row in rows]
    log = [*zip(keys, values, strict=True), (keys[0], None), (keys[1], encode_prefix(999) + b"\0")]
    sketch, rejects = apply_log(log, {"columns": ["x", "y"]}, **settings)
    assert get_live_points(sketch) == [[2.5, 2.25]]
    assert [(index, "has no schema 999" in reason) for index, reason in rejects] == [(4, True)]

    orders, serialize = protobuf_samples.ORDERS, protobuf_samples.serialize_messages
    keys = serialize([protobuf_samples.Key(id=order.id) for order in orders], registry_url, MessageField.KEY)
    log = list(zip(keys, serialize(orders, registry_url, MessageField.VALUE), strict=True))
    sketch, rejects = apply_log(log, protobuf_samples.POINTS, records=protobuf_samples.RULES, **settings)
    assert (get_live_points(sketch), rejects) == (protobuf_samples.OPEN_POINTS, [])
