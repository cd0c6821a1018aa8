"""A producer that reports every failed delivery as an exception."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message

from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.retry import FAILOVER_SECONDS, is_fatal_error

ANY_PARTITION = -1
# Without a logger, librdkafka reports being fenced as "FATAL" on standard error, at any log level.
_DISABLED_LOGGER = logging.Logger("librdkafka")
_DISABLED_LOGGER.disabled = True

type Headers = list[tuple[str, str | bytes | None]]


class WriteError(UserError):
    """The broker rejected a record, and a retry cannot succeed."""

    def __init__(self, topic: str | None, error: KafkaError) -> None:
        self.too_large = error.code() == KafkaError.MSG_SIZE_TOO_LARGE
        remedy = (
            "raise the topic's max.message.bytes"
            if self.too_large
            else "check the broker and this user's ACLs"
        )
        super().__init__(f"cannot write to the topic {topic}: {error.str()}; {remedy}")


class ShardFencedError(KafkaUnavailableError):
    """A shard's changelog could not be committed, usually because another worker has taken the shard over."""


def _create_write_error(topic: str | None, error: KafkaError) -> UserError:
    failure = WriteError(topic, error)
    return failure if is_fatal_error(error) else KafkaUnavailableError(str(failure))


def _run_callbacks(call: Callable[..., object], *timeout: float) -> None:
    try:
        call(*timeout)
    except SystemError as error:
        # After a fatal error, such as being fenced, the client runs delivery callbacks with that error pending.
        if isinstance(error.__cause__, KafkaException):
            raise error.__cause__ from None
        raise


class RecordProducer:
    """An idempotent producer. A failed delivery raises `WriteError` or `KafkaUnavailableError`."""

    def __init__(self, config: Config, defaults: dict[str, Any]) -> None:
        self.producer = connection.create_producer(config, defaults)
        self._delivery_error: UserError | None = None

    def write_records(
        self,
        topic: str,
        partition: int,
        records: Iterable[tuple[bytes, bytes]],
        headers: Headers | None = None,
    ) -> int:
        """Write keys and values, wait until all are acknowledged, and return the first one's offset."""
        reports: list[tuple[KafkaError | None, int | None]] = []
        for key, value in records:
            self._produce_record(
                topic,
                partition,
                key,
                value,
                lambda error, sent: reports.append((error, sent.offset())),
                headers,
            )
        _run_callbacks(self.producer.flush)
        for error, _ in reports:
            if error is not None:
                raise _create_write_error(topic, error)
        return min(offset or 0 for _, offset in reports)

    def send_records(self, topic: str, records: Iterable[tuple[bytes | None, bytes | None]]) -> None:
        """Write without waiting. The next `flush` raises if a delivery failed."""
        produce, on_delivery = self.producer.produce, self._on_delivery
        for key, value in records:
            try:
                produce(topic, value, key, ANY_PARTITION, on_delivery)
            except BufferError, KafkaException:  # the slower path waits for queue space and converts errors
                self._produce_record(topic, ANY_PARTITION, key, value, on_delivery)
        _run_callbacks(self.producer.poll, 0)

    def send_with_headers(
        self, topic: str, partition: int, records: Iterable[tuple[bytes | None, bytes | None, Headers | None]]
    ) -> None:
        """Like `send_records`, for records that each have a key, a value and headers."""
        for key, value, headers in records:
            self._produce_record(topic, partition, key, value, self._on_delivery, headers)
        _run_callbacks(self.producer.poll, 0)

    def flush(self) -> None:
        """Wait for every delivery, and raise if one has failed."""
        _run_callbacks(self.producer.flush)
        if self._delivery_error is not None:
            raise self._delivery_error

    def discard_records(self) -> None:
        """Drop the records that have not been delivered."""
        self.producer.purge()

    def _produce_record(
        self,
        topic: str,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        on_delivery: Callable[[KafkaError | None, Message], None],
        headers: Headers | None = None,
    ) -> None:
        while True:
            try:
                return self.producer.produce(
                    topic, value, key, partition, on_delivery=on_delivery, headers=headers
                )
            except BufferError:
                _run_callbacks(self.producer.poll, 0.1)
            except KafkaException as error:
                raise _create_write_error(topic, error.args[0]) from None

    def _on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._delivery_error = _create_write_error(message.topic(), error)


def create_transactional_producer(
    config: Config, transactional_id: str, timeout_ms: int, defaults: dict[str, Any] | None = None
) -> RecordProducer:
    """Fence every earlier producer with `transactional_id`, and return one that can begin a transaction.

    Args:
        config: The stream's configuration.
        transactional_id: The id that competing writers share.
        timeout_ms: The minimum for transaction.timeout.ms.
        defaults: Additional properties, which the [kafka] table overrides.

    Raises:
        KafkaException: The transaction coordinator is unreachable or denies access.
    """
    settings = {
        "transactional.id": transactional_id,
        # The client rejects a transaction timeout that is shorter than message.timeout.ms.
        "transaction.timeout.ms": max(timeout_ms, int(config.kafka.get("message.timeout.ms", 0))),
        "linger.ms": 0,
        "logger": _DISABLED_LOGGER,
        "retry.backoff.ms": 20,
    }
    producer = RecordProducer(config, settings | (defaults or {}))
    producer.producer.init_transactions(FAILOVER_SECONDS)
    return producer
