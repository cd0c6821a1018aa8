"""The sketch agent, which owns the shards. It applies batches, writes checkpoints and takes snapshots."""

from contextlib import suppress

from streamproc.checkpoint import find_lagging_partition
from streamproc.config import Config
from streamproc.interfaces import (
    LEADER_SHARD,
    AgentMessage,
    CheckpointStore,
    CleanupPolicyChanged,
    PeersUpdated,
    PublishRequest,
    QueriesReceived,
    ResultSink,
    RowBatch,
    SaveRequest,
    Shard,
    ShardAssigned,
    ShardBatch,
    ShardRevoked,
    SnapshotRequest,
    Tick,
)
from streamproc.kafka.producer import ShardFencedError
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.modes.cutoffs import CutoffCoordinator
from streamproc.pipeline.persistence.scheduler import CheckpointRequest, CheckpointScheduler
from streamproc.pipeline.queries.agent import Job
from streamproc.pipeline.queries.leader import Leader
from streamproc.protocol import Query, Rejected


class SketchAgent:
    """Handles the messages of a source, all on one thread.

    Args:
        config: The stream's configuration.
        sink: Receives rejects and refusals.
        store: Receives checkpoints, or None to write none.
        shard_count: The number of shards in the stream.
        scheduled: Whether to publish a clustering at the configured interval.
        monitor: Receives progress and checkpoint statistics.
    """

    def __init__(
        self,
        config: Config,
        sink: ResultSink,
        store: CheckpointStore | None,
        *,
        shard_count: int,
        scheduled: bool,
        monitor: Monitor | None = None,
    ) -> None:
        self._config = config
        self._sink = sink
        self._shard_count = shard_count
        self._scheduled = scheduled
        self._monitor = monitor or Monitor()
        self._shards: dict[int, Shard] = {}
        self._backlogs: dict[int, dict[int, int]] = {}  # the end offsets of shards that are catching up
        self._scheduler = CheckpointScheduler(config, sink, store, self._monitor, self._backlogs)
        self._cutoffs = CutoffCoordinator(config)
        self._leader: Leader | None = None

    def handle_message(self, message: AgentMessage) -> list[Job]:
        """Handle `message`, and return the jobs that are now due for the query agent."""
        match message:
            case ShardBatch():
                self._apply_batch(message)
            case RowBatch(number, table):
                shard = self._shards[number]
                rejected = shard.apply_rows(table)
                self._record_progress(shard, len(table), len(table), len(rejected), rejected)
            case ShardAssigned():
                self._assign_shard(message)
                return self._collect_due_jobs()
            case ShardRevoked(number, lost, done):
                self._revoke_shard(number, lost)
                done.set_result(None)
            case CleanupPolicyChanged(number, is_compacted, done):
                done.set_result(self._shards[number].set_cleanup_policy(is_compacted))
            case PeersUpdated(shards) if self._leader is not None:
                self._cutoffs.add_peers(shards)
                self._leader.set_peers(self._cutoffs.select_peers())
            case QueriesReceived(queries):
                for query in queries:
                    self._route_query(query)
            case SaveRequest(done):
                self._scheduler.save_shards(self._shards.values())
                done.set_result(None)
            case PublishRequest(done):
                assert self._leader is not None
                return [self._leader.create_publish_job(done)]
            case SnapshotRequest(done):
                assert self._leader is not None
                done.set_result(self._leader.get_snapshot())
            case Tick():
                return self._collect_due_jobs()
        return []

    def _collect_due_jobs(self) -> list[Job]:
        if self._cutoffs.advance_shards(self._shards) and self._leader is not None:
            self._leader.set_peers(self._cutoffs.select_peers())
        self._scheduler.save_due_shards(self._shards)
        return [] if self._leader is None else self._leader.create_due_jobs()

    def _apply_batch(self, batch: ShardBatch) -> None:
        shard = self._shards[batch.shard]
        previous_header = shard.create_header()
        rejected = shard.apply_batch(batch)
        if shard.create_header() != previous_header:
            record_count = len(batch.records) + sum(len(skipped.offsets) for skipped in batch.unreadable)
            self._record_progress(
                shard,
                record_count,
                batch.records.event_count,
                shard.rejected_count - previous_header.rejected,
                rejected,
            )

    def _record_progress(
        self, shard: Shard, record_count: int, event_count: int, reject_count: int, rejected: list[Rejected]
    ) -> None:
        if find_lagging_partition(shard.offsets, self._backlogs.get(shard.number)) is None:
            self._backlogs.pop(shard.number, None)
        self._invalidate_snapshot()
        if rejected:
            self._sink.write_rejects(rejected)
        self._monitor.record_offsets(shard.number, shard.offsets)
        self._monitor.record_batch(record_count, reject_count, event_count)

    def _assign_shard(self, assigned: ShardAssigned) -> None:
        shard = assigned.shard
        self._shards[shard.number] = shard
        self._backlogs[shard.number] = assigned.backlog
        # The leader may have published the last owner's offsets, and is blocked until it sees them again.
        self._scheduler.add_request(CheckpointRequest(shard.number, assigned.backlog))
        if shard.number == LEADER_SHARD:
            self._leader = Leader(
                self._config,
                self._sink,
                self._shards,
                self._backlogs,
                end_offsets=assigned.end_offsets,
                shard_count=self._shard_count,
                scheduled=self._scheduled,
            )
        self._invalidate_snapshot()

    def _revoke_shard(self, number: int, is_lost: bool) -> None:
        shard = self._shards.pop(number)
        if not is_lost:
            with suppress(ShardFencedError):  # the next owner already has the shard
                self._scheduler.save_shards([shard])
        shard.close()
        self._backlogs.pop(number, None)
        self._scheduler.cancel_requests(number)
        if number == LEADER_SHARD:
            self._leader = None  # the next leader reads the pending queries again
            self._cutoffs.add_peers({})
            for other in self._shards.values():  # and it must reach the offsets that this one has published
                self._scheduler.add_request(CheckpointRequest(other.number, other.offsets))
        self._invalidate_snapshot()

    def _route_query(self, query: Query) -> None:
        if self._leader is not None:
            self._leader.pending_queries.add(query)
        else:
            for number in self._shards:
                self._scheduler.add_request(CheckpointRequest(number, query.offsets or {}), query.timeout)

    def _invalidate_snapshot(self) -> None:
        if self._leader is not None:
            self._leader.invalidate_snapshot()
