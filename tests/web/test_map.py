"""The map and the table of the live page, in Chromium."""

from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

from sketches.plotting.colours import get_cluster_colour
from tests.web.browser import PHONE, get_cluster_rows, read_map, wait_for_map

CITIES = {"France": (2.35, 48.86), "Belgium": (4.35, 50.85), "Japan": (139.7, 35.7), "Peru": (-77, -12)}


def publish_cities(site, **fields):
    site.publish_clustering(list(CITIES.values()), 0.3, ids=[12, 19, 3, 4], metric="haversine", **fields)


def assert_labels_are_disjoint(labels):
    """An 11 px bold digit is about 7 px wide."""
    for first, second in combinations(labels, 2):
        distance_x, distance_y = (
            abs(first["pixel"][axis] + first[offset] - second["pixel"][axis] - second[offset])
            for axis, offset in enumerate(("x_offset", "y_offset"))
        )
        assert distance_x >= 3.5 * (len(first["text"]) + len(second["text"])) + 4 or distance_y >= 13


def send_touches(tab, *steps):
    """Touch the screen at each step's points in turn, and release."""
    session = tab.context.new_cdp_session(tab)
    for index, points in enumerate(steps):
        touch_points = [{"id": finger, "x": x, "y": y} for finger, (x, y) in enumerate(points)]
        event = {"type": "touchMove" if index else "touchStart", "touchPoints": touch_points}
        session.send("Input.dispatchTouchEvent", event)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def open_world_map(site, tab):
    publish_cities(site)
    tab.goto(site.address)
    tab.locator("#map").scroll_into_view_if_needed()
    return wait_for_map(tab, lambda state: state["polygon_count"] > 1000 and len(state["labels"]) == 4)


def find_ring(state, cluster_id):
    return next(ring for ring in state["rings"] if ring["fill_color"] == get_cluster_colour(cluster_id))


def test_map_with_mouse_and_keyboard(site, tab):
    home = open_world_map(site, tab)
    assert_labels_are_disjoint(home["labels"])
    map_box, zoom_box = (tab.locator(selector).bounding_box() for selector in ("#map", "#zoom"))
    assert map_box["x"] + map_box["width"] <= zoom_box["x"]
    expect(tab.locator("#credit")).to_contain_text("Natural Earth")
    expect(get_cluster_rows(tab).locator("td:nth-child(2)")).to_have_text(
        ["Japan", "Peru", "France", "Belgium"]
    )
    expect(tab.locator("#table-note")).to_contain_text("in km")

    x, y = find_ring(home, 3)["pixel"]
    tab.mouse.move(x, y)
    expect(tab.locator("#cluster-table tr.highlighted th")).to_have_text("3")
    expect(tab.locator("#card-title")).to_have_text("Cluster 3 · Japan")
    tab.mouse.wheel(0, -200)
    zoomed = wait_for_map(tab, lambda state: state["span"] < 0.9 * home["span"])
    tab.mouse.down()
    tab.mouse.move(x - 100, y, steps=3)
    tab.mouse.up()
    moved = wait_for_map(tab, lambda state: state["center"] > zoomed["center"] + 5)
    publish_cities(site, sequence=2)
    expect(tab.locator("#updated")).to_contain_text("Clustering 2")
    assert read_map(tab)["center"] == pytest.approx(moved["center"], abs=1)

    get_cluster_rows(tab).nth(1).hover()
    assert read_map(tab)["highlight"][0]["x"] == -77
    tab.mouse.move(0, 0)
    get_cluster_rows(tab).first.get_by_role("button").focus()
    for key in ("End", "Enter"):
        tab.keyboard.press(key)
    assert read_map(tab)["highlight"][0]["x"] == pytest.approx(4.35)

    tab.locator("#map").focus()
    for key in ("0", "+", "ArrowLeft"):
        tab.keyboard.press(key)
    state = read_map(tab)
    assert state["span"] < home["span"] and state["center"] < home["center"]
    for key in "----":
        tab.keyboard.press(key)
    state = read_map(tab)
    assert state["span"] > 720 and (min(state["ticks"]), max(state["ticks"])) == (-180, 180)


@pytest.mark.parametrize("tab", [PHONE], indirect=True)
def test_map_and_table_on_a_phone(site, tab):
    home = open_world_map(site, tab)
    assert_labels_are_disjoint(home["labels"])
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    map_box, zoom_box = (tab.locator(selector).bounding_box() for selector in ("#map", "#zoom"))
    assert zoom_box["y"] + zoom_box["height"] <= map_box["y"]
    x, y = find_ring(home, 4)["pixel"]
    tab.touchscreen.tap(x, y)
    expect(tab.locator("#card-title")).to_have_text("Cluster 4 · Peru")
    send_touches(tab, *([(200 - spread, y), (200 + spread, y)] for spread in range(20, 100, 10)))
    zoomed = wait_for_map(tab, lambda state: state["span"] < 0.9 * home["span"])
    send_touches(tab, *([(x, y)] for x in range(250, 150, -20)))
    wait_for_map(tab, lambda state: state["center"] > zoomed["center"] + 5)

    tab.get_by_role("button", name="latitude").tap()
    expect(get_cluster_rows(tab).locator("th")).to_have_text(["19", "12", "3", "4"])
    scroller = tab.locator("#cluster-table .scroll")
    assert scroller.evaluate("(node) => node.scrollLeft") > 0
    assert get_cluster_rows(tab).first.locator("th").bounding_box()["x"] == pytest.approx(
        scroller.bounding_box()["x"], abs=1
    )


def test_thousands_of_clusters_are_sorted_paged_and_labelled(site, tab):
    centers = np.random.default_rng(0).uniform(0, 1000, (3000, 2))
    columns = ["<script>", "<img src=x onerror=alert(1)>"]
    site.publish_clustering(centers, columns=columns, warnings=["<b>text</b>"])
    tab.goto(site.address)
    rows = get_cluster_rows(tab)
    expect(tab.locator("#cluster-table thead th")).to_have_text(["Id", "Size", "Mean distance", *columns])
    expect(tab.locator("#warnings")).to_have_text("Warning: <b>text</b>")
    assert tab.locator("main script, main img, main b").count() == 0
    expect(tab.locator("#hidden-markers")).to_contain_text("Zoom in for 1,000 more rings")

    tab.get_by_role("button", name=columns[0]).press("Enter")
    tab.get_by_role("button", name="Next").click()
    cluster_id = int(np.argsort(-centers[:, 0])[100])
    expect(rows.first.locator("th")).to_have_text(str(cluster_id))
    rows.first.click()
    for _ in range(2):
        tab.get_by_role("button", name="Zoom here").click()
    state = wait_for_map(tab, lambda state: len(state["labels"]) == len(state["rings"]) < 100)
    assert str(cluster_id) in [label["text"] for label in state["labels"]]
    assert_labels_are_disjoint(state["labels"])

    # An update changes neither the selected text nor its row, until the selection ends.
    rows.first.locator("td").last.select_text()
    selected_text = tab.evaluate("String(getSelection())")
    site.publish_clustering(sequence=2)
    expect(tab.locator("#updated")).to_contain_text("Clustering 2")
    expect(tab.locator("#clusters").get_by_text("Updates pause")).to_be_visible()
    assert selected_text and tab.evaluate("String(getSelection())") == selected_text
    tab.evaluate("getSelection().removeAllRanges()")
    expect(rows).to_have_count(3)
