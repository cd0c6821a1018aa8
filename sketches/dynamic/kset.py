"""The K-set: buckets that hold sums of items, from which the items can be recovered where few collide.

An item adds its lanes, modulo a prime, to one bucket in each of three plain rows, selected by its hash, and to
one bucket in each of its grid levels, selected by its cell and one of four slots. A cell with too many items
makes only its own four buckets undecodable, so a point in a sparse cell can be recovered even when the stratum
holds millions of items.

The prime is just below 2^64, so any number of copies of an item can be divided out again.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sketches.dynamic.grid import DEEP_LEVELS, LEVEL_TABLES, BucketIndices, get_level_starts, load_level_rows
from sketches.dynamic.items import (
    COUNT,
    HASH,
    PAYLOAD,
    TAG,
    get_item_width,
)
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.dynamic.tables import Tables, get_row_index
from sketches.hashing import U64
from sketches.jit import lean_inlined, lean_kernel
from sketches.redo_log import create_applied_flag
from sketches.simd import load_vector, multiply_high, prefetch_address, select_below, store_vector

_PRIME_OFFSET = U64(59)
PRIME = U64(2**64 - 59)
PLAIN_TABLES = ((1 << PLAIN_ROWS) - 1) << LEVEL_TABLES  # the table mask of the plain rows
_MAX_BUCKETS = PLAIN_ROWS + DEEP_LEVELS


@lean_inlined
def _subtract_mod(left: Any, right: Any) -> Any:
    """Subtract SIMD vectors modulo PRIME. A lane of `right` may equal PRIME."""
    return left - right + select_below(left, right, PRIME)


@lean_inlined
def multiply_mod(left: np.uint64, right: np.uint64) -> np.uint64:
    """Return the product of two words modulo PRIME."""
    high, low = multiply_high(left, right), left * right
    while high:  # 2^64 = 59 modulo PRIME, so add 59 times the high word to the low word
        folded = high * _PRIME_OFFSET
        low += folded
        high = multiply_high(high, _PRIME_OFFSET) + U64(low < folded)
    return low - PRIME if low >= PRIME else low


@lru_cache(maxsize=16)
def build_lane_masks(settings: Settings) -> np.ndarray:
    """A bucket sums (lane & masks[0]) ^ masks[1], which is 1 for the count lane.

    The 59 words from PRIME up cannot be recovered. The tag and the payload are XORed with a constant, because
    those words would otherwise include common values such as -1.
    """
    masks = np.zeros((2, get_item_width(settings)), U64)
    masks[0, HASH:] = ~U64(0)
    masks[1, COUNT] = 1
    masks[1, TAG : PAYLOAD + settings.payload_words] = 0x7FF5_3779_7FC9_4A7D
    return masks


def _create_lane_adder(length: int) -> Callable[..., None]:
    @lean_inlined
    def add_lanes(
        rows: np.ndarray, offsets: np.ndarray, bucket_count: int, items: np.ndarray, item: int, lane: int,
        count: int, masks: np.ndarray, products: np.ndarray,
    ) -> None:  # fmt: skip
        """Add `length` lanes of an item to its buckets, and prefetch the same lanes for the next item.

        `offsets` has one row for an even item and one for an odd item. `products` is scratch.
        """
        width = items.shape[1]
        term = load_vector(items, item * width + lane, length) & load_vector(masks, lane, length)
        term = term ^ load_vector(masks, width + lane, length)
        term = term - PRIME + select_below(term, PRIME, PRIME)
        if abs(count) != 1:
            store_vector(products, 0, term)
            for index in range(length):
                products[index] = multiply_mod(products[index], U64(abs(count)))
            term = load_vector(products, 0, length)
        if count > 0:
            term = PRIME - term
        for bucket in range(bucket_count):
            offset = offsets[U64(item & 1), bucket] + U64(lane)
            prefetch_address(rows, offsets[U64(~item & 1), bucket] + U64(lane))
            store_vector(rows, offset, _subtract_mod(load_vector(rows, offset, length), term))

    return add_lanes


_add_8_lanes, _add_4_lanes = _create_lane_adder(8), _create_lane_adder(4)


@lean_kernel
def _add_to_buckets(
    rows: np.ndarray, starts: np.ndarray, level_starts: np.ndarray, masks: np.ndarray, offsets: np.ndarray,
    products: np.ndarray, items: np.ndarray, indices: BucketIndices, sign: int, applied: np.ndarray,
) -> None:  # fmt: skip
    """Add `sign` times each of the (n, width) `items` to its buckets. This is the sketch's hot loop."""
    if applied[0]:
        return
    applied[0] = True
    (buckets, _, depths, _), width = indices, items.shape[1]
    for next_item in range(len(items) + 1):
        if next_item < len(items):
            for plain_row in range(PLAIN_ROWS):
                offsets[next_item & 1, plain_row] = get_row_index(
                    starts, buckets[next_item, plain_row]
                ) * U64(width)
            level_offsets = load_level_rows(level_starts, buckets, next_item, PLAIN_ROWS) * width
            store_vector(offsets, (next_item & 1) * _MAX_BUCKETS + PLAIN_ROWS, level_offsets)
        if next_item:
            item = next_item - 1
            count, bucket_count = np.int64(items[item, COUNT]) * sign, PLAIN_ROWS + depths[item]
            for lane in range(0, width - 7, 8):
                _add_8_lanes(rows, offsets, bucket_count, items, item, lane, count, masks, products)
            if width % 8:
                _add_4_lanes(rows, offsets, bucket_count, items, item, width - 4, count, masks, products)


@lean_kernel
def _add_modular(target: np.ndarray, source: np.ndarray, sign: int, applied: np.ndarray) -> None:
    if applied[0]:
        return
    applied[0] = True
    for offset in range(0, len(target), 4):
        term = load_vector(source, offset, 4)
        total = _subtract_mod(load_vector(target, offset, 4), PRIME - term if sign > 0 else term)
        store_vector(target, offset, total)


class KSet(Tables):
    """The buckets of one stratum. `sketches.dynamic.peeling` recovers its items."""

    def __init__(self, settings: Settings) -> None:
        lengths = [settings.level_buckets] * LEVEL_TABLES + [settings.plain_buckets] * PLAIN_ROWS
        super().__init__(lengths, get_item_width(settings), U64)
        self.settings = settings

    def add_items(
        self, items: np.ndarray, indices: BucketIndices, sign: int = 1, applied: np.ndarray | None = None
    ) -> None:
        """Add `sign` times the (n, width) `items`. With a flag from `create_applied_flag`, this is idempotent."""
        applied = create_applied_flag() if applied is None else applied
        self.allocate_tables(indices.tables | PLAIN_TABLES)
        layout = self.starts, get_level_starts(self), build_lane_masks(self.settings)
        # MAX_STRATUM_BYTES keeps the offset of every lane below 2^32.
        scratch = np.zeros((2, _MAX_BUCKETS), np.uint32), np.empty(8, U64)
        _add_to_buckets(self.rows, *layout, *scratch, items, indices, sign, applied)

    def _add_table(self, target: np.ndarray, source: np.ndarray, sign: int, applied: np.ndarray) -> None:
        _add_modular(target, source, sign, applied)
