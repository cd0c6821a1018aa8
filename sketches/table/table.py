"""`SketchTable`, the public class: it validates changes by id and passes them to a `RecordStore`."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.drift.report import DriftReport, measure_drift
from sketches.dynamic.encoding import find_row_errors, validate_rows
from sketches.dynamic.settings import Settings
from sketches.errors import CorruptDataError, InvalidInputError
from sketches.geography import require_longitude_first
from sketches.ids import encode_id_words
from sketches.locking import InstanceLock, call_locked, synchronized
from sketches.sketch import Sketch
from sketches.table.hash_index import DELETED
from sketches.table.keys import compute_keys
from sketches.table.log import CorruptIndexError
from sketches.table.store import KeptValues, RecordStore, TableBatch
from sketches.table.wide_store import WideStore, needs_wide_store
from sketches.validation import fill_masked_values, get_column_names, select_columns, validate_column_names

_INDEX_FILE = "index.sqlite"


class SketchTable:
    """The latest point of each id, on disk, and a sketch of those points.

    >>> with SketchTable(dim=2) as table:
    ...     table.upsert(["a", "b", "c"], [[0, 0], [5, 5], [9, 9]])
    ...     table.upsert(["b"], [[0, 2]])
    ...     table.delete(["c"])
    ...     table.cluster(1, objective="k-means").centers
    array([[0., 1.]])

    Threads may share a table; their calls run one at a time. If an exception such as `KeyboardInterrupt` stops a
    change, the table stays open, with the first rows of that change applied but not yet saved. A failure of the
    disk closes the table and raises `OSError`, or `CorruptDataError` if the index is damaged.

    Args:
        dim: The number of coordinates in a point.
        path: The directory of the index, which is created if necessary. Without it, the index is temporary.
        sketch_options: The options of `Sketch`.

    Raises:
        InvalidInputError: An option is invalid, or the index is in use or was created with other options.
        CorruptDataError: The index is damaged or has an unknown format.
        OSError: The index cannot be read or written.
    """

    def __init__(
        self, dim: int, *, path: str | os.PathLike[str] | None = None, **sketch_options: Any
    ) -> None:
        columns = sketch_options.pop("columns", None)
        sketch = self._create_sketch(dim, sketch_options)
        sketch.columns = validate_column_names(columns, dim)
        # A stored index must open with its own columns.
        if path is None or not Path(path, _INDEX_FILE).exists():
            require_longitude_first(sketch.settings.metric, sketch.columns)
        self._lock = InstanceLock()
        self._durable, self._needs_recovery = path is not None, False
        self._is_closed_cleanly = False  # whether `close` found the index consistent with the sketch
        self._resources = ExitStack()
        if path is None:
            self.path = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="sketches-")))
        else:
            self.path = Path(path)
            if self.path.is_file():
                raise InvalidInputError(f"path {path} is a file, but must be a directory: choose another")
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        try:
            store = self._open_store(self.path / _INDEX_FILE, sketch)
        except (sqlite3.DatabaseError, CorruptDataError, InvalidInputError) as error:
            self._resources.close()
            raise _translate_error(error, self.path) from None
        self._store, self._is_open = store, True
        self._log = store.log
        self._resources.callback(store.close)

    def _create_sketch(self, dim: int, options: dict[str, Any]) -> Sketch:
        return Sketch(dim, **options)

    def _open_store(self, file: Path, sketch: Sketch) -> RecordStore:
        store_type = WideStore if needs_wide_store(sketch.settings) else RecordStore
        return store_type(file, sketch, durable=self._durable)

    @property
    def settings(self) -> Settings:
        """The validated options of the table."""
        return self._store.sketch.settings

    @property
    def _is_sketch_deferred(self) -> bool:
        return self._store.sampler is not self._store.sketch

    @property
    def sketch(self) -> Sketch:
        """The sketch of the live points. Do not update it, because that would bypass the index.

        A table of wide points with a large `max_k` builds it from the index on first use, and then keeps it.
        """
        if self._is_sketch_deferred:
            call_locked(self._lock, self._fill_sketch)
        return self._store.sketch

    def _fill_sketch(self) -> None:
        if self._is_sketch_deferred:
            self._read_wide_store(WideStore.fill_sketch)

    def _read_wide_store[R](self, operation: Callable[[WideStore], R]) -> R:
        """Return `operation(store)`, also after `close`, when other tables answer from their sketch."""
        if not (self._is_closed_cleanly and isinstance(self._store, WideStore)):
            return self._run_operation(operation)
        try:
            with self._store.reopen_log():
                return operation(self._store)
        except (sqlite3.DatabaseError, CorruptDataError, InvalidInputError) as error:
            raise _translate_error(error, self.path) from None

    @synchronized
    def upsert(self, ids: Any, X: Any, weights: Any = None, groups: Any = None) -> None:
        """Set the point of each id, replacing any previous one. The change is saved when this returns.

        Args:
            ids: (n,) integers, strings or UUIDs.
            X: An (n, dim) array or data frame.
            weights: (n,) weights, if the table is `weighted`.
            groups: (n,) labels, if the table is `grouped`.

        Raises:
            InvalidInputError: An argument or one of its rows is invalid. No row is applied.
        """
        self._apply_changes(ids, X, None, weights, groups, None, check_input=True)
        self._run_operation(RecordStore.save_changes)

    @synchronized
    def delete(self, ids: Any) -> None:
        """Remove the points of (n,) `ids`; unknown ids are ignored. The change is saved when this returns.

        Raises:
            InvalidInputError: An id is missing, or is not an integer, a string or a UUID.
        """
        self._run_operation(RecordStore.delete_keys, compute_keys(ids, self._log.secret))
        self._run_operation(RecordStore.save_changes)

    @synchronized
    def get(self, ids: Any) -> np.ndarray:
        """Return the points of (n,) `ids` as (n, dim) floats, with a row of NaN for an unknown id.

        Raises:
            InvalidInputError: An id is invalid, or the table stores projections.
        """
        self._require_stored_points()
        return self._run_operation(RecordStore.read_points, compute_keys(ids, self._log.secret))

    def _require_stored_points(self) -> None:
        if self.settings.project:
            raise InvalidInputError(
                "this table stores only projections of its points: to read them, create it without `project`"
            )

    @synchronized
    def __contains__(self, id_: object) -> bool:
        point = self._run_operation(RecordStore.read_points, compute_keys([id_], self._log.secret))
        return not np.isnan(point).any()

    def iter_batches(self) -> Iterator[TableBatch]:
        """Yield all live rows as `(ids, points, weights, groups)`, a few megabytes at a time, in no fixed order.

        Raises:
            InvalidInputError: The table stores projections, or it changes during the iteration.
        """
        self._require_stored_points()
        return self._scan_batches()

    def _scan_batches(self) -> Iterator[TableBatch]:
        batches, extent = self._store.scan_batches(), self._log.extent[:2]

        def read_batch() -> TableBatch | None:
            if self._log.extent[:2] != extent:
                raise InvalidInputError(
                    "the table changed during iteration: collect the changes, and apply them afterwards"
                )
            return self._run_operation(lambda _store: next(batches, None))

        while batch := call_locked(self._lock, read_batch):
            yield batch

    def items(self) -> Iterator[tuple[int | str, np.ndarray]]:
        """Yield each live id with its (dim,) point.

        Raises:
            InvalidInputError: As in `iter_batches`, or the table has a text id but not `store_ids`.
        """
        for batch in self.iter_batches():
            yield from zip(_require_ids(batch), batch.points, strict=True)

    def __iter__(self) -> Iterator[int | str]:
        for batch in self._scan_batches():
            yield from _require_ids(batch)

    @synchronized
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
    ) -> np.ndarray:
        """Apply upserts and deletions in order. They are not saved until `commit`.

        The other arguments and the exceptions are those of `upsert`.

        Args:
            deleted: (n,) booleans that mark deletions. The coordinates and weights of those rows are ignored.
            keep: (n, dim) booleans that mark the coordinates which keep their previous value. In a row that
                keeps all of them, a NaN weight and a missing group keep their previous values too.
            check_input: Pass False only if `sketch.problems` has found no error in these rows and weights.

        Returns:
            The indices of the rows that had coordinates to keep, but no previous point that makes them valid.
            They are applied as deletions.
        """
        return self._apply_changes(ids, X, np.asanyarray(deleted), weights, groups, keep, check_input)

    def _apply_changes(
        self,
        ids: Any,
        X: Any,
        deleted: Any,
        weights: Any,
        groups: Any,
        keep: Any,
        check_input: bool,
        extra_words: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """`extra_words` holds the words after the payloads, and the mask of those that keep their values."""
        settings = self.settings
        rows = validate_rows(select_columns(X, settings.columns), settings.dim)
        keys = compute_keys(ids, self._log.secret, len(rows))
        deleted = np.zeros(len(rows), bool) if deleted is None else deleted
        deleted = _validate_mask("deleted", deleted, rows.shape[:1])
        # The rows whose validity depends on their previous point: under cosine, those that supply only zeros.
        dependent_rows: set[int] = set()
        kept = None
        if keep is not None:
            keep = _validate_mask("keep", keep, rows.shape) & ~deleted[:, None]
            partial_rows = np.flatnonzero(keep.any(axis=1) & ~keep.all(axis=1))
            if len(partial_rows) and settings.project:
                raise InvalidInputError(
                    f"row {partial_rows[0]}: with `project`, `keep` must mark all coordinates of a row or none"
                )
            errors = find_row_errors(np.where(keep, 0, rows)[partial_rows], settings)
            dependent_rows = set(partial_rows[list(errors)].tolist())
            rows = np.where(keep, 1, rows)  # 1 is a valid coordinate under any settings
            kept_words, weights, groups = _find_kept_attributes(settings, keep.all(axis=1), weights, groups)
            if extra_words:
                kept_words = np.hstack([kept_words, extra_words[1]])
            kept = KeptValues(keep[:, : settings.stored_dim], kept_words)
        if deleted.any():
            rows = np.where(deleted[:, None], 1, rows)
            if np.shape(weights) == deleted.shape:
                weights = np.where(deleted, 1, fill_masked_values(weights))
            keys[:, 1] |= deleted
        words = self._store.sketch.encode_points(rows, weights, groups, check_input=check_input)
        if settings.store_ids:
            words[:, settings.id_columns] = encode_id_words(ids, np.where(deleted, 0, keys[:, 0]), settings)
        if not settings.columns and (names := get_column_names(X)):
            require_longitude_first(settings.metric, names)
            self._run_operation(RecordStore.save_column_names, names)
        columns = [keys, words, extra_words[0]] if extra_words else [keys, words]
        return self._run_operation(_append_rows, columns, kept, dependent_rows)

    @synchronized
    def clear(self) -> None:
        """Remove every point. As with `apply`, the change is not saved until `commit`."""
        self._run_operation(lambda store: store.clear())

    @synchronized
    def commit(self, note: bytes | None = None) -> None:
        """Save all changes atomically and durably, and erase the deleted ids from the files.

        Args:
            note: Bytes to store with the changes, such as a position in their source. None keeps the last note.
        """
        stored_note = self.note if note is None else memoryview(note).tobytes()
        self._run_operation(lambda store: store.commit(stored_note))

    @property
    def note(self) -> bytes:
        """The note of the last commit. It is empty in a new table."""
        return self._log.note

    @synchronized
    def coreset(self) -> Coreset:
        """Return a coreset of the live points, after any change in another thread has finished."""
        if self._is_sketch_deferred:
            return self._read_wide_store(WideStore.build_coreset)
        return self.sketch.coreset()

    def cluster(
        self, k: int | Literal["auto"] | None = None, objective: str = "k-median", **options: Any
    ) -> Clustering:
        """Return `coreset().cluster(k, objective, **options)`."""
        return self.coreset().cluster(k, objective, **options)

    def measure_drift(self, baseline: Clustering, *, seed: int = 0) -> DriftReport:
        """Return the gain of a retraining, size changes and new clusters, like `Sketch.measure_drift`."""
        return measure_drift(self.coreset(), baseline, seed=seed)

    def __len__(self) -> int:
        return len(self._store.sampler)

    def __repr__(self) -> str:
        return f"<SketchTable of {len(self):,} points: dim={self.settings.dim}, path={self.path}>"

    @synchronized
    def close(self) -> None:
        """Discard unsaved changes from the index, erase deleted ids and release it."""
        is_consistent = self._is_open and not self._needs_recovery
        self._needs_recovery = False  # the rollback makes recovery unnecessary
        try:
            if self._durable and self._is_open:
                self._run_operation(lambda store: store.discard_unsaved_changes())
            self._is_closed_cleanly |= is_consistent
        finally:
            self._release_resources()

    def _release_resources(self) -> None:
        self._is_open = False
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_operation[R](self, operation: Callable[..., R], *args: object) -> R:
        """Return `operation(store, *args)`, after recovering from an earlier operation that did not finish."""
        if not self._is_open:
            raise InvalidInputError(f"{self.path}: the table is closed: open it again")
        try:
            if self._needs_recovery:
                self._store.recover_index()
            self._needs_recovery = True
            result = operation(self._store, *args)
            self._needs_recovery = False
        except (sqlite3.DatabaseError, CorruptIndexError) as error:
            self._release_resources()  # SQLite may have rolled back changes that the sketch contains
            raise _translate_error(error, self.path) from None
        return result


def _require_ids(batch: TableBatch) -> list[int | str]:
    if batch.ids is None or None in (ids := batch.ids.tolist()):
        raise InvalidInputError(
            "this table stores only hashes of its text ids: create it with store_ids=True, "
            "or read the points with iter_batches()"
        )
    return list(ids)


def _find_kept_attributes(
    settings: Settings, keeps_point: np.ndarray, weights: Any, groups: Any
) -> tuple[np.ndarray, Any, Any]:
    """Return the mask of the weight and group words to keep, and `weights` and `groups` with placeholders there."""
    is_kept = np.zeros((len(keeps_point), settings.payload_words - settings.point_words), bool)
    if settings.weighted and np.shape(weights) == keeps_point.shape:
        values = fill_masked_values(weights)
        is_kept[:, 0] = keeps_point & np.not_equal(values, values)
        weights = np.where(is_kept[:, 0], 1, values)
    if settings.grouped and np.shape(groups) == keeps_point.shape and keeps_point.any():
        labels = np.array(groups.to_pylist() if hasattr(groups, "to_pylist") else groups, object)
        is_missing = keeps_point & np.array([label is None for label in labels])
        is_kept[is_missing, int(settings.weighted) :] = True
        groups = np.where(is_missing, "", labels).tolist()
    return is_kept, weights, groups


def _append_rows(
    store: RecordStore, columns: list[np.ndarray], kept: KeptValues | None, dependent_rows: set[int]
) -> np.ndarray:
    """Apply validated rows in chunks, and return the indices of the upserts that became deletions.

    `columns` holds the parts of the records, starting with their (n, 2) keys.
    """
    keys = columns[0]
    became_deletion = np.zeros(len(keys), bool)
    # A dependent row starts a chunk, so that its previous point is stored by the time it is validated.
    boundaries = sorted({*range(0, len(keys), store.log.chunk_size), *dependent_rows, len(keys)})
    for chunk in starmap(slice, pairwise(boundaries)):
        records = np.concatenate([column[chunk] for column in columns], axis=1)
        if (
            kept is not None
            and chunk.start in dependent_rows
            and store.is_invalid_update(records[:1], kept.coordinates[chunk.start])
        ):
            records[0, 1] |= DELETED
        store.apply_records(records, kept and kept.select_rows(chunk))
        became_deletion[chunk] = records[:, 1] != keys[chunk, 1]
    return np.flatnonzero(became_deletion)


def _validate_mask(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(fill_masked_values(values))
    if mask.shape != shape or (mask.size and mask.dtype != bool):
        raise InvalidInputError(
            f"{name} must be booleans of shape {shape}, not {mask.dtype} of shape {mask.shape}"
        )
    return mask.astype(bool, copy=False)


def _translate_error(error: Exception, path: Path) -> Exception:
    """Return the exception to raise for an error of the index at `path`."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return InvalidInputError(
            f"{path}: the index is in use by another process or table: close that one first"
        )
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
        return OSError(f"{path}: cannot use the index ({error}): check the disk's space and permissions")
    if isinstance(error, sqlite3.DatabaseError | CorruptIndexError):
        return CorruptDataError(
            f"{path}: the index is damaged ({error}): restore it from a backup, "
            "or load the points into a new directory"
        )
    return type(error)(f"{path}: {error}")
