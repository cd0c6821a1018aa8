"""The copy of a shard's index in the changelog topic, which has one partition for each shard.

Every commit of the index is preceded by one Kafka transaction with the new records of the index's log and the
offsets that they cover. All owners of a shard use one transactional.id, so a new owner fences the earlier ones.

The index compacts its log by moving live records to the end. The changelog receives those records too, so its
head becomes obsolete as the start of the log advances, and is then trimmed. Kafka's own compaction removes only
old manifests: it cannot look inside a chunk, and a managed service may postpone it indefinitely.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import NamedTuple, Protocol

import msgspec
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from msgspec.structs import replace

from streamproc.checkpoint import CheckpointHeader, StreamIdentity, find_lagging_partition
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.changelog_topic import OPT_OUT_ADVICE
from streamproc.kafka.history import trim_partition
from streamproc.kafka.producer import RecordProducer, ShardFencedError, create_transactional_producer
from streamproc.kafka.retry import FAILOVER_SECONDS, is_fatal_error
from streamproc.kafka.scan import (
    UNREADABLE_CODES,
    fetch_end_offsets,
    fetch_watermarks,
    open_scan_consumer,
    scan_backward,
    scan_forward,
)
from streamproc.pipeline.persistence.changelog_format import (
    MANIFEST_KEY,
    VERSION,
    ChangelogManifest,
    CorruptChangelogError,
    assemble_blocks,
    decode_manifest,
    split_blocks,
)

log = logging.getLogger(__name__)

# A snapshot erases deleted ids and replaced points. It is due this long after the first change since the last
# snapshot, or later if snapshots would otherwise average more than the given rate.
ERASURE_DELAY_SECONDS = 3600.0
SNAPSHOT_BYTES_PER_SECOND = 1 << 20
TRANSACTION_TIMEOUT_MS = 300_000  # a snapshot is one transaction; brokers allow 15 minutes by default
CHUNKS_PER_FLUSH = 32


class ExportableShard(Protocol):
    """The part of a shard with an index that its changelog uses."""

    before_commit: Callable[[], None] | None

    @property
    def log_range(self) -> range: ...

    def create_header(self) -> CheckpointHeader: ...

    def export_changes(self, since: int | None) -> Iterator[bytes]: ...

    def export_metadata(self) -> bytes: ...

    def load_index(self, metadata: bytes, blocks: Iterable[bytes]) -> None: ...


class _TrimPoint(NamedTuple):
    """The records of the index's log from `position` on are in the chunks from `chunk` on."""

    position: int
    chunk: int
    offset: int


