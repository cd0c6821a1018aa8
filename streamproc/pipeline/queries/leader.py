"""Decides when the owner of shard 0 publishes and answers. It runs in the sketch agent and never blocks."""

import logging
import math
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future

from streamproc.checkpoint import find_lagging_partition
from streamproc.config import Config
from streamproc.interfaces import ResultSink, Shard
from streamproc.pipeline.modes.cutoffs import PublishedExpiry, find_expiry_lag
from streamproc.pipeline.modes.partitioning import find_partitioner_conflict
from streamproc.pipeline.queries.agent import AnswerJob, Job, PublishJob, TakeoverJob
from streamproc.pipeline.queries.pending import PendingQueries
from streamproc.protocol import Clustering, Query, get_utc_now
from streamproc.snapshot import KeyedSnapshot, ShardChangeTracker, ShardView, SketchSnapshot, collect_offsets

log = logging.getLogger(__name__)

MAX_QUERIES_PER_JOB = 64
# A worker that was fenced because it lost shard 0 learns so within this time, and so does not fence its successor.
TAKEOVER_RETRY_SECONDS = 2.0
RECENT_CLUSTERING_SECONDS = 60.0  # a clustering this recent shows that the other workers had no backlog
WARNING_INTERVAL_SECONDS = 30.0
SNAPSHOT_BACKOFF_FACTOR = 4  # the pause between query snapshots, in multiples of the time to take one


def describe_lag(
    current_offsets: Mapping[int, int], required_offsets: Mapping[int, int] | None, shard_count: int
) -> str | None:
    """Describe a partition in which `current_offsets` is below `required_offsets`, or return None."""
    if (
        required_offsets is None
        or (partition := find_lagging_partition(current_offsets, required_offsets)) is None
    ):
        return None
    return (
        f"shard {partition % shard_count} lags: partition {partition} has reached offset "
        f"{current_offsets.get(partition, 0)}, not {required_offsets[partition]}"
    )


