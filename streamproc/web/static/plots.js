// What the map and the cost chart share: Bokeh figures in the page's theme.

import { getThemeColour } from "./dom.js";

// Bokeh's own formatter for a callback evaluates source text, which the Content-Security-Policy forbids.
class CallbackFormatter extends Bokeh.TickFormatter {
  static __name__ = "CallbackFormatter";

  doFormat(ticks) {
    return ticks.map((tick) => this.formatTick(tick));
  }
}

export const createFormatter = (formatTick) => Object.assign(new CallbackFormatter(), { formatTick });

export function createFigure(options) {
  const figure = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both",
    toolbar_location: null,
    tools: [],
    lod_threshold: null, // otherwise most dots disappear during a drag
    x_range: new Bokeh.Range1d(),
    y_range: new Bokeh.Range1d(),
    min_border: 1,
    min_border_left: 46,
    min_border_bottom: 22,
    ...options,
  });
  for (const axis of [...figure.xaxes, ...figure.yaxes]) {
    axis.setv({
      axis_line_color: null,
      major_tick_line_color: null,
      minor_tick_line_color: null,
      major_tick_out: 0,
      major_label_text_font: "system-ui, sans-serif",
      major_label_text_font_size: "11px",
    });
  }
  return figure;
}

export function applyFigureTheme(figure, background = "card") {
  figure.setv({
    background_fill_color: getThemeColour(background),
    border_fill_color: getThemeColour("card"),
    outline_line_color: getThemeColour("line"),
  });
  for (const axis of [...figure.xaxes, ...figure.yaxes]) axis.major_label_text_color = getThemeColour("muted");
  for (const grid of [...figure.xgrids, ...figure.ygrids]) grid.grid_line_color = getThemeColour("grid");
}

// Adds a glyph whose `fields` are the columns of the same names, and returns its renderer.
export function addGlyph(figure, type, fields, properties = {}) {
  const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(fields.map((field) => [field, []])) });
  const columns = Object.fromEntries(fields.map((field) => [field, { field }]));
  return figure.add_glyph(new Bokeh[type]({ ...columns, ...properties }), source);
}

// Replaces a renderer's data by `rows`, which are objects with a property for each column.
export function setRows({ data_source: source }, rows) {
  source.data = Object.fromEntries(Object.keys(source.data).map((field) => [field, rows.map((row) => row[field])]));
}
