"""A worker's progress, as its threads report it, and the watchdog that detects a stalled shard."""

import copy
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from streamproc.protocol import Change, Clustering

if TYPE_CHECKING:
    from sketches.coresets.coreset import Coreset

MAX_COST_SAMPLES = 360
MAX_KEYED_COST_SAMPLES = 200_000  # of all keys together
MAX_RECENT_CHANGES = 50
RATE_WINDOW_SECONDS = 10


class CostSample(NamedTuple):
    time: datetime
    cost: float
    low: float
    high: float
    points: int


class IngestionRates(NamedTuple):
    """Per second. An Arrow frame is one record, and has one event for each row."""

    records: float
    events: float


class ClusteringHistory(NamedTuple):
    """The latest clustering of one sequence, and its recent costs and changes, oldest first."""

    clustering: Clustering
    costs: tuple[CostSample, ...]
    changes: tuple[tuple[datetime, Change], ...]


def _extend_history(
    history: ClusteringHistory | None, clustering: Clustering, max_costs: int = MAX_COST_SAMPLES
) -> ClusteringHistory:
    costs, changes = (history.costs, history.changes) if history else ((), ())
    costs += (CostSample(clustering.time, clustering.cost, *clustering.cost_interval, clustering.points),)
    changes += tuple((clustering.time, change) for change in clustering.changes)
    return ClusteringHistory(clustering, costs[-max_costs:], changes[-min(max_costs, MAX_RECENT_CHANGES) :])


class KeyedProgress(NamedTuple):
    """The totals of a keyed stream when the leader last looked for changed keys."""

    time: datetime
    key_count: int
    unpublished_key_count: int  # keys that have changed and are queued or being solved
    points: int
    rejected: int


@dataclass
class ShardProgress:
    restoring: bool = True
    offsets: dict[int, int] = field(default_factory=dict)  # by partition, the next offset to apply
    ends: dict[int, int] = field(default_factory=dict)
    checkpoint_time: float | None = None
    checkpoint_bytes: int = 0

    @property
    def lags(self) -> dict[int, int]:
        return {
            partition: max(0, end - self.offsets.get(partition, 0)) for partition, end in self.ends.items()
        }


