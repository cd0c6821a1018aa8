"""Solves of many keys: a thread pool, and the reuse of results for keys that have not changed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from sketches import errors
from sketches.clustering.result import Clustering
from sketches.keyed.entries import Entry, EntryCodec
from sketches.threads import call_with_threads, get_thread_count
from sketches.validation import validate_integer

type ErrorHandler = Callable[[str, ValueError], object]

_SOLVER_ERRORS = (
    errors.InvalidInputError,
    errors.InfeasibleConstraintsError,
    errors.ProblemTooLargeError,
    errors.SolverTimeoutError,
)


def map_keys[K, R](
    function: Callable[[K], R], keys: Iterable[K], threads: int | None = None
) -> Iterator[tuple[K, R]]:
    """Yield each of `keys` with `function(key)`, in order of completion.

    The calls start in the order of `keys`, and run inside the caller's `time_limit`. If one raises an exception,
    or the iterator is closed, the calls that have not started are cancelled.

    Args:
        threads: The number of threads. Defaults to `get_thread_count()`.
    """
    keys = list(keys)
    thread_count = get_thread_count() if threads is None else validate_integer(threads, "threads", 1)
    if min(thread_count, len(keys)) <= 1:
        yield from ((key, call_with_threads(thread_count, function, key)) for key in keys)
        return
    executor = ThreadPoolExecutor(thread_count, "keyed-solver")
    try:
        futures = {
            executor.submit(copy_context().run, call_with_threads, 1, function, key): key for key in keys
        }
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    finally:
        executor.shutdown(cancel_futures=True)


class SolveRecord(NamedTuple):
    """What a call of `KeyedSketch.cluster` solved."""

    source: object  # identifies the sketch
    revision: int
    options: dict[str, Any]
    results: dict[str, Clustering]


class KeyedClusterings(dict[str, Clustering]):
    """The clustering of each key. Indexing also accepts an integer key."""

    record: SolveRecord | None = None

    def __missing__(self, key: Any) -> Clustering:
        if isinstance(key, Integral) and str(key) in self:
            return self[str(key)]
        raise KeyError(key)

    def store_record(self, source: object, revision: int, options: dict[str, Any]) -> None:
        """Record that the current items are the results for `options` at `revision` of `source`."""
        self.record = SolveRecord(source, revision, copy.deepcopy(options), dict(self))


def find_reusable_results(
    previous: Mapping[str, Any], source: object, revisions: Mapping[str, int], options: dict[str, Any]
) -> dict[str, Clustering]:
    """Return the results in `previous` that `source` produced with equal `options`, for keys unchanged since."""
    record = previous.record if isinstance(previous, KeyedClusterings) else None
    if record is None or record.source is not source or record.options.keys() != options.keys():
        return {}
    if not all(np.array_equal(value, record.options[name]) for name, value in options.items()):
        return {}
    return {
        key: replace(result, changes=[]) if result.changes else result
        for key, result in record.results.items()
        if revisions.get(key, record.revision + 1) <= record.revision and previous.get(key) is result
    }


def solve_entries(
    entries: Mapping[str, Entry],
    codec: EntryCodec,
    columns: tuple[str, ...] | None,
    previous: Mapping[str, Any],
    options: dict[str, Any],
    threads: int | None,
    on_error: ErrorHandler | None,
) -> dict[str, Clustering]:
    """Return the clustering of each of `entries`. `KeyedSketch.cluster` documents the other arguments."""

    def solve_key(key: str) -> Clustering | ValueError:
        try:
            return codec.build_coreset(entries[key], columns).cluster(previous=previous.get(key), **options)
        except _SOLVER_ERRORS as error:
            if on_error is None:
                raise type(error)(f"key {key!r}: {error}") from None
            return error

    # Small keys go first, so that a large one cannot use up their time limit.
    keys = sorted(entries, key=lambda key: (not isinstance(entries[key], bytes), len(entries[key])))
    results = {}
    for key, outcome in map_keys(solve_key, keys, threads):
        if isinstance(outcome, Clustering):
            results[key] = outcome
        elif on_error is not None:
            on_error(key, outcome)
    return results
