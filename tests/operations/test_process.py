"""The worker process: signals, probes, metrics and logs."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from prometheus_client.parser import text_string_to_metric_families

from tests.operations.test_server import http_get
from tests.worker.harness import TIMEOUT_SECONDS, Stream, encode_events, generate_blobs

DEMO_PRODUCER = Path(__file__).parents[2] / "deploy" / "demo-producer.py"
CODECS = ("gzip", "snappy", "lz4", "zstd")
HANGING_WORKER = """
import sys, time
from streamproc.config import load_config
from streamproc import supervisor
from streamproc.monitoring import logs

def block_forever(config, stop, monitor):
    monitor.record_heartbeat()
    monitor.record_assignment(0, dict.fromkeys(range(4), 0))
    time.sleep(1000)

supervisor.CHECK_INTERVAL_SECONDS = 0.2
# It exits only once the test has seen it unhealthy.
format_stacks = supervisor._format_thread_stacks
supervisor._format_thread_stacks = lambda: sys.stdin.read() + format_stacks()
config = load_config()
logs.configure_logging(config.log, config.name)
supervisor.supervise_worker(config, block_forever)
"""


def read_server_url(stream):
    return stream.wait_until(lambda: re.search(r"http://[\d.:]+", stream.read_log()))[0]


def fetch_metrics(stream):
    families = text_string_to_metric_families(http_get(f"{read_server_url(stream)}/metrics")[1])
    return {
        sample.name.removeprefix("streamproc_"): sample.value
        for family in families
        for sample in family.samples
    }


def test_sigterm_stops_at_once_while_kafka_is_unresponsive(tmp_path, own_port):
    with closing(Stream(f"127.0.0.1:{own_port}", tmp_path)) as stream:
        stream.launch_worker()
        assert http_get(f"{read_server_url(stream)}/healthz") == (200, "ok\n")
        assert http_get(f"{read_server_url(stream)}/readyz") == (503, "starting\n")
        assert stream.stop() == 0
        assert "Stopped during start-up" in stream.read_log()


def test_fatal_error_is_logged_as_json(tmp_path, own_port, monkeypatch):
    monkeypatch.setenv("STREAMPROC_LOG_FORMAT", "json")
    monkeypatch.setenv("STREAMPROC_WEB_PORT", str(own_port))
    with closing(Stream(f"127.0.0.1:{own_port}", tmp_path)) as stream:
        entry = json.loads(stream.read_startup_error())
        assert (entry["level"], entry["stream"]) == ("error", stream.name)
        assert "cannot listen" in entry["message"]


@pytest.mark.kafka
def test_probes_metrics_and_json_logs(stream, run, monkeypatch):
    monkeypatch.setenv("STREAMPROC_LOG_FORMAT", "json")
    stream.write_config(checkpoint_every="200ms")
    stream.start()
    stream.send_records("events", [*encode_events("insert", generate_blobs(100), range(100)), b"garbage"])
    # The marker that ends a transaction, and an open one after it, are not lag.
    producer = Producer({"bootstrap.servers": stream.broker, "transactional.id": f"{stream.name}-test"})
    producer.init_transactions()
    for finish_transaction in (producer.commit_transaction, producer.flush):
        producer.begin_transaction()
        producer.produce(stream.get_topic("events"), b'{"point": [1, 2]}', partition=0)
        finish_transaction()
    stream.run_query()
    stream.run_query(k=0)
    expected_metrics = {
        "records_total": 102,
        "rejected_records_total": 1,
        "clustering_points": 101,
        "lag_records": 0,
    }
    expected_metrics |= {"queries_answered_total": 1, "queries_refused_total": 1, "shards": 1, "ready": 1}
    stream.wait_until(
        lambda: (
            expected_metrics.items() <= fetch_metrics(stream).items()
            and fetch_metrics(stream)["checkpoints_total"]
        )
    )
    assert http_get(f"{read_server_url(stream)}/readyz") == (200, "ok\n")
    assert stream.stop() == 0
    assert all(json.loads(line)["message"] for line in stream.read_log().splitlines())
    producer.abort_transaction()


@pytest.mark.kafka
def test_stalled_worker_becomes_unhealthy_and_exits(stream, run, monkeypatch):
    monkeypatch.setenv("STREAMPROC_STALL_AFTER", "1s")
    run("produce -", stdin="1,2\n")
    with (stream.directory / "worker.log").open("wb") as log:
        stream.process = subprocess.Popen(
            [sys.executable, "-c", HANGING_WORKER], stdin=subprocess.PIPE, stderr=log
        )
    stream.wait_until(lambda: http_get(f"{read_server_url(stream)}/healthz")[0] == 503)
    stream.process.stdin.close()
    assert stream.process.wait(TIMEOUT_SECONDS) == 1
    assert "Stalled: shard 0" in stream.read_log()
    assert "in block_forever" in stream.read_log()


@pytest.mark.kafka
def test_existing_events_topic_with_each_compression_codec(stream, run, monkeypatch):
    topic = f"Rides_{stream.name}"
    admin = AdminClient({"bootstrap.servers": stream.broker})
    admin.create_topics([NewTopic(topic, 3)])[topic].result()
    monkeypatch.setenv("STREAMPROC_EVENTS_TOPIC", topic)
    rows = "x,y\n" + "".join(f"{x},0\n" for x in range(500))
    for number, codec in enumerate(CODECS, 1):
        monkeypatch.setenv("STREAMPROC_KAFKA_COMPRESSION_TYPE", codec)
        run("produce -", stdin=rows.replace(",0", f",{number}"))
        stream.start()  # it writes its own topics in this compression, for the clients to read
        answer = json.loads(run("query --json").stdout)
        assert (answer["points"], answer["rejected"]) == (500 * number, 0)
        stream.wait_until(lambda n=number: json.loads(run("tail --json -n 1").stdout)["points"] == 500 * n)
        assert stream.stop() == 0
    assert stream.get_topic("events") not in admin.list_topics(timeout=10).topics


@pytest.mark.kafka
def test_demo_producer_deletes_its_points_on_exit(stream, run):
    with subprocess.Popen([sys.executable, DEMO_PRODUCER], stdout=subprocess.PIPE) as producer:
        try:
            assert producer.stdout.readline().startswith(b"Writing")
            stream.start()
            stream.wait_until(lambda: json.loads(run("query --json").stdout)["points"] >= 1000)
        finally:
            producer.terminate()
    assert producer.returncode == 0
    answer = json.loads(run("query --json").stdout)
    assert (answer["points"], answer["rejected"], answer["unmatched_deletes"]) == (0, 0, 0)
