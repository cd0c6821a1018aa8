// Polls the worker and renders the page. Every figure comes from the one view that is shown.

import { buildUrl, describeError, fetchApi, fetchJson, hasToken, storeToken } from "./api.js";
import { ClusterPanel } from "./clusters.js";
import { describeCost } from "./descriptions.js";
import { createElement, getElement, setText } from "./dom.js";
import { showDrift } from "./drift.js";
import { createMargin, formatNumber, formatTime } from "./format.js";
import { CostChart, showChanges } from "./history.js";
import { formatKey, KeyPanel } from "./keys.js";
import { SnapshotLoader } from "./snapshots.js";

const POLL_INTERVAL_MS = 1000;
const STATUS_TIMEOUT_MS = 5000;
const VIEW_TIMEOUT_MS = 60_000;
const PHASE_LABELS = {
  connecting: "Connecting",
  starting: "Starting",
  "kafka-down": "Kafka unreachable",
  unhealthy: "Not working",
  standby: "Standby",
  follower: "Not the leader",
  "catching-up": "Catching up",
  empty: "No live points",
  live: "Live",
  paused: "Paused",
  disconnected: "Disconnected",
  unauthorized: "Token required",
};

let selectedKey = new URLSearchParams(location.search).get("key"); // null if none is selected
let status = { phase: "connecting", detail: "" };
let live = null; // { view, version, hasCoreset } of the latest clustering
let liveRequest = null;
let liveError = "";

const snapshots = new SnapshotLoader(renderPage);
const clusterPanel = new ClusterPanel();
const costChart = new CostChart(getElement("costs"), (time) => snapshots.loadPastClustering(selectedKey, time));
const keyPanel = new KeyPanel(selectKey, (firstKey) => selectedKey === null && selectKey(firstKey));

const getShownView = () => snapshots.snapshot?.view ?? live?.view;

function getClusteringParameters() {
  const { snapshot } = snapshots;
  return { key: selectedKey, at: snapshot && !snapshot.isAnswer ? snapshot.view.clustering.time : null };
}

function renderStatus() {
  const phase = status.phase !== "live" ? status.phase : snapshots.snapshot ? "paused" : liveError ? "catching-up" : "live";
  const detail = status.detail || liveError;
  document.body.dataset.phase = phase;
  setText("phase", PHASE_LABELS[phase]);
  setText("detail", detail);
  getElement("detail").hidden = !detail;
  getElement("login").hidden = phase !== "unauthorized";
  for (const [id, value, digits] of [["rate", status.event_rate, 2], ["lag", status.lag], ["rejected", status.rejected]]) {
    setText(id, value === undefined ? "–" : formatNumber(value, digits));
  }
}

function renderFigures(clustering) {
  const { snapshot } = snapshots;
  const warnings = clustering?.warnings ?? [];
  setText("warnings", ...warnings.map((warning) => createElement("li", {}, `Warning: ${warning}`)));
  getElement("warnings").hidden = !warnings.length;
  setText("points-name", snapshot ? `Points at ${formatTime(clustering.time)}` : "Live points");
  setText("points", clustering ? formatNumber(clustering.points) : "–");
  setText("cost", ...(clustering ? [formatNumber(clustering.cost), createMargin(clustering.cost, clustering.cost_interval)] : ["–"]));
  const costName = clustering?.objective === "k-center" ? "Radius" : "Cost";
  setText("cost-name", clustering ? `${costName}, ${clustering.objective}, k = ${formatNumber(clustering.k)}` : costName);
  setText("cost-note", clustering ? describeCost(clustering) : "");
  const title = clustering && (snapshot?.isAnswer ? "Answer" : `Clustering ${formatNumber(clustering.sequence)}`);
  setText("updated", clustering ? `${title} at ${formatTime(clustering.time)}` : "");
}

function renderPage() {
  const [view, { snapshot, request, message }] = [getShownView(), snapshots];
  renderStatus();
  renderFigures(view?.clustering);
  setText("shown-key", selectedKey === null ? "" : formatKey(selectedKey));
  setText("message", message);
  getElement("back").hidden = !(snapshot || request);
  getElement("cancel-other").hidden = !request?.blockingId;
  getElement("earlier").disabled = !view;
  getElement("later").disabled = !snapshot || snapshot.isAnswer;
  getElement("controls").hidden = !(view || request || message);
  Object.assign(getElement("json-link"), {
    href: buildUrl("api/clustering", getClusteringParameters()),
    hidden: Boolean(snapshot?.isAnswer),
  });
  for (const id of ["plot", "clusters"]) getElement(id).hidden = !view?.scene;
  for (const id of ["history", "feed"]) getElement(id).hidden = !live;
  if (view?.scene) clusterPanel.showView(view, snapshot?.isAnswer ? view : selectedKey, !snapshot);
  showDrift(view?.drift);
  if (!live) return;
  costChart.showCosts(live.view.costs, getClusteringParameters().at ?? live.view.clustering.time);
  showChanges(live.view.changes);
}

