"""Restores a checkpoint of any mode as a read-only shard."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from sketches import KeyedSketch, Sketch
from streamproc.checkpoint import Checkpoint, CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.errors import ConfigError, CorruptCheckpointError
from streamproc.interfaces import CheckpointStore
from streamproc.snapshot import AnySketch


class KeyedDelta(NamedTuple):
    """The arguments of `KeyedSketch.replace_keys`: the new state of the changed `keys` that are not empty."""

    sketch: KeyedSketch
    keys: list[str]


@dataclass(frozen=True)
class RestoredShard:
    """A `ShardView` of a checkpoint. If `is_stored` is false, the shard has no checkpoint and is empty."""

    header: CheckpointHeader
    sketch: AnySketch
    is_stored: bool = True

    @property
    def number(self) -> int:
        return self.header.shard

    @property
    def offsets(self) -> dict[int, int]:
        return self.header.offsets

    def create_header(self) -> CheckpointHeader:
        return self.header


def create_empty_sketch(config: Config) -> AnySketch:
    """Return an empty sketch with the settings of `config`. Raises `ConfigError` if they conflict."""
    try:
        return (KeyedSketch if config.mode_traits.is_keyed else Sketch)(**config.get_sketch_options())
    except ValueError as error:
        raise ConfigError(f"the settings under [points] do not fit together: {error}") from None


def is_outdated(identity: StreamIdentity, header: CheckpointHeader) -> bool:
    """Return whether the checkpoint of `header` conflicts with `identity` only in its settings."""
    saved = header.lineage
    return (
        saved.fingerprint != identity.fingerprint
        and identity.find_conflict(replace(saved, fingerprint=identity.fingerprint)) is None
    )


def load_shard(
    config: Config, identity: StreamIdentity, number: int, store: CheckpointStore | None
) -> RestoredShard:
    """Return shard `number` as of its newest checkpoint in `store`, or empty if it has none.

    Raises:
        ConfigError: The checkpoint conflicts with `identity`.
        UserError: All checkpoints of the shard are corrupt.
    """
    restored = store and store.load_newest(number, lambda saved: restore_shard(identity, saved, store))
    return restored or RestoredShard(
        CheckpointHeader(identity, number, {}, 0), create_empty_sketch(config), is_stored=False
    )


def restore_shard(identity: StreamIdentity, checkpoint: Checkpoint, store: CheckpointStore) -> RestoredShard:
    """Parse `checkpoint`, which was read from `store`.

    Raises:
        ConfigError: The checkpoint conflicts with `identity`.
        CorruptCheckpointError: The sketch cannot be parsed.
    """
    header = checkpoint.header
    if conflict := identity.find_conflict(header.lineage):
        raise ConfigError(
            f"the checkpoint of shard {header.shard} in {store.location} cannot be used: {conflict}. "
            "Undo the change to resume from it, or use another `name` if this is a new stream. "
            f"{store.describe_reset(header)}"
        )
    return RestoredShard(header, parse_sketch(checkpoint))


def parse_sketch(checkpoint: Checkpoint) -> AnySketch:
    """Return the whole sketch of a full `checkpoint`, or of a delta that a store has loaded with its chain.

    Raises:
        CorruptCheckpointError: A sketch cannot be parsed.
    """
    if checkpoint.link is None:
        return _deserialize_sketch(Sketch, checkpoint.sketch)
    assert len(checkpoint.predecessors) == checkpoint.link.index
    full, *deltas = *checkpoint.predecessors, checkpoint
    sketch = _deserialize_sketch(KeyedSketch, full.sketch)
    for delta in deltas:
        sketch.replace_keys(*parse_delta(delta))
    return sketch


def parse_delta(checkpoint: Checkpoint) -> KeyedDelta:
    """Return the changes in the delta `checkpoint`. Raises `CorruptCheckpointError` if they cannot be parsed."""
    sketch = _deserialize_sketch(KeyedSketch, checkpoint.sketch)
    return KeyedDelta(sketch, [*sketch.keys(), *checkpoint.removed_keys])


def _deserialize_sketch[T: (Sketch, KeyedSketch)](sketch_type: type[T], data: bytes) -> T:
    try:
        return sketch_type.from_bytes(data)
    except ValueError as error:
        raise CorruptCheckpointError(str(error)) from None