class ChangelogReader:
    """The last committed state of a shard's changelog. Reading it affects no writer.

    Attributes:
        manifest: The last manifest, or None if there is none that fits `config` and `identity`.
        is_restored: Whether `restore_index` has replaced the index.
        logged_position: After `restore_index`, the position in the index's log up to which the changelog has
            its records, or None if the two are unrelated.
    """

    def __init__(self, config: Config, identity: StreamIdentity, shard: int) -> None:
        self._config, self._identity, self._shard = config, identity, shard
        self._topic = config.topics.changelog
        self.manifest: ChangelogManifest | None = None
        self.is_restored = False
        self.logged_position: int | None = None
        self._manifest_offset = 0
        self._read_manifest()

    def restore_index(self, shard: ExportableShard) -> None:
        """Load the changelog into `shard`, unless its index is at least as recent.

        Raises:
            CorruptChangelogError: Chunks are missing or unreadable. Close `shard` without a commit.
            KafkaException, KafkaUnavailableError: Kafka did not serve a request.
        """
        if self.manifest is None or _is_ahead(shard, self.manifest.header):
            return
        is_current = self.manifest.index_metadata == shard.export_metadata()
        while not is_current:
            manifest = self.manifest
            try:
                shard.load_index(manifest.index_metadata, self._read_blocks(manifest))
                is_current = self.is_restored = True
            except CorruptChangelogError:
                self._read_manifest()  # the shard's owner may have trimmed the chunks during the read
                if self.manifest is None or self.manifest.first_offset == manifest.first_offset:
                    self.manifest = None
                    raise
        self.logged_position = shard.log_range.stop

    def _read_manifest(self) -> None:
        self.manifest = None
        with open_scan_consumer(self._config) as consumer:
            records = scan_backward(consumer, self._topic, self._shard)
            if (record := next((each for each in records if each.key() == MANIFEST_KEY), None)) is None:
                return
        try:
            manifest = decode_manifest(record.value())
        except CorruptChangelogError as error:
            return log.warning("Ignoring partition %d of %s: %s", self._shard, self._topic, error)
        expected = replace(self._identity, fingerprint=self._config.compute_record_fingerprint())
        stored = replace(manifest.header.lineage, fingerprint=manifest.record_fingerprint)
        if conflict := expected.find_conflict(stored):
            return log.warning("Ignoring partition %d of %s: %s", self._shard, self._topic, conflict)
        self.manifest, self._manifest_offset = manifest, record.offset() or 0

    def _read_blocks(self, manifest: ChangelogManifest) -> Iterator[bytes]:
        with open_scan_consumer(self._config) as consumer:
            records = scan_forward(
                consumer, self._topic, self._shard, manifest.first_offset, self._manifest_offset
            )
            try:
                yield from assemble_blocks(((r.key() or b"", r.value() or b"") for r in records), manifest)
            except KafkaException as error:
                if error.args[0].code() in UNREADABLE_CODES:
                    raise CorruptChangelogError(connection.describe_error(error)) from None
                raise


def _is_ahead(shard: ExportableShard, logged: CheckpointHeader) -> bool:
    """An index is ahead of its changelog after a run with changelog = false, or of an earlier release."""
    local = shard.create_header()
    return (
        (local.import_id, local.start_offsets) == (logged.import_id, logged.start_offsets)
        and sum(local.offsets.values()) > sum(logged.offsets.values())
        and find_lagging_partition(local.offsets, logged.offsets) is None
    )


