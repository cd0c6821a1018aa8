"""Gives all shards of a stream with a window the same cutoff: the time up to which records have expired.

Cutoffs are multiples of a fixed step, so workers choose the same ones without communicating. A worker that is not
the leader follows its clock and writes a checkpoint at each cutoff. Expiry cannot be undone, so the leader's own
shards wait: they advance to the newest cutoff at which it has a checkpoint of every other shard.

A worker whose checkpoints are slow skips cutoffs, and several such workers might never save the same one. So among
the cutoffs since its last checkpoint, it saves the most aligned one: the multiple of the highest power of two steps.
All workers then save every multiple of the power of two that the slowest can keep up with.
"""

import math
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from streamproc.checkpoint import find_lagging_partition
from streamproc.config import Config
from streamproc.interfaces import LEADER_SHARD, Shard
from streamproc.snapshot import ShardView, collect_window_starts

MIN_STEP_MS = 250
MAX_STEP_MS = 5000
MAX_PEER_VERSIONS = 4  # checkpoints with different cutoffs that the leader keeps of one shard
DELAY_TOLERANCE_SECONDS = 1.0
# With several shards, how long one waits for the others, and how late a common cutoff can still be published.
MAX_WAIT_SECONDS = 30.0


class PublishedExpiry(NamedTuple):
    """The cutoff, in Unix seconds, and the window start offsets of the last clustering with the same window."""

    cutoff: float | None = None
    tails: Mapping[int, int] = {}


def compute_step_ms(config: Config) -> int:
    """Return the interval between cutoffs. With several shards, each cutoff costs a checkpoint of each shard."""
    if config.shards == 1:
        return MIN_STEP_MS
    seconds = min(config.clustering.every_seconds, config.checkpoint_seconds, config.window_seconds / 4)
    return min(MAX_STEP_MS, MIN_STEP_MS * max(1, math.floor(1000 * seconds / MIN_STEP_MS)))


def compute_cutoff_ms(config: Config, now: float) -> int:
    """Return the cutoff at the Unix time `now`, in Unix milliseconds."""
    step_ms = compute_step_ms(config)
    return math.floor(1000 * (now - config.window_seconds) / step_ms) * step_ms


def _compute_max_delay(config: Config, *, is_new_cutoff: bool) -> float:
    """Return the seconds by which a published cutoff may trail the clock's, excluding the rounding to a step.

    Slow workers still deliver new cutoffs. A cutoff that was published already means that one has stopped.
    """
    if config.shards == 1:
        return DELAY_TOLERANCE_SECONDS
    return MAX_WAIT_SECONDS if is_new_cutoff else compute_step_ms(config) / 1000 + 2 * DELAY_TOLERANCE_SECONDS


def _compute_alignment(config: Config, cutoff_ms: int) -> int:
    """Return the highest power of two that divides the number of steps in `cutoff_ms`."""
    step_count = cutoff_ms // compute_step_ms(config)
    return step_count & -step_count


def _get_cutoff_ms(shard: ShardView) -> int | None:
    cutoff = shard.create_header().cutoff
    return None if cutoff is None else round(1000 * cutoff)


