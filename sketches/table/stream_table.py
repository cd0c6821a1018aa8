"""`StreamTable`, the index of a shard: a `SketchTable` with expiry, partition keys and replication."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import sketches
from sketches.hashing import compute_tags
from sketches.ids import encode_id_words
from sketches.table.keys import compute_keys
from sketches.table.log import ExpiryState
from sketches.table.store import RecordStore
from sketches.table.stream_store import RecordBlock, StreamStore
from sketches.table.table import SketchTable


class StreamTable(SketchTable):
    """The latest point of each id, by timestamp if there is a window. Only one thread may use it.

    With a window or keys, a table must be opened again after an exception has stopped a change.

    Args:
        dim: See `SketchTable`.
        path: See `SketchTable`.
        durable: False if nothing in `path` needs to survive the process.
        is_keyed: Whether points have partition keys. `sketch` is then a `KeyedSketch`.
        window_ms: The length of the window, or 0 if records have no timestamps.
        sketch_options: The options of `Sketch`.
    """

    def __init__(
        self,
        dim: int,
        *,
        path: Path | None = None,
        durable: bool = True,
        is_keyed: bool = False,
        window_ms: int = 0,
        **sketch_options: Any,
    ) -> None:
        self._allows_durability, self._is_keyed, self._window_ms = durable, is_keyed, window_ms
        super().__init__(dim, path=path, **sketch_options)

    def _create_sketch(self, dim: int, options: dict[str, Any]) -> Any:
        return (sketches.KeyedSketch if self._is_keyed else sketches.Sketch)(dim, **options)

    def _open_store(self, file: Path, sketch: Any) -> RecordStore:
        self._durable &= self._allows_durability
        return StreamStore(
            file, sketch, durable=self._durable, is_keyed=self._is_keyed, window_ms=self._window_ms
        )

    @property
    def expiry(self) -> ExpiryState:
        """The times up to which records have expired."""
        return self._log.expiry

    @property
    def secret(self) -> bytes:
        """The key of the hash function that identifies text ids in the records."""
        return self._log.secret.tobytes()

    @property
    def record_width(self) -> int:
        """The number of 64-bit words in a record."""
        return self._log.width

    @property
    def log_range(self) -> range:
        """The positions of the stored records. Neither end ever decreases."""
        return range(self._log.start, self._log.end)

    def apply(
        self,
        ids: Any,
        X: Any,
        deleted: Any,
        *,
        weights: Any = None,
        groups: Any = None,
        keep: Any = None,
        check_input: bool = True,
        partition_keys: pa.Array | None = None,
        timestamps: np.ndarray | None = None,
    ) -> np.ndarray:
        """See `SketchTable.apply`. With a window, the returned rows have no effect.

        Args:
            partition_keys: n valid keys. Null is allowed in a deletion, and in a row that keeps coordinates, whose
                id then keeps its key.
            timestamps: (n,) Unix milliseconds. A row that is older than its id's latest record is ignored. If a
                table with a window gets none, all rows must be deletions, and they apply unconditionally.
        """
        if self._window_ms and timestamps is None:
            assert np.all(deleted)
            self._run_operation(RecordStore.delete_keys, compute_keys(ids, self._log.secret))
            return np.empty(0, np.int64)
        words = self._run_operation(StreamStore.encode_extra_words, len(X), partition_keys, timestamps)
        keeps_word = np.zeros(words.shape, bool)
        if self._is_keyed:
            keeps_word[:, 0] = words[:, 0] == 0
        return self._apply_changes(
            ids, X, np.asanyarray(deleted), weights, groups, keep, check_input, (words, keeps_word)
        )

    def insert_rows(
        self,
        X: np.ndarray,
        ids: pa.Array | None,
        timestamps: np.ndarray,
        *,
        weights: np.ndarray | None = None,
        groups: pa.Array | None = None,
        partition_keys: pa.Array | None = None,
    ) -> None:
        """Add valid rows that only expiry removes. Their ids may be missing or repeated."""
        settings, tags = self.settings, compute_tags(ids, len(X))
        payloads = self.sketch.encode_points(X, weights, groups, check_input=False)
        payloads[:, settings.id_columns] = encode_id_words(ids, tags, settings)
        words = self._run_operation(StreamStore.encode_extra_words, len(X), partition_keys, timestamps)
        self._run_operation(StreamStore.insert_rows, tags, np.hstack([payloads, words]))

    def expire_records(self, cutoff: int, horizon: int) -> None:
        """Advance `expiry` to at least `cutoff` and `horizon`. The change is not saved until `commit`."""
        self._run_operation(StreamStore.expire_records, cutoff, horizon)

    def reset_index(self, secret: bytes, expiry: ExpiryState) -> None:
        """Remove every record, and set `secret` and `expiry`. The change is not saved until `commit`."""
        self._run_operation(StreamStore.reset_index, secret, expiry)

    def export_blocks(self, since: int | None, block_size: int) -> Iterator[RecordBlock]:
        """See `StreamStore.export_blocks`. The table must not change during the iteration."""
        blocks = self._run_operation(StreamStore.export_blocks, since, block_size)
        while block := self._run_operation(lambda _store: next(blocks, None)):
            yield block

    def load_block(self, block: RecordBlock) -> None:
        """Apply a block that a table with this table's secret has exported."""
        self._run_operation(StreamStore.load_block, block)
