"""Reads the newest records and the settings of an existing topic. Nothing is written or committed."""

import difflib
import time
from dataclasses import dataclass

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import ConfigEntry

from streamproc.batches import RecordBatch
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import history, scan, topics
from streamproc.kafka.connection import REQUEST_TIMEOUT_SECONDS, translate_kafka_errors

MAX_SAMPLE_RECORDS = 10_000
MAX_SAMPLE_BYTES = 64 << 20
RATE_INTERVAL_SECONDS = 600  # long enough that a burst does not count as a sustained rate


@dataclass(frozen=True)
class TopicSample:
    """The newest records of each partition, in offset order, and the properties of their topic.

    Attributes:
        is_truncated: Whether some partition no longer starts at offset 0.
        records_per_second: The mean rate over the last `RATE_INTERVAL_SECONDS`.
    """

    topic: str
    records: RecordBatch
    settings: dict[str, ConfigEntry]
    partition_count: int
    is_truncated: bool
    records_per_second: float

    @property
    def is_compacted(self) -> bool:
        return "compact" in str(self.settings["cleanup.policy"].value)


def fetch_topic_sample(config: Config) -> TopicSample:
    """Sample the events topic of `config`.

    Raises:
        UserError: The topic does not exist or cannot be read.
    """
    topic = config.topics.events
    admin, cluster = topics.connect_to_cluster(config)
    if topic not in cluster.topics:
        similar = difflib.get_close_matches(topic, cluster.topics, n=1)
        raise UserError(
            f"Kafka at {config.kafka['bootstrap.servers']} has no topic {topic} that this user may describe; "
            + (f"did you mean {similar[0]}?" if similar else "correct --topic or --broker")
        )
    with translate_kafka_errors(config), scan.open_scan_consumer(config) as consumer:
        first_offsets = history.fetch_first_offsets(admin, topic)
        end_offsets = scan.fetch_end_offsets(admin, topic, first_offsets, REQUEST_TIMEOUT_SECONDS)
        ranges = {
            number: range(first, end_offsets[number])
            for number, first in first_offsets.items()
            if first < end_offsets[number]
        }
        span = max(1, MAX_SAMPLE_RECORDS // max(1, len(ranges)))
        messages = _read_ranges(consumer, topic, {number: each[-span:] for number, each in ranges.items()})
        messages.sort(key=lambda message: (message.partition(), message.offset()))
        records = RecordBatch(
            [message.value() for message in messages],
            [message.key() for message in messages],
            lambda: [message.headers() for message in messages],  # type: ignore[misc]
            [message.partition() or 0 for message in messages],
            [message.offset() or 0 for message in messages],
            [message.timestamp()[1] for message in messages],
        )
        return TopicSample(
            topic,
            records,
            topics.fetch_topic_settings(admin, topic),
            len(first_offsets),
            any(first_offsets.values()),
            _measure_rate(consumer, topic, end_offsets),
        )


def _read_ranges(consumer: Consumer, topic: str, ranges: dict[int, range]) -> list[Message]:
    """Return the records in the offset range of each partition, up to `MAX_SAMPLE_BYTES`."""
    consumer.assign([TopicPartition(topic, number, offsets.start) for number, offsets in ranges.items()])
    messages, byte_count, pending = [], 0, set(ranges)
    while pending and byte_count < MAX_SAMPLE_BYTES:
        if (message := consumer.poll(3 * REQUEST_TIMEOUT_SECONDS)) is None:
            raise KafkaUnavailableError(
                f"Kafka stopped responding while {topic} was sampled; check the broker"
            )
        error, number = message.error(), message.partition() or 0
        if error is not None and error.code() not in (KafkaError._PARTITION_EOF, *scan.UNREADABLE_CODES):
            raise KafkaException(error)
        if error is None and (message.offset() or 0) < ranges[number].stop:
            messages.append(message)
            byte_count += len(message)
        elif number in pending:
            pending.remove(number)
            consumer.pause([TopicPartition(topic, number)])
    return messages


def _measure_rate(consumer: Consumer, topic: str, end_offsets: dict[int, int]) -> float:
    start_ms = round(1000 * (time.time() - RATE_INTERVAL_SECONDS))
    starts = consumer.offsets_for_times(
        [TopicPartition(topic, number, start_ms) for number in end_offsets], REQUEST_TIMEOUT_SECONDS
    )
    record_count = sum(
        max(0, end_offsets[each.partition] - each.offset) for each in starts if each.offset >= 0
    )
    return record_count / RATE_INTERVAL_SECONDS
