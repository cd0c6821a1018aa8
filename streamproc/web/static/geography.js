// The Mercator projection, its axes and the base map. Both projected coordinates are in degrees of longitude.

import { formatLatitude, formatLongitude } from "./format.js";
import { createFormatter } from "./plots.js";

const MAX_LATITUDE = 85; // the projection is infinite at the poles
const DEFAULT_VIEW_LATITUDE = 72;
const RADIANS_PER_DEGREE = Math.PI / 180;
const TICK_STEPS = [1, 2, 5, 10, 20, 30, 60, 90];

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

export const projectLatitude = (latitude) =>
  Math.asinh(Math.tan(clamp(latitude, -MAX_LATITUDE, MAX_LATITUDE) * RADIANS_PER_DEGREE)) / RADIANS_PER_DEGREE;

const unprojectLatitude = (y) => Math.atan(Math.sinh(y * RADIANS_PER_DEGREE)) / RADIANS_PER_DEGREE;

// Returns the scene's default box without the margin beyond the map's edge, or in the stretched polar regions.
export function clipToWorld({ inlier_box: box, centers }, meridian) {
  const limit = centers.reduce((max, [, latitude]) => Math.max(max, Math.abs(latitude) + 5), DEFAULT_VIEW_LATITUDE);
  return box.map(([x, y]) => [clamp(x, meridian - 183, meridian + 183), clamp(y, -limit, limit)]);
}

// Places ticks at round numbers of degrees within `limits`.
class DegreeTicker extends Bokeh.BasicTicker {
  static __name__ = "DegreeTicker";

  get_ticks_no_defaults(start, end, crossLocation, tickCount) {
    const [low, high] = [start, end].map((value) => clamp(this.unproject(value), ...this.limits));
    const minStep = (high - low) / tickCount;
    const step = minStep > 1 ? TICK_STEPS.find((each) => each >= minStep) : this.get_interval(low, high, tickCount);
    const first = Math.ceil(low / step);
    const length = high > low ? Math.floor(high / step) - first + 1 : 0;
    return { major: Array.from({ length }, (_, index) => this.project((first + index) * step)), minor: [] };
  }
}

// Returns the ticker and the formatter of each axis, for a map around the longitude `meridian`.
export function createGeographicAxes(meridian) {
  const createTicker = (limits, project, unproject) =>
    Object.assign(new DegreeTicker(), { limits, project, unproject });
  return [
    {
      ticker: createTicker([meridian - 180, meridian + 180], Number, Number),
      formatter: createFormatter((x) => formatLongitude(x, 6)),
    },
    {
      ticker: createTicker([-MAX_LATITUDE, MAX_LATITUDE], projectLatitude, unprojectLatitude),
      formatter: createFormatter((y) => formatLatitude(unprojectLatitude(y), 6)),
    },
  ];
}

// Returns the projected outline of each land polygon. Holes are omitted, so enclaves come last and stay visible.
export async function loadCountryOutlines(meridian) {
  const { features } = await (await fetch("static/countries.geojson")).json();
  const rings = features.flatMap(({ geometry }) => geometry.coordinates).sort((a, b) => b.length - a.length);
  return (meridian ? [0, 360] : [0]).flatMap((shift) =>
    rings.map(([ring]) => ({
      xs: ring.map(([longitude]) => longitude + shift),
      ys: ring.map(([, latitude]) => projectLatitude(latitude)),
    })),
  );
}
