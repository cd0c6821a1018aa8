"""The scheduled clusterings of a keyed stream: one sequence for each key, solved in parallel when it changes."""

import dataclasses
import hashlib
import math
import os
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, islice
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec.structs import replace

from sketches import Coreset, KeyedSketch
from sketches.ids import list_ids
from streamproc.config import Config
from streamproc.monitoring.monitor import KeyedProgress, Monitor
from streamproc.pipeline.queries.sequence import (
    ClusteringSequence,
    add_window_warning,
    build_base_record,
    get_position_fields,
)
from streamproc.protocol import Clustering, KeyedBatch, KeyedEntry, get_utc_now
from streamproc.snapshot import KeyedSnapshot

COMMIT_INTERVAL_SECONDS = 0.25  # the longest that a finished solve waits for the other keys
# A key above either threshold is solved on the second thread pool, so small keys never queue behind it.
LARGE_KEY_POINTS = 20_000
SLOW_SOLVE_CPU_SECONDS = 0.5
# An empty key's counters are kept within these limits, so that its sequence continues if it returns.
EMPTY_KEY_RETENTION_SECONDS = 24 * 3600
MAX_EMPTY_KEYS = 100_000


class KeyedResultSink(Protocol):
    """The methods that the `ResultSink` of a keyed stream has in addition."""

    def acquire_keyed_leadership(self) -> list[KeyedEntry]:
        """Fence all other publishers, and return the last entry that any of them published for each key."""

    def publish_keyed_clusterings(self, batch: KeyedBatch) -> None:
        """Commit `batch` atomically.

        Raises:
            KafkaUnavailableError: Another publisher has fenced this one, or the outcome is unknown.
        """


class _KeyState(NamedTuple):
    entry: KeyedEntry
    sequence: ClusteringSequence
    is_slow: bool = False


class _EmptyKey(NamedTuple):
    sequence_number: int
    next_id: int
    emptied_at: float  # Unix time


class _Outcome(NamedTuple):
    state: _KeyState
    has_changed: bool


class _Request(NamedTuple):
    """A key's unpublished changes, which all lie between `covered_offsets` and `snapshot.offsets`."""

    snapshot: KeyedSnapshot
    covered_offsets: dict[int, int]


