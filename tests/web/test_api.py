import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from openapi_spec_validator import validate

from streamproc import protocol
from streamproc.web import api, limits
from tests.web.conftest import JSON_HEADERS, fetch_json, send_request, serve_site

TOKEN = "token-for-this-test-only"
OPENAPI = json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())


def send_documented_request(site, path, body=None, headers=JSON_HEADERS, method=None):
    """Check the response against docs/openapi.json, and return its status and its JSON value."""
    status, text, response_headers = send_request(site, path, body, headers, method)
    template = "/api/queries/{request_id}" if method == "DELETE" else path.partition("?")[0]
    response = OPENAPI["paths"][template][(method or ("POST" if body else "GET")).lower()]["responses"][
        str(status)
    ]
    if not text:
        assert "content" not in response
        return status, None
    content_type = response_headers.get_content_type()
    value = json.loads(text) if content_type == "application/json" else text.decode()
    schema = response["content"][content_type]["schema"] | {"components": OPENAPI["components"]}
    jsonschema.Draft202012Validator(schema).validate(value)
    return status, value


def test_openapi_file_describes_every_public_route(site):
    validate(OPENAPI)
    served = send_documented_request(site, "/api/openapi.json")[1]
    assert served == OPENAPI, "run: streamproc schema openapi > docs/openapi.json"
    routes = api.create_page_routes(site.config, site.monitor, site.backend, lambda: None)
    public_routes = {
        (route.path.replace(":.+", ""), route.method.lower())
        for route in routes
        if route.path.startswith("/api/") and not route.path.startswith("/api/page/")
    }
    probes = {(path, "get") for path in ("/healthz", "/readyz", "/metrics")}
    assert public_routes | probes == {
        (path, method) for path in served["paths"] for method in served["paths"][path]
    }
    assert {send_documented_request(site, path)[0] for path, _ in probes} == {200, 503}


