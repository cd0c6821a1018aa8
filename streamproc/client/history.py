"""Finding past clusterings by time. The clusterings topic is the only store of history."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain, islice
from typing import NamedTuple

from streamproc.client.connection import ConnectionPool
from streamproc.client.queries import decode_valid_clusterings, fetch_watermarks, open_clusterings, select_key
from streamproc.errors import InvalidQueryError
from streamproc.protocol import Clustering

_INITIAL_SEARCH_OFFSETS = 8
_YEARS = range(1970, 9999)
_SPACE_BEFORE_ZONE = re.compile(r"(?<=[:.\d]{3}\d\d) (?=\d\d:?\d\d$)")  # a "+" that a URL did not encode


class AdjacentClusterings(NamedTuple):
    """The clusterings of one sequence on both sides of a time. Either is None if none is retained."""

    current: Clustering | None  # the last one up to that time
    following: Clustering | None


def parse_time(at: datetime | str) -> datetime:
    """Return `at`, a datetime or ISO 8601 text, with a time zone. The default zone is UTC.

    Raises:
        InvalidQueryError: `at` is not a time from 1970 on.
    """
    try:
        time = (
            at
            if isinstance(at, datetime)
            else datetime.fromisoformat(_SPACE_BEFORE_ZONE.sub("+", at.strip().upper()))
        )
    except AttributeError, ValueError:
        time = datetime.min
    if time.year not in _YEARS:
        raise InvalidQueryError(
            f"at is {str(at)[:60]!r}; give an ISO 8601 time from 1970 on, such as 2027-01-08T10:00:00Z"
        )
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def describe_missing_history(at: datetime, following: Clustering | None) -> str:
    """Explain why there is no clustering at the time `at`, given the next one of the sequence."""
    if following is None:
        return f"no clustering is retained for {at.isoformat()} or later; check the key and the stream's name"
    return f"no clustering is retained for {at.isoformat()}; the next one is at {following.time.isoformat()}"


def split_clusterings(clusterings: Iterable[Clustering], at: datetime) -> AdjacentClusterings:
    """Find the neighbours of `at` in `clusterings`, which are oldest first and are consumed lazily."""
    current = None
    for clustering in clusterings:
        if clustering.time > at:
            return AdjacentClusterings(current, clustering)
        current = clustering
    return AdjacentClusterings(current, None)


def read_adjacent_clusterings(pool: ConnectionPool, key: str | None, at: datetime) -> AdjacentClusterings:
    """Find the neighbours of `at` among the committed clusterings of `key`, by their `time` fields."""
    with open_clusterings(pool) as consumer:
        first_offset, end = fetch_watermarks(pool, consumer)
        # A record's Kafka timestamp is later than its `time` by the duration of the solve, so the timestamp
        # index gives only a starting point, and the search extends in both directions.
        start = consumer.find_offset(0, at)
        start = end if start is None else min(start, end)
        following, offset_count = None, _INITIAL_SEARCH_OFFSETS
        while True:
            records = consumer.read_range(0, start, end)
            first_records = list(islice(records, 1))
            clusterings = decode_valid_clusterings(select_key(chain(first_records, records), key))
            current, earliest_following = split_clusterings(clusterings, at)
            following = earliest_following or following
            if current is not None or start <= first_offset:
                break
            # The ranges overlap up to the first record that was read, since a large one spans several offsets.
            end = min([end, *(record.offset for record in first_records)])
            start, offset_count = max(first_offset, start - offset_count), 4 * offset_count
    return AdjacentClusterings(current, following)
