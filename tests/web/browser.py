"""Reads the Bokeh models behind the live page, whose plots are canvases."""

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}

READ_MAP_SCRIPT = """() => {
  const view = [...Bokeh.index].find((each) => each.model.name === "map");
  if (!view) return null;
  const { model, frame } = view;
  const { left, top } = view.el.getBoundingClientRect();
  const readRows = ({ data_source: source }) =>
    Array.from({ length: source.get_length() ?? 0 }, (_, index) => {
      const row = Object.fromEntries(Object.entries(source.data).map(([name, column]) => [name, column[index]]));
      return { ...row, pixel: [left + frame.x_scale.compute(row.x), top + frame.y_scale.compute(row.y)] };
    });
  const layers = Object.fromEntries(model.renderers.map((renderer) => [renderer.name, renderer]));
  const { start, end } = model.x_range;
  const [axis] = model.xaxes;
  const ticks = axis.ticker.get_ticks(start, end, model.x_range, 0).major;
  return {
    center: (start + end) / 2,
    span: end - start,
    ticks,
    tick_labels: axis.formatter.v_compute(ticks),
    polygon_count: layers.land.data_source.get_length(),
    rings: readRows(layers.rings),
    labels: readRows(layers.labels),
    highlight: readRows(layers.highlight),
  };
}"""


def read_map(tab):
    """Return the map's ranges, ticks and markers. A marker's `pixel` is its position in the window."""
    return tab.evaluate(READ_MAP_SCRIPT)


def wait_for_map(tab, condition):
    """Return the state of the map once it satisfies `condition`."""
    for _ in range(600):
        if (state := read_map(tab)) and condition(state):
            return state
        tab.wait_for_timeout(100)
    raise AssertionError(f"the map did not reach the expected state: {state}")


def get_cluster_rows(tab):
    return tab.locator("#cluster-table tbody tr")


def submit_k(tab, k):
    tab.get_by_label("Try another k").fill(str(k))
    tab.keyboard.press("Enter")
