"""A pool of kafka-python clients, which are created on first use. No other module imports kafka-python."""

import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetSpec, TopicPartition
from kafka.errors import (
    KafkaError,
    KafkaTimeoutError,
    RetriableError,
    UnknownBrokerIdError,
    UnknownTopicIdError,
    UnknownTopicOrPartitionError,
    for_code,
)
from kafka.net.sasl.oauth import AbstractTokenProvider
from tenacity import Retrying, retry_if_exception, retry_if_not_result, stop_after_delay, wait_fixed

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import security
from streamproc.kafka.oauth import TokenSource
from streamproc.parts import PartJoiner

DELIVERY_TIMEOUT_SECONDS = 60
REQUEST_TIMEOUT_SECONDS = 30
TOPIC_TIMEOUT_SECONDS = 10  # enough for a worker that is starting to create its topics
RETRY_INTERVAL_SECONDS = 0.2
POLL_TIMEOUT_MS = 200
_COMMON_SETTINGS = {"allow_auto_create_topics": False, "metrics_enabled": False}
_RETRIABLE_ERRORS = (RetriableError, UnknownBrokerIdError)


class TopicInfo(NamedTuple):
    name: str
    topic_id: str
    partition_count: int


class GroupMember(NamedTuple):
    host: str
    member_id: str
    assignment: dict[str, list[int]]  # partitions by topic


