"""`init --topic`: inference from samples without a broker, and sampling from a real one."""

import json
import tomllib
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from confluent_kafka.serialization import MessageField

from streamproc.batches import RecordBatch
from streamproc.discovery import sampling
from streamproc.discovery.sampling import TopicSample
from tests.debezium.helpers import load_fixture
from tests.inputs.test_protobuf import FILES, ORDERS, registry_url, serialize_messages  # noqa: F401


@pytest.fixture
def init_topic(run, monkeypatch):
    """Run `init` on a sample of (key, value) `records`, and return the settings, or the result if it must fail."""

    def run_init(records, options="", *, policy="delete", rate=0, status=0):
        values = [json.dumps(value).encode() if isinstance(value, dict) else value for _, value in records]
        keys = [key and key.encode() for key, _ in records]
        settings = {"cleanup.policy": policy, "retention.ms": "-1", "retention.bytes": "-1"}
        settings |= {"message.timestamp.type": "CreateTime"}
        entries = {name: SimpleNamespace(value=value) for name, value in settings.items()}
        sample = TopicSample("source", RecordBatch(values, keys), entries, 12, False, rate)
        monkeypatch.setattr(sampling, "fetch_topic_sample", lambda _config: sample)
        result = run(f"init stream --topic source --force {options}", status=status)
        return (
            result
            if status
            else tomllib.loads(Path("streamproc.toml").read_text()) | {"notes": result.stderr}
        )

    return run_init


def generate_orders(get_key=lambda order: order["order_id"]):
    orders = []
    for index in range(40):
        order = {"event_id": f"e{index}", "order_id": f"o{index // 2}", "city": "Berlin", "ts": 1.8e9 + index}
        created = {"status": "created", "total": 9.5 + index, "pickup": {"lat": 52 + index / 99, "lng": 13.4}}
        orders.append(order | ({"status": "delivered"} if index % 2 else created))
    return [(get_key(order), order) for order in orders]


def test_lifecycle_topic_gets_a_table_of_its_nested_location(init_topic):
    settings = init_topic(generate_orders())
    assert settings["points"] == {"columns": ["pickup.lng", "pickup.lat"], "metric": "haversine"}
    assert (settings["mode"], settings["records"]) == ("table", {"id": "order_id"})
    assert "status changes between the records of an id (created, delivered)" in settings["notes"]
    assert "would reject 20 of the 40" in settings["notes"]
    settings = init_topic(generate_orders(), "--where status=created --window 1h --key-by city")
    assert settings["records"] == {"id": "order_id", "timestamp": "ts", "where": {"status": ["created"]}}
    assert "reject" not in settings["notes"]


def test_keys_that_are_not_ids_are_ignored(init_topic):
    settings = init_topic(generate_orders(lambda order: order["city"]), "--id order_id")
    assert settings["records"] == {"id": "order_id", "id_from": "field"}


def test_compacted_topic_takes_ids_from_keys(init_topic):
    records = [(f"k{index}", {"embedding": [index / 7, 2.5, 3.5]}) for index in range(20)]
    settings = init_topic([*records, ("k1", None), ("k2", b"not JSON")], policy="compact")
    assert (settings["mode"], settings["records"]) == ("table", {"id_from": "key"})
    assert (settings["points"]["vector"], settings["points"]["dim"]) == ("embedding", 3)


@pytest.mark.parametrize(("rate", "expected_shards"), [(100, 1), (50_000, 3), (10**7, 12)])
def test_shards_follow_the_rate_up_to_the_partition_count(init_topic, rate, expected_shards):
    records = [(None, {"schema": None, "payload": {"x": index / 3, "y": index / 7}}) for index in range(20)]
    settings = init_topic(records, rate=rate)
    assert (settings["mode"], settings["points"]["columns"]) == ("events", ["x", "y"])
    assert settings.get("shards", 1) == expected_shards


