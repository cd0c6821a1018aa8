"""The value of --start: the position in the events topic from which an imported or restored state continues."""

import re
import time
from typing import Literal

import pyarrow as pa
from confluent_kafka import Consumer, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS
from streamproc.kafka.history import fetch_first_offsets
from streamproc.kafka.retry import FAILOVER_SECONDS
from streamproc.kafka.scan import fetch_committed_end_offsets, open_scan_consumer
from streamproc.pipeline.events.timestamps import parse_timestamps

# A number below this time, the start of the year 2001, is more likely an offset.
MIN_START_TIME_MS = 978_307_200_000
START_SYNTAX = (
    "earliest, latest, a time such as 2027-01-08T10:00:00Z, or offsets by partition such as 0:120,1:98"
)

# An integer is a time in Unix milliseconds, and a dictionary holds offsets by partition.
type StartPosition = Literal["earliest", "latest"] | int | dict[int, int]


def parse_start_position(text: str) -> StartPosition:
    """Parse the value of --start. Raises `UserError` if it is malformed or in the future."""
    if (name := text.strip().lower()) in ("earliest", "latest"):
        return "earliest" if name == "earliest" else "latest"
    entries = [re.fullmatch(r"\s*(\d{1,9}):\s*(\d{1,18})\s*", entry) for entry in text.split(",")]
    offsets = {int(entry[1]): int(entry[2]) for entry in entries if entry}
    if len(offsets) == len(entries):
        return offsets
    time_ms = int(parse_timestamps(pa.array([text if text.isascii() else ""]))[0])
    if time_ms < MIN_START_TIME_MS:
        raise UserError(f"{text!r} is not a position; give {START_SYNTAX}")
    if time_ms > 1000 * time.time():
        raise UserError(
            f"{text} is in the future; a time without a zone is in UTC, so add yours, as in +01:00"
        )
    return time_ms


def find_offsets_at_time(
    consumer: Consumer, topic: str, end_offsets: dict[int, int], time_ms: int
) -> dict[int, int]:
    """Return each partition's first offset with a timestamp of at least `time_ms`, at most its `end_offsets`."""
    request = [TopicPartition(topic, partition, max(0, time_ms)) for partition in end_offsets]
    offsets = dict(end_offsets)
    for result in consumer.offsets_for_times(request, REQUEST_TIMEOUT_SECONDS):
        if result.error is not None:
            raise KafkaException(result.error)
        if result.offset >= 0:
            offsets[result.partition] = min(result.offset, offsets[result.partition])
    return offsets


def resolve_start_offsets(config: Config, admin: AdminClient, start: StartPosition) -> dict[int, int]:
    """Return the offset of `start` in every partition of the events topic.

    Raises:
        UserError: The topic does not hold every event from `start` on.
    """
    topic = config.topics.events
    first_offsets = fetch_first_offsets(admin, topic)
    end_offsets = dict(sorted(fetch_committed_end_offsets(admin, topic, FAILOVER_SECONDS).items()))
    if isinstance(start, str):
        return first_offsets if start == "earliest" else end_offsets
    if isinstance(start, dict):
        if start.keys() != end_offsets.keys():
            raise UserError(
                f"--start names the partitions {sorted(start)}, but {topic} has {list(end_offsets)}; "
                "give one offset for each"
            )
        for partition, offset in start.items():
            if not first_offsets[partition] <= offset <= end_offsets[partition]:
                raise UserError(
                    f"--start has the offset {offset} for partition {partition} of {topic}, whose committed records "
                    f"range from {first_offsets[partition]} to {end_offsets[partition]}; give an offset in that range"
                )
        return dict(sorted(start.items()))
    with open_scan_consumer(config) as consumer:
        offsets = find_offsets_at_time(consumer, topic, end_offsets, start)
    for partition, offset in offsets.items():
        if 0 < offset <= first_offsets[partition]:
            raise UserError(
                f"Kafka has deleted partition {partition} of {topic} below offset {offset}, which may include events "
                "after the --start time. Give a later time with a state that reaches it, or pass --start earliest "
                "if the state covers every deleted event and no other"
            )
    return offsets


def is_topic_unused(admin: AdminClient, topic: str) -> bool:
    """Return whether no record has ever been committed to `topic`, so that all start positions are equal."""
    return not any(fetch_committed_end_offsets(admin, topic, FAILOVER_SECONDS).values())
