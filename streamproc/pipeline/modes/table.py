"""Table mode: each id has its latest point, and a deletion needs only the id.

The index on local disk is the shard's state. Its checkpoints only carry the sketch to other processes.

An id's point depends only on its last record, so a compacted topic gives the same sketch as the full log. The
exceptions are a record that omits coordinates, and a window, under which the latest timestamp counts instead.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sketches.errors import CorruptDataError, InvalidInputError
from sketches.table.log import MIN_TIME, ExpiryState
from sketches.table.stream_table import StreamTable
from sketches.table.table import SketchTable
from streamproc.batches import EventBatch, RecordBatch, Reject, deduplicate_rejects
from streamproc.checkpoint import CheckpointHeader, StreamIdentity
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.interfaces import Rows, ShardBatch
from streamproc.pipeline.decoders.dispatch import create_decoder
from streamproc.pipeline.events.operations import derive_table_changes, describe_missing_point
from streamproc.pipeline.modes import index_blocks, index_replicas
from streamproc.pipeline.modes.base import convert_rows
from streamproc.pipeline.modes.indexed import (
    IndexedShard,
    create_point_validator,
    find_key_errors,
    get_index_options,
    get_window_ms,
)
from streamproc.pipeline.modes.ordered_changes import ChangeLogState, HistoryReader, apply_ordered_records
from streamproc.pipeline.modes.partitioning import PartitionValidator
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.protocol import Offsets, Rejected

log = logging.getLogger(__name__)


def apply_records(table: SketchTable, records: RecordBatch, config: Config) -> list[Reject]:
    """Apply `records` to `table` in order, and return at most one reject for each record, in order.

    Raises:
        KafkaUnavailableError: The Schema Registry is unreachable. The table is unchanged.
        TableTruncatedError: A record is a Debezium truncation. The table is unchanged.
    """
    parts, rejects = create_decoder(config).decode_batch(records)
    for part in parts:
        rejects += part.build_rejects(_apply_events(table, part.events, config))
    return deduplicate_rejects(rejects)


def apply_table(table: SketchTable, rows: Rows, config: Config) -> list[Reject]:
    """Apply the events in `rows` to `table` in order, and return the invalid rows in order."""
    row_errors = _apply_events(table, convert_rows(rows, config), config)
    return [Reject(*error) for error in sorted(row_errors.items())]


def _apply_events(table: SketchTable, events: EventBatch, config: Config) -> dict[int, str]:
    changes, row_errors = derive_table_changes(
        events, config.points, create_point_validator(table), config.records.id
    )
    if not len(changes.rows):
        return row_errors
    stream_columns: dict[str, Any] = {}  # only a `StreamTable` takes these
    if config.window_seconds:
        stream_columns["timestamps"] = changes.timestamps
    if (keys := changes.partition_keys) is not None:
        stream_columns["partition_keys"] = keys
        is_checked = ~changes.deleted & np.asarray(keys.is_valid())
        for index, reason in find_key_errors(table, keys, is_checked).items():
            changes.deleted[index], row_errors[int(changes.rows[index])] = True, reason
    missing_point_indices = table.apply(
        changes.ids,
        changes.X,
        changes.deleted,
        weights=changes.weights,
        groups=changes.groups,
        keep=changes.keep,
        check_input=False,
        **stream_columns,
    )
    for index in missing_point_indices.tolist():
        row_errors.setdefault(int(changes.rows[index]), describe_missing_point(changes, index))
    return row_errors


class _CommitMetadata(msgspec.Struct, frozen=True):
    """Committed atomically with the index. The field names are stored keys."""

    version: int
    lineage: StreamIdentity
    offsets: Offsets
    reported: Offsets  # the rejects below these offsets are counted in `rejected`
    rejected: int
    fresh_at: float  # the Unix time at which the index was last caught up
    partitions: int
    partitioners: list[str] | None
    uncompactable: bool = False
    compacted: bool = False
    key_schema: str | None = None
    start_offsets: Offsets = {}
    misplaced_excess: float = 0.0
    change_log: ChangeLogState = msgspec.field(default_factory=ChangeLogState.create_unknown)
    import_id: str | None = None


class _ExportedMetadata(msgspec.Struct, frozen=True):
    """Everything in an index except its records. The field names are stored keys."""

    version: int
    secret: bytes
    cutoff: int
    horizon: int
    commit: _CommitMetadata


class TableShard(IndexedShard):
    """The `Shard` of table mode. It opens the last commit of its index, or starts empty if that is unusable.

    Args:
        config: The stream's configuration.
        identity: The identity that the index must have.
        number: The shard number.
        index_directory: The directory of the index's replicas, or None for a temporary index.
        partition_count: The number of partitions of the events topic.
        replay_error: If the topic cannot rebuild the index, the explanation. An index is then never discarded.
        read_history: Reads the topic again, to resolve the truncation of one of several database tables.

    Attributes:
        start_offsets: The offsets at which the index started to read. Missing partitions started at 0.
        caught_up_at: The Unix time at which the index was last caught up.
        replay_error: The argument of that name.
        before_commit: Called at the start of every `commit`. If it raises, nothing is committed.

    Raises:
        UserError: The directory is not writable, or the index is unusable and `replay_error` is set.
    """

    def __init__(
        self,
        config: Config,
        identity: StreamIdentity,
        number: int,
        index_directory: Path | None,
        partition_count: int = 1,
        *,
        replay_error: str | None = None,
        read_history: HistoryReader = lambda _end_offset: None,
    ) -> None:
        super().__init__(config, identity, number)
        create_empty_sketch(config)  # so that invalid settings are not mistaken for an unusable index
        self.validator = PartitionValidator(config, partition_count)
        self.start_offsets: dict[int, int] = {}
        self.caught_up_at = 0.0
        self.replay_error = replay_error
        self.before_commit: Callable[[], None] | None = None
        self._reached_at = 0.0  # every record written before this Unix time has been applied
        self._committed_state: bytes | None = None
        self._read_history = read_history
        self._change_log_state = ChangeLogState()
        self._is_compacted = False
        self._is_uncompactable = False
        self._has_compaction_gap = False
        self._path: Path | None = None
        with ExitStack() as resources:
            if index_directory is not None:
                self._path = resources.enter_context(index_replicas.acquire_replica(index_directory))
            self._table = resources.enter_context(self._open_table())
            if self._table.note:
                self._restore_note(self._table.note)
            self._resources = resources.pop_all()

    @property
    def log_range(self) -> range:
        """The positions of the index's records. Neither end ever decreases."""
        return self._table.log_range

    def clear_index(self, reason: str) -> None:
        """Empty the index for a replay. The files do not change until the next commit.

        Raises:
            UserError: The topic cannot rebuild the index.
        """
        self._require_replay(reason)
        self._table.reset_index(self._table.secret, ExpiryState())
        self._committed_state, self._reached_at = None, 0.0
        self.validator.reset_layout()
        self._change_log_state = ChangeLogState()
        self.offsets, self.start_offsets, self.caught_up_at, self._is_uncompactable = {}, {}, 0.0, False
        self.import_id = None

    def start_replay(self, first_offsets: dict[int, int]) -> None:
        """Position the empty index at `first_offsets`. Raises `UserError` if the replay would lose points."""
        if self.replay_error:
            self._require_replay("this worker has no index of it")
        self.offsets = dict(first_offsets)
        self.start_offsets = {partition: offset for partition, offset in first_offsets.items() if offset}

    def reset_rejects(self) -> None:
        """Report and count all rejects of the next replay."""
        self._counted_offsets, self.rejected_count = {}, 0

    def apply_batch(self, batch: ShardBatch) -> list[Rejected]:
        if batch.position is not None:
            self.caught_up_at, self._has_compaction_gap, self._reached_at = batch.position
        return super().apply_batch(batch)

    def set_cleanup_policy(self, is_compacted: bool) -> str | None:
        if self.offsets and is_compacted and self._is_uncompactable:
            return "the topic is compacted now, and not all its records are keyed by their ids"
        if self.offsets and self._is_compacted and not is_compacted:
            return "the topic is no longer compacted"
        self._is_compacted = is_compacted
        return None

    def find_inconsistency(self) -> str | None:
        if self._has_compaction_gap:
            return f"shard {self.number} lags: compaction may have removed records ahead of its reader"
        return None

    def create_header(self) -> CheckpointHeader:
        return msgspec.structs.replace(
            super().create_header(),
            partitioners=self.validator.partitioners,
            uncompactable=self._is_uncompactable,
            key_schema=self.validator.key_schema,
            start_offsets=self.start_offsets,
        )

    def commit(self) -> None:
        if self.before_commit:
            self.before_commit()
        if self._path is not None and (state := self.export_metadata()) != self._committed_state:
            self._table.commit(msgspec.json.encode(self._create_metadata()))
            (self._path / index_replicas.COMMIT_MARKER).touch()
            self._committed_state = state

    def export_metadata(self) -> bytes:
        """Return everything except the records that `load_index` needs. Equal states give equal bytes."""
        table = self._table
        metadata = _ExportedMetadata(1, table.secret, *table.expiry, self._create_metadata())
        return msgspec.json.encode(msgspec.to_builtins(metadata, str_keys=True, order="deterministic"))

    def export_changes(self, since: int | None) -> Iterator[bytes]:
        """Yield blocks of the records from position `since` of `log_range` on, except those that are superseded.

        If `since` is None, the blocks hold all live records and no deletions. Expired records are always omitted.
        """
        block_size = index_blocks.BLOCK_BYTES // (8 * self._table.record_width) + 1
        return map(index_blocks.encode_block, self._table.export_blocks(since, block_size))

    def load_index(self, metadata: bytes, blocks: Iterable[bytes]) -> None:
        """Replace the index by one that `export_metadata` and `export_changes` have exported, without committing.

        The caller must check that the exporter had the same topic and record settings.

        Raises:
            UserError: The data cannot be parsed, or it needs a replay that is impossible.
        """
        try:
            exported = msgspec.json.decode(metadata, type=_ExportedMetadata)
        except msgspec.DecodeError as error:
            raise UserError(
                f"the metadata in the changelog cannot be read: {error}. Run the release that wrote it"
            ) from None
        self._table.reset_index(exported.secret, ExpiryState(exported.cutoff, exported.horizon))
        self._committed_state = None
        for block in blocks:
            self._table.load_block(index_blocks.decode_block(block, self._table.record_width))
        self._restore_metadata(exported.commit)

    def _create_metadata(self) -> _CommitMetadata:
        counted_offsets = {
            partition: max(self.offsets.get(partition, 0), self._counted_offsets.get(partition, 0))
            for partition in self.offsets | self._counted_offsets
        }
        return _CommitMetadata(
            version=1,
            lineage=self.identity,
            offsets=self.offsets,
            reported=counted_offsets,
            rejected=self.rejected_count,
            fresh_at=self.caught_up_at,
            partitions=self.validator.partition_count,
            partitioners=self.validator.partitioners,
            uncompactable=self._is_uncompactable,
            compacted=self._is_compacted,
            key_schema=self.validator.key_schema,
            start_offsets=self.start_offsets,
            misplaced_excess=self.validator.misplaced_excess,
            change_log=self._change_log_state,
            import_id=self.import_id,
        )

    def close(self) -> None:
        self._resources.close()

    def _apply_records(self, records: RecordBatch) -> list[Reject]:
        if self.validator.partition_count == 1 and not self._is_compacted:
            self._is_uncompactable = self._is_uncompactable or not self.validator.has_consistent_keys(records)
            return apply_ordered_records(
                self._table,
                records,
                self._config,
                self._change_log_state,
                self._apply_events,
                self._read_history,
                clear_table=self._table.clear,
            )
        accepted, indices, rejects = self.validator.filter_records(records)
        if rejects and self._config.records.format == "debezium":
            # A truncation has no key. Decoding raises for it, since rejecting it would keep every old point.
            create_decoder(self._config).decode_batch(records.take([reject.index for reject in rejects]))
        if len(accepted):
            for index, reason in apply_records(self._table, accepted, self._config):
                rejects.append(Reject(indices[index], reason))
        return deduplicate_rejects(rejects)

    def _apply_events(self, events: EventBatch) -> dict[int, str]:
        return _apply_events(self._table, events, self._config)

    def _compute_horizon(self, cutoff_ms: int) -> int:
        # A record without coordinates takes those of a record up to one window older. Keeping expired records until
        # no unread record can need them makes the result independent of when the log is read.
        records = self._config.records
        if not records.has_rules and records.format != "debezium":
            return cutoff_ms
        if not self._reached_at:
            return MIN_TIME
        window_ms = get_window_ms(self._config)
        return min(cutoff_ms, round(1000 * self._reached_at) - window_ms) - window_ms

    def _require_replay(self, reason: str) -> None:
        if self.replay_error:
            raise UserError(f"shard {self.number} needs a replay ({reason}), but {self.replay_error}")
        log.warning("Rebuilding the index of shard %d: %s", self.number, reason)

    def _open_table(self) -> StreamTable:
        options = get_index_options(self._config)
        if self._path is None:
            return StreamTable(**options)
        try:
            try:
                return StreamTable(path=self._path, **options)
            except (InvalidInputError, CorruptDataError) as error:
                self._require_replay(str(error))
            shutil.rmtree(self._path)
            return StreamTable(path=self._path, **options)
        except OSError as error:
            raise index_replicas.create_directory_error(self._path, error) from None

    def _restore_note(self, encoded: bytes) -> None:
        try:
            metadata = msgspec.json.decode(encoded, type=_CommitMetadata)
        except msgspec.DecodeError, UnicodeDecodeError:
            return self.clear_index("its offsets cannot be read")
        if conflict := self.identity.find_conflict(metadata.lineage):
            return self.clear_index(conflict)
        self._restore_metadata(metadata)
        if self.offsets and metadata == self._create_metadata():
            self._committed_state = self.export_metadata()

    def _restore_metadata(self, metadata: _CommitMetadata) -> None:
        self._counted_offsets, self.rejected_count = metadata.reported, metadata.rejected
        if metadata.partitions != self.validator.partition_count:
            return self.clear_index("the events topic has new partitions")
        # Without a replay, a single shard keeps its cutoff until the clock passes it. Several would not share one.
        if metadata.lineage.window < self.identity.window and (
            not self.replay_error or self._config.shards > 1
        ):
            return self.clear_index(f"`window` was increased from {metadata.lineage.window:g} s")
        self.offsets, self.start_offsets = metadata.offsets, metadata.start_offsets
        self.caught_up_at, self._change_log_state = metadata.fresh_at, metadata.change_log
        self._is_uncompactable, self._is_compacted = metadata.uncompactable, metadata.compacted
        self.validator.reset_layout(metadata.partitioners, metadata.key_schema, metadata.misplaced_excess)
        self.import_id = metadata.import_id
