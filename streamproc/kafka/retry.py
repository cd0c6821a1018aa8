"""Classification of Kafka errors, and retries of requests across a broker failover.

librdkafka sends a request to the last known leader or controller. If that broker has failed, it waits for the
whole timeout without refreshing its metadata, so requests are made with short timeouts and a refresh in between.
"""

from collections.abc import Callable, Collection
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient
from tenacity import Retrying, retry_if_exception, retry_if_not_result, stop_after_delay, wait_fixed

from streamproc.errors import KafkaUnavailableError, UserError

FAILOVER_SECONDS = 20.0  # by default, the controller fences an unresponsive broker after 9 s
ATTEMPT_TIMEOUT_SECONDS = 2.0
REFRESH_TIMEOUT_SECONDS = 1.0
RETRY_INTERVAL_SECONDS = 0.05

_FATAL_CODES = (
    KafkaError._AUTHENTICATION,
    KafkaError._INVALID_ARG,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
    KafkaError._NOT_IMPLEMENTED,
    KafkaError._BAD_COMPRESSION,
)
_TRANSIENT_CODES = (
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.NOT_CONTROLLER,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.INVALID_REPLICATION_FACTOR,  # fewer brokers have registered than replicas were requested
)


def get_error_code(error: BaseException | KafkaError) -> int | None:
    """Return the librdkafka code of `error`, or None if it has none."""
    detail = error.args[0] if isinstance(error, KafkaException) else error
    return detail.code() if isinstance(detail, KafkaError) else None


def is_transient_error(error: KafkaException) -> bool:
    """Return whether brokers that are starting or unreachable would explain `error`."""
    return get_error_code(error) in _TRANSIENT_CODES


def is_fatal_error(error: KafkaError | KafkaException) -> bool:
    """Return whether `error` persists until someone changes the settings, the ACLs or the data."""
    return get_error_code(error) in _FATAL_CODES


def choose_exception_type(error: KafkaException) -> type[UserError]:
    """Return `KafkaUnavailableError` for a transient `error`, and otherwise `UserError`."""
    return KafkaUnavailableError if is_transient_error(error) else UserError


def retry_request[T](
    client: AdminClient | Consumer,
    topic: str,
    request: Callable[[float], T],
    timeout: float,
    extra_retriable_codes: Collection[int] = (),
) -> T:
    """Call `request` until it succeeds, and refresh the metadata of `topic` after each transient failure.

    Args:
        client: The client that `request` uses.
        topic: The topic whose leaders may have changed.
        request: Takes the timeout of one attempt in seconds.
        timeout: The seconds after which no further attempt starts.
        extra_retriable_codes: Error codes to retry in addition to the transient ones.

    Raises:
        KafkaException: The error is not retriable, or it persisted for `timeout`.
    """
    retriable_codes = (*_TRANSIENT_CODES, *extra_retriable_codes)
    return Retrying(
        retry=retry_if_exception(lambda error: get_error_code(error) in retriable_codes),
        after=lambda _: refresh_metadata(client, topic),  # also after the last attempt, for the next caller
        stop=stop_after_delay(timeout),
        wait=wait_fixed(RETRY_INTERVAL_SECONDS),
        reraise=True,
    )(request, min(timeout, ATTEMPT_TIMEOUT_SECONDS))


def poll_until[T](
    condition: Callable[[], T], timeout_seconds: float, interval_seconds: float = RETRY_INTERVAL_SECONDS
) -> T | None:
    """Call `condition` at least once. Return its first true result, or None after `timeout_seconds`."""
    return Retrying(
        retry=retry_if_not_result(bool),
        stop=stop_after_delay(timeout_seconds),
        wait=wait_fixed(interval_seconds),
        retry_error_callback=lambda _: None,
    )(condition)


def refresh_metadata(client: AdminClient | Consumer, topic: str) -> None:
    """Fetch the leaders of `topic` and the controller from any reachable broker. Failures are ignored."""
    with suppress(KafkaException):
        client.list_topics(topic, REFRESH_TIMEOUT_SECONDS)
