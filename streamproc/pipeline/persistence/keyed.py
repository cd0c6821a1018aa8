"""Writes and follows the checkpoint chains of a keyed shard. `streamproc.checkpoint` describes the format."""

import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from sketches import KeyedSketch
from streamproc.checkpoint import BrokenChainError, ChainLink, Checkpoint, CheckpointHeader
from streamproc.interfaces import CheckpointStore
from streamproc.pipeline.modes.restore import KeyedDelta, parse_delta

# Bounds the number of checkpoints that a restore reads, and for how long a store retains deleted points.
MAX_DELTAS = 100


class ChainWriter:
    """Saves the checkpoints of one shard's `sketch` to `store`. The first one is full, and starts a new chain.

    A new chain also starts when the deltas have grown as large as the full checkpoint, so the full checkpoints
    at most double the bytes written, except in chains that reach `MAX_DELTAS`.
    """

    def __init__(self, sketch: KeyedSketch, store: CheckpointStore) -> None:
        self.sketch = sketch
        self._store = store
        self._tracker = sketch.track_changes()
        self._saved_link: ChainLink | None = None
        self._remaining_delta_bytes = 0

    def save_checkpoint(self, header: CheckpointHeader) -> Checkpoint:
        """Save the sketch, which `header` describes, and return the checkpoint that was written."""
        changed_keys = self._tracker.pop_keys()
        link, self._saved_link = self._saved_link, None  # if the save fails, the next one is full
        if link is not None and link.index < MAX_DELTAS and self._remaining_delta_bytes > 0:
            with suppress(BrokenChainError):
                return self._save_delta(header, link.get_successor(), changed_keys)
        checkpoint = Checkpoint(header, self.sketch.to_bytes(), create_chain_link())
        self._store.save(checkpoint)
        self._saved_link, self._remaining_delta_bytes = checkpoint.link, len(checkpoint.sketch)
        return checkpoint

    def _save_delta(self, header: CheckpointHeader, link: ChainLink, changed_keys: set[str]) -> Checkpoint:
        changed = self.sketch.select_keys(changed_keys)
        removed_keys = tuple(sorted(changed_keys.difference(changed.keys())))
        checkpoint = Checkpoint(header, changed.to_bytes(), link, removed_keys)
        self._store.save(checkpoint)
        self._saved_link = link
        self._remaining_delta_bytes -= len(checkpoint.sketch) + sum(map(len, removed_keys))
        return checkpoint


def create_chain_link() -> ChainLink:
    """Return the link of the full checkpoint of a new chain."""
    return ChainLink(uuid.uuid4().hex, 0)


@dataclass
class _FollowedChain:
    sketch: KeyedSketch
    index: int  # of the checkpoint that `sketch` equals
    queued_deltas: deque[KeyedDelta] = field(default_factory=deque)


@dataclass(frozen=True)
class KeyedPeerShard:
    """A `ShardView` of one checkpoint in another worker's chain.

    The views of a chain share one sketch, so that a delta copies no unchanged key. The peer reader's thread parses
    and queues the deltas, and reading `sketch` applies those up to `link`. Only the agent thread may therefore
    read `sketch`, and never from an earlier view than the last one that it read it from.
    """

    header: CheckpointHeader
    link: ChainLink
    _chain: _FollowedChain

    @classmethod
    def from_sketch(cls, header: CheckpointHeader, link: ChainLink, sketch: KeyedSketch) -> KeyedPeerShard:
        """Return the view of a restored checkpoint, and take ownership of its `sketch`."""
        return cls(header, link, _FollowedChain(sketch, link.index))

    @property
    def number(self) -> int:
        return self.header.shard

    @property
    def offsets(self) -> dict[int, int]:
        return self.header.offsets

    @property
    def sketch(self) -> KeyedSketch:
        chain = self._chain
        if chain.index > self.link.index:
            raise RuntimeError(
                f"checkpoint {self.link.index} of a chain was read after checkpoint {chain.index}"
            )
        while chain.index < self.link.index:
            chain.sketch.replace_keys(*chain.queued_deltas.popleft())
            chain.index += 1
        return chain.sketch

    def create_header(self) -> CheckpointHeader:
        return self.header

    def append_delta(self, checkpoint: Checkpoint) -> KeyedPeerShard:
        """Return the view of `checkpoint`, which is the successor of this view's.

        Raises:
            CorruptCheckpointError: The delta's sketch cannot be parsed.
        """
        self._chain.queued_deltas.append(parse_delta(checkpoint))
        return KeyedPeerShard(checkpoint.header, self.link.get_successor(), self._chain)
