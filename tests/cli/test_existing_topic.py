"""The jobs in docs/how-to/use-an-existing-topic.md, on topics that a plain producer has filled."""

import json
import re
import time
import tomllib
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from kafka import KafkaProducer

from sketches import Sketch
from streamproc.config import load_config, make_config
from streamproc.kafka.history import fetch_first_offsets
from tests.cli.test_record_options import ORDERS, get_centers
from tests.worker.harness import Stream

pytestmark = pytest.mark.kafka

PAGE = (Path(__file__).parents[2] / "docs/how-to/use-an-existing-topic.md").read_text()
PARTITION_COUNT = 12
TRUNCATED_RECORD_COUNT = 20  # in each partition
MINUTE_MS = 60_000


class LiveItem(NamedTuple):
    id: str | None
    point: list[float]
    timestamp_ms: float


def read_code_blocks(heading, language):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def draw_location(rng, longitude_name):
    return {"lat": rng.normal(52.5, 0.1), longitude_name: rng.normal(13.4, 0.1)}


def draw_timestamp_ms(rng, window_minutes):
    """Return a time up to two windows ago. None expires in the next two minutes, between a query and an export."""
    age_minutes = rng.uniform(0, window_minutes - 2) + rng.choice([0, window_minutes + 1])
    return round(1000 * time.time() - MINUTE_MS * age_minutes)


def generate_orders(rng):
    for statuses in (["created"], ["accepted", "cancelled", None], ["delivered", None]):
        for index in range(1000):
            if status := rng.choice(statuses):
                details = {"total": rng.uniform(5, 90), "pickup": draw_location(rng, "lng")}
                order = {"order_id": f"o{index}", "status": str(status)}
                yield f"o{index}", order | (details if status == "created" else {})


def replay_orders(values):
    live = {}
    for order in values:
        if order["status"] == "created":
            point = [order["pickup"]["lng"], order["pickup"]["lat"]]
            live[order["order_id"]] = LiveItem(order["order_id"], point, np.inf)
        elif order["status"] != "accepted":
            live.pop(order["order_id"], None)
    return live.values()


def generate_positions(rng):
    for courier in rng.integers(600, size=2000):
        timestamp = datetime.fromtimestamp(draw_timestamp_ms(rng, 5) / 1000, UTC)
        position = {"courier_id": f"c{courier}", "ts": timestamp.isoformat(timespec="milliseconds")}
        yield f"c{courier}", position | draw_location(rng, "lon")


def replay_positions(values):
    latest = {position["courier_id"]: position for position in sorted(values, key=lambda each: each["ts"])}
    return [
        LiveItem(courier, [each["lon"], each["lat"]], 1000 * datetime.fromisoformat(each["ts"]).timestamp())
        for courier, each in latest.items()
    ]


def generate_searches(rng):
    for _ in range(2000):
        yield None, {"searched_at": draw_timestamp_ms(rng, 15), "origin": draw_location(rng, "lng")}


def replay_searches(values):
    return [
        LiveItem(None, [each["origin"]["lng"], each["origin"]["lat"]], each["searched_at"]) for each in values
    ]


def fill_topic(broker, topic, records):
    """Create, fill and truncate `topic`. Return the values that remain, and the end offset of each partition."""
    admin = AdminClient({"bootstrap.servers": broker})
    admin.create_topics([NewTopic(topic, PARTITION_COUNT)])[topic].result()
    fetch_first_offsets(admin, topic)  # returns once every partition has a leader
    producer = KafkaProducer(bootstrap_servers=broker, linger_ms=20)
    sent = [
        (
            value,
            producer.send(
                topic,
                json.dumps(value).encode(),
                key and key.encode(),
                None,
                None if key else index % PARTITION_COUNT,
            ),
        )
        for index, (key, value) in enumerate(records)
    ]
    producer.flush()
    producer.close()
    heads = [TopicPartition(topic, number, TRUNCATED_RECORD_COUNT) for number in range(PARTITION_COUNT)]
    for future in admin.delete_records(heads).values():
        future.result()
    end_offsets = {str(future.get().partition): future.get().offset + 1 for _, future in sent}
    return [value for value, future in sent if future.get().offset >= TRUNCATED_RECORD_COUNT], end_offsets