class CutoffCoordinator:
    """Advances the cutoffs of one worker's shards, on the agent thread. Without a window it changes nothing."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._cutoff_ms: int | None = None
        self._saved_cutoff_ms: int | None = None  # the last one at which all owned shards had a checkpoint
        self._is_cutoff_reached = True  # by all owned shards, as of the previous `advance_shards`
        self._newest_peers: Mapping[int, ShardView] = {}
        self._peer_versions: dict[int, dict[int, ShardView]] = {}  # by shard number and cutoff

    def add_peers(self, peers: Mapping[int, ShardView]) -> None:
        """Record the newest checkpoint of each shard of the other workers, and forget all other shards."""
        self._newest_peers = peers
        self._peer_versions = {number: self._peer_versions.get(number, {}) for number in peers}
        for number, versions in self._peer_versions.items():
            if (cutoff_ms := _get_cutoff_ms(peers[number])) is not None:
                versions.pop(cutoff_ms, None)
                versions[cutoff_ms] = peers[number]
            if len(versions) > MAX_PEER_VERSIONS:
                unused = versions.keys() - {cutoff_ms, self._cutoff_ms}
                del versions[min(unused, key=partial(_compute_alignment, self._config))]

    def select_peers(self) -> Mapping[int, ShardView]:
        """Return each peer's checkpoint at the cutoff of this worker's shards, or else its newest checkpoint."""
        if self._cutoff_ms is None:
            return self._newest_peers
        return {
            number: self._peer_versions[number].get(self._cutoff_ms, newest)
            for number, newest in self._newest_peers.items()
        }

    def advance_shards(self, owned_shards: Mapping[int, Shard]) -> bool:
        """Advance `owned_shards` to the current cutoff. Return whether they or the selected peers have changed."""
        if not self._config.window_seconds:
            return False
        if not (shards := [shard for shard in owned_shards.values() if shard.follows_clock]):
            return False
        previous_cutoffs = [_get_cutoff_ms(shard) for shard in shards]
        cutoff_ms = max([self._choose_cutoff(owned_shards), *filter(None, previous_cutoffs)])
        for shard in shards:
            shard.advance_cutoff(cutoff_ms)
        cutoffs = [_get_cutoff_ms(shard) for shard in shards]
        self._is_cutoff_reached = set(cutoffs) == {cutoff_ms}
        if cutoff_ms == self._cutoff_ms:
            return previous_cutoffs != cutoffs
        self._cutoff_ms = cutoff_ms
        for versions in self._peer_versions.values():
            for outdated_cutoff in [version for version in versions if version < cutoff_ms]:
                del versions[outdated_cutoff]
        return True

    def _choose_cutoff(self, owned_shards: Mapping[int, Shard]) -> int:
        config, now = self._config, time.time()
        clock_cutoff = compute_cutoff_ms(config, now)
        # No shard waits at an older cutoff, so it keeps expiring during a replay or while another worker is down.
        oldest_cutoff = compute_cutoff_ms(config, now - _compute_max_delay(config, is_new_cutoff=True))
        # An index-free window reaches a cutoff later. If the cutoff kept moving, busy shards would never share one.
        if not self._is_cutoff_reached and self._cutoff_ms is not None and self._cutoff_ms >= oldest_cutoff:
            return self._cutoff_ms
        if LEADER_SHARD not in owned_shards:
            headers = [shard.saved_header for shard in owned_shards.values()]
            saved_cutoffs = [header.cutoff for header in headers if header and header.cutoff is not None]
            if len(saved_cutoffs) == len(headers):
                self._saved_cutoff_ms = round(1000 * min(saved_cutoffs))
            step_ms = compute_step_ms(config)
            first_cutoff = max(oldest_cutoff, (self._saved_cutoff_ms or clock_cutoff) + step_ms)
            unsaved_cutoffs = range(clock_cutoff, first_cutoff - 1, -step_ms)
            return max(unsaved_cutoffs, key=partial(_compute_alignment, config), default=clock_cutoff)
        if not (peer_numbers := [number for number in range(config.shards) if number not in owned_shards]):
            return clock_cutoff
        common_cutoffs = set.intersection(*(set(self._peer_versions.get(n, ())) for n in peer_numbers))
        return max([oldest_cutoff, *common_cutoffs])


def find_expiry_lag(
    config: Config,
    owned_shards: Collection[Shard],
    peer_shards: Collection[ShardView],
    published: PublishedExpiry,
) -> str | None:
    """Return why the shards do not share a recent cutoff that may follow `published`, or None if they do."""
    if not config.window_seconds or not all(shard.follows_clock for shard in owned_shards):
        return None
    shards: list[ShardView] = [*owned_shards, *peer_shards]
    headers = [shard.create_header() for shard in shards]
    published_cutoff = published.cutoff or -math.inf
    latest_cutoff = max(published_cutoff, *(header.cutoff or -math.inf for header in headers))
    max_delay = _compute_max_delay(config, is_new_cutoff=latest_cutoff > published_cutoff)
    required_cutoff = max(latest_cutoff, compute_cutoff_ms(config, time.time() - max_delay) / 1000)
    for header in headers:
        if header.lineage.window != config.window_seconds:
            return f"shard {header.shard} was saved with a window of {header.lineage.window:g} s"
        if header.cutoff is None or header.cutoff < required_cutoff:
            return (
                f"shard {header.shard} lags: it holds records that have expired. If this lasts, check that its "
                "worker is running and that the workers' clocks agree"
            )
    # The start offsets of an indexed window are only lower bounds, so they may decrease.
    if all(header.span and not header.span.indexed for header in headers) and (
        (partition := find_lagging_partition(collect_window_starts(shards), published.tails)) is not None
    ):
        return f"shard {partition % config.shards} lags: it holds records that have expired"
    return None
