"""Opens the single shard of a run without a broker."""

from pathlib import Path

from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import ConfigError
from streamproc.interfaces import LEADER_SHARD, CheckpointStore, Shard
from streamproc.pipeline.modes.events import EventShard
from streamproc.pipeline.modes.indexed_window import IndexedWindowShard
from streamproc.pipeline.modes.restore import load_shard
from streamproc.pipeline.modes.table import TableShard


def open_embedded_shard(config: Config, store_directory: Path | None, store: CheckpointStore | None) -> Shard:
    """Open the shard, which the caller must close. A window ends at the latest timestamp of its rows.

    Args:
        config: The stream's configuration.
        store_directory: The directory of `store`. A table keeps its index in a subdirectory.
        store: The checkpoints to resume from, or None to start empty.

    Raises:
        ConfigError: A window has no timestamp field, a store is given in window mode, or the checkpoints were
            written with other settings.
    """
    if config.window_seconds and not config.records.timestamp:
        raise ConfigError(
            "without a broker, a window needs the time of each row: set `timestamp` under [records], "
            "or run `streamproc worker` to use the timestamps of Kafka's records"
        )
    if config.mode_traits.has_expiry and store is not None:
        raise ConfigError("a window is rebuilt from its rows, so it cannot resume from a store: omit `store`")
    identity = StreamIdentity(config.compute_fingerprint(), window=config.window_seconds)
    # In any mode, refuses another stream's store.
    restored = load_shard(config, identity, LEADER_SHARD, store)
    shard: Shard
    if config.mode_traits.requires_ids:
        shard = TableShard(config, identity, LEADER_SHARD, store_directory and store_directory / "index")
    elif config.mode_traits.has_expiry:
        shard = IndexedWindowShard(config, identity, LEADER_SHARD, None)
    else:
        shard = EventShard(config, restored)
    shard.follows_clock = False
    return shard
