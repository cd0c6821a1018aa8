"""The nearest centre of each input row. Rows are validated and searched in blocks, on all threads."""

import numpy as np

from sketches.clustering.float32_screening import create_float32_screen
from sketches.clustering.nearest import PointSet, should_screen
from sketches.clustering.quantization import MAX_NORM, Quantizer
from sketches.clustering.screening import PackedCenters
from sketches.space import MAX_COORDINATE, Space
from sketches.threads import map_tasks
from sketches.validation import embed_points

BLOCK_SIZE = 1 << 18  # the coordinates of one task, with 8 more for each row


def find_nearest_labels(rows: np.ndarray, centers: np.ndarray, space: Space) -> np.ndarray:
    """Return the index of the nearest of the embedded `centers` for each of the (n, dim) `rows` in the user's units.

    Raises `InvalidInputError` if a row is not a valid point.
    """
    (row_count, dim), labels = rows.shape, np.empty(len(rows), np.int64)
    if not row_count:
        return labels  # there may be no centres either
    is_embedded = space == Space() and rows.dtype in (np.float32, np.float64) and type(rows) is np.ndarray
    quantizer, block_rows = Quantizer.fit(centers), BLOCK_SIZE // (dim + 8) + 1
    screen = create_float32_screen(centers, quantizer) or PackedCenters(centers, quantizer)
    may_overflow = np.abs(quantizer.origin).max() + MAX_NORM * quantizer.unit > MAX_COORDINATE

    def label_block(start: int) -> None:
        block, out = rows[start : start + block_rows], labels[start : start + block_rows]
        points = np.ascontiguousarray(block) if is_embedded else embed_points(block, "X", space, dim, start)
        if not screen.write_labels(points, out) or may_overflow:
            # This raises an error that names the row, if one is invalid.
            embed_points(block, "X", space, dim, start)

    map_tasks(label_block, range(0, row_count, block_rows))
    return labels


def find_nearest_centers(
    rows: np.ndarray, centers: np.ndarray, space: Space
) -> tuple[np.ndarray, np.ndarray]:
    """Like `find_nearest_labels`, but also return each row's distance to its centre under the metric."""
    (row_count, dim), labels, distances = rows.shape, np.empty(len(rows), np.int64), np.empty(len(rows))
    packed = PackedCenters(centers, Quantizer.fit(centers)) if should_screen(*centers.shape) else None
    block_rows = BLOCK_SIZE // (dim + 8) + 1

    def assign_block(start: int) -> None:
        span = slice(start, start + block_rows)
        points = embed_points(rows[span], "X", space, dim, start)
        if packed is None:
            nearest = PointSet(points).assign(centers)
        else:
            nearest = packed.assign(points, packed.quantizer.encode_rows(points), np.arange(len(points)))
        labels[span], distances[span] = (
            nearest.labels,
            space.convert_squared_distances(nearest.squared_distances),
        )

    map_tasks(assign_block, range(0, row_count, block_rows))
    return labels, distances
