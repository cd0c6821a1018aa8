"""Sending queries, and reading the scheduled clusterings."""

import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import takewhile

from msgspec.structs import asdict, replace

from streamproc import protocol
from streamproc.client.connection import ConnectionPool, FetchedRecord, PooledConsumer
from streamproc.errors import InvalidQueryError, UserError
from streamproc.protocol import Answer, Clustering, Query, QueryOptions, Refusal

MAX_QUERY_BYTES = 950_000  # leaves room for the offsets in a Kafka record of the default maximum size
REFUSAL_MARGIN_SECONDS = 2
LAG_TIMEOUT_SECONDS = 2  # the time allowed for explaining a timeout
_INITIAL_SEARCH_OFFSETS = 8


def send_query(pool: ConnectionPool, options: QueryOptions, timeout: float) -> Answer:
    """Request a clustering of every event written so far. See `submit_query`."""
    return submit_query(pool, Query(uuid.uuid4().hex, **asdict(options)), timeout, threading.Event())


def submit_query(pool: ConnectionPool, query: Query, timeout: float, cancelled: threading.Event) -> Answer:
    """Send `query`, and wait up to `timeout` seconds for its answer. The default `offsets` are the topic's ends.

    If the wait ends without an answer, because of `timeout`, `cancelled` or an interrupt, the worker is told to stop.

    Raises:
        InvalidQueryError: The query is too large, was cancelled, or was refused by the worker.
        UserError: No answer arrived in time, or Kafka failed.
    """
    protocol.resolve_key(query.key, pool.config.key_by)
    if (size := len(protocol.encode(query))) > MAX_QUERY_BYTES:
        raise InvalidQueryError(
            f"the query takes {size:,} bytes, and the limit is {MAX_QUERY_BYTES:,}; give fewer centres or "
            "sites, or fewer decimals, or list the sites under [clustering]"
        )
    topics = pool.config.topics
    event_offsets, answer_offsets = pool.fetch_end_offsets(topics.events, topics.answers)
    event_offsets = event_offsets if query.offsets is None else query.offsets
    # The worker times out first, because its refusal names the shard that it was waiting for.
    worker_timeout = min(protocol.MAX_QUERY_SECONDS, timeout - min(REFUSAL_MARGIN_SECONDS, timeout / 4))
    key = query.request_id.encode()
    value = protocol.encode(replace(query, offsets=event_offsets, timeout=worker_timeout))

    answer = None
    with pool.acquire_consumer(topics.answers) as consumer:
        consumer.seek_offsets(answer_offsets)
        _write_query(pool, key, value)
        deadline = time.monotonic() + timeout
        try:
            while answer is None and time.monotonic() < deadline and not cancelled.is_set():
                values = (record.value for record in consumer.poll_records() if record.key == key)
                answer = next(map(protocol.decode_answer, filter(None, values)), None)
        except KeyboardInterrupt:
            cancel_query(pool, query.request_id)
            raise
    if answer is None:
        cancel_query(pool, query.request_id)
        if cancelled.is_set():
            raise InvalidQueryError("the query was cancelled")
    if isinstance(answer, Refusal):
        raise InvalidQueryError(f"the worker refused the query: {answer.error}")
    if answer is None:
        raise UserError(
            f"no answer on {topics.answers} within {timeout:g} s{_describe_lag(pool, event_offsets)}; "
            "start `streamproc worker`, or allow a longer timeout if it is catching up"
        )
    return answer


def cancel_query(pool: ConnectionPool, request_id: str) -> None:
    """Tell the leader to stop the query `request_id`. It ignores an id that it is not working on."""
    _write_query(pool, request_id.encode(), protocol.encode(Query(request_id, cancel=True)))


def _write_query(pool: ConnectionPool, key: bytes, value: bytes) -> None:
    with pool.acquire_producer() as producer:
        wait_for_acknowledgement = producer.send_record(pool.config.topics.queries, value, key)
        wait_for_acknowledgement()


def open_clusterings(pool: ConnectionPool) -> AbstractContextManager[PooledConsumer]:
    """Acquire a consumer of the committed records of the clusterings topic."""
    return pool.acquire_consumer(pool.config.topics.clusterings, isolation_level="read_committed")


def read_new_clusterings(pool: ConnectionPool, offset: int | None) -> tuple[list[Clustering], int]:
    """Return the clusterings from `offset` on, and the `offset` for the next call.

    If `offset` is None, the result starts with the latest clustering. With keys, it has only each one's latest.
    """
    with open_clusterings(pool) as consumer:
        start, end = fetch_watermarks(pool, consumer)
        if offset is None and pool.config.key_by is None:
            return _read_from_latest(consumer, start, end)[:1], end
        records: Iterable[FetchedRecord] = consumer.read_range(0, max(start, offset or 0), end)
        records = takewhile(lambda record: record.offset < end, records)
        if pool.config.key_by is not None:
            records = {record.key: record for record in records}.values()
        return list(decode_valid_clusterings(records)), end


