"""The readers of window mode, which start at the window's start instead of the topic's."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import replace

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Consumer, Message, TopicPartition

from streamproc.checkpoint import WindowState
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.interfaces import Expiry, ShardBatch, ShardRebuildError, UnreadableBatch
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.pipeline.consumers.events import EventReader, build_record_batch
from streamproc.pipeline.consumers.expiry import ExpiryReader

log = logging.getLogger(__name__)

PRODUCER_TIMESTAMPS_REASON = "the window holds records with producers' timestamps, which need an index"


def find_window_starts(
    config: Config, consumer: Consumer, partitions: Iterable[int], cutoff_ms: int | None = None
) -> dict[int, int]:
    """Return, for each of `partitions`, an offset below which every record has expired.

    That is the offset of the first record whose Kafka timestamp is after `cutoff_ms`, or else the end offset. Kafka
    cannot search by a field of the records, so with `[records] timestamp` it is the first offset. `cutoff_ms`
    defaults to one window ago.

    Raises:
        KafkaException, KafkaUnavailableError: Kafka did not serve a request.
    """
    topic, start_offsets = config.topics.events, {}
    if cutoff_ms is None:
        cutoff_ms = math.floor(1000 * (time.time() - config.window_seconds))
    for partition in partitions:
        # Fetch the end offset first, so that a record written between the two requests is not skipped.
        start_offsets[partition], end_offset = fetch_watermarks(consumer, topic, partition)
        if config.records.timestamp:
            continue
        (result,) = consumer.offsets_for_times(
            [TopicPartition(topic, partition, max(0, cutoff_ms + 1))], connection.REQUEST_TIMEOUT_SECONDS
        )
        if result.error is not None:
            raise KafkaUnavailableError(f"cannot find the window's start in {topic}: {result.error}")
        start_offsets[partition] = end_offset if result.offset < 0 else min(result.offset, end_offset)
    return start_offsets


def _find_incomplete_until(config: Config, partition: int) -> float:
    """Return the Unix time by which the records that Kafka deleted from `partition` should all have expired."""
    topic = config.topics.events
    with open_scan_consumer(config) as consumer:
        oldest = next(
            scan_forward(consumer, topic, partition, *fetch_watermarks(consumer, topic, partition)), None
        )
    return (
        min(time.time(), math.inf if oldest is None else oldest.timestamp()[1] / 1000) + config.window_seconds
    )


def _require_append_times(messages: list[Message]) -> None:
    if {kind for kind, _ in map(Message.timestamp, messages)} - {TIMESTAMP_LOG_APPEND_TIME}:
        raise ShardRebuildError(PRODUCER_TIMESTAMPS_REASON)


class _WindowStartReader(EventReader):
    """Starts each partition that is not in `offsets` at the window's start, and detects deleted records."""

    def __init__(
        self,
        config: Config,
        shard: int,
        offsets: dict[int, int],
        saved_window: WindowState | None,
        cutoff_ms: int,
    ) -> None:
        super().__init__(config, shard, offsets)
        self._cutoff_ms = cutoff_ms
        self._saved_starts = saved_window.tails if saved_window else {}
        self._incomplete_until = saved_window.short_until if saved_window else 0.0

    def _find_start_offset(self, partition: int) -> int:
        if partition in self._resume_offsets:
            return self._resume_offsets[partition]
        start_offset = find_window_starts(self._config, self._consumer, [partition], self._cutoff_ms)[
            partition
        ]
        saved_start = self._saved_starts.get(partition, 0)
        # Deleted records are no loss if the checkpoint or a retained record shows that they had expired.
        if (
            start_offset > saved_start
            and start_offset <= fetch_watermarks(self._consumer, self._topic, partition)[0]
            and (incomplete_until := _find_incomplete_until(self._config, partition)) > time.time()
        ):
            log.warning(
                "The window may lack records: %s, partition %d, starts within it", self._topic, partition
            )
            self._incomplete_until = max(self._incomplete_until, incomplete_until)
        return max(start_offset, saved_start) if self._config.records.timestamp else start_offset

    def _create_offset_lost_error(self, detail: str) -> ShardRebuildError:
        return ShardRebuildError(f"{self._topic} no longer holds the next records to read ({detail})")


class IndexedWindowReader(_WindowStartReader):
    """The `ShardReader` of an indexed window. The window state in its batches holds the offsets that it started at.

    Args:
        config: The stream's configuration.
        shard: The shard number.
        saved_window: The window state of the shard's checkpoint, if it has one.
        cutoff_ms: The shard's first cutoff, which is not earlier than that of the checkpoint.
    """

    def __init__(self, config: Config, shard: int, saved_window: WindowState | None, cutoff_ms: int) -> None:
        super().__init__(config, shard, {}, saved_window, cutoff_ms)
        self._start_offsets: dict[int, int] = {}

    def add_partitions(self, partition_count: int) -> None:
        super().add_partitions(partition_count)
        self._start_offsets = self.offsets | self._start_offsets

    def read_batch(self, timeout: float) -> ShardBatch | None:
        if (batch := super().read_batch(timeout)) is None:
            return None
        window = WindowState(self._start_offsets, None, self._incomplete_until)
        return replace(batch, expiry=Expiry(build_record_batch([]), window))


