"""The overview of a keyed stream: every live key, with its size and its recent change."""

from bisect import bisect_right
from collections.abc import Mapping
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Annotated, Literal

import msgspec

from streamproc.monitoring.monitor import ClusteringHistory
from streamproc.protocol import get_utc_now

KEYS_PER_PAGE = 50
CHANGE_WINDOW = timedelta(minutes=5)


class KeyListParameters(msgspec.Struct):
    search: str = ""
    sort: Literal["key", "points", "change", "clusters", "time"] = "points"
    descending: bool = True
    page: Annotated[int, msgspec.Meta(ge=0)] = 0


class KeySummary(msgspec.Struct, gc=False):
    key: str
    points: int
    change: int | None  # of `points` within CHANGE_WINDOW; None if no earlier clustering is known
    clusters: int
    time: datetime  # of the key's latest clustering


class KeyList(msgspec.Struct):
    keys: list[KeySummary]
    page: int
    page_size: int
    match_count: int
    key_count: int
    max_points: int


def list_keys(histories: Mapping[str, ClusteringHistory], parameters: KeyListParameters) -> KeyList:
    """Return one page of the keys that contain `parameters.search`, in any letter case."""
    folded_text, window_start = parameters.search.casefold(), get_utc_now() - CHANGE_WINDOW
    matches = [
        _summarize_key(key, histories[key], window_start)
        for key in sorted(histories)
        if folded_text in key.casefold()
    ]
    get_sort_key = {
        "key": lambda summary: summary.key.casefold(),
        "change": lambda summary: abs(summary.change or 0),
    }.get(parameters.sort, attrgetter(parameters.sort))
    matches.sort(key=get_sort_key, reverse=parameters.descending)
    page = min(parameters.page, max(0, len(matches) - 1) // KEYS_PER_PAGE)
    return KeyList(
        matches[page * KEYS_PER_PAGE : (page + 1) * KEYS_PER_PAGE],
        page,
        KEYS_PER_PAGE,
        len(matches),
        len(histories),
        max((summary.points for summary in matches), default=0),
    )


def _summarize_key(key: str, history: ClusteringHistory, window_start: datetime) -> KeySummary:
    clustering, samples = history.clustering, history.costs
    older_count = bisect_right(samples, window_start, key=attrgetter("time"))
    change = None
    if older_count or len(samples) > 1:
        change = clustering.points - samples[max(0, older_count - 1)].points
    return KeySummary(key, clustering.points, change, len(clustering.clusters), clustering.time)
