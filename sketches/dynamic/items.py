"""Items, the units that the sketch counts. An item is a row of 64-bit lanes, and `items` is an (n, width) array:

    count (signed) | hash | tag of the id | payload ... | zeros up to a multiple of 4 lanes

The hash covers the tag and the payload, and determines all of the item's buckets.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sketches.dynamic.encoding import decode_coordinates
from sketches.dynamic.sampler import STRATA, compute_stratum
from sketches.dynamic.settings import Settings
from sketches.hashing import U64, RandomStream, generate_random_words, mix_bits
from sketches.jit import lean_inlined, lean_kernel
from sketches.simd import load_vector, store_vector
from sketches.threads import map_ranges, map_tasks

COUNT, HASH, TAG, PAYLOAD = range(4)
_MIN_STRATUM, _STRATUM_COUNT = STRATA.start, len(STRATA)
MIN_TASK_BYTES = 1 << 20  # fewer bytes of items do not repay the start of a thread
HASH_BITS = 60  # the 4 unused bits let the decoder reject most impure buckets from their hash lane alone


def get_item_width(settings: Settings) -> int:
    """Return the number of lanes in an item."""
    return -(-(PAYLOAD + settings.payload_words) // 4) * 4


def create_empty_items(settings: Settings) -> np.ndarray:
    """Return a (0, width) array of items."""
    return np.empty((0, get_item_width(settings)), U64)


def get_counts(items: np.ndarray) -> np.ndarray:
    """Return a writable (n,) view of the signed counts."""
    return items.view(np.int64)[:, COUNT]


def get_payload_words(items: np.ndarray, settings: Settings) -> np.ndarray:
    """Return an (n, payload_words) view of the payloads."""
    return items[:, PAYLOAD : PAYLOAD + settings.payload_words]


def get_points(items: np.ndarray, settings: Settings) -> np.ndarray:
    """Return an (n, stored_dim) view of the coordinates."""
    return decode_coordinates(get_payload_words(items, settings), settings)


def negate_items(items: np.ndarray) -> np.ndarray:
    """Return a copy of `items` with negated counts."""
    negated = items.copy()
    get_counts(negated)[:] *= -1
    return negated


def compute_sort_order(item_lists: Sequence[np.ndarray]) -> np.ndarray:
    """Return the indices that sort the concatenated `item_lists`: by hash, then by their other lanes."""
    hashes = np.concatenate([items[:, HASH] for items in item_lists])
    order = np.argsort(hashes)
    if np.diff(hashes[order]).all():
        return order
    return np.lexsort(np.concatenate(item_lists).T[:0:-1])  # a hash collision


def sort_items(items: np.ndarray) -> np.ndarray:
    """Return distinct `items` in canonical order."""
    return items.take(compute_sort_order([items]), axis=0)


@lru_cache(maxsize=16)
def generate_salts(settings: Settings) -> np.ndarray:
    """Return one salt for the tag, followed by one for each word of the payload."""
    return generate_random_words(settings.seed, RandomStream.ITEM, 1 + settings.payload_words)


@lean_inlined
def hash_item(tag: np.uint64, rows: np.ndarray, row: int, first: int, salts: np.ndarray) -> np.uint64:
    """Return the hash of the item whose payload starts at `rows[row, first]`."""
    total = mix_bits(tag ^ salts[0])
    for word in range(len(salts) - 1):
        total += mix_bits(rows[U64(row), U64(first + word)] ^ salts[U64(word + 1)])
    return mix_bits(total) >> U64(64 - HASH_BITS)


@lean_kernel
def _hash_items(
    words: np.ndarray, tags: np.ndarray, weight_word: int, salts: np.ndarray, hashes: np.ndarray,
    strata: np.ndarray, sizes: np.ndarray,
) -> None:  # fmt: skip
    """Fill in each row's hash and index in STRATA, and add to the `sizes` of the strata.

    `weight_word` is -1 if there are no weights. A row of weight 0 gets the index len(STRATA).
    """
    for row in range(len(words)):
        hashes[row] = hash_item(tags[row], words, row, 0, salts)
    for row in range(len(words)):
        weight = U64(words[row, weight_word]).view(np.float64) if weight_word >= 0 else 1.0
        strata[row] = compute_stratum(hashes[row], weight) - _MIN_STRATUM if weight else _STRATUM_COUNT
    for row in range(len(words)):
        sizes[strata[row]] += 1


@lean_kernel
def _scatter_items(
    words: np.ndarray, tags: np.ndarray, counts: np.ndarray, hashes: np.ndarray, strata: np.ndarray,
    cursors: np.ndarray, items: np.ndarray,
) -> None:  # fmt: skip
    """Write each row's item to `items` at the cursor of its stratum, and advance that cursor."""
    for row in range(len(words)):
        target = U64(cursors[strata[row]])
        cursors[strata[row]] += 1
        for padding in range(1, 4):
            items[target, U64(items.shape[1] - padding)] = 0
        items[target, COUNT], items[target, HASH], items[target, TAG] = counts[row], hashes[row], tags[row]
        for word in range(words.shape[1]):
            items[target, U64(PAYLOAD + word)] = words[row, word]