def read_latest_clustering(pool: ConnectionPool, key: str | None) -> Clustering | None:
    """Return the latest committed clustering, of `key` if the stream has keys, or None if there is none."""
    with open_clusterings(pool) as consumer:
        start, end = fetch_watermarks(pool, consumer)
        if key is not None:
            records = select_key(consumer.read_range(0, start, end), key)
            return protocol.decode_live_clusterings(record.value for record in deque(records, 1)).get(key)
        clusterings = _read_from_latest(consumer, start, end)
    return clusterings[-1] if clusterings else None


def read_latest_clusterings(pool: ConnectionPool) -> dict[str, Clustering]:
    """Return the latest committed clustering of each live key, sorted by key."""
    with open_clusterings(pool) as consumer:
        return _collect_live_clusterings(consumer.read_range(0, *fetch_watermarks(pool, consumer)))


def follow_clusterings(pool: ConnectionPool, from_start: bool, key: str | None) -> Generator[Clustering]:
    """Yield the latest clustering of each key, or with `from_start` all retained ones, and then each new one.

    If `key` is not None, the records of other keys are skipped.
    """
    with open_clusterings(pool) as consumer:
        start, end = fetch_watermarks(pool, consumer)
        if from_start:
            consumer.seek_offsets({0: start})
        elif pool.config.key_by is None:
            yield from _read_from_latest(consumer, start, end)
        else:
            records = takewhile(lambda record: record.offset < end, consumer.read_range(0, start, end))
            yield from _collect_live_clusterings(select_key(records, key)).values()
            consumer.seek_offsets({0: end})
        while True:
            yield from _decode_clusterings(select_key(consumer.poll_records(), key))


def select_key(records: Iterable[FetchedRecord], key: str | None) -> Iterable[FetchedRecord]:
    return records if key is None else (record for record in records if record.key == key.encode())


def _collect_live_clusterings(records: Iterable[FetchedRecord]) -> dict[str, Clustering]:
    return protocol.decode_live_clusterings({record.key: record.value for record in records}.values())


def fetch_watermarks(pool: ConnectionPool, consumer: PooledConsumer) -> tuple[int, int]:
    if not consumer.is_assigned:
        pool.wait_for_topic(pool.config.topics.clusterings)
    return consumer.fetch_watermarks(0)


def _read_from_latest(consumer: PooledConsumer, start: int, end: int) -> list[Clustering]:
    """Return the last clustering before offset `end`, and any later ones that were fetched with it.

    The search range grows, because transaction markers and aborted records occupy offsets.
    """
    offset_count = _INITIAL_SEARCH_OFFSETS
    while True:
        first_offset = max(start, end - offset_count)
        records = list(consumer.read_range(0, first_offset, end))
        earlier = [record for record in records if record.offset < end]
        latest = protocol.find_latest_clustering(reversed(earlier), lambda record: record.value)
        if latest or first_offset == start:
            return [*(latest[:1] if latest else ()), *_decode_clusterings(records[len(earlier) :])]
        offset_count *= 4


def _decode_clusterings(records: Iterable[FetchedRecord]) -> Iterator[Clustering]:
    return (protocol.decode_clustering(record.value) for record in records if record.value)


def decode_valid_clusterings(records: Iterable[FetchedRecord]) -> Iterator[Clustering]:
    """Decode `records` lazily, and skip tombstones and records that are not clusterings."""
    for record in records:
        if found := protocol.find_latest_clustering([record.value], lambda value: value):
            yield found[0]


def _describe_lag(pool: ConnectionPool, end_offsets: dict[int, int]) -> str:
    """Return a parenthesised list of the shards whose committed offsets are below `end_offsets`, or ""."""
    config = pool.config
    try:
        with pool.acquire_consumer(config.topics.events, group_id=config.worker_group_id) as consumer:
            positions = consumer.fetch_group_positions(end_offsets, LAG_TIMEOUT_SECONDS)
    except UserError:  # for example, this user may not describe the group
        return ""
    lags: Counter[int] = Counter()
    for partition, position in positions.items():
        lags[partition % config.shards] += max(0, end_offsets[partition] - position)
    clauses = [f"shard {shard} has a lag of {lag:,}" for shard, lag in (+lags).most_common(4)]
    return f" ({', '.join(clauses)})" if clauses else ""