@dataclass
class MonitorState:
    shards: dict[int, ShardProgress] = field(default_factory=dict)
    # By shard; labellers have their own assignment.
    label_lags: Mapping[int, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    history: ClusteringHistory | None = None  # None in a keyed stream
    coreset: Coreset | None = None
    keyed: KeyedProgress | None = None
    is_publishing: bool = False  # whether it has published since it last became the leader
    # Monotonic times of the latest heartbeat and broker response, or None before the first.
    loop_at: float | None = None
    broker_response_at: float | None = None

    @property
    def clustering(self) -> Clustering | None:
        return self.history.clustering if self.history else None

    @property
    def is_leader(self) -> bool:
        return 0 in self.shards


class Monitor:
    """Every method is cheap and thread-safe. Reports about an unassigned shard are ignored."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = MonitorState()
        self._key_histories: dict[str, ClusteringHistory] = {}
        self._load_key_coreset: Callable[[str], Coreset] | None = None
        self._started_at = time.monotonic()
        # Each entry is [second, record count, event count].
        self._counts_by_second: deque[list[int]] = deque(maxlen=RATE_WINDOW_SECONDS + 1)

    def record_heartbeat(self) -> None:
        """Call on each iteration of the source's loop, also on a standby. The first call ends start-up."""
        self._state.loop_at = time.monotonic()

    def record_broker_response(self) -> None:
        """Call when a request to Kafka has just succeeded, such as the periodic check for new partitions.

        Only time in which this is called every few seconds counts towards a stall.
        """
        self._state.broker_response_at = time.monotonic()

    def record_restore_start(self, shard: int) -> None:
        """Call when the group assigns a shard, before its checkpoint is loaded."""
        with self._lock:
            self._state.shards[shard] = ShardProgress()

    def record_assignment(self, shard: int, offsets: Mapping[int, int]) -> None:
        """Call once the shard is restored, with the offsets that reading continues from."""
        with self._lock:
            self._state.shards[shard] = ShardProgress(restoring=False, offsets=dict(offsets))
            self._state.counts["assignments"] += 1

    def record_revocation(self, shard: int) -> None:
        """Call when a shard is revoked or lost."""
        with self._lock:
            self._state.shards.pop(shard, None)
            self._state.is_publishing &= self._state.is_leader

    def record_end_offsets(self, shard: int, ends: Mapping[int, int]) -> None:
        """Call from the source every few seconds, with the read-committed ends of the shard's partitions."""
        with self._lock:
            if progress := self._state.shards.get(shard):
                progress.ends.update(ends)

    def record_offsets(self, shard: int, offsets: Mapping[int, int]) -> None:
        """Call from the sketch agent after each batch, even an empty one, with the shard's offsets."""
        with self._lock:
            if progress := self._state.shards.get(shard):
                progress.offsets.update(offsets)

    def record_batch(self, records: int, rejected: int = 0, events: int | None = None) -> None:
        """Call after each batch, with its numbers of Kafka records, rejects and events (by default one a record)."""
        with self._lock:
            self._state.counts.update(records=records, rejected=rejected)
            second = int(time.monotonic())
            if not self._counts_by_second or self._counts_by_second[-1][0] != second:
                self._counts_by_second.append([second, 0, 0])
            self._counts_by_second[-1][1] += records
            self._counts_by_second[-1][2] += records if events is None else events

    def compute_rates(self) -> IngestionRates:
        """Return the rates over the last `RATE_WINDOW_SECONDS`."""
        now = time.monotonic()
        first_second = int(now) - RATE_WINDOW_SECONDS
        with self._lock:
            recent = [tuple(counts) for counts in self._counts_by_second if counts[0] >= first_second]
        seconds = max(1.0, now - max(first_second, self._started_at))
        return IngestionRates(*(sum(counts[column] for counts in recent) / seconds for column in (1, 2)))

    def record_checkpoint(self, shard: int, size: int) -> None:
        """Call once the store has acknowledged a checkpoint of `size` bytes."""
        with self._lock:
            self._state.counts["checkpoints"] += 1
            if progress := self._state.shards.get(shard):
                progress.checkpoint_time, progress.checkpoint_bytes = time.time(), size

    def record_clustering(self, clustering: Clustering, coreset: Coreset | None = None) -> None:
        """Call once a scheduled clustering is committed."""
        with self._lock:
            state = self._state
            state.counts["clusterings"] += 1
            state.is_publishing = state.is_leader
            state.history, state.coreset = _extend_history(state.history, clustering), coreset

    def reset_keys(self, clusterings: Iterable[Clustering], load_coreset: Callable[[str], Coreset]) -> None:
        """Call on taking over a keyed stream, with each live key's clustering and the source of its points."""
        histories = {record.key or "": _extend_history(None, record) for record in clusterings}
        with self._lock:
            self._key_histories, self._load_key_coreset, self._state.keyed = histories, load_coreset, None

    def record_keyed_clusterings(self, clusterings: Iterable[Clustering]) -> None:
        """Call once the clusterings of some keys are committed."""
        with self._lock:
            histories = self._key_histories
            max_costs = min(MAX_COST_SAMPLES, 2 + MAX_KEYED_COST_SAMPLES // (1 + len(histories)))
            for record in clusterings:
                self._state.counts["clusterings"] += 1
                history = histories.pop(key := record.key or "", None)
                if not record.is_empty:
                    histories[key] = _extend_history(history, record, max_costs)

    def record_keyed_progress(self, progress: KeyedProgress) -> None:
        """Call at each interval of a keyed stream, even if no key has changed."""
        with self._lock:
            self._state.keyed, self._state.is_publishing = progress, self._state.is_leader

    def get_history(self, key: str | None) -> ClusteringHistory | None:
        """Return the history of `key`, or of a stream without keys. It is None if there is no live clustering."""
        with self._lock:
            return self._state.history if key is None else self._key_histories.get(key)

    def get_key_histories(self) -> dict[str, ClusteringHistory]:
        """Return the history of every live key."""
        with self._lock:
            return self._key_histories.copy()

    def load_coreset(self, key: str | None) -> Coreset | None:
        """Return the coreset of the latest clustering in `get_history(key)`. With a key, it can be slow."""
        if key is None:
            return self._state.coreset
        return (self._load_key_coreset(key) or None) if self._load_key_coreset else None

    def record_label_lags(self, lags: Mapping[int, int]) -> None:
        """Call after each labelling step, with the number of unlabelled offsets in each shard."""
        self._state.label_lags = lags

    def record_answer(self) -> None:
        """Call for each answer written."""
        with self._lock:
            self._state.counts["answered"] += 1

    def record_refusal(self) -> None:
        """Call for each refusal written."""
        with self._lock:
            self._state.counts["refused"] += 1

    def get_state(self) -> MonitorState:
        """Return a consistent copy of the state."""
        with self._lock:
            state = copy.copy(self._state)
            state.shards, state.counts = copy.deepcopy(state.shards), state.counts.copy()
            return state


CHECK_INTERVAL_SECONDS = 2.0
BROKER_TIMEOUT_SECONDS = 15.0

# The end offsets of some partitions of the events topic, or None if Kafka does not answer.
EndOffsetProbe = Callable[[Collection[int]], dict[int, int] | None]


class Watchdog:
    """Detects a shard that has lag and makes no progress for `stall_seconds`.

    It fetches the end offsets itself, because a worker that hangs would stop reporting them.
    """

    def __init__(
        self,
        monitor: Monitor,
        probe: EndOffsetProbe,
        stall_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._monitor = monitor
        self._probe = probe
        self._max_stall_seconds = stall_seconds
        self._clock = clock
        self._checked_at = clock()
        self._offsets: dict[int, dict[int, int]] = {}
        self.stalled_seconds: dict[
            int, float
        ] = {}  # by shard; replaced atomically, since other threads read it

    def check_progress(self) -> None:
        """Update `stalled_seconds`. Call it every `CHECK_INTERVAL_SECONDS`."""
        shards = self._monitor.get_state().shards
        partitions = {number: shard.offsets.keys() | shard.ends.keys() for number, shard in shards.items()}
        ends = self._probe(set().union(*partitions.values()))
        if ends is not None:
            self._monitor.record_broker_response()
            for number, shard_partitions in partitions.items():
                self._monitor.record_end_offsets(
                    number, {partition: ends[partition] for partition in shard_partitions}
                )
        now = self._clock()
        # A longer gap means that the whole process was suspended, which does not count as a stall.
        elapsed, self._checked_at = min(now - self._checked_at, 2 * CHECK_INTERVAL_SECONDS), now

        shards = self._monitor.get_state().shards
        is_exempt = ends is None or any(shard.restoring for shard in shards.values())
        self.stalled_seconds = {
            number: self.stalled_seconds.get(number, 0.0) + elapsed
            for number, shard in shards.items()
            if not is_exempt and any(shard.lags.values()) and shard.offsets == self._offsets.get(number)
        }
        self._offsets = {number: shard.offsets for number, shard in shards.items()}

    def describe_stall(self, grace: float = 0.0) -> str | None:
        """Describe a stall that has exceeded the limit by `grace` seconds, or return None."""
        for shard, seconds in self.stalled_seconds.items():
            if seconds >= self._max_stall_seconds + grace:
                return f"shard {shard} has records waiting, and has applied none for {seconds:.0f} s"
        return None

    def describe_unreadiness(self) -> str | None:
        """Return why the worker is not ready, or None. A standby is ready, and so is a worker that lags."""
        state = self._monitor.get_state()
        if state.loop_at is None:
            return "starting"
        if restoring := [number for number, shard in state.shards.items() if shard.restoring]:
            return f"restoring shard {restoring[0]}"
        if (
            state.broker_response_at is None
            or time.monotonic() - state.broker_response_at > BROKER_TIMEOUT_SECONDS
        ):
            return "Kafka does not answer"
        return self.describe_stall()