class ChangelogWriter:
    """Fences the earlier owners of `shard`, and then writes its changelog. Create it before the reader.

    Its constructor and methods raise:
        ShardFencedError: Another worker owns the shard, or Kafka is unreachable. Open the shard again.
        UserError: The broker denies access or rejects the settings.
    """

    def __init__(self, config: Config, admin: AdminClient, shard: int) -> None:
        self._config, self._admin, self._shard = config, admin, shard
        self._topic = config.topics.changelog
        self._transactional_id = f"{self._topic}-{shard}"
        self._manifest: ChangelogManifest | None = None
        self._logged_position: int | None = None  # the end of the index's log at the last transaction
        self._trim_points: deque[_TrimPoint] = deque()
        self._trimmed_offset = 0
        with self._translate_errors():
            self._producer: RecordProducer = create_transactional_producer(
                config, self._transactional_id, TRANSACTION_TIMEOUT_MS, {"compression.type": "lz4"}
            )
            ends = fetch_end_offsets(admin, self._topic, [shard], FAILOVER_SECONDS, committed=False)
            self._end_offset = ends[shard]
            with open_scan_consumer(config) as consumer:
                _, stable_offset = fetch_watermarks(consumer, self._topic, shard)
        # Fencing ends the last owner's transaction, unless a stopping broker lost its marker. The next commit
        # then exposes those records, so it must be a snapshot that starts after them.
        self._has_hanging_records = stable_offset < self._end_offset

    def attach_shard(self, shard: ExportableShard, reader: ChangelogReader) -> None:
        """Write the changes of `shard` since `reader.restore_index`, now and before each of its commits."""
        self._manifest = reader.manifest
        self._logged_position = None if self._has_hanging_records else reader.logged_position
        self.write_changes(shard)
        shard.before_commit = lambda: self.write_changes(shard)

    def write_changes(self, shard: ExportableShard) -> None:
        """Commit the changes of `shard` since the last call. Without `attach_shard`, the first is a snapshot."""
        previous, positions, metadata = self._manifest, shard.log_range, shard.export_metadata()
        since = self._logged_position
        if previous is None or since is None or _is_erasure_due(previous):
            since = None
        elif since == positions.stop and metadata == previous.index_metadata:
            return
        elif since <= positions.start:  # the log has been cleared, or compacted past all that was written
            since = None
        first_chunk = previous.end_chunk if previous else 0
        with self._translate_errors():
            self._producer.producer.begin_transaction()
            offset, chunk_count, byte_count = self._write_chunks(shard.export_changes(since), first_chunk)
            manifest = ChangelogManifest(
                VERSION,
                shard.create_header(),
                self._config.compute_record_fingerprint(),
                metadata,
                first_chunk,
                first_chunk + chunk_count,
                offset,
                byte_count,
                changed_at=None,
            )
            if previous is None or since is None:
                self._trim_points.clear()
            else:
                manifest = self._extend_manifest(previous, manifest, since, positions.start)
            record = MANIFEST_KEY, msgspec.json.encode(manifest)
            manifest_offset = self._producer.write_records(self._topic, self._shard, [record])
            if min(offset, manifest_offset) < self._end_offset:
                raise KafkaUnavailableError(f"{self._topic} has been deleted and created again")
            self._producer.producer.commit_transaction(3 * FAILOVER_SECONDS)
        self._manifest, self._logged_position, self._end_offset = (
            manifest,
            positions.stop,
            manifest_offset + 1,
        )
        if manifest.first_offset > self._trimmed_offset and trim_partition(
            self._admin, self._topic, self._shard, manifest.first_offset
        ):
            self._trimmed_offset = manifest.first_offset

    def _write_chunks(self, blocks: Iterable[bytes], first_chunk: int) -> tuple[int, int, int]:
        """Return the offset of the first chunk (or else the partition's end), the chunk count and the size."""
        offsets, chunk_count, byte_count = [], 0, 0
        for records in batched(split_blocks(blocks, first_chunk), CHUNKS_PER_FLUSH, strict=False):
            offsets.append(self._producer.write_records(self._topic, self._shard, records))
            chunk_count += len(records)
            byte_count += sum(len(value) for _, value in records)
        return min(offsets, default=self._end_offset), chunk_count, byte_count

    def _extend_manifest(
        self, previous: ChangelogManifest, appended: ChangelogManifest, since: int, log_start: int
    ) -> ChangelogManifest:
        """Combine `previous` with the chunks from position `since` on, and drop those before `log_start`."""
        first_chunk, first_offset, changed_at = (
            previous.first_chunk,
            previous.first_offset,
            previous.changed_at,
        )
        if appended.end_chunk > appended.first_chunk:
            self._trim_points.append(_TrimPoint(since, appended.first_chunk, appended.first_offset))
            changed_at = changed_at or time.time()
        elif previous.snapshot_bytes and appended.header.cutoff != previous.header.cutoff:
            changed_at = changed_at or time.time()  # expiry removes ids without appending to the log
        while self._trim_points and self._trim_points[0].position <= log_start:
            _, first_chunk, first_offset = self._trim_points.popleft()
        return replace(
            appended,
            first_chunk=first_chunk,
            first_offset=first_offset,
            snapshot_bytes=previous.snapshot_bytes,
            changed_at=changed_at,
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaUnavailableError as error:
            raise ShardFencedError(str(error)) from None
        except KafkaException as error:
            message = (
                f"cannot write to {self._topic} as the transactional.id {self._transactional_id}: "
                f"{connection.describe_error(error)}"
            )
            if is_fatal_error(error):
                raise UserError(f"{message}. Check this user's ACLs. {OPT_OUT_ADVICE}") from None
            raise ShardFencedError(message) from None


def _is_erasure_due(manifest: ChangelogManifest) -> bool:
    delay = max(ERASURE_DELAY_SECONDS, manifest.snapshot_bytes / SNAPSHOT_BYTES_PER_SECOND)
    return manifest.changed_at is not None and time.time() >= manifest.changed_at + delay
