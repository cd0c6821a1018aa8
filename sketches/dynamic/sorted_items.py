"""Recovered items in canonical order. Wide items are copied only when their columns are requested."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from sketches.dynamic.encoding import decode_coordinates, decode_weights
from sketches.dynamic.grid import BucketIndices, compute_bucket_indices
from sketches.dynamic.items import PAYLOAD, compute_sort_order, create_empty_items
from sketches.dynamic.settings import Settings
from sketches.hashing import U64
from sketches.jit import lean_kernel
from sketches.threads import map_tasks

_MIN_THREADED_BYTES = 4 << 20


@lean_kernel
def _scatter_rows(source: np.ndarray, first_column: int, target_rows: np.ndarray, target: np.ndarray) -> None:
    """Fill `target[target_rows]` with the columns of `source` from `first_column` on."""
    for row in range(len(source)):
        source_row, target_row = source[row], target[target_rows[row]]
        for column in range(target.shape[1]):
            target_row[column] = source_row[U64(first_column + column)]


@lru_cache(maxsize=16)
def _remove_coordinates(settings: Settings) -> Settings:
    return replace(settings, dim=0, project=None)


class SortedItems:
    """The n distinct items of several (m, width) `item_lists`, in the order of `sort_items`.

    Attributes:
        headers: Shape (n, 3). The lanes COUNT, HASH and TAG.
        attribute_words: The payloads without their coordinates, to be decoded with `attribute_settings`.
        weights: Shape (n,). The weight of one copy of each item.
    """

    def __init__(self, item_lists: list[np.ndarray], settings: Settings) -> None:
        self.item_lists, self.settings = item_lists, settings
        order = compute_sort_order([create_empty_items(settings), *item_lists])
        positions = np.empty(len(order), np.int64)
        positions[order] = np.arange(len(order))
        ends = accumulate(map(len, item_lists))
        self.list_positions = [
            positions[end - len(items) : end] for items, end in zip(item_lists, ends, strict=True)
        ]
        self._item_count = len(order)
        self.headers = self.gather_lanes(0, PAYLOAD)
        self.attribute_settings = _remove_coordinates(settings)
        self.attribute_words = self.gather_lanes(
            PAYLOAD + settings.point_words, PAYLOAD + settings.payload_words
        )
        self.weights = decode_weights(self.attribute_words, self.attribute_settings)

    def __len__(self) -> int:
        return self._item_count

    def _map_lists[R](self, function: Callable[[int], R], byte_count: int) -> list[R]:
        """Return `function` of each list's index, on several threads if the calls process enough bytes."""
        indices = range(len(self.item_lists))
        return (
            map_tasks(function, indices)
            if byte_count >= _MIN_THREADED_BYTES
            else list(map(function, indices))
        )

    def _gather_columns(self, sources: list[np.ndarray], start: int, stop: int) -> np.ndarray:
        """Return the sorted rows of `sources`, one for each list, with the 32-bit columns from `start` to `stop`."""
        target = np.empty((len(self), stop - start), np.uint32)

        def scatter_list(index: int) -> None:
            _scatter_rows(sources[index].view(np.uint32), start, self.list_positions[index], target)

        if target.size:
            self._map_lists(scatter_list, target.nbytes)
        return target

    def gather_lanes(self, start: int, stop: int) -> np.ndarray:
        """Return a new (n, stop - start) array of the items' lanes."""
        return self._gather_columns(self.item_lists, 2 * start, 2 * stop).view(U64)

    def gather_points(self) -> np.ndarray:
        """Return new (n, stored_dim) coordinates, in float32 if that is exact and otherwise in float64."""
        dtype = self.settings.stored_dtype
        column_count = -(-self.settings.stored_dim * dtype.itemsize // 4)
        words = self._gather_columns(self.item_lists, 2 * PAYLOAD, 2 * PAYLOAD + column_count)
        float_type = np.float32 if np.can_cast(dtype, np.float32) else np.float64
        return decode_coordinates(words, self.settings).astype(float_type, order="C", copy=False)

    @cached_property
    def list_indices(self) -> list[BucketIndices]:
        """The buckets and counters of each of `item_lists`."""
        return self._map_lists(
            lambda index: compute_bucket_indices(self.item_lists[index], self.settings),
            sum(items.nbytes for items in self.item_lists),
        )

    @cached_property
    def indices(self) -> BucketIndices:
        """The buckets and counters of the sorted items. There must be at least one list."""
        buckets, counters, list_depths, table_masks = map(list, zip(*self.list_indices, strict=True))
        depths = np.empty(len(self), np.uint8)
        depths[np.concatenate(self.list_positions)] = np.concatenate(list_depths)
        return BucketIndices(
            self._gather_columns(buckets, 0, buckets[0].shape[1]),
            self._gather_columns(counters, 0, counters[0].shape[1]),
            depths,
            int(np.bitwise_or.reduce(table_masks)),
        )
