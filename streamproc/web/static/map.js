// The map of a clustering: the base map, the coreset's dots, and a labelled ring for each centre.

import { getThemeColour, observeTheme } from "./dom.js";
import { clipToWorld, createGeographicAxes, loadCountryOutlines, projectLatitude } from "./geography.js";
import { LABEL_FONT, LABEL_PADDING, placeLabels } from "./labels.js";
import { addGlyph, applyFigureTheme, createFigure, setRows } from "./plots.js";
import { Viewport } from "./viewport.js";

const MAX_RINGS = 2000; // in view; the others appear on zooming in
const MAX_SPARSE_DOTS = 1000; // up to this many are drawn larger and more opaque
const HIT_RADIUS = 14;
const ZOOM_TO_CLUSTER_STEPS = 3;
const MARKER_FIELDS = ["x", "y", "size", "fill_color"];

export class ClusterMap {
  #figure;
  #figureView = null;
  #layers;
  #listener;
  #meridian; // of a geographic scene; null for any other
  #dots = [];
  #rings = []; // the largest cluster first
  #visibleRings = [];
  #labels = [];
  #highlightedId = null;
  #fullBox = null;
  #isLayoutScheduled = false;

  // `listener` has onHover(id) and onSelect(id), where id may be null, and onLayout(counts).
  constructor(container, listener) {
    this.#listener = listener;
    const [pan, zoom] = [new Bokeh.PanTool(), new Bokeh.WheelZoomTool({ zoom_on_axis: false, speed: 1 / 400 })];
    const figure = (this.#figure = createFigure({ name: "map", tools: [pan, zoom], active_scroll: zoom }));
    this.#layers = {
      land: addGlyph(figure, "Patches", ["xs", "ys"], { line_width: 0.6 }),
      dots: addGlyph(figure, "Scatter", MARKER_FIELDS, { line_color: null }),
      highlightedDots: addGlyph(figure, "Scatter", MARKER_FIELDS, { line_color: null }),
      rings: addGlyph(figure, "Scatter", MARKER_FIELDS, { line_width: 1.5 }),
      highlight: addGlyph(figure, "Scatter", ["x", "y", "fill_color"], { size: 18, line_width: 3 }),
      labels: addGlyph(figure, "Text", ["x", "y", "text", "x_offset", "y_offset", "border_line_color"], {
        anchor: "center",
        text_font: { value: LABEL_FONT.family },
        text_font_size: { value: LABEL_FONT.size },
        text_font_style: LABEL_FONT.style,
        padding: LABEL_PADDING,
        background_fill_alpha: 0.9,
      }),
    };
    for (const [name, renderer] of Object.entries(this.#layers)) renderer.name = name;
    this.viewport = new Viewport(figure, () => this.#scheduleLayout());
    observeTheme(() => this.#applyTheme());
    Bokeh.Plotting.show(figure, container).then((view) => (this.#figureView = view));
    this.#listenToInput(container);
  }

  // With `keepViewport`, the default region stays as it is if it contains every centre.
  showView({ scene, clusters }, keepViewport) {
    const projectY = scene.geographic ? projectLatitude : Number;
    const projectBox = (box) => box.map(([x, y]) => [x, projectY(y)]);
    const createMarker = ([x, y], index) => ({ x, y: projectY(y), id: clusters[index].id, fill_color: scene.colours[index] });
    const meanDotSize = scene.dots.length > MAX_SPARSE_DOTS ? 3.4 : 5;
    this.#dots = scene.dots.map((dot, index) => ({
      ...createMarker(dot, scene.cluster_indices[index]),
      size: Math.min(7, Math.max(2.5, meanDotSize * Math.sqrt(scene.weights[index]))),
    }));
    this.#rings = scene.centers
      .map((center, index) => ({ ...createMarker(center, index), weight: clusters[index].size }))
      .sort((first, second) => second.weight - first.weight);
    setRows(this.#layers.dots, this.#dots);
    this.#fullBox = projectBox(scene.full_box);
    this.viewport.aspect = scene.geographic ? 1 : scene.aspect;
    this.#figure.yaxes[0].visible = this.#figure.ygrids[0].visible = scene.aspect !== null;
    const isSameProjection = this.#setProjection(scene);
    if (!(keepViewport && isSameProjection && this.#rings.every((ring) => this.viewport.contains(ring)))) {
      this.viewport.setHome(projectBox(scene.geographic ? clipToWorld(scene, this.#meridian) : scene.inlier_box));
    }
    if (!isSameProjection) this.viewport.reset();
    this.#drawHighlight();
    this.#scheduleLayout();
  }

  highlightCluster(id) {
    if (id === this.#highlightedId) return;
    this.#highlightedId = id;
    this.#drawHighlight();
  }

  revealCluster(id) {
    const ring = this.#findRing(id);
    if (ring && !this.viewport.contains(ring)) this.viewport.zoom(0, ring);
  }

  zoomToCluster(id) {
    this.viewport.zoom(ZOOM_TO_CLUSTER_STEPS, this.#findRing(id));
  }

  showAllPoints() {
    this.viewport.fitBox(this.#fullBox);
  }

  #findRing(id) {
    return this.#rings.find((ring) => ring.id === id);
  }

  // Returns whether the axes and the base map were already right for `scene`.
  #setProjection(scene) {
    const meridian = scene.geographic ? (scene.dots.concat(scene.centers).some(([x]) => x > 180) ? 180 : 0) : null;
    if (meridian === this.#meridian) return true;
    this.#meridian = meridian;
    const { xaxes, yaxes, xgrids, ygrids } = this.#figure;
    const createLinearAxis = () => ({ ticker: new Bokeh.BasicTicker(), formatter: new Bokeh.BasicTickFormatter() });
    const [x, y] = scene.geographic ? createGeographicAxes(meridian) : [createLinearAxis(), createLinearAxis()];
    xaxes[0].setv(x);
    yaxes[0].setv(y);
    [xgrids[0].ticker, ygrids[0].ticker] = [x.ticker, y.ticker];
    this.#applyTheme();
    setRows(this.#layers.land, []);
    if (scene.geographic) {
      loadCountryOutlines(meridian).then(
        (outlines) => meridian === this.#meridian && setRows(this.#layers.land, outlines),
        () => (this.#meridian = undefined), // the next view tries again
      );
    }
    return false;
  }

  #applyTheme() {
    const { land, rings, labels, highlight } = this.#layers;
    applyFigureTheme(this.#figure, typeof this.#meridian === "number" ? "sea" : "card");
    land.glyph.setv({ fill_color: getThemeColour("land"), line_color: getThemeColour("border") });
    rings.glyph.line_color = highlight.glyph.line_color = labels.glyph.text_color = getThemeColour("text");
    labels.glyph.background_fill_color = getThemeColour("card");
  }

  #drawHighlight() {
    const ring = this.#findRing(this.#highlightedId);
    setRows(this.#layers.highlight, ring ? [ring] : []);
    setRows(this.#layers.highlightedDots, ring ? this.#dots.filter((dot) => dot.id === ring.id) : []);
    this.#layers.dots.glyph.fill_alpha = ring ? 0.2 : this.#dots.length > MAX_SPARSE_DOTS ? 0.55 : 0.8;
  }

  #scheduleLayout() {
    if (this.#isLayoutScheduled) return;
    this.#isLayoutScheduled = true;
    requestAnimationFrame(() => {
      this.#isLayoutScheduled = false;
      this.#layOutRings();
    });
  }

  #layOutRings() {
    const [projectToPixels, [width, height]] = [this.viewport.createProjector(), this.viewport.size];
    const ringsInView = this.#rings.filter((ring) => this.viewport.contains(ring));
    const pixelsPerRing = (width * height) / ringsInView.length;
    const size = pixelsPerRing > 6000 ? 11 : pixelsPerRing > 600 ? 8 : 5;
    this.#visibleRings = ringsInView.slice(0, MAX_RINGS).map((ring) => {
      const [pixelX, pixelY] = projectToPixels(ring);
      return { ...ring, pixelX, pixelY, size, text: String(ring.id), border_line_color: ring.fill_color };
    });
    this.#labels = placeLabels(this.#visibleRings, size / 2, width, height);
    this.#layers.rings.glyph.line_width = size / 8;
    setRows(this.#layers.rings, this.#visibleRings);
    setRows(this.#layers.labels, this.#labels);
    this.#listener.onLayout({
      unlabelled: ringsInView.length - this.#labels.length,
      undrawn: ringsInView.length - this.#visibleRings.length,
      centersOutside: this.#rings.length - ringsInView.length,
      dotsOutside: this.#dots.filter((dot) => !this.viewport.contains(dot)).length,
    });
  }

  // Returns the id of the label, or else of the nearest ring or dot, at a pointer event, or null.
  #findClusterAt({ clientX, clientY }) {
    if (!this.#figureView) return null;
    const { left, top } = this.#figureView.el.getBoundingClientRect();
    const frame = this.#figureView.frame.bbox;
    const [x, y] = [clientX - left - frame.left, clientY - top - frame.top];
    const projectToPixels = this.viewport.createProjector();
    const findNearest = (markers) => {
      let [nearest, minDistance] = [null, HIT_RADIUS];
      for (const marker of markers) {
        const [markerX, markerY] = projectToPixels(marker);
        const distance = Math.hypot(markerX - x, markerY - y);
        if (distance < minDistance) [nearest, minDistance] = [marker, distance];
      }
      return nearest;
    };
    const label = this.#labels.find(({ box }) => Math.abs(box.x - x) < box.halfWidth && Math.abs(box.y - y) < box.halfHeight);
    return (label ?? findNearest(this.#visibleRings) ?? findNearest(this.#dots))?.id ?? null;
  }

  #listenToInput(container) {
    let press = null;
    const listen = (type, handler) => container.addEventListener(type, handler, { capture: true });
    listen("pointerdown", (event) => (press = event.isPrimary ? event : null));
    listen("pointerup", (event) => {
      const isTap = press && Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) < 5;
      if (isTap) this.#listener.onSelect(this.#findClusterAt(event));
      press = null;
    });
    listen("pointermove", (event) => event.buttons || this.#listener.onHover(this.#findClusterAt(event)));
    container.addEventListener("pointerleave", () => this.#listener.onHover(null));
    listen("keydown", (event) => {
      if (!(event.ctrlKey || event.metaKey || event.altKey) && this.viewport.handleKey(event.key)) event.preventDefault();
    });
  }
}
