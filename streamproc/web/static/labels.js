// Greedy placement of labels beside rings, so that a label covers no other label and no ring.

export const LABEL_FONT = { size: "11px", family: "system-ui, sans-serif", style: "bold" };
export const LABEL_PADDING = { x: 3, y: 3 };
const LABEL_HEIGHT = 16;
const LABEL_SPACING = 2;
const MAX_LABELS = 300;
const CELL_SIZE = 32;
const DIRECTIONS = [[1, 0], [-1, 0], [0, -1], [0, 1], [1, -1], [-1, -1], [1, 1], [-1, 1]];

const measuringContext = new OffscreenCanvas(1, 1).getContext("2d");
measuringContext.font = `${LABEL_FONT.style} ${LABEL_FONT.size} ${LABEL_FONT.family}`;

// A spatial hash of boxes, each given by its centre and its half sizes in pixels.
class BoxGrid {
  #cells = new Map();

  add(box) {
    for (const cell of this.#getCells(box)) cell.push(box);
  }

  intersects(box) {
    const overlaps = (other) =>
      Math.abs(box.x - other.x) < box.halfWidth + other.halfWidth &&
      Math.abs(box.y - other.y) < box.halfHeight + other.halfHeight;
    return this.#getCells(box).some((cell) => cell.some(overlaps));
  }

  *#getCells({ x, y, halfWidth, halfHeight }) {
    for (let column = Math.floor((x - halfWidth) / CELL_SIZE); column * CELL_SIZE <= x + halfWidth; column++) {
      for (let row = Math.floor((y - halfHeight) / CELL_SIZE); row * CELL_SIZE <= y + halfHeight; row++) {
        const key = `${column},${row}`;
        if (!this.#cells.has(key)) this.#cells.set(key, []);
        yield this.#cells.get(key);
      }
    }
  }
}

// `rings` have `text`, `pixelX` and `pixelY`, and are in order of priority. Returns those that get a label, each
// with the pixel offsets of the label's centre.
export function placeLabels(rings, ringRadius, frameWidth, frameHeight) {
  const grid = new BoxGrid();
  for (const { pixelX: x, pixelY: y } of rings) grid.add({ x, y, halfWidth: ringRadius, halfHeight: ringRadius });
  const labels = [];
  for (const ring of rings) {
    const halfWidth = (measuringContext.measureText(ring.text).width + LABEL_SPACING) / 2 + LABEL_PADDING.x;
    const halfHeight = LABEL_HEIGHT / 2;
    const box = DIRECTIONS.map(([directionX, directionY]) => {
      // A diagonal label is shifted by half its height, so that it still touches its ring.
      const x = ring.pixelX + directionX * (ringRadius + halfWidth + 0.5);
      const y = ring.pixelY + directionY * (directionX ? halfHeight : ringRadius + halfHeight + 0.5);
      return { x, y, halfWidth, halfHeight };
    }).find(
      (each) =>
        Math.min(each.x, frameWidth - each.x) >= halfWidth &&
        Math.min(each.y, frameHeight - each.y) >= halfHeight &&
        !grid.intersects(each),
    );
    if (!box) continue;
    grid.add(box);
    if (labels.push({ ...ring, box, x_offset: box.x - ring.pixelX, y_offset: box.y - ring.pixelY }) === MAX_LABELS) break;
  }
  return labels;
}