def test_latest_and_past_clusterings_are_served(site):
    assert send_documented_request(site, "/api/clustering")[0] == 503
    for hour in (9, 10, 11):
        latest = site.publish_clustering(sequence=hour, time=datetime(2027, 1, 8, hour, tzinfo=UTC))
    assert send_request(site, "/api/clustering")[:2] == (200, protocol.encode(latest))
    for at, sequence in (
        ("2027-01-08T10:00:00Z", 10),
        ("2027-01-08T10:59+01:00", 9),
        ("2027-01-08%2010:00", 10),
        ("2027-01-09", 11),
    ):
        assert send_documented_request(site, f"/api/clustering?at={at}")[1]["sequence"] == sequence
    for query, expected_status, expected_text in (
        ("at=2027-01-08", 404, "the next one is at 2027-01-08T09:00:00"),
        ("at=yesterday", 400, "ISO 8601"),
        ("at=0001-01-01", 400, "from 1970"),
        ("k=3", 400, "no parameter 'k'"),
        ("key=a", 400, "has no keys"),
    ):
        status, body = send_documented_request(site, f"/api/clustering?{query}")
        assert status == expected_status and expected_text in body["error"]
    # Another worker may have published while this one did not hold shard 0.
    site.monitor.record_revocation(0)
    site.monitor.record_assignment(0, {})
    assert send_documented_request(site, "/api/clustering")[0] == 503
    policy = send_request(site, "/")[2]["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self';" in policy


def test_queries_are_answered_or_refused_with_a_reason(site):
    site.publish_clustering()
    status, answer = send_documented_request(site, "/api/queries", '{"k": 2, "request_id": "r1"}')
    assert (status, answer["request_id"], len(answer["clusters"])) == (200, "r1", 2)
    for body, headers, expected_status, expected_text in (
        ('{"k": 0}', {}, 400, "`k`"),
        ('{"K": 2}', {}, 400, "unknown field `K`"),
        ("k=2", {}, 400, "JSON object"),
        ("[" * 100_000, {}, 400, "JSON object"),
        ('{"cancel": true}', {}, 400, "DELETE"),
        ('{"columns": [7]}', {}, 422, "7"),
        ("{}", {"Content-Length": str(2**30)}, 413, "1,048,576"),
        ("{}", {"Content-Type": "text/plain"}, 415, "application/json"),
        ("{}", {"Sec-Fetch-Site": "cross-site"}, 403, "cross-origin"),
    ):
        status, reply = send_documented_request(site, "/api/queries", body, JSON_HEADERS | headers)
        assert status == expected_status and expected_text in reply["error"]


def test_slow_query_is_listed_limited_and_cancelled(slow_solver, monkeypatch):
    monkeypatch.setattr("streamproc.web.queries.MAX_FORWARDED_QUERIES", 1)
    with serve_site() as site, ThreadPoolExecutor() as executor:
        site.publish_clustering()
        slow = executor.submit(send_documented_request, site, "/api/queries", '{"k": 9, "request_id": "a/b"}')
        assert slow_solver.started.wait(60)
        assert [query["request_id"] for query in send_documented_request(site, "/api/queries")[1]] == ["a/b"]
        assert send_documented_request(site, "/api/queries", '{"request_id": "a/b"}')[0] == 409
        assert send_documented_request(site, "/api/queries", "{}")[0] == 429
        assert send_request(site, "/api/queries", "{}")[2]["Retry-After"] == "1"
        assert send_documented_request(site, "/api/queries/a%2Fb", method="DELETE")[0] == 202
        assert slow.result() == (422, {"error": "the query was cancelled"})
        assert fetch_json(site, "/api/queries", {"k": 2})[0] == 200


def test_disconnection_cancels_the_query(site, slow_solver):
    site.publish_clustering()
    with socket.create_connection(("127.0.0.1", int(site.address.rpartition(":")[2]))) as connection:
        headers = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 8"
        connection.sendall(f'POST /api/queries HTTP/1.1\r\n{headers}\r\n\r\n{{"k": 9}}'.encode())
        assert slow_solver.started.wait(60)
    assert slow_solver.stopped.wait(60)


def test_request_rate_is_limited(site, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(limits, "time", clock)
    site.publish_clustering()
    replies = [
        fetch_json(site, "/api/clustering?at=2100-01-01") for _ in range(limits.MAX_REQUESTS_PER_SECOND + 1)
    ]
    assert [status for status, _ in replies] == [200] * limits.MAX_REQUESTS_PER_SECOND + [429]
    assert "20 a second" in replies[-1][1]["error"]
    clock.monotonic = lambda: 1.0
    assert fetch_json(site, "/api/clustering?at=2100-01-01")[0] == 200


@pytest.mark.parametrize(
    ("settings", "expected_status"),
    [
        ({"host": "0.0.0.0"}, 404),
        ({"host": "0.0.0.0", "token": TOKEN}, 404),
        ({"host": "0.0.0.0", "token": TOKEN, "page": True}, 200),
        ({"host": "localhost"}, 200),
        ({"page": False}, 404),
    ],
)
def test_page_is_served_on_loopback_or_when_enabled(settings, expected_status):
    headers = JSON_HEADERS | {"Authorization": f"Bearer {TOKEN}"}
    with serve_site(**settings) as site:
        site.publish_clustering()
        for path in ("/", "/static/page.js", "/api/clustering", "/api/page/status", "/api/page/view"):
            assert send_request(site, path, headers=headers)[0] == expected_status
        assert send_request(site, "/api/queries", '{"k": 2}', headers)[0] == expected_status
        assert [send_request(site, path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [
            200,
            503,
            200,
        ]


def test_token_protects_the_api_and_is_never_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with serve_site(token=TOKEN) as site:
        site.publish_clustering()
        for value in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}é"):
            for path in ("/api/clustering", "/api/page/status", "/api/page/view"):
                status, _, headers = send_request(site, path, headers={"Authorization": value})
                assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
        assert send_request(site, "/api/queries", '{"k": 2}')[0] == 401
        assert send_request(site, "/api/clustering", headers={"Authorization": f"bearer {TOKEN}"})[0] == 200
        assert [send_request(site, path)[0] for path in ("/", "/healthz", "/metrics")] == [200] * 3
        # A control character, as from a bad paste, makes the HTTP parser quote the header in its error.
        assert (
            send_request(site, "/api/page/status", headers={"Authorization": f"Bearer {TOKEN}\x1b"})[0] == 400
        )
    assert TOKEN not in caplog.text
