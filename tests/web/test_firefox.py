"""The live page in Firefox. It is driven over WebDriver BiDi, since Playwright needs its own patched build."""

import asyncio
import json
import re
import subprocess

import aiohttp

from tests.web.browser import READ_MAP_SCRIPT
from tests.web.conftest import find_browser

PREFERENCES = 'user_pref("network.dns.disabled", true);'  # prevents background requests to other hosts
SCRIPT = f"""(async () => {{
  const readMap = {READ_MAP_SCRIPT};
  const readIds = () => [...document.querySelectorAll("#cluster-table tbody th")].map((cell) => cell.textContent);
  async function waitUntil(condition) {{
    while (!condition()) await new Promise((resolve) => setTimeout(resolve, 100));
  }}
  await waitUntil(() => readMap()?.polygon_count > 1000 && readMap().labels.length === 3);
  const [home, liveIds] = [readMap(), readIds()];
  document.getElementById("zoom-in").click();
  const zoomFactor = home.span / readMap().span;
  document.getElementById("k").value = 2;
  document.getElementById("submit").click();
  await waitUntil(() => readIds().length === 2);
  return JSON.stringify([liveIds, zoomFactor.toFixed(1), document.getElementById("phase").textContent]);
}})()"""


async def evaluate_script(browser_url, page_url):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{browser_url}/session") as socket:

        async def send_command(method, **parameters):
            await socket.send_json({"id": 1, "method": method, "params": parameters})
            reply = await socket.receive_json(timeout=120)
            assert reply["type"] == "success", reply
            return reply["result"]

        await send_command("session.new", capabilities={})
        context = (await send_command("browsingContext.getTree"))["contexts"][0]["context"]
        await send_command("browsingContext.navigate", context=context, url=page_url, wait="complete")
        outcome = await send_command(
            "script.evaluate", expression=SCRIPT, target={"context": context}, awaitPromise=True
        )
        assert outcome["type"] == "success", outcome
        return json.loads(outcome["result"]["value"])


def test_page_draws_zooms_and_queries(site, tmp_path):
    site.publish_clustering(ids=[4, 7, 9], metric="haversine")
    (tmp_path / "user.js").write_text(PREFERENCES)
    options = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile", tmp_path]
    with subprocess.Popen(
        [find_browser("firefox-esr", "firefox"), *options], stderr=subprocess.PIPE, text=True
    ) as firefox:
        try:
            browser_url = next(match[0] for line in firefox.stderr if (match := re.search(r"ws://\S+", line)))
            result = asyncio.run(evaluate_script(browser_url, site.address))
        finally:
            firefox.kill()
    assert result == [["4", "7", "9"], "1.6", "Paused"]
