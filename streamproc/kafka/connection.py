"""librdkafka clients. The [kafka] table overrides their defaults, but not the properties that correctness needs."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from streamproc.config import Config
from streamproc.errors import ConfigError, KafkaUnavailableError
from streamproc.kafka import security
from streamproc.kafka.retry import choose_exception_type, is_fatal_error, poll_until

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_SECONDS = 10.0
MAX_RESULT_BYTES = 64 << 20  # a larger clustering is split; see `streamproc.parts`
ERROR_LOG_INTERVAL_SECONDS = 10.0
DIAGNOSIS_TIMEOUT_SECONDS = 2.0

_next_log_times: dict[int, float] = {}  # by error code


def describe_error(error: KafkaException) -> str:
    """Return the message of `error`, without its code."""
    detail = error.args[0]
    return detail.str() if isinstance(detail, KafkaError) else str(detail)


def describe_transient_error(error: KafkaException | KafkaUnavailableError) -> str:
    """Return the message of `error` if a retry may succeed, and otherwise raise `error`."""
    if isinstance(error, KafkaUnavailableError):
        return str(error)
    if is_fatal_error(error):
        raise error
    return describe_error(error)


@contextmanager
def translate_kafka_errors(config: Config) -> Iterator[None]:
    """Convert a `KafkaException` in the `with` block to a `UserError` for a command's user."""
    try:
        yield
    except KafkaException as error:
        raise choose_exception_type(error)(
            f"Kafka at {config.kafka['bootstrap.servers']} failed: {describe_error(error)}. "
            "Check the broker and this user's ACLs, and run the command again"
        ) from None


def validate_properties(config: Config) -> None:
    """Raise `ConfigError` for a [kafka] property that a worker would reject. Connects to no broker."""
    _create_client(AdminClient, config, {}, {"bootstrap.servers": ""})


def diagnose_connection(config: Config) -> str | None:
    """Connect, and return the first error, such as a wrong password or an untrusted certificate."""
    errors: list[KafkaError] = []
    required = {"error_cb": errors.append, "enable.sparse.connections": False}
    client = _create_client(AdminClient, config, {}, required)

    def poll_error() -> str | None:
        client.poll(0)
        return next((error.str() for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN), None)

    return poll_until(poll_error, DIAGNOSIS_TIMEOUT_SECONDS)


def create_admin_client(config: Config, on_error: Callable[[KafkaError], None] | None = None) -> AdminClient:
    """Create an admin client that passes connection errors to `on_error`, or by default logs them."""
    required = {"error_cb": on_error or _log_error, "allow.auto.create.topics": False}
    return _create_client(AdminClient, config, {}, required)


def create_consumer(config: Config, required: dict[str, Any] | None = None) -> Consumer:
    """Create a read-committed consumer that commits nothing itself. `required` overrides all other properties."""
    defaults = {
        "group.id": config.worker_group_id,
        # The minimum that brokers allow by default. A failed worker keeps its shards for this long.
        "session.timeout.ms": 6000,
        "heartbeat.interval.ms": 1000,
        # librdkafka's default is to skip the checksum, which lets corrupted records change the sketch.
        "check.crcs": True,
        "fetch.wait.max.ms": 100,
        # By default, fetching pauses for a second whenever 100,000 records are queued.
        "fetch.queue.backoff.ms": 10,
        "queued.max.messages.kbytes": 32 << 10,
        # At the default of 1 MB, every full frame takes a round trip of its own.
        "max.partition.fetch.bytes": 4 << 20,
    }
    always_required = {
        "isolation.level": "read_committed",
        "auto.offset.reset": "error",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "enable.partition.eof": False,
        "allow.auto.create.topics": False,
    }
    return _create_client(Consumer, config, defaults, always_required | (required or {}))


def create_producer(config: Config, defaults: dict[str, Any]) -> Producer:
    """Create an idempotent producer. The [kafka] table overrides `defaults`."""
    defaults = {"message.timeout.ms": 60_000, "message.max.bytes": MAX_RESULT_BYTES} | defaults
    # A deleted topic must not be created again with the broker's default retention.
    required = {"enable.idempotence": True, "acks": "all", "allow.auto.create.topics": False}
    return _create_client(Producer, config, defaults, required)


def _create_client[T](
    client_type: Callable[[dict[str, Any]], T],
    config: Config,
    defaults: dict[str, Any],
    required: dict[str, Any],
) -> T:
    # librdkafka's own log would repeat on standard error what error_cb reports.
    common = {"client.id": "streamproc", "log_level": 0, "error_cb": _log_error}
    properties = common | defaults | security.build_librdkafka_properties(config.kafka) | required
    # Shard assignment sets its own session timeout and assignor, and `reshard` detects running workers with
    # DescribeGroups. The consumer protocol of KIP-848 supports none of these.
    properties["group.protocol"] = "classic"
    properties.pop("group.remote.assignor", None)
    try:
        return client_type(properties)
    except KafkaException as error:
        raise ConfigError(f"a setting under [kafka] is wrong: {describe_error(error)}") from None


def _log_error(error: KafkaError) -> None:
    # While a broker is unreachable, each client reports every reconnection attempt.
    code, now = error.code(), time.monotonic()
    if code != KafkaError._ALL_BROKERS_DOWN and now >= _next_log_times.get(code, now):
        _next_log_times[code] = now + ERROR_LOG_INTERVAL_SECONDS
        log.warning("Kafka: %s", error.str())
