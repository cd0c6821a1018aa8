"""Queries that wait for the sketch to reach their offsets, or for the solver to become free."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from streamproc.checkpoint import find_lagging_partition
from streamproc.protocol import MAX_QUERY_SECONDS, Query, Refusal

MAX_PENDING_QUERIES = 1000
MAX_PENDING_OFFSETS = 100_000  # in all pending queries together, which bounds their memory


class _PendingQuery(NamedTuple):
    query: Query
    timeout_seconds: float
    deadline: float


class PendingQueries:
    """A bounded queue. `write_refusal` is called for each query that is evicted, cancelled or timed out."""

    def __init__(self, write_refusal: Callable[[Refusal], None]) -> None:
        self._write_refusal = write_refusal
        self._entries: deque[_PendingQuery] = deque()
        self._offset_count = 0
        self._batch_ids: set[str] = set()  # the queries of the last batch that are not cancelled
        self.batch_cancelled = threading.Event()  # set once all queries of the last batch are cancelled

    def add(self, query: Query) -> None:
        """Queue `query` or, if it is a cancellation, apply it."""
        if query.cancel:
            return self._cancel_query(query.request_id)
        timeout_seconds = min(query.timeout or MAX_QUERY_SECONDS, MAX_QUERY_SECONDS)
        self._entries.append(_PendingQuery(query, timeout_seconds, time.monotonic() + timeout_seconds))
        self._offset_count += len(query.offsets or ())
        # The oldest is evicted, so that queries for unreachable offsets cannot block all others.
        while len(self._entries) > MAX_PENDING_QUERIES or self._offset_count > MAX_PENDING_OFFSETS:
            oldest = self._entries.popleft().query
            self._offset_count -= len(oldest.offsets or ())
            reason = f"over {MAX_PENDING_QUERIES:,} queries, or {MAX_PENDING_OFFSETS:,} offsets, are waiting"
            self._write_refusal(Refusal(oldest.request_id, f"{reason}; ask less often"))

    def pop_ready_batch(self, offsets: Mapping[int, int], limit: int) -> list[Query]:
        """Remove and return the oldest query that `offsets` cover, and others with equal options, up to `limit`."""
        batch: list[Query] = []
        remaining = []
        for entry in self._entries:
            query = entry.query
            has_same_options = not batch or query.options == batch[0].options
            if (
                has_same_options
                and len(batch) < limit
                and find_lagging_partition(offsets, query.offsets) is None
            ):
                batch.append(query)
            else:
                remaining.append(entry)
        self._replace_entries(remaining)
        if batch:
            self._batch_ids, self.batch_cancelled = {query.request_id for query in batch}, threading.Event()
        return batch

    def expire_queries(self, describe_cause: Callable[[Query], str]) -> None:
        """Refuse each query whose timeout has elapsed, with the reason that `describe_cause` returns."""
        now = time.monotonic()
        if expired := [entry for entry in self._entries if now >= entry.deadline]:
            self._replace_entries([entry for entry in self._entries if now < entry.deadline])
            for query, timeout_seconds, _ in expired:
                reason = f"after {timeout_seconds:g} s, {describe_cause(query)}"
                self._write_refusal(Refusal(query.request_id, reason))

    def _cancel_query(self, request_id: str) -> None:
        remaining = [entry for entry in self._entries if entry.query.request_id != request_id]
        if len(remaining) < len(self._entries):
            self._replace_entries(remaining)
            self._write_refusal(Refusal(request_id, "the query was cancelled"))
        self._batch_ids.discard(request_id)
        if not self._batch_ids:
            self.batch_cancelled.set()

    def _replace_entries(self, entries: list[_PendingQuery]) -> None:
        self._entries = deque(entries)
        self._offset_count = sum(len(entry.query.offsets or ()) for entry in entries)
