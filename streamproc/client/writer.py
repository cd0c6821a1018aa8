"""Writing validated events to the events topic: as Arrow frames, or in table mode as one keyed record per row."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from streamproc.batches import NO_TIMESTAMP, EventBatch, Operation
from streamproc.client.connection import DELIVERY_TIMEOUT_SECONDS, ConnectionPool
from streamproc.client.partitioning import assign_partitions
from streamproc.config import Config
from streamproc.errors import ConfigError, KafkaUnavailableError, UserError
from streamproc.pipeline.decoders.arrow import write_frames
from streamproc.pipeline.decoders.columns import build_table

MAX_FRAMES_IN_FLIGHT = 16
CHUNK_BYTES = 8 << 20  # the rows that are divided among the partitions at a time
MAX_KEYED_COORDINATES = 1 << 17  # the coordinates that are converted to JSON at a time

_KEYED_PRODUCER_PROPERTIES = {
    "partitioner": "murmur2",  # as in Java's producer
    "message.max.bytes": 1_000_000,  # within a broker's default limit
    "queue.buffering.max.messages": 0,  # unlimited, since each chunk is flushed
    "delivery.report.only.error": True,
}

type ProgressCallback = Callable[[int], object]


class EventWriter(Protocol):
    """Encodes events as Kafka records and sends them to the events topic."""

    def write_events(self, batches: Iterable[EventBatch], on_progress: ProgressCallback) -> int:
        """Send `batches`, and return the row count once Kafka has acknowledged every row.

        `on_progress` receives the number of newly acknowledged rows.

        Raises:
            UserError: Kafka failed. The message states how many rows were written, and no others are sent later.
            KeyboardInterrupt: The write was interrupted. The message is of the same form.
        """


def create_event_writer(pool: ConnectionPool) -> EventWriter:
    """Return the writer for the stream's mode. Raises `ConfigError` if the client cannot write its format."""
    require_writable(pool.config)
    return KeyedWriter(pool) if pool.config.mode_traits.requires_ids else FrameWriter(pool)


def require_writable(config: Config) -> None:
    """Raise `ConfigError` if the events topic holds Debezium or Schema Registry records."""
    if config.records.format != "events" or config.schema_registry:
        raise ConfigError(
            f"{config.topics.events} is read as Debezium's or a schema registry's records, which streamproc does "
            "not write; add the rows at their source"
        )