def group_by_stratum(
    words: np.ndarray, tags: np.ndarray, counts: np.ndarray, settings: Settings
) -> dict[int, np.ndarray]:
    """Build items from (n, payload_words) `words`, (n,) `tags` and (n,) `counts`, and return them by stratum.

    The results are views of one array. Items of weight 0 are omitted, since they contribute to no cost.
    """
    row_count, width, salts = len(words), get_item_width(settings), generate_salts(settings)
    weight_word = settings.point_words if settings.weighted else -1
    hashes, strata = np.empty(row_count, U64), np.empty(row_count, np.uint8)
    items = np.empty((row_count, width), U64)

    def hash_range(start: int, stop: int) -> tuple[slice, np.ndarray]:
        rows, sizes = slice(start, stop), np.zeros(_STRATUM_COUNT + 1, np.int64)
        _hash_items(words[rows], tags[rows], weight_word, salts, hashes[rows], strata[rows], sizes)
        return rows, sizes

    def scatter_range(task: tuple[slice, np.ndarray]) -> None:
        rows, cursors = task
        _scatter_items(words[rows], tags[rows], counts[rows], hashes[rows], strata[rows], cursors, items)

    # A counting sort by stratum, and within a stratum by range.
    ranges, range_sizes = zip(
        *map_ranges(hash_range, row_count, MIN_TASK_BYTES // (8 * width) + 1), strict=True
    )
    sizes = np.array(range_sizes).T
    ends = sizes.cumsum().reshape(sizes.shape)
    map_tasks(scatter_range, list(zip(ranges, (ends - sizes).T.copy(), strict=True)))
    bounds = [0, *ends[:_STRATUM_COUNT, -1].tolist()]
    return {
        STRATA[index]: items[bounds[index] : bounds[index + 1]]
        for index in np.flatnonzero(sizes[:_STRATUM_COUNT].any(axis=1)).tolist()
    }


@lean_kernel
def _sum_duplicates(items: np.ndarray, first_rows: np.ndarray) -> int:
    """Sum the counts of duplicates, move the items with a nonzero count to the front, and return their number.

    `first_rows` is an empty open-addressing hash table.
    """
    slot_mask, item_count = U64(len(first_rows) - 1), 0
    for row in range(len(items)):
        slot = items[row, HASH] & slot_mask
        while first_rows[slot] >= 0:
            first, lane = first_rows[slot], HASH
            while lane < items.shape[1] and items[first, lane] == items[row, lane]:
                lane += 1
            if lane == items.shape[1]:
                items[first, COUNT] += items[row, COUNT]
                items[row, COUNT] = 0
                break
            slot = (slot + U64(1)) & slot_mask
        else:
            first_rows[slot] = row
    for row in range(len(items)):
        if items[row, COUNT]:
            for lane in range(0, items.shape[1] if item_count < row else 0, 4):
                store_vector(
                    items,
                    item_count * items.shape[1] + lane,
                    load_vector(items, row * items.shape[1] + lane, 4),
                )
            item_count += 1
    return item_count


def merge_items(item_lists: Sequence[np.ndarray]) -> np.ndarray:
    """Return one row per distinct item in `item_lists` with its total count, omitting counts of zero."""
    items = np.concatenate(item_lists)
    item_count = _sum_duplicates(items, np.full(4 << len(items).bit_length(), -1, np.int32))
    items.resize((item_count, items.shape[1]), refcheck=False)  # frees the other rows without a copy
    return items
