"""The updates that a keyed sketch has committed but not yet applied to its keys."""

from collections.abc import Container
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sketches.keyed.blocks import PAYLOAD, KeyedRows, compute_offsets, scatter_rows
from sketches.keyed.keys import KeyColumn

# Looking up a distinct key costs far more than hashing a row's key, so the keys of small batches are looked up
# together, once they have this many rows.
INDEXING_ROWS = 1 << 17
_BATCH_OVERHEAD_BYTES = 1024  # the array headers of one batch


class Batch(NamedTuple):
    """n encoded rows."""

    words: np.ndarray  # (n, payload_words) uint64
    tags: np.ndarray  # (n,) uint64
    counts: np.ndarray  # (n,) int64
    keys: Any  # an Arrow array of n texts, or (n,) int32 indices into the buffer's keys


class UpdateBuffer:
    """Batches in no particular order. The size attributes are upper bounds, so an interruption cannot harm them."""

    def __init__(self) -> None:
        self.key_indices: dict[str, int] = {}
        self.indexed_batches: list[Batch] = []
        self.text_batches: list[Batch] = []
        self.new_key_count = 0  # the keys in `key_indices` that have no state yet
        self.text_row_count = 0
        self.nbytes = 0

    def __bool__(self) -> bool:
        return bool(self.indexed_batches or self.text_batches)

    def prepare_batch(
        self, batch: Batch, column: KeyColumn, live_keys: Container[str]
    ) -> tuple[list[Batch], Batch]:
        """Return the list that `batch` must be appended to, and the batch with the keys of `column`."""
        self.nbytes += batch.words.nbytes + 16 * len(batch.tags) + _BATCH_OVERHEAD_BYTES
        if len(batch.tags) >= INDEXING_ROWS // 2:
            self.nbytes += 4 * len(batch.tags)
            return self.indexed_batches, batch._replace(keys=self._index_keys(column, live_keys))
        if self.text_row_count >= INDEXING_ROWS:
            self.index_text_batches(live_keys)
        self.nbytes += column.texts.nbytes
        self.text_row_count += len(batch.tags)
        return self.text_batches, batch._replace(keys=column.texts)

    def _index_keys(self, column: KeyColumn, live_keys: Container[str]) -> np.ndarray:
        (keys, indices), key_indices = column.dictionary, self.key_indices
        unseen_keys = list(filterfalse(key_indices.__contains__, keys))
        self.new_key_count += len(unseen_keys) - sum(map(live_keys.__contains__, unseen_keys))
        key_indices.update(zip(unseen_keys, range(len(key_indices), 2**31), strict=False))
        return np.fromiter(map(key_indices.__getitem__, keys), np.int32, len(keys)).take(indices)

    def index_text_batches(self, live_keys: Container[str]) -> None:
        """Look up the keys of the batches that still hold them as text."""
        if self.text_batches:
            *arrays, texts = zip(*self.text_batches, strict=True)
            indices = self._index_keys(KeyColumn(pa.concat_arrays(texts), {}), live_keys)
            batches = [*self.indexed_batches, Batch._make([*map(np.concatenate, arrays), indices])]
            self.indexed_batches, self.text_batches, self.text_row_count = batches, [], 0

    def group_rows(self, live_keys: Container[str]) -> tuple[list[str], KeyedRows]:
        """Return the keys of a non-empty buffer and their rows, by counting sort."""
        self.index_text_batches(live_keys)
        batches, key_count = self.indexed_batches, len(self.key_indices)
        row_counts = np.zeros(key_count, np.int64)
        for batch in batches:
            row_counts += np.bincount(batch.keys, minlength=key_count)
        offsets, net_counts = compute_offsets(row_counts), np.zeros(key_count, np.int64)
        rows, cursors = (
            np.empty((offsets[-1], PAYLOAD + batches[0].words.shape[1]), np.uint64),
            offsets.copy(),
        )
        for batch in batches:
            scatter_rows(*batch, cursors, net_counts, rows)
        return list(self.key_indices), KeyedRows(rows, offsets, net_counts)
