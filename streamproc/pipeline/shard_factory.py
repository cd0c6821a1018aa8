"""Opens a shard from its stored state, together with the reader that continues it, in each mode."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakSet

from confluent_kafka.admin import AdminClient
from msgspec.structs import replace

from streamproc.checkpoint import (
    StreamIdentity,
    describe_missing_history,
    find_lagging_partition,
    select_shard_offsets,
)
from streamproc.config import Config
from streamproc.errors import ConfigError, CorruptCheckpointError, KafkaUnavailableError, UserError
from streamproc.interfaces import (
    CheckpointStore,
    PeerSource,
    Shard,
    ShardAssigned,
    ShardReader,
    ShardRebuildError,
)
from streamproc.kafka import connection
from streamproc.kafka.changelog_topic import (
    can_lose_history,
    has_changelog_topic,
    needs_changelog,
    prepare_changelog_topic,
)
from streamproc.kafka.history import describe_state_reset, fetch_cleanup_policy, fetch_first_offsets
from streamproc.kafka.retry import FAILOVER_SECONDS
from streamproc.kafka.scan import fetch_committed_end_offsets
from streamproc.kafka.topics import GUARD_TIMEOUT_SECONDS
from streamproc.pipeline.consumers.events import (
    EventReader,
    describe_unaccepted_truncation,
    read_until,
    warn_of_truncation,
)
from streamproc.pipeline.consumers.table import TableReader, read_partition_history
from streamproc.pipeline.modes.cutoffs import compute_cutoff_ms
from streamproc.pipeline.modes.events import EventShard
from streamproc.pipeline.modes.index_replicas import ReplicaCleaner, get_index_directory
from streamproc.pipeline.modes.restore import RestoredShard, create_empty_sketch, load_shard
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.modes.window_factory import open_window_shard
from streamproc.pipeline.persistence.changelog import ChangelogReader, ChangelogWriter
from streamproc.pipeline.persistence.changelog_format import CorruptChangelogError
from streamproc.pipeline.persistence.peers import PeerReader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _OpenRequest:
    config: Config
    identity: StreamIdentity
    restored: RestoredShard
    admin: AdminClient
    partition_count: int
    index_directory: Path | None
    rebuild_reason: str | None
    changelog: ChangelogReader | None
    cutoff_ms: int | None = None  # by default a window starts at the current time's cutoff


# The shard, its reader, and a description of where they start. Resources are registered with the stack.
type _OpenedShard = tuple[Shard, EventReader, str]


def _open_event_shard(request: _OpenRequest, stack: ExitStack) -> _OpenedShard:
    config, restored = request.config, request.restored
    reader = stack.enter_context(closing(EventReader(config, restored.number, restored.offsets)))
    return EventShard(config, restored), reader, "its checkpoint" if restored.offsets else "the beginning"


def _open_window_shard(request: _OpenRequest, stack: ExitStack) -> _OpenedShard:
    return open_window_shard(
        request.config,
        request.identity,
        request.restored,
        stack,
        admin=request.admin,
        index_directory=request.index_directory,
        rebuild_reason=request.rebuild_reason,
        cutoff_ms=request.cutoff_ms,
    )


def _open_index(request: _OpenRequest, replay_error: str | None) -> TableShard:
    """Open the shard's local index, and replace it from the changelog if that is more recent."""
    config, changelog = request.config, request.changelog
    is_replayable = request.restored.header.import_id is None
    open_shard = partial(
        TableShard,
        config,
        request.identity,
        request.restored.number,
        request.index_directory,
        request.partition_count,
        read_history=partial(read_partition_history, config) if is_replayable else lambda _end_offset: None,
    )
    if changelog is not None and changelog.manifest is not None:
        with ExitStack() as on_failure:
            shard = on_failure.enter_context(closing(open_shard()))  # may discard an unusable index
            shard.replay_error = replay_error
            try:
                changelog.restore_index(shard)
            except CorruptChangelogError as error:
                log.warning(
                    "Cannot restore shard %d from %s: %s", shard.number, config.topics.changelog, error
                )
            else:
                on_failure.pop_all()
                return shard
    return open_shard(replay_error=replay_error)


