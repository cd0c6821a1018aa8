"""The timestamps of a log's live records, in memory: they order the records of an id and find those that expire.

A time word is twice the timestamp in Unix milliseconds, plus 1 if the record is a deletion marker. A marker stays
live until it expires, so that an older upsert that arrives after it is ignored.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from sketches.jit import lean_kernel
from sketches.table.hash_index import ABSENT, HashIndex

MARKER = 1  # a flag in a time word
DEAD = np.iinfo(np.int64).max  # the time word of a position without a live record
APPLIED, IGNORED, NO_POINT = range(3)  # the outcomes of `order_records`
_BLOCK_SIZE = 128


class Threshold(IntEnum):
    """The two times that advance over the records. See `ExpiryState`."""

    CUTOFF = 0
    HORIZON = 1


@lean_kernel
def _order_records(
    words: np.ndarray,
    latest_words: np.ndarray,
    previous_rows: np.ndarray,
    requires_previous: np.ndarray,
    horizon: int,
    window_ms: int,
    outcomes: np.ndarray,
) -> None:
    """`latest_words` holds the stored word of each row's id, and receives that id's word after the row."""
    for row in range(len(words)):
        latest = latest_words[row if previous_rows[row] == ABSENT else previous_rows[row]]
        timestamp = words[row] >> 1
        if timestamp <= horizon or (latest != DEAD and timestamp < latest >> 1):
            outcomes[row] = IGNORED
        elif requires_previous[row] and (
            latest == DEAD or latest & MARKER or timestamp - (latest >> 1) >= window_ms
        ):
            outcomes[row] = NO_POINT
        else:
            outcomes[row], latest = APPLIED, words[row]
        latest_words[row] = latest


class TimestampIndex:
    """The time word at each log position, and a lower bound for each block of positions.

    A search scans only the blocks whose bound has been passed, so its cost follows the number of results.
    """

    def __init__(self) -> None:
        self._base = 0  # the position of the first word, a multiple of the block size
        self._words = np.empty(0, np.int64)
        # For each threshold and block, at most the smallest word that the threshold has not passed.
        self._bounds = np.empty((len(Threshold), 0), np.int64)

    def track_records(
        self, words: np.ndarray, first: int, previous_positions: np.ndarray, start: int
    ) -> None:
        """Add the (n,) time `words` from position `first` on, which supersede `previous_positions`.

        `start` is the position at which the log starts.
        """
        if not len(words):
            return
        end = first + len(words)
        if end > self._base + len(self._words):
            self._reallocate_arrays(start, end)
        self._words[first - self._base : end - self._base] = words
        self.remove_positions(previous_positions[previous_positions != ABSENT])
        blocks = slice((first - self._base) // _BLOCK_SIZE, (end - 1 - self._base) // _BLOCK_SIZE + 1)
        self._bounds[:, blocks] = self._words.reshape(-1, _BLOCK_SIZE)[blocks].min(axis=1)

    def _reallocate_arrays(self, start: int, end: int) -> None:
        dropped_blocks = (start - self._base) // _BLOCK_SIZE
        old_words, old_bounds = self._words[dropped_blocks * _BLOCK_SIZE :], self._bounds[:, dropped_blocks:]
        self._base += dropped_blocks * _BLOCK_SIZE
        block_count = (end - self._base) * 5 // 4 // _BLOCK_SIZE + 1
        self._words = np.full(block_count * _BLOCK_SIZE, DEAD)
        self._bounds = np.full((len(Threshold), block_count), DEAD)
        self._words[: len(old_words)], self._bounds[:, : old_bounds.shape[1]] = old_words, old_bounds

    def remove_positions(self, positions: np.ndarray) -> None:
        """Mark the records at `positions` as no longer live."""
        self._words[positions - self._base] = DEAD

    def order_records(
        self,
        keys: np.ndarray,
        words: np.ndarray,
        stored_positions: np.ndarray,
        requires_previous: np.ndarray,
        horizon: int,
        window_ms: int,
    ) -> np.ndarray:
        """Return the (n,) outcomes of applying records in order. Of equal timestamps, the later record wins.

        Args:
            keys: (n, 2) keys without deletion flags.
            words: (n,) time words.
            stored_positions: The (n,) positions of the keys in the log, or ABSENT.
            requires_previous: (n,) booleans. Such a record is NO_POINT unless its id has a point that is less
                than `window_ms` older.
            horizon: A record with at most this timestamp is IGNORED, as is one older than its id's latest.
            window_ms: See `requires_previous`.
        """
        latest_words, is_stored = np.full(len(words), DEAD), stored_positions != ABSENT
        latest_words[is_stored] = self._words[stored_positions[is_stored] - self._base]
        previous_rows = HashIndex().insert_records(keys, 0).previous_positions
        outcomes = np.empty(len(words), np.int8)
        _order_records(words, latest_words, previous_rows, requires_previous, horizon, window_ms, outcomes)
        return outcomes

    def advance_threshold(
        self, threshold: Threshold, old_time: int, new_time: int, chunk_size: int
    ) -> Iterator[np.ndarray]:
        """Yield the positions of the live records with `old_time` < timestamp <= `new_time`, in ascending order.

        Each array holds about `chunk_size` positions at most. No record may be added during the iteration.
        """
        old_word, new_word = 2 * old_time + MARKER, 2 * new_time + MARKER
        all_blocks = np.flatnonzero(self._bounds[threshold] <= new_word)
        blocks_per_chunk = chunk_size // _BLOCK_SIZE + 1
        for offset in range(0, len(all_blocks), blocks_per_chunk):
            blocks = all_blocks[offset : offset + blocks_per_chunk]
            words = self._words.reshape(-1, _BLOCK_SIZE)[blocks]
            self._bounds[threshold, blocks] = words.min(axis=1, where=words > new_word, initial=DEAD)
            rows, columns = np.nonzero((words > old_word) & (words <= new_word))
            if len(rows):
                yield self._base + blocks[rows] * _BLOCK_SIZE + columns
