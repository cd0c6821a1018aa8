"""The reader of events mode, and the base of the other readers: batched reads of one shard's partitions."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import cast

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from streamproc.batches import Headers, RecordBatch
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.interfaces import CleanupPolicyChanged, ShardBatch, UnreadableBatch
from streamproc.kafka import connection
from streamproc.kafka.history import describe_new_stream
from streamproc.kafka.scan import fetch_watermarks
from streamproc.kafka.unreadable import is_unreadable_batch, skip_unreadable_batch

log = logging.getLogger(__name__)

BATCH_RECORDS = 32_768
BATCH_BYTES = 16 << 20
MAX_RECORDS_PER_CALL = 4096
POLL_INTERVAL_SECONDS = 0.005
BATCH_TIMEOUT_SECONDS = 0.05


def build_record_batch(messages: list[Message]) -> RecordBatch:
    """Return the columns of `messages`. Every column except the values is computed on first use."""
    return RecordBatch(
        list(map(Message.value, messages)),
        keys=lambda: list(map(Message.key, messages)),
        headers=lambda: cast(list[Headers], list(map(Message.headers, messages))),
        partitions=lambda: cast(list[int], list(map(Message.partition, messages))),
        offsets=lambda: cast(list[int], list(map(Message.offset, messages))),
        timestamps=lambda: [timestamp for _, timestamp in map(Message.timestamp, messages)],
    )


def describe_unaccepted_truncation(config: Config, first_offsets: Mapping[int, int]) -> str | None:
    """Return the error message for a first read from `first_offsets`, or None if the read is allowed."""
    for partition, first_offset in first_offsets.items():
        if first_offset > 0 and not config.accept_missing_history:
            return (
                f"partition {partition} of {config.topics.events} starts at offset {first_offset}, and no "
                "checkpoint covers the events before it, so points would be missing. Write all the events to a "
                "topic that retains them, or set accept_missing_history = true to cluster the remaining events"
            )
    return None


class EventReader:
    """A `ShardReader` with a consumer of its own, so that no Python code groups records by shard.

    Args:
        config: The stream's configuration.
        shard: The shard number.
        offsets: The offsets to resume from. Other partitions are read from their first offset.
        settings: Additional properties of the consumer.
    """

    def __init__(
        self, config: Config, shard: int, offsets: dict[int, int], settings: dict[str, int] | None = None
    ) -> None:
        self._config = config
        self._topic = config.topics.events
        self._shard = shard
        self._resume_offsets = dict(offsets)
        self._consumer = connection.create_consumer(config, settings)
        self._records_per_call = 16  # adapts to the size of the records
        self._reported_offsets: dict[int, int] = {}
        self.offsets: dict[int, int] = {}

    @property
    def maintenance_interval(self) -> float:
        return math.inf

    def observe_end_offsets(
        self, end_offsets: dict[int, int], sampled_at: float, timeout: float
    ) -> CleanupPolicyChanged | None:
        self.add_partitions(len(end_offsets))
        return None

    def add_partitions(self, partition_count: int) -> None:
        """Start to read the shard's unassigned partitions among the topic's first `partition_count`.

        Raises:
            UserError: A partition no longer holds the records that the shard needs.
        """
        partitions = range(self._shard, partition_count, self._config.shards)
        if not (new_partitions := [partition for partition in partitions if partition not in self.offsets]):
            return
        self._consumer.list_topics(self._topic, connection.REQUEST_TIMEOUT_SECONDS)
        start_offsets = {partition: self._find_start_offset(partition) for partition in new_partitions}
        self._consumer.incremental_assign(
            [TopicPartition(self._topic, *item) for item in start_offsets.items()]
        )
        self.offsets |= start_offsets

    def read_batch(self, timeout: float) -> ShardBatch | None:
        messages, unreadable = self._read_messages(timeout)
        if not messages and self.offsets == self._reported_offsets:
            return None
        self._reported_offsets = dict(self.offsets)
        return ShardBatch(self._shard, build_record_batch(messages), self._reported_offsets, unreadable)

    def close(self) -> None:
        self._consumer.close()

    def _read_messages(self, timeout: float) -> tuple[list[Message], list[UnreadableBatch]]:
        """Return the next records and the skipped batches, and advance `offsets` past both."""
        messages = self._consume_messages(time.monotonic() + timeout)
        # Unlike the offsets of the records, the position also passes transaction markers and aborted records.
        partitions = [TopicPartition(self._topic, partition) for partition in self.offsets]
        for position in self._consumer.position(partitions):
            self.offsets[position.partition] = max(self.offsets[position.partition], position.offset)
        if not any(map(Message.error, messages)):
            return messages, []
        # The client repeats an error until the consumer has moved, so handle each one once.
        error_events = {(event.partition(), event.offset()): event for event in messages if event.error()}
        unreadable = list(filter(None, map(self._handle_error_event, error_events.values())))
        return [message for message in messages if message.error() is None], unreadable

    def _consume_messages(self, deadline: float) -> list[Message]:
        """Collect one batch. No call blocks, so it exceeds `BATCH_BYTES` by at most the prefetched bytes."""
        messages: list[Message] = []
        byte_count = 0
        while len(messages) < BATCH_RECORDS and byte_count < BATCH_BYTES:
            if consumed := self._consumer.consume(self._records_per_call, 0):
                consumed_bytes = sum(map(len, consumed))
                messages += consumed
                byte_count += consumed_bytes
                target_count = BATCH_BYTES // 4 * len(consumed) // (consumed_bytes + 1)
                self._records_per_call = max(
                    1, min(MAX_RECORDS_PER_CALL, target_count, 8 * self._records_per_call)
                )
            else:
                time.sleep(POLL_INTERVAL_SECONDS)
            if time.monotonic() >= deadline:
                break
        return messages

    def _handle_error_event(self, event: Message) -> UnreadableBatch | None:
        error, partition = event.error(), event.partition() or 0
        assert error is not None
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise self._create_offset_lost_error(f"partition {partition}: {error.str()}")
        if not is_unreadable_batch(event):
            # The client retries broker outages itself. Ignoring any other error could hide a gap.
            raise KafkaException(error)
        if not (
            skipped := skip_unreadable_batch(self._config, self._consumer, event, self.offsets[partition])
        ):
            return None
        self.offsets[partition] = skipped.stop
        reason = (
            f"the record batch at offsets {skipped[0]} to {skipped[-1]} is corrupt, or expands beyond "
            f"receive.message.max.bytes: {error.str()}"
        )
        log.warning("Skipping records of %s, partition %d: %s", self._topic, partition, reason)
        return UnreadableBatch(partition, skipped, reason)

    def _find_start_offset(self, partition: int) -> int:
        first_offset, _ = fetch_watermarks(self._consumer, self._topic, partition)
        if (resume_offset := self._resume_offsets.get(partition)) is not None:
            if resume_offset < first_offset:
                raise self._create_offset_lost_error(
                    f"partition {partition} starts at offset {first_offset}, and {resume_offset} is needed"
                )
            return resume_offset
        if refusal := describe_unaccepted_truncation(self._config, {partition: first_offset}):
            raise UserError(refusal)
        warn_of_truncation(self._topic, {partition: first_offset})
        return first_offset

    def _create_offset_lost_error(self, detail: str) -> Exception:
        return UserError(
            f"{self._topic} no longer holds the events that the sketch needs next; increase its retention. "
            f"{describe_new_stream(self._config, detail)}"
        )


def warn_of_truncation(topic: str, first_offsets: Mapping[int, int]) -> None:
    """Log each partition of `topic` whose first read starts above offset 0."""
    for partition, first_offset in first_offsets.items():
        if first_offset > 0:
            log.warning(
                "Partition %d of %s starts at offset %d; earlier events were deleted and do not count",
                partition,
                topic,
                first_offset,
            )


def read_until(reader: EventReader, is_done: Callable[[], bool]) -> Iterator[ShardBatch]:
    """Yield the batches of `reader` until `is_done` returns true.

    Raises:
        KafkaUnavailableError: No batch has arrived for three request timeouts.
    """
    timeout = 3 * connection.REQUEST_TIMEOUT_SECONDS
    deadline = time.monotonic() + timeout
    while not is_done():
        if batch := reader.read_batch(BATCH_TIMEOUT_SECONDS):
            yield batch
            deadline = time.monotonic() + timeout
        elif time.monotonic() > deadline:
            raise KafkaUnavailableError(f"no events arrived from Kafka for {timeout:g} s; check the broker")