def _open_table_shard(request: _OpenRequest, stack: ExitStack) -> _OpenedShard:
    config, header, topic = request.config, request.restored.header, request.config.topics.events
    policy = fetch_cleanup_policy(request.admin, topic, connection.REQUEST_TIMEOUT_SECONDS)
    if header.uncompactable and policy.is_compacted:
        raise UserError(
            f"{topic} is compacted now, but the table depends on records that compaction would drop or misplace: "
            "Arrow frames, records with no key, or keys spelled in two ways. Set cleanup.policy=delete before "
            f"anything is compacted, or write the table to a new topic. {describe_state_reset(config, header)}"
        )
    all_first_offsets = fetch_first_offsets(request.admin, topic)
    partitions = range(header.shard, request.partition_count, config.shards)
    first_offsets = {partition: all_first_offsets[partition] for partition in partitions}
    replay_error = describe_unaccepted_truncation(config, first_offsets)
    if missing_history := describe_missing_history(header, first_offsets):
        replay_error = (
            f"{topic} no longer holds the table: {missing_history}. Run a worker with the data_dir of the shard's "
            f"last owner, whose index holds them. {describe_state_reset(config, header)}"
        )
    if header.import_id is not None:
        replay_error = (
            f"the table started from an import or a backup, whose rows {topic} may lack. Undo any change of the "
            "settings, or run `streamproc import --replace` with a new snapshot or `streamproc restore --replace`"
        )
    shard = _open_index(request, replay_error)
    stack.callback(shard.close)
    if policy_conflict := shard.set_cleanup_policy(policy.is_compacted):
        shard.clear_index(policy_conflict)
        shard.set_cleanup_policy(policy.is_compacted)
        shard.reset_rejects()  # the new policy rejects other records
    elif request.rebuild_reason:
        shard.clear_index(request.rebuild_reason)
    elif shard.offsets and find_lagging_partition(shard.offsets, first_offsets) is not None:
        shard.clear_index(f"{topic} no longer holds the records that follow it")
    elif shard.offsets and header.import_id not in (None, shard.import_id):
        shard.clear_index("its index does not descend from the last import or restore")
    elif header.import_id is None and describe_missing_history(header, shard.start_offsets):
        shard.clear_index("it started at later offsets than the index of the last owner")
    if is_replay := not shard.offsets:
        shard.start_replay(first_offsets)
        warn_of_truncation(topic, first_offsets)
    shard.inherit_rejects(header)
    shard.validator.inherit_layout(header)
    reader = TableReader(
        config,
        header.shard,
        shard.offsets,
        admin=request.admin,
        partition_count=request.partition_count,
        policy=policy,
        caught_up_at=None if is_replay else shard.caught_up_at,
    )
    source = "its changelog" if request.changelog and request.changelog.is_restored else "its index"
    return shard, stack.enter_context(closing(reader)), "the beginning" if is_replay else source


_OPENERS_BY_MODE: dict[str, Callable[[_OpenRequest, ExitStack], _OpenedShard]] = {
    "events": _open_event_shard,
    "table": _open_table_shard,
    "window": _open_window_shard,
}


def _open_shard(request: _OpenRequest, stack: ExitStack) -> _OpenedShard:
    shard, reader, start = _OPENERS_BY_MODE[request.config.mode_traits.name](request, stack)
    try:
        reader.add_partitions(request.partition_count)
    except ShardRebuildError as error:  # retention has run since the offsets were checked
        raise KafkaUnavailableError(f"shard {shard.number} must be opened again: {error}") from None
    return shard, reader, start