class KeyedSequences:
    """Solves and publishes the changed keys. Only `get_sequence` and `close` may be called by a second thread.

    A key has at most one solve in progress. Changes that arrive meanwhile are coalesced into its next solve.
    """

    def __init__(self, config: Config, sink: KeyedResultSink, monitor: Monitor) -> None:
        self._config = config
        self._sink = sink
        self._monitor = monitor
        self._initial_sequence = ClusteringSequence.restore(config, None)
        self._settings_digest = msgspec.json.encode(
            [config.compute_fingerprint(), config.window_seconds, self._initial_sequence.options]
        )
        thread_count = os.process_cpu_count() or 1
        self._small_pool = ThreadPoolExecutor(thread_count, "streamproc-small-keys")
        self._large_pool = ThreadPoolExecutor(thread_count, "streamproc-large-keys")
        self._lock = threading.Lock()  # orders `close` and the submission of solves
        self._is_closed = False
        self._running: dict[str, tuple[_Request, Future[_Outcome]]] = {}
        self._unverified_keys: Collection[str] = ()  # published by an earlier leader; they may be empty now
        self._offsets: dict[int, int] = {}  # of the latest snapshot
        self._restore_entries([])

    def close(self) -> None:
        """Cancel the queued solves, and make a call of `publish_changes` return."""
        with self._lock:
            self._is_closed = True
            for pool in (self._small_pool, self._large_pool):
                pool.shutdown(wait=False, cancel_futures=True)

    def get_sequence(self, key: str) -> ClusteringSequence:
        """Return the sequence of `key` after its latest committed clustering."""
        if (state := self._live_keys.get(key)) is not None:
            return state.sequence
        if (empty_key := self._empty_keys.get(key)) is not None:
            return self._initial_sequence.resume_counters(
                empty_key.sequence_number, empty_key.next_id, self._config.points.dim
            )
        return self._initial_sequence

    def get_latest_clusterings(self) -> dict[str, Clustering]:
        """Return the latest committed clustering of each live key, sorted by key."""
        return {key: self._live_keys[key].entry.clustering for key in sorted(self._live_keys)}

    def take_over(self) -> Clustering | None:
        """Continue every key's published sequence, and return the record with the highest offsets.

        The next snapshot must hold all keys of the stream.
        """
        self._restore_entries(self._sink.acquire_keyed_leadership())
        return self._furthest_record

    def publish_changes(self, snapshot: KeyedSnapshot, timeout: float = math.inf) -> Clustering | None:
        """Solve the keys of `snapshot`, and commit the results as they finish.

        Args:
            snapshot: The keys that may have changed since the previous call.
            timeout: The seconds after which to return. A later call commits the solves that are unfinished.

        Returns:
            The committed record with the highest offsets, if there is one.
        """
        deadline = time.monotonic() + timeout
        for key in {*snapshot.keys, *self._unverified_keys}:
            earlier = self._waiting.get(key)
            self._waiting[key] = _Request(snapshot, earlier.covered_offsets if earlier else self._offsets)
        self._unverified_keys, self._offsets = (), snapshot.offsets
        while self._submit_waiting_keys():
            futures = [future for _, future in self._running.values()]
            wait(futures, min(COMMIT_INTERVAL_SECONDS, max(0, deadline - time.monotonic())))
            self._commit_finished_solves(snapshot)
            unpublished_count = len(self._running.keys() | self._waiting.keys())
            self._monitor.record_keyed_progress(
                KeyedProgress(
                    get_utc_now(),
                    len(self._live_keys),
                    unpublished_count,
                    snapshot.count,
                    snapshot.rejected_count,
                )
            )
            if not unpublished_count or time.monotonic() >= deadline:
                break
        return self._furthest_record

    def _restore_entries(self, entries: Collection[KeyedEntry]) -> None:
        for _, future in self._running.values():
            future.cancel()
        self._running = {}
        self._waiting: dict[str, _Request] = {}
        self._live_keys: dict[str, _KeyState] = {}
        self._empty_keys: dict[str, _EmptyKey] = {}  # the oldest first
        self._furthest_record: Clustering | None = None
        for entry in sorted(entries, key=lambda entry: entry.clustering.time):
            self._adopt_state(_KeyState(entry, ClusteringSequence.restore(self._config, entry.clustering)))
        self._unverified_keys, self._offsets = list(self._live_keys), {}
        self._covered_offsets = max(
            (entry.covered_offsets or {} for entry in entries), key=_sum_offsets, default={}
        )
        # The points of the latest clusterings, for the live page. They share their memory with the shards.
        self._published_sketch = KeyedSketch(**self._config.get_sketch_options())
        self._monitor.reset_keys(self.get_latest_clusterings().values(), self._published_sketch.coreset)

    def _submit_waiting_keys(self) -> bool:
        """Start a solve for each waiting key that has none. Return False if the pools are closed."""
        requests = {key: self._waiting.pop(key) for key in self._waiting.keys() - self._running.keys()}
        counts = {key: _count_points(request.snapshot, key) for key, request in requests.items()}
        with self._lock:
            if self._is_closed:
                return False
            for key in sorted(requests, key=counts.__getitem__):
                state, snapshot = self._live_keys.get(key), requests[key].snapshot
                if state is None and key not in snapshot.sketch:
                    continue  # it is empty, and subscribers know that or have never seen it
                is_large = counts[key] > LARGE_KEY_POINTS or (state is not None and state.is_slow)
                pool = self._large_pool if is_large else self._small_pool
                future = pool.submit(self._solve_key, key, snapshot, state, self.get_sequence(key))
                self._running[key] = requests[key], future
        return True

    def _solve_key(
        self, key: str, snapshot: KeyedSnapshot, state: _KeyState | None, sequence: ClusteringSequence
    ) -> _Outcome:
        started_at = time.thread_time()
        coreset = snapshot.sketch.coreset(key)
        base = build_key_record(self._config, snapshot, key, coreset, sequence.number)
        digest = self._compute_digest(base, coreset)
        if state is not None and state.entry.digest == digest:
            return _Outcome(state, has_changed=False)
        if base.is_empty:
            record, sequence = sequence.end_clusters(base, coreset)
        else:
            record, sequence = sequence.solve_next(base, coreset)
        entry = KeyedEntry(add_window_warning(record, snapshot), digest)
        is_slow = time.thread_time() - started_at > SLOW_SOLVE_CPU_SECONDS
        # Without its cached solution, the sequence does not keep the coreset in memory.
        return _Outcome(_KeyState(entry, dataclasses.replace(sequence, solution=None), is_slow), True)

    def _compute_digest(self, base: Clustering, coreset: Coreset) -> bytes:
        """Hash the input of a solve, so that a new leader publishes only the keys that differ from their records."""
        digest = hashlib.blake2b(self._settings_digest, digest_size=16)
        counts = [base.points, base.unmatched_deletes, base.repeated_items]
        digest.update(msgspec.json.encode(counts))
        if coreset.ids is not None:  # a record names its representatives
            digest.update(msgspec.json.encode(list_ids(coreset.ids, 0)))
        for array in (coreset.points, coreset.weights, coreset.groups):
            if array is not None:
                digest.update(np.ascontiguousarray(array))
        return digest.hexdigest().encode()

    def _commit_finished_solves(self, snapshot: KeyedSnapshot) -> None:
        finished = {
            key: (request, future.result())
            for key, (request, future) in self._running.items()
            if future.done() and not future.cancelled()
        }
        for key in finished:
            del self._running[key]
        unpublished = [*self._waiting.values(), *(request for request, _ in self._running.values())]
        covered_offsets = min(
            (request.covered_offsets for request in unpublished), key=_sum_offsets, default=self._offsets
        )
        states = [outcome.state for _, outcome in finished.values() if outcome.has_changed]
        is_ahead = _sum_offsets(covered_offsets) > _sum_offsets(self._covered_offsets)
        has_uncovered_record = self._furthest_record is not None and (
            _sum_offsets(self._furthest_record.offsets) > _sum_offsets(self._covered_offsets)
        )
        if self._config.labels and is_ahead and not states and (finished or has_uncovered_record):
            # The labellers wait for `covered_offsets`, which only a record can carry.
            current_states = (
                self._live_keys[key]
                for key in chain(finished, self._live_keys)
                if key not in self._running and key not in self._waiting
            )
            states = [_repeat_record(state, snapshot) for state in islice(current_states, 1)]
        entries = [state.entry for state in states]
        if entries and is_ahead:
            # Only the last record has them, so that a reader has already seen the rest of the transaction.
            entries[-1] = entries[-1]._replace(covered_offsets=covered_offsets)
        expired_keys = self._find_expired_keys(finished)
        if entries or expired_keys:
            self._sink.publish_keyed_clusterings(KeyedBatch(entries, expired_keys))
        if entries and is_ahead:
            self._covered_offsets = covered_offsets
        for key in expired_keys:
            del self._empty_keys[key]
        for state in states:
            self._adopt_state(state)
        for key, (request, _) in finished.items():
            self._published_sketch.replace_keys(request.snapshot.sketch, [key])
        self._monitor.record_keyed_clusterings([entry.clustering for entry in entries])

    def _find_expired_keys(self, finished_keys: Collection[str]) -> list[str]:
        """Return the empty keys whose counters are too old or too many to keep, unless they have returned."""
        expired_keys: list[str] = []
        oldest_retained = time.time() - EMPTY_KEY_RETENTION_SECONDS
        for key, empty_key in self._empty_keys.items():
            remaining_count = len(self._empty_keys) - len(expired_keys)
            if empty_key.emptied_at > oldest_retained and remaining_count <= MAX_EMPTY_KEYS:
                break
            if key not in finished_keys and key not in self._running:
                expired_keys.append(key)
        return expired_keys

    def _adopt_state(self, state: _KeyState) -> None:
        record, furthest = state.entry.clustering, self._furthest_record
        assert record.key is not None
        if record.is_empty:
            self._empty_keys[record.key] = _EmptyKey(record.sequence, record.next_id, record.time.timestamp())
            self._live_keys.pop(record.key, None)
        else:
            self._live_keys[record.key] = state
            self._empty_keys.pop(record.key, None)
        if furthest is None or _get_progress(record) >= _get_progress(furthest):
            self._furthest_record = record


