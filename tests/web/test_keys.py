"""The API, the metrics and the live page of a keyed stream."""

import json
from contextlib import closing
from datetime import timedelta
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from streamproc.monitoring.monitor import Monitor
from streamproc.protocol import get_utc_now
from streamproc.web.keys import KeyListParameters, list_keys
from tests.operations.test_server import http_get
from tests.web.browser import DESKTOP, PHONE, get_cluster_rows, submit_k
from tests.web.conftest import make_record, serve_site
from tests.worker.test_keyed_sequences import KeyedFixture, X

MARKUP_KEY = '<img src=x onerror="alert(1)"> &key=é+#'


@pytest.fixture
def site():
    with serve_site(key_by="city") as site, closing(KeyedFixture(site.config, site.monitor)) as site.keys:
        site.monitor.record_heartbeat()
        site.monitor.record_assignment(0, {})
        for key, count in (("Berlin", 120), (MARKUP_KEY, 50), ("", 20)):
            site.keys.sketch.insert(X[:count], keys=key)
        site.keys.publish_keys()
        yield site


def test_api_serves_each_key_and_rejects_other_parameters(site):
    def get_path(path):
        return http_get(f"{site.address.rstrip('/')}{path}")

    for key, count in ((MARKUP_KEY, 50), ("", 20)):
        record = json.loads(get_path(f"/api/clustering?{urlencode({'key': key})}")[1])
        assert (record["key"], record["points"]) == (key, count)
    statuses = [get_path(f"/api/clustering{query}")[0] for query in ("", "?key=a&key=b", "?city=a", "?key=a")]
    assert statuses == [400, 400, 400, 404]
    listed = json.loads(get_path("/api/page/keys?search=BER")[1])
    assert (listed["key_count"], [row["key"] for row in listed["keys"]]) == (3, ["Berlin"])
    assert 'streamproc_keys{stream="riders"} 3.0' in get_path("/metrics")[1]


def test_key_list_reports_recent_change_and_reaches_every_key():
    monitor, now = Monitor(), get_utc_now()
    for minutes, extra_points in ((20, 0), (6, 10), (1, 25)):
        time = now - timedelta(minutes=minutes)
        monitor.record_keyed_clusterings([make_record([], key="busy", points=1000 + extra_points, time=time)])
    monitor.record_keyed_clusterings(make_record([], key=f"{index}", points=index) for index in range(1, 120))
    pages = [list_keys(monitor.get_key_histories(), KeyListParameters(page=page)).keys for page in range(3)]
    assert [row.points for page in pages for row in page] == [1025, *range(119, 0, -1)]
    assert [row.change for row in pages[0][:2]] == [15, None]


@pytest.mark.parametrize("tab", [DESKTOP, PHONE], indirect=True, ids=["desktop", "phone"])
def test_page_lists_keys_and_shows_the_selected_one(site, tab):
    keys = tab.locator("#key-table tbody th")
    tab.goto(f"{site.address}/?key=")
    expect(keys).to_have_text(["Berlin", MARKUP_KEY, "(empty text)"])
    expect(tab.locator("#points")).to_have_text("20")
    keys.last.get_by_role("button").focus()
    for key in ("ArrowUp", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("#points")).to_have_text("50")
    assert parse_qs(urlsplit(tab.url).query) == {"key": [MARKUP_KEY]}
    submit_k(tab, 3)
    expect(get_cluster_rows(tab)).to_have_count(3)
    assert tab.locator("img").count() == 1
    assert tab.evaluate("document.documentElement.scrollWidth") == tab.viewport_size["width"]
    tab.get_by_role("button", name="Back to live").click()

    site.keys.sketch.insert(X[20:27], keys="")
    site.keys.sketch.delete(X[:50], keys=MARKUP_KEY)
    site.keys.publish_keys(["", MARKUP_KEY])
    expect(tab.locator("#detail")).to_have_text("This key has no clustering.")
    expect(tab.locator("#map")).to_be_hidden()
    tab.get_by_role("button", name="Recent change").click()
    expect(tab.locator("#key-table tbody td:nth-child(3)")).to_have_text(["+7", "–"])
    tab.get_by_label("Search keys").fill("ber")
    expect(keys).to_have_text(["Berlin"])