class ShardFactory:
    """The worker's `ShardProvider`. Close it only after the agent thread has stopped.

    Args:
        config: The stream's configuration.
        identity: The identity that stored state must have.
        store: The source of the checkpoints.
    """

    def __init__(self, config: Config, identity: StreamIdentity, store: CheckpointStore) -> None:
        self._config = config
        self._identity = identity
        self._store = store
        self._admin = connection.create_admin_client(config)
        self._cleaner = ReplicaCleaner(config)
        self._shards: WeakSet[Shard] = WeakSet()
        self._lacks_changelog = False  # the last acquired shard has an index, but needed no changelog

    def acquire_shard(
        self, number: int, rebuild_reason: str | None = None
    ) -> tuple[ShardAssigned, ShardReader]:
        config, topic = self._config, self._config.topics.events
        writer = self._fence_changelog(number)
        changelog = None if writer is None else ChangelogReader(config, self._identity, number)
        request = _OpenRequest(
            config,
            self._identity,
            self._load_checkpoint(number, changelog),
            self._admin,
            len(fetch_committed_end_offsets(self._admin, topic, FAILOVER_SECONDS)),
            get_index_directory(config, number),
            rebuild_reason,
            changelog,
        )
        with ExitStack() as on_failure:
            shard, reader, start = _open_shard(request, on_failure)
            if writer and changelog and isinstance(shard, TableShard):
                writer.attach_shard(shard, changelog)
            # Fetched again, because opening a large index is slow.
            end_offsets = fetch_committed_end_offsets(self._admin, topic, FAILOVER_SECONDS)
            on_failure.pop_all()
        self._shards.add(shard)
        backlog = {partition: end_offsets[partition] for partition in reader.offsets}
        lag = sum(max(0, backlog[partition] - offset) for partition, offset in reader.offsets.items())
        log.info("Reading shard %d from %s, %s records behind", number, start, f"{lag:,}")
        return ShardAssigned(shard, backlog, end_offsets), reader

    def open_peer_source(self) -> PeerSource:
        config = self._config
        return PeerReader(config, self._identity, skips_outdated=has_changelog_topic(config, self._admin))

    def must_reopen_shards(self) -> bool:
        return (
            self._lacks_changelog
            and self._config.changelog is None
            and can_lose_history(self._config, self._admin, GUARD_TIMEOUT_SECONDS)
        )

    def delete_abandoned_state(self) -> None:
        self._cleaner.delete_abandoned_replicas()

    def close(self) -> None:
        """Close the shards that the agent has not closed."""
        for shard in list(self._shards):
            shard.close()

    def _fence_changelog(self, number: int) -> ChangelogWriter | None:
        """Become the only writer of the changelog of shard `number`, if the shard needs one."""
        if not self._config.mode_traits.requires_ids:
            return None
        self._lacks_changelog = not needs_changelog(self._config, self._admin)
        if self._lacks_changelog:
            return None
        prepare_changelog_topic(self._config, self._admin)
        return ChangelogWriter(self._config, self._admin, number)

    def _load_checkpoint(self, number: int, changelog: ChangelogReader | None) -> RestoredShard:
        """Load the newest checkpoint. A changelog replaces one that is missing, corrupt or has other settings."""
        config, identity = self._config, self._identity
        if changelog is None or changelog.manifest is None:
            return load_shard(config, identity, number, self._store)
        with suppress(ConfigError, CorruptCheckpointError):
            if (restored := load_shard(config, identity, number, self._store)).is_stored:
                return restored
        header = replace(changelog.manifest.header, lineage=identity)
        return RestoredShard(header, create_empty_sketch(config), is_stored=False)


def catch_up_shard(
    config: Config,
    restored: RestoredShard,
    admin: AdminClient,
    end_offsets: dict[int, int],
    cutoff_ms: int | None = None,
) -> RestoredShard:
    """Return the header and the sketch of `open_caught_up_shard`, which documents the arguments and errors."""
    required_offsets = select_shard_offsets(end_offsets, restored.number, restored.header.lineage.shards)
    if not config.window_seconds and find_lagging_partition(restored.offsets, required_offsets) is None:
        return restored
    with open_caught_up_shard(config, restored, admin, end_offsets, cutoff_ms) as shard:
        return RestoredShard(shard.create_header(), shard.sketch.copy(), is_stored=False)


@contextmanager
def open_caught_up_shard(
    config: Config,
    restored: RestoredShard,
    admin: AdminClient,
    end_offsets: dict[int, int],
    cutoff_ms: int | None = None,
) -> Iterator[Shard]:
    """Advance a checkpoint to at least `end_offsets`, without a worker and without writing any state.

    A table is restored or replayed into a temporary index. A window also loses the records that have expired.

    Args:
        config: The stream's configuration. The shard count is taken from `restored`.
        restored: The shard's checkpoint. Its sketch is modified.
        admin: The client for metadata requests.
        end_offsets: An offset for every partition of the events topic, with no open transaction below it.
        cutoff_ms: With a window, the Unix time up to which records expire. By default it follows from the clock.

    Raises:
        UserError: The topic no longer holds the necessary records.
        KafkaException, KafkaUnavailableError: Kafka did not serve a request.
    """
    identity = replace(restored.header.lineage, window=config.window_seconds)
    config = replace(config, shards=identity.shards)
    required_offsets = select_shard_offsets(end_offsets, restored.number, restored.header.lineage.shards)
    if config.window_seconds and cutoff_ms is None:
        cutoff_ms = compute_cutoff_ms(config, time.time())

    def is_caught_up(shard: Shard) -> bool:
        return (
            find_lagging_partition(shard.offsets, required_offsets) is None
            and shard.find_inconsistency() is None
            and (cutoff_ms is None or (shard.create_header().cutoff or 0) >= cutoff_ms / 1000)
        )

    has_changelog = has_changelog_topic(config, admin)
    changelog = ChangelogReader(config, identity, restored.number) if has_changelog else None
    with ExitStack() as stack:
        request = _OpenRequest(
            config, identity, restored, admin, len(end_offsets), None, None, changelog, cutoff_ms
        )
        shard, reader, _ = _open_shard(request, stack)
        if cutoff_ms is not None:
            shard.advance_cutoff(cutoff_ms)
        try:
            for batch in read_until(reader, lambda: is_caught_up(shard)):
                shard.apply_batch(batch)
        except ShardRebuildError as error:
            raise UserError(f"shard {shard.number} cannot be replayed: {error}") from None
        yield shard
