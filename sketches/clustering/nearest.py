"""A point set with cached layouts for repeated nearest-centre searches, and row deduplication."""

from functools import cached_property

import numpy as np

from sketches.clustering.deadline import check_deadline
from sketches.clustering.distances import (
    TILE_SIZE,
    Assignment,
    allocate_assignment,
    assign_two_nearest,
    build_tiles,
    reassign_two_nearest,
)
from sketches.clustering.quantization import Quantizer
from sketches.clustering.screening import PackedCenters
from sketches.jit import kernel
from sketches.threads import map_ranges

MIN_TASK_WORK = 1 << 21  # the coordinates that one thread's task compares in float64
# A k-d tree of the centres is faster than screening within these limits.
MAX_KD_TREE_DIM, MIN_KD_TREE_K = 4, 4096


def should_screen(k: int, dim: int) -> bool:
    """Return whether screening `k` centres with 16-bit codes is faster than computing every distance."""
    return (k - 16) * (dim + 8) >= 640


class PointSet:
    """An (n, dim) float64 or float32 array, `rows`. The layouts that searches need are built on first use."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def tiles(self) -> np.ndarray:
        """The rows in the layout that the float64 distance kernels read."""
        return build_tiles(self.rows)

    @cached_property
    def quantizer(self) -> Quantizer:
        """The frame of `codes`."""
        return Quantizer.fit(self.rows)

    @cached_property
    def codes(self) -> np.ndarray:
        """The rows in the layout that the 16-bit distance kernels read."""
        return self.quantizer.encode_rows(self.rows)

    @cached_property
    def sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of the rows in increasing order, and the index of the row that has each."""
        hashes = hash_rows(self.rows)
        order = np.argsort(hashes)
        return hashes[order], order

    def assign(self, centers: np.ndarray) -> Assignment:
        """Return each point's two nearest among the (k, dim) `centers`, where k is at least 1.

        Raises `SolverTimeoutError` after the deadline. Every solver calls this often, so the check is here.
        """
        check_deadline()
        (k, dim), point_count = centers.shape, len(self)
        if point_count >= k >= MIN_KD_TREE_K and dim <= MAX_KD_TREE_DIM:
            return self._assign_with_kd_tree(centers)
        if point_count and (should_screen(k, dim) or self.rows.dtype == np.float32):
            return self.assign_subset(centers, np.arange(point_count))
        out = allocate_assignment(point_count)
        if k == 1:  # building tiles would cost more than it saves
            out.labels[:] = out.second_labels[:] = 0
            reassign_two_nearest(self.rows, centers, out, out)
            out.second_squared_distances[:] = np.inf
            return out
        tiles, task_tiles = self.tiles, MIN_TASK_WORK // (TILE_SIZE * k * (dim + 8)) + 1
        if len(tiles) < 2 * task_tiles:
            assign_two_nearest(tiles, point_count, centers, out)
            return out

        def assign_tiles(start: int, stop: int) -> None:
            part = out.select_rows(slice(start * TILE_SIZE, stop * TILE_SIZE))
            assign_two_nearest(tiles[start:stop], len(part.labels), centers, part)

        map_ranges(assign_tiles, len(tiles), task_tiles)
        return out

    def assign_subset(self, centers: np.ndarray, row_indices: np.ndarray) -> Assignment:
        """Like `assign`, for `rows[row_indices]`. It always screens."""
        return PackedCenters(centers, self.quantizer).assign(self.rows, self.codes, row_indices)

    def reassign(self, centers: np.ndarray, previous: Assignment) -> Assignment:
        """Assign each point among its two centres in `previous`, which suffices after a small move of `centers`."""
        out = allocate_assignment(len(self))

        def reassign_range(start: int, stop: int) -> None:
            span = slice(start, stop)
            reassign_two_nearest(self.rows[span], centers, previous.select_rows(span), out.select_rows(span))

        map_ranges(reassign_range, len(self), MIN_TASK_WORK // (8 * (centers.shape[1] + 8)) + 1)
        return out

    def _assign_with_kd_tree(self, centers: np.ndarray) -> Assignment:
        from scipy.spatial import KDTree  # slow to import

        tree, out = KDTree(centers), allocate_assignment(len(self))

        def query_range(start: int, stop: int) -> None:
            check_deadline()
            out.labels[start:stop], out.second_labels[start:stop] = tree.query(self.rows[start:stop], 2)[1].T

        map_ranges(query_range, len(self), 1024)
        return self.reassign(centers, out)


def find_distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicate the (n, dim) float64 `rows`.

    Returns the (m, dim) distinct rows, in an order that depends only on their values, and the (n,) inverse
    indices, such that `distinct_rows[inverse_indices]` equals `rows`.
    """
    distinct_rows, inverse_indices = np.empty(rows.shape), np.empty(len(rows), np.int64)
    order = np.argsort(hash_rows(rows))
    distinct_count = _collect_distinct_rows(rows, order, distinct_rows, inverse_indices)
    return distinct_rows[:distinct_count], inverse_indices


def find_source_rows(inverse_indices: np.ndarray) -> np.ndarray:
    """Return the index of one input row for each distinct row, given `find_distinct_rows`' inverse indices."""
    source_rows = np.empty(inverse_indices.max(initial=-1) + 1, np.int64)
    source_rows[inverse_indices] = np.arange(len(inverse_indices))
    return source_rows


def find_equal_rows(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each of the (n, dim) float64 `rows`, the lowest index of an equal row of `others`, or -1."""
    distinct_rows, inverse_indices = find_distinct_rows(np.concatenate([others, rows]))
    matches = np.full(len(distinct_rows), -1)
    matches[inverse_indices[: len(others)][::-1]] = np.arange(len(others))[::-1]
    return matches[inverse_indices[len(others) :]]


@kernel
def _collect_distinct_rows(
    rows: np.ndarray, order: np.ndarray, out: np.ndarray, inverse_indices: np.ndarray
) -> int:
    count = 0
    for i in order:
        for t in range(rows.shape[1]):
            out[count, t] = rows[i, t] + 0.0  # -0.0 becomes 0.0
        is_new = count == 0
        for t in range(rows.shape[1]):
            if is_new:
                break
            is_new = out[count, t] != out[count - 1, t]
        count += is_new
        inverse_indices[i] = count - 1
    return count


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each of the (n, dim) float32 or float64 `rows`."""
    word_type = np.uint32 if rows.itemsize * rows.shape[1] % 8 else np.uint64
    words = np.ascontiguousarray(rows).view(word_type)
    min_rows = MIN_TASK_WORK // (8 * words.shape[1]) + 1
    return np.concatenate(map_ranges(lambda start, stop: _hash_words(words[start:stop]), len(rows), min_rows))


@kernel
def _hash_words(words: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        state = np.uint64(1)
        for t in range(words.shape[1]):
            state ^= words[i, t] if words[i, t] << np.uint64(1) else np.uint64(0)  # -0.0 hashes as 0.0
            state = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(29)
        hashes[i] = state
    return hashes
