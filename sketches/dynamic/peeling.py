"""Peeling: recovery of a K-set's items, by removing the item of a pure bucket until no bucket is pure.

A bucket is pure if it holds one distinct item, with any signed count. The result does not depend on the order of
removal, so a K-set and the list of its items give the same result.

Peeling neither changes nor copies the tables. It tracks only each bucket's count and hash, and subtracts the other
lanes of removed items from a bucket when that bucket is read.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from sketches.dynamic.grid import DEEP_LEVELS, BucketIndices, compute_bucket_indices
from sketches.dynamic.items import COUNT, HASH, HASH_BITS, PAYLOAD, TAG, generate_salts, hash_item
from sketches.dynamic.kset import PRIME, KSet, build_lane_masks, multiply_mod
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.dynamic.tables import get_row_index
from sketches.errors import CorruptDataError
from sketches.hashing import U64
from sketches.jit import lean_inlined, lean_kernel

_MAX_BUCKETS = PLAIN_ROWS + DEEP_LEVELS  # of one item
_INVERSE_COUNT = 1 << 13  # counts below this are inverted by table lookup
_DEGREE_MASK = (1 << 32) - 1


class PeelResult(NamedTuple):
    """The outcome of peeling. Buckets are numbered as `get_table_starts` describes."""

    items: np.ndarray
    # For each bucket, whether one additional item could not have been recovered from it. None if `is_complete`.
    blocked_buckets: np.ndarray | None = None

    @property
    def is_complete(self) -> bool:
        """Whether `items` are all the items of the K-set."""
        return self.blocked_buckets is None


@lru_cache(maxsize=16)
def get_table_starts(settings: Settings) -> np.ndarray:
    """Return the number of each table's first bucket if all tables were allocated, and then the bucket count."""
    return np.cumsum([0, *KSet(settings).lengths])


