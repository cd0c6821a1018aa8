"""`Sketch`, the public class: it validates and buffers updates, and passes them to a `SketchState`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sketches.atomic_file import open_atomic_file
from sketches.buffered_refresh import (
    MAX_BUFFERED_ROWS,
    BaseSolve,
    create_base_solve,
    normalize_arguments,
    refresh_clustering,
)
from sketches.cells.state import CellState
from sketches.cells.telescoping import SignedCoreset
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.drift.report import DriftReport, measure_drift
from sketches.dynamic import encoding
from sketches.dynamic.batch_buffer import BatchBuffer
from sketches.dynamic.decoding import decode_strata
from sketches.dynamic.items import create_empty_items
from sketches.dynamic.row_buffer import BufferedRow, RowParser, stack_rows
from sketches.dynamic.settings import Settings, create_settings
from sketches.errors import CorruptDataError, InvalidInputError
from sketches.geography import require_longitude_first
from sketches.hashing import compute_tags
from sketches.ids import encode_id_words
from sketches.locking import InstanceLock, call_locked, synchronized
from sketches.redo_log import RedoLog
from sketches.serialization import deserialize_state, serialize_state
from sketches.state import SampledState, SketchState, create_state
from sketches.threads import call_with_threads
from sketches.validation import as_numeric_array, get_column_names, select_columns, validate_integer

_CONSTANT_SIGNS = {sign: np.broadcast_to(np.int64(sign), 2**48) for sign in (1, -1)}


class Sketch:
    """A summary of a set of points that are inserted and deleted, in memory that grows with log n.

    >>> sketch = Sketch(dim=2)
    >>> sketch.insert([[0, 0], [0, 2], [9, 9]], ids=["a", "b", "c"])
    >>> sketch.delete([[9, 9]], ids=["c"])
    >>> sketch.cluster(1, objective="k-means").centers
    array([[0., 1.]])

    Threads may share a sketch; their calls run one at a time. If an exception such as `KeyboardInterrupt` stops
    `insert` or `delete`, the sketch has applied the first rows of the batch, and the change in `len` is their
    number. An interrupted `+=` or `-=` is applied completely or not at all.

    Args:
        dim: The number of coordinates in a point.
        dtype: The type in which coordinates are stored: float64, float32, float16 or an integer type.
        max_k: The largest cluster count that the tables are sized for. A larger k works, less accurately.
        seed: The seed of the hash functions. Sketches that are added must have the same seed.
        delta: Declares that coordinates are integers from 0 to `delta`, stored in the narrowest type.
        origin: A point near the data, from which the grids are measured. It helps only if the data's spread is
            below about 1e-5 of its distance from zero (1e-12 in float64).
        metric: "euclidean"; "cosine", the distance between unit vectors; or "haversine", the distance in km
            between points given as longitude and latitude.
        scale: A divisor for each coordinate, applied before distances are measured. Centres are reported in the
            original units.
        weighted: Whether points have weights. A point is sampled in proportion to its weight.
        grouped: Whether points have group labels.
        columns: The names of the coordinates, by which the columns of data frames are matched. By default they
            are taken from the first data frame.
        method: "strata", or one of the grid constructions "telescoping" and "heavy-cells".
        project: Store a random projection to this many coordinates instead of the points.
        store_ids: Whether to store text and UUID ids, so that results have them. True allows 64 bytes of UTF-8,
            and a number allows that many. Integer ids within ±2^43 need no storage.
        compact: Size the tables for about 130 coreset points in each of `max_k` clusters, instead of 500. This
            suits vectors of high dimension at large k.
        threads: The most threads that one call uses. The default is NUMBA_NUM_THREADS if that is set, and
            otherwise the number of usable cores. It is not stored, and it changes no result.

    Raises:
        InvalidInputError: An option is out of range, or two options conflict.
    """

    def __init__(
        self,
        dim: int,
        *,
        dtype: DTypeLike = "float64",
        max_k: int = 20,
        seed: int = 0,
        delta: int | None = None,
        origin: ArrayLike | None = None,
        metric: str = "euclidean",
        scale: ArrayLike | None = None,
        weighted: bool = False,
        grouped: bool = False,
        columns: Sequence[str] | None = None,
        method: str = "strata",
        project: int | None = None,
        store_ids: bool | int = False,
        compact: bool = False,
        threads: int | None = None,
    ) -> None:
        settings = create_settings(
            dim, dtype, max_k, seed, delta, origin, metric, scale, weighted, grouped, columns, method, project,
            store_ids, compact,
        )  # fmt: skip
        require_longitude_first(settings.metric, settings.columns)
        self._initialize_state(create_state(settings), 0, threads)

    def _initialize_state(self, state: SketchState, count: int, threads: int | None = None) -> Self:
        # `count` and `revision` change only in the statement that commits the corresponding rows to a buffer or
        # to the redo log. See sketches.redo_log.
        self.settings: Settings = state.settings
        self.count = count  # insertions minus deletions
        self.revision = 0  # increases by 1 for each row applied and for each merge
        self.threads = threads
        self._state = state
        self._lock = InstanceLock()
        self._buffer = BatchBuffer(self.settings)
        self._row_parser = RowParser(self.settings)
        self._rows: dict[int, BufferedRow] = {}  # by revision
        self._base_solves: WeakKeyDictionary[Clustering, BaseSolve] = WeakKeyDictionary()  # by result
        return self

    @property
    def dim(self) -> int:
        """The number of coordinates in a point."""
        return self.settings.dim

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the coordinates, if they have any."""
        return self.settings.columns

    @columns.setter
    def columns(self, names: tuple[str, ...] | None) -> None:
        if names != self.columns:
            self.settings = replace(self.settings, columns=names)

    @property
    def threads(self) -> int | None:
        """The most threads that one call uses, or None for the default. Assign it to limit a loaded sketch."""
        return self._threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._threads = None if count is None else validate_integer(count, "threads", 1)

    def insert(self, X: Any, ids: Any = None, *, weights: Any = None, groups: Any = None) -> None:
        """Add points.

        Args:
            X: An (n, dim) array or data frame, or a single point.
            ids: (n,) integers, strings or UUIDs.
            weights: (n,) non-negative numbers, if the sketch is `weighted`.
            groups: (n,) integers or strings, if the sketch is `grouped`.

        Raises:
            InvalidInputError: An argument or one of its rows is invalid. No row is applied.
        """
        call_locked(self._lock, self._apply_rows, X, 1, ids, weights, groups, True)

    def delete(self, X: Any, ids: Any = None, *, weights: Any = None, groups: Any = None) -> None:
        """Remove points, given with the coordinates, ids, weights and groups that they were inserted with.

        The arguments and exceptions are those of `insert`.
        """
        call_locked(self._lock, self._apply_rows, X, -1, ids, weights, groups, True)

    def update(
        self,
        X: Any,
        signs: Any,
        ids: Any = None,
        weights: Any = None,
        groups: Any = None,
        *,
        check_input: bool = True,
    ) -> None:
        """Insert the rows whose sign is 1 and delete the rows whose sign is -1.

        Args:
            signs: 1 or -1, as a scalar or as an (n,) array.
            check_input: Pass False only if `problems` has found no error in these rows and weights.

        The other arguments and the exceptions are those of `insert`.
        """
        call_locked(self._lock, self._apply_rows, X, signs, ids, weights, groups, check_input)

    def problems(self, X: Any, weights: Any = None) -> dict[int, str]:
        """Return the error message of each row that `update` would reject, by row index.

        Raises:
            InvalidInputError: `X` or `weights` has the wrong shape or is not numeric.
        """
        rows = encoding.validate_rows(select_columns(X, self.columns), self.dim)
        row_weights = encoding.broadcast_weights(weights, len(rows), self.settings)
        return encoding.find_row_errors(rows, self.settings, weights=row_weights)

    def encode_points(
        self, X: Any, weights: Any = None, groups: Any = None, *, check_input: bool = True
    ) -> np.ndarray:
        """Return points as (n, payload_words) uint64 words, which an index stores for `update_encoded`.

        The arguments and exceptions are those of `update`. The words in `settings.id_columns` are zero.
        """
        batch = encoding.validate_batch(self.settings, X, weights, groups, check_input=check_input)
        return encoding.encode_batch(batch, self.settings)

    @synchronized
    def update_encoded(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> None:
        """Apply encoded rows atomically, without validation.

        Args:
            words: (n, payload_words) words from `encode_points`.
            tags: (n,) tags from `compute_tags`.
            counts: (n,) signs.
        """
        if len(tags):
            self._buffer.write_encoded_rows(words, tags, counts)
            self._commit_rows(len(tags), int(counts.sum()))

    def _apply_rows(self, X: Any, signs: Any, ids: Any, weights: Any, groups: Any, check_input: bool) -> None:
        is_plain = weights is None and groups is None and not self.settings.store_ids
        if is_plain and (row := self._row_parser.parse_row(X, signs, ids)):
            revision = self.revision + 1
            self._rows[revision], self.count, self.revision = row, self.count + signs, revision
            if len(self._rows) >= self._row_parser.capacity:
                self._flush_buffer()
        elif is_plain and (row_count := self._buffer.write_small_batch(X, signs, ids)):
            self._commit_rows(row_count, signs * row_count)
        else:
            call_with_threads(self._threads, self._apply_batch, X, signs, ids, weights, groups, check_input)

    def _apply_batch(
        self, X: Any, signs: Any, ids: Any, weights: Any, groups: Any, check_input: bool
    ) -> None:
        batch = encoding.validate_batch(
            self.settings, select_columns(X, self.columns), weights, groups, check_input=check_input
        )
        row_count = len(batch.rows)
        tags, counts = compute_tags(ids, row_count), validate_signs(signs, row_count)
        id_words = encode_id_words(ids, tags, self.settings) if self.settings.store_ids else None
        if type(X) is not np.ndarray and not self.columns and (names := get_column_names(X)):
            require_longitude_first(self.settings.metric, names)
            self.columns = names
        buffer = self._buffer
        for chunk in buffer.split_into_chunks(row_count):
            if self._buffer is not buffer:  # it was flushed, and reusing its memory saves page faults
                self._buffer, buffer.length = buffer, 0
            buffer.write_chunk(batch, tags, counts, id_words, chunk)
            size = chunk.stop - chunk.start
            self._commit_rows(size, signs * size if type(signs) is int else int(counts[chunk].sum()))

    def _commit_rows(self, row_count: int, sign_sum: int) -> None:
        """Commit the `row_count` rows that were last written to the buffer."""
        buffer = self._buffer
        length, count, revision = buffer.length + row_count, self.count + sign_sum, self.revision + row_count
        buffer.length, self.count, self.revision = length, count, revision
        if length >= buffer.flush_length:
            self._flush_buffer()

    def _flush_buffer(self) -> SketchState:
        """Apply all committed rows to the state, and return it. The caller holds the lock."""
        state = self._state
        call_with_threads(self._threads, state.redo_log.replay)
        if self._rows or self._buffer.length:
            redo_log = RedoLog([partial(state.add_items, *self._collect_buffered_rows())])
            empty_buffer = BatchBuffer(self.settings)
            state.redo_log, self._rows, self._buffer = redo_log, {}, empty_buffer
            call_with_threads(self._threads, redo_log.replay)
        return state

    def _collect_buffered_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the payloads, tags and counts of both buffers, as views that are valid until the next update."""
        if self._rows:
            points, signs, ids = stack_rows(self._rows.values())
            self._buffer.write_encoded_rows(self.encode_points(points), compute_tags(ids, len(points)), signs)
        return self._buffer.get_rows(len(self._rows))

    @synchronized
    def coreset(self) -> Coreset:
        """Return weighted points whose cost for any centres is close to the cost of all live points.

        Raises:
            CorruptDataError: The sketch was loaded from bytes whose tables are inconsistent.
        """
        coreset = call_with_threads(self._threads, self._flush_buffer().build_coreset, self.columns)
        coreset.threads = self._threads
        return coreset

    @synchronized
    def signed_coreset(self) -> SignedCoreset:
        """Return the telescoping method's estimate before its weights are made positive.

        Raises:
            InvalidInputError: The sketch uses another method.
        """
        state = self._flush_buffer()
        if not isinstance(state, CellState) or self.settings.method != "telescoping":
            raise InvalidInputError(
                f"signed_coreset() requires method='telescoping', not {self.settings.method!r}: call coreset()"
            )
        return state.build_signed_coreset(self.columns)

    @synchronized
    def decode_items(self) -> np.ndarray | None:
        """Return every item, as in `sketches.dynamic.items`, or None if the sketch can recover only a sample."""
        state = self._flush_buffer()
        if not isinstance(state, SampledState):
            return None
        item_lists = [create_empty_items(self.settings)]
        for stratum in decode_strata(state):
            if not stratum.peeled.is_complete:
                return None
            item_lists.append(stratum.peeled.items)
        return np.concatenate(item_lists)

    def cluster(
        self, k: int | Literal["auto"] | None = None, objective: str = "k-median", **options: Any
    ) -> Clustering:
        """Return `coreset().cluster(k, objective, **options)`. Other threads may update during the solve.

        If `previous` is this method's result for the same arguments, and too few rows have changed to affect its
        centres, their contribution is added to its cost and sizes instead.
        """
        arguments = normalize_arguments(k, objective, options)
        if (result := self._refresh_from_buffer(options.get("previous"), arguments)) is None:
            revision = self.revision  # if another thread updates before the flush, no buffer will match it
            coreset = self.coreset()
            result = coreset.cluster(k, objective, **options)
            if base := create_base_solve(result, coreset, revision, arguments, self.settings):
                self._base_solves[result] = base
        return result

    @synchronized
    def _refresh_from_buffer(self, previous: Any, arguments: tuple[Any, ...] | None) -> Clustering | None:
        base = self._base_solves.get(previous) if isinstance(previous, Clustering) else None
        if base is None or not base.matches_request(previous, arguments, self.columns):
            return None
        row_count = self.revision - base.revision
        buffered_count = len(self._rows) + self._buffer.length
        if not 0 < row_count == buffered_count <= MAX_BUFFERED_ROWS:
            return None
        if (result := refresh_clustering(base, self._collect_buffered_rows(), self.settings)) is not None:
            self._base_solves[result] = base
        return result

    def measure_drift(self, baseline: Clustering, *, seed: int = 0) -> DriftReport:
        """Return `measure_drift(coreset(), baseline)`: the gain of a retraining, size changes and new clusters."""
        return measure_drift(self.coreset(), baseline, seed=seed)

    def __len__(self) -> int:
        return max(self.count, 0)

    @property
    @synchronized
    def nbytes(self) -> int:
        """The size of the sketch's arrays, in bytes."""
        return self._flush_buffer().nbytes

    def __repr__(self) -> str:
        return f"<Sketch of {self.count:,} points: dim={self.dim}, dtype={self.settings.dtype}>"

    def copy(self) -> Sketch:
        """Return an independent sketch with the same settings and live points."""
        empty = object.__new__(Sketch)._initialize_state(create_state(self.settings), 0, self._threads)
        return empty._merge_sketch(self, 1)

    __copy__ = copy

    @synchronized
    def __reduce__(self) -> tuple[Any, ...]:
        """Make deepcopy and multiprocessing use the validated byte format instead of the attributes."""
        data = serialize_state(self._flush_buffer(), self.count, self.settings)
        return Sketch.from_bytes, (data,), {"revision": self.revision, "_threads": self._threads}

    def _merge_sketch(self, other: Sketch, sign: int) -> Self:
        if not isinstance(other, Sketch):
            return NotImplemented
        if other is self:
            other = self.copy()
        first, second = sorted((self._lock, other._lock), key=id)  # a fixed order prevents deadlock
        call_locked(first, call_locked, second, self._merge_locked, other, sign)
        return self

    def _merge_locked(self, other: Sketch, sign: int) -> None:
        self.settings.require_equal(other.settings)
        self.columns = self.columns or other.columns
        target, source = self._state, other._flush_buffer()
        target.redo_log.replay()
        # The source holds the log too, so that it cannot change until an interrupted merge has been completed.
        log = RedoLog([partial(target.merge_state, source, sign)])
        count, revision = self.count + sign * other.count, self.revision + 1
        target.redo_log, source.redo_log, self.count, self.revision = log, log, count, revision
        log.replay()

    def __iadd__(self, other: Sketch) -> Self:
        return self._merge_sketch(other, 1)

    def __isub__(self, other: Sketch) -> Self:
        return self._merge_sketch(other, -1)

    def __add__(self, other: Sketch) -> Sketch:
        return self.copy()._merge_sketch(other, 1)

    def __radd__(self, other: Literal[0]) -> Sketch:
        """Support `sum(sketches)`, which starts from 0."""
        return self.copy() if type(other) is int and other == 0 else NotImplemented

    def __sub__(self, other: Sketch) -> Sketch:
        return self.copy()._merge_sketch(other, -1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sketch):
            return NotImplemented
        settings = self.settings
        settings.require_equal(other.settings)
        if other is self:
            return True
        return self.count == other.count and self._serialize_state(settings) == other._serialize_state(
            settings
        )

    @synchronized
    def _serialize_state(self, settings: Settings | None = None) -> bytes:
        return serialize_state(self._flush_buffer(), self.count, settings or self.settings)

    def to_bytes(self) -> bytes:
        """Return the serialized sketch. Equal settings and live points give equal bytes, whatever the history."""
        return self._serialize_state()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the sketch that `to_bytes` serialized as `data`.

        Raises:
            CorruptDataError: `data` is truncated, fails its checksum or has an unknown format.
        """
        return object.__new__(cls)._initialize_state(*deserialize_state(data))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sketch to `path` atomically. It contains real points, so only the file's owner can read it.

        Raises:
            OSError: The file cannot be written. An existing file at `path` is unchanged.
        """
        data = self.to_bytes()
        with open_atomic_file(path, permissions=0o600) as file:
            file.write(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the sketch that `save` wrote to `path`.

        Raises:
            CorruptDataError: The file is truncated, fails its checksum or has an unknown format.
            OSError: The file cannot be read.
        """
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except CorruptDataError as error:
            raise CorruptDataError(f"{path}: {error}") from None


def validate_signs(signs: Any, row_count: int) -> np.ndarray:
    """Return `signs`, a scalar or an array of 1 and -1, as a (row_count,) array."""
    if type(signs) is int and signs in (1, -1):
        return _CONSTANT_SIGNS[signs][:row_count]
    counts = as_numeric_array(signs, "signs")
    if counts.shape != (row_count,) or counts.dtype.kind not in "if" or not (np.abs(counts) == 1).all():
        raise InvalidInputError(f"signs must be 1 or -1, either once or for each of the {row_count} points")
    return counts