@pytest.mark.parametrize("name", ["shops-wrapped", "shops-flat", "shops-mongo_bare"])
def test_debezium_records_are_detected(init_topic, name):
    settings = init_topic(
        [(key and json.dumps(key), value) for key, value in load_fixture(name)], "--columns x,y"
    )
    assert (settings["mode"], settings["records"]["format"]) == ("table", "debezium")


def test_protobuf_is_sampled_with_a_descriptor_or_a_registry(init_topic, registry_url):  # noqa: F811
    Path("shop.binpb").write_bytes(FILES.SerializeToString())
    options = "--protobuf-descriptor shop.binpb --protobuf-message shop.Orders.Order"
    plain = init_topic([(None, order.SerializeToString()) for order in ORDERS], options)
    values = serialize_messages(ORDERS, registry_url, MessageField.VALUE)
    framed = init_topic([(None, value) for value in values], f"--schema-registry {registry_url}")
    assert plain["points"]["columns"] == framed["points"]["columns"] == ["pickup.x", "pickup.y"]
    assert plain["records"]["protobuf_descriptor"] == "shop.binpb"
    assert framed["schema_registry"] == {"url": registry_url}


@pytest.mark.parametrize(
    ("records", "options", "expected_message"),
    [
        ([], "", "has no records to sample"),
        ([(None, b"\0\0\0\0\7data")], "", "--schema-registry URL"),
        ([(None, b"\x08\x96\x01")], "", "--protobuf-descriptor"),
        ([(None, {"name": "text"})], "", "no column of numbers"),
        (generate_orders(), "--id order", "has no column 'order'"),
        (generate_orders(), "--where state=created", "has no column 'state'"),
        (generate_orders(), "--where status=Created,delivered", "column 'status' has 'created'"),
        (generate_orders(), "--where status=open", "'status' has created, delivered"),
        (generate_orders(), "--timestamp city --window 1h", "the timestamp `city`"),
    ],
)
def test_unusable_topic_names_the_cause_and_writes_nothing(init_topic, records, options, expected_message):
    assert expected_message in init_topic(records, options, status=1).stderr
    assert not Path("streamproc.toml").exists()


def test_sample_file_with_a_miscased_rule_value_writes_nothing(run):
    Path("orders.csv").write_text("x,y,status\n1.5,2.5,created\n3.5,4.5,accepted\n")
    result = run("init stream --sample orders.csv --where status=Created,accepted", status=1)
    assert "column 'status' has 'created'" in result.stderr
    assert not Path("streamproc.toml").exists()


def test_environment_sets_the_broker_and_its_secrets_are_not_written(run, monkeypatch):
    monkeypatch.setenv("STREAMPROC_KAFKA_BOOTSTRAP_SERVERS", "127.0.0.1:19093")
    monkeypatch.setenv("STREAMPROC_KAFKA_SASL_PASSWORD", "hunter2")
    monkeypatch.setenv("STREAMPROC_SCHEMA_REGISTRY_URL", "http://user:hunter2@127.0.0.1:18081")
    run("init stream --dim 2")
    text = Path("streamproc.toml").read_text()
    assert '"127.0.0.1:19093"' in text and "hunter2" not in text
    run("init stream --dim 2 --force --broker 127.0.0.1:19094")
    assert '"127.0.0.1:19094"' in Path("streamproc.toml").read_text()


def test_misspelled_and_empty_topics_on_kafka(run, broker):
    topic, admin = f"empty-{uuid.uuid4().hex}", AdminClient({"bootstrap.servers": broker})
    admin.create_topics([NewTopic(topic, 2, config={"cleanup.policy": "compact"})])[topic].result()
    assert f"did you mean {topic}?" in run(f"init stream --topic {topic}x --broker {broker}", status=1).stderr
    run(f"init stream --topic {topic} --broker {broker} --columns x,y")
    assert tomllib.loads(Path("streamproc.toml").read_text())["mode"] == "table"
