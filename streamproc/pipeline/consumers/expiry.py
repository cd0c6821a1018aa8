"""The second read of window mode: one consumer that follows the window's start in all partitions of a shard.

Each partition has a buffer of the records that expire next. A partition whose buffer is full is unassigned, so a
partition with nothing to expire never blocks the others.
"""

from bisect import bisect_left
from collections import deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from confluent_kafka import Message, TopicPartition

from streamproc.config import Config
from streamproc.interfaces import ShardRebuildError, UnreadableBatch
from streamproc.kafka import connection
from streamproc.pipeline.consumers.events import BATCH_BYTES, BATCH_RECORDS, EventReader

# The partitions share TOTAL_BUFFER_BYTES equally, within the two limits.
TOTAL_BUFFER_BYTES = 128 << 20
MIN_BUFFER_BYTES, MAX_BUFFER_BYTES = 256 << 10, 16 << 20
MESSAGE_OVERHEAD_BYTES = 256  # the memory of a message besides its value


def _get_offset(message: Message) -> int:
    return message.offset() or 0


class _Run(NamedTuple):
    """Consecutive records of one partition."""

    messages: list[Message]
    timestamps: np.ndarray  # the running maximum
    bytes_per_message: int


class _PartitionBuffer:
    def __init__(self) -> None:
        self.runs: deque[_Run] = deque()
        self.byte_count = 0
        self.is_assigned = False

    def append_messages(self, messages: list[Message]) -> None:
        timestamps = np.maximum.accumulate([timestamp for _, timestamp in map(Message.timestamp, messages)])
        run = _Run(messages, timestamps, sum(map(len, messages)) // len(messages) + MESSAGE_OVERHEAD_BYTES)
        self.runs.append(run)
        self.byte_count += len(messages) * run.bytes_per_message

    def pop_expired(self, end_offset: int, cutoff_ms: int) -> list[Message]:
        """Remove and return the records of the first run that are below `end_offset` and have expired."""
        if not self.runs or self.runs[0].timestamps[0] > cutoff_ms:
            return []
        messages, timestamps, bytes_per_message = self.runs.popleft()
        count = bisect_left(
            messages, end_offset, hi=int(timestamps.searchsorted(cutoff_ms, "right")), key=_get_offset
        )
        if count < len(messages):
            self.runs.appendleft(_Run(messages[count:], timestamps[count:], bytes_per_message))
        self.byte_count -= count * bytes_per_message
        return messages[:count]


class ExpiryReader(EventReader):
    """Reads the records of `shard` again as they expire. `partition_count` sizes the buffers.

    Attributes:
        unreadable: The record batches that it has skipped.
    """

    def __init__(self, config: Config, shard: int, partition_count: int) -> None:
        self._buffer_bytes = max(
            MIN_BUFFER_BYTES, min(MAX_BUFFER_BYTES, TOTAL_BUFFER_BYTES // partition_count)
        )
        # Unassigning a partition discards what the client has prefetched of it, so fetches are small.
        settings = {
            "queued.max.messages.kbytes": 4 << 10,
            "max.partition.fetch.bytes": self._buffer_bytes // 16,
        }
        super().__init__(config, shard, {}, settings)
        self.unreadable: list[UnreadableBatch] = []
        self._buffers: dict[int, _PartitionBuffer] = {}

    def add_start_offsets(self, start_offsets: dict[int, int]) -> None:
        """Start to follow more partitions, each from the offset of its first unexpired record."""
        self._consumer.list_topics(self._topic, connection.REQUEST_TIMEOUT_SECONDS)
        self.offsets |= start_offsets
        self._buffers |= {partition: _PartitionBuffer() for partition in start_offsets}
        self._update_assignment()

    def get_start_offset(self, partition: int) -> int:
        """Return the offset of the first record of `partition` that `pop_expired` has not returned."""
        runs = self._buffers[partition].runs
        return _get_offset(runs[0].messages[0]) if runs else self.offsets[partition]

    def get_start_timestamp(self, partition: int) -> int | None:
        """Return the timestamp of the record at `get_start_offset`, or None if it has not been fetched yet."""
        runs = self._buffers[partition].runs
        return int(runs[0].timestamps[0]) if runs else None

    def pop_expired(self, end_offsets: dict[int, int], cutoff_ms: int) -> tuple[list[Message], bool]:
        """Remove and return a batch of the records below `end_offsets` with a timestamp of at most `cutoff_ms`.

        The second result is whether the batch is full.
        """
        self._fill_buffers(end_offsets)
        expired: list[Message] = []
        byte_count, partitions = 0, deque(self._buffers)
        while partitions and len(expired) < BATCH_RECORDS and byte_count < BATCH_BYTES:
            partition = partitions.popleft()
            if messages := self._buffers[partition].pop_expired(end_offsets[partition], cutoff_ms):
                expired += messages
                byte_count += sum(map(len, messages))
                partitions.append(partition)
        self._update_assignment()
        return expired, bool(partitions)

    def _fill_buffers(self, end_offsets: dict[int, int]) -> None:
        record_count = byte_count = 0
        while (
            record_count < 2 * BATCH_RECORDS  # more than arrives in one batch, so that this read can catch up
            and byte_count < 2 * BATCH_BYTES
            and any(
                buffer.is_assigned and self.offsets[partition] < end_offsets[partition]
                for partition, buffer in self._buffers.items()
            )
        ):
            messages, unreadable = self._read_messages(0)
            self.unreadable += unreadable
            if not messages:
                return
            record_count, byte_count = record_count + len(messages), byte_count + sum(map(len, messages))
            partitions = np.array(list(map(Message.partition, messages)))
            boundaries = [0, *(np.flatnonzero(np.diff(partitions)) + 1).tolist(), len(messages)]
            for start, end in pairwise(boundaries):
                self._buffers[int(partitions[start])].append_messages(messages[start:end])
            self._update_assignment()

    def _update_assignment(self) -> None:
        """Unassign the partitions whose buffers are full, and assign those whose buffers are half empty."""
        added, removed = [], []
        for partition, buffer in self._buffers.items():
            if buffer.is_assigned and buffer.byte_count >= self._buffer_bytes:
                removed.append(TopicPartition(self._topic, partition))
                buffer.is_assigned = False
            elif not buffer.is_assigned and buffer.byte_count <= self._buffer_bytes // 2:
                added.append(TopicPartition(self._topic, partition, self.offsets[partition]))
                buffer.is_assigned = True
        if removed:
            self._consumer.incremental_unassign(removed)
        if added:
            self._consumer.incremental_assign(added)

    def _create_offset_lost_error(self, detail: str) -> ShardRebuildError:
        return ShardRebuildError(f"{self._topic} no longer holds the records that expire next ({detail})")
