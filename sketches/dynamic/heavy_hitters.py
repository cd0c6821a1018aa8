"""Heavy-hitter counters: recovery of a point with many copies and no id from a saturated stratum.

All copies of such a point are one item, so either all are sampled or none. Each item without an id therefore
also adds its count to one counter for every set bit of its hash and payload, in one bucket. The payload bits are
XORed with a function of the hash, so the other items in the bucket add zero-mean noise, and an item whose count
exceeds that noise is decoded by a majority test on each bit. Counters have 32 bits, which is enough for 2^30
copies of one point.
"""

import numpy as np

from sketches.dynamic.items import COUNT, HASH, PAYLOAD, TAG
from sketches.dynamic.settings import Settings
from sketches.dynamic.tables import Tables
from sketches.hashing import U64, mix_bits
from sketches.jit import lean_inlined, lean_kernel
from sketches.redo_log import create_applied_flag
from sketches.simd import (
    get_low_bits,
    load_vector,
    multiply_high,
    prefetch_address,
    store_vector,
    unpack_bits,
)

_MAX_RUN_LENGTH = 255  # the most bits that a one-byte counter can sum
_PREFETCH_DISTANCE = 4  # in items


@lean_inlined
def _compute_bucket(item_hash: np.uint64, bucket_count: int) -> np.uint64:
    return multiply_high(mix_bits(item_hash + U64(3)), U64(bucket_count))


@lean_kernel
def _fill_buckets(items: np.ndarray, bucket_count: int, buckets: np.ndarray) -> None:
    for item in range(len(items)):
        buckets[item] = _compute_bucket(items[item, HASH], bucket_count)


def compute_buckets(items: np.ndarray, bucket_count: int) -> np.ndarray:
    """Return the (n,) buckets of (n, width) `items`."""
    buckets = np.empty(len(items), np.uint32)
    _fill_buckets(items, bucket_count, buckets)
    return buckets


@lean_inlined
def compute_xor_mask(item_hash: np.uint64, word: int) -> np.uint64:
    """Return the mask with which word number `word` of an item's payload is XORed."""
    return mix_bits(item_hash + U64(4 + word))


@lean_kernel
def _sort_by_bucket(items: np.ndarray, ends: np.ndarray, keys: np.ndarray, order: np.ndarray) -> None:
    """Counting-sort the indices of the items without an id by their key: 2 × bucket, plus 1 for a deletion.

    `ends` starts as zeros, with one more entry than there are keys, and receives the end of each key's indices.
    """
    for item in range(len(items)):
        if not items[item, TAG]:
            bucket = _compute_bucket(items[item, HASH], len(ends) // 2)
            keys[item] = key = U64(2) * bucket + (items[item, COUNT] >> U64(63))
            ends[key + U64(1)] += 1
    for index in range(len(ends) - 1):
        ends[index + 1] += ends[index]
    for item in range(len(items) if ends[-1] else 0):
        if not items[item, TAG]:
            order[ends[keys[item]]] = item
            ends[keys[item]] += 1


@lean_kernel
def _add_bit_counts(
    rows: np.ndarray,
    items: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    sums: np.ndarray,
    applied: np.ndarray,
) -> None:
    """A row has 64 counters for each payload word, then 64 for the hash.

    The unused top bit of the hash is set, so its counter is the bucket's total count. The bits of a run of items
    with one bucket and one count are first summed in `sums`, a row of zeroed bytes, which is four times narrower.
    """
    if applied[0]:
        return
    applied[0] = True
    word_count, run_length, last_rank = len(sums) // 64 - 1, 0, len(order) - 1
    for rank in range(len(order)):
        item, later_item = order[rank], order[U64(min(rank + _PREFETCH_DISTANCE, last_rank))]
        for lane in range(0, items.shape[1], 8):
            prefetch_address(items, later_item * items.shape[1] + lane)
        item_hash, count = items[item, HASH], items[item, COUNT]
        for word in range(word_count):
            bits = items[item, U64(PAYLOAD + word)] ^ compute_xor_mask(item_hash, word)
            store_vector(sums, 64 * word, load_vector(sums, 64 * word, 64) + unpack_bits(bits))
        hash_sums = load_vector(sums, 64 * word_count, 64)
        store_vector(sums, 64 * word_count, hash_sums + unpack_bits(item_hash | U64(1 << 63)))

        run_length, next_item = run_length + 1, order[U64(min(rank + 1, last_rank))]
        is_same_run = rank < last_rank and keys[next_item] == keys[item] and items[next_item, COUNT] == count
        if not is_same_run or run_length == _MAX_RUN_LENGTH:
            run_length, offset = 0, (keys[item] >> 1) * len(sums)
            for column in range(0, len(sums), 16):
                run_sums = load_vector(sums, column, 16)
                totals = load_vector(rows, offset + column, 16) + get_low_bits(run_sums) * count
                store_vector(rows, offset + column, totals)
                store_vector(sums, column, run_sums & 0)


class HeavyHitterCounters(Tables):
    """The per-bit counters of one stratum. They are allocated when the first item without an id arrives."""

    def __init__(self, settings: Settings) -> None:
        super().__init__([settings.heavy_hitter_buckets], 64 * (settings.payload_words + 1), np.uint32)
        self.settings = settings

    def add_items(self, items: np.ndarray, applied: np.ndarray | None = None) -> None:
        """Add those of `items` that have no id.

        Args:
            items: Shape (n, item width).
            applied: A boolean array of shape (1,), which is set atomically with the update. If it is already
                set, nothing is added, so a call that an exception interrupted can be repeated.
        """
        ends = np.zeros(2 * self.lengths[0] + 1, np.uint32)
        keys, order = np.empty((2, len(items)), np.uint32)
        _sort_by_bucket(items, ends, keys, order)
        if item_count := ends[-1]:
            self.allocate_tables(1)
            sums = np.zeros(self.rows.shape[1], np.uint8)
            applied = create_applied_flag() if applied is None else applied
            _add_bit_counts(self.rows, items, keys, order[:item_count], sums, applied)
