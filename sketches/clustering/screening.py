"""Exact nearest-centre search that computes a distance only if its 16-bit estimate does not exclude the centre."""

import math

import numpy as np

from sketches.clustering.deadline import check_deadline
from sketches.clustering.distances import Assignment, allocate_assignment, compute_squared_distance
from sketches.clustering.quantization import (
    BLOCK_ROWS,
    MAX_KEY_COUNT,
    MAX_NORM,
    PANEL_SIZE,
    POSITION_MASK,
    UNUSED_KEY,
    Quantizer,
    add_error_bound,
    allocate_keys,
    allocate_panels,
    fill_keys,
    find_min_key,
    get_estimate,
    get_squared_norms,
    pack_panels,
)
from sketches.clustering.vector_ops import reinterpret_bits
from sketches.jit import lean_kernel
from sketches.threads import map_tasks

TASK_WORK = 1 << 25  # the coordinates that one task compares, which takes about half a millisecond
MIN_TASK_ROWS = 4 * BLOCK_ROWS


class PackedCenters:
    """(k, dim) float64 `centers`, with their panels in the frame of `quantizer`."""

    def __init__(self, centers: np.ndarray, quantizer: Quantizer) -> None:
        self.centers, self.quantizer = np.ascontiguousarray(centers), quantizer
        codes = quantizer.encode_rows(self.centers)
        self.panels = allocate_panels(len(centers), codes)
        pack_panels(codes, np.arange(len(centers)), self.panels)

    def assign(
        self, rows: np.ndarray, codes: np.ndarray, row_indices: np.ndarray, labels_only: bool = False
    ) -> Assignment:
        """Return the two nearest centres of each of `rows[row_indices]`. A tie goes to the lower index.

        `codes` are those of `rows`. With `labels_only`, the other fields of the result are undefined.

        Raises `SolverTimeoutError` after the deadline.
        """
        (k, dim), out = self.centers.shape, allocate_assignment(len(row_indices))
        task_rows = max(TASK_WORK // ((k + 64) * (dim + 32)) // BLOCK_ROWS * BLOCK_ROWS, MIN_TASK_ROWS)

        def assign_range(start: int) -> None:
            check_deadline()
            span = slice(start, start + task_rows)
            _assign_rows(
                rows, codes, row_indices[span], self.centers, self.panels, self.quantizer.unit, labels_only,
                allocate_keys(), out.select_rows(span),
            )  # fmt: skip

        map_tasks(assign_range, range(0, len(row_indices), task_rows))
        return out

    def write_labels(self, rows: np.ndarray, out: np.ndarray) -> bool:
        """Write the nearest centre of each of `rows` to `out`. Return whether every row is within MAX_NORM."""
        codes = self.quantizer.encode_rows(rows)
        out[:] = self.assign(rows, codes, np.arange(len(rows)), labels_only=True).labels
        return bool(get_squared_norms(codes).max() < (MAX_NORM / 2) ** 2)


@lean_kernel
def _assign_rows(
    rows: np.ndarray, codes: np.ndarray, row_indices: np.ndarray, centers: np.ndarray, panels: np.ndarray,
    unit: float, labels_only: bool, keys: np.ndarray, out: Assignment,
) -> None:  # fmt: skip
    """Visit each row's centres by increasing estimate, until the estimate excludes the remaining ones."""
    (k, dim), inverse_squared_unit = centers.shape, 1 / unit**2
    for start in range(0, len(row_indices), BLOCK_ROWS):
        block = row_indices[start : start + BLOCK_ROWS]
        for first_center in range(0, k, MAX_KEY_COUNT):
            chunk = panels[first_center // PANEL_SIZE : (first_center + MAX_KEY_COUNT) // PANEL_SIZE]
            fill_keys(codes, block, chunk, keys)
            for row in range(len(block)):
                i, index = block[row], start + row
                squared_norm = np.float64(reinterpret_bits(codes[i, codes.shape[1] - 1]))
                key = find_min_key(keys, row, len(chunk))
                best = second = (math.inf, 0)
                if first_center:
                    best = (out.squared_distances[index], out.labels[index])
                    second = (out.second_squared_distances[index], out.second_labels[index])
                may_skip_distance = labels_only and k <= MAX_KEY_COUNT
                while key < UNUSED_KEY:
                    limit = (best[0] if labels_only else second[0]) * inverse_squared_unit
                    if limit < math.inf and get_estimate(key) > add_error_bound(limit, squared_norm, dim):
                        break
                    j, estimate = first_center + (key & POSITION_MASK), get_estimate(key)
                    keys[row, key & POSITION_MASK] = UNUSED_KEY
                    key = find_min_key(keys, row, len(chunk))
                    if may_skip_distance:
                        limit, may_skip_distance = add_error_bound(estimate, squared_norm, dim), False
                        if get_estimate(key) > add_error_bound(limit, squared_norm, dim):
                            best = (0.0, j)
                            break
                    other = (compute_squared_distance(rows, i, centers, j), j)
                    if other < best:
                        best, second = other, best
                    elif other < second:
                        second = other
                out.squared_distances[index], out.labels[index] = best
                out.second_squared_distances[index], out.second_labels[index] = second
