"""Finds the position of a backup in a copy of its events topic.

A mirror gives the records new offsets, but keeps their partitions, order, timestamps, keys and values. The position
is therefore identified by the last few records before it.
"""

import hashlib
from collections import deque
from collections.abc import Sequence

import msgspec
from confluent_kafka import Consumer, Message

from streamproc.admin.backup_format import RecordAnchor
from streamproc.admin.start_offsets import find_offsets_at_time
from streamproc.kafka.scan import fetch_watermarks, scan_forward

ANCHOR_RECORDS = 16


def _hash_record(message: Message, has_timestamps: bool) -> str:
    fields = message.timestamp()[1] if has_timestamps else None, message.key(), message.value()
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()[:16]


def create_anchor(messages: Sequence[Message], *, has_timestamps: bool = True) -> RecordAnchor:
    """Return the anchor of at least one consecutive record of a partition.

    Without `has_timestamps`, it also matches copies that a broker has given new timestamps.
    """
    digests = [_hash_record(message, has_timestamps) for message in messages]
    return RecordAnchor(messages[0].timestamp()[1] if has_timestamps else None, digests)


def read_anchors(consumer: Consumer, topic: str, offsets: dict[int, int]) -> dict[int, RecordAnchor]:
    """Return the anchor of the records below each of `offsets`, where those are retained and distinctive."""
    anchors = {}
    for partition, offset in offsets.items():
        start_offset = max(fetch_watermarks(consumer, topic, partition)[0], offset - ANCHOR_RECORDS)
        if messages := list(scan_forward(consumer, topic, partition, start_offset, offset)):
            anchor = create_anchor(messages)
            # A run of repeated records could also match at an earlier offset.
            if 2 * len(set(anchor.digests)) > len(messages):
                anchors[partition] = anchor
    return anchors


def locate_anchor(consumer: Consumer, topic: str, partition: int, anchor: RecordAnchor) -> int | None:
    """Return the offset after the first occurrence of `anchor` in `partition`, or None if there is none."""
    _, end_offset = fetch_watermarks(consumer, topic, partition)
    start_ms = anchor.timestamp or 0
    start_offset = find_offsets_at_time(consumer, topic, {partition: end_offset}, start_ms)[partition]
    expected = deque(anchor.digests)
    recent: deque[str] = deque(maxlen=len(expected))
    for message in scan_forward(consumer, topic, partition, start_offset, end_offset):
        recent.append(_hash_record(message, anchor.timestamp is not None))
        if recent == expected:
            return (message.offset() or 0) + 1
    return None
