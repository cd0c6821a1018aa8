"""The choice between one Kafka record and several, for the topics that hold clusterings."""

from collections.abc import Iterator
from functools import cached_property

from confluent_kafka import KafkaException, Message

from streamproc import parts
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.kafka import connection
from streamproc.kafka.producer import Headers
from streamproc.kafka.retry import is_fatal_error
from streamproc.kafka.topics import fetch_topic_settings

PART_COUNT_HEADER = "parts-v1"  # on a manifest
RECORD_OVERHEAD_BYTES = 32 << 10  # for the key, the headers and the batch

type OutputRecord = tuple[bytes, bytes | None, Headers | None]


class RecordSplitter:
    """Splits the values that exceed the record size of `topic`, which is looked up for the first large one."""

    def __init__(self, config: Config, topic: str) -> None:
        self._config = config
        self._topic = topic
        self._part_counts: dict[bytes, int] = {}  # by key, of the latest record if that was split

    @cached_property
    def _max_value_bytes(self) -> int:
        limit = connection.MAX_RESULT_BYTES
        limit = min(limit, int(self._config.kafka.get("message.max.bytes", limit)))
        try:
            settings = fetch_topic_settings(connection.create_admin_client(self._config), self._topic)
        except KafkaException as error:
            if not is_fatal_error(error):
                raise KafkaUnavailableError(
                    f"cannot read the settings of {self._topic}: {connection.describe_error(error)}"
                ) from None
            # This user may not describe the topic, so assume the limit that a worker creates it with.
        else:
            limit = min(limit, int(settings["max.message.bytes"].value or limit))
        return limit - RECORD_OVERHEAD_BYTES

    def requires_parts(self, value: bytes) -> bool:
        """Return whether `value` exceeds one record. Raises `KafkaUnavailableError` if the limit is unknown."""
        return len(value) > parts.PART_BYTES and len(value) > self._max_value_bytes

    def restore_part_count(self, message: Message) -> None:
        """Call on taking over a compacted topic, with the latest `message` of each key."""
        count = dict(message.headers() or ()).get(PART_COUNT_HEADER)
        if isinstance(count, bytes) and count.isdigit():
            self._part_counts[message.key() or b""] = int(count)

    def build_records(self, key: bytes, value: bytes | None, headers: Headers) -> Iterator[OutputRecord]:
        """Yield the records that replace `key` in a compacted topic, with tombstones for its obsolete parts."""
        is_split = value is not None and self.requires_parts(value)
        count = parts.count_parts(value or b"") if is_split else 0
        for index in range(count, self._part_counts.pop(key, 0)):
            yield parts.format_part_key(key, index), None, None
        if not is_split:
            yield key, value, headers
            return
        self._part_counts[key] = count
        headers = [*headers, (PART_COUNT_HEADER, b"%d" % count)]
        for record_key, record_value in parts.split_record(key, value or b""):
            yield record_key, record_value, headers if record_key == key else None
