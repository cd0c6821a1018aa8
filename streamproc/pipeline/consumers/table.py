"""The reader of table mode, in which compaction can remove a record before it is read.

Kafka keeps a tombstone for `delete.retention.ms` after it removes the values that the tombstone deletes. An
index can therefore have missed a tombstone only if it reads an offset gap more than that long after it was last
caught up.

A gap can also hide a value whose successor has a higher offset. The table is then in a state that never
existed, until the reader reaches the offsets at which the topic ended when it read the gap.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from streamproc.batches import RecordBatch
from streamproc.config import Config
from streamproc.interfaces import CleanupPolicyChanged, ReadPosition, ShardBatch, ShardRebuildError
from streamproc.kafka import connection
from streamproc.kafka.history import CleanupPolicy, fetch_cleanup_policy, fetch_first_offsets
from streamproc.kafka.scan import fetch_end_offsets
from streamproc.pipeline.consumers.events import EventReader, build_record_batch, read_until

MIN_MAINTENANCE_INTERVAL_SECONDS = 0.1
# Every transaction also leaves a gap, so the reader of a busy topic would never be past all gaps. But a record
# replaces another only after its segment is closed and cleaned, so end offsets this much older are sufficient.
MIN_COMPACTION_DELAY_SECONDS = 2.0


def read_partition_history(config: Config, end_offset: int) -> Iterator[RecordBatch] | None:
    """Return the records of partition 0 below `end_offset`, or None if Kafka has deleted the first ones.

    The iterator raises `KafkaUnavailableError` if the broker stops responding.
    """
    if fetch_first_offsets(connection.create_admin_client(config), config.topics.events)[0] > 0:
        return None

    def read_batches() -> Iterator[RecordBatch]:
        with closing(EventReader(config, 0, {0: 0})) as reader:
            reader.add_partitions(1)
            for batch in read_until(reader, lambda: reader.offsets[0] >= end_offset):
                yield batch.records.take(slice(int(batch.records.offsets.searchsorted(end_offset))))

    return read_batches()


class TableReader(EventReader):
    """A `ShardReader` that reports when compaction may have made the table inconsistent.

    Args:
        config: The stream's configuration.
        shard: The shard number.
        offsets: The offset to start from, for each of the shard's partitions.
        admin: The client for metadata requests.
        partition_count: The number of partitions that the index was built for.
        policy: The cleanup policy that the shard has adopted.
        caught_up_at: The Unix time at which the index was last caught up, or None for a new index.
    """

    def __init__(
        self,
        config: Config,
        shard: int,
        offsets: dict[int, int],
        *,
        admin: AdminClient,
        partition_count: int,
        policy: CleanupPolicy,
        caught_up_at: float | None,
    ) -> None:
        super().__init__(config, shard, offsets)
        self._admin = admin
        self._partition_count = partition_count
        self._policy = policy
        self._is_index_empty = caught_up_at is None
        self._caught_up_at = time.time() if caught_up_at is None else caught_up_at
        self._end_offset_samples: deque[tuple[float, dict[int, int]]] = deque()  # those not reached yet
        self._last_gap_at = 0.0
        self._reached_sample_at = 0.0  # the time of the newest sample that the reader has reached
        self._reported_state = (0.0, False)

    @property
    def maintenance_interval(self) -> float:
        return max(MIN_MAINTENANCE_INTERVAL_SECONDS, self._policy.tombstone_retention_seconds / 4)

    @property
    def has_compaction_gap(self) -> bool:
        """Whether compaction may have removed records whose successors are not read yet."""
        return self._reached_sample_at < self._last_gap_at - MIN_COMPACTION_DELAY_SECONDS

    def observe_end_offsets(
        self, end_offsets: dict[int, int], sampled_at: float, timeout: float
    ) -> CleanupPolicyChanged | None:
        if len(end_offsets) > self._partition_count:
            raise ShardRebuildError(f"{self._topic} has new partitions")
        was_compacted = self._policy.is_compacted
        self._policy = fetch_cleanup_policy(self._admin, self._topic, timeout)
        self._end_offset_samples.append((sampled_at, end_offsets))
        if self._policy.is_compacted == was_compacted:
            return None
        return CleanupPolicyChanged(self._shard, self._policy.is_compacted)

    def read_batch(self, timeout: float) -> ShardBatch | None:
        started_at, previous_total = time.time(), sum(self.offsets.values())
        batch = super().read_batch(timeout)
        record_count = len(batch.records) if batch else 0
        gap_size = sum(self.offsets.values()) - previous_total - record_count
        self._is_index_empty &= not record_count
        if self._is_index_empty:
            self._caught_up_at = started_at
        elif gap_size:
            self._check_tombstone_retention()
        if gap_size and self._policy.is_compacted:
            self._last_gap_at = time.time()
        self._update_end_offset_samples()
        state = (self._reached_sample_at, self.has_compaction_gap)
        if batch is None and state == self._reported_state:
            return None
        self._reported_state = state
        batch = batch or ShardBatch(self._shard, build_record_batch([]), self._reported_offsets)
        position = ReadPosition(self._caught_up_at, self.has_compaction_gap, self._reached_sample_at)
        return replace(batch, position=position)

    def _check_tombstone_retention(self) -> None:
        retention_seconds = self._policy.tombstone_retention_seconds
        if (age := time.time() - self._caught_up_at) >= retention_seconds:
            raise ShardRebuildError(
                f"it was last caught up {age:,.1f} s ago, and {self._topic} keeps tombstones for "
                f"{retention_seconds:g} s. If this repeats, increase the topic's delete.retention.ms"
            )

    def _update_end_offset_samples(self) -> None:
        samples = self._end_offset_samples
        last_sample_at = samples[-1][0] if samples else self._reached_sample_at
        if last_sample_at < self._last_gap_at - MIN_COMPACTION_DELAY_SECONDS / 2:
            with suppress(KafkaException):  # the next read retries
                sampled_at = time.time()
                end_offsets = fetch_end_offsets(
                    self._admin, self._topic, self.offsets, MIN_COMPACTION_DELAY_SECONDS
                )
                samples.append((sampled_at, end_offsets))
        while samples and self._has_reached(samples[0][1]):
            self._reached_sample_at, _ = samples.popleft()
            self._caught_up_at = max(self._caught_up_at, self._reached_sample_at)

    def _has_reached(self, end_offsets: dict[int, int]) -> bool:
        return all(offset >= end_offsets.get(partition, 0) for partition, offset in self.offsets.items())

    def _create_offset_lost_error(self, detail: str) -> ShardRebuildError:
        return ShardRebuildError(f"{self._topic} no longer holds the records that follow it ({detail})")
