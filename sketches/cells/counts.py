"""A K-set of cells. It is a list of signed items until tables would be smaller, which changes no result."""

from functools import partial

import numpy as np

from sketches.dynamic.grid import LEVEL_TABLES, BucketIndices
from sketches.dynamic.items import HASH, create_empty_items, merge_items, negate_items, sort_items
from sketches.dynamic.kset import KSet
from sketches.dynamic.peeling import peel_item_list, peel_kset
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.dynamic.tables import TABLE_SHIFT
from sketches.hashing import U64, mix_bits
from sketches.jit import lean_kernel
from sketches.redo_log import Step, create_applied_flag, plan_assignment
from sketches.simd import multiply_high


@lean_kernel
def _fill_plain_indices(items: np.ndarray, bucket_count: int, buckets: np.ndarray) -> None:
    for row in range(len(items)):
        for plain_row in range(PLAIN_ROWS):
            row_hash = mix_bits(items[row, HASH] + U64(2 + plain_row))
            table = U64((LEVEL_TABLES + plain_row) << TABLE_SHIFT)
            buckets[row, plain_row] = table + multiply_high(row_hash, U64(bucket_count))


class CellCounts:
    """The signed count of each cell, stored in the plain rows of a K-set with the settings `layout`."""

    def __init__(self, layout: Settings) -> None:
        self.layout = layout
        self.kset: KSet | None = None
        self.item_lists = [create_empty_items(layout)]  # the first list is merged, the others are not
        self._unmerged_count = 0

    @property
    def nbytes(self) -> int:
        return sum(items.nbytes for items in self.item_lists) + (self.kset.rows.nbytes if self.kset else 0)

    def _compute_indices(self, items: np.ndarray) -> BucketIndices:
        indices = BucketIndices.allocate(len(items))
        indices.depths[:] = 0
        indices.buckets[:] = 0
        _fill_plain_indices(items, self.layout.plain_buckets, indices.buckets)
        return indices

    def add_items(self, items: np.ndarray) -> list[Step]:
        """Return the redo log steps that add the (n, width) `items`."""
        if self.kset:
            return [
                partial(self.kset.add_items, items, self._compute_indices(items), 1, create_applied_flag())
            ]
        item_lists = [*self.item_lists, items.copy()]  # a view would keep the entire batch alive
        unmerged_count = self._unmerged_count + len(items)
        append = plan_assignment(self, item_lists=item_lists, _unmerged_count=unmerged_count)
        return [append, self._compact_lists] if 2 * unmerged_count > len(item_lists[0]) else [append]

    def merge_counts(self, other: CellCounts, sign: int) -> list[Step]:
        """Return the redo log steps that add `sign` times `other`."""
        if other.kset:
            return self._move_to_tables().merge_tables(other.kset, sign)
        items = other._merge_lists()
        return self.add_items(items if sign > 0 else negate_items(items)) if len(items) else []

    # The next three methods change only the representation, each in one assignment, so they are idempotent.

    def _compact_lists(self) -> None:
        if len(self._merge_lists()) > PLAIN_ROWS * self.layout.plain_buckets:
            self._move_to_tables()

    def _merge_lists(self) -> np.ndarray:
        if self._unmerged_count:
            self.item_lists, self._unmerged_count = [merge_items(self.item_lists)], 0
        return self.item_lists[0]

    def _move_to_tables(self) -> KSet:
        kset = self.as_kset()
        self.kset, self.item_lists = kset, [create_empty_items(self.layout)]
        return kset

    def as_kset(self) -> KSet:
        """Return the contents as a K-set, which the caller must not modify."""
        if self.kset:
            return self.kset
        kset, items = KSet(self.layout), self._merge_lists()
        kset.add_items(items, self._compute_indices(items))
        return kset

    def decode_cells(self) -> np.ndarray | None:
        """Return every cell as an item with its count, sorted by hash, or None if there are too many."""
        if self.kset:
            peeled = peel_kset(self.kset, self._compute_indices)
        elif len(items := self._merge_lists()):
            peeled = peel_item_list(items, self._compute_indices(items), self.layout)
        else:
            return items
        return sort_items(peeled.items) if peeled.is_complete else None
