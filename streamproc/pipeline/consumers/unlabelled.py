"""The labeller's view of the events topic: buffered events, released in the order in which to label them."""

import heapq
import logging
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice, takewhile

from confluent_kafka import Message, TopicPartition

from streamproc.batches import RecordBatch
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka.scan import fetch_watermarks
from streamproc.pipeline.consumers.events import BATCH_BYTES, BATCH_RECORDS, EventReader, build_record_batch
from streamproc.pipeline.consumers.window import find_window_starts

log = logging.getLogger(__name__)

# For each shard. One fetch returns up to 1 MiB of each partition, and a merge needs records of all of them.
MAX_BUFFERED_RECORDS = 4 * BATCH_RECORDS
MAX_BUFFERED_BYTES = BATCH_BYTES


class PartitionBuffer:
    """The events of one partition that have been read but not labelled, in offset order."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.byte_count = 0

    def count_below(self, offset: int) -> int:
        """Return the number of buffered events whose offsets are below `offset`."""
        return bisect_left(self.messages, offset, key=lambda message: message.offset() or 0)

    def pop_first(self, count: int) -> list[Message]:
        """Remove and return the first `count` events."""
        removed = self.messages[:count]
        del self.messages[:count]
        self.byte_count -= sum(map(len, removed))
        return removed


class UnlabelledEventReader(EventReader):
    """Reads one shard's partitions into bounded buffers. Further events stay in Kafka until there is room."""

    def __init__(self, config: Config, shard: int, offsets: dict[int, int]) -> None:
        super().__init__(config, shard, offsets)
        self.buffers: dict[int, PartitionBuffer] = defaultdict(PartitionBuffer)
        self._paused: set[int] = set()

    @property
    def labelled_offsets(self) -> dict[int, int]:
        """By partition, the offset below which every event has left the buffer."""
        return self.offsets | {
            partition: buffer.messages[0].offset() or 0
            for partition, buffer in self.buffers.items()
            if buffer.messages
        }

    def compute_lag(self, end_offsets: Mapping[int, int]) -> int:
        """Return the number of unlabelled offsets, given a recent sample of the topic's `end_offsets`."""
        return sum(
            max(end_offsets.get(partition, 0), self.offsets[partition]) - offset
            for partition, offset in self.labelled_offsets.items()
        )

    def fill_buffers(self, timeout: float, barrier: Mapping[int, int]) -> bool:
        """Read more events if there is room or a merge needs them, and return whether a read was made.

        Args:
            timeout: The maximum duration of the read, in seconds.
            barrier: The offsets up to which partitions are being merged. Empty if they are not.
        """
        usage = {
            partition: max(
                len(buffer.messages) / MAX_BUFFERED_RECORDS, buffer.byte_count / MAX_BUFFERED_BYTES
            )
            for partition, buffer in self.buffers.items()
        }
        is_full = sum(usage.values()) >= 1
        is_starved = any(
            offset < barrier.get(partition, 0) and not usage.get(partition)
            for partition, offset in self.offsets.items()
        )
        if is_full and not is_starved:
            return False
        # A merge that waits for an empty partition cannot drain the full ones. Those that exceed their share
        # are paused, and reads are kept small, so memory stays bounded while the empty partition catches up.
        over_share = {partition for partition, fraction in usage.items() if fraction * len(self.offsets) >= 1}
        self._set_paused(over_share if is_full else over_share & self._paused)
        messages, _ = self._read_messages(0 if is_full else timeout)
        for message in messages:
            buffer = self.buffers[message.partition() or 0]
            buffer.messages.append(message)
            buffer.byte_count += len(message)
        return True

    def _set_paused(self, partitions: set[int]) -> None:
        if paused := partitions - self._paused:
            self._consumer.pause([TopicPartition(self._topic, partition) for partition in paused])
        if resumed := self._paused - partitions:
            self._consumer.resume([TopicPartition(self._topic, partition) for partition in resumed])
        self._paused = partitions

    def _find_start_offset(self, partition: int) -> int:
        first_offset, _ = fetch_watermarks(self._consumer, self._topic, partition)
        if (resume_offset := self._resume_offsets.get(partition)) is None:
            if self._config.mode_traits.has_expiry:
                return find_window_starts(self._config, self._consumer, [partition])[partition]
            return first_offset
        if resume_offset < first_offset:
            log.warning(
                "Kafka deleted offsets %d to %d of %s, partition %d, before they were labelled",
                resume_offset,
                first_offset - 1,
                self._topic,
                partition,
            )
        return max(resume_offset, first_offset)

    def _create_offset_lost_error(self, detail: str) -> Exception:
        return KafkaUnavailableError(f"{self._topic} no longer holds the next events to label ({detail})")


def pop_ordered_events(
    readers: Collection[UnlabelledEventReader], limits: Mapping[int, int], barrier: Mapping[int, int]
) -> RecordBatch:
    """Remove the events that can be labelled now, merged by timestamp. Each partition stays in offset order.

    Args:
        readers: The readers of all shards that this worker labels.
        limits: By partition, the offset below which events can be labelled.
        barrier: End offsets of the topic, or an empty mapping if partitions are independent. Only events below
            the barrier are returned, and none while an older event below it is unread or above its limit. The
            barrier keeps that wait finite when one producer's timestamps always trail another's.
    """
    ready: list[tuple[PartitionBuffer, int, float]] = []
    for reader in readers:
        for partition, position in reader.offsets.items():
            buffer, limit = reader.buffers[partition], limits.get(partition, 0)
            messages, end_offset = buffer.messages, barrier.get(partition, 0)
            count = buffer.count_below(min(limit, end_offset) if barrier else limit)
            # The timestamp of the first event below the barrier that cannot be returned yet.
            blocked_at = math.inf
            if count < len(messages):
                if (messages[count].offset() or 0) < end_offset:
                    blocked_at = _get_timestamp(messages[count])
            elif position < end_offset:  # that event is unread, and is taken to be no older than the last one
                blocked_at = _get_timestamp(messages[-1]) if messages else -math.inf
            ready.append((buffer, count, blocked_at))
    watermark = min((blocked_at for _, _, blocked_at in ready), default=math.inf)
    runs = []
    for buffer, count, blocked_at in ready:
        # The partition that sets the watermark is exempt, so the merge advances even if its timestamps decrease.
        if blocked_at > watermark:
            timestamps = map(_get_timestamp, islice(buffer.messages, count))
            count = len(list(takewhile(lambda timestamp: timestamp <= watermark, timestamps)))
        runs.append(buffer.pop_first(count))
    return build_record_batch(list(heapq.merge(*runs, key=Message.timestamp)))


def _get_timestamp(message: Message) -> int:
    return message.timestamp()[1]