class Leader:
    """One term of leadership.

    Args:
        config: The stream's configuration.
        sink: Receives the refusals of queries that are evicted or time out.
        owned_shards: This worker's shards, by number. The sketch agent keeps modifying this dictionary.
        backlogs: The offsets that each shard must reach to have caught up. The agent modifies this one too.
        end_offsets: The end offsets of all partitions at the start of the term.
        shard_count: The number of shards of the stream.
        scheduled: Whether to publish at the configured interval.
    """

    def __init__(
        self,
        config: Config,
        sink: ResultSink,
        owned_shards: Mapping[int, Shard],
        backlogs: Mapping[int, Mapping[int, int]],
        *,
        end_offsets: dict[int, int],
        shard_count: int,
        scheduled: bool,
    ) -> None:
        self._config = config
        self._owned_shards = owned_shards
        self._peer_shards: Mapping[int, ShardView] = {}
        self._backlogs = backlogs
        self._initial_end_offsets = end_offsets
        self._shard_count = shard_count
        self._interval_seconds = config.clustering.every_seconds
        # The next clustering must not go back behind these. The offsets are None until takeover completes.
        self._published_offsets: dict[int, int] | None = None
        self._published_expiry = PublishedExpiry()
        self._snapshot: SketchSnapshot | None = None  # reused while no shard changes
        # One job of each kind runs at a time, so a slow solve neither delays ingestion nor accumulates snapshots.
        self._sequence_job: TakeoverJob | PublishJob | None = None
        self._answer_job: AnswerJob | None = None
        self._change_tracker = ShardChangeTracker() if config.key_by else None
        self._takeover_at = self._answer_at = 0.0
        self._publish_at = time.monotonic() + self._interval_seconds if scheduled else math.inf
        self._warn_at = time.monotonic() + WARNING_INTERVAL_SECONDS
        self.pending_queries = PendingQueries(sink.write_refusal)

    def invalidate_snapshot(self) -> None:
        """Call whenever a shard changes."""
        self._snapshot = None

    def set_peers(self, peers: Mapping[int, ShardView]) -> None:
        """Replace the checkpoints of the other workers' shards."""
        self._peer_shards = peers
        self.invalidate_snapshot()

    def get_snapshot(self, keys: Collection[str] | None = None) -> SketchSnapshot | KeyedSnapshot:
        """Return a snapshot of all shards. That of a keyed stream has only `keys`, unless they are None."""
        if self._change_tracker is not None:
            return KeyedSnapshot(self._owned_shards.values(), self._get_peer_shards(), keys)
        if self._snapshot is None:
            self._snapshot = SketchSnapshot(self._owned_shards.values(), self._get_peer_shards())
        return self._snapshot

    def create_publish_job(
        self, done: Future[Clustering | None], timeout_seconds: float = math.inf
    ) -> PublishJob:
        """Return a job that publishes the current state: with keys, that of the keys which have changed."""
        shards = [*self._owned_shards.values(), *self._get_peer_shards()]
        keys = None if self._change_tracker is None else self._change_tracker.pop_changed_keys(shards)
        return PublishJob(self.get_snapshot(keys), done, timeout_seconds)

    def create_due_jobs(self) -> list[Job]:
        """Return the jobs to start now, and refuse the queries that have timed out."""
        now = time.monotonic()
        self._collect_finished_jobs(now)
        shards = [*self._owned_shards.values(), *self._get_peer_shards()]
        offsets = collect_offsets(shards)
        blocking_reason = self._find_blocking_reason(shards, offsets)
        jobs: list[Job] = []
        if self._published_offsets is None and self._sequence_job is None and now >= self._takeover_at:
            self._sequence_job = TakeoverJob()
            if self._change_tracker is not None:
                self._change_tracker = ShardChangeTracker()  # its first result is every key
            jobs.append(self._sequence_job)
        if blocking_reason is None:
            self._warn_at = now + WARNING_INTERVAL_SECONDS
            jobs += self._create_publish_jobs(now) + self._create_answer_jobs(now, offsets)
        elif now >= self._warn_at:
            log.warning("Not publishing yet: %s", blocking_reason)
            self._warn_at = now + WARNING_INTERVAL_SECONDS
        self.pending_queries.expire_queries(
            lambda query: self._describe_timeout(query, offsets, blocking_reason)
        )
        return jobs

    def _get_peer_shards(self) -> list[ShardView]:
        return [shard for number, shard in self._peer_shards.items() if number not in self._owned_shards]

    def _collect_finished_jobs(self, now: float) -> None:
        if self._answer_job is not None and self._answer_job.done.done():
            self._answer_job = None
        if (job := self._sequence_job) is None or not job.done.done():
            return
        self._sequence_job = None
        if job.done.exception() is not None:
            self._published_offsets, self._takeover_at = None, now + TAKEOVER_RETRY_SECONDS
        elif (latest := job.done.result()) is None:
            self._published_offsets = {}
        else:
            self._published_offsets = latest.offsets
            self._published_expiry = PublishedExpiry()
            if latest.window == self._config.window_seconds:
                cutoff = latest.cutoff.timestamp() if latest.cutoff else None
                self._published_expiry = PublishedExpiry(cutoff, latest.tails)
            if isinstance(job, TakeoverJob):
                self._publish_at = now  # subscribers have already waited for the handover
            if (get_utc_now() - latest.time).total_seconds() < RECENT_CLUSTERING_SECONDS:
                self._initial_end_offsets = {}

    def _find_blocking_reason(self, shards: list[ShardView], offsets: dict[int, int]) -> str | None:
        """Return why a clustering of `shards` would be stale or incomplete, or None if it would not."""
        for required_offsets in (
            *self._backlogs.values(),
            self._published_offsets,
            self._initial_end_offsets,
        ):
            if lag := describe_lag(offsets, required_offsets, self._shard_count):
                return lag
        for number in range(self._shard_count):
            if number in self._owned_shards:
                if inconsistency := self._owned_shards[number].find_inconsistency():
                    return inconsistency
            elif number not in self._peer_shards:
                return f"shard {number} lags: its worker has written no checkpoint"
        if self._published_offsets is None:
            return "the worker is still taking over the clusterings topic"
        return find_expiry_lag(
            self._config, self._owned_shards.values(), self._get_peer_shards(), self._published_expiry
        ) or find_partitioner_conflict(shard.create_header() for shard in shards)

    def _create_publish_jobs(self, now: float) -> list[Job]:
        if self._sequence_job is not None or now < self._publish_at:
            return []
        self._publish_at = now + self._interval_seconds
        self._sequence_job = self.create_publish_job(Future(), self._interval_seconds)
        return [self._sequence_job]

    def _create_answer_jobs(self, now: float, offsets: dict[int, int]) -> list[Job]:
        if self._answer_job is not None or now < self._answer_at:
            return []
        if not (queries := self.pending_queries.pop_ready_batch(offsets, MAX_QUERIES_PER_JOB)):
            return []
        key = queries[0].key
        self._answer_job = AnswerJob(
            self.get_snapshot([] if key is None else [str(key)]),
            queries,
            self.pending_queries.batch_cancelled,
        )
        self._answer_at = now + (1 + SNAPSHOT_BACKOFF_FACTOR) * (time.monotonic() - now)
        return [self._answer_job]

    def _describe_timeout(self, query: Query, offsets: dict[int, int], blocking_reason: str | None) -> str:
        if reason := describe_lag(offsets, query.offsets, self._shard_count) or blocking_reason:
            return f"{reason}; see `streamproc status`, or allow a longer timeout"
        return "earlier queries are still being solved; ask less often, or allow a longer timeout"
