"""A consistent view of the whole stream: the sum of exactly one sketch for each shard."""

import threading
from collections.abc import Callable, Collection, Iterable
from typing import Protocol, cast

from sketches import Coreset, KeyedSketch, Sketch
from streamproc.checkpoint import CheckpointHeader

type AnySketch = Sketch | KeyedSketch  # the second in a stream with `key_by`


class ShardView(Protocol):
    """Read access to a shard that this worker owns, or to another worker's checkpoint."""

    @property
    def number(self) -> int:
        """The shard number. Partition p belongs to shard p modulo the shard count."""

    @property
    def offsets(self) -> dict[int, int]:
        """The next offset to read, by partition."""

    @property
    def sketch(self) -> AnySketch:
        """The sketch of the points that are live at `offsets`."""

    def create_header(self) -> CheckpointHeader:
        """Return the header that describes `sketch`, including the fields of the shard's mode."""


def collect_offsets(shards: Iterable[ShardView]) -> dict[int, int]:
    """Return the offsets of all `shards`, sorted by partition."""
    return dict(sorted(item for shard in shards for item in shard.offsets.items()))


def collect_window_starts(shards: Iterable[ShardView]) -> dict[int, int]:
    """Return the window start offsets of all `shards`, sorted by partition. Empty without a window."""
    windows = [shard.create_header().span for shard in shards]
    return dict(sorted(item for window in windows if window for item in window.tails.items()))


class Snapshot:
    """The position and the totals of all `shards` at one moment.

    Create a snapshot on the agent thread, and use it on any thread.

    Attributes:
        cutoffs: With expiry by event time, each shard's cutoff as a Unix time, by shard number.
        cutoff: The earliest of `cutoffs`, or None.
        count: The number of insertions minus deletions in the whole stream.
    """

    def __init__(self, shards: Collection[ShardView]) -> None:
        headers = [shard.create_header() for shard in shards]
        self.offsets = collect_offsets(shards)
        self.window_starts = collect_window_starts(shards)
        self.incomplete_until = max(header.span.short_until if header.span else 0.0 for header in headers)
        self.cutoffs = {header.shard: header.cutoff for header in headers if header.cutoff is not None}
        self.cutoff = min(self.cutoffs.values(), default=None)
        self.count = sum(shard.sketch.count for shard in shards)
        self.rejected_count = sum(header.rejected for header in headers)
        self._lock = threading.Lock()


class SketchSnapshot(Snapshot):
    """A snapshot of a stream without keys.

    Args:
        owned_shards: At least one shard that will change. Their sketches are copied at once.
        peer_shards: Shards that never change. They are added when `coreset` is first read.
    """

    def __init__(self, owned_shards: Collection[ShardView], peer_shards: Collection[ShardView]) -> None:
        super().__init__([*owned_shards, *peer_shards])
        first_sketch, *other_sketches = (cast(Sketch, shard.sketch) for shard in owned_shards)
        self._total = first_sketch.copy()
        for sketch in other_sketches:
            self._total += sketch
        self._peer_sketches = [cast(Sketch, shard.sketch) for shard in peer_shards]
        self._coreset: Coreset | None = None

    @property
    def coreset(self) -> Coreset:
        """The coreset of the summed sketches, computed once."""
        with self._lock:
            if self._coreset is None:
                while self._peer_sketches:
                    self._total += self._peer_sketches.pop()
                self._coreset = self._total.coreset()
                del self._total
            return self._coreset


class KeyedSnapshot(Snapshot):
    """A snapshot of some keys of a keyed stream. Its cost does not depend on the other keys.

    Args:
        owned_shards: This worker's shards, at least one.
        peer_shards: The other workers' shards.
        keys: The keys to copy, or None for all that are not empty.

    Attributes:
        keys: Those keys, sorted. One that `sketch` lacks is empty.
    """

    def __init__(
        self,
        owned_shards: Collection[ShardView],
        peer_shards: Collection[ShardView],
        keys: Iterable[str] | None = None,
    ) -> None:
        shards = [*owned_shards, *peer_shards]
        super().__init__(shards)
        sketches = [cast(KeyedSketch, shard.sketch) for shard in shards]
        self.keys = sorted(set().union(*sketches) if keys is None else set(keys))
        self._parts = [sketch.select_keys(self.keys) for sketch in sketches]

    @property
    def sketch(self) -> KeyedSketch:
        """The sum of the shards' sketches for `keys`, computed once. It must not be modified."""
        with self._lock:
            while len(self._parts) > 1:
                self._parts[0] += self._parts.pop()
            return self._parts[0]


class ShardChangeTracker:
    """Finds the keys that change in the shards of a keyed stream. Use it only on the agent thread."""

    def __init__(self) -> None:
        # By shard number: the last sketch seen, and the function that pops its changed keys.
        self._sketches: dict[int, tuple[KeyedSketch, Callable[[], set[str]]]] = {}

    def pop_changed_keys(self, shards: Iterable[ShardView]) -> set[str]:
        """Return the keys that have changed or emptied since the last call. All keys of a new shard count."""
        changed_keys: set[str] = set()
        for shard in shards:
            sketch = cast(KeyedSketch, shard.sketch)
            if shard.number not in self._sketches:
                changed_keys.update(sketch.keys())
            else:
                previous_sketch, pop_keys = self._sketches[shard.number]
                changed_keys |= pop_keys()
                if sketch is previous_sketch:
                    continue
                # A full checkpoint or a change of owner has replaced the sketch. Equal keys cancel.
                changed_keys.update((sketch - previous_sketch).keys())
            self._sketches[shard.number] = sketch, sketch.track_changes().pop_keys
        return changed_keys