@pytest.mark.parametrize(
    ("heading", "generate_records", "replay_values"),
    [
        ("Open orders", generate_orders, replay_orders),
        ("Each courier's latest position", generate_positions, replay_positions),
        ("The last 15 minutes", generate_searches, replay_searches),
    ],
    ids=["orders", "positions", "searches"],
)
def test_job_gives_the_offline_sketch(
    run, broker, tmp_path, monkeypatch, request, heading, generate_records, replay_values
):
    stream = Stream(broker, tmp_path)
    request.addfinalizer(stream.close)
    stream.config.unlink()
    monkeypatch.setenv("STREAMPROC_KAFKA_BOOTSTRAP_SERVERS", broker)
    monkeypatch.setenv("STREAMPROC_WEB_PORT", "0")
    (init_command,), (documented_toml,) = read_code_blocks(heading, "sh"), read_code_blocks(heading, "toml")
    assert len(documented_toml.splitlines()) <= 15
    documented = tomllib.loads(documented_toml)
    topic = f"{stream.name}-source"  # the broker is shared, so the page's names are replaced
    values, end_offsets = fill_topic(broker, topic, generate_records(np.random.default_rng(0)))

    init_command = init_command.replace(f"init {documented['name']}", f"init {stream.name}")
    run(
        init_command.replace(f"--topic {documented['events_topic']}", f"--topic {topic}").removeprefix(
            "streamproc"
        )
    )
    documented |= {"name": stream.name, "events_topic": topic, "kafka": {"bootstrap.servers": broker}}
    config = load_config()
    assert config == make_config(documented | {"web": {"port": 0}})

    worker_command, client_commands = read_code_blocks("Run the job", "sh")
    assert worker_command == "streamproc worker\n"
    stream.start()
    for line in client_commands.splitlines():
        command, _, output_path = line.removeprefix("streamproc").partition(" > ")
        stdout = run(command).stdout
        if output_path:
            Path(output_path).write_text(stdout)
    clustering = json.loads(Path("clusters.json").read_text())
    assert clustering["offsets"] == end_offsets and bool(clustering.get("cutoff")) == bool(config.window)

    cutoff_ms = 1000 * datetime.fromisoformat(clustering["cutoff"]).timestamp() if config.window else 0
    ids, points, _ = zip(
        *(item for item in replay_values(values) if item.timestamp_ms > cutoff_ms), strict=True
    )
    expected = Sketch(dim=2, metric="haversine")
    expected.insert(np.array(points), ids=list(ids) if ids[0] else None)
    assert 100 < len(points) == clustering["points"] < len(values)
    assert Sketch.load("live.sketch").to_bytes() == expected.to_bytes()


def test_produced_file_gives_the_points_that_cluster_finds(run, broker, tmp_path, monkeypatch, request):
    stream = Stream(broker, tmp_path)
    request.addfinalizer(stream.close)
    monkeypatch.setenv("STREAMPROC_WEB_PORT", "0")
    Path("orders.csv").write_text(ORDERS)
    # The window is long enough to hold the file's times by the worker's clock.
    options = "--id order_id --where status=created,accepted --key-by city --timestamp ts --window 9999d -k 2"
    run(f"init {stream.name} --sample orders.csv --broker {broker} --force {options}")
    run("produce orders.csv")
    stream.start()
    for line in run(f"cluster orders.csv --json {options}").stdout.splitlines():
        expected = json.loads(line)
        assert get_centers(json.loads(run(f"query --json --key {expected['key']}").stdout)) == get_centers(
            expected
        )
    stream.wait_until(
        lambda: {"Berlin", "Paris"} <= {each["key"] for each in stream.read_history("clusterings")}
    )
    assert '"c","Paris",' in run("assign orders.csv").stdout
