// The drift report: how the live points differ from those of a baseline clustering.

import { createElement, getElement, setText } from "./dom.js";
import { formatCount, formatNumber, formatPercent, formatSigned, formatTime } from "./format.js";

const MAX_ITEMS = 50;
const MAX_COORDINATES = 3;

const describeCenter = (center) =>
  center.length > MAX_COORDINATES ? "" : ` at (${center.map((value) => formatNumber(value)).join(", ")})`;

function showList(id, entries, describeEntry, emptyText) {
  const items = entries.slice(0, MAX_ITEMS).map(describeEntry);
  if (entries.length > MAX_ITEMS) items.push([`${formatNumber(entries.length - MAX_ITEMS)} more are in the JSON.`]);
  const createItem = (texts) => createElement("li", {}, ...texts.map((text) => createElement("span", {}, text)));
  setText(id, ...(items.length ? items : [[emptyText]]).map(createItem));
}

export function showDrift(drift) {
  getElement("drift").hidden = !drift;
  if (!drift) return;
  const formatGain = (gain) => (gain === null ? "unbounded" : formatPercent(gain));
  const [low, high] = drift.retrain_gain_interval;
  const baselineNote = drift.baseline_time ? `, against the baseline of ${formatTime(drift.baseline_time)}` : "";
  setText("drift-time", `Measured at ${formatTime(drift.time)}${baselineNote}`);
  const intervalNote = low === high ? "" : ` 95% interval: ${formatGain(low)} to ${formatGain(high)}`;
  setText("drift-gain", formatGain(drift.retrain_gain), createElement("small", {}, intervalNote));
  setText("drift-warnings", drift.warnings.map((warning) => `Warning: ${warning}`).join(" "));
  showList(
    "drift-sizes",
    drift.size_changes,
    ({ cluster, baseline_size: before, size }) => [
      `Baseline cluster ${cluster}`,
      `${formatNumber(before)} → ${formatNumber(size)}${before ? ` (${formatSigned(100 * (size / before - 1), 2)}%)` : ""}`,
    ],
    "None beyond sampling error.",
  );
  showList(
    "drift-clusters",
    drift.new_clusters,
    ({ center, size, nearest_cluster: nearest, example_ids: ids }) => [
      `${formatCount(Math.round(size), "point")}${describeCenter(center)}, nearest to baseline cluster ${nearest}`,
      ids.length ? `Example ids: ${ids.join(", ")}` : "",
    ],
    "None.",
  );
}
