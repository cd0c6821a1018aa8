"""A constrained clustering on the live page, in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from sketches import Coreset
from streamproc.protocol import QueryOptions
from streamproc.results import execute_query
from streamproc.views.scene import SceneBuilder
from tests.web.conftest import browser, make_blobs, make_record, site, tab

__all__ = ["browser", "site", "tab"]


def test_the_page_shows_shares_and_colours_by_the_rule(site, tab):
    coreset = Coreset(make_blobs([(0, 0), (6, 0)]), groups=np.repeat(["<b>", "c"], 200))
    clustering = execute_query(QueryOptions(k=2, fair=0.05), make_record([]), coreset)
    cluster_indices = np.array(SceneBuilder().build_scene(clustering, coreset).cluster_indices)
    assert np.mean(np.flatnonzero(cluster_indices == 0) < 200) == pytest.approx(0.5, abs=0.07)
    site.publish_clustering()
    site.monitor.record_clustering(clustering, coreset)
    tab.goto(site.address)
    expect(tab.locator("thead th")).to_contain_text(["Share of “<b>”", "Share of “c”"])
    expect(tab.locator("#caption")).to_contain_text("Constraints: fair 0.05.")
