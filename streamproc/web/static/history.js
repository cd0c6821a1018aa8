// The chart of recent costs, and the list of recent changes.

import { createElement, createSwatch, getThemeColour, observeTheme, setText } from "./dom.js";
import { formatNumber, formatTime } from "./format.js";
import { addGlyph, applyFigureTheme, createFigure, createFormatter, setRows } from "./plots.js";

const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });

export class CostChart {
  #container;
  #figure;
  #layers;
  #samples = [];

  // `onSelect` receives the time of the clustering that is nearest to a click, as the worker wrote it.
  constructor(container, onSelect) {
    this.#container = container;
    const figure = (this.#figure = createFigure({ name: "costs", x_axis_type: "datetime", min_border_right: 24 }));
    figure.xaxes[0].formatter = createFormatter(formatTime);
    figure.yaxes[0].formatter = createFormatter((cost) => (cost < 1e15 ? compactFormat.format(cost) : formatNumber(cost)));
    for (const axis of [...figure.xaxes, ...figure.yaxes]) axis.ticker.desired_num_ticks = 4;
    this.#layers = {
      interval: addGlyph(figure, "VArea", ["x", "y1", "y2"], { fill_alpha: 0.18 }),
      line: addGlyph(figure, "Line", ["x", "y"], { line_width: 2 }),
      marker: addGlyph(figure, "Scatter", ["x", "y"], { size: 9, line_color: null }),
    };
    figure.on_event("tap", ({ x }) => {
      const getDistance = (sample) => Math.abs(sample.x - x);
      onSelect(this.#samples.reduce((best, each) => (getDistance(each) < getDistance(best) ? each : best)).time);
    });
    observeTheme(() => {
      const { interval, line, marker } = this.#layers;
      applyFigureTheme(figure);
      interval.glyph.fill_color = line.glyph.line_color = marker.glyph.fill_color = getThemeColour("accent");
    });
    Bokeh.Plotting.show(figure, container);
  }

  // The marker is on the clustering of the time `markedTime`.
  showCosts(costs, markedTime) {
    // A null upper end is unbounded. It does not affect the scale, and its band extends to the top of the chart.
    const minCost = Math.min(...costs.map(([, , low]) => low));
    const maxCost = Math.max(...costs.map(([, cost, , high]) => high ?? cost));
    const margin = Math.max(0.15 * (maxCost - minCost), 0.005 * maxCost) || 1;
    const samples = costs.map(([time, y, y1, y2]) => ({ time, x: Date.parse(time), y, y1, y2: y2 ?? maxCost + margin }));
    const [first, last] = [samples[0], samples.at(-1)];
    const duration = Math.max(last.x - first.x, 10_000);
    this.#samples = samples;
    this.#figure.x_range.setv({ start: last.x - 1.02 * duration, end: last.x + 0.02 * duration });
    this.#figure.y_range.setv({ start: Math.max(0, minCost - margin), end: maxCost + margin });
    setRows(this.#layers.interval, samples);
    setRows(this.#layers.line, samples);
    setRows(this.#layers.marker, samples.filter(({ time }) => time === markedTime));
    const describeSample = ({ x, y }) => `${formatNumber(y)} at ${formatTime(x)}`;
    this.#container.ariaLabel = `Cost went from ${describeSample(first)} to ${describeSample(last)}`;
  }
}

export function showChanges(changes) {
  const items = changes.map(([time, { type, cluster, others = [] }, colour]) => {
    const verb = { born: "was born" }[type] ?? type;
    const preposition = type === "merged" ? "into" : "from";
    const text = `Cluster ${cluster} ${verb}${others.length ? ` ${preposition} ${others.join(", ")}` : ""}`;
    const description = createElement("span", {}, createSwatch(colour), text);
    return createElement("li", {}, description, createElement("time", {}, formatTime(time)));
  });
  setText("changes", ...(items.length ? items.reverse() : [createElement("li", {}, "None recently.")]));
}
