"""Skips Kafka record batches that the client cannot read.

librdkafka reports only the base offset of a batch that fails its checksum or its decompression, for example
because it expands beyond `receive.message.max.bytes`, and then fetches the same batch indefinitely. A fetch at
any offset inside the batch fails in the same way, so a search over fetches finds the batch's end.
"""

from bisect import bisect_left

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.scan import UNREADABLE_CODES, fetch_watermarks, open_scan_consumer


def is_unreadable_batch(message: Message) -> bool:
    """Return whether `message` is the error event of a record batch that cannot be read."""
    error = message.error()
    return error is not None and error.code() in UNREADABLE_CODES and _get_base_offset(message) >= 0


def skip_unreadable_batch(config: Config, consumer: Consumer, message: Message, position: int = 0) -> range:
    """Move `consumer` past the batch that the error event `message` reports.

    Args:
        config: The stream's configuration.
        consumer: The consumer that returned `message`.
        message: An event for which `is_unreadable_batch` is true.
        position: The next offset that the caller needs from the partition.

    Returns:
        The skipped offsets. The range is empty if a second fetch succeeds, or if `position` is past the batch.

    Raises:
        KafkaException, KafkaUnavailableError: Kafka did not serve a request.
    """
    topic, partition, base_offset = str(message.topic()), message.partition() or 0, _get_base_offset(message)
    start_offset = max(position, base_offset)
    with open_scan_consumer(config, committed=False) as probe:
        _, end_offset = fetch_watermarks(probe, topic, partition)

        def is_past_batch(offset: int) -> bool:
            if offset >= end_offset:
                return True
            probe.assign([TopicPartition(topic, partition, offset)])
            if (event := probe.poll(3 * connection.REQUEST_TIMEOUT_SECONDS)) is None:
                raise KafkaUnavailableError(f"a fetch from {topic}, partition {partition}, timed out")
            if is_unreadable_batch(event):
                return _get_base_offset(event) != base_offset
            if (error := event.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            return True

        # Exponential search, because each fetch inside the batch repeats the failed decompression.
        lower, upper = 0, 0
        while not is_past_batch(start_offset + upper):
            lower, upper = upper + 1, 2 * upper + 1
        record_count = bisect_left(range(start_offset, start_offset + upper), True, lower, key=is_past_batch)
    if record_count:
        consumer.seek(TopicPartition(topic, partition, start_offset + record_count))
    return range(start_offset, start_offset + record_count)


def _get_base_offset(message: Message) -> int:
    offset = message.offset()
    return -1 if offset is None else offset
