"""Reading the latest committed records of the clusterings topic, and the headers of keyed records."""

from collections.abc import Callable, Iterator
from itertools import takewhile

import msgspec
from confluent_kafka import Consumer, KafkaException, Message

from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.kafka import connection
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_backward, scan_forward
from streamproc.kafka.topics import connect_to_cluster
from streamproc.parts import PartJoiner, is_part_key, parse_manifest
from streamproc.protocol import Clustering, KeyedEntry, decode_live_clusterings, find_latest_clustering

# A change of either format needs a new header name. A reader treats a missing header as unknown.
DIGEST_HEADER = "input-digest-v1"
COVERED_OFFSETS_HEADER = "covered-offsets-v1"


def fetch_latest_clustering(config: Config) -> Clustering:
    """Return the stream's latest clustering.

    Raises:
        UserError: The topic cannot be read, or holds no clustering.
    """
    return _read_topic(config, scan_latest_clustering)[0]


def fetch_latest_clusterings(config: Config) -> dict[str, Clustering]:
    """Return the latest clustering of each live key. It raises the errors of `fetch_latest_clustering`."""

    def scan_live_clusterings(config: Config) -> dict[str, Clustering]:
        with open_scan_consumer(config) as consumer:
            messages, _ = scan_last_messages(consumer, config.topics.clusterings)
        return decode_live_clusterings(message.value() for message in messages.values())

    return _read_topic(config, scan_live_clusterings)


def _read_topic[T](config: Config, scan: Callable[[Config], T | None]) -> T:
    topic = config.topics.clusterings
    _, cluster = connect_to_cluster(config)
    try:
        result = scan(config) if topic in cluster.topics else None
    except KafkaException as error:
        raise UserError(
            f"cannot read {topic}: {connection.describe_error(error)}. Check the broker and this user's ACLs"
        ) from None
    if not result:
        raise UserError(
            f"there is no clustering on {topic} yet; start `streamproc worker` and send it points, "
            "or pass --clustering FILE"
        )
    return result


def scan_latest_clustering(config: Config) -> tuple[Clustering, Message] | None:
    """Return the latest clustering and its Kafka record, or None. Kafka errors propagate."""
    with open_scan_consumer(config) as consumer:
        return find_latest_clustering(
            scan_messages_backward(consumer, config.topics.clusterings), Message.value
        )


def create_message_joiner() -> PartJoiner[Message]:
    """Return a joiner that restores the value of a split record in its manifest's message."""

    def replace_value(message: Message, value: bytes) -> Message:
        message.set_value(value)
        return message

    return PartJoiner(lambda message: (message.key(), message.value()), replace_value)


def scan_messages_backward(consumer: Consumer, topic: str, start: int = 0) -> Iterator[Message]:
    """Yield the whole records whose offsets are at least `start`, the latest first."""
    for message in takewhile(lambda each: (each.offset() or 0) >= start, scan_backward(consumer, topic, 0)):
        if (manifest := parse_manifest(message.value())) is not None:
            offset = message.offset() or 0
            parts = scan_forward(
                consumer, topic, 0, max(offset - manifest.parts, 0), offset + 1, skip_unreadable=True
            )
            yield from (
                each for each in create_message_joiner().join_records(parts) if each.offset() == offset
            )
        elif not is_part_key(message.key()):
            yield message


def scan_last_messages(consumer: Consumer, topic: str, start: int = 0) -> tuple[dict[bytes, Message], int]:
    """Return the last record of each Kafka key from offset `start`, tombstones included, and the end offset."""
    first_offset, end_offset = fetch_watermarks(consumer, topic, 0)
    messages = scan_forward(consumer, topic, 0, max(start, first_offset), end_offset, skip_unreadable=True)
    messages = create_message_joiner().join_records(messages)
    return {message.key() or b"": message for message in messages}, end_offset


def build_entry_headers(entry: KeyedEntry) -> list[tuple[str, str | bytes | None]]:
    """Return the Kafka headers that hold the metadata of `entry`."""
    headers: list[tuple[str, str | bytes | None]] = [(DIGEST_HEADER, entry.digest)]
    if entry.covered_offsets is not None:
        headers.append((COVERED_OFFSETS_HEADER, msgspec.json.encode(entry.covered_offsets)))
    return headers


def parse_entry(clustering: Clustering, message: Message) -> KeyedEntry:
    """Return `clustering`, which is the value of `message`, with the metadata from the message's headers."""
    headers = {
        name: value for name, value in dict(message.headers() or ()).items() if isinstance(value, bytes)
    }
    try:
        covered_offsets = msgspec.json.decode(headers[COVERED_OFFSETS_HEADER], type=dict[int, int])
    except KeyError, msgspec.DecodeError:
        covered_offsets = None
    return KeyedEntry(clustering, headers.get(DIGEST_HEADER), covered_offsets)
