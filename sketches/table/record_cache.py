"""The live records of a narrow table, in memory. An update needs the record that it replaces, and reading a record
of a random id from SQLite takes longer than the rest of the update.
"""

import numpy as np

MAX_CACHED_WORDS = 32  # of one record. Parsing and sketching a wider one take longer than reading it
MAX_CACHE_BYTES = 128 << 20  # keeps a table of 10 million ids under 1 GB


class RecordCache:
    """The `word_count` words that follow each live record's key, by the key's entry in the `HashIndex`.

    Entries from `capacity` on are not cached.
    """

    def __init__(self, word_count: int) -> None:
        self.capacity = MAX_CACHE_BYTES // (8 * word_count) if word_count <= MAX_CACHED_WORDS else 0
        self._words = np.zeros((0, word_count), np.uint64)

    def read_words(self, entries: np.ndarray) -> np.ndarray:
        """Return the (n, word_count) words of `entries`. Those of an entry that is not cached are arbitrary."""
        return self._words.take(entries, axis=0, mode="clip")

    def write_words(self, entries: np.ndarray, words: np.ndarray) -> None:
        """Store the (n, word_count) `words` of `entries`, in order. Entry 0, which is no key's, is never read."""
        if not self.capacity:
            return
        end = int(entries.max(initial=0)) + 1
        if end > self.capacity:
            entries, end = np.where(entries < self.capacity, entries, 0), self.capacity
        if end > len(self._words):
            # Resize in place, so that the old and the new array never occupy memory together.
            self._words.resize((min(end + end // 8, self.capacity), words.shape[1]), refcheck=False)
        row_type = f"V{8 * words.shape[1]}"  # one element for each row is several times faster
        self._words.view(row_type)[:, 0][entries] = words.view(row_type)[:, 0]
