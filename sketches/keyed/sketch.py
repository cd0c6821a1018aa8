"""`KeyedSketch`, the public class: it validates and buffers updates, and passes them to a `KeyedState`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from sketches.atomic_file import open_atomic_file
from sketches.clustering.result import Clustering
from sketches.coresets.coreset import Coreset
from sketches.dynamic import encoding
from sketches.dynamic.settings import Settings
from sketches.errors import CorruptDataError, InvalidInputError
from sketches.geography import require_longitude_first
from sketches.hashing import compute_tags
from sketches.ids import encode_id_words
from sketches.keyed import solving
from sketches.keyed.buffer import Batch, UpdateBuffer
from sketches.keyed.entries import Entry
from sketches.keyed.keys import KeyColumn, normalize_key, parse_keys
from sketches.keyed.serialization import deserialize_entries, serialize_entries
from sketches.keyed.state import ChangedKeys, KeyedState, count_points
from sketches.limits import MAX_KEYS
from sketches.locking import InstanceLock, call_locked, synchronized
from sketches.redo_log import RedoLog
from sketches.sketch import Sketch, validate_signs
from sketches.validation import get_column_names, select_columns

# A flush rewrites the block of every key that it touches. Buffering in proportion to the blocks keeps the
# amortized cost of a row constant.
_MIN_BUFFER_BYTES, _BUFFER_FRACTION = 8 << 20, 0.4

type Key = str | int


class KeyedSketch:
    """One `Sketch` for each key, such as a city or a tenant, fed from batches in which the keys are mixed.

    >>> keyed = KeyedSketch(dim=1)
    >>> keyed.insert([[0], [2], [9]], keys=["Berlin", "Berlin", "Lima"])
    >>> {key: result.centers.tolist() for key, result in keyed.cluster(1, "k-means").items()}
    {'Berlin': [[1.0]], 'Lima': [[9.0]]}

    A key is a string, or an integer, which stands for its decimal text. It exists until all of its points are
    deleted. `len`, `in` and iteration concern the keys, and `count` is the number of points.

    Threads may share a keyed sketch. If an exception such as `KeyboardInterrupt` stops an update, the update is
    applied completely or not at all.

    Args:
        dim: The number of coordinates in a point.
        options: The keyword arguments of `Sketch`. They apply to every key.

    Raises:
        InvalidInputError: An option is out of range, or two options conflict.
    """

    def __init__(self, dim: int, **options: Any) -> None:
        template = Sketch(dim, **options)
        self._initialize_state(template.settings, {}).threads = template.threads

    def _initialize_state(self, settings: Settings, entries: Mapping[str, Entry]) -> Self:
        # `count` and `revision` change only in the statement that commits the corresponding update to the buffer
        # or to the redo log. See sketches.redo_log.
        self.settings = settings
        self.count = sum(map(count_points, entries.values()))  # insertions minus deletions
        self.revision = 0  # increases by 1 for each row applied, and for each merge or replacement
        self.threads: int | None = None  # the default of `cluster`
        self._state = KeyedState(settings)
        self._buffer = UpdateBuffer()
        self._redo_log = RedoLog(self._state.store_entries(entries, 0))
        self._lock = InstanceLock()
        self._identity = object()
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

    def insert(self, X: Any, ids: Any = None, *, keys: Any, weights: Any = None, groups: Any = None) -> None:
        """Add points. `keys` is one key, or an (n,) list or array. `Sketch.insert` documents the rest.

        Raises:
            InvalidInputError: An argument or one of its rows is invalid. No row is applied.
        """
        self.update(X, 1, ids, weights, groups, keys=keys)

    def delete(self, X: Any, ids: Any = None, *, keys: Any, weights: Any = None, groups: Any = None) -> None:
        """Remove points, given with the keys and other arguments that they were inserted with."""
        self.update(X, -1, ids, weights, groups, keys=keys)

    @synchronized
    def update(
        self,
        X: Any,
        signs: Any,
        ids: Any = None,
        weights: Any = None,
        groups: Any = None,
        *,
        keys: Any,
        check_input: bool = True,
    ) -> None:
        """Insert the rows whose sign is 1 and delete the rows whose sign is -1, like `Sketch.update`.

        `check_input=False` also skips the limit on the number of keys.
        """
        words = self.encode_points(select_columns(X, self.columns), weights, groups, check_input=check_input)
        row_count = len(words)
        tags, counts = compute_tags(ids, row_count), validate_signs(signs, row_count)
        if self.settings.store_ids:
            words[:, self.settings.id_columns] = encode_id_words(ids, tags, self.settings)
        column = parse_keys(keys, row_count)
        _reject_first_error(self._find_key_errors(column) if check_input else column.errors)
        if type(X) is not np.ndarray and not self.columns and (names := get_column_names(X)):
            require_longitude_first(self.settings.metric, names)
            self.columns = names
        self._buffer_items(words, tags, counts, column)

    def problems(self, X: Any, weights: Any = None, *, keys: Any = None) -> dict[int, str]:
        """Return the error message of each row that `update` would reject, by row index.

        Without `keys`, only the points and weights are checked.

        Raises:
            InvalidInputError: An argument has the wrong shape, or `X` or `weights` is not numeric.
        """
        rows = encoding.validate_rows(select_columns(X, self.columns), self.dim)
        row_weights = encoding.broadcast_weights(weights, len(rows), self.settings)
        errors = encoding.find_row_errors(rows, self.settings, weights=row_weights)
        if keys is None:
            return errors
        column = parse_keys(keys, len(rows)).exclude_rows(errors)  # a rejected row does not create its key
        return call_locked(self._lock, self._find_key_errors, column)

    @synchronized
    def find_key_errors(self, keys: Any, row_count: int | None = None) -> dict[int, str]:
        """Return the part of `problems` that concerns `keys`. New keys are admitted in row order up to MAX_KEYS."""
        return self._find_key_errors(parse_keys(keys, len(keys) if row_count is None else row_count))

    def _find_key_errors(self, column: KeyColumn) -> dict[int, str]:
        self._redo_log.replay()
        buffer, live_keys = self._buffer, self._state.revisions
        if len(live_keys) + buffer.new_key_count + buffer.text_row_count + len(column.texts) <= MAX_KEYS:
            return column.errors
        buffer.index_text_batches(live_keys)
        keys, indices = column.dictionary
        new_keys = set(keys).difference(live_keys).difference(buffer.key_indices)
        if len(live_keys) + buffer.new_key_count + len(new_keys) <= MAX_KEYS:
            return column.errors
        self._flush_buffer()  # buffered deletions may have emptied keys
        new_indices = np.flatnonzero(~np.fromiter(map(live_keys.__contains__, keys), bool, len(keys)))
        rejected_rows = np.flatnonzero(np.isin(indices, new_indices[max(MAX_KEYS - len(live_keys), 0) :]))
        reason = f"the key is new, but the limit of {MAX_KEYS:,} keys is reached: use fewer distinct keys"
        return dict(sorted((dict.fromkeys(rejected_rows.tolist(), reason) | column.errors).items()))

    def encode_points(
        self, X: Any, weights: Any = None, groups: Any = None, *, check_input: bool = True
    ) -> np.ndarray:
        """Return points as (n, payload_words) uint64 words, like `Sketch.encode_points`."""
        batch = encoding.validate_batch(self.settings, X, weights, groups, check_input=check_input)
        return encoding.encode_batch(batch, self.settings)

    @synchronized
    def update_encoded(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray, keys: Any) -> None:
        """Apply encoded rows atomically, like `Sketch.update_encoded`. The number of keys is not limited."""
        column = parse_keys(keys, len(tags))
        _reject_first_error(column.errors)
        self._buffer_items(np.ascontiguousarray(words), tags.copy(), counts, column)

    def _buffer_items(
        self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray, column: KeyColumn
    ) -> None:
        if not len(tags):
            return
        self._redo_log.replay()
        batch = Batch(words, tags, counts.astype(np.int64), None)
        batches, batch = self._buffer.prepare_batch(batch, column, self._state.revisions)
        count, revision, end = self.count + int(batch.counts.sum()), self.revision + len(tags), len(batches)
        batches[end:], self.count, self.revision = [batch], count, revision
        if self._buffer.nbytes >= max(_MIN_BUFFER_BYTES, _BUFFER_FRACTION * self._state.block_bytes):
            self._flush_buffer()

    def _flush_buffer(self) -> KeyedState:
        """Apply all committed updates to the state, and return it. The caller holds the lock."""
        self._redo_log.replay()
        if self._buffer:
            redo_log = RedoLog([partial(self._state.apply_buffer, self._buffer, self.revision)])
            self._redo_log, self._buffer = redo_log, UpdateBuffer()
            redo_log.replay()
        return self._state

    @synchronized
    def keys(self) -> list[str]:
        """Return the keys in ascending order."""
        return sorted(self._flush_buffer().revisions)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    @synchronized
    def __len__(self) -> int:
        return len(self._flush_buffer().revisions)

    @synchronized
    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | Integral) and str(key) in self._flush_buffer().revisions

    @synchronized
    def _get_entries(self, keys: Iterable[Key] | None, is_copy: bool = False) -> dict[str, Entry]:
        state = self._flush_buffer()
        names = state.revisions if keys is None else _normalize_keys(keys)
        return state.copy_entries(names) if is_copy else state.get_entries(names)

    def __getitem__(self, key: Key) -> Sketch:
        """Return an independent `Sketch` that equals one given only the rows of `key`."""
        (entry,) = self._get_entries([key]).values()
        if isinstance(entry, bytes) and not entry:
            raise KeyError(key)
        sketch = self._state.codec.build_sketch(entry)
        sketch.columns = self.columns
        return sketch

    def get_counts(self, keys: Iterable[Key] | None = None) -> dict[str, int]:
        """Return the insertions minus deletions of each of `keys`, or of every key. An absent key's are 0."""
        return {key: count_points(entry) for key, entry in self._get_entries(keys).items()}

    def coreset(self, key: Key) -> Coreset:
        """Return the coreset of `key`, which is empty if the key is absent."""
        (entry,) = self._get_entries([key]).values()
        return self._state.codec.build_coreset(entry, self.columns)

    def cluster(
        self,
        k: int | Literal["auto"] | None = None,
        objective: str = "k-median",
        *,
        previous: Mapping[Any, Any] | None = None,
        keys: Iterable[Key] | None = None,
        threads: int | None = None,
        on_error: solving.ErrorHandler | None = None,
        **options: Any,
    ) -> dict[str, Clustering]:
        """Return the clustering of each key, in ascending order of key. Other threads may update meanwhile.

        Args:
            previous: Each key's warm start. If it is a result of this method with the same options, the keys
                that have not changed since are not solved again.
            keys: The keys to solve, by default all. An absent key gets a clustering without centres.
            threads: The number of solver threads, by default the sketch's `threads`, as for `Sketch`.
            on_error: Called with a key and the exception that its solve raised. That key gets no result.
            options: The other arguments of `Coreset.cluster`, like `k` and `objective`.

        Raises:
            ValueError: An exception of `Coreset.cluster`, with the key in its message, if `on_error` is None.
        """
        if previous is None:
            previous = {}
        elif not isinstance(previous, Mapping):
            raise InvalidInputError(f"previous must be a dict by key, not a {type(previous).__name__}")
        elif not isinstance(previous, solving.KeyedClusterings):
            previous = dict(zip(_normalize_keys(previous), previous.values(), strict=True))
        threads = self.threads if threads is None else threads
        options |= {"k": k, "objective": objective}
        entries, reused, revision = call_locked(self._lock, self._plan_solves, keys, previous, options)
        changed = {key: entry for key, entry in entries.items() if key not in reused}
        solved = reused | solving.solve_entries(
            changed, self._state.codec, self.columns, previous, options, threads, on_error
        )
        results = solving.KeyedClusterings((key, solved[key]) for key in entries if key in solved)
        results.store_record(self._identity, revision, options)
        return results

    def _plan_solves(
        self, keys: Iterable[Key] | None, previous: Mapping[str, Any], options: dict[str, Any]
    ) -> tuple[dict[str, Entry], dict[str, Clustering], int]:
        state = self._flush_buffer()
        entries = state.get_entries(sorted(state.revisions if keys is None else _normalize_keys(keys)))
        reused = solving.find_reusable_results(previous, self._identity, state.revisions, options)
        return entries, reused, self.revision

    @synchronized
    def track_changes(self) -> ChangeTracker:
        """Return a tracker of the keys that are updated from now on."""
        changed_keys = ChangedKeys()
        self._flush_buffer().observers.add(changed_keys)
        return ChangeTracker(self, changed_keys)

    def select_keys(self, keys: Iterable[Key] | None) -> KeyedSketch:
        """Return an independent keyed sketch with those of `keys` that exist. It shares their immutable blocks."""
        return object.__new__(KeyedSketch)._initialize_state(self.settings, self._get_entries(keys, True))

    def copy(self) -> KeyedSketch:
        """Return an independent keyed sketch with the same settings and contents."""
        return self.select_keys(None)

    __copy__ = copy

    def replace_keys(self, source: KeyedSketch, keys: Iterable[Key] | None = None) -> None:
        """Give each of `keys` its contents in `source`, or remove it if it has none. Defaults to source's keys.

        Raises:
            InvalidInputError: The settings of `source` differ.
        """
        self.settings.require_equal(source.settings)
        self._commit_entries(source._get_entries(keys, True), source.columns, None)

    def discard_keys(self, keys: Iterable[Key]) -> None:
        """Remove those of `keys` that exist, with all of their points."""
        self._commit_entries(dict.fromkeys(_normalize_keys(keys), b""), None, None)

    @synchronized
    def _commit_entries(
        self, entries: dict[str, Entry], columns: tuple[str, ...] | None, sign: int | None
    ) -> None:
        """Add `sign` times `entries`, or replace the entries of their keys if `sign` is None."""
        state, revision = self._flush_buffer(), self.revision + 1
        self.columns = self.columns or columns
        count = self.count + (sign or 1) * sum(map(count_points, entries.values()))
        if sign is None:
            count -= sum(map(count_points, state.get_entries(entries).values()))
            steps = state.store_entries(entries, revision)
        else:
            steps = state.merge_entries(entries, sign, revision)
        self._redo_log, self.count, self.revision = RedoLog(steps), count, revision
        self._redo_log.replay()

    def _merge_sketch(self, other: KeyedSketch, sign: int) -> Self:
        if not isinstance(other, KeyedSketch):
            return NotImplemented
        self.settings.require_equal(other.settings)
        self._commit_entries(other._get_entries(None, True), other.columns, sign)
        return self

    def __iadd__(self, other: KeyedSketch) -> Self:
        return self._merge_sketch(other, 1)

    def __isub__(self, other: KeyedSketch) -> Self:
        return self._merge_sketch(other, -1)

    def __add__(self, other: KeyedSketch) -> KeyedSketch:
        return self.copy()._merge_sketch(other, 1)

    def __radd__(self, other: Literal[0]) -> KeyedSketch:
        """Support `sum(sketches)`, which starts from 0."""
        return self.copy() if type(other) is int and other == 0 else NotImplemented

    def __sub__(self, other: KeyedSketch) -> KeyedSketch:
        return self.copy()._merge_sketch(other, -1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KeyedSketch):
            return NotImplemented
        return not len(self - other)

    @property
    @synchronized
    def nbytes(self) -> int:
        """The size of all keys' arrays, in bytes."""
        state = self._flush_buffer()
        return state.block_bytes + sum(sketch.nbytes for sketch in state.sketches.values())

    def __repr__(self) -> str:
        return f"<KeyedSketch of {self.count:,} points: dim={self.dim}, dtype={self.settings.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Make deepcopy and multiprocessing use the validated byte format instead of the attributes."""
        return KeyedSketch.from_bytes, (self.to_bytes(),)

    @synchronized
    def to_bytes(self) -> bytes:
        """Return the serialized keyed sketch."""
        state = self._flush_buffer()
        return serialize_entries(state.get_entries(state.revisions), self.settings)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the keyed sketch that `to_bytes` serialized as `data`.

        Raises:
            CorruptDataError: `data` is truncated, fails its checksum or has an unknown format.
        """
        entries, settings = deserialize_entries(data)
        return object.__new__(cls)._initialize_state(settings, entries)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the keyed sketch to `path` atomically, readable only by its owner, like `Sketch.save`."""
        data = self.to_bytes()
        with open_atomic_file(path, permissions=0o600) as file:
            file.write(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the keyed sketch that `save` wrote to `path`. The exceptions are those of `Sketch.load`."""
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except CorruptDataError as error:
            raise CorruptDataError(f"{path}: {error}") from None


class ChangeTracker:
    """The keys of a `KeyedSketch` that were updated, including those that were emptied. See `track_changes`."""

    def __init__(self, sketch: KeyedSketch, changed_keys: ChangedKeys) -> None:
        self._sketch, self._changed_keys, self._lock = sketch, changed_keys, sketch._lock

    @synchronized
    def pop_keys(self) -> set[str]:
        """Return the keys that were updated since the last call, or since the tracker was created."""
        self._sketch._flush_buffer()
        keys, self._changed_keys.keys = self._changed_keys.keys, set()
        return keys

    @synchronized
    def add_keys(self, keys: Iterable[str]) -> None:
        """Include `keys` in the next result of `pop_keys`, as when their checkpoint has failed."""
        self._changed_keys.keys.update(keys)


def _normalize_keys(keys: Iterable[Key]) -> list[str]:
    if isinstance(keys, str):
        raise InvalidInputError(f"keys must be a collection of keys, not one string: pass [{keys!r}]")
    return [key if type(key) is str else normalize_key(key) for key in keys]


def _reject_first_error(errors: dict[int, str]) -> None:
    for row, reason in errors.items():
        raise InvalidInputError(f"row {row}: {reason}")
