"""Nested, randomly shifted grids, whose cells are items of a K-set.

A point lies in a chain of cells, each half as wide as its parent, from a root at depth 0 to the point itself. On a
lattice there is one root. Without bounds, there is one for each binary order of magnitude of a point's
largest coordinate. A cell's tag holds that magnitude and its depth, and its payload holds its coordinates.
"""

import math
from collections.abc import Iterator

import numpy as np

from sketches.dynamic.encoding import decode_coordinates, find_row_errors, get_coordinate_range
from sketches.dynamic.items import HASH, PAYLOAD, TAG, generate_salts, get_counts, get_item_width, hash_item
from sketches.dynamic.settings import Settings
from sketches.errors import CorruptDataError
from sketches.hashing import U64, RandomStream, generate_random_words
from sketches.jit import lean_kernel
from sketches.space import MAX_COORDINATE

_MAX_BITS = 20  # the bits of a coordinate that the grids resolve; only the point itself has the others
_DEPTH_BITS = 8
_MAGNITUDES = range(math.frexp(5e-324)[1], math.frexp(MAX_COORDINATE)[1] + 1)


@lean_kernel
def _hash_rows(items: np.ndarray, salts: np.ndarray) -> None:
    for row in range(len(items)):
        items[row, HASH] = hash_item(items[row, TAG], items, row, PAYLOAD, salts)


def get_depths(cells: np.ndarray) -> np.ndarray:
    """Return the (n,) depths of (n, width) `cells`."""
    return cells.view(np.int64)[:, TAG] & ((1 << _DEPTH_BITS) - 1)


def _get_magnitudes(cells: np.ndarray) -> np.ndarray:
    return cells.view(np.int64)[:, TAG] >> _DEPTH_BITS


def get_levels(cells: np.ndarray) -> np.ndarray:
    """Return log2 of the width of each of the (n, width) `cells`."""
    return _get_magnitudes(cells) + 2 - get_depths(cells)


class NestedGrids:
    """The grids for a sketch's `settings`. `layout` holds the settings of the K-sets that store the cells."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.bits = min(settings.delta.bit_length(), _MAX_BITS) if settings.delta else _MAX_BITS
        self.max_depth = self.bits + 2
        words = max(settings.point_words, -(-settings.dim // 2))
        self.layout = Settings(dim=words, dtype="uint64", max_k=2 * settings.max_k, seed=settings.seed)
        shift = generate_random_words(settings.seed, RandomStream.SHIFT, settings.dim) >> U64(63 - self.bits)
        self._shift = shift.astype(np.int64) + (1 << self.bits)  # makes every coordinate non-negative

    def create_items(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return (n, width) items with the given payload `words`, (n,) `tags` and (n,) `counts`."""
        items = np.zeros((len(words), get_item_width(self.layout)), U64)
        get_counts(items)[:], items[:, TAG] = counts, tags
        items[:, PAYLOAD : PAYLOAD + words.shape[1]] = words
        _hash_rows(items, generate_salts(self.layout))
        return items

    def _get_coordinates(self, cells: np.ndarray) -> np.ndarray:
        return cells[:, PAYLOAD:].view(np.uint32)[:, : self.settings.dim]

    def _create_cells(self, coordinates: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> np.ndarray:
        cells = np.zeros((len(tags), get_item_width(self.layout)), U64)
        get_counts(cells)[:], cells[:, TAG], self._get_coordinates(cells)[:] = counts, tags, coordinates
        _hash_rows(cells, generate_salts(self.layout))
        return cells

    def _quantize_points(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's magnitude, and its coordinates on the finest grid."""
        points = decode_coordinates(words, self.settings).astype(np.float64)
        if self.settings.delta:
            magnitudes = np.full(len(points), self.settings.delta.bit_length())
        else:
            magnitudes = np.frexp(np.abs(points).max(axis=1))[1].astype(np.int64)
        steps = np.floor(np.ldexp(points, self.bits - magnitudes[:, None])).astype(np.int64)
        return magnitudes, (steps + self._shift).astype(np.uint32)

    def generate_cells(self, words: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the (n, width) cells of n encoded points with (n,) `counts`, for each depth from the root down."""
        magnitudes, coordinates = self._quantize_points(words)
        for depth in range(self.max_depth):
            yield self._create_cells(
                coordinates >> (self.max_depth - depth), (magnitudes << _DEPTH_BITS) + depth, counts
            )
        yield self.create_items(words, (magnitudes << _DEPTH_BITS) + self.max_depth, counts)

    def validate_cells(self, cells: np.ndarray) -> None:
        """Raise `CorruptDataError` if one of the (n, width) `cells` cannot contain a valid point."""
        depths, magnitudes, delta = get_depths(cells), _get_magnitudes(cells), self.settings.delta
        low, high = (delta.bit_length(),) * 2 if delta else (_MAGNITUDES[0], _MAGNITUDES[-1])
        if ((depths > self.max_depth) | (magnitudes < low) | (magnitudes > high)).any():
            raise CorruptDataError("a cell has an impossible width")
        is_inner = depths < self.max_depth
        if (self._get_coordinates(cells)[is_inner] >> depths[is_inner, None]).any():
            raise CorruptDataError("a cell lies outside its grid")
        if errors := find_row_errors(
            decode_coordinates(cells[~is_inner, PAYLOAD:], self.settings), self.settings, 1
        ):
            raise CorruptDataError(f"in a point, {errors.popitem()[1]}")

    def compute_parents(self, cells: np.ndarray, depth: int) -> np.ndarray:
        """Return the parents of (n, width) `cells`, which are all at `depth`."""
        coordinates = (
            self._quantize_points(cells[:, PAYLOAD:])[1]
            if depth == self.max_depth
            else self._get_coordinates(cells)
        )
        return self._create_cells(coordinates >> 1, cells[:, TAG] - U64(1), get_counts(cells))

    def compute_centers(self, cells: np.ndarray, depth: int) -> np.ndarray:
        """Return the (n, dim) centres of `cells` at `depth`, clipped to the range of valid points."""
        if depth == self.max_depth:
            return decode_coordinates(cells[:, PAYLOAD:], self.settings).astype(np.float64)
        steps = (self._get_coordinates(cells) + 0.5) * 2.0 ** (self.max_depth - depth) - self._shift
        centers = np.ldexp(steps, _get_magnitudes(cells)[:, None] - self.bits)
        if self.settings.delta:
            centers -= 0.5  # the middle of the cell's lattice points
        if self.settings.metric == "haversine":
            centers = np.column_stack([(centers[:, 0] + 180) % 360 - 180, centers[:, 1].clip(-90, 90)])
        low, high = get_coordinate_range(self.settings.dtype, self.settings.delta)
        return centers.clip(float(low), float(high))
