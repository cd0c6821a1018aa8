"""Decides when shards are checkpointed."""

import logging
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sketches import KeyedSketch
from streamproc.checkpoint import Checkpoint, find_lagging_partition
from streamproc.config import Config
from streamproc.interfaces import LEADER_SHARD, CheckpointStore, ResultSink, Shard
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.persistence.keyed import ChainWriter
from streamproc.protocol import MAX_QUERY_SECONDS

log = logging.getLogger(__name__)

# The pause between checkpoints that are written for the leader: a minimum, and a multiple of the duration of
# the last one. Most of the time is thus left for ingestion, however many queries request checkpoints.
MIN_PAUSE_SECONDS = 0.25
PAUSE_FACTOR = 4
MAX_PENDING_REQUESTS = 1000  # for each shard
MAX_PENDING_OFFSETS = 100_000  # in all pending requests of a shard


class CheckpointRequest(NamedTuple):
    """Requests a checkpoint of `shard` as soon as it has reached `offsets`, for the leader to read."""

    shard: int
    offsets: Mapping[int, int]


class _PendingRequest(NamedTuple):
    offsets: dict[int, int]
    deadline: float


class CheckpointScheduler:
    """Writes checkpoints periodically and on request. It runs on the agent thread.

    The leader sees other workers' shards only through checkpoints, so those workers write them more often.

    Args:
        config: The stream's configuration.
        sink: Flushed before each checkpoint.
        store: The destination of the checkpoints, or None to write none.
        monitor: Receives the size of each checkpoint.
        backlogs: The sketch agent's end offsets of the shards that are still catching up, by shard.
    """

    def __init__(
        self,
        config: Config,
        sink: ResultSink,
        store: CheckpointStore | None,
        monitor: Monitor,
        backlogs: Mapping[int, dict[int, int]],
    ) -> None:
        self._config = config
        self._sink = sink
        self._store = store
        self._monitor = monitor
        self._backlogs = backlogs
        self._requests: dict[int, deque[_PendingRequest]] = {}  # by shard, oldest first
        self._chain_writers: dict[int, ChainWriter] = {}  # by shard, in a keyed stream
        self._saved_at = self._pause_ends_at = time.monotonic()

    def add_request(self, request: CheckpointRequest, timeout: float | None = None) -> None:
        """Remember `request` for `timeout` seconds, by default as long as a query can wait."""
        offsets = {
            partition: offset
            for partition, offset in request.offsets.items()
            if partition % self._config.shards == request.shard
        }
        deadline = time.monotonic() + min(timeout or MAX_QUERY_SECONDS, MAX_QUERY_SECONDS)
        pending = self._requests.setdefault(request.shard, deque(maxlen=MAX_PENDING_REQUESTS))
        pending.append(_PendingRequest(offsets, deadline))
        # Only a large request can exceed the limit, and summing for each small one would be quadratic.
        if len(offsets) * MAX_PENDING_REQUESTS > MAX_PENDING_OFFSETS:
            offset_count = sum(len(entry.offsets) for entry in pending)
            while offset_count > MAX_PENDING_OFFSETS:
                offset_count -= len(pending.popleft().offsets)

    def cancel_requests(self, shard: int) -> None:
        """Discard the pending requests for `shard`, and end its checkpoint chain."""
        self._chain_writers.pop(shard, None)
        self._requests.pop(shard, None)

    def save_due_shards(self, shards: Mapping[int, Shard]) -> None:
        """Write the checkpoints that are due. Call it before any clustering of `shards` is started."""
        now, config = time.monotonic(), self._config
        age = now - self._saved_at
        serves_leader = LEADER_SHARD not in shards and now >= self._pause_ends_at
        if age >= config.checkpoint_seconds or (serves_leader and age >= config.clustering.every_seconds):
            self.save_shards(list(shards.values()))
            self._saved_at = time.monotonic()
        elif serves_leader:
            self.save_shards(
                [
                    shard
                    for shard in shards.values()
                    if self._is_requested(shard, now) or _has_new_cutoff(shard)
                ]
            )
        elif config.accept_missing_history:
            # This setting allows a truncated topic only where there is no checkpoint. So one must exist before
            # the first clustering, or the next owner could publish without records that this one has applied.
            unsaved_shards = [shard for shard in shards.values() if shard.saved_header is None]
            self.save_shards(list(filter(self._can_checkpoint, unsaved_shards)))

    def save_shards(self, shards: Collection[Shard]) -> None:
        """Commit `shards`, and checkpoint those that have changed and are in a consistent state."""
        if self._store is None:
            return
        changed_shards = [shard for shard in shards if shard.create_header() != shard.saved_header]
        started_at = time.monotonic()
        if changed_shards:
            self._sink.verify_source()
            # A record that a checkpoint covers is never read again, so its reject must be delivered first.
            self._sink.flush()
        for shard in shards:
            shard.commit()
        if not changed_shards:
            return
        for shard in filter(self._can_checkpoint, changed_shards):
            checkpoint = self._save_checkpoint(shard, self._store)
            shard.saved_header = checkpoint.header
            self._monitor.record_checkpoint(shard.number, len(checkpoint.sketch))
            log.debug("Saved shard %d at offsets %s", shard.number, shard.offsets)
        finished_at = time.monotonic()
        # Without the upper limit, a write that waited for a broker would be followed by a long pause.
        pause = min(PAUSE_FACTOR * (finished_at - started_at), self._config.checkpoint_seconds)
        self._pause_ends_at = finished_at + max(MIN_PAUSE_SECONDS, pause)

    def _save_checkpoint(self, shard: Shard, store: CheckpointStore) -> Checkpoint:
        if not isinstance(sketch := shard.sketch, KeyedSketch):
            store.save(checkpoint := shard.create_checkpoint())
            return checkpoint
        writer = self._chain_writers.get(shard.number)
        if writer is None or writer.sketch is not sketch:  # clearing a table replaces its sketch
            writer = self._chain_writers[shard.number] = ChainWriter(sketch, store)
        return writer.save_checkpoint(shard.create_header())

    def _can_checkpoint(self, shard: Shard) -> bool:
        """A shard that is rebuilt by a replay is checkpointed only after it has caught up."""
        is_replaying = (
            not self._config.mode_traits.resumes_from_checkpoint
            and find_lagging_partition(shard.offsets, self._backlogs.get(shard.number)) is not None
        )
        return not is_replaying and shard.find_inconsistency() is None

    def _is_requested(self, shard: Shard, now: float) -> bool:
        """Discard the requests that have expired or been met, and return whether another can be met now."""
        if not (pending := self._requests.get(shard.number)):
            return False
        saved = shard.saved_header
        unmet = [
            entry
            for entry in pending
            if now < entry.deadline
            and (saved is None or find_lagging_partition(saved.offsets, entry.offsets) is not None)
        ]
        self._requests[shard.number] = deque(unmet, MAX_PENDING_REQUESTS)
        return any(find_lagging_partition(shard.offsets, entry.offsets) is None for entry in unmet)


def _has_new_cutoff(shard: Shard) -> bool:
    """The leader publishes at a cutoff only when it has a checkpoint of every other shard at that cutoff."""
    return shard.create_header().cutoff not in (None, shard.saved_header and shard.saved_header.cutoff)