def build_key_record(
    config: Config, snapshot: KeyedSnapshot, key: str, coreset: Coreset, sequence_number: int
) -> Clustering:
    """Build the record of `key`, whose points are `coreset`, without clusters."""
    return build_base_record(config, snapshot, coreset, _count_points(snapshot, key), sequence_number, key)


def _count_points(snapshot: KeyedSnapshot, key: str) -> int:
    return snapshot.sketch.get_counts([key]).get(key, 0)


def _repeat_record(state: _KeyState, snapshot: KeyedSnapshot) -> _KeyState:
    """Return the state after publishing the same clusters again, at the offsets of `snapshot`."""
    sequence = dataclasses.replace(state.sequence, number=state.sequence.number + 1)
    record = replace(
        state.entry.clustering,
        sequence=sequence.number,
        time=get_utc_now(),
        changes=[],
        **get_position_fields(snapshot),
    )
    return state._replace(entry=KeyedEntry(record, state.entry.digest), sequence=sequence)


def _sum_offsets(offsets: dict[int, int]) -> int:
    """Order the offsets of snapshots, which never decrease in any partition."""
    return sum(offsets.values())


def _get_progress(record: Clustering) -> tuple[int, int, float]:
    cutoff = record.cutoff.timestamp() if record.cutoff else 0.0
    return _sum_offsets(record.offsets), _sum_offsets(record.tails), cutoff
