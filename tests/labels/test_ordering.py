"""The order in which the labeller takes buffered events from several partitions."""

from collections import defaultdict
from types import SimpleNamespace

from confluent_kafka import Message

from streamproc.pipeline.consumers.unlabelled import PartitionBuffer, pop_ordered_events


def make_reader(*timestamps_by_partition):
    """Return a reader that has buffered events with these timestamps, from offset 0 of each partition."""
    reader = SimpleNamespace(buffers=defaultdict(PartitionBuffer), offsets={})
    for partition, timestamps in enumerate(timestamps_by_partition):
        reader.offsets[partition] = len(timestamps)
        reader.buffers[partition].messages = [
            Message(partition=partition, offset=offset, value=b"", timestamp=(1, timestamp))
            for offset, timestamp in enumerate(timestamps)
        ]
    return reader


def pop_timestamps(reader, limits, barrier):
    return pop_ordered_events([reader], dict(enumerate(limits)), dict(enumerate(barrier))).timestamps.tolist()


def test_unread_partition_blocks_the_others_only_below_a_barrier():
    reader = make_reader([5, 6], [])
    assert pop_timestamps(reader, limits=[2, 1], barrier=[2, 1]) == []
    assert pop_timestamps(reader, limits=[2, 1], barrier=[]) == [5, 6]


def test_event_above_its_limit_blocks_later_events():
    reader = make_reader([1, 4], [2, 3])
    assert pop_timestamps(reader, limits=[2, 1], barrier=[2, 2]) == [1, 2]
    assert pop_timestamps(reader, limits=[2, 2], barrier=[2, 2]) == [3, 4]


def test_older_timestamps_above_the_barrier_block_nothing():
    assert pop_timestamps(make_reader([1000], [1, 2, 3]), limits=[1, 2], barrier=[1, 2]) == [1, 2, 1000]


def test_decreasing_timestamps_do_not_stop_the_merge():
    assert pop_timestamps(make_reader([9, 1], [8, 2]), limits=[5, 5], barrier=[5, 5]) == [9, 1]
