import http.client
import json
import os
import shutil
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from sketches import Coreset
from sketches.clustering.deadline import check_deadline
from streamproc import results
from streamproc.config import make_config
from streamproc.monitoring.metrics import create_registry
from streamproc.monitoring.monitor import Monitor, Watchdog
from streamproc.protocol import Cluster, Clustering
from streamproc.web import api
from streamproc.web.backends import MemoryBackend
from streamproc.web.server import create_probe_routes, serve_http
from tests.operations.conftest import run, stream
from tests.web.browser import DESKTOP

__all__ = ["run", "stream"]

JSON_HEADERS = {"Content-Type": "application/json"}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


def make_blobs(centers, size=200, spread=1.0, seed=0):
    rows = np.repeat(np.array(centers, float), size, axis=0)
    return rows + np.random.default_rng(seed).normal(0, spread, rows.shape)


def make_record(centers, ids=None, example_id=None, **fields):
    ids = ids or range(len(centers))
    clusters = [
        Cluster(i, list(map(float, c)), 200, 1.2, (190, 210), representative_id=example_id)
        for i, c in zip(ids, centers, strict=True)
    ]
    defaults = {
        "stream": "riders",
        "sequence": 1,
        "objective": "k-median",
        "k": 3,
        "points": 200 * len(clusters),
    }
    defaults |= {"cost": 750.0, "cost_interval": (735.0, 765.0), "exact": False, "coreset_size": 600}
    return Clustering(clusters=clusters, **defaults | fields)


@contextmanager
def serve_site(key_by=None, **web_settings):
    """Serve the live page for a monitor that the test controls."""
    config = make_config(
        {
            "name": "riders",
            "key_by": key_by,
            "points": {"dim": 2},
            "clustering": {"every": "1h"},
            "web": {"port": 0} | web_settings,
        }
    )
    site = SimpleNamespace(config=config, monitor=Monitor(), unready_reason=None)
    site.backend = MemoryBackend(config, site.monitor)

    def publish_clustering(centers=((0, 0), (20, 0), (0, 20)), spread=1.0, **fields):
        clustering = make_record(centers, **fields)
        points = make_blobs(centers, max(1, 600 // len(centers)), spread)
        site.monitor.record_heartbeat()
        site.monitor.record_assignment(0, {})
        site.monitor.record_clustering(clustering, Coreset(points, metric=clustering.metric))
        site.backend.record_clustering(clustering)
        return clustering

    site.publish_clustering = publish_clustering
    watchdog = Watchdog(site.monitor, lambda _partitions: None, 60)
    routes = create_probe_routes(watchdog, create_registry(config.name, site.monitor, watchdog))
    routes += api.create_page_routes(config, site.monitor, site.backend, lambda: site.unready_reason)
    with serve_http(config.web, routes) as url:
        site.address = url.replace("0.0.0.0", "127.0.0.1")
        yield site


@pytest.fixture
def site():
    with serve_site() as site:
        yield site


def find_browser(*names):
    """Return the path of the first of `names` that is installed."""
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]} on PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium", "chromium-browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def tab(browser, request):
    """A tab of desktop size, unless the test gives other options as an indirect parameter.

    It fails the test if a script throws, the Content-Security-Policy blocks something, or another host is used.
    """
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    tab, errors = browser.new_page(**getattr(request, "param", DESKTOP)), []
    tab.on("pageerror", lambda error: errors.append(error.stack))
    tab.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    tab.on("request", lambda sent: "http://127.0.0.1:" in sent.url or errors.append(sent.url))
    yield tab
    tab.close()
    assert not errors


@pytest.fixture
def slow_solver(monkeypatch):
    """Makes each query with k = 9 run until it is cancelled. `started` and `stopped` report its progress."""
    events = SimpleNamespace(started=threading.Event(), stopped=threading.Event())
    execute_query = results.execute_query

    def execute_slowly(options, *arguments):
        if options.k != 9:
            return execute_query(options, *arguments)
        events.started.set()
        try:
            while check_deadline():
                time.sleep(0.02)
        finally:
            events.stopped.set()

    monkeypatch.setattr(results, "execute_query", execute_slowly)
    return events


def send_request(site, path, body=None, headers=JSON_HEADERS, method=None):
    """Return the status, the body and the headers of the response."""
    with closing(http.client.HTTPConnection(site.address.removeprefix("http://"), timeout=200)) as connection:
        connection.request(method or ("POST" if body else "GET"), path, body, headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def fetch_json(site, path, body=None):
    status, text, _ = send_request(site, path, body and json.dumps(body))
    return status, json.loads(text)
