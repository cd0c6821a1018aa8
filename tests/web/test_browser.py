"""The live page in Chromium: its states, its queries and its history."""

import json
import math
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from streamproc.drift_records import Drift, NewCluster, SizeChange
from streamproc.protocol import Change, get_utc_now
from tests.web.browser import DESKTOP, PHONE, get_cluster_rows, submit_k
from tests.web.conftest import fetch_json, make_record, serve_site


def test_page_shows_each_worker_phase(site, tab, monkeypatch):
    monitor, phase = site.monitor, tab.locator("#phase")
    tab.goto(site.address)
    expect(phase).to_have_text("Starting")
    monitor.record_heartbeat()
    expect(phase).to_have_text("Standby")
    with monkeypatch.context() as patch:
        patch.setattr(monitor._state, "broker_response_at", -1000.0)
        expect(phase).to_have_text("Kafka unreachable")
    monitor.record_assignment(0, {0: 0})
    monitor.record_end_offsets(0, {0: 5000})
    expect(phase).to_have_text("Catching up")
    expect(tab.locator("#lag")).to_have_text("5,000")
    monitor.record_offsets(0, {0: 5000})
    monitor.record_clustering(make_record([]))
    expect(phase).to_have_text("No live points")
    site.publish_clustering(cost_interval=(700.0, math.inf))
    expect(tab.locator("#cost")).to_have_text("750 at least 700, no upper bound")
    site.unready_reason = "Shard 0 has stalled"
    expect(tab.locator("#detail")).to_contain_text(site.unready_reason)
    site.unready_reason = None
    tab.context.set_offline(True)
    expect(phase).to_have_text("Disconnected")
    site.publish_clustering(exact=True, points=620)
    tab.context.set_offline(False)
    expect(phase).to_have_text("Live")
    expect(tab.locator("#points")).to_have_text("620")
    expect(tab.locator("#caption")).to_contain_text("all 620 points, at 600 distinct positions")


@pytest.mark.parametrize("tab", [DESKTOP, PHONE], indirect=True, ids=["desktop", "phone"])
def test_queries_and_history_never_contradict_the_page(site, tab, slow_solver):
    rows, phase, message = get_cluster_rows(tab), tab.locator("#phase"), tab.locator("#message")
    back = tab.get_by_role("button", name="Back to live")
    for sequence in (1, 2, 3):
        time = get_utc_now() - timedelta(minutes=3 - sequence)
        site.publish_clustering(
            sequence=sequence, points=100 * sequence, time=time, changes=[Change("born", sequence)]
        )
    tab.goto(site.address)
    expect(tab.locator("#changes li")).to_contain_text(["3 was born", "2 was born", "1 was born"])

    # The second of two quick queries replaces the first, and the badge says that the view is not live.
    submit_k(tab, 9)
    assert slow_solver.started.wait(60)
    submit_k(tab, 5)
    expect(rows).to_have_count(5)
    expect(phase).to_have_text("Paused")

    # While the worker restarts, the message stays with the answer that it describes.
    site.monitor.record_revocation(0)
    expect(phase).to_have_text("Standby")
    site.publish_clustering(sequence=4, points=400)
    expect(phase).to_have_text("Paused")
    expect(message).to_contain_text("Showing k = 5")
    expect(rows).to_have_count(5)

    # "Back to live" stops a pending query, whose reply then changes nothing.
    slow_solver.started.clear()
    slow_solver.stopped.clear()
    submit_k(tab, 9)
    assert slow_solver.started.wait(60)
    back.press("Enter")
    assert slow_solver.stopped.wait(60)
    expect(tab.locator("#points")).to_have_text("400")
    expect(phase).to_have_text("Live")
    expect(message).to_be_empty()

    # Another viewer's slow query is named, and can be cancelled.
    slow_solver.started.clear()
    with ThreadPoolExecutor() as executor:
        other = executor.submit(fetch_json, site, "/api/page/view", {"k": 9})
        assert slow_solver.started.wait(60)
        submit_k(tab, 2)
        expect(message).to_contain_text("Waiting for another viewer's query (k = 9")
        tab.get_by_role("button", name="Cancel that query").press("Enter")
        assert other.result() == (422, {"error": "the query was cancelled"})
    expect(rows).to_have_count(2)
    back.click()

    for button, expected_points in (("Earlier", "300"), ("Earlier", "200"), ("Later", "300")):
        tab.get_by_role("button", name=button).press("Enter")
        expect(tab.locator("#points")).to_have_text(expected_points)
    expect(phase).to_have_text("Paused")
    tab.locator("#costs").click(position={"x": 60, "y": 40})
    expect(message).to_contain_text("Showing past clustering 1 ")
    tab.get_by_label("Local time of a past clustering").fill("2020-01-01T10:00")
    tab.get_by_role("button", name="Go").click()
    expect(message).to_contain_text("no clustering is retained for 2020")


