"""The buffer in which a sketch collects encoded rows, so that its tables are updated in long runs."""

from typing import Any

import numpy as np

from sketches.dynamic.encoding import ValidatedBatch, get_coordinate_range, write_payloads
from sketches.dynamic.items import MIN_TASK_BYTES, get_item_width
from sketches.dynamic.settings import Settings
from sketches.hashing import TAG_OFFSET, U64
from sketches.jit import lean_kernel
from sketches.threads import map_ranges

# A large batch is split into chunks. Each stratum's tables are loaded into the CPU cache once per chunk, so long
# chunks are faster. These limits bound the memory that a chunk needs in addition to the batch.
_CHUNK_ITEMS, _CHUNK_BYTES = 1 << 17, 24 << 20
_BUFFER_BYTES = 6 << 20  # small batches are buffered until their items have this size
_GROWTH_FACTOR = 4
_FLOAT_DTYPES = frozenset({np.dtype(np.float32), np.dtype(np.float64)})
_INT64 = np.dtype(np.int64)
_NO_IDS = np.empty(0, np.int64)


@lean_kernel
def _write_float_rows(
    X: np.ndarray, ids: np.ndarray, sign: int, max_coordinate: float, start: int, points: np.ndarray,
    tags: np.ndarray, counts: np.ndarray,
) -> bool:  # fmt: skip
    """Encode `X` from row `start` on. Return False if a coordinate or an id is out of range."""
    is_valid, dim = True, X.shape[1]
    for row in range(len(X)):
        target = U64(start + row)
        points[target, points.shape[1] - 1] = 0  # the padding, if there is any
        for column in range(dim):
            is_valid &= -max_coordinate <= X[row, column] <= max_coordinate
            # -0.0 becomes 0.0.
            points[target, column] = points.dtype.type(X[row, column]) + points.dtype.type(0)
        tags[target], counts[target] = U64(0), sign
        if len(ids):
            tags[target] = U64(ids[row]) ^ TAG_OFFSET
            is_valid &= tags[target] != U64(0)
    return is_valid


class BatchBuffer:
    """Payloads, tags and counts in arrays that grow.

    Each `write_` method stores rows after the first `length`. They are part of the buffer only when the owner
    increases `length`, which it does in the statement that commits them.
    """

    def __init__(self, settings: Settings) -> None:
        self.length = 0
        self._settings = settings
        item_bytes = 8 * get_item_width(settings)
        self.flush_length = -(-_BUFFER_BYTES // item_bytes)
        self._max_chunk_size = max(min(_CHUNK_ITEMS, _CHUNK_BYTES // item_bytes), 1)
        self._task_size = -(-MIN_TASK_BYTES // item_bytes)
        self._accepts_floats = (
            settings.stored_dtype in _FLOAT_DTYPES
            and settings.metric == "euclidean"
            and settings.payload_words == settings.point_words
            and not settings.project
        )
        self._max_coordinate = float(get_coordinate_range(settings.dtype, None)[1])
        self._words = np.empty((0, settings.payload_words), U64)
        self._points = self._words.view(settings.stored_dtype)
        self._tags, self._counts = np.empty(0, U64), np.empty(0, np.int64)

    def get_rows(self, extra_count: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return views of the payloads, tags and counts, including `extra_count` rows that are not committed."""
        end = self.length + extra_count
        return self._words[:end], self._tags[:end], self._counts[:end]

    def split_into_chunks(self, row_count: int) -> list[slice]:
        """Return the equal chunks in which a batch of `row_count` rows is written and committed."""
        chunk_count = -(-row_count // self._max_chunk_size)
        return [
            slice(row_count * index // chunk_count, row_count * (index + 1) // chunk_count)
            for index in range(chunk_count)
        ]

    def _reserve_rows(self, row_count: int) -> None:
        length, capacity = self.length, len(self._tags)
        if length + row_count > capacity:
            capacity = max(length, min(_GROWTH_FACTOR * capacity, self.flush_length)) + row_count
            words = np.empty((capacity, self._words.shape[1]), U64)
            tags, counts, points = (
                np.empty(capacity, U64),
                np.empty(capacity, np.int64),
                words.view(self._points.dtype),
            )
            words[:length], tags[:length], counts[:length] = self.get_rows()
            self._words, self._points, self._tags, self._counts = words, points, tags, counts

    def write_encoded_rows(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> None:
        """Store (n, payload_words) `words` with their (n,) `tags` and `counts`."""
        self._reserve_rows(len(tags))
        rows = slice(self.length, self.length + len(tags))
        self._words[rows], self._tags[rows], self._counts[rows] = words, tags, counts

    def write_chunk(
        self,
        batch: ValidatedBatch,
        tags: np.ndarray,
        counts: np.ndarray,
        id_words: np.ndarray | None,
        chunk: slice,
    ) -> None:
        """Encode and store the rows in `chunk`. The other arguments describe the whole batch."""

        def write_range(start: int, stop: int) -> None:
            source = slice(chunk.start + start, chunk.start + stop)
            target = slice(self.length + start, self.length + stop)
            write_payloads(batch, self._settings, source, self._words[target])
            if id_words is not None:
                self._words[target, self._settings.id_columns] = id_words[source]
            self._tags[target], self._counts[target] = tags[source], counts[source]

        self._reserve_rows(chunk.stop - chunk.start)
        map_ranges(write_range, chunk.stop - chunk.start, 2 * self._task_size)

    def write_small_batch(self, X: Any, sign: Any, ids: Any) -> int:
        """Validate and store a small array of floats in one kernel call, instead of a dozen NumPy calls.

        Returns:
            The number of rows, or 0 if the arguments need the general validation, which also reports errors.
        """
        if not (self._accepts_floats and type(X) is np.ndarray and X.ndim == 2 and X.dtype in _FLOAT_DTYPES):
            return 0
        row_count, dim = X.shape
        if dim != self._settings.dim or row_count > self._task_size or not X.flags.carray:
            return 0
        if type(sign) is not int or sign * sign != 1:
            return 0
        if ids is None:
            ids = _NO_IDS
        elif not (
            type(ids) is np.ndarray and ids.dtype == _INT64 and ids.shape == (row_count,) and ids.flags.carray
        ):
            return 0
        self._reserve_rows(row_count)
        is_valid = _write_float_rows(
            X, ids, sign, self._max_coordinate, self.length, self._points, self._tags, self._counts
        )
        return row_count if is_valid else 0
