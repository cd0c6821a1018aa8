// Formatting of numbers, times and coordinates.

import { createElement } from "./dom.js";

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const formatsByDigits = [];

export function formatNumber(value, digits = 5) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(3);
  formatsByDigits[digits] ??= new Intl.NumberFormat("en", { maximumSignificantDigits: digits });
  return (size >= 10 ** (digits - 1) ? integerFormat : formatsByDigits[digits]).format(value);
}

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatSigned = (value, digits) =>
  `${value > 0 ? "+" : value < 0 ? "−" : ""}${formatNumber(Math.abs(value), digits)}`;

export const formatPercent = (fraction) => `${formatNumber(100 * fraction, 2)}%`;

// The time is local, and has a date unless that is today's.
export function formatTime(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { hourCycle: "h23", timeStyle: "medium", dateStyle: isToday ? undefined : "medium" });
}

function formatDegrees(value, decimals, [negative, positive]) {
  const size = Number(Math.abs(value).toFixed(decimals));
  return `${size}°${size % 180 === 0 ? "" : value < 0 ? negative : positive}`;
}

export const formatLongitude = (value, decimals) => formatDegrees(value - 360 * Math.round(value / 360), decimals, "WE");

export const formatLatitude = (value, decimals) => formatDegrees(value, decimals, "SN");

// An interval can be asymmetric, so this shows its longer side. A null upper end is unbounded.
export function createMargin(value, [low, high] = []) {
  if (high === null) return createElement("small", {}, ` at least ${formatNumber(low)}, no upper bound`);
  if (!(high > low && value > 0)) return "";
  const title = `95% interval: ${formatNumber(low)} to ${formatNumber(high)}`;
  return createElement("small", { title }, ` ±${formatPercent(Math.max(high - value, value - low) / value)}`);
}
