// The visible region of the map: its ranges, their fixed aspect ratio, and conversion to pixels.

const PAN_FRACTION = 0.15;
const ZOOM_FACTOR = 1.6;
const PAN_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

export class Viewport {
  aspect = 1; // the length of a unit of y in units of x, or null if the axes are independent
  #figure;
  #homeBox = null;
  #isAtHome = true; // until the viewer zooms or pans, the viewport follows the home box
  #isFitting = false;
  #frameWidth = 0;

  // `onChange` is called for every change of the ranges or of the frame's size.
  constructor(figure, onChange) {
    this.#figure = figure;
    for (const range of [figure.x_range, figure.y_range]) {
      range.change.connect(() => {
        this.#isAtHome &&= this.#isFitting;
        onChange();
      });
    }
    // Bokeh sets these during its layout, in which the ranges must not change.
    for (const name of ["inner_width", "inner_height"]) {
      figure.properties[name].change.connect(() =>
        requestAnimationFrame(() => {
          this.#handleResize();
          onChange();
        }),
      );
    }
  }

  get size() {
    const { inner_width: width, inner_height: height } = this.#figure.properties;
    return [width, height].map((property) => (property.is_unset ? 0 : property.get_value()) || 1);
  }

  get box() {
    const { x_range: x, y_range: y } = this.#figure;
    return [[x.start, y.start], [x.end, y.end]];
  }

  // Returns a function from data coordinates to pixels from the top left corner of the frame.
  createProjector() {
    const [[[x0, y0], [x1, y1]], [width, height]] = [this.box, this.size];
    return ({ x, y }) => [((x - x0) / (x1 - x0)) * width, ((y1 - y) / (y1 - y0)) * height];
  }

  contains({ x, y }) {
    const [[x0, y0], [x1, y1]] = this.box;
    return x >= x0 && x <= x1 && y >= y0 && y <= y1;
  }

  setHome(box) {
    this.#homeBox = box;
    if (this.#isAtHome) this.reset();
  }

  reset() {
    this.#isAtHome = this.#isFitting = true;
    if (this.#homeBox) this.fitBox(this.#homeBox);
    this.#isFitting = false;
  }

  fitBox([[x0, y0], [x1, y1]]) {
    const [width, height] = this.size;
    let [spanX, spanY] = [x1 - x0, y1 - y0];
    if (this.aspect) {
      const unitsPerPixel = Math.max(spanX / width, (spanY * this.aspect) / height);
      [spanX, spanY] = [unitsPerPixel * width, (unitsPerPixel * height) / this.aspect];
    }
    this.#setRanges((x0 + x1) / 2, (y0 + y1) / 2, spanX, spanY);
  }

  // Zooms in by `steps` (out, if negative), and then puts the point `center`, if given, in the middle.
  zoom(steps, center) {
    const [[x0, y0], [x1, y1]] = this.box;
    const { x, y } = center ?? { x: (x0 + x1) / 2, y: (y0 + y1) / 2 };
    this.#setRanges(x, y, (x1 - x0) / ZOOM_FACTOR ** steps, (y1 - y0) / ZOOM_FACTOR ** steps);
  }

  // Returns whether `key`, the name of a keyboard key, is one that moves the viewport.
  handleKey(key) {
    const [[x0, y0], [x1, y1]] = this.box;
    if (key in PAN_DIRECTIONS) {
      const [shiftX, shiftY] = PAN_DIRECTIONS[key].map((direction) => 0.5 + direction * PAN_FRACTION);
      this.zoom(0, { x: x0 + shiftX * (x1 - x0), y: y0 + shiftY * (y1 - y0) });
    } else if (key === "+" || key === "=") this.zoom(1);
    else if (key === "-") this.zoom(-1);
    else if (key === "0") this.reset();
    else return false;
    return true;
  }

  #setRanges(x, y, spanX, spanY) {
    this.#figure.x_range.setv({ start: x - spanX / 2, end: x + spanX / 2 });
    this.#figure.y_range.setv({ start: y - spanY / 2, end: y + spanY / 2 });
  }

  // A moved viewport keeps its centre and its scale.
  #handleResize() {
    const [[[x0, y0], [x1, y1]], [width, height]] = [this.box, this.size];
    const unitsPerPixel = (x1 - x0) / (this.#frameWidth || width);
    this.#frameWidth = width;
    if (this.#isAtHome) return this.reset();
    const spanY = this.aspect ? (unitsPerPixel * height) / this.aspect : y1 - y0;
    this.#setRanges((x0 + x1) / 2, (y0 + y1) / 2, unitsPerPixel * width, spanY);
  }
}