class WindowReader(_WindowStartReader):
    """A `ShardReader` that reads each record twice, so that its batches also carry the records that have expired.

    It needs timestamps in log order, and raises `ShardRebuildError` for a record whose producer set its timestamp.

    Args:
        config: The stream's configuration.
        shard: The shard number.
        offsets: The offsets of a checkpoint to resume from, or an empty dict.
        saved_window: The window state of the shard's checkpoint, if it has one.
        cutoff_ms: The first cutoff, which is not earlier than that of the checkpoint.

    Attributes:
        resumes_checkpoint: False if the reader starts at the window's start, because resuming is impossible
            or more work. The shard must then start empty.
    """

    def __init__(
        self,
        config: Config,
        shard: int,
        offsets: dict[int, int],
        saved_window: WindowState | None,
        cutoff_ms: int,
    ) -> None:
        super().__init__(config, shard, offsets, saved_window, cutoff_ms)
        self._requested_cutoff_ms = cutoff_ms
        self._expiry_reader: ExpiryReader | None = None
        self._unreadable: list[UnreadableBatch] = []  # skipped on arrival, and not expired yet
        self._reported_state: tuple[WindowState, int | None] | None = None
        self._is_expiry_lagging = self._has_reached_cutoff = False
        self._consumer.list_topics(self._topic, connection.REQUEST_TIMEOUT_SECONDS)
        self.resumes_checkpoint = bool(offsets) and self._should_resume(offsets)
        if not self.resumes_checkpoint:
            self._resume_offsets = {}

    def request_cutoff(self, cutoff_ms: int) -> None:
        """Expire the records up to `cutoff_ms` in the next batches. Another thread may call this method."""
        self._requested_cutoff_ms = cutoff_ms

    def add_partitions(self, partition_count: int) -> None:
        known_partitions = set(self.offsets)
        super().add_partitions(partition_count)
        if start_offsets := {
            partition: self._saved_starts[partition] if partition in self._resume_offsets else offset
            for partition, offset in self.offsets.items()
            if partition not in known_partitions
        }:
            if self._expiry_reader is None:
                self._expiry_reader = ExpiryReader(self._config, self._shard, len(start_offsets))
            self._expiry_reader.add_start_offsets(start_offsets)

    def read_batch(self, timeout: float) -> ShardBatch | None:
        # Each cutoff is completed before the next, so that a busy shard still has states that can be published.
        if self._has_reached_cutoff:
            self._cutoff_ms = max(self._cutoff_ms, self._requested_cutoff_ms)
        # Expiry has priority, so that a high rate of new records cannot keep expired ones in the window.
        batch = None if self._is_expiry_lagging else super().read_batch(timeout)
        if batch is not None:
            self._unreadable += batch.unreadable
        expired: list[Message] = []
        if self._expiry_reader is not None:
            expired, self._is_expiry_lagging = self._expiry_reader.pop_expired(self.offsets, self._cutoff_ms)
        window, self._has_reached_cutoff = self._get_window_state()
        self._check_unreadable_batches(window.tails)
        state = window, self._cutoff_ms if self._has_reached_cutoff else None
        if batch is None and not expired and state == self._reported_state:
            return None
        self._reported_state = state
        batch = batch or ShardBatch(self._shard, build_record_batch([]), dict(self.offsets))
        return replace(batch, expiry=Expiry(build_record_batch(expired), *state))

    def close(self) -> None:
        if self._expiry_reader is not None:
            self._expiry_reader.close()
        super().close()

    def _read_messages(self, timeout: float) -> tuple[list[Message], list[UnreadableBatch]]:
        messages, unreadable = super()._read_messages(timeout)
        _require_append_times(messages)
        return messages, unreadable

    def _should_resume(self, offsets: dict[int, int]) -> bool:
        """Resuming must read the records that have expired since, and a rebuild those that are still live."""
        start_total = sum(find_window_starts(self._config, self._consumer, offsets, self._cutoff_ms).values())
        expired_count = start_total - sum(self._saved_starts[partition] for partition in offsets)
        live_count = sum(offsets.values()) - start_total
        return expired_count <= live_count and all(
            self._saved_starts[partition] >= fetch_watermarks(self._consumer, self._topic, partition)[0]
            for partition in offsets
        )

    def _get_window_state(self) -> tuple[WindowState, bool]:
        """Return the window's start, and whether every record up to the cutoff has expired."""
        start_offsets, timestamps = {}, []
        for partition, end_offset in sorted(self.offsets.items()):
            assert self._expiry_reader is not None
            start_offsets[partition] = min(self._expiry_reader.get_start_offset(partition), end_offset)
            if start_offsets[partition] < end_offset:
                timestamp = self._expiry_reader.get_start_timestamp(partition)
                timestamps.append(self._cutoff_ms if timestamp is None else timestamp)
        due = min(timestamps) / 1000 + self._config.window_seconds if timestamps else None
        incomplete_until = self._incomplete_until if time.time() < self._incomplete_until else 0.0
        has_reached_cutoff = min(timestamps, default=math.inf) > self._cutoff_ms
        return WindowState(start_offsets, due, incomplete_until), has_reached_cutoff

    def _check_unreadable_batches(self, start_offsets: dict[int, int]) -> None:
        """Rebuild unless both reads skipped the same records, because only then do the two cancel."""

        def pop_passed(batches: list[UnreadableBatch]) -> set[tuple[int, range]]:
            passed = [batch for batch in batches if batch.offsets.start < start_offsets[batch.partition]]
            batches[:] = [batch for batch in batches if batch not in passed]
            return {(batch.partition, batch.offsets) for batch in passed}

        if self._expiry_reader and pop_passed(self._unreadable) != pop_passed(self._expiry_reader.unreadable):
            raise ShardRebuildError(
                f"a record batch of {self._topic} was readable in only one of its two reads"
            )