@cache
def _build_inverses() -> np.ndarray:
    prime, inverses = int(PRIME), [0, 1]
    for value in range(2, _INVERSE_COUNT):
        inverses.append(-(prime // value) * inverses[prime % value] % prime)
    return np.array(inverses, U64)


@lean_inlined
def _invert_count(count: np.uint64, inverses: np.ndarray) -> np.uint64:
    """Return the factor that turns a bucket's sums into one copy. Negative counts lie just below PRIME."""
    is_negative = count > PRIME >> U64(1)
    value, factor = (PRIME - count, PRIME - U64(1)) if is_negative else (count, U64(1))
    while value >= U64(len(inverses)):  # PRIME = q·value + r implies 1/value = -q/r
        factor, value = multiply_mod(factor, PRIME - PRIME // value), PRIME % value
    return inverses[value] if factor == U64(1) else multiply_mod(factor, inverses[value])


@lean_inlined
def _subtract_scalar(left: np.uint64, right: np.uint64) -> np.uint64:
    return left - right + (PRIME if left < right else U64(0))


class _Workspace(NamedTuple):
    """The progress of peeling a K-set. An item's *rank* is its index in the order of removal."""

    sums: np.ndarray  # (buckets, 2) the count and hash lanes, less the removed items
    table_rows: np.ndarray  # (buckets,) each bucket's index into the K-set's rows
    last_entries: np.ndarray  # (buckets,) the head of a linked list of the removed items; 0 ends a list
    next_entries: np.ndarray  # the links. The entry of an item's jth bucket is 1 + rank * _MAX_BUCKETS + j.
    queue: np.ndarray  # the buckets that have changed since they were last tested
    is_queued: np.ndarray  # (buckets,)
    ranks_by_hash: np.ndarray  # an open-addressing table of 1 + rank, whose length is a power of two
    items: np.ndarray  # by rank
    item_sums: np.ndarray  # by rank: what the item adds to `sums`
    source_buckets: np.ndarray  # by rank: the pure bucket that the item was read from
    item_buckets: np.ndarray  # by rank: the item's buckets, followed by -1


@lean_kernel
def _load_sums(rows: np.ndarray, row_starts: np.ndarray, starts: np.ndarray, work: _Workspace) -> int:
    """Fill in `work.sums` and `work.table_rows`, queue every bucket that has a count, and return their number."""
    sums, table_rows, queue, queue_length = work.sums, work.table_rows, work.queue, 0
    for table in range(len(row_starts)):
        for bucket in range(starts[table], starts[table + 1] if row_starts[table] >= 0 else 0):
            row = U64(row_starts[table] + bucket - starts[table])
            sums[bucket, 0], sums[bucket, 1], table_rows[bucket] = rows[row, COUNT], rows[row, HASH], row
            queue[queue_length] = bucket
            queue_length += rows[row, COUNT] != 0
    return queue_length


@lean_kernel
def _read_pure_buckets(
    rows: np.ndarray, masks: np.ndarray, salts: np.ndarray, inverses: np.ndarray, work: _Workspace,
    queue_length: int, first_rank: int,
) -> int:  # fmt: skip
    """Append the distinct items of the queued pure buckets from `first_rank` on, and return the new item count."""
    sums, items, ranks_by_hash, rank = work.sums, work.items, work.ranks_by_hash, first_rank
    slot_mask, width = U64(len(ranks_by_hash) - 1), rows.shape[1]
    for index in range(queue_length):
        bucket = U64(work.queue[index])
        work.is_queued[bucket], count = False, sums[bucket, 0]
        if not count or rank == len(items):
            continue
        factor = _invert_count(count, inverses)
        item_hash = multiply_mod(sums[bucket, 1], factor)
        if item_hash >> U64(HASH_BITS):  # this rejects 15 of 16 impure buckets
            continue
        slot = item_hash & slot_mask
        while ranks_by_hash[slot] and items[ranks_by_hash[slot] - 1, HASH] != item_hash:
            slot = (slot + U64(1)) & slot_mask
        if ranks_by_hash[slot] > first_rank:
            continue

        item, row, entry = items[rank], rows[work.table_rows[bucket]], work.last_entries[bucket]
        for lane in range(TAG, width):
            item[U64(lane)] = row[U64(lane)]
        while entry:
            removed_rank = (entry - 1) // _MAX_BUCKETS
            removed, removed_count = items[removed_rank], work.item_sums[removed_rank, 0]
            for lane in range(TAG, width):
                term = removed[U64(lane)] ^ masks[1, U64(lane)]
                term = term if removed_count == U64(1) else multiply_mod(term, removed_count)
                item[U64(lane)] = _subtract_scalar(item[U64(lane)], term)
            entry = work.next_entries[entry]
        for lane in range(TAG, width):
            word = item[U64(lane)] if count == U64(1) else multiply_mod(item[U64(lane)], factor)
            item[U64(lane)] = word ^ masks[1, U64(lane)]
        if hash_item(item[TAG], items, rank, PAYLOAD, salts) == item_hash:
            item[COUNT], item[HASH] = count - PRIME if count > PRIME >> U64(1) else count, item_hash
            work.item_sums[rank, 0], work.item_sums[rank, 1] = count, sums[bucket, 1]
            work.source_buckets[rank] = bucket
            rank += 1
            ranks_by_hash[slot] = rank
    return rank


@lean_kernel
def _remove_items(
    buckets: np.ndarray, depths: np.ndarray, starts: np.ndarray, work: _Workspace, first_rank: int
) -> int:
    """Subtract the items from `first_rank` on, queue their buckets, and return the length of the queue."""
    sums, queue_length = work.sums, 0
    for index in range(len(depths)):
        rank, bucket_count = first_rank + index, PLAIN_ROWS + depths[index]
        work.item_buckets[rank, bucket_count] = -1
        for column in range(bucket_count):
            bucket, entry = get_row_index(starts, buckets[index, column]), 1 + rank * _MAX_BUCKETS + column
            sums[bucket, 0] = _subtract_scalar(sums[bucket, 0], work.item_sums[rank, 0])
            sums[bucket, 1] = _subtract_scalar(sums[bucket, 1], work.item_sums[rank, 1])
            work.next_entries[entry], work.last_entries[bucket] = work.last_entries[bucket], entry
            work.item_buckets[rank, column] = work.queue[queue_length] = bucket
            queue_length += not work.is_queued[bucket]
            work.is_queued[bucket] = True
    return queue_length


@lean_kernel
def _block_required_buckets(
    is_blocked: np.ndarray, source_buckets: np.ndarray, item_buckets: np.ndarray
) -> None:
    """Block each bucket that an item was read from, unless the item has another open bucket.

    Its other buckets can be the sources only of items that were removed later, so one reverse pass suffices.
    """
    for rank in range(len(source_buckets) - 1, -1, -1):
        is_blocked[source_buckets[rank]], column = True, 0
        while item_buckets[rank, column] >= 0 and is_blocked[item_buckets[rank, column]]:
            column += 1
        is_blocked[source_buckets[rank]] = item_buckets[rank, column] < 0


def peel_kset(kset: KSet, compute_indices: Callable[[np.ndarray], BucketIndices] | None = None) -> PeelResult:
    """Return the items that can be recovered from `kset`, which does not change.

    Args:
        compute_indices: Maps items to their buckets. The default is `compute_bucket_indices`.

    Raises:
        CorruptDataError: The buckets are not a sum of items.
    """
    settings, rows, starts = kset.settings, kset.rows, get_table_starts(kset.settings)
    # Each item empties one bucket permanently, so only a corrupt K-set reaches `capacity`.
    bucket_count, capacity = starts[-1], len(rows) + 1
    work = _Workspace(
        sums=np.zeros((bucket_count, 2), U64),
        table_rows=np.empty(bucket_count, np.int32),
        last_entries=np.zeros(bucket_count, np.int32),
        next_entries=np.empty(1 + capacity * _MAX_BUCKETS, np.int32),
        queue=np.empty(bucket_count + 1, np.int32),
        is_queued=np.zeros(bucket_count, bool),
        ranks_by_hash=np.zeros(2 << capacity.bit_length(), np.int32),
        items=np.empty((capacity, rows.shape[1]), U64),
        item_sums=np.empty((capacity, 2), U64),
        source_buckets=np.empty(capacity, np.int32),
        item_buckets=np.empty((capacity, _MAX_BUCKETS + 1), np.int32),
    )
    constants = rows, build_lane_masks(settings), generate_salts(settings), _build_inverses()
    queue_length, start = _load_sums(rows, kset.starts, starts, work), 0
    while (end := _read_pure_buckets(*constants, work, queue_length, start)) > start:
        items = work.items[start:end]
        indices = compute_indices(items) if compute_indices else compute_bucket_indices(items, settings)
        if indices.tables & ~kset.allocated_mask or end == capacity:
            raise CorruptDataError("the sketch's tables are inconsistent: rebuild it from its source")
        queue_length, start = _remove_items(indices.buckets, indices.depths, starts, work, start), end
    is_blocked = (work.sums[:, 0] | work.sums[:, 1]) != 0
    if not is_blocked.any():
        return PeelResult(work.items[:end])
    _block_required_buckets(is_blocked, work.source_buckets[:end], work.item_buckets)
    return PeelResult(work.items[:end], is_blocked)


@lean_kernel
def _peel_listed_items(
    buckets: np.ndarray, depths: np.ndarray, starts: np.ndarray, sums: np.ndarray, queue: np.ndarray,
    order: np.ndarray, source_buckets: np.ndarray, item_buckets: np.ndarray,
) -> int:  # fmt: skip
    """Write the indices of the removed items to `order`, and return their number. See `_Workspace`.

    Each of `sums` has a bucket's item count in its low 32 bits, and the sum of the item indices above them.
    """
    for item in range(len(depths)):
        for column in range(PLAIN_ROWS + depths[item]):
            sums[get_row_index(starts, buckets[item, column])] += (item << 32) + 1
    queue_length, rank = 0, 0
    for bucket in range(len(sums)):
        queue[queue_length] = bucket
        queue_length += sums[bucket] & _DEGREE_MASK == 1
    for index in range(len(queue)):
        if index == queue_length or rank == len(depths):
            break
        if sums[queue[index]] & _DEGREE_MASK:
            item = sums[queue[index]] >> 32
            order[rank], source_buckets[rank] = item, queue[index]
            item_buckets[rank, PLAIN_ROWS + depths[item]] = -1
            for column in range(PLAIN_ROWS + depths[item]):
                changed = get_row_index(starts, buckets[item, column])
                sums[changed] -= (item << 32) + 1
                item_buckets[rank, column] = queue[queue_length] = changed
                queue_length += sums[changed] & _DEGREE_MASK == 1
            rank += 1
    return rank


def peel_item_list(items: np.ndarray, indices: BucketIndices, settings: Settings) -> PeelResult:
    """Return what `peel_kset` would return for a K-set of the distinct `items`, without building it."""
    starts, item_count = get_table_starts(settings), len(items)
    sums, queue = np.zeros(starts[-1], np.int64), np.empty(starts[-1] + 1, np.int32)
    order, source_buckets = np.empty((2, item_count), np.int32)
    item_buckets = np.empty((item_count, _MAX_BUCKETS + 1), np.int32)
    end = _peel_listed_items(
        indices.buckets, indices.depths, starts, sums, queue, order, source_buckets, item_buckets
    )
    if end == item_count:
        return PeelResult(items)
    is_blocked = sums != 0
    _block_required_buckets(is_blocked, source_buckets[:end], item_buckets)
    return PeelResult(items.take(order[:end], axis=0), is_blocked)
