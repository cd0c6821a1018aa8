"""The queue of log records that belong to deleted ids and have not been overwritten yet.

Overwriting a record costs a page write. Deletions are queued and erased together, so that they share pages.
"""

import time
from collections import deque

import numpy as np

from sketches.jit import kernel
from sketches.table.hash_index import ABSENT, DELETED

MAX_ERASURE_DELAY_SECONDS = 60.0


@kernel
def _link_previous_records(gaps: np.ndarray, first: int, previous_positions: np.ndarray, base: int) -> None:
    for row in range(len(previous_positions)):
        if previous_positions[row] != ABSENT:
            gaps[first + row - base] = first + row - previous_positions[row]


@kernel
def _collect_history(gaps: np.ndarray, positions: np.ndarray, base: int) -> np.ndarray:
    """Return `positions` and the positions of all earlier records of the same ids."""
    history = []
    for position in positions:
        while position >= base:
            history.append(position)
            if position - base >= len(gaps) or not gaps[position - base]:  # compaction does not extend `gaps`
                break
            position -= gaps[position - base]
    return np.array(history)


class ErasureQueue:
    """Positions to erase. A deletion is unconfirmed until it is committed, because a rollback would undo it."""

    def __init__(self) -> None:
        # For each position from `_base` on, the distance to the previous record of the same id, or 0.
        self._base, self._gaps = 0, np.zeros(0, np.uint32)
        # An upper bound, and the positions below it.
        self._unconfirmed: deque[tuple[int, np.ndarray]] = deque()
        self._confirmed: list[np.ndarray] = []
        self._confirmed_at = 0.0

    def track_records(
        self, records: np.ndarray, first: int, previous_positions: np.ndarray, start: int
    ) -> None:
        """Queue the deletions among newly appended records.

        Args:
            records: (n, width) records.
            first: The position of the first record.
            previous_positions: The (n,) positions that the records supersede, or ABSENT.
            start: The position at which the log starts.
        """
        end = first + len(records)
        if end > self._base + len(self._gaps):
            retained = self._gaps[start - self._base : first - self._base]
            self._base, self._gaps = start, np.zeros((end - start) * 5 // 4, np.uint32)
            self._gaps[: len(retained)] = retained
        _link_previous_records(self._gaps, first, previous_positions, self._base)
        deletions = np.flatnonzero(records[:, 1] & DELETED)
        deletions = deletions[records[deletions, 0] != 0]  # records with tag 0 are already erased
        self.track_removals(first + deletions, end)
        while self._unconfirmed and self._unconfirmed[0][0] <= start:  # compaction has removed these records
            self._unconfirmed.popleft()

    def track_removals(self, positions: np.ndarray, end: int) -> None:
        """Queue the records at `positions`, which are below `end`, and all earlier records of their ids."""
        if len(positions):
            self._unconfirmed.append((end, _collect_history(self._gaps, positions, self._base)))

    def track_clear(self, end: int) -> None:
        """Queue an empty erasure for a log cleared at position `end`, because the journal still has its pages."""
        self._unconfirmed = deque([(end + 1, np.empty(0, np.int64))])

    def reset_history(self) -> None:
        """Prepare for all records to be tracked again. Confirmed deletions stay queued."""
        self._base, self._gaps, self._unconfirmed = 0, np.zeros(0, np.uint32), deque()

    def confirm_deletions(self) -> None:
        """Mark all queued deletions as committed."""
        if not self._confirmed:
            self._confirmed_at = time.monotonic()
        self._confirmed += [positions for _, positions in self._unconfirmed]
        self._unconfirmed.clear()

    @property
    def has_pending(self) -> bool:
        """Whether any confirmed deletion has not been erased."""
        return bool(self._confirmed)

    @property
    def is_overdue(self) -> bool:
        """Whether the oldest confirmed deletion has waited for `MAX_ERASURE_DELAY_SECONDS`."""
        return self.has_pending and time.monotonic() - self._confirmed_at >= MAX_ERASURE_DELAY_SECONDS

    def get_positions(self) -> np.ndarray:
        """Return the positions of all queued deletions and of their ids' earlier records."""
        unconfirmed = (positions for _, positions in self._unconfirmed)
        return np.concatenate([np.empty(0, np.int64), *self._confirmed, *unconfirmed])

    def clear(self) -> None:
        """Remove all deletions from the queue, after they have been erased."""
        self._confirmed, self._unconfirmed = [], deque()
