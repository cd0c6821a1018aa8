"""Numbered tables of integer rows, each allocated when an item first needs it.

A bucket index is `table << TABLE_SHIFT | row`. All tables are stored in one array, so a kernel needs only that
array and `starts`. An unallocated table is equivalent to a table of zeros.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from sketches.jit import lean_inlined, lean_kernel
from sketches.locking import InstanceLock
from sketches.redo_log import Step, create_applied_flag

TABLE_SHIFT = 24
ROW_MASK = (1 << TABLE_SHIFT) - 1


@lean_inlined
def get_row_index(starts: np.ndarray, bucket_index: np.uint32) -> np.uint64:
    """Return the index into `Tables.rows` of a bucket in an allocated table."""
    return np.uint64(starts[np.uint64(bucket_index >> TABLE_SHIFT)] + (bucket_index & ROW_MASK))


@lean_kernel
def _add_wrapping(target: np.ndarray, source: np.ndarray, sign: int, applied: np.ndarray) -> None:
    if applied[0]:
        return
    applied[0] = True
    for index in range(len(target)):
        if sign > 0:
            target[index] += source[index]
        else:
            target[index] -= source[index]


def _allocate_aligned(row_count: int, width: int, dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line, so that no SIMD vector spans two lines."""
    size = row_count * width * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(row_count, width)


class Tables:
    """A set of lazily allocated tables.

    Args:
        lengths: The number of rows in each table.
        width: The number of columns in every table.
        dtype: The integer type of the entries.
    """

    def __init__(self, lengths: Sequence[int], width: int, dtype: DTypeLike) -> None:
        self.lengths = lengths
        self.rows = np.zeros((0, width), dtype)
        self.starts = np.full(len(lengths), -1)  # each table's first row, or -1 if it is not allocated
        self.allocated_mask = 0  # one bit per table
        self.lock = InstanceLock()  # held by a thread that updates these tables beside other threads

    def allocate_tables(self, table_mask: int) -> None:
        """Allocate the tables whose bits are set in `table_mask`, unless they exist. This is atomic."""
        missing_mask = table_mask & ~self.allocated_mask
        if not missing_mask:
            return
        starts, end = self.starts.copy(), len(self.rows)
        for table, length in enumerate(self.lengths):
            if missing_mask >> table & 1:
                starts[table], end = end, end + length
        rows = self._copy_rows(end)
        self.rows, self.starts, self.allocated_mask = rows, starts, self.allocated_mask | missing_mask

    def _copy_rows(self, row_count: int) -> np.ndarray:
        rows = _allocate_aligned(row_count, self.rows.shape[1], self.rows.dtype)
        rows[: len(self.rows)] = self.rows
        return rows

    def get_table(self, number: int) -> np.ndarray:
        """Return a view of an allocated table."""
        return self.rows[self.starts[number] : self.starts[number] + self.lengths[number]]

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((number, self.get_table(number)) for number in np.flatnonzero(self.starts >= 0).tolist())

    def get_row_indices(self, bucket_indices: np.ndarray) -> np.ndarray:
        """Return each bucket's index into `rows`, or -1 if its table is not allocated."""
        starts = self.starts[bucket_indices >> TABLE_SHIFT]
        return np.where(starts < 0, -1, starts + (bucket_indices & ROW_MASK))

    def with_rows(self, rows: np.ndarray) -> Self:
        """Return tables that have this layout and hold `rows`."""
        result = copy.copy(self)
        result.rows, result.lock = rows, InstanceLock()
        return result

    def copy(self) -> Self:
        """Return independent tables with the same contents."""
        return self.with_rows(self._copy_rows(len(self.rows)))

    def merge_tables(self, other: Tables, sign: int) -> list[Step]:
        """Return the redo log steps that add `sign` times `other`, whose tables have the same shapes."""
        self.allocate_tables(other.allocated_mask)
        return [
            partial(
                self._add_table, self.get_table(number).ravel(), rows.ravel(), sign, create_applied_flag()
            )
            for number, rows in other
        ]

    def _add_table(self, target: np.ndarray, source: np.ndarray, sign: int, applied: np.ndarray) -> None:
        _add_wrapping(target, source, sign, applied)