@pytest.mark.parametrize("tab", [DESKTOP, PHONE], indirect=True, ids=["desktop", "phone"])
def test_page_shows_drift_and_ids_as_text(site, tab):
    large_id, markup_id = 2**63 - 1, "<b>text</b>"
    drift = Drift(
        time=get_utc_now(),
        objective="k-median",
        k=3,
        points=600,
        exact=False,
        baseline_cost=900,
        retrained_cost=750,
        retrain_gain=0.2,
        retrain_gain_interval=(0.15, None),
        size_changes=[SizeChange(4, 200, 300, (290, 310))],
        new_clusters=[NewCluster([5, 6], 40, 4, [large_id, markup_id])],
    )
    site.publish_clustering(drift=drift, example_id=large_id)
    tab.goto(site.address)
    expect(tab.locator("#drift-gain")).to_have_text("20% 95% interval: 15% to unbounded")
    expect(tab.locator("#drift-sizes")).to_contain_text("200 → 300 (+50%)")
    expect(tab.locator("#drift-clusters")).to_contain_text(f"Example ids: {large_id}, {markup_id}")
    expect(get_cluster_rows(tab).first).to_contain_text(str(large_id))
    site.publish_clustering(example_id=markup_id)
    expect(tab.locator("#drift")).to_be_hidden()
    get_cluster_rows(tab).first.get_by_role("button").press("Enter")
    expect(tab.locator("#card-details")).to_contain_text(f"example id {markup_id}")
    assert tab.locator("main b").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") == tab.viewport_size["width"]


def test_page_prompts_for_the_token(tab):
    token, urls = "token-for-this-test-only", []
    tab.on("request", lambda request: urls.append(request.url))
    with serve_site(token=token) as site:
        site.publish_clustering()
        tab.goto(site.address)
        expect(tab.locator("#phase")).to_have_text("Token required")
        for value, expected_detail in (("wrong", "rejected that token"), (token, "^$")):
            tab.get_by_label("Access token").fill(value)
            tab.keyboard.press("Enter")
            expect(tab.locator("#detail")).to_have_text(re.compile(expected_detail))
        expect(get_cluster_rows(tab)).to_have_count(3)
        expect(tab.locator("#login")).to_be_hidden()
        with tab.expect_download() as download:
            tab.get_by_role("link", name="JSON").click()
        assert json.loads(download.value.path().read_text())["points"] == 600
    assert not any(token in url for url in urls)


def test_live_demo_updates_until_interrupted(tab):
    command = [sys.executable, "-m", "streamproc", "demo", "--live", "--port", "0", "--points", "10000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        try:
            tab.goto(next(match[0] for line in demo.stderr if (match := re.search(r"http://\S+", line))))
            expect(get_cluster_rows(tab)).to_have_count(6, timeout=200_000)
            expect(tab.locator("#cost")).not_to_have_text(tab.locator("#cost").text_content())
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
            expect(tab.locator("#phase")).to_have_text("Disconnected")
        finally:
            demo.kill()