class FrameWriter:
    """Writes Arrow frames. Rows with ids are partitioned by id, and all others go to one random partition."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._topic = pool.config.topics.events
        self._default_partitions: dict[str, int] = {}  # by topic; `setdefault` makes the choice atomic

    def write_events(self, batches: Iterable[EventBatch], on_progress: ProgressCallback) -> int:
        in_flight: deque[tuple[int, Callable[[], object]]] = deque()
        written_count = 0

        def wait_for_frames(max_in_flight: int) -> None:
            nonlocal written_count
            while len(in_flight) > max_in_flight:
                row_count, wait_for_acknowledgement = in_flight.popleft()
                wait_for_acknowledgement()
                written_count += row_count
                on_progress(row_count)

        try:
            with self._pool.acquire_producer() as producer:
                partition_count = producer.get_partition_count(self._topic)
                for chunk in self._split_chunks(batches):
                    frames = list(self._encode_frames(chunk, partition_count))
                    for number, (partition, frame) in enumerate(frames, 1):
                        # A chunk's rows count as written once its last frame is acknowledged.
                        row_count = len(chunk) if number == len(frames) else 0
                        in_flight.append(
                            (row_count, producer.send_record(self._topic, frame, None, partition))
                        )
                        wait_for_frames(MAX_FRAMES_IN_FLIGHT)
                wait_for_frames(0)
        except (UserError, KeyboardInterrupt) as error:
            raise _replace_message(
                error,
                f"writing to {self._topic} stopped: {str(error) or 'interrupted'}. The first {written_count:,} "
                "rows were written, and some after them may have been; a row that is sent twice counts twice",
            ) from None
        return written_count

    def _split_chunks(self, batches: Iterable[EventBatch]) -> Iterator[pa.Table]:
        for events in batches:
            table = build_table(events, self._pool.config)
            chunk_rows = max(1, CHUNK_BYTES * len(table) // max(table.nbytes, 1))
            for start in range(0, len(table), chunk_rows):
                yield table.slice(start, chunk_rows)

    def _encode_frames(self, table: pa.Table, partition_count: int) -> Iterator[tuple[int, bytes]]:
        """Yield partitions and frames. The rows of each partition keep their order."""
        default_partition = self._default_partitions.setdefault(
            self._topic, secrets.randbelow(partition_count)
        )
        parts = {default_partition: table}
        if "id" in table.column_names:
            partitions = assign_partitions(table["id"].combine_chunks(), partition_count, default_partition)
            table, counts = table.take(partitions.argsort(kind="stable")), np.bincount(partitions)
            starts = np.cumsum(counts) - counts
            parts = {p: table.slice(starts[p], counts[p]) for p in np.flatnonzero(counts).tolist()}
        for partition, rows in parts.items():
            for _, frame in write_frames(rows):
                yield partition, frame


class KeyedWriter:
    """Writes one JSON record per row, keyed by id. It uses librdkafka, which is faster for small records."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool

    def write_events(self, batches: Iterable[EventBatch], on_progress: ProgressCallback) -> int:
        # Imported here, so that a client that writes frames does not load librdkafka.
        from streamproc.kafka.connection import translate_kafka_errors
        from streamproc.kafka.producer import RecordProducer

        config = self._pool.config
        topic, chunk_rows = config.topics.events, max(1, MAX_KEYED_COORDINATES // config.points.dim)
        written_count = 0
        with self._pool.acquire_client(
            "keyed producer",
            lambda: RecordProducer(config, _KEYED_PRODUCER_PROPERTIES),
            RecordProducer.discard_records,
        ) as producer:
            try:
                for events in batches:
                    for start in range(0, len(events), chunk_rows):
                        chunk = events.take(slice(start, start + chunk_rows))
                        with translate_kafka_errors(config):
                            # Otherwise keys would be partitioned by a count that is up to five minutes old.
                            producer.producer.list_topics(topic, DELIVERY_TIMEOUT_SECONDS)
                            producer.send_records(topic, encode_keyed_records(chunk, config))
                            producer.flush()
                        written_count += len(chunk)
                        on_progress(len(chunk))
            except (UserError, KeyboardInterrupt) as error:
                raise _replace_message(
                    error,
                    f"writing to {topic} stopped after {written_count:,} rows or more: "
                    f"{str(error) or 'interrupted'}. Send them all again; in table mode no row counts twice",
                ) from None
        return written_count


def encode_keyed_records(events: EventBatch, config: Config) -> list[tuple[bytes, bytes | None]]:
    """Return each event's key, which is its id as text, and its JSON value.

    A deletion is a tombstone, unless it has an event time or the stream ignores record keys.
    """
    assert events.ids is not None
    points, id_field, timestamp_field = config.points, config.records.id, config.records.timestamp
    columns = {id_field: events.ids.to_pylist()} | _build_extra_columns(events, config)
    if points.weight and events.weights is not None:
        columns[points.weight] = events.weights.tolist()
    if points.group and events.groups is not None:
        columns[points.group] = events.groups.to_pylist()
    paths = [*columns, *(points.columns or [points.vector or "point"])]
    is_nested = any("." in path for path in paths)
    encode = msgspec.json.Encoder(enc_hook=str).encode
    deletions = events.match_operation(Operation.DELETE).tolist()
    coordinates = events.points.tolist()
    if events.is_lifecycle is not None:
        for row in np.flatnonzero(events.is_lifecycle).tolist():
            coordinates[row] = None
    records: list[tuple[bytes, bytes | None]] = []
    for is_deletion, point, *fields in zip(deletions, coordinates, *columns.values(), strict=True):
        key, value = str(fields[0]), None
        if not is_deletion:
            if point is not None:
                fields += point if points.columns else [point]
            event = dict(zip(paths, fields, strict=False))
            value = encode(_nest_fields(event) if is_nested else event)
        elif timestamp_field in columns and (timestamp := fields[paths.index(timestamp_field)]) is not None:
            value = encode(_nest_fields({"op": "delete", id_field: key, timestamp_field: timestamp}))
        elif config.records.id_from == "field":  # the stream ignores keys, so it would reject a tombstone
            value = encode(_nest_fields({"op": "delete", id_field: key}))
        records.append((key.encode(), value))
    return records


def _build_extra_columns(events: EventBatch, config: Config) -> dict[str, list[Any]]:
    """Return the values of the fields that rules, `key_by` and `timestamp` read, by path."""
    columns: dict[str, pa.Array] = {}
    if (raw_fields := events.raw_fields) is not None:
        columns = dict(zip(raw_fields.type.names, raw_fields.flatten(), strict=True))
    if config.key_by and events.partition_keys is not None:
        columns[config.key_by] = events.partition_keys
    if (field := config.records.timestamp) and (timestamps := events.timestamps) is not None:
        columns[field] = pa.array(timestamps, pa.timestamp("ms", "UTC"), mask=timestamps == NO_TIMESTAMP)
    return {path: column.to_pylist() for path, column in columns.items() if path != config.records.id}


def _nest_fields(event: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in event.items():
        *parents, leaf = path.split(".")
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return nested


def _replace_message(error: BaseException, message: str) -> BaseException:
    # An interrupt keeps its type, so that a loop which retries on errors can still be stopped.
    if isinstance(error, KeyboardInterrupt | KafkaUnavailableError):
        return type(error)(message)
    return UserError(message)
