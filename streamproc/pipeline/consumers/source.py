"""Merges all input from Kafka into one ordered stream of messages for the sketch agent."""

import logging
import time
from collections.abc import Callable, Iterator

from confluent_kafka import KafkaException

from streamproc.config import Config
from streamproc.interfaces import (
    LEADER_SHARD,
    AgentMessage,
    PeerSource,
    PeersUpdated,
    QueriesReceived,
    ShardAssigned,
    ShardProvider,
    ShardReader,
    ShardRebuildError,
    ShardRevoked,
)
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_committed_end_offsets
from streamproc.kafka.shard_assignment import ShardAssignment
from streamproc.kafka.topics import TopicGuard
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.consumers.events import BATCH_TIMEOUT_SECONDS
from streamproc.pipeline.consumers.queries import QueryReader
from streamproc.protocol import Query, Refusal

log = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 5.0
URGENT_MAINTENANCE_INTERVAL_SECONDS = 0.5  # after a query has named an unknown partition
MAINTENANCE_TIMEOUT_SECONDS = 1.0


class KafkaSource:
    """Follows the shard assignment, and reads the owned shards, the queries and the peers' checkpoints.

    Args:
        config: The stream's configuration.
        provider: Opens shards and their readers.
        guard: Detects topics that were deleted or reconfigured.
        monitor: Receives assignments and end offsets.
        write_refusal: Receives the refusals of invalid queries while this worker is the leader.
    """

    def __init__(
        self,
        config: Config,
        provider: ShardProvider,
        guard: TopicGuard,
        monitor: Monitor,
        write_refusal: Callable[[Refusal], None],
    ) -> None:
        self._config = config
        self._provider = provider
        self._guard = guard
        self._monitor = monitor
        self._write_refusal = write_refusal
        self._admin = connection.create_admin_client(config)
        self._assignment = ShardAssignment(config)
        self._readers: dict[int, ShardReader] = {}
        self._query_reader: QueryReader | None = None
        self._peer_source: PeerSource | None = None
        self._partition_count = 0
        self._maintained_at = time.monotonic()
        self._maintenance_interval = MAINTENANCE_INTERVAL_SECONDS

    def poll(self) -> Iterator[AgentMessage]:
        """Yield the messages of one round of reading, which takes about `BATCH_TIMEOUT_SECONDS` on idle topics.

        The caller must pass each message to `Processor.put` before it requests the next one.
        """
        owned_shards = self._assignment.poll(0 if self._readers else BATCH_TIMEOUT_SECONDS)
        for number in sorted(self._readers.keys() - owned_shards):
            yield self._release_shard(number)
        for number in sorted(owned_shards - self._readers.keys()):
            yield self._acquire_shard(number)
        for number, reader in list(self._readers.items()):
            try:
                if batch := reader.read_batch(BATCH_TIMEOUT_SECONDS / len(self._readers)):
                    yield batch
            except ShardRebuildError as error:
                yield from self._rebuild_shard(number, str(error))
        if queries := self._read_queries():
            yield QueriesReceived(queries)
        if peers := self._poll_peers():
            yield peers
        intervals = [reader.maintenance_interval for reader in self._readers.values()]
        if time.monotonic() >= self._maintained_at + min([self._maintenance_interval, *intervals]):
            yield from self._run_maintenance()

    def close(self) -> None:
        """Close all readers and leave the consumer group."""
        self._commit_offsets()
        for number in range(self._config.shards):
            self._monitor.record_revocation(number)
        for resource in (self._peer_source, *self._readers.values(), self._query_reader, self._assignment):
            if resource is not None:
                resource.close()

    def _acquire_shard(self, number: int, rebuild_reason: str | None = None) -> ShardAssigned:
        self._monitor.record_restore_start(number)
        if number == LEADER_SHARD:
            self._close_query_reader()  # a new reader finds the queries that the last leader did not answer
            if self._config.shards > 1:
                self._peer_source = self._provider.open_peer_source()
                self._poll_peers()  # loads the other shards in parallel with this one
        assigned, reader = self._provider.acquire_shard(number, rebuild_reason)
        self._readers[number] = reader
        self._monitor.record_broker_response()
        self._monitor.record_assignment(number, reader.offsets)
        self._monitor.record_end_offsets(number, assigned.backlog)
        return assigned

    def _release_shard(self, number: int) -> ShardRevoked:
        self._readers.pop(number).close()
        if number == LEADER_SHARD and self._peer_source is not None:
            self._peer_source.close()
            self._peer_source = None
        # A leader writes no checkpoints for queries, so a former leader must read the pending ones again.
        if number == LEADER_SHARD or not self._readers:
            self._close_query_reader()
        self._monitor.record_revocation(number)
        is_lost = number in self._assignment.lost
        log.info("Lost shard %d" if is_lost else "Releasing shard %d", number)
        return ShardRevoked(number, is_lost)

    def _rebuild_shard(self, number: int, reason: str | None) -> Iterator[AgentMessage]:
        self._guard.check_topics()  # a recreated topic also causes lost offsets
        yield self._release_shard(number)
        yield self._acquire_shard(number, reason)

    def _poll_peers(self) -> PeersUpdated | None:
        if self._peer_source is None:
            return None
        shards = self._peer_source.poll_checkpoints(set(range(self._config.shards)) - self._assignment.owned)
        return None if shards is None else PeersUpdated(shards)

    def _read_queries(self) -> list[Query]:
        if not self._readers:
            return []
        if self._query_reader is None:
            is_leader = LEADER_SHARD in self._readers
            self._query_reader = QueryReader(self._config, self._write_refusal if is_leader else None)
        queries = self._query_reader.read_queries()
        if any(max(query.offsets) >= self._partition_count for query in queries if query.offsets):
            self._maintenance_interval = URGENT_MAINTENANCE_INTERVAL_SECONDS
        return queries

    def _close_query_reader(self) -> None:
        if self._query_reader is not None:
            self._query_reader.close()
            self._query_reader = None

    def _run_maintenance(self) -> Iterator[AgentMessage]:
        """Commit offsets, check the topics for changes, and rebuild the shards that a change invalidates."""
        rebuild_reasons: dict[int, str | None] = {}  # with None, the shard resumes from its index
        self._commit_offsets()
        self._guard.check_topics()
        try:
            sampled_at, timeout = time.time(), MAINTENANCE_TIMEOUT_SECONDS
            end_offsets = fetch_committed_end_offsets(self._admin, self._config.topics.events, timeout)
            self._monitor.record_broker_response()
            for number, reader in self._readers.items():
                try:
                    if change := reader.observe_end_offsets(end_offsets, sampled_at, timeout):
                        yield change
                        if reason := change.done.result():
                            rebuild_reasons[number] = reason
                except ShardRebuildError as error:
                    rebuild_reasons[number] = str(error)
                partitions = reader.offsets.keys() & end_offsets.keys()
                self._monitor.record_end_offsets(number, {key: end_offsets[key] for key in partitions})
            self._partition_count = len(end_offsets)
            self._provider.delete_abandoned_state()
            if self._readers and self._provider.must_reopen_shards():
                rebuild_reasons = dict.fromkeys(self._readers) | rebuild_reasons
        except KafkaException as error:
            log.warning("Cannot check for new partitions: %s", connection.describe_error(error))
        self._maintained_at, self._maintenance_interval = time.monotonic(), MAINTENANCE_INTERVAL_SECONDS
        for number, reason in rebuild_reasons.items():
            yield from self._rebuild_shard(number, reason)

    def _commit_offsets(self) -> None:
        self._assignment.commit(
            dict(item for reader in self._readers.values() for item in reader.offsets.items())
        )