class FetchedRecord(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None


class _NonFlushingProducer(KafkaProducer):
    def flush(self, timeout: float | None = None) -> None:
        """Only `close` calls this. If it timed out, `close` would raise and leave the sender thread running."""


class _TokenProvider(AbstractTokenProvider):
    def __init__(self, source: TokenSource) -> None:
        self._source = source

    def token(self) -> str:
        return self._source.get_token().value

    def extensions(self) -> dict[str, str]:
        return self._source.extensions


class PooledProducer:
    """An idempotent producer. Use it only inside the `acquire_producer` block that returned it."""

    def __init__(self, producer: KafkaProducer) -> None:
        self._producer = producer

    def get_partition_count(self, topic: str) -> int:
        """Return the number of partitions, from metadata that can be five minutes old."""
        return len(self._producer.partitions_for(topic))

    def send_record(
        self, topic: str, value: bytes, key: bytes | None = None, partition: int | None = None
    ) -> Callable[[], object]:
        """Queue a record, and return a function that waits for its acknowledgement."""
        future = self._producer.send(topic, value, key, partition=partition)
        return lambda: future.get(timeout=DELIVERY_TIMEOUT_SECONDS + 5)


class PooledConsumer:
    """A consumer of one topic. Use it only inside the `acquire_consumer` block that returned it."""

    def __init__(self, consumer: KafkaConsumer, topic: str) -> None:
        self._consumer = consumer
        self._topic = topic
        self._joiner = PartJoiner[FetchedRecord](
            lambda record: (record.key, record.value), lambda record, value: record._replace(value=value)
        )

    @property
    def is_assigned(self) -> bool:
        return bool(self._consumer.assignment())

    def seek_offsets(self, offsets: Mapping[int, int]) -> None:
        """Read exactly the partitions in `offsets`, each from its offset."""
        positions = {TopicPartition(self._topic, partition): offset for partition, offset in offsets.items()}
        if self._consumer.assignment() != positions.keys():
            self._consumer.assign(list(positions))
        for partition, offset in positions.items():
            self._consumer.seek(partition, offset)

    def fetch_watermarks(self, partition: int) -> tuple[int, int]:
        """Return the first retained offset, and the offset after the last readable one."""
        key = TopicPartition(self._topic, partition)
        return self._consumer.beginning_offsets([key])[key], self._consumer.end_offsets([key])[key]

    def find_offset(self, partition: int, at: datetime) -> int | None:
        """Return the offset of the first record whose timestamp is at least `at`, or None if there is none."""
        key = TopicPartition(self._topic, partition)
        result = self._consumer.offsets_for_times({key: max(0, int(at.timestamp() * 1000))})[key]
        return None if result is None else result.offset

    def fetch_group_positions(self, partitions: Collection[int], timeout_seconds: float) -> dict[int, int]:
        """Return the group's committed offset in each partition, or the first retained one if that is later."""
        deadline = time.monotonic() + timeout_seconds
        keys = [TopicPartition(self._topic, partition) for partition in partitions]
        positions = {}
        for key, first_offset in self._consumer.beginning_offsets(keys, timeout_seconds * 1000).items():
            remaining_ms = max(1, int(1000 * (deadline - time.monotonic())))
            committed = self._consumer.committed(key, timeout_ms=remaining_ms)
            positions[key.partition] = max(first_offset, committed or 0)
        return positions

    def poll_records(self) -> list[FetchedRecord]:
        """Return the records that arrive within `POLL_TIMEOUT_MS`. A split record has its manifest's offset."""
        return list(self._joiner.join_records(self._fetch_records()))

    def _fetch_records(self) -> list[FetchedRecord]:
        batches = self._consumer.poll(timeout_ms=POLL_TIMEOUT_MS).values()
        return [FetchedRecord(each.offset, each.key, each.value) for batch in batches for each in batch]

    def read_range(self, partition: int, start: int, end: int) -> Iterator[FetchedRecord]:
        """Yield the records from offset `start` to `end`, and any later ones that were fetched with them."""
        self.seek_offsets({partition: start})
        key = TopicPartition(self._topic, partition)
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while self._consumer.position(key, REQUEST_TIMEOUT_SECONDS * 1000) < end:
            # A poll that reaches no broker returns no records and does not raise.
            if polled := self._fetch_records():
                yield from self._joiner.join_records(polled)
                deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                raise KafkaTimeoutError(f"no records were received from {self._topic}")


class ConnectionPool:
    """Gives each client to one caller at a time, so that threads can share a `Client`.

    Every method raises `KafkaUnavailableError` if a retry may succeed, and otherwise `UserError`.
    """

    def __init__(self, config: Config, connect_timeout_seconds: float = TOPIC_TIMEOUT_SECONDS) -> None:
        self.config = config
        self._connect_timeout_seconds = connect_timeout_seconds
        self._address = str(config.kafka["bootstrap.servers"])
        self._security = security.translate_security_properties(config.kafka)
        # By role: idle clients, each with the function that closes it.
        self._idle: defaultdict[str, deque[tuple[Any, Callable[[Any], object]]]] = defaultdict(deque)
        # Other properties tune the worker, but one of them may be a misspelt "security.protocol".
        if config.kafka.keys() - {"bootstrap.servers", *security.CLIENT_PROPERTIES}:
            from streamproc.kafka.connection import validate_properties

            validate_properties(config)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                client, close = idle.pop()
                close(client)

    @contextmanager
    def acquire_client[T](
        self, role: str, create: Callable[[], T], close: Callable[[T], object]
    ) -> Iterator[T]:
        """Yield an idle client of `role`, or else a new one. After an exception the client is closed."""
        try:
            client = self._idle[role].pop()[0]
        except IndexError:
            client = create()
        try:
            yield client
        except BaseException as error:
            # It may hold queued records, which must not be sent with those of a later call.
            close(client)
            if isinstance(error, KafkaError):
                is_transient = isinstance(error, (*_RETRIABLE_ERRORS, KafkaTimeoutError))
                raise (KafkaUnavailableError if is_transient else UserError)(
                    f"Kafka at {self._address} failed: {error}; check the broker and this user's ACLs"
                ) from error
            raise
        self._idle[role].append((client, close))

    @contextmanager
    def acquire_consumer(self, topic: str, **settings: str) -> Iterator[PooledConsumer]:
        """Yield a consumer of `topic`. `settings` must be the same in every call for one topic."""

        def create_consumer() -> KafkaConsumer:
            fixed = {"enable_auto_commit": False, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 100}
            return self._connect(KafkaConsumer, **settings, **fixed, **_COMMON_SETTINGS)

        with self.acquire_client(f"consumer of {topic}", create_consumer, KafkaConsumer.close) as consumer:
            yield PooledConsumer(consumer, topic)

    @contextmanager
    def acquire_producer(self) -> Iterator[PooledProducer]:
        """Yield a producer. Records that are still queued after an exception are never sent."""

        def create_producer() -> KafkaProducer:
            codec = str(self.config.kafka.get("compression.type", "none")).lower()
            return self._connect(
                _NonFlushingProducer,
                enable_idempotence=True,  # otherwise a retry would insert its points twice
                acks="all",
                linger_ms=0,
                delivery_timeout_ms=DELIVERY_TIMEOUT_SECONDS * 1000,
                max_block_ms=TOPIC_TIMEOUT_SECONDS * 1000,
                compression_type=None if codec == "none" else codec,
                **_COMMON_SETTINGS,
            )

        with self.acquire_client("producer", create_producer, lambda each: each.close(timeout=1)) as producer:
            yield PooledProducer(producer)

    def describe_topic(self, topic: str) -> TopicInfo | None:
        """Return the current state of `topic`, bypassing cached metadata, or None if it does not exist."""

        def describe(admin: KafkaAdminClient) -> TopicInfo | None:
            (description,) = admin.describe_topics([topic])
            if description["error_code"] == UnknownTopicOrPartitionError.errno:
                return None
            if description["error_code"]:
                raise for_code(description["error_code"])(topic)
            return TopicInfo(topic, description["topic_id"], len(description["partitions"]))

        return self._run_admin_request(describe)

    def wait_for_topic(self, topic: str) -> TopicInfo:
        """Return the state of `topic`, waiting up to `TOPIC_TIMEOUT_SECONDS` for it to be created."""
        info = Retrying(
            retry=retry_if_not_result(bool),
            stop=stop_after_delay(TOPIC_TIMEOUT_SECONDS),
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            retry_error_callback=lambda _: None,
        )(self.describe_topic, topic)
        if info is None:
            raise UserError(f"the topic {topic} does not exist; start `streamproc worker`, which creates it")
        return info

    def fetch_end_offsets(self, *topics: str) -> list[dict[int, int]]:
        """Return the end offsets of each topic by partition, including records behind open transactions."""
        partitions = [
            [TopicPartition(topic, number) for number in range(self.wait_for_topic(topic).partition_count)]
            for topic in topics
        ]
        specs = {key: OffsetSpec.LATEST for keys in partitions for key in keys}
        ends = self._run_admin_request(lambda admin: admin.list_partition_offsets(specs))
        return [{key.partition: ends[key].offset for key in keys} for keys in partitions]

    def list_group_members(self, group_id: str) -> list[GroupMember]:
        """Return the members of a consumer group.

        This does not use librdkafka, which can abort the process if the broker fails during the request.
        """

        def describe(admin: KafkaAdminClient) -> list[dict[str, Any]]:
            description = admin.describe_groups([group_id])[group_id]
            # The error is reported as text. A coordinator that is loading or has moved is retriable.
            if (cause := description["error"]) and "GroupIdNotFound" not in cause:
                error_type = RetriableError if "Coordinator" in cause else KafkaError
                raise error_type(f"cannot describe the group {group_id}: {cause}")
            return description["members"]

        members = []
        for member in self._run_admin_request(describe):
            assigned = (member["member_assignment"] or {}).get("assigned_partitions", ())
            assignment = {each["topic"]: list(each["partitions"]) for each in assigned}
            members.append(GroupMember(member["client_host"].lstrip("/"), member["member_id"], assignment))
        return members

    def delete_topic(self, topic_id: str) -> None:
        """Delete the topic with this id, if it exists. A later topic of the same name is not affected."""

        def delete(admin: KafkaAdminClient) -> None:
            with suppress(UnknownTopicIdError):
                admin.delete_topics([uuid.UUID(topic_id)])

        self._run_admin_request(delete)

    def _run_admin_request[T](self, request: Callable[[KafkaAdminClient], T]) -> T:
        """The admin client does not retry. Each retry here uses a new client, which discovers new brokers."""

        def run_attempt() -> T:
            with self.acquire_client(
                "admin", lambda: self._connect(KafkaAdminClient), KafkaAdminClient.close
            ) as admin:
                return request(admin)

        return Retrying(
            retry=retry_if_exception(lambda error: isinstance(error.__cause__, _RETRIABLE_ERRORS)),
            stop=stop_after_delay(REQUEST_TIMEOUT_SECONDS),
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            reraise=True,
        )(run_attempt)

    def _connect(self, client_type: Any, **settings: object) -> Any:
        network_clients = []

        def create_network_client(**config: object) -> object:
            network_clients.append(client_type.DEFAULT_CONFIG["kafka_client"](**config))
            return network_clients[-1]

        if token_source := self._security.token_source:
            token_source.get_token()  # kafka-python would report a failure in the provider only as a timeout
            settings["sasl_oauth_token_provider"] = _TokenProvider(token_source)
        try:
            return client_type(
                kafka_client=create_network_client,
                bootstrap_servers=self._address,
                bootstrap_timeout_ms=self._connect_timeout_seconds * 1000,
                request_timeout_ms=REQUEST_TIMEOUT_SECONDS * 1000,
                client_id=str(self.config.kafka.get("client.id", "streamproc")),
                **self._security.arguments,
                **settings,
            )
        except (KafkaError, OSError, ValueError) as error:
            for each in network_clients:  # a client that fails to start leaks its thread and sockets
                each.close()
            # kafka-python reports both a wrong password and an untrusted certificate as a timeout.
            from streamproc.kafka.connection import diagnose_connection

            raise KafkaUnavailableError(
                f"cannot reach Kafka at {self._address} ({diagnose_connection(self.config) or error}). "
                'Start the broker, or correct "bootstrap.servers" and the other settings under [kafka]'
            ) from None
