"""The HTTP API, history and the live page of real workers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from streamproc.client import Client
from streamproc.config import load_config
from streamproc.kafka.topics import prepare_topics
from streamproc.monitoring.monitor import Monitor
from streamproc.protocol import encode, get_utc_now
from streamproc.web import api
from streamproc.web.backends import TopicBackend
from streamproc.web.server import serve_http
from tests.operations.test_process import read_server_url
from tests.web.browser import get_cluster_rows, submit_k
from tests.web.conftest import fetch_json, make_record, send_request
from tests.worker.harness import generate_blobs

pytestmark = pytest.mark.kafka


@contextmanager
def serve_standby(config):
    """Serve the routes of a worker that holds no shard."""
    monitor = Monitor()
    monitor.record_heartbeat()
    with (
        closing(TopicBackend(config)) as backend,
        serve_http(config.web, api.create_page_routes(config, monitor, backend, lambda: None)) as address,
    ):
        yield SimpleNamespace(address=address)


def test_leader_and_standby_answer_alike(stream, tab):
    stream.start()
    config, leader = load_config(str(stream.config)), SimpleNamespace(address=read_server_url(stream))
    tab.goto(leader.address)
    expect(tab.locator("#phase")).to_have_text("No live points")
    with serve_standby(config) as standby, Client(config) as client, ThreadPoolExecutor() as executor:
        stream.send_records("events", [b"not JSON"])
        client.insert(generate_blobs(400))
        # One Arrow frame in ten seconds is 0.1 records a second.
        stream.wait_until(lambda: fetch_json(leader, "/api/page/status")[1]["status"]["event_rate"] > 30)
        for worker in (leader, standby):
            status, answer = fetch_json(worker, "/api/queries", {"k": 3})
            assert (status, answer["points"], len(answer["clusters"])) == (200, 400, 3)
        expect(tab.locator("#points")).to_have_text("400")
        served = fetch_json(standby, "/api/clustering")[1]
        assert served["points"] == 400
        assert fetch_json(leader, f"/api/clustering?{urlencode({'at': served['time']})}") == (200, served)

        # This query waits for offsets that never arrive, until another worker receives its cancellation.
        waiting = executor.submit(
            fetch_json, standby, "/api/queries", {"request_id": "r", "offsets": {0: 10**9}}
        )
        stream.wait_for_record("queries", lambda record: record.key == b"r")
        assert send_request(leader, "/api/queries/r", method="DELETE")[0] == 202
        assert waiting.result() == (422, {"error": "the worker refused the query: the query was cancelled"})

        tab.goto(standby.address)
        expect(tab.locator("#phase")).to_have_text("Standby")
        expect(tab.locator("#rejected")).to_have_text("1")
        expect(get_cluster_rows(tab)).to_have_count(8)
        submit_k(tab, 3)
        expect(get_cluster_rows(tab)).to_have_count(3)


def test_past_clusterings_of_a_key_are_found_by_their_time(stream, run):
    stream.write_config(top='key_by = "city"')
    config, start = load_config(str(stream.config)), get_utc_now() - timedelta(minutes=2)
    prepare_topics(config)
    times = [start + timedelta(seconds=second) for second in range(60)]
    for index, time in enumerate(times):
        key = "rare" if index in (2, 50) else "frequent"
        record = make_record([(0, 0)], key=key, sequence=index, time=time)
        # The Kafka timestamp is later than the record's time, as it is after a slow solve.
        stream.send_records(
            "clusterings",
            [encode(record)],
            key=key.encode(),
            timestamp_ms=int(time.timestamp() * 1000) + 2500,
        )
    stream.send_records("clusterings", [b"garbage"], key=b"corrupt")
    with Client(config) as client, serve_standby(config) as standby:
        assert client.latest("rare", at=times[1]) is client.latest("corrupt", at=times[1]) is None
        assert [client.latest("rare", at=times[index]).sequence for index in (2, 49, 50)] == [2, 2, 50]
        assert client.latest("frequent", at=times[30] - timedelta(microseconds=1)).sequence == 29
        assert client.latest("frequent", at="2100-01-01").sequence == 59
        assert fetch_json(standby, "/api/clustering?key=rare")[1]["sequence"] == 50
        assert fetch_json(standby, "/api/clustering?key=other")[0] == 404
        parameters = urlencode({"key": "rare", "at": times[2].isoformat(), "step": "later"})
        assert fetch_json(standby, f"/api/page/view?{parameters}")[1]["clustering"]["sequence"] == 50
    command = ["query", "--key", "rare", "--at"]
    assert json.loads(run([*command, times[40].isoformat(), "--json"]).stdout)["sequence"] == 2
    assert "the next one is at" in run([*command, times[0].isoformat()], status=1).output
    assert "stored clustering" in run([*command, times[40].isoformat(), "--k", "3"], status=2).output