function selectKey(key) {
  if (key === selectedKey) return;
  liveRequest?.abort();
  [selectedKey, live, liveRequest, liveError] = [key, null, null, ""];
  history.replaceState(null, "", buildUrl(location.pathname, { key }));
  keyPanel.markKey(key);
  snapshots.returnToLive();
  if (key !== null) loadLiveView(null, false);
}

// This is separate from the status poll, so that a slow view is not reported as a disconnection.
async function loadLiveView(version, hasCoreset) {
  const request = (liveRequest = new AbortController());
  const signal = AbortSignal.any([request.signal, AbortSignal.timeout(VIEW_TIMEOUT_MS)]);
  const outcome = await fetchJson("page/view", { parameters: { key: selectedKey }, signal }).then(
    (view) => [{ view, version, hasCoreset }, ""],
    (error) => [live, `The latest clustering is not loaded: ${describeError(error)}.`],
  );
  if (request !== liveRequest) return;
  [live, liveError, liveRequest] = [...outcome, null];
  renderPage();
}

function applyStatus({ stream, key_by: keyBy, version, has_coreset: hasCoreset, ...reply }) {
  status = reply.status;
  document.title = `${stream} · streamproc`;
  setText("stream", stream);
  if (keyBy === null) selectKey(null);
  if (document.hidden || status.phase === "kafka-down") return; // an outage leaves the last view in place
  if (keyBy !== null) keyPanel.refresh(keyBy);
  if (version === null) {
    if (selectedKey !== null && status.phase === "live") status.detail = "This key has no clustering.";
    [live, liveError] = [null, ""];
    renderPage();
  } else if (!liveRequest && (version !== live?.version || hasCoreset > live.hasCoreset)) {
    loadLiveView(version, hasCoreset);
  }
}

function describeConnectionFailure(error) {
  if (error.status !== 401) {
    return { phase: "disconnected", detail: "The worker does not answer, so what is shown may be out of date. Trying again." };
  }
  const rejection = hasToken() ? "The worker rejected that token. " : "";
  return { phase: "unauthorized", detail: `${rejection}Enter the token that is set under [web].` };
}

async function pollStatus() {
  const key = selectedKey;
  try {
    await fetchJson("page/status", { parameters: { key }, signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) }).then(
      (reply) => key === selectedKey && applyStatus(reply),
      (error) => (status = describeConnectionFailure(error)),
    );
    renderStatus();
  } finally {
    setTimeout(pollStatus, POLL_INTERVAL_MS);
  }
}

async function downloadClustering() {
  const response = await fetchApi("clustering", { parameters: getClusteringParameters() });
  const href = URL.createObjectURL(await response.blob());
  createElement("a", { href, download: "clustering.json" }).click();
  URL.revokeObjectURL(href);
}

function handleSubmit(id, handler) {
  getElement(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handler();
  });
}

handleSubmit("query", () => snapshots.loadAnswer(selectedKey, getElement("k").valueAsNumber));
handleSubmit("time-form", () => snapshots.loadPastClustering(selectedKey, new Date(getElement("time").value).toISOString()));
handleSubmit("login", () => {
  storeToken(getElement("token").value.trim());
  getElement("token").value = "";
});
for (const step of ["earlier", "later"]) {
  getElement(step).onclick = () => snapshots.loadPastClustering(selectedKey, getShownView().clustering.time, step);
}
getElement("cancel-other").onclick = () => snapshots.cancelBlockingQuery();
getElement("back").onclick = () => {
  getElement("earlier").focus({ preventScroll: true }); // this button is about to be hidden
  snapshots.returnToLive();
};
// A link cannot send the token, so with one the JSON is fetched and saved as a file.
getElement("json-link").onclick = (event) => {
  if (!hasToken()) return;
  event.preventDefault();
  downloadClustering().catch((error) => setText("message", `Download failed: ${describeError(error)}.`));
};
keyPanel.markKey(selectedKey);
pollStatus();
